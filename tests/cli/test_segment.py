import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import matplotlib.colors
import matplotlib.image
import numpy as np
import pytest
import soundfile
from mir_eval.io import load_labeled_intervals
from praatio import textgrid
from pyannote.database.util import load_rttm

from gender_torch.evaluation.speaking_time import SpeakingTime
from gender_torch.inference.results import Turn
from gender_torch.ownership import RECORD_FILE_NAME
from gender_torch.reports.style import COLORS
from tests.support.commands import parse_csv, run_command
from tests.support.paths import REPOSITORY_ROOT
from tests.support.stub_model import (
    FEMALE,
    FEMALE_PROBABILITY,
    MALE,
    SAMPLE_RATE,
    SILENT,
    install_stub_model,
    write_recording,
)

SHOW_TURNS = [
    (0, 1.5, "no_speech"),
    (1.5, 6, "female"),
    (6, 7.5, "male"),
    (7.5, 9.5, "no_speech"),
    (9.5, 11.25, "female"),
]


@pytest.fixture
def segment(run, tmp_path, monkeypatch, capsys):
    install_stub_model(run, tmp_path, monkeypatch)
    spans = (SILENT, 1.5), (FEMALE, 2), (SILENT, 0.5), (FEMALE, 2), (MALE, 1.5), (SILENT, 2), (FEMALE, 1.75)
    write_recording(Path("show.wav"), *spans)
    return lambda *arguments: run_command(capsys, "segment", *arguments)


def parse_turns(text):
    return [(float(row["start"]), float(row["end"]), row["label"]) for row in parse_csv(text)]


def read_intervals(path):
    (tier,) = textgrid.openTextgrid(path, includeEmptyIntervals=True, reportingMode="error").tiers
    return list(map(tuple, tier.entries))


def read_rttm(path):
    return {
        name: [(span.start, span.end, label) for span, _, label in annotation.itertracks(yield_label=True)]
        for name, annotation in load_rttm(path).items()
    }


def list_files(directory):
    paths = (path for path in Path(directory).rglob("*") if path.is_file() and path.name != RECORD_FILE_NAME)
    return sorted(str(path.relative_to(directory)) for path in paths)


def test_csv_covers_the_recording(segment):
    status, out, err = segment("show.wav")
    assert (status, err, parse_turns(out)) == (0, "", SHOW_TURNS)
    assert [row["p_female"] for row in parse_csv(out)[:2]] == ["", f"{FEMALE_PROBABILITY:.6f}"]
    assert list(parse_csv(out)[0]) == ["path", "start", "end", "label", "p_female", "kind"]
    assert [row["kind"] for row in parse_csv(out)] == ["", "speech", "speech", "", "speech"]


def test_praatio_reads_the_textgrid(segment):
    assert segment("show.wav", "-o", "show.TextGrid")[0] == 0
    assert read_intervals("show.TextGrid") == SHOW_TURNS
    assert segment("show.wav", "--format", "TextGrid")[1] == Path("show.TextGrid").read_text()


def test_mir_eval_reads_the_audacity_labels(segment):
    segment("show.wav", "--format", "audacity", "-o", "show.txt")
    times, labels = load_labeled_intervals("show.txt", delimiter="\t")
    assert list(zip(*times.T, labels, strict=True)) == SHOW_TURNS


def test_pyannote_reads_the_rttm_with_one_id_per_file(segment):
    write_recording(Path("other/show.wav"), MALE)
    write_recording(Path("my talk.wav"), (FEMALE, 2), (MALE, 2))
    Path("list.csv").write_text("path,start,end\nmy talk.wav,0.5,1.5\nmy talk.wav,2.5,4\n")
    segment("show.wav", "other", "list.csv", "-o", "all.rttm")
    assert read_rttm("all.rttm") == {
        "show": [turn for turn in SHOW_TURNS if turn[2] != "no_speech"],
        "other/show.wav": [(0, 1, "male")],
        "my%20talk": [(0.5, 1.5, "female"), (2.5, 4, "male")],
    }


