"""What every lattice backend must compute.

Triton chooses its interpreter when it is imported, so one test runs the `interpreted` cases in another process.
"""

import math
import os
import subprocess
import sys
from importlib.util import find_spec
from typing import NamedTuple

import pytest
import torch

from gender_torch.hmm import log_likelihood, operations, posteriors, viterbi
from gender_torch.hmm.backends import cpu, cpu_calls, selection
from gender_torch.hmm.backends.parallel_scan import ParallelScan
from tests.support.lattices import (
    GRAPHS,
    assert_close,
    build_random_lattice,
    compute_all_outputs,
    enumerate_all_outputs,
)

IS_INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
FLOAT32_TOLERANCES = {"atol": 1e-4, "rtol": 1e-5}
CPU_VARIANTS = ["reference", "reference-scan", "numba", "numba-threads", "numba-both_ends", "numba-scan", "numba-wide"]
TRITON_VARIANTS = ["triton", "triton-wide", "triton-tiled", "triton-scan"]
if IS_INTERPRETING:
    VARIANTS = [f"{variant}-interpreted" for variant in TRITON_VARIANTS]
else:
    VARIANTS = CPU_VARIANTS + [pytest.param(variant, marks=pytest.mark.cuda) for variant in TRITON_VARIANTS]


@pytest.fixture(autouse=IS_INTERPRETING)
def patch_language_once_per_launch(monkeypatch):
    """The interpreter otherwise patches `triton.language` again at each inner call, which takes half of its time."""
    from triton.runtime import interpreter

    patch_language, launch, scopes = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_language_once(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch_language(function)
        return scopes[function.__module__]

    def launch_kernel(*arguments, **options):
        scopes.clear()
        return launch(*arguments, **options)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_language_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_kernel)


class Backend(NamedTuple):
    name: str
    device: str

    def compute_all_outputs(self, *arguments):
        return compute_all_outputs(*(x.to(self.device) for x in arguments[:4]), arguments[4], self.name)

    def call_function(self, function, *arguments, **options):
        options = {name: x.to(self.device) if name == "final" else x for name, x in options.items()}
        return function(*(x.to(self.device) for x in arguments), **options, backend=self.name)


def select_triton_variant(strategy):
    from gender_torch.hmm.backends import cuda

    kernels = cuda.TritonKernels(is_wide=strategy == "wide")
    return ParallelScan(kernels, 2, cuda.propagate_scores) if strategy == "scan" else kernels


@pytest.fixture(params=VARIANTS)
def backend(request, monkeypatch):
    """A backend, forced onto a strategy that it would otherwise choose only for large inputs."""
    name, _, strategy = request.param.removesuffix("-interpreted").partition("-")
    parameters = request.node.callspec.params
    if IS_INTERPRETING and strategy == "scan":  # it interprets a program for each state, and has its own CPU variants
        is_large = parameters.get("state_count", 0) > 1 or parameters.get("frame_count", 0) > 2
        if is_large or parameters.get("graph", "left_to_right") != "left_to_right":
            pytest.skip("too slow in the interpreter")

    def select_backend(lattice, is_viterbi, requested_name, may_defer=False):
        if requested_name != name:
            return selection.select_backend(lattice, is_viterbi, requested_name)
        if name == "triton" and (strategy or IS_INTERPRETING):  # verifying each variant would double the time
            return select_triton_variant(strategy)
        selected = selection.select_backend(lattice, is_viterbi, name)
        return ParallelScan(selected, 3) if strategy == "scan" else selected

    if not (name == "reference" and strategy):
        monkeypatch.setattr(operations, "select_backend", select_backend)
    else:
        monkeypatch.setattr(selection, "MIN_SCAN_FRAME_COUNT", 3)
    if strategy == "tiled":
        monkeypatch.setattr("gender_torch.hmm.backends.cuda.MAX_TILE_SIDE", 0)
    if strategy in ("threads", "both_ends"):
        monkeypatch.setattr(cpu_calls, "MIN_PARALLEL_SCORE_COUNT", 0)
        monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    if (name, strategy) == ("numba", "wide"):
        assert cpu_calls._load_wide_kernel(torch.float32) and cpu_calls._load_wide_kernel(torch.float64)
        monkeypatch.setattr(cpu_calls.KernelCall, "_suits_wide_kernel", lambda call, _: len(call.transitions) == 1)
    if strategy == "both_ends":
        monkeypatch.setattr(cpu, "_has_idle_threads", lambda lattice: bool((lattice.lengths > 1).all()))
    return Backend(name, "cuda" if name == "triton" and not IS_INTERPRETING else "cpu")


