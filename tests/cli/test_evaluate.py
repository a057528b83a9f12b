import json
import math
import shutil
from pathlib import Path

import pytest
import soundfile

from gender_torch.models import serialization
from tests.support.commands import parse_csv, read_metrics, run_command
from tests.support.mixtures import SAMPLE_RATE, build_call, load_speech
from tests.support.stub_model import (
    FEMALE,
    FEMALE_PROBABILITY,
    MALE,
    SILENT,
    install_stub_model,
    write_recording,
)

# speaker, label, room, sample value, seconds
CLIPS = [
    ("ann", "F", "hall", FEMALE, 0.5),
    ("ann", "F", "hall", FEMALE, 2),
    ("ann", "F", "booth", SILENT, 2),
    ("bea", "F", "booth", MALE, 4),
    ("bea", "F", "booth", MALE, 4),
    ("007", "M", "hall", MALE, 0.5),
    ("007", "M", "hall", MALE, 2),
    ("007", "M", "hall", MALE, 2),
    ("cy", "M", "booth", 0.125, 2),
]


@pytest.fixture
def evaluate(run, tmp_path, monkeypatch, capsys):
    install_stub_model(run, tmp_path, monkeypatch)
    lines = ["path,speaker,gender,room,take"]
    for index, (speaker, label, room, level, seconds) in enumerate(CLIPS):
        lines.append(f"{write_recording(Path(f'{index}.wav'), (level, seconds))},{speaker},{label},{room},{index}")
    Path("labels.csv").write_text("\n".join(lines) + "\n")
    return lambda *arguments: run_command(capsys, "evaluate", *arguments)


def run_json_evaluation(evaluate, *arguments):
    return json.loads(evaluate(*arguments, "--format", "json")[1])


def test_metrics_equal_their_closed_form_values(evaluate):
    metrics = run_json_evaluation(evaluate, "labels.csv")
    rates = [metrics[name] for name in ("error", "female_error", "male_error", "balanced_error")]
    assert rates == pytest.approx([4 / 9, 3 / 5, 1 / 4, 0.425])
    assert metrics["confusion"] == {
        "female": {"female": 2, "male": 2, "no_speech": 1},
        "male": {"female": 1, "male": 3, "no_speech": 0},
    }
    assert metrics["per_speaker"] == {
        "007": {"gender": "male", "count": 3, "error": 0},
        "ann": {"gender": "female", "count": 3, "error": 1 / 3},
        "bea": {"gender": "female", "count": 2, "error": 1},
        "cy": {"gender": "male", "count": 1, "error": 1},
    }
    assert metrics["by"] == {
        "duration": {
            "0 to 1 s": {"count": 2, "error": 0},
            "1 to 3 s": {"count": 5, "error": 0.4},
            "3 to 10 s": {"count": 2, "error": 1},
        },
        "room": {"booth": {"count": 4, "error": 1}, "hall": {"count": 5, "error": 0}},
    }
    bin_errors = (
        2 * (1 - FEMALE_PROBABILITY) + abs(5 * (1 - FEMALE_PROBABILITY) - 2) + 1 / (1 + math.exp(-1.25))
    )  # the top, bottom and eighth bins
    assert metrics["calibration_error"] == pytest.approx(bin_errors / 8, abs=1e-5)


def test_interval_resamples_speakers(evaluate):
    intervals = run_json_evaluation(evaluate, "labels.csv")["intervals"]
    # Of two speakers, either is drawn twice a quarter of the time.
    assert intervals["female_error"] == pytest.approx([1 / 3, 1])
    assert intervals["error"] == pytest.approx([2 / 12, 1])


def test_only_a_confident_contradiction_is_listed(evaluate):
    assert run_json_evaluation(evaluate, "labels.csv")["contradicted"] == ["bea"]


