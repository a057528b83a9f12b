"""Which files a run may replace or delete, and what a failed run leaves."""

import shutil
from unittest import mock

import pytest

from gender_torch.training.run_directory import RunDirectory
from tests.support.commands import read_metrics, read_tree, run_train_command

MODEL = "model.safetensors"
FOREIGN_EVENT_FILE = "events.out.tfevents.1.host.2.0"
ICA_OVERRIDES = ["model=ica", "gender=male", "model.size=8", "model.steps=1"]


@pytest.fixture(scope="module")
def data_overrides(run):
    return [f"data.path={run / 'demo'}", "data.speakers=2", "data.per_speaker=1"]


@pytest.fixture(scope="module")
def overrides(data_overrides):
    return [*data_overrides, "model=f0", "detector=none"]


@pytest.fixture(scope="module")
def reference_run(train, overrides, tmp_path_factory):
    return train(tmp_path_factory.mktemp("reference"), *overrides)


@pytest.fixture
def previous_run(reference_run, tmp_path):
    return shutil.copytree(reference_run, tmp_path / "run")


def assert_refused(directory, *arguments):
    before = read_tree(directory, include_hidden=True)
    assert run_train_command(f"hydra.run.dir={directory}", *arguments) == 1
    assert read_tree(directory, include_hidden=True) == before


