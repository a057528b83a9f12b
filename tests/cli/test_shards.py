"""Merged shards equal the output of one process, or are rejected with the cause."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gender_torch.cli.journal import Journal
from gender_torch.models.classifier import SequenceClassifier
from tests.support.commands import read_tree, run_command
from tests.support.paths import REPOSITORY_ROOT
from tests.support.stub_model import FEMALE, MALE, SILENT, install_stub_model, write_recording

SHARD_OPTION = "--shard-directory=shards"


@pytest.fixture
def command(run, tmp_path, monkeypatch, capsys):
    install_stub_model(run, tmp_path, monkeypatch)
    for index, level in enumerate([FEMALE, MALE, SILENT, 0.1, -0.2]):
        write_recording(Path(f"clips/{index % 2}/{index // 2}.wav"), (level, 1.1 + index), (-level, 1.3))
    rows = ["1/1.wav,bo", "0/0.wav,ann", "absent.wav,cy", "0/2.wav,bo", "1/0.wav,ann", "0/0.wav,di", "0/1.wav,ann"]
    Path("clips/list.csv").write_text("\n".join(["path,speaker", *rows]))
    return lambda *arguments: run_command(capsys, *arguments)


def save_shards(command, *job, count=3):
    return [command(*job, SHARD_OPTION, f"--shard={index}/{count}") for index in reversed(range(count))]


@pytest.mark.parametrize(
    "job",
    [
        ["predict", "--format=table"],
        ["predict", "--format=json", "--keep-columns"],
        ["predict", "--format=csv", "--by=speaker"],
        ["segment", "--format=rttm", "--summary"],
        ["segment", "--by=speaker", "--report=out/report.html"],
        ["segment", "--format=ina"],
    ],
    ids=" ".join,
)
@pytest.mark.parametrize("count", [3, 8])  # of 8, one is empty, and one has only the absent file
def test_merged_shards_equal_one_process_without_scoring_again(command, monkeypatch, job, count):
    job = [*job, "clips/list.csv", "-o", "out/result"]
    os.mkdir("out")
    results = save_shards(command, *job, count=count)
    assert (sorted(result[:2] for result in results), os.listdir("out")) == ([(0, "")] * (count - 1) + [(1, "")], [])
    with monkeypatch.context() as patch:
        patch.delattr(Journal, "_open_writer")  # called for the first new result
        merged = command(*job, SHARD_OPTION), read_tree("out")
    shutil.rmtree("out")
    os.mkdir("out")
    assert merged == (command(*job), read_tree("out")) and merged[1]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda _: os.rename("shards/predict-1-of-3.journal", "shards/predict-1-of-3.journal.partial"), ": 1/3"),
        (lambda _: shutil.copy("shards/predict-1-of-3.journal", "shards/predict-copy.journal"), "is shard 1/3"),
        (lambda _: Path("shards/predict-1-of-3.journal").write_text("{"), "predict-1-of-3.journal: damaged"),
        (lambda _: shutil.rmtree("shards"), "no finished shard"),
        (lambda command: command("predict", "clips", SHARD_OPTION, "--shard=0/2"), "counts, 2, 3"),
        (lambda command: command("predict", "clips", SHARD_OPTION, "--shard=1/3", "--channel=0"), "--channel was 0"),
        (
            lambda command: command("predict", write_recording(Path("x.wav"), MALE), SHARD_OPTION, "--shard=0/3"),
            "x.wav",
        ),
    ],
    ids=["unfinished", "duplicate", "damaged", "absent", "two counts", "other setting", "other sources"],
)
def test_inconsistent_shards_are_rejected_without_output(command, change, cause):
    save_shards(command, "predict", "clips")
    change(command)
    status, _, err = command("predict", "clips", SHARD_OPTION, "-o", "out.csv")
    assert (status, cause in err, os.path.exists("out.csv")) == (1, True, False)


def test_recording_that_changed_after_its_shard_is_scored_and_named(command):
    save_shards(command, "segment", "clips")
    write_recording(Path("clips/1/0.wav"), FEMALE)
    status, _, err = command("segment", "clips", SHARD_OPTION, "-o", "out.csv")
    assert (status, "clips/1/0.wav" in err, Path("out.csv").read_text()) == (0, True, command("segment", "clips")[1])


def test_finished_shards_and_their_merged_output_can_be_resumed(command, monkeypatch):
    save_shards(command, "predict", "clips")
    before = read_tree("shards")
    monkeypatch.delattr(SequenceClassifier, "score_frames")
    assert save_shards(command, "predict", "clips", "--resume") == [(0, "", "")] * 3
    assert read_tree("shards") == before
    assert command("predict", "clips", SHARD_OPTION, "-o", "out.csv") == (0, "", "")
    assert command("predict", "clips", "-o", "out.csv", "--resume") == (0, "", "")


def test_shards_and_other_files_are_not_overwritten(command):
    save_shards(command, "predict", "clips")
    Path("shards/segment-0-of-1.journal").write_text("notes")
    before = read_tree("shards")
    assert command("segment", "clips", SHARD_OPTION, "--shard=0/1")[0] == 1
    assert command("predict", "clips", SHARD_OPTION, "-o", "shards/predict-0-of-3.journal")[0] == 1
    assert command("predict", "clips", SHARD_OPTION)[0] == 2
    assert read_tree("shards") == before


def test_documented_slurm_script_gives_the_output_of_one_process(run, tmp_path, monkeypatch, capsys):
    page = (REPOSITORY_ROOT / "docs/cluster.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    Path("job.sh").write_text(re.search(r"```bash\n(.*?)```", page, re.DOTALL)[1])
    job = ["segment", run / "demo/f01", run / "demo/m01", "--by=directory", "--device=cpu", "--output"]

    def run_script(**variables):
        arguments = ["bash", "job.sh", *job, "merged.csv"]
        return subprocess.run(arguments, env=os.environ | variables, capture_output=True, text=True, check=True).stdout

    for index in "10":
        assert run_script(SLURM_ARRAY_TASK_ID=index, SLURM_ARRAY_TASK_COUNT="2") == ""
    assert run_command(capsys, *job, "single.csv") == (0, run_script(), "")
    assert Path("merged.csv").read_text() == Path("single.csv").read_text()
