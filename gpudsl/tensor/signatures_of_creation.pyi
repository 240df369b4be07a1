# The static types of the functions that make or convert a tensor, which signatures.pyi re-exports.
#
# mypy: disable-error-code="overload-overlap, overload-cannot-match"

from typing import Any, Literal, SupportsIndex, TypeAlias, overload

import numpy as np
from numpy.typing import DTypeLike, NDArray

from gpudsl.tensor.arguments import LazyDevice, ShapeLike
from gpudsl.tensor.signatures import D, E, S, _Axis, _Host, _Of
from gpudsl.tensor.tensor import Tensor as T  # noqa: N817

_Device: TypeAlias = LazyDevice | None
_Typed: TypeAlias = type[D] | np.dtype[D]
_Index: TypeAlias = SupportsIndex

@overload
def zeros(shape: _Axis, dtype: None = None, *, device: _Device = None) -> T[np.float64, Any]: ...
@overload
def zeros(shape: ShapeLike, dtype: None = None, *, device: _Device = None) -> _Of[np.float64]: ...
@overload
def zeros(shape: _Axis, dtype: _Typed[D], *, device: _Device = None) -> T[D, Any]: ...
@overload
def zeros(shape: ShapeLike, dtype: _Typed[D], *, device: _Device = None) -> _Of[D]: ...
@overload
def zeros(shape: ShapeLike, dtype: DTypeLike | None, *, device: _Device = None) -> _Of[Any]: ...
@overload
def full(
    shape: ShapeLike, fill_value: object, dtype: _Typed[D], *, device: _Device = None
) -> _Of[D]: ...
@overload
def full(
    shape: ShapeLike, fill_value: object, dtype: DTypeLike | None = None, *, device: _Device = None
) -> _Of[Any]: ...
@overload
def zeros_like(x: T[D, *S], /, dtype: None = None, *, device: _Device = None) -> T[D, *S]: ...
@overload
def zeros_like(x: T[E, *S], /, dtype: _Typed[D], *, device: _Device = None) -> T[D, *S]: ...
@overload
def zeros_like(
    x: T[E, *S], /, dtype: DTypeLike | None, *, device: _Device = None
) -> T[Any, *S]: ...
@overload
def zeros_like(
    x: _Host, /, dtype: DTypeLike | None = None, *, device: _Device = None
) -> _Of[Any]: ...
@overload
def full_like(
    x: T[D, *S], /, fill_value: object, dtype: None = None, *, device: _Device = None
) -> T[D, *S]: ...
@overload
def full_like(
    x: T[E, *S], /, fill_value: object, dtype: _Typed[D], *, device: _Device = None
) -> T[D, *S]: ...
@overload
def full_like(
    x: T[E, *S], /, fill_value: object, dtype: DTypeLike | None, *, device: _Device = None
) -> T[Any, *S]: ...
@overload
def full_like(
    x: _Host, /, fill_value: object, dtype: DTypeLike | None = None, *, device: _Device = None
) -> _Of[Any]: ...
@overload
def eye(
    n_rows: _Index,
    n_cols: _Index | None = None,
    /,
    k: _Index = 0,
    dtype: None = None,
    *,
    device: _Device = None,
) -> T[np.float64, Any, Any]: ...
@overload
def eye(
    n_rows: _Index,
    n_cols: _Index | None = None,
    /,
    k: _Index = 0,
    *,
    dtype: _Typed[D],
    device: _Device = None,
) -> T[D, Any, Any]: ...
@overload
def eye(
    n_rows: _Index,
    n_cols: _Index | None = None,
    /,
    k: _Index = 0,
    dtype: DTypeLike | None = None,
    *,
    device: _Device = None,
) -> T[Any, Any, Any]: ...

_Number: TypeAlias = float | np.generic | NDArray[Any]

