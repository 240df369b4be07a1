"""The IR of a loop that is one kernel: straight-line stages under loops and branches.

A thread runs the whole loop. If the kernel has a grid, each point of it is a *strip*, whose
passes are independent of the other strips'. Strips then run in vector lanes, or on GPU threads.
The kernel's other axes are the counters of loops. On a CPU, a kernel with no grid may also hold
whole kernels with loops of their own.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from gpudsl.compiler.fusion.kernel import Kernel, Read, Scatter, Value, Write
from gpudsl.compiler.fusion.nest import format_value, render
from gpudsl.compiler.fusion.traffic import distinct_bytes, largest_touches
from gpudsl.compiler.lower.ops import CustomKernel


class Stage(NamedTuple):
    """Evaluates the values with these ids in order, and then stores `writes`."""

    values: range
    writes: tuple[Write, ...]


class Inlined(NamedTuple):
    """Runs all of a simplified kernel, which has its own axes and values, and the loop's buffers.

    `given` pairs the ids of its scalars, and of its reads of one element, with values of the loop.
    """

    kernel: Kernel
    given: tuple[tuple[int, int], ...] = ()


class Exchange(NamedTuple):
    """Swaps the registers of two buffers."""

    one: int
    other: int


class Recurrence(NamedTuple):
    """A pass stores the value `stored`, which `reads` load one, two and more passes later."""

    stored: int
    reads: tuple[int, ...]


class Passes(NamedTuple):
    """Runs `body` while the value `flag`, a `Read`, is true, and at most `trips` times.

    If it has an `axis`, the position on that is how many passes it has made, plus the value
    `first` if there is one.
    """

    flag: int | None
    trips: int | None
    axis: int | None
    body: Block
    recurrences: tuple[Recurrence, ...] = ()
    first: int | None = None


class Either(NamedTuple):
    """Runs the first of `sides` if the value `flag`, a `Read`, is true, and else the second."""

    flag: int
    sides: tuple[Block, ...]


Item: TypeAlias = Stage | Inlined | Exchange | Passes | Either
Block: TypeAlias = tuple[Item, ...]


class Register(NamedTuple):
    """An element of a buffer, for each strip or for all, that is kept in a register throughout.

    Attributes:
        read: The id of a value that reads it.
        is_loaded: Whether it has a value before the loop.
        target: The buffer that it is stored to after the loop, if any.
    """

    read: int
    is_loaded: bool
    target: int | None


@dataclass(frozen=True, slots=True)
class LoopKernel(CustomKernel):
    """A loop of the plan as one kernel. `kernel` has the values and the writes of all its stages.

    Attributes:
        cost: Of one pass for one strip, in additions.
        scalars: How many the kernel takes.
        outer: The axes that count the passes of loops around it. Its last scalars are those.
        chunk: If given, a launch makes at most so many passes. The number of the launch is then
            one more scalar.
    """

    kernel: Kernel
    loop: Passes
    registers: tuple[Register, ...]
    cost: int
    scalars: int
    outer: tuple[int, ...]
    chunk: int | None = None

    @property
    def strips(self) -> int:
        """How many there are."""
        return math.prod(self.kernel.axes[axis].extent for axis in self.kernel.grid)

    @property
    def inlined(self) -> list[Kernel]:
        """The kernels that it runs whole."""
        return [item.kernel for item in walk([self.loop]) if isinstance(item, Inlined)]

    def summary(self) -> str:
        grid, _, work = self.kernel.summary().partition("] ")
        parts = [kernel.summary() for kernel in self.inlined]
        parts = parts if parts and work in ("copy", "fill") else [work, *parts]
        return f"{grid}] {_heading(self.loop)}: {'; '.join(parts)}"

    def footprint(self) -> int:
        """For one launch. What stays in registers is loaded and stored at most once."""
        values, passes = self.kernel.values, dict.fromkeys(self.outer, 1)
        if self.chunk is not None and self.loop.axis is not None:
            passes[self.loop.axis] = self.chunk
        loops = (item for item in walk([self.loop]) if isinstance(item, Passes))
        held = {values[v].op for loop in loops for _, reads in loop.recurrences for v in reads}
        held |= (registers := {values[x.read].op for x in self.registers})
        loads = [v for v, value in enumerate(values) if value.op not in held]
        loads += (x.read for x in self.registers if x.is_loaded)
        final = {x.read for x in self.registers}
        stores = [
            w for w in self.kernel.writes if w.value in final or Read(*w[:2]) not in registers
        ]
        touches = [*self.kernel.with_extents(passes).touches(loads, stores)]
        touches += (x for kernel in self.inlined for x in kernel.touches())
        touches += (x for kernel in (self.kernel, *self.inlined) for x in kernel.table_touches())
        return distinct_bytes(touches)

    def working_set(self) -> int:
        """The bytes of its largest access to each buffer, in all passes, added up."""
        touches = (x for kernel in (self.kernel, *self.inlined) for x in kernel.touches())
        return sum(largest_touches(touches).values())

    def render(self) -> str:
        reads = (self.kernel.values[register.read].op for register in self.registers)
        kept = sorted({op.buffer for op in reads if isinstance(op, Read)})
        lines = [
            f"in registers: {', '.join(f'buffer{x}' for x in kept)}",
            *self._lines([self.loop]),
        ]
        for axis in reversed(self.kernel.grid):
            heading = f"parallel i{axis} < {self.kernel.axes[axis].extent}:"
            lines = [heading, *("  " + line for line in lines)]
        return "\n".join(lines)

    def _lines(self, block: Sequence[Item]) -> Iterator[str]:
        values = self.kernel.values
        for item in block:
            match item:
                case Stage(value_ids, writes):
                    yield from (
                        f"v{v}: {values[v].dtype} = {format_value(values[v])}" for v in value_ids
                    )
                    yield from (f"buffer{buffer}[{offset}] = v{v}" for buffer, offset, v in writes)
                case Inlined(kernel, given):
                    names = ", ".join(f"v{own} = v{ours}" for own, ours in given)
                    yield f"kernel({names}):"
                    yield from ("  " + line for line in render(kernel).splitlines())
                case Exchange(one, other):
                    yield f"swap buffer{one}, buffer{other}"
                case Passes(_, trips, axis, body, recurrences, first):
                    if first is not None:
                        yield f"while, for i{axis} from {format_value(values[first])}:"
                    else:
                        yield f"{_heading(item)}:" if axis is None else f"for i{axis} < {trips}:"
                    for stored, reads in recurrences:
                        yield f"  from earlier passes: v{stored} as v{', v'.join(map(str, reads))}"
                    yield from ("  " + line for line in self._lines(body))
                case Either(flag, sides):
                    for heading, side in zip(
                        (f"if {format_value(values[flag])}", "else"), sides, strict=True
                    ):
                        yield f"{heading}:"
                        yield from ("  " + line for line in self._lines(side))


def walk(block: Sequence[Item]) -> Iterator[Item]:
    """Each item, followed by those within it."""
    for item in block:
        yield item
        if isinstance(item, Passes | Either):
            for inner in item.sides if isinstance(item, Either) else [item.body]:
                yield from walk(inner)


def written(block: Sequence[Item], values: Sequence[Value]) -> set[int]:
    """The buffers that anything in `block` changes."""
    found: set[int] = set()
    for item in walk(block):
        match item:
            case Stage(value_ids, writes):
                ops = (values[value_id].op for value_id in value_ids)
                found.update(op.buffer for op in ops if isinstance(op, Scatter))
                found.update(write.buffer for write in writes)
            case Exchange():
                found.update(item)
            case Inlined(kernel):
                found |= kernel.written()
    return found


def _heading(loop: Passes) -> str:
    return "while" if loop.trips is None else f"for {loop.trips}"
