"""What an expression of a kernel can be while it is translated, and the types of those things.

Only numbers exist at run time. A tuple is a Python tuple of values, and any other value is known in
full, so it is its own type.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from gpudsl.base.dtypes import (
    BOOL,
    I64,
    SIGNED,
    U64,
    UNSIGNED,
    DType,
    is_float,
    is_integer,
    promote,
)
from gpudsl.graph import scalar_ir as s

INTEGERS = frozenset((*SIGNED, *UNSIGNED))


@dataclass(frozen=True, slots=True)
class Number:
    """The type of a number. A weak one takes the type of what it meets.

    Attributes:
        dtype: How it is kept. For a weak one that is int64, or the kernel's `float`.
        holders: For a weak int, the types that are known to hold it.
    """

    dtype: DType
    weak: bool = False
    holders: frozenset[DType] = frozenset()


INT, WEAK_INT, TRUTH = Number(I64), Number(I64, weak=True), Number(BOOL)


@dataclass(frozen=True, slots=True, eq=False)
class Scalar:
    """A number. A weak constant, or a constant bool, stays a Python number until it is used."""

    type: Number
    operand: s.Operand | float

    @property
    def dtype(self) -> DType:
        """How it is kept."""
        return self.type.dtype

    @property
    def constant(self) -> Any:
        """The Python number, or None."""
        return self.operand if isinstance(self.operand, int | float) else None

    @property
    def known(self) -> Any:
        """The Python number that a constant of any type equals, or None."""
        return self.operand.value.item() if isinstance(self.operand, s.Literal) else self.constant


@dataclass(frozen=True, slots=True)
class Whole:
    """A tensor that the kernel indexes."""

    table: s.Table
    dtype: DType
    rank: int


@dataclass(frozen=True, slots=True)
class Array:
    """A local array. `site` tells it from all others, and `owner` is the function that made it."""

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
    """What paths that meet disagree on. It is refused only if it is then read."""

    what: str
    advice: str


Value: TypeAlias = "Scalar | Whole | Array | Static | Conflict | tuple[Value, ...]"
Type: TypeAlias = "Number | Whole | Array | Static | Conflict | tuple[Type, ...]"

NOTHING = Static(None)
MIXED_SIGNS = "no integer type holds both: cast one of them, as in `gd.uint64(n)`"


def leaves(tree: Any) -> Iterator[Any]:
    """All that is not a tuple, from left to right."""
    if isinstance(tree, tuple):
        for each in tree:
            yield from leaves(each)
    else:
        yield tree


def mapped(f: Callable[[Any], Any], tree: Any) -> Any:
    """The same tuples around `f` of each leaf."""
    return tuple(mapped(f, each) for each in tree) if isinstance(tree, tuple) else f(tree)


def scalars(value: Value) -> list[Scalar]:
    """The part of a value that exists at run time."""
    return [each for each in leaves(value) if isinstance(each, Scalar)]


def type_of(value: Value) -> Type:
    """A value without its operands."""
    found: Type = mapped(lambda x: x.type if isinstance(x, Scalar) else x, value)
    return found


def promoted(a: Number, b: Number) -> Number | None:
    """The type of arithmetic: NumPy's, except that an integer never widens a float."""
    if is_float(a.dtype) != is_float(b.dtype):
        return a if is_float(a.dtype) else b
    if a.weak and b.weak:
        return Number(a.dtype, True, a.holders & b.holders)
    if a.weak or b.weak:
        weak, strong = (a, b) if a.weak else (b, a)
        return weak if strong.dtype == BOOL else strong
    dtype = promote(a.dtype, b.dtype)
    return Number(dtype) if is_float(dtype) == is_float(a.dtype) else None


def joined(a: Type, b: Type) -> Type:
    """The type of what is either."""
    if isinstance(a, Conflict) or a == b:
        return a
    if isinstance(b, Conflict):
        return b
    advice = "give it the same form on every path, or use two names"
    if isinstance(a, Number) and isinstance(b, Number):
        if found := promoted(a, b):
            narrows = is_integer(found.dtype) and not found.weak and found.dtype != U64
            loses = narrows and any(x.weak and found.dtype not in x.holders for x in (a, b))
            return INT if loses else found
        advice = MIXED_SIGNS
    elif isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
        items = tuple(map(joined, a, b))
        return next((each for each in items if isinstance(each, Conflict)), items)
    elif isinstance(a, Array) and isinstance(b, Array):
        return Conflict(
            "one list on one path and another list on another",
            "a name stands for one list: copy the elements over in a loop",
        )
    elif described(a) == described(b):
        return Conflict(
            f"{described(a)} on one path and a different one on another",
            "only numbers can be chosen as a kernel runs: move the `if` to where it is used",
        )
    return Conflict(f"{described(a)} on one path and {described(b)} on another", advice)


def described(x: Value | Type) -> str:
    """For messages."""
    match x:
        case Scalar():
            return described(x.type)
        case Number(dtype, weak):
            name = str(dtype) if not weak else "float" if is_float(dtype) else "int"
            return f"{'an' if name[0] == 'i' else 'a'} {name}"
        case tuple():
            return f"a tuple of {len(x)}"
        case Whole():
            return "a whole tensor"
        case Array():
            return "a list"
        case Static():
            return "None" if x.value is None else f"a {type(x.value).__name__} object"
    return x.what


def with_leaves(tree: Any, items: Iterable[Any]) -> Any:
    """`tree` with its leaves replaced by `items`, in order."""
    rest = iter(items)
    return mapped(lambda _: next(rest), tree)
