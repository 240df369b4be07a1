"""The translation-time values of a kernel's expressions, and the lattice of their types.

Only scalars exist at run time. A tuple is a Python tuple of values. Any other value is fully known
during translation, so it serves as its own type.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from gpudsl.base import dtypes
from gpudsl.base.dtypes import BOOL, I64, SIGNED, U64, UNSIGNED, DType, is_float, is_integer
from gpudsl.graph import scalar_ir as s

INTEGERS = frozenset((*SIGNED, *UNSIGNED))
ANY_FLOAT = frozenset({dtypes.F64})


@dataclass(frozen=True, slots=True)
class ScalarType:
    """The type of a scalar. A weak type, like a Python literal's, adapts to the other operand.

    Attributes:
        dtype: The storage type. If weak, it is int64, float32 or float64.
        fits_in: For a weak int, the dtypes that are known to hold its value. For a weak float,
            `ANY_FLOAT` if it may be rounded to a half type, and none if it came from an integer.
    """

    dtype: DType
    weak: bool = False
    fits_in: frozenset[DType] = frozenset()


INT, WEAK_INT, BOOLEAN = ScalarType(I64), ScalarType(I64, weak=True), ScalarType(BOOL)


def weak_float(float_dtype: DType, *, from_integer: bool = False) -> ScalarType:
    """The type of a Python float where `float` means `float_dtype`. It is never kept in a half."""
    fits_in = frozenset() if from_integer else ANY_FLOAT
    return ScalarType(dtypes.accumulator(float_dtype), True, fits_in)


@dataclass(frozen=True, slots=True, eq=False)
class Scalar:
    """A typed IR operand. A weak or bool constant stays a Python number until it is used."""

    type: ScalarType
    operand: s.Operand | float

    @property
    def dtype(self) -> DType:
        """The storage type."""
        return self.type.dtype

    @property
    def constant(self) -> Any:
        """The value of a weak or bool constant, or else None."""
        return self.operand if isinstance(self.operand, int | float) else None

    @property
    def known(self) -> Any:
        """The value of a constant of any type, as a Python number, or else None."""
        return self.operand.value.item() if isinstance(self.operand, s.Literal) else self.constant


@dataclass(frozen=True, slots=True)
class TensorArg:
    """A tensor that is passed whole or captured, for the kernel to index."""

    table: s.Table
    dtype: DType
    rank: int


@dataclass(frozen=True, slots=True)
class LocalArray:
    """A list in a kernel. `site` identifies its allocation, in the function `owner`."""

    site: Hashable
    size: int
    owner: object = field(compare=False)


class Static:
    """Any other Python object, such as a function, a module or a string. Compared by identity."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)


@dataclass(frozen=True, slots=True)
class Conflict:
    """The join of incompatible types at a control-flow merge. It is an error only if read."""

    what: str
    advice: str


Value: TypeAlias = "Scalar | TensorArg | LocalArray | Static | Conflict | tuple[Value, ...]"
Type: TypeAlias = "ScalarType | TensorArg | LocalArray | Static | Conflict | tuple[Type, ...]"

NONE = Static(None)
MIXED_SIGNS = "no integer type holds both: cast one of them, as in `gd.uint64(n)`"


def leaves(tree: Any) -> Iterator[Any]:
    """The leaves of nested tuples, from left to right."""
    if isinstance(tree, tuple):
        for item in tree:
            yield from leaves(item)
    else:
        yield tree


def map_leaves(f: Callable[[Any], Any], tree: Any) -> Any:
    """Nested tuples with `f` applied to each leaf."""
    return tuple(map_leaves(f, item) for item in tree) if isinstance(tree, tuple) else f(tree)


def scalars(value: Value) -> list[Scalar]:
    """The scalars in a value: the part that exists at run time."""
    return [leaf for leaf in leaves(value) if isinstance(leaf, Scalar)]


def dtypes_in(type_: Type | None) -> tuple[DType, ...]:
    """The dtypes of the scalars in a type."""
    return tuple(leaf.dtype for leaf in leaves(type_) if isinstance(leaf, ScalarType))


def type_of(value: Value) -> Type:
    """The type of a value."""
    result: Type = map_leaves(lambda x: x.type if isinstance(x, Scalar) else x, value)
    return result


def promote_types(a: ScalarType, b: ScalarType) -> ScalarType | None:
    """The result type of arithmetic: NumPy's, except that an integer never widens a float.

    It is None for uint64 with a signed integer.
    """
    if is_float(a.dtype) != is_float(b.dtype):
        return a if is_float(a.dtype) else b
    if a.weak and b.weak:
        return ScalarType(a.dtype, True, a.fits_in & b.fits_in)
    if a.weak or b.weak:
        weak, strong = (a, b) if a.weak else (b, a)
        return weak if strong.dtype == BOOL else strong
    dtype = dtypes.promote(a.dtype, b.dtype)
    return ScalarType(dtype) if is_float(dtype) == is_float(a.dtype) else None


def join_types(a: Type, b: Type) -> Type:
    """The least upper bound of two types: that of a value which may have either."""
    if isinstance(a, Conflict) or a == b:
        return a
    if isinstance(b, Conflict):
        return b
    advice = "give it the same form on every path, or use two names"
    if isinstance(a, ScalarType) and isinstance(b, ScalarType):
        if promotion := promote_types(a, b):
            narrows = is_integer(promotion.dtype) and not promotion.weak and promotion.dtype != U64
            loses = narrows and any(x.weak and promotion.dtype not in x.fits_in for x in (a, b))
            return INT if loses else promotion
        advice = MIXED_SIGNS
    elif isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
        items = tuple(map(join_types, a, b))
        return next((item for item in items if isinstance(item, Conflict)), items)
    elif isinstance(a, LocalArray) and isinstance(b, LocalArray):
        return Conflict(
            "one list on one path and another list on another",
            "a name stands for one list: copy the elements over in a loop",
        )
    elif describe(a) == describe(b):
        return Conflict(
            f"{describe(a)} on one path and a different one on another",
            "only numbers can be chosen as a kernel runs: move the `if` to where it is used",
        )
    return Conflict(f"{describe(a)} on one path and {describe(b)} on another", advice)


def join_all(values: Iterable[Value]) -> Type:
    """The join of the types of one or more values."""
    return functools.reduce(join_types, map(type_of, values))


def describe(x: Value | Type) -> str:
    """A value's type in words, for error messages."""
    match x:
        case Scalar():
            return describe(x.type)
        case ScalarType(dtype, weak):
            name = str(dtype) if not weak else "float" if is_float(dtype) else "int"
            return f"{'an' if name[0] == 'i' else 'a'} {name}"
        case tuple():
            return f"a tuple of {len(x)}"
        case TensorArg():
            return "a whole tensor"
        case LocalArray():
            return "a list"
        case Static():
            return "None" if x.value is None else f"a {type(x.value).__name__} object"
    return x.what


def with_leaves(tree: Any, items: Iterable[Any]) -> Any:
    """`tree` with its leaves replaced by `items`, in order."""
    rest = iter(items)
    return map_leaves(lambda _: next(rest), tree)
