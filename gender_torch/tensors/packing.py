"""Sequences of unequal length, concatenated along their first axis, and index arithmetic on them.

Throughout, `lengths` is (sequence_count,), int64 and on the CPU, and `row_count` is its sum.
No function waits for a CUDA device.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from gender_torch.errors import InputError


class PackedSequences(NamedTuple):
    values: Tensor  # (row_count, ...)
    lengths: Tensor  # (sequence_count,)

    @classmethod
    def from_list(cls, sequences: Sequence[Tensor]) -> Self:
        """Pack `sequences`, each (length, ...)."""
        return cls(torch.cat(list(sequences)), torch.tensor([len(sequence) for sequence in sequences]))

    def to_list(self) -> list[Tensor]:
        """Return a view (length, ...) of each sequence."""
        return list(self.values.split(self.lengths.tolist()))


class PaddedLayout(NamedTuple):
    """Converts between packed rows (row_count, dim) and a batch (sequence_count, max_length, dim) padded with zeros."""

    is_row: Tensor  # (sequence_count, max_length), false for padding
    packed_rows: Tensor  # (sequence_count, max_length); row_count for padding
    padded_rows: Tensor  # (row_count,), in the flattened batch

    @classmethod
    def from_lengths(cls, lengths: Tensor, device: torch.device, max_length: int | None = None) -> Self:
        """Return the layout, on `device`, of sequences with `lengths`. `max_length` defaults to the largest of them."""
        is_row = torch.arange(max_length or int(lengths.max())) < lengths[:, None]
        padded_rows = is_row.flatten().nonzero()[:, 0]
        packed_rows = torch.full(is_row.shape, len(padded_rows)).masked_scatter_(is_row, torch.arange(len(padded_rows)))
        return cls(*(copy_to_device(table, device) for table in (is_row, packed_rows, padded_rows)))

    def pad_rows(self, values: Tensor) -> Tensor:
        if len(values) == self.is_row.numel():
            return values.unflatten(0, self.is_row.shape)
        return gather_rows(F.pad(values, (0, 0, 0, 1)), self.packed_rows)

    def pack_rows(self, values: Tensor) -> Tensor:
        rows = values.flatten(0, 1)
        return rows if len(rows) == len(self.padded_rows) else rows.index_select(0, self.padded_rows)


def remove_padding(samples: Tensor, lengths: Tensor | None, allow_channels: bool = False) -> list[Tensor]:
    """Return the first `lengths[i]` values of each row of `samples` (batch, sample_count); None keeps all.

    `allow_channels` also accepts (batch, channel_count, sample_count).
    """
    if samples.dim() != 2 and not (allow_channels and samples.dim() == 3):
        raise InputError(f"samples must have shape (batch, sample_count), got {tuple(samples.shape)}")
    if lengths is None:
        return list(samples)
    lengths, max_length = torch.as_tensor(lengths).cpu(), samples.shape[-1]
    if (
        lengths.shape != samples.shape[:1]
        or lengths.is_floating_point()
        or lengths.ne(lengths.clamp(0, max_length)).any()
    ):
        raise InputError(f"lengths must be {len(samples)} integers from 0 to {max_length}, got {lengths}")
    return [row[..., :length] for row, length in zip(samples, lengths.tolist(), strict=True)]


def get_start_rows(lengths: Tensor) -> Tensor:
    """Return the first row of each sequence (sequence_count,)."""
    return lengths.cumsum(0) - lengths


def copy_to_device(values: Tensor, device: torch.device) -> Tensor:
    """Return `values` on `device`. Unlike `Tensor.to`, a copy to CUDA does not wait for the work that is queued."""
    if values.is_cpu and device.type == "cuda":
        values = values.contiguous().pin_memory()
    return values.to(device, non_blocking=device.type in ("cuda", "meta"))


def repeat_for_rows(values: Tensor, lengths: Tensor, device: torch.device) -> Tensor:
    """Return for each row (row_count,), on `device`, its sequence's element of the CPU `values` (sequence_count,)."""
    if device.type == "cpu":
        return values.repeat_interleave(lengths)
    values, counts = copy_to_device(torch.stack([values, lengths]), device)
    return values.repeat_interleave(counts, output_size=int(lengths.sum()))


def get_sequence_indices(lengths: Tensor, device: torch.device) -> Tensor:
    """Return the index of the sequence that each row belongs to (row_count,), on `device`."""
    return repeat_for_rows(torch.arange(len(lengths)), lengths, device)


def get_row_bounds(lengths: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the first and the last row of each row's sequence, both (row_count,) and on `device`."""
    ends = lengths.cumsum(0)
    return repeat_for_rows(ends - lengths, lengths, device), repeat_for_rows(ends - 1, lengths, device)


def concatenate_ranges(starts: Tensor, lengths: Tensor, device: torch.device | None = None) -> Tensor:
    """Return the integers in [starts[i], starts[i] + lengths[i]) for each i, concatenated (row_count,), on `device`."""
    offsets = repeat_for_rows(starts - get_start_rows(lengths), lengths, device or lengths.device)
    return offsets + torch.arange(len(offsets), device=offsets.device)


def get_neighbor_rows(lengths: Tensor, distances: Sequence[int], device: torch.device) -> Tensor:
    """Return the rows t − d, t and t + d for each distance d and row t, clamped to the sequence of t.

    The result is (len(distances), row_count, 3), on `device`.
    """
    first_rows, last_rows = get_row_bounds(lengths, device)
    rows = torch.arange(len(first_rows), device=device)
    offsets = copy_to_device(torch.tensor(distances, dtype=torch.long), device)[:, None]
    before, after = (rows - offsets).maximum(first_rows), (rows + offsets).minimum(last_rows)
    return torch.stack([before, rows.expand_as(before), after], -1)


def gather_rows(values: Tensor, rows: Tensor) -> Tensor:
    """Return `values[rows]` for `rows` of any shape. It is faster than indexing, and its gradient is deterministic."""
    return values.index_select(0, rows.flatten()).unflatten(0, rows.shape)


def compute_sliding_max(values: Tensor, lengths: Tensor, distances: Sequence[int]) -> Tensor:
    """Return the maximum of `values` (row_count, ...) over t − d, t and t + d, applied for each of `distances` in turn.

    With distances 1, 3, 9, … this is the maximum within `sum(distances)` rows of t, in the same sequence.
    """
    for rows in get_neighbor_rows(lengths, distances, values.device):
        values = gather_rows(values, rows.T).amax(0)
    return values


def compute_distance_from_max(values: Tensor, lengths: Tensor) -> Tensor:
    """Return the maximum of each row's sequence minus `values` (row_count,)."""
    indices = get_sequence_indices(lengths, values.device)
    return values.new_full(lengths.shape, -math.inf).scatter_reduce(0, indices, values, "amax")[indices] - values


def batch_by_size[T](
    items: Iterable[T], get_size: Callable[[T], int], target_size: int, max_counts: Iterable[int] = ()
) -> Iterator[list[T]]:
    """Lazily yield consecutive `items` in batches, each ending when its total `get_size` reaches `target_size`.

    Batch i also ends at `max_counts[i]` items, if there is such a count.
    """
    max_counts = iter(max_counts)
    batch, total_size, max_count = [], 0, next(max_counts, math.inf)
    for item in items:
        batch.append(item)
        total_size += get_size(item)
        if total_size >= target_size or len(batch) >= max_count:
            yield batch
            batch, total_size, max_count = [], 0, next(max_counts, math.inf)
    if batch:
        yield batch
