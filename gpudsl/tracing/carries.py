"""The trees that go through loops and branches: how two are matched, and what dtypes they get."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from gpudsl.base import trees
from gpudsl.base.dtypes import BOOL, F64, I64, DType, Promotable, is_float, is_integer, promote
from gpudsl.base.errors import GPUError, InvalidArgument, InvalidShape
from gpudsl.graph.node import Node, Placeholder
from gpudsl.graph.primitives import Constant, Map
from gpudsl.tensor.operands import converted, fits, is_weak, operand, promotable
from gpudsl.tensor.tensor import Tensor
from gpudsl.tracing.arguments import STATIC_TYPES
from gpudsl.tracing.placeholders import LoopArgument


class Tree:
    """A tree whose leaves are known by their paths, so the order of a dict's keys does not matter.

    Attributes:
        data: By a path such as `['w'][0]`, each leaf as a tensor or a Python number.
    """

    def __init__(self, tree: object, what: str) -> None:
        leaves, self._structure = trees.flatten(tree)
        self.what = what
        self._layout: dict[str, object] = {}  # What is at each path: a type, a fixed leaf, or data.
        paths, pending = [], [""]
        for entry in reversed(self._structure):
            path = pending.pop()
            if entry is None:
                paths.append(path)
            else:
                self._layout[path] = _Holder(entry.kind, entry.length)
                pending += [path + each for each in _steps(*entry)]
        self._leaves = dict(zip(reversed(paths), leaves, strict=True))
        self.data: dict[str, Any] = {}
        for path, leaf in self._leaves.items():
            self._layout[path] = leaf if isinstance(leaf, STATIC_TYPES) else _DATA
            if not isinstance(leaf, STATIC_TYPES):
                self.data[path] = _as_data(leaf, what, path)

    def holding(self, data: dict[str, Any]) -> Any:
        """A tree of this structure, with other data."""
        return trees.unflatten(self._structure, {**self._leaves, **data}.values())

    def check_matches(self, name: str, other: Tree) -> None:
        """Refuses a tree of another structure, or with data of other shapes."""
        for path in sorted({*self._layout, *other._layout}):
            ours, theirs = (each._layout.get(path, _ABSENT) for each in (self, other))
            if ours != theirs:
                raise InvalidArgument(self.differs(name, other, path, repr(ours), repr(theirs)))
        for path, leaf in self.data.items():
            shapes = [getattr(each, "shape", ()) for each in (leaf, other.data[path])]
            if shapes[0] != shapes[1]:
                raise InvalidShape(self.differs(name, other, path, *(f"shape {x}" for x in shapes)))

    def differs(self, name: str, other: Tree, path: str, ours: object, theirs: object) -> str:
        """The message for a place where the two trees differ."""
        at = f"at {path}, " if path else ""
        return f"{name}: {at}{self.what} has {ours} but {other.what} has {theirs}"


class _Holder(NamedTuple):
    kind: type
    length: int

    def __repr__(self) -> str:
        return f"a {self.kind.__name__} of {self.length}"


class _Mark(Enum):
    DATA = "a tensor"
    ABSENT = "nothing"

    def __repr__(self) -> str:
        return self.value


_DATA, _ABSENT = _Mark


def _steps(kind: type, labels: Any, length: int) -> list[str]:
    """How each child of a container is reached."""
    names, keys = (getattr(kind, "_fields", ()), ()) if labels is None else labels[:2]
    return [*(f".{x}" for x in names), *(f"[{x!r}]" for x in keys or range(length - len(names)))]


def _as_data(leaf: object, what: str, path: str) -> Any:
    place = f"{what}, at {path}," if path else what
    if isinstance(leaf, trees.Effectful):
        raise InvalidArgument(
            f"{place} is a program: loops and branches work on tensors, so leave uploads and "
            "downloads outside, or write a Python loop in a @do function"
        )
    try:
        return operand(np.bool_(leaf) if isinstance(leaf, bool) else leaf)
    except GPUError as error:
        kind = type(leaf).__name__
        raise type(error)(f"{place} is a {kind}, and no tensor: {error.message}") from None


class Type(NamedTuple):
    """A dtype. A weak one is int64 or float64, and stands for a Python number."""

    dtype: DType
    weak: bool = False

    @property
    def promotable(self) -> Promotable:
        """What it contributes to type promotion."""
        return (float if is_float(self.dtype) else int) if self.weak else self.dtype

    def __str__(self) -> str:
        return (
            f"a Python {'float' if self.dtype == F64 else 'int'}" if self.weak else f"{self.dtype}"
        )


WEAK_INT, WEAK_FLOAT = Type(I64, weak=True), Type(F64, weak=True)


def type_of(leaf: Any) -> Type:
    """The type of a tensor or a Python number."""
    return Type(promote(promotable(leaf)), is_weak(leaf))


def joined(types: Collection[Type]) -> Type:
    """The common type. Bools beside weak numbers leave those weak, as Python's own do."""
    weak = any(x.weak for x in types) and all(x.weak or x.dtype == BOOL for x in types)
    return Type(promote(*(each.promotable for each in types)), weak)


