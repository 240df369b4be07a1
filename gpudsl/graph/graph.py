"""A finished graph: a flat list of steps that holds no data and no source lines."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from textwrap import indent
from typing import NamedTuple, TypeAlias

from gpudsl.base.dtypes import DType
from gpudsl.graph.primitives import (
    Branch,
    Call,
    Constant,
    Control,
    Loop,
    Map,
    Primitive,
    Reduce,
    Run,
    Scan,
)

Shape: TypeAlias = tuple[int, ...]
# A step's position. Inside a loop or a branch: the position of that, the body's number, and so on.
Path: TypeAlias = tuple[int, ...]


class Step(NamedTuple):
    """One operation. `operands` are the positions of earlier steps."""

    op: Primitive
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
    def kind(self) -> str:
        """Its dtype and shape, as text."""
        return f"{self.dtype}{list(self.shape)}"


@dataclass(frozen=True)
class Graph:
    """Steps in dependency order. Equal graphs compute the same function, so it is a cache key."""

    steps: tuple[Step, ...]
    outputs: tuple[int, ...]

    @cached_property
    def _hash(self) -> int:
        return hash((self.steps, self.outputs))

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[object, ...]:
        return Graph, (self.steps, self.outputs)  # Hashes differ between processes.

    def walk(self) -> Iterator[tuple[int, Step, list[int]]]:
        """Each position and step, with the values that nothing needs after that step."""
        last_use = {each: at for at, step in enumerate(self.steps) for each in step.operands}
        last_use.update(dict.fromkeys(self.outputs, -1))
        for at, step in enumerate(self.steps):
            yield at, step, [each for each in set(step.operands) if last_use[each] == at]

    def nested(self) -> Iterator[tuple[Path, Step, Graph]]:
        """Each step, and then those of its bodies, with the path to it and the graph it is in."""
        for at, step in enumerate(self.steps):
            yield (at,), step, self
            for number, body in enumerate(step.op.bodies if isinstance(step.op, Control) else ()):
                yield from (((at, number, *path), *rest) for path, *rest in body.nested())  # type: ignore[misc]

    def step_at(self, path: Path) -> Step:
        """A step of this graph, or of a body within it."""
        step = self.steps[path[0]]
        return step.op.bodies[path[1]].step_at(path[2:]) if path[1:] else step  # type: ignore[union-attr]

    def line(self, at: int) -> str:
        """One step as text."""
        op, operands, shape, dtype = self.steps[at]
        match op:
            case Constant():
                what = str(op.value(dtype))
            case Call(name):
                what = f"Call({name!r})"
            case Loop(_, trips):
                what = f"Loop({trips=})"
            case Branch():
                what = "Branch()"
            case _:
                what = repr(op)
        return " ".join([f"%{at}: {dtype}{list(shape)} = {what}", *(f"%{k}" for k in operands)])

    def __str__(self) -> str:
        lines = []
        for at, (op, _, _, _) in enumerate(self.steps):
            lines.append(self.line(at))
            lines += [indent(str(x), "  ") for x in (op.bodies if isinstance(op, Control) else ())]
        return "\n".join([*lines, "return " + ", ".join(f"%{at}" for at in self.outputs)])
