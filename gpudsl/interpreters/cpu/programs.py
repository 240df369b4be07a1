"""Runs a scalar program in NumPy, each statement at once for all the elements that reach it."""

import math
from collections import defaultdict
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gpudsl.base.cancellation import checkpoint
from gpudsl.base.casting import Array, cast
from gpudsl.base.dtypes import F64, I64, is_float
from gpudsl.base.errors import GPUError, KernelFailed
from gpudsl.graph import scalar_ir as s
from gpudsl.graph.graph import Shape
from gpudsl.graph.primitives import Map
from gpudsl.interpreters.cpu.scalars import Settings, apply

_NONE = np.empty(0, I64)


class _Call(NamedTuple):
    """A call of a scalar function, for the elements at the flat positions `elements`."""

    function: int
    arguments: list[Array]
    elements: Array
    depth: int


# Yields the calls that it needs and is sent their results, so that Python's stack stays shallow.
_Work: TypeAlias = Generator[_Call, list[Array], Array]


def run(
    program: s.Program, operands: Sequence[Array], shape: Shape, settings: Settings
) -> list[Array]:
    """The results for each element of `shape`. The failure of the lowest position is raised."""
    count, size = len(program.functions[0].parameters), math.prod(shape)
    shared = _Shared(program, operands[count:], size, settings)
    arguments = [np.broadcast_to(x, shape).reshape(size) for x in operands[:count]]
    stack = [shared.call(_Call(0, arguments, np.arange(size), 0))]
    results: Any = None
    while stack:
        try:
            stack.append(shared.call(stack[-1].send(results)))
            results = None
        except StopIteration as end:
            results = end.value
            stack.pop()
    if shared.failure is not None:
        raise shared.failure[1]
    return [result.reshape(shape) for result in results]


class _Shared:
    """The state that all calls of a run share."""

    def __init__(
        self, program: s.Program, tables: Sequence[Array], size: int, settings: Settings
    ) -> None:
        self.program, self.tables, self.size, self.settings = program, tables, size, settings
        self.locals: dict[s.Local, Array] = {}
        self.failed = np.zeros(size, bool)
        self.failure: tuple[int, GPUError] | None = None

    def local(self, array: s.Local) -> Array:
        if array not in self.locals:
            self.locals[array] = np.zeros((self.size, array.size), array.dtype)
        return self.locals[array]

    def fail(self, elements: Array, reason: s.Reason, indices: Array) -> None:
        self.failed[elements] = True
        first = elements.argmin()
        if self.failure is None or elements[first] < self.failure[0]:
            error = reason.error(int(indices[first]), [table.shape for table in self.tables])
            self.failure = int(elements[first]), error

    def call(self, call: _Call) -> Generator[_Call, list[Array], list[Array]]:
        frame = _Frame(self, call)
        waiting = {call.function: [(np.arange(len(call.elements)), call.arguments)]}
        while waiting:  # Tail calls come back here.
            number = next(iter(waiting))
            lanes, arguments = zip(*waiting.pop(number), strict=True)
            function, active = self.program.functions[number], np.concatenate(lanes)
            frame.function, frame.waiting = number, waiting
            for parameter, *parts in zip(function.parameters, *arguments, strict=True):
                frame.set(parameter, active, np.concatenate(parts))
            yield from frame.body(function.body, active)
        return frame.results


