"""The transforms: complex, of real data, and to real data. Several axes are taken one by one."""

import math
from typing import Any, Literal, SupportsIndex, TypeAlias

from gpudsl.base.dtypes import F64, accumulator, complex_dtype, is_complex, is_inexact
from gpudsl.base.errors import InvalidArgument, InvalidShape
from gpudsl.graph import composites, node
from gpudsl.graph.node import Node
from gpudsl.tensor.arguments import Axes, axes_of, integer, integers, one_of
from gpudsl.tensor.axes import move_axis, replace_axis, slice_axis
from gpudsl.tensor.operands import node_of
from gpudsl.tensor.tensor import AnyTensor, Tensor

Norm: TypeAlias = Literal["backward", "ortho", "forward"] | None
Length: TypeAlias = SupportsIndex | None


def _lengths(name: str, x: Node, s: Any, axes: Any, *, to_real: bool) -> dict[int, int]:
    """The length of the transform along each of its axes, in order."""
    given = None if s is None else integers(f"{name}: a length", s)
    if axes is None:
        axes = range(len(x.shape)) if given is None else range(-len(given), 0)
    chosen = axes_of(name, axes, len(x.shape))
    if given is not None and len(given) != len(chosen):
        raise InvalidShape(
            f"{name}: s is {given}, and needs a length for each of the axes {chosen}"
        )
    lengths = {axis: x.shape[axis] for axis in chosen}
    if to_real and chosen:
        lengths[chosen[-1]] = 2 * (lengths[chosen[-1]] - 1)
    for axis, length in zip(chosen, given or (), strict=False):
        lengths[axis] = x.shape[axis] if length == -1 else length
    for axis, length in lengths.items():
        if length < 1:
            raise InvalidShape(
                f"{name}: a transform needs a length of 1 or more, not {length}, "
                f"on axis {axis} of shape {x.shape}"
            )
    return lengths


def _fitted(x: Node, axis: int, length: int) -> Node:
    """`x` cropped, or padded with zeros, to `length` along `axis`."""
    if (missing := length - x.shape[axis]) <= 0:
        return slice_axis(x, axis, slice(length))
    return node.concatenate([x, node.full(0, replace_axis(x.shape, axis, missing), x.dtype)], axis)


def _along(composite: str, x: Node, axis: int, **attributes: int) -> Node:
    last = len(x.shape) - 1
    return move_axis(
        composites.call(composite, move_axis(x, axis, last), **attributes)[0], last, axis
    )


def _swapped(z: Node) -> Node:
    """With its parts exchanged. Doing so before and after a transform inverts its direction."""
    return node.from_parts(node.imag(z), node.real(z))


