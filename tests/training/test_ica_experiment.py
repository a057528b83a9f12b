import csv
import io
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import gender_torch
from gender_torch import audio
from gender_torch.errors import InputError
from gender_torch.models import serialization
from gender_torch.reports import canvas
from gender_torch.train import main
from gender_torch.training.trainers import ica as ica_trainer
from tests.support.commands import read_metrics
from tests.support.ica import synthesize_resonance, write_audio

SMALL_SETTINGS = {"size": 16, "steps": 200, "block": 300}
SMALL_OVERRIDES = [f"model.{name}={value}" for name, value in SMALL_SETTINGS.items()]
MARKUP_FILE_NAME = "a|b*<i>.wav"


@pytest.fixture(scope="module")
def run_directory(train, tmp_path_factory):
    corpus = tmp_path_factory.mktemp("corpus")
    for name, samples in {
        "a": synthesize_resonance(0),
        "b": synthesize_resonance(1),
        "c": synthesize_resonance(2),
        "mute": np.zeros(8000),
    }.items():
        write_audio(corpus / f"{name}.wav", samples)
    (corpus / MARKUP_FILE_NAME).write_text("not audio")
    rows = [
        "a.wav,M,a,train",
        "mute.wav,M,a,train",
        f"{MARKUP_FILE_NAME},M,a,train",
        "b.wav,F,b,train",
        "c.wav,M,c,test",
    ]
    (corpus / "<b>.csv").write_text("\n".join(["path,gender,speaker,split", *rows]))
    return train(tmp_path_factory.mktemp("run"), "model=ica", f"data.path={corpus}/<b>.csv", *SMALL_OVERRIDES)


def test_the_saved_basis_inverts_the_saved_filters(run_directory):
    models = gender_torch.load(run_directory, "cpu")
    assert list(models) == ["female", "male"]
    for gender in ("female", "male"):
        product = models[gender].filters.detach().numpy() @ np.load(run_directory / f"basis_{gender}.npy")
        np.testing.assert_allclose(product, np.eye(16), atol=1e-4)


def test_ica_likelihood_exceeds_pca_on_training_and_held_out_audio(run_directory):
    metrics = read_metrics(run_directory)
    ica, pca = metrics["male"]["ica"], metrics["male"]["pca"]
    assert ica["log_likelihood"] > pca["log_likelihood"] + 0.1
    assert ica["held_out_log_likelihood"] > pca["held_out_log_likelihood"] + 0.1
    assert ica["held_out_log_likelihood"] != ica["log_likelihood"]
    assert metrics["female"]["ica"]["held_out_log_likelihood"] is None
    assert metrics["male"]["fourier"]["time_span_ms"] == pytest.approx(2, abs=0.15)


def test_report_lists_skipped_files_as_text_and_its_figures_exist(run_directory):
    report = (run_directory / "report.md").read_text()
    skipped = report.partition("## Skipped")[2]
    assert r"a\|b\*\<i\>.wav" in skipped and "mute.wav" in skipped and "digital silence" in skipped
    assert r"\<b\>.csv" in report and "synthetic" not in report
    for name in ("bases.png", "tilings.png", "ellipses.png"):
        assert f"({name})" in report and (run_directory / name).read_bytes().startswith(b"\x89PNG")


def test_tensorboard_has_a_snapshot_of_each_epoch(run_directory):
    events = EventAccumulator(str(run_directory), {"images": 0}).Reload()
    for gender in ("female", "male"):
        for tag in ("basis", "spectra", "ellipses"):
            images = events.Images(f"{gender}/{tag}")
            assert (images[0].step, images[-1].step) == (0, 200)
            assert len({image.encoded_image_string for image in images}) == ica_trainer.EPOCH_COUNT + 1
        assert f"{gender}/rebuilt_from_2_of_16" in events.Tags()["audio"]
        assert f"{gender}/exponents" in events.Tags()["histograms"]
    pixels = np.asarray(
        Image.open(io.BytesIO(events.Images("both_genders/bases")[0].encoded_image_string)).convert("RGB")
    )
    left, right = (half.mean((0, 1)) for half in np.array_split(pixels, 2, 1))
    assert left[0] > left[2] and right[0] < right[2]  # orange, then blue


