"""Pointers, SIMD vectors and compiler options for the numba kernels.

numba vectorizes loops over arrays, but a lattice step is one or two vectors long and must stay in registers from frame
to frame. These intrinsics expose LLVM's portable vector type, which it maps to AVX, SSE or NEON.
A `like` argument gives the dtype and lane count of the result; its value is not read.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import lower_builtin, models, register_model, type_callable

intrinsic: Any = numba.extending.intrinsic  # its annotations count the typing context as an argument of the call
INT32 = ir.IntType(32)

OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False, "no_cpython_wrapper": True}
INTERNAL_OPTIONS: dict[str, Any] = {**OPTIONS, "no_cfunc_wrapper": True}
inlined = numba.njit(forceinline=True, **INTERNAL_OPTIONS)
# numba optimizes a function again in each of its callers, so the few callers of the large functions are merged first.
merged = numba.njit(inline="always", **OPTIONS)
outlined = numba.njit(**INTERNAL_OPTIONS)


def fit_polynomial(function: Callable[[Any], Any], degree: int) -> tuple[float, ...]:
    """Return the coefficients, highest power first, of a near-minimax polynomial for `function` on [−0.5, 0.5]."""
    series = np.polynomial.Chebyshev.interpolate(function, degree, (-0.5, 0.5))
    return tuple(series.convert(kind=np.polynomial.Polynomial).coef[::-1])


EXP2_FLOAT32, EXP2_FLOAT64 = fit_polynomial(np.exp2, 6), fit_polynomial(np.exp2, 10)  # accurate to those dtypes


class Vector(types.Type):
    """The numba type of `lane_count` values of `dtype`."""

    def __init__(self, dtype: Any, lane_count: int) -> None:
        self.dtype, self.lane_count = dtype, lane_count
        super().__init__(f"Vector({dtype}, {lane_count})")


@register_model(Vector)
class VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element_type = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element_type, vector.lane_count))


def _convert_to_vector(context: Any, builder: Any, value: Any, source: Any, target: Vector) -> Any:
    """Emit the conversion of a vector to the dtype of `target`, or the broadcast of a scalar."""
    target_type = context.get_value_type(target)
    if not isinstance(source, Vector):
        element = context.cast(builder, value, source, target.dtype)
        value = builder.insert_element(target_type(None), element, INT32(0))
        return builder.shuffle_vector(value, value, ir.VectorType(INT32, target.lane_count)(None))
    if isinstance(source.dtype, types.Integer):
        return builder.sitofp(value, target_type)
    if isinstance(target.dtype, types.Integer):
        return builder.trunc(builder.fptosi(value, ir.VectorType(INT32, target.lane_count)), target_type)
    return (builder.fpext if source.dtype.bitwidth < target.dtype.bitwidth else builder.fptrunc)(value, target_type)


def _call_llvm(builder: Any, name: str, vector: Vector, return_type: Any, *values: Any) -> Any:
    """Emit a call of the LLVM intrinsic `name`, in which {} stands for the type `vector`."""
    name = name.format(f"v{vector.lane_count}f{vector.dtype.bitwidth}")
    function_type = ir.FunctionType(return_type, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), values)


def _define_lanewise(function: Any, emit_code: Callable[..., Any], operand_count: int) -> Any:
    """Make `function` take vectors and scalars. `emit_code(builder, vector, *values)` gets only vectors."""

    def infer_type(*operands: Any) -> Any:
        return next((operand for operand in operands if isinstance(operand, Vector)), None)

    typers: dict[int, Any] = {
        1: lambda a: infer_type(a),
        2: lambda a, b: infer_type(a, b),
        4: lambda a, b, c, d: infer_type(a, b, c, d),
    }
    type_callable(function)(lambda context: typers[operand_count])

    def lower_call(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector, operands = signature.return_type, zip(values, signature.args, strict=True)
        return emit_code(
            builder, vector, *(_convert_to_vector(context, builder, *operand, vector) for operand in operands)
        )

    for index in range(operand_count):
        lower_builtin(function, *[types.Number] * index, Vector, *[types.Any] * (operand_count - index - 1))(lower_call)
    return function


def _register_lanewise(emit_code: Callable[..., Any]) -> Any:
    return _define_lanewise(lambda *operands: None, emit_code, emit_code.__code__.co_argcount - 2)


def _define_arithmetic(instruction: str, *functions: Any) -> None:
    for function in functions:  # `contract` allows fused multiply-adds
        _define_lanewise(function, lambda builder, _, a, b: getattr(builder, instruction)(a, b, flags=["contract"]), 2)


_define_arithmetic("fadd", operator.add, operator.iadd)
_define_arithmetic("fsub", operator.sub)
_define_arithmetic("fmul", operator.mul)
_define_arithmetic("fdiv", operator.truediv)


@_register_lanewise
def broadcast_scalar(builder: Any, vector: Vector, scalar: Any, like: Any) -> Any:
    """Return `scalar` in every lane."""
    return scalar


@_register_lanewise
def select_greater(builder: Any, vector: Vector, a: Any, b: Any, if_greater: Any, otherwise: Any) -> Any:
    """Return `if_greater if a > b else otherwise`."""
    return builder.select(builder.fcmp_ordered(">", a, b), if_greater, otherwise)


@_register_lanewise
def get_maximum(builder: Any, vector: Vector, a: Any, b: Any) -> Any:
    """Return max(a, b), or `b` if either is NaN."""
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


@_register_lanewise
def subtract_unfused(builder: Any, vector: Vector, a: Any, b: Any) -> Any:
    """Return a − b with `a` rounded first, which a fused multiply-add would not do."""
    return builder.fsub(a, b)


@_register_lanewise
def round_to_integer(builder: Any, vector: Vector, values: Any) -> Any:
    return _call_llvm(builder, "llvm.rint.{}", vector, values.type, values)


@_register_lanewise
def compute_square_root(builder: Any, vector: Vector, values: Any) -> Any:
    return _call_llvm(builder, "llvm.sqrt.{}", vector, values.type, values)


def _get_float_layout(vector: Vector) -> tuple[Any, int, int]:
    """Return the integer vector type of the same size, the mantissa's bit count and the exponent's bias."""
    bit_count = vector.dtype.bitwidth
    return ir.VectorType(ir.IntType(bit_count), vector.lane_count), *{32: (23, 127), 64: (52, 1023)}[bit_count]


@_register_lanewise
def compute_power_of_two(builder: Any, vector: Vector, exponents: Any) -> Any:
    """Return 2 ** `exponents` for integer values, or zero where that is not a normal number."""
    bits_type, mantissa_bit_count, bias = _get_float_layout(vector)
    floor = exponents.type(float(-bias))
    exponents = builder.select(builder.fcmp_ordered(">", exponents, floor), exponents, floor)
    bits = builder.bitcast(builder.fadd(exponents, exponents.type(2.0**mantissa_bit_count + bias)), bits_type)
    return builder.bitcast(builder.shl(bits, bits_type(mantissa_bit_count)), exponents.type)


@_register_lanewise
def get_exponent(builder: Any, vector: Vector, values: Any) -> Any:
    """Return floor(log2(`values`)) for positive normal numbers."""
    bits_type, mantissa_bit_count, bias = _get_float_layout(vector)
    bits = builder.lshr(builder.bitcast(values, bits_type), bits_type(mantissa_bit_count))
    bits = builder.trunc(bits, ir.VectorType(INT32, vector.lane_count))
    return builder.fsub(builder.sitofp(bits, values.type), values.type(float(bias)))


@intrinsic
def evaluate_polynomial(typing_context: Any, vector: Any, coefficients: Any) -> Any:
    """Return the polynomial with the tuple `coefficients`, highest power first, by Horner's rule in x²."""

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def multiply_add(a: Any, b: Any, c: Any) -> Any:
            return _call_llvm(builder, "llvm.fmuladd.{}", vector, a.type, a, b, c)

        scalars = cgutils.unpack_tuple(builder, values[1])
        terms = [_convert_to_vector(context, builder, scalar, coefficients.dtype, vector) for scalar in scalars]
        result, squares = terms[0], builder.fmul(values[0], values[0])
        for odd_term, even_term in zip(terms[1::2], terms[2::2], strict=True):
            result = multiply_add(result, squares, multiply_add(odd_term, values[0], even_term))
        return result

    return vector(vector, coefficients), emit_code


