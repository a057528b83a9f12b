"""Sampling, posterior path sampling and categorical Baum-Welch, against hmmlearn and dynamax."""

import argparse
from functools import partial

import torch
from hmmlearn.hmm import GMMHMM, CategoricalHMM

from benchmarks.harness import format_ms, format_ratio, measure_seconds, print_table
from benchmarks.lattice import GRAPHS, build_lattice, format_shape, measure_fastest, pin_to_one_core
from benchmarks.lattice_peers import build_dynamax_calls
from gender_torch.hmm import HMM, Categorical, GaussianMixture, sample_paths

PATH_SHAPES = [(1, 2000, 5), (1, 200_000, 3), (64, 300, 5), (1024, 100, 5), (32, 500, 32), (8, 500, 128)]
CATEGORICAL_SHAPES = [(3000, 150, 5), (1, 450_000, 3), (100, 500, 32), (10, 100, 5)]
SYMBOL_COUNT, SAMPLE_FRAME_COUNT = 50, 5000


def build_model(emission: torch.nn.Module) -> HMM:
    model = HMM(emission, graph="ergodic").requires_grad_(False)
    model.logits.normal_()
    return model


def build_peer(model: HMM, mode: str = "scaling") -> CategoricalHMM | GMMHMM:
    """Return hmmlearn's model with the parameters of `model`, set for one pass from them."""
    emission, options = model.emission, {"implementation": mode, "init_params": "", "n_iter": 1}
    parameters = {"startprob_": model.initial, "transmat_": model.transitions}
    if isinstance(emission, Categorical):
        peer = CategoricalHMM(model.states, n_features=emission.symbols, **options)
        parameters["emissionprob_"] = emission.probabilities
    else:
        peer = GMMHMM(model.states, emission.mixtures, covariance_type=emission.covariance[:4], **options)
        parameters |= {"weights_": emission.weights, "means_": emission.means, "covars_": emission.covariances}
    for name, values in parameters.items():
        setattr(peer, name, values.double().numpy())
    return peer


def format_times(seconds: float, peer_seconds: float) -> list[str]:
    return [format_ms(seconds), format_ms(peer_seconds), format_ratio(peer_seconds, seconds)]


def benchmark_sampling() -> None:
    emissions = {f"{states} states, {SYMBOL_COUNT} symbols": Categorical(states, SYMBOL_COUNT) for states in (5, 128)}
    emissions |= {f"5 × 2 {kind} Gaussians of 26": GaussianMixture(5, 2, 26, kind) for kind in ("diagonal", "full")}
    rows = []
    for name, emission in emissions.items():
        model = build_model(emission)
        seconds = measure_fastest([partial(model.sample, SAMPLE_FRAME_COUNT)])
        peer_seconds = measure_seconds(partial(build_peer(model).sample, SAMPLE_FRAME_COUNT), 2)
        rows.append([name, *format_times(seconds, peer_seconds)])
    print_table(f"Sampling {SAMPLE_FRAME_COUNT:,} frames", ["model", "ms", "hmmlearn ms", "vs hmmlearn"], rows)


def benchmark_categorical_pass() -> None:
    rows = []
    for shape in CATEGORICAL_SHAPES:
        model = build_model(Categorical(shape[2], SYMBOL_COUNT))
        data = model.sample(shape[1], sample_count=shape[0]).frames.reshape(-1, 1).numpy(), [shape[1]] * shape[0]
        peer_seconds = min(
            measure_seconds(partial(build_peer(model, mode).fit, *data), 3) for mode in ("scaling", "log")
        )
        seconds = measure_fastest([partial(model.fit, *data, passes=1, initialize=False)])
        rows.append([format_shape(shape), *format_times(seconds, peer_seconds)])
    heading = ["batch × frames × states", "ms", "hmmlearn ms", "vs hmmlearn"]
    print_table(f"`fit` for one pass on {SYMBOL_COUNT} symbols", heading, rows)


def benchmark_path_sampling() -> None:
    rows = []
    for shape in PATH_SHAPES:
        for graph in GRAPHS:
            inputs = build_lattice(shape, graph, "cpu")
            calls = [partial(sample_paths, *inputs)], build_dynamax_calls(*inputs)["sampled paths"]
            rows.append([format_shape(shape), graph, *format_times(*map(measure_fastest, calls))])
    heading = ["batch × frames × states", "graph", "ms", "dynamax ms", "vs dynamax"]
    print_table("Paths from the posterior, which hmmlearn cannot sample", heading, rows)


def main(options: argparse.Namespace) -> None:
    torch.manual_seed(0)
    with pin_to_one_core():
        benchmark_sampling()
        benchmark_categorical_pass()
        benchmark_path_sampling()
