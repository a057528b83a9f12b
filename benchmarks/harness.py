"""Timing calls and commands, and the speech to time them on."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from gender_torch.corpora import Utterance, read_corpus, read_utterance
from gender_torch.hmm import HMM
from gender_torch.reports.markdown import format_table

SAMPLE_RATE = 16000


def measure_seconds(call: Callable[[], object], runs: int = 7, budget: float = 1.0) -> float:
    """The shortest of `runs` runs, or of as many as start within `budget` seconds."""
    times: list[float] = []
    while len(times) < runs and sum(times) < budget:
        start_time = time.perf_counter()
        call()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start_time)
    return min(times)


def measure_in_turn(measurements: Sequence[Callable[[], object]], round_count: int) -> list:
    """Return the median result of each of `measurements`, which run in turn so that a drift in speed affects all."""
    return np.median([[measure() for measure in measurements] for _ in range(round_count)], 0).tolist()


def measure_with_threads(call: Callable[[], object], thread_count: int = 1) -> float:
    """Return the seconds of one `call` on `thread_count` threads of torch."""
    torch.set_num_threads(thread_count)
    seconds = measure_seconds(call, 1)
    torch.set_num_threads(1)
    return seconds


class Cost(NamedTuple):
    seconds: float
    megabytes: float  # the peak of private memory: mapped files, which the system can drop, do not count


def run_python(*arguments: object, threads: int = 1, directory: Path | None = None) -> Cost:
    """Run Python on the CPU, in `directory` if that is given. Reads its memory from Linux's /proc."""
    settings = {**os.environ, "OMP_NUM_THREADS": str(threads), "CUDA_VISIBLE_DEVICES": ""}
    with tempfile.TemporaryFile("w+") as log:
        start_time, peak = time.perf_counter(), 0
        command = [sys.executable, *map(str, arguments)]
        child = subprocess.Popen(command, stdout=log, stderr=log, env=settings, cwd=directory)
        while child.poll() is None:
            lines = Path(f"/proc/{child.pid}/status").read_text().splitlines()
            peak = max([peak, *(int(line.split()[1]) for line in lines if line.startswith("RssAnon"))])
            time.sleep(0.005)
        if child.returncode:
            log.seek(0)
            raise RuntimeError(log.read()[-2000:])
        return Cost(time.perf_counter() - start_time, peak / 1000)


def run_ina_segmenter(interpreter: str, paths: Iterable[object]) -> list[dict]:
    """inaSpeechSegmenter's CPU `seconds` and `turns` for each file."""
    command, names = [interpreter, Path(__file__).with_name("ina_worker.py")], "\n".join(map(str, paths))
    result = subprocess.run(command, input=names, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(result.stderr[-2000:])
    return [json.loads(line) for line in result.stdout.splitlines()]


def read_samples(utterance: Utterance) -> np.ndarray:
    return read_utterance(utterance, SAMPLE_RATE).samples


def load_speech(corpus: str, duration: float) -> list[tuple[Utterance, np.ndarray]]:
    """About that many seconds of the corpus, spread evenly over it, and repeated if it is shorter."""
    rows, clips, total = read_corpus(corpus).utterances, [], 0.0
    order = np.random.default_rng(0).permutation(len(rows))
    while total < duration:
        utterance = rows[order[len(clips) % len(rows)]]
        clips.append((utterance, read_samples(utterance)))
        total += len(clips[-1][1]) / SAMPLE_RATE
    return clips


def prepare_em_pass(model: HMM, clips: list[torch.Tensor], device: torch.device | str = "cpu") -> Callable[[], object]:
    """One pass of Baum-Welch on a copy of the model, with the frames packed beforehand, as the peers have theirs."""
    model = deepcopy(model).to(device)
    batches = list(model.build_batches(clips))
    return lambda: model.update_parameters(model.accumulate_statistics(batches))


def print_table(title: str, heading: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"{title}\n\n{format_table(heading, rows)}\n", flush=True)


def format_ms(duration: float | None) -> str:
    return "–" if duration is None else f"{1000 * duration:,.{3 if duration < 0.001 else 2 if duration < 0.01 else 0}f}"


def format_ratio(peer_seconds: float | None, seconds: float) -> str:
    return "–" if peer_seconds is None else f"{peer_seconds / seconds:.1f}×"
