"""The scalar IR: what a `@kernel` function does for one element, as structured statements.

Types are exact and every conversion is written out. A variable belongs to one call of its function,
and is set before it is read. Equal programs compute the same, so a program is a cache key.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gpudsl.base.dtypes import DType
from gpudsl.base.errors import GPUError, device_fault

# The deepest recursion. Tail calls do not count.
MAX_DEPTH = 256


@dataclass(frozen=True, slots=True)
class Variable:
    """A mutable scalar. `number` is unique within its function."""

    number: int
    dtype: DType

    def __str__(self) -> str:
        return f"v{self.number}"


@dataclass(frozen=True, slots=True)
class Literal:
    """A number, kept as bits."""

    bits: bytes
    dtype: DType

    @staticmethod
    def of(value: float, dtype: DType) -> Literal:
        """A number that `dtype` can hold."""
        return Literal(np.array(value, dtype).tobytes(), dtype)

    @property
    def value(self) -> np.generic:
        """The number that the bits encode."""
        return np.frombuffer(self.bits, self.dtype)[0]  # type: ignore[no-any-return]

    def __str__(self) -> str:
        return f"{self.dtype}({self.value})"


Operand: TypeAlias = Variable | Literal


@dataclass(frozen=True, slots=True)
class Table:
    """The program's `number`th tensor argument, which it indexes in row-major order."""

    number: int


@dataclass(frozen=True, slots=True)
class Local:
    """An array that each element has for itself, and that all functions share by its `number`.

    It is written before it is read.
    """

    number: int
    dtype: DType
    size: int


@dataclass(frozen=True, slots=True)
class Foreign:
    """A pure C function.

    Attributes:
        library: The path of the shared library that has it, or None for the C library.
        cuda: Its definition as a `__device__` function, or None if CUDA has it built in.
        reference: What it means, as a function of NumPy scalars.
    """

    symbol: str
    library: str | None
    cuda: str | None
    reference: Callable[..., Any] = field(repr=False)


@dataclass(frozen=True, slots=True)
class Let:
    """An operation from the table of scalar operations. A `cast` to the same type is a copy."""

    target: Variable
    name: str
    operands: tuple[Operand, ...]


@dataclass(frozen=True, slots=True)
class Length:
    """The length of an axis of a table, as an int64."""

    target: Variable
    table: Table
    axis: int


@dataclass(frozen=True, slots=True)
class Load:
    """Reads the element at an int64 position, which is in range."""

    target: Variable
    array: Table | Local
    position: Operand


@dataclass(frozen=True, slots=True)
class Store:
    """Writes the element at an int64 position, which is in range."""

    array: Local
    position: Operand
    value: Operand


@dataclass(frozen=True, slots=True)
class Extern:
    """Calls a C function whose signature is the types of the operands and the target."""

    target: Variable
    function: Foreign
    operands: tuple[Operand, ...]


@dataclass(frozen=True, slots=True)
class Print:
    """Under `debug`, prints the pieces with nothing between them, and then a newline.

    A bool prints as 0 or 1, and a float as C's `%.17g` or, if it is narrower, `%.9g` does.
    """

    pieces: tuple[str | Operand, ...]


@dataclass(frozen=True, slots=True)
class If:
    """`condition` is a bool."""

    condition: Operand
    then: Body
    otherwise: Body = ()


@dataclass(frozen=True, slots=True)
class Block:
    """Runs `body` once. No other block of the function has this `label`."""

    label: int
    body: Body


@dataclass(frozen=True, slots=True)
class Exit:
    """Jumps to the end of the enclosing block with this label."""

    label: int


@dataclass(frozen=True, slots=True)
class Loop:
    """Runs `body` again and again, until a statement leaves it."""

    body: Body


@dataclass(frozen=True, slots=True)
class Invoke:
    """Calls the program's `function`th function. It fails for `reason` if that goes too deep."""

    targets: tuple[Variable, ...]
    function: int
    operands: tuple[Operand, ...]
    reason: Reason


@dataclass(frozen=True, slots=True)
class TailCall:
    """Returns what another function returns. The two have the same result types."""

    function: int
    operands: tuple[Operand, ...]


@dataclass(frozen=True, slots=True)
class Return:
    """Ends the function."""

    values: tuple[Operand, ...]


@dataclass(frozen=True, slots=True)
class Fail:
    """Ends this element's work, and fails the whole graph. `index` is an int64."""

    reason: Reason
    index: Operand | None = None


Statement: TypeAlias = (Let | Length | Load | Store | Extern | Print | If | Block | Exit | Loop) | (
    Invoke | TailCall | Return | Fail
)
Body: TypeAlias = tuple[Statement, ...]


class Reason(NamedTuple):
    """Why an element can fail, and the user's line.

    Attributes:
        message: Of a `KernelFailed`.
        bounds: If given, it is a bad index instead: an axis, and its length or the table with it.
            A negative axis marks a failure under `vmap`, which `error` knows how to word.
    """

    where: str
    message: str = ""
    bounds: tuple[int, int | Table] | None = None

    def error(self, index: int, tables: Sequence[tuple[int, ...]]) -> GPUError:
        """The failure, given the shape of each table."""
        return device_fault(self.message, self.bounds_among(tables), index)._detached(self.where)

    def bounds_among(self, tables: Sequence[tuple[int, ...]]) -> tuple[int, int] | None:
        """For a bad index, its axis and the length of that axis, given the shape of each table."""
        if self.bounds is None:
            return None
        axis, length = self.bounds
        return axis, tables[length.number][axis] if isinstance(length, Table) else length


