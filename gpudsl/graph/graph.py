"""The tensor IR: a flat list of steps in SSA form, which holds no data and no source lines."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cached_property
from textwrap import indent
from typing import NamedTuple, TypeAlias

from gpudsl.base import records
from gpudsl.base.dtypes import DType
from gpudsl.base.nesting import SHALLOW, deepen_stack
from gpudsl.graph.primitives import (
    Branch,
    Call,
    CheckIndex,
    Constant,
    Control,
    Loop,
    LoweredOp,
    Map,
    Primitive,
    Reduce,
    Region,
    Run,
    Scan,
    TraceOp,
)

Shape: TypeAlias = tuple[int, ...]
TensorType: TypeAlias = tuple[Shape, DType]
# Addresses a step: its position or, in a body, (the owner's position, the body's number, ...).
Path: TypeAlias = tuple[int, ...]
Aliases: TypeAlias = tuple[tuple[int, int], ...]  # Pairs of an input's number and an output's.
Operation: TypeAlias = Primitive | LoweredOp | TraceOp

_NESTING = Call, Loop, Branch, Region  # The operations that have bodies.


class Step(NamedTuple):
    """One operation. `operands` are the positions of earlier steps.

    In a graph that an interpreter is given, `op` is always a primitive.
    """

    op: Operation
    operands: tuple[int, ...]
    shape: Shape
    dtype: DType

    @property
    def nbytes(self) -> int:
        """The size of this step's value if it were stored."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def name(self) -> str:
        """What a user would call the operation."""
        match self.op:
            case Map("cast"):
                return "astype"
            case Map(name) | Call(name) | Reduce(name):
                return name
            case Scan(monoid):
                return f"cumulative {monoid}"
            case Run(program):
                return f"kernel {program.functions[0].name}"
        return type(self.op).__name__.lower()

    @property
    def type(self) -> TensorType:
        """Its shape and dtype."""
        return self.shape, self.dtype

    @property
    def kind(self) -> str:
        """Its dtype and shape, as text."""
        return f"{self.dtype}{list(self.shape)}"


