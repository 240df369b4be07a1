"""The loop IR: structured statements over typed registers, which printers turn into source text.

All scheduling is done by now. A register has one lane, or several in a vectorised loop. Half floats
can be moved, selected and bitcast; `convert` takes float16 only where the hardware can.

On a GPU a task is a block, and each of its threads runs the whole body. All threads of the block
must reach a `Barrier` together, and all of a warp must reach a `WarpBarrier`, a shuffle, a `ballot`
or a matrix operation.
"""

from __future__ import annotations

import typing
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from gpudsl.base.dtypes import DType, is_float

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
    "permute": 2,  # A vector shuffle. `order` picks from both operands' lanes.
    "any": 1,  # Whether any lane of a bool is true, as one lane.
    "first": 1,  # For CPUs: the number of a bool's first true lane, or else of its lanes, as int64.
    "task": 0,  # The number of this task among those of the launch.
    "scratch": 0,  # For CPUs: the address of the task's scratch memory, as int64.
    "argument": 1,  # The routine's argument with that literal number.
    "thread": 0,  # The number of this thread in its block.
    "shuffle": 2,  # A warp's butterfly shuffle: the uint32 of thread `thread ^ literal`.
    "shuffle from": 2,  # The uint32 of the warp's lane with that number.
    "ballot": 1,  # A uint32 with a bit for each lane of the warp in which a bool is true.
    "popcount": 1,  # The set bits of a uint32.
    # A warp's `left @ right + sums`. Operands are 16 x 16 and 16 x 8 halves, as four and two pairs
    # in each thread, and 16 x 8 float32, as four lanes. `TensorCores` describes the layout.
    "mma": 7,
}

# As a number of lanes: the register is an 8 x 8 matrix that a warp holds between its threads.
# It can be loaded and stored, with rows `stride` apart, assigned zero, and given to `mad`.
MATRIX = 0

_MOST_PRINTED = 32  # CUDA's printf takes no more arguments.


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
class Pointer:
    """On a CPU, the memory from an int64 `address` on."""

    address: Operand


@dataclass(frozen=True, slots=True)
class Shared:
    """The `number`th array that the threads of a block share."""

    number: int


@dataclass(frozen=True, slots=True)
class Private:
    """The `number`th array that each thread has for itself."""

    number: int


Memory: TypeAlias = Buffer | Scratch | Pointer | Shared | Private


class Access(NamedTuple):
    """Lane `n` is element `offset + n * stride`. With `count`, only that many lanes are touched.

    There may instead be an `offset` for each lane, and then `stride` and `count` mean nothing.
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
            case Pointer(address):
                name = f"memory@{address}"
            case Shared(number):
                name = f"shared{number}"
            case Private(number):
                name = f"private{number}"
        return f"{name}[{self.offset} by {self.stride}{f' for {self.count}' if self.count else ''}]"


# It is never changed. But there are so many that the slow `__init__` of a frozen class would show.
@dataclass(unsafe_hash=True, slots=True)
class Let:
    """A pure operation."""

    target: Register
    operation: str
    operands: tuple[Operand, ...]
    order: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class Load:
    """Reads memory. Lanes that are not touched hold unspecified values."""

    target: Register
    access: Access


@dataclass(frozen=True, slots=True)
class Store:
    """Writes memory. A `non_temporal` store fills whole cache lines, and bypasses the caches."""

    access: Access
    value: Operand
    non_temporal: bool = False


@dataclass(frozen=True, slots=True)
class Atomic:
    """On a GPU, combines one integer into an element of a buffer or of shared memory.

    It gives no result, so nothing can depend on the order of the threads. `add` takes 32 or 64
    bits, and the others 32. A barrier or the launch's end must precede a load of the element.
    """

    operation: typing.Literal["add", "min", "max"]
    access: Access
    value: Operand


@dataclass(frozen=True, slots=True)
class AsyncCopy:
    """On a GPU, starts to copy 16 aligned bytes from a buffer to shared memory.

    Unless `valid`, it writes zeros and reads nothing, though `source` must still be in bounds.
    The bytes may be used after the thread's `AsyncWait` for them, and by others after a `Barrier`.
    """

    target: Access
    source: Access
    dtype: DType
    valid: Operand


@dataclass(frozen=True, slots=True)
class AsyncCommit:
    """Makes a group of the thread's `AsyncCopy`s since the last one. It may be empty."""