@pytest.mark.parametrize("max_segment_count", [ica_trainer.MAX_POOL_SEGMENT_COUNT, 8192], ids=["all", "sampled"])
def test_resumed_run_continues_from_its_epoch_and_checkpoints_the_final_basis(
    train, tmp_path, monkeypatch, max_segment_count
):
    monkeypatch.setattr(ica_trainer, "MAX_POOL_SEGMENT_COUNT", max_segment_count)
    write_audio(tmp_path / "male/a.wav", synthesize_resonance(0))
    overrides = ["model=ica", "gender=male", f"data.path={tmp_path}", *SMALL_OVERRIDES]
    logged_steps, failing_steps = [], []

    def log_snapshot(stage, step):
        if step in failing_steps:
            raise RuntimeError("simulated crash")
        logged_steps.append(step)

    monkeypatch.setattr(ica_trainer.ICAStage, "log_snapshot", log_snapshot)
    expected = serialization.load_model(train(tmp_path / "uninterrupted", *overrides))
    failing_steps.append(112)
    with pytest.raises(RuntimeError, match="simulated crash"):
        train(tmp_path / "run", *overrides)
    failing_steps.clear(), logged_steps.clear()
    for _ in range(2):  # the second run has no remaining steps, and must not refit the priors again
        resumed = serialization.load_model(train(tmp_path / "run", f"resume={tmp_path / 'run'}"))
        torch.testing.assert_close(resumed.state_dict(), expected.state_dict(), atol=0, rtol=0)
    assert logged_steps == [112, 153, 200]
    checkpoint = torch.load(tmp_path / "run/checkpoints/last.ckpt")["state_dict"]
    for name, value in expected.bases[0].state_dict().items():
        assert torch.equal(checkpoint[f"model.{name}"], value)


def test_outputs_of_the_demo_corpus_carry_the_synthetic_warning(train, tmp_path, capsys, monkeypatch):
    captions = {}

    def record_caption(figure, path):
        captions[path.name] = " ".join(text.get_text() for text in figure.texts)
        return canvas.save_figure(figure, path)

    monkeypatch.setattr("gender_torch.reports.bases_figures.save_figure", record_caption)
    train(tmp_path, "model=ica", "gender=male", *SMALL_OVERRIDES)
    stderr = capsys.readouterr().err
    for text in (stderr, (tmp_path / "report.md").read_text(), captions["bases.png"], captions["ellipses.png"]):
        assert "synthetic" in text and "data.path=" in text
    assert list(read_metrics(tmp_path)) == ["male"] and not (tmp_path / "basis_female.npy").exists()


def test_unconverged_basis_is_reported(train, tmp_path, capsys):
    write_audio(tmp_path / "male/a.wav", synthesize_resonance(0))
    directory = train(
        tmp_path / "run", "model=ica", "gender=male", f"data.path={tmp_path}", *SMALL_OVERRIDES[:1], "model.steps=1"
    )
    assert read_metrics(directory)["male"]["ica"]["converged"] is False
    assert "model.steps" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("layout", "held_out"),
    [
        ("TRAIN/DR1/{}", "2 recordings, 2 of them by other speakers"),  # the SX sentences of TEST
        ("dr1-{}", "12 recordings, 5 of them by other speakers"),  # those that were not trained on
    ],
    ids=["LDC", "sample"],
)
def test_lee_jang_takes_the_first_training_speakers_and_sentences(train, tmp_path, monkeypatch, layout, held_out):
    directories = [tmp_path / "timit" / layout.format(f"MBB{letter}0") for letter in "ABCDEFGH"]
    sentences = ["SA1", "SI1", "SX1", "SX2", "SX3", "SX4", "SX5"]
    paths = [directory / f"{sentence}.WAV" for directory in directories for sentence in sentences]
    if "TRAIN" in layout:
        paths += [tmp_path / "timit/TEST/DR1/MAAA0" / f"{sentence}.WAV" for sentence in sentences[:4]]
    for seed, path in enumerate(paths):
        write_audio(path, synthesize_resonance(seed)[:800])
    decoded_paths, read = [], audio.read
    monkeypatch.setattr(audio, "read", lambda path, *args, **kwargs: decoded_paths.append(path) or read(path, *args))
    run = train(
        tmp_path / "run", "experiment=lee_jang", "gender=male", f"data.path={tmp_path / 'timit'}", *SMALL_OVERRIDES
    )
    assert sorted(decoded_paths[:28]) == [
        str(directory / f"SX{n}.WAV") for directory in directories[:7] for n in (1, 2, 3, 4)
    ]
    assert len(set(decoded_paths)) == len(decoded_paths)
    assert f"28 recordings of 7 speakers. Held out: {held_out}" in (run / "report.md").read_text()
    assert read_metrics(run)["male"]["ica"]["held_out_log_likelihood"] is not None


