"""Times calls of whichever gender_torch is on PYTHONPATH. It uses only the API of release 0.1.0.

The arguments are the directory that `benchmarks.commands.write_inputs` filled, and optionally a model file. It prints
the names of the calls as JSON, and then answers each input line `[name, thread_count]` with that call's seconds.
"""

import json
import sys
import time
from functools import partial
from pathlib import Path

import soundfile
import torch

import gender_torch
from gender_torch.features.cepstra import LPCC, MFCC

MIN_SECONDS = 0.2


def measure_call(call, thread_count):
    """Return the mean wall time of `call`. The harness cannot be imported beside another checkout."""
    torch.set_num_threads(thread_count)
    start_time, run_count = time.perf_counter(), 0
    while (seconds := time.perf_counter() - start_time) < MIN_SECONDS:
        call()
        run_count += 1
    return seconds / run_count


if __name__ == "__main__":
    directory, model = Path(sys.argv[1]), gender_torch.load(*sys.argv[2:], device="cpu")
    samples = torch.from_numpy(soundfile.read(directory / "long.wav", dtype="float32")[0])[None]
    calls = {
        "segment, 10 min of WAV": partial(model.segment, directory / "long.wav"),
        "segment, 5 min of stereo at 44.1 kHz": partial(model.segment, directory / "stereo.wav"),
        "predict, 20 min in files of 5 s": partial(model.predict, directory / "5"),
        "predict, 1,000 files of 1 s": partial(model.predict, directory / "1"),
        "predict, 3 s of WAV": partial(model.predict, directory / "short.wav"),
        "MFCC, 10 min": partial(MFCC(), samples),
        "LPCC, 10 min": partial(LPCC(), samples),
    }
    print(json.dumps(list(calls)), flush=True)
    for name, thread_count in map(json.loads, sys.stdin):
        print(measure_call(calls[name], thread_count), flush=True)
