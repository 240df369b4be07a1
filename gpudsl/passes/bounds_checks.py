"""Makes failure a value, since device code cannot raise.

    %1 = CheckIndex %0          %1 = where(%0 < 0, %0 + length, %0)
    %2 = Gather %x %1     ->    %2 = Gather %x %1
    return %2                   return %2, fault

The *fault* is two int64 scalars that are threaded through the graph and its bodies: the number of
the first check that failed, or 0, and the offending index. The host turns it into an error through
a table of `FaultSite`s. Work goes on safely after a fault, since gathers clamp and scatters skip.
Only what might never end, or has a visible effect, is stopped: loops, and scalar programs that
loop, print or call C.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from gpudsl.base.dtypes import BOOL, I32, I64, U64
from gpudsl.base.errors import GPUError, device_fault, require
from gpudsl.graph import node
from gpudsl.graph import scalar_ir as s
from gpudsl.graph.graph import Graph, Path, Step, TensorType, bodies_of, may_fail, with_bodies
from gpudsl.graph.node import Node, apply
from gpudsl.graph.primitives import Call, CheckIndex, Control, Input, Loop, LoweredOp, Result, Run
from gpudsl.graph.rewrite import Replacement, Rewriter, Rule, rewrite
from gpudsl.passes.calls import inline_call


@dataclass(frozen=True, slots=True)
class FailIf(LoweredOp):
    """Its first operand. If the second, a lone bool, is true, the graph fails with `message`."""

    message: str

    def result_type(self, operands: Sequence[TensorType]) -> TensorType:
        require(list(operands[1:]) == [((), BOOL)], "its condition must be a lone bool")
        return operands[0]


class FaultSite(NamedTuple):
    """One way in which a graph can fail.

    Attributes:
        path: The step of the user's graph to blame.
        where: The user's line, if the failure is inside a scalar program.
        message: Of a `KernelFailed`.
        bounds: If given, the failure is a bad index instead: its axis, and that axis's length.
        is_unsigned: Whether the index is a uint64.
    """

    path: Path
    where: str | None = None
    message: str = ""
    bounds: tuple[int, int] | None = None
    is_unsigned: bool = False


def failure(sites: Sequence[FaultSite], number: int, index: int) -> GPUError:
    """The error for a fault that is not 0."""
    path, where, message, bounds, is_unsigned = sites[number - 1]
    index = index % 2**64 if is_unsigned else index
    return device_fault(message, bounds, index)._detached(where).at_step(*path)


def with_fault(graph: Graph) -> tuple[Graph, tuple[FaultSite, ...]]:
    """`graph` with no `CheckIndex` or `FailIf`, and the sites that its faults number from 1.

    If it has any site, it has one more output: the fault, as a vector of two.
    """
    if not _has_checks(graph):
        return graph, ()
    sites: list[FaultSite] = []
    scope = _Scope(sites)

    def append_fault(rewriter: Rewriter, outputs: list[int]) -> list[int]:
        def packed(*scalars: Node) -> list[Node]:
            return [node.concatenate([node.reshape(x, (1,)) for x in scalars], 0)]

        return outputs + rewriter.expand(packed, *scope.fault(rewriter))

    return rewrite(graph, scope.rules(), append_fault), tuple(sites)


def _has_checks(graph: Graph) -> bool:
    if not graph.op_types.isdisjoint((CheckIndex, FailIf)):
        return True
    ops = (step.op for _, step, _ in graph.nested(calls=True))
    return Run in graph.op_types and any(isinstance(op, Run) and op.program.reasons for op in ops)


def is_out_of_range(indices: Node, check: CheckIndex) -> Node:
    """Whether each index fails `check`."""
    if indices.dtype == U64:
        return apply("less_equal", check.length, indices)
    wide = node.cast(indices, I64)
    return apply(
        "bitwise_or", apply("less", wide, check.least), apply("less_equal", check.length, wide)
    )


def wrapped(indices: Node, check: CheckIndex) -> Node:
    """The int64 positions that `check` gives for indices that pass it."""
    wide = node.cast(indices, I64)
    if indices.dtype.kind == "u" or not check.wraps:
        return wide
    return apply("where", apply("less", wide, 0), apply("add", wide, check.length), wide)


def first_suspect(indices: Node, check: CheckIndex) -> Node:
    """The first index that is out of range, or else the first of all."""
    flat = node.reshape(indices, (math.prod(indices.shape),))
    if flat.shape != (1,):
        flat = node.gather(flat, node.reduce("argmax", is_out_of_range(flat, check), (0,)), 0)
    return node.reshape(flat, ())


def _recorded(old: Sequence[Node], failed: Node, *new: Node | int) -> list[Node]:
    """The fault `new` if `failed`, unless the fault `old` came first."""
    is_first = apply("bitwise_and", failed, apply("equal", old[0], 0))
    return [apply("where", is_first, *pair) for pair in zip(new, old, strict=True)]


class _Scope:
    """Threads the fault through the graph, or through one body of a loop or a branch.

    A body takes the fault as its inputs `first_input` and the next, and its later inputs move up by
    two. In a loop that is just after the carry, so the fault becomes part of the carry.
    """

    def __init__(self, sites: list[FaultSite], first_input: int | None = None) -> None:
        self.sites, self.first_input = sites, first_input
        self.latest: Sequence[int] = ()  # The fault, once a step of this scope may have set it.
        self.checked: dict[tuple[int, int, bool], int] = {}  # The positions from each check.

    def rules(self) -> list[Rule]:
        return [
            Rule(Input, self.renumber_input),
            Rule(CheckIndex, self.check_index),
            Rule(FailIf, self.fail_if),
            Rule(Run, self.run),
            Rule(Call, self.call),
            Rule(Control, self.control),
        ]

    def fault(self, rewriter: Rewriter) -> Sequence[int]:
        if self.latest:
            return self.latest
        if self.first_input is None:
            return [rewriter.full(0, (), I64)] * 2
        return [rewriter.add(Input(self.first_input + k), (), (), I64) for k in range(2)]

    def unless_failed(self, rewriter: Rewriter, flag: int) -> int:
        def both(flag: Node, number: Node) -> list[Node]:
            return [apply("bitwise_and", flag, apply("equal", number, 0))]

        if not self.latest and self.first_input is None:
            return flag
        return rewriter.expand(both, flag, self.fault(rewriter)[0])[0]

    def plain_bodies(self, rewriter: Rewriter) -> list[Graph]:
        op = rewriter.source.steps[rewriter.position].op
        return [rewriter.body(number, []) for number in range(len(bodies_of(op)))]

    def renumber_input(self, rewriter: Rewriter, step: Step) -> Replacement:
        assert isinstance(step.op, Input)
        if self.first_input is None or step.op.index < self.first_input:
            return None
        return rewriter.keep(step._replace(op=Input(step.op.index + 2)))

    def check_index(self, rewriter: Rewriter, step: Step) -> Replacement:
        check, (operand,) = step.op, step.operands
        assert isinstance(check, CheckIndex)
        key = operand, check.length, check.wraps
        if key in self.checked:  # If these indices are bad, the earlier check has said so.
            return self.checked[key]
        bounds, is_unsigned = (check.axis, check.length), rewriter.steps[operand].dtype == U64
        self.sites.append(FaultSite(min(rewriter.origins), None, "", bounds, is_unsigned))

        def checked(indices: Node, *fault: Node) -> list[Node]:
            if 0 in indices.shape:
                return [wrapped(indices, check), *fault]
            suspect = first_suspect(indices, check)
            failed, index = is_out_of_range(suspect, check), node.cast(suspect, I64)
            return [wrapped(indices, check), *_recorded(fault, failed, len(self.sites), index)]

        positions, *self.latest = rewriter.expand(checked, operand, *self.fault(rewriter))
        self.checked[key] = positions
        return positions

    def fail_if(self, rewriter: Rewriter, step: Step) -> Replacement:
        assert isinstance(step.op, FailIf)
        self.sites.append(FaultSite(min(rewriter.origins), message=step.op.message))

        def checked(failed: Node, *fault: Node) -> list[Node]:
            return _recorded(fault, failed, len(self.sites), 0)

        self.latest = rewriter.expand(checked, step.operands[1], *self.fault(rewriter))
        return step.operands[0]

    def run(self, rewriter: Rewriter, step: Step) -> Replacement:
        """A scalar program that can fail has two more results: a reason's number, and an index."""
        assert isinstance(step.op, Run)
        program, first_site = step.op.program, len(self.sites)
        tables = step.operands[len(program.functions[0].parameters) :]
        has_effects = any(isinstance(x, s.Extern | s.Print) for x in program.statements())
        if (program.may_go_on or has_effects) and (self.latest or self.first_input is not None):
            guard = rewriter.expand(lambda x: [apply("equal", x, 0)], self.fault(rewriter)[0])
            step = step._replace(op=Run(program, guarded=True), operands=(*guard, *step.operands))
        run = rewriter.keep(step)
        for reason in program.reasons:
            bounds = reason.bounds_among([rewriter.steps[table].shape for table in tables])
            self.sites.append(
                FaultSite(min(rewriter.origins), reason.where, reason.message, bounds)
            )
        if not program.reasons or 0 in step.shape:
            return run
        count = len(program.functions[0].results)
        reasons = rewriter.add(Result(count), [run], step.shape, I32)
        indices = rewriter.add(Result(count + 1), [run], step.shape, I64)

        def checked(reasons: Node, indices: Node, *fault: Node) -> list[Node]:
            reasons, indices = (node.reshape(x, (math.prod(x.shape),)) for x in (reasons, indices))
            first = node.reshape(node.reduce("argmax", apply("less", 0, reasons), (0,)), ())
            reason = node.cast(node.gather(reasons, first, 0), I64)
            index = node.gather(indices, first, 0) if any(x.bounds for x in program.reasons) else 0
            return _recorded(
                fault, apply("less", 0, reason), apply("add", reason, first_site), index
            )

        self.latest = rewriter.expand(checked, reasons, indices, *self.fault(rewriter))
        return run

    def call(self, rewriter: Rewriter, step: Step) -> Replacement:
        """A call that may fail is inlined, so that no specialist can skip its checks."""
        assert isinstance(step.op, Call)
        has_checks = may_fail(step.op) or FailIf in step.op.body.op_types
        return inline_call(rewriter, step) if has_checks else rewriter.keep(step)

    def control(self, rewriter: Rewriter, step: Step) -> Replacement:
        """The fault becomes two more operands, and two more results."""
        op, operands = step.op, list(step.operands)
        assert isinstance(op, Control)
        is_loop, count = isinstance(op, Loop), len(op.bodies[0].outputs)
        first_input, bodies = count if is_loop else len(operands), []
        if not any(_has_checks(x) or not x.op_types.isdisjoint((Loop, Run)) for x in op.bodies):
            # Nothing in it can fail, or must stop. It only must not start to loop after a fault.
            operands[0] = self.unless_failed(rewriter, operands[0]) if is_loop else operands[0]
            return rewriter.add(with_bodies(op, self.plain_bodies(rewriter)), operands, (), BOOL)

        def return_fault(scope: _Scope, inner: Rewriter, outputs: list[int]) -> list[int]:
            if is_loop:
                outputs[0] = scope.unless_failed(inner, outputs[0])
            return [*outputs, *scope.fault(inner)]

        for number in range(len(op.bodies)):
            scope = _Scope(self.sites, first_input)
            bodies.append(rewriter.body(number, scope.rules(), partial(return_fault, scope)))
        if is_loop:
            operands[0] = self.unless_failed(rewriter, operands[0])
        operands[first_input:first_input] = self.fault(rewriter)
        control = rewriter.add(with_bodies(op, bodies), operands, (), BOOL)
        self.latest = [rewriter.add(Result(count + k), [control], (), I64) for k in range(2)]
        return control
