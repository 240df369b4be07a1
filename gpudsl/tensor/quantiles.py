"""NumPy's `median` and `quantile`, with the methods of Hyndman and Fan (1996).

The positions for host quantiles are worked out on the host, so that they need no float64 on the
device. The `np` functions that do so pass a tensor on to gpudsl's own.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gpudsl.base.dtypes import F64, I64, accumulator, is_float, promote
from gpudsl.base.errors import InvalidArgument, InvalidShape
from gpudsl.graph import node
from gpudsl.graph.graph import Shape
from gpudsl.tensor import signatures as like
from gpudsl.tensor.arguments import Axes, axes_or_all, check_no_out, one_of
from gpudsl.tensor.axes import group_axes
from gpudsl.tensor.checks import array_or_tensor, checked
from gpudsl.tensor.elementwise import where
from gpudsl.tensor.operands import is_weak, node_of, tensor_as, tensor_of
from gpudsl.tensor.signatures import typed
from gpudsl.tensor.sorting import sort
from gpudsl.tensor.tensor import AnyTensor, Tensor

_Position = Callable[[int, Any], Any]


def _plotting_position(alpha: float, beta: float) -> _Position:
    return lambda n, q: n * q + (alpha + q * (1 - alpha - beta)) - 1


def _averaged_inverted_cdf(n: int, q: Any) -> Any:
    return (np.ceil(n * q - 1) + np.floor(n * q - 1) + 1) / 2


# For each method, the position of quantile `q` among `n` sorted elements. These give an element,
_PICKING: dict[str, _Position] = {
    "inverted_cdf": lambda n, q: np.ceil(n * q - 1),
    "closest_observation": lambda n, q: np.rint(n * q) - 1,
    "lower": lambda n, q: np.floor((n - 1) * q),
    "higher": lambda n, q: np.ceil((n - 1) * q),
    "nearest": lambda n, q: np.rint((n - 1) * q),
}
# and these a float between two.
_INTERPOLATING: dict[str, _Position] = {
    "linear": lambda n, q: (n - 1) * q,
    "midpoint": lambda n, q: (np.floor((n - 1) * q) + np.ceil((n - 1) * q)) / 2,
    "averaged_inverted_cdf": _averaged_inverted_cdf,
    "interpolated_inverted_cdf": _plotting_position(0, 1),
    "hazen": _plotting_position(1 / 2, 1 / 2),
    "weibull": _plotting_position(0, 0),
    "median_unbiased": _plotting_position(1 / 3, 1 / 3),
    "normal_unbiased": _plotting_position(3 / 8, 3 / 8),
}


def _sorted_rows(name: str, a: Any, axis: Axes | None, keepdims: bool) -> tuple[AnyTensor, Shape]:
    """A matrix with a sorted row for each result, and the shape that those results take."""
    x = node_of(a)
    axes, every = axes_or_all(name, axis, len(x.shape)), range(len(x.shape))
    rows = group_axes(x, every, [[k for k in every if k not in axes], axes])
    shape = [1 if k in axes else x.shape[k] for k in every if keepdims or k not in axes]
    return sort(Tensor(rows)), tuple(shape)


def _with_nans(results: AnyTensor, rows: AnyTensor) -> AnyTensor:
    """`results`, whose last axis has one for each sorted row, with NaN for a row that has one."""
    if not (is_float(rows.dtype) and rows.size):
        return results
    return where(rows[:, -1] != rows[:, -1], math.nan, results)


@typed(like.median)
def median(
    a: Any,
    axis: Axes | None = None,
    out: None = None,
    overwrite_input: bool = False,
    keepdims: bool = False,
) -> AnyTensor:
    """The middle element over `axis` or of all, or the mean of the two. Integers give float64.

    It is NaN if an element is, or if there is none. `overwrite_input` changes nothing.
    """
    check_no_out("median", out)
    rows, shape = _sorted_rows("median", a, axis, keepdims)
    count = rows.shape[1]
    return _with_nans(rows[:, (count - 1) // 2 : count // 2 + 1].mean(1), rows).reshape(shape)


def _at(rows: AnyTensor, positions: Any) -> AnyTensor:
    """Of each row, the elements at whole floats, clipped to its ends: `(*positions, rows)`."""
    clipped = np.clip(positions.astype(I64), 0, rows.shape[1] - 1)
    return Tensor(node.gather(node_of(rows.T), node_of(clipped), 0))


def _interpolated(rows: AnyTensor, positions: Any, below: Any, dtype: Any) -> AnyTensor:
    """`_at` for positions from `below` to the next, in `dtype`. As in NumPy, from the nearer."""
    wide = accumulator(dtype)
    own = accumulator(rows.dtype) if is_float(rows.dtype) else wide
    low, high = (_at(rows, x).astype(own) for x in (below, below + 1))
    share, span = positions - below, high - low
    ahead, behind = (tensor_as(x, wide)[..., None] for x in (share, 1 - share))
    return where(ahead < 0.5, low + span * ahead, high - span * behind).astype(dtype)


@typed(like.quantile)
def quantile(
    a: Any,
    q: Any,
    axis: Axes | None = None,
    out: None = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
    *,
    weights: None = None,
) -> AnyTensor:
    """The quantiles `q`, from 0 to 1, over `axis` or of all. The axes of `q` come first.

    `method` is any of NumPy's thirteen. One that interpolates promotes `a` with `q`, so a list of
    Python floats gives float64. A quantile is NaN if an element is. `overwrite_input` changes
    nothing.
    """
    check_no_out("quantile", out)
    if weights is not None:
        raise InvalidArgument("quantile: weights are not supported: search their cumsum instead")
    one_of("quantile: method", method, [*_INTERPOLATING, *_PICKING])
    (rows, shape), given = _sorted_rows("quantile", a, axis, keepdims), array_or_tensor(q)
    if not (count := rows.shape[1]):
        raise InvalidShape(f"quantile: shape {tensor_of(a).shape} has no elements on axis {axis}")
    kind = given.dtype if is_float(given.dtype) else F64
    method = "lower" if method == "linear" and not is_float(given.dtype) else method
    with np.errstate(all="ignore"):
        positions = (_PICKING | _INTERPOLATING)[method](count, given.astype(accumulator(kind)))
        if method in _PICKING:
            results = _at(rows, positions)
        else:
            dtype = promote(rows.dtype, float if is_weak(q) else kind)
            # At a whole position this decides which neighbour may be infinite, as it does in NumPy.
            below = (
                np.ceil(positions) - 1 if method == "averaged_inverted_cdf" else np.floor(positions)
            )
            results = _interpolated(rows, positions, below, dtype)
    results = _with_nans(results, rows).reshape((*given.shape, *shape))
    return checked(results, q, lambda x: (x >= 0) & (x <= 1), "quantile: q must be from 0 to 1")
