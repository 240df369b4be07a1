"""Weights quantised to 8 or 4 bits, in groups along their last axis."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from gpudsl.base.dtypes import I8, U8, accumulator, is_float
from gpudsl.base.errors import InvalidArgument, InvalidShape
from gpudsl.tensor import reductions
from gpudsl.tensor.arguments import integer
from gpudsl.tensor.contractions import matmul
from gpudsl.tensor.elementwise import abs as magnitude
from gpudsl.tensor.elementwise import clip, maximum, minimum, where
from gpudsl.tensor.inspection import finfo
from gpudsl.tensor.joining import concat
from gpudsl.tensor.number_parts import floor
from gpudsl.tensor.number_parts import round as rounded
from gpudsl.tensor.operands import tensor_of
from gpudsl.tensor.tensor import AnyTensor

_TOP_BYTE, _TOP_NIBBLE = 127, 15


@dataclass(frozen=True, eq=False)
class Quantized:
    """Weights of shape `(..., groups * group)`, each `(code - zero) * scale`. See `quantize`.

    It is a tree, so it can be uploaded, passed to a `jit` function or built into a bundle. It
    stands in for the weights in `x @ w.T`, `x @ w` and `w[rows]`. A bundle returns it as a named
    tuple, of which `Quantized(*fields)` makes one again.

    Attributes:
        codes: With 8 bits, int8 of shape `(..., groups, group)`. With 4, uint8 of shape
            `(..., groups, group // 2)`: the first half of a group is in the low bits.
        scales: Of shape `(..., groups, 1)`, in the dtype of the weights.
        zeros: With 4 bits, the uint8 code of each group that stands for 0. With 8, None.
    """

    codes: Any
    scales: Any
    zeros: Any = None

    __array_ufunc__ = None  # So that arrays and tensors leave `x @ weights` to `__rmatmul__`.

    @property
    def bits(self) -> int:
        """8 or 4."""
        return 8 if self.zeros is None else 4

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the weights."""
        *leading, groups, length = self.codes.shape
        return (*leading, groups * length * 8 // self.bits)

    @property
    def dtype(self) -> Any:
        """That of the weights."""
        return self.scales.dtype

    @property
    def nbytes(self) -> int:
        """What its codes, scales and zeros take."""
        return sum(x.nbytes for x in (self.codes, self.scales, self.zeros) if x is not None)

    def dequantize(self) -> AnyTensor:
        """The weights as floats. A product unpacks them in registers, except in a gradient."""
        codes, scales, zeros = self._checked()
        wide = accumulator(scales.dtype)
        if zeros is None:
            steps = codes.astype(wide)
        else:
            steps = concat([codes & _TOP_NIBBLE, codes >> 4], axis=-1).astype(wide) - zeros
        weights: AnyTensor = (steps * scales).astype(scales.dtype)
        return weights.reshape(self.shape)

    @property
    def T(self) -> AnyTensor:  # noqa: N802
        """The weights as floats, with their axes reversed."""
        return self.dequantize().transpose()

    @property
    def mT(self) -> AnyTensor:  # noqa: N802
        """The weights as floats, with their last two axes swapped."""
        swapped: AnyTensor = self.dequantize().mT
        return swapped

    def __getitem__(self, key: Any) -> AnyTensor:
        """Indexes the weights. With one index, only the rows that it takes are dequantised."""
        parts = self._checked()
        is_rows = not (isinstance(key, tuple) or key is Ellipsis or _is_mask(key))
        if not (is_rows and len(self.shape) > 1):
            return self.dequantize()[key]
        return Quantized(*(x if x is None else x[key] for x in parts)).dequantize()

    def __matmul__(self, x: Any) -> AnyTensor:
        return matmul(self.dequantize(), x)

    def __rmatmul__(self, x: Any) -> AnyTensor:
        return matmul(x, self.dequantize())

    def _checked(self) -> tuple[AnyTensor, AnyTensor, AnyTensor | None]:
        codes, scales = tensor_of(self.codes), tensor_of(self.scales)
        zeros = None if self.zeros is None else tensor_of(self.zeros)
        dtypes = codes.dtype, None if zeros is None else zeros.dtype
        if dtypes not in ((I8, None), (U8, U8)) or not is_float(scales.dtype):
            raise InvalidArgument(
                "Quantized takes float scales, and int8 codes or else uint8 codes and zeros, not "
                f"{scales.dtype} scales, {dtypes[0]} codes and {dtypes[1] or 'no'} zeros"
            )
        for x in (scales, scales if zeros is None else zeros):
            if codes.ndim < 2 or x.shape != (*codes.shape[:-1], 1):
                raise InvalidShape(
                    "Quantized takes codes of shape (..., groups, length), with scales and zeros "
                    f"of shape (..., groups, 1), not {codes.shape} and {x.shape}"
                )
        return codes, scales, zeros


def _is_mask(key: object) -> bool:
    return getattr(key, "dtype", None) == "bool"


def quantize(weights: Any, /, bits: int = 8, *, group: int = 64) -> Quantized:
    """Rounds float weights to 8 or 4 bits, with a scale for each `group` along the last axis.

    With 8 bits, 127 steps span a group's largest magnitude. With 4, 15 steps span its range and 0.
    So 0 stays exact, and no weight moves by more than about half a step, or by a whole one next to
    the largest float. A group with an infinity or a NaN becomes NaN.
    """
    x, bits, group = tensor_of(weights), integer("quantize: bits", bits), _group_length(group)
    if bits not in (4, 8):
        raise InvalidArgument(f"quantize: bits must be 8 or 4, not {bits}")
    if not is_float(x.dtype):
        raise InvalidArgument(f"quantize: the weights must be floats, not {x.dtype}")
    if not x.ndim or x.shape[-1] % group:
        raise InvalidShape(
            f"quantize: the last axis of {x.shape} must be a multiple of group={group}"
        )
    wide = accumulator(x.dtype)
    groups = x.astype(wide).reshape(*x.shape[:-1], x.shape[-1] // group, group)
    if bits == 8:
        span = reductions.max(magnitude(groups), axis=-1, keepdims=True) / _TOP_BYTE
    else:
        low = minimum(reductions.min(groups, axis=-1, keepdims=True), 0)
        high = maximum(reductions.max(groups, axis=-1, keepdims=True), 0)
        span = high / _TOP_NIBBLE - low / _TOP_NIBBLE  # Their difference may overflow.
    scales = where(span == math.inf, math.nan, span).astype(x.dtype)
    step = where(scales > 0, scales, 1).astype(wide)
    limits = finfo(x.dtype)
    most = floor(
        float(limits.max) * (1 - float(limits.eps)) / step
    )  # Or its weight would overflow.
    codes = clip(rounded(groups / step), -most, most)
    if bits == 8:
        return Quantized(clip(codes, -_TOP_BYTE, _TOP_BYTE).astype(I8), scales)
    zeros = clip(rounded(-low / step), 0, _TOP_NIBBLE)
    nibbles = clip(codes + zeros, 0, _TOP_NIBBLE).astype(U8)
    packed = nibbles[..., : group // 2] | nibbles[..., group // 2 :] << 4
    return Quantized(packed, scales, zeros.astype(U8))


def _group_length(group: object) -> int:
    length = integer("quantize: group", group)
    if length < 2 or length % 2:
        raise InvalidArgument(f"quantize: group must be even and positive, not {length}")
    return length
