"""A SIMD vector type for compiled functions.

numba vectorizes simple loops, but cannot keep a row of accumulators in registers across a loop. A
`Vector` is an LLVM vector, which LLVM splits into four AVX-512 or AVX2 registers, or eight NEON
registers. Floating-point vectors support ``+ - * /`` with a vector or a scalar on the right.

The functions here work only inside compiled code. They address 2-D arrays with contiguous rows,
and check no bounds. An intrinsic's first parameter is numba's typing context, which callers omit.
It and the other `Any` values are numba types or llvmlite IR objects, which have no annotations.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba import extending, types
from numba.core import cgutils  # `create_struct_proxy` is in numba's guide to extensions.
from numba.extending import lower_builtin, models, register_model, type_callable

from speakerid.kernels.memory import CACHE_LINE_BYTES


def _get_cpu_features() -> set[str]:
    """Return the LLVM features for which numba compiles, given its environment variables."""
    config: Any = numba.config  # Its attributes are created at run time.
    if config.CPU_FEATURES is not None:
        return set(config.CPU_FEATURES.split(","))
    if not config.ENABLE_AVX:
        return set()
    try:
        return set(binding.get_host_cpu_features().flatten().split(","))
    except RuntimeError:  # LLVM cannot query this platform.
        return set()


_HAS_AVX512 = _get_cpu_features() >= {"+avx512f", "+avx512bw"}
HAS_INT8_MULTIPLY_ADD = "+avx2" in _get_cpu_features()
HAS_VNNI = _HAS_AVX512 and "+avx512vnni" in _get_cpu_features()

# Four registers hide the latency of a multiply-add without spilling.
REGISTERS_PER_VECTOR = 4
VECTOR_BYTES = 256 if _HAS_AVX512 else 128
LANES = VECTOR_BYTES // 4  # For float32 and int32.
REGISTER_LANES = LANES // REGISTERS_PER_VECTOR

_FAST_MATH_FLAGS = ("contract",)  # Allows fused multiply-add, but no reassociation.
_INT8, _INT16, _INT32, _INT64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
intrinsic: Any = extending.intrinsic  # Callers omit the typing context, which mypy cannot know.


class Vector(types.Type):
    """The numba type of `VECTOR_BYTES` bytes of `dtype` elements."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        self.lane_count = VECTOR_BYTES * 8 // dtype.bitwidth
        super().__init__(f"Vector({dtype})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    """The data model that maps a `Vector` to an LLVM vector type."""

    def __init__(self, manager: Any, vector: Vector) -> None:
        element_type = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element_type, vector.lane_count))


# Memory access


@intrinsic
def load(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    """Load the vector that starts at ``matrix[row, column]``."""
    vector = Vector(matrix.dtype)

    def generate_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _emit_address(context, builder, matrix, *args)
        return _emit_load(builder, address, context.get_value_type(vector))

    return vector(matrix, types.intp, types.intp), generate_ir


@intrinsic
def load_masked(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    """Load as `load` does, with zeros in the lanes past the end of the row."""
    vector = Vector(matrix.dtype)

    def generate_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        mask = _emit_row_mask(context, builder, matrix, args[0], args[2])
        llvm_type = context.get_value_type(vector)
        address = _emit_address(context, builder, matrix, *args)
        name = f"llvm.masked.load.v{vector.lane_count}f{matrix.dtype.bitwidth}.p0"
        return _emit_call(builder, name, llvm_type, address, _INT32(1), mask, llvm_type(0))

    return vector(matrix, types.intp, types.intp), generate_ir


@intrinsic
def store(_: Any, matrix: Any, row: Any, column: Any, vector: Any) -> Any:
    """Store `vector` starting at ``matrix[row, column]``."""

    def generate_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _emit_store(builder, _emit_address(context, builder, matrix, *args[:3]), args[3])

    return types.none(matrix, types.intp, types.intp, Vector(matrix.dtype)), generate_ir


@intrinsic
def store_masked(_: Any, matrix: Any, row: Any, column: Any, vector: Any) -> Any:
    """Store `vector` starting at ``matrix[row, column]``, except the lanes past the row's end."""

    def generate_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        mask = _emit_row_mask(context, builder, matrix, args[0], args[2])
        address = _emit_address(context, builder, matrix, *args[:3])
        name = f"llvm.masked.store.v{vector.lane_count}f{matrix.dtype.bitwidth}.p0"
        _emit_call(builder, name, ir.VoidType(), args[3], address, _INT32(1), mask)

    return types.none(matrix, types.intp, types.intp, Vector(matrix.dtype)), generate_ir


@intrinsic
def store_register_sum(_: Any, matrix: Any, row: Any, vector: Any) -> Any:
    """Add the registers of `vector` lane-wise, and store that one register at ``matrix[row]``."""
    register_lanes = vector.lane_count // REGISTERS_PER_VECTOR

    def generate_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        add = partial(builder.fadd, flags=_FAST_MATH_FLAGS)
        register_sum = reduce(add, _emit_split(builder, args[2], register_lanes))
        address = _emit_address(context, builder, matrix, args[0], args[1], _INT64(0))
        _emit_store(builder, address, register_sum)

    return types.none(matrix, types.intp, Vector(matrix.dtype)), generate_ir


@intrinsic
def prefetch(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    """Prefetch the vector at ``matrix[row, column]``, which may be out of bounds."""

    def generate_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        start = _emit_address(context, builder, matrix, *args)
        for offset in range(0, VECTOR_BYTES + 1, CACHE_LINE_BYTES):
            _emit_prefetch(builder, builder.gep(start, [_INT32(offset)]))

    return types.none(matrix, types.intp, types.intp), generate_ir


@intrinsic
def prefetch_cache_line(_: Any, array: Any, line_index: Any) -> Any:
    """Prefetch the cache line `line_index` of the contiguous `array`. It may be out of bounds."""

    def generate_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        data = _emit_array_field(context, builder, array, args[0], "data")
        offset = builder.mul(args[1], _INT64(CACHE_LINE_BYTES))
        _emit_prefetch(builder, builder.gep(builder.bitcast(data, _INT8.as_pointer()), [offset]))

    return types.none(array, types.intp), generate_ir


@intrinsic
def transpose_square(_: Any, source: Any, row: Any, column: Any, target: Any) -> Any:
    """Transpose the register-wide square at ``source[row, column]`` to ``target[column, row]``."""
    square_size = Vector(source.dtype).lane_count // REGISTERS_PER_VECTOR

    def generate_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        source_value, row_value, column_value, target_value = args
        register_type = ir.VectorType(context.get_value_type(source.dtype), square_size)
        registers = []
        for offset in range(square_size):
            source_row = builder.add(row_value, _INT64(offset))
            position = source_value, source_row, column_value
            address = _emit_address(context, builder, source, *position)
            registers.append(_emit_load(builder, address, register_type))
        shuffle_masks = [
            _make_index_vector(range(first_lane, 2 * square_size, 2)) for first_lane in (0, 1)
        ]
        # Each round swaps one bit of the row index with one of the column index.
        for _ in range(square_size.bit_length() - 1):
            pairs = list(zip(registers[::2], registers[1::2], strict=True))
            registers = [
                builder.shuffle_vector(*pair, indices)
                for indices in shuffle_masks
                for pair in pairs
            ]
        for offset, register in enumerate(registers):
            target_row = builder.add(column_value, _INT64(offset))
            address = _emit_address(context, builder, target, target_value, target_row, row_value)
            _emit_store(builder, address, register)

    return types.none(source, types.intp, types.intp, target), generate_ir


# Floating-point arithmetic


@intrinsic
def full(_: Any, like: Any, scalar: Any) -> Any:
    """Broadcast `scalar` to a vector with the dtype of the array `like`."""
    vector = Vector(like.dtype)

    def generate_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _emit_as_vector(context, builder, args[1], scalar, vector)

    return vector(like, scalar), generate_ir


def maximum(vector: Any, other: Any) -> Any:
    """Return the lane-wise maximum of a vector and a vector or scalar."""


def minimum(vector: Any, other: Any) -> Any:
    """Return the lane-wise minimum of a vector and a vector or scalar."""


@intrinsic
def where_greater(_: Any, vector: Any, left: Any, right: Any) -> Any:
    """Return `vector` in the lanes where ``left > right``, and zero in the others."""

    def generate_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *args[1:]), args[0], args[0].type(0))

    return vector(vector, left, right), generate_ir


