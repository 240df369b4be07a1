"""Rewrites a graph so that it reports a failure in an extra output, where it would have raised.

Kernels cannot raise, so a *fault* is threaded through the graph as two int64 scalars: the number
of the first step that failed, or 0, and the index at fault. Work goes on after a fault, safely,
since gathers clamp and scatters skip. Only what might never end, or be seen, is stopped: loops,
and scalar programs that loop, print or call C.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from gpudsl.base.dtypes import BOOL, I32, I64, U64
from gpudsl.base.errors import GPUError, KernelFailed, out_of_range
from gpudsl.graph import node
from gpudsl.graph import scalar_ir as s
from gpudsl.graph.freeze import define
from gpudsl.graph.graph import Graph, Path, Step
from gpudsl.graph.node import Node, apply
from gpudsl.graph.primitives import (
    Branch,
    Call,
    CheckIndex,
    Constant,
    Control,
    Input,
    Loop,
    Result,
    Run,
)

# Given a `Call` in its graph: a function of its result and operands that says if it is wrong.
Test: TypeAlias = Callable[[Graph, Step], Graph | None]
_Fault: TypeAlias = Sequence[int]

_SITE = 1 << 32  # A step's number is a multiple of this. A scalar program adds that of its reason.


def with_fault(
    graph: Graph, test: Test = lambda graph, step: None
) -> tuple[Graph, dict[Path, Path] | None]:
    """`graph` with no `CheckIndex`. If it can fail, it has one more output: two int64.

    With it comes the step of `graph` that each new one stands for, or None if nothing has changed.
    """
    if not _can_fail(graph, test):
        return graph, None
    writer = _Writer(test, itertools.count(_SITE, _SITE))
    zero = writer.add(Step(Constant(bytes(8)), (), (), I64))
    outputs, fault = writer.copy(graph, (zero, zero))
    outputs += writer.use(lambda *xs: [node.concatenate(_each_as_one(xs), 0)], *fault)
    return Graph(tuple(writer.steps), tuple(outputs)), writer.origins


def failure(graph: Graph, number: int, index: int) -> GPUError:
    """What a fault means, in the graph as it was before this or any pass that keeps its order."""
    site, reason = divmod(number, _SITE)
    path, (op, operands, shape, dtype), within = list(_sites(graph))[site - 1]
    error: GPUError
    if isinstance(op, CheckIndex):
        is_unsigned = within.steps[operands[0]].dtype == U64
        error = out_of_range(index % 2**64 if is_unsigned else index, op.axis, op.length)
    elif isinstance(op, Run):
        tables = operands[len(op.program.functions[0].parameters) :]
        error = op.program.reasons[reason - 1].error(index, [within.steps[k].shape for k in tables])
    else:
        assert isinstance(op, Call)
        error = KernelFailed(
            f"cross_check: the specialist for {op.name} with result {dtype}{list(shape)} "
            "disagrees with the general emitter"
        )
    return error.at_step(*path)


def _sites(graph: Graph) -> Iterator[tuple[Path, Step, Graph]]:
    """The steps that have a number."""
    return (each for each in graph.nested() if isinstance(each[1].op, CheckIndex | Run | Call))


def _can_fail(graph: Graph, test: Test) -> bool:
    return any(
        step.op.program.reasons
        if isinstance(step.op, Run)
        else isinstance(step.op, CheckIndex) or test(within, step)
        for _, step, within in _sites(graph)
    )


def _each_as_one(xs: Sequence[Node]) -> list[Node]:
    return [node.reshape(x, (1,)) for x in xs]


def _is_bad(indices: Node, check: CheckIndex) -> Node:
    if indices.dtype == U64:
        return apply("less_equal", check.length, indices)
    wide = node.cast(indices, I64)
    return apply(
        "bitwise_or", apply("less", wide, check.least), apply("less_equal", check.length, wide)
    )


def _wrapped(indices: Node, check: CheckIndex) -> Node:
    wide = node.cast(indices, I64)
    if indices.dtype.kind == "u" or not check.wraps:
        return wide
    return apply("where", apply("less", wide, 0), apply("add", wide, check.length), wide)


def _first_suspect(indices: Node, check: CheckIndex) -> Node:
    """The first index that is out of range, or else the first of all."""
    flat = node.reshape(indices, (math.prod(indices.shape),))
    if flat.shape != (1,):
        flat = node.gather(flat, node.reduce("argmax", _is_bad(flat, check), (0,)), 0)
    return node.reshape(flat, ())


def _noted(old: Sequence[Node], failed: Node, number: Node | int, index: Node | int) -> list[Node]:
    is_first = apply("bitwise_and", failed, apply("equal", old[0], 0))
    return [apply("where", is_first, *pair) for pair in zip((number, index), old, strict=True)]


class _Writer:
    def __init__(self, test: Test, numbers: Iterator[int]) -> None:
        self.test, self.numbers = test, numbers
        self.steps: list[Step] = []
        self.origins: dict[Path, Path] = {}

    def add(self, step: Step) -> int:
        self.steps.append(step)
        return len(self.steps) - 1

    def splice(self, graph: Graph, operands: Sequence[int]) -> list[int]:
        new: list[int] = []
        for step in graph.steps:
            if isinstance(step.op, Input):
                new.append(operands[step.op.index])
            else:
                new.append(self.add(step._replace(operands=tuple(new[k] for k in step.operands))))
        return [new[at] for at in graph.outputs]

    def use(self, f: Callable[..., Sequence[Node]], *operands: int) -> list[int]:
        return self.splice(define(f, *(self.steps[each] for each in operands)), operands)

    def copy(
        self, graph: Graph, fault: _Fault, room: int | None = None
    ) -> tuple[list[int], _Fault]:
        """The outputs of `graph`, and the fault after it. Inputs from `room` on move up by two."""
        new: list[int] = []
        for at, old in enumerate(graph.steps):
            first = len(self.steps)
            step = old._replace(operands=tuple(new[each] for each in old.operands))
            match step.op:
                case Input(index) if room is not None and index >= room:
                    made = self.add(step._replace(op=Input(index + 2)))
                case CheckIndex():
                    made, fault = self.check_index(step, step.op, fault)
                case Call():
                    made, fault = self.call(step, self.test(graph, old), fault)
                case Run():
                    made, fault = self.run(step, step.op, fault)
                case Loop() | Branch():
                    made, fault = self.control(at, step, step.op, fault)
                case _:
                    made = self.add(step)
            new.append(made)
            self.origins |= {(each,): (at,) for each in range(first, len(self.steps))}
        return [new[at] for at in graph.outputs], fault

    def check_index(self, step: Step, check: CheckIndex, fault: _Fault) -> tuple[int, _Fault]:
        number = next(self.numbers)

        def checked(indices: Node, *old: Node) -> list[Node]:
            if 0 in indices.shape:
                return [_wrapped(indices, check), *old]
            suspect = _first_suspect(indices, check)
            new = _noted(old, _is_bad(suspect, check), number, node.cast(suspect, I64))
            return [_wrapped(indices, check), *new]

        made, *after = self.use(checked, *step.operands, *fault)
        return made, after

    def call(self, step: Step, test: Graph | None, fault: _Fault) -> tuple[int, _Fault]:
        number, made = next(self.numbers), self.add(step)
        if test is None:
            return made, fault
        wrong = self.splice(test, (made, *step.operands))
        return made, self.use(lambda failed, *old: _noted(old, failed, number, 0), *wrong, *fault)

    def run(self, step: Step, op: Run, fault: _Fault) -> tuple[int, _Fault]:
        """Once flattened, a program that can fail has two more values: a reason and an index."""
        is_exposed = any(isinstance(x, s.Extern | s.Print) for x in op.program.statements())
        if (op.program.may_go_on or is_exposed) and not isinstance(
            self.steps[fault[0]].op, Constant
        ):
            fine = self.use(lambda number: [apply("equal", number, 0)], fault[0])
            step = step._replace(op=Run(op.program, guarded=True), operands=(*fine, *step.operands))
        number, made = next(self.numbers), self.add(step)
        if not op.program.reasons or 0 in step.shape:
            return made, fault
        first = len(op.program.functions[0].results)
        reasons = self.add(Step(Result(first), (made,), step.shape, I32))
        indices = self.add(Step(Result(first + 1), (made,), step.shape, I64))

        def checked(reasons: Node, indices: Node, *old: Node) -> list[Node]:
            reasons, indices = (node.reshape(x, (math.prod(x.shape),)) for x in (reasons, indices))
            at = node.reshape(node.reduce("argmax", apply("less", 0, reasons), (0,)), ())
            reason = node.cast(node.gather(reasons, at, 0), I64)
            index = node.gather(indices, at, 0) if any(x.bounds for x in op.program.reasons) else 0
            return _noted(old, apply("less", 0, reason), apply("add", reason, number), index)

        return made, self.use(checked, reasons, indices, *fault)

    def control(self, at: int, step: Step, op: Control, fault: _Fault) -> tuple[int, _Fault]:
        """The fault becomes two more operands, and two more values."""
        operands, values = list(step.operands), len(op.bodies[0].outputs)
        room, bodies = values if isinstance(op, Loop) else len(operands), []
        writers = [_Writer(self.test, self.numbers) for _ in op.bodies]
        for body, inner in zip(op.bodies, writers, strict=True):
            given = [inner.add(Step(Input(room + k), (), (), I64)) for k in range(2)]
            outputs, after = inner.copy(body, given, room)
            if isinstance(op, Loop):
                outputs[0] = inner.unless_failed(outputs[0], after)
            bodies.append(Graph(tuple(inner.steps), (*outputs, *after)))
        if isinstance(op, Loop):
            operands[0] = self.unless_failed(operands[0], fault)
        operands[room:room] = fault
        new = Loop(bodies[0], op.trips) if isinstance(op, Loop) else Branch(tuple(bodies))
        made = self.add(Step(new, tuple(operands), (), BOOL))
        for k, inner in enumerate(writers):
            self.origins |= {(made, k, *x): (at, k, *old) for x, old in inner.origins.items()}
        return made, [self.add(Step(Result(values + k), (made,), (), I64)) for k in range(2)]

    def unless_failed(self, flag: int, fault: _Fault) -> int:
        def both(flag: Node, number: Node) -> list[Node]:
            return [apply("bitwise_and", flag, apply("equal", number, 0))]

        return self.use(both, flag, fault[0])[0]
