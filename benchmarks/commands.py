"""The inference commands and calls, beside another checkout and inaSpeechSegmenter; decoding; and long lists."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import soundfile
import torch

from benchmarks.harness import (
    SAMPLE_RATE,
    format_ms,
    format_ratio,
    load_speech,
    measure_in_turn,
    measure_seconds,
    measure_with_threads,
    print_table,
    run_ina_segmenter,
)
from gender_torch import audio
from gender_torch.corpora import Utterance, read_corpus
from gender_torch.features.cepstra import MFCC
from gender_torch.training.feature_cache import FeatureCache

CHECKOUT = Path(__file__).parents[1]
RELEASED_MODEL_PATH = CHECKOUT / "tests/data/format1/golden/packaged.safetensors"
SPEECH_SECONDS, STEREO_RATE = 600, 44100
ROUND_COUNT = 9
COMPILE_SCRIPT = """import gender_torch, gender_torch.tensors.kernels as kernels
kernels.MAX_DEFERRED_SECONDS = 0
gender_torch.load(device="cpu").predict("long.wav")"""


def write_inputs(speech: np.ndarray, directory: Path) -> None:
    """Write the recordings of `command_worker`, from `SPEECH_SECONDS` of `speech`."""
    soundfile.write(directory / "long.wav", speech, SAMPLE_RATE)
    soundfile.write(directory / "short.wav", speech[: 3 * SAMPLE_RATE], SAMPLE_RATE)
    left = 0.9 * audio.resample(speech[: len(speech) // 2], SAMPLE_RATE, STEREO_RATE)
    soundfile.write(directory / "stereo.wav", np.stack([left, 0.7 * np.roll(left, 20)], 1), STEREO_RATE)
    for seconds, count in ((1, 1000), (5, 240)):
        (directory / str(seconds)).mkdir()
        for index, clip in enumerate(np.resize(speech, (count, seconds * SAMPLE_RATE))):
            soundfile.write(directory / f"{seconds}/{index}.wav", clip, SAMPLE_RATE)


def start_in_checkout(checkout: Path, directory: Path, *arguments: object) -> subprocess.Popen:
    """Start Python with `arguments`, on one CPU thread in `directory`, with the code of `checkout`."""
    settings = {"PYTHONPATH": str(checkout.resolve()), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *map(str, arguments)], cwd=directory, env=os.environ | settings, **pipes)


def run_in_checkout(checkout: Path, directory: Path, *arguments: object) -> None:
    """Like `start_in_checkout`, but wait for the process."""
    with start_in_checkout(checkout, directory, *arguments) as process:
        process.communicate()
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)


def request_seconds(worker: subprocess.Popen, name: str, thread_count: int) -> float:
    """Return the time of the call `name` on `thread_count` threads in `worker`, which runs `command_worker`."""
    print(json.dumps([name, thread_count]), file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def benchmark_calls(directory: Path, baseline: Path | None, peer: str | None) -> None:
    run_in_checkout(CHECKOUT, directory, "-c", COMPILE_SCRIPT)
    heading, setups, script = ["call", "ms", "2 threads vs 1"], [(CHECKOUT,)], CHECKOUT / "benchmarks/command_worker.py"
    if baseline:
        heading += ["baseline: ms", "2 threads vs 1", "speed-up", "speed-up with the model of 0.1.0"]
        setups += [(baseline, RELEASED_MODEL_PATH), (CHECKOUT, RELEASED_MODEL_PATH)]
    with ExitStack() as stack:
        workers = [stack.enter_context(start_in_checkout(x, directory, script, ".", *model)) for x, *model in setups]
        names, *_ = [json.loads(worker.stdout.readline()) for worker in workers]
        cases = [(worker, count) for worker in workers for count in (1, 2)][:5]
        times = {
            name: measure_in_turn([partial(request_seconds, worker, name, n) for worker, n in cases], ROUND_COUNT)
            for name in names
        }
    rows = []
    for name, (single, double, *others) in times.items():
        rows.append([name, format_ms(single), format_ratio(single, double)])
        if others:
            rows[-1] += [format_ms(others[0]), *(format_ratio(others[0], x) for x in (others[1], single, others[2]))]
    print_table("The packaged model and features, from Python", heading, rows)
    if peer:
        peer_seconds = run_ina_segmenter(peer, [directory / "short.wav", directory / "long.wav"])[1]["seconds"]
        ratio = format_ratio(peer_seconds, times["segment, 10 min of WAV"][0])
        print(
            f"inaSpeechSegmenter: {peer_seconds * 3600 / SPEECH_SECONDS:.0f} CPU seconds an hour, {ratio} segment's.\n"
        )


def benchmark_commands(directory: Path, baseline: Path | None) -> None:
    commands = {
        "import torch": ("-c", "import torch"),
        "predict, 3 s of WAV": ("-m", "gender_torch", "predict", "short.wav"),
        "segment, 10 min of WAV": ("-m", "gender_torch", "segment", "long.wav"),
        "--help": ("-m", "gender_torch", "--help"),
    }
    checkouts = {"seconds": CHECKOUT} | ({"baseline": baseline} if baseline else {})
    rows = []
    for name, arguments in commands.items():
        calls = [partial(run_in_checkout, checkout, directory, *arguments) for checkout in checkouts.values()]
        times = measure_in_turn([partial(measure_with_threads, call) for call in calls], 3)
        rows.append([name, *map("{:.2f}".format, times)])
    print_table("Whole commands", ["command", *checkouts], rows)


def measure_decoding(clips: list[np.ndarray], directory: Path) -> Iterator[list]:
    """The feature cache's work, beside libsndfile's decoding alone plus MFCC alone."""
    for kind in ("WAV", "FLAC", "MP3"):
        (directory / kind).mkdir()
        for name, parts, parent_directory in (
            ("many files", clips, directory / kind),
            ("one file", [np.concatenate(clips)], directory),
        ):
            paths = [str(parent_directory / f"{number}.{kind.lower()}") for number in range(len(parts))]
            for path, part in zip(paths, parts, strict=True):
                soundfile.write(path, part, SAMPLE_RATE)
            rows = [Utterance(path) for path in paths]
            calls = (
                lambda paths=paths: [len(soundfile.read(path, dtype="float32")[0]) for path in paths],
                partial(MFCC().packed, [torch.from_numpy(part) for part in parts]),
                partial(FeatureCache(MFCC(), None, 0, directory).fetch_features, rows),
            )
            *times, combined_seconds = measure_in_turn([partial(measure_with_threads, x) for x in calls], ROUND_COUNT)
            separate_seconds = sum(times)
            cached = partial(FeatureCache(MFCC(), directory / "cache", 9, directory).fetch_features, rows)
            cached()
            yield [
                kind,
                name,
                format_ms(separate_seconds),
                format_ms(combined_seconds),
                f"{combined_seconds / separate_seconds:.2f}",
                format_ms(measure_seconds(cached)),
            ]


def benchmark_listing(directory: Path, count: int = 200_000) -> None:
    (directory / "clips").mkdir(parents=True)
    with open(directory / "validated.tsv", "w") as file:
        file.write("client_id\tpath\tsentence\tup_votes\tdown_votes\tage\tgender\tlocale\n")
        for n in range(count):
            gender = ("female_feminine", "male_masculine", "")[n // 50 % 3]
            file.write(f"{n // 50:0128x}\tcommon_voice_en_{n}.mp3\tSentence {n}.\t2\t0\ttwenties\t{gender}\ten\n")
    seconds = measure_seconds(partial(read_corpus, directory), 2, 2)
    print(f"A Common Voice table of {count:,} rows is listed in {seconds:.1f} s.\n")


def main(options: argparse.Namespace) -> None:
    """`options` has `corpus` and `ina`, and may have `baseline`."""
    clips, baseline = [clip for _, clip in load_speech(options.corpus, SPEECH_SECONDS)], vars(options).get("baseline")
    with tempfile.TemporaryDirectory() as scratch:
        directory = Path(scratch)
        write_inputs(np.concatenate(clips)[: SPEECH_SECONDS * SAMPLE_RATE], directory)
        heading = ["format", "layout", "decoding + MFCC apart, ms", "into the cache, ms", "ratio", "from it, ms"]
        print_table("Features of 10 minutes, ms", heading, measure_decoding(clips, directory))
        benchmark_calls(directory, baseline, options.ina)
        benchmark_commands(directory, baseline)
        benchmark_listing(directory / "voice")


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.commands", description=__doc__)
    parser.add_argument("corpus", help="a manifest or directory of labelled speech")
    parser.add_argument("--baseline", type=Path, metavar="DIRECTORY", help="another checkout, to time side by side")
    parser.add_argument("--ina", metavar="PYTHON", help="the Python of an environment with inaSpeechSegmenter")
    torch.set_num_threads(1)
    main(parser.parse_args())
