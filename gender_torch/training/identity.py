"""What determines a run's result. A checkpoint stores it, and a run that differs from it cannot be resumed."""

import hashlib
import os
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import batched, chain
from typing import Any

import torch
from torch import Tensor

from gender_torch import concurrency
from gender_torch.corpora import Utterance
from gender_torch.training.distributed import ProcessGroup

SETTING_KEYS = ("features", "model", "detector", "gender", "study", "seed", "use_format_1_calibration")
READ_BLOCK_BYTES = 1 << 20
FILES_PER_TASK = 64
# Directories are omitted, so that a corpus may be moved.
METADATA_GETTERS: dict[str, Callable[[Utterance], object]] = {
    "file names": lambda utterance: os.path.basename(utterance.path),
    "labels": lambda utterance: utterance.label or utterance.gender,
    "speakers": lambda utterance: utterance.speaker,
    "splits": lambda utterance: utterance.split,
    "spans": lambda utterance: (utterance.start, utterance.end),
    "channels": lambda utterance: utterance.channel,
}


def select_identity_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of the composed `settings` that affect the result."""
    return {key: settings.get(key) for key in SETTING_KEYS} | {"data": {**settings["data"], "path": None}}


def inherit_settings(settings: dict[str, Any], saved: Mapping[str, Any], explicit_keys: Collection[str]) -> None:
    """Copy the `saved` identity's values to `settings`, except at the dotted `explicit_keys`.

    A resumed run thereby keeps the defaults of the release that started it.
    """
    for key in (settings.keys() & saved.keys()).difference(explicit_keys):
        if isinstance(settings[key], dict) and isinstance(saved[key], dict):
            nested_keys = [name.removeprefix(f"{key}.") for name in explicit_keys if name.startswith(f"{key}.")]
            inherit_settings(settings[key], saved[key], nested_keys)
        else:
            settings[key] = saved[key]


def compute_file_checksums(paths: Collection[str], group: ProcessGroup) -> dict[str, int]:
    """Return the CRC-32 of each of `paths`, or 0 for one that cannot be read. Each rank of `group` reads a shard."""
    tasks = batched(group.get_shard(sorted(paths)), FILES_PER_TASK)
    results = concurrency.ordered_map(lambda task: [(path, _compute_file_checksum(path)) for path in task], tasks)
    return dict(group.gather_lists(list(chain.from_iterable(results))))


def build_corpus_fingerprint(utterances: Sequence[Utterance], file_checksums: Mapping[str, int]) -> dict[str, Tensor]:
    """Return checksums (utterance_count,) of each property of `utterances`, and of the files in `file_checksums`."""
    checksums = {
        name: [zlib.crc32(ascii(get_value(utterance)).encode()) for utterance in utterances]
        for name, get_value in METADATA_GETTERS.items()
    }
    checksums["audio"] = [file_checksums.get(utterance.path, 0) for utterance in utterances]
    return {name: torch.tensor(values, dtype=torch.int64).int() for name, values in checksums.items()}


def list_differences(
    saved: Mapping[str, Any], current: Mapping[str, Any], utterances: Sequence[Utterance]
) -> list[str]:
    """Describe how the `current` identity, whose corpus has `utterances`, differs from the `saved` one."""
    if differences := list(_list_changed_values({**saved, "fingerprint": {}}, current)):
        return differences
    if "corpus" in saved and saved["corpus"] != _compute_format_1_digest(utterances):
        return ["the corpus's file names, labels, splits, spans or channels"]
    for name, saved_checksums in saved.get("fingerprint", {}).items():
        if len(saved_checksums) != len(utterances):
            return [f"the number of recordings (was {len(saved_checksums)}, is {len(utterances)})"]
        indices = (saved_checksums != current["fingerprint"][name]).nonzero()[:, 0].tolist()
        # The audio is compared last, and only if the metadata, which select the training files, are equal.
        if indices and not (name == "audio" and differences):
            differences.append(f"the {name} of {len(indices)} recordings, such as {utterances[indices[0]].name}")
    return differences


def _list_changed_values(saved: Any, current: Any, key: str = "") -> Iterator[str]:
    """A key that only one side has, as after an upgrade, is not a change."""
    if isinstance(saved, Mapping) and isinstance(current, Mapping):
        for name in sorted(saved.keys() & current.keys()):
            yield from _list_changed_values(saved[name], current[name], f"{key}.{name}" if key else name)
    elif saved != current:
        yield f"{key} (was {saved}, is {current})"


def _compute_format_1_digest(utterances: Sequence[Utterance]) -> str:
    rows = [(os.path.basename(u.path), u.gender, u.split, u.start, u.end, u.channel) for u in utterances]
    return hashlib.sha256(ascii(rows).encode()).hexdigest()


def _compute_file_checksum(path: str) -> int:
    checksum = 0
    if os.path.isfile(path):  # opening a pipe would block
        try:
            with open(path, "rb", buffering=0) as file:
                while block := file.read(READ_BLOCK_BYTES):
                    concurrency.raise_if_cancelled()
                    checksum = zlib.crc32(block, checksum)
        except OSError:
            return 0
    return checksum