def _define_reduction(name: str, *initial: float) -> Any:
    @intrinsic
    def reduce_lanes(typing_context: Any, vector: Any) -> Any:
        def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            element_type = values[0].type.element
            result = _call_llvm(builder, name, vector, element_type, *map(element_type, initial), *values)
            result.fastmath.add("reassoc" if initial else "nnan")
            return result

        return vector.dtype(vector), emit_code

    return reduce_lanes


reduce_sum = _define_reduction("llvm.vector.reduce.fadd.{}", -0.0)
reduce_max = _define_reduction("llvm.vector.reduce.fmax.{}")  # its argument must not hold NaN


@intrinsic
def rotate_lanes(typing_context: Any, vector: Any, offset: Any) -> Any:
    """Return the vector whose lane i is lane (i + offset) % lane_count. A constant offset compiles to a shuffle."""

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result, index_type = values[0], values[1].type
        for lane in range(vector.lane_count):
            source = builder.and_(builder.add(values[1], index_type(lane)), index_type(vector.lane_count - 1))
            result = builder.insert_element(result, builder.extract_element(values[0], source), INT32(lane))
        return result

    return vector(vector, types.int64), emit_code


@intrinsic(prefer_literal=True)
def make_zero_vector(typing_context: Any, dtype: Any, lane_count: Any) -> Any:
    vector = Vector(dtype.instance_type, lane_count.literal_value)
    return vector(dtype, lane_count), lambda context, *_: context.get_value_type(vector)(None)


