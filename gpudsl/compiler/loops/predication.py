"""Lowers a scalar program to loop IR by predication: each lane follows its own path under a mask.

Both arms of a branch run, each under the mask of the lanes that take it, and a loop repeats while
any lane is in it. A GPU thread runs the same code with one lane.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import NamedTuple

import numpy as np

from gpudsl.base.dtypes import BOOL, F32, F64, I64, U16, U64, DType, is_float, is_half
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Accumulator, Builder, Term
from gpudsl.compiler.loops.scalars import Arithmetic
from gpudsl.graph import scalar_ir as s
from gpudsl.graph.scalar_ops import CONSTANT_POWERS
from gpudsl.passes.divergence import cost_of, divergence_of
from gpudsl.passes.kernel_inlining import FlatProgram
from gpudsl.passes.liveness import Live, exit_labels

_WORTH_SKIPPING = 24  # In additions: an arm this costly is skipped when no lane takes it.
_WIDEST_TEST = 32  # In bytes: a wider mask is halved before it is tested for any active lane.


class Table(NamedTuple):
    """A scalar program's tensor argument, with its shape as int64. An empty one has no memory."""

    memory: ir.Memory | None
    shape: Sequence[Term]


def _mask_and(a: Term, b: Term) -> Term:
    return b if a.known or b.known == 0 else a if b.known or a.known == 0 else a & b


def _mask_or(a: Term, b: Term) -> Term:
    return b if a.known == 0 else a if b.known == 0 else a | b


def _as_bool(mask: Term) -> Term:
    return mask if mask.dtype == BOOL else mask < 0


def _any(mask: Term) -> Term:
    while mask.lanes * mask.dtype.itemsize > _WIDEST_TEST:
        mask = operator.or_(*mask.halves())
    return _as_bool(mask).any()


