import io
import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice

import numpy as np
import pytest
import soundfile

from gender_torch.audio import AudioError, Stream, find, from_array, read, resample, stream

SAMPLE_RATE = 16000


def generate_noise(seconds, seed=0):
    """Random samples that are exactly representable in 16 bits."""
    return np.random.default_rng(seed).integers(-8000, 8000, round(seconds * SAMPLE_RATE)).astype(np.float32) / 32768


def generate_tone(frequency, rate):
    return 0.5 * np.sin(2 * np.pi * frequency * np.arange(rate) / rate)


@pytest.fixture
def write_clip(tmp_path):
    def write_clip(samples, rate=SAMPLE_RATE, subtype="PCM_16", format="WAV"):
        soundfile.write(tmp_path / "clip.bin", samples, rate, subtype, format=format)
        return tmp_path / "clip.bin"

    return write_clip


@pytest.mark.parametrize(
    ("format", "subtype", "tolerance"),
    [(format, "PCM_16", 0) for format in ["WAV", "WAVEX", "RF64", "W64", "FLAC", "AIFF", "AU", "CAF", "NIST"]]
    + [("WAV", subtype, 0) for subtype in ["PCM_24", "PCM_32", "FLOAT", "DOUBLE"]]
    + [("WAV", subtype, 0.01) for subtype in ["PCM_U8", "ULAW", "ALAW"]],
)
def test_format_is_detected_from_content(write_clip, format, subtype, tolerance):
    path = write_clip(generate_noise(1), subtype=subtype, format=format)
    for source in (path, path.read_bytes()):
        samples, rate, note = read(source)
        assert (samples.dtype, rate, note) == (np.float32, SAMPLE_RATE, "")
        np.testing.assert_allclose(samples, generate_noise(1), atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("sphere", "wav"),
    [("1pcle_shn", "1pcle"), ("1pcbe_shn", "1pcle"), ("2pcle_shn", "2pcle"), ("2alaw", "2alaw")],
)
def test_sphere_matches_sph2pipe(shared, sphere, wav):
    expected, _ = soundfile.read(shared / f"formats/123_{wav}.wav", dtype="float32", always_2d=True)
    for channel, samples in enumerate(expected.T):
        audio = read(shared / f"formats/123_{sphere}.sph", channel=channel)
        assert np.array_equal(audio.samples, samples)
        assert audio.note == ""


def test_shorten_over_ulaw_is_rejected(shared):
    with pytest.raises(AudioError, match=r"ulaw,embedded-shorten.*sph2pipe"):
        read(shared / "formats/123_1ulaw_shn.sph")


@pytest.mark.parametrize("rate", [11025, 12500, 44100, 44101])
def test_resampling_preserves_passband_without_aliasing(write_clip, rate):
    mixture = generate_tone(1000, rate) + generate_tone(4500, rate)
    for samples in (read(write_clip(mixture, rate, "FLOAT"), 8000).samples, resample(mixture, rate, 8000)):
        np.testing.assert_allclose(samples[400:-400], generate_tone(1000, 8000)[400:-400], atol=1e-4)


def test_resampling_stays_within_full_scale(write_clip):
    assert np.abs(read(write_clip(np.sign(generate_tone(100, SAMPLE_RATE))), 8000).samples).max() == 1


def test_stream_yields_bounded_blocks_equal_to_read(write_clip):
    path = write_clip(np.stack([generate_noise(40), generate_noise(40, 1)], axis=1))
    with Stream(path, 8000) as blocks:
        parts = list(blocks)
    assert max(map(len, parts)) < 10 * 8000
    assert np.array_equal(np.concatenate(parts), read(path, 8000).samples)
    np.testing.assert_allclose(
        np.concatenate(parts), resample((generate_noise(40) + generate_noise(40, 1)) / 2, SAMPLE_RATE, 8000), atol=1e-6
    )


@pytest.mark.parametrize("channel_gains", [(1, 1), (1, 0), (0, 1), (1, -1), (0, 0, 1, 0, 0, 0), (1, -1, -1, 1)])
def test_downmix_preserves_signal_after_silent_start(write_clip, channel_gains):
    speech = np.concatenate([np.zeros(20 * SAMPLE_RATE), generate_noise(3)])
    np.testing.assert_allclose(
        np.abs(read(write_clip(np.outer(speech, channel_gains))).samples), np.abs(speech), atol=1e-7
    )


def test_downmix_follows_polarity_change(write_clip):
    left = generate_noise(8)
    right = left * np.repeat([1, -1, 1, -1], 2 * SAMPLE_RATE)
    np.testing.assert_allclose(np.abs(read(write_clip(np.stack([left, right], axis=1))).samples), np.abs(left))