def test_min_turn_and_min_pause_take_effect(segment):
    assert parse_turns(segment("show.wav", "--min-turn", 2)[1])[1] == (1.5, 7.5, "female")
    assert parse_turns(segment("show.wav", "--min-pause", 0.5)[1])[2] == (3.5, 4, "no_speech")
    assert segment("show.wav", "--min-turn", "nan")[0] == 2


def test_times_are_exact_across_the_chunks_of_a_long_recording(segment):
    write_recording(Path("long.wav"), (FEMALE, 59.9), (MALE, 60.1), (SILENT, 70.3), (FEMALE, 20))
    expected = [(0, 59.9, "female"), (59.9, 120, "male"), (120, 190.3, "no_speech"), (190.3, 210.3, "female")]
    assert parse_turns(segment("long.wav")[1]) == expected


def test_summary_gives_speaking_times_and_excludes_failed_recordings(segment):
    write_recording(Path("he.wav"), (MALE, 4.75))
    write_recording(Path("quiet.wav"), SILENT)
    status, out, err = segment("show.wav", "gone.wav", "he.wav", "quiet.wav", "--summary", "-o", "turns.csv")
    assert (status, err) == (1, "gender-torch: gone.wav: no such file or directory\n")
    assert [",".join(line.split(",")[:5]) for line in out.splitlines()] == [
        "path,female_seconds,male_seconds,no_speech_seconds,female_share",
        "show.wav,6.25,1.5,3.5,0.8065",
        "he.wav,0.0,4.75,0.0,0.0",
        "quiet.wav,0.0,0.0,1.0,",
        "overall,6.25,6.25,4.5,0.5",
    ]
    assert parse_turns(Path("turns.csv").read_text())[:5] == SHOW_TURNS
    assert segment("show.wav", "he.wav", "quiet.wav", "--summary")[1] == out


def test_textgrid_directory_mirrors_the_source_layout(segment):
    write_recording(Path("corpus/ann/1.wav"), FEMALE)
    write_recording(Path("corpus/bob/1.wav"), MALE)
    Path("corpus/list.csv").write_text("path,start,end\nann/1.wav,0.2,0.9\n")
    assert segment("corpus", "show.wav", "corpus/list.csv", "--format", "textgrid", "-o", "out") == (0, "", "")
    assert list_files("out") == ["ann/1#t=0.2,0.9.TextGrid", "ann/1.TextGrid", "bob/1.TextGrid", "show.TextGrid"]
    assert read_intervals("out/bob/1.TextGrid") == [(0, 1, "male")]
    assert read_intervals("out/ann/1#t=0.2,0.9.TextGrid") == [(0.2, 0.9, "female")]


def test_shards_do_not_overwrite_each_others_files(segment):
    paths = [write_recording(Path("ann/1.wav"), FEMALE), write_recording(Path("bob/1.wav"), MALE)]
    assert "another file has its name" in segment(*paths, "--format", "audacity", "-o", "whole")[2]
    for shard in ("1/2", "0/2"):
        segment(*paths, "--format", "audacity", "-o", "parts", "--shard", shard)
    assert list_files("parts") == list_files("whole")
    assert {Path("parts", name).read_text().split()[2] for name in list_files("parts")} == {"female", "male"}


def test_two_recordings_for_one_textgrid_are_rejected_before_the_work(segment):
    status, _, err = segment(
        "show.wav", write_recording(Path("he.wav"), MALE), "-o", "one.TextGrid", "--model", "unread"
    )
    assert (status, "pass a directory" in err, os.path.exists("one.TextGrid")) == (1, True, False)


def test_device_output_is_not_treated_as_a_directory(segment):
    assert segment("show.wav", "--format", "textgrid", "-o", os.devnull) == (0, "", "")


