"""Training and evaluating on a column other than the gender."""

import csv
import json
import shutil

import pytest
import torch

from gender_torch import load
from gender_torch.diagnostics import DiagnosticCode
from gender_torch.training import checkpoints, dataset
from gender_torch.training.trainers import baum_welch
from tests.support.commands import parse_csv, read_metrics, run_command, run_train_command

WORDS = {"aia": "007", "aue": "7", "eio": "error", "eoa": "no_speech", "iau": "train", "oie": '$\\a, "b"$ 猫'}
FAST = ["detector=none", "model.passes=2"]
GAUSSIAN = [*FAST, "model.states=1", "model.mixtures=1"]


def write_manifest(path, run, get_cells):
    """Write the demo voices of `run` with the cells `get_cells(row)`, except the rows for which that is empty."""
    source_rows = parse_csv((run / "demo" / "manifest.csv").read_text())
    rows = [{"path": run / "demo" / row["path"], **cells} for row in source_rows if (cells := get_cells(row))]
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path


def run_evaluation(capsys, *arguments):
    status, output, errors = run_command(capsys, "evaluate", "--format", "json", *arguments)
    assert status == 0, errors
    return json.loads(output)


@pytest.fixture(scope="module")
def word_manifest(run, tmp_path_factory):
    """Six female speakers. The last is the test split, and the only one to say `unseen`."""

    def get_cells(row):
        is_test = row["speaker"] == "f06"
        word = WORDS.get(row["word"], "unseen" if is_test and row["word"] == "uai" else "")
        return row["speaker"] <= "f06" and {
            "who": 1,
            "speaker": row["speaker"],
            "Word": word,
            "split": "test" * is_test,
        }

    return write_manifest(tmp_path_factory.mktemp("words") / "words.csv", run, get_cells)


@pytest.fixture(scope="module")
def word_run(train, word_manifest):
    return train(word_manifest.parent / "run", f"data.path={word_manifest}", "data.label=word", *FAST)


def test_words_are_recognized_whatever_their_text(word_run):
    metrics = read_metrics(word_run)
    assert sorted(load(word_run).labels) == sorted(metrics["labels"]) == sorted(WORDS.values())
    assert (metrics["count"], metrics["skipped"]) == (7, {})
    assert metrics["error"] == metrics["balanced_error"] == pytest.approx(1 / 7)
    assert metrics["per_class"] == {x: {"count": 1, "error": float(x == "unseen")} for x in [*WORDS.values(), "unseen"]}
    assert all(metrics["confusion"][word] == {word: 1} for word in WORDS.values())
    assert DiagnosticCode.LABEL_NOT_TRAINED in metrics["diagnostics"] and "female_error" not in metrics
    predictions = parse_csv((word_run / "predictions.csv").read_text())
    assert [row["label"] for row in predictions[:6]] == list(WORDS.values())
    assert all(1 / 6 < float(row["probability"]) <= 1 for row in predictions)
    assert "(confusion.png)" in (word_run / "report.md").read_text()


def test_evaluate_reads_the_column_of_the_model(word_run, word_manifest, tmp_path, capsys):
    outputs = ["--report", tmp_path / "r.html", "--confusion", tmp_path / "c.png", "--predictions", tmp_path / "p.json"]
    metrics = run_evaluation(capsys, word_manifest, "--model", word_run, "--split", "all", *outputs)
    assert metrics["confusion"] == read_metrics(word_run)["confusion"]
    assert (metrics["subset"], metrics["seen"]["count"], metrics["seen"]["error"]) == ("unseen", 30, 0)
    assert (tmp_path / "c.png").read_bytes() == (word_run / "confusion.png").read_bytes()
    assert "data:image/png" in (tmp_path / "r.html").read_text()
    rows = json.loads((tmp_path / "p.json").read_text())
    assert [(row["reference_label"], row["seen"]) for row in (rows[0], rows[-1])] == [("007", True), ("unseen", False)]

    (renamed := tmp_path / "renamed.csv").write_text(word_manifest.read_text().replace("Word", "text", 1))
    assert run_evaluation(capsys, renamed, "--model", word_run, "--label", "text")["error"] == metrics["error"]
    for arguments, cause in (([], "`word`"), (["--label", "speaker"], "f06")):
        status, _, errors = run_command(capsys, "evaluate", renamed, "--model", word_run, *arguments)
        assert status == 1 and cause in errors


def test_resume_is_refused_after_a_label_changes(word_run, word_manifest, tmp_path, capsys):
    directory = shutil.copytree(word_run, tmp_path / "run")
    assert run_train_command(f"resume={directory}") == 0
    assert (directory / "model.safetensors").read_bytes() == (word_run / "model.safetensors").read_bytes()
    (changed := tmp_path / "changed.csv").write_text(word_manifest.read_text().replace(",007,", ",7,", 1))
    assert run_train_command(f"resume={directory}", f"data.path={changed}") == 1
    assert "labels of 1 recordings" in capsys.readouterr().err


