"""Random numbers as pure functions of a key, which is a uint32 tensor whose last axis has length 2.

Element `n` of a result is made from the Threefry-2x32 hash of `n` under the key (Salmon, Moraes,
Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3", 2011). So use each key for one
thing, and get more from `split` or `fold_in`. Leading axes of a key become those of the result.
"""

from __future__ import annotations

import math
from typing import Any, SupportsIndex, TypeAlias

import numpy as np

from gpudsl.base import dtypes
from gpudsl.base.dtypes import F16, F32, F64, I64, SIGNED, U32, U64, UNSIGNED, DType
from gpudsl.base.errors import InvalidArgument, InvalidShape
from gpudsl.graph import node
from gpudsl.graph.graph import Shape
from gpudsl.tensor.arguments import ShapeLike, integer, shape_of
from gpudsl.tensor.elementwise import clip, log, maximum, minimum, sqrt, where
from gpudsl.tensor.host import element_types, host_array
from gpudsl.tensor.number_parts import isinf
from gpudsl.tensor.operands import broadcast_node, fits, node_as, node_of
from gpudsl.tensor.tensor import AnyTensor, Tensor
from gpudsl.tensor.transcendental import sin

__all__ = ["Key", "bits", "fold_in", "integers", "key", "normal", "split", "uniform"]

Key: TypeAlias = Tensor[np.uint32, *tuple[Any, ...]]
_Words: TypeAlias = tuple[AnyTensor, AnyTensor]

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA
_LOW = 2**32 - 1
_PRECISION = {F16: 11, F32: 24, F64: 53}
_BFLOAT16_PRECISION = 8
_SECOND_BLOCK = 2**63  # A counter offset above every position, for an element's second hash.


def key(seed: object) -> Key:
    """The key for an integer of up to 64 bits, or a key for each element of an integer tensor."""
    return _as_key(_halves(_unsigned("key: the seed", seed)))


def split(key: object, count: SupportsIndex = 2) -> Key:
    """`count` new keys, along a new axis before the last: `first, second = split(key)`."""
    shape = shape_of("split", integer("split: the count", count))
    return _as_key(_random_words("split", key, shape))


def fold_in(key: object, data: object) -> Key:
    """A new key for an integer, such as a loop's counter. It equals `split(key, n)[data]`.

    A tensor of integers broadcasts with the leading axes of `key`.
    """
    words, counter = _words("fold_in", key), _unsigned("fold_in: the data", data)
    node.common_shape("fold_in: keys and data", [words[0].shape, counter.shape])
    return _as_key(_threefry(words, _halves(counter)))


def bits(key: object, shape: ShapeLike = (), dtype: Any = np.uint32) -> AnyTensor:
    """Unsigned integers with uniformly random bits."""
    dtype = _one_of("bits", dtype, UNSIGNED)
    high, low = _random_words("bits", key, shape_of("bits", shape))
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
    _words("uniform", key)
    wide, precision = dtypes.accumulator(dtype), _PRECISION.get(dtype, _BFLOAT16_PRECISION)
    random = bits(key, shape, U64 if dtype == F64 else U32)
    unit: AnyTensor = (random >> 8 * wide.itemsize - precision).astype(wide) * 2.0**-precision
    if all(isinstance(x, int | float) for x in (minval, maxval)) and (minval, maxval) == (0, 1):
        return unit.astype(dtype)
    low, high = (_bound("uniform", node_as(x, dtype), unit.shape) for x in (minval, maxval))
    if _on_host(minval, maxval):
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
    radial, angular = _random_words("normal", key, shape)
    if wide == F64:
        more = _random_words("normal", key, shape, _SECOND_BLOCK)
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
    a, b = (word.astype(U64) for word in _random_words("integers", key, shape))
    least, greatest = _inclusive_range(minval, maxval, dtype, a.shape)
    # The number of values is `upper * 2**32 + lower`. Times the fraction 0.abc, in base 2**32,
    # its integer part is the offset.
    last = greatest.astype(U64) - least.astype(U64)
    upper, lower = last >> 32, (last & _LOW) + 1
    if dtype.itemsize < 8 or (type(minval) is type(maxval) is int and maxval - minval <= 2**32):
        offset = (a * lower + (b * lower >> 32)) >> 32
    else:
        c = _random_words("integers", key, shape, _SECOND_BLOCK)[0].astype(U64)
        middle = (a * lower & _LOW) + (b * upper & _LOW) + (b * lower >> 32) + (c * upper >> 32)
        offset = a * upper + (a * lower >> 32) + (b * upper >> 32) + (middle >> 32)
    result: AnyTensor = least + offset.astype(dtype)
    return result


def _inclusive_range(minval: Any, maxval: Any, dtype: DType, shape: Shape) -> _Words:
    """The least and the greatest value of a range, in `dtype`."""
    least, greatest = _range_end(minval, 0, dtype, shape), _range_end(maxval, 1, dtype, shape)
    is_known = _on_host(minval, maxval)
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
    extremes = (np.min, np.max) if _on_host(bound) and x.size else ()
    if not all(fits(int(f(bound)) - less, dtype) for f in extremes):
        return None
    lowered = maximum(x, np.iinfo(x.dtype).min + less) - less
    return clip(lowered, limits.min, limits.max).astype(dtype)


def _threefry(key: _Words, counter: _Words) -> _Words:
    """Threefry-2x32 with 20 rounds."""
    schedule = (*key, key[0] ^ key[1] ^ _PARITY)
    x, y = counter[0] + key[0], counter[1] + key[1]
    for group in range(1, 6):
        for by in _ROTATIONS[(group - 1) % 2]:
            x = x + y
            y = (y << by | y >> 32 - by) ^ x
        x, y = x + schedule[group % 3], y + (schedule[(group + 1) % 3] + group)
    return x, y


def _random_words(name: str, key: object, shape: Shape, start: int = 0) -> _Words:
    """64 random bits for each position of `shape`."""
    first, second = (x.reshape(x.shape + (1,) * len(shape)) for x in _words(name, key))
    node.check_size(shape, I64)
    counter: AnyTensor = Tensor(node.cast(node.reshape(node.iota(math.prod(shape)), shape), U64))
    return _threefry((first, second), _halves(counter + start if start else counter))


def _halves(x: AnyTensor) -> _Words:
    """The high and low 32-bit words of a uint64."""
    return (x >> 32).astype(U32), x.astype(U32)


def _words(name: str, key: object) -> _Words:
    """The two 32-bit words of a validated key."""
    x: AnyTensor = Tensor(node_of(key))
    if x.dtype != U32 or x.shape[-1:] != (2,):
        kind = InvalidShape if x.dtype == U32 else InvalidArgument
        raise kind(
            f"{name}: a key is uint32 with a last axis of 2, not {x.dtype}{list(x.shape)}: "
            "make one with gd.random.key(seed)"
        )
    return x[..., 0], x[..., 1]


def _as_key(words: _Words) -> Key:
    first, second = words
    return where(np.array([True, False]), first[..., None], second[..., None])


def _unsigned(what: str, value: object) -> AnyTensor:
    """An integer modulo 2**64."""
    if type(value) is int:
        if not -(2**63) <= value < 2**64:
            raise InvalidArgument(f"{what} must fit 64 bits, and has {value.bit_length()}")
        value = np.uint64(value % 2**64)
    x = node_of(value)
    if not dtypes.is_integer(x.dtype):
        raise InvalidArgument(f"{what} must be an integer, not {x.dtype}")
    return Tensor(node.cast(x, U64))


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


def _on_host(*values: object) -> bool:
    return not any(issubclass(kind, Tensor) for kind in element_types(values))
