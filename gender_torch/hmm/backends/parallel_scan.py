"""Few long sequences as many short ones, on any backend.

Time is cut into chunks. A forward pass from every preceding state gives each chunk's transfer matrix, and their
products give the scores that reach each boundary from both sides. With those as its initial and final weights, a chunk
is an ordinary sequence. This multiplies the work by about the state count.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from gender_torch.hmm.backends.protocol import (
    LOG_ZERO,
    ExpectedCounts,
    LatticeBackend,
    PackedLattice,
    build_expected_counts,
    mask_impossible_scores,
    reduce_log_scores,
)
from gender_torch.tensors.precision import get_accumulator_dtype


def propagate_scores(scores: Tensor, transfers: Tensor, is_viterbi: bool) -> Tensor:
    """Return `scores` (sequence_count, state_count) and its running products with `transfers`, stacked along axis 1.

    `transfers` is (sequence_count, transfer_count, source, target).
    """
    products = [scores]
    for transfer in transfers.unbind(1):
        products.append(reduce_log_scores(products[-1][:, :, None] + transfer, 1, is_viterbi))
    return torch.stack(products, 1)


class ChunkedLattice(NamedTuple):
    chunks: PackedLattice  # sequence_count × chunk_count sequences, whose initial and final weights are not set
    transitions: Tensor  # (1 or sequence_count, 1, source, target)
    initial: Tensor  # (sequence_count, 1, state_count)
    final: Tensor  # (sequence_count, state_count)
    transfers: Tensor  # (sequence_count, chunk_count − 1, state before the chunk, its last state), from the second
    end_scores: Tensor  # (sequence_count, chunk_count, state_count): forward scores at each chunk's last frame
    scores: Tensor  # (sequence_count,)

    def build_chunks(self, entry_scores: Tensor, exit_scores: Tensor) -> PackedLattice:
        """Return the chunks with initial weights `entry_scores` (from the second chunk on) and final `exit_scores`."""
        initial = torch.cat([self.initial, entry_scores], 1)
        exit_scores = exit_scores.where(self.scores[:, None, None] > LOG_ZERO, LOG_ZERO)
        return self.chunks._replace(initial=initial.flatten(0, 1), final=exit_scores.flatten(0, 1))


class ParallelScan(NamedTuple):
    """A `LatticeBackend` that runs `backend` on `chunk_count` chunks of each sequence."""

    backend: LatticeBackend
    chunk_count: int
    propagate: Callable[[Tensor, Tensor, bool], Tensor] = propagate_scores

    def _run_forward_pass(self, lattice: PackedLattice, is_viterbi: bool) -> ChunkedLattice:
        emissions, starts, lengths = lattice[:3]
        sequence_count, state_count, dtype = len(starts), emissions.shape[1], get_accumulator_dtype(emissions.device)
        transitions, initial, final = (x.to(dtype).clamp(min=LOG_ZERO) for x in lattice.log_weights[1:])
        transitions, initial = transitions[:, None], initial.expand(sequence_count, -1)[:, None]
        bounds = -(-lengths[:, None] * torch.arange(self.chunk_count + 1, device="cpu") // self.chunk_count)
        chunks = lattice._replace(starts=(starts[:, None] + bounds[:, :-1]).flatten(), lengths=bounds.diff().flatten())
        chunks = chunks._replace(transitions=_repeat_unless_shared(lattice.transitions, self.chunk_count))

        entry_scores = transitions.expand(sequence_count, self.chunk_count - 1, -1, -1)
        entry_scores = torch.cat([initial[:, :, None].expand(-1, -1, state_count, -1), entry_scores], 1)
        replicas = PackedLattice(
            emissions,
            chunks.starts.repeat_interleave(state_count),
            chunks.lengths.repeat_interleave(state_count),
            _repeat_unless_shared(chunks.transitions, state_count),
            entry_scores.flatten(0, 2),
            final.new_zeros(1, state_count),
        )
        transfers = self.backend.compute_end_scores(replicas, is_viterbi).clamp(min=LOG_ZERO).view(entry_scores.shape)
        is_empty = (bounds[:, 1:].diff() == 0).to(emissions.device, non_blocking=emissions.is_cuda)[:, :, None, None]
        first_scores, transfers = (
            transfers[:, 0, 0],
            torch.where(is_empty, _build_one_hot_scores(final), transfers[:, 1:]),
        )
        end_scores, final = self.propagate(first_scores, transfers, is_viterbi), final.expand(sequence_count, -1)
        scores = mask_impossible_scores(reduce_log_scores(end_scores[:, -1] + final, 1, is_viterbi))
        return ChunkedLattice(chunks, transitions, initial, final, transfers, end_scores, scores)

    def prepare_chunks(self, lattice: PackedLattice) -> tuple[Tensor, Tensor, PackedLattice]:
        """Return the scores, the forward scores of the transitions between chunks, and the chunks as a lattice."""
        chunked = self._run_forward_pass(lattice, False)
        exit_scores = self.propagate(chunked.final, chunked.transfers.flip(1).mT, False).flip(1)
        junctions = chunked.end_scores[:, :-1, :, None] + chunked.transitions
        return chunked.scores, junctions, chunked.build_chunks(junctions.logsumexp(2), exit_scores)

    def compute_scores(self, lattice: PackedLattice, is_viterbi: bool) -> Tensor:
        return self._run_forward_pass(lattice, is_viterbi).scores

    def compute_end_scores(self, lattice: PackedLattice, is_viterbi: bool) -> Tensor:
        return self._run_forward_pass(lattice, is_viterbi).end_scores[:, -1]

    def compute_posteriors(self, lattice: PackedLattice) -> Tensor:
        return self.backend.compute_posteriors(self.prepare_chunks(lattice)[2])

    def compute_expected_counts(self, lattice: PackedLattice, weights: Tensor | None) -> tuple[Tensor, ExpectedCounts]:
        scores, junctions, chunks = self.prepare_chunks(lattice)
        weights = None if weights is None else weights.repeat_interleave(self.chunk_count)
        counts = self.backend.compute_expected_counts(chunks, weights)[1]
        entry_counts = counts.initial.unflatten(0, (len(scores), -1))[:, 1:, None]
        junction_counts = (junctions.softmax(2) * entry_counts).sum(1).sum_to_size(lattice.transitions.shape)
        transition_counts = counts.transitions.unflatten(0, (len(lattice.transitions), -1)).sum(1) + junction_counts
        return scores, build_expected_counts(lattice, counts.emissions, transition_counts)

    def decode_paths(self, lattice: PackedLattice) -> tuple[Tensor, Tensor]:
        """The state at each boundary is fixed first, or two chunks could resolve a tie differently."""
        chunked = self._run_forward_pass(lattice, True)
        one_hot_scores = _build_one_hot_scores(chunked.final)
        last_states = (chunked.end_scores[:, -1] + chunked.final).argmax(1)
        backpointers = (chunked.end_scores[:, :-1, :, None] + chunked.transfers).argmax(2)
        exit_scores = self.propagate(one_hot_scores[last_states], one_hot_scores[backpointers.flip(1)], True).flip(1)
        entry_scores = (exit_scores[:, :-1, :, None] + chunked.transitions).amax(2)
        return chunked.scores, self.backend.decode_paths(chunked.build_chunks(entry_scores, exit_scores))[1]


def _build_one_hot_scores(like: Tensor) -> Tensor:
    """Return the identity matrix of the log semiring, for as many states as the last axis of `like` has."""
    return (1 - torch.eye(like.shape[-1], dtype=like.dtype, device=like.device)) * LOG_ZERO


def _repeat_unless_shared(transitions: Tensor, count: int) -> Tensor:
    return transitions if len(transitions) == 1 else transitions.repeat_interleave(count, 0)
