import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import soundfile

from gender_torch import __version__
from gender_torch.corpora import read_corpus
from gender_torch.corpora.readers import manifest
from tests.support.commands import parse_csv, run_command
from tests.support.corpus_layouts import LAYOUTS
from tests.support.stub_model import (
    FEMALE,
    FEMALE_PROBABILITY,
    MALE,
    SAMPLE_RATE,
    SILENT,
    install_stub_model,
    write_recording,
)

PREDICTION_FIELDS = ["path", "label", "p_female", "female_seconds", "male_seconds", "message"]
PREDICT_COMMAND = [sys.executable, "-m", "gender_torch.predict"]


@pytest.fixture
def predict(run, tmp_path, monkeypatch, capsys):
    install_stub_model(run, tmp_path, monkeypatch)
    for name, level in {"clips/a.wav": FEMALE, "clips/b.wav": MALE, "clips/deep/c.wav": SILENT}.items():
        write_recording(Path(name), level)
    return lambda *arguments: run_command(capsys, "predict", *arguments)


def parse_labels(text):
    return [(row["path"], row["label"]) for row in parse_csv(text)]


CLIP_LABELS = [("clips/a.wav", "female"), ("clips/b.wav", "male"), ("clips/deep/c.wav", "no_speech")]


def test_every_format_gives_the_same_rows(predict):
    write_recording(Path("both.wav"), (FEMALE, 3), (MALE, 2))
    status, out, err = predict("clips", "both.wav", "--format", "json")
    assert (status, err) == (0, "")
    first, _, silent, both = rows = json.loads(out)
    assert first == dict(
        zip(
            PREDICTION_FIELDS,
            ["clips/a.wav", "female", pytest.approx(FEMALE_PROBABILITY, abs=1e-6), 1, 0, ""],
            strict=True,
        )
    )
    assert list(silent.values())[1:] == ["no_speech", None, 0, 0, ""]
    assert (both["female_seconds"], both["male_seconds"]) == (3, 2)
    as_text = [{key: "" if value is None else str(value) for key, value in row.items()} for row in rows]
    assert parse_csv(predict("clips", "both.wav", "--format", "csv")[1]) == as_text
    assert predict("clips")[1].splitlines()[1].split() == ["female", "0.993", "1.0", "0.0", "clips/a.wav"]


def test_error_rows_set_the_status_without_stopping_the_job(predict):
    Path("empty.wav").touch()
    Path("notes.csv").write_text("a,b\n")
    Path("nothing").mkdir()
    write_recording(Path("short.wav"), (FEMALE, 0.04))
    causes = {"gone.wav": "no such", "empty.wav": "empty", "notes.csv": "`path`", "nothing": "no audio"}
    causes["short.wav"] = "too short"
    status, out, err = predict(*causes, "clips/a.wav", "--format", "csv")
    assert status == 1
    assert parse_labels(out) == [(name, "error") for name in causes] + CLIP_LABELS[:1]
    for row, line, cause in zip(parse_csv(out), err.splitlines(), causes.values(), strict=False):
        assert cause in row["message"]
        assert line == f"gender-torch: {row['path']}: {row['message']}"


def test_truncated_file_is_scored_with_a_message(predict):
    Path("cut.wav").write_bytes(Path("clips/a.wav").read_bytes()[: 44 + SAMPLE_RATE])
    status, out, err = predict("cut.wav", "--format", "csv")
    assert (status, parse_labels(out), parse_csv(out)[0]["message"]) == (
        0,
        [("cut.wav", "female")],
        "truncated at 0.50 s",
    )
    assert "cut.wav: truncated" in err


def test_output_extension_selects_the_format(predict):
    assert predict("clips", "-o", "out.CSV") == (0, "", "")
    assert parse_labels(Path("out.CSV").read_text()) == CLIP_LABELS
    assert predict("clips", "-o", "none.json", "--shard", "3/4")[0] == 0
    assert json.loads(Path("none.json").read_text()) == []
    assert sorted(os.listdir()) == ["clips", "none.json", "out.CSV", "stub.safetensors"]


