"""`predict` on CUDA, beside the CPU and beside decoding alone, on all cores. It needs no corpus."""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import soundfile
import torch

import gender_torch
from benchmarks.harness import format_ratio, measure_seconds, print_table
from gender_torch import audio
from gender_torch.concurrency import ordered_map
from gender_torch.inference.batching import build_tasks

WORD_DIRECTORY = Path(__file__).parents[1] / "tests/data/htk/wav"
# Each corpus is one file that is listed many times: its format, sample rate, seconds and count.
CORPORA = [("flac", 16000, 15, 2400), ("flac", 44100, 300, 64), ("wav", 16000, 300, 192), ("wav", 16000, 1, 4000)]
LONG_COMMAND_FILE_COUNT = 480  # of 300 s


def write_speech(directory: Path, extension: str, sample_rate: int, seconds: float) -> Path:
    words = [audio.read(path, sample_rate).samples for path in sorted(WORD_DIRECTORY.glob("*male_*.wav"))]
    path = directory / f"{sample_rate}_{seconds}.{extension}"
    soundfile.write(path, np.resize(np.concatenate(words), round(seconds * sample_rate)), sample_rate)
    return path


def decode_files(paths: list[Path], sample_rate: int) -> None:
    def decode_task(task: list[Path]) -> None:
        for path in task:
            with audio.Stream(path, sample_rate) as stream:
                sum(map(len, stream))

    list(ordered_map(decode_task, build_tasks(paths, lambda path: path.stat().st_size)))


def measure_corpora(directory: Path, device: str, scale: float) -> Iterator[list[str]]:
    """Yield a row for each of `CORPORA`, with `scale` times its files, in a warm process."""
    models = gender_torch.load(device="cpu"), gender_torch.load(device=device)
    for extension, sample_rate, seconds, count in CORPORA:
        paths = [write_speech(directory, extension, sample_rate, seconds)] * max(1, round(count * scale))
        calls = [partial(decode_files, paths, models[0].sample_rate), *(partial(x.predict, paths) for x in models)]
        models[1].predict(paths[:8])
        if torch.cuda.is_initialized():
            torch.cuda.reset_peak_memory_stats()
        decoding, on_cpu, on_device = (measure_seconds(call, 2, 3) for call in calls)
        yield [
            f"{len(paths)} × {seconds} s, {extension}, {sample_rate} Hz",
            *(f"{duration:.2f}" for duration in (decoding, on_cpu, on_device)),
            format_ratio(on_cpu, on_device),
            f"{on_device / decoding:.2f}",
            f"{torch.cuda.max_memory_allocated() / 1e6:.0f}" if torch.cuda.is_initialized() else "–",
        ]


def measure_commands(directory: Path, device: str, scale: float) -> Iterator[list[str]]:
    """Yield a row for one short file and one for a long job, as whole commands on each choice of device."""
    corpus, long_path = directory / "corpus", write_speech(directory, "wav", 16000, 300)
    corpus.mkdir()
    file_count = max(1, round(LONG_COMMAND_FILE_COUNT * scale))
    for index in range(file_count):
        (corpus / f"{index}.wav").hardlink_to(long_path)
    sources = {"one file of 3 s": write_speech(directory, "wav", 16000, 3), f"{file_count} × 300 s, wav": corpus}
    for name, source in sources.items():
        command = [sys.executable, "-m", "gender_torch", "predict", source]
        calls = (
            partial(subprocess.run, [*command, *options], stdout=subprocess.DEVNULL, check=True)
            for options in (["--device=cpu"], [f"--device={device}"], [])
        )
        yield [name, *(f"{measure_seconds(call, 1):.2f}" for call in calls)]


def benchmark_gpu_inference(is_dry_run: bool = False) -> None:
    """Print both tables, on as many threads as torch has. `is_dry_run` uses the CPU and a few files."""
    device, scale = ("cpu", 0.002) if is_dry_run else ("cuda", 1)
    with tempfile.TemporaryDirectory() as directory:
        heading = ["corpus", "decoding alone", "CPU", "CUDA", "speed-up", "CUDA / decoding", "peak device MB"]
        title = f"predict from Python on {torch.get_num_threads()} threads, seconds"
        print_table(title, heading, measure_corpora(Path(directory), device, scale))
        heading = ["sources", "--device cpu", "--device cuda", "default"]
        print_table("The predict command, seconds", heading, measure_commands(Path(directory), device, scale))


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_inference", description=__doc__)
    parser.add_argument("--dry-run", action="store_true", help="a few files on the CPU, to try this script")
    benchmark_gpu_inference(parser.parse_args().dry_run)
