"""Scaled dot-product attention."""

from __future__ import annotations

import math
from typing import Any

from gpudsl.base.dtypes import BOOL, I64, U64, is_float, is_integer
from gpudsl.base.errors import InvalidArgument, InvalidShape
from gpudsl.graph import node
from gpudsl.graph.graph import Shape
from gpudsl.nn.operands import floats, parameter_of
from gpudsl.nn.probabilities import softmax_over
from gpudsl.tensor.arguments import flag, integer
from gpudsl.tensor.elementwise import maximum, minimum, where
from gpudsl.tensor.operands import node_as, tensor_of
from gpudsl.tensor.tensor import AnyTensor, Tensor


def attention(
    query: Any,
    key: Any,
    value: Any,
    /,
    mask: Any = None,
    *,
    causal: bool = False,
    scale: Any = None,
    offset: Any = 0,
) -> AnyTensor:
    """`softmax(scale * query @ key.mT) @ value`. A fully masked query gives zeros.

    Args:
        query: Of shape `(..., L, E)`. The leading axes of all operands broadcast. The last of
            them counts heads, and the query may have a multiple of the others': consecutive
            query heads then share a key and a value.
        key: Of shape `(..., S, E)`.
        value: Of shape `(..., S, V)`. The result has shape `(..., L, V)`.
        mask: Broadcasts to `(..., L, S)`. Bools say which keys a query may see, and floats are
            added to the scores.
        causal: Query `i` sees only the keys up to `offset + i`. Keys and values that no query
            sees, such as the empty slots of a cache, may hold anything.
        scale: By default `1 / sqrt(E)`.
        offset: With `causal`, how many keys come before that of the first query. It is an int, or
            a tensor of integers that broadcasts to the leading axes.
    """
    q, k, v = map(tensor_of, (query, key, value))
    shapes = f"query {q.shape}, key {k.shape} and value {v.shape}"
    if min(q.ndim, k.ndim, v.ndim) < 2 or (q.shape[-1], v.shape[-2]) != k.shape[:-3:-1]:
        raise InvalidShape(f"attention: {shapes} are not (..., L, E), (..., S, E) and (..., S, V)")
    what, rows, keys = f"attention of {shapes}, batch axes", q.shape[-2], k.shape[-2]
    shared = node.common_shape(what, [k.shape[:-2], v.shape[:-2]])
    group = _group_size(what, q.shape[:-2], shared)
    batch = node.common_shape(what, [q.shape[:-2], (*shared[:-1], 1) if group else shared])
    mask = None if mask is None else _checked_mask(mask, (*batch, rows, keys))
    offset = _checked_offset(offset, batch, rows, keys, causal=flag("attention: causal", causal))

    def by_group(x: Any) -> Any:
        """Splits the axis of the heads, if `x` has one, into the shared heads and their groups."""
        if not (group and isinstance(x, Tensor) and x.ndim > 2):
            return x
        heads = (shared[-1], group) if x.shape[-3] == batch[-1] else (x.shape[-3], 1)
        return x.reshape(*x.shape[:-3], *heads, *x.shape[-2:])

    k, v, offset = map(by_group, (k, v, offset))
    if isinstance(offset, Tensor):  # A weight of 0 would make NaN of an infinite value.
        v = where(_positions(keys)[:, None] < offset + rows, v, Tensor(node.full(0, (), v.dtype)))
    elif causal and (seen := offset + rows) < keys:
        k, v, keys = k[..., :seen, :], v[..., :seen, :], seen
        mask = mask if mask is None or not mask.ndim else mask[..., :seen]
    (q, k, v), dtype = floats(q, k, v)
    factor = max(q.shape[-1], 1) ** -0.5 if scale is None else scale
    scores = by_group(q * parameter_of("attention: scale", factor, q)) @ k.mT
    if mask is not None and mask.dtype == BOOL:
        scores = where(by_group(mask), scores, -math.inf)
    elif mask is not None:
        added = by_group(Tensor(node_as(mask, q.dtype)))
        scores = where(added == -math.inf, added, scores + added)
    if causal:
        last = _positions(rows)[:, None]
        last = last + offset if isinstance(offset, Tensor) or offset else last
        scores = where(last >= _positions(keys), scores, -math.inf)
    result: AnyTensor = (softmax_over(scores, (scores.ndim - 1,)) @ v).astype(dtype)
    return result.reshape(*result.shape[:-4], batch[-1], *result.shape[-2:]) if group else result


def _positions(length: int) -> AnyTensor:
    return Tensor(node.iota(length))


def _group_size(what: str, queries: Shape, shared: Shape) -> int | None:
    """How many query heads share each key, given the leading axes. None if they just broadcast."""
    if not (queries and shared) or min(queries[-1], shared[-1]) <= 1 or queries[-1] == shared[-1]:
        return None
    if queries[-1] % shared[-1]:
        raise InvalidShape(
            f"{what}: shapes {queries} and {shared} do not broadcast, and {queries[-1]} query "
            f"heads are not a multiple of {shared[-1]}"
        )
    return queries[-1] // shared[-1]


def _checked_mask(mask: object, scores: Shape) -> AnyTensor:
    given = tensor_of(mask)
    if node.common_shape("attention: mask", [given.shape, scores])[-2:] != scores[-2:]:
        raise InvalidShape(f"attention: mask {given.shape} does not broadcast to {scores}")
    if given.dtype != BOOL and not is_float(given.dtype):
        raise InvalidArgument(f"attention: the mask must be bool or float, not {given.dtype}")
    return given


def _checked_offset(offset: object, batch: Shape, rows: int, keys: int, *, causal: bool) -> Any:
    """An int, or an int64 tensor that broadcasts to the scores. It is clipped, so no sum wraps."""
    is_fixed = not (isinstance(offset, Tensor | list | tuple) or getattr(offset, "ndim", False))
    fixed = integer("attention: offset", offset) if is_fixed else None
    if not causal and fixed != 0:
        raise InvalidArgument("attention: an offset has no meaning without causal=True")
    if fixed is not None:
        return min(max(fixed, -rows), keys)
    given = tensor_of(offset)
    if not is_integer(given.dtype):
        raise InvalidArgument(f"attention: the offset must be an integer, not {given.dtype}")
    if node.common_shape("attention: offset", [given.shape, batch]) != batch:
        raise InvalidShape(f"attention: offset {given.shape} does not broadcast to {batch}")
    wide = (minimum(given, keys) if given.dtype == U64 else given).astype(I64)
    clipped = maximum(minimum(wide, keys), -rows)
    return clipped.reshape(*given.shape, 1, 1) if given.ndim else clipped