@intrinsic
def sum_lanes(_: Any, vector: Any) -> Any:
    """Return the pairwise sum of the lanes."""

    def generate_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (value,) = args
        while half_width := value.type.count // 2:
            value = builder.fadd(*_emit_split(builder, value, half_width))
        return builder.extract_element(value, _INT32(0))

    return vector.dtype(vector), generate_ir


@intrinsic
def add_adjacent_lanes(_: Any, first: Any, second: Any) -> Any:
    """Concatenate two vectors, and return the sums of lanes 0 and 1, lanes 2 and 3, and so on."""

    def generate_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        even_lanes, odd_lanes = (
            builder.shuffle_vector(*args, _make_index_vector(range(start, 2 * first.lane_count, 2)))
            for start in (0, 1)
        )
        return builder.fadd(even_lanes, odd_lanes)

    return first(first, second), generate_ir


@intrinsic
def sqrt(_: Any, vector: Any) -> Any:
    """Return the lane-wise square root."""

    def generate_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        name = f"llvm.sqrt.v{vector.lane_count}f{vector.dtype.bitwidth}"
        return _emit_call(builder, name, args[0].type, *args)

    return vector(vector), generate_ir


@intrinsic
def exp2(_: Any, vector: Any) -> Any:
    """Return ``2**vector`` to full precision, for exponents from -126 to 127."""
    float_info = np.finfo(vector.dtype.name)
    degree = 6 if float_info.bits == 32 else 12
    taylor_coefficients = [math.log(2) ** n / math.factorial(n) for n in range(degree, -1, -1)]

    def generate_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (exponent,) = args
        float_type = exponent.type
        int_type = ir.VectorType(ir.IntType(float_info.bits), vector.lane_count)
        # Adding this constant rounds the exponent and leaves it, biased, in the low mantissa bits.
        rounding_constant = float_type(1.5 * 2.0**float_info.nmant + float_info.maxexp - 1)
        shifted = builder.fadd(exponent, rounding_constant, flags=_FAST_MATH_FLAGS)
        scale_bits = builder.shl(
            builder.bitcast(shifted, int_type), int_type(int(float_info.nmant))
        )
        rounded = builder.fsub(shifted, rounding_constant, flags=_FAST_MATH_FLAGS)
        fraction = builder.fsub(exponent, rounded, flags=_FAST_MATH_FLAGS)
        polynomial = float_type(taylor_coefficients[0])
        for coefficient in taylor_coefficients[1:]:
            product = builder.fmul(polynomial, fraction, flags=_FAST_MATH_FLAGS)
            polynomial = builder.fadd(product, float_type(coefficient), flags=_FAST_MATH_FLAGS)
        return builder.fmul(polynomial, builder.bitcast(scale_bits, float_type))

    return vector(vector), generate_ir


