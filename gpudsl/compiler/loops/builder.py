"""Builds loop IR with Python's operators, with common subexpression elimination and hoisting.

A pure operation is emitted once, in the outermost block where its operands exist. Schedules and
math functions can therefore be written naively, and the back end needs no optimisation passes.
"""

from __future__ import annotations

import copy
import itertools
import struct
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from gpudsl.base.dtypes import BOOL, F32, I64, DType, is_float
from gpudsl.compiler.hardware import PastLimitError
from gpudsl.compiler.loops import ir

Number: TypeAlias = "Term | int | float"

_MOST_PRIVATE_BYTES = 256 << 10  # Half of a thread's stack on macOS, and of its memory on CUDA.


def _operator(operation: str, dtype: DType | None = None) -> Callable[[Term, Number], Term]:
    return lambda self, other: self.apply(operation, other, dtype=dtype)


class Term:
    """An IR operand, with the depth of the block that defines it. Its operators emit IR.

    That includes `==` and `!=`, which give terms and not Python's bools.
    """

    __slots__ = ("builder", "depth", "dtype", "lanes", "operand")

    def __init__(self, builder: Builder, operand: ir.Operand, depth: int) -> None:
        self.builder = builder
        self.operand = operand
        self.depth = depth
        self.dtype = operand.dtype
        self.lanes = operand.lanes

    @property
    def known(self) -> int | None:
        """The value of an integer or bool literal, and None for any other term."""
        literal = self.operand
        return literal.bits if type(literal) is ir.Literal and not is_float(self.dtype) else None

    @property
    def register(self) -> ir.Register:
        """The operand, which is not a literal."""
        assert isinstance(self.operand, ir.Register)
        return self.operand

    def like(self, number: Number) -> Term:
        """`number` as a term. A Python number becomes a literal of this term's dtype."""
        return number if isinstance(number, Term) else self.builder.literal(number, self.dtype)

    def apply(self, operation: str, *others: Number, dtype: DType | None = None) -> Term:
        """An operation with this term as its first operand."""
        terms, lanes = [self], self.lanes
        for other in others:
            term = other if isinstance(other, Term) else self.builder.literal(other, self.dtype)
            terms.append(term)
            if term.lanes > lanes:
                lanes = term.lanes
        if lanes > 1:
            terms = [term.splat(lanes) for term in terms]
        return self.builder.let(operation, terms, self.dtype if dtype is None else dtype, lanes)

    def convert(self, dtype: DType) -> Term:
        """The same number in `dtype`, as in C."""
        return self if dtype == self.dtype else self.apply("convert", dtype=dtype)

    def bitcast(self, dtype: DType) -> Term:
        """The same bits in `dtype`."""
        return self if dtype == self.dtype else self.apply("bitcast", dtype=dtype)

    def select(self, if_true: Number, if_false: Number) -> Term:
        """Chooses between two numbers, of which at least one is a term."""
        model = if_true if isinstance(if_true, Term) else if_false
        assert isinstance(model, Term)
        return self.apply("select", model.like(if_true), model.like(if_false), dtype=model.dtype)

    def mad(self, factor: Number, addend: Number) -> Term:
        """`self * factor + addend`, fused if that is faster."""
        return self.apply("mad", factor, addend) if is_float(self.dtype) else self * factor + addend

    def splat(self, lanes: int) -> Term:
        """This term broadcast to `lanes` lanes, unless it has them already."""
        if self.lanes == lanes:
            return self
        if isinstance(self.operand, ir.Literal):
            return Term(self.builder, self.operand._replace(lanes=lanes), 0)
        assert self.lanes == 1
        return self.builder.let("splat", (self,), self.dtype, lanes)

    def any(self) -> Term:
        """Whether any lane of this bool is true."""
        return self if self.lanes == 1 else self.builder.let("any", (self,), BOOL, 1)

    def first(self) -> Term:
        """The number of the first true lane of this vector, or else how many lanes it has."""
        return self.builder.let("first", (self,), I64, 1)

    def halves(self) -> tuple[Term, Term]:
        """The lower and the upper lanes."""
        half = self.lanes // 2
        return self.extract(0, half), self.extract(half, half)

    def extract(self, first: int, lanes: int) -> Term:
        """That many consecutive lanes, from lane `first` on."""
        return self.builder.let("lanes", (self, self.builder.literal(first)), self.dtype, lanes)

    def permute(self, other: Term, order: Iterable[int]) -> Term:
        """A vector shuffle: `order` picks from these lanes, followed by as many of `other`."""
        order, both = tuple(order), (self, other.splat(self.lanes))
        return self.builder.let("permute", both, self.dtype, len(order), order=order)

    __truediv__ = _operator("div")
    __mod__ = _operator("rem")
    __and__ = _operator("and")
    __or__ = _operator("or")
    __xor__ = _operator("xor")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("shr")
    __eq__ = _operator("eq", BOOL)  # type: ignore[assignment]
    __ne__ = _operator("ne", BOOL)  # type: ignore[assignment]
    __lt__ = _operator("lt", BOOL)
    __le__ = _operator("le", BOOL)

    def __add__(self, other: Number) -> Term:
        other = self.like(other)
        return self if other.known == 0 else other if self.known == 0 else self.apply("add", other)

    def __sub__(self, other: Number) -> Term:
        return self if self.like(other).known == 0 else self.apply("sub", other)

    def __rsub__(self, other: float) -> Term:
        return self.like(other) - self

    def __mul__(self, other: Number) -> Term:
        other = self.like(other)
        if self.known == 0 and other.lanes == 1:
            return self
        return self if other.known == 1 else self.apply("mul", other)

    def __neg__(self) -> Term:
        return self.apply("neg") if is_float(self.dtype) else 0 - self

    def __abs__(self) -> Term:
        return self.apply("abs") if is_float(self.dtype) else (self < 0).select(-self, self)

    def __invert__(self) -> Term:
        return self ^ -1

    def __gt__(self, other: Number) -> Term:
        return self.like(other) < self

    def __ge__(self, other: Number) -> Term:
        return self.like(other) <= self


