"""HTK's binary parameter (feature) files."""

import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gender_torch import files
from gender_torch.errors import InputError
from gender_torch.files import Location

BASE_KINDS = "WAVEFORM LPC LPREFC LPCEPSTRA LPDELCEP IREFC MFCC FBANK MELSPEC USER DISCRETE PLP".split()  # noqa: SIM905
FLOAT_KIND_CODES = {code for code, kind in enumerate(BASE_KINDS) if kind not in ("WAVEFORM", "IREFC", "DISCRETE")}
QUALIFIERS = "ENDACZK0VT"  # one bit each, from 0o100 up
HEADER = struct.Struct(">iihH")  # frame count, frame period in HTK units, bytes per frame, kind code
HTK_UNITS_PER_SECOND = 1e7
CHECKSUM_BYTES = 2


class Parameters(NamedTuple):
    values: Tensor  # (frame_count, dim)
    period: float  # frame period in seconds
    kind: str  # parameter kind, such as MFCC_E_D


def read_features(path: Location) -> Parameters:
    """Read the parameter file at `path`, which may be compressed (`_C`) and have a checksum (`_K`)."""
    content = Path(path).read_bytes()
    row_count, period, frame_bytes, kind_code = HEADER.unpack(content[: HEADER.size].ljust(HEADER.size, b"\0"))
    qualifiers = [qualifier for bit, qualifier in enumerate(QUALIFIERS) if kind_code & 0o100 << bit]
    is_compressed = "C" in qualifiers
    value_bytes, prefix_row_count = (2, 4) if is_compressed else (4, 0)  # the scale and offset occupy 4 rows
    if (
        kind_code & 0o77 not in FLOAT_KIND_CODES
        or row_count < prefix_row_count
        or min(period, frame_bytes) < 1
        or frame_bytes % value_bytes
    ):
        raise InputError(f"{path}: not an HTK feature file")
    if not 0 <= len(content) - HEADER.size - row_count * frame_bytes <= CHECKSUM_BYTES:
        raise InputError(
            f"{path}: the header declares {row_count} frames of {frame_bytes} bytes, "
            f"but the file has {len(content)} bytes"
        )
    dim, data_offset = frame_bytes // value_bytes, HEADER.size + prefix_row_count * frame_bytes
    value_count = (row_count - prefix_row_count) * dim
    values = np.frombuffer(content, ">i2" if is_compressed else ">f4", value_count, data_offset).reshape(-1, dim)
    if is_compressed:
        scale, offset = np.frombuffer(content, ">f4", 2 * dim, HEADER.size).reshape(2, dim)
        with np.errstate(all="ignore"):
            values = (values + offset) / scale
    kind = "_".join([BASE_KINDS[kind_code & 0o77], *(qualifier for qualifier in qualifiers if qualifier not in "CK")])
    return Parameters(torch.from_numpy(values.astype(np.float32)), period / HTK_UNITS_PER_SECOND, kind)


def write_features(path: Location, values: Tensor, period: float = 0.01, kind: str = "MFCC_E_D") -> None:
    """Write `values` (frame_count, dim) to `path`, with the frame `period` in seconds and the parameter `kind`."""
    base_kind, *qualifiers = kind.split("_")
    kind_code = BASE_KINDS.index(base_kind) + sum(0o100 << QUALIFIERS.index(qualifier) for qualifier in qualifiers)
    header = HEADER.pack(len(values), round(period * HTK_UNITS_PER_SECOND), 4 * values.shape[1], kind_code)
    files.write(path, header + values.numpy(force=True).astype(">f4").tobytes())