@intrinsic
def get_lane_count(typing_context: Any, vector: Any) -> Any:
    return types.int64(vector), lambda *_: ir.IntType(64)(vector.lane_count)


@intrinsic
def cast_pointer(typing_context: Any, address: Any, like: Any) -> Any:
    """Return `address` as a pointer to the dtype of `like`, which is a vector or a scalar type."""
    pointer = types.CPointer(like.dtype)
    return pointer(types.int64, like), lambda context, builder, _, values: builder.inttoptr(
        values[0], context.get_value_type(pointer)
    )


@intrinsic
def reinterpret_pointer(typing_context: Any, source: Any, like: Any) -> Any:
    """Return the pointer `source` as a pointer to the dtype of `like`."""
    pointer = types.CPointer(like.dtype)
    return pointer(source, like), lambda context, builder, _, values: builder.bitcast(
        values[0], context.get_value_type(pointer)
    )


@intrinsic(prefer_literal=True)
def allocate_on_stack(typing_context: Any, like: Any, count: Any) -> Any:
    """Return a pointer to `count` vectors in the calling function's frame, which LLVM can promote to registers."""
    pointer = types.CPointer(like.dtype)

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        buffer = cgutils.alloca_once(builder, ir.ArrayType(values[0].type, count.literal_value))
        return builder.bitcast(buffer, context.get_value_type(pointer))

    return pointer(like, count), emit_code


@type_callable(operator.add)
@type_callable(operator.iadd)
def _infer_pointer_sum_type(context: Any) -> Any:
    return lambda a, b: a if isinstance(a, types.CPointer) and isinstance(b, types.Integer) else None


