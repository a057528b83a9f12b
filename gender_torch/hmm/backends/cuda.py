"""The backend for CUDA tensors: allocates the outputs, and launches and verifies the Triton kernels."""

import math
import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gender_torch.hmm.backends import triton_kernels
from gender_torch.hmm.backends.parallel_scan import ParallelScan
from gender_torch.hmm.backends.protocol import (
    MAX_SCALED_RANGE,
    ExpectedCounts,
    LatticeBackend,
    PackedLattice,
    build_expected_counts,
    get_max_length,
)
from gender_torch.hmm.backends.reference import ReferenceBackend

WARP_COUNTS = {8: 1, 16: 1, 32: 4, 64: 8, 128: 16}  # for each side of a tile
MAX_TILE_SIDE, LOOPED_TILE_SIDE = max(WARP_COUNTS), 64  # more states than the first are tiled by the second
MAX_WIDE_STATE_COUNT, WIDE_BLOCK_SIZE = 8, 64
MAX_TRANSITION_COUNT_SIZE = 1 << 26  # per-sequence transition counts that are held at once
# Estimates for choosing a scan. The first is in time steps of one program.
SCAN_LAUNCH_COST = 3000
CONCURRENT_WARP_COUNT = 2048  # that a large GPU runs at full speed

_launch_lock = threading.Lock()  # or every thread that reached a kernel first would compile it


def _get_tile_side(state_count: int) -> int:
    return min((side for side in WARP_COUNTS if side >= state_count), default=LOOPED_TILE_SIDE)


def _launch_kernel(kernel: Any, program_count: int, *arguments: Any, **options: Any) -> None:
    """Launch `kernel` on the device of its first argument."""
    options.setdefault("num_warps", WARP_COUNTS.get(options.get("TILE", 0)))
    if program_count:
        with _launch_lock, torch.cuda.device_of(arguments[0]):
            kernel[(program_count,)](*arguments, enable_fp_fusion=False, **options)


def _get_strided_weights(weights: Tensor, dtype: torch.dtype) -> tuple[Tensor, int]:
    """Return contiguous `weights`, and the stride from one sequence's to the next."""
    return weights.to(dtype).contiguous(), 0 if weights.shape[0] == 1 else math.prod(weights.shape[1:])


def propagate_scores(scores: Tensor, transfers: Tensor, is_viterbi: bool) -> Tensor:
    """`parallel_scan.propagate_scores` in one launch."""
    sequence_count, transfer_count, state_count, _ = transfers.shape
    products = scores[:, None].repeat(1, transfer_count + 1, 1)
    arguments = transfers.contiguous(), products, transfer_count, state_count
    options = {"IS_VITERBI": is_viterbi, "TILE": _get_tile_side(state_count)}
    _launch_kernel(triton_kernels.propagate_scores, sequence_count, *arguments, **options)
    return products


class ForwardPass(NamedTuple):
    scores: Tensor
    end_scores: Tensor
    path: Tensor
    covers_all_rows: bool
    shared_arguments: tuple  # the last arguments of both the forward and the backward kernel