@pytest.mark.parametrize(
    "name", ["report.md", "report.html", "metrics.json", "predictions.csv", "likelihood.png", ".hydra/config.yaml"]
)
def test_unrelated_file_is_refused_before_training(overrides, tmp_path, capsys, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("unrelated")
    with mock.patch("gender_torch.training.distributed.launch_ranks", side_effect=AssertionError):
        assert_refused(tmp_path, *overrides)
    assert str(tmp_path / name) in capsys.readouterr().err


@pytest.mark.parametrize("name", ["basis_male.npy", "tilings.png", "demo/manifest.csv"])
def test_unrelated_file_is_refused_by_an_ica_run_on_the_demo_corpus(tmp_path, capsys, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("unrelated")
    assert_refused(tmp_path, *ICA_OVERRIDES)
    assert str(tmp_path / name) in capsys.readouterr().err


def test_files_with_other_names_are_preserved(train, overrides, tmp_path):
    names = [FOREIGN_EVENT_FILE, ".lock", "notes.md", "bases.png", ".0123456789ab.part.csv"]
    for name in names:
        (tmp_path / name).write_text("unrelated")
    train(tmp_path, *overrides)
    assert [(tmp_path / name).read_text() for name in names] == ["unrelated"] * len(names)


def test_overwrite_replaces_only_the_previous_runs_files(train, data_overrides, overrides, previous_run, capsys):
    (previous_event_file,) = previous_run.glob("events.*")
    for name in (FOREIGN_EVENT_FILE, "likelihood.png", "report.md"):
        (previous_run / name).write_text("modified")
    assert_refused(previous_run, *overrides, "seed=1")
    assert "already contains a run" in capsys.readouterr().err
    train(previous_run, *data_overrides, *ICA_OVERRIDES, "overwrite=true")
    tree = read_tree(previous_run, include_hidden=True)
    assert tree[FOREIGN_EVENT_FILE] == tree["likelihood.png"] == b"modified" != tree["report.md"]
    assert not {"predictions.csv", "state_means.png", previous_event_file.name} & set(tree)
    assert len(list(previous_run.glob("events.*"))) == 2 and list(read_metrics(previous_run)) == ["male"]
    assert not list(previous_run.glob(".gender-torch-pending*")) and b"model=ica" in tree[".hydra/overrides.yaml"]
    assert run_train_command(f"resume={previous_run}") == 0


@pytest.mark.parametrize("key", ["data.path", "model.init", "detector"])
def test_input_is_never_replaced(run, overrides, previous_run, capsys, key):
    (previous_run / "predictions.csv").write_text(f"path,gender\n{run}/demo/f01/aia.wav,f\n{run}/demo/m01/aia.wav,m")
    path = previous_run / "predictions.csv" if key == "data.path" else previous_run
    assert_refused(previous_run, *overrides, f"{key}={path}", "overwrite=true")
    assert "is also an input" in capsys.readouterr().err


@pytest.mark.parametrize(
    "invalid_overrides",
    ["data.path=absent", "data.where.word=absent", "data.without=absent", "model.init=absent", "features.window_ms=1"],
)
def test_invalid_input_changes_nothing(overrides, previous_run, tmp_path, invalid_overrides):
    assert_refused(previous_run, *overrides, "overwrite=true", invalid_overrides)
    assert run_train_command(f"hydra.run.dir={tmp_path / 'new/run'}", *overrides, invalid_overrides) == 1
    assert not (tmp_path / "new").exists()


def test_replacement_that_diverges_after_a_checkpoint_changes_nothing(data_overrides, previous_run, capsys):
    with mock.patch("gender_torch.training.trainers.ica.ICAStage.log_snapshot"):
        ica_overrides = ["model=ica", "gender=male", "model.size=16", "model.steps=100", "model.block=10"]
        assert_refused(previous_run, *data_overrides, *ica_overrides, "model.rate=1", "overwrite=true")
    assert "diverged" in capsys.readouterr().err


def test_interrupted_replacement_preserves_the_previous_run_and_resumes(train, overrides, previous_run, tmp_path):
    overrides, before = [*overrides, "model.mixtures=2"], read_tree(previous_run, include_hidden=True)
    with mock.patch("gender_torch.training.recognizers.fit_calibration", side_effect=KeyboardInterrupt):
        assert run_train_command(f"hydra.run.dir={previous_run}", *overrides, "overwrite=true") == 130
    assert before.items() <= read_tree(previous_run, include_hidden=True).items()
    assert run_train_command(f"resume={previous_run}") == 0
    expected = (train(tmp_path / "fresh", *overrides) / MODEL).read_bytes()
    assert (previous_run / MODEL).read_bytes() == expected != before[MODEL]


def test_resuming_does_not_replace_an_edited_report(previous_run):
    (previous_run / "report.md").write_text("edited")
    assert_refused(previous_run, f"resume={previous_run}")


def test_run_can_be_resumed_into_another_directory(train, reference_run, tmp_path):
    before = read_tree(reference_run, include_hidden=True)
    train(tmp_path, f"resume={reference_run}")
    assert (tmp_path / MODEL).read_bytes() == before[MODEL] and (tmp_path / "checkpoints/last.ckpt").is_file()
    assert read_tree(reference_run, include_hidden=True) == before


def test_locked_directory_is_refused(overrides, tmp_path, capsys):
    with RunDirectory(tmp_path, [], {}).acquire_for_writing():
        assert_refused(tmp_path, *overrides, "overwrite=true")
    assert "another run is using" in capsys.readouterr().err


def test_sweep_does_not_replace_an_unrelated_multirun_file(overrides, tmp_path):
    (tmp_path / "multirun.yaml").write_text("unrelated")
    with pytest.raises(SystemExit, match="1"):
        run_train_command("--multirun", *overrides, "seed=0,1", f"hydra.sweep.dir={tmp_path}")
    assert read_tree(tmp_path, include_hidden=True) == {"multirun.yaml": b"unrelated"}


@pytest.mark.parametrize("override", ["model.states=0,-1", "model.state=1,2"])
def test_sweep_without_a_result_changes_nothing(overrides, tmp_path, override):
    (tmp_path / "multirun.yaml").write_text("path: gender_torch.conf")
    for directory in (tmp_path, tmp_path / "new"):
        assert run_train_command("--multirun", *overrides, override, f"hydra.sweep.dir={directory}") == 1
    assert read_tree(tmp_path, include_hidden=True) == {"multirun.yaml": b"path: gender_torch.conf"}
