"""The frequencies of a transform's terms, and the shift that puts them in order."""

from typing import Any, SupportsIndex, TypeVar, overload

from gpudsl.base.dtypes import F64, accumulator
from gpudsl.base.errors import InvalidArgument, InvalidShape
from gpudsl.graph import node
from gpudsl.tensor.arguments import Axes, axes_or_all, check_device, float_dtype, integer
from gpudsl.tensor.elementwise import where
from gpudsl.tensor.joining import roll
from gpudsl.tensor.operands import converted, operand, tensor_of
from gpudsl.tensor.tensor import AnyTensor, Tensor, Tensor1

T = TypeVar("T", bound=AnyTensor)


def _frequencies(name: str, n: SupportsIndex, d: Any, dtype: Any, device: Any) -> AnyTensor:
    check_device(name, device)
    length, spacing = integer(f"{name}: n", n), operand(d)
    if length < 1:
        raise InvalidShape(f"{name}: n must be at least 1, not {length}")
    if getattr(spacing, "shape", ()) or (not isinstance(spacing, Tensor) and spacing == 0):
        raise InvalidArgument(f"{name}: d must be one number that is not 0, not {d!r}")
    dtype = F64 if dtype is None else float_dtype(name, dtype)
    k: AnyTensor = Tensor(node.iota(length // 2 + 1 if name == "rfftfreq" else length))
    k = k if name == "rfftfreq" else where(k < (length + 1) // 2, k, k - length)
    duration: AnyTensor = Tensor(converted(spacing * float(length), accumulator(dtype)))
    return (k.astype(duration.dtype) / duration).astype(dtype)


def fftfreq(
    n: SupportsIndex, /, d: Any = 1.0, *, dtype: Any = None, device: Any = None
) -> Tensor1[Any]:
    """The frequency of each term of the `fft` of `n` samples, `d` apart. By default float64."""
    return _frequencies("fftfreq", n, d, dtype, device)


def rfftfreq(
    n: SupportsIndex, /, d: Any = 1.0, *, dtype: Any = None, device: Any = None
) -> Tensor1[Any]:
    """The frequency of each term of the `rfft` of `n` samples, `d` apart. By default float64."""
    return _frequencies("rfftfreq", n, d, dtype, device)


def _shifted(name: str, x: AnyTensor, axes: Axes | None, direction: int) -> AnyTensor:
    chosen = axes_or_all(name, axes, x.ndim)
    return roll(x, [direction * (x.shape[k] // 2) for k in chosen], chosen) if chosen else x


@overload
def fftshift(x: T, /, axes: Axes | None = None) -> T: ...
@overload
def fftshift(x: object, /, axes: Axes | None = None) -> AnyTensor: ...
def fftshift(x: Any, /, axes: Axes | None = None) -> AnyTensor:
    """`x` rolled along `axes`, or along all, so that the zero frequency is in the middle."""
    return _shifted("fftshift", tensor_of(x), axes, 1)


@overload
def ifftshift(x: T, /, axes: Axes | None = None) -> T: ...
@overload
def ifftshift(x: object, /, axes: Axes | None = None) -> AnyTensor: ...
def ifftshift(x: Any, /, axes: Axes | None = None) -> AnyTensor:
    """The inverse of `fftshift`."""
    return _shifted("ifftshift", tensor_of(x), axes, -1)
