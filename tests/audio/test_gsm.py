"""GSM 06.10 with no container."""

import numpy as np
import pytest
import soundfile

from gender_torch import audio

RATE = 8000


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "voicemail.gsm"
    soundfile.write(path, 0.3 * np.sin(np.arange(20 * RATE) / 5), RATE, "GSM610", format="RAW")
    return path


def test_raw_gsm_is_listed_and_decoded(path):
    expected, _ = soundfile.read(path, dtype="float32", samplerate=RATE, channels=1, subtype="GSM610", format="RAW")
    assert list(audio.find(path.parent)) == [str(path)] and len(expected) == 20 * RATE
    np.testing.assert_equal(tuple(audio.read(path.read_bytes())), (expected, RATE, ""))
    np.testing.assert_equal(audio.read(path, start=15, end=17.5).samples, expected[15 * RATE : 140_000])


def test_an_incomplete_frame_is_reported(path):
    samples, _, note = audio.read(path.read_bytes()[: 50 * 33 + 7])
    assert len(samples) == RATE and note


def test_headerless_a_law_that_begins_with_silence_is_rejected():
    with pytest.raises(audio.AudioError):
        audio.read(b"\xd5" * 5000 + bytes(range(256)) * 20)
