"""Full disks, invalid model files and special characters in names, for the commands that run a model."""

import json
import os
import random
import resource
import subprocess
import sys
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote

import pytest
import safetensors.torch
import torch
from markdown_it import MarkdownIt
from praatio import textgrid
from pyannote.database.util import load_rttm

import gender_torch
from gender_torch.errors import InputError
from tests.support.commands import parse_csv, run_command
from tests.support.stub_model import (
    FEMALE,
    MALE,
    install_stub_model,
    write_recording,
)

COMMANDS = ["predict", "segment", "evaluate"]
SPECIAL_NAMES = [
    'say "hi"',
    "two\nlines",
    "a|b",
    "=1+1",
    "-x",
    "@a",
    "é, [b]=c",
    "$\\frac$",
    "<b>*x*",
    "\x1b[2J",
    "100%20",
    "声",
]


@pytest.fixture
def corpus(run, tmp_path, monkeypatch):
    install_stub_model(run, tmp_path, monkeypatch)
    for index in range(20):
        write_recording(Path(f"corpus/female/{index}.wav"), (FEMALE, 0.2))
    return "corpus"


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    ("output", "cause"),
    [
        ("gone/out.csv", "No such file or directory"),
        ("corpus", "Is a directory"),
        ("list.csv/out.csv", "Not a directory"),
        ("list.csv", "is also an input"),
        ("corpus/female/0.wav", "is the name of a recording or model"),
    ],
)
def test_invalid_output_is_rejected_before_the_model_is_loaded(corpus, capsys, command, output, cause):
    Path("list.csv").write_text("path,gender\ncorpus/female/1.wav,f\n")
    status, _, err = run_command(capsys, command, "list.csv", "--output", output, "--model", "never read")
    assert (status, err.startswith(f"gender-torch: {output}: {cause}")) == (1, True)


@pytest.mark.parametrize("command", COMMANDS)
def test_full_disk_leaves_the_previous_output_intact(corpus, capsys, command):
    assert run_command(capsys, command, corpus, "-o", "out")[0] == 0
    before, limits = Path("out").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
    try:
        status, _, err = run_command(capsys, command, corpus, "-o", "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (status, Path("out").read_bytes()) == (1, before)
    assert err.replace(".partial", "").endswith("gender-torch: out: File too large\n")
    if command != "evaluate":
        assert run_command(capsys, command, corpus, "-o", "out", "--resume")[0] == 0
        assert Path("out").read_bytes() == before
    assert sorted(os.listdir()) == ["corpus", "out", "stub.safetensors"]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="no device that is always full")
