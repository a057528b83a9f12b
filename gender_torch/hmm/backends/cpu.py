"""The backend for CPU tensors: allocates the outputs, and chooses how long sequences are divided among threads."""

import math

import numpy as np
import torch
from torch import Tensor

from gender_torch.hmm.backends.cpu_arguments import (
    MAX_SMALL_SCORE_COUNT,
    RUN_BACKWARD,
    RUN_FORWARD,
)
from gender_torch.hmm.backends.cpu_calls import KernelCall, Outputs
from gender_torch.hmm.backends.parallel_scan import ParallelScan
from gender_torch.hmm.backends.protocol import (
    LOG_ZERO,
    ExpectedCounts,
    PackedLattice,
    build_expected_counts,
    mask_impossible_scores,
    reduce_log_scores,
)

MAX_SPLIT_SEQUENCES_PER_THREAD = 8
NUMPY_DTYPES = {torch.float32: np.float32, torch.float64: np.float64}


def _prepare_call(lattice: PackedLattice, is_viterbi: bool, outputs: Outputs, is_split: bool = False) -> KernelCall:
    starts, lengths = lattice.starts.contiguous().numpy(), lattice.lengths.contiguous().numpy()
    return KernelCall(lattice.log_weights, starts, lengths, int(lengths.max(initial=0)), is_viterbi, outputs, is_split)


def _run_from_both_ends(lattice: PackedLattice, is_viterbi: bool, outputs: Outputs) -> tuple[Tensor, Tensor | None]:
    """Run each sequence as two: its first half, and its second half reversed. This adds no work per frame.

    Each half's forward scores at the middle are, across one transition, the final weights of the other half.
    """
    emissions, starts, lengths, *graph = lattice
    transitions, initial, final = (x.expand(len(starts), *x.shape[1:]) for x in graph)
    first_lengths, entry_scores = lengths // 2, torch.cat([initial.double(), final.double()])
    halves = PackedLattice(
        emissions,
        torch.cat([starts, starts + first_lengths]),
        torch.cat([first_lengths, lengths - first_lengths]),
        torch.cat([transitions, transitions.mT]),
        entry_scores,
        entry_scores,
    )
    outputs = outputs._replace(end_scores=(end_scores := np.empty(entry_scores.shape)))
    call = _prepare_call(halves, is_viterbi, outputs, is_split=True)
    call.run_passes(RUN_FORWARD, Outputs(outputs.frame_outputs, end_scores=end_scores))
    first, second = torch.from_numpy(end_scores).chunk(2)
    junctions = (first[:, :, None] + transitions + second[:, None]).flatten(1)
    scores = mask_impossible_scores(reduce_log_scores(junctions, 1, is_viterbi))
    if outputs.frame_outputs is None:
        return scores, None

    if is_viterbi:
        is_best = torch.zeros_like(junctions).scatter_(1, junctions.argmax(1, keepdim=True), 1).view(transitions.shape)
        call.final = torch.cat([is_best.amax(2), is_best.amax(1)]).log_()
    else:
        call.final = torch.cat([transitions + second[:, None], transitions.mT + first[:, None]]).logsumexp(2)
    call.final.masked_fill_(scores.isneginf().repeat(2)[:, None], LOG_ZERO)
    call.final.masked_fill_(scores.isnan().repeat(2)[:, None], math.nan)
    weights = torch.ones_like(scores) if outputs.weights is None else torch.from_numpy(outputs.weights)
    counts = call.run_passes(RUN_BACKWARD, outputs._replace(weights=weights.repeat(2).numpy()))[1]
    call.release_workspace()
    if counts is None:
        return scores, None
    first_counts, second_counts = torch.from_numpy(counts).chunk(2)
    junction_counts = (junctions.softmax(1) * weights[:, None]).masked_fill_(scores.isneginf()[:, None], 0)
    return scores, first_counts + second_counts.mT + junction_counts.view(transitions.shape)


def _has_idle_threads(lattice: PackedLattice) -> bool:
    """Whether the sequences are too few and too long to balance across the threads as they are."""
    if lattice.emissions.numel() < MAX_SMALL_SCORE_COUNT or (thread_count := torch.get_num_threads()) == 1:
        return False
    if not 0 < lattice.lengths.shape[0] <= MAX_SPLIT_SEQUENCES_PER_THREAD * thread_count:
        return False
    lengths, loads = sorted(lattice.lengths.tolist(), reverse=True), [0] * thread_count
    for length in lengths:
        loads[loads.index(min(loads))] += length
    return lengths[-1] > 1 and max(loads) * thread_count > 1.15 * sum(lengths)


def _run_kernel(lattice: PackedLattice, is_viterbi: bool, outputs: Outputs) -> tuple[Tensor, Tensor | None]:
    if _has_idle_threads(lattice):
        return _run_from_both_ends(lattice, is_viterbi, outputs)
    scores, counts = _prepare_call(lattice, is_viterbi, outputs).run_all_passes(outputs)
    return torch.from_numpy(scores), None if counts is None else torch.from_numpy(counts)