def test_channel_selection(write_clip):
    path = write_clip(np.stack([generate_noise(1), generate_noise(1, 1)], axis=1))
    assert np.array_equal(read(path, channel=1).samples, generate_noise(1, 1))
    for missing in (2, -1):
        with pytest.raises(AudioError, match="no channel"):
            Stream(path, channel=missing)


@pytest.mark.parametrize("format", ["WAV", "FLAC"])
def test_span_is_sample_accurate(write_clip, format):
    path = write_clip(generate_noise(3), format=format)
    assert np.array_equal(read(path, start=1.25, end=2).samples, generate_noise(3)[20000:32000])
    assert np.array_equal(read(path, start=2.5, end=9).samples, generate_noise(3)[40000:])
    for start, end in [(4, None), (2, 1), (-1, 1), (np.nan, None), (np.inf, None)]:
        with pytest.raises(AudioError, match=r"no audio after|not a valid time span"):
            read(path, start=start, end=end)


@pytest.mark.parametrize("format", ["WAV", "RF64", "W64", "AIFF", "AU", "CAF", "NIST", "FLAC"])
def test_truncated_file_is_decoded_and_reported(write_clip, format):
    content = write_clip(generate_noise(12), format=format).read_bytes()
    samples, _, note = read(content[: len(content) * 3 // 4])
    assert len(samples) / SAMPLE_RATE == pytest.approx(9, abs=0.3)
    assert np.array_equal(samples, generate_noise(12)[: len(samples)])
    assert note.startswith("truncated at")


@pytest.mark.parametrize("seconds", [0.02, 2])
@pytest.mark.parametrize(("riff", "data"), [(0, 0), (36, 0), (8, 0), (2**32 - 1, 2**32 - 1)])
def test_wav_without_declared_length_is_read_completely(write_clip, riff, data, seconds):
    content = bytearray(write_clip(generate_noise(seconds)).read_bytes())
    content[4:8], content[40:44] = riff.to_bytes(4, "little"), data.to_bytes(4, "little")
    samples, _, note = read(bytes(content))
    assert np.array_equal(samples, generate_noise(seconds))
    assert note == ""


@pytest.mark.parametrize("format", ["WAV", "RF64", "FLAC", "AIFF", "AU", "CAF", "NIST"])
def test_concatenated_files_are_all_read(write_clip, format):
    parts = [generate_noise(seconds, seed) for seed, seconds in enumerate([1, 40, 0.5])]
    content = b"".join([write_clip(part, format=format).read_bytes() for part in parts])
    (path := write_clip(generate_noise(1))).write_bytes(content)
    for source in (path, content):
        samples, _, note = read(source)
        assert (np.array_equal(samples, np.concatenate(parts)), note) == (True, "")
    assert np.array_equal(read(path, start=41).samples, parts[2])


def test_span_crosses_concatenation_and_rate_change(write_clip):
    content = write_clip(generate_noise(1)).read_bytes() + write_clip(generate_tone(500, 8000), 8000).read_bytes()
    samples = read(content, start=0.5, end=1.5).samples
    assert np.array_equal(samples[:8000], generate_noise(1)[8000:])
    np.testing.assert_allclose(samples[9000:15000], generate_tone(500, SAMPLE_RATE)[1000:7000], atol=1e-3)
    assert len(samples) == SAMPLE_RATE


def test_data_after_stale_header_is_read_but_tag_is_not(write_clip):
    content = write_clip(generate_noise(1)).read_bytes()
    extra_data = (generate_noise(1, 1) * 32768).astype("<i2").tobytes()
    assert np.array_equal(read(content + extra_data).samples, np.concatenate([generate_noise(1), generate_noise(1, 1)]))
    assert np.array_equal(read(content + b"ID3" + extra_data).samples, generate_noise(1))


@pytest.mark.parametrize(("gain", "subtype"), [(30, "FLOAT"), (1e30, "FLOAT"), (1e300, "DOUBLE")])
def test_out_of_range_floats_are_scaled(write_clip, gain, subtype):
    samples = read(write_clip(gain * generate_tone(100, SAMPLE_RATE), subtype=subtype)).samples
    np.testing.assert_allclose(samples, 2 * generate_tone(100, SAMPLE_RATE), atol=1e-6)


def test_single_outlier_does_not_set_the_scale():
    samples = generate_noise(1) / 8
    samples[0] = 1e38
    assert np.array_equal(from_array(samples, SAMPLE_RATE).samples, np.concatenate([[1], samples[1:]]))


def test_unreadable_files_raise_with_cause(tmp_path, write_clip, capfd):
    (tmp_path / "empty").touch()
    (tmp_path / "text").write_text("path,gender\n" * 500)
    (tmp_path / "random").write_bytes(np.random.default_rng(0).bytes(200_000))
    write_clip(np.zeros(0)).rename(tmp_path / "header")
    write_clip(np.append(generate_noise(10), np.nan), subtype="FLOAT").rename(tmp_path / "nan")
    os.mkfifo(tmp_path / "pipe")
    causes = {
        "empty": "empty",
        "text": "not audio",
        "random": "not audio",
        "header": "no audio",
        "nan": "NaN",
    }
    for name, cause in (causes | {"pipe": "pipe", "": "directory", "absent": "no such file"}).items():
        with pytest.raises(AudioError) as exception_info:
            read(tmp_path / name)
        error = pickle.loads(pickle.dumps(exception_info.value))
        assert cause in error.cause
        assert str(error) == f"{tmp_path / name}: {error.cause}"
    assert capfd.readouterr().err == ""


def test_out_of_range_headers_are_rejected_under_memory_limit(tmp_path, write_clip):
    wav, flac = (
        write_clip(generate_noise(1)).read_bytes(),
        write_clip(generate_noise(1), 8000, format="FLAC").read_bytes(),
    )
    cases = {
        "sample rate": wav[:24] + (2**31 - 1).to_bytes(4, "little") + wav[28:],
        "1 Hz": wav[:24] + (1).to_bytes(4, "little") + wav[28:],
        "channels": wav[:22] + (1000).to_bytes(2, "little") + wav[24:],
        "hours": flac[:21] + bytes([flac[21] | 15]) + b"\xff" * 4 + flac[26:],
        "too long": flac[:22] + b"\xff" * 4 + flac[26:],
    }
    for cause, content in cases.items():
        (tmp_path / cause).write_bytes(content)
    script = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (2**29, 2**29))
from gender_torch.audio import AudioError, read
for name in sys.argv[1:]:
    try:
        print(read(name).note)
    except AudioError as error:
        print(error.cause)
print("torch" in sys.modules)
"""
    command = [sys.executable, "-c", script, *(tmp_path / cause for cause in cases)]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    *causes, torch = subprocess.check_output(command, text=True, env=environment).splitlines()
    assert all(expected in cause for expected, cause in zip(cases, causes, strict=True)), causes
    assert torch == "False"


def test_pcm_formats_do_not_import_ffmpeg(write_clip):
    script = "import sys, gender_torch.audio as a; a.read(sys.argv[1], 8000); print('av' in sys.modules)"
    assert (
        subprocess.check_output([sys.executable, "-c", script, write_clip(generate_noise(1))], text=True) == "False\n"
    )


def test_read_size_limit_does_not_apply_to_stream(write_clip, monkeypatch):
    monkeypatch.setattr(stream, "MAX_READ_SAMPLES", SAMPLE_RATE)
    path = write_clip(generate_noise(2))
    with pytest.raises(AudioError, match="too long"):
        read(path)
    assert len(read(path, start=1).samples) == SAMPLE_RATE
    assert sum(map(len, Stream(path))) == 2 * SAMPLE_RATE


@pytest.mark.parametrize("format", ["WAV", "MP3"])
@pytest.mark.parametrize("name", ["-", "-i", "concat:a|b", "pipe:0", "a%d.png", "é =,[x].raw", "caf\udce9.m3u8"])
def test_special_file_names_are_read(tmp_path, monkeypatch, write_clip, format, name):
    write_clip(generate_noise(1), subtype=None, format=format).rename(tmp_path / name)
    monkeypatch.chdir(tmp_path)
    assert len(read(name).samples) == SAMPLE_RATE
    assert list(find(".")) == [f"./{name}"]


def test_concurrent_reads_agree_and_close_their_files(tmp_path, write_clip):
    formats = ["WAV", "FLAC", "MP3", "OGG"] * 4
    paths = [
        write_clip(generate_noise(1, i), subtype=None, format=f).rename(tmp_path / str(i))
        for i, f in enumerate(formats)
    ]
    (tmp_path / "bad").write_bytes(b"RIFF\0\0\0\0WAVEfmt ")
    expected = [read(path, 8000).samples for path in paths]
    before = len(os.listdir("/dev/fd"))
    with ThreadPoolExecutor(4) as pool:
        assert np.array_equal(list(pool.map(lambda path: read(path, 8000).samples, paths)), expected)
    with pytest.raises(AudioError):
        Stream(tmp_path / "bad")
    with Stream(paths[0]), Stream(paths[2]):
        pass
    assert len(os.listdir("/dev/fd")) == before


@pytest.mark.parametrize(
    "convert_array",
    [
        lambda x: x.astype(np.int16),
        lambda x: x.astype(">i2"),
        lambda x: x.astype(np.int32) << 16,
        lambda x: x.astype(np.int32),
        lambda x: (x // 256 + 128).astype(np.uint8),
        lambda x: x.tolist(),
        lambda x: x.astype(float),
        lambda x: (x / 32768).astype(np.float16),
        lambda x: np.stack([x, x]) / 32768,
        lambda x: np.stack([x, -x], axis=1),
        lambda x: x[None],
    ],
)
def test_array_dtypes_and_shapes_give_equal_samples(convert_array):
    values = np.random.default_rng(0).integers(-100, 100, 1000) * 256
    samples, rate, _ = from_array(convert_array(values), SAMPLE_RATE)
    assert (samples.dtype, rate) == (np.float32, SAMPLE_RATE)
    assert np.array_equal(samples, values / 32768)


def test_array_matches_equivalent_file(write_clip):
    stereo = np.stack([generate_noise(10), generate_noise(10, 1)], axis=1)
    assert np.array_equal(from_array(stereo, SAMPLE_RATE, 8000).samples, read(write_clip(stereo), 8000).samples)
    assert np.array_equal(from_array(stereo.T, SAMPLE_RATE, channel=1).samples, generate_noise(10, 1))


@pytest.mark.parametrize(
    ("array", "rate"),
    [
        ([], SAMPLE_RATE),
        ([np.inf], SAMPLE_RATE),
        (["a"], SAMPLE_RATE),
        ([[1], [1, 2]], SAMPLE_RATE),
        (np.zeros((2, 2, 2)), SAMPLE_RATE),
        ([1], 16),
    ],
)
def test_invalid_arrays_are_rejected(array, rate):
    with pytest.raises(AudioError):
        from_array(array, rate)


def test_find_lists_recordings_in_order(tmp_path, write_clip):
    wav = write_clip(generate_noise(0.1)).read_bytes()
    root = tmp_path / "corpus"
    listed = {
        "a/EMPTY.WAV": b"",
        "a/b/bare": wav,
        "b.dat": wav,
        "corrupt.mp3": b"oops",
        "corrupt.mp4": b"oops",
    }
    skipped = {
        "._b.wav": wav,
        ".hidden/c.wav": wav,
        "README": b"Good morning" * 50,
        "code.ts": b"let x = 1",
        "photo.jpg": b"\xff\xd8\xff\xe0" + bytes(500),
        "photo.heic": b"\0\0\0\x18ftypheic" + bytes(500),
        "table.csv": "path,gender\n".encode("utf-16") * 50,
    }
    for name, content in (listed | skipped).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    (root / "a/loop").symlink_to(root)
    (root / "above").symlink_to(tmp_path)
    (root / "self").symlink_to("self")
    (root / "link").symlink_to("a/b")
    os.mkfifo(root / "pipe")
    os.mkfifo(root / "pipe.wav")
    assert list(find(root)) == [str(root / name) for name in [*listed, "link/bare", "pipe.wav"]]


def test_find_lists_unreadable_directory(tmp_path, monkeypatch):
    (tmp_path / "locked").mkdir()

    def deny_locked_directory(function, path):
        if path.endswith("locked"):
            raise PermissionError(13, "Permission denied")
        return function(path)

    for function in (os.listdir, os.scandir):  # root can list any real directory
        monkeypatch.setattr(os, function.__name__, partial(deny_locked_directory, function))
    (path,) = find(tmp_path)
    with pytest.raises(AudioError, match="locked: permission denied"):
        read(path)


def test_open_file_is_read_completely_from_any_position(tmp_path):
    samples = generate_noise(0.1)
    for file in (io.BytesIO(), (tmp_path / "clip").open("w+b")):
        with file:
            soundfile.write(file, samples, SAMPLE_RATE, format="WAV")
            for position in (file.tell(), 0, 4):
                file.seek(position)
                assert np.array_equal(read(file).samples, samples)
                assert file.tell() == position


def test_open_pipe_is_read(write_clip):
    read_descriptor, write_descriptor = os.pipe()
    with open(write_descriptor, "wb") as writer:
        writer.write(write_clip(generate_noise(0.1)).read_bytes())
    with open(read_descriptor, "rb") as reader:
        assert np.array_equal(read(reader).samples, generate_noise(0.1))


def test_second_thread_gives_the_same_samples_and_ends_with_the_stream(write_clip):
    path, thread_count = write_clip(generate_noise(200).reshape(-1, 2)), threading.active_count()
    with Stream(path, 8000, may_use_thread=True) as blocks:
        np.testing.assert_array_equal(np.concatenate(list(blocks)), read(path, 8000).samples)
    with Stream(path, 8000, may_use_thread=True) as blocks:
        assert len(list(islice(blocks, 6))) == 6 and threading.active_count() > thread_count
    assert threading.active_count() <= thread_count


def test_error_in_the_second_thread_reaches_the_caller(write_clip):
    path = write_clip(np.append(generate_noise(60), np.nan), subtype="FLOAT")
    with Stream(path, 8000, may_use_thread=True) as blocks, pytest.raises(AudioError, match="contains NaN"):
        list(blocks)
