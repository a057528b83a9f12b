"""The forms in which an `HMM`'s methods take sequences: tensors, NumPy arrays and lists."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gender_torch.hmm.parameters import ArrayLike, convert_to_tensor

type FrameShape = tuple[int, ...] | None  # () for integer symbols, (dim,) for vectors, or None if it is unknown


class Batch(NamedTuple):
    """Frames and lengths as the lattice functions take them: padded, or concatenated if there is no batch axis."""

    frames: Tensor
    lengths: Tensor | None  # on the CPU
    frame_rank: int  # the number of axes of one frame
    is_list: bool = False  # whether `frames` were concatenated from a list, whose outputs are to be padded

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return tuple(self.frames.shape[: self.frames.dim() - self.frame_rank - 1])

    def mask_padding(self) -> Tensor:
        """Return `frames` with zeros past each length wherever the padding could harm the emission or its gradient."""
        frames, lengths = self.frames, self.lengths
        if lengths is None or not (self.batch_shape or lengths.numel() == 1):
            return frames
        if self.frame_rank:
            if not (torch.is_grad_enabled() and frames.is_floating_point()):
                return frames
            is_traced = torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()
            if not is_traced and torch.linalg.vector_norm(frames.detach()) < 1e9:  # cheaper than masking
                return frames
        is_used = _build_length_mask(lengths, frames.shape[-1 - self.frame_rank]).to(frames.device)
        return frames.where(is_used[..., None] if self.frame_rank else is_used, 0)

    def pad_outputs(self, outputs: Tensor, value: float, axis: int = 0) -> Tensor:
        """Return the frame `outputs` of a list with the frames of `axis` as (sequence_count, max_length), padded with
        `value`. Other outputs are returned unchanged."""
        if not self.is_list or self.lengths is None or self.batch_shape:
            return outputs
        rows = _build_length_mask(self.lengths, max_length := int(self.lengths.max())).flatten().nonzero()[:, 0]
        shape = *outputs.shape[:axis], len(self.lengths) * max_length, *outputs.shape[axis + 1 :]
        padded = outputs.new_full(shape, value).index_copy(axis, rows.to(outputs.device), outputs)
        return padded.unflatten(axis, (len(self.lengths), max_length))

    def to_list(self) -> list[Tensor]:
        """Return a view (frame_count, ...) of each sequence."""
        batch_rank = len(self.batch_shape)
        sequences = list(self.frames.flatten(0, batch_rank - 1)) if batch_rank else [self.frames]
        if self.lengths is None:
            return sequences
        counts = self.lengths.flatten().tolist()
        if len(sequences) == 1 and sum(counts) == len(sequences[0]) and min(counts, default=-1) >= 0:
            return list(sequences[0].split(counts))
        return _truncate_sequences(sequences, counts)


def _build_length_mask(lengths: Tensor, frame_count: int) -> Tensor:
    return torch.arange(frame_count, device="cpu") < lengths[..., None]


def _truncate_sequences(sequences: list[Tensor], counts: list[int]) -> list[Tensor]:
    if len(counts) != len(sequences) or not all(0 <= n <= len(x) for x, n in zip(sequences, counts, strict=True)):
        raise ValueError("lengths must hold a frame count for each sequence, or sum to that of concatenated frames")
    return [sequence[:count] for sequence, count in zip(sequences, counts, strict=True)]


def _build_shape_error(frame_shape: FrameShape, received: str) -> ValueError:
    axes = "" if frame_shape == () else ", dim" if frame_shape is None else f", {frame_shape[0]}"
    sequence = f"(frame_count{axes})" if axes else "(frame_count,) or (frame_count, 1)"
    return ValueError(
        f"frames must be {'real numbers' if axes else 'integer symbols'}: one sequence {sequence}, concatenated "
        f"sequences of that shape with lengths, a padded batch (..., frame_count{axes}), or a list of sequences; "
        f"got {received}"
    )


def _convert_frames(values: ArrayLike, frame_shape: FrameShape, like: Tensor) -> tuple[Tensor, int]:
    """Return `values` as a checked tensor, and the number of axes of one frame."""
    try:
        frames = values if isinstance(values, Tensor) else convert_to_tensor(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise _build_shape_error(frame_shape, f"a {type(values).__name__} that is no array ({error})") from error
    if frame_shape is not None and frames.shape == (0,):
        frames = like.new_zeros(0, *frame_shape, dtype=like.dtype if frame_shape else torch.long)
    is_integer = not (frames.is_floating_point() or frames.is_complex())
    frame_rank = len(frame_shape) if frame_shape is not None else int(frames.dim() > 1 or not is_integer)
    is_valid = is_integer if frame_shape == () else frame_shape is None or frames.shape[-1:] == frame_shape
    if not is_valid or frames.dim() <= frame_rank or frames.is_complex():
        raise _build_shape_error(frame_shape, f"{frames.dtype} of shape {tuple(frames.shape)}")
    if frame_shape == ():
        return (frames[..., 0] if frames.dim() > 1 and frames.shape[-1] == 1 else frames).long(), 0
    keeps_dtype = frame_shape is None if is_integer else frames is values
    return frames if keeps_dtype else frames.to(like.dtype), frame_rank


def _is_sequence_list(values: list | tuple, frame_shape: FrameShape) -> bool:
    """Whether the members of `values` are sequences. Otherwise they are the frames of one."""
    member: Any = next((member for member in values if not isinstance(member, list | tuple) or member), None)
    rank = 0
    while isinstance(member, list | tuple) and member:
        member, rank = member[0], rank + 1
    if frame_shape == () and rank == 1 and all(isinstance(row, list | tuple) and len(row) == 1 for row in values):
        return False  # a column, as in hmmlearn
    rank += getattr(member, "ndim", 0)
    if frame_shape is None and rank == 1:
        return not convert_to_tensor(member).is_floating_point()
    return rank > (frame_shape != ())


def _read_list(frames: ArrayLike, frame_shape: FrameShape, like: Tensor) -> list[Tensor] | Batch:
    """Return the checked sequences of a list, or else the batch that `frames` is, without its lengths."""
    is_array = hasattr(frames, "shape") and str(getattr(frames, "dtype", "")) != "object"
    if not is_array and isinstance(frames, Iterable) and not isinstance(frames, str):
        frames = list(frames)
        if not frames:
            raise _build_shape_error(frame_shape, "an empty list")
        if _is_sequence_list(frames, frame_shape):
            sequences, ranks = zip(*(_convert_frames(member, frame_shape, like) for member in frames), strict=True)
            for index, sequence in enumerate(sequences):
                if sequence.dim() != ranks[index] + 1 or sequence.shape[1:] != sequences[0].shape[1:]:
                    raise _build_shape_error(frame_shape, f"a list with shape {tuple(sequence.shape)} at index {index}")
            return list(sequences)
    values, frame_rank = _convert_frames(frames, frame_shape, like)
    return Batch(values, None, frame_rank)


def _convert_lengths(lengths: ArrayLike) -> Tensor:
    lengths = (lengths if isinstance(lengths, Tensor) else convert_to_tensor(lengths)).cpu()
    if lengths.is_floating_point():
        raise ValueError(f"lengths must be integers, got {lengths.dtype}")
    return lengths


def read_sequences(frames: ArrayLike, lengths: ArrayLike, frame_shape: FrameShape, like: Tensor) -> list[Tensor]:
    """Return each sequence (frame_count, ...) of the arguments of `read_batch`, on the device that it is on."""
    batch = _read_list(frames, frame_shape, like)
    if isinstance(batch, Batch):
        return batch._replace(lengths=None if lengths is None else _convert_lengths(lengths)).to_list()
    return batch if lengths is None else _truncate_sequences(batch, _convert_lengths(lengths).flatten().tolist())


def read_batch(frames: ArrayLike, lengths: ArrayLike, frame_shape: FrameShape, like: Tensor) -> Batch:
    """Check `frames` and `lengths`, which may be None, and return them as a batch on the device of `like`.

    Real values that are not yet a tensor take the dtype of `like`. Raises `ValueError` with the accepted shapes.
    """
    batch = _read_list(frames, frame_shape, like)
    if isinstance(batch, list):
        sequences = (
            batch if lengths is None else _truncate_sequences(batch, _convert_lengths(lengths).flatten().tolist())
        )
        values = torch.cat(sequences) if len(sequences) > 1 else sequences[0][None]
        lengths = torch.tensor([len(sequence) for sequence in sequences], device="cpu")
        return Batch(values.to(like.device), lengths, sequences[0].dim() - 1, is_list=True)
    if lengths is not None:
        lengths = _convert_lengths(lengths)
        sizes = zip(reversed(lengths.shape), reversed(batch.batch_shape), strict=False)
        if frame_shape is not None and any(1 not in pair and pair[0] != pair[1] for pair in sizes):
            raise ValueError(f"lengths must have the batch's shape {batch.batch_shape}, got {tuple(lengths.shape)}")
    return Batch(batch.frames.to(like.device), lengths, batch.frame_rank)
