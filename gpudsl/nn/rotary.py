"""Rotary position embedding (Su et al., "RoFormer", 2021).

A float32 product of a position and a frequency is a hundredth of a radian off at position 100,000.
So each frequency is a 64-bit fixed-point fraction of a turn. Its integer product with a position
wraps, which drops the whole turns exactly, and only the angle that is left is rounded.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any, overload

import numpy as np

from gpudsl.base.dtypes import I64, U64, is_integer
from gpudsl.base.errors import InvalidArgument, InvalidShape
from gpudsl.graph import node
from gpudsl.graph.node import HostData
from gpudsl.nn.operands import Dims, F, floats
from gpudsl.tensor.arguments import flag, python_scalar
from gpudsl.tensor.axes import flip_axis
from gpudsl.tensor.operands import broadcast_node, node_of
from gpudsl.tensor.refusals import STATIC
from gpudsl.tensor.tensor import AnyTensor, Tensor

_TURN = 2**64


@lru_cache(maxsize=64)
def _frequencies(pairs: int, base: float, interleaved: bool) -> HostData:
    """Those of each pair's two elements, of which the first is negated to give its sine a minus.

    Calls share the one source, so that the compiler merges their sines and cosines.
    """
    turns = (base ** (-k / pairs) / math.tau % 1 for k in range(pairs))
    steps = np.array([int(x * _TURN) for x in turns], U64).view(I64)
    return HostData(np.stack([-steps, steps], axis=int(interleaved)))


@overload
def rope(
    x: Tensor[F, *Dims],
    /,
    positions: object = None,
    *,
    base: float = 10000.0,
    interleaved: bool = False,
) -> Tensor[F, *Dims]: ...
@overload
def rope(
    x: object, /, positions: object = None, *, base: float = 10000.0, interleaved: bool = False
) -> AnyTensor: ...
def rope(
    x: Any, /, positions: Any = None, *, base: float = 10000.0, interleaved: bool = False
) -> AnyTensor:
    """Rotates pair `k` of each vector by the angle `position * base ** (-2 * k / E)`.

    Args:
        x: Of shape `(..., L, E)`, with `E` even.
        positions: Integers that broadcast to `(..., L)`. By default `arange(L)`.
        base: A number, which is fixed when the function is traced.
        interleaved: Pair `k` is elements `2 * k` and `2 * k + 1`, as in GPT-J. Otherwise it is
            `k` and `k + E / 2`, as in Hugging Face's Llama.
    """
    (x,), dtype = floats(x)
    if x.ndim < 2 or x.shape[-1] % 2:
        raise InvalidShape(f"rope: x must be (..., L, E) with E even, not {x.shape}")
    if not (isinstance(base := python_scalar(base), int | float) and 1 <= base < 2.0**1023):
        advice = f": {STATIC}" if isinstance(base, Tensor) else ""
        raise InvalidArgument(f"rope: base must be a finite number from 1 up, not {base!r}{advice}")
    at = node.iota(x.shape[-2]) if positions is None else node_of(positions)
    if not is_integer(at.dtype):
        raise InvalidArgument(f"rope: positions must be integers, not {at.dtype}")
    broadcast_node("rope: positions", at, x.shape[:-1])

    is_interleaved = flag("rope: interleaved", interleaved)
    frequencies = node.leaf(_frequencies(x.shape[-1] // 2, base, is_interleaved))
    turns = node.apply("multiply", node.reshape(node.cast(at, I64), (*at.shape, 1, 1)), frequencies)
    angles = node.apply("multiply", node.cast(turns, x.dtype), math.tau / _TURN)
    pairs = node.reshape(node_of(x), (*x.shape[:-1], *frequencies.shape))
    partners = flip_axis(pairs, x.ndim - 1 + is_interleaved)
    rotated = node.apply(
        "add",
        node.apply("multiply", pairs, node.apply("cos", angles)),
        node.apply("multiply", partners, node.apply("sin", angles)),
    )
    return Tensor(node.cast(node.reshape(rotated, x.shape), dtype))
