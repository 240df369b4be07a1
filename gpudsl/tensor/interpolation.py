"""NumPy's `interp`: a piecewise linear function."""

from __future__ import annotations

from typing import Any

from gpudsl.base.dtypes import F64, accumulator
from gpudsl.base.errors import InvalidShape
from gpudsl.graph import node
from gpudsl.tensor import signatures as like
from gpudsl.tensor.arguments import float_dtype
from gpudsl.tensor.checks import checked
from gpudsl.tensor.elementwise import clip, where
from gpudsl.tensor.joining import concat
from gpudsl.tensor.number_parts import isnan
from gpudsl.tensor.operands import node_as, node_of, tensor_as
from gpudsl.tensor.signatures import typed
from gpudsl.tensor.sorting import argsort, searchsorted
from gpudsl.tensor.tensor import AnyTensor, Tensor


def _at(positions: AnyTensor, *tables: AnyTensor) -> list[AnyTensor]:
    return [Tensor(node.gather(node_of(x), node_of(positions), 0)) for x in tables]


def _periodic(xp: AnyTensor, fp: AnyTensor, period: AnyTensor) -> tuple[AnyTensor, AnyTensor]:
    """The points within one period, in order, and one more from each neighbouring period."""
    xp, fp = _at(argsort(xp % period), xp % period, fp)
    return concat([xp[-1:] - period, xp, xp[:1] + period]), concat([fp[-1:], fp, fp[:1]])


def _between(x: AnyTensor, xp: AnyTensor, fp: AnyTensor) -> AnyTensor:
    """The function's value where `x` is within `xp`, which has two points or more."""
    last = clip(searchsorted(xp, x, side="right") - 1, 0, len(xp) - 1)  # The last point up to `x`.
    segment = clip(last, None, len(xp) - 2)
    (start, value), (x0, f0), (x1, f1) = (_at(k, xp, fp) for k in (last, segment, segment + 1))
    slope = (f1 - f0) / (x1 - x0)
    from_left, from_right = slope * (x - start) + value, slope * (x - x1) + f1
    # An infinite point can make either form NaN, where the function has a value.
    is_known = (x == start) | (isnan(from_right) & (f0 == f1) & ~isnan(x))
    return where(isnan(from_left), where(is_known, value, from_right), from_left)


@typed(like.interp)
def interp(
    x: Any,
    xp: Any,
    fp: Any,
    left: Any = None,
    right: Any = None,
    period: Any = None,
    *,
    dtype: Any = None,
) -> AnyTensor:
    """At each of `x`, the piecewise linear function through the points `(xp, fp)`.

    Args:
        x: Of any shape, which is that of the result.
        xp: A vector that does not decrease. As in NumPy, that is not checked.
        fp: A vector of the same length.
        left: The value before the first point. By default `fp[0]`.
        right: The value after the last point. By default `fp[-1]`.
        period: Makes the function periodic. `xp` may then be in any order.
        dtype: That of the arithmetic and the result. By default float64, as in NumPy.
    """
    dtype = F64 if dtype is None else float_dtype("interp", dtype)
    at, xs, fs = (tensor_as(each, accumulator(dtype)) for each in (x, xp, fp))
    if xs.ndim != 1 or xs.shape != fs.shape or not xs.size:
        raise InvalidShape(
            f"interp: xp {xs.shape} and fp {fs.shape} must be vectors of one length, from 1 up"
        )

    def scalar(name: str, value: Any) -> AnyTensor:
        if (number := node_as(value, at.dtype)).shape:
            raise InvalidShape(f"interp: {name} must be one number, not of shape {number.shape}")
        return Tensor(number)

    if period is not None:
        length = abs(scalar("period", period))
        length = checked(length, period, lambda p: p != 0, "interp: period must not be zero")
        at, (xs, fs), left, right = at % length, _periodic(xs, fs, length), None, None
    inside = _between(at, xs, fs) if xs.size > 1 else fs[0]
    before = fs[0] if left is None else scalar("left", left)
    after = fs[-1] if right is None else scalar("right", right)
    return where(at > xs[-1], after, where(at < xs[0], before, inside)).astype(dtype)