def _transform(
    name: str, x: Any, s: Any, axes: Any, norm: Norm, kind: str, *, is_inverse: bool
) -> AnyTensor:
    """`kind` is the composite for the last of the axes. The others have complex transforms."""
    z = node_of(x)
    z = node.cast(z, accumulator(z.dtype) if is_inexact(z.dtype) else F64)
    lengths = _lengths(name, z, s, axes, to_real=kind == "irfft")
    mode = one_of(
        f"{name}: norm", "backward" if norm is None else norm, ("backward", "ortho", "forward")
    )
    power = 0.5 if mode == "ortho" else (mode == "backward") == is_inverse
    if kind != "fft" and not lengths:
        raise InvalidShape(
            f"{name}: needs an axis to transform, and shape {z.shape} has none chosen"
        )
    if kind == "rfft" and is_complex(z.dtype):
        raise InvalidArgument(f"{name}: takes real data, not {z.dtype}: use the complex transform")
    divisor = math.prod(lengths.values()) ** power

    def scaled(y: Node) -> Node:
        return y if divisor == 1 else node_of(Tensor(y) * (1 / divisor))

    last, count = (None, 0) if kind == "fft" else lengths.popitem()
    if kind == "rfft" and last is not None:
        z = _along("rfft", _fitted(z, last, count), last)
    z = node.cast(z, complex_dtype(z.dtype))
    is_swapped = bool(lengths) and is_inverse
    z = _swapped(z) if is_swapped else z
    for axis, length in reversed(lengths.items()):
        z = _along("fft", _fitted(z, axis, length), axis)
    z = scaled(_swapped(z) if is_swapped else z)
    if kind == "irfft" and last is not None:
        z = _along("irfft", _fitted(z, last, count // 2 + 1), last, length=count)
    return Tensor(z)


def _one(
    name: str, x: Any, n: Length, axis: SupportsIndex, norm: Norm, kind: str, *, is_inverse: bool
) -> AnyTensor:
    s = None if n is None else [integer(f"{name}: n", n)]
    if s == [-1]:  # Only in `s` does that stand for the length of the axis.
        raise InvalidShape(f"{name}: a transform needs a length of 1 or more, not -1")
    return _transform(
        name, x, s, [integer(f"{name}: the axis", axis)], norm, kind, is_inverse=is_inverse
    )


def fft(
    x: Any, /, n: Length = None, axis: SupportsIndex = -1, norm: Norm = "backward"
) -> AnyTensor:
    """The sum of `x[j] * exp(-2j * pi * j * k / n)` for each `k`, along `axis`."""
    return _one("fft", x, n, axis, norm, "fft", is_inverse=False)


def ifft(
    x: Any, /, n: Length = None, axis: SupportsIndex = -1, norm: Norm = "backward"
) -> AnyTensor:
    """The inverse of `fft`."""
    return _one("ifft", x, n, axis, norm, "fft", is_inverse=True)


def rfft(
    x: Any, /, n: Length = None, axis: SupportsIndex = -1, norm: Norm = "backward"
) -> AnyTensor:
    """The first `n // 2 + 1` terms of the `fft` of real data. The rest are their conjugates."""
    return _one("rfft", x, n, axis, norm, "rfft", is_inverse=False)


def irfft(
    x: Any, /, n: Length = None, axis: SupportsIndex = -1, norm: Norm = "backward"
) -> AnyTensor:
    """The inverse of `rfft`: `n` real numbers, by default `2 * (x.shape[axis] - 1)`."""
    return _one("irfft", x, n, axis, norm, "irfft", is_inverse=True)


def hfft(
    x: Any, /, n: Length = None, axis: SupportsIndex = -1, norm: Norm = "backward"
) -> AnyTensor:
    """The real `fft` of a Hermitian signal of length `n`, of which `x` is the first half."""
    return _one("hfft", Tensor(node.conj(node_of(x))), n, axis, norm, "irfft", is_inverse=False)


def ihfft(
    x: Any, /, n: Length = None, axis: SupportsIndex = -1, norm: Norm = "backward"
) -> AnyTensor:
    """The inverse of `hfft`."""
    return _one("ihfft", x, n, axis, norm, "rfft", is_inverse=True).conj()


def fftn(
    x: Any, /, s: Axes | None = None, axes: Axes | None = None, norm: Norm = "backward"
) -> AnyTensor:
    """`fft` over `axes`, by default the last `len(s)` or all."""
    return _transform("fftn", x, s, axes, norm, "fft", is_inverse=False)


def ifftn(
    x: Any, /, s: Axes | None = None, axes: Axes | None = None, norm: Norm = "backward"
) -> AnyTensor:
    """The inverse of `fftn`."""
    return _transform("ifftn", x, s, axes, norm, "fft", is_inverse=True)


def rfftn(
    x: Any, /, s: Axes | None = None, axes: Axes | None = None, norm: Norm = "backward"
) -> AnyTensor:
    """`fftn` of real data, with only the first half of the last of `axes`."""
    return _transform("rfftn", x, s, axes, norm, "rfft", is_inverse=False)


def irfftn(
    x: Any, /, s: Axes | None = None, axes: Axes | None = None, norm: Norm = "backward"
) -> AnyTensor:
    """The inverse of `rfftn`. `s` has the lengths of the result."""
    return _transform("irfftn", x, s, axes, norm, "irfft", is_inverse=True)


def fft2(
    x: Any, /, s: Axes | None = None, axes: Axes | None = (-2, -1), norm: Norm = "backward"
) -> AnyTensor:
    """`fft` over two axes."""
    return _transform("fft2", x, s, axes, norm, "fft", is_inverse=False)


def ifft2(
    x: Any, /, s: Axes | None = None, axes: Axes | None = (-2, -1), norm: Norm = "backward"
) -> AnyTensor:
    """The inverse of `fft2`."""
    return _transform("ifft2", x, s, axes, norm, "fft", is_inverse=True)


def rfft2(
    x: Any, /, s: Axes | None = None, axes: Axes | None = (-2, -1), norm: Norm = "backward"
) -> AnyTensor:
    """`fft2` of real data, with only the first half of the last of `axes`."""
    return _transform("rfft2", x, s, axes, norm, "rfft", is_inverse=False)


def irfft2(
    x: Any, /, s: Axes | None = None, axes: Axes | None = (-2, -1), norm: Norm = "backward"
) -> AnyTensor:
    """The inverse of `rfft2`. `s` has the lengths of the result."""
    return _transform("irfft2", x, s, axes, norm, "irfft", is_inverse=True)
