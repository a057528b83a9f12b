import json

import numpy as np
import pytest
import soundfile
import torch

import gender_torch
from gender_torch import audio
from gender_torch.corpora import read_corpus
from gender_torch.errors import InputError
from gender_torch.models import serialization
from gender_torch.training.config import DetectorTrainerConfig
from gender_torch.training.silero import SileroDetector
from gender_torch.training.trainers.detector import list_detector_files
from tests.support.commands import run_train_command

SAMPLE_RATE = 16000
TIME = np.arange(4 * SAMPLE_RATE) / SAMPLE_RATE
SMALL_MODEL_OVERRIDES = ["model.network.channels=[4,4,4]", "model.network.width=16", "model.batch=16"]


@pytest.fixture(scope="module")
def packaged():
    return gender_torch.load(device="cpu")


@pytest.fixture(scope="module")
def voices(shared):
    """Training speakers: these tests are of behaviour, not accuracy."""
    rows = [u for u in read_corpus(shared / "speech/speech.csv").utterances if u.split == "train"][::97]
    return [(audio.read(u.path, SAMPLE_RATE).samples, u.gender) for u in rows]


def generate_noise(slope, seed=0):
    spectrum = np.fft.rfft(np.random.default_rng(seed).normal(size=len(TIME)))
    return np.fft.irfft(spectrum * np.arange(1.0, len(spectrum) + 1) ** -slope)


def generate_tones(*hertz):
    return sum(np.sin(2 * np.pi * frequency * TIME) for frequency in hertz) / len(hertz)


NOT_SPEECH = {
    "silence": 0 * TIME,
    "direct current": 0 * TIME + 0.3,
    "white noise": generate_noise(0),
    "pink noise": generate_noise(0.5),
    "brown noise": generate_noise(1),
    "noise in bursts": generate_noise(0.3) * (TIME % 1 < 0.4),
    "hum": generate_tones(*range(50, 1000, 50)) + 0.01 * generate_noise(0),
    "buzz at a man's pitch": TIME * 120 % 1 - 0.5,
    "buzz at a woman's pitch": np.sign(generate_tones(220)),
    "tone": generate_tones(440),
    "busy signal": generate_tones(480, 620) * (TIME % 1 < 0.5),
    "dialling": generate_tones(697, 1336) * (TIME % 0.3 < 0.15),
    "sweep": np.sin(2 * np.pi * 100 * 2**TIME / np.log(2)),
    "clicks": 1.0 * (np.arange(len(TIME)) % 5000 == 0),
}


@pytest.mark.parametrize("name", NOT_SPEECH)
@pytest.mark.parametrize("gain", [0.5, 1e-3])
def test_what_is_not_speech_gets_no_gender(packaged, name, gain):
    prediction = packaged.predict(gain * NOT_SPEECH[name], SAMPLE_RATE)
    assert (prediction.label, prediction.p_female) == ("no_speech", None)


def test_gain_and_long_silences_cause_no_error(packaged, voices):
    for clip, gender in voices:
        expected = packaged.predict(clip, SAMPLE_RATE)
        assert packaged.predict(1e-3 * clip, SAMPLE_RATE).p_female == pytest.approx(expected.p_female, abs=1e-3)
        padded = np.pad(clip, (100 * SAMPLE_RATE + 123, 30 * SAMPLE_RATE))
        assert packaged.predict(padded, SAMPLE_RATE).p_female == pytest.approx(expected.p_female, abs=1e-3)
        noisy = padded + 1e-4 * np.resize(generate_noise(0), len(padded))
        assert packaged.predict(noisy, SAMPLE_RATE).label == gender


