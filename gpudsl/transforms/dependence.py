"""Dependence analysis: which inputs of a graph each of its values depends on.

A set of inputs is a bit mask. The analysis runs for two kinds of dependence: of a value at all,
which tells `vmap` what is batched, and of its derivative, which tells `grad` what is active.
"""

from collections.abc import Iterable, Sequence
from functools import reduce
from operator import or_
from typing import NamedTuple
from weakref import WeakKeyDictionary

from gpudsl.base.dtypes import is_complex, is_inexact
from gpudsl.graph.graph import Graph, Step, bodies_of, may_fail
from gpudsl.graph.node import Node
from gpudsl.graph.primitives import Branch, CheckIndex, Control, Input, Loop, Map, Result, Run
from gpudsl.transforms.ops.markers import Anchor, Checkpoint, Layer

PIECEWISE_CONSTANT = frozenset({"floor", "ceil", "trunc", "round", "sign", "floor_divide"})


class Dependence(NamedTuple):
    """That of one graph, or of one step on its operands.

    Attributes:
        outputs: What each output depends on.
        failure: What decides whether it fails and how, or None if it cannot.
    """

    outputs: Sequence[int]
    failure: int | None = None


_FOUND: tuple[WeakKeyDictionary[Graph, Dependence], ...] = WeakKeyDictionary(), WeakKeyDictionary()


def mask_of(flags: Iterable[object]) -> int:
    """The set of the positions at which `flags` are true."""
    return sum(1 << k for k, flag in enumerate(flags) if flag)


def members(mask: int) -> list[int]:
    """The numbers in a set, ascending."""
    return [k for k in range(mask.bit_length()) if mask >> k & 1]


def through(mask: int, sets: Sequence[int]) -> int:
    """The union of those `sets` whose numbers are in `mask`."""
    return reduce(or_, (sets[k] for k in members(mask)), 0)


def dependence(graph: Graph, *, differential: bool) -> Dependence:
    """What the outputs of `graph`, or else their derivatives, depend on."""
    if (found := _FOUND[differential].get(graph)) is not None:
        return found
    values: list[Sequence[int]] = []
    failure: int | None = None
    for step in graph.steps:
        if isinstance(step.op, Input):
            values.append([(is_inexact(step.dtype) or not differential) << step.op.index])
        elif isinstance(step.op, Result):
            values.append([values[step.operands[0]][step.op.index]])
        else:
            operands = [values[x][0] for x in step.operands]
            results, fails = of_step(step, differential=differential)
            values.append([through(mask, operands) for mask in results])
            failure = failure if fails is None else (failure or 0) | through(fails, operands)
    found = Dependence([values[output][0] for output in graph.outputs], failure)
    return _FOUND[differential].setdefault(graph, found)


def of_step(step: Step, *, differential: bool) -> Dependence:
    """Which of its operands each result of a step depends on."""
    op, every = step.op, (1 << len(step.operands)) - 1
    if bodies := bodies_of(op):
        inner = [dependence(body, differential=differential) for body in bodies]
        failures = [x.failure for x in inner if x.failure is not None]
        failure = reduce(or_, failures) if failures else None
        results = [reduce(or_, sets) for sets in zip(*(x.outputs for x in inner), strict=True)]
        if isinstance(op, Loop):
            reach = carried(results, len(step.operands))
            results = reach[: len(results)]
            failure = None if failure is None else through(failure | 1, reach)
        elif isinstance(op, Branch):
            failure = None if failure is None else failure | 1
        elif not isinstance(op, Checkpoint):  # Its rule may use any operand.
            kinds = (is_inexact(dtype) or not differential for _, dtype in bodies[0].output_types)
            results = [every * kind for kind in kinds]
        if isinstance(op, Control) and not differential:
            flag = results[0] if isinstance(op, Loop) else 1
            results = [mask | flag for mask in results]
        return Dependence(results, failure)
    if isinstance(op, Run):
        results = [
            every * (is_inexact(x) or not differential) for x in op.program.functions[0].results
        ]
        return Dependence(results, every if op.program.reasons else None)
    if differential and not _has_derivative(step):
        return Dependence([0])
    return Dependence(
        [1 if isinstance(op, Anchor) else every], 1 if isinstance(op, CheckIndex) else None
    )


def can_fail(x: Node) -> bool:
    """Whether a node makes a check, itself or in a body."""
    if not may_fail(x.op):
        return False
    step = Step(x.op, tuple(range(len(x.operands))), x.shape, x.dtype)  # type: ignore[arg-type]
    return of_step(step, differential=False).failure is not None


def _has_derivative(step: Step) -> bool:
    op = step.op
    is_flat = isinstance(op, Map) and op.name in PIECEWISE_CONSTANT and not is_complex(step.dtype)
    return is_inexact(step.dtype) and not is_flat and not (isinstance(op, Layer) and not op.tangent)


def carried(outputs: Sequence[int], inputs: int) -> list[int]:
    """What each input of a loop's body depends on in any pass. Output k becomes input k."""
    reach = [1 << k for k in range(inputs)]
    while True:
        before = list(reach)
        for k, mask in enumerate(outputs):
            reach[k] |= through(mask, reach)
        if reach == before:
            return reach


def useful_results(graph: Graph, wanted: int) -> list[int]:
    """For each step, the set of its results whose derivatives the `wanted` outputs depend on."""
    useful = [0] * len(graph.steps)
    for k in members(wanted):
        useful[graph.outputs[k]] = 1
    for position in reversed(range(len(useful))):
        if not useful[position]:
            continue
        step = graph.steps[position]
        if isinstance(step.op, Result):
            useful[step.operands[0]] |= is_inexact(step.dtype) << step.op.index
            continue
        operands = through(useful[position], of_step(step, differential=True).outputs)
        useful[position] *= bool(operands)
        for k in members(operands):
            useful[step.operands[k]] = 1
    return useful
