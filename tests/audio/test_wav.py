"""The direct reader of 16-bit WAV, against libsndfile."""

import io

import numpy as np
import pytest
import soundfile

from gender_torch import audio
from gender_torch.audio.decoders import sndfile, wav

RATE = 8000


def encode_wav(channel_count=1, frame_count=300_000, subtype="PCM_16", chunk=b"", trailer=b""):
    """Return a file of noise, with `chunk` before its data and `trailer` after it."""
    file = io.BytesIO()
    samples = np.random.default_rng(0).uniform(-1, 1, (frame_count, channel_count))
    soundfile.write(file, samples, RATE, subtype, format="WAV")
    body = file.getvalue()[8:36] + chunk + file.getvalue()[36:] + trailer
    return b"RIFF" + len(body).to_bytes(4, "little") + body


@pytest.mark.parametrize("span", [{}, {"start": 1.2345, "end": 20}, {"start": 30, "end": 99}])
@pytest.mark.parametrize("layout", [{}, {"channel_count": 3}, {"chunk": b"junk\3\0\0\0abc\0"}])
def test_samples_equal_those_of_libsndfile(layout, span, monkeypatch):
    content = encode_wav(**layout)
    with monkeypatch.context() as patch:
        patch.delattr(sndfile, "decode")
        actual = audio.read(content, **span)
    monkeypatch.setattr(wav, "_parse_header", lambda *_: None)
    np.testing.assert_equal(tuple(actual), tuple(audio.read(content, **span)))


def test_any_unusual_file_is_left_to_the_other_decoders():
    content = encode_wav(frame_count=100)
    assert wav._parse_header(content, len(content)) == (RATE, 1, 44)
    others = [encode_wav(1, 100, "PCM_24"), encode_wav(1, 100, trailer=b"LIST\0\0\0\0"), encode_wav(1, 0)]
    for other in [*others, content[:-2], content[:30], content + content, b"RIFX" + content[4:]]:
        assert wav._parse_header(other, len(other)) is None
