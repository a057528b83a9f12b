"""Digital silence has no effect on the training or the scores of a new model."""

import numpy as np
import pytest
import soundfile
import torch

import gender_torch
from gender_torch import audio
from gender_torch.features.silence import find_signal_spans, join_spans, locate_frames
from gender_torch.inference.recognizer import Recognizer
from gender_torch.models.config import ClassifierConfig
from gender_torch.models.factory import FEATURE_CLASSES, build_classifier
from gender_torch.models.serialization import compute_model_checksum, load_classifier
from tests.support.paths import FORMAT_1_DIRECTORY

WORD_PATHS = sorted((FORMAT_1_DIRECTORY.parent / "htk/wav").glob("*male_*.wav"))


@pytest.mark.parametrize("max_signal_length", [300, 30_000])
@pytest.mark.parametrize("seed", range(20))
def test_spans_exclude_exactly_the_long_runs_and_the_outer_zeros(seed, max_signal_length):
    generator = np.random.default_rng(seed)
    parts, is_signal = [np.zeros(generator.integers(200))], []
    is_signal += [False] * len(parts[0])
    for run_length in generator.choice([0, 40, 79, 80, 81, 500], 6):
        signal = generator.permutation(np.linspace(0.1, 1, generator.integers(2, max_signal_length)))
        parts += [signal, np.full(run_length, generator.choice([0, 2**-12]))]
        is_signal += [True] * len(signal) + [run_length < 80] * run_length
    samples, is_signal = np.concatenate([*parts, [-1, 0, 0]]), np.array([*is_signal, True, False, False])
    spans = find_signal_spans(samples, 80)
    np.testing.assert_array_equal(join_spans(samples, spans), samples[is_signal])
    np.testing.assert_array_equal(join_spans(samples.copy(), spans, in_place=True), samples[is_signal])
    window, hop = 25, 10
    frame_indices = locate_frames(spans, (is_signal.sum() - window) // hop + 1, window, hop)
    centers = np.flatnonzero(is_signal)[np.arange(len(frame_indices)) * hop + window // 2]
    np.testing.assert_array_equal(frame_indices, (centers - window // 2) // hop)
    assert frame_indices[-1] <= (len(samples) - window) // hop


@pytest.mark.parametrize("has_detector", [False, True])
@pytest.mark.parametrize("feature_type", FEATURE_CLASSES)
def test_padding_does_not_change_scores(feature_type, has_detector):
    settings = {"labels": ["female", "male"], "features": {"type": feature_type}, "model": {"type": "chmm"}}
    classifier = build_classifier(ClassifierConfig.from_dict(settings))
    classifier.set_detector(load_classifier().detector if has_detector else None)
    model, rate = Recognizer(classifier.eval()), classifier.sample_rate
    with torch.no_grad():
        classifier.hmms[0].emission.means.add_(0.1)
    clip = audio.read(WORD_PATHS[0], rate).samples
    padded_clip = np.pad(clip, (2 * rate + 37, 3 * rate + 11))
    plain, padded, silent, short = model.run_inference([clip, padded_clip, np.zeros(rate), np.eye(1, rate, 9)], rate)
    assert padded.scores.frame_counts.sum() == plain.scores.frame_counts.sum() > 0
    assert padded.scores.log_scores.sum(0) == pytest.approx(plain.scores.log_scores.sum(0), rel=1e-4)
    assert [turn.label for turn in padded.turns] == ["no_speech", plain.prediction.label, "no_speech"]
    assert 1.9 <= padded.turns[1].start < padded.turns[1].end <= 2.1 + len(clip) / rate
    assert silent.prediction.label == short.prediction.label == "no_speech"
    assert model.predict(np.zeros(rate), rate).label == "no_speech"
    torch.testing.assert_close(*(classifier(torch.from_numpy(samples)[None]) for samples in (clip, padded_clip)))


@pytest.mark.parametrize(("subtype", "file_rate"), [("PCM_16", 44100), ("FLOAT", 22050), ("ALAW", 8000)])
def test_padding_is_found_after_decoding_and_resampling(run, tmp_path, subtype, file_rate):
    model, clip = gender_torch.load(run, "cpu"), audio.read(WORD_PATHS[0], file_rate).samples
    soundfile.write(tmp_path / "padded.wav", np.pad(clip, 2 * file_rate), file_rate, subtype)
    (result,) = model.run_inference([tmp_path / "padded.wav"])
    seconds = result.scores.frame_counts.sum() / model.classifier.features.frame_rate
    assert seconds == pytest.approx(len(clip) / file_rate, abs=0.05)


@pytest.mark.parametrize(
    "overrides",
    [["model.passes=2"], ["model=hybrid", "model.steps=2", "features.sample_rate=8000"]],
    ids=["chmm", "hybrid"],
)
def test_padding_does_not_change_training(train, tmp_path, overrides):
    checksums = []
    for padding in (0, 8037):
        for path in WORD_PATHS[::2]:
            directory = tmp_path / f"corpus{padding}" / ("female" if "female" in path.name else "male")
            directory.mkdir(parents=True, exist_ok=True)
            soundfile.write(directory / path.name, np.pad(audio.read(path, 8000).samples, padding), 8000)
        run = train(tmp_path / f"run{padding}", f"data.path={directory.parent}", *overrides, "detector=none")
        classifier = load_classifier(run)
        classifier.calibration = load_classifier().calibration  # its excerpts are aligned to the file's time steps
        checksums.append(compute_model_checksum(classifier))
    assert checksums[0] == checksums[1]


def test_model_adapted_from_format_1_ignores_silence(train, run, tmp_path):
    overrides = [
        f"data.path={run / 'demo'}",
        "data.per_speaker=2",
        f"model.init={FORMAT_1_DIRECTORY}",
        "model.passes=1",
    ]
    initial, adapted = load_classifier(FORMAT_1_DIRECTORY), load_classifier(train(tmp_path, *overrides))
    assert (initial.features.min_silence_ms, adapted.features.min_silence_ms) == (None, 10)


@pytest.mark.parametrize("model_type", ["chmm", "hybrid"])
def test_silent_clip_does_not_affect_its_batch(model_type):
    settings = {"labels": ["female", "male"], "features": {"type": "mel"}, "model": {"type": model_type}}
    classifier = build_classifier(ClassifierConfig.from_dict(settings))
    clip = torch.from_numpy(audio.read(WORD_PATHS[0], classifier.sample_rate).samples)
    scores = classifier(torch.stack([0 * clip, clip]))
    torch.testing.assert_close(scores[1:], classifier(clip[None]))
    assert scores[0, 0] == scores[0, 1]
    assert Recognizer(classifier).predict(0 * clip, classifier.sample_rate).label == "no_speech"
