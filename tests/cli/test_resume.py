"""A resumed `predict` or `segment` equals a fresh one, or is rejected with the difference named."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile

from gender_torch.cli import journal
from gender_torch.models.classifier import SequenceClassifier
from tests.support.commands import read_tree, run_command
from tests.support.stub_model import FEMALE, MALE, SAMPLE_RATE, install_stub_model, write_recording

PATHS = ["clips/a.wav", "clips/b\nline.wav", "clips/c.wav"]
JOBS = [
    ["predict", "--format=table"],
    ["predict", "--format=csv"],
    ["predict", "--format=json"],
    ["predict", "--format=spk2gender"],
    ["predict", "--format=csv", "--channel=each"],
    ["segment", "--format=csv", "--summary"],
    ["segment", "--format=rttm", "--by=directory"],
    ["segment", "--format=json", "--channel=each"],
    ["segment", "--format=textgrid"],
    ["segment", "--format=ina"],
]


class Scorer:
    """Counts the scored clips, and raises `KeyboardInterrupt` at a male one while `interrupts` is set."""

    def __init__(self, monkeypatch):
        self.clip_count, self.interrupts = 0, False
        original = SequenceClassifier.score_frames

        def score_frames(classifier, clips, detector_clips=None):
            if self.interrupts and any(clip[0] < 0 for clip in clips):
                raise KeyboardInterrupt
            self.clip_count += len(clips)
            return original(classifier, clips, detector_clips)

        monkeypatch.setattr(SequenceClassifier, "score_frames", score_frames)


@pytest.fixture
def scorer(run, tmp_path, monkeypatch):
    install_stub_model(run, tmp_path, monkeypatch)
    for path, level in zip(PATHS, [FEMALE, MALE, FEMALE], strict=True):
        write_recording(Path(path), level)
    return Scorer(monkeypatch)


@pytest.fixture(params=["interrupted", "finished"])
def start_job(request, scorer, capsys):
    """Return a function that runs a job, to its end or until the second recording."""

    def start(*arguments):
        scorer.interrupts = request.param == "interrupted"
        status = run_command(capsys, *arguments, "--jobs=1", "-o", "out")[0]
        assert status == (130 if scorer.interrupts else 0)
        scorer.interrupts = False

    return start


def resume_and_compare(capsys, scorer, *arguments):
    """Assert that resuming `out` equals a fresh run, and return the number of clips that resuming scored."""
    scorer.clip_count = 0
    resumed = run_command(capsys, *arguments, "-o", "out", "--resume")
    clip_count = scorer.clip_count
    assert resumed == run_command(capsys, *arguments, "-o", "fresh")
    assert resumed[0] == 0
    assert read_tree("out") == read_tree("fresh")
    return clip_count


@pytest.mark.parametrize("job", JOBS, ids=" ".join)
def test_resuming_an_interrupted_job_scores_only_the_remainder(scorer, capsys, job):
    scorer.interrupts = True
    status, _, err = run_command(capsys, *job, "clips", "--jobs=1", "-o", "out")
    assert (status, "--resume" in err, os.path.isfile("out")) == (130, True, False)
    scorer.interrupts = False
    assert resume_and_compare(capsys, scorer, *job, "clips") == 2
    assert sorted(os.listdir()) == ["clips", "fresh", "out", "stub.safetensors"]


@pytest.mark.parametrize("job", JOBS, ids=" ".join)
def test_resuming_a_finished_job_scores_errors_and_new_recordings_in_source_order(scorer, capsys, job):
    assert run_command(capsys, *job, "late.wav", *PATHS[1:], "-o", "out")[0] == 1
    write_recording(Path("late.wav"), MALE)
    sources = [PATHS[2], "late.wav", PATHS[0], PATHS[1], PATHS[2]]
    assert resume_and_compare(capsys, scorer, *job, *sources) == 2
    assert resume_and_compare(capsys, scorer, *job, *sources) == 0


@pytest.mark.parametrize("command", ["predict", "segment"])
@pytest.mark.parametrize("spelling", ["{cwd}/clips", "./clips/../clips/", "link"])
def test_other_path_spellings_reuse_results_under_the_new_names(scorer, capsys, command, spelling):
    os.symlink("clips", "link")
    run_command(capsys, command, "clips", "-o", "out")
    assert resume_and_compare(capsys, scorer, command, spelling.format(cwd=os.getcwd())) == 0


@pytest.mark.parametrize("command", ["predict", "segment"])
def test_replaced_recording_is_scored_again_despite_equal_size_and_mtime(scorer, start_job, capsys, command):
    start_job(command, "clips")
    status = os.stat(PATHS[0])
    write_recording(Path(PATHS[0]), MALE)
    os.utime(PATHS[0], ns=(status.st_atime_ns, status.st_mtime_ns))
    resume_and_compare(capsys, scorer, command, "clips")


@pytest.mark.parametrize(
    "job",
    [
        ["predict", "--channel", "0"],
        ["predict", "--track", "0"],
        ["predict", "--shard", "0/2"],
        ["predict", "--model", "{run}"],
        ["segment", "--min-turn", "2"],
        ["segment", "--min-pause", "2"],
    ],
    ids=" ".join,
)
def test_changed_option_is_rejected_by_name(start_job, run, capsys, job):
    command, option, value = job
    start_job(command, "clips")
    before = read_tree(".")
    status, _, err = run_command(capsys, command, "clips", option, value.format(run=run), "-o", "out", "--resume")
    assert (status, f"{option} was" in err, read_tree(".")) == (1, True, before)


def test_omitted_source_is_rejected_and_deleted_recording_is_dropped(scorer, start_job, capsys):
    start_job("predict", "clips")
    before = read_tree("out")
    status, _, err = run_command(capsys, "predict", *PATHS[1:], "-o", "out", "--resume")
    assert (status, PATHS[0] in err, read_tree("out")) == (1, True, before)
    os.remove(PATHS[0])
    assert resume_and_compare(capsys, scorer, "predict", "clips") == 0


def test_edited_manifest_columns_are_current_after_resuming(scorer, capsys):
    Path("list.csv").write_text("path,speaker\nclips/a.wav,ann\nclips/c.wav,ann\n")
    run_command(capsys, "predict", "list.csv", "--by=speaker", "-o", "out")
    Path("list.csv").write_text("path,speaker\nclips/a.wav,bea\nclips/c.wav,ann\n")
    assert resume_and_compare(capsys, scorer, "predict", "list.csv", "--by=speaker") == 0


def test_finished_output_without_a_journal_is_recomputed(scorer, capsys):
    soundfile.write("call.wav", np.full((SAMPLE_RATE, 2), [FEMALE, MALE]), SAMPLE_RATE)
    run_command(capsys, "predict", "call.wav", "--channel=0", "-o", "elsewhere.csv")
    shutil.copy("elsewhere.csv", "out.csv")
    assert run_command(capsys, "predict", "call.wav", "--channel=1", "-o", "out.csv", "--resume")[0] == 0
    assert "call.wav,male" in Path("out.csv").read_text()


def test_expired_journals_are_removed_from_the_cache(scorer, capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(journal.platformdirs, "user_cache_path", lambda name: tmp_path / "cache")
    run_command(capsys, "predict", "clips", "-o", "first.csv")
    (expired_path,) = Path("cache/journals").iterdir()
    os.utime(expired_path, (0, 0))
    run_command(capsys, "predict", "clips", "-o", "second.csv")
    assert (expired_path.exists(), len(os.listdir("cache/journals"))) == (False, 1)


@pytest.mark.parametrize("job", [["predict"], ["segment"], ["segment", "--format=textgrid"]], ids=" ".join)
@pytest.mark.parametrize("options", [[], ["--resume"], ["--shard=1/2"]], ids=" ".join)
def test_mistyped_source_changes_nothing(scorer, start_job, capsys, job, options):
    start_job(*job, "clips")
    before = read_tree(".", include_hidden=True)
    assert run_command(capsys, *job, "clisp", "-o", "out", *options)[0] == 1
    assert read_tree(".", include_hidden=True) == before
    assert resume_and_compare(capsys, scorer, *job, "clips") < len(PATHS)
