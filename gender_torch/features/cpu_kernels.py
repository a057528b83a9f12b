"""Log mel spectra and cepstra in numba, from samples to features with no intermediate tensor.

Each SIMD lane holds one frame, so that the FFT and the recursions are scalar algorithms, and a frame's result does not
depend on its batch. A buffer is an array of vectors: element i of all lanes begins at `buffer + i * LANE_COUNT`.
"""

import math
from typing import Any

import numba

from gender_torch.features.cpu import FIELD_NAMES, FRAME_PASS, LANE_COUNT
from gender_torch.tensors import simd
from gender_torch.tensors.simd import cast_pointer, get_maximum, inlined, load_vector, make_zero_vector, store_vector

Vector = Any
Pointer = Any
Arguments = Any
FLOAT32, FLOAT64, INT64 = numba.float32, numba.float64, numba.int64
COMPLEX_SIZE = 2 * LANE_COUNT  # a real vector, then an imaginary one
LOG_SERIES = (2 / 9, 2 / 7, 2 / 5, 2 / 3, 2.0)  # log((1 + s) / (1 − s)) / s, in powers of s²
LOG_2, SQRT_2 = math.log(2), math.sqrt(2)


@inlined
def compute_log(values: Vector) -> Vector:
    """Return the natural logarithm of positive normal `values`, to float32 precision."""
    exponents = simd.get_exponent(values * SQRT_2)
    mantissas = values * simd.compute_power_of_two(0 - exponents)
    ratios = (mantissas - 1) / (mantissas + 1)
    return ratios * simd.evaluate_polynomial(ratios * ratios, LOG_SERIES) + exponents * LOG_2


@inlined
def load_frames(arguments: Arguments, first_row: int, buffer: Pointer, like: Vector) -> Vector:
    """Fill `buffer` with pre-emphasized, tapered and zero-padded frames, and return their original energies."""
    zeros = make_zero_vector(FLOAT32, LANE_COUNT)
    tile, taper = simd.allocate_on_stack(zeros, LANE_COUNT), cast_pointer(arguments.taper, zeros)
    addresses, window = cast_pointer(arguments.frame_addresses, INT64) + first_row, arguments.window
    preemphasis = simd.broadcast_scalar(cast_pointer(arguments.constants, FLOAT64)[0], like)
    energies, previous = zeros, like
    for start in range(0, window, LANE_COUNT):
        if start + LANE_COUNT <= window:
            for lane in range(LANE_COUNT):
                store_vector(tile + lane * LANE_COUNT, load_vector(cast_pointer(addresses[lane], zeros) + start, zeros))
        else:
            for lane in range(LANE_COUNT):
                samples = simd.load_prefix(cast_pointer(addresses[lane], zeros) + start, window - start, zeros)
                store_vector(tile + lane * LANE_COUNT, samples)
        simd.transpose_vectors(tile, zeros)
        if start == 0:
            previous = load_vector(tile, like)
        squares = zeros
        for index in range(LANE_COUNT):
            samples, values = (
                load_vector(tile + index * LANE_COUNT, zeros),
                load_vector(tile + index * LANE_COUNT, like),
            )
            store_vector(
                buffer + (start + index) * LANE_COUNT, (values - preemphasis * previous) * taper[start + index]
            )
            squares, previous = squares + samples * samples, values
        energies += squares
    for index in range(window, arguments.fft_size + LANE_COUNT):
        store_vector(buffer + index * LANE_COUNT, zeros)
    return energies


@inlined
def load_complex(pointer: Pointer) -> tuple[Vector, Vector]:
    zeros = make_zero_vector(FLOAT32, LANE_COUNT)
    return load_vector(pointer, zeros), load_vector(pointer + LANE_COUNT, zeros)


@inlined
def store_complex(pointer: Pointer, real: Vector, imaginary: Vector) -> None:
    store_vector(pointer, real)
    store_vector(pointer + LANE_COUNT, imaginary)


@inlined
def rotate_complex(real: Vector, imaginary: Vector, twiddle: tuple[float, float]) -> tuple[Vector, Vector]:
    return real * twiddle[0] - imaginary * twiddle[1], real * twiddle[1] + imaginary * twiddle[0]