class MaskedRun:
    """Emits `flat` for the `active` lanes, or for all. Only where `may_print` does it print.

    `active` then masks the lanes that are running, and `exits` those that have left for each label.
    A vector's mask is -1 or 0 in integers as wide as the data, because LLVM would pack and unpack a
    vector of bools at each use.
    """

    def __init__(
        self,
        builder: Builder,
        arithmetic: Arithmetic,
        flat: FlatProgram,
        arguments: Sequence[Term],
        tables: Sequence[Table],
        active: Term | None,
        may_print: Term | None,
    ) -> None:
        self.builder, self.arithmetic = builder, arithmetic
        self.divergence, self.tables, self.may_print = divergence_of(flat), tables, may_print
        self.lanes = lanes = max((argument.lanes for argument in arguments), default=1)
        self.values = dict(zip(flat.parameters, arguments, strict=False))
        vectors = frozenset(x for x, term in self.values.items() if term.lanes > 1)
        self.varying = self.divergence.varying(vectors)
        self.mask_dtype = np.dtype(f"i{self.divergence.itemsize}") if lanes > 1 else BOOL
        self.no_lanes = builder.literal(0, self.mask_dtype)
        all_lanes = builder.literal(1, BOOL)
        self.active = self._mask(all_lanes if active is None or lanes == 1 else active)
        self.exits: dict[int, Term] = {}
        self.locals: dict[s.Local, ir.Private] = {}
        self.products: dict[s.Operand, list[Term]] = {}  # A product, and then its factors.
        self._body(flat.body)
        self.results = list(map(self._get, flat.results))

    def _mask(self, condition: Term) -> Term:
        if condition.known is not None:
            return self.builder.literal(-condition.known, self.mask_dtype)
        return condition if self.mask_dtype == BOOL else -condition.convert(self.mask_dtype)

    def _get(self, operand: s.Operand) -> Term:
        if isinstance(operand, s.Variable) and operand in self.values:
            return self.values[operand]
        value = operand.value if isinstance(operand, s.Literal) else np.zeros((), operand.dtype)
        if is_half(operand.dtype):
            return self.builder.literal(int(value.view(U16)), U16).bitcast(operand.dtype)
        return self.builder.literal(value.item(), operand.dtype)

    def _body(self, body: s.Body) -> None:
        for statement in body:
            if self.active.known == 0:
                break
            match statement:
                case s.If():
                    self._branch(statement)
                case s.Block(label, inner):
                    self._block(label, inner)
                case s.Loop(inner):
                    carried = self._carrying(inner, self.divergence.live.before[id(statement)])
                    with carried as (load, store), self.builder.repeat() as again:
                        load()
                        self._body(inner)
                        store()
                        again(_any(self.active))
                    self.active = self.no_lanes
                case s.Exit(label):
                    if label in self.exits:
                        self.exits[label] = _mask_or(self.exits[label], self.active)
                    self.active = self.no_lanes
                case s.Store(array, position, value):
                    self._store(array, self._get(position), self._get(value))
                case s.Print(items):
                    self._print(items)
                case s.Let() | s.Length() | s.Load() | s.Extern():
                    target, new = statement.target, self._value(statement)
                    if id(statement) in self.divergence.masked and target in self.values:
                        new = _as_bool(self.active).select(new, self.values[target])
                    self.values[target] = new

    def _block(self, label: int, body: s.Body) -> None:
        """If no lane can exit to an outer label, the mask after the block is the one before it."""
        before, has_outer_exit = self.active, bool(exit_labels(body) - {label})
        if has_outer_exit:
            self.exits[label] = self.no_lanes
        self._body(body)
        self.active = _mask_or(self.active, self.exits.pop(label)) if has_outer_exit else before

    def _branch(self, statement: s.If) -> None:
        before, condition, ends = self.active, self._mask(self._get(statement.condition)), []
        opposite = ~condition if condition.known is None else condition.like(-(not condition.known))
        for arm, holds in ((statement.then, condition), (statement.otherwise, opposite)):
            self.active = _mask_and(before, holds)
            if cost_of(arm) < _WORTH_SKIPPING or self.active.known is not None:
                self._body(arm)
            else:
                live, taken = self.divergence.live.after[id(statement)], _any(self.active)
                with self._carrying(arm, live) as (_, store), self.builder.when(taken):
                    self._body(arm)
                    store()
            ends.append(self.active)
        self.active = _mask_or(*ends) if exit_labels((statement,)) else before

    @contextmanager
    def _carrying(
        self, body: s.Body, live: Live
    ) -> Iterator[tuple[Callable[[], None], Callable[[], None]]]:
        """Accumulators for all that `body` changes. Gives functions that load and store them."""
        variables = self.divergence.changed_by(body, live)
        labels = sorted(exit_labels(body) & self.exits.keys())

        def current() -> list[Term]:
            return [*map(self._get, variables), self.active, *(self.exits[x] for x in labels)]

        widths = [self.lanes if variable in self.varying else 1 for variable in variables]
        widths += [self.lanes] * (1 + len(labels))
        accumulators = [Accumulator(x.splat(n)) for x, n in zip(current(), widths, strict=True)]

        def load() -> None:
            terms = [accumulator.get() for accumulator in accumulators]
            self.values.update(zip(variables, terms, strict=False))
            self.active, *exits = terms[len(variables) :]
            self.exits.update(zip(labels, exits, strict=True))

        def store() -> None:
            for accumulator, term in zip(accumulators, current(), strict=True):
                accumulator.set(term)

        outside = dict(self.values)
        yield load, store
        self.values = outside
        load()

    def _value(self, statement: s.Let | s.Length | s.Load | s.Extern) -> Term:
        dtype = statement.target.dtype
        match statement:
            case s.Let(_, "cast", (source,)) if source.dtype == dtype:
                return self._get(source)
            case s.Let(_, "pow", (base, s.Literal() as y)) if (
                is_float(dtype) and y.value.item() in CONSTANT_POWERS
            ):
                name = CONSTANT_POWERS[y.value.item()]
                return self.arithmetic.apply(name, [self._get(base)], dtype)
            case s.Let() if self.arithmetic.fast_math and dtype in (F32, F64):
                return self._contracted(statement)
            case s.Let(_, name, operands):
                return self.arithmetic.apply(name, list(map(self._get, operands)), dtype)
            case s.Length(_, table, axis):
                return self.tables[table.number].shape[axis]
            case s.Extern(target, function, operands):
                return self._extern(target, function, list(map(self._get, operands)))
        position = self._get(statement.position)
        if isinstance(statement.array, s.Local):
            access = self._local_access(statement.array, position)
            return self.builder.load(access, dtype, self.lanes)
        memory, shape = self.tables[statement.array.number]
        if memory is None:
            return self._get(s.Literal.of(0, dtype))
        offset = self._clamped(position, reduce(operator.mul, shape, position.like(1)))
        access = self.builder.access(memory, offset)
        return self.builder.load(access, dtype, offset.lanes)

    def _contracted(self, let: s.Let) -> Term:
        """Contracts a sum with a product of this program, and so alike wherever that is emitted."""
        terms = list(map(self._get, let.operands))
        for side, operand in enumerate(let.operands if let.name in ("add", "subtract") else ()):
            if (known := self.products.get(operand)) and known[0] is terms[side]:
                (_, x, y), other = known, terms[1 - side]
                if let.name == "subtract":
                    x, other = (-x, other) if side else (x, -other)
                return x.mad(y, other)
        result = self.arithmetic.apply(let.name, terms, let.target.dtype)
        if let.name == "multiply":
            self.products[let.target] = [result, *terms]
        return result

    def _clamped(self, position: Term, size: Term) -> Term:
        """`position`, clamped below `size`, since inactive lanes may hold anything."""
        last = (size - 1).bitcast(U64)
        return position.bitcast(U64).apply("min", last).convert(self.builder.index)

    def _local_access(self, array: s.Local, position: Term) -> ir.Access:
        """An element of a local array. The lanes' arrays are interleaved."""
        b = self.builder
        if array not in self.locals:
            self.locals[array] = b.private(array.dtype, array.size * self.lanes)
        offset = self._clamped(position, position.like(array.size)) * self.lanes
        if offset.lanes > 1:
            offset += b.ramp(self.lanes, b.index)
        return b.access(self.locals[array], offset)

    def _store(self, array: s.Local, position: Term, value: Term) -> None:
        b, access = self.builder, self._local_access(array, position)
        if self.lanes == 1:
            with b.when(self.active):
                b.store(access, value)
        else:
            old = b.load(access, array.dtype, self.lanes)
            b.store(access, _as_bool(self.active).select(value, old))

    def _scalarised(self, mask: Term, terms: Sequence[Term]) -> Iterator[tuple[int, list[Term]]]:
        """Emits the caller's code once for each lane in `mask`, with that lane's values."""
        for lane in range(self.lanes):
            is_active, *scalars = (x.extract(lane, 1) if x.lanes > 1 else x for x in (mask, *terms))
            with self.builder.when(_as_bool(is_active)):
                yield lane, scalars

    def _extern(self, target: s.Variable, function: s.Foreign, operands: list[Term]) -> Term:
        b, dtype = self.builder, target.dtype
        address = b.argument(function, ir.SymbolArgument(function.library, function.symbol))
        results = Accumulator(b.literal(0, dtype, self.lanes))
        for lane, scalars in self._scalarised(self.active, operands):
            result, arguments = b.register(dtype, 1), tuple(x.operand for x in scalars)
            b.emit(ir.Extern(result.register, function.symbol, function.cuda, address, arguments))
            if self.lanes > 1:
                result = (b.ramp(self.lanes, I64) == lane).select(result, results.get())
            results.set(result)
        return results.get()

    def _print(self, items: Sequence[str | s.Operand]) -> None:
        numbers = [self._printable(self._get(x)) for x in items if not isinstance(x, str)]
        mask = self.active
        if self.may_print is not None:
            mask = _mask_and(mask, self._mask(self.may_print))
        for _, scalars in self._scalarised(mask, numbers):
            operands = (term.operand for term in scalars)
            line = tuple(x if isinstance(x, str) else next(operands) for x in items)
            self.builder.emit(ir.Print(line))

    def _printable(self, x: Term) -> Term:
        """`x` as one of the four types that `Print` takes, with no sign on a NaN."""
        dtype: DType = U64 if x.dtype == U64 else I64
        if is_float(x.dtype):
            dtype = F64 if x.dtype == F64 else F32
        x = self.arithmetic.apply("cast", [x], dtype)
        return (x != x).select(float("nan"), x) if is_float(dtype) else x
