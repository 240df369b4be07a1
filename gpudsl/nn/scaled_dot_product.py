"""Scaled dot-product attention."""

from __future__ import annotations

import math
from typing import Any

from gpudsl.base.dtypes import BOOL, is_float
from gpudsl.base.errors import InvalidArgument, InvalidShape
from gpudsl.graph import node
from gpudsl.nn.operands import floats, parameter_of
from gpudsl.nn.probabilities import softmax_over
from gpudsl.tensor.arguments import flag
from gpudsl.tensor.elementwise import where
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
) -> AnyTensor:
    """`softmax(scale * query @ key.mT) @ value`. A fully masked query gives zeros.

    Args:
        query: Of shape `(..., L, E)`. The leading axes of all operands broadcast.
        key: Of shape `(..., S, E)`.
        value: Of shape `(..., S, V)`. The result has shape `(..., L, V)`.
        mask: Broadcasts to `(..., L, S)`. Bools say which keys a query may see, and floats are
            added to the scores.
        causal: Query `i` sees only the keys up to `i`.
        scale: By default `1 / sqrt(E)`.
    """
    (q, k, v), dtype = floats(query, key, value)
    shapes = f"query {q.shape}, key {k.shape} and value {v.shape}"
    if min(q.ndim, k.ndim, v.ndim) < 2 or (q.shape[-1], v.shape[-2]) != k.shape[:-3:-1]:
        raise InvalidShape(f"attention: {shapes} are not (..., L, E), (..., S, E) and (..., S, V)")
    leading = [x.shape[:-2] for x in (q, k, v)]
    batch = node.common_shape(f"attention of {shapes}, batch axes", leading)
    factor = max(q.shape[-1], 1) ** -0.5 if scale is None else scale
    scores = (q * parameter_of("attention: scale", factor, q)) @ k.mT
    if mask is not None:
        given = tensor_of(mask)
        full = (*batch, *scores.shape[-2:])
        if node.common_shape("attention: mask", [given.shape, full])[-2:] != full[-2:]:
            raise InvalidShape(f"attention: mask {given.shape} does not broadcast to {full}")
        if given.dtype == BOOL:
            scores = where(given, scores, -math.inf)
        elif is_float(given.dtype):
            added: AnyTensor = Tensor(node_as(mask, q.dtype))
            scores = where(added == -math.inf, added, scores + added)
        else:
            raise InvalidArgument(f"attention: the mask must be bool or float, not {given.dtype}")
    if flag("attention: causal", causal):
        rows: AnyTensor = Tensor(node.iota(q.shape[-2]))
        scores = where(rows[:, None] >= Tensor(node.iota(k.shape[-2])), scores, -math.inf)
    result: AnyTensor = (softmax_over(scores, (scores.ndim - 1,)) @ v).astype(dtype)
    return result
