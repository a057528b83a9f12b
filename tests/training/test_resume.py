"""Interrupted and resumed runs. Processes are forked from a server that has already imported the package."""

import multiprocessing
import os
import pkgutil
import re
import resource
import shutil
import signal
import sys
from itertools import count
from unittest import mock

import numpy as np
import pytest
import soundfile
import torch

from tests.support.commands import PRELOADED_MODULES, read_tree, run_train_command

MODEL, CHECKPOINT = "model.safetensors", "checkpoints/last.ckpt"
RECIPES = {
    "em": ["detector=none", "model.passes=5"],
    "converged": ["detector=none", "model.tolerance=100"],
    "folds": ["detector=none", "model.passes=2", "data.folds=2"],
    "mmi": ["detector=none", "model=f0", "model.training=mmi", "model.mmi.steps=110"],
    "hybrid": ["detector=none", "model=hybrid", "model.steps=6", "model.batch=4"],
    "ica": ["model=ica", "model.size=8", "model.steps=40"],
}
FORK_SERVER = multiprocessing.get_context("forkserver")
FORK_SERVER.set_forkserver_preload(PRELOADED_MODULES)


def run_with_short_epochs(*arguments):
    with patch_epoch_length(arguments):
        return run_train_command(*arguments)


def patch_epoch_length(arguments):
    """Shorten epochs, so that few steps span several checkpoints."""
    return mock.patch(
        "gender_torch.training.trainers.gradient_descent.STEPS_PER_EPOCH", 2 if "hybrid" in str(arguments) else 50
    )


def run_child_process(arguments, log, interruption=None, max_file_bytes=None):
    """`interruption` is (function name, one-based call number, signal to send during that call)."""
    os.chdir(log.parent)
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if max_file_bytes:
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
    if interruption:
        name, signalled_call, number = interruption
        original, calls = pkgutil.resolve_name(name), count(1)

        def count_and_signal(*args, **kwargs):
            if next(calls) == signalled_call:
                os.kill(os.getpid(), number)
            return original(*args, **kwargs)

        mock.patch(name, count_and_signal).start()
    sys.exit(run_with_short_epochs(*arguments))


def start_process(*arguments, **options):
    process = FORK_SERVER.Process(target=run_child_process, args=arguments, kwargs=options, daemon=True)
    process.start()
    return process


def wait_for_exit(process):
    process.join(300)
    return process.exitcode


@pytest.fixture(scope="module")
def small_overrides(run):
    return [f"data.path={run / 'demo'}", "data.speakers=4", "data.per_speaker=2", "cache.enabled=false"]


@pytest.fixture(scope="module")
def get_reference_run(small_overrides, tmp_path_factory):
    """Returns the directory of a recipe's uninterrupted run."""
    root = tmp_path_factory.mktemp("whole")

    def get_directory(recipe):
        if not (root / recipe).exists():
            assert run_with_short_epochs(*small_overrides, *RECIPES[recipe], f"hydra.run.dir={root / recipe}") == 0
        return root / recipe

    return get_directory


@pytest.mark.parametrize(
    ("recipe", "name", "call", "number"),
    [
        ("em", "gender_torch.training.distributed.launch_ranks", 1, signal.SIGKILL),
        ("em", "gender_torch.audio.read", 5, signal.SIGINT),
        ("em", "gender_torch.hmm.HMM.update_parameters", 4, signal.SIGINT),
        ("em", "gender_torch.hmm.HMM.update_parameters", 7, signal.SIGTERM),
        ("em", "os.replace", 7, signal.SIGKILL),
        ("converged", "gender_torch.models.serialization.save_model", 1, signal.SIGKILL),
        ("folds", "gender_torch.hmm.HMM.update_parameters", 8, signal.SIGKILL),
        ("mmi", "torch.autograd.grad", 1, signal.SIGTERM),
        ("mmi", "torch.autograd.grad", 70, signal.SIGKILL),
        ("hybrid", "torch.autograd.grad", 4, signal.SIGINT),
        ("ica", "gender_torch.ica.Infomax.run_gradient_steps", 11, signal.SIGKILL),
    ],
)
def test_an_interrupted_run_resumes_to_the_same_model(
    small_overrides, get_reference_run, tmp_path, recipe, name, call, number
):
    directory, log = tmp_path / recipe, tmp_path / "log"
    exit_code = wait_for_exit(
        start_process([*small_overrides, *RECIPES[recipe], f"hydra.run.dir={directory}"], log, (name, call, number))
    )
    assert exit_code == (130 if number == signal.SIGINT else -number)
    assert "Traceback" not in log.read_text()
    assert not (directory / MODEL).exists()
    assert run_with_short_epochs(f"resume={directory}") == 0
    for output in (MODEL, "metrics.json"):
        assert (directory / output).read_bytes() == (get_reference_run(recipe) / output).read_bytes()
    assert not [*directory.rglob("*.part*"), *directory.glob(".gender-torch-pending*")]


