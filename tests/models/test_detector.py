import pytest
import torch

from gender_torch.features.mel import LogMel
from gender_torch.models.config import KINDS, DetectorConfig, EncoderConfig, KindDecodingConfig
from gender_torch.models.detector import KindDetector, SpeechDetector
from gender_torch.models.encoder import Encoder

FEATURES = LogMel()
CONFIG = DetectorConfig(FEATURES.config, EncoderConfig(outputs=1))


def detect_from_logits(logits, lengths):
    return SpeechDetector(CONFIG, FEATURES, lambda values, lengths: values).detect_speech(logits, torch.tensor(lengths))


def test_short_gaps_are_filled_and_short_runs_are_dropped():
    logits = torch.full((100, 1), -1.0)
    logits[10:30], logits[20], logits[60:62] = 1, -1, 1
    assert detect_from_logits(6 * logits, [100]).nonzero()[:, 0].tolist() == [*range(10, 30)]


@pytest.mark.parametrize(("background", "word", "expected"), [(-12, 1, True), (-3, 1, False), (-3, 8, True)])
def test_threshold_rises_with_the_background_probability_of_the_same_clip(background, word, expected):
    logits = torch.full((1500, 1), float(background))
    logits[700:720] = word
    is_speech = detect_from_logits(torch.cat([logits, torch.ones(10, 1)]), [1500, 10])
    assert is_speech[710] == is_speech[:1500].any() == expected
    assert is_speech[1500:].all()


def test_clip_shorter_than_a_frame_has_no_frames():
    detector = SpeechDetector(CONFIG, FEATURES, Encoder(FEATURES.dim, CONFIG.network))
    assert detector.detect_speech(*FEATURES.packed([torch.zeros(10)])).shape == (0,)


def decode_kinds(*spans):
    """Return the runs of decoded kinds for `spans`: (the network's kind, level in dBFS, frame count)."""
    rows = [[*(8.0 * (kind == x) for x in KINDS[:3]), level] for kind, level, count in spans for _ in range(count)]
    config = DetectorConfig(FEATURES.config, EncoderConfig(outputs=3), kinds=KindDecodingConfig())
    detector, lengths = KindDetector(config, FEATURES, lambda values, lengths: values[:, :3]), torch.tensor([len(rows)])
    kinds = detector.decode_kinds(detector.classify_frames(torch.tensor(rows), lengths), lengths, 25)
    assert torch.equal(kinds.is_speech, kinds.probabilities[:, 0] == 1) and kinds.probabilities.sum(1).eq(1).all()
    return [KINDS[index] for index in kinds.probabilities.argmax(1).unique_consecutive()]


@pytest.mark.parametrize(("level", "expected"), [(-35, "speech"), (-50, "silence")])
def test_a_voice_30_decibels_under_the_talker_is_not_speech(level, expected):
    pause = ("noise", -80, 40)
    kinds = decode_kinds(("speech", -20, 100), pause, ("speech", level, 100), pause, ("music", -20, 50))
    assert kinds[:3] == (["speech", "silence", "speech"] if expected == "speech" else ["speech", "silence", "music"])


def test_quiet_speech_is_speech_and_quiet_noise_is_silence():
    assert decode_kinds(("speech", -85, 50)) == ["speech"]
    assert decode_kinds(("noise", -70, 50)) == ["silence"]
    assert decode_kinds(("noise", -40, 50)) == ["noise"]
    assert decode_kinds(("speech", -85, 50), ("noise", -20, 50)) == ["speech", "noise"]


def test_a_moment_of_speech_in_music_is_music():
    assert decode_kinds(("music", -20, 50), ("speech", -20, 2), ("music", -20, 50)) == ["music"]
    assert decode_kinds(("music", -20, 50), ("speech", -20, 20), ("music", -20, 50)) == ["music", "speech", "music"]
