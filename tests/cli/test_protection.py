"""No command destroys an input, a recording or a file that it did not write."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.support.commands import read_tree, run_command
from tests.support.paths import FORMAT_1_DIRECTORY
from tests.support.stub_model import FEMALE, MALE, install_stub_model, write_recording

OUTPUT_OPTIONS = [["predict", "-o"], ["segment", "-o"], ["evaluate", "-o"], ["evaluate", "--predictions"]]


@pytest.fixture(autouse=True)
def corpus(run, tmp_path, monkeypatch):
    install_stub_model(run, tmp_path, monkeypatch)
    write_recording(Path("corpus/a.wav"), FEMALE)
    write_recording(Path("corpus/b.wav"), MALE)
    Path("corpus/labels.csv").write_text("path,gender\na.wav,f\nb.wav,m\n")


@pytest.fixture
def assert_rejected(capsys):
    def assert_rejected(output, *arguments):
        """Assert that the command fails with a message about `output`, and changes no file."""
        before = read_tree(".", include_hidden=True)
        status, _, err = run_command(capsys, *arguments)
        assert (status, f"gender-torch: {output}: " in err) == (1, True), err
        assert read_tree(".", include_hidden=True) == before

    return assert_rejected


@pytest.mark.parametrize("job", OUTPUT_OPTIONS, ids=" ".join)
def test_manifest_inside_a_corpus_is_protected_under_any_name(assert_rejected, job):
    os.symlink("corpus/labels.csv", "symbolic.csv")
    os.link("corpus/labels.csv", "hard.csv")
    os.symlink("corpus", "alias")
    for output in ["corpus/labels.csv", os.path.abspath("alias/./labels.csv"), "symbolic.csv", "hard.csv"]:
        assert_rejected(output, *job, output, "corpus", "--model", "unread")


@pytest.mark.parametrize("job", OUTPUT_OPTIONS[:3], ids=" ".join)
@pytest.mark.parametrize("name", ["wav.scp", "utt2spk", "spk2gender"])
def test_kaldi_tables_are_protected(assert_rejected, job, name):
    Path("corpus/labels.csv").unlink()
    Path("corpus/data").mkdir()
    for table, text in {"wav.scp": "u1 corpus/a.wav\n", "utt2spk": "u1 ann\n", "spk2gender": "ann f\n"}.items():
        Path("corpus/data", table).write_text(text)
    for source in ["corpus", "corpus/data", "corpus/data/wav.scp"]:
        assert_rejected(f"corpus/data/{name}", *job, f"corpus/data/{name}", source)


@pytest.mark.parametrize("job", [*OUTPUT_OPTIONS, ["convert", "features", "-o"]], ids=" ".join)
def test_named_output_never_replaces_a_recording(assert_rejected, job):
    shutil.copy("corpus/b.wav", "no_extension")
    os.symlink("corpus/b.wav", "link.csv")
    Path("headerless.raw").write_bytes(bytes(100))
    source = "corpus/a.wav" if job[0] == "convert" else "corpus/labels.csv"
    for output in ["corpus/b.wav", "no_extension", "link.csv", "headerless.raw"]:
        assert_rejected(output, *job, output, source)


@pytest.mark.parametrize("job", OUTPUT_OPTIONS, ids=" ".join)
def test_model_is_protected(assert_rejected, job):
    shutil.copy("stub.safetensors", "model")
    assert_rejected("./model", *job, "./model", "corpus", "--model", "model")


def test_evaluate_keeps_the_predictions_that_identify_a_format_1_runs_test_split(assert_rejected):
    Path("run").mkdir()
    shutil.copy(FORMAT_1_DIRECTORY / "model.safetensors", "run")
    Path("run/predictions.csv").write_text("path,label,p_female\ncorpus/a.wav,female,0.9\n")
    assert_rejected("run/predictions.csv", "evaluate", "corpus", "--model=run", "--predictions=run/predictions.csv")


def test_listed_file_and_standard_input_are_protected(assert_rejected, monkeypatch):
    Path("corrupt").write_text("not decodable")
    Path("list.csv").write_text("path\ncorpus/a.wav\ncorrupt\n")
    assert_rejected("corrupt", "predict", "list.csv", "-o", "corrupt")
    Path("paths.txt").write_text("corpus/a.wav\ncorpus\n")
    for output in ["paths.txt", "corpus/labels.csv"]:
        with open("paths.txt") as file:
            monkeypatch.setattr(sys, "stdin", file)
            assert_rejected(output, "predict", "-o", output)


@pytest.mark.parametrize("job", OUTPUT_OPTIONS, ids=" ".join)
@pytest.mark.parametrize("name", ["out.csv", "out.json", "out.txt"])
def test_earlier_result_inside_a_corpus_is_replaced(capsys, job, name):
    assert [run_command(capsys, *job, f"corpus/{name}", "corpus")[0] for _ in range(2)] == [0, 0]


@pytest.mark.parametrize(("output_format", "name"), [("audacity", "corpus/b.txt"), ("textgrid", "corpus/b.TextGrid")])
def test_chosen_name_replaces_only_an_unmodified_output(assert_rejected, capsys, output_format, name):
    arguments = ["segment", "corpus", "--format", output_format, "-o", "corpus"]
    Path(name).write_text("a transcript")
    assert_rejected(name, *arguments, "--model", "unread")
    assert run_command(capsys, *arguments, "--overwrite")[0] == 0
    write_recording(Path("corpus/b.wav"), FEMALE)
    assert run_command(capsys, *arguments)[0] == 0
    text = Path(name).read_text()
    assert "female" in text
    Path(name).write_text(text.replace("female", "male"))  # a correction in the same format
    assert_rejected(name, *arguments)


def test_overwrite_never_replaces_an_input_or_a_recording(assert_rejected):
    Path("corpus/b.txt").write_text("path\na.wav\nb.wav\n")
    options = ["--format=audacity", "-o", "corpus", "--overwrite"]
    assert_rejected("corpus/b.txt", "segment", "corpus/b.txt", *options)
    assert_rejected("corpus/b.txt", "segment", "corpus", *options)
    shutil.copy("corpus/b.wav", "corpus/b.txt")
    assert_rejected("corpus/b.txt", "segment", "corpus/b.wav", *options)


@pytest.mark.parametrize("name", ["out.csv.partial", "out.csv.partial.lock"])
def test_foreign_file_with_a_reserved_name_needs_overwrite(assert_rejected, capsys, name):
    Path(name).write_text("notes")
    assert_rejected(name, "predict", "corpus", "-o", "out.csv")
    assert run_command(capsys, "predict", "corpus", "-o", "out.csv", "--overwrite")[0] == 0


def test_failed_run_creates_no_directory_report_or_plot(assert_rejected):
    outputs = ["-o", "new/grids", "--plot", "a.png", "--report", "a.html"]
    assert_rejected("new/grids", "segment", "corpsu", "--format=textgrid", *outputs)


def test_convert_keeps_an_existing_configuration_and_its_inputs(assert_rejected, capsys):
    Path("htk").mkdir()
    Path("htk/hcopy.cfg").write_text("TARGETKIND = PLP\n")
    assert_rejected("htk/hcopy.cfg", "convert", "to-htk", "stub.safetensors", "-o", "htk")
    assert run_command(capsys, "convert", "to-htk", "stub.safetensors", "-o", "htk", "--overwrite")[0] == 0
    Path("top.cfg").write_text('#include "htk/hcopy.cfg"\n')
    arguments = ["convert", "from-htk", "htk/female", "htk/male", "--config=top.cfg", "--sample-rate=16000"]
    for output in ["htk/male", "htk/hcopy.cfg", "corpus/a.wav"]:
        assert_rejected(output, *arguments, "--overwrite", "-o", output)