def test_plot_widths_are_proportional_to_speaking_time(segment):
    assert segment("show.wav", "--plot", "show.PNG")[0] == 0
    pixels = matplotlib.image.imread("show.PNG", "png")[..., :3]
    row = pixels[len(pixels) // 2]
    female, male = (np.isclose(row, matplotlib.colors.to_rgb(c), atol=0.01).all(1).sum() for c in COLORS.values())
    assert female / male == pytest.approx(6.25 / 1.5, rel=0.03)
    assert segment("show.wav", "--plot", "show.doc")[0] == 2


def test_json_has_the_fields_of_csv(segment):
    assert segment("show.wav", "-o", "turns.json")[0] == 0
    turns = json.loads(Path("turns.json").read_text())
    as_text = [{key: "" if value is None else str(value) for key, value in turn.items()} for turn in turns]
    assert as_text == parse_csv(segment("show.wav")[1])


@pytest.fixture
def programmes(segment):
    for name, level, seconds in [("am/1", FEMALE, 3), ("am/2", MALE, 1), ("pm/3", MALE, 2), ("pm/4", FEMALE, 4)]:
        write_recording(Path(f"archive/{name}.wav"), (level, seconds))
    rows = ["am/1.wav,News", "am/2.wav,=Sport", "pm/3.wav,News", "pm/4.wav,", "pm/absent.wav,News"]
    Path("archive/list.csv").write_text("\n".join(["path,Programme Name", *rows]))
    return "archive/list.csv"


def parse_totals(text):
    return [
        (next(iter(row.values())), float(row["female_seconds"]), float(row["male_seconds"])) for row in parse_csv(text)
    ]


def test_tsv_has_the_rows_of_csv(segment):
    assert segment("show.wav", "-o", "turns.tsv")[0] == 0
    assert Path("turns.tsv").read_text() == segment("show.wav")[1].replace(",", "\t")


def test_summary_follows_an_explicit_table_format(segment, programmes):
    for options in (["--summary"], ["--by", "Programme Name"]):
        text = segment(programmes, *options)[1]
        rows = json.loads(segment(programmes, *options, "--format", "json")[1])
        assert [list(map(str, row.values()))[1:5] for row in rows] == [[*row.values()][1:5] for row in parse_csv(text)]
        assert list(rows[0]) == list(parse_csv(text)[0])
        assert segment(programmes, *options, "--format", "tsv")[1] == text.replace(",", "\t")
        assert segment(programmes, *options, "-o", "turns.json")[1] == text


def test_unknown_kinds_have_empty_seconds_and_are_no_energy(segment):
    row = parse_csv(segment("show.wav", "--summary")[1])[0]
    assert [row[f"{kind}_seconds"] for kind in ("speech", "music", "noise", "silence")] == ["7.75", "", "", ""]
    assert segment("show.wav", "--format", "ina")[1].splitlines()[1:3] == ["noEnergy\t0.0\t1.5", "female\t1.5\t6.0"]


def test_by_totals_a_column_or_the_directory(segment, programmes):
    status, out, _ = segment(programmes, "--by", "programme name")
    assert (status, out.split(",")[0]) == (1, "programme name")
    assert parse_totals(out) == [("News", 3, 2), ("'=Sport", 0, 1), ("", 4, 0), ("overall", 7, 3)]
    out = segment("archive", "--by", "directory")[1]
    assert parse_totals(out) == [("archive/am", 3, 1), ("archive/pm", 4, 2), ("overall", 7, 3)]


def test_by_accepts_the_original_heading_of_the_speaker_column(segment, programmes):
    Path("list.csv").write_text("path,Speaker ID\narchive/am/1.wav,ann\narchive/pm/4.wav,ann\n")
    assert parse_totals(segment("list.csv", "--by", "Speaker ID")[1]) == [("ann", 7, 0), ("overall", 7, 0)]


def test_by_counts_a_repeated_recording_once_for_each_value(segment, programmes):
    Path("list.csv").write_text("path,slot\narchive/am/1.wav,noon\narchive/am/1.wav,night\n./archive/am/1.wav,noon\n")
    assert parse_totals(segment("list.csv", "--by", "slot")[1]) == [("noon", 3, 0), ("night", 3, 0), ("overall", 6, 0)]


def test_by_an_unknown_column_is_rejected_without_output(segment, programmes):
    status, out, err = segment(programmes, "--by", "program", "-o", "turns.csv")
    assert (status, out, "program" in err, os.path.exists("turns.csv")) == (1, "", True, False)


def test_summary_has_the_interval_of_the_turns(segment):
    (row, _) = parse_csv(segment("show.wav", "--summary")[1])
    turns = [Turn(**turn) for turn in json.loads(segment("show.wav", "--format", "json")[1])]
    low, high = float(row["female_share_low"]), float(row["female_share_high"])
    assert (low, high) == pytest.approx(SpeakingTime.from_turns(turns).female_share_interval, abs=1e-4)
    assert low < float(row["female_share"]) < high


def test_report_names_the_groups_recordings_and_failures(segment, programmes):
    assert segment(programmes, "--by", "programme_name", "--report", "report.html")[0] == 1
    page = Path("report.html").read_text()
    assert [text for text in ("News", "=Sport", "3.wav", "absent.wav") if text not in page] == []


def test_long_names_are_shortened_and_stay_distinct(segment):
    for stem, level in {"a" * 249 + "1": FEMALE, "a" * 249 + "2": MALE, "声" * 83: MALE, "short": MALE}.items():
        write_recording(Path(f"long/{stem}.wav"), level)
    assert segment("long", "--format", "textgrid", "-o", "out")[0] == 0
    labels = [read_intervals(f"out/{name}")[0][2] for name in list_files("out")]
    assert (sorted(labels), "short.TextGrid" in list_files("out")) == (["female", "male", "male", "male"], True)
    assert segment("long", "-o", "b" * 251 + ".csv")[0] == 0


def test_channel_each_works_in_every_format(segment):
    soundfile.write("call.wav", np.full((SAMPLE_RATE, 2), [FEMALE, MALE]), SAMPLE_RATE)
    arguments = ["call.wav", "--channel", "each"]
    expected = [("call.wav#channel=0", 1, 0), ("call.wav#channel=1", 0, 1), ("overall", 1, 1)]
    assert parse_totals(segment(*arguments, "--summary", "-o", "call.TextGrid")[1]) == expected
    tiers = textgrid.openTextgrid("call.TextGrid", False).tiers
    assert {tier.name: tier.entries[0].label for tier in tiers} == {
        "voice#channel=0": "female",
        "voice#channel=1": "male",
    }
    assert segment(*arguments, "--format", "audacity")[1].split()[2::3] == ["female#channel=0", "male#channel=1"]
    assert [line.split()[2] for line in segment(*arguments, "--format", "rttm")[1].splitlines()] == ["1", "2"]
    segment(*arguments, "--format", "textgrid", "-o", "out")
    assert list_files("out") == ["call#channel=0.TextGrid", "call#channel=1.TextGrid"]


@pytest.mark.parametrize(
    "options", [["--format=csv"], ["--format=textgrid", "--channel=each"], ["--summary"]], ids=" ".join
)
def test_named_pipe_gives_the_output_of_the_file(segment, options):
    expected, content = segment("show.wav", *options), Path("show.wav").read_bytes()
    os.remove("show.wav")
    os.mkfifo("show.wav")
    threading.Thread(target=Path("show.wav").write_bytes, args=[content], daemon=True).start()
    assert segment("show.wav", *options) == expected


def test_turns_of_a_pipe_are_written_before_it_is_closed(tmp_path):
    speech, sample_rate = soundfile.read(REPOSITORY_ROOT / "tests/data/htk/wav/rate_16000.wav", dtype="int16")
    period = np.concatenate([np.tile(speech, 3), np.zeros(8 * sample_rate, np.int16)])
    soundfile.write(tmp_path / "show.wav", np.resize(period, 200 * sample_rate), sample_rate)
    content = (tmp_path / "show.wav").read_bytes()
    command = [sys.executable, "-m", "gender_torch", "segment", "/dev/stdin"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        watchdog = threading.Timer(120, process.kill)
        watchdog.start()
        process.stdin.write(content[:-1000])
        process.stdin.flush()
        early_lines = process.stdout.readline() + process.stdout.readline()
        process.stdin.write(content[-1000:])
        process.stdin.close()
        turns = parse_turns((early_lines + process.stdout.read()).decode())
        watchdog.cancel()
    assert (process.returncode, early_lines.count(b"\n")) == (0, 2)
    assert [start for start, _, _ in turns] + [200] == [0] + [end for _, end, _ in turns]
