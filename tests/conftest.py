import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

SHARED = Path(__file__).parents[2] / "shared"


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(scope="session")
def shared():
    """The directory of real speech and format samples, which is not distributed with the project."""
    if not SHARED.is_dir():
        pytest.skip("the real recordings are absent")
    return SHARED


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    with mock.patch.dict(os.environ, XDG_CACHE_HOME=str(tmp_path_factory.mktemp("cache"))):
        yield


@pytest.fixture(scope="session", autouse=True)
def undeferred_kernels():
    """Otherwise two results of one test could differ by rounding, if a kernel were compiled between them."""
    with mock.patch("gender_torch.tensors.kernels.MAX_DEFERRED_SECONDS", 0):
        yield


@pytest.fixture(scope="session")
def train():
    """Runs the train command in this process, because importing Lightning takes longer than most runs."""
    from gender_torch.train import main

    def run_training(run_directory, *overrides):
        with mock.patch.object(sys, "argv", ["train"]):
            assert main([f"hydra.run.dir={run_directory}", *map(str, overrides)]) == 0
        return run_directory

    return run_training


@pytest.fixture(scope="session")
def run(train, tmp_path_factory):
    """The run directory of the default recognizer, trained on the demo voices in its `demo` subdirectory."""
    return train(tmp_path_factory.mktemp("run"), "detector=none")
