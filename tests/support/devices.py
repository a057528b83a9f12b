"""Inputs and comparisons for the tests of inference on an accelerator, real or simulated."""

import numpy as np
import pytest

from gender_torch import audio
from gender_torch.models.config import ClassifierConfig
from gender_torch.models.detector import KindDetector
from gender_torch.models.factory import build_classifier
from tests.support.paths import FORMAT_1_DIRECTORY

SAMPLE_RATE = 16000
GOLDEN_DIRECTORY = FORMAT_1_DIRECTORY / "golden"


def read_words():
    """Return 20 spoken words at `SAMPLE_RATE`."""
    paths = sorted((FORMAT_1_DIRECTORY.parent / "htk/wav").glob("*male_*.wav"))
    return [audio.read(path, SAMPLE_RATE).samples for path in paths]


def build_varied_clips():
    """Return words, a clip that is too short, a silent one, and one with digital silence inside."""
    words, silence = read_words(), np.zeros(SAMPLE_RATE, np.float32)
    return [*words[:10], words[0][:50], silence, np.concatenate([words[1], silence, words[2]]), *words[10:]]


def build_kind_classifier():
    """Return an untrained hybrid whose networks skip frames, and whose detector tells kinds of sound apart."""
    features = {"type": "mel", "sample_rate": SAMPLE_RATE, "bands": 128, "append_level": True}
    detector = {"features": features, "network": {"outputs": 3, "stride": 2}, "kinds": {}}
    model = {"type": "hybrid", "network": {"stride": 2}}
    settings = {"labels": ["female", "male"], "features": features, "model": model, "detector": detector}
    classifier = build_classifier(config := ClassifierConfig.from_dict(settings))
    classifier.set_detector(KindDetector(config.detector, classifier.detector.features, classifier.detector.network))
    return classifier.eval()


def assert_same_predictions(actual, expected, tolerance=1e-4):
    assert [tuple(row) for row in actual] == [pytest.approx(tuple(row), abs=tolerance) for row in expected]
