"""`segment` with a model that tells music, noise and silence apart."""

import json
from pathlib import Path

import matplotlib.colors
import matplotlib.image
import numpy as np
import pytest
from praatio import textgrid

import gender_torch
from gender_torch.cli.journal import Journal
from gender_torch.reports.style import KIND_STYLES
from tests.support.commands import parse_csv, run_command
from tests.support.stub_model import MUSIC, NOISE, SILENT, get_class_level, install_class_stub, write_recording

TURNS = [
    (0, 6, "no_speech", "music"),
    (6, 9, "female", "speech"),
    (9, 11, "male", "speech"),
    (11, 15, "no_speech", "noise"),
    (15, 20, "no_speech", "silence"),
]


@pytest.fixture
def segment(tmp_path, monkeypatch, capsys):
    install_class_stub(gender_torch.LABELS, tmp_path, monkeypatch, has_kinds=True)
    spans = (MUSIC, 6), (get_class_level(0), 3), (get_class_level(1), 2), (NOISE, 4), (SILENT, 5)
    write_recording(Path("shows/a.wav"), *spans)

    def run_segment(*arguments):
        status, out, err = run_command(capsys, "segment", *arguments)
        assert (status, err) == (0, "")
        return out

    return run_segment


def test_python_and_json_give_each_turn_its_kind(segment):
    assert [(*turn[1:4], turn.kind) for turn in gender_torch.load(device="cpu").segment("shows")] == TURNS
    rows = json.loads(segment("shows", "--format", "json"))
    assert [(row["start"], row["end"], row["label"], row["kind"]) for row in rows] == TURNS


def test_kinds_are_restored_from_the_journal(segment, monkeypatch):
    segment("shows", "-o", "turns.csv")
    monkeypatch.delattr(Journal, "append_record")  # so that scoring the recording again fails
    segment("shows", "-o", "turns.csv", "--resume")
    assert [row["kind"] for row in parse_csv(Path("turns.csv").read_text())] == [turn[-1] for turn in TURNS]


def test_summary_totals_each_kind(segment):
    write_recording(Path("shows/b.wav"), (MUSIC, 4))
    columns = [f"{name}_seconds" for name in ("no_speech", "speech", "music", "noise", "silence")]
    rows = parse_csv(segment("shows", "--summary"))
    totals = [19, 5, 10, 4, 5]
    assert [[float(row[name]) for name in columns] for row in rows] == [[15, 5, 6, 4, 5], [4, 0, 4, 0, 0], totals]
    rows = json.loads(segment("shows", "--by", "directory", "--format", "json"))
    assert [[row[name] for name in columns] for row in rows] == [totals, totals]


def test_ina_format_has_a_csv_file_for_each_recording(segment):
    segment("shows", "--format", "ina", "-o", "out")
    assert Path("out/a.csv").read_bytes() == (
        b"labels\tstart\tstop\nmusic\t0.0\t6.0\nfemale\t6.0\t9.0\nmale\t9.0\t11.0\nnoise\t11.0\t15.0\n"
        b"noEnergy\t15.0\t20.0\n"
    )


def test_annotations_keep_their_labels_and_a_textgrid_gains_a_tier(segment):
    labelled = [(0, 6, "no_speech"), (6, 9, "female"), (9, 11, "male"), (11, 20, "no_speech")]
    segment("shows", "-o", "a.TextGrid")
    tiers = textgrid.openTextgrid("a.TextGrid", includeEmptyIntervals=True, reportingMode="error").tiers
    assert [(tier.name, list(map(tuple, tier.entries))) for tier in tiers] == [
        ("voice", labelled),
        ("kind", [(0, 6, "music"), (6, 11, "speech"), (11, 15, "noise"), (15, 20, "silence")]),
    ]
    lines = [line.split("\t") for line in segment("shows", "--format", "audacity").splitlines()]
    assert [(float(start), float(end), label) for start, end, label in lines] == labelled
    assert [line.split()[7] for line in segment("shows", "--format", "rttm").splitlines()] == ["female", "male"]


def test_plot_widths_are_proportional_to_the_kinds(segment):
    segment("shows", "--plot", "plot.png")
    pixels = matplotlib.image.imread("plot.png")[..., :3]
    colors = (matplotlib.colors.to_rgb(style.color) for style in KIND_STYLES.values())
    widths = np.array([np.isclose(pixels[len(pixels) // 2], color, atol=0.01).all(1).sum() for color in colors])
    assert widths / widths.sum() == pytest.approx([6 / 15, 4 / 15, 5 / 15], abs=0.01)
