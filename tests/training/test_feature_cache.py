"""The feature cache returns the same values as a fresh extraction, including when it is unusable."""

import errno
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import soundfile
import torch

from gender_torch import audio
from gender_torch.corpora import Utterance
from gender_torch.features.cepstra import LPCC, MFCC
from gender_torch.features.config import LinearPredictionConfig
from gender_torch.features.framing import Waveform
from gender_torch.features.ica import FilterEnergies
from gender_torch.training import feature_cache

CLIP_SHARD_BYTES = 97 * 26 * 4 + 400  # upper bound for a shard with one clip


def write_noise(path, seed, seconds=1):
    soundfile.write(path, np.random.default_rng(seed).uniform(-0.5, 0.5, 8000 * seconds), 8000)
    return Utterance(str(path))


@pytest.fixture
def clips(tmp_path):
    return [write_noise(tmp_path / f"{seed}.wav", seed) for seed in range(6)]


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def count_decodes(tmp_path, cache):
    """Fetches features, compares them with a fresh extraction, and returns the number of decoded files."""

    def fetch_features(clips, features=None, directory=cache, size=1e9, writer_count=1):
        features = features or MFCC(8000)
        with mock.patch.object(audio, "read", wraps=audio.read) as read:
            entries = feature_cache.FeatureCache(
                features, directory, size / 1e9, tmp_path, writer_count
            ).fetch_features(clips)
        for clip, (values, _) in zip(clips, entries, strict=True):
            decoded_audio = audio.read(clip.path, features.sample_rate, start=clip.start, end=clip.end)
            assert torch.equal(values, features.packed([torch.from_numpy(decoded_audio.samples)])[0])
        return read.call_count

    return fetch_features


def test_only_changed_entries_are_extracted_again(clips, count_decodes):
    assert [count_decodes(clips[:4]), count_decodes(clips), count_decodes(clips[::-1])] == [4, 2, 0]
    before = os.stat(clips[0].path)
    write_noise(clips[0].path, 99)
    os.utime(clips[0].path, ns=(before.st_atime_ns, before.st_mtime_ns))  # as `cp -p` does
    assert count_decodes(clips) == 1
    assert count_decodes([clips[1]._replace(start=0.25), clips[1]._replace(end=0.5), clips[1]]) == 2
    feature_sets = [MFCC(16000), MFCC(8000, hop_ms=5), MFCC(8000, channels=20), MFCC(8000, preemphasis=0.9), LPCC(8000)]
    feature_sets += [MFCC(8000, energy_range_db=20), LPCC(8000, prediction=LinearPredictionConfig(noise_floor=0.1))]
    feature_sets += [FilterEnergies(size=8), FilterEnergies(size=8)]
    feature_sets[-1].filters.neg_()[0] *= 2
    assert [count_decodes(clips[:1], features) for features in feature_sets] == [1] * 9


def test_decoder_errors_and_warnings_are_reported_on_cache_hits(clips, cache, tmp_path):
    Path(clips[0].path).write_bytes(Path(clips[0].path).read_bytes()[:9000])
    Path(clips[1].path).write_text("not audio")
    for _ in range(2):
        (truncated, warning), (missing, cause) = feature_cache.FeatureCache(
            MFCC(8000), cache, 1, tmp_path
        ).fetch_features(clips[:2])
        assert (len(truncated), missing) == (53, None)
        assert warning and cause


def test_eviction_removes_only_least_recently_used_shards(clips, count_decodes, cache):
    cache.mkdir()
    (cache / "mine.features").write_text("kept")
    for clip in (clips[0], clips[1], clips[0], clips[2]):
        for path in cache.iterdir():
            os.utime(path, (0, path.stat().st_mtime - 10))
        count_decodes([clip], size=2 * CLIP_SHARD_BYTES)
    assert [count_decodes([clip], size=2 * CLIP_SHARD_BYTES) for clip in (clips[0], clips[2], clips[1])] == [0, 0, 1]
    assert count_decodes(clips, size=2 * CLIP_SHARD_BYTES) == 4
    assert sum(path.stat().st_size for path in cache.iterdir()) <= 2 * CLIP_SHARD_BYTES
    assert (cache / "mine.features").exists()


def test_ranks_share_the_capacity(clips, count_decodes):
    shards = [clips[:1], clips[1:2], clips[2:3]]
    assert [count_decodes(shard, size=4 * CLIP_SHARD_BYTES, writer_count=2) for shard in shards * 2] == [
        1,
        1,
        1,
        0,
        0,
        0,
    ]


def test_the_umask_is_respected(clips, count_decodes, cache):
    before = os.umask(0o027)
    try:
        count_decodes(clips)
    finally:
        os.umask(before)
    assert [path.stat().st_mode & 0o777 for path in (cache, *cache.iterdir())] == [0o750, 0o640]


@pytest.mark.parametrize("condition", ["off", "small", "unwritable", "full"])
def test_unusable_cache_leaves_no_files(clips, count_decodes, cache, tmp_path, condition):
    def write_bytes(path, content, original=Path.write_bytes):
        original(path, content[:100] if path.parent == cache else content)
        if path.parent == cache:
            raise OSError(errno.ENOSPC, "No space left on device")

    directory = {"off": None, "unwritable": Path(clips[0].path, "cache")}.get(condition, cache)
    with mock.patch.object(Path, "write_bytes", write_bytes if condition == "full" else Path.write_bytes):
        assert [
            count_decodes(clips, directory=directory, size=10 if condition == "small" else 1e9) for _ in range(2)
        ] == [6, 6]
    assert {str(path) for path in tmp_path.rglob("*") if path.is_file()} == {clip.path for clip in clips}


def test_a_damaged_shard_is_never_used(clips, count_decodes, cache):
    count_decodes(clips[:1])
    (path,) = cache.iterdir()
    content = path.read_bytes()
    variants = [b"", content[:5000], content[:-4000] + bytes(4000)]
    variants += [content[:offset] + bytes([content[offset] ^ 4]) + content[offset + 1 :] for offset in range(0, 400, 3)]
    for damaged_content in variants:
        for other in cache.iterdir():
            other.unlink()
        path.write_bytes(damaged_content)
        count_decodes(clips[:1])


def test_concurrent_eviction_does_not_corrupt_values(clips, cache, tmp_path, monkeypatch):
    def fetch_features(index):
        entries = feature_cache.FeatureCache(MFCC(8000), cache, 3 * CLIP_SHARD_BYTES / 1e9, tmp_path).fetch_features(
            clips[index % 3 :: 2]
        )
        return [values for values, _ in entries]

    monkeypatch.setattr(feature_cache, "SHARD_BYTES", 1)
    expected = [fetch_features(index) for index in range(3)]
    with ThreadPoolExecutor(3) as pool:
        torch.testing.assert_close(list(pool.map(fetch_features, range(30))), expected * 10, rtol=0, atol=0)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("cached", [True, False])
def test_features_are_not_held_in_private_memory(cache, tmp_path, monkeypatch, cached):
    def get_private_bytes():
        return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    monkeypatch.setattr(feature_cache, "SHARD_BYTES", 1 << 20)
    clip = write_noise(tmp_path / "long.wav", 0, seconds=30)
    spans = [clip._replace(start=n / 8000) for n in range(300)]
    store = feature_cache.FeatureCache(Waveform(8000), cache if cached else None, 1, tmp_path)
    store.fetch_features(spans[:50])
    before, entries = get_private_bytes(), store.fetch_features(spans[50:])
    assert all(values.sum().isfinite() for values, _ in entries)
    assert get_private_bytes() - before < sum(values.nbytes for values, _ in entries) / 4
