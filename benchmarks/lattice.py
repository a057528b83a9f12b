"""The lattice alone, on given emission scores, against the fastest mode of hmmlearn and of dynamax."""

import argparse
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product
from statistics import geometric_mean

import numpy as np
import torch
from torch import Tensor

from benchmarks.harness import format_ms, format_ratio, measure_seconds, print_table
from benchmarks.lattice_peers import build_dynamax_calls, build_hmmlearn_calls
from gender_torch.hmm import log_likelihood, posteriors, viterbi

Shape = tuple[int, int, int]  # batch size, frame count, state count

TASKS = {"likelihood": log_likelihood, "posteriors": posteriors, "Viterbi": viterbi}
GRAPHS = ("left_to_right", "dense")
SHAPES = [(1, 100, 5), (1, 2000, 5), (1, 10**6, 3), (4, 1000, 8), (64, 300, 5), (4096, 100, 5), (32, 500, 32)]
SHAPES += [(8, 500, 128), (2, 50_000, 12), (300, 40, 20), (1, 5000, 64), (2000, 30, 2)]
UNTUNED_SHAPES = [(3, 200_000, 2), (700, 60, 10), (20, 1500, 48), (2, 400, 200)]
MIN_DYNAMAX_SECONDS, MIN_THREADED_SECONDS = 1e-4, 1e-2  # from which a case counts in the summary


def build_lattice(shape: Shape, graph: str, device: torch.device | str) -> tuple[Tensor, ...]:
    """Return log emissions, transitions and initial weights."""
    generator, state_count = torch.Generator().manual_seed(0), shape[2]
    weights = 0.1 + torch.rand(state_count, state_count, generator=generator)
    initial = torch.full((state_count,), 1 / state_count)
    if graph == "left_to_right":
        weights, initial = weights.triu().tril(1), torch.eye(state_count)[0]
    emissions = 2 * torch.randn(shape, generator=generator) - 5
    return tuple(x.to(device) for x in (emissions, (weights / weights.sum(1, keepdim=True)).log(), initial.log()))


def format_shape(shape: Shape) -> str:
    return " × ".join(f"{count:,}" for count in shape)


def measure_fastest(calls: list[Callable[[], object]]) -> float | None:
    """Return the shortest time of any of `calls`, each after a first run that may compile; None if there are none."""
    for call in calls:
        call()
    return min((measure_seconds(call, 200, 0.25) for call in calls), default=None)


@contextmanager
def pin_to_one_core() -> Iterator[None]:
    """XLA has no setting for its thread count, but the threads that it starts inherit the affinity."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def measure_case(shape: Shape, graph: str) -> Iterator[tuple[float, ...]]:
    """Yield for each task the seconds of one thread, hmmlearn, dynamax and two threads."""
    inputs = build_lattice(shape, graph, "cpu")
    with pin_to_one_core():
        peers = build_hmmlearn_calls(*inputs), build_dynamax_calls(*inputs)
    np.testing.assert_allclose(log_likelihood(*inputs).sum(), peers[0]["likelihood"][1](), rtol=1e-4)
    for task, function in TASKS.items():
        call = partial(function, *inputs)
        with pin_to_one_core():
            times = [measure_fastest(calls) for calls in ([call], *(peer[task] for peer in peers))]
        torch.set_num_threads(2)
        times.append(measure_fastest([call]))
        torch.set_num_threads(1)
        yield tuple(times)


def main(options: argparse.Namespace) -> None:
    cases = {case: list(measure_case(*case)) for case in product(SHAPES + UNTUNED_SHAPES, GRAPHS)}
    for index, task in enumerate(TASKS):
        heading = ["batch × frames × states", "graph", "ms", "hmmlearn ms", "dynamax ms", "vs hmmlearn", "vs dynamax"]
        rows = []
        for (shape, graph), results in cases.items():
            seconds, *peer_seconds, threaded_seconds = results[index]
            ratios = [format_ratio(peer, seconds) for peer in peer_seconds]
            speedup = format_ratio(seconds if seconds > MIN_THREADED_SECONDS else None, threaded_seconds)
            rows.append([format_shape(shape), graph, *map(format_ms, (seconds, *peer_seconds)), *ratios, speedup])
        print_table(f"The lattice: {task}", [*heading, "2 threads vs 1"], rows)

    one, hmmlearn, dynamax, two = np.concatenate(list(cases.values())).T
    summaries = {
        "hmmlearn": hmmlearn / one,
        "dynamax, where it takes over 0.1 ms": (dynamax / one)[dynamax > MIN_DYNAMAX_SECONDS],
        "one thread, with two, where one takes over 10 ms": (one / two)[one > MIN_THREADED_SECONDS],
    }
    rows = [[name, len(x), f"{x.min():.1f}×", f"{geometric_mean(x):.1f}×"] for name, x in summaries.items()]
    print_table("The lattice: summary", ["speed-up over", "cases", "worst case", "geometric mean"], rows)
