import io
import socket
from fractions import Fraction

import av
import numpy as np
import pytest
import soundfile
from av.stream import Disposition

from gender_torch.audio import AudioError, find, read
from gender_torch.audio.decoders import ffmpeg

CODECS = [
    ("mp3", "libmp3lame"),
    ("adts", "aac"),
    ("mp4", "aac"),
    ("mp4", "alac"),
    ("ogg", "libopus"),
    ("webm", "libopus"),
    ("asf", "wmav2"),
    ("flac", "flac"),
]


def generate_sweep(rate, seconds=6):
    """A linear chirp, in which every instant has a distinct frequency."""
    time = np.arange(seconds * rate) / rate
    return (0.3 * np.sin(2 * np.pi * (200 + 200 * time) * time)).astype(np.float32)


def find_sweep_time(samples, sweep_time):
    """Return the time in `samples` (at 8 kHz) at which the sweep's `sweep_time` occurs."""
    match = np.correlate(samples, generate_sweep(8000)[round(sweep_time * 8000) :][:800])
    assert match.max() > 0.5 * 800 * 0.3**2 / 2
    return match.argmax() / 8000


def encode_sweep(
    format,
    codec,
    rate=48000,
    *,
    layout="mono",
    gains=(1,),
    dispositions=(),
    has_video=False,
    delay=0,
    seconds=6,
    **options,
):
    file = io.BytesIO()
    with av.open(file, "w", format, container_options=options) as container:
        tracks = [container.add_stream(codec, rate, layout=layout) for _ in gains]
        for track, disposition in zip(tracks, dispositions, strict=False):
            track.disposition = disposition
        if has_video:
            video = container.add_stream("mpeg4", 5, width=16, height=16)
        for track in tracks:
            track.codec_context.bit_rate = 64000 * track.codec_context.layout.nb_channels
        for index in range(40 if has_video else 0):
            image = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8), "rgb24")
            image.pts = index
            container.mux(video.encode(image))
        for track, gain in zip(tracks, gains, strict=True):
            samples = np.repeat(gain * generate_sweep(rate, seconds), track.codec_context.layout.nb_channels)
            frame = av.AudioFrame.from_ndarray(samples[None], "flt", layout)
            frame.sample_rate, frame.time_base, frame.pts = rate, Fraction(1, rate), round(delay * rate)
            container.mux([*track.encode(frame), *track.encode()])
    return file.getvalue()


@pytest.mark.parametrize(("format", "codec"), CODECS)
def test_compressed_audio_is_read_completely_or_by_span(format, codec, capfd):
    content = encode_sweep(format, codec)
    whole, part = read(content, 8000), read(content, 8000, start=3, end=5)
    assert (whole.note, part.note, read(content).sample_rate) == ("", "", 48000)
    assert len(whole.samples) / 8000 == pytest.approx(6, abs=0.06)
    assert find_sweep_time(whole.samples, 4) == pytest.approx(4, abs=0.05)
    assert len(part.samples) == 16000
    assert find_sweep_time(part.samples, 4) == pytest.approx(1, abs=0.05)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("corruption", [bytes(1500), np.random.default_rng(0).bytes(1500)], ids=["zeros", "random"])
