"""Random choices: of a category by its weight, of a bool, and of an order."""

from __future__ import annotations

import math
from typing import Any, SupportsIndex, TypeAlias, TypeVar, overload

import numpy as np

from gpudsl.base.dtypes import F32, F64, I64, U64, accumulator, is_float
from gpudsl.base.errors import InvalidArgument, InvalidShape
from gpudsl.graph import node
from gpudsl.graph.graph import Shape
from gpudsl.random.distributions import bits, integers
from gpudsl.random.keys import words_of
from gpudsl.tensor.arguments import ShapeLike, axis_of, integer, python_scalar, shape_of
from gpudsl.tensor.checks import checked, is_host_data
from gpudsl.tensor.elementwise import log, minimum, where
from gpudsl.tensor.host import host_array
from gpudsl.tensor.manipulation import moveaxis
from gpudsl.tensor.operands import broadcast_node, node_of, tensor_of
from gpudsl.tensor.sorting import argsort, searchsorted
from gpudsl.tensor.tensor import AnyTensor, Tensor
from gpudsl.tensor.transcendental import log1p

D = TypeVar("D", bound=np.generic)
_Indices: TypeAlias = Tensor[np.int64, *tuple[Any, ...]]

_BELOW_ONE = 1 - 2.0**-24  # The largest such float32.
_SUM_BITS = 62  # The weights of `choice` become integers whose sum is within this many bits.


def _draws(name: str, what: str, key: object, shape: ShapeLike | None, each: Shape) -> Shape:
    """The shape that one key draws, for parameters that describe distributions of shape `each`."""
    shape, keys = each if shape is None else shape_of(name, shape), words_of(name, key)[0].shape
    broadcast_node(f"{name}: {what}", node.full(0, each, F32), (*keys, *shape))
    return shape


def _floats(x: object) -> AnyTensor:
    """`x` as float64 if it is that, and otherwise as float32."""
    given = tensor_of(x)
    return given.astype(accumulator(given.dtype) if is_float(given.dtype) else F32)


def bernoulli(
    key: object, p: object = 0.5, shape: ShapeLike | None = None
) -> Tensor[np.bool_, *tuple[Any, ...]]:
    """Bools that are true with probability `p`, to within 2**-63: never for 0, and always for 1.

    `p` broadcasts to the result, and `shape` is by default that of `p`. A `p` that is NaN or lies
    outside `[0, 1]` is `InvalidArgument`.
    """
    if is_host_data(p):  # So that a list of Python floats needs no float64 on the device.
        with np.errstate(all="ignore"):
            limits = tensor_of((host_array(p, F64, copy=False) * 2.0**63).astype(U64))
    else:
        limits = (_floats(p) * 2.0**63).astype(U64)
    drawn = bits(key, _draws("bernoulli", "p", key, shape, limits.shape), U64) >> 1 < limits
    return checked(drawn, p, lambda x: (x >= 0) & (x <= 1), "bernoulli: p must be from 0 to 1")


def categorical(
    key: object, logits: object, axis: SupportsIndex = -1, shape: ShapeLike | None = None
) -> _Indices:
    """Positions along `axis`, drawn with the probabilities `softmax(logits, axis)`.

    The other axes of `logits` broadcast to the result, and are `shape` by default. A logit of
    `-inf` is never drawn. A row with a NaN, or with nothing but `-inf`, is `InvalidArgument`.

    It uses the Gumbel-max trick, so each draw takes a pass over its row. For many draws from one
    row, `choice` is quicker.
    """
    x = _floats(logits)
    axis = axis_of("categorical", axis, x.ndim)
    if not x.shape[axis]:
        raise InvalidShape(f"categorical: axis {axis} of logits {x.shape} has no categories")
    x = moveaxis(x, axis, -1)
    shape = _draws("categorical", "the other axes of logits", key, shape, x.shape[:-1])
    # The noise is largest near 0, where 64 bits make `unit` dense: its tail reaches 45.
    unit = (bits(key, (*shape, x.shape[-1]), U64).astype(F32) + 0.5) * 2.0**-64
    noise = -log(-log1p(-minimum(unit, _BELOW_ONE)))
    top = x.max(-1, keepdims=True)  # Without it, large logits would round the noise away.
    drawn = (where(x == top, 0, x - top) + noise).argmax(-1)
    message = "categorical: each row of logits must have one above -inf, and no NaN"
    rows = logits if is_host_data(logits) else moveaxis(x, -1, axis)
    return checked(drawn, rows, lambda x: x.max(axis) > -math.inf, message)


def choice(key: object, n: SupportsIndex, shape: ShapeLike = (), *, p: object = None) -> _Indices:
    """Integers below `n`, drawn with replacement: uniformly, or in proportion to the weights `p`.

    `p` has shape `(n,)`, and need not sum to 1. A weight of zero is never drawn. Weights that are
    negative, not finite or all zero are `InvalidArgument`. Each draw is a binary search.
    """
    count, shape = integer("choice: n", n), shape_of("choice", shape)
    words_of("choice", key)
    if not 0 < count <= 2**63:
        raise InvalidArgument(f"choice: n must be from 1 to 2**63, not {count}")
    if p is None:
        return integers(key, shape, 0, count)
    weights: Any = host_array(p, F64, copy=False) if is_host_data(p) else _floats(p)
    if weights.shape != (count,):
        raise InvalidShape(f"choice: p has shape {weights.shape}, and not {(count,)}")
    with np.errstate(all="ignore"):
        ratios = tensor_of((weights / weights.max()).astype(F32))
    # Running sums of integers are exact, so a weight of zero has an empty interval.
    ends = (ratios * 2.0 ** (_SUM_BITS - count.bit_length())).astype(I64).cumsum()
    drawn = searchsorted(ends, integers(key, shape, 0, ends[-1]), side="right")
    message = "choice: the weights p must be finite and not negative, and one must be positive"
    return checked(drawn, p, lambda x: ((x >= 0) & (x < math.inf)).all() & (x > 0).any(), message)


@overload
def permutation(key: object, x: int | np.integer[Any], axis: SupportsIndex = 0) -> _Indices: ...
@overload
def permutation(
    key: object, x: Tensor[D, *tuple[Any, ...]], axis: SupportsIndex = 0
) -> Tensor[D, *tuple[Any, ...]]: ...
@overload
def permutation(key: object, x: object, axis: SupportsIndex = 0) -> AnyTensor: ...
def permutation(key: object, x: Any, axis: SupportsIndex = 0) -> AnyTensor:
    """`x` with its slices along `axis` in a random order. An integer `x` stands for `arange(x)`."""
    keys, is_count = words_of("permutation", key)[0].ndim, isinstance(python_scalar(x), int)
    source = node.iota(*shape_of("permutation", x)) if is_count else node_of(x)
    if not source.shape:
        raise InvalidShape(f"permutation: x must be a Python integer or have an axis, not {x!r}")
    axis = axis_of("permutation", axis, len(source.shape))
    order = argsort(bits(key, source.shape[axis], U64))
    if is_count:
        return order
    shuffled: AnyTensor = Tensor(node.gather(source, node_of(order), axis))
    return moveaxis(shuffled, range(axis, axis + keys), range(keys))