@intrinsic
def approximate_exp2(_: Any, vector: Any) -> Any:
    """Return `exp2` to within 4%, with zero mean error (Schraudolph, 1999)."""
    float_info = np.finfo(vector.dtype.name)
    mantissa_scale = 2.0**float_info.nmant
    bias = (float_info.maxexp - 1 - 0.0575) * mantissa_scale

    def generate_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        float_type = args[0].type
        int_type = ir.VectorType(ir.IntType(float_info.bits), vector.lane_count)
        bits = builder.fmul(args[0], float_type(mantissa_scale), flags=_FAST_MATH_FLAGS)
        bits = builder.fadd(bits, float_type(bias), flags=_FAST_MATH_FLAGS)
        return builder.bitcast(builder.fptosi(bits, int_type), float_type)

    return vector(vector), generate_ir


# Bit masks


@intrinsic
def mask_not_less(_: Any, left: Any, right: Any, lane_count: Any) -> Any:
    """Return an int64 with bit `i` set if ``not left[i] < right[i]`` and ``i < lane_count``."""

    def generate_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        comparison = builder.fcmp_unordered(">=", *args[:2])
        bits = builder.bitcast(comparison, ir.IntType(left.lane_count))
        valid_bits = builder.lshr(_INT64(-1), builder.sub(_INT64(64), args[2]))
        return builder.and_(builder.zext(bits, _INT64), valid_bits)

    return types.int64(left, right, types.int64), generate_ir


@intrinsic
def count_trailing_zeros(_: Any, bits: Any) -> Any:
    """Return the index of the lowest set bit of a nonzero integer."""

    def generate_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(1))

    return bits(bits), generate_ir


@intrinsic
def count_set_bits(_: Any, bits: Any) -> Any:
    """Return the population count of an integer."""

    def generate_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ctpop(args[0])

    return bits(bits), generate_ir


# 8-bit arithmetic


@intrinsic
def pack_uint8(_: Any, vectors: Any) -> Any:
    """Round four float32 vectors in [0, 255], and pack them into the bytes of each int32 lane."""

    def generate_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        int_type = context.get_value_type(signature.return_type)
        packed = int_type(0)
        for byte_index in range(4):
            value = builder.extract_value(args[0], byte_index)
            shifted = builder.fadd(value, value.type(0.5), flags=_FAST_MATH_FLAGS)
            rounded = builder.fptosi(shifted, int_type)
            packed = builder.or_(packed, builder.shl(rounded, int_type(8 * byte_index)))
        return packed

    return Vector(types.int32)(vectors), generate_ir