@dataclass(frozen=True, slots=True)
class AsyncWait:
    """Waits for all the thread's groups of copies but the newest `pending`."""

    pending: int


@dataclass(frozen=True, slots=True)
class LoadFragments:
    """A warp's `ldmatrix`: loads four 8 x 8 matrices of halves from shared memory, as 8 lanes.

    The access of thread `8 * m + r` is row `r` of matrix `m`: 16 aligned bytes. Thread `t` gets, as
    lanes `2 * m` and `2 * m + 1`, columns `2 * (t % 4)` and the next of row `t // 4` of matrix `m`
    or, if `transposed`, of its transpose.
    """

    target: Register
    access: Access
    transposed: bool = False


@dataclass(frozen=True, slots=True)
class Prefetch:
    """On a CPU, prefetches the cache line of an element, which may be out of bounds."""

    access: Access
    dtype: DType


@dataclass(frozen=True, slots=True)
class Assign:
    """Sets an accumulator. The first one declares it, and `copy` reads it."""

    target: Register
    value: Operand


@dataclass(frozen=True, slots=True)
class For:
    """`for index in range(start, stop, step)`. `assigns` are the outer accumulators that it sets.

    `entered` promises that `start < stop`, so that it can be printed as a do-while loop. PoCL
    copies all the code that follows a barrier for each path that skips that barrier.
    """

    index: Register
    start: Operand
    stop: Operand
    step: Operand
    body: Body
    assigns: tuple[Register, ...]
    entered: bool = False


@dataclass(frozen=True, slots=True)
class If:
    """Runs `body` when the one-lane `condition` holds. `assigns` is as for `For`."""

    condition: Operand
    body: Body
    assigns: tuple[Register, ...]


@dataclass(frozen=True, slots=True)
class Repeat:
    """A do-while loop: runs `body`, and again while the one-lane `condition` that it sets holds.

    On a CPU, each iteration ends as if with a `Poll`. `assigns` is as for `For`.
    """

    condition: Operand
    body: Body
    assigns: tuple[Register, ...]


@dataclass(frozen=True, slots=True)
class Extern:
    """Calls a C function on single lanes: by `symbol` on a GPU, else through argument `address`."""

    target: Register
    symbol: str
    definition: str | None
    address: int
    operands: tuple[Operand, ...]


@dataclass(frozen=True, slots=True)
class Subroutine:
    """Code that rarely runs. `name` identifies it, and its `Buffer`s are the arrays it is given."""

    name: str
    body: Body = field(compare=False)


@dataclass(frozen=True, slots=True)
class Call:
    """On a CPU, runs a subroutine on these arrays."""

    subroutine: Subroutine
    arrays: tuple[Private, ...]


@dataclass(frozen=True, slots=True)
class Print:
    """Prints a line of texts and of single lanes, which are int64, uint64, float32 or float64."""

    items: tuple[str | Operand, ...]

    def calls(self, long: str) -> Iterator[tuple[str, tuple[str | Operand, ...]]]:
        """A format and its arguments for each `printf`. `long` is how it spells 64 bits."""
        codes = {"int64": f"%{long}d", "uint64": f"%{long}u", "float32": "%.9g", "float64": "%.17g"}
        for first in range(0, max(1, len(self.items)), _MOST_PRINTED):
            batch = self.items[first : first + _MOST_PRINTED]
            form = "".join("%s" if isinstance(x, str) else codes[x.dtype.name] for x in batch)
            yield form + "\n" * (first + _MOST_PRINTED >= len(self.items)), batch


@dataclass(frozen=True, slots=True)
class Barrier:
    """Waits for the block's other threads, and for what they have stored in shared memory.

    One that `covers_buffers` orders their accesses to the device's memory too.
    """

    covers_buffers: bool = False


@dataclass(frozen=True, slots=True)
class WarpBarrier:
    """Waits for the warp's other threads, and for what they have stored in shared memory."""


@dataclass(frozen=True, slots=True)
class Poll:
    """On a CPU, ends the task here if the plan has been cancelled."""


Statement: TypeAlias = (
    Let | Load | Store | Prefetch | Assign | For | If | Repeat | Extern | Call | Print | Poll
) | (Atomic | AsyncCopy | AsyncCommit | AsyncWait | LoadFragments | Barrier | WarpBarrier)
Body: TypeAlias = tuple[Statement, ...]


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


