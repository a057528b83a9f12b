"""Model files and checkpoints of format 1. tests/test_golden.py checks the outputs of every model type."""

import json
import shutil

import pytest
import torch

import gender_torch
from gender_torch.models.migration import FORMAT_1_CONSTANTS
from gender_torch.models.serialization import load_model, save_model
from tests.support.commands import read_metrics, run_train_command
from tests.support.paths import FORMAT_1_DIRECTORY
from tests.support.processors import HAS_FIXTURE_ROUNDING

WAV_DIRECTORY = FORMAT_1_DIRECTORY.parent / "htk/wav"
GOLDEN_PATHS = sorted((FORMAT_1_DIRECTORY / "golden").glob("*.safetensors"))


def assert_format_1_answers(recognizer, tolerance):
    for name, (label, p_female) in json.loads((FORMAT_1_DIRECTORY / "answers.json").read_text()).items():
        prediction = recognizer.predict(WAV_DIRECTORY / name)
        assert (prediction.label, prediction.p_female) == (label, pytest.approx(p_female, abs=tolerance))


def resume_run(fixture_directory, run_directory, corpus_directory):
    for name, subdirectory in (("last.ckpt", "checkpoints"), ("overrides.yaml", ".hydra")):
        (run_directory / subdirectory).mkdir()
        shutil.copy(fixture_directory / name, run_directory / subdirectory)
    assert run_train_command(f"resume={run_directory}", f"data.path={corpus_directory}") == 0


def test_model_file_keeps_its_answers():
    assert_format_1_answers(gender_torch.load(FORMAT_1_DIRECTORY, "cpu"), 1e-4)


def test_hybrid_model_keeps_its_turns():
    model = gender_torch.load(FORMAT_1_DIRECTORY / "hybrid.safetensors", "cpu")
    for name, expected_turns in json.loads((FORMAT_1_DIRECTORY / "turns.json").read_text()).items():
        turns = model.segment(WAV_DIRECTORY / name, min_pause=0)
        assert [list(turn[1:]) for turn in turns] == [pytest.approx(turn, abs=1e-3) for turn in expected_turns]


@pytest.mark.parametrize("path", GOLDEN_PATHS, ids=lambda path: path.stem)
def test_migrated_model_round_trips_through_format_2(path, tmp_path):
    model = load_model(path)
    save_model(model, tmp_path / "model.safetensors")
    reloaded = load_model(tmp_path)
    assert reloaded.config == model.config
    assert getattr(reloaded, "calibration", None) == getattr(model, "calibration", None)
    torch.testing.assert_close(reloaded.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("path", [path for path in GOLDEN_PATHS if path.stem != "ica"], ids=lambda path: path.stem)
def test_migration_sets_every_constant(path):
    """Otherwise a later change to the constant's default would change the outputs of old models."""
    config = load_model(path).config
    sections = {config.features.type: config.features, "detector": config.detector, "segmentation": config.segmentation}
    for name, section in sections.items():
        if section is not None:
            setting_keys = section.to_dict(include_constants=False).keys()
            constants = {key: value for key, value in section.to_dict().items() if key not in setting_keys}
            assert constants == FORMAT_1_CONSTANTS[name]


def test_baum_welch_checkpoint_resumes_to_the_same_answers(run, tmp_path):
    # It was written when MMI had other defaults, which must not prevent resuming.
    resume_run(FORMAT_1_DIRECTORY, tmp_path, run / "demo")
    saved_history = torch.load(FORMAT_1_DIRECTORY / "last.ckpt")["state_dict"]["_extra_state"].tolist()
    history = read_metrics(tmp_path)["log_likelihood"]
    assert (history[:2], len(history)) == (saved_history, 4)
    assert_format_1_answers(gender_torch.load(tmp_path, "cpu"), 2e-3)


def test_checkpoint_resumes_with_the_detector_that_was_packaged_then(run, tmp_path):
    checkpoint = torch.load(FORMAT_1_DIRECTORY / "last.ckpt")
    checkpoint["gender_torch"]["identity"]["detector"] = "packaged"
    torch.save(checkpoint, tmp_path / "last.ckpt")
    overrides = (FORMAT_1_DIRECTORY / "overrides.yaml").read_text()
    (tmp_path / "overrides.yaml").write_text(overrides.replace("- detector=none\n", ""))
    (tmp_path / "run").mkdir()
    resume_run(tmp_path, tmp_path / "run", run / "demo")
    expected = load_model(FORMAT_1_DIRECTORY / "golden/packaged.safetensors").detector
    torch.testing.assert_close(load_model(tmp_path / "run").detector.state_dict(), expected.state_dict())


@pytest.mark.parametrize("trainer", ["mmi", "hybrid", "ica", "ica_classifier"])
def test_checkpoint_resumes_to_the_same_weights(run, tmp_path, trainer):
    resume_run(FORMAT_1_DIRECTORY / "runs" / trainer, tmp_path, run / "demo")
    resumed, expected = load_model(tmp_path), load_model(FORMAT_1_DIRECTORY / "runs" / trainer)
    assert resumed.config == expected.config
    if trainer != "ica":
        assert resumed.calibration.to_dict() == pytest.approx(expected.calibration.to_dict(), rel=1e-2)
    tolerance = 3e-3 if "ica" in trainer and not HAS_FIXTURE_ROUNDING else 1e-4  # an unfinished run is 0.4 away
    torch.testing.assert_close(resumed.state_dict(), expected.state_dict(), rtol=1e-3, atol=tolerance)