def test_table_and_report_show_the_rates_and_errors_do_not_set_the_status(evaluate):
    status, stdout, stderr = evaluate("labels.csv", "--report", "report.html")
    assert (status, stderr) == (0, "")
    for text in (stdout, Path("report.html").read_text()):
        assert all(value in text for value in ("44.44", "60.00", "25.00", "42.50", "bea", "3.wav"))


def test_predictions_include_the_reference_label_and_speaker(evaluate):
    evaluate("labels.csv", "--predictions", "rows.csv")
    rows = parse_csv(Path("rows.csv").read_text())
    assert [(row["label"], row["reference_label"], row["speaker"]) for row in rows[1:4]] == [
        ("female", "female", "ann"),
        ("no_speech", "female", "ann"),
        ("male", "female", "bea"),
    ]


def test_misfiled_recording_ranks_above_a_consistently_misclassified_speaker(evaluate):
    write_recording(Path("misfiled.wav"), (MALE, 2))
    Path("labels.csv").write_text(Path("labels.csv").read_text() + "misfiled.wav,ann,F,hall,9\n")
    suspects = run_json_evaluation(evaluate, "labels.csv")["suspect_recordings"]
    assert [suspect["path"] for suspect in suspects] == ["misfiled.wav", "8.wav", "3.wav", "4.wav"]
    assert (suspects[0]["speaker"], suspects[0]["other_count"], suspects[0]["other_correct_count"]) == ("ann", 3, 2)


@pytest.mark.parametrize("option", ["--output", "--predictions", "--report"])
def test_outputs_never_replace_inputs_or_finished_results(evaluate, option):
    Path("missing.csv").write_text("path,gender\nmissing.wav,f\n")
    Path("previous.txt").write_text("results")
    for corpus, output in [(".", "labels.csv"), ("labels.csv", "0.wav"), ("missing.csv", "previous.txt")]:
        content = Path(output).read_bytes()
        assert evaluate(corpus, option, output)[0] == 1
        assert Path(output).read_bytes() == content


def test_by_accepts_any_existing_column(evaluate):
    assert len(run_json_evaluation(evaluate, "labels.csv", "--by", "Take")["by"]["take"]) == 9
    status, _, stderr = evaluate("labels.csv", "--by", "rooom")
    assert (status, "no column rooom; there are duration, gender, room" in stderr) == (1, True)


def test_an_unreadable_file_is_skipped_and_sets_the_status(evaluate):
    Path("2.wav").unlink()
    status, _, stderr = evaluate("labels.csv", "-o", "metrics.json")
    metrics = json.loads(Path("metrics.json").read_text())
    assert (status, metrics["skipped"], metrics["error"]) == (1, {"2.wav": "no such file or directory"}, 3 / 8)
    assert "2.wav: no such file" in stderr


def test_unreadable_corpus_has_no_error_rate(evaluate):
    Path("missing.csv").write_text("path,gender\nmissing.wav,f\n")
    metrics = run_json_evaluation(evaluate, "missing.csv")
    assert (metrics["error"], metrics["count"], list(metrics["skipped"])) == (None, 0, ["missing.wav"])
    assert evaluate("missing.csv")[0] == 1


def test_test_split_is_the_default(evaluate):
    Path("split.csv").write_text("path,gender,split\n0.wav,f,train\n3.wav,f,test\n5.wav,m,train\n6.wav,,test\n")
    metrics = run_json_evaluation(evaluate, "split.csv")
    assert (metrics["count"], metrics["error"], metrics["male_error"]) == (1, 1, None)
    assert metrics["note_codes"][:2] == ["rows_excluded", "split_selected"]
    assert [run_json_evaluation(evaluate, "split.csv", "--split", split)["count"] for split in ("train", "all")] == [
        2,
        3,
    ]
    assert "has no dev split" in evaluate("split.csv", "--split", "dev")[2]


