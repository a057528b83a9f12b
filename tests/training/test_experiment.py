"""The train command, end to end. The voices are synthetic, so a low error shows only that optimization works."""

import csv
import os
import re
import shutil
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import soundfile
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import gender_torch
from gender_torch import LABELS, audio
from gender_torch.diagnostics import DiagnosticCode
from tests.support.commands import read_metrics, run_command, run_train_command

MODEL = "model.safetensors"


@pytest.fixture
def small_overrides(run):
    return ["detector=none", f"data.path={run / 'demo'}", "data.per_speaker=3", "model.passes=3"]


@pytest.fixture
def corpus(run, tmp_path):
    """Directories named by gender, with three speakers each."""
    for label in LABELS:
        for speaker in (f"{label[0]}0{n}" for n in (1, 2, 3)):
            shutil.copytree(run / "demo" / speaker, tmp_path / "corpus" / label / speaker)
    return tmp_path / "corpus"


def test_run_directory_contains_the_documented_files(run):
    for name in (MODEL, "checkpoints/last.ckpt", ".hydra/config.yaml"):
        assert (run / name).is_file()
    metrics, report = read_metrics(run), (run / "report.md").read_text()
    assert all(metrics[f"{name}error"] < 0.2 for name in ("", "balanced_", "female_", "male_"))
    assert [set(speaker) for speaker in metrics["per_speaker"].values()] == [{"gender", "count", "error"}] * 4
    assert metrics["skipped"] == {}
    assert (np.diff(metrics["log_likelihood"]) > 0).all()
    assert set(metrics["intervals"]) >= {"error", "balanced_error"} and set(metrics["confusion"]) == set(LABELS)
    for text in (report, (run / "report.html").read_text()):
        assert "synthetic" in text and all(speaker in text for speaker in metrics["per_speaker"])
    figures = re.findall(r"!\[.*]\((.*)\.png\)", report)
    assert figures == ["likelihood", "state_means", "transitions", "alignment"]
    assert all((run / f"{name}.png").is_file() for name in figures)
    events = EventAccumulator(str(run)).Reload()
    assert set(events.Tags()["images"]) == {f"model/{name}" for name in figures}
    assert [event.value for event in events.Scalars("em/log_likelihood/both")] == pytest.approx(
        metrics["log_likelihood"]
    )


def test_saved_model_reproduces_the_predictions_in_any_batch(run):
    rows = list(csv.DictReader((run / "predictions.csv").read_text().splitlines()))
    model, paths = gender_torch.load(run / MODEL), [row["path"] for row in rows]
    single_predictions = [model.predict(path) for path in paths]
    assert [(prediction.label, prediction.p_female) for prediction in single_predictions] == [
        (row["label"], float(row["p_female"])) for row in rows
    ]
    assert model.predict(paths[::-1]) == single_predictions[::-1]


def test_seed_determines_the_model_with_or_without_the_cache(train, small_overrides, tmp_path):
    variants = [[f"cache.dir={tmp_path}"], [f"cache.dir={tmp_path}"], ["cache.enabled=false"], ["seed=1"]]
    models = [
        (train(tmp_path / str(i), *small_overrides, *overrides) / MODEL).read_bytes()
        for i, overrides in enumerate(variants)
    ]
    assert models[0] == models[1] == models[2] != models[3]


@pytest.mark.parametrize(
    ("overrides", "saved"),
    [
        ("model.states=3 model.mixtures=1 model.covariance=full", {"states": 3, "mixtures": 1, "covariance": "full"}),
        ("model.graph=ergodic model.scoring=forward", {"graph": "ergodic", "scoring": "forward"}),
        ("features=lpcc features.sample_rate=11025", {"type": "lpcc", "sample_rate": 11025}),
        ("model=gmm", {"states": 1, "mixtures": 64}),
        ("model=vq", {"covariance": "codebook"}),
        ("model=f0", {"type": "f0"}),
        ("model=formants", {"type": "formants"}),
    ],
)
@pytest.mark.filterwarnings("error")
def test_each_recognizer_trains_saves_and_predicts(train, run, small_overrides, tmp_path, overrides, saved):
    assert read_metrics(train(tmp_path, *small_overrides, *overrides.split()))["error"] <= 0.25
    model = gender_torch.load(tmp_path)
    assert (
        saved.items() <= (model.classifier.config.model.to_dict() | model.classifier.config.features.to_dict()).items()
    )
    assert [model.predict(run / f"demo/{label[0]}01/uei.wav").label for label in LABELS] == list(LABELS)


