# The static types of quantiles, histograms and their kin, which signatures.pyi re-exports.
#
# mypy: disable-error-code="overload-overlap, overload-cannot-match"

from collections.abc import Sequence
from typing import Any, Literal, SupportsIndex, TypeAlias, overload

import numpy as np
from numpy.typing import DTypeLike

from gpudsl.tensor.arguments import Axes
from gpudsl.tensor.signatures import D, E, F, S, _Bool, _Host, _Of, _Of0
from gpudsl.tensor.tensor import Tensor as T  # noqa: N817

_Index: TypeAlias = SupportsIndex
_Operand: TypeAlias = _Of[Any] | _Host
_Method: TypeAlias = Literal[
    "linear",
    "midpoint",
    "averaged_inverted_cdf",
    "interpolated_inverted_cdf",
    "hazen",
    "weibull",
    "median_unbiased",
    "normal_unbiased",
    "inverted_cdf",
    "closest_observation",
    "lower",
    "higher",
    "nearest",
]

@overload
def trace(
    a: _Of[F],
    offset: _Index = 0,
    axis1: _Index = 0,
    axis2: _Index = 1,
    dtype: None = None,
    out: None = None,
) -> _Of[F]: ...
@overload
def trace(
    a: _Operand,
    offset: _Index = 0,
    axis1: _Index = 0,
    axis2: _Index = 1,
    dtype: DTypeLike | None = None,
    out: None = None,
) -> _Of[Any]: ...
@overload
def median(
    a: _Of[F],
    axis: None = None,
    out: None = None,
    overwrite_input: bool = False,
    keepdims: Literal[False] = False,
) -> _Of0[F]: ...
@overload
def median(
    a: _Of[F],
    axis: Axes | None = None,
    out: None = None,
    overwrite_input: bool = False,
    keepdims: bool = False,
) -> _Of[F]: ...
@overload
def median(
    a: _Operand,
    axis: Axes | None = None,
    out: None = None,
    overwrite_input: bool = False,
    keepdims: bool = False,
) -> _Of[Any]: ...
@overload
def quantile(
    a: _Operand,
    q: np.generic,
    axis: Axes | None = None,
    out: None = None,
    overwrite_input: bool = False,
    method: _Method = "linear",
    keepdims: bool = False,
    *,
    weights: None = None,
) -> _Of[Any]: ...
@overload
def quantile(
    a: _Of[F],
    q: float | _Of[F],
    axis: Axes | None = None,
    out: None = None,
    overwrite_input: bool = False,
    method: _Method = "linear",
    keepdims: bool = False,
    *,
    weights: None = None,
) -> _Of[F]: ...
@overload
def quantile(
    a: _Operand,
    q: _Operand,
    axis: Axes | None = None,
    out: None = None,
    overwrite_input: bool = False,
    method: _Method = "linear",
    keepdims: bool = False,
    *,
    weights: None = None,
) -> _Of[Any]: ...
@overload
def isclose(
    a: T[D, *S],
    b: T[E, *S] | float,
    rtol: float = 1e-05,
    atol: float = 1e-08,
    equal_nan: bool = False,
) -> T[_Bool, *S]: ...
@overload
def isclose(
    a: _Operand,
    b: _Operand,
    rtol: _Operand = 1e-05,
    atol: _Operand = 1e-08,
    equal_nan: bool = False,
) -> _Of[_Bool]: ...
@overload
def nan_to_num(
    x: T[D, *S],
    copy: Literal[True] = True,
    nan: _Operand = 0.0,
    posinf: _Operand | None = None,
    neginf: _Operand | None = None,
) -> T[D, *S]: ...
@overload
def nan_to_num(
    x: _Host,
    copy: Literal[True] = True,
    nan: _Operand = 0.0,
    posinf: _Operand | None = None,
    neginf: _Operand | None = None,
) -> _Of[Any]: ...
@overload
def interp(
    x: T[D, *S],
    xp: _Operand,
    fp: _Operand,
    left: _Operand | None = None,
    right: _Operand | None = None,
    period: _Operand | None = None,
    *,
    dtype: None = None,
) -> T[np.float64, *S]: ...
@overload
def interp(
    x: T[D, *S],
    xp: _Operand,
    fp: _Operand,
    left: _Operand | None = None,
    right: _Operand | None = None,
    period: _Operand | None = None,
    *,
    dtype: type[F],
) -> T[F, *S]: ...
@overload
def interp(
    x: _Operand,
    xp: _Operand,
    fp: _Operand,
    left: _Operand | None = None,
    right: _Operand | None = None,
    period: _Operand | None = None,
    *,
    dtype: DTypeLike | None = None,
) -> _Of[Any]: ...
@overload
def cov(
    m: _Operand,
    y: _Operand | None = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: _Index | None = None,
    fweights: _Operand | None = None,
    aweights: _Operand | None = None,
    *,
    dtype: None = None,
) -> _Of[np.float64]: ...
@overload
def cov(
    m: _Operand,
    y: _Operand | None = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: _Index | None = None,
    fweights: _Operand | None = None,
    aweights: _Operand | None = None,
    *,
    dtype: type[F],
) -> _Of[F]: ...
@overload
def cov(
    m: _Operand,
    y: _Operand | None = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: _Index | None = None,
    fweights: _Operand | None = None,
    aweights: _Operand | None = None,
    *,
    dtype: DTypeLike,
) -> _Of[Any]: ...
@overload
def histogram(
    a: _Operand,
    bins: _Operand = 10,
    range: _Operand | None = None,
    density: Literal[False] | None = None,
    weights: None = None,
) -> tuple[T[np.int64, Any], T[Any, Any]]: ...
@overload
def histogram(
    a: _Operand,
    bins: _Operand = 10,
    range: _Operand | None = None,
    density: bool | None = None,
    weights: _Operand | None = None,
) -> tuple[T[Any, Any], T[Any, Any]]: ...
@overload
def gradient(
    f: T[F, *S], *varargs: _Operand, axis: _Index, edge_order: Literal[1, 2] = 1
) -> T[F, *S]: ...
@overload
def gradient(
    f: _Operand, *varargs: _Operand, axis: _Index, edge_order: Literal[1, 2] = 1
) -> _Of[Any]: ...
@overload
def gradient(
    f: _Operand,
    *varargs: _Operand,
    axis: Sequence[_Index] | None = None,
    edge_order: Literal[1, 2] = 1,
) -> Any: ...
