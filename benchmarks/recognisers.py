"""Train every type of recognizer on one corpus, and measure its errors and its speed on one thread."""

import argparse
import tempfile
from collections.abc import Iterator
from functools import partial

import torch

import gender_torch
from benchmarks.accuracy import read_test_utterances
from benchmarks.harness import SAMPLE_RATE, measure_seconds, print_table, read_samples, run_python
from gender_torch.evaluation.metrics import Trial, compute_metrics
from gender_torch.reports.report import format_percent

RECOGNIZER_OVERRIDES = [
    *(f"model={name}" for name in ("f0", "formants", "vq", "gmm", "chmm")),
    *(f"model=chmm {option}" for option in ("model.covariance=full", "model.training=mmi", "features=lpcc")),
    "model=chmm features=ica",
    "model=ica_classifier",
    "model=hybrid",
]


def measure_recognizers(corpus_paths: list[str], recognizer_overrides: list[str]) -> Iterator[list[str]]:
    """Yield a table row for each of `recognizer_overrides`, trained on the first of `corpus_paths`."""
    test_sets = list(map(read_test_utterances, corpus_paths))
    clips = list(map(read_samples, test_sets[0]))
    hours = sum(map(len, clips)) / SAMPLE_RATE / 3600
    for overrides in recognizer_overrides:
        with tempfile.TemporaryDirectory() as directory:
            paths = f"data.path={corpus_paths[0]}", f"hydra.run.dir={directory}/run", f"cache.dir={directory}/cache"
            training_cost = run_python("-m", "gender_torch.train", *overrides.split(), *paths)
            model = gender_torch.load(f"{directory}/run", "cpu")
        row = [overrides]
        for utterances in test_sets:
            metrics = compute_metrics(list(map(Trial.from_result, model.run_inference(utterances))))
            low, high = map(format_percent, metrics.intervals["balanced_error"])
            row.append(f"{format_percent(metrics.balanced_error)} ({low}–{high})")
        prediction_seconds = measure_seconds(partial(model.predict, clips, SAMPLE_RATE), 3, 5)
        yield [*row, f"{training_cost.seconds:.0f}", f"{prediction_seconds / hours:.1f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.recognisers", description=__doc__)
    parser.add_argument("corpora", nargs="+", help="the first is trained on, and the test rows of all are scored")
    parser.add_argument("--only", nargs="+", default=RECOGNIZER_OVERRIDES, metavar="SETTINGS")
    options = parser.parse_args()
    torch.set_num_threads(1)
    columns = ["settings", *options.corpora, "training time (s)", "prediction time (s per hour of audio)"]
    print_table("Balanced error %, with its 95 % interval", columns, measure_recognizers(options.corpora, options.only))
