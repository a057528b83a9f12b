"""Learning one ICA basis from waveforms."""

import math
from collections.abc import Iterable, Iterator
from copy import deepcopy

import torch
from torch import Tensor

from gender_torch.errors import InputError
from gender_torch.evaluation import bases
from gender_torch.ica import Infomax, SegmentPool
from gender_torch.ica.segments import Rows, sample_stratified_rows
from gender_torch.models.config import ICABasisConfig
from gender_torch.reports.tensorboard import BasisLogger
from gender_torch.training.config import ICATrainerConfig
from gender_torch.training.context import RunContext
from gender_torch.training.stage import StageModule

EPOCH_COUNT = 8  # each ends with a TensorBoard snapshot, of which TensorBoard shows ten per tag
SNAPSHOT_SEGMENT_COUNT = 8192
AUDIO_EXAMPLE_SECONDS = 4
MAX_POOL_SEGMENT_COUNT = 1 << 24  # on each rank: 35 minutes at 8 kHz, in 70 MB
MAX_ILLUSTRATED_STAGE_COUNT = 12  # later stages, as of a classifier with many classes, log no images or audio
STEPS_PER_PROGRESS_UPDATE = 1000


def get_min_segment_count(size: int) -> int:
    """Return the fewest segments from which a basis of `size` functions is learned."""
    return 2 * size**2


def _copy_first_samples(clips: Iterable[Tensor], sample_count: int, copies: list[Tensor]) -> Iterator[Tensor]:
    """Yield `clips`, and append their first `sample_count` samples to `copies`."""
    for clip in clips:
        if sample_count:
            copies.append(clip[:sample_count].clone())
            sample_count -= len(copies[-1])
        yield clip


class ICAStage(StageModule):
    """Learns a basis from `clips`, this rank's waveforms (sample_count,) at `config.sample_rate`.

    Epoch boundaries grow quadratically, so that the snapshots sample the early, fast part of learning densely.

    Attributes:
        model: The basis that is learned.
        pca: The PCA basis from which it starts.
        sample: A stratified sample (segment_count, size) of all ranks' segments.
        segment_count: The number of segments in all ranks' clips.
        pool_segment_count: The number of those that are kept for learning.
    """

    def __init__(
        self,
        clips: Iterable[Tensor],
        config: ICABasisConfig,
        schedule: ICATrainerConfig,
        context: RunContext,
        stage: str,
    ) -> None:
        boundaries = sorted({schedule.steps * epoch**2 // EPOCH_COUNT**2 for epoch in range(EPOCH_COUNT + 1)})
        super().__init__(context, stage, len(boundaries) - 1, schedule.steps, "step")
        self.config, self.schedule, self.epoch_boundaries, group = config, schedule, boundaries, context.group
        self.model = Infomax(config.size, config.prior).to(group.device)
        example_clips: list[Tensor] = []
        example_sample_count = AUDIO_EXAMPLE_SECONDS * config.sample_rate
        clips = _copy_first_samples(clips, example_sample_count + 1, example_clips)
        is_format_1 = context.checkpoints.identity.get("use_format_1_calibration")  # such a run drew from all segments
        max_segment_count, seed = None if is_format_1 else MAX_POOL_SEGMENT_COUNT, hash((context.seed, group.rank))
        pool = SegmentPool(clips, config.size, config.preemphasis, group.device, max_segment_count, seed)
        example = SegmentPool(example_clips, config.size, config.preemphasis).samples.clone()
        shards = group.gather_lists([(pool.total_segment_count, pool.shape[0], pool.total_sample_count, example)])
        segment_counts, pool_segment_counts, sample_counts, examples = zip(*shards, strict=True)
        self.segment_count, self.pool_segment_count = sum(segment_counts), sum(pool_segment_counts)
        self.seconds = sum(sample_counts) / config.sample_rate
        self.audio_example = max(examples, key=len)
        if self.segment_count < (min_segment_count := get_min_segment_count(config.size)):
            raise InputError(
                f"{stage}: too little audio: {self.segment_count / config.sample_rate:.2f} s is readable and not "
                f"digital silence, and size={config.size} needs {min_segment_count / config.sample_rate:.2f} s"
            )
        self.rank_weight = pool.total_segment_count / self.segment_count
        local_samples = [sample_stratified_rows(pool, self.rank_weight).cpu()] if self.rank_weight else []
        self.sample = torch.cat(group.gather_lists(local_samples)).to(group.device)
        # A rank without audio must still take part in each reduction, which it does with zero weight.
        self.pool: Rows = pool if self.rank_weight else self.sample
        try:
            self.model.start(self.sample)
        except InputError as error:
            raise InputError(f"{stage}: {error}; try a lower sample_rate or a smaller size") from error
        self.pca = deepcopy(self.model)
        self.is_illustrated = len(context.checkpoints.finished_states) < MAX_ILLUSTRATED_STAGE_COUNT
        self.basis_logger = BasisLogger(context.writer, stage, config.sample_rate)

    def learn_basis(self) -> Infomax:
        """Run the stage, and return `model`."""
        self.run_stage()
        if self.stage in self.context.checkpoints.format_1_stages:  # their checkpoints precede the final refit
            self.model.fit_source_priors(self.sample)
        self._compute_snapshot_statistics(self.step_count)
        return self.model

    def run_epoch(self, epoch: int) -> None:
        schedule, group = self.schedule, self.context.group
        if epoch == 0:
            self.log_snapshot(0)
        steps = range(self.epoch_boundaries[epoch], self.epoch_boundaries[epoch + 1])
        generator = torch.Generator(group.device).manual_seed(hash((self.context.seed, epoch, group.rank)))
        reduce = self._reduce_mean if group.size > 1 else None
        for start in steps[::STEPS_PER_PROGRESS_UPDATE]:
            step_range = range(start, min(start + STEPS_PER_PROGRESS_UPDATE, steps.stop))
            self.model.run_gradient_steps(
                self.pool, step_range, schedule.steps, schedule.block, schedule.rate, generator, reduce
            )
            self.report_progress(step_range.stop)
        self.model.sort_components()
        self.log_snapshot(steps.stop)
        if steps.stop == self.step_count:
            self.model.fit_source_priors(self.sample)

    def log_snapshot(self, step: int) -> None:
        """Write the basis after `step` steps to TensorBoard. Raise `InputError` if it has diverged."""
        statistics = self._compute_snapshot_statistics(step)
        if self.context.group.is_primary:
            self.basis_logger.log_statistics(self.model, statistics, step)
            if self.is_illustrated:
                self.basis_logger.log_images(self.model, step)
            if self.is_illustrated and step == self.step_count and len(self.audio_example):
                self.basis_logger.log_audio(self.model, self.audio_example, self.config.preemphasis, step)

    def _reduce_mean(self, statistic: Tensor) -> Tensor:
        return self.context.group.reduce_sum(statistic.mul_(self.rank_weight))

    def _compute_snapshot_statistics(self, step: int) -> bases.Statistics:
        """These statistics overflow long before the filters do, so they detect divergence."""
        subsample = self.sample[:: max(1, len(self.sample) // SNAPSHOT_SEGMENT_COUNT)]
        statistics = bases.compute_statistics(self.model, subsample)
        if not (statistics.kurtoses.isfinite().all() and math.isfinite(statistics.log_likelihood)):
            rate, block = self.schedule.rate, self.schedule.block
            raise InputError(f"ICA diverged by step {step}: lower the rate ({rate}) or raise the block ({block})")
        return statistics