def common_type(leaves: Collection[Any]) -> Type:
    """`joined` for the leaves themselves: int64, if a weak one might not fit the others' type."""
    found = joined([type_of(leaf) for leaf in leaves])
    return found if all(_narrowing(leaf, found.dtype) is not None for leaf in leaves) else Type(I64)


def as_type(leaf: Any, dtype: DType) -> Node | None:
    """The leaf in `dtype`. None unless it has that dtype, or is weak and can take it."""
    found, carried = type_of(leaf), _narrowing(leaf, dtype)
    if (
        carried is None
        or (promote(dtype, found.promotable) if found.weak else found.dtype) != dtype
    ):
        return None
    for each in carried:
        each.has_narrowed = True
    return converted(leaf, dtype)


def _narrowing(leaf: Any, dtype: DType) -> list[LoopArgument] | None:
    """The carried numbers that would have to take `dtype` for the leaf to. None if it cannot.

    A counter cannot, nor what a loop or a branch has made: nobody knows whether it would fit.
    """
    if (
        not isinstance(leaf, Tensor)
        or type_of(leaf) != WEAK_INT
        or dtype == I64
        or not is_integer(dtype)
    ):
        return []
    stack, seen, carried = [leaf._node], {leaf._node}, []
    while stack:
        op, operands = stack[-1].op, stack.pop().operands
        if isinstance(op, LoopArgument) and op.may_narrow:
            carried.append(op)
        elif isinstance(op, Map):
            stack += [each for each in operands if each not in seen and each.dtype == I64]
            seen.update(operands)
        elif not (isinstance(op, Constant) and fits(int(op.value(I64).item()), dtype)):
            return None
    return carried


def origins(result: Any, weak: Collection[Node]) -> Iterable[Type]:
    """The types that flow into a result, if the leaves in `weak` count as Python numbers.

    In the graph such a number is an int64 or a float64, and so widens all that it meets. This
    looks back through the arithmetic in those two types, to what was there before the widening.
    """
    if not isinstance(result, Tensor) or type_of(result).weak:
        return [type_of(result)]
    found: set[Type] = set()
    stack, seen = [result._node], {result._node}
    while stack:
        x = stack.pop()
        is_wide = x.dtype in (I64, F64)
        truncates = x.dtype == I64 and any(is_float(each.dtype) for each in x.operands)
        if is_wide and isinstance(x.op, Map) and not truncates:
            stack += [each for each in x.operands if each not in seen]
            seen.update(x.operands)
        else:
            is_number = isinstance(x.op, Constant) or (
                isinstance(x.op, Placeholder) and x.op.is_scalar
            )
            found.add(Type(x.dtype, x in weak or (is_wide and is_number)))
    return found


def nodes_under(roots: Sequence[Node], since: int) -> set[Node]:
    """The nodes of a body that began at the serial number `since`, and those that it captures."""
    stack, seen = list(roots), set(roots)
    while stack:
        x = stack.pop()
        if x.serial > since:
            stack += [each for each in x.operands if each not in seen]
            seen.update(x.operands)
    return seen