@pytest.mark.parametrize(("format", "codec"), [case for case in CODECS if case[0] != "asf"])
def test_damage_preserves_subsequent_timing(format, codec, corruption, capfd):
    content = encode_sweep(format, codec, **({"cluster_time_limit": "500"} if format == "webm" else {}))
    offset = len(content) * 2 // 5
    samples, _, note = read(content[:offset] + corruption + content[offset + len(corruption) :], 8000)
    assert find_sweep_time(samples, 5) == pytest.approx(find_sweep_time(read(content, 8000).samples, 5), abs=0.03)
    assert "damaged" in note
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(("format", "codec"), [("mp3", "libmp3lame"), ("ogg", "libopus"), ("webm", "libopus")])
def test_truncated_stream_is_decoded_and_reported(format, codec):
    content = encode_sweep(format, codec)
    samples, _, note = read(content[: len(content) * 2 // 3], 8000)
    assert find_sweep_time(samples, 2) == pytest.approx(2, abs=0.01)
    assert note == f"truncated at {len(samples) / 8000:.2f} s"


@pytest.mark.parametrize(
    ("format", "codec", "options"),
    [("mp3", "libmp3lame", {"write_xing": "0"}), ("mpegts", "aac", {}), ("avi", "mp2", {}), ("flv", "aac", {})],
)
def test_truncation_is_detected_without_declared_length(format, codec, options):
    content = encode_sweep(format, codec, **options)
    assert read(content).note == ""
    assert "truncated" in read(content[: len(content) * 2 // 3 + 7]).note


@pytest.mark.parametrize("rate", [8000, 11025, 22050, 24000, 32000, 44100])
def test_complete_mp3_is_not_reported_truncated(rate):
    content = encode_sweep("mp3", "libmp3lame", rate, write_xing="0")
    assert (read(content).note, "truncated" in read(content[:-5]).note) == ("", True)


@pytest.mark.parametrize(("format", "codec"), [("mp4", "aac"), ("asf", "wmav2"), ("flv", "aac"), ("tta", "tta")])
def test_concatenated_containers_are_all_read(format, codec):
    parts = [encode_sweep(format, codec), encode_sweep(format, codec, 16000)]
    samples, _, note = read(b"".join(parts), 8000)
    assert np.array_equal(samples, np.concatenate([read(part, 8000).samples for part in parts]))
    assert note == ""


@pytest.mark.parametrize(
    ("format", "codec", "rate", "layout"),
    [
        ("mp3", "libmp3lame", 48000, "mono"),
        ("mp3", "libmp3lame", 22050, "stereo"),
        ("adts", "aac", 16000, "stereo"),
        ("ogg", "libopus", 48000, "mono"),
        ("ogg", "flac", 16000, "stereo"),
        ("mpegts", "mp2", 48000, "mono"),
    ],
)
def test_concatenated_streams_preserve_samples_and_timing(format, codec, rate, layout):
    content = encode_sweep(format, codec) + encode_sweep(format, codec, rate, layout=layout)
    samples, _, note = read(content, 8000)
    assert find_sweep_time(samples[:48000], 4) == pytest.approx(4, abs=0.05)
    assert find_sweep_time(samples[48000:], 4) == pytest.approx(4, abs=0.12)
    assert find_sweep_time(read(content, 8000, start=9, end=11).samples, 4) == pytest.approx(1, abs=0.12)
    assert note == ""


@pytest.mark.parametrize("format", ["mp4", "matroska", "mpegts"])
def test_audio_is_aligned_with_video_timeline(format):
    content = encode_sweep(format, "aac", has_video=True, delay=1.5, max_interleave_delta="0")
    samples, _, note = read(content, 8000)
    assert find_sweep_time(samples, 1) == pytest.approx(2.5, abs=0.025)
    assert find_sweep_time(read(content, 8000, start=4, end=6).samples, 3) == pytest.approx(0.5, abs=0.025)
    assert note == ""


def test_eight_channels_are_downmixed():
    samples = read(encode_sweep("mp4", "aac", 16000, layout="7.1"), 8000).samples
    assert find_sweep_time(samples, 4) == pytest.approx(4, abs=0.01)


def test_track_selection():
    content = encode_sweep("matroska", "flac", 8000, gains=(1, 0.5))
    np.testing.assert_allclose(read(content).samples, generate_sweep(8000), atol=1e-4)
    np.testing.assert_allclose(read(content, track=1).samples, generate_sweep(8000) / 2, atol=1e-4)
    with pytest.raises(AudioError, match="no track 2"):
        read(content, track=2)


def test_video_without_audio_is_rejected_and_not_listed(tmp_path):
    (tmp_path / "mute.mp4").write_bytes(encode_sweep("mp4", "aac", gains=(), has_video=True))
    (tmp_path / "talk").write_bytes(encode_sweep("mp4", "aac", 8000, has_video=True))
    assert list(find(tmp_path)) == [str(tmp_path / "talk")]
    with pytest.raises(AudioError, match="no audio track"):
        read(tmp_path / "mute.mp4")


def test_playlists_are_not_followed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.mp3").write_bytes(encode_sweep("mp3", "libmp3lame", 16000))
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.mp3"
        hls = "#EXTM3U\n#EXT-X-TARGETDURATION:6\n#EXTINF:6,\n{}\n#EXT-X-ENDLIST\n"
        for text in (hls.format("a.mp3"), hls.format(url), "ffconcat version 1.0\nfile a.mp3\n"):
            (tmp_path / "list.m3u8").write_text(text)
            with pytest.raises(AudioError, match="not audio"):
                read("list.m3u8")
        with pytest.raises(AudioError, match="no such file"):
            read(url)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize(
    ("format", "codec"),
    [*CODECS, ("wav", "pcm_s16le"), ("w64", "pcm_s16le"), ("aiff", "pcm_s16be"), ("caf", "pcm_s16be")],
)
def test_corrupted_header_gives_samples_or_error_without_stderr_output(format, codec, capfd):
    content, rng = encode_sweep(format, codec, 8000), np.random.default_rng(0)
    for offset in rng.integers(0, 120, 20):
        try:
            samples = read(content[:offset] + b"\xff" * 8 + content[offset + 8 :], 8000).samples
        except AudioError as error:
            assert error.cause
        else:
            assert np.abs(samples).max() <= 1
            assert samples.flags.writeable
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("format", "dispositions", "expected_index"),
    [
        ("matroska", (0, Disposition.default), 1),
        ("mp4", (0, Disposition.default), 1),
        ("matroska", (Disposition.default, Disposition.default), 0),
        ("matroska", (Disposition.comment, 0), 1),
    ],
)
def test_default_track_is_selected_unless_one_is_given(format, dispositions, expected_index):
    gains = (1, 0.5)
    content = encode_sweep(format, "flac", 8000, gains=gains, dispositions=dispositions, has_video=True)
    np.testing.assert_allclose(read(content).samples, gains[expected_index] * generate_sweep(8000), atol=1e-4)
    np.testing.assert_allclose(read(content, track=0).samples, generate_sweep(8000), atol=1e-4)


def assert_spans_match_complete_decode(content, starts):
    samples, rate, _ = read(content)
    for start in starts:
        span = read(content, start=start, end=start + 0.5)
        assert span.note == ""
        expected = samples[round(start * rate) :][: rate // 2]
        np.testing.assert_allclose(span.samples, expected, atol=3e-4, rtol=0)  # AC-3 decoders add random dither


@pytest.mark.parametrize(
    ("format", "codec", "rate"),
    [
        *[("asf", "wmav2", 44100), ("avi", "wmav2", 44100), ("asf", "aac", 44100), ("webm", "libopus", 48000)],
        *[("flv", "libmp3lame", 44100), ("mpeg", "mp2", 16000), ("mpegts", "mp2", 44100), ("ac3", "ac3", 44100)],
    ],
)
def test_seek_is_sample_accurate(format, codec, rate, monkeypatch):
    monkeypatch.setattr(ffmpeg, "MIN_SEEK_SECONDS", {})
    assert_spans_match_complete_decode(encode_sweep(format, codec, rate), [1.1, 2.5, 4.9])


def test_wma_span_matches_complete_decode_despite_noise_substitution():
    assert_spans_match_complete_decode(encode_sweep("asf", "wmav2", 16000), [2.5])


@pytest.mark.parametrize("format", ["mpeg", "mpegts"])
def test_span_of_concatenated_mpeg_streams_comes_from_the_right_part(format):
    content = encode_sweep(format, "mp2") + encode_sweep(format, "mp2", gains=(0.5,), seconds=12)
    assert_spans_match_complete_decode(content, [3, 8])


def test_ogg_concatenated_with_itself_is_decoded_twice():
    soundfile.write(file := io.BytesIO(), generate_sweep(8000), 8000, format="OGG")
    for content in (file.getvalue(), encode_sweep("ogg", "libopus")):
        samples, _, note = read(2 * content, 8000)
        assert (find_sweep_time(samples[48000:], 4), note) == (pytest.approx(4, abs=0.12), "")
        assert find_sweep_time(read(2 * content, 8000, start=9, end=11).samples, 4) == pytest.approx(1, abs=0.12)


def repeat_vorbis_headers(content):
    """Insert a second copy of the two header pages, and rewrite every page's sequence number and checksum."""
    pages = [b"OggS" + page for page in content.split(b"OggS")[1:]]
    output = b""
    for index, page in enumerate(map(bytearray, pages[:2] + pages)):
        page[5] &= 0xFD if index else 0xFF  # only the first page begins the stream
        page[18:26], checksum = index.to_bytes(8, "little"), 0
        for byte in page:
            checksum ^= byte << 24
            for _ in range(8):
                checksum = checksum << 1 ^ (0x104C11DB7 if checksum >> 31 else 0)
        output += page[:22] + checksum.to_bytes(4, "little") + page[26:]
    return output


def test_ogg_that_ffmpeg_rejects_is_decoded_by_libsndfile(tmp_path):
    soundfile.write(file := io.BytesIO(), generate_sweep(8000), 8000, format="OGG")
    content = repeat_vorbis_headers(file.getvalue())
    with pytest.raises(av.InvalidDataError):
        av.open(io.BytesIO(content))
    samples, _, note = read(content)
    assert note == ""
    np.testing.assert_allclose(samples, read(file, end=6).samples, atol=1e-4)
    assert_spans_match_complete_decode(content, [2.5])
    assert "truncated" in read(content + encode_sweep("ogg", "libopus")[:-100]).note
    for second_content in (content, encode_sweep("ogg", "libopus")):
        chained, _, note = read(content + second_content, 8000)
        assert (find_sweep_time(chained[48000:], 4), note) == (pytest.approx(4, abs=0.01), "")
    (tmp_path / "no_extension").write_bytes(content)
    assert list(find(tmp_path)) == [str(tmp_path / "no_extension")]