def test_full_standard_output_is_reported_once(run):
    with open("/dev/full", "w") as full:
        arguments = [sys.executable, "-m", "gender_torch", "segment", "--model", run, run / "demo"]
        process = subprocess.run(arguments, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (process.returncode, process.stderr) == (1, "gender-torch: standard output: No space left on device\n")


def edit_model_header(run, edit):
    """Return the content of the run's model file, with `edit` applied to its header."""
    with safetensors.safe_open(run / "model.safetensors", "pt") as file:
        header = json.loads(file.metadata()["gender_torch"])
    edit(header)
    return safetensors.torch.save(
        safetensors.torch.load_file(run / "model.safetensors"), {"gender_torch": json.dumps(header)}
    )


class PicklePayload:
    def __reduce__(self):
        return os.mkdir, ("executed",)


def test_damaged_foreign_or_newer_model_is_rejected(run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    torch.save(PicklePayload(), "pickle")
    content, foreign = (run / "model.safetensors").read_bytes(), "not a gender_torch model"
    for damaged, cause in [
        (b"", foreign),
        (content[:-100], foreign),
        (b"\xff" * 8 + content[8:], foreign),
        (Path("pickle").read_bytes(), foreign),
        (safetensors.torch.save({"weight": torch.ones(3)}), foreign),
        (safetensors.torch.save({}, {"gender_torch": "[" * 100_000}), foreign),
        (content[:-500] + bytes([content[-500] ^ 1]) + content[-499:], "checksum"),
        (edit_model_header(run, lambda header: header["calibration"].update(scale=9.0)), "checksum"),
        (edit_model_header(run, lambda header: header.update(format_version=3)), "needs a newer gender_torch"),
        (edit_model_header(run, lambda header: header["config"]["features"].update(type="os.system")), "choose from"),
    ]:
        Path("model").write_bytes(damaged)
        status, out, err = run_command(capsys, "predict", "--model", "model", "a.wav")
        assert (status, out, err.startswith("gender-torch: model: "), cause in err) == (1, "", True, True), err
    assert not Path("executed").exists()


def test_bit_flips_never_change_a_prediction(run, tmp_path):
    content, clip, generator = (
        (run / "model.safetensors").read_bytes(),
        next(run.glob("demo/*/*.wav")),
        random.Random(0),
    )
    expected, header, rejected_count = gender_torch.load(run).predict(clip), int.from_bytes(content[:8], "little"), 0
    for trial in range(200):
        damaged = bytearray(content)
        damaged[generator.randrange(header if trial % 2 else len(content))] ^= 1 << generator.randrange(8)
        (tmp_path / "model.safetensors").write_bytes(damaged)
        try:
            assert gender_torch.load(tmp_path).predict(clip) == expected
        except InputError:
            rejected_count += 1
    assert rejected_count > 150


def test_oversized_models_and_headers_are_rejected_under_a_memory_limit(run, tmp_path):
    network = {"outputs": 512, "channels": [512] * 1000, "width": 512}
    edits_by_cause = {
        "model.states": lambda header: header["config"]["model"].update(states=10**9),
        "parameters": lambda header: header["config"]["model"].update(states=256, mixtures=4096, covariance="full"),
        "features.sample_rate": lambda header: header["config"]["features"].update(sample_rate=10**12),
        "network.channels": lambda header: header["config"].update(model={"type": "hybrid", "network": network}),
    }
    for index, edit in enumerate(edits_by_cause.values()):
        (tmp_path / f"{index}.safetensors").write_bytes(edit_model_header(run, edit))
    wav = write_recording(tmp_path / "a.wav", FEMALE).read_bytes()
    (tmp_path / "rate.wav").write_bytes(wav[:24] + (2**31 - 1).to_bytes(4, "little") + wav[28:])
    (tmp_path / "channels.wav").write_bytes(wav[:22] + (1000).to_bytes(2, "little") + wav[24:])
    (tmp_path / "list.m3u8").write_text("#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\na.wav\n#EXT-X-ENDLIST\n")
    script = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
from gender_torch.cli import main
for index in range(4):
    assert main(["predict", "--device=cpu", f"--model={index}.safetensors", "a.wav"]) == 1
assert main(["predict", "--device=cpu", "--model", sys.argv[1], "rate.wav", "channels.wav", "list.m3u8"]) == 1
"""
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(Path(gender_torch.__file__).parents[1])}
    process = subprocess.run([sys.executable, "-c", script, run], cwd=tmp_path, env=environment, capture_output=True)
    assert process.returncode == 0, process.stderr
    causes = [*edits_by_cause, "sample rate", "1000 channels", "not audio"]
    assert all(cause in line for cause, line in zip(causes, process.stderr.decode().splitlines(), strict=True))


@pytest.fixture
def special_paths(corpus):
    return ["--", *(str(write_recording(Path(f"{name}.wav"), MALE)) for name in SPECIAL_NAMES)]


@pytest.mark.parametrize("command", [["predict", "--format=csv"], ["segment"], ["segment", "--summary"]])
def test_names_stay_text_in_csv(special_paths, capsys, command):
    paths = [row["path"] for row in parse_csv(run_command(capsys, *command, *special_paths)[1])][: len(SPECIAL_NAMES)]
    assert list(map(os.path.normpath, paths)) == special_paths[1:]
    assert not any(path.startswith(tuple("=+-@")) for path in paths)


def test_names_stay_text_in_json_the_table_and_messages(special_paths, capsys):
    assert [
        row["path"] for row in json.loads(run_command(capsys, "predict", "--format=json", *special_paths)[1])
    ] == special_paths[1:]
    _, out, err = run_command(capsys, "predict", "--channel=1", *special_paths)
    assert (len(out.splitlines()), len(err.splitlines()), "\x1b" in out + err) == (
        len(SPECIAL_NAMES) + 1,
        len(SPECIAL_NAMES),
        False,
    )


def test_names_stay_text_in_rttm_textgrids_and_plots(special_paths, capsys, recwarn):
    assert run_command(capsys, "segment", "-o", "all.rttm", "--plot", "all.svg", *special_paths) == (0, "", "")
    assert sorted(map(unquote, load_rttm("all.rttm"))) == sorted(SPECIAL_NAMES)
    assert "$\\frac$.wav" in Path("all.svg").read_text()
    assert not [warning for warning in recwarn if "Glyph" in str(warning.message)]
    run_command(capsys, "segment", "--format=textgrid", "-o", "grids", *special_paths)
    for name in SPECIAL_NAMES:
        assert textgrid.openTextgrid(f"grids/{name}.TextGrid", False).tiers[0].entries[0].label == "male"


def test_non_utf8_name_is_written_unchanged(corpus, capsys):
    path = write_recording(Path(os.fsdecode(b"caf\xe9.wav")), FEMALE)
    assert run_command(capsys, "predict", path, "-o", "out.csv")[0] == 0
    assert b"caf\xe9.wav,female" in Path("out.csv").read_bytes()


def test_names_stay_text_in_markdown(special_paths, capsys):
    lines = [
        json.dumps({"path": f"{name}.wav", "gender": "f", "speaker": name, "room": name}) for name in SPECIAL_NAMES
    ]
    Path("list.jsonl").write_text("\n".join(lines))
    tokens = MarkdownIt("js-default", {"html": True}).parse(
        run_command(capsys, "evaluate", "list.jsonl", "--by=room")[1]
    )
    cells = [cell.children for opening, cell in pairwise(tokens) if opening.type == "td_open"]
    assert {child.type for cell in cells for child in cell} == {"text"}
    texts = ["".join(child.content for child in cell) for cell in cells]
    for name in SPECIAL_NAMES:  # by room, by speaker, as mislabelled, and as contradicted
        assert texts.count(name.replace("\n", "\\n").replace("\x1b", "\\x1b")) == 4
