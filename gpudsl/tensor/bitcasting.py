"""`bitcast`: the bits of a tensor as elements of another dtype.

Only a float and the unsigned integer of its width need the scalar operation. The rest is integer
arithmetic, so the byte order is little-endian on every device, and no derivative passes.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from gpudsl.base.dtypes import BOOL, DType, as_dtype, is_complex, is_float, real_dtype
from gpudsl.base.errors import InvalidArgument, InvalidShape
from gpudsl.graph import node
from gpudsl.graph.node import Node
from gpudsl.tensor import signatures as like
from gpudsl.tensor.operands import node_of
from gpudsl.tensor.signatures import typed
from gpudsl.tensor.tensor import AnyTensor, Tensor


def _unsigned(dtype: DType) -> DType:
    return as_dtype(np.dtype(f"u{dtype.itemsize}"))


def _same_bits(x: Node, dtype: DType) -> Node:
    """`x` as `dtype`, which is as wide. One of the two is an unsigned integer."""
    return (node.bitcast if is_float(x.dtype) or is_float(dtype) else node.cast)(x, dtype)


def _regrouped(bits: Node, dtype: DType) -> Node:
    """Unsigned integers split or joined along their last axis, lowest part first."""
    (*leading, length), (narrow, wide) = bits.shape, sorted((bits.dtype, dtype))
    parts = wide.itemsize // narrow.itemsize
    shifts = node.cast(node.apply("multiply", node.iota(parts), 8 * narrow.itemsize), wide)
    if dtype == narrow:
        split = node.apply("bitwise_right_shift", node.reshape(bits, (*bits.shape, 1)), shifts)
        return node.reshape(node.cast(split, narrow), (*leading, length * parts))
    groups = node.reshape(node.cast(bits, wide), (*leading, length // parts, parts))
    joined = node.reduce(
        "sum", node.apply("bitwise_left_shift", groups, shifts), (len(bits.shape),)
    )
    return node.reshape(joined, groups.shape[:-1])


def _check_whole(source: Node, wanted: DType) -> None:
    if not source.shape or source.shape[-1] * source.dtype.itemsize % wanted.itemsize:
        raise InvalidShape(
            f"bitcast: {source.dtype} of shape {source.shape} needs a last axis "
            f"that holds a whole number of {wanted}"
        )


@typed(like.bitcast)
def bitcast(x: Any, /, dtype: Any) -> AnyTensor:
    """The bits of `x` as elements of `dtype`. It is also `x.view(dtype)`, as in NumPy.

    If the widths differ, the last axis grows or shrinks, and its bytes are little-endian.
    """
    source, wanted = node_of(x), as_dtype(dtype)
    if wanted == source.dtype:
        return Tensor(source)
    if wanted == BOOL:
        raise InvalidArgument("bitcast: most bytes are no bool, so write `x.view(gd.uint8) != 0`")
    if is_complex(source.dtype):
        parts = [node.reshape(f(source), (*source.shape, 1)) for f in (node.real, node.imag)]
        *leading, length = source.shape or (1,)
        pairs = node.reshape(node.concatenate(parts, len(source.shape)), (*leading, 2 * length))
        return bitcast(Tensor(pairs), wanted)
    if is_complex(wanted):
        reals = bitcast(Tensor(source), real_dtype(wanted))
        _check_whole(reals._node, wanted)
        return Tensor(node.from_parts(reals[..., ::2]._node, reals[..., 1::2]._node))
    bits = _same_bits(source, _unsigned(source.dtype))
    if wanted.itemsize != source.dtype.itemsize:
        _check_whole(source, wanted)
        bits = _regrouped(bits, _unsigned(wanted))
    return Tensor(_same_bits(bits, wanted))