@pytest.mark.parametrize("covariance", ["diagonal", "full"])
def test_mmi_reduces_the_loss_after_em(train, run, tmp_path, covariance):
    paths = sorted(run.glob("demo/*/aia.wav"))
    labels = torch.arange(len(paths)) % 2  # alternating, so that EM leaves a high loss
    rows = [f"{path},{LABELS[label]}" for path, label in zip(paths, labels, strict=True)]
    (tmp_path / "list.csv").write_text("\n".join(["path,gender", *rows]))
    overrides = [f"data.path={tmp_path / 'list.csv'}", "data.test_fraction=0", "data.dev_fraction=0", "detector=none"]
    overrides += ["features.cepstra=4", f"model.covariance={covariance}", "model.mmi.steps=40"]

    def compute_loss(training):
        model = gender_torch.load(train(tmp_path / training, *overrides, f"model.training={training}"), "cpu")
        scores = model(torch.stack([torch.from_numpy(audio.read(path).samples) for path in paths]), None, 16000)
        return torch.nn.functional.cross_entropy(scores / model.classifier.features.count_frames(16000), labels)

    assert compute_loss("mmi") < 0.5 * compute_loss("em")


def test_initial_model_keeps_its_structure_and_likelihood(train, run, tmp_path):
    train(tmp_path, f"data.path={run / 'demo'}", f"model.init={run}", "model.states=2", "model.passes=1")
    assert read_metrics(tmp_path)["log_likelihood"] == pytest.approx(read_metrics(run)["log_likelihood"][-1:], abs=0.02)
    assert gender_torch.load(tmp_path).classifier.config == gender_torch.load(run).classifier.config
    assert DiagnosticCode.INITIAL_MODEL in read_metrics(tmp_path)["diagnostics"]


def test_folds_score_every_speaker_once(train, small_overrides, tmp_path):
    speakers = read_metrics(train(tmp_path, *small_overrides, "data.folds=3"))["per_speaker"]
    assert [speaker["count"] for speaker in speakers.values()] == [3] * 24


def test_the_papers_experiment_prints_both_tables(train, run, tmp_path, capsys):
    for speaker in ("f1", "f2", "m1", "m2"):
        for session, word in (("e", "aia"), ("1", "aue")):
            (directory := tmp_path / "ti46/ti20" / ("train" if session == "e" else "test") / speaker).mkdir(
                parents=True
            )
            samples = audio.read(run / f"demo/{speaker[0]}0{speaker[1]}/{word}.wav", 12500).samples
            soundfile.write(directory / f"00{speaker}s{session}t0.wav", samples, 12500, format="NIST")
    directory = train(tmp_path / "run", "experiment=tran_sharma", f"data.path={tmp_path / 'ti46'}")
    for text in (capsys.readouterr().err, (directory / "report.md").read_text()):
        assert re.search(r"male, paper +\| 0.2 \| 0.7 .* 0.76 \|\n\| male, this run", text)
    assert DiagnosticCode.SPEAKER_OVERLAP in read_metrics(directory)["diagnostics"]
    model = gender_torch.load(directory)
    assert (model.sample_rate, model.classifier.detector) == (12500, None)


def test_sweep_continues_after_an_invalid_run(small_overrides, tmp_path, capsys):
    sweep = tmp_path / "a, b"
    assert (
        run_train_command(
            *small_overrides, "model.states=0,2", "--multirun", "model.mixtures=1,3", f"hydra.sweep.dir={sweep}"
        )
        == 1
    )
    assert capsys.readouterr().err.count(": model.states=0: must be an integer") == 2
    assert [gender_torch.load(sweep / job).classifier.hmms[1].mixture.logits.shape for job in "23"] == [(2, 1), (2, 3)]


