"""The Triton backend's launches and its verification, as far as they can be tested with no GPU."""

import itertools
from unittest import mock

import pytest
import torch

from gender_torch.hmm.backends import selection
from gender_torch.hmm.backends.parallel_scan import ParallelScan
from gender_torch.hmm.backends.protocol import PackedLattice
from tests.support.lattices import assert_close, build_random_lattice

triton = pytest.importorskip("triton")
cuda = pytest.importorskip("gender_torch.hmm.backends.cuda")


def build_packed_lattice(batch_size, frame_count, state_count, dtype=torch.float32, graph="steep"):
    emissions, transitions, initial, final = build_random_lattice(
        graph, batch_size, frame_count, state_count, dtype=dtype
    )
    spans = torch.arange(batch_size) * frame_count, torch.full((batch_size,), frame_count)
    return PackedLattice(emissions.flatten(0, 1), *spans, transitions[None], initial, final[None])


def record_launches(state_count, dtype):
    """Return each distinct specialization that the backend launches, over sizes, strides and operations."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import create_function_from_signature

    launches, target = {}, triton.compiler.make_backend(GPUTarget("cuda", 90, 32))

    def record_launch(kernel, program_count, *arguments, **options):
        options.setdefault("num_warps", cuda.WARP_COUNTS.get(options.get("TILE")))
        _, kinds, other_options = create_function_from_signature(kernel.signature, kernel.params, target)(
            *arguments, **options
        )
        launches[kernel.__name__, tuple(kinds)] = kernel, dict(zip(kernel.arg_names, kinds, strict=True)), other_options

    with mock.patch.object(cuda, "_launch_kernel", record_launch):
        for (batch_size, frame_count), is_wide in itertools.product([(1, 1), (16, 3), (2, 33)], [False, True]):
            lattice = build_packed_lattice(batch_size, frame_count, state_count, dtype)
            lattice = lattice._replace(lengths=lattice.lengths.clamp(max=32))
            kernels = cuda.TritonKernels(is_wide)
            kernels.compute_scores(lattice, False)
            kernels.compute_posteriors(lattice)
            kernels.compute_expected_counts(lattice, torch.ones(batch_size))
            kernels.decode_paths(lattice._replace(emissions=lattice.emissions.T.contiguous().T))
            for is_viterbi in (False, True) if state_count <= cuda.MAX_TILE_SIDE else ():
                transfers = lattice.transitions.double().expand(batch_size, frame_count, -1, -1)
                cuda.propagate_scores(lattice.initial.double(), transfers, is_viterbi)
    return list(launches.values())


@pytest.mark.parametrize(
    ("state_count", "dtype", "variant_count"),
    [
        (5, torch.float32, 7),
        (3, torch.float64, 7),
        (17, torch.float32, 6),
        (128, torch.float32, 6),
        (200, torch.float32, 4),
    ],
)
def test_every_variant_compiles_for_sm_90_and_none_depends_on_a_size(state_count, dtype, variant_count):
    from triton.backends.compiler import GPUTarget

    variants = record_launches(state_count, dtype)
    assert len(variants) == variant_count  # two forward and two backward; two for a scan; one for wide batches
    for kernel, kinds, options in variants:
        signature = {name: kind for name, (kind, _) in kinds.items()}
        constants = {name: value for name, (kind, value) in kinds.items() if kind == "constexpr"}
        source = triton.compiler.ASTSource(kernel, signature, constants)
        assert triton.compile(source, GPUTarget("cuda", 90, 32), options).asm["cubin"]


@pytest.fixture
def substitute_kernels(monkeypatch):
    """Return a function that installs a stand-in for the kernels, which the next selection verifies."""
    selection._load_triton_backend.cache_clear()
    yield lambda backend: monkeypatch.setattr(cuda, "TritonKernels", lambda **options: backend)
    selection._load_triton_backend.cache_clear()


def test_correct_kernels_pass_the_verification(substitute_kernels):
    substitute_kernels(backend := ParallelScan(selection.REFERENCE, 2))
    assert selection.select_backend(build_packed_lattice(1, 4, 3), False, "triton") is backend


@pytest.mark.parametrize("fault", ["wrong posteriors", "wrong path", "no compiler"])
def test_faulty_kernels_are_replaced_by_the_reference_with_one_warning(fault, substitute_kernels):
    backend, reference = mock.Mock(wraps=selection.REFERENCE), selection.REFERENCE
    if fault == "wrong posteriors":
        backend.compute_posteriors = lambda lattice: reference.compute_posteriors(lattice) * 1.01
    elif fault == "wrong path":
        backend.decode_paths = lambda lattice: (reference.compute_scores(lattice, True), torch.zeros(11).long())
    else:
        backend.compute_expected_counts.side_effect = RuntimeError(fault)
    substitute_kernels(backend)
    lattice, is_viterbi = build_packed_lattice(1, 4, 3), fault == "wrong path"
    cuda_emissions = mock.MagicMock(is_cpu=False, is_cuda=True, shape=(4, 3), dtype=torch.float32, device="cpu")
    with pytest.warns(UserWarning, match="triton") as warnings:
        for _ in range(2):
            assert selection.select_backend(lattice._replace(emissions=cuda_emissions), is_viterbi, "auto") is reference
    assert len(warnings) == 1
    with pytest.raises(RuntimeError, match="backend='triton'"):
        selection.select_backend(lattice._replace(emissions=cuda_emissions), is_viterbi, "triton")


def test_only_few_long_sequences_are_scanned_and_only_unscaled_graphs_need_float64():
    def select_strategy(batch_size, frame_count, graph):
        lattice = build_packed_lattice(batch_size, 1, 5, graph=graph)._replace(
            lengths=torch.full((batch_size,), frame_count)
        )
        return cuda.LongSequenceKernels()._select_backend(lattice, True)

    assert select_strategy(1, 10**6, "dense")[:2] == (cuda.TritonKernels(), 1000)
    assert select_strategy(4096, 10**4, "left_to_right") == cuda.TritonKernels(min_dtype=torch.float64)


def test_transition_counts_of_groups_add_up(monkeypatch):
    def run_both_passes(self, lattice, weights, counts_transitions, posteriors):
        scores, counts = selection.REFERENCE.compute_expected_counts(lattice, weights)
        return scores, posteriors.add_(counts.emissions), counts.transitions

    monkeypatch.setattr(cuda.TritonKernels, "_run_both_passes", run_both_passes)
    monkeypatch.setattr(cuda, "MAX_TRANSITION_COUNT_SIZE", 2 * 3 * 3)
    arguments = build_packed_lattice(5, 4, 3), torch.arange(5.0)
    expected = selection.REFERENCE.compute_expected_counts(*arguments)
    assert_close(cuda.TritonKernels().compute_expected_counts(*arguments), expected, atol=1e-5, rtol=1e-5)
