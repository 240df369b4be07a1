"""Random bits, and uniform and normal numbers."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from gpudsl.base import dtypes
from gpudsl.base.dtypes import F16, F32, F64, SIGNED, U32, U64, UNSIGNED, DType
from gpudsl.base.errors import InvalidArgument
from gpudsl.graph import node
from gpudsl.graph.graph import Shape
from gpudsl.random.keys import Words, random_words, words_of
from gpudsl.tensor.arguments import ShapeLike, shape_of
from gpudsl.tensor.checks import is_host_data
from gpudsl.tensor.elementwise import clip, log, maximum, minimum, sqrt, where
from gpudsl.tensor.host import host_array
from gpudsl.tensor.number_parts import isinf
from gpudsl.tensor.operands import broadcast_node, fits, node_as, node_of
from gpudsl.tensor.tensor import AnyTensor, Tensor
from gpudsl.tensor.transcendental import sin

_LOW = 2**32 - 1
_PRECISION = {F16: 11, F32: 24, F64: 53}
_BFLOAT16_PRECISION = 8
_SECOND_BLOCK = 2**63  # A counter offset above every position, for an element's second hash.


def bits(key: object, shape: ShapeLike = (), dtype: Any = np.uint32) -> AnyTensor:
    """Unsigned integers with uniformly random bits."""
    dtype = _one_of("bits", dtype, UNSIGNED)
    high, low = random_words("bits", key, shape_of("bits", shape))
    result: AnyTensor = high.astype(U64) << 32 | low if dtype == U64 else (high ^ low).astype(dtype)
    return result


def uniform(
    key: object,
    shape: ShapeLike = (),
    dtype: Any = np.float32,
    minval: object = 0.0,
    maxval: object = 1.0,
) -> AnyTensor:
    """Floats distributed uniformly in `[minval, maxval)`.

    The bounds are rounded to `dtype`, and broadcast to the result. Where they are equal, or are
    tensors in the wrong order, the result is `minval`.
    """
    dtype, shape = _floating("uniform", dtype), shape_of("uniform", shape)
    words_of("uniform", key)
    wide, precision = dtypes.accumulator(dtype), _PRECISION.get(dtype, _BFLOAT16_PRECISION)
    random = bits(key, shape, U64 if dtype == F64 else U32)
    unit: AnyTensor = (random >> 8 * wide.itemsize - precision).astype(wide) * 2.0**-precision
    if all(isinstance(x, int | float) for x in (minval, maxval)) and (minval, maxval) == (0, 1):
        return unit.astype(dtype)
    low, high = (_bound("uniform", node_as(x, dtype), unit.shape) for x in (minval, maxval))
    if is_host_data(minval, maxval):
        a, b = (host_array(x, dtype, copy=False).astype(F64) for x in (minval, maxval))
        if not (np.isfinite(a) & np.isfinite(b) & (a <= b)).all():
            raise InvalidArgument(f"uniform: {minval} to {maxval} is no finite range of {dtype}")
    low, high = low.astype(wide), high.astype(wide)
    # A range wider than the largest float is halved, and the result doubled. Both are exact.
    overflows = isinf(high - low)
    start, stop = (where(overflows, x * 0.5, x) for x in (low, high))
    # The `minimum` changes no value. It keeps a compiler from fusing the product with the sum.
    sample = start + minimum(unit * (stop - start), abs(stop - start))
    sample = where(overflows, sample * 2, sample).astype(dtype)
    # Each bound gets half an interval by rounding, so a result at `high` is moved to `low`.
    return where(sample >= high, low, maximum(sample, low)).astype(dtype)


def normal(key: object, shape: ShapeLike = (), dtype: Any = np.float32) -> AnyTensor:
    """Standard normal floats, by the Box-Muller transform.

    It uses `log` and `sin`, so interpreters can differ in the last bits. The tails reach 6.7
    standard deviations, or 9.4 in float64.
    """
    dtype, shape = _floating("normal", dtype), shape_of("normal", shape)
    wide = dtypes.accumulator(dtype)
    radial, angular = random_words("normal", key, shape)
    if wide == F64:
        more = random_words("normal", key, shape, _SECOND_BLOCK)
        radial, angular = radial.astype(U64) << 32 | more[0], angular.astype(U64) << 32 | more[1]
    step = 2.0 ** (-8 * wide.itemsize)
    radius = sqrt(-2 * log((radial.astype(wide) + 0.5) * step))
    angle = (angular.astype(f"i{wide.itemsize}").astype(wide) + 0.5) * (math.pi * step)
    result: AnyTensor = (radius * sin(angle)).astype(dtype)
    return result


def integers(
    key: object, shape: ShapeLike, minval: object, maxval: object, dtype: Any = np.int64
) -> AnyTensor:
    """Uniform integers in `[minval, maxval)`. `maxval` may be one more than the dtype's maximum.

    In any range, each probability is exact to a part in 2**30. The bounds broadcast to the
    result. Those that are tensors are clipped to `dtype`, and give `minval` for an empty range.
    """
    dtype, shape = _one_of("integers", dtype, SIGNED + UNSIGNED), shape_of("integers", shape)
    a, b = (word.astype(U64) for word in random_words("integers", key, shape))
    least, greatest = _inclusive_range(minval, maxval, dtype, a.shape)
    # The number of values is `upper * 2**32 + lower`. Times the fraction 0.abc, in base 2**32,
    # its integer part is the offset.
    last = greatest.astype(U64) - least.astype(U64)
    upper, lower = last >> 32, (last & _LOW) + 1
    if dtype.itemsize < 8 or (type(minval) is type(maxval) is int and maxval - minval <= 2**32):
        offset = (a * lower + (b * lower >> 32)) >> 32
    else:
        c = random_words("integers", key, shape, _SECOND_BLOCK)[0].astype(U64)
        middle = (a * lower & _LOW) + (b * upper & _LOW) + (b * lower >> 32) + (c * upper >> 32)
        offset = a * upper + (a * lower >> 32) + (b * upper >> 32) + (middle >> 32)
    result: AnyTensor = least + offset.astype(dtype)
    return result


def _inclusive_range(minval: Any, maxval: Any, dtype: DType, shape: Shape) -> Words:
    """The least and the greatest value of a range, in `dtype`."""
    least, greatest = _range_end(minval, 0, dtype, shape), _range_end(maxval, 1, dtype, shape)
    is_known = is_host_data(minval, maxval)
    is_empty = is_known and np.any(np.asarray(minval, object) >= np.asarray(maxval, object))
    if least is None or greatest is None or is_empty:
        raise InvalidArgument(f"integers: {minval} up to {maxval} is no range of {dtype} values")
    return least, greatest if is_known else where(least < maxval, greatest, least)


def _range_end(bound: Any, less: int, dtype: DType, shape: Shape) -> AnyTensor | None:
    """`bound - less` in `dtype`. A tensor is clipped, and host data that does not fit is None."""
    if type(bound) is int:
        return Tensor(node_of(bound - less, dtype)) if fits(bound - less, dtype) else None
    x, limits = _bound("integers", node_of(bound), shape), np.iinfo(dtype)
    if not dtypes.is_integer(x.dtype):
        raise InvalidArgument(f"integers: a bound must be an integer, not {x.dtype}")
    extremes = (np.min, np.max) if is_host_data(bound) and x.size else ()
    if not all(fits(int(f(bound)) - less, dtype) for f in extremes):
        return None
    lowered = maximum(x, np.iinfo(x.dtype).min + less) - less
    return clip(lowered, limits.min, limits.max).astype(dtype)


def _floating(name: str, dtype: object) -> DType:
    resolved = dtypes.as_dtype(dtype)
    return resolved if dtypes.is_float(resolved) else _one_of(name, dtype, dtypes.floats())


def _one_of(name: str, dtype: object, choices: tuple[DType, ...]) -> DType:
    if (resolved := dtypes.as_dtype(dtype)) not in choices:
        raise InvalidArgument(f"{name} makes {', '.join(map(str, choices))}, and not {resolved}")
    return resolved


def _bound(name: str, x: node.Node, shape: Shape) -> AnyTensor:
    broadcast_node(f"{name}: a bound", x, shape)
    return Tensor(x)
