"""The loop IR: structured statements over typed registers. Every choice has been made by now.

A register has one lane, or several when a schedule has vectorised a loop. Half floats can be moved,
selected and bitcast; `convert` takes float16 only where the hardware has the instruction.

On a GPU a task is a block, and each of its threads runs the whole body. All threads of the block
must reach a `Barrier` together, and all of a warp must reach a `shuffle` or a matrix operation.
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
    "thread": 0,  # The number of this thread in its block.
    "shuffle": 2,  # The uint32 of the thread whose number differs in the bits of a literal.
    # A warp's `left @ right + sums`. Operands are 16 x 16 and 16 x 8 halves, as four and two pairs
    # in each thread, and 16 x 8 float32, as four lanes. `gpu/matrix_units.py` says which are where.
    "mma": 7,
}

# As a number of lanes: the register is an 8 x 8 matrix that a warp holds between its threads.
# It can be loaded and stored, with rows `stride` apart, assigned zero, and given to `mad`.
MATRIX = 0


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


@dataclass(frozen=True, slots=True)
class Shared:
    """The `number`th array that the threads of a block share."""

    number: int


Memory: TypeAlias = Buffer | Scratch | Shared


class Access(NamedTuple):
    """Lane `n` is element `offset + n * stride`. With `count`, only that many lanes are touched.

    A load may instead have an `offset` for each lane, and then has no `stride` or `count`.
    `aligned` promises a stride of 1, and an offset that is a multiple of the number of lanes.
    """

    memory: Memory
    offset: Operand
    stride: Operand
    count: Operand | None = None  # type: ignore[assignment]
    aligned: bool = False

    def __str__(self) -> str:
        match self.memory:
            case Buffer(argument):
                name = f"argument{argument}"
            case Scratch(start):
                name = f"scratch@{start}"
            case Shared(number):
                name = f"shared{number}"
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
    """`for index in range(start, stop, step)`. It sets the outer accumulators in `assigns`.

    `entered` promises that `start < stop`, so that there need be no way around the body. PoCL
    copies all the code that follows a barrier for each way around that barrier.
    """

    index: Register
    start: Operand
    stop: Operand
    step: Operand
    body: tuple[Statement, ...]
    assigns: tuple[Register, ...]
    entered: bool = False


@dataclass(frozen=True, slots=True)
class If:
    """Runs `body` when the one-lane `condition` holds. `assigns` is as for `For`."""

    condition: Operand
    body: tuple[Statement, ...]
    assigns: tuple[Register, ...]


@dataclass(frozen=True, slots=True)
class Barrier:
    """Waits for the block's other threads, and for what they have stored in shared memory."""


Statement: TypeAlias = Let | Load | Store | Assign | For | If | Barrier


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
    """A scheduled kernel: `body` runs once for each of `tasks`, in any order or all at once.

    On a GPU each task has `threads`, and the arrays whose dtypes and lengths are in `shared`.
    `layout` says in words how the threads share the work.
    """

    body: tuple[Statement, ...]
    arguments: tuple[Argument, ...]
    tasks: int
    emitter: str
    threads: int = 1
    shared: tuple[tuple[DType, int], ...] = ()
    layout: str = ""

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
            case Barrier():
                yield "barrier"
        if isinstance(statement, For | If):
            yield from ("  " + line for line in _lines(statement.body))
