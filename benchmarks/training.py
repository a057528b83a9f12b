"""`train model=chmm` with an empty feature cache, beside another checkout.

python -m benchmarks.training CORPUS --baseline DIRECTORY [--jobs words hours threads]
"""

import argparse
import os
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks.harness import (
    SAMPLE_RATE,
    format_ms,
    format_ratio,
    load_speech,
    measure_in_turn,
    print_table,
    run_python,
)
from benchmarks.scale import write_repeated_manifest
from gender_torch.escaping import format_csv_row

JOBS = ("words", "hours", "threads")
WORD_COUNT, WORD_SAMPLE_COUNT = 3000, 3 * SAMPLE_RATE // 2
HOUR_COUNT, ROUND_COUNT = 5, 3
SCRIPT = """
import sys, time
checkout, timing_path, *arguments = sys.argv[1:]
sys.path.insert(0, checkout)
import hydra, lightning, torch
start_time = time.perf_counter()
from gender_torch.train import main
status = main(arguments)
with open(timing_path, "w") as file:
    print(time.perf_counter() - start_time, file=file)
sys.exit(status)
"""


class Timing(NamedTuple):
    seconds: float  # beyond the imports of torch, Lightning and Hydra
    pass_seconds: float  # the median of the Baum-Welch passes, checkpoints included


def write_word_manifest(clips: list, directory: Path) -> Path:
    words = [
        (utterance, clip[end - WORD_SAMPLE_COUNT : end])
        for utterance, clip in clips
        for end in range(WORD_SAMPLE_COUNT, len(clip) + 1, WORD_SAMPLE_COUNT)
    ]
    rows = [("path", "gender", "speaker")]
    for number in range(WORD_COUNT):
        utterance, samples = words[number % len(words)]
        soundfile.write(directory / f"word{number}.wav", samples, SAMPLE_RATE)
        rows.append((f"word{number}.wav", utterance.gender, utterance.speaker))
    (directory / "words.csv").write_text("".join(map(format_csv_row, rows)))
    return directory / "words.csv"


def measure_training(checkout: Path, manifest: Path, thread_count: int, *settings: str) -> Timing:
    with tempfile.TemporaryDirectory() as scratch:
        arguments = [f"data.path={manifest}", f"hydra.run.dir={scratch}/run", f"cache.dir={scratch}/cache", *settings]
        run_python("-c", SCRIPT, checkout, timing_path := Path(scratch, "seconds"), *arguments, threads=thread_count)
        events = EventAccumulator(os.path.join(scratch, "run")).Reload().Scalars("em/log_likelihood/both")
        return Timing(float(timing_path.read_text()), float(np.median(np.diff([x.wall_time for x in events]))))


def benchmark_jobs(corpus: str, checkouts: Sequence[Path], jobs: Sequence[str]) -> None:
    clips, rows = load_speech(corpus, 3600), []
    with tempfile.TemporaryDirectory() as scratch:
        directory, passes = Path(scratch), ("model.passes=10", "model.tolerance=0")
        words = write_word_manifest(clips, directory)
        for checkout in checkouts:  # compiles the bytecode and the kernels
            measure_training(checkout, words, 1, "data.speakers=3", *passes)
        cases = {"words": (f"{WORD_COUNT:,} words", words, 1), "threads": (f"{WORD_COUNT:,} words", words, 2)}
        if "hours" in jobs:
            for number, (_, clip) in enumerate(clips):
                soundfile.write(directory / f"{number}.wav", clip, SAMPLE_RATE)
            cases["hours"] = f"{HOUR_COUNT} hours", write_repeated_manifest(clips, HOUR_COUNT, directory), 1
        for name, manifest, thread_count in (cases[job] for job in jobs):
            runs = [partial(measure_training, checkout, manifest, thread_count, *passes) for checkout in checkouts]
            timings = measure_in_turn(runs, ROUND_COUNT)
            row = [name, thread_count]
            for values, format_value in zip(zip(*timings, strict=True), ("{:.2f}".format, format_ms), strict=True):
                row += [*map(format_value, values), *(format_ratio(value, values[0]) for value in values[1:])]
            rows.append(row)
    comparison = ["baseline", "speed-up"] * (len(checkouts) - 1)
    heading = ["corpus", "threads", "seconds", *comparison, "ms per pass", *comparison]
    print_table("train model=chmm, 10 passes, beyond the imports of torch, Lightning and Hydra", heading, rows)


def main(options: argparse.Namespace) -> None:
    checkouts = [Path(__file__).parents[1], *filter(None, [getattr(options, "baseline", None)])]
    benchmark_jobs(options.corpus, [Path(path).resolve() for path in checkouts], getattr(options, "jobs", JOBS))


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.training", description="Time train model=chmm.")
    parser.add_argument("corpus", help="a manifest or directory of labelled speech")
    parser.add_argument("--baseline", metavar="DIRECTORY", help="another checkout of the project")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    main(parser.parse_args())