def test_concurrent_runs_get_distinct_directories(small_overrides, tmp_path):
    processes = [start_process([*small_overrides, *RECIPES["em"]], tmp_path / name) for name in "ab"]
    assert list(map(wait_for_exit, processes)) == [0, 0]
    assert len(list(tmp_path.glob(f"runs/*/{MODEL}"))) == 2


@pytest.mark.parametrize("max_file_bytes", [3000, 30_000])
def test_failed_write_is_reported_and_preserves_the_previous_model(
    small_overrides, get_reference_run, tmp_path, max_file_bytes
):
    directory, log = shutil.copytree(get_reference_run("em"), tmp_path / "run"), tmp_path / "log"
    overrides = [*small_overrides, *RECIPES["em"], "seed=1", "overwrite=true", f"hydra.run.dir={directory}"]
    assert wait_for_exit(start_process(overrides, log, max_file_bytes=max_file_bytes)) == 1
    assert f"gender-torch: {directory}" in log.read_text()
    assert "File too large" in log.read_text()
    assert "Traceback" not in log.read_text()
    assert (directory / MODEL).read_bytes() == (get_reference_run("em") / MODEL).read_bytes()


def test_a_nearly_full_disk_is_refused_before_the_work(small_overrides, tmp_path, capsys):
    with mock.patch("shutil.disk_usage", return_value=shutil.disk_usage(tmp_path)._replace(free=50_000)):
        assert run_with_short_epochs(*small_overrides, f"hydra.run.dir={tmp_path}") == 1
    assert capsys.readouterr().err == f"gender-torch: {tmp_path}: no space left on its disk, only 48 kB\n"


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("fault", ["truncated", "flipped", "foreign", "code", "newer"])
def test_invalid_checkpoint_is_refused_and_not_executed(get_reference_run, tmp_path, capsys, fault):
    directory = shutil.copytree(get_reference_run("em"), tmp_path / "run")
    path = directory / CHECKPOINT
    content, saved = bytearray(path.read_bytes()), torch.load(path)
    if fault in ("truncated", "flipped"):
        content[content.index(saved["state_dict"]["hmms.1.emission.means"].numpy().tobytes())] ^= 1
        path.write_bytes(content[:5000] if fault == "truncated" else content)
    else:
        other = {"foreign": {}, "code": Payload(tmp_path / "executed"), "newer": {"format": 3}}[fault]
        torch.save(saved | {"gender_torch": other}, path)
    assert run_with_short_epochs(f"resume={directory}") == 1
    assert f"{path}: {'checkpoint format 3 needs' if fault == 'newer' else 'damaged'}" in capsys.readouterr().err
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize("record", ["- [", "a: b", "- hydra.callbacks.x._target_=os.getpid", "- --config-dir=."])
def test_invalid_overrides_file_is_refused(get_reference_run, tmp_path, capsys, record):
    directory = shutil.copytree(get_reference_run("em"), tmp_path / "run")
    (directory / ".hydra/overrides.yaml").write_text(record)
    assert run_with_short_epochs(f"resume={directory}") == 1
    assert "overrides.yaml: damaged" in capsys.readouterr().err