class TritonKernels(NamedTuple):
    """A `LatticeBackend` with one program per sequence, or with `is_wide` one thread, whatever their lengths."""

    is_wide: bool = False
    min_dtype: torch.dtype = torch.float32  # to compute in

    def _run_forward_pass(self, lattice: PackedLattice, is_viterbi: bool, stores_table: bool) -> ForwardPass:
        emissions, starts, lengths, transitions, initial, final = lattice
        (row_count, state_count), sequence_count = emissions.shape, len(starts)
        dtype, is_tiled = torch.promote_types(emissions.dtype, self.min_dtype), state_count > MAX_TILE_SIDE
        length = row_count // max(1, sequence_count)
        is_uniform = 0 < length * sequence_count == row_count and bool((lengths == length).all())
        is_uniform = is_uniform and torch.equal(starts, torch.arange(0, row_count, length, device="cpu"))
        covers_all_rows = is_uniform or int(lengths.sum()) == row_count
        path = emissions.new_empty(max(1, row_count * (is_viterbi and stores_table)), dtype=torch.long)
        if is_viterbi and stores_table and not covers_all_rows:
            path.fill_(-1)
        spans = path if is_uniform else torch.stack([starts, lengths], 1).to(path.device, non_blocking=True)
        table_dtype = dtype if not is_viterbi else torch.int32 if is_tiled else torch.int8
        table = emissions.new_empty(max(1, row_count * stores_table), state_count, dtype=table_dtype)
        end_scores = emissions.new_empty(sequence_count, state_count, dtype=torch.float64)
        scores, graph = end_scores.new_empty(sequence_count), _get_strided_weights(transitions, dtype)
        scratch = graph[0].new_empty(sequence_count, 3, state_count) if is_tiled else graph[0]
        shared_arguments = (
            *(sequence_count, spans, length if is_uniform else 0, *graph, *_get_strided_weights(final, torch.float64)),
            *(table, end_scores, scores, scratch, state_count),
        )
        arguments = (
            *(emissions, *emissions.stride(), *_get_strided_weights(initial, torch.float64), path, int(stores_table)),
            *shared_arguments,
        )
        if self.is_wide and not is_viterbi and state_count <= MAX_WIDE_STATE_COUNT:
            options = {"STATE_COUNT": state_count, "BLOCK": WIDE_BLOCK_SIZE, "num_warps": WIDE_BLOCK_SIZE // 32}
            program_count = -(-sequence_count // WIDE_BLOCK_SIZE)
            _launch_kernel(triton_kernels.run_wide_forward_pass, program_count, *arguments, **options)
        else:
            kernel = triton_kernels.run_tiled_forward_pass if is_tiled else triton_kernels.run_forward_pass
            _launch_kernel(kernel, sequence_count, *arguments, IS_VITERBI=is_viterbi, TILE=_get_tile_side(state_count))
        return ForwardPass(scores, end_scores, path[:row_count], covers_all_rows, shared_arguments)

    def _run_both_passes(
        self, lattice: PackedLattice, weights: Tensor | None, counts_transitions: bool, posteriors: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the scores, the posteriors, and with `counts_transitions` each sequence's transition counts."""
        forward = self._run_forward_pass(lattice, False, True)
        emissions, scores, state_count = lattice.emissions, forward.scores, lattice.emissions.shape[1]
        if posteriors is None:
            posteriors = (emissions.new_empty if forward.covers_all_rows else emissions.new_zeros)(emissions.shape)
        counts, is_tiled = scores, state_count > MAX_TILE_SIDE
        if counts_transitions:  # in float64 where the registers have room for it
            dtype = torch.promote_types(emissions.dtype, self.min_dtype) if 32 < state_count <= MAX_TILE_SIDE else None
            counts = scores.new_zeros(len(scores), state_count, state_count, dtype=dtype)
        arguments = scores if weights is None else weights.double().contiguous(), int(weights is not None)
        _launch_kernel(
            triton_kernels.run_tiled_backward_pass if is_tiled else triton_kernels.run_backward_pass,
            len(scores),
            *(*arguments, posteriors, counts, *forward.shared_arguments),
            COUNTS_TRANSITIONS=counts_transitions,
            TILE=_get_tile_side(state_count),
        )
        return scores, posteriors, counts

    def compute_scores(self, lattice: PackedLattice, is_viterbi: bool) -> Tensor:
        return self._run_forward_pass(lattice, is_viterbi, False).scores

    def compute_end_scores(self, lattice: PackedLattice, is_viterbi: bool) -> Tensor:
        return self._run_forward_pass(lattice, is_viterbi, False).end_scores

    def compute_posteriors(self, lattice: PackedLattice) -> Tensor:
        return self._run_both_passes(lattice, None, False)[1]

    def compute_expected_counts(self, lattice: PackedLattice, weights: Tensor | None) -> tuple[Tensor, ExpectedCounts]:
        group_size = max(1, MAX_TRANSITION_COUNT_SIZE // lattice.emissions.shape[1] ** 2)
        if len(lattice.transitions) > 1 or len(lattice.starts) <= group_size:
            scores, posteriors, counts = self._run_both_passes(lattice, weights, True)
            return scores, build_expected_counts(lattice, posteriors, counts)
        posteriors, group_scores, group_counts = lattice.emissions.new_zeros(lattice.emissions.shape), [], []
        for first in range(0, len(lattice.starts), group_size):
            members = slice(first, first + group_size)
            group = PackedLattice(lattice.emissions, *(x if len(x) == 1 else x[members] for x in lattice[1:]))
            scores, _, counts = self._run_both_passes(
                group, None if weights is None else weights[members], True, posteriors
            )
            group_scores.append(scores)
            group_counts.append(counts.sum(0, dtype=torch.float64))
        return torch.cat(group_scores), build_expected_counts(lattice, posteriors, torch.stack(group_counts))

    def decode_paths(self, lattice: PackedLattice) -> tuple[Tensor, Tensor]:
        forward = self._run_forward_pass(lattice, True, True)
        return forward.scores, forward.path


class LongSequenceKernels(NamedTuple):
    """A `LatticeBackend` for long sequences: scans them if they are too few to fill the device, and keeps precision."""

    is_wide: bool = False

    def _select_backend(self, lattice: PackedLattice, needs_posteriors: bool) -> LatticeBackend:
        transitions, frame_count, state_count = lattice.transitions, get_max_length(lattice), lattice.emissions.shape[1]
        is_precise = needs_posteriors and not transitions.amax() - transitions.amin() < MAX_SCALED_RANGE
        kernels = TritonKernels(self.is_wide, torch.float64 if is_precise else torch.float32)
        program_count = CONCURRENT_WARP_COUNT // WARP_COUNTS[_get_tile_side(state_count)]
        chunk_count = math.isqrt(frame_count)
        # Every sequence gets `chunk_count` transfer matrices, however short it is.
        step_count = (int(lattice.lengths.sum()) + 4 * chunk_count * len(lattice.starts)) * (state_count + 1)
        if state_count <= MAX_TILE_SIDE and SCAN_LAUNCH_COST + step_count / program_count < frame_count:
            return ParallelScan(kernels, chunk_count, propagate_scores)
        return kernels

    def compute_scores(self, lattice: PackedLattice, is_viterbi: bool) -> Tensor:
        return self._select_backend(lattice, False).compute_scores(lattice, is_viterbi)

    def compute_end_scores(self, lattice: PackedLattice, is_viterbi: bool) -> Tensor:
        return self._select_backend(lattice, False).compute_end_scores(lattice, is_viterbi)

    def compute_posteriors(self, lattice: PackedLattice) -> Tensor:
        return self._select_backend(lattice, True).compute_posteriors(lattice)

    def compute_expected_counts(self, lattice: PackedLattice, weights: Tensor | None) -> tuple[Tensor, ExpectedCounts]:
        return self._select_backend(lattice, True).compute_expected_counts(lattice, weights)

    def decode_paths(self, lattice: PackedLattice) -> tuple[Tensor, Tensor]:
        return self._select_backend(lattice, False).decode_paths(lattice)


def _build_test_lattice(dtype: torch.dtype, state_count: int) -> PackedLattice:
    """Return a dense and a banded sequence, an impossible one and an empty one, on the CPU."""
    generator, shapes = torch.Generator().manual_seed(0), [(11,), (4, state_count), (4,), (4,)]
    emissions, transitions, initial, final = (
        torch.randn(*shape, state_count, generator=generator, dtype=dtype, device="cpu") for shape in shapes
    )
    transitions[1].masked_fill_(torch.ones_like(transitions[1]).triu().tril(1) == 0, -math.inf)
    emissions[9] = -math.inf
    starts, lengths = torch.tensor([[0, 4, 8, 10], [4, 4, 2, 0]], device="cpu")
    return PackedLattice(emissions, starts, lengths, transitions, initial, final)


def _compute_test_outputs(backend: LatticeBackend, lattice: PackedLattice, is_viterbi: bool) -> list[Tensor]:
    if is_viterbi:
        return list(backend.decode_paths(lattice))
    scores, counts = backend.compute_expected_counts(lattice, None)
    return [scores, *counts, backend.compute_posteriors(lattice)]


def load_verified_backend(
    is_viterbi: bool, dtype: torch.dtype, state_count: int, device: torch.device, is_long: bool
) -> LatticeBackend:
    """Return the kernels for lattices of this kind, or raise if they disagree with the reference on a small problem.

    `is_long` is for sequences of more than `MAX_SHORT_FRAME_COUNT` frames.
    """
    variants: list[LatticeBackend] = [TritonKernels()]
    if is_long and not is_viterbi:
        variants.append(TritonKernels(min_dtype=torch.float64))
    if is_long and state_count <= MAX_TILE_SIDE:
        variants.append(ParallelScan(variants[0], 2, propagate_scores))
    lattice = _build_test_lattice(dtype, state_count)
    expected_outputs = _compute_test_outputs(ReferenceBackend(), lattice, is_viterbi)
    lattice = PackedLattice(*(x.to(device) if x.is_floating_point() else x for x in lattice))
    for variant in variants:
        for actual, expected in zip(_compute_test_outputs(variant, lattice, is_viterbi), expected_outputs, strict=True):
            if not torch.allclose(actual.cpu(), expected, rtol=1e-4, atol=1e-4):
                raise ArithmeticError(f"their results for {state_count} states in {dtype} differ from the reference")
    return LongSequenceKernels() if is_long else TritonKernels()