def test_speaker_model_is_tested_on_unseen_recordings(run, train, tmp_path, capsys):
    manifest = write_manifest(
        tmp_path / "m.csv", run, lambda row: row["speaker"][1:] < "03" and {"spk": row["speaker"]}
    )
    directory = train(tmp_path / "run", f"data.path={manifest}", "data.label=speaker", *GAUSSIAN)
    expected, actual = read_metrics(directory), run_evaluation(capsys, manifest, "--model", directory)
    assert {label: group["count"] for label, group in expected["per_class"].items()} == dict.fromkeys(
        ["f01", "f02", "m01", "m02"], 2
    )
    assert (actual["subset"], actual["confusion"], actual["seen"]["count"]) == ("unseen", expected["confusion"], 24)


def test_third_gender_is_cross_validated(run, train, tmp_path, capsys):
    def get_cells(row):
        gender = "Child" if "f08" < row["speaker"] < "m" else row["gender"]
        return row["word"] == "aia" and {"speaker": row["speaker"], "gender": gender}

    manifest = write_manifest(tmp_path / "m.csv", run, get_cells)
    directory = train(tmp_path / "run", f"data.path={manifest}", "data.label=gender", "data.folds=2", *GAUSSIAN)
    for metrics in (read_metrics(directory), run_evaluation(capsys, manifest, "--model", directory)):
        assert {label: x["count"] for label, x in metrics["per_class"].items()} == {"child": 4, "female": 8, "male": 12}


def test_explicit_gender_label_changes_no_output(run, train, tmp_path):
    settings = [f"data.path={run}/demo/manifest.csv", "data.per_speaker=1", *GAUSSIAN]
    default, explicit = train(tmp_path / "a", *settings), train(tmp_path / "b", *settings, "data.label=gender")
    for name in ("model.safetensors", "metrics.json", "predictions.csv", "report.md"):
        assert (default / name).read_bytes() == (explicit / name).read_bytes()
    assert not (default / "confusion.png").exists()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (["data.label=who"], "got 1"),
        (["data.label=word"], "got 6"),
        (["data.label=word", "model=ica"], "ica_classifier"),
    ],
)
def test_unusable_label_is_refused(word_manifest, tmp_path, capsys, monkeypatch, settings, cause):
    monkeypatch.setattr(dataset, "MAX_CLASS_COUNT", 5)
    assert run_train_command(f"data.path={word_manifest}", f"hydra.run.dir={tmp_path}/run", *settings) == 1
    assert cause in capsys.readouterr().err


def test_baum_welch_does_not_depend_on_its_tasks(word_run, word_manifest, train, tmp_path, monkeypatch):
    monkeypatch.setattr(baum_welch, "CPU_TASK_FRAME_COUNT", 150)
    monkeypatch.setattr(baum_welch, "MAX_CPU_RESIDENT_BYTES", 100_000)  # about half of the features
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        directory = train(tmp_path / "run", f"data.path={word_manifest}", "data.label=word", *FAST)
    finally:
        torch.set_num_threads(thread_count)
    assert read_metrics(directory)["log_likelihood"] == pytest.approx(read_metrics(word_run)["log_likelihood"], 1e-4)
    torch.testing.assert_close(load(directory).state_dict(), load(word_run).state_dict(), rtol=0.01, atol=0.01)


def test_mmi_samples_classes_if_they_outnumber_the_batch(word_manifest, train, tmp_path):
    settings = [f"data.path={word_manifest}", "data.label=speaker", "data.per_speaker=1", *GAUSSIAN]
    settings += ["data.where.split=''", "features.cepstra=1", "model.mmi.steps=1", "model.mmi.batch=2"]
    em, mmi = (load(train(tmp_path / x, *settings, f"model.training={x}")).classifier for x in ("em", "mmi"))
    is_updated = [not torch.equal(x.mixture.means, y.mixture.means) for x, y in zip(em.hmms, mmi.hmms, strict=True)]
    assert sorted(is_updated) == [False, False, False, True, True]


def test_run_that_skipped_checkpoints_resumes_to_the_same_model(word_run, word_manifest, train, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "MAX_UNTHROTTLED_BYTES", 0)
    monkeypatch.setattr(checkpoints, "MAX_BYTES_PER_SECOND", 1)
    directory = train(tmp_path / "run", f"data.path={word_manifest}", "data.label=word", *FAST)
    assert not checkpoints.read_checkpoint(directory / "checkpoints" / "last.ckpt")["gender_torch"]["finished"]
    assert run_train_command(f"resume={directory}") == 0
    assert (directory / "model.safetensors").read_bytes() == (word_run / "model.safetensors").read_bytes()