@intrinsic
def multiply_add_int8(_: Any, accumulator: Any, unsigned: Any, signed: Any) -> Any:
    """Add to each lane the four products of its `unsigned` bytes and those of the int32 `signed`.

    Requires `HAS_INT8_MULTIPLY_ADD`. With `HAS_VNNI`, an accumulator lane is one int32. Otherwise
    it is two int16 sums, of bytes 0 and 1 and of bytes 2 and 3, which wrap around on overflow; the
    `signed` bytes must then be within [-63, 63]. `accumulator_to_float32` reads either format.
    """

    def emit_register(builder: Any, sums: Any, left: Any, right: Any) -> Any:
        """Emit the int8 multiply-add of one register of `left` and `right` into `sums`."""
        if HAS_VNNI:
            name = "llvm.x86.avx512.vpdpbusd.512"
            return _emit_call(builder, name, sums.type, sums, left, right)
        name = "llvm.x86.avx512.pmaddubs.w.512" if _HAS_AVX512 else "llvm.x86.avx2.pmadd.ub.sw"
        int8_type = ir.VectorType(_INT8, 4 * sums.type.count)
        int16_type = ir.VectorType(_INT16, 2 * sums.type.count)
        factors = builder.bitcast(left, int8_type), builder.bitcast(right, int8_type)
        products = _emit_call(builder, name, int16_type, *factors)
        return builder.bitcast(builder.add(builder.bitcast(sums, int16_type), products), sums.type)

    def generate_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        broadcast = _emit_as_vector(context, builder, args[2], signed, accumulator)
        return _emit_per_register(builder, emit_register, args[0], args[1], broadcast)

    return accumulator(accumulator, unsigned, signed), generate_ir


@intrinsic
def accumulator_to_float32(_: Any, accumulator: Any) -> Any:
    """Return the total of each lane of an accumulator of `multiply_add_int8`."""

    def emit_pair_sums(builder: Any, sums: Any) -> Any:
        """Emit the sum of the two int16 halves of each int32 lane of `sums`."""
        name = "llvm.x86.avx512.pmaddw.d.512" if _HAS_AVX512 else "llvm.x86.avx2.pmadd.wd"
        int16_type = ir.VectorType(_INT16, 2 * sums.type.count)
        pairs = builder.bitcast(sums, int16_type)
        return _emit_call(builder, name, sums.type, pairs, int16_type(1))

    def generate_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        totals = args[0] if HAS_VNNI else _emit_per_register(builder, emit_pair_sums, args[0])
        return builder.sitofp(totals, context.get_value_type(signature.return_type))

    return Vector(types.float32)(accumulator), generate_ir


@intrinsic
def dot_int8(_: Any, left: Any, right: Any) -> Any:
    """Return the exact dot product of two int8 vectors."""

    def generate_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        widened = [builder.sext(value, ir.VectorType(_INT32, VECTOR_BYTES)) for value in args]
        name = f"llvm.vector.reduce.add.v{VECTOR_BYTES}i32"
        return _emit_call(builder, name, _INT32, builder.mul(*widened))

    return types.int32(left, right), generate_ir


# LLVM IR helpers


def _emit_array_field(context: Any, builder: Any, array_type: Any, array: Any, name: str) -> Any:
    """Emit a read of the field `name`, such as ``shape``, from numba's struct for `array`."""
    return getattr(cgutils.create_struct_proxy(array_type)(context, builder, value=array), name)


def _emit_address(
    context: Any, builder: Any, matrix_type: Any, matrix: Any, row: Any, column: Any
) -> Any:
    """Emit the address of ``matrix[row, column]`` as a byte pointer."""
    data = _emit_array_field(context, builder, matrix_type, matrix, "data")
    strides = _emit_array_field(context, builder, matrix_type, matrix, "strides")
    row_offset = builder.mul(row, builder.extract_value(strides, 0))
    column_offset = builder.mul(column, _INT64(matrix_type.dtype.bitwidth // 8))
    offset = builder.add(row_offset, column_offset)
    return builder.gep(builder.bitcast(data, _INT8.as_pointer()), [offset])


def _emit_row_mask(context: Any, builder: Any, matrix_type: Any, matrix: Any, column: Any) -> Any:
    """Emit the mask of the lanes that lie within a row of `matrix`, for a vector at `column`."""
    lane_count = Vector(matrix_type.dtype).lane_count
    shape = _emit_array_field(context, builder, matrix_type, matrix, "shape")
    remaining_count = builder.trunc(builder.sub(builder.extract_value(shape, 1), column), _INT32)
    limits = _emit_broadcast(builder, remaining_count, lane_count)
    return builder.icmp_signed("<", _make_index_vector(range(lane_count)), limits)


def _emit_load(builder: Any, address: Any, llvm_type: Any) -> Any:
    """Emit an unaligned load of `llvm_type` from the byte pointer `address`."""
    return builder.load(builder.bitcast(address, llvm_type.as_pointer()), align=1)


def _emit_store(builder: Any, address: Any, value: Any) -> None:
    """Emit an unaligned store of `value` to the byte pointer `address`."""
    builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=1)


def _emit_prefetch(builder: Any, address: Any) -> None:
    """Emit a prefetch of the byte pointer `address` into the L2 cache."""
    read_access, locality, data_cache = _INT32(0), _INT32(2), _INT32(1)
    arguments = address, read_access, locality, data_cache
    _emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), *arguments)


