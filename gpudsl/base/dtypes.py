"""The element types and how they promote."""

from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from gpudsl.base.errors import InvalidArgument

if TYPE_CHECKING:

    class bfloat16(np.floating[Any]):  # noqa: N801
        """Stands in for `ml_dtypes.bfloat16`, which type checkers cannot use as a type."""

        def __new__(cls, value: float = 0.0, /) -> "bfloat16": ...


DType: TypeAlias = np.dtype[Any]
# Python's `int`, `float` and `complex` stand for weak scalars, as in `numpy.ufunc.resolve_dtypes`.
Promotable: TypeAlias = DType | type[int] | type[float] | type[complex]

BOOL: DType = np.dtype(np.bool_)
SIGNED: tuple[DType, ...] = tuple(np.dtype(f"i{size}") for size in (1, 2, 4, 8))
UNSIGNED: tuple[DType, ...] = tuple(np.dtype(f"u{size}") for size in (1, 2, 4, 8))
_FLOATS: tuple[DType, ...] = tuple(np.dtype(f"f{size}") for size in (2, 4, 8))
I8, I16, I32, I64 = SIGNED
U8, U16, U32, U64 = UNSIGNED
F16, F32, F64 = _FLOATS
COMPLEX: tuple[DType, ...] = (np.dtype(np.complex64), np.dtype(np.complex128))
C64, C128 = COMPLEX
NUMPY_DTYPES = (BOOL, *SIGNED, *UNSIGNED, *_FLOATS, *COMPLEX)  # All but bfloat16.

_CANONICAL = {dtype: dtype for dtype in NUMPY_DTYPES}
_BY_TYPE = {dtype.type: dtype for dtype in NUMPY_DTYPES}
_IS_FLOAT = frozenset(_FLOATS)


@cache
def bf16() -> DType:
    """The bfloat16 dtype. It is imported lazily, since ml_dtypes can take a second to load."""
    import ml_dtypes

    dtype: DType = np.dtype(ml_dtypes.bfloat16)
    return dtype


def floats() -> tuple[DType, ...]:
    """The floating types."""
    return F16, bf16(), F32, F64


def real_dtypes() -> tuple[DType, ...]:
    """All the types but the complex ones."""
    return BOOL, *SIGNED, *UNSIGNED, *floats()


def of_type(kind: object) -> DType | None:
    """The dtype whose scalars are of this class, if there is one."""
    if not isinstance(kind, type):
        return None
    return bf16() if kind.__name__ == "bfloat16" and kind is bf16().type else _BY_TYPE.get(kind)


def is_bfloat16(dtype: DType) -> bool:
    """Whether this is bfloat16, without importing ml_dtypes."""
    return dtype.kind == "V" and dtype.type.__name__ == "bfloat16"


def is_float(dtype: DType) -> bool:
    """Whether this is a real floating type. NumPy's `kind` does not say so for bfloat16."""
    return dtype in _IS_FLOAT or is_bfloat16(dtype)


def is_complex(dtype: DType) -> bool:
    """Whether this is complex64 or complex128."""
    return dtype.kind == "c"


def is_inexact(dtype: DType) -> bool:
    """Whether this is a floating type, real or complex."""
    return dtype.kind == "c" or is_float(dtype)


def real_dtype(dtype: DType) -> DType:
    """The type of the parts of a complex type. Any other is its own."""
    return dtype if dtype.kind != "c" else F32 if dtype == C64 else F64


def complex_dtype(dtype: DType) -> DType:
    """The narrowest complex type that NumPy deems to hold `dtype`."""
    return promote(dtype, C64)


def is_half(dtype: DType) -> bool:
    """Whether this is float16 or bfloat16."""
    return dtype.itemsize == 2 and is_float(dtype)


def is_integer(dtype: DType) -> bool:
    """Whether this is a signed or unsigned integer type."""
    return dtype.kind in "iu"


def extremes(dtype: DType) -> tuple[float, float]:
    """The least and the greatest value of `dtype`, as Python numbers."""
    if is_float(dtype):
        return -np.inf, np.inf
    return (0, 1) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def accumulator(dtype: DType) -> DType:
    """The type in which sums of `dtype` are kept."""
    return F32 if is_half(dtype) else dtype


def as_dtype(spec: object) -> DType:
    """The native-order dtype that `spec` names."""
    if isinstance(spec, str) and spec == "bfloat16":
        return bf16()
    try:
        dtype = None if spec is None else np.dtype(spec)  # type: ignore[call-overload]
    except (TypeError, ValueError, SyntaxError):
        dtype = None
    if dtype is None:
        raise InvalidArgument(f"{spec!r} is not a dtype")
    found = _CANONICAL.get(dtype if dtype.isnative else dtype.newbyteorder("="))
    if found is None and (found := of_type(dtype.type)) is None:
        raise InvalidArgument(f"dtype {dtype} is not supported: {_advice(dtype)}")
    return found


def _advice(dtype: DType) -> str:
    if dtype.kind in "SUT":
        return "strings are not numbers"
    if dtype.kind == "O":
        return "it holds Python objects, not numbers that fit 64 bits"
    return f"convert it to one of {', '.join(map(str, (*real_dtypes(), *COMPLEX)))}"


def without_bfloat16(operands: Iterable[Promotable]) -> tuple[list[Promotable], DType]:
    """The operands with float16 for bfloat16, and the dtype that a float16 result stands for."""
    operands = list(operands)
    strong = {x for x in operands if isinstance(x, np.dtype)}
    if not any(map(is_bfloat16, strong)):
        return operands, F16
    return [F16 if x is bf16() else x for x in operands], F32 if F16 in strong else bf16()


def promote(*operands: Promotable) -> DType:
    """The common type of the operands, by NumPy 2's rules."""
    plain, half = without_bfloat16(operands)
    result = np.result_type(*(x if isinstance(x, np.dtype) else x(0) for x in plain))
    return half if result == F16 else as_dtype(result)
