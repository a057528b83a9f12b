"""Features → emission scores → lattice. Every classifier is this one module, built from different parts."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gender_torch.features.framing import Features
from gender_torch.hmm import HMM
from gender_torch.hmm.model import stack_log_weights
from gender_torch.hmm.packed import PackedLattice, compute_log_likelihood, compute_viterbi_scores
from gender_torch.models.calibration import Calibration
from gender_torch.models.config import ClassifierConfig, Scoring
from gender_torch.models.detector import FrameKinds, SpeechDetector
from gender_torch.models.encoder import Encoder
from gender_torch.models.refiner import Refiner
from gender_torch.models.stacking import EmissionFunction, stack_emissions
from gender_torch.tensors.packing import (
    PackedSequences,
    concatenate_ranges,
    copy_to_device,
    get_start_rows,
    remove_padding,
    repeat_for_rows,
)
from gender_torch.tensors.precision import full_precision

MIN_POOLED_FRAME_COUNT = 1000


class FrameEmissions(NamedTuple):
    """What the networks compute for the packed frames of a batch of clips."""

    log_emissions: Tensor  # (class_count, frame_count, state_count)
    is_speech: Tensor  # (frame_count,), bool
    lengths: Tensor  # (clip_count,), on the CPU
    kind_probabilities: Tensor  # (frame_count, kind_count), as in `FrameKinds`


class FrameScores(NamedTuple):
    """The packed frames of a batch of clips, on the CPU."""

    log_scores: Tensor  # (frame_count, class_count), relative to the last class; zero where there is no speech
    is_speech: Tensor  # (frame_count,), bool
    lengths: Tensor  # (clip_count,)
    kind_probabilities: Tensor  # (frame_count, kind_count), as in `FrameKinds`


class SequenceClassifier(nn.Module):
    """One HMM for each class: `hmms[i]` scores `labels[i]`. Samples are at `sample_rate`, on `device`."""

    def __init__(
        self,
        config: ClassifierConfig,
        features: Features,
        hmms: Sequence[HMM],
        encoder: Encoder | None = None,
        detector: SpeechDetector | None = None,
        refiner: Refiner | None = None,
    ) -> None:
        super().__init__()
        self.config, self.features, self.encoder, self.detector = config, features, encoder, detector
        self.refiner = refiner
        self.hmms: Any = nn.ModuleList(hmms)
        self.calibration = Calibration()
        self.training_digests: bytes | None = None  # identifies the training data for `evaluate`; None if unknown
        self._min_frame_counts: dict[bytes, int] = {}  # by the content of `HMM.allowed`
        self._emission_function: EmissionFunction | None = None  # this and the next are set by `freeze_classes`
        self._log_weights: list[Tensor] | None = None

    @property
    def labels(self) -> tuple[str, ...]:
        return self.config.labels

    @property
    def sample_rate(self) -> int:
        return self.features.sample_rate

    @property
    def device(self) -> torch.device:
        return self.hmms[0].logits.device

    @property
    def kind_count(self) -> int:
        """The number of `KINDS` that the detector tells apart: all of them, or 0 if it is binary or absent."""
        return 0 if self.detector is None else self.detector.kind_count

    def get_min_frame_count(self) -> int:
        """Return the smallest number of frames that every HMM can score."""
        graphs = torch.stack([hmm.allowed for hmm in self.hmms]).cpu().numpy()
        keys = [graph.tobytes() for graph in graphs]
        for key, hmm in zip(keys, self.hmms, strict=True):
            if key not in self._min_frame_counts:
                self._min_frame_counts[key] = hmm.get_min_frame_count()
        return max(map(self._min_frame_counts.__getitem__, keys))

    @torch.no_grad()
    @full_precision()
    def freeze_classes(self) -> Self:
        """Return a shallow copy for inference, which stacks the parameters of the HMMs once instead of at each call."""
        frozen = copy.copy(self)
        frozen._emission_function = stack_emissions([hmm.emission for hmm in self.hmms])
        frozen._log_weights = [weights.cpu() for weights in stack_log_weights(self.hmms)]
        return frozen

    def set_detector(self, detector: SpeechDetector | None) -> None:
        """Replace the speech detector, in `config` too. With None, every frame is speech."""
        self.detector = detector
        self.config = replace(self.config, detector=None if detector is None else detector.config)

    def set_refiner(self, refiner: Refiner | None) -> None:
        """Replace the refiner, in `config` too. With None, the scores are those of the encoder and the HMMs alone."""
        self.refiner = refiner
        self.config = replace(self.config, refiner=None if refiner is None else refiner.config)

    def set_min_silence_ms(self, min_silence_ms: float | None) -> None:
        """Change the shortest digital silence that is ignored, in `config` too, before training the model further."""
        self.features.config = feature_config = replace(self.config.features, min_silence_ms=min_silence_ms)
        self.config = replace(self.config, features=feature_config)

    @full_precision()
    def forward(self, samples: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Map padded `samples` (batch, sample_count), with `lengths` (batch,), to log scores (batch, class_count).

        Digital silence is removed, but the speech detector is not applied.
        """
        clips = [self.features.remove_silence(clip) for clip in remove_padding(samples, lengths)]
        values, frame_counts = self.features.packed(clips)
        log_emissions = self.compute_emissions(values, frame_counts)
        if self.refiner is not None:
            log_emissions = self.refiner(log_emissions, clips, frame_counts, values.new_ones(len(values)))
        return self.score_sequences(log_emissions, frame_counts)

    @full_precision()
    def compute_emissions(self, values: Tensor, lengths: Tensor) -> Tensor:
        """Map packed features `values` (frame_count, dim) to log emissions (class_count, frame_count, state_count).

        `lengths` (clip_count,) are the clips' frame counts, on the CPU.
        """
        values = values if self.encoder is None else self.encoder(values, lengths)
        return (self._emission_function or stack_emissions([hmm.emission for hmm in self.hmms]))(values).float()

    def score_sequences(self, emissions: Tensor, lengths: Tensor, scoring: Scoring | None = None) -> Tensor:
        """Return the log scores (clip_count, class_count) of `emissions` and `lengths`, in one lattice call.

        The shapes are those of `compute_emissions`. `scoring` overrides the config's; only `forward` has a gradient.
        """
        graphs = self._log_weights or stack_log_weights(self.hmms)
        weights = [
            copy_to_device(table, emissions.device)[:, None].expand(-1, len(lengths), *table.shape[1:]).flatten(0, 1)
            for table in graphs
        ]
        all_lengths = lengths.repeat(len(self.hmms))
        lattice = PackedLattice(emissions.flatten(0, 1), get_start_rows(all_lengths), all_lengths, *weights)
        is_viterbi = (scoring or self.config.model.scoring) == "viterbi"
        scores = compute_viterbi_scores(lattice) if is_viterbi else compute_log_likelihood(lattice)
        return scores.view(len(self.hmms), -1).T

    def score_frames(self, clips: Sequence[Tensor], detector_clips: Sequence[Tensor] | None = None) -> FrameScores:
        """Return `distribute_scores` of `compute_frame_emissions(clips, detector_clips)`."""
        return self.distribute_scores(self.compute_frame_emissions(clips, detector_clips))

    @full_precision()
    def compute_frame_emissions(
        self, clips: Sequence[Tensor], detector_clips: Sequence[Tensor] | None = None
    ) -> FrameEmissions:
        """Run the features and the networks on `clips`, each (sample_count,), without waiting for the device.

        `detector_clips` are the same clips at the detector's sample rate, if that differs. The caller removes digital
        silence, as `features.remove_silence` does.
        """
        features = self.features.packed(clips)
        is_speech, kind_probabilities = self._classify_frames(features, detector_clips or clips)
        log_emissions = self.compute_emissions(*features).contiguous()
        if self.refiner is not None:
            log_emissions = self.refiner(log_emissions, clips, features.lengths, is_speech)
        return FrameEmissions(log_emissions, is_speech, features.lengths, kind_probabilities)

    @torch.no_grad()
    def distribute_scores(self, frames: FrameEmissions) -> FrameScores:
        """Score each clip's speech `frames` as one sequence, on the CPU, and distribute the score over those frames.

        A frame gets its largest emission score, plus an equal share of the difference between the sum of those and
        the lattice's score.
        """
        kinds = FrameKinds(frames.is_speech.cpu(), frames.kind_probabilities.cpu())
        if self.detector is not None:
            kinds = self.detector.decode_kinds(kinds, frames.lengths, self.features.frame_rate)
        is_speech, emissions = kinds.is_speech, frames.log_emissions.numpy(force=True)
        speech_rows, log_scores = is_speech.numpy().nonzero()[0], np.zeros(emissions.shape[:2], np.float32)
        if len(speech_rows):
            bounds = np.array(sorted({0, *speech_rows.searchsorted(frames.lengths.numpy().cumsum()).tolist()}))
            speech_counts = bounds[1:] - bounds[:-1]  # of the clips that have speech
            if len(speech_rows) < len(is_speech):
                emissions = emissions.take(speech_rows, 1)
            table = torch.from_numpy(np.ascontiguousarray(emissions))
            clip_scores = self.score_sequences(table, torch.from_numpy(speech_counts)).numpy().T
            # Subtracting the last class removes the large term that all classes share, so that float32 is accurate.
            with np.errstate(invalid="ignore"):  # a clip with too few speech frames for the graph scores −inf
                local_scores = _compute_state_maxima(table).numpy()
                local_scores -= local_scores[-1].copy()
                totals = np.add.reduceat(local_scores, bounds[:-1], 1, np.float64)
                shares = (clip_scores - clip_scores[-1] - totals) / speech_counts
            local_scores += np.where(np.isfinite(shares), shares, 0).astype(np.float32).repeat(speech_counts, 1)
            log_scores[:, speech_rows] = local_scores
        return FrameScores(torch.from_numpy(log_scores.T), is_speech, frames.lengths, kinds.probabilities)

    def _classify_frames(self, features: PackedSequences, detector_clips: Sequence[Tensor]) -> FrameKinds:
        if self.detector is None:
            return FrameKinds(torch.ones_like(features.values[:, 0], dtype=torch.bool), features.values[:, :0])
        source, target = self.detector.features, self.features
        if replace(source.config, min_silence_ms=target.min_silence_ms) == target.config:
            return self.detector.classify_frames(*features)
        values, source_lengths = source.packed(
            [
                F.pad(clip, (0, source.window - len(clip))) if clip.shape[0] < source.window else clip
                for clip in detector_clips
            ]
        )
        # Each frame takes the decision of the detector's frame whose center is nearest to its own.
        lengths, device = features.lengths, values.device
        frame_indices = concatenate_ranges(torch.zeros_like(lengths), lengths, device)
        centers = (frame_indices * target.hop + target.window // 2) * source.sample_rate // target.sample_rate
        nearest = ((centers - (source.window - source.hop) // 2) // source.hop).clamp(min=0)
        rows = nearest.minimum(repeat_for_rows(source_lengths - 1, lengths, device))
        rows += repeat_for_rows(get_start_rows(source_lengths), lengths, device)
        return FrameKinds(*(table[rows] for table in self.detector.classify_frames(values, source_lengths)))


def _compute_state_maxima(emissions: Tensor) -> Tensor:
    """Return `emissions.amax(2)`. Pooling is faster on many frames, but starts torch's threads even for one."""
    if emissions.shape[1] < MIN_POOLED_FRAME_COUNT:
        return emissions.amax(2)
    return F.max_pool1d(emissions, emissions.shape[2])[..., 0]