def _literal(value: float, dtype: DType, lanes: int) -> ir.Literal:
    if is_float(dtype):
        bits = int.from_bytes(struct.pack("<f" if dtype == F32 else "<d", value), "little")
    elif dtype == BOOL:
        bits = int(bool(value))
    else:
        bias = 1 << (8 * dtype.itemsize - 1) if dtype.kind == "i" else 0
        bits = (int(value) + bias) % (1 << 8 * dtype.itemsize) - bias
    return ir.Literal(bits, dtype, lanes)


_integer_literal = lru_cache(maxsize=1024)(_literal)  # As keys, 0.0 and -0.0 would be equal.


class _Block(NamedTuple):
    statements: list[ir.Statement]
    expressions: dict[Hashable, ir.Register]  # For common subexpression elimination.
    assigns: dict[ir.Register, None]


def stack(terms: Sequence[Term]) -> Term:
    """Concatenates terms of one length. Their number is a power of two."""
    if len(terms) == 1:
        return terms[0]
    low, high = stack(terms[: len(terms) // 2]), stack(terms[len(terms) // 2 :])
    return low.permute(high, range(2 * low.lanes))


class Accumulator:
    """A mutable register, which carries a value around a loop or out of a branch.

    With `outside_block` it is declared just before the current block, and `initial` is a literal.
    """

    def __init__(self, initial: Term, *, outside_block: bool = False) -> None:
        self._builder = b = initial.builder
        depth = len(b.blocks) - 1 - outside_block
        self._term = b.register(initial.dtype, initial.lanes, depth)
        b.blocks[depth].statements.append(ir.Assign(self._term.register, initial.operand))

    def get(self) -> Term:
        """Its value at the current point."""
        return self._builder.pin(self._term)

    def set(self, value: Number) -> None:
        """Assigns it, and notes that in each block opened since it was declared."""
        target = self._term.register
        operand = self._term.like(value).splat(target.lanes).operand
        self._builder.emit(ir.Assign(target, operand))
        for block in self._builder.blocks[self._term.depth + 1 :]:
            block.assigns[target] = None


class Builder:
    """One routine under construction. Its sizes and positions have the dtype `index`.

    `vector_bytes` is the width of a CPU's vector registers, and None for a GPU.
    """

    def __init__(self, index: DType = I64, vector_bytes: int | None = None) -> None:
        self.index, self.vector_bytes = index, vector_bytes
        self.blocks = [_Block([], {}, {})]
        # For analyses: the operation and operands of each pure register, by its number.
        self.definitions: dict[int, tuple[str, tuple[ir.Operand, ...]]] = {}
        self._numbers = itertools.count()
        self._arguments: dict[Hashable, tuple[int, ir.Argument]] = {}
        self._sizes: dict[Hashable, ir.Register] = {}
        self._scope: Hashable = None
        self._private: list[tuple[DType, int]] = []
        self._keyed: dict[Hashable, ir.Private] = {}

    def scoped(self, scope: Hashable) -> Builder:
        """A builder of the same routine, whose arguments' roles are distinct from all others."""
        inner = copy.copy(self)
        inner._scope = self._scope, scope
        return inner

    def finish(self, tasks: int, emitter: str) -> ir.Routine:
        """The finished routine, to be run as `tasks` tasks."""
        body, private = tuple(self.blocks[0].statements), tuple(self._private)
        return ir.Routine(body, self.arguments(), tasks, emitter, private=private)

    def arguments(self) -> tuple[ir.Argument, ...]:
        """The routine's arguments so far."""
        return tuple(argument for _, argument in self._arguments.values())

    def note_steps(self, position: Term, start: Term, step: Term) -> None:
        """Tells analyses that `position` is `start` plus some multiple of `step`."""
        self.definitions[position.register.number] = "add", (start.operand, step.operand)

    def literal(self, value: float, dtype: DType | None = None, lanes: int = 1) -> Term:
        """A number, by default an index. An integer wraps into range, and a float rounds."""
        make = _integer_literal if type(value) is int else _literal
        return Term(self, make(value, self.index if dtype is None else dtype, lanes), 0)

    def register(self, dtype: DType, lanes: int, depth: int | None = None) -> Term:
        """A new register, of the current block unless `depth` is given."""
        register = ir.Register(next(self._numbers), dtype, lanes)
        return Term(self, register, len(self.blocks) - 1 if depth is None else depth)

    def emit(self, statement: ir.Statement) -> None:
        """Appends to the current block."""
        self.blocks[-1].statements.append(statement)

    def let(
        self,
        operation: str,
        terms: Sequence[Term],
        dtype: DType,
        lanes: int,
        order: tuple[int, ...] = (),
    ) -> Term:
        """A pure operation on exactly these operands, hoisted and shared with an equal one."""
        assert ir.OPERATIONS[operation] == len(terms)
        depth = 0
        operands: tuple[ir.Operand, ...] = ()
        for term in terms:
            operands += (term.operand,)
            if term.depth > depth:
                depth = term.depth
        block, key = self.blocks[depth], (operation, operands, dtype, lanes, order)
        if (register := block.expressions.get(key)) is None:
            register = tuple.__new__(ir.Register, (next(self._numbers), dtype, lanes))
            block.expressions[key] = register
            block.statements.append(ir.Let(register, operation, operands, order))
            self.definitions[register[0]] = operation, operands
        return Term(self, register, depth)

    def pin(self, term: Term) -> Term:
        """A copy of `term` that keeps all that uses it from being hoisted out of this block."""
        copy = self.register(term.dtype, term.lanes)
        self.emit(ir.Let(copy.register, "copy", (term.operand,)))
        self.definitions[copy.register.number] = "copy", (term.operand,)
        return copy

    def wrap(self, operand: ir.Operand) -> Term:
        """`operand` as a term of the current block."""
        return Term(self, operand, len(self.blocks) - 1)

    def ramp(self, lanes: int, dtype: DType) -> Term:
        """The vector 0, 1, 2 and so on."""
        return self.let("ramp", (), dtype, lanes)

    def argument(self, key: Hashable, argument: ir.Argument) -> int:
        """The number of the routine's argument for the role `key`, which is added if it is new.

        Arguments are identified by role and never by value, so that two sizes which happen to be
        equal do not change the code.
        """
        return self._arguments.setdefault((self._scope, key), (len(self._arguments), argument))[0]

    def scalar(self, key: Hashable, argument: ir.Argument, dtype: DType) -> Term:
        """The value of an argument."""
        return self.let("argument", (self.literal(self.argument(key, argument)),), dtype, 1)

    def size(self, key: Hashable, value: int) -> Term:
        """An extent, stride or offset, passed as a run-time argument so that code is shared."""
        if (register := self._sizes.get((self._scope, key))) is None:
            size = self.scalar(key, ir.SizeArgument(value), self.index)
            register = self._sizes[self._scope, key] = size.register
        return Term(self, register, 0)

    def private(self, dtype: DType, size: int, key: Hashable = None) -> ir.Private:
        """A new array for each thread, or with `key` the one that equal requests share."""
        if key is not None:
            if (key := (key, dtype, size)) not in self._keyed:
                self._keyed[key] = self.private(dtype, size)
            return self._keyed[key]
        self._private.append((dtype, size))
        if sum(x.itemsize * length for x, length in self._private) > _MOST_PRIVATE_BYTES:
            raise PastLimitError(
                f"over {_MOST_PRIVATE_BYTES} bytes for its lists and its recursion"
            )
        return ir.Private(len(self._private) - 1)

    def access(
        self, memory: ir.Memory, offset: Term, stride: Term | int = 1, count: Term | None = None
    ) -> ir.Access:
        """The elements from `offset` on, `stride` apart, in the first `count` lanes or in all."""
        step = self.literal(stride) if isinstance(stride, int) else stride
        active = None if count is None else count.operand
        return ir.Access(memory, offset.operand, step.operand, active)

    def store(self, access: ir.Access, value: Term, *, non_temporal: bool = False) -> None:
        """Writes memory, in the current block."""
        self.emit(ir.Store(access, value.operand, non_temporal))

    def load(self, access: ir.Access, dtype: DType, lanes: int) -> Term:
        """Reads memory, in the current block."""
        result = self.register(dtype, lanes)
        self.emit(ir.Load(result.register, access))
        return result

    @contextmanager
    def loop(
        self, start: Term | int, stop: Term | int, step: Term | int = 1, *, entered: bool = False
    ) -> Iterator[Term]:
        """Opens a `For`, and gives its index. `entered` promises at least one iteration."""
        bounds = [self.literal(x) if isinstance(x, int) else x for x in (start, stop, step)]
        first, end, by = (bound.operand for bound in bounds)
        self.blocks.append(_Block([], {}, {}))
        index = self.register(self.index, 1)
        self.note_steps(index, bounds[0], bounds[2])
        yield index
        body, _, assigns = self.blocks.pop()
        self.emit(ir.For(index.register, first, end, by, tuple(body), tuple(assigns), entered))

    @contextmanager
    def when(self, condition: Term) -> Iterator[None]:
        """Opens an `If`."""
        self.blocks.append(_Block([], {}, {}))
        yield
        body, _, assigns = self.blocks.pop()
        self.emit(ir.If(condition.operand, tuple(body), tuple(assigns)))

    @contextmanager
    def repeat(self) -> Iterator[Callable[[Term], None]]:
        """Opens a do-while loop. The body ends by passing its condition to the function given."""
        conditions: list[Term] = []
        self.blocks.append(_Block([], {}, {}))
        yield conditions.append
        body, _, assigns = self.blocks.pop()
        self.emit(ir.Repeat(conditions[0].operand, tuple(body), tuple(assigns)))