def _emit_call(builder: Any, name: str, return_type: Any, *args: Any) -> Any:
    """Declare the LLVM intrinsic `name`, and emit a call to it with `args`."""
    function_type = ir.FunctionType(return_type, [value.type for value in args])
    return builder.call(builder.module.declare_intrinsic(name, fnty=function_type), args)


def _emit_split(builder: Any, vector: Any, width: int) -> list[Any]:
    """Split `vector` into consecutive vectors of `width` lanes."""
    return [
        builder.shuffle_vector(vector, vector, _make_index_vector(range(start, start + width)))
        for start in range(0, vector.type.count, width)
    ]


def _emit_per_register(builder: Any, emit: Callable[..., Any], *vectors: Any) -> Any:
    """Apply ``emit(builder, *registers)`` to each register of `vectors`, and concatenate."""
    width = vectors[0].type.count // REGISTERS_PER_VECTOR
    operands = zip(*(_emit_split(builder, vector, width) for vector in vectors), strict=True)
    results = [emit(builder, *registers) for registers in operands]
    while len(results) > 1:
        indices = _make_index_vector(range(2 * results[0].type.count))
        results = [*results[2:], builder.shuffle_vector(*results[:2], indices)]
    return results[0]


def _emit_as_vector(context: Any, builder: Any, value: Any, value_type: Any, vector: Vector) -> Any:
    """Return `value` if it has the type `vector`; otherwise cast and broadcast the scalar."""
    if value_type == vector:
        return value
    scalar = context.cast(builder, value, value_type, vector.dtype)
    return _emit_broadcast(builder, scalar, vector.lane_count)


def _emit_broadcast(builder: Any, scalar: Any, lane_count: int) -> Any:
    """Emit a vector with `scalar` in each of its `lane_count` lanes."""
    undefined = ir.VectorType(scalar.type, lane_count)(ir.Undefined)
    first_lane = builder.insert_element(undefined, scalar, _INT32(0))
    return builder.shuffle_vector(first_lane, undefined, ir.VectorType(_INT32, lane_count)(None))


def _make_index_vector(indices: Sequence[int]) -> Any:
    """Return `indices` as a constant LLVM vector of int32."""
    return ir.VectorType(_INT32, len(indices))(list(indices))


def _register_binary_operation(function: Callable[..., Any], emit: Callable[..., Any]) -> None:
    """Implement ``function(vector, vector or scalar)`` by ``emit(builder, left, right)``."""

    @type_callable(function)
    def make_typer(_: Any) -> Any:
        return lambda left, right: left if isinstance(left, Vector) else None

    @lower_builtin(function, Vector, types.Any)
    def generate_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        right = _emit_as_vector(context, builder, args[1], signature.args[1], signature.return_type)
        return emit(builder, args[0], right)


def _emit_selection(comparison: str, builder: Any, left: Any, right: Any) -> Any:
    """Emit the lane-wise ``left if left <comparison> right else right``."""
    return builder.select(builder.fcmp_ordered(comparison, left, right), left, right)


_register_binary_operation(operator.add, partial(ir.IRBuilder.fadd, flags=_FAST_MATH_FLAGS))
_register_binary_operation(operator.sub, partial(ir.IRBuilder.fsub, flags=_FAST_MATH_FLAGS))
_register_binary_operation(operator.mul, partial(ir.IRBuilder.fmul, flags=_FAST_MATH_FLAGS))
_register_binary_operation(operator.truediv, partial(ir.IRBuilder.fdiv, flags=_FAST_MATH_FLAGS))
_register_binary_operation(maximum, partial(_emit_selection, ">"))
_register_binary_operation(minimum, partial(_emit_selection, "<"))