def test_corpus_may_move_but_settings_may_not_change(run, get_reference_run, tmp_path, capsys):
    directory, moved = (
        shutil.copytree(get_reference_run("em"), tmp_path / "run"),
        shutil.copytree(run / "demo", tmp_path / "moved"),
    )
    assert run_with_short_epochs(f"resume={directory}", f"data.path={moved}") == 0
    assert (directory / MODEL).read_bytes() == (get_reference_run("em") / MODEL).read_bytes()
    assert run_with_short_epochs(f"resume={directory}", "model.states=4") == 1
    assert "model.states (was 5, is 4)" in capsys.readouterr().err


@pytest.fixture(scope="module")
def manifest_run(run, tmp_path_factory):
    """A directory with four stereo recordings, their manifest, an initial model, and a `run` trained on them."""
    root = tmp_path_factory.mktemp("manifest_run")
    rows = ["path,gender,speaker,split,start,end,channel"]
    for speaker in ("f01", "f02", "m01", "m02"):
        samples = soundfile.read(run / f"demo/{speaker}/aia.wav")[0]
        soundfile.write(root / f"{speaker}.wav", np.stack([samples, samples], 1), 16000)
        rows.append(f"{speaker}.wav,{speaker[0]},{speaker},train,0,0.9,0")
    (root / "list.csv").write_text("\n".join(rows))
    overrides = [f"data.path={root / 'list.csv'}", "data.test_fraction=0", "model=f0", "detector=none"]
    assert run_with_short_epochs(*overrides, f"hydra.run.dir={root / 'initial'}") == 0
    assert run_with_short_epochs(*overrides, f"hydra.run.dir={root / 'run'}", f"model.init={root / 'initial'}") == 0
    return root


@pytest.mark.parametrize(
    ("row", "difference"),
    [
        ("f02.wav,f,f01,train,0,0.9,0", "speakers of 1 recordings, such as .*f02.wav"),
        ("f02.wav,m,f02,train,0,0.9,0", "labels"),
        ("f02.wav,f,f02,test,0,0.9,0", "splits"),
        ("f02.wav,f,f02,train,0.1,0.9,0", "spans"),
        ("f02.wav,f,f02,train,0,0.9,1", "channels"),
        ("f03.wav,f,f02,train,0,0.9,0", "file names"),
        ("", "number of recordings"),
        (None, "audio of 1 recordings, such as .*f02.wav"),
    ],
)
def test_changed_corpus_is_refused_with_the_difference(manifest_run, tmp_path, capsys, row, difference):
    root = shutil.copytree(manifest_run, tmp_path / "copy")
    if row is None:  # one sample changes, with the same file size
        content = bytearray((root / "f02.wav").read_bytes())
        content[30_000] ^= 1
        (root / "f02.wav").write_bytes(content)
    else:
        (root / "list.csv").write_text((root / "list.csv").read_text().replace("f02.wav,f,f02,train,0,0.9,0", row))
    before = read_tree(root / "run", include_hidden=True)
    assert run_with_short_epochs(f"resume={root / 'run'}", f"data.path={root / 'list.csv'}") == 1
    assert re.search(f"cannot resume after a change of the {difference}[^;]*$", capsys.readouterr().err)
    assert read_tree(root / "run", include_hidden=True) == before


def test_replaced_initial_model_is_refused(manifest_run, run, capsys):
    shutil.copy(run / MODEL, manifest_run / "initial")
    try:
        assert run_with_short_epochs(f"resume={manifest_run / 'run'}") == 1
    finally:
        assert run_with_short_epochs(f"resume={manifest_run / 'initial'}", "overwrite=true") == 0
    assert "checksum of model.init" in capsys.readouterr().err


def test_a_refused_resume_leaves_the_run_resumable(run, get_reference_run, tmp_path):
    directory = shutil.copytree(get_reference_run("em"), tmp_path / "run")
    assert run_with_short_epochs(f"resume={directory}", f"data.path={tmp_path / 'mistyped'}") == 1
    assert run_with_short_epochs(f"resume={directory}") == 0
