"""NumPy's `histogram`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from gpudsl.base.dtypes import F64, DType, is_float, promote
from gpudsl.base.errors import InvalidArgument, InvalidShape, OutOfMemory
from gpudsl.graph import node
from gpudsl.tensor import signatures as like
from gpudsl.tensor.arguments import integer
from gpudsl.tensor.checks import array_or_tensor, checked, is_host_data
from gpudsl.tensor.elementwise import where
from gpudsl.tensor.host import host_array
from gpudsl.tensor.operands import operand, promotables, tensor_as, tensor_of
from gpudsl.tensor.signatures import typed
from gpudsl.tensor.sorting import searchsorted
from gpudsl.tensor.statistics import diff
from gpudsl.tensor.tensor import AnyTensor, Tensor
from gpudsl.tensor.updates import bincount


def _ends(x: AnyTensor, given: Any) -> tuple[Any, Any]:
    """The first and last edge that the user gave, or else the extremes of `x`."""
    if given is None:
        return (x.min(), x.max()) if x.size else (0, 1)
    if array_or_tensor(given).shape != (2,):
        raise InvalidArgument(f"histogram: range must be a pair of numbers, not {given!r}")
    first, last = given
    return first, last


def _even_edges(first: Any, last: Any, count: int, dtype: DType) -> Any:
    """The edges of `count` equal bins, by NumPy's arithmetic. Equal ends are moved apart."""
    index: AnyTensor = Tensor(node.iota(count + 1))
    if is_host_data(first, last):
        ends = (first - 0.5, last + 0.5) if first == last else (first, last)
        try:
            with np.errstate(all="ignore"):
                return host_array(np.linspace(*ends, count + 1), dtype, copy=False)
        except MemoryError:
            raise OutOfMemory(f"histogram: the host cannot hold {count + 1} edges") from None
    low, high = (tensor_as(end, dtype) for end in (first, last))
    low, high = where(low == high, low - 0.5, low), where(low == high, high + 0.5, high)
    return where(index == count, high, index.astype(dtype) * ((high - low) / count) + low)


def _edges(x: AnyTensor, bins: Any, ends: Any) -> AnyTensor:
    """The checked edges, from the arguments `bins` and `range`."""
    if isinstance(bins, str):
        raise InvalidArgument(
            f"histogram: bins={bins!r} would make the shape depend on the data: "
            "give a number of bins, or their edges"
        )
    if (edges := array_or_tensor(bins)).ndim:
        if edges.ndim > 1 or not edges.size:
            raise InvalidShape(f"histogram: shape {edges.shape} is no vector of edges")
        message = "histogram: the edges of the bins must not decrease, or be NaN"
        return checked(tensor_of(edges), edges, lambda e: e[:-1] <= e[1:], message)
    if (count := integer("histogram: the number of bins", bins)) < 1:
        raise InvalidArgument(f"histogram: the number of bins must be 1 or more, not {count}")
    first, last = _ends(x, ends)
    dtype = promote(*promotables(x, operand(first), operand(last)))
    edges = _even_edges(first, last, count, dtype if is_float(dtype) else F64)
    source = "range" if ends is not None else "the range of the data"
    message = f"histogram: {source} must be finite, ascending, and wide enough for {count} bins"
    return checked(
        tensor_of(edges), edges, lambda e: (e[:-1] < e[1:]).all() & (abs(e) < math.inf), message
    )


@typed(like.histogram)
def histogram(
    a: Any, bins: Any = 10, range: Any = None, density: bool | None = None, weights: Any = None
) -> tuple[AnyTensor, AnyTensor]:
    """How many elements of `a` fall in each bin, and the edges of the bins.

    A bin holds its left edge, and the last one its right edge too. NaN is in none.

    Args:
        a: Of any shape.
        bins: A number of equal bins, or a vector of edges that do not decrease.
        range: The first and last edge of equal bins. By default, the extremes of `a`, which must
            then be finite.
        density: Gives float64 heights whose integral is 1, in place of the counts.
        weights: In the shape of `a`. Their sums, in their dtype, take the place of the counts.
    """
    x, terms = tensor_of(a), None if weights is None else tensor_of(weights)
    if terms is not None and terms.shape != x.shape:
        raise InvalidShape(f"histogram: a has shape {x.shape}, and weights {terms.shape}")
    x, edges = x.ravel(), _edges(x, bins, range)
    # Bin 0 is for what lies below the first edge, and the last for what is above or is NaN.
    places = searchsorted(edges, x, side="right")
    places -= (searchsorted(edges[-1:], x) == 0) & (places == edges.size)
    counts: AnyTensor = bincount(
        places, None if terms is None else terms.ravel(), length=edges.size + 1
    )
    counts = counts[1:-1] if terms is None else counts[1:-1].astype(terms.dtype)
    if not density:
        return counts, edges
    masses = counts.astype(F64)
    return masses / diff(edges).astype(F64) / masses.sum(), edges
