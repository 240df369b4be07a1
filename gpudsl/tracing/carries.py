"""The structure and dtypes of a loop's carry and of a branch's results.

A Python number is weakly typed: it takes the dtype of what it meets. While tracing it is an int64
or a float64, so finding that dtype means looking back through the traced arithmetic.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from gpudsl.base import trees
from gpudsl.base.accumulators import GROWING
from gpudsl.base.dtypes import (
    BOOL,
    C128,
    F64,
    I64,
    DType,
    Promotable,
    is_float,
    is_integer,
    promote,
)
from gpudsl.base.errors import GPUError, InvalidArgument, InvalidShape
from gpudsl.graph.node import Node, Placeholder
from gpudsl.graph.primitives import Constant, Control, Map, TraceOp
from gpudsl.tensor.operands import converted, fits, is_weak, operand, promotable
from gpudsl.tensor.tensor import Tensor
from gpudsl.tracing.arguments import STATIC_TYPES
from gpudsl.tracing.placeholders import LoopArgument


class Tree:
    """A tree whose leaves are keyed by path, so the order of a dict's keys does not matter.

    Attributes:
        data: Each leaf that is not static, as a tensor or a Python number, by its path.
        what: How error messages name this tree.
    """

    def __init__(self, tree: object, what: str) -> None:
        self.what, self._structure = what, trees.flatten(tree)[1]
        self._layout = trees.by_path(tree)  # With `_DATA` in place of each leaf that is data.
        self._leaves = {k: x for k, x in self._layout.items() if not isinstance(x, trees.Outline)}
        self.data: dict[str, Any] = {}
        for path, leaf in self._leaves.items():
            if not isinstance(leaf, STATIC_TYPES):
                self._layout[path] = _DATA
                self.data[path] = as_data(leaf, what, path)

    def with_data(self, data: dict[str, Any]) -> Any:
        """A tree of this structure, with other data."""
        return trees.unflatten(self._structure, {**self._leaves, **data}.values())

    def check_matches(self, name: str, other: Tree) -> None:
        """Refuses a tree of another structure, or with data of other shapes."""
        for path in sorted({*self._layout, *other._layout}):
            ours, theirs = (tree._layout.get(path, _ABSENT) for tree in (self, other))
            if ours != theirs:
                raise InvalidArgument(self.mismatch(name, other, path, repr(ours), repr(theirs)))
        for path, leaf in self.data.items():
            shapes = [getattr(x, "shape", ()) for x in (leaf, other.data[path])]
            if shapes[0] != shapes[1]:
                ours, theirs = (f"shape {x}" for x in shapes)
                raise InvalidShape(self.mismatch(name, other, path, ours, theirs))

    def mismatch(self, name: str, other: Tree, path: str, ours: object, theirs: object) -> str:
        """The message for a place where the two trees differ."""
        place = f"at {path}, " if path else ""
        return f"{name}: {place}{self.what} has {ours} but {other.what} has {theirs}"


class _Mark(Enum):
    DATA = "a tensor"
    ABSENT = "nothing"

    def __repr__(self) -> str:
        return self.value


_DATA, _ABSENT = _Mark


def as_data(leaf: object, what: str, path: str) -> Any:
    """A leaf of the tree `what` as a tensor or a Python number. An error says where it is."""
    place = f"{what}, at {path}," if path else what
    if isinstance(leaf, trees.Effectful):
        raise InvalidArgument(
            f"{place} is a program: loops, branches and transformations work on tensors, so leave "
            "uploads and downloads outside, or write a Python loop in a @do function"
        )
    try:
        return operand(np.bool_(leaf) if isinstance(leaf, bool) else leaf)
    except GPUError as error:
        kind = type(leaf).__name__
        raise type(error)(f"{place} is a {kind}, and no tensor: {error.message}") from None


_PYTHON_TYPES = {"i": int, "f": float, "c": complex}


class Type(NamedTuple):
    """A dtype. A weak one is int64, float64 or complex128, and stands for a Python number."""

    dtype: DType
    weak: bool = False

    @property
    def promotable(self) -> Promotable:
        """What it contributes to type promotion."""
        return _PYTHON_TYPES[self.dtype.kind] if self.weak else self.dtype

    def __str__(self) -> str:
        return (
            f"a Python {_PYTHON_TYPES[self.dtype.kind].__name__}" if self.weak else str(self.dtype)
        )


WEAK_INT, WEAK_FLOAT = Type(I64, weak=True), Type(F64, weak=True)


def type_of(leaf: Any) -> Type:
    """The type of a tensor or a Python number."""
    return Type(promote(promotable(leaf)), is_weak(leaf))


def join_types(types: Collection[Type]) -> Type:
    """The promoted type. Weak numbers stay weak when joined with bools, as in Python."""
    weak = any(x.weak for x in types) and all(x.weak or x.dtype == BOOL for x in types)
    return Type(promote(*(x.promotable for x in types)), weak)


def common_type(leaves: Collection[Any]) -> Type:
    """The promoted type of the leaves, or int64 if a weak integer might not fit that type."""
    found = join_types([type_of(leaf) for leaf in leaves])
    return found if all(_narrowing(leaf, found.dtype) is not None for leaf in leaves) else Type(I64)


def as_type(leaf: Any, dtype: DType) -> Node | None:
    """The leaf in `dtype`. None unless it has that dtype, or is weak and can take it."""
    found, carried = type_of(leaf), _narrowing(leaf, dtype)
    promoted = promote(dtype, found.promotable) if found.weak else found.dtype
    if carried is None or promoted != dtype:
        return None
    for argument in carried:
        argument.has_narrowed = True
    return converted(leaf, dtype)


def _narrowing(leaf: Any, dtype: DType) -> list[LoopArgument] | None:
    """The loop arguments that must narrow to `dtype` for `leaf` to. None if that is unsafe.

    It is unsafe for a counter, or for the result of a loop or a branch, whose range is unknown.
    """
    is_narrower = is_integer(dtype) and dtype != I64
    if not (is_narrower and isinstance(leaf, Tensor) and type_of(leaf) == WEAK_INT):
        return []
    stack, seen, carried = [leaf._node], {leaf._node}, []
    while stack:
        op, operands = stack[-1].op, stack.pop().operands
        if isinstance(op, LoopArgument) and op.may_narrow:
            carried.append(op)
        elif isinstance(op, Map):
            stack += [used for used in operands if used not in seen and used.dtype == I64]
            seen.update(operands)
        elif not (isinstance(op, Constant) and fits(int(op.value(I64).item()), dtype)):
            return None
    return carried


def source_types(result: Any, weak: Collection[Node]) -> Iterable[Type]:
    """The types that flow into a result, if the leaves in `weak` count as Python numbers.

    In the graph such a number is an int64 or a float64, and so widens all that it meets. This
    walks back through the arithmetic in those two types, to the types before the widening.
    """
    if not isinstance(result, Tensor) or type_of(result).weak:
        return [type_of(result)]
    found: set[Type] = set()
    stack, seen = [result._node], {result._node}
    while stack:
        x = stack.pop()
        is_wide = x.dtype in (I64, F64, C128)
        truncates = x.dtype == I64 and any(is_float(used.dtype) for used in x.operands)
        if is_wide and isinstance(x.op, Map | TraceOp) and not truncates:
            stack += [used for used in x.operands if used not in seen]
            seen.update(x.operands)
        else:
            is_parameter = isinstance(x.op, Placeholder) and x.op.is_scalar
            is_number = is_parameter or isinstance(x.op, Constant)
            found.add(Type(x.dtype, x in weak or (is_wide and is_number)))
    return found


def grows(argument: Node, result: Node, since: int) -> bool:
    """Whether `result` is made by adding to or multiplying `argument`, in that one's dtype."""
    users = [x for x in body_nodes([result], since) if argument in x.operands]
    bodies = (body for x in users if isinstance(x.op, Control) for body in x.op.bodies)
    steps: list[Any] = [*users, *(step for body in bodies for _, step, _ in body.nested())]
    return any(
        isinstance(x.op, Map) and x.op.name in GROWING and x.dtype == argument.dtype for x in steps
    )


def body_nodes(roots: Sequence[Node], since: int) -> set[Node]:
    """The nodes that `roots` need which were built after serial `since`, and their operands."""
    stack, seen = list(roots), set(roots)
    while stack:
        x = stack.pop()
        if x.serial > since:
            stack += [used for used in x.operands if used not in seen]
            seen.update(x.operands)
    return seen