@pytest.mark.parametrize(
    "text",
    [
        "clips/a.wav\nclips/b.wav\nclips/deep\n",
        "\ufeffclips/a.wav\r\n\r\nclips/b.wav\r\nclips/deep",
        "clips/a.wav\rclips/b.wav\rclips/deep\r",
        ' clips/a.wav \n"clips/b.wav"\t\nclips/deep\n',
    ],
)
def test_paths_are_read_from_standard_input(predict, monkeypatch, text):
    Path("list").write_bytes(text.encode())
    with open("list") as file:
        monkeypatch.setattr(sys, "stdin", file)
        assert parse_labels(predict("--format", "csv")[1]) == CLIP_LABELS


@pytest.mark.parametrize(("name", "cause"), [(os.devnull, "no paths"), ("clips/a.wav", "expected a list of paths")])
def test_standard_input_without_paths_is_rejected(predict, monkeypatch, name, cause):
    with open(name) as file:
        monkeypatch.setattr(sys, "stdin", file)
        status, _, err = predict("-")
    assert (status, cause in err) == (1, True)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_is_an_argument_of_every_command(predict, capsys, layout):
    files, expected = LAYOUTS[layout]
    for name, text in files.items():
        Path("corpus", name).parent.mkdir(parents=True, exist_ok=True)
        Path("corpus", name).write_text(text.replace("/a/", f"{os.getcwd()}/"))
    utterances = read_corpus("corpus").utterances
    for utterance in utterances:
        Path(utterance.path).parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(utterance.path, np.full((6 * SAMPLE_RATE, 2), FEMALE), SAMPLE_RATE, format="WAV")
    source = manifest.find_manifests("corpus")[0] if layout == "manifest" else "corpus"
    scored = [row for row in parse_labels(predict(source, "--format", "csv")[1]) if row[1] != "error"]
    assert sorted(scored) == sorted((utterance.name, "female") for utterance in utterances)
    assert parse_labels(run_command(capsys, "segment", source)[1]) == scored
    metrics = json.loads(run_command(capsys, "evaluate", "corpus", "--split", "all", "--format", "json")[1])
    assert (metrics["count"], metrics["female_error"], metrics["male_error"]) == (len(expected), 0, 1)
    speaker_lines = predict("corpus", "--format", "spk2gender")[1].splitlines()
    assert set(speaker_lines) >= {f"{speaker} f" for _, _, speaker, _ in expected if speaker}


def test_manifest_spans_before_an_invalid_line_are_scored(predict):
    write_recording(Path("talk.wav"), (FEMALE, 2), (MALE, 2))
    Path("list.csv").write_text("path,start,end\ntalk.wav,0,1.5\ntalk.wav,2,\ntalk.wav,2,\ntalk.wav,soon,\n")
    status, out, err = predict("list.csv", "--format", "csv")
    assert parse_labels(out) == [("talk.wav#t=0,1.5", "female"), ("talk.wav#t=2", "male"), ("list.csv", "error")]
    assert (status, "list.csv: line 5: 'soon' is not a time" in err) == (1, True)


def test_channel_option_selects_audio_without_changing_the_path(predict):
    soundfile.write("call.wav", np.full((SAMPLE_RATE, 2), [FEMALE, MALE]), SAMPLE_RATE)
    for channel, label in enumerate(["female", "male", "error"]):
        assert parse_labels(predict("call.wav", "--channel", channel, "--format", "csv")[1]) == [("call.wav", label)]
    assert "no track 1" in predict("call.wav", "--track", 1)[2]


def test_shards_partition_the_recordings_and_threads_preserve_order(predict):
    for index in range(30):
        write_recording(Path(f"many/{index:02}.wav"), (index - 14.5) / 30)
    unsharded = parse_csv(predict("many", "--format", "csv", "--jobs", 3)[1])
    assert [row["label"] for row in unsharded] == ["male"] * 15 + ["female"] * 15
    for index in range(4):
        assert (
            parse_csv(predict("many", "--format", "csv", "--jobs", 1, "--shard", f"{index}/4")[1])
            == unsharded[index::4]
        )


