"""Features that are extracted once, in parallel, and read through memory maps.

The cache is a directory of immutable shards. Each is written atomically under a unique name, so concurrent and killed
runs need no locks. A shard's name identifies the feature config, and an entry's key the file's path, size and
timestamps, so a change to either causes a cache miss.
"""

import contextlib
import hashlib
import json
import os
import secrets
import tempfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce
from pathlib import Path

import numpy as np
import safetensors
import torch
from torch import Tensor

from gender_torch import __version__, audio, concurrency, corpora, files, plugins
from gender_torch.corpora import Utterance
from gender_torch.features.framing import Features
from gender_torch.features.silence import join_spans
from gender_torch.inference.batching import build_tasks
from gender_torch.inference.sources import estimate_byte_count
from gender_torch.tensors.packing import PackedSequences, batch_by_size
from gender_torch.training.utf8_paths import open_utf8_path

SHARD_BYTES = 16 << 20
SUFFIX = ".features"
# Shards and their temporary files. No other file is ever evicted.
CACHE_FILE_PATTERNS = (f"{'[0-9a-f]' * 16}-*{SUFFIX}", f".*.part{SUFFIX}")

Entry = tuple[Tensor | None, str]  # the features, or None if the file is unreadable; the error or decoder warning


class FeatureCache:
    """Extracts `features`, and stores up to `gigabytes` of them in `directory`, or none if that is None.

    Shards that do not fit become unlinked files in `scratch_directory`. `writer_count` processes share the capacity.
    """

    def __init__(
        self,
        features: Features,
        directory: Path | None,
        gigabytes: float,
        scratch_directory: Path,
        writer_count: int = 1,
    ) -> None:
        self.features, self.directory, self.scratch_directory = features, directory, scratch_directory
        self.writer_count = writer_count
        self.device = next(features.buffers(), torch.zeros(())).device
        # Learned filters are the only part of a feature set that its config does not determine.
        weights = [
            hashlib.blake2b(value.cpu().numpy().tobytes()).hexdigest() for value in features.state_dict().values()
        ]
        config = json.dumps(features.config.to_dict(), sort_keys=True) + plugins.compute_plugin_version(features.config)
        self.prefix = f"{_compute_digest(__version__, config, weights) % 2**64:016x}-"
        self.available_bytes = int(gigabytes * 1e9)
        self.evictable_sizes: dict[Path, int] = {}  # shards that this run does not use, least recently used first

    def fetch_features(
        self, utterances: Sequence[Utterance], on_progress: Callable[[int], object] = int
    ) -> list[Entry]:
        """Return the features (frame_count, dim) of `utterances` on the CPU.

        `on_progress` receives the number of additional utterances that are complete.
        """
        keys = [_compute_cache_key(utterance) for utterance in utterances]
        requested_utterances = dict(zip(keys, utterances, strict=True))
        entries = self._read_cached_entries(requested_utterances)
        on_progress(len(entries))
        misses = [(key, utterance) for key, utterance in requested_utterances.items() if key not in entries]

        def extract_entries() -> Iterator[tuple[int, tuple[Tensor, str]]]:
            tasks = build_tasks(misses, lambda item: estimate_byte_count(item[1]))
            for task_entries in concurrency.ordered_map(self._extract_task, tasks):
                on_progress(len(task_entries))
                for key, (values, message) in task_entries.items():
                    if values is None:
                        entries[key] = None, message
                    else:
                        yield key, (values, message)

        for shard in batch_by_size(extract_entries(), lambda item: item[1][0].nbytes, SHARD_BYTES):
            entries.update(self._write_shard(dict(shard)))
        return [entries[key] for key in keys]

    @torch.no_grad()
    def _extract_task(self, task: list[tuple[int, Utterance]]) -> dict[int, Entry]:
        entries: dict[int, Entry] = {}
        clips, warnings = [], {}
        for key, utterance in task:
            try:
                decoded = corpora.read_utterance(utterance, self.features.sample_rate)
            except audio.AudioError as error:
                entries[key] = None, error.cause
            else:
                spans = self.features.find_signal_spans(decoded.samples)
                clips.append(torch.from_numpy(join_spans(decoded.samples, spans, in_place=True)))
                warnings[key] = decoded.note
        if clips:
            if self.device.type != "cpu":  # one copy for the task
                samples, sample_counts = PackedSequences.from_list(clips)
                clips = PackedSequences(samples.to(self.device), sample_counts).to_list()
            values, lengths = self.features.packed(clips)
            for key, clip_values in zip(warnings, PackedSequences(values.cpu(), lengths).to_list(), strict=True):
                entries[key] = clip_values, warnings[key]
        return entries

    def _read_cached_entries(self, requested_keys: Mapping[int, object]) -> dict[int, Entry]:
        entries: dict[int, Entry] = {}
        shards = []
        for path in (
            path for pattern in CACHE_FILE_PATTERNS if self.directory for path in self.directory.glob(pattern)
        ):
            with contextlib.suppress(OSError):  # another run may evict it at any time
                shards.append((path.stat().st_mtime, path.stat().st_size, path))
        for _, size, path in sorted(shards):
            previous_count = len(entries)
            if path.name.startswith(self.prefix):
                with contextlib.suppress(OSError, RuntimeError, KeyError, ValueError, safetensors.SafetensorError):
                    entries.update(_read_shard(path, requested_keys))
            self.available_bytes -= size
            if len(entries) == previous_count:
                self.evictable_sizes[path] = size
            else:
                with contextlib.suppress(OSError):
                    os.utime(path)
        self._reserve_bytes(0)
        return entries

    def _reserve_bytes(self, size: int) -> bool:
        """Evict shards until `size` bytes are available. Return False, evicting none, if that is impossible."""
        if self.available_bytes + sum(self.evictable_sizes.values()) < size and size:
            return False
        while self.available_bytes < size and self.evictable_sizes:
            path = next(iter(self.evictable_sizes))
            self.available_bytes += self.evictable_sizes.pop(path)
            with contextlib.suppress(OSError):
                path.unlink()
        self.available_bytes -= size
        return True

    def _write_shard(self, entries: dict[int, tuple[Tensor, str]]) -> dict[int, Entry]:
        """Return `entries` with their tensors memory-mapped from a new shard."""
        content = _serialize_shard(entries)
        if self.directory and self._reserve_bytes(len(content) * self.writer_count):
            path = self.directory / f"{self.prefix}{secrets.token_hex(8)}{SUFFIX}"
            with contextlib.suppress(OSError, RuntimeError):  # if the cache is full or read-only, use the fallback
                self.directory.mkdir(parents=True, exist_ok=True)
                files.write(path, content)
                return _read_shard(path, entries, verify_checksum=False)
        with tempfile.TemporaryDirectory(dir=self.scratch_directory, ignore_cleanup_errors=True) as directory:
            files.write(path := Path(directory, f"shard{SUFFIX}"), content)
            return _read_shard(path, entries, verify_checksum=False)


