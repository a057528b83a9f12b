"""Classifiers with more than two classes, and with constants other than the defaults."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import gender_torch
from gender_torch.errors import InputError
from gender_torch.features.config import MFCCConfig
from gender_torch.hmm import HMM, GaussianMixture
from gender_torch.inference.recognizer import Recognizer
from gender_torch.models import classifier as classifier_module
from gender_torch.models.config import ClassifierConfig, GaussianHMMConfig, SegmentationConfig
from gender_torch.models.factory import build_classifier
from gender_torch.models.serialization import save_model
from gender_torch.tensors.device import CPU_POLICY
from tests.support.devices import build_kind_classifier

SAMPLE_RATE = 8000
FREQUENCIES = {"train": 300, "a.b": 900, "child": 2000}  # neither of the first two is a valid module name
CONFIG = ClassifierConfig(tuple(FREQUENCIES), MFCCConfig(SAMPLE_RATE, cepstra=4), GaussianHMMConfig(2, 1))


def generate_noisy_tone(label, seed=0):
    tone = torch.sin(2 * torch.pi * FREQUENCIES[label] * torch.arange(2 * SAMPLE_RATE) / SAMPLE_RATE)
    return 0.3 * tone + 0.05 * torch.randn(len(tone), generator=torch.Generator().manual_seed(seed))


def fit_classifier(config):
    classifier = build_classifier(config)
    for label, hmm in zip(classifier.labels, classifier.hmms, strict=True):
        hmm.fit(classifier.features.packed([generate_noisy_tone(label)]).values, passes=2)
    return classifier


@torch.no_grad()
def test_frame_scores_sum_to_the_sequence_scores():
    classifier, clips = fit_classifier(CONFIG), [generate_noisy_tone(label, seed=1) for label in FREQUENCIES]
    scores, frame_scores = classifier(torch.stack(clips)), classifier.score_frames(clips)
    assert scores.argmax(1).tolist() == [0, 1, 2]
    sums = frame_scores.log_scores.view(3, -1, 3).sum(1)
    torch.testing.assert_close(sums, scores - scores[:, -1:], rtol=1e-4, atol=0.1, check_dtype=False)


def test_saved_model_predicts_and_segments_with_stored_labels(tmp_path):
    save_model(fit_classifier(CONFIG), tmp_path / "model.safetensors")
    model, clips = gender_torch.load(tmp_path, "cpu"), [generate_noisy_tone(label, seed=1) for label in FREQUENCIES]
    predictions = model.predict(clips, SAMPLE_RATE)
    assert [row.label for row in predictions] == list(FREQUENCIES)
    assert min(row.probability for row in predictions) > 1 / len(FREQUENCIES)
    turns = model.segment(torch.cat(clips), SAMPLE_RATE)
    assert [turn.label for turn in turns] == list(FREQUENCIES)
    np.testing.assert_allclose([turn.end for turn in turns], [2, 4, 6], atol=0.11)


def test_constants_are_stored_and_applied(tmp_path):
    features = replace(CONFIG.features, lifter=11)
    config = replace(CONFIG, features=features, segmentation=SegmentationConfig(switch_penalty_nats=1e5))
    save_model(classifier := fit_classifier(config), tmp_path / "model.safetensors")
    model, samples = gender_torch.load(tmp_path, "cpu"), torch.cat([*map(generate_noisy_tone, FREQUENCIES)])
    assert model.classifier.config == config
    (turn,) = model.segment(samples, SAMPLE_RATE)
    assert [turn] == Recognizer(classifier).segment(samples, SAMPLE_RATE)


@pytest.mark.parametrize("labels", [("a",), ("a", "a")])
def test_labels_must_be_distinct(labels):
    with pytest.raises(InputError, match="labels="):
        build_classifier(replace(CONFIG, labels=labels))


@torch.inference_mode()
def test_the_detector_decodes_its_kinds_before_frames_are_scored():
    classifier = build_kind_classifier()
    classifier.detector.network.head.bias[0] = 20  # speech, wherever the level allows
    scores = classifier.score_frames([torch.cat([generate_noisy_tone("child"), 1e-5 * generate_noisy_tone("a.b")] * 2)])
    assert scores.kind_probabilities.unique().tolist() == [0, 1]
    assert scores.is_speech.equal(scores.kind_probabilities[:, 0] == 1) and not scores.is_speech.all()
    assert scores.log_scores[:, 0].ne(0).equal(scores.is_speech)


def test_a_thousand_classes_are_scored_by_one_lattice_call_for_each_small_batch(monkeypatch):
    classifier = build_classifier(replace(CONFIG, labels=tuple(map(str, range(1000))), model=GaussianHMMConfig(5, 1)))
    clips = [generate_noisy_tone(label, seed) for seed in range(2) for label in FREQUENCIES]
    with torch.no_grad():
        values, _ = classifier.features.packed(clips[-1:])
        expected = torch.stack([hmm.viterbi(values)[0] for hmm in classifier.hmms[::111]])
    lattice_sizes, original = [], classifier_module.compute_viterbi_scores

    def compute_viterbi_scores(lattice):
        lattice_sizes.append(
            (len(lattice.lengths), lattice.emissions.numel() < 1.25 * CPU_POLICY.inference_score_count)
        )
        return original(lattice)

    monkeypatch.setattr(classifier_module, "compute_viterbi_scores", compute_viterbi_scores)
    monkeypatch.delattr(GaussianMixture, "forward")
    monkeypatch.delattr(HMM, "get_log_weights")
    *_, result = Recognizer(classifier).run_inference(clips * 2, SAMPLE_RATE, jobs=1)
    assert lattice_sizes == [(count * 1000, True) for count in (1, 4, 5, 2)]
    np.testing.assert_allclose(result.scores.log_scores.sum(0)[::111], expected - expected[-1], rtol=1e-4, atol=0.1)