@dataclass(frozen=True, slots=True)
class SymbolArgument:
    """The address of a C function, in a shared library or else in the C library."""

    library: str | None
    symbol: str


@dataclass(frozen=True, slots=True)
class PackedArgument:
    """On a CPU, the address of a packed copy of the kernel's `number`th buffer, or 0 for none.

    The copy has `nbytes`, and equal `layout`s give equal copies. With no `nbytes` none would pay.
    """

    number: int
    layout: tuple[int, ...]
    nbytes: int


@dataclass(frozen=True, slots=True)
class PackingArgument:
    """1 in a launch that only fills the `PackedArgument`, and touches no other buffer. Else 0."""


Argument: TypeAlias = (SizeArgument | BufferArgument | ScalarArgument | SymbolArgument) | (
    PackedArgument | PackingArgument
)


class Routine(NamedTuple):
    """A scheduled kernel: `body` runs once for each of `tasks`, in any order or all at once.

    Attributes:
        emitter: The name of the emitter, as `explain` shows it.
        threads: On a GPU, the size of a block.
        shared: The dtype and length of each array in a block's shared memory.
        layout: How threads divide the work, in words, for a comment in the source.
        private: The dtype and length of each array that every thread has, on any device.
        resident: On a GPU, how many blocks a unit should have registers for, or 0 for no advice.
        reread_bytes: What it moves through memory beyond its kernel's footprint, for `explain`.
    """

    body: Body
    arguments: tuple[Argument, ...]
    tasks: int
    emitter: str
    threads: int = 1
    shared: tuple[tuple[DType, int], ...] = ()
    layout: str = ""
    private: tuple[tuple[DType, int], ...] = ()
    resident: int = 0
    reread_bytes: int = 0

    def __str__(self) -> str:
        return "\n".join(_lines(self.body))

    def code(self) -> Code:
        """All that its text may depend on."""
        kinds = [
            (type(x), getattr(x, "number", getattr(x, "symbol", None))) for x in self.arguments
        ]
        return Code(
            self.body, (self._replace(body=(), arguments=(), tasks=0, reread_bytes=0), *kinds)
        )


@dataclass(frozen=True, slots=True)
class Code:
    """A routine without its sizes, as a key. Its body is only compared, since hashing is slow."""

    body: Body = field(hash=False)
    rest: tuple[object, ...]


def c_bytes(text: str) -> bytes:
    """`text` as a C string can hold it."""
    return text.replace("\0", "\\0").encode(errors="backslashreplace")


def _lines(body: Body) -> Iterator[str]:
    def typed(register: Register) -> str:
        return f"{register}: {register.dtype}{f' x {register.lanes}' if register.lanes > 1 else ''}"

    for statement in body:
        match statement:
            case Let(target, operation, operands, order):
                yield f"{typed(target)} = {operation}({', '.join(map(str, operands + order))})"
            case Load(target, access):
                yield f"{typed(target)} = {access}"
            case Store(access, value, non_temporal):
                yield f"{'non-temporal ' * non_temporal}{access} = {value}"
            case Atomic(operation, access, value):
                yield f"atomic {operation} {access}, {value}"
            case AsyncCopy(to, source, _, valid):
                yield f"async {to} = {source} if {valid}"
            case AsyncCommit():
                yield "commit copies"
            case AsyncWait(pending):
                yield f"wait for all copies but {pending}"
            case LoadFragments(target, access, transposed):
                yield f"{typed(target)} = {'transposed ' * transposed}fragments {access}"
            case WarpBarrier():
                yield "warp barrier"
            case Prefetch(access):
                yield f"prefetch {access}"
            case Assign(target, value):
                yield f"{typed(target)} := {value}"
            case For(index, start, stop, step):
                yield f"for {index} in range({start}, {stop}, {step}):"
            case If(condition):
                yield f"if {condition}:"
            case Repeat(condition):
                yield f"repeat while {condition}:"
            case Extern(target, symbol, _, _, operands):
                yield f"{typed(target)} = extern {symbol}({', '.join(map(str, operands))})"
            case Call(subroutine, arrays):
                yield f"{subroutine.name}({', '.join(f'private{x.number}' for x in arrays)})"
            case Print(items):
                yield f"print{items}"
            case Barrier():
                yield "barrier"
            case Poll():
                yield "poll"
        if isinstance(statement, For | If | Repeat):
            yield from ("  " + line for line in _lines(statement.body))