@inlined
def transform_in_place(buffer: Pointer, size: int, twiddles: Pointer) -> None:
    """The radix-4 FFT of `size` complex values, in bit-reversed order. `twiddles` are those of 2 × `size` points."""
    span, stride = size, 4
    while span >= 4:
        quarter = span // 4 * COMPLEX_SIZE
        for index in range(span // 4):
            offset = index * stride
            w1, w2 = (twiddles[offset], twiddles[offset + 1]), (twiddles[2 * offset], twiddles[2 * offset + 1])
            w3, pointer = (twiddles[3 * offset], twiddles[3 * offset + 1]), buffer + index * COMPLEX_SIZE
            for _ in range(stride // 4):
                (ar, ai), (cr, ci) = load_complex(pointer), load_complex(pointer + 2 * quarter)
                (br, bi), (dr, di) = load_complex(pointer + quarter), load_complex(pointer + 3 * quarter)
                ar, ai, cr, ci = ar + cr, ai + ci, ar - cr, ai - ci
                br, bi, dr, di = br + dr, bi + di, br - dr, bi - di
                store_complex(pointer, ar + br, ai + bi)
                real, imaginary = rotate_complex(ar - br, ai - bi, w2)
                store_complex(pointer + quarter, real, imaginary)
                real, imaginary = rotate_complex(cr + di, ci - dr, w1)
                store_complex(pointer + 2 * quarter, real, imaginary)
                real, imaginary = rotate_complex(cr - di, ci + dr, w3)
                store_complex(pointer + 3 * quarter, real, imaginary)
                pointer += 4 * quarter
        span, stride = span // 4, stride * 4
    for index in range(0, size if span == 2 else 0, 2):
        pointer = buffer + index * COMPLEX_SIZE
        (ar, ai), (br, bi) = load_complex(pointer), load_complex(pointer + COMPLEX_SIZE)
        store_complex(pointer, ar + br, ai + bi)
        store_complex(pointer + COMPLEX_SIZE, ar - br, ai - bi)


@inlined
def compute_power(arguments: Arguments, buffer: Pointer, power: Pointer) -> None:
    """Store in `power` |FFT|² of the real frames in `buffer`, whose sample pairs are transformed as complex values."""
    size, twiddles = arguments.fft_size // 2, cast_pointer(arguments.twiddles, FLOAT32)
    positions = cast_pointer(arguments.bin_positions, INT64)
    transform_in_place(buffer, size, twiddles)
    for index in range(size // 2 + 1):
        ar, ai = load_complex(buffer + positions[index] * COMPLEX_SIZE)
        br, bi = load_complex(buffer + positions[size - index] * COMPLEX_SIZE)
        odd_real, odd_imaginary = rotate_complex(ai + bi, br - ar, (twiddles[2 * index], twiddles[2 * index + 1]))
        real, imaginary = ar + br + odd_real, ai - bi + odd_imaginary
        store_vector(power + index * LANE_COUNT, (real * real + imaginary * imaginary) * 0.25)
        real, imaginary = ar + br - odd_real, ai - bi - odd_imaginary
        store_vector(power + (size - index) * LANE_COUNT, (real * real + imaginary * imaginary) * 0.25)


@inlined
def apply_matrix(ranges: int, weights: int, column_count: int, inputs: Pointer, outputs: Pointer) -> None:
    """Multiply `inputs` by the matrix whose columns have the `weights` in the `ranges` of rows, and zeros elsewhere."""
    zeros = make_zero_vector(FLOAT32, LANE_COUNT)
    bounds, column_weights = cast_pointer(ranges, INT64), cast_pointer(weights, zeros)
    for column in range(column_count):
        total, pointer, count = zeros, inputs + bounds[2 * column] * LANE_COUNT, bounds[2 * column + 1]
        for index in range(count):
            total += load_vector(pointer + index * LANE_COUNT, zeros) * column_weights[index]
        store_vector(outputs + column * LANE_COUNT, total)
        column_weights += count


@inlined
def store_rows(arguments: Arguments, first_row: int, buffer: Pointer, column_count: int) -> None:
    """Copy `buffer` to the first `column_count` columns of the output."""
    zeros, dim = make_zero_vector(FLOAT32, LANE_COUNT), arguments.dim
    rows = cast_pointer(arguments.output, zeros) + first_row * dim
    for column in range(0, column_count, LANE_COUNT):
        simd.transpose_vectors(buffer + column * LANE_COUNT, zeros)
        for lane in range(LANE_COUNT):
            values = load_vector(buffer + (column + lane) * LANE_COUNT, zeros)
            simd.store_prefix(rows + lane * dim + column, column_count - column, values)


@inlined
def compute_band_powers(arguments: Arguments, first_row: int, buffer: Pointer, scratch: Pointer) -> Vector:
    """Leave the mel band powers in `buffer`, and return their sum."""
    total = zeros = make_zero_vector(FLOAT32, LANE_COUNT)
    load_frames(arguments, first_row, buffer, zeros)
    compute_power(arguments, buffer, scratch)
    apply_matrix(arguments.filter_ranges, arguments.filter_weights, arguments.filter_count, scratch, buffer)
    for band in range(arguments.filter_count):
        total += load_vector(buffer + band * LANE_COUNT, zeros)
    return total


@inlined
def compute_log_energy(arguments: Arguments, energies: Vector) -> Vector:
    constants = cast_pointer(arguments.constants, FLOAT64)
    return compute_log(get_maximum(constants[1], energies * constants[2]))


@inlined
def compute_mel_cepstra(arguments: Arguments, first_row: int, buffer: Pointer, scratch: Pointer) -> Vector:
    """Leave the liftered MFCCs in `buffer`, and return the log energies."""
    zeros, min_power = make_zero_vector(FLOAT32, LANE_COUNT), cast_pointer(arguments.constants, FLOAT64)[1]
    energies = load_frames(arguments, first_row, buffer, zeros)
    compute_power(arguments, buffer, scratch)
    for index in range(arguments.fft_size // 2 + 1):
        pointer = scratch + index * LANE_COUNT
        store_vector(pointer, simd.compute_square_root(get_maximum(min_power, load_vector(pointer, zeros))))
    apply_matrix(arguments.filter_ranges, arguments.filter_weights, arguments.filter_count, scratch, buffer)
    for index in range(arguments.filter_count):
        magnitudes = load_vector(buffer + index * LANE_COUNT, zeros)
        store_vector(scratch + index * LANE_COUNT, compute_log(get_maximum(1, magnitudes)))
    apply_matrix(arguments.cepstrum_ranges, arguments.cepstrum_weights, arguments.column_count, scratch, buffer)
    return compute_log_energy(arguments, energies)


@inlined
def compute_autocorrelation(frames: Pointer, window: int, order: int, correlation: Pointer) -> None:
    """Store lags 0 to `order` of the float64 `frames` in `correlation`, and up to three more."""
    zeros = make_zero_vector(FLOAT64, LANE_COUNT)
    for lag in range(0, order + 1, 4):
        sum0 = sum1 = sum2 = sum3 = zeros
        for index in range(window - lag):
            values, later = load_vector(frames + index * LANE_COUNT, zeros), frames + (index + lag) * LANE_COUNT
            sum0 += values * load_vector(later, zeros)
            sum1 += values * load_vector(later + LANE_COUNT, zeros)
            sum2 += values * load_vector(later + 2 * LANE_COUNT, zeros)
            sum3 += values * load_vector(later + 3 * LANE_COUNT, zeros)
        store_complex(correlation + lag * LANE_COUNT, sum0, sum1)
        store_complex(correlation + (lag + 2) * LANE_COUNT, sum2, sum3)


@inlined
def solve_levinson(arguments: Arguments, correlation: Pointer, polynomial: Pointer) -> None:
    """`spectra.compute_prediction_error_filter`."""
    zeros, constants = make_zero_vector(FLOAT64, LANE_COUNT), cast_pointer(arguments.constants, FLOAT64)
    error, max_reflection = load_vector(correlation, zeros) * (1 + constants[5]) + 1e-10, constants[6]
    store_vector(polynomial, zeros + 1)
    for step in range(1, arguments.order + 1):
        total = zeros
        for index in range(step):
            coefficient = load_vector(polynomial + index * LANE_COUNT, zeros)
            total += coefficient * load_vector(correlation + (step - index) * LANE_COUNT, zeros)
        reflection = 0 - get_maximum(-max_reflection, 0 - get_maximum(-max_reflection, 0 - total / error))
        store_vector(polynomial + step * LANE_COUNT, zeros)
        for index in range(step // 2 + 1):
            low, high = polynomial + index * LANE_COUNT, polynomial + (step - index) * LANE_COUNT
            low_value, high_value = load_vector(low, zeros), load_vector(high, zeros)
            store_vector(low, low_value + reflection * high_value)
            store_vector(high, high_value + reflection * low_value)
        error = error * (1 - reflection * reflection)


@inlined
def compute_prediction_cepstra(arguments: Arguments, first_row: int, buffer: Pointer, scratch: Pointer) -> Vector:
    """Leave the liftered LPC cepstra in `buffer`, and return the log energies."""
    zeros = make_zero_vector(FLOAT64, LANE_COUNT)
    frames, correlation = simd.reinterpret_pointer(buffer, zeros), simd.reinterpret_pointer(scratch, zeros)
    energies = load_frames(arguments, first_row, frames, zeros)
    compute_autocorrelation(frames, arguments.window, arguments.order, correlation)
    polynomial, scaled = frames, correlation
    solve_levinson(arguments, correlation, polynomial)
    for n in range(1, arguments.column_count + 1):  # n·c(n) = −n·a(n) − Σ k·c(k)·a(n − k)
        total = load_vector(polynomial + n * LANE_COUNT, zeros) * n
        for k in range(1, n):
            total += load_vector(scaled + k * LANE_COUNT, zeros) * load_vector(polynomial + (n - k) * LANE_COUNT, zeros)
        store_vector(scaled + n * LANE_COUNT, 0 - total)
    lifter = cast_pointer(arguments.cepstrum_weights, FLOAT32)
    for n in range(1, arguments.column_count + 1):
        store_vector(buffer + (n - 1) * LANE_COUNT, load_vector(scaled + n * LANE_COUNT, zeros) / n * lifter[n - 1])
    return compute_log_energy(arguments, energies)


@inlined
def finalize_log_mel(arguments: Arguments, rows: Pointer, powers: Pointer, frame_count: int) -> None:
    """`LogMel.finalize_features` for one clip. `powers` is followed, `row_count` apart, by two free arrays."""
    zeros, constants = make_zero_vector(FLOAT32, LANE_COUNT), cast_pointer(arguments.constants, FLOAT64)
    peaks, new_peaks, band_count = (
        powers + arguments.row_count,
        powers + 2 * arguments.row_count,
        arguments.column_count,
    )
    for row in range(frame_count):
        peaks[row] = powers[row] + constants[1]
    for index in range(arguments.order):
        distance = cast_pointer(arguments.distances, INT64)[index]
        for row in range(frame_count):
            neighbors = max(peaks[max(row - distance, 0)], peaks[min(row + distance, frame_count - 1)])
            new_peaks[row] = max(peaks[row], neighbors)
        peaks, new_peaks = new_peaks, peaks
    floor, offset, scale = zeros + constants[2], zeros + constants[3], zeros + 1 / constants[4]
    for row in range(frame_count):
        values, gain = rows + row * arguments.dim, zeros + 1 / peaks[row]
        for band in range(0, band_count, LANE_COUNT):
            log_powers = compute_log(simd.load_prefix(values + band, band_count - band, zeros) * gain + floor)
            simd.store_prefix(values + band, band_count - band, (log_powers + offset) * scale)
        if arguments.dim > band_count:
            log_level = compute_log(zeros + (powers[row] * constants[5] + constants[6]))
            values[band_count] = simd.reduce_max(log_level) * (10 / math.log(10))


@inlined
def finalize_cepstra(arguments: Arguments, rows: Pointer, log_energies: Pointer, frame_count: int) -> None:
    """`Cepstra.finalize_features` for one clip."""
    zeros, constants = make_zero_vector(FLOAT32, LANE_COUNT), cast_pointer(arguments.constants, FLOAT64)
    dim, static_count, window = arguments.dim, arguments.column_count + 1, arguments.delta_window
    peak = log_energies[0]
    for row in range(frame_count):
        peak = max(peak, log_energies[row])
    for row in range(frame_count):
        rows[row * dim + static_count - 1] = 1 - constants[4] * min(peak - log_energies[row], constants[3])
    scale = zeros + 3 / (window * (window + 1) * (2 * window + 1))
    for row in range(frame_count):
        for column in range(0, static_count, LANE_COUNT):
            total, count = zeros, static_count - column
            for distance in range(1, window + 1):
                later = simd.load_prefix(rows + min(row + distance, frame_count - 1) * dim + column, count, zeros)
                total += (
                    later - simd.load_prefix(rows + max(row - distance, 0) * dim + column, count, zeros)
                ) * distance
            simd.store_prefix(rows + row * dim + static_count + column, count, total * scale)


STAGES = {
    "mel": (compute_band_powers, finalize_log_mel),
    "mfcc": (compute_mel_cepstra, finalize_cepstra),
    "lpcc": (compute_prediction_cepstra, finalize_cepstra),
}


def compile_kernel(feature_type: str) -> Any:
    """Compile the kernel of `feature_type`. A task is a range of frames in `FRAME_PASS`, and a clip afterwards."""
    compute_frames, finalize_clip = STAGES[feature_type]

    @simd.merged
    def run_task(arguments: Arguments, task: int) -> None:
        levels = cast_pointer(arguments.levels, FLOAT32)
        if arguments.pass_index == FRAME_PASS:
            buffer = cast_pointer(arguments.workspace + 2 * task * arguments.buffer_size, FLOAT32)
            scratch = cast_pointer(arguments.workspace + (2 * task + 1) * arguments.buffer_size, FLOAT32)
            group_count, task_count = arguments.row_count // LANE_COUNT, arguments.task_count
            for group in range(group_count * task // task_count, group_count * (task + 1) // task_count):
                store_vector(
                    levels + group * LANE_COUNT, compute_frames(arguments, group * LANE_COUNT, buffer, scratch)
                )
                store_rows(arguments, group * LANE_COUNT, buffer, arguments.column_count)
        else:
            bounds = cast_pointer(arguments.clip_bounds, INT64) + task
            if bounds[1] > bounds[0]:
                rows = cast_pointer(arguments.output, FLOAT32) + bounds[0] * arguments.dim
                finalize_clip(arguments, rows, levels + bounds[0], bounds[1] - bounds[0])

    return simd.compile_task_loop(run_task, FIELD_NAMES)
