"""Baum-Welch training of each class's HMM."""

from functools import cached_property
from operator import truediv
from typing import NamedTuple

import torch
from torch import Tensor

from gender_torch import LABELS, concurrency
from gender_torch.hmm.model import Statistics, has_converged
from gender_torch.models.classifier import SequenceClassifier
from gender_torch.tensors.packing import batch_by_size
from gender_torch.training.config import BaumWelchConfig
from gender_torch.training.context import RunContext
from gender_torch.training.dataset import LabelledClips
from gender_torch.training.stage import StageModule

MAX_INITIAL_CLIP_COUNT = 256  # per class
MAX_INITIAL_FRAME_COUNT = 3000  # per clip
CPU_TASK_FRAME_COUNT, CUDA_TASK_FRAME_COUNT = 1 << 17, 1 << 22
MAX_CPU_RESIDENT_BYTES = 128 << 20


def get_resident_byte_limit(device: torch.device) -> int:
    """Return the size of the features that may stay on `device` between passes. The rest are read from the cache."""
    return MAX_CPU_RESIDENT_BYTES if device.type == "cpu" else torch.cuda.mem_get_info(device)[0] // 2


def initialize_hmms(
    model: SequenceClassifier, clips: LabelledClips, context: RunContext, variance_floor: float
) -> None:
    """Initialize each HMM of `model` from a sample of `clips` that does not depend on the number of ranks."""
    group = context.group
    for label, hmm in zip(model.labels, model.hmms, strict=True):
        indices = sorted(group.gather_lists(list(clips[label])))
        sample = {
            index: clips[label][index][:: 1 + len(clips[label][index]) // MAX_INITIAL_FRAME_COUNT]
            for index in indices[:: -(-len(indices) // MAX_INITIAL_CLIP_COUNT)]
            if index in clips[label]
        }
        if group.size > 1:  # pickling a view would copy its whole cache shard
            sample = dict(group.gather_lists([(index, values.clone()) for index, values in sample.items()]))
        hmm.initialize([sample[index] for index in sorted(sample)], variance_floor, context.seed)


class ExpectationTask(NamedTuple):
    """Some of the clips of one class."""

    class_index: int
    clips: list[Tensor]
    batches: list[tuple[Tensor, Tensor]] | None  # `clips` packed on the HMM's device, if they are kept between passes


class BaumWelchStage(StageModule):
    """Re-estimates `model`'s HMMs on `clips`. An epoch is one pass, after which the ranks sum their statistics."""

    def __init__(
        self, model: SequenceClassifier, clips: LabelledClips, config: BaumWelchConfig, context: RunContext, stage: str
    ) -> None:
        super().__init__(context, stage, config.passes, config.passes, "pass")
        self.hmms, self.labels, self.clips, self.tolerance = model.hmms, model.labels, clips, config.tolerance
        self.log_likelihoods: list[float] = []  # per frame, before each pass

    @cached_property
    def tasks(self) -> list[ExpectationTask]:
        """At least one task for each class. As many as fit in memory are packed, and copied to the device, once."""
        device, tasks = self.context.group.device, []
        available_bytes = get_resident_byte_limit(device)
        for class_index, (label, hmm) in enumerate(zip(self.labels, self.hmms, strict=True)):
            clips = sorted(self.clips[label].values(), key=len)
            frame_count = sum(map(len, clips))
            task_count = frame_count // (CPU_TASK_FRAME_COUNT if device.type == "cpu" else CUDA_TASK_FRAME_COUNT) + 1
            for task_clips in list(batch_by_size(clips, len, frame_count // task_count + 1)) or [[]]:
                available_bytes -= sum(clip.nbytes for clip in task_clips)
                batches = list(hmm.build_batches(task_clips)) if available_bytes >= 0 else None
                tasks.append(ExpectationTask(class_index, task_clips, batches))
        return tasks

    def run_epoch(self, epoch: int) -> None:
        statistics = self._compute_class_statistics()
        for class_index, hmm in enumerate(self.hmms):
            hmm.update_parameters(Statistics(*(values[class_index] for values in statistics)))
        totals, frame_counts = torch.stack([statistics.log_likelihood, statistics.frame_count]).tolist()
        self.log_likelihoods.append(sum(totals) / sum(frame_counts))
        means = {"all": self.log_likelihoods[-1]}
        if self.labels == LABELS:
            means = dict(zip(LABELS, map(truediv, totals, frame_counts), strict=True)) | {"both": means["all"]}
        for tag, mean in means.items():
            self.context.writer.add_scalar(f"{self.stage}/log_likelihood/{tag}", mean, epoch + 1)
        self.trainer.should_stop = has_converged(self.log_likelihoods, self.tolerance)
        self.report_progress(epoch + 1, f"log-likelihood {self.log_likelihoods[-1]:.3f}")

    def _compute_class_statistics(self) -> Statistics:
        """The E step. Each field of the result is summed over the ranks, and has the class as its first axis."""

        def run_task(task: ExpectationTask) -> Statistics:
            hmm = self.hmms[task.class_index]
            return hmm.accumulate_statistics(task.batches or hmm.build_batches(task.clips))

        group = self.context.group
        totals: dict[int, Statistics] = {}
        # With too few tasks for the threads, torch's own threads divide each task.
        worker_count = None if group.device.type == "cpu" and len(self.tasks) >= torch.get_num_threads() else 1
        for task, part in zip(self.tasks, concurrency.ordered_map(run_task, self.tasks, worker_count), strict=True):
            total = totals.get(task.class_index)
            totals[task.class_index] = part if total is None else Statistics(*map(torch.add, total, part))
        return Statistics(*(group.reduce_sum(torch.stack(values)) for values in zip(*totals.values(), strict=True)))

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.log_likelihoods, dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        self.log_likelihoods = state.tolist()