def test_spk2gender_decides_once_for_each_speaker_even_in_shards(predict):
    levels_by_directory = {
        "female/ann lee": [0.4, -0.1, -0.1],
        "female/bea": [0.1, -0.4],
        "male/cy": [MALE] * 3,
        "male/di": [0],
    }
    for directory, levels in levels_by_directory.items():
        for index, level in enumerate(levels):
            write_recording(Path(f"corpus/{directory}/{index}.wav"), level)
    status, out, err = predict("corpus", "--format", "spk2gender")
    assert (status, out) == (0, "ann%20lee f\nbea m\ncy m\n")
    assert "di: omitted" in err
    parts = [predict("corpus", "--format", "spk2gender", "--shard", f"{index}/3")[1] for index in range(3)]
    assert sorted("".join(parts).splitlines()) == out.splitlines()


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["--shard", "4/4"], 2, "0 to N - 1"),
        (["--shard", "x"], 2, "0 to N - 1"),
        (["--jobs", "0"], 2, "from 1 to"),
        (["--keep-columns", "--format", "table"], 2, "csv, tsv or json"),
        (["--keep-columns", "--by", "speaker"], 2, "not allowed with"),
        (["--channel", "left"], 2, "must be an integer"),
        (["--resume"], 2, "needs --output"),
        (["--device", "gpu"], 1, "device gpu cannot be used"),
        (["--device", "meta"], 1, "device meta cannot be used"),
        (["--device", "cuda:99"], 1, "device cuda:99 cannot be used"),
        (["--model", "clips"], 1, "no such model file"),
    ],
)
def test_invalid_option_is_rejected_with_its_cause(predict, arguments, status, cause):
    result = predict("clips", *arguments)
    assert (result[:2], cause in result[2]) == ((status, ""), True)


def test_by_speaker_pools_the_recordings_and_names_those_that_disagree(predict):
    levels = {"ann": [0.4, 0.2, -0.3, SILENT], "=bob": [MALE], "cy": [SILENT]}
    rows = [
        f"{write_recording(Path(f'{index}_{speaker}.wav'), level)},{speaker}\n"
        for speaker in levels
        for index, level in enumerate(levels[speaker])
    ]
    Path("list.csv").write_text("".join(["path,speaker\n", *rows, "absent.wav,di\n"]))
    status, out, _ = predict("list.csv", "--by", "speaker", "--format", "json")
    assert status == 1
    assert [list(row.values()) for row in json.loads(out)] == [
        ["=bob", "male", pytest.approx(1 - FEMALE_PROBABILITY, abs=1e-4), 1, []],
        ["ann", "female", pytest.approx(1 / (1 + np.exp(-1)), abs=1e-3), 3, ["2_ann.wav"]],
        ["cy", "no_speech", None, 0, []],
        ["di", "error", None, 0, []],
    ]
    first, second, *_ = parse_csv(predict("list.csv", "--by", "speaker", "--format", "csv")[1])
    assert list(first) == ["speaker", "label", "p_female", "count", "disagreeing"]
    assert (first["speaker"], second["disagreeing"]) == ("'=bob", "2_ann.wav")
    assert predict("list.csv", "--by", "speaker")[1].splitlines()[2].split()[:4] == ["female", "0.731", "3", "ann"]


def test_keep_columns_writes_one_row_per_input_row(predict):
    Path("list.csv").write_text(
        "Utt ID,path,Label,input_label,text,snr\n"
        'u1,clips/a.wav,x,y,=1+1,-3.5\nu2,clips/b.wav,,,"a, b",2\nu3,,,,,\nu4,clips/a.wav,,,again,\n'
    )
    Path("more.csv").write_text("path,room\nclips/b.wav,7\n")
    status, out, _ = predict("list.csv", "more.csv", "--keep-columns")
    rows = parse_csv(out)
    input_headings = ["Utt ID", "input_path", "input_input_Label", "input_label", "text", "snr", "room"]
    assert (status, list(rows[0])) == (1, PREDICTION_FIELDS + input_headings)
    assert [[row[name] for name in ["label", *input_headings]] for row in rows] == [
        ["female", "u1", "clips/a.wav", "x", "y", "'=1+1", "-3.5", ""],
        ["male", "u2", "clips/b.wav", "", "", "a, b", "2", ""],
        ["error", "u3", "", "", "", "", "", ""],
        ["female", "u4", "clips/a.wav", "", "", "again", "", ""],
        ["male", "", "clips/b.wav", "", "", "", "", "7"],
    ]
    assert json.loads(predict("list.csv", "--keep-columns", "--format", "json")[1])[0]["text"] == "=1+1"


