"""Training with two real processes, on the Gloo backend."""

import json
import subprocess
import sys
from functools import partial
from unittest import mock

import pytest
import torch
from torch.multiprocessing import start_processes

from gender_torch.errors import InputError
from gender_torch.models import factory, serialization
from gender_torch.reports.recognition import SYNTHETIC_WARNING
from gender_torch.train import main
from gender_torch.training import distributed
from gender_torch.training.config import LightningConfig
from tests.support.commands import PRELOADED_MODULES, read_metrics, run_train_command

DDP_OVERRIDES = ["trainer=ddp", "trainer.accelerator=cpu", "trainer.devices=2"]
EM_OVERRIDES = ["detector=none", "model.passes=4", "model.tolerance=0"]
UNDERFIT_OVERRIDES = ["model.states=1", "model.mixtures=1", "features.cepstra=1"]  # leaves loss for MMI to reduce
JOBS = {
    "uneven": [*EM_OVERRIDES, "data.speakers=5", "data.per_speaker=3", "data.test_fraction=0.3"],
    "unbalanced": [*EM_OVERRIDES, "data.path={root}/unbalanced.csv"],
    "words": [*EM_OVERRIDES, "data.label=word", "data.speakers=2", "data.per_speaker=3"],
    "mmi": [
        *EM_OVERRIDES,
        "data.path={root}/unbalanced.csv",
        *UNDERFIT_OVERRIDES,
        "model.mmi.steps=3",
        "model.training=mmi",
    ],
    "hybrid": ["detector=none", "model=hybrid", "model.steps=3", "model.batch=4", "data.per_speaker=1"],
    "ica": ["model=ica", "model.size=8", "model.steps=300", "gender=male", "data.per_speaker=1"],
    "ica_unbalanced": [
        "model=ica",
        "model.size=8",
        "model.steps=300",
        "gender=female",
        "data.path={root}/unbalanced.csv",
    ],
}
# One pair of processes runs every job, because process start-up dominates the time.
SCRIPT = """
import json, os, sys
from gender_torch import files
from gender_torch.train import main

def replace_atomically(path, original=files.replace_atomically):
    assert os.environ["RANK"] == "0" or str(path).endswith(".features"), path
    return original(path)

files.replace_atomically = replace_atomically
for job in json.loads(sys.argv[1]):
    assert main(job) == 0
"""


def build_arguments(job, run, root):
    return [f"data.path={run / 'demo'}", *(item.format(root=root) for item in JOBS[job])]


@pytest.fixture(scope="module")
def root(run, tmp_path_factory):
    """The parent of every job's run directory, after running them under torchrun."""
    root = tmp_path_factory.mktemp("ddp")
    rows = [f"{path},male,train" for path in sorted(run.glob("demo/m0[12]/*.wav"))]
    rows += [f"{run}/demo/f01/aia.wav,female,train", "gone.wav,male,train", f"{run}/demo/f02/aia.wav,female,test"]
    (root / "unbalanced.csv").write_text("\n".join(["path,gender,split", *rows]))
    (root / "jobs.py").write_text(SCRIPT)
    jobs = [[*build_arguments(job, run, root), *DDP_OVERRIDES[:2], f"hydra.run.dir={job}"] for job in JOBS]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*torchrun, "--standalone", "--local-addr=127.0.0.1", "jobs.py", json.dumps(jobs)]
    process = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=500)
    assert process.returncode == 0, process.stderr
    assert process.stderr.count("Wrote ") == len(JOBS)
    return root


@pytest.mark.parametrize("job", ["uneven", "unbalanced", "words"])
def test_baum_welch_matches_a_single_process(train, run, root, tmp_path, job):
    single, parallel = read_metrics(train(tmp_path, *build_arguments(job, run, root))), read_metrics(root / job)
    assert parallel["log_likelihood"] == pytest.approx(single["log_likelihood"], rel=1e-5)
    assert (parallel["per_speaker"], parallel["skipped"]) == (single["per_speaker"], single["skipped"])
    assert len(list((root / job).glob("events.*"))) == 1