def test_unusable_files_are_skipped_and_degenerate_signals_stay_finite(train, corpus, tmp_path, capsys):
    signals = {"short": np.sin(np.arange(800)), "silence": np.zeros(9000), "dc": np.full(9000, 0.5)}
    signals["square"] = np.arange(9000) // 40 % 2 * 1.8 - 0.9
    for name, samples in signals.items():
        soundfile.write(corpus / f"{name}.wav", samples, 16000)
    (corpus / "text.wav").write_text("not audio")
    rows = [f"{path},{path.parts[-3]},{'test' if '03' in path.parts[-2] else 'train'}" for path in corpus.glob("*/*/*")]
    rows += [f"{name}.wav,female,train" for name in (*signals, "text")] + ["gone.wav,male,test"]
    (corpus / "list.csv").write_text("\n".join(["path,gender,split", *rows]))
    metrics = read_metrics(train(tmp_path / "run", "detector=none", f"data.path={corpus / 'list.csv'}"))
    skipped = {Path(path).stem: cause for path, cause in metrics["skipped"].items()}
    assert set(skipped) == {"short", "silence", "dc", "text", "gone"}
    assert "2 frames" in skipped["short"] and "digital silence" in skipped["silence"]
    assert np.isfinite(metrics["log_likelihood"]).all()
    assert "5 skipped" in capsys.readouterr().err


@pytest.mark.parametrize("cause", ["none has that label", "all 16 were skipped", "too short"])
def test_a_gender_without_usable_audio_stops_the_run(corpus, tmp_path, capsys, cause):
    for path in list(corpus.glob("male/*/*")):
        path.write_text("not audio")
        if cause == "too short":
            soundfile.write(path, np.zeros(100), 16000)
        elif cause.startswith("none"):
            path.unlink()
    assert run_train_command("detector=none", f"data.path={corpus}", f"hydra.run.dir={tmp_path / 'run'}") == 1
    assert re.search(f"no usable male recording.*{cause}", capsys.readouterr().err)
    assert not (tmp_path / "run" / MODEL).exists()


@pytest.mark.parametrize(
    "name", ["été a=b, [1] (2) {3}", 'it\'s "x" ${HOME} \\${y} #*?:\\', "007", os.fsdecode(b"caf\xe9")]
)
def test_path_settings_accept_any_file_name(train, run, corpus, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    corpus.rename(name)
    shutil.copy(run / MODEL, f"1{name}")
    overrides = [
        f"data.path={name}",
        f"model.init=1{name}",
        f"detector=1{name}",
        f"cache.dir=2{name}",
        "model.passes=1",
    ]
    escaped = re.sub(r"(\\*)\$", r"\1\1\\$", name)  # Hydra's directories are patterns, as in ${now:%F}
    train(f"3{escaped}", *overrides)
    model = Path(f"3{name}", MODEL)
    before = model.read_bytes()
    model.unlink()
    assert run_train_command(f"resume=3{name}") == 0
    assert model.read_bytes() == before
    assert {path.name for path in tmp_path.iterdir()} == {name, *(f"{n}{name}" for n in (1, 2, 3))}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.state=3", "did you mean model.states?"),
        ("+model.mixture=3", "did you mean model.mixtures?"),
        ("states=3", "did you mean model.states?"),
        ("model=hybird", "did you mean hybrid?"),
        ("gender=male", "not a setting of this model"),
        ("experiment=tran_sharma", "needs data.path="),
        ("model.states=257", "from 1 to 256"),
        ("model.states=[1,2]", "must be an integer"),
        ("model.states=1,2", "--multirun"),
        ("model.states=256 model.mixtures=4096", "exceeds the limit"),
        ("model.covariance=ful", "diagonal, full"),
        ("model.training=mle", "em, mmi"),
        ("model.init=absent", "no such model file"),
        ("features.window_ms=1e9", "from 1 to 200"),
        ("overwrite=no", "true or false"),
        ("data.where=3", "group of settings"),
        ("data.path=", "needs a path"),
        ("model=ica_classifier features=mfcc", "needs features=segments"),
        ("features.cepstra=26", "less than channels=26"),
        ("~seed", "cannot be removed"),
        ("trainer.devices=100000", "at most"),
        ("trainer.accelerator=mps", "auto, cpu, cuda"),
        ("resume=absent", "no run was started"),
    ],
)
def test_invalid_setting_is_reported_and_writes_nothing(run, tmp_path, capsys, override, message):
    data = [] if "experiment" in override else ["detector=none", f"data.path={run / 'demo'}"]
    with mock.patch("torch.multiprocessing.spawn", side_effect=AssertionError):
        assert run_train_command(f"hydra.run.dir={tmp_path}", *data, *override.split()) == 1
    stderr = capsys.readouterr().err
    assert stderr.startswith("gender-torch: ")
    assert message in stderr
    assert list(tmp_path.iterdir()) == []


