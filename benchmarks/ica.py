"""Infomax against MNE's infomax, picard and FastICA on one thread: speed on speech, and Amari distance."""

import argparse
import time
from collections.abc import Callable
from copy import deepcopy

import numpy as np
import scipy.stats
import torch
from mne.preprocessing import infomax
from picard import amari_distance, picard
from sklearn.decomposition import FastICA

from benchmarks import ica_commands
from benchmarks.harness import print_table
from gender_torch.corpora import read_corpus, read_utterance
from gender_torch.evaluation.bases import compute_log_likelihood
from gender_torch.ica import Infomax, SegmentPool
from gender_torch.ica.segments import sample_stratified_rows
from gender_torch.models.config import ICABasisConfig
from gender_torch.training.config import ICATrainerConfig

BASIS, SCHEDULE = ICABasisConfig(), ICATrainerConfig()
SEGMENT_COUNT = 640_000
SOURCE_EXPONENTS = {"sparse": [0.5, 0.75, 1.0, 1.25] * 4, "sparse and flat": [0.5, 1.0, 4.0, 8.0] * 4}  # exponents


def fit_mne(x: np.ndarray, iterations: int, flat: bool) -> np.ndarray:
    variances, directions = np.linalg.eigh(x.T @ x / len(x))
    whitening = (directions / np.sqrt(variances)).T
    return infomax(x @ whitening.T, extended=flat, max_iter=iterations, rng=0, verbose=False) @ whitening


def fit_picard(x: np.ndarray, iterations: int, flat: bool) -> np.ndarray:
    whitening, filters, _ = picard(x.T, ortho=False, extended=flat, max_iter=iterations, random_state=0)
    return filters @ whitening


def fit_fastica(x: np.ndarray, iterations: int, flat: bool) -> np.ndarray:
    return FastICA(max_iter=iterations, whiten_solver="eigh", random_state=0).fit(x).components_


# Each with its cap on iterations for speech. `flat` turns on a peer's extension to flat sources.
PEERS: dict[str, tuple[Callable[[np.ndarray, int, bool], np.ndarray], int]] = {
    "MNE infomax": (fit_mne, 50),
    "picard": (fit_picard, 50),
    "FastICA": (fit_fastica, 100),
}


def load_male_segments(corpus: str, count: int) -> torch.Tensor:
    """The first `count` segments of the corpus's male speech, copied out because the peers need a matrix."""
    clips, samples = [], 0
    for u in read_corpus(corpus).utterances:
        if u.gender == "male" and samples < 2 * count:
            sound = read_utterance(u, BASIS.sample_rate)
            clips.append(torch.from_numpy(sound.samples))
            samples += len(sound.samples)
    pool = SegmentPool(clips, BASIS.size, BASIS.preemphasis)
    return pool.index_select(0, torch.arange(min(count, pool.shape[0])))


def score_filters(filters: torch.Tensor, sample: torch.Tensor) -> float:
    """Nats per sample, once the generalised Gaussian prior has been fitted to these filters."""
    model = Infomax(len(filters))
    model.filters.data.copy_(filters)
    return compute_log_likelihood(model.fit_source_priors(sample), sample)


def record_learning_curve(x: torch.Tensor) -> list[tuple[float, torch.Tensor]]:
    """Seconds so far and the filters, at the PCA start and every 100 steps of a default run."""
    start_time, generator = time.perf_counter(), torch.Generator().manual_seed(0)
    model = Infomax(BASIS.size).start(sample_stratified_rows(x))
    points = [(time.perf_counter() - start_time, deepcopy(model.filters.data))]
    for at in range(0, SCHEDULE.steps, 100):
        model.run_gradient_steps(x, range(at, at + 100), SCHEDULE.steps, SCHEDULE.block, SCHEDULE.rate, generator)
        points.append((time.perf_counter() - start_time, deepcopy(model.filters.data)))
    return points


def benchmark_speed(x: torch.Tensor) -> None:
    sample, matrix = sample_stratified_rows(x), x.double().numpy()
    curve = [(seconds, score_filters(filters, sample)) for seconds, filters in record_learning_curve(x)]
    pca = curve[0][1]
    rows = [[f"gender_torch, {SCHEDULE.steps} blocks", f"{curve[-1][0]:.2f}", f"{curve[-1][1] - pca:.3f}", "", ""]]
    for name, (peer, max_iterations) in PEERS.items():
        start_time = time.perf_counter()
        filters = peer(matrix, max_iterations, False)
        seconds, final = time.perf_counter() - start_time, score_filters(torch.from_numpy(filters), sample)
        reach_seconds = next((at for at, likelihood in curve if likelihood >= final), None)
        comparison = (
            ["never", "–"] if reach_seconds is None else [f"{reach_seconds:.2f}", f"{seconds / reach_seconds:.0f}×"]
        )
        rows.append(
            [f"{name}, at most {max_iterations} iterations", f"{seconds:.2f}", f"{final - pca:.3f}", *comparison]
        )
    heading = ["method", "seconds", "nats per sample over PCA", "seconds for gender_torch to reach it", "sooner by"]
    print_table(f"ICA on {len(x):,} × {BASIS.size} of male speech", heading, rows)


def benchmark_recovery(count: int) -> None:
    rows = []
    for kind, exponents in SOURCE_EXPONENTS.items():
        distribution, rng = scipy.stats.gennorm(exponents), np.random.default_rng(0)
        mixing = rng.normal(size=(len(exponents), len(exponents)))
        x = distribution.rvs((count, len(exponents)), random_state=rng) / distribution.std() @ mixing.T
        estimates = [Infomax(len(exponents)).fit(torch.from_numpy(x).float()).filters.detach().numpy()]
        estimates += [peer(x, 200, max(exponents) > 2) for peer, _ in PEERS.values()]
        rows.append([kind, *(f"{amari_distance(filters, mixing):.5f}" for filters in estimates)])
    print_table(
        f"Amari distance, {count:,} mixtures of 16 sources, at most 200 iterations",
        ["sources", "gender_torch", *PEERS],
        rows,
    )


def main(options: argparse.Namespace) -> None:
    ica_commands.main(options)
    benchmark_speed(load_male_segments(options.corpus, SEGMENT_COUNT))
    benchmark_recovery(SEGMENT_COUNT // 10)