@overload
def arange(
    start: _Number,
    stop: _Number | None = None,
    step: _Number = 1,
    *,
    dtype: _Typed[D],
    device: _Device = None,
) -> T[D, Any]: ...
@overload
def arange(
    start: _Number,
    stop: _Number | None = None,
    step: _Number = 1,
    dtype: DTypeLike | None = None,
    *,
    device: _Device = None,
) -> T[Any, Any]: ...
@overload
def linspace(
    start: float,
    stop: float,
    num: _Index = 50,
    endpoint: bool = True,
    *,
    dtype: _Typed[D],
    device: _Device = None,
) -> T[D, Any]: ...
@overload
def linspace(
    start: object,
    stop: object,
    num: _Index = 50,
    endpoint: bool = True,
    *,
    dtype: _Typed[D],
    device: _Device = None,
) -> _Of[D]: ...
@overload
def linspace(
    start: object,
    stop: object,
    num: _Index = 50,
    endpoint: bool = True,
    *,
    dtype: DTypeLike | None = None,
    device: _Device = None,
) -> _Of[Any]: ...
@overload
def meshgrid(
    *arrays: _Of[D], indexing: Literal["xy", "ij"] = "xy", sparse: bool = False
) -> list[_Of[D]]: ...
@overload
def meshgrid(
    *arrays: object, indexing: Literal["xy", "ij"] = "xy", sparse: bool = False
) -> list[_Of[Any]]: ...
@overload
def asarray(
    obj: T[D, *S], /, dtype: None = None, *, device: _Device = None, copy: bool | None = None
) -> T[D, *S]: ...
@overload
def asarray(
    obj: NDArray[D] | D, /, dtype: None = None, *, device: _Device = None, copy: bool | None = None
) -> _Of[D]: ...
@overload
def asarray(
    obj: object, /, dtype: _Typed[D], *, device: _Device = None, copy: bool | None = None
) -> _Of[D]: ...
@overload
def asarray(
    obj: object,
    /,
    dtype: DTypeLike | None = None,
    *,
    device: _Device = None,
    copy: bool | None = None,
) -> _Of[Any]: ...
@overload
def from_dlpack(
    x: NDArray[D] | _Of[D], /, *, device: _Device = None, copy: bool | None = None
) -> _Of[D]: ...
@overload
def from_dlpack(x: object, /, *, device: _Device = None, copy: bool | None = None) -> _Of[Any]: ...
@overload
def astype(
    x: T[E, *S], /, dtype: _Typed[D], *, copy: bool = True, device: _Device = None
) -> T[D, *S]: ...

# mypy reaches these only when the first would have to give a dtype other than the expected one.
@overload
def astype(
    x: T[E, *S], /, dtype: type[np.bool_], *, copy: bool = True, device: _Device = None
) -> T[np.bool_, *S]: ...
@overload
def astype(
    x: T[E, *S], /, dtype: type[np.int8], *, copy: bool = True, device: _Device = None
) -> T[np.int8, *S]: ...
@overload
def astype(
    x: T[E, *S], /, dtype: type[np.int16], *, copy: bool = True, device: _Device = None
) -> T[np.int16, *S]: ...
@overload
def astype(
    x: T[E, *S], /, dtype: type[np.int32], *, copy: bool = True, device: _Device = None
) -> T[np.int32, *S]: ...
@overload
def astype(
    x: T[E, *S], /, dtype: type[np.int64], *, copy: bool = True, device: _Device = None
) -> T[np.int64, *S]: ...
@overload
def astype(
    x: T[E, *S], /, dtype: type[np.uint8], *, copy: bool = True, device: _Device = None
) -> T[np.uint8, *S]: ...
@overload
def astype(
    x: T[E, *S], /, dtype: type[np.uint16], *, copy: bool = True, device: _Device = None
) -> T[np.uint16, *S]: ...
@overload
def astype(
    x: T[E, *S], /, dtype: type[np.uint32], *, copy: bool = True, device: _Device = None
) -> T[np.uint32, *S]: ...
@overload
def astype(
    x: T[E, *S], /, dtype: type[np.uint64], *, copy: bool = True, device: _Device = None
) -> T[np.uint64, *S]: ...
@overload
def astype(
    x: T[E, *S], /, dtype: type[np.float16], *, copy: bool = True, device: _Device = None
) -> T[np.float16, *S]: ...
@overload
def astype(
    x: T[E, *S], /, dtype: type[np.float32], *, copy: bool = True, device: _Device = None
) -> T[np.float32, *S]: ...
@overload
def astype(
    x: T[E, *S], /, dtype: type[np.float64], *, copy: bool = True, device: _Device = None
) -> T[np.float64, *S]: ...
@overload
def astype(
    x: T[E, *S], /, dtype: DTypeLike, *, copy: bool = True, device: _Device = None
) -> T[Any, *S]: ...
@overload
def astype(
    x: _Host, /, dtype: DTypeLike, *, copy: bool = True, device: _Device = None
) -> _Of[Any]: ...
