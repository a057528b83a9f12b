"""The frame energies of a bank of FIR filters on the CPU, by overlap-save convolution in a numba kernel.

Two real filters form one complex filter, whose outputs are the real and imaginary parts of one inverse FFT.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple, Self

import torch
from torch import Tensor

from gender_torch.tensors.kernels import Kernel, find_launcher

KERNEL = Kernel("gender_torch.features.filter_bank_kernels", dependencies=("filter_bank",))
LANE_COUNT = 8  # complex filters that are processed at once
MIN_FILTER_SIZE = 32  # below which a matrix product is as fast
MAX_BLOCK_COUNT = 1024  # whose spectra are in memory at once


class KernelArguments(NamedTuple):
    """int64 values. Arrays are given by address, and are float32 or complex64 unless noted."""

    next_task: int
    task_count: int  # one for each group of 2 × LANE_COUNT filters
    fft_size: int
    order: int  # int64 (fft_size,): the digit-reversed order of the bins
    twiddles: int  # (fft_size,): exp(2πik / fft_size)
    responses: int  # (task_count, fft_size, 2, LANE_COUNT): real and imaginary parts, in `order`
    workspaces: int  # of the same shape
    spectra: int  # (block_count, fft_size)
    block_count: int
    block_hop: int  # valid outputs of a block, which are its last
    first_output: int  # the index of the first block's first valid output
    window: int  # outputs in a frame
    hop: int
    frame_count: int
    filter_count: int
    energies: int  # (frame_count, filter_count)


@cache
def _build_fft_tables(fft_size: int) -> tuple[Tensor, Tensor]:
    """Return the base-4 digit reversal (fft_size,) and the twiddle factors (fft_size,) of an inverse FFT."""
    indices, digit_count = torch.arange(fft_size, device="cpu"), fft_size.bit_length() // 2
    order = indices.view([4] * digit_count).permute(*reversed(range(digit_count))).flatten()
    return order, (2j * torch.pi / fft_size * indices.double()).exp().to(torch.complex64)


class FilterBank:
    """Applies `filters` (filter_count, size), which `launch` passes to the kernel."""

    def __init__(self, filters: Tensor, launch: Callable[[Sequence[int], int], None]) -> None:
        self.launch, (self.filter_count, self.size) = launch, filters.shape
        self.fft_size = next(4**power for power in range(2, 16) if 4**power >= 2 * self.size)
        self.order, self.twiddles = _build_fft_tables(self.fft_size)
        padded = torch.nn.functional.pad(filters.flip(1).double(), (0, 0, 0, -self.filter_count % (2 * LANE_COUNT)))
        pairs = torch.complex(*padded.view(-1, 2, LANE_COUNT, self.size).unbind(1))
        responses = torch.view_as_real(torch.fft.fft(pairs, self.fft_size, norm="forward")[..., self.order])
        self.responses = responses.permute(0, 2, 3, 1).float().contiguous()
        self.workspaces = torch.empty_like(self.responses)

    @classmethod
    def from_tensors(cls, filters: Tensor, clips: Sequence[Tensor]) -> Self | None:
        """Return the bank of `filters` if its kernel suits them and `clips`: float32 on the CPU, with no gradient."""
        is_supported = all(x.is_cpu and x.dtype == torch.float32 and not x.requires_grad for x in (filters, *clips))
        launch = find_launcher(KERNEL) if is_supported and filters.shape[1] >= MIN_FILTER_SIZE else None
        return launch and cls(filters, launch)

    def add_energies(self, samples: Tensor, window: int, hop: int, energies: Tensor) -> None:
        """Fill the zeros `energies` (frame_count, filter_count) with the mean squares of the filtered `samples`.

        `samples` is (sample_count,). Frames have `window` outputs every `hop`, and output n starts at sample n.
        """
        if not (frame_count := len(energies)):
            return
        block_hop, output_count = self.fft_size - self.size + 1, (frame_count - 1) * hop + window
        samples = samples[: output_count + self.size - 1]
        blocks = torch.nn.functional.pad(samples, (0, -output_count % block_hop)).unfold(0, self.fft_size, block_hop)
        task_count = len(self.responses)
        for first_block in range(0, len(blocks), MAX_BLOCK_COUNT):
            spectra = torch.fft.fft(blocks[first_block : first_block + MAX_BLOCK_COUNT]).resolve_conj().contiguous()
            arrays = self.order, self.twiddles, self.responses, self.workspaces, spectra
            arguments = (0, task_count, self.fft_size, *(array.data_ptr() for array in arrays), len(spectra), block_hop)
            frames = (first_block * block_hop, window, hop, frame_count, self.filter_count, energies.data_ptr())
            self.launch(KernelArguments._make(arguments + frames), min(task_count, torch.get_num_threads()))
        # Rounding spreads a block's signal into its digital silence, whose energy must stay exactly zero.
        energies.mul_(samples.abs().unfold(0, window + self.size - 1, hop).amax(1, keepdim=True).sign_().div_(window))