def test_a_single_quiet_word_is_speech(packaged, voices):
    for clip, _ in voices:
        loudest = int(np.convolve(clip[::8] ** 2, np.ones(SAMPLE_RATE // 20), "valid").argmax()) * 8
        word = 0.003 * clip[loudest:][: SAMPLE_RATE * 2 // 5] / np.abs(clip).max()
        assert (
            packaged.predict(
                np.pad(word, (SAMPLE_RATE, 3 * SAMPLE_RATE - len(word))) + 3e-5 * generate_noise(0), SAMPLE_RATE
            ).p_female
            is not None
        )


def test_two_voices_without_a_pause_are_two_turns(packaged, voices):
    female, male = (max((clip for clip, gender in voices if gender == label), key=len) for label in ("female", "male"))
    turns = packaged.segment(
        np.concatenate([female[SAMPLE_RATE : 3 * SAMPLE_RATE], male[SAMPLE_RATE : 6 * SAMPLE_RATE]]), SAMPLE_RATE
    )
    assert [turn.label for turn in turns] == ["female", "male"]
    assert turns[0].end == pytest.approx(2, abs=0.5)


def test_the_packaged_model_is_small():
    assert serialization.PACKAGED_MODEL_PATH.stat().st_size < 5e6


def test_training_learns_the_labels_and_a_detector(train, run, tmp_path):
    (tmp_path / "music").mkdir()
    soundfile.write(tmp_path / "music/chord.wav", generate_tones(262, 330, 392), SAMPLE_RATE)
    settings = [
        f"data.path={run / 'demo'}",
        "data.where.split=''",
        "data.without=[]",
        "data.test_fraction=0.3",
        "model.steps=400",  # so small a network spends its first hundred on a plateau
        *SMALL_MODEL_OVERRIDES,
    ]
    settings += ["features.sample_rate=8000", "features.bands=96", "detector.network.width=16"]
    settings += ["detector.steps=150", f"detector.music={tmp_path / 'music'}"]
    model = gender_torch.load(run_directory := train(tmp_path / "run", "experiment=packaged", *settings))
    assert json.loads((run_directory / "metrics.json").read_text())["error"] < 0.2
    assert model.predict(generate_noise(0), SAMPLE_RATE).label == "no_speech"


def test_adapting_moves_the_model_towards_the_new_labels_and_keeps_its_detector(train, packaged, voices, tmp_path):
    for number, (clip, gender) in enumerate(voices):
        (tmp_path / "corpus" / (other := {"female": "male", "male": "female"}[gender])).mkdir(
            parents=True, exist_ok=True
        )
        soundfile.write(tmp_path / "corpus" / other / f"{number}.wav", clip, SAMPLE_RATE)
    settings = [f"data.path={tmp_path / 'corpus'}", "model.steps=150", "model.batch=16", "data.test_fraction=0"]
    adapted = gender_torch.load(train(tmp_path / "run", "model=hybrid", "model.init=packaged", *settings), "cpu")

    @torch.no_grad()
    def compute_margin(model):
        scores = [
            model(torch.from_numpy(audio.resample(clip, SAMPLE_RATE, 8000))[None], None, 8000)[0] for clip, _ in voices
        ]
        return sum(
            (s[0] - s[1]) * (1 if gender == "female" else -1) for s, (_, gender) in zip(scores, voices, strict=True)
        )

    assert compute_margin(adapted) < 0.5 * compute_margin(packaged)
    torch.testing.assert_close(
        adapted.classifier.detector.state_dict(), packaged.classifier.detector.state_dict(), rtol=0, atol=0
    )


@pytest.mark.parametrize("cells", [("0.01", "0.99"), ("0.01", "high")])
def test_soft_labels_replace_the_genders_as_targets(run, tmp_path, capsys, cells):
    utterances = read_corpus(run / "demo").utterances
    rows = [f"{u.path},{u.gender},{u.speaker},{cells[u.gender == 'male']}\n" for u in utterances]
    (tmp_path / "soft.csv").write_text("path,gender,speaker,teacher\n" + "".join(rows))
    settings = ["model=hybrid", "model.init=packaged", "model.soft_labels=teacher", "model.natural_fraction=1"]
    settings += ["model.flipped_fraction=0", "model.steps=40", "model.batch=8", "model.rate=0.05"]
    status = run_train_command(f"data.path={tmp_path / 'soft.csv'}", f"hydra.run.dir={tmp_path / 'run'}", *settings)
    if "high" in cells:
        assert status == 1 and "must be a number from 0 to 1, got 'high'" in capsys.readouterr().err
    else:  # the teacher contradicts every gender
        assert json.loads((tmp_path / "run/metrics.json").read_text())["error"] > 0.8
        (tmp_path / "soft.csv").write_text((tmp_path / "soft.csv").read_text().replace(",0.01", ",0.02"))
        assert run_train_command(f"resume={tmp_path / 'run'}") == 1
        assert "the checksum of model.soft_labels" in capsys.readouterr().err


def test_no_detector_is_saved_untrained(train, run, tmp_path):
    settings = [f"data.path={run / 'demo'}", "data.where.split=''", "detector.music=null", "detector.steps=0"]
    run_directory = train(tmp_path, "experiment=packaged", *settings, "model.steps=1", "model.reuse=1")
    assert gender_torch.load(run_directory).classifier.detector is None
    assert "detector_removed" not in (run_directory / "metrics.json").read_text().lower()


def test_a_teacher_that_is_not_silero_is_rejected():
    with pytest.raises(InputError, match=r"detector\.teacher=.*not silero"):
        SileroDetector(str(serialization.PACKAGED_MODEL_PATH))


def test_music_directory_without_audio_is_rejected(tmp_path):
    with pytest.raises(InputError, match="not a directory of audio files"):
        list_detector_files(DetectorTrainerConfig(str(tmp_path)))