class Function(NamedTuple):
    """No path through `body` reaches its end."""

    name: str
    parameters: tuple[Variable, ...]
    results: tuple[DType, ...]
    body: Body


@dataclass(frozen=True)
class Program:
    """The first function is the one that runs for each element."""

    functions: tuple[Function, ...]

    @cached_property
    def _hash(self) -> int:
        return hash(self.functions)

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[object, ...]:
        return Program, (self.functions,)  # Hashes differ between processes.

    def __repr__(self) -> str:
        return f"Program({self.functions[0].name!r})"

    def __str__(self) -> str:
        lines = []
        for number, (name, parameters, _, body) in enumerate(self.functions):
            lines.append(f"{number}: {name}({', '.join(f'{x}: {x.dtype}' for x in parameters)})")
            lines += spelled(body)
        return "\n".join(lines)

    def for_combinator(self, name: str) -> Program:
        """This program, named as the function of a `reduce` or a `scan`: `add` is `scan(add)`."""
        entry, *others = self.functions
        return Program((entry._replace(name=f"{name}({entry.name})"), *others))

    def retyped(self, dtype: Callable[[DType], DType], value: Callable[[Any], Any]) -> Program:
        """This program with `dtype(old)` for each type, and `value(array)` for each literal."""

        def convert(x: Operand | Local) -> Operand | Local:
            if isinstance(x, Literal):
                return Literal(value(np.asarray(x.value)).tobytes(), dtype(x.dtype))
            return replace(x, dtype=dtype(x.dtype))

        return Program(
            tuple(
                Function(
                    name,
                    substituted(parameters, convert),
                    tuple(map(dtype, results)),
                    substituted(body, convert),
                )
                for name, parameters, results, body in self.functions
            )
        )

    @property
    def combinator(self) -> str | None:
        """The name that `for_combinator` was given. Such a program ought to be associative."""
        name, bracket, _ = self.functions[0].name.partition("(")
        return name if bracket and name in ("reduce", "scan") else None

    @cached_property
    def cycles(self) -> tuple[frozenset[int], ...]:
        """For each function, its strongly connected component of the call graph, if recursive."""
        reach = [
            {x.function for x in walk(each.body) if isinstance(x, Invoke | TailCall)}
            for each in self.functions
        ]
        for through, onward in enumerate(reach):
            for each in reach:
                each.update(onward if through in each else ())
        return tuple(
            frozenset(k for k in each if number in reach[k]) for number, each in enumerate(reach)
        )

    @cached_property
    def recursions(self) -> tuple[Invoke, ...]:
        """The calls that need a stack."""
        return tuple(
            each
            for function, cycle in zip(self.functions, self.cycles, strict=True)
            for each in walk(function.body)
            if isinstance(each, Invoke) and each.function in cycle
        )

    @cached_property
    def reasons(self) -> tuple[Reason, ...]:
        """Each distinct reason for which it can fail."""
        fails = (each for each in self.statements() if isinstance(each, Fail))
        return tuple(
            dict.fromkeys([*(x.reason for x in fails), *(x.reason for x in self.recursions)])
        )

    @cached_property
    def may_go_on(self) -> bool:
        """Whether it has a loop or calls itself, so that it might never end."""
        return any(self.cycles) or any(isinstance(each, Loop) for each in self.statements())

    @cached_property
    def dtypes(self) -> frozenset[DType]:
        """The types that it works in."""
        found: set[DType] = set()
        for function in self.functions:
            substituted((function.parameters, function.body), lambda x: found.add(x.dtype))
        return frozenset(found)

    def statements(self) -> Iterator[Statement]:
        """The statements of all its functions, at every depth."""
        return (each for function in self.functions for each in walk(function.body))


def bodies_of(statement: Statement) -> tuple[Body, ...]:
    """The bodies directly within a statement."""
    if isinstance(statement, If):
        return statement.then, statement.otherwise
    return (statement.body,) if isinstance(statement, Block | Loop) else ()


def walk(body: Body) -> Iterator[Statement]:
    """Each statement, followed by those within it."""
    for statement in body:
        yield statement
        for inner in bodies_of(statement):
            yield from walk(inner)


def substituted(x: Any, f: Callable[[Any], Any]) -> Any:
    """A statement or a body, with `f` applied to each variable, literal and local array."""
    if isinstance(x, Variable | Literal | Local):
        return f(x)
    if isinstance(x, Statement):
        return type(x)(*(substituted(getattr(x, each.name), f) for each in fields(x)))
    return tuple(substituted(each, f) for each in x) if type(x) is tuple else x


def spelled(body: Body) -> Iterator[str]:
    """A body as indented lines."""
    for statement in body:
        match statement:
            case Let(target, name, operands):
                yield f"  {target}: {target.dtype} = {name}({', '.join(map(str, operands))})"
            case If(condition):
                yield f"  if {condition}:"
            case Block(label):
                yield f"  block {label}:"
            case Loop():
                yield "  loop:"
            case _:
                yield f"  {statement}"
        for number, inner in enumerate(bodies_of(statement)):
            yield from ["  else:"] * bool(number and inner)
            yield from ("  " + line for line in spelled(inner))