def _allocate_frame_outputs(emissions: Tensor, covered_count: int | None, is_viterbi: bool) -> np.ndarray:
    """Return a path or posteriors for `emissions` (..., state_count), pre-filled if sequences cover only some rows."""
    shape = emissions.shape
    outputs = np.empty(shape[:-1], np.int64) if is_viterbi else np.empty(shape, NUMPY_DTYPES[emissions.dtype])
    if covered_count is not None and covered_count * shape[-1] != emissions.numel():
        outputs.fill(-1 if is_viterbi else 0)
    return outputs


def _build_sampling_outputs(uniforms: Tensor) -> Outputs:
    return Outputs(np.full(uniforms.shape, -1, np.int64), uniforms=uniforms.contiguous().numpy())


class NumbaBackend:
    """A `LatticeBackend` for CPU tensors, on as many threads as torch has."""

    def _select_scan(self, lattice: PackedLattice) -> ParallelScan | None:
        """Return a scan if there are so many threads that it beats two threads per sequence despite its extra work."""
        thread_count, (row_count, state_count) = torch.get_num_threads(), lattice.emissions.shape
        if thread_count <= 2 or row_count * state_count < MAX_SMALL_SCORE_COUNT * thread_count // 2:
            return None
        is_faster = thread_count > 2 * lattice.starts.shape[0] * (state_count + 1) > 0
        return ParallelScan(self, thread_count) if is_faster else None

    def compute_scores(self, lattice: PackedLattice, is_viterbi: bool) -> Tensor:
        if scan := self._select_scan(lattice):
            return scan.compute_scores(lattice, is_viterbi)
        return _run_kernel(lattice, is_viterbi, Outputs())[0]

    def compute_end_scores(self, lattice: PackedLattice, is_viterbi: bool) -> Tensor:
        outputs = Outputs(end_scores=np.empty((len(lattice.starts), lattice.emissions.shape[1])))
        _prepare_call(lattice, is_viterbi, outputs).run_all_passes(outputs)
        return torch.from_numpy(outputs.end_scores)

    def compute_posteriors(self, lattice: PackedLattice) -> Tensor:
        if scan := self._select_scan(lattice):
            return scan.compute_posteriors(lattice)
        posteriors = _allocate_frame_outputs(lattice.emissions, int(lattice.lengths.sum()), False)
        _run_kernel(lattice, False, Outputs(posteriors))
        return torch.from_numpy(posteriors)

    def compute_expected_counts(self, lattice: PackedLattice, weights: Tensor | None) -> tuple[Tensor, ExpectedCounts]:
        if scan := self._select_scan(lattice):
            return scan.compute_expected_counts(lattice, weights)
        posteriors = _allocate_frame_outputs(lattice.emissions, int(lattice.lengths.sum()), False)
        weight_array = None if weights is None else np.array(weights.numpy(force=True), np.float64)
        scores, transition_counts = _run_kernel(lattice, False, Outputs(posteriors, weight_array, True))
        assert transition_counts is not None
        return scores, build_expected_counts(lattice, torch.from_numpy(posteriors), transition_counts)

    def decode_paths(self, lattice: PackedLattice) -> tuple[Tensor, Tensor]:
        if scan := self._select_scan(lattice):
            return scan.decode_paths(lattice)
        path = _allocate_frame_outputs(lattice.emissions, int(lattice.lengths.sum()), True)
        return _run_kernel(lattice, True, Outputs(path))[0], torch.from_numpy(path)

    def sample_paths(self, lattice: PackedLattice, uniforms: Tensor) -> Tensor:
        """Return the posterior paths that float64 `uniforms` (sample_count, row_count) select, in the same shape."""
        outputs = _build_sampling_outputs(uniforms)
        if uniforms.numel():
            _prepare_call(lattice, False, outputs).run_all_passes(outputs)
        return torch.from_numpy(outputs.frame_outputs)

    def run_padded_batch(
        self,
        log_weights: tuple[Tensor, Tensor, Tensor, Tensor | None],
        lengths: list[int] | None,
        is_viterbi: bool,
        has_frame_outputs: bool,
        uniforms: Tensor | None = None,
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the scores (...) and frame outputs for emissions (..., frame_count, state_count), in their dtype.

        This is the shortcut for small batches, whose packing would take longer than their kernel.
        With `uniforms`, the frame outputs are those of `sample_paths`.
        """
        emissions = log_weights[0]
        *batch_shape, frame_count, _ = emissions.shape
        starts = np.arange(0, math.prod(batch_shape) * frame_count, frame_count)
        covered_count = None if lengths is None else sum(lengths)
        outputs = Outputs(_allocate_frame_outputs(emissions, covered_count, is_viterbi) if has_frame_outputs else None)
        outputs = outputs if uniforms is None else _build_sampling_outputs(uniforms)
        length_array = np.full(len(starts), frame_count) if lengths is None else np.array(lengths)
        call = KernelCall(log_weights, starts, length_array, frame_count, is_viterbi, outputs)
        scores = call.run_all_passes(outputs)[0].astype(NUMPY_DTYPES[emissions.dtype])
        return scores.reshape(batch_shape), outputs.frame_outputs
