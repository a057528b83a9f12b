"""How the commands' time and memory grow with the job. Needs 6 GB of temporary space."""

import argparse
import csv
import os
import shutil
import tempfile
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import soundfile

from benchmarks.harness import SAMPLE_RATE, load_speech, print_table, run_python


def write_repeated_manifest(clips: list, hours: int, directory: Path) -> Path:
    """A manifest of one hour's clips, under other names and speakers for each hour."""
    with open(manifest := directory / f"{hours}.csv", "w", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(["path", "gender", "speaker"])
        for hour in range(hours):
            (parent_directory := directory / f"{hours}-{hour}").mkdir()
            for number, (utterance, _) in enumerate(clips):
                os.link(directory / f"{number}.wav", parent_directory / f"{number}.wav")
                rows.writerow(
                    [parent_directory / f"{number}.wav", utterance.gender, f"{utterance.speaker or number} {hour}"]
                )
    return manifest


def generate_jobs(clips: list, directory: Path) -> Iterator[tuple[str, list]]:
    for number, (_, clip) in enumerate(clips):
        soundfile.write(directory / f"{number}.wav", clip, SAMPLE_RATE)
    common = [f"hydra.run.dir={directory}/run", f"cache.dir={directory}/cache"]
    manifests = {hours: f"data.path={write_repeated_manifest(clips, hours, directory)}" for hours in (10, 100)}
    for hours in (10, 100):
        yield f"train model=chmm, {hours} h", ["train", manifests[hours], "model.passes=10", *common]
    five_minutes = np.concatenate([clip for _, clip in clips])[: 300 * SAMPLE_RATE]
    for minutes in (5, 600):
        with soundfile.SoundFile(directory / "long.wav", "w", SAMPLE_RATE, 1) as file:
            for _ in range(minutes // 5):
                file.write(five_minutes)
        yield f"segment, {minutes} min", ["segment", directory / "long.wav"]
    for number in range(100):
        soundfile.write(
            directory / f"word{number}.wav", five_minutes[number * SAMPLE_RATE :][:SAMPLE_RATE], SAMPLE_RATE
        )
    for count in (1000, 100_000):
        for number, word in enumerate(islice(cycle(range(100)), count)):
            (parent_directory := directory / f"words{count}" / str(number // 1000)).mkdir(parents=True, exist_ok=True)
            os.link(directory / f"word{word}.wav", parent_directory / f"{number}.wav")
        yield f"predict, {count:,} files of 1 s", ["predict", parent_directory.parent]


def main(options: argparse.Namespace) -> None:
    checkouts, rows = [Path(__file__).parents[1], *filter(None, [options.baseline])], []
    with tempfile.TemporaryDirectory() as scratch:
        for name, arguments in generate_jobs(load_speech(options.corpus, 3600), directory := Path(scratch)):
            rows.append([name])
            for checkout in checkouts:
                cost = run_python("-m", "gender_torch", *arguments, directory=checkout)
                rows[-1] += [f"{cost.seconds:.1f}", f"{cost.megabytes:.0f}"]
                for output_name in ("run", "cache"):
                    shutil.rmtree(directory / output_name, ignore_errors=True)
    heading = ["command", "seconds", "peak private MB", "baseline: seconds", "MB"]
    print_table("Whole commands, imports included", heading[: len(rows[0])], rows)