def test_gradient_training_updates_the_weights(train, run, root, tmp_path):
    em = train(tmp_path, *build_arguments("mmi", run, root)[:-1])
    before, after = (
        serialization.load_model(run_directory).hmms[1].mixture.means for run_directory in (em, root / "mmi")
    )
    assert (after - before).abs().max() > 0.01
    trained = serialization.load_model(root / "hybrid")
    for before, after in zip(
        factory.build_classifier(trained.config).encoder.parameters(), trained.encoder.parameters(), strict=True
    ):
        assert not torch.equal(before, after)


@pytest.mark.parametrize(("job", "gender"), [("ica", "male"), ("ica_unbalanced", "female")])
def test_ica_likelihood_gain_matches_a_single_process(train, run, root, tmp_path, job, gender):
    single, parallel = (
        read_metrics(run_directory)[gender]
        for run_directory in (train(tmp_path, *build_arguments(job, run, root)), root / job)
    )
    single, parallel = (item["ica"]["log_likelihood"] - item["pca"]["log_likelihood"] for item in (single, parallel))
    assert parallel > 0.9 * single > 0


def test_command_spawns_ranks(run, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    with mock.patch.object(sys, "argv", ["train"]):
        assert main([*DDP_OVERRIDES, *EM_OVERRIDES]) == 0
    stderr = capfd.readouterr().err
    assert "warn" not in stderr.lower()
    assert stderr.count("using synthetic demo voices") == stderr.count(SYNTHETIC_WARNING) == 1
    (run_directory,) = tmp_path.glob("runs/*")
    assert read_metrics(run_directory)["log_likelihood"] == pytest.approx(
        read_metrics(run)["log_likelihood"][:4], rel=1e-5
    )


def test_error_on_one_rank_terminates_all_with_one_message(tmp_path, capsys, monkeypatch):
    # The ranks are forked from the server that test_resume.py shares, which avoids repeating the imports.
    torch.multiprocessing.set_forkserver_preload(PRELOADED_MODULES)
    monkeypatch.setattr("torch.multiprocessing.spawn", partial(start_processes, start_method="forkserver"))
    (tmp_path / "demo/f01").mkdir(parents=True)
    (tmp_path / "demo/f01/aia.wav").touch()  # only rank 0 writes the demo corpus, so only it fails
    with mock.patch.object(sys, "argv", ["train"]):
        assert main([*DDP_OVERRIDES, f"hydra.run.dir={tmp_path}"]) == 1
    (stderr,) = capsys.readouterr().err.splitlines()
    assert "aia.wav: exists" in stderr


def test_settings_that_contradict_the_launcher_are_refused(monkeypatch):
    for name, value in {"TORCHELASTIC_RUN_ID": "x", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "4"}.items():
        monkeypatch.setenv(name, value)
    for name in ("RANK", "LOCAL_RANK", "GROUP_RANK"):
        monkeypatch.setenv(name, "0")
    with pytest.raises(InputError, match="world size"):
        distributed.build_fabric(LightningConfig(accelerator="cpu", devices=2, strategy="ddp"))


@pytest.mark.parametrize(("has_cuda", "expected"), [(False, "cpu"), (True, "cuda")])
def test_automatic_accelerator_is_never_mps(monkeypatch, has_cuda, expected):
    monkeypatch.setattr("torch.cuda.is_available", lambda: has_cuda)
    monkeypatch.setattr("lightning.fabric.accelerators.MPSAccelerator.is_available", lambda: True)
    assert distributed.build_lightning_arguments(LightningConfig())["accelerator"] == expected


def test_resuming_gradient_training_with_another_process_count_is_refused(root, capsys):
    assert run_train_command(f"resume={root / 'mmi'}", "trainer=single") == 1
    assert "number of processes (was 2, is 1)" in capsys.readouterr().err
