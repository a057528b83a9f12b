"""A classifier whose frame scores are read from the samples, so that a command's correct output is known exactly.

A frame's log score ratio is ten times its middle sample, and a sample of zero is not speech.
"""

import math
from dataclasses import replace

import numpy as np
import soundfile
import torch

from gender_torch.features.cepstra import MFCC
from gender_torch.models import serialization
from gender_torch.models.calibration import Calibration
from gender_torch.models.classifier import FrameScores, SequenceClassifier
from gender_torch.models.config import KINDS, ClassifierConfig, GaussianHMMConfig
from gender_torch.models.factory import build_classifier
from gender_torch.tensors.packing import PackedSequences

SAMPLE_RATE = 16000
FEMALE, MALE, SILENT = 0.5, -0.5, 0.0  # sample values
FEMALE_PROBABILITY = 1 / (1 + math.exp(-5))  # p_female of a recording of FEMALE
MUSIC, NOISE = -0.25, -0.125  # sample values, for `install_class_stub`
LEVEL_COUNT, CLASS_MARGIN = 2048, 8.0


def install_stub_model(run_directory, working_directory, monkeypatch):
    """Change to `working_directory`, and make the stub, with the features of `run_directory`, the default model."""

    def score_frames(self, clips, detector_clips=None):
        levels, lengths = read_frame_levels(self.features, clips)
        return FrameScores(torch.stack([10 * levels, 0 * levels], 1), levels != 0, lengths, levels[:, None][:, :0])

    model = serialization.load_model(run_directory)
    # The stub's recordings are constant, which would otherwise count as digital silence.
    model.config = replace(model.config, features=replace(model.config.features, min_silence_ms=None))
    install_model(model, score_frames, 0, working_directory, monkeypatch)


def get_class_level(class_index):
    """Return the sample value that the stub of `install_class_stub` scores as `class_index`."""
    return (class_index + 1) / LEVEL_COUNT


def install_class_stub(labels, working_directory, monkeypatch, *, has_kinds=False):
    """Like `install_stub_model`, for `labels`: a frame's class scores `CLASS_MARGIN` above each other class.

    `get_class_level` gives a class's sample value. `MUSIC`, `NOISE` and `SILENT` are not speech.
    """

    def score_frames(self, clips, detector_clips=None):
        levels, lengths = read_frame_levels(self.features, clips)
        class_indices = (levels * LEVEL_COUNT).round()[:, None] - 1
        is_speech = levels > 0
        kinds = torch.stack([is_speech, levels == MUSIC, levels == NOISE, levels == SILENT], 1).float()
        log_scores = CLASS_MARGIN * (class_indices == torch.arange(len(labels)))
        return FrameScores(log_scores, is_speech, lengths, kinds[:, : self.kind_count])

    features = replace(MFCC(sample_rate=SAMPLE_RATE).config, min_silence_ms=None)
    model = build_classifier(ClassifierConfig(tuple(labels), features, GaussianHMMConfig(states=1, mixtures=1)))
    install_model(model, score_frames, len(KINDS) * has_kinds, working_directory, monkeypatch)


def read_frame_levels(features, clips):
    hop = features.hop
    return PackedSequences.from_list([clip[hop // 2 :: hop][: features.count_frames(len(clip))] for clip in clips])


def install_model(model, score_frames, kind_count, working_directory, monkeypatch):
    model.calibration = Calibration(1.0, 0.0)
    serialization.save_model(model, working_directory / "stub.safetensors")
    monkeypatch.setattr(serialization, "PACKAGED_MODEL_PATH", working_directory / "stub.safetensors")
    monkeypatch.setattr(SequenceClassifier, "score_frames", score_frames)
    monkeypatch.setattr(SequenceClassifier, "kind_count", kind_count)
    monkeypatch.chdir(working_directory)


def write_recording(path, *spans):
    """Write a WAV file of `spans`, each (sample value, seconds) or a sample value that lasts one second."""
    spans = [span if isinstance(span, tuple) else (span, 1) for span in spans]
    samples = np.concatenate([np.full(round(seconds * SAMPLE_RATE), level, np.float32) for level, seconds in spans])
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        soundfile.write(file, samples, SAMPLE_RATE, "PCM_16", format="WAV")
    return path