def test_telephone_audio_gives_a_finite_basis(train, tmp_path):
    spectrum, hertz = np.fft.rfft(synthesize_resonance(0, 4)[:32_000]), np.fft.rfftfreq(32_000, 1 / 8000)
    write_audio(tmp_path / "male/a.wav", np.fft.irfft(spectrum * ((hertz > 300) & (hertz < 3400))), "ULAW")
    directory = train(tmp_path / "run", "model=ica", "gender=male", f"data.path={tmp_path}", "model.steps=200")
    assert np.linalg.matrix_rank(np.load(directory / "basis_male.npy")) == 64


@pytest.mark.parametrize(
    ("samples", "overrides", "cause"),
    [
        (synthesize_resonance(0)[:2000], [], "male: too little audio"),
        (np.zeros(80_000), [], "a.wav: digital silence"),
        (np.sin(0.3 * np.arange(16_000)), [], "rank-deficient: they span 2 of 64"),
        (synthesize_resonance(0), ["gender=both"], "no female speaker"),
        (synthesize_resonance(0), ["gender=men"], "gender=men"),
        (synthesize_resonance(0), ["model.size=100000"], "size=100000"),
        (synthesize_resonance(0), ["model.size=[8,8]"], "size=[8, 8]"),
        (synthesize_resonance(0), ["model.sample_rate=null"], "sample_rate=None"),
        (synthesize_resonance(0), ["model.steps=2.5"], "steps=2.5"),
        (synthesize_resonance(0), ["model.prior=cauchy"], "prior=cauchy"),
        (synthesize_resonance(0), ["model.rate=1"], "diverged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_ends_with_the_cause_and_no_basis(tmp_path, capsys, monkeypatch, samples, overrides, cause):
    write_audio(tmp_path / "male/a.wav", samples)
    monkeypatch.setattr(sys, "argv", ["train"])
    directory = tmp_path / "run"
    assert main(["model=ica", "gender=male", f"data.path={tmp_path}", f"hydra.run.dir={directory}", *overrides]) == 1
    assert cause in capsys.readouterr().err
    assert not [*directory.glob("*.npy"), *directory.glob("*.safetensors")]
    assert cause == "diverged" or not directory.exists()


def test_bases_and_recognizers_are_not_loaded_as_each_other(run_directory):
    with pytest.raises(InputError, match="ica_classifier"):
        serialization.load_classifier(run_directory)
    with pytest.raises(InputError, match="model=ica"):
        gender_torch.load_bases(serialization.PACKAGED_MODEL_PATH)


@pytest.mark.parametrize(
    "overrides", [["model=ica_classifier", "model.steps=200"], ["model=chmm", "features=ica"]], ids=lambda o: o[-1]
)
def test_ica_recognizer_predictions_survive_serialization(train, tmp_path, overrides):
    train(tmp_path, *overrides, "features.size=16", "detector=none")
    with open(tmp_path / "predictions.csv") as file:
        rows = list(csv.DictReader(file))
    model = gender_torch.load(tmp_path)
    predictions = model.predict([row["path"] for row in rows])
    assert [prediction.label for prediction in predictions] == [row["label"] for row in rows]
    assert [prediction.p_female for prediction in predictions] == pytest.approx(
        [float(row["p_female"]) for row in rows], abs=1e-3
    )
    assert {prediction.label for prediction in predictions} == {"female", "male"}
    learned = [value for name, value in model.state_dict().items() if name.endswith("filters")]
    assert learned and not any(torch.equal(value.cpu(), torch.eye(16)) for value in learned)


def test_male_functions_of_real_speech_are_shorter_than_female(train, shared, tmp_path):
    corpus = shared / "speech" / "speech.csv"
    train(tmp_path, "model=ica", f"data.path={corpus}", "+data.where.split=train", "data.per_speaker=1")
    female, male = (read_metrics(tmp_path)[gender]["ica"] for gender in ("female", "male"))
    assert male["time_span_ms"] < 5 < female["time_span_ms"]
    assert male["converged"] and female["converged"]