@records.recursive
@dataclass(frozen=True)
class Graph:
    """Steps in dependency order. Equal graphs compute the same function, so it is a cache key.

    Attributes:
        outputs: The positions of the steps that it returns.
        origins: Only in a graph that a pass has made: for each step, the steps of the user's graph
            that it stands for. They lead to source lines, and play no part in equality.
    """

    steps: tuple[Step, ...]
    outputs: tuple[int, ...]
    origins: Sequence[Set[Path]] | None = field(
        default=None, compare=False, repr=False, kw_only=True
    )

    @cached_property
    def _hash(self) -> int:
        return hash((self.steps, self.outputs))

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[object, ...]:
        return _unpickled, (self.steps, self.outputs)  # Hashes differ between processes.

    @cached_property
    def depth(self) -> int:
        """How deep its loops, branches and calls nest."""
        return max(
            (body.depth + 1 for step in self.steps for body in bodies_of(step.op)), default=0
        )

    @cached_property
    def op_types(self) -> frozenset[type]:
        """The classes of its operations, those in the bodies of its steps included."""
        own = frozenset([type(step.op) for step in self.steps])
        if not (nesting := {kind for kind in own if issubclass(kind, _NESTING)}):
            return own
        owners = [step.op for step in self.steps if type(step.op) in nesting]
        return own.union(*{body.op_types for op in owners for body in bodies_of(op)})

    @cached_property
    def dtypes(self) -> frozenset[DType]:
        """The dtypes of its steps, those in the bodies of its steps included."""
        own = frozenset([step.dtype for step in self.steps])
        if not any(issubclass(kind, _NESTING) for kind in self.op_types):
            return own
        return own.union(*{body.dtypes for step in self.steps for body in bodies_of(step.op)})

    @cached_property
    def use_counts(self) -> Sequence[int]:
        """For each step, how many times it is an output or an operand of a live step.

        A step with a count of 0 is dead. One that may fail counts that as a use.
        """
        counts = [0] * len(self.steps)
        if not _MAY_FAIL.isdisjoint(self.op_types):
            counts = [int(isinstance(op, _FALLIBLE) and may_fail(op)) for op, _, _, _ in self.steps]
        for output in self.outputs:
            counts[output] += 1
        for position in reversed(range(len(counts))):
            if counts[position]:
                for operand in self.steps[position].operands:
                    counts[operand] += 1
        return counts

    @property
    def output_types(self) -> list[TensorType]:
        """The shape and dtype of each output."""
        return [self.steps[output].type for output in self.outputs]

    def walk(self) -> Iterator[tuple[int, Step, list[int]]]:
        """Each position and step, with the values that nothing needs after that step."""
        last_use = {x: position for position, step in enumerate(self.steps) for x in step.operands}
        last_use.update(dict.fromkeys(self.outputs, -1))
        for position, step in enumerate(self.steps):
            yield position, step, [x for x in set(step.operands) if last_use[x] == position]

    def nested(self, *, calls: bool = False) -> Iterator[tuple[Path, Step, Graph]]:
        """Each step, and then those of its bodies, with the path to it and the graph it is in.

        It enters loops and branches, and with `calls` the body of each `Call` too.
        """
        for position, step in enumerate(self.steps):
            yield (position,), step, self
            if calls or isinstance(step.op, Control):
                for number, body in enumerate(bodies_of(step.op)):
                    for path, inner, owner in body.nested(calls=calls):
                        yield (position, number, *path), inner, owner

    def step_at(self, path: Path) -> Step:
        """A step of this graph, or of a body within it."""
        step = self.steps[path[0]]
        return bodies_of(step.op)[path[1]].step_at(path[2:]) if path[1:] else step

    def line(self, at: int) -> str:
        """The step at position `at`, as text."""
        op, operands, shape, dtype = self.steps[at]
        match op:
            case Constant():
                what = str(op.value(dtype))
            case Call(name, _, attributes):
                what = f"Call({name!r}{''.join(f', {key}={x!r}' for key, x in attributes)})"
            case Loop(_, trips):
                what = f"Loop({trips=})"
            case Branch():
                what = "Branch()"
            case _:
                what = repr(op)
        return " ".join([f"%{at}: {dtype}{list(shape)} = {what}", *(f"%{x}" for x in operands)])

    def __str__(self) -> str:
        lines = []
        for position, (op, _, _, _) in enumerate(self.steps):
            lines.append(self.line(position))
            lines += [indent(str(x), "  ") for x in (op.bodies if isinstance(op, Control) else ())]
        return "\n".join([*lines, "return " + ", ".join(f"%{x}" for x in self.outputs)])


def _unpickled(steps: tuple[Step, ...], outputs: tuple[int, ...]) -> Graph:
    graph = Graph(steps, outputs)
    if graph.depth > SHALLOW:
        deepen_stack()
    return graph


def bodies_of(op: Operation) -> tuple[Graph, ...]:
    """The graphs inside a loop, a branch, a call or a region. Their inputs are its operands."""
    if not isinstance(op, _NESTING):
        return ()
    return op.bodies if isinstance(op, Branch) else (op.body,)


def with_bodies(op: Operation, bodies: Sequence[Graph]) -> Operation:
    """A loop, a branch or a call, with other graphs inside."""
    if isinstance(op, Loop | Call):
        return replace(op, body=bodies[0])
    return Branch(tuple(bodies)) if isinstance(op, Branch) else op


def is_call(step: Step, name: str) -> bool:
    """Whether `step` calls the composite `name`."""
    return isinstance(step.op, Call) and step.op.name == name


def is_multi_result(op: object) -> bool:
    """Whether a step has no value of its own, and only `Result` steps may use it."""
    if isinstance(op, Call):
        return len(op.body.outputs) != 1
    return isinstance(op, Control | Run | Region)


_MAY_FAIL = frozenset({CheckIndex, Loop, Branch, Run})
_FALLIBLE = (*_MAY_FAIL, Call, Region)  # Those, and the operations that may hold them.


def may_fail(op: object) -> bool:
    """Whether an operation may fail or never end, so that its order among others matters."""
    if isinstance(op, (Call, Region)):  # A tuple is made faster than a union is.
        return not _MAY_FAIL.isdisjoint(op.body.op_types)
    return type(op) in _MAY_FAIL
