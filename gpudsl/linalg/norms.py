"""Norms of vectors and matrices, and the rank. No power on the way overflows or underflows."""

import math
from typing import Any

import numpy as np

from gpudsl.base.dtypes import I64, is_complex, is_inexact, real_dtype
from gpudsl.base.errors import InvalidArgument, InvalidShape
from gpudsl.graph import node
from gpudsl.graph.expressions import Expr
from gpudsl.graph.matrices import power_of_two_near
from gpudsl.linalg.decompositions import svdvals
from gpudsl.linalg.operands import inexact, matrices, unless_flagged
from gpudsl.tensor.arguments import Axes, axes_of, axes_or_all, python_scalar
from gpudsl.tensor.creation import full
from gpudsl.tensor.elementwise import sqrt, where
from gpudsl.tensor.manipulation import broadcast_to, expand_dims, moveaxis
from gpudsl.tensor.operands import tensor_as, tensor_of
from gpudsl.tensor.tensor import AnyTensor, Tensor
from gpudsl.transforms.ops.markers import STOP_GRADIENT

_MATRIX_ORDERS = ("fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf)


def _extreme(sizes: AnyTensor, axes: tuple[int, ...], *, is_largest: bool) -> AnyTensor:
    """With the axes kept. Of no sizes it is the identity."""
    if any(not sizes.shape[axis] for axis in axes):
        return full(
            sizes.sum(axes, keepdims=True).shape, 0 if is_largest else math.inf, sizes.dtype
        )
    return sizes.max(axes, keepdims=True) if is_largest else sizes.min(axes, keepdims=True)


def _p_norm(x: AnyTensor, axes: tuple[int, ...], order: float) -> AnyTensor:
    sizes = abs(x)
    if order in (0, 1):
        return (sizes if order else (x != 0).astype(sizes.dtype)).sum(axes, keepdims=True)
    extreme = _extreme(sizes, axes, is_largest=order > 0)
    if math.isinf(order):
        return extreme
    scale: AnyTensor = Tensor(STOP_GRADIENT.of(extreme._node))
    if order == 2:  # A power of two changes no bits.
        scale = Tensor(power_of_two_near(Expr(scale._node)).node)
        parts = [part * (1 / scale) for part in ((x.real, x.imag) if is_complex(x.dtype) else (x,))]
        squares = parts[0] * parts[0] + parts[1] * parts[1] if parts[1:] else parts[0] * parts[0]
        return sqrt(squares.sum(axes, keepdims=True)) * scale
    scale = where((scale > 0) & (scale < math.inf), scale, 1)
    return ((sizes / scale) ** order).sum(axes, keepdims=True) ** (1 / order) * scale


def _rounded(norms: AnyTensor, x: AnyTensor, axes: tuple[int, ...], keepdims: bool) -> AnyTensor:
    norms = norms.astype(real_dtype(x.dtype)) if is_inexact(x.dtype) else norms
    return norms if keepdims else norms.squeeze(axes)


def vector_norm(
    x: Any, /, *, axis: Axes | None = None, keepdims: bool = False, ord: float = 2
) -> AnyTensor:
    """`sum(abs(x) ** ord) ** (1 / ord)` over `axis`, or over everything.

    An infinite `ord` gives the largest or the smallest magnitude, and 0 counts what is not zero.
    """
    given, order = tensor_of(x), python_scalar(ord)
    if not isinstance(order, int | float) or math.isnan(order):
        raise InvalidArgument(
            f"vector_norm: ord must be a number, not {ord!r}: name a jit function's in static="
        )
    axes = axes_or_all("vector_norm", axis, given.ndim)
    return _rounded(_p_norm(inexact(given), axes, float(order)), given, axes, keepdims)


def matrix_norm(x: Any, /, *, keepdims: bool = False, ord: float | str | None = "fro") -> AnyTensor:
    """A norm of each matrix.

    `ord` is "fro" for Frobenius's, "nuc" for the sum of the singular values, 2 for the largest of
    those, 1 for the largest sum of magnitudes in a column, and infinity for that in a row. The
    negative numbers take the smallest instead.
    """
    given, order = matrices("matrix_norm", x), "fro" if ord is None else python_scalar(ord)
    if not isinstance(order, str | int | float) or order not in _MATRIX_ORDERS:
        raise InvalidArgument(f"matrix_norm: ord must be one of {_MATRIX_ORDERS}, not {ord!r}")
    a, axes = inexact(given), (given.ndim - 2, given.ndim - 1)
    if isinstance(order, str):
        norms = _p_norm(a, axes, 2) if order == "fro" else svdvals(a).sum(-1)[..., None, None]
    else:
        sums = abs(a).sum(axes[abs(order) != 1], keepdims=True)
        norms = _extreme(
            svdvals(a)[..., None] if abs(order) == 2 else sums, axes, is_largest=order > 0
        )
    return _rounded(norms, given, axes, keepdims)


def norm(x: Any, /, ord: Any = None, axis: Axes | None = None, keepdims: bool = False) -> AnyTensor:
    """NumPy's `norm`: `vector_norm` over one axis, and `matrix_norm` over two.

    With neither `ord` nor `axis`, it is the Euclidean norm of all the elements.
    """
    given = tensor_of(x)
    axes = tuple(range(given.ndim)) if axis is None else axes_of("norm", axis, given.ndim)
    if len(axes) == 1 or (axis is None and ord is None):
        return vector_norm(given, axis=axes, keepdims=keepdims, ord=2 if ord is None else ord)
    if len(axes) != 2:
        raise InvalidShape(f"norm: takes one or two axes, not {axes} of shape {given.shape}")
    norms = matrix_norm(moveaxis(given, axes, (-2, -1)), ord=ord)
    return expand_dims(norms, axes) if keepdims else norms


def relative_tolerance(name: str, a: AnyTensor, rtol: Any) -> tuple[AnyTensor, AnyTensor]:
    """`a` and `rtol` with their common batch. The tolerance has a last axis of length 1."""
    default = max(a.shape[-2:]) * float(np.finfo(a.dtype).eps)
    tolerance = tensor_as(default if rtol is None else rtol, real_dtype(a.dtype))
    batch = node.common_shape(f"{name}: the batch and rtol", [a.shape[:-2], tolerance.shape])
    return broadcast_to(a, (*batch, *a.shape[-2:])), broadcast_to(tolerance, batch)[..., None]


def matrix_rank(x: Any, /, *, rtol: Any = None) -> AnyTensor:
    """How many singular values are above `rtol` times the largest, as in `pinv`.

    A matrix that is not finite is `InvalidArgument`, since no integer is NaN.
    """
    a, tolerance = relative_tolerance("matrix_rank", inexact(matrices("matrix_rank", x)), rtol)
    values = svdvals(a)
    ranks = (values > tolerance * values[..., :1]).sum(-1, I64)
    return unless_flagged("matrix_rank", ranks, (values != values).any(-1), "not finite")
