"""Prepares the tables, outputs and workspace of the kernels in `cpu_kernels`. This module does not import numba."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gender_torch.tensors.kernels import Kernel, find_launcher, get_address, should_defer
from gender_torch.tensors.packing import PackedSequences

LANE_COUNT, ALIGNMENT = 8, 64
FRAME_PASS, CLIP_PASS = 0, 1
MIN_PARALLEL_FRAME_COUNT = 1024
REFERENCE_SECONDS_PER_FRAME = 4e-6  # about what torch takes
CALL_FIELDS = "next_task", "task_count", "pass_index", "row_count"
BUFFER_FIELDS = "frame_addresses", "clip_bounds", "output", "levels", "workspace"
SIZE_FIELDS = "window", "fft_size", "dim", "buffer_size", "column_count", "filter_count", "order", "delta_window"
MATRIX_FIELDS = "filter_ranges", "filter_weights", "cepstrum_ranges", "cepstrum_weights"
TABLE_FIELDS = "constants", "taper", "twiddles", "bin_positions", "distances", *MATRIX_FIELDS
FIELD_NAMES = *CALL_FIELDS, *BUFFER_FIELDS, *SIZE_FIELDS, *TABLE_FIELDS


class FusedFeatures:
    """The kernel of `feature_type`, with the `window`, `hop`, `taper`, `fft_size` and `dim` of the module `features`.

    `constants` begin with the pre-emphasis coefficient; the kernel defines the others. `fields` are further
    `SIZE_FIELDS` and `TABLE_FIELDS`, among them the `column_count` of the frame pass.
    """

    def __init__(self, feature_type: str, features: Any, constants: Sequence[float], **fields: Any) -> None:
        self.kernel = Kernel("gender_torch.features.cpu_kernels", (feature_type,), ("cpu",))
        self.window, self.hop, self.dim, fft_size = features.window, features.hop, features.dim, features.fft_size
        vector_count = max(fft_size, fields["column_count"], fields.get("filter_count", 0)) + 2 * LANE_COUNT
        self.buffer_size = 8 * LANE_COUNT * vector_count
        positions = np.zeros(1, np.int64)
        while len(positions) < fft_size // 2:
            positions = np.concatenate([2 * positions, 2 * positions + 1])  # the bit-reversal permutation
        fields |= {
            "window": self.window,
            "fft_size": fft_size,
            "dim": self.dim,
            "buffer_size": self.buffer_size,
            "constants": np.array(constants, np.float64),
            "taper": np.concatenate([convert_table(features.taper)[: self.window], np.zeros(LANE_COUNT, np.float32)]),
            "twiddles": np.exp(-2j * np.pi * np.arange(fft_size) / fft_size).astype(np.complex64),
            "bin_positions": np.append(positions, 0),
        }
        self.sizes = [fields.get(name, 0) for name in SIZE_FIELDS]
        self.tables = [fields.get(name) for name in TABLE_FIELDS]

    def compute_features(self, clips: Sequence[Tensor]) -> PackedSequences | None:
        """Return `Features.packed(clips)` for float32 `clips` on the CPU, or None if torch has to compute it."""
        clips = [clip.contiguous() for clip in clips]
        lengths = np.array([max(0, (clip.shape[0] - self.window) // self.hop + 1) for clip in clips])
        bounds = np.concatenate([[0], lengths.cumsum()])
        if not (frame_count := int(bounds[-1])) or self.window < LANE_COUNT:
            return None
        if torch.is_inference_mode_enabled() and should_defer(self.kernel, frame_count * REFERENCE_SECONDS_PER_FRAME):
            return None
        if not (launch_kernel := find_launcher(self.kernel)):
            return None
        row_count, frame_bytes = -(-frame_count // LANE_COUNT) * LANE_COUNT, 4 * self.hop
        addresses = np.arange(0, row_count * frame_bytes, frame_bytes)
        clip_addresses = np.array([clip.data_ptr() for clip in clips])
        addresses[:frame_count] += (clip_addresses - bounds[:-1] * frame_bytes).repeat(lengths)
        addresses[frame_count:] = addresses[0]  # for the lanes that pad the last group
        thread_count = torch.get_num_threads() if frame_count >= MIN_PARALLEL_FRAME_COUNT else 1
        output, levels = np.empty((row_count, self.dim), np.float32), np.empty((3, row_count), np.float32)
        workspace = np.empty(2 * thread_count * self.buffer_size + ALIGNMENT, np.uint8)
        arguments = [row_count, *map(get_address, (addresses, bounds, output, levels))]
        arguments += [(get_address(workspace) + ALIGNMENT - 1) & -ALIGNMENT, *self.sizes]
        arguments += [0 if table is None else get_address(table) for table in self.tables]
        launch_kernel([0, thread_count, FRAME_PASS, *arguments], thread_count)
        launch_kernel([0, len(clips), CLIP_PASS, *arguments], min(thread_count, len(clips)))
        return PackedSequences(torch.from_numpy(output[:frame_count]), torch.from_numpy(lengths))


def convert_table(values: Tensor) -> np.ndarray:
    """Return a float32 copy of `values`."""
    return values.float().numpy(force=True).copy()


def compress_columns(name: str, matrix: Tensor) -> dict[str, np.ndarray]:
    """Return the tables `name`_ranges and `name`_weights: the nonzero part of each column of `matrix`."""
    columns = convert_table(matrix).T
    is_nonzero = columns != 0
    starts = is_nonzero.argmax(1)
    counts = (columns.shape[1] - is_nonzero[:, ::-1].argmax(1) - starts) * is_nonzero.any(1)
    offsets = np.arange(columns.shape[1]) - starts[:, None]
    weights = columns[(offsets >= 0) & (offsets < counts[:, None])]
    return {f"{name}_ranges": np.stack([starts, counts], 1), f"{name}_weights": np.append(weights, np.float32(0))}
