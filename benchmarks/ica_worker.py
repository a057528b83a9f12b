"""Time one ICA job, imports aside, in the checkout on PYTHONPATH. Uses only what every release has."""

import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

import gender_torch


def prepare_training(directory: str, *overrides: str) -> Callable[[], object]:
    import gender_torch.training.experiment  # noqa: F401
    from gender_torch.train import main

    def run_training() -> None:
        has_directory = any(override.startswith("hydra.run.dir=") for override in overrides)
        if status := main([*overrides, *([] if has_directory else [f"hydra.run.dir={directory}/run"])]):
            sys.exit(status)

    return run_training


def prepare_fit(directory: str, dim: str, block: str, steps: str) -> Callable[[], object]:
    from gender_torch.ica import Infomax

    torch.manual_seed(0)
    x = torch.randn(131_072, int(dim)) ** 3 @ torch.randn(int(dim), int(dim))
    Infomax(int(dim)).fit(x[:4096], steps=10)
    return lambda: Infomax(int(dim)).fit(x, steps=int(steps), block=int(block))


def prepare_prediction(directory: str, model_path: str, *paths: str) -> Callable[[], object]:
    model = gender_torch.load(model_path)
    model.predict(list(paths[:20]))
    return lambda: model.predict(list(paths))


def read_peak_megabytes() -> float:
    """Return the peak resident memory, from Linux's /proc."""
    return next(int(line.split()[1]) for line in Path("/proc/self/status").open() if line.startswith("VmHWM")) / 1000


if __name__ == "__main__":
    job_name, *arguments = sys.argv[1:]
    with tempfile.TemporaryDirectory() as temporary_directory:
        jobs = {"train": prepare_training, "fit": prepare_fit, "predict": prepare_prediction}
        run_job = jobs[job_name](temporary_directory, *arguments)
        start_time, start_cpu_time = time.perf_counter(), time.process_time()
        run_job()
        print(time.perf_counter() - start_time, time.process_time() - start_cpu_time, read_peak_megabytes())