@pytest.mark.skipif(IS_INTERPRETING or not find_spec("triton"), reason="needs Triton, outside its interpreter")
def test_triton_kernels_meet_the_contract_in_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", "interpreted"]
    result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert result.returncode == 0 and " passed" in result.stdout, result.stdout + result.stderr


@pytest.mark.skipif(not IS_INTERPRETING, reason="runs in the process of the test above")
@pytest.mark.parametrize("is_viterbi", [False, True])
def test_interpreted_kernels_pass_their_verification(is_viterbi):
    from gender_torch.hmm.backends import cuda

    backend = cuda.load_verified_backend(is_viterbi, torch.float32, 2, torch.device("cpu"), is_long=True)
    assert isinstance(backend, cuda.LongSequenceKernels)


@pytest.mark.parametrize("graph", GRAPHS)
def test_outputs_equal_path_enumeration(backend, graph):
    cases = [(True, [5, 0, 1, 3], 1), (False, [5, 2, 4, 3], 300), (True, [5, 2, 4, 5], 300)]  # 300 is peaked
    for is_shared, lengths, emission_scale in [cases[GRAPHS.index(graph) % 3]] if IS_INTERPRETING else cases:
        emissions, *weights = build_random_lattice(graph, 4, 5, 3, is_shared)
        emissions, lengths = emissions * emission_scale, torch.tensor(lengths)
        emissions[0, 2, 1] = -math.inf
        emissions[torch.arange(5) >= lengths[:, None]] = math.nan  # padding is never read
        inputs = emissions, *weights, lengths
        assert_close(backend.compute_all_outputs(*inputs), enumerate_all_outputs(*inputs))


@pytest.mark.parametrize("state_count", [1, 5, 9, 70] if IS_INTERPRETING else [1, 2, 4, 5, 8, 9, 16, 33, 128, 129])
def test_float32_equals_the_reference_at_any_state_count(backend, state_count):
    graphs, lengths = (["sparse"], [3, 2]) if IS_INTERPRETING else (GRAPHS, [40 if state_count < 100 else 6, 5])
    for graph in graphs if state_count < 100 else ["dense", "sparse"]:
        inputs = build_random_lattice(graph, 2, lengths[0], state_count, dtype=torch.float32)
        actual = backend.compute_all_outputs(*inputs, torch.tensor(lengths))
        expected = compute_all_outputs(*(x.double() for x in inputs), torch.tensor(lengths), "reference")
        assert actual[0].dtype == actual[1].dtype == actual[2].dtype == torch.float32
        assert_close(actual, expected, atol=1e-3 if graph == "steep" else 1e-4, rtol=1e-5)


@pytest.mark.parametrize("graph", ["left_to_right", "dense"])
def test_impossible_sequences_score_minus_infinity_and_affect_no_other(backend, graph):
    emissions, transitions, initial, final = build_random_lattice(graph, 4, 6, 4, dtype=torch.float32)
    emissions[1, 3] = emissions[2, 0] = -math.inf
    initial[0] = -math.inf
    inputs = emissions, transitions, initial, final, torch.tensor([3, 6, 6, 6])
    actual = backend.compute_all_outputs(*inputs)
    assert actual[0][:3].isneginf().all() and actual[0][3].isfinite()
    assert_close(actual, enumerate_all_outputs(*inputs), **FLOAT32_TOLERANCES)


def test_a_path_far_below_the_best_state_is_not_lost(backend):
    _, *weights = build_random_lattice("left_to_right", 1, 1, 3, dtype=torch.float32)
    inputs = torch.tensor([0.0, -2000.0, -3000.0]).repeat(1, 6, 1), *weights, torch.tensor([6])
    assert_close(backend.compute_all_outputs(*inputs)[0], enumerate_all_outputs(*inputs)[0], atol=0, rtol=1e-6)


@pytest.mark.parametrize("frame_count", [1, 2, 7])
def test_a_forced_last_state_counts_in_full_however_unlikely(backend, frame_count):
    *arguments, _ = build_random_lattice("dense", 2, frame_count, 6, dtype=torch.float32)
    final = torch.eye(6)[0].log()
    expected = backend.call_function(log_likelihood, *arguments, final=final) - 500
    arguments[0][:, -1, 0] -= 500
    assert_close(backend.call_function(log_likelihood, *arguments, final=final), expected)
    assert_close(backend.call_function(posteriors, *arguments, final=final)[:, -1, 0], torch.ones(2))


