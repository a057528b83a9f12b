"""A pipe gives the results of a file with the same bytes."""

import io
import os
import threading
import tracemalloc

import numpy as np
import pytest
import soundfile

import gender_torch
from gender_torch import audio
from gender_torch.inference.results import Result
from tests.support.mixtures import SAMPLE_RATE, build_call, generate_noise, load_speech


class UnseekableFile(io.RawIOBase):
    """Returns `content` in short reads, as a pipe does."""

    def __init__(self, content):
        self.content = io.BytesIO(content)

    def readinto(self, buffer):
        return self.content.readinto(memoryview(buffer)[:65521])


@pytest.fixture(scope="module")
def model():
    return gender_torch.load(device="cpu")


def encode_samples(samples, subtype="PCM_16", format="WAV", data_size=None):
    """`data_size` replaces the sizes in a WAV's header."""
    soundfile.write(file := io.BytesIO(), samples, SAMPLE_RATE, subtype, format=format)
    content = bytearray(file.getvalue())
    for offset in (4, content.find(b"data") + 4) if data_size is not None else ():
        content[offset : offset + 4] = data_size.to_bytes(4, "little")
    return bytes(content)


def generate_show(seconds, seed=0):
    """Return excerpts of both voices, with pauses on either side of the default `min_pause`."""
    generator, parts = np.random.default_rng(seed), []
    while sum(map(len, parts)) < seconds * SAMPLE_RATE:
        parts.append(load_speech(generator.choice(gender_torch.LABELS))[: generator.integers(8000, 80000)])
        parts.append(np.zeros(int(generator.choice([0, 0.5, 0.9, 1.1, 3]) * SAMPLE_RATE)))
    samples = np.concatenate(parts)[: seconds * SAMPLE_RATE]
    return samples + 0.01 * generate_noise(len(samples))


def assert_same_turns(turns, expected_turns):
    assert [turn[1:] for turn in turns] == [pytest.approx(turn[1:], abs=1e-5) for turn in expected_turns]


@pytest.mark.parametrize("data_size", [None, 0, 2**32 - 1])
@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "FLOAT", "ULAW"])
def test_wav_is_decoded_like_the_file(subtype, data_size):
    samples = generate_noise((140_000, 2))
    expected = audio.read(encode_samples(samples, subtype))
    actual = audio.read(audio.Pipe(UnseekableFile(encode_samples(samples, subtype, data_size=data_size))))
    np.testing.assert_equal(tuple(actual), tuple(expected))


def test_other_and_damaged_content_is_decoded_like_the_file():
    samples = generate_noise(20000)
    wav, stale_wav = encode_samples(samples), encode_samples(samples, data_size=10000)
    others = [encode_samples(samples, None, format) for format in ("FLAC", "OGG", "MP3", "RF64")]
    for content in (wav[:30001], wav + wav, stale_wav, encode_samples(samples, "IMA_ADPCM"), *others):
        np.testing.assert_equal(tuple(audio.read(audio.Pipe(UnseekableFile(content)))), tuple(audio.read(content)))
    span = audio.read(audio.Pipe(UnseekableFile(wav)), start=0.5, end=1)
    np.testing.assert_equal(tuple(span), tuple(audio.read(wav, start=0.5, end=1)))


@pytest.mark.parametrize("content", [b"", b"a.wav\nb.wav\n", b"RIFF\0\0\0\0WAVEfmt "])
def test_unreadable_pipe_gives_the_error_of_the_file(model, content):
    prediction = model.predict(UnseekableFile(content))
    assert prediction.label == "error" and prediction == model.predict(content)


@pytest.mark.parametrize(
    ("channel_count", "options"), [(1, {}), (2, {"min_turn": 0, "min_pause": 0}), (1, {"min_turn": 3, "min_pause": 2})]
)
def test_turns_are_yielded_before_the_end_and_equal_those_of_the_file(model, channel_count, options):
    content = encode_samples(np.stack([generate_show(170)] * channel_count, 1), data_size=2**32 - 1)
    file = UnseekableFile(content)
    turns, positions = zip(*((turn, file.content.tell()) for turn in model.iter_turns(file, **options)), strict=True)
    assert_same_turns(turns, model.segment(content, **options))
    assert positions[0] < 0.6 * len(content) and len(set(positions)) == 3


@pytest.mark.parametrize("channel", [None, "each", 1])
def test_call_from_a_named_pipe_is_scored_by_channel(model, tmp_path, channel):
    content = encode_samples(build_call(generate_show(95), load_speech("male"), 0.05).T, data_size=2**32 - 1)
    os.mkfifo(path := tmp_path / "pipe")
    threading.Thread(target=path.write_bytes, args=[content], daemon=True).start()
    turns, expected_turns = model.segment(path, channel=channel), model.segment(content, channel=channel)
    assert_same_turns(turns, expected_turns)
    assert {turn.path for turn in turns} == {turn.path.replace("<bytes>", str(path)) for turn in expected_turns}


def test_talkers_that_appear_after_ordinary_stereo_continue_the_timeline(model):
    call = build_call(*(np.tile(load_speech(label), 6) for label in gender_torch.LABELS)).T
    content = encode_samples(np.concatenate([np.stack([generate_show(100)] * 2, 1), call]))
    first_batch, *channel_batches, result = model.stream_results([UnseekableFile(content)])
    assert isinstance(result, Result) and result.prediction == pytest.approx(model.predict(content), abs=1e-5)
    assert [batch.utterance.channel for batch in (first_batch, *channel_batches)] == [None, 0, 1]
    assert {batch.turns[0].start for batch in channel_batches} == {first_batch.turns[-1].end}


def test_pipe_in_a_manifest_is_not_opened(model, tmp_path):
    os.mkfifo(tmp_path / "a.wav")
    (tmp_path / "list.csv").write_text("path\na.wav\n")
    assert [prediction.label for prediction in model.predict(tmp_path / "list.csv")] == ["error"]


@pytest.mark.parametrize("format", ["WAV", "AU"])
def test_memory_does_not_grow_with_the_length_of_a_pipe(format):
    file = UnseekableFile(encode_samples(np.zeros(1200 * SAMPLE_RATE, np.int16), format=format))
    tracemalloc.start()
    try:
        with audio.Stream(audio.Pipe(file)) as stream:
            assert sum(map(len, stream)) == 1200 * SAMPLE_RATE
        assert tracemalloc.get_traced_memory()[1] < 8 << 20  # of 38 MB
    finally:
        tracemalloc.stop()
