"""The CPU kernels' cache and threads. Compilation is replaced by reading the real cache, since it takes seconds."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from gender_torch.hmm import log_likelihood, packed, posteriors, viterbi
from gender_torch.hmm.backends import cpu, cpu_calls, selection
from gender_torch.tensors import native_code
from tests.support.lattices import assert_close, build_random_lattice, compute_all_outputs

KERNEL = cpu_calls.get_kernel(True, torch.float32, 4)
INPUTS = build_random_lattice("dense", 1, 50, 3, dtype=torch.float32)[:3]


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """A mock of the compiler, in a process state with no kernel loaded and an empty cache in `tmp_path`."""
    native_code.load_kernel(KERNEL)
    compiler = mock.Mock(return_value=native_code._read_cache(native_code._get_cache_name(KERNEL)))
    monkeypatch.setattr(native_code, "_compile_object_code", compiler)
    monkeypatch.setattr(native_code, "_kernels", {})
    monkeypatch.setattr(native_code, "get_cache_directories", lambda: [tmp_path / "package", tmp_path / "user"])
    monkeypatch.setattr(selection, "_deferred_step_count", 0)
    selection.load_numba_backend.cache_clear()
    yield compiler
    selection.load_numba_backend.cache_clear()


def run_as_new_process():
    native_code._kernels.clear()
    selection.load_numba_backend.cache_clear()
    assert_close(viterbi(*INPUTS), viterbi(*INPUTS, backend="reference"))


@pytest.mark.parametrize(
    ("unwritable_names", "compilation_count"), [([], 1), (["package"], 1), (["package", "user"], 2)]
)
def test_a_kernel_is_cached_in_the_first_writable_directory(unwritable_names, compilation_count, compiler, tmp_path):
    for name in unwritable_names:
        (tmp_path / name).touch()  # a file in a directory's position stops root too
    run_as_new_process()
    run_as_new_process()
    assert compiler.call_count == compilation_count


def test_a_damaged_cache_file_is_replaced(compiler, tmp_path):
    run_as_new_process()
    (path,) = (tmp_path / "package").iterdir()
    content = path.read_bytes()
    path.write_bytes(content[:-100])
    run_as_new_process()
    assert compiler.call_count == 2 and path.read_bytes() == content


def test_concurrent_writers_leave_one_complete_file(compiler, tmp_path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(native_code._write_cache, ["kernel"] * 32, [compiler.return_value] * 32))
    assert native_code._read_cache("kernel") == compiler.return_value and len(list(tmp_path.rglob("kernel*"))) == 1


def test_without_a_home_directory_only_the_package_is_a_cache(monkeypatch):
    monkeypatch.setattr("platformdirs.user_cache_path", mock.Mock(side_effect=RuntimeError("no home directory")))
    assert native_code.get_cache_directories() == [native_code.SOURCE_DIRECTORY / "__pycache__"]


def test_a_failed_compilation_falls_back_to_the_reference(compiler):
    compiler.side_effect = RuntimeError("unsupported CPU")
    with pytest.warns(UserWarning, match="unsupported CPU"):
        run_as_new_process()


def test_a_small_job_does_not_wait_for_the_compiler_and_a_larger_one_does(compiler):
    emissions, transitions, initial = INPUTS
    lattice = packed.PackedLattice(
        emissions[0], torch.tensor([0]), torch.tensor([50]), transitions[None], initial, initial
    )
    expected = packed.decode_paths(lattice)
    assert compiler.call_count == 0
    for _ in range(selection.MAX_DEFERRED_STEP_COUNT // 50):
        assert torch.equal(packed.decode_paths(lattice), expected)
    assert compiler.call_count == 1


def test_a_cached_kernel_runs_without_importing_numba():
    native_code.load_kernel(KERNEL)
    code = (
        "import sys, torch; sys.modules['numba'] = None; from gender_torch.hmm import viterbi; "
        "assert viterbi(torch.eye(3), torch.zeros(3, 3), torch.zeros(3), backend='numba').path.tolist() == [0, 1, 2]"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("has_openmp", [True, False])
@pytest.mark.parametrize(
    ("thread_count", "lengths", "strategy"),
    [(2, [60_000], "both ends"), (3, [300] * 200, "sequences"), (9, [200_000], "scan")],
)
def test_threads_change_no_output(thread_count, lengths, strategy, has_openmp, monkeypatch):
    inputs = *build_random_lattice("band", len(lengths), max(lengths), 3), torch.tensor(lengths)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    expected = compute_all_outputs(*inputs)
    monkeypatch.setattr(torch, "get_num_threads", lambda: thread_count)
    if not has_openmp:
        monkeypatch.setattr(native_code, "_find_openmp_launcher", lambda: None)
    for module, name in (native_code, "run_kernel"), (cpu, "_run_from_both_ends"), (cpu, "ParallelScan"):
        monkeypatch.setattr(module, name, mock.Mock(wraps=getattr(module, name)))
    assert_close(compute_all_outputs(*inputs), expected)
    assert {call.args[2] for call in native_code.run_kernel.call_args_list} == {thread_count}
    assert (cpu._run_from_both_ends.called, cpu.ParallelScan.called) == (strategy == "both ends", strategy == "scan")


@pytest.mark.parametrize("graph", ["dense", "left_to_right"])
@pytest.mark.parametrize("thread_count", [1, 2])
def test_wide_batches_of_similar_lengths_use_the_wide_kernel(graph, thread_count, monkeypatch):
    emissions, transitions, initial, final = build_random_lattice(graph, 203, 70, 5, dtype=torch.float32)
    emissions[9, 3, 2], emissions[20, 30] = torch.nan, -torch.inf
    monkeypatch.setattr(torch, "get_num_threads", lambda: thread_count)
    monkeypatch.setattr(native_code, "run_kernel", mock.Mock(wraps=native_code.run_kernel))
    for lengths, is_wide in (70 - torch.arange(203) % 9, True), (torch.arange(203) % 8 * 10, False):
        for function in (log_likelihood, posteriors):
            inputs, options = (emissions, transitions, initial), {"final": final, "lengths": lengths}
            actual, expected = function(*inputs, **options), function(*inputs, **options, backend="reference")
            assert (native_code.run_kernel.call_args.args[0] == cpu_calls.get_wide_kernel(torch.float32)) == is_wide
            assert actual[9].isnan().any()
            assert_close((actual[:9], actual[10:]), (expected[:9], expected[10:]), atol=1e-5, rtol=1e-5)
