"""Device selection, and the batch sizes and algorithms that suit each kind of device."""

import sys
from typing import NamedTuple

import torch

from gender_torch.errors import InputError

HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"  # 32 registers of 16 float32 values


class DevicePolicy(NamedTuple):
    """Performance choices, which change results only by rounding.

    On a CPU the sizes keep intermediate tensors in the level-2 cache; on an accelerator they saturate the device.
    """

    feature_frame_count: int  # frames whose features are computed at once
    # cuFFT builds a plan for each frame count, so the last block is padded to a power of two of at least this size.
    min_padded_frame_count: int | None
    feature_sample_count: int  # samples of clips that are concatenated at once
    filter_segment_count: int  # segments multiplied by ICA filters at once
    encoder_frame_count: int  # frames in one matrix product of an encoder, when no gradient is recorded
    augmentation_sample_count: int  # samples whose pitch-shifted spectra are computed at once
    inference_batch_seconds: int  # audio scored at once
    inference_score_count: int  # frames × classes × states that are scored at once, if one chunk has fewer
    task_size_multiplier: int  # of the recordings given to a worker thread at once
    # A convolution is twice as fast as a matrix product on a CPU. On CUDA it would use TF32 by default.
    use_convolution: bool


CPU_POLICY = DevicePolicy(
    feature_frame_count=512,
    min_padded_frame_count=None,
    feature_sample_count=1 << 20,
    filter_segment_count=2048,
    encoder_frame_count=2048,
    augmentation_sample_count=1 << 15,
    inference_batch_seconds=120,
    inference_score_count=1 << 22,
    task_size_multiplier=1,
    use_convolution=True,
)
ACCELERATOR_POLICY = DevicePolicy(
    feature_frame_count=1 << 16,
    min_padded_frame_count=1 << 12,
    feature_sample_count=1 << 27,
    filter_segment_count=sys.maxsize,
    encoder_frame_count=1 << 16,
    augmentation_sample_count=sys.maxsize,
    inference_batch_seconds=3600,
    inference_score_count=1 << 26,
    task_size_multiplier=8,
    use_convolution=False,
)


def get_device_policy(device: torch.device) -> DevicePolicy:
    """Return the policy for tensors on `device`."""
    return ACCELERATOR_POLICY if is_accelerator(device) else CPU_POLICY


def is_accelerator(device: torch.device) -> bool:
    """Return whether `device` has memory of its own, and runs kernels asynchronously."""
    return device.type != "cpu"


def select_device(device: str | torch.device | None) -> torch.device:
    """Return `device`, or for None and `auto` CUDA if it is available. Raise `InputError` if it cannot be used."""
    if device is None or device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"device {device} cannot be used: {str(error).splitlines()[0]}") from error
    return torch.device(device)


def allocate_floats(*shape: int) -> torch.Tensor:
    """Return uninitialized float32 values on the CPU. NumPy, if it is installed, allocates faster huge pages."""
    try:
        import numpy as np
    except ImportError:
        return torch.empty(shape, dtype=torch.float32, device="cpu")
    return torch.from_numpy(np.empty(shape, np.float32))
