"""The loop IR: structured statements over typed registers. Every choice has been made by now.

A register has one lane, or several when a schedule has vectorised a loop. Half floats can be moved,
selected and bitcast; `convert` takes float16 only where the hardware has the instruction.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from gpudsl.graph.dtypes import DType, is_float

# The pure operations, and how many operands each takes. Their meaning is C's, except as noted.
OPERATIONS = {
    **dict.fromkeys(["add", "sub", "mul", "div", "rem"], 2),  # Integers wrap.
    **dict.fromkeys(["and", "or", "xor", "shl", "shr", "eq", "ne", "lt", "le"], 2),
    **dict.fromkeys(["min", "max"], 2),  # NaN propagates, and -0 is below +0.
    **dict.fromkeys(["neg", "abs", "sqrt", "floor", "convert", "bitcast", "copy"], 1),
    "select": 3,
    "fma": 3,  # Rounds once.
    "mad": 3,  # Rounds once or twice, whichever is faster.
    "splat": 1,  # Every lane gets the operand.
    "ramp": 0,  # Each lane gets its own number.
    "lanes": 2,  # Consecutive lanes of the first operand, from the literal second on.
    "task": 0,  # The number of this task among those of the launch.
    "argument": 1,  # The routine's argument with that literal number.
}


class Register(NamedTuple):
    """Set once by `Let` or `Load`, or many times by `Assign`."""

    number: int
    dtype: DType
    lanes: int

    def __str__(self) -> str:
        return f"r{self.number}"


class Literal(NamedTuple):
    """The same number in every lane. A float is given by its bits, as an unsigned integer."""

    bits: int
    dtype: DType
    lanes: int
    is_literal: bool = True  # Keeps it from comparing equal to a register.

    def __str__(self) -> str:
        return f"{self.dtype}({self.bits:#x})" if is_float(self.dtype) else str(self.bits)


Operand: TypeAlias = Register | Literal


@dataclass(frozen=True, slots=True)
class Buffer:
    """The memory that the routine's `argument`th argument points to."""

    argument: int


@dataclass(frozen=True, slots=True)
class Scratch:
    """Memory private to the task, from the byte `start` on."""

    start: Operand


class Access(NamedTuple):
    """Lane `n` is element `offset + n * stride`. With `count`, only that many lanes are touched."""

    memory: Buffer | Scratch
    offset: Operand
    stride: Operand
    count: Operand | None = None  # type: ignore[assignment]

    def __str__(self) -> str:
        memory = self.memory
        name = (
            f"argument{memory.argument}"
            if isinstance(memory, Buffer)
            else f"scratch@{memory.start}"
        )
        return f"{name}[{self.offset} by {self.stride}{f' for {self.count}' if self.count else ''}]"


@dataclass(frozen=True, slots=True)
class Let:
    """A pure operation. `relaxed` lets it be contracted and reassociated."""

    target: Register
    operation: str
    operands: tuple[Operand, ...]
    relaxed: bool = False


@dataclass(frozen=True, slots=True)
class Load:
    """Reads memory. Lanes that are not touched hold unspecified values."""

    target: Register
    access: Access


@dataclass(frozen=True, slots=True)
class Store:
    """Writes memory."""

    access: Access
    value: Operand


@dataclass(frozen=True, slots=True)
class Assign:
    """Sets an accumulator. The first one declares it, and `copy` reads it."""

    target: Register
    value: Operand


@dataclass(frozen=True, slots=True)
class For:
    """`for index in range(start, stop, step)`. It sets the outer accumulators in `assigns`."""

    index: Register
    start: Operand
    stop: Operand
    step: int
    body: tuple[Statement, ...]
    assigns: tuple[Register, ...]


@dataclass(frozen=True, slots=True)
class If:
    """Runs `body` when the one-lane `condition` holds. `assigns` is as for `For`."""

    condition: Operand
    body: tuple[Statement, ...]
    assigns: tuple[Register, ...]


Statement: TypeAlias = Let | Load | Store | Assign | For | If


@dataclass(frozen=True, slots=True)
class SizeArgument:
    """An extent, stride or offset. The code is the same whatever its value."""

    value: int


@dataclass(frozen=True, slots=True)
class BufferArgument:
    """The kernel's `number`th buffer, from the byte `start` on."""

    number: int
    start: int


@dataclass(frozen=True, slots=True)
class ScalarArgument:
    """The kernel's `number`th scalar."""

    number: int


Argument: TypeAlias = SizeArgument | BufferArgument | ScalarArgument


class Routine(NamedTuple):
    """A scheduled kernel: `body` runs once for each of `tasks`, in any order or all at once."""

    body: tuple[Statement, ...]
    arguments: tuple[Argument, ...]
    tasks: int
    emitter: str

    def __str__(self) -> str:
        return "\n".join(_lines(self.body))


def _lines(body: tuple[Statement, ...]) -> Iterator[str]:
    def typed(register: Register) -> str:
        return f"{register}: {register.dtype}{f' x {register.lanes}' if register.lanes > 1 else ''}"

    for statement in body:
        match statement:
            case Let(target, operation, operands):
                yield f"{typed(target)} = {operation}({', '.join(map(str, operands))})"
            case Load(target, access):
                yield f"{typed(target)} = {access}"
            case Store(access, value):
                yield f"{access} = {value}"
            case Assign(target, value):
                yield f"{typed(target)} := {value}"
            case For(index, start, stop, step):
                yield f"for {index} in range({start}, {stop}, {step}):"
            case If(condition):
                yield f"if {condition}:"
        if isinstance(statement, For | If):
            yield from ("  " + line for line in _lines(statement.body))
