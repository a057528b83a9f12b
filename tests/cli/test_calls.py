"""A call with a talker on each channel, through the packaged model."""

import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
from praatio import textgrid

from tests.support.commands import parse_csv, read_tree, run_command
from tests.support.paths import REPOSITORY_ROOT

EXPECTED_LABELS = {"call.wav#channel=0": "female", "call.wav#channel=1": "male"}


@pytest.fixture(autouse=True)
def call(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    channels = []
    for gender in EXPECTED_LABELS.values():
        clips = [soundfile.read(path) for path in sorted(REPOSITORY_ROOT.glob(f"tests/data/htk/wav/{gender}_*.wav"))]
        channels.append(np.concatenate([samples for samples, _ in clips]))
    female, male = channels
    stereo = np.stack([np.pad(female, (0, len(male))), np.pad(male, (len(female), 0))], 1)
    soundfile.write("call.wav", stereo, clips[0][1])


def test_turns_and_summary_name_each_channel(capsys):
    *rows, overall = parse_csv(run_command(capsys, "segment", "call.wav", "--summary", "-o", "turns.json")[1])
    assert {row["path"]: "female" if float(row["female_share"]) > 0.5 else "male" for row in rows} == EXPECTED_LABELS
    assert {turn["path"] for turn in json.loads(Path("turns.json").read_text())} == set(EXPECTED_LABELS)
    (prediction,) = parse_csv(run_command(capsys, "predict", "call.wav", "--format=csv")[1])
    assert [prediction[name] == overall[name] for name in ("female_seconds", "male_seconds")] == [True, True]


def test_textgrid_has_a_tier_or_a_file_per_channel(capsys):
    run_command(capsys, "segment", "call.wav", "-o", "call.TextGrid", "--plot", "call.png", "--report", "call.html")
    grid = textgrid.openTextgrid("call.TextGrid", True, reportingMode="error")
    assert grid.tierNames == ("voice#channel=0", "voice#channel=1", "kind#channel=0", "kind#channel=1")
    run_command(capsys, "segment", "call.wav", "--format=textgrid", "-o", "grids")
    assert sorted(read_tree("grids")) == ["call#channel=0.TextGrid", "call#channel=1.TextGrid"]


@pytest.mark.parametrize("output_format", ["csv", "rttm", "audacity"])
def test_resumed_channels_equal_fresh_ones(capsys, output_format):
    options = [f"--format={output_format}", "--summary"]
    run_command(capsys, "segment", "call.wav", *options, "-o", "out")
    resumed = run_command(capsys, "segment", "./call.wav", *options, "-o", "out", "--resume")
    assert resumed == run_command(capsys, "segment", "./call.wav", *options, "-o", "fresh")
    assert read_tree("out") == read_tree("fresh") != {}