class _Frame:
    """One call's variables, as vectors. `active` indexes the lanes that are at a statement."""

    def __init__(self, shared: _Shared, call: _Call) -> None:
        self.shared, self.call, self.function = shared, call, call.function
        self.variables: dict[s.Variable, Array] = {}
        self.exits: dict[int, list[Array]] = defaultdict(list)
        self.waiting: dict[int, list[tuple[Array, list[Array]]]] = {}
        dtypes = shared.program.functions[call.function].results
        self.results = [np.zeros(len(call.elements), dtype) for dtype in dtypes]

    def get(self, operand: s.Operand, active: Array) -> Array:
        if isinstance(operand, s.Literal):
            return np.full(len(active), operand.value, operand.dtype)
        return self.variables[operand][active]

    def set(self, target: s.Variable, active: Array, value: Any) -> None:
        if target not in self.variables:
            self.variables[target] = np.zeros(len(self.call.elements), target.dtype)
        self.variables[target][active] = cast(np.asarray(value), target.dtype)

    def body(self, body: s.Body, active: Array) -> _Work:
        """Runs `body`, and gives the lanes that reach its end."""
        checkpoint()
        for statement in body:
            if not len(active):
                break
            match statement:
                case s.If(condition, then, otherwise):
                    holds = self.get(condition, active)
                    first = yield from self.body(then, active[holds])
                    second = yield from self.body(otherwise, active[~holds])
                    active = np.concatenate([first, second])
                case s.Block(label, inner):
                    last = yield from self.body(inner, active)
                    active = np.concatenate([last, *self.exits.pop(label, ())])
                case s.Loop(inner):
                    while len(active):
                        active = yield from self.body(inner, active)
                case s.Invoke():
                    active = yield from self.invoke(statement, active)
                case s.Exit() | s.Return() | s.TailCall() | s.Fail():
                    self.leave(statement, active)
                    active = _NONE
                case _:
                    self.execute(statement, active)
        return active

    def invoke(self, call: s.Invoke, active: Array) -> _Work:
        cycle, elements = self.shared.program.cycles[self.function], self.call.elements[active]
        depth = 0
        if call.function in cycle:  # A tail call may have left the cycle that has been counted.
            depth = 1 + (self.call.depth if self.call.function in cycle else 0)
        if depth > s.MAX_DEPTH:
            self.shared.fail(elements, call.reason, elements)
            return _NONE
        arguments = [self.get(operand, active) for operand in call.operands]
        results = yield _Call(call.function, arguments, elements, depth)
        for target, result in zip(call.targets, results, strict=True):
            self.set(target, active, result)
        return active[~self.shared.failed[elements]]

    def leave(self, statement: s.Statement, active: Array) -> None:
        match statement:
            case s.Exit(label):
                self.exits[label].append(active)
            case s.Return(values):
                for result, value in zip(self.results, values, strict=True):
                    result[active] = self.get(value, active)
            case s.TailCall(function, operands):
                arguments = [self.get(operand, active) for operand in operands]
                self.waiting.setdefault(function, []).append((active, arguments))
            case s.Fail(reason, index):
                indices = active if index is None else self.get(index, active)
                self.shared.fail(self.call.elements[active], reason, indices)

    def execute(self, statement: s.Statement, active: Array) -> None:
        shared = self.shared
        match statement:
            case s.Let(target, name, operands):
                xs = [self.get(x, active) for x in operands]
                value = np.asarray(apply(name, *xs))
                self.set(target, active, shared.settings.adjust(Map(name), xs, value, target.dtype))
            case s.Length(target, table, axis):
                self.set(target, active, shared.tables[table.number].shape[axis])
            case s.Load(target, s.Table(number), position):
                self.set(target, active, shared.tables[number].flat[self.get(position, active)])
            case s.Load(target, s.Local() as array, position):
                place = self.call.elements[active], self.get(position, active)
                self.set(target, active, shared.local(array)[place])
            case s.Store(array, position, value):
                place = self.call.elements[active], self.get(position, active)
                shared.local(array)[place] = self.get(value, active)
            case s.Extern(target, function, operands):
                columns = [self.get(operand, active) for operand in operands]
                rows = zip(*columns, strict=True) if columns else [()] * len(active)
                self.set(target, active, _call_reference(function, list(rows), target))
            case s.Print(parts) if shared.settings.debug:
                for lane in np.sort(active)[:, None]:
                    texts = (x if isinstance(x, str) else _text(self.get(x, lane)) for x in parts)
                    print("".join(texts), flush=True)


def _call_reference(function: s.Foreign, rows: list[Any], target: s.Variable) -> Array:
    try:
        results = [function.reference(*row) for row in rows]
        return np.array(results, F64 if is_float(target.dtype) else target.dtype)
    except Exception as error:
        what = f"{type(error).__name__}: {error}"
        raise KernelFailed(f"the Python reference of {function.symbol} raised {what}") from None


def _text(x: Array) -> str:
    return f"{float(x[0]):.{17 if x.dtype == F64 else 9}g}" if is_float(x.dtype) else str(int(x[0]))