def _compute_digest(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(ascii(parts).encode(), digest_size=8).digest(), signed=True)


def _compute_cache_key(utterance: Utterance) -> int:
    try:
        status = os.stat(utterance.path)
        state = status.st_size, status.st_mtime_ns, status.st_ctime_ns
    except (OSError, ValueError):
        state = None
    return _compute_digest(os.path.abspath(utterance.path), state, utterance.start, utterance.end, utterance.channel)


def _compute_checksum(arrays: Mapping[str, Sequence[np.ndarray]]) -> str:
    """Return the CRC-32 of each tensor of `arrays`, which is the concatenation of its parts."""
    return " ".join(str(reduce(lambda crc, part: zlib.crc32(part, crc), arrays[name], 0)) for name in sorted(arrays))


def _serialize_shard(entries: Mapping[int, tuple[Tensor, str]]) -> bytes:
    """Return a safetensors file of `entries`. This copies the features once, and the library would three times."""
    clips = [np.ascontiguousarray(values.numpy()) for values, _ in entries.values()]
    lengths = np.array(list(map(len, clips)), np.int64)
    arrays = {"keys": [np.array(list(entries), np.int64)], "lengths": [lengths], "values": clips}
    warnings = {str(key): warning for key, (_, warning) in entries.items() if warning}
    header: dict[str, object] = {"__metadata__": warnings | {"checksum": _compute_checksum(arrays)}}
    end = 0
    for name, parts in arrays.items():
        start, end = end, end + sum(part.nbytes for part in parts)
        dtype, shape = (
            f"{parts[0].dtype.kind.upper()}{8 * parts[0].itemsize}",
            (sum(map(len, parts)), *parts[0].shape[1:]),
        )
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)  # aligns the tensors
    return b"".join([len(text).to_bytes(8, "little"), text, *(x.data for parts in arrays.values() for x in parts)])


def _read_shard(path: Path, requested_keys: Mapping[int, object], verify_checksum: bool = True) -> dict[int, Entry]:
    with open_utf8_path(path) as name, safetensors.safe_open(name, "pt") as shard:
        keys, metadata = shard.get_tensor("keys").tolist(), shard.metadata() or {}
        if requested_keys.keys().isdisjoint(keys):
            return {}
        tensors = {key: shard.get_tensor(key) for key in ("keys", "lengths", "values")}
    if (
        verify_checksum
        and _compute_checksum({name: [x.numpy()] for name, x in tensors.items()}) != metadata["checksum"]
    ):
        raise ValueError(f"{path}: checksum mismatch")
    clips = zip(keys, PackedSequences(tensors["values"], tensors["lengths"]).to_list(), strict=True)
    return {key: (values, metadata.get(str(key), "")) for key, values in clips if key in requested_keys}
