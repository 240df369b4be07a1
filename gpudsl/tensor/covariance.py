"""NumPy's `cov`."""

from __future__ import annotations

from typing import Any, SupportsIndex

from gpudsl.base.dtypes import (
    F64,
    DType,
    accumulator,
    as_dtype,
    complex_dtype,
    is_complex,
    real_dtype,
)
from gpudsl.base.errors import InvalidShape
from gpudsl.tensor import signatures as like
from gpudsl.tensor.arguments import float_dtype, integer
from gpudsl.tensor.checks import checked
from gpudsl.tensor.elementwise import maximum
from gpudsl.tensor.joining import concat_nodes
from gpudsl.tensor.operands import converted, node_of, tensor_as
from gpudsl.tensor.signatures import typed
from gpudsl.tensor.tensor import AnyTensor, Tensor


def _matrix(name: str, data: Any, dtype: DType) -> AnyTensor:
    x = tensor_as(data, dtype)
    if x.ndim > 2:
        raise InvalidShape(f"cov: {name} must have at most two axes, not shape {x.shape}")
    return x


def _variables(m: Any, y: Any, rowvar: bool, dtype: DType) -> AnyTensor:
    """A matrix with a row for each variable. As in NumPy, one row of `y` is always a variable."""
    x = _matrix("m", m, dtype)
    x = x.reshape(1, x.size) if x.ndim < 2 else x if rowvar else x.T
    if y is None or not len(x):
        return x
    more = _matrix("y", y, dtype)
    more = more.reshape(1, more.size) if more.ndim < 2 else more
    more = more if rowvar or len(more) == 1 else more.T
    return Tensor(concat_nodes("cov", [node_of(x), node_of(more)], 0))


def _weights(name: str, given: Any, x: AnyTensor) -> AnyTensor:
    weights = tensor_as(given, real_dtype(x.dtype))
    if weights.shape != x.shape[1:]:
        raise InvalidShape(f"cov: {name} has shape {weights.shape}, and not {x.shape[1:]}")
    message = f"cov: {name} must not be negative or NaN, and one must be positive"
    return checked(weights, given, lambda w: (w >= 0).all() & (w > 0).any(), message)


@typed(like.cov)
def cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: SupportsIndex | None = None,
    fweights: Any = None,
    aweights: Any = None,
    *,
    dtype: Any = None,
) -> AnyTensor:
    """The covariance matrix of some variables, or the variance of one, as a scalar.

    Args:
        m: A row of observations for each variable, or without `rowvar` a column.
        y: More variables, in the same form.
        rowvar: Whether the variables are rows.
        bias: Makes the default `ddof` 0, and not 1.
        ddof: The divisor is the number of observations minus this.
        fweights: How many times each observation was made.
        aweights: The importance of each observation.
        dtype: That of the arithmetic and the result. By default float64, as in NumPy.
    """
    dtype = F64 if dtype is None else float_dtype("cov", real_dtype(as_dtype(dtype)))
    if any(x is not None and is_complex(node_of(x).dtype) for x in (m, y)):
        dtype = complex_dtype(dtype)
    x = _variables(m, y, rowvar, accumulator(dtype))
    correction = int(not bias) if ddof is None else integer("cov: ddof", ddof)
    if fweights is None and aweights is None:
        weighted = centred = x - x.mean(1, keepdims=True)
        divisor: AnyTensor = Tensor(converted(x.shape[1] - correction, real_dtype(x.dtype)))
    else:
        counts: Any = 1
        if fweights is not None:
            counts = _weights("fweights", fweights, x)
            counts = checked(counts, fweights, lambda w: w % 1 == 0, "cov: fweights must be whole")
        importance: Any = 1 if aweights is None else _weights("aweights", aweights, x)
        weights = counts * importance
        centred = x - (x * weights).sum(1, keepdims=True) / weights.sum()
        weighted = centred * weights
        divisor = weights.sum() - correction * ((weights * importance).sum() / weights.sum())
    result: AnyTensor = (centred @ weighted.T.conj() / maximum(divisor, 0)).astype(dtype)
    return result.reshape(()) if result.size == 1 else result
