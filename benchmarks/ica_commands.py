"""ICA training, fitting and prediction on one and two threads, and training memory, beside another checkout.

python -m benchmarks.ica_commands CORPUS --baseline DIRECTORY [--jobs train fit predict memory]
"""

import argparse
import csv
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import soundfile

from benchmarks.harness import SAMPLE_RATE, load_speech, measure_in_turn, print_table

CHECKOUT = Path(__file__).parents[1]
JOB_NAMES = ("train", "fit", "predict", "memory")
FIT_SIZES = ((64, 1000, 3000), (64, 65_536, 30), (4, 1000, 3000))  # dim, block, steps
PREDICTION_SECONDS = 3600
ROUND_COUNT = 3
MEMORY_HOURS = (2, 6)


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float


def run_worker(checkout: Path, arguments: Sequence[object], thread_count: int = 1) -> Cost:
    """Return the cost of `ica_worker.py` with `arguments` in `checkout`, on `thread_count` threads."""
    settings = {"PYTHONPATH": str(checkout.resolve()), "OMP_NUM_THREADS": str(thread_count), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-P", Path(__file__).with_name("ica_worker.py"), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | settings)
    if result.returncode:
        raise RuntimeError(result.stderr[-2000:])
    return Cost(*map(float, result.stdout.split()[-3:]))


def compare_times(title: str, jobs: dict[str, Sequence[object]], checkouts: Sequence[Path]) -> None:
    """Print the times of `jobs`, which are worker arguments by name, in the first of `checkouts` and any second."""
    rows = []
    for name, arguments in jobs.items():
        cases = [(checkouts[0], 2), *((checkout, 1) for checkout in checkouts)]
        costs = measure_in_turn([partial(run_worker, x, arguments, count) for x, count in cases], ROUND_COUNT)
        double, seconds, *baselines = (Cost(*cost).seconds for cost in costs)
        row = [name, f"{seconds:.2f}", f"{seconds / double:.1f}×"]
        rows.append(row + [text for x in baselines for text in (f"{x:.2f}", f"{x / seconds:.1f}×")])
    print_table(title, ["work", "seconds", "2 threads vs 1", *["baseline", "speed-up"] * (len(checkouts) - 1)], rows)


def write_speech(corpus: str, directory: Path) -> list[tuple[Path, str | None]]:
    """Write `PREDICTION_SECONDS` of `corpus` to `directory` as WAV files, and return their paths and genders."""
    files = []
    for index, (utterance, samples) in enumerate(load_speech(corpus, PREDICTION_SECONDS)):
        soundfile.write(path := directory / f"{index}.wav", samples, SAMPLE_RATE)
        files.append((path, utterance.gender))
    return files


def write_manifest(files: Sequence[tuple[Path, str | None]], copy_count: int) -> Path:
    """Return a manifest that lists `copy_count` hard links to each of `files`."""
    with open(manifest_path := files[0][0].with_name(f"{copy_count}.csv"), "w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "gender"])
        for index in range(copy_count):
            for path, gender in files:
                (link := path.with_stem(f"{path.stem}_{copy_count}_{index}")).hardlink_to(path)
                writer.writerow([link, gender])
    return manifest_path


def benchmark_prediction(files: Sequence[tuple[Path, str | None]], checkouts: Sequence[Path]) -> None:
    """The last of `checkouts` trains the model, because a release cannot read the files of a later one."""
    run_directory = files[0][0].with_name("model")
    overrides = "features=ica", "model.passes=1", "cache.enabled=false", f"data.path={write_manifest(files[:60], 1)}"
    run_worker(checkouts[-1], ["train", *overrides, f"hydra.run.dir={run_directory}"])
    job = ["predict", run_directory, *(path for path, _ in files)]
    compare_times("Predicting with features=ica", {f"an hour in {len(files)} files": job}, checkouts)


def benchmark_memory(files: Sequence[tuple[Path, str | None]], checkouts: Sequence[Path]) -> None:
    rows = []
    for hours in MEMORY_HOURS:
        job = "train", "model=ica", "model.steps=64", f"data.path={write_manifest(files, hours)}"
        rows.append([hours, *(f"{run_worker(checkout, job).megabytes:.0f}" for checkout in checkouts)])
    print_table("Peak memory of train model=ica", ["hours", "MB", "baseline"][: 1 + len(checkouts)], rows)


def main(options: argparse.Namespace) -> None:
    """`options` has `corpus`, and may have `baseline` and `jobs`."""
    checkouts = [CHECKOUT, *map(Path, filter(None, [vars(options).get("baseline")]))]
    job_names = vars(options).get("jobs", JOB_NAMES)
    run_worker(CHECKOUT, ["fit", 64, 1000, 10])  # compiles the kernel
    if "train" in job_names:
        job = "train", "model=ica", f"data.path={os.path.abspath(options.corpus)}"
        compare_times("ICA training, imports aside", {"train model=ica": job}, checkouts)
    if "fit" in job_names:
        jobs = {f"{size[0]} dimensions, {size[2]:,} blocks of {size[1]:,}": ("fit", *size) for size in FIT_SIZES}
        compare_times("Infomax.fit on 131,072 rows", jobs, checkouts)
    if {"predict", "memory"}.intersection(job_names):
        with tempfile.TemporaryDirectory() as directory:
            files = write_speech(options.corpus, Path(directory))
            if "predict" in job_names:
                benchmark_prediction(files, checkouts)
            if "memory" in job_names:
                benchmark_memory(files, checkouts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.ica_commands", description=__doc__)
    parser.add_argument("corpus", help="a manifest or directory of labelled speech")
    parser.add_argument("--baseline", type=Path, metavar="DIRECTORY", help="another checkout, to time side by side")
    parser.add_argument("--jobs", nargs="+", choices=JOB_NAMES, default=JOB_NAMES)
    main(parser.parse_args())