def test_keep_columns_output_inside_a_corpus_is_not_a_second_manifest(predict):
    Path("clips/list.csv").write_text("path,gender,text\na.wav,f,hello\n")
    for _ in range(2):
        assert predict("clips", "--keep-columns", "-o", "clips/out.csv")[0] == 0
        assert [row["text"] for row in parse_csv(Path("clips/out.csv").read_text())] == ["hello"]


@pytest.mark.parametrize("options", [[], ["--keep-columns"], ["--by", "speaker"]], ids=" ".join)
def test_tsv_extension_selects_tab_separated_values(predict, options):
    assert predict("clips", *options, "-o", "out.tsv")[0] == 0
    assert Path("out.tsv").read_text() == predict("clips", *options, "--format", "csv")[1].replace(",", "\t")


@pytest.mark.parametrize("output", ["out.csv", "clips/deep/out.tsv", "link/out.json"])
def test_keep_columns_output_is_a_manifest_in_any_directory(predict, output):
    Path("far/away").mkdir(parents=True)
    os.symlink("far/away", "link")
    Path("clips/list.csv").write_text(f"path,gender\na.wav,f\n{os.getcwd()}/clips/b.wav,m\n")
    assert predict("clips/list.csv", "--keep-columns", "-o", output)[0] == 0
    first, second = read_corpus(output).utterances
    assert os.path.samefile(first.path, "clips/a.wav") and second.path == os.path.abspath("clips/b.wav")


def test_channel_each_gives_a_row_per_channel(predict):
    soundfile.write("call.wav", np.full((SAMPLE_RATE, 2), [FEMALE, MALE]), SAMPLE_RATE)
    out = predict("call.wav", "--channel", "each", "--format", "csv")[1]
    assert parse_labels(out) == [("call.wav#channel=0", "female"), ("call.wav#channel=1", "male")]


def test_resuming_after_sigkill_gives_the_uninterrupted_output(run, tmp_path, capsys):
    paths = sorted(map(str, run.glob("demo/*/a*.wav")))
    output, journal = tmp_path / "out.csv", tmp_path / "out.csv.partial"
    options = ["--model", run, "--output", output]
    with subprocess.Popen([*PREDICT_COMMAND, *options], stdin=subprocess.PIPE, text=True) as process:
        print(*paths[:20], sep="\n", file=process.stdin, flush=True)
        while process.poll() is None and not (journal.exists() and journal.read_text().count("\n") > 20):
            time.sleep(0.05)
        concurrent_result = run_command(capsys, "predict", *paths, *options)
        process.kill()
    assert (process.returncode, output.exists()) == (-signal.SIGKILL, False)
    assert (concurrent_result[0], "another run is writing it" in concurrent_result[2]) == (1, True)
    journal.write_text(journal.read_text()[:-9])  # simulates a kill during a write
    assert run_command(capsys, "predict", *paths, *options, "--resume") == (0, "", "")
    assert output.read_text() == run_command(capsys, "predict", *paths, "--model", run, "--format", "csv")[1]
    assert os.listdir(tmp_path) == ["out.csv"]


def test_rows_are_streamed_and_a_closed_pipe_exits_without_a_message(run):
    path = next(run.glob("demo/*/*.wav"))
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([*PREDICT_COMMAND, "--model", run, "--format", "csv"], text=True, **pipes) as process:
        print(path, file=process.stdin, flush=True)
        assert parse_csv(process.stdout.readline() + process.stdout.readline())[0]["path"] == str(path)
        process.stdout.close()
        print(path, file=process.stdin, flush=True)
        assert (process.stderr.read(), process.wait()) == ("", 141)


def test_commands_import_only_what_they_need(run):
    script = """
import contextlib, sys
from gender_torch.cli import main
def print_imported():
    print({"torch", "lightning", "hydra", "matplotlib", "av", "scipy", "torchaudio"} & set(sys.modules))
for command in [], ["predict"], ["segment"], ["evaluate"]:
    for option in "--help", "--version":
        with contextlib.suppress(SystemExit):
            main([*command, option])
print_imported()
for command in "predict", "segment", "evaluate":
    main([command, sys.argv[1], "--output", "/dev/null"])
print_imported()
"""
    out = subprocess.check_output([sys.executable, "-c", script, run / "demo"], text=True)
    assert (out.count("usage: gender-torch"), out.count(f"gender-torch {__version__}")) == (4, 4)
    assert out.splitlines()[-2:] == ["set()", "{'torch'}"]
