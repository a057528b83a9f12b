"""The options for archives and corpora on 10 and on 10,000 short files, in this process, so without the imports."""

import argparse
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import chdir, redirect_stderr, redirect_stdout
from functools import partial
from itertools import batched, cycle, islice
from pathlib import Path

import numpy as np
import soundfile
import torch

import gender_torch
from benchmarks.harness import SAMPLE_RATE, format_ms, load_speech, measure_seconds, print_table
from gender_torch import cli
from gender_torch.corpora import Utterance

FILE_COUNTS = (10, 10_000)
CLIP_SAMPLE_COUNT = SAMPLE_RATE // 2
FILES_PER_SPEAKER, BATCH_SIZE, SHARD_COUNT = 5, 64, 4

Calls = Iterator[tuple[str, Callable[[], object]]]


def write_corpus(clips: Sequence[tuple[Utterance, np.ndarray]]) -> None:
    """Write `clips` into the working directory: as files, as their manifest `list.csv`, and joined as `all.wav`."""
    rows = ["path,gender,speaker,programme,text"]
    for index, (utterance, samples) in enumerate(clips):
        soundfile.write(f"{index}.wav", samples, SAMPLE_RATE)
        speaker = f"{utterance.gender}{index // FILES_PER_SPEAKER}"
        rows.append(f"{index}.wav,{utterance.gender},{speaker},programme {index // 100},sentence {index}")
    Path("list.csv").write_text("\n".join(rows))
    soundfile.write("all.wav", np.concatenate([samples for _, samples in clips]), SAMPLE_RATE)
    os.mkdir("out")


def run_command(command: str, source: str = "list.csv") -> None:
    """Run `command` on `source` with one CPU thread, and discard what it prints."""
    with tempfile.TemporaryFile("w+") as log, redirect_stdout(log), redirect_stderr(log):
        if cli.main([*command.split(), source, "--device=cpu", "--jobs=1"]):
            log.seek(0)
            raise RuntimeError(f"{command}: {log.read()[-2000:]}")


def list_command_calls(*commands: str) -> Calls:
    return ((command, partial(run_command, command)) for command in commands)


def list_archive_calls(clips: Sequence[np.ndarray]) -> Calls:
    return list_command_calls(
        "segment -o out/turns.csv",
        "segment -o out/turns.csv --resume",
        "segment -o out/turns.csv --by programme --report out/report.html",
        "segment -o out/turns.json --summary",
    )


def list_channel_and_pipe_calls(clips: Sequence[np.ndarray]) -> Calls:
    def segment_pipe() -> None:
        with subprocess.Popen(["cat", "all.wav"], stdout=subprocess.PIPE) as producer:
            assert producer.stdout is not None
            run_command("segment", f"/dev/fd/{producer.stdout.fileno()}")

    yield from list_command_calls("segment -o out/turns.csv --channel each", "segment -o out/ina --format ina")
    yield "segment, the files joined, from a pipe", segment_pipe


def list_corpus_calls(clips: Sequence[np.ndarray]) -> Calls:
    return list_command_calls(
        "predict -o out/rows.csv",
        "predict -o out/rows.csv --keep-columns",
        "predict -o out/rows.csv --by speaker",
        "evaluate --predictions out/audit.csv --report out/audit.html",
    )


def list_python_and_merge_calls(clips: Sequence[np.ndarray]) -> Calls:
    model = gender_torch.load(device="cpu")
    batches = [torch.from_numpy(np.stack(batch)) for batch in batched(clips, BATCH_SIZE)]
    yield (
        f"predict_batch, {BATCH_SIZE} clips each",
        lambda: [model.predict_batch(x, None, SAMPLE_RATE) for x in batches],
    )
    values = [{"array": samples, "sampling_rate": SAMPLE_RATE} for samples in clips]
    yield "segment, Hugging Face values", partial(model.segment, values)
    for index in range(SHARD_COUNT):
        run_command(f"segment --shard-directory shards --shard {index}/{SHARD_COUNT}")
    yield (
        f"segment, merging {SHARD_COUNT} shards",
        partial(run_command, "segment --shard-directory shards -o out/all.csv"),
    )


def benchmark_calls(
    title: str, list_calls: Callable[[Sequence[np.ndarray]], Calls], clips: Sequence[np.ndarray], directory: Path
) -> None:
    """Print the times of `list_calls` in the corpus of each of `FILE_COUNTS`, below `directory`."""
    times: dict[str, list[float]] = {}
    for file_count in FILE_COUNTS:
        with chdir(directory / str(file_count)):
            for name, call in list_calls(clips[:file_count]):
                times.setdefault(name, []).append(measure_seconds(call, 3, 0.5))
    headings = ["call", *(f"{count:,} files, ms" for count in FILE_COUNTS), "ms per further file"]
    added_count = FILE_COUNTS[1] - FILE_COUNTS[0]
    rows = ([name, *map(format_ms, x), format_ms((x[1] - x[0]) / added_count)] for name, x in times.items())
    print_table(f"{title}, on clips of {CLIP_SAMPLE_COUNT / SAMPLE_RATE} s", headings, rows)


def main(options: argparse.Namespace) -> None:
    excerpts = [
        (utterance, samples[(len(samples) - CLIP_SAMPLE_COUNT) // 2 :][:CLIP_SAMPLE_COUNT])
        for utterance, samples in load_speech(options.corpus, 600)
        if len(samples) >= CLIP_SAMPLE_COUNT
    ]
    labelled_clips = list(islice(cycle(excerpts), max(FILE_COUNTS)))
    with tempfile.TemporaryDirectory() as scratch:
        for file_count in FILE_COUNTS:
            (directory := Path(scratch, str(file_count))).mkdir()
            with chdir(directory):
                write_corpus(labelled_clips[:file_count])
        for title, list_calls in (
            ("Speaking time across an archive", list_archive_calls),
            ("Channels, annotation files and pipes", list_channel_and_pipe_calls),
            ("Labelling and auditing a corpus", list_corpus_calls),
            ("Clips in memory, and shards", list_python_and_merge_calls),
        ):
            benchmark_calls(title, list_calls, [samples for _, samples in labelled_clips], Path(scratch))
