"""Frame-level detection of speech, as opposed to silence, noise, tones and music."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gender_torch.features.framing import Features
from gender_torch.hmm.packed import PackedLattice, decode_paths
from gender_torch.models.config import KINDS, MUSIC, SILENCE, DetectorConfig
from gender_torch.tensors.packing import (
    compute_sliding_max,
    copy_to_device,
    gather_rows,
    get_neighbor_rows,
    get_sequence_indices,
    get_start_rows,
)


class FrameKinds(NamedTuple):
    is_speech: Tensor  # (frame_count,), bool
    probabilities: Tensor  # (frame_count, kind_count) once decoded, by `KINDS`; a binary detector has no columns


class SpeechDetector(nn.Module):
    """`network`'s first output is the logit of speech. Callers apply `features`, so that they can reuse the result."""

    kind_count = 0

    def __init__(self, config: DetectorConfig, features: Features, network: nn.Module) -> None:
        super().__init__()
        self.config, self.features, self.network = config, features, network

    def forward(self, values: Tensor, lengths: Tensor) -> Tensor:
        """Map packed `values` (frame_count, dim), with frame counts `lengths`, to logits (frame_count, outputs)."""
        return self.network(values, lengths)

    def classify_frames(self, values: Tensor, lengths: Tensor) -> FrameKinds:
        """Return the kind of sound in each frame, without waiting for the device. The arguments are `forward`'s."""
        return FrameKinds(self.detect_speech(values, lengths), values[:, :0])

    def decode_kinds(self, kinds: FrameKinds, lengths: Tensor, frame_rate: float) -> FrameKinds:
        """Return the final decisions for the `kinds` of `classify_frames`, which may be resampled to `frame_rate`.

        All tensors are on the CPU.
        """
        return kinds

    def detect_speech(self, values: Tensor, lengths: Tensor) -> Tensor:
        """Return the boolean mask (frame_count,) of speech frames. The arguments are those of `forward`.

        A speech frame lies in a run of at least three positive smoothed logits. Long music has such runs by chance,
        so the sliding maximum of the runs' logits must also exceed log(1 + Σp), where p is the probability of speech
        of each frame of the clip that is not near a run. Silence adds almost nothing to that sum.
        """
        logits, rows = self(values, lengths)[:, 0], get_neighbor_rows(lengths, [1], values.device)[0].T.contiguous()
        for _ in range(self.config.smoothing_pass_count):
            logits = gather_rows(logits, rows).mean(0)
        eroded_logits = gather_rows(logits, rows).amin(0)
        peaks = compute_sliding_max(eroded_logits, lengths, self.config.peak_distances)
        frame_counts = copy_to_device(lengths, logits.device)
        background = torch.segment_reduce(logits.sigmoid() * (peaks <= 0), "sum", lengths=frame_counts, unsafe=True)
        thresholds = background.log1p().repeat_interleave(frame_counts, output_size=len(logits))
        return (gather_rows(eroded_logits, rows).amax(0) > 0) & (peaks > thresholds)


class KindDetector(SpeechDetector):
    """`network`'s outputs are the logits of speech, music and noise. The last feature, the level, gives silence."""

    kind_count = len(KINDS)

    def classify_frames(self, values: Tensor, lengths: Tensor) -> FrameKinds:
        """The network's input does not depend on gain, so two rules compare each frame's level with its clip's.

        Speech far below the clip's other speech is background sound, and other sound far below the clip's level is
        silence. The network's context also raises its logit in the pauses of clear speech, so the threshold rises with
        the largest logit in that context. The probabilities have a last column for `decode_kinds`: the peak level.
        """
        config = self.config.kinds
        assert config is not None
        levels, logits = values[:, -1], self(values, lengths)
        speech_logits = logits[:, 0] - logits[:, 1].logaddexp(logits[:, 2])
        peak_logits, peaks = compute_sliding_max(
            torch.stack([speech_logits, levels], 1), lengths, self.config.peak_distances
        ).T
        speech = (speech_logits - config.contrast * peak_logits.relu()).sigmoid()
        clip_indices = get_sequence_indices(lengths, values.device)
        weights = 10 ** (levels * (config.level_exponent / 10))
        weights = weights[:, None] * torch.stack([speech > 0.5, torch.ones_like(levels)], 1)
        frame_counts, terms = copy_to_device(lengths, values.device), torch.cat([weights * levels[:, None], weights], 1)
        sums = torch.segment_reduce(terms, "sum", lengths=frame_counts, unsafe=True)
        speech_levels, clip_levels = (sums[:, :2] / sums[:, 2:]).nan_to_num_(-math.inf)[clip_indices].T
        speech = speech * (peaks - speech_levels + config.background_range_db).sigmoid()
        silence = (1 - speech) * (clip_levels - config.silence_range_db - levels).sigmoid()
        music = (1 - speech - silence) * (logits[:, 1] - logits[:, 2]).sigmoid()
        return FrameKinds(speech > 0.5, torch.stack([speech, music, 1 - speech - music - silence, silence, peaks], 1))

    def decode_kinds(self, kinds: FrameKinds, lengths: Tensor, frame_rate: float) -> FrameKinds:
        """Viterbi, with one state for each kind. The probabilities become 0 or 1.

        `min_level_db` applies afterwards, so that the gain cannot affect which frames are speech.
        """
        config, count = self.config.kinds, self.kind_count
        assert config is not None
        probabilities, peaks = kinds.probabilities[:, :count].numpy(), kinds.probabilities[:, count].numpy()
        emissions = np.log(probabilities.clip(config.min_probability, order="C")) * (config.scale / frame_rate)
        penalties = np.full((count, count), config.pause_penalty_nats, np.float32)
        penalties[KINDS.index(MUSIC), :] = penalties[:, KINDS.index(MUSIC)] = config.music_penalty_nats
        np.fill_diagonal(penalties, 0)
        uniform = torch.zeros(1, count)
        tables = torch.from_numpy(emissions), get_start_rows(lengths), lengths, torch.from_numpy(-penalties[None])
        path = decode_paths(PackedLattice(*tables, uniform, uniform)).numpy()
        path = np.where((path > 0) & (peaks < config.min_level_db), KINDS.index(SILENCE), path)
        is_kind = path[:, None] == np.arange(count)
        return FrameKinds(torch.from_numpy(path == 0), torch.from_numpy(is_kind.astype(np.float32)))
