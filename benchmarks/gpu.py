"""Run the CUDA tests, then time the GPU, in under 8 minutes: python -m benchmarks.gpu

Each table is printed when it is complete. Work that would start after its deadline is left out, and shown as –.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.gpu_inference import benchmark_gpu_inference
from benchmarks.harness import format_ms, format_ratio, prepare_em_pass, print_table
from benchmarks.lattice import GRAPHS, SHAPES, TASKS, Shape, build_lattice, format_shape, measure_fastest
from benchmarks.lattice_peers import build_dynamax_calls, build_pomegranate_calls
from gender_torch.hmm import HMM, GaussianMixture
from gender_torch.hmm.packed import PackedLattice
from gender_torch.ica import Infomax, SegmentPool
from gender_torch.ica.segments import sample_stratified_rows

TEST_TIMEOUT, PEER_DEADLINE = 180, 420  # seconds from the start
# So large that launching costs nothing beside them, and the shape at which launching costs most.
KERNEL_SHAPES = [(65_536, 300, 5), (64, 300, 5), (8192, 300, 32), (1024, 300, 128), (256, 300, 256)]
MIXTURES = [(1, 256, "diagonal"), (5, 2, "diagonal"), (16, 8, "diagonal"), (5, 2, "full")]
EM_CLIP_COUNT, FEATURE_DIM = 2000, 26
ICA_STEP_COUNTS = {1000: 1000, 65_536: 300}  # for each block size
PEERS = {"dynamax": build_dynamax_calls, "pomegranate": build_pomegranate_calls}


def measure_lattice(shapes: list[Shape], device: torch.device, deadline: float) -> Iterator[list]:
    for shape, graph in product(shapes, GRAPHS):
        inputs = build_lattice(shape, graph, device)
        peers = [build_calls(*inputs) if find_spec(name) else {} for name, build_calls in PEERS.items()]
        for task, function in TASKS.items():
            seconds = measure_fastest([partial(function, *inputs)])
            peer_seconds = [measure_fastest(x.get(task, []) if time.monotonic() < deadline else []) for x in peers]
            ratios = [format_ratio(peer, seconds) for peer in peer_seconds]
            yield [format_shape(shape), graph, task, *map(format_ms, (seconds, *peer_seconds)), *ratios]


def measure_kernels(shapes: list[Shape], device: torch.device) -> Iterator[list]:
    """A call's traffic is the tables that it reads and writes, once each, against that of a plain copy."""
    from gender_torch.hmm.backends.cuda import MAX_WIDE_STATE_COUNT, TritonKernels

    source, target = torch.empty(2, 1 << 30, dtype=torch.uint8, device=device)
    copy_rate = 2 * len(source) / measure_fastest([partial(target.copy_, source)])
    yield ["copy", "1 GiB", "", "", "", f"{copy_rate / 1e9:.0f}", "100 %"]
    for (batch_size, frame_count, state_count), graph in product(shapes, GRAPHS):
        _, transitions, initial = build_lattice((1, 1, state_count), graph, device)
        emissions = 2 * torch.randn(batch_size * frame_count, state_count, device=device) - 5
        spans = torch.arange(batch_size) * frame_count, torch.full((batch_size,), frame_count)
        lattice = PackedLattice(emissions, *spans, transitions[None], initial[None], torch.zeros_like(initial[None]))
        for is_wide in (False, True)[: 1 + (state_count <= MAX_WIDE_STATE_COUNT)]:
            kernels = TritonKernels(is_wide)
            calls = {  # with the bytes for each frame
                "likelihood": (partial(kernels.compute_scores, lattice, False), 4 * state_count),
                "posteriors": (partial(kernels.compute_posteriors, lattice), 16 * state_count),
                **({} if is_wide else {"Viterbi": (partial(kernels.decode_paths, lattice), 6 * state_count + 8)}),
            }
            for task, (call, frame_size) in calls.items():
                seconds = measure_fastest([call])
                rate, shape = (
                    frame_size * len(emissions) / seconds,
                    format_shape((batch_size, frame_count, state_count)),
                )
                variant = "thread per sequence" if is_wide else "program per sequence"
                yield [task, shape, graph, variant, format_ms(seconds), f"{rate / 1e9:.0f}", f"{rate / copy_rate:.1%}"]


