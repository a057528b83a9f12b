"""Chooses the backend for a lattice. Kernels that cannot run, or that disagree with the reference, are never used."""

import math
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import Any, Literal, get_args

import torch

from gender_torch.hmm.backends.cpu_arguments import get_lane_count
from gender_torch.hmm.backends.parallel_scan import ParallelScan
from gender_torch.hmm.backends.protocol import MAX_SHORT_FRAME_COUNT, LatticeBackend, PackedLattice, get_max_length
from gender_torch.hmm.backends.reference import ReferenceBackend
from gender_torch.tensors.kernels import warn_about_fallback

BackendName = Literal["auto", "reference", "numba", "triton"]
REFERENCE = ReferenceBackend()
# The reference scans sequences of more frames than this, while a step of the scan has at most this many transitions.
MIN_SCAN_FRAME_COUNT, MAX_SCAN_TRANSITION_COUNT = 256, 4096
MAX_DEFERRED_STEP_COUNT = 4000  # about 0.15 s of the reference

_deferred_step_count = 0


def select_reference(lattice: PackedLattice) -> LatticeBackend:
    """Return the reference, on chunks of time if that makes its loop over frames cheaper."""
    sequence_count, state_count = len(lattice.lengths), lattice.emissions.shape[1]
    frame_count = get_max_length(lattice)
    if frame_count > MIN_SCAN_FRAME_COUNT and sequence_count * state_count**3 <= MAX_SCAN_TRANSITION_COUNT:
        return ParallelScan(REFERENCE, math.isqrt(frame_count))
    return REFERENCE


def _try_loading(name: str, load: Callable[[], LatticeBackend]) -> LatticeBackend | Exception:
    try:
        return load()
    except Exception as error:  # a missing package, compiler or header, or an old GPU: each raises its own type
        warn_about_fallback(name, error)
        return error


@cache
def load_numba_backend(is_viterbi: bool, dtype: torch.dtype, lane_count: int) -> LatticeBackend | Exception:
    def load() -> LatticeBackend:
        from gender_torch.hmm.backends import cpu, cpu_calls
        from gender_torch.tensors import native_code

        native_code.load_kernel(cpu_calls.get_kernel(is_viterbi, dtype, lane_count))
        return cpu.NumbaBackend()

    return _try_loading("numba", load)


@cache
def _load_triton_backend(*variant: Any) -> LatticeBackend | Exception:
    """`variant` are the arguments of `load_verified_backend`."""

    def load() -> LatticeBackend:
        from gender_torch.hmm.backends.cuda import load_verified_backend

        return load_verified_backend(*variant)

    return _try_loading("triton", load)


def _defers_compilation(lattice: PackedLattice, is_viterbi: bool) -> bool:
    """Whether the CPU kernel would have to be compiled, which takes seconds, for what is still a small job."""
    global _deferred_step_count
    if _deferred_step_count > MAX_DEFERRED_STEP_COUNT or not find_spec("llvmlite"):
        return False
    from gender_torch.hmm.backends import cpu_calls
    from gender_torch.tensors import native_code

    emissions, lengths = lattice.emissions, lattice.lengths
    if native_code.is_compiled(cpu_calls.get_kernel(is_viterbi, emissions.dtype, get_lane_count(emissions.shape[1]))):
        return False
    transition_count = len(lengths) * emissions.shape[1] ** 2
    _deferred_step_count += max([10, *lengths.tolist()]) * (1 + transition_count // MAX_SCAN_TRANSITION_COUNT)
    return _deferred_step_count <= MAX_DEFERRED_STEP_COUNT


def select_backend(lattice: PackedLattice, is_viterbi: bool, name: str, may_defer: bool = False) -> LatticeBackend:
    """Return the backend `name`, ready for Viterbi or for sums on `lattice`; for "auto", the fastest that works.

    With `may_defer`, the first small lattices of a process use the reference rather than wait for a compiler.
    """
    emissions = lattice.emissions
    if name == "numba" or (name == "auto" and emissions.is_cpu):
        if not emissions.is_cpu:
            raise ValueError(f"backend='numba' needs CPU tensors, got {emissions.device}")
        if may_defer and _defers_compilation(lattice, is_viterbi):
            return select_reference(lattice)
        backend = load_numba_backend(is_viterbi, emissions.dtype, get_lane_count(emissions.shape[1]))
    elif name == "triton" or (name == "auto" and emissions.is_cuda):
        is_long = len(emissions) > MAX_SHORT_FRAME_COUNT and get_max_length(lattice) > MAX_SHORT_FRAME_COUNT
        backend = _load_triton_backend(is_viterbi, emissions.dtype, emissions.shape[1], emissions.device, is_long)
    elif name in ("auto", "reference"):
        return select_reference(lattice)
    else:
        raise ValueError(f"backend must be one of {', '.join(get_args(BackendName))}, got {name!r}")
    if not isinstance(backend, Exception):
        return backend
    if name == "auto":
        return select_reference(lattice)
    raise RuntimeError(f"backend={name!r} cannot be used: {backend}") from backend