@lower_builtin(operator.iadd, types.CPointer, types.Integer)
@lower_builtin(operator.add, types.CPointer, types.Integer)
def _lower_pointer_sum(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.gep(values[0], values[1:], inbounds=False)


def _cast_to_vector_pointer(context: Any, builder: Any, value: Any, pointer: Any, like: Vector) -> tuple[Vector, Any]:
    stored = Vector(pointer.dtype, like.lane_count)
    return stored, builder.bitcast(value, context.get_value_type(stored).as_pointer())


def _build_prefix_mask(context: Any, builder: Any, count: Any, like: Vector) -> Any:
    indices = Vector(types.int32, like.lane_count)
    limits = _convert_to_vector(context, builder, count, types.int64, indices)
    return builder.icmp_signed("<", limits.type([INT32(lane) for lane in range(like.lane_count)]), limits)


@intrinsic
def load_vector(typing_context: Any, pointer: Any, like: Any) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        stored, address = _cast_to_vector_pointer(context, builder, values[0], pointer, like)
        return _convert_to_vector(context, builder, builder.load(address, align=1), stored, like)

    return like(pointer, like), emit_code


@intrinsic
def store_vector(typing_context: Any, pointer: Any, vector: Any) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        stored, address = _cast_to_vector_pointer(context, builder, values[0], pointer, vector)
        builder.store(_convert_to_vector(context, builder, values[1], vector, stored), address, align=1)

    return types.none(pointer, vector), emit_code


@intrinsic
def prefetch_line(typing_context: Any, pointer: Any) -> Any:
    """Start loading the cache line at `pointer` into the level-2 cache. An invalid address is ignored."""

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        operands = builder.bitcast(values[0], cgutils.voidptr_t), INT32(0), INT32(2), INT32(1)
        _call_llvm(builder, "llvm.prefetch.p0", Vector(pointer.dtype, 1), ir.VoidType(), *operands)

    return types.none(pointer), emit_code


def _call_masked(builder: Any, operation: str, stored: Vector, return_type: Any, before: list, after: list) -> Any:
    alignment = [INT32(1)] if numba.core.codegen.ll.llvm_version_info < (22,) else []
    return _call_llvm(builder, f"llvm.masked.{operation}.{{}}.p0", stored, return_type, *before, *alignment, *after)


@intrinsic
def load_prefix(typing_context: Any, pointer: Any, count: Any, padding: Any) -> Any:
    """Return the first `count` lanes from `pointer`, and the others from the vector `padding`."""

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        stored, address = _cast_to_vector_pointer(context, builder, values[0], pointer, padding)
        mask = _build_prefix_mask(context, builder, values[1], padding)
        other_lanes = _convert_to_vector(context, builder, values[2], padding, stored)
        loaded = _call_masked(builder, "load", stored, other_lanes.type, [address], [mask, other_lanes])
        return _convert_to_vector(context, builder, loaded, stored, padding)

    return padding(pointer, types.int64, padding), emit_code


@intrinsic
def store_prefix(typing_context: Any, pointer: Any, count: Any, vector: Any) -> Any:
    """Store the first `count` lanes of `vector`."""

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        stored, address = _cast_to_vector_pointer(context, builder, values[0], pointer, vector)
        converted = _convert_to_vector(context, builder, values[2], vector, stored)
        mask = _build_prefix_mask(context, builder, values[1], vector)
        is_whole = builder.icmp_signed(">=", values[1], values[1].type(vector.lane_count))
        with builder.if_else(is_whole) as (whole_store, masked_store):  # masking takes ten times as long on some CPUs
            with whole_store:
                builder.store(converted, address, align=1)
            with masked_store:
                _call_masked(builder, "store", stored, ir.VoidType(), [converted, address], [mask])

    return types.none(pointer, types.int64, vector), emit_code


@intrinsic
def transpose_vectors(typing_context: Any, pointer: Any, like: Any) -> Any:
    """Transpose in place the square matrix of as many vectors at `pointer` as `like` has lanes."""

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        count, half = like.lane_count, like.lane_count // 2
        address = _cast_to_vector_pointer(context, builder, values[0], pointer, like)[1]
        addresses = [builder.gep(address, [INT32(index)]) for index in range(count)]
        rows = [builder.load(address, align=1) for address in addresses]
        masks = [[first + lane // 2 + lane % 2 * count for lane in range(count)] for first in (0, half)]
        for _ in range(half.bit_length()):  # each round interleaves the upper rows with the lower ones
            pairs = zip(rows[:half], rows[half:], strict=True)
            rows = [
                builder.shuffle_vector(*pair, ir.VectorType(INT32, count)(mask)) for pair in pairs for mask in masks
            ]
        for row, address in zip(rows, addresses, strict=True):
            builder.store(row, address, align=1)

    return types.none(pointer, like), emit_code


@intrinsic
def increment_first_field(typing_context: Any, record: Any) -> Any:
    """Atomically add one to the int64 that `record` begins with, and return its previous value."""
    return types.int64(record), lambda context, builder, _, values: builder.atomic_rmw(
        "add", builder.bitcast(values[0], ir.IntType(64).as_pointer()), ir.IntType(64)(1), "monotonic"
    )


def compile_task_loop(run_task: Any, field_names: Sequence[str]) -> Any:
    """Compile the C function that calls `run_task(arguments, task)` until no task is left.

    It takes the address of a record of int64 `field_names`, which begin with `next_task` and include `task_count`.
    """

    @numba.cfunc(numba.void(numba.from_dtype(np.dtype([(name, np.int64) for name in field_names]))), **OPTIONS)
    def run_tasks(arguments: Any) -> None:
        while True:
            task = increment_first_field(arguments)
            if task >= arguments.task_count:
                return
            run_task(arguments, task)

    return run_tasks
