"""All segments of a set of waveforms, indexed like the rows of a matrix that is never materialized."""

import math
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

import torch
from torch import Tensor

from gender_torch.tensors.device import allocate_floats

SILENCE_TOLERANCE = 1e-6  # a sample difference below this fraction of a clip's peak is resampling error
EXCERPT_SEGMENT_COUNT = 2048  # consecutive segments that a full pool keeps or drops together
MAX_SAMPLE_VALUE_COUNT = 1 << 23  # in the sample on which a basis is measured: 131,072 segments of 64


class Rows(Protocol):
    """The interface of training data, which a (row_count, dim) tensor and a `SegmentPool` implement."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def device(self) -> torch.device: ...

    def index_select(self, dim: int, index: Tensor) -> Tensor: ...


class SegmentPool:
    """The segments of `size` samples at every offset of `clips`, each (sample_count,), stored on `device`.

    Each clip is pre-emphasized with the coefficient `preemphasis` and scaled to unit power. No segment spans two
    clips or overlaps digital silence. Clips are consumed one at a time and stored once, in float32.

    With `max_segment_count`, the pool keeps at most about that many segments, so its memory is bounded: a reservoir
    sample, drawn with `seed`, in which every segment is equally likely. `total_segment_count` and `total_sample_count`
    include what was dropped.
    """

    def __init__(
        self,
        clips: Iterable[Tensor],
        size: int,
        preemphasis: float,
        device: torch.device | str = "cpu",
        max_segment_count: int | None = None,
        seed: int = 0,
    ) -> None:
        self.total_segment_count = self.total_sample_count = 0

        def iter_parts() -> Iterator[Tensor]:
            for clip in clips:
                for part in normalize_clip(clip, size, preemphasis):
                    self.total_segment_count += len(part) - size + 1
                    self.total_sample_count += len(part)
                    yield part

        if max_segment_count is None:
            samples, lengths = _concatenate_parts(iter_parts())
        else:
            excerpt_count = -(-max_segment_count // EXCERPT_SEGMENT_COUNT)
            samples, lengths = _sample_excerpts(iter_parts(), size, excerpt_count, seed)
        segment_counts = [length - size + 1 for length in lengths]
        self.samples = samples.to(device)
        self.ends = torch.tensor(segment_counts, dtype=torch.long, device=device).cumsum(0)
        self.shape, self.device = (sum(segment_counts), size), self.samples.device

    def index_select(self, dim: int, index: Tensor) -> Tensor:
        """Return the segments (len(index), size) at `index`. `dim` must be 0."""
        size = self.shape[1]
        starts = index.add(torch.searchsorted(self.ends, index, right=True), alpha=size - 1)
        return self.samples.unfold(0, size, 1).index_select(dim, starts)


def _concatenate_parts(parts: Iterable[Tensor]) -> tuple[Tensor, list[int]]:
    """Return the float32 `parts` concatenated, and their lengths. Only one of them is in memory at a time."""
    storage, lengths = bytearray(), []
    for part in parts:
        torch.frombuffer(packed := bytearray(part.nbytes), dtype=torch.float32).copy_(part)
        storage += packed
        lengths.append(len(part))
    return torch.frombuffer(storage, dtype=torch.float32) if storage else torch.zeros(0), lengths


def _sample_excerpts(parts: Iterable[Tensor], size: int, excerpt_count: int, seed: int) -> tuple[Tensor, list[int]]:
    """Cut `parts` into excerpts that overlap by `size` − 1. Concatenate `excerpt_count` of them, or all in order."""
    excerpt_length = EXCERPT_SEGMENT_COUNT + size - 1
    reservoir = allocate_floats(excerpt_count * excerpt_length)  # its untouched part costs no memory
    lengths: list[int] = []
    generator, seen_count = random.Random(seed), 0
    for part in parts:
        for start in range(0, len(part) - size + 1, EXCERPT_SEGMENT_COUNT):
            index = seen_count if seen_count < excerpt_count else generator.randrange(seen_count + 1)
            seen_count += 1
            if index < excerpt_count:
                offset, length = index * excerpt_length, min(excerpt_length, len(part) - start)
                reservoir[offset : offset + length] = part[start : start + length]
                lengths[index : index + 1] = [length]
    end = 0
    for index, length in enumerate(lengths):
        offset = index * excerpt_length
        reservoir[end : (end := end + length)] = reservoir[offset : offset + length].clone()
    return reservoir[:end], lengths


def normalize_clip(clip: Tensor, size: int, preemphasis: float) -> list[Tensor]:
    """Return the pre-emphasized results of `split_on_silence(clip, size)`, scaled together to unit power."""
    parts = [apply_preemphasis(part, preemphasis) for part in split_on_silence(clip.detach().float().cpu(), size)]
    if parts:
        peak = max(map(_compute_peak, parts))  # so that no square underflows
        energy = sum(float(part.div_(peak).square().sum()) for part in parts)
        for part in parts:
            part.div_(math.sqrt(energy / sum(map(len, parts))))
    return parts


def _compute_peak(samples: Tensor) -> float:
    minimum, maximum = samples.aminmax()
    return max(float(maximum), -float(minimum))


def apply_preemphasis(samples: Tensor, coefficient: float) -> Tensor:
    """Return x[n] − `coefficient`·x[n − 1] for `samples` (..., sample_count), without the first sample."""
    return samples[..., 1:].sub(samples[..., :-1], alpha=coefficient)


def split_on_silence(clip: Tensor, size: int) -> Iterator[Tensor]:
    """Yield the parts of `clip` (sample_count,) longer than `size` between runs of `size` or more equal samples."""
    if len(clip) <= size:
        return
    tolerance, stride = SILENCE_TOLERANCE * _compute_peak(clip), max(1, (size - 1) // 4)
    if size > 4 and len(probes := (clip[1::stride] - clip[:-1:stride]).abs_()) >= 4:
        pair_maxima = torch.maximum(probes[1:], probes[:-1])
        if torch.maximum(pair_maxima[2:], pair_maxima[:-2]).min() > tolerance:  # a run would include four probes
            yield clip
            return
    is_constant = clip.diff().abs_() <= tolerance
    edge = is_constant.new_zeros(1)
    runs = is_constant.diff(prepend=edge, append=edge).nonzero().view(-1, 2)
    bounds = [0]
    for first_index, last_index in runs[runs[:, 1] - runs[:, 0] >= size - 1].tolist():
        bounds += [first_index, last_index + 1]
    bounds.append(len(clip))
    yield from (clip[start:stop] for start, stop in zip(bounds[::2], bounds[1::2], strict=True) if stop - start > size)


def sample_random_rows(data: Rows, row_count: int, generator: torch.Generator | None = None) -> Tensor:
    """Return random rows (row_count, dim) of `data`, sampled with replacement."""
    return data.index_select(0, torch.randint(data.shape[0], (row_count,), generator=generator, device=data.device))


def sample_stratified_rows(data: Rows, fraction: float = 1) -> Tensor:
    """Return a stratified sample of the rows of `data`, independent of the global seed and the device.

    It has at most `fraction` × `MAX_SAMPLE_VALUE_COUNT` values, and is all of `data` if that is smaller.
    """
    total, row_count = (
        data.shape[0],
        min(data.shape[0], math.ceil(fraction * (MAX_SAMPLE_VALUE_COUNT // data.shape[1]))),
    )
    if row_count == total and isinstance(data, Tensor):
        return data
    edges = torch.arange(row_count + 1) * total // row_count
    jitter = torch.randint(1 << 62, (row_count,), generator=torch.Generator().manual_seed(0)) % edges.diff()
    return data.index_select(0, (edges[:-1] + jitter).to(data.device))


def compute_chunked_mean(statistic: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    """Return the mean of `statistic` over cache-sized chunks of `rows` (row_count, dim), accumulated in float64."""
    chunks = rows.split(max(1024, (1 << 16) // rows.shape[1]) if rows.is_cpu else len(rows))
    total = rows.new_zeros((), dtype=torch.float64)
    for chunk in chunks:
        total = total.add(statistic(chunk).double(), alpha=len(chunk) / len(rows))
    return total