def prepare_ica_steps(clip: Tensor, block_size: int, step_count: int, device: torch.device) -> Callable[[], object]:
    pool, generator = SegmentPool([clip], 64, 0.95, device), torch.Generator(device).manual_seed(0)
    model = Infomax(64).to(device).start(sample_stratified_rows(pool)[::16])
    return lambda: model.run_gradient_steps(pool, range(step_count), step_count, block_size, 0.03, generator)


def measure_training(device: torch.device, size_divisor: int) -> Iterator[list]:
    clips = [
        torch.randn(int(count), FEATURE_DIM) for count in torch.randint(100, 400, (EM_CLIP_COUNT // size_divisor,))
    ]
    jobs = {}
    for states, mixtures, covariance in MIXTURES:
        model = HMM(GaussianMixture(states, mixtures, FEATURE_DIM, covariance))
        model.initialize(clips)
        name = f"EM pass, {states} × {mixtures} {covariance}, {sum(map(len, clips)):,} frames"
        jobs[name] = partial(prepare_em_pass, model, clips)
    noise = torch.randn(1_000_000 // size_divisor) ** 3
    for block_size, step_count in ICA_STEP_COUNTS.items():
        step_count = max(1, step_count // size_divisor)
        jobs[f"ICA, {step_count} blocks of {block_size:,}"] = partial(prepare_ica_steps, noise, block_size, step_count)
    for name, prepare_call in jobs.items():
        gpu_seconds, cpu_seconds = (measure_fastest([prepare_call(x)]) for x in (device, torch.device("cpu")))
        yield [name, format_ms(gpu_seconds), format_ms(cpu_seconds), format_ratio(cpu_seconds, gpu_seconds)]


def run_cuda_tests() -> str:
    """Return the outcome. Most of the time is Triton's compilation, so the tests run in parallel."""
    tests = Path(__file__).parents[1] / "tests"
    paths = [
        *tests.rglob("test_*cuda*.py"),
        tests / "hmm/test_backend_contract.py",
        tests / "training/test_augmentation.py",
    ]
    command = [sys.executable, "-m", "pytest", "-q", "-m", "cuda", "-n", "auto", "--maxprocesses", "12", *paths]
    try:
        return "FAILED" if subprocess.run(command, stdout=sys.stderr, timeout=TEST_TIMEOUT).returncode else "passed"
    except subprocess.TimeoutExpired:
        return "timed out"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dry-run", action="store_true", help="tiny sizes on the CPU and no tests, to try this script")
    parser.add_argument("--no-tests", action="store_true", help="only print the tables")
    options, start_time = parser.parse_args(), time.monotonic()
    if not options.dry_run and not torch.cuda.is_available():
        parser.exit(1, "No CUDA device. --dry-run tries this script on the CPU.\n")
    outcome = "not run" if options.dry_run or options.no_tests else run_cuda_tests()

    benchmark_gpu_inference(options.dry_run)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    device = torch.device("cpu") if options.dry_run else torch.device("cuda", torch.cuda.current_device())
    device_name = "Dry run on the CPU" if options.dry_run else torch.cuda.get_device_name()
    print(f"{device_name}, torch {torch.__version__}. CUDA tests {outcome}.\n", flush=True)
    if not options.dry_run:
        heading = ["task", "batch × frames × states", "graph", "kernel", "ms", "GB/s", "of a copy's bandwidth"]
        print_table("Kernels", heading, measure_kernels(KERNEL_SHAPES, device))
    heading = ["work", "GPU ms", "one CPU thread ms", "speed-up"]
    print_table("Training", heading, measure_training(device, 100 if options.dry_run else 1))
    heading = [
        "batch × frames × states",
        "graph",
        "task",
        "ms",
        *(f"{x} ms" for x in PEERS),
        *(f"vs {x}" for x in PEERS),
    ]
    shapes = [(2, 6, 3)] if options.dry_run else SHAPES
    print_table("The lattice", heading, measure_lattice(shapes, device, start_time + PEER_DEADLINE))
    print(f"Took {time.monotonic() - start_time:.0f} s.")
    return int(outcome not in ("passed", "not run"))


if __name__ == "__main__":
    sys.exit(main())