def test_excluded_speakers_are_not_trained_on(train, run, tmp_path, capsys):
    settings = [f"data.path={run / 'demo'}", "detector=none", "data.dev_fraction=0", "data.test_fraction=0"]
    train(tmp_path, *settings, "model.passes=1", "data.per_speaker=1", "data.speakers=4", "data.without=[f01,m01,m02]")
    assert read_metrics(tmp_path)["split_counts"] == {"train": 5, "dev": 0, "test": 0}
    with pytest.raises(AssertionError):
        train(tmp_path / "other", *settings, "data.without=f1")
    assert "has no speaker f1" in capsys.readouterr().err


def test_excluded_speaker_may_already_be_filtered_out(train, run, tmp_path):
    overrides = [f"data.path={run / 'demo'}", "detector=none", "model=f0", "data.test_fraction=0"]
    train(tmp_path, *overrides, "data.where.speaker=[f01,f02,m01]", "data.without=[f02,m07]")
    assert read_metrics(tmp_path)["split_counts"]["train"] == 16


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_bars_appear_only_on_a_terminal(train, small_overrides, tmp_path, capsys, monkeypatch, is_terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setattr("gender_torch.training.stage.LOG_INTERVAL_SECONDS", 0)
    train(tmp_path, *small_overrides, "model=f0", "model.tolerance=0")
    stderr = capsys.readouterr().err
    assert ("\r" in stderr, "%|" in stderr, "em: pass 1 of 3" in stderr) == (is_terminal, is_terminal, not is_terminal)


@pytest.mark.parametrize(
    "overrides",
    [
        "model=chmm features=lpcc model.training=mmi model.mmi.steps=2",
        "model=ica_classifier features.size=8 model.steps=1",
    ],
)
def test_zero_padding_does_not_change_the_model(train, run, tmp_path, overrides):
    models = []
    for padding in (0, 8000):
        for label in LABELS:
            (directory := tmp_path / f"corpus{padding}" / label).mkdir(parents=True)
            for path in run.glob(f"demo/{label[0]}0[12]/aia.wav"):
                samples = soundfile.read(path, dtype="int16")[0]
                soundfile.write(directory / f"{path.parent.name}.wav", np.pad(samples, padding), 16000)
        settings = [f"data.path={directory.parent}", "detector=none", "data.test_fraction=0", *overrides.split()]
        train(tmp_path / str(padding), *settings, "features.sample_rate=16000")
        models.append(gender_torch.load(tmp_path / str(padding), "cpu").classifier)
    torch.testing.assert_close(models[1].state_dict(), models[0].state_dict(), rtol=0, atol=0)
    assert models[1].calibration.scale == pytest.approx(models[0].calibration.scale, rel=0.1)


@pytest.mark.parametrize(
    ("line", "expected"),
    [("gender-torch tr", "train"), ("gender-torch train model=hy", "model=hybrid"), ("gender-torch predict mo", "")],
)
def test_shell_completion_suggests_commands_and_train_overrides(capsys, monkeypatch, line, expected):
    monkeypatch.setattr(sys, "argv", ["__main__.py"])
    assert "hydra_bash_completion gender-torch" in run_command(capsys, "-sc", "install=bash")[1]
    monkeypatch.setenv("COMP_LINE", line)
    status, stdout, _ = run_command(capsys, "-sc", "query=bash")
    assert (status, stdout.strip()) == (0, expected)
