"""The textbook recurrences in torch: the definition that the kernels are tested against.

They run on any device, and autograd can differentiate them to any order. Each frame costs several torch calls.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from gender_torch.hmm.backends.protocol import (
    LOG_ZERO,
    ExpectedCounts,
    PackedLattice,
    build_expected_counts,
    get_max_length,
    mask_impossible_scores,
    reduce_log_scores,
)
from gender_torch.tensors.precision import get_accumulator_dtype


class ForwardPass(NamedTuple):
    rows: Tensor  # (frame_count, sequence_count); row_count past a sequence's end
    transitions: Tensor  # (sequence_count, source, target)
    frame_scores: list[Tensor]  # (sequence_count, state_count) each, less their maximum; constant past the end
    end_scores: Tensor  # (sequence_count, state_count)
    exit_scores: Tensor  # the last `frame_scores` plus the final weights
    scores: Tensor  # (sequence_count,)


def run_forward_pass(lattice: PackedLattice, is_viterbi: bool) -> ForwardPass:
    device, row_count = lattice.emissions.device, len(lattice.emissions)
    dtype = get_accumulator_dtype(device)
    emissions, transitions, initial, final = (x.to(dtype).clamp(min=LOG_ZERO) for x in lattice.log_weights)
    frames = torch.arange(max(1, get_max_length(lattice)), device="cpu")[:, None]
    rows = (lattice.starts + frames).masked_fill(frames >= lattice.lengths, row_count).to(device)
    frame_emissions = torch.nn.functional.pad(emissions, (0, 0, 0, 1), value=LOG_ZERO)[rows].unbind()
    is_active = (rows < row_count)[:, :, None]

    frame_scores, log_scale = [initial + frame_emissions[0]], torch.zeros((), dtype=dtype, device=device)
    for frame in range(1, len(rows)):
        scores = reduce_log_scores(frame_scores[-1][:, :, None] + transitions, 1, is_viterbi) + frame_emissions[frame]
        scores = scores.where(is_active[frame], frame_scores[-1])
        peaks = scores.detach().amax(1, keepdim=True)
        frame_scores.append(scores - peaks)
        log_scale = log_scale + peaks
    exit_scores = frame_scores[-1] + final
    scores = mask_impossible_scores(reduce_log_scores(exit_scores + log_scale, 1, is_viterbi))
    transitions = transitions.expand(len(scores), -1, -1)
    return ForwardPass(rows, transitions, frame_scores, frame_scores[-1] + log_scale, exit_scores, scores)


class ReferenceBackend:
    """A `LatticeBackend` that loops over the frames of the padded batch."""

    def compute_scores(self, lattice: PackedLattice, is_viterbi: bool) -> Tensor:
        return run_forward_pass(lattice, is_viterbi).scores

    def compute_end_scores(self, lattice: PackedLattice, is_viterbi: bool) -> Tensor:
        return run_forward_pass(lattice, is_viterbi).end_scores

    def compute_posteriors(self, lattice: PackedLattice) -> Tensor:
        return self.compute_expected_counts(lattice, None)[1].emissions

    def compute_expected_counts(self, lattice: PackedLattice, weights: Tensor | None) -> tuple[Tensor, ExpectedCounts]:
        """Each state's posterior is divided among its sources in proportion to their parts in its forward score."""
        rows, transitions, frame_scores, _, exit_scores, scores = run_forward_pass(lattice, False)
        row_count, state_count = lattice.emissions.shape
        is_active = (rows < row_count)[:, :, None]
        weights = torch.where(scores.isneginf(), 0, 1 if weights is None else weights)
        posteriors, transition_counts = [exit_scores.softmax(1) * weights[:, None]], torch.zeros_like(transitions)
        for frame in reversed(range(1, len(rows))):
            shares = (frame_scores[frame - 1][:, :, None] + transitions).softmax(1)
            counts = shares * posteriors[-1].where(is_active[frame], 0)[:, None]
            transition_counts = transition_counts + counts
            posteriors.append(counts.sum(2).where(is_active[frame], posteriors[-1]))
        table = torch.stack(posteriors[::-1]).to(lattice.emissions.dtype)
        table = table.new_zeros(row_count + 1, state_count).index_add(0, rows.flatten(), table.flatten(0, 1))
        return scores, build_expected_counts(lattice, table[:-1], transition_counts)

    def decode_paths(self, lattice: PackedLattice) -> tuple[Tensor, Tensor]:
        rows, transitions, frame_scores, _, exit_scores, scores = run_forward_pass(lattice, True)
        row_count, states = len(lattice.emissions), [exit_scores.argmax(1)]
        for frame in reversed(range(1, len(rows))):
            incoming = transitions.take_along_dim(states[-1][:, None, None], 2)[:, :, 0]
            states.append((frame_scores[frame - 1] + incoming).argmax(1).where(rows[frame] < row_count, states[-1]))
        table = torch.stack(states[::-1]).where(scores.isfinite(), -1)
        return scores, table.new_full((row_count + 1,), -1).scatter(0, rows.flatten(), table.flatten())[:-1]