def test_file_with_both_labels_and_no_speaker_ids_counts_as_two_speakers(evaluate):
    write_recording(Path("talk.wav"), (FEMALE, 2), (MALE, 2))
    Path("spans.csv").write_text("path,gender,start,end\ntalk.wav,f,0,2\ntalk.wav,m,2,4\n")
    metrics = run_json_evaluation(evaluate, "spans.csv")
    assert (list(metrics["per_speaker"]), metrics["error"]) == (["talk.wav (female)", "talk.wav (male)"], 0)


def test_evaluating_a_runs_test_speakers_repeats_its_predictions(run, tmp_path, capsys):
    saved = parse_csv((run / "predictions.csv").read_text())
    run_command(capsys, "evaluate", "--model", run, run / "demo", "--predictions", tmp_path / "rows.csv")
    p_female_by_name = {
        Path(row["path"]).parts[-2:]: row["p_female"] for row in parse_csv((tmp_path / "rows.csv").read_text())
    }
    assert len(saved) > 10
    for row in saved:
        assert float(p_female_by_name[Path(row["path"]).parts[-2:]]) == pytest.approx(float(row["p_female"]), abs=1e-5)


@pytest.mark.parametrize("model_format", [1, 2])
@pytest.mark.parametrize("is_moved", [False, True])
def test_headline_on_the_training_corpus_is_the_held_out_error(run, tmp_path, capsys, model_format, is_moved):
    run_copy = shutil.copytree(run, tmp_path / "run")
    corpus = (run_copy / "demo").rename(tmp_path / "moved") if is_moved else run_copy / "demo"
    if model_format == 1:
        model = serialization.load_model(run_copy)
        model.training_digests = None
        serialization.save_model(model, run_copy / serialization.MODEL_FILE_NAME)
    arguments = "--model", run_copy, corpus, "--format", "json", "--predictions", tmp_path / "rows.csv"
    metrics, expected = json.loads(run_command(capsys, "evaluate", *arguments)[1]), read_metrics(run)
    assert metrics["subset"] == "unseen"
    assert all(metrics[key] == expected[key] for key in ("error", "count", "per_speaker", "intervals"))
    seen_cells = [row["seen"] for row in parse_csv((tmp_path / "rows.csv").read_text())]
    assert (seen_cells.count("false"), seen_cells.count("true")) == (metrics["count"], metrics["seen"]["count"])


def test_corpus_of_only_training_speakers_is_reported_as_seen(run, tmp_path, capsys):
    test_paths = {Path(row["path"]).parts[-2:] for row in parse_csv((run / "predictions.csv").read_text())}
    path = next(path for path in sorted((run / "demo").rglob("*.wav")) if path.parts[-2:] not in test_paths)
    (tmp_path / "labels.csv").write_text(f"path,gender\n{path},f\n")
    arguments = "evaluate", "--model", run, tmp_path / "labels.csv"
    metrics = json.loads(run_command(capsys, *arguments, "--format", "json")[1])
    assert (metrics["subset"], metrics["seen"]["count"], metrics["note_codes"]) == ("seen", 1, ["no_speaker_ids"])
    assert run_command(capsys, *arguments)[0] == 0


def test_model_without_training_digests_is_reported_as_such(evaluate):
    model = serialization.load_model()
    model.training_digests = None
    serialization.save_model(model, "bare.safetensors")
    metrics = run_json_evaluation(evaluate, "labels.csv", "--model", "bare.safetensors")
    assert (metrics["subset"], metrics["seen"], metrics["note_codes"]) == ("all", None, ["training_data_unknown"])


def test_call_with_both_genders_is_scored_only_by_channel(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    soundfile.write("call.wav", build_call(load_speech("female"), load_speech("male")).T, SAMPLE_RATE)
    Path("labels.csv").write_text("path,gender,channel\ncall.wav,f,\ncall.wav,f,0\ncall.wav,m,1\n")
    status, stdout, _ = run_command(capsys, "evaluate", "labels.csv", "--format", "json")
    metrics = json.loads(stdout)
    assert (status, list(metrics["skipped"]), metrics["count"], metrics["error"]) == (1, ["call.wav"], 2, 0)
