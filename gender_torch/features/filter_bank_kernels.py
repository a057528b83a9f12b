"""The numba kernel of `filter_bank`: a radix-4 inverse FFT with one complex filter in each SIMD lane."""

from typing import Any

from numba import float32, int64

from gender_torch.features.filter_bank import LANE_COUNT, KernelArguments
from gender_torch.tensors import simd
from gender_torch.tensors.simd import cast_pointer, inlined, load_vector, outlined, store_vector

type Pointer = Any
type Complex = tuple[Any, Any]  # vectors of real and imaginary parts

POINT_SIZE = 2 * LANE_COUNT  # float32 values in a `Complex`


@inlined
def load_point(point: Pointer) -> Complex:
    zeros = simd.make_zero_vector(float32, LANE_COUNT)
    return load_vector(point, zeros), load_vector(point + LANE_COUNT, zeros)


@inlined
def load_product(point: Pointer, factor: Pointer) -> Complex:
    """Return the `Complex` at `point` times the complex scalar at `factor`."""
    real, imaginary = load_point(point)
    return real * factor[0] - imaginary * factor[1], real * factor[1] + imaginary * factor[0]


@inlined
def store_sum_and_difference(first: Pointer, second: Pointer, a: Complex, b: Complex) -> None:
    store_vector(first, a[0] + b[0])
    store_vector(first + LANE_COUNT, a[1] + b[1])
    store_vector(second, a[0] - b[0])
    store_vector(second + LANE_COUNT, a[1] - b[1])


@inlined
def store_butterfly(point: Pointer, gap: int, a: Complex, b: Complex, c: Complex, d: Complex) -> None:
    """Store the four-point inverse DFT of `a` to `d` at `point`, with `gap` values between its outputs."""
    store_sum_and_difference(point, point + 2 * gap, (a[0] + c[0], a[1] + c[1]), (b[0] + d[0], b[1] + d[1]))
    store_sum_and_difference(point + gap, point + 3 * gap, (a[0] - c[0], a[1] - c[1]), (d[1] - b[1], b[0] - d[0]))


@outlined
def filter_block(arguments: Any, spectrum: Pointer, responses: Pointer, outputs: Pointer) -> None:
    """outputs = the inverse FFT of `spectrum` × `responses`."""
    fft_size, order = arguments.fft_size, cast_pointer(arguments.order, int64)
    for first in range(0, fft_size, 4):
        point = responses + first * POINT_SIZE
        a = load_product(point, spectrum + 2 * order[first])
        b = load_product(point + POINT_SIZE, spectrum + 2 * order[first + 1])
        c = load_product(point + 2 * POINT_SIZE, spectrum + 2 * order[first + 2])
        d = load_product(point + 3 * POINT_SIZE, spectrum + 2 * order[first + 3])
        store_butterfly(outputs + first * POINT_SIZE, POINT_SIZE, a, b, c, d)
    twiddles, length, group_count = cast_pointer(arguments.twiddles, float32), 4, fft_size >> 4
    while group_count:  # each pass joins four transforms of `length` points in each group
        gap = length * POINT_SIZE
        for group in range(group_count):
            for index in range(length):
                point, offset = outputs + (4 * group * gap + index * POINT_SIZE), 2 * index * group_count
                b = load_product(point + gap, twiddles + offset)
                c = load_product(point + 2 * gap, twiddles + 2 * offset)
                d = load_product(point + 3 * gap, twiddles + 3 * offset)
                store_butterfly(point, gap, load_point(point), b, c, d)
        length, group_count = 4 * length, group_count >> 2


@inlined
def sum_squares(points: Pointer, point_count: int) -> Any:
    """Return the sums of squares of `point_count` `points`, as one vector of `POINT_SIZE` lanes."""
    even = odd = zeros = simd.make_zero_vector(float32, POINT_SIZE)
    for pair in range(point_count >> 1):
        first = load_vector(points + 2 * pair * POINT_SIZE, zeros)
        second = load_vector(points + (2 * pair + 1) * POINT_SIZE, zeros)
        even, odd = even + first * first, odd + second * second
    last = load_vector(points + (point_count - 1) * POINT_SIZE, zeros) if point_count & 1 else zeros
    return even + odd + last * last


@outlined
def run_task(arguments: Any, task: int) -> None:
    fft_size, block_hop, window, hop = arguments.fft_size, arguments.block_hop, arguments.window, arguments.hop
    responses = cast_pointer(arguments.responses, float32) + task * fft_size * POINT_SIZE
    outputs = cast_pointer(arguments.workspaces, float32) + task * fft_size * POINT_SIZE
    energies = cast_pointer(arguments.energies, float32) + task * POINT_SIZE
    filter_count = min(POINT_SIZE, arguments.filter_count - task * POINT_SIZE)
    for block in range(arguments.block_count):
        filter_block(arguments, cast_pointer(arguments.spectra, float32) + 2 * block * fft_size, responses, outputs)
        start = arguments.first_output + block * block_hop
        stop = start + block_hop
        for frame in range(max(0, (start - window) // hop + 1), min(arguments.frame_count, (stop - 1) // hop + 1)):
            first, last = max(start, frame * hop), min(stop, frame * hop + window)
            total = sum_squares(outputs + (fft_size - stop + first) * POINT_SIZE, last - first)
            row = energies + frame * arguments.filter_count
            simd.store_prefix(row, filter_count, total + simd.load_prefix(row, filter_count, total))


def compile_kernel() -> Any:
    """Compile the kernel that takes `KernelArguments`."""
    return simd.compile_task_loop(run_task, KernelArguments._fields)
