# The static types of sorts, statistics and contractions, which signatures.pyi re-exports.
#
# mypy: disable-error-code="overload-overlap, overload-cannot-match"

from collections.abc import Sequence
from typing import Any, Literal, SupportsIndex, TypeAlias, overload

import numpy as np
from numpy.typing import DTypeLike

from gpudsl.tensor.arguments import Axes
from gpudsl.tensor.signatures import D, F, Int, M, N, S, _Bool, _Host, _Of, _Of0
from gpudsl.tensor.sorting import TopK
from gpudsl.tensor.tensor import Tensor as T  # noqa: N817

_Index: TypeAlias = SupportsIndex

@overload
def sort(
    x: T[D, *S],
    /,
    axis: _Index = -1,
    kind: str | None = None,
    *,
    descending: bool = False,
    stable: bool = True,
) -> T[D, *S]: ...
@overload
def sort(
    x: _Of[D],
    /,
    axis: _Index | None,
    kind: str | None = None,
    *,
    descending: bool = False,
    stable: bool = True,
) -> _Of[D]: ...
@overload
def sort(
    x: _Host,
    /,
    axis: _Index | None = -1,
    kind: str | None = None,
    *,
    descending: bool = False,
    stable: bool = True,
) -> _Of[Any]: ...
@overload
def argsort(
    x: T[D, *S],
    /,
    axis: _Index = -1,
    kind: str | None = None,
    *,
    descending: bool = False,
    stable: bool = True,
) -> T[np.int64, *S]: ...
@overload
def argsort(
    x: _Of[D],
    /,
    axis: _Index | None,
    kind: str | None = None,
    *,
    descending: bool = False,
    stable: bool = True,
) -> _Of[np.int64]: ...
@overload
def argsort(
    x: _Host,
    /,
    axis: _Index | None = -1,
    kind: str | None = None,
    *,
    descending: bool = False,
    stable: bool = True,
) -> _Of[np.int64]: ...
@overload
def top_k(x: _Of[D], k: _Index, /, axis: _Index = -1) -> TopK[D]: ...
@overload
def top_k(x: _Host, k: _Index, /, axis: _Index = -1) -> TopK[Any]: ...
@overload
def searchsorted(
    x1: object, x2: T[D, *S], /, side: Literal["left", "right"] = "left", sorter: object = None
) -> T[np.int64, *S]: ...
@overload
def searchsorted(
    x1: object, x2: _Host, /, side: Literal["left", "right"] = "left", sorter: object = None
) -> _Of[np.int64]: ...
@overload
def cumsum(x: T[F, *S], /, axis: _Index, dtype: None = None) -> T[F, *S]: ...
@overload
def cumsum(x: _Of[F], /, axis: _Index | None = None, dtype: None = None) -> _Of[F]: ...
@overload
def cumsum(x: _Of[Int] | _Host, /, axis: _Index | None = None, dtype: None = None) -> _Of[Any]: ...
@overload
def cumsum(x: object, /, axis: _Index | None = None, *, dtype: DTypeLike | None) -> _Of[Any]: ...
@overload
def cumsum(x: object, /, axis: _Index | None, dtype: DTypeLike | None) -> _Of[Any]: ...
@overload
def cumulative_sum(
    x: _Of[F], /, axis: _Index | None = None, dtype: None = None, *, include_initial: bool = False
) -> _Of[F]: ...
@overload
def cumulative_sum(
    x: object,
    /,
    axis: _Index | None = None,
    dtype: DTypeLike | None = None,
    *,
    include_initial: bool = False,
) -> _Of[Any]: ...
@overload
def diff(
    x: _Of[D],
    /,
    n: _Index = 1,
    axis: _Index = -1,
    prepend: _Of[D] | None = None,
    append: _Of[D] | None = None,
) -> _Of[D]: ...
@overload
def diff(
    x: object, /, n: _Index = 1, axis: _Index = -1, prepend: object = None, append: object = None
) -> _Of[Any]: ...

_Correction: TypeAlias = float | np.generic | _Of[Any] | None

@overload
def var(
    x: _Of[F],
    /,
    axis: None = None,
    dtype: None = None,
    *,
    keepdims: Literal[False] = False,
    correction: _Correction = 0.0,
    ddof: _Correction = None,
) -> _Of0[F]: ...
@overload
def var(
    x: _Of[F],
    /,
    axis: Axes | None = None,
    dtype: None = None,
    *,
    keepdims: bool = False,
    correction: _Correction = 0.0,
    ddof: _Correction = None,
) -> _Of[F]: ...
@overload
def var(
    x: object,
    /,
    axis: Axes | None = None,
    dtype: DTypeLike | None = None,
    *,
    keepdims: bool = False,
    correction: _Correction = 0.0,
    ddof: _Correction = None,
) -> _Of[Any]: ...
@overload
def quantifier(
    x: object, /, axis: None = None, *, keepdims: Literal[False] = False
) -> _Of0[_Bool]: ...
@overload
def quantifier(x: object, /, axis: Axes | None = None, *, keepdims: bool = False) -> _Of[_Bool]: ...
@overload
def round(x: T[D, *S], /, decimals: int = 0) -> T[D, *S]: ...
@overload
def round(x: _Host, /, decimals: int = 0) -> _Of[Any]: ...
@overload
def tensordot(x1: _Of[D], x2: _Of[D], /, axes: _Index | Sequence[Axes] = 2) -> _Of[D]: ...
@overload
def tensordot(x1: object, x2: object, /, axes: _Index | Sequence[Axes] = 2) -> _Of[Any]: ...
@overload
def vecdot(x1: _Of[D], x2: _Of[D], /, axis: _Index = -1) -> _Of[D]: ...
@overload
def vecdot(x1: object, x2: object, /, axis: _Index = -1) -> _Of[Any]: ...
@overload
def outer(x1: T[D, M], x2: T[D, N], /) -> T[D, M, N]: ...
@overload
def outer(x1: _Of[D], x2: _Of[D], /) -> T[D, Any, Any]: ...
@overload
def outer(x1: object, x2: object, /) -> T[Any, Any, Any]: ...
@overload
def einsum(subscripts: str, /, *operands: _Of[D], optimize: object = True) -> _Of[D]: ...
@overload
def einsum(subscripts: object, /, *operands: object, optimize: object = True) -> _Of[Any]: ...
