"""`predict` and `segment` with a model whose labels are not the two genders."""

import json
import math
from pathlib import Path

import pytest
from praatio import textgrid

from tests.support.commands import parse_csv, run_command
from tests.support.stub_model import CLASS_MARGIN, SILENT, get_class_level, install_class_stub, write_recording

LABELS = ['say "a, b"', "=1+1", "<b>$x^$</b>", "two\twords\n", "error", "no_speech", "female"]
PROBABILITY = round(1 / (1 + (len(LABELS) - 1) * math.exp(-CLASS_MARGIN)), 6)
PREDICTION_FIELDS = ["path", "label", "probability", "label_seconds", "speech_seconds", "message"]


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    install_class_stub(LABELS, tmp_path, monkeypatch)
    for index in range(len(LABELS)):
        write_recording(Path(f"clips/{index}.wav"), get_class_level(index))
    write_recording(Path("show.wav"), *((get_class_level(index), 2) for index in range(len(LABELS))), (SILENT, 3))
    write_recording(Path("quiet.wav"), SILENT)
    return lambda *arguments: run_command(capsys, *arguments)


def test_predict_gives_the_label_and_its_probability(command):
    status, out, err = command("predict", "clips", "quiet.wav", "--format", "json")
    assert (status, err, list(json.loads(out)[0])) == (0, "", PREDICTION_FIELDS)
    expected = [[f"clips/{index}.wav", label, PROBABILITY, 1, 1, ""] for index, label in enumerate(LABELS)]
    assert [list(row.values()) for row in json.loads(out)] == [*expected, ["quiet.wav", "no_speech", None, 0, 0, ""]]
    labels = [row["label"] for row in parse_csv(command("predict", "clips", "--format", "csv")[1])]
    assert labels == [LABELS[0], "'=1+1", *LABELS[2:]]
    header, *lines = command("predict", "clips")[1].splitlines()
    assert [line.index("clips/") for line in lines] == [header.index("path")] * len(LABELS)


def test_only_a_failed_recording_sets_the_status(command):
    status, out, _ = command("predict", "clips/4.wav", "absent.wav", "--format", "csv")
    rows = [(row["label"], row["probability"]) for row in parse_csv(out)]
    assert (status, rows) == (1, [("error", str(PROBABILITY)), ("error", "")])


def test_by_speaker_weights_the_recordings_by_probability(command):
    rows = [
        "clips/0.wav,ann",
        "clips/4.wav,ann",
        "clips/4.wav,ann,0.5",
        "quiet.wav,ann",
        "absent.wav,bo",
        "quiet.wav,cy",
    ]
    Path("list.csv").write_text("\n".join(["path,speaker,start", *rows]))
    assert [
        list(row.values()) for row in json.loads(command("predict", "list.csv", "--by=speaker", "--format=json")[1])
    ] == [
        ["ann", "error", pytest.approx(2 * PROBABILITY / 3, abs=1e-6), 3, ["clips/0.wav"]],
        ["bo", "error", None, 0, []],
        ["cy", "no_speech", None, 0, []],
    ]
    header = command("predict", "list.csv", "--by=speaker")[1].splitlines()[0]
    assert header.split() == ["label", "probability", "count", "speaker"]
    assert command("predict", "clips", "--format", "spk2gender")[:2] == (1, "")


@pytest.mark.parametrize("job", [["predict"], ["predict", "--keep-columns"], ["segment"]], ids=" ".join)
def test_output_inside_a_source_directory_can_be_resumed(command, job):
    expected = command(*job, "clips", "--format=json")[1]
    for _ in range(2):
        assert command(*job, "clips", "-o", "clips/out.json", "--resume") == (0, "", "")
        content = Path("clips/out.json").read_text()
        assert content == (expected.replace("clips/", "") if "--keep-columns" in job else expected)


def test_keep_columns_renames_the_columns_of_these_results(command):
    Path("list.csv").write_text("path,Probability,p_female\nclips/0.wav,1,2\n")
    (row,) = parse_csv(command("predict", "list.csv", "--keep-columns")[1])
    assert list(row) == [*PREDICTION_FIELDS, "input_path", "input_Probability", "p_female"]


def test_labels_stay_text_in_every_format_of_turns(command):
    turns = json.loads(command("segment", "show.wav", "--format=json")[1])
    assert list(turns[0]) == ["path", "start", "end", "label", "probability", "kind"]
    assert [list(turn.values())[3:] for turn in turns] == [
        *([label, PROBABILITY, "speech"] for label in LABELS),
        ["no_speech", None, None],
    ]
    rttm = [line.split() for line in command("segment", "show.wav", "--format=rttm")[1].splitlines()]
    assert [fields[7] for fields in rttm] == ['say%20"a,%20b"', *LABELS[1:3], "two%09words%0A", *LABELS[4:]]
    assert {(len(fields), fields[8]) for fields in rttm} == {(10, f"{PROBABILITY:.3f}")}
    escaped = [*LABELS[:3], r"two\twords\n", *LABELS[4:], "no_speech"]
    assert command("segment", "show.wav", "-o", "show.TextGrid", "--plot", "show.png")[0] == 0
    assert [entry.label for entry in textgrid.openTextgrid("show.TextGrid", False).tiers[0].entries] == escaped
    audacity_lines = command("segment", "show.wav", "--format=audacity")[1].splitlines()
    assert [line.split("\t")[2] for line in audacity_lines] == escaped


def test_summary_has_a_row_for_each_label_that_occurs(command):
    Path("list.csv").write_text("path,label\nclips/5.wav,x\nclips/0.wav,y\nclips/5.wav,y\nquiet.wav,y\n")
    status, out, _ = command("segment", "list.csv", "--by=label", "--format=json", "--report", "report.html")
    assert (status, list(json.loads(out)[0])) == (0, ["input_label", "label", "seconds", "share", "kind"])
    assert [list(row.values()) for row in json.loads(out)] == [
        ["x", "no_speech", 1, 1, "speech"],
        ["y", "no_speech", 1, 0.5, "speech"],
        ["y", LABELS[0], 1, 0.5, "speech"],
        ["y", "no_speech", 1, None, None],
        ["overall", "no_speech", 2, 0.6667, "speech"],
        ["overall", LABELS[0], 1, 0.3333, "speech"],
        ["overall", "no_speech", 1, None, None],
    ]
    assert "say &quot;a, b&quot;" in Path("report.html").read_text()


def test_a_thousand_classes_are_told_apart(tmp_path, monkeypatch, capsys):
    install_class_stub([f"speaker {index}" for index in range(1000)], tmp_path, monkeypatch)
    write_recording(Path("show.wav"), (get_class_level(999), 3), (get_class_level(7), 2))
    rows = parse_csv(run_command(capsys, "segment", "show.wav", "--summary")[1])
    assert [(row["label"], row["seconds"]) for row in rows] == [("speaker 999", "3.0"), ("speaker 7", "2.0")] * 2