@pytest.mark.parametrize("graph", ["left_to_right", "dense"])
def test_large_emissions_cost_no_precision(backend, graph):
    emissions, transitions, initial, _ = build_random_lattice(graph, 1, 12, 5, dtype=torch.float32)
    actual = backend.call_function(posteriors, emissions - 1e4, transitions, initial)
    expected = posteriors((emissions - 1e4).double(), transitions, initial, backend="reference")
    assert_close(actual, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("graph", ["left_to_right", "dense"])
@pytest.mark.parametrize("argument_index", range(4))
def test_nan_reaches_the_score_of_its_sequence_only(backend, graph, argument_index):
    *inputs, final = build_random_lattice(graph, 2, 4, 3, is_shared=False)
    inputs.append(final.repeat(2, 1))
    inputs[argument_index][0].view(-1)[4 if argument_index < 2 else 2] = math.nan
    scores, paths = backend.call_function(viterbi, *inputs[:3], final=inputs[3])
    totals = backend.call_function(log_likelihood, *inputs[:3], final=inputs[3])
    assert scores.isnan().tolist() == totals.isnan().tolist() == [True, False] and paths.max() < 3


def test_transposed_inputs_are_read_by_their_strides(backend):
    emissions, transitions, initial, final = build_random_lattice("dense", 1, 4, 3, is_shared=False)
    inputs = emissions.mT.contiguous().mT, transitions.mT, initial, final.repeat(2)[::2], torch.tensor([4])
    assert_close(backend.compute_all_outputs(*inputs), enumerate_all_outputs(*inputs))


@pytest.mark.parametrize("shape", [(0, 5, 3), (2, 0, 3)])
def test_empty_input_gives_empty_outputs(backend, shape):
    arguments = torch.zeros(shape), torch.zeros(3, 3), torch.zeros(3)
    assert backend.call_function(log_likelihood, *arguments).tolist() == [-math.inf] * shape[0]
    assert backend.call_function(posteriors, *arguments).shape == shape
    assert backend.call_function(viterbi, *arguments).path.shape == shape[:2]


def test_tied_paths_give_one_legal_path(backend):
    _, transitions, initial, final = build_random_lattice("left_to_right", 1, 1, 4)
    arguments = torch.zeros(12 if IS_INTERPRETING else 5000, 4), transitions, initial[0]
    arguments[1].masked_fill_(transitions.isfinite(), 0)
    path = backend.call_function(viterbi, *arguments, final=final).path
    assert path[0] == 0 and path[-1] == 3 and set(path.diff().tolist()) == {0, 1}


@pytest.mark.parametrize("graph", ["dense", "left_to_right"])
@pytest.mark.parametrize("name", ["reference", "numba", pytest.param("triton", marks=pytest.mark.cuda)])
def test_a_million_frames_equal_path_enumeration(name, graph):
    """Every fifth frame allows only state 1, so the paths are a product of those of a short, repeated sequence."""
    emissions, transitions, *_ = build_random_lattice(graph, 1, 5, 3, dtype=torch.float32)
    emissions, transitions[2, 0], repeat_count = emissions - 60, -1.0, 200_000
    emissions[0, -1, ::2] = -math.inf
    inputs = transitions, transitions[1:2], torch.zeros(3)
    totals, occupancy, scores, paths, _, counts, *_ = enumerate_all_outputs(emissions, *inputs, torch.tensor([5]))
    backend = Backend(name, "cuda" if name == "triton" else "cpu")
    actual = backend.compute_all_outputs(
        emissions.repeat(1, repeat_count, 1), *inputs, torch.tensor([5 * repeat_count])
    )
    assert_close((actual[0], actual[2]), (totals * repeat_count, scores * repeat_count), atol=0, rtol=1e-6)
    assert_close(
        (actual[1], actual[3]), (occupancy.repeat(1, repeat_count, 1), paths.repeat(1, repeat_count)), atol=1e-5, rtol=0
    )
    counts = counts * repeat_count
    counts[1] -= occupancy[0, 0] * (repeat_count - 1)  # the sequence's weight is −1
    assert_close(actual[5], counts, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("graph", GRAPHS)
@pytest.mark.parametrize("name", ["numba", pytest.param("triton", marks=pytest.mark.cuda)])
def test_long_float32_sequences_stay_close_to_float64(name, graph):
    emissions, transitions, initial, final = build_random_lattice(graph, 1, 100_000, 5, dtype=torch.float32)
    backend = Backend(name, "cuda" if name == "triton" else "cpu")
    actual = backend.call_function(posteriors, emissions - 60, transitions, initial, final=final)
    expected = posteriors((emissions - 60).double(), transitions, initial, final=final, backend="reference")
    assert_close(actual, expected, atol=1e-4, rtol=0)
