"""Loop-invariant code motion: what a body computes from its captures alone is done before the loop.

                            %2 = exp %1
    Loop %0, x, %1      ->  Loop %0, x, %1, %2
      x * exp(Input(2))       x * Input(3)

Nothing that can fail, print or run for ever is moved, so a loop of no passes still cannot fail.
Nor is a value larger than all of the loop's operands, unless it is stored anyway.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

from gpudsl.base.dtypes import I64
from gpudsl.compiler.lower.facts import behind_reshapes
from gpudsl.compiler.lower.gathers import table_of
from gpudsl.compiler.lower.ops import Counter
from gpudsl.graph import scalar_ir as s
from gpudsl.graph.graph import Graph, Step, is_multi_result, may_fail
from gpudsl.graph.primitives import (
    Assemble,
    Broadcast,
    Call,
    Control,
    Gather,
    Input,
    Loop,
    Map,
    Reduce,
    Run,
    Scan,
    Scatter,
    Sort,
    View,
)
from gpudsl.graph.rewrite import Replacement, Rewriter, Rule, rewrite
from gpudsl.graph.scalar_ops import COSTS
from gpudsl.passes.bounds_checks import FailIf

# In additions. Cheaper work is done again in each pass, since storing it would save no loads.
_LEAST_COST = 5
_NARROWING = 4  # Work that leaves so many times fewer bytes to load is worth storing too.
_COSTLY = Call | Gather | Reduce | Run | Scan | Scatter | Sort
_AFFINE = Map("add"), Map("subtract"), Map("multiply"), Map("negative")

# Chooses among a body's invariant steps, given the bytes of the loop's largest operand.
_Choice: TypeAlias = Callable[[Graph, set[int], int], list[int]]


def hoist_invariants(graph: Graph) -> Graph:
    """`graph` with invariant work moved out of its loops, innermost first."""
    return rewrite(graph, [Rule(Loop, partial(_hoist, _worth_hoisting))])


def hoist_tables(graph: Graph) -> Graph:
    """The same for invariants that need a buffer, however cheap or large they are."""
    return rewrite(graph, [Rule(Loop, partial(_hoist, _tables))])


def _hoist(choose: _Choice, rewriter: Rewriter, step: Step) -> Replacement:
    loop, operands = step.op, list(step.operands)
    assert isinstance(loop, Loop)
    body = rewriter.body(0, epilogue=lambda _, outputs: outputs)  # So that it has origins.
    largest = max(rewriter.steps[x].nbytes for x in operands)
    hoisted = choose(body, _invariants(body, loop), largest)
    if not hoisted:
        return rewriter.keep(step._replace(op=Loop(body, loop.trips)))
    assert body.origins is not None
    outside, origins = dict[int, int](), rewriter.origins
    for position in _backward_slice(body.steps, hoisted):
        op, used, shape, dtype = body.steps[position]
        rewriter.origins = body.origins[position]
        if isinstance(op, Input):
            outside[position] = operands[op.index]
        else:
            outside[position] = rewriter.add(op, [outside[x] for x in used], shape, dtype)
    rewriter.origins, steps = origins, list(body.steps)
    for position in hoisted:
        steps[position] = steps[position]._replace(op=Input(len(operands)), operands=())
        operands.append(outside[position])
    body = Graph(tuple(steps), body.outputs, origins=body.origins)
    return rewriter.add(Loop(body, loop.trips), operands, step.shape, step.dtype)


def _invariants(body: Graph, loop: Loop) -> set[int]:
    """The steps that have the same value in each pass, and that are safe to run at any time."""
    found: set[int] = set()
    for position, (op, operands, _, _) in enumerate(body.steps):
        if isinstance(op, Input):
            is_movable = op.index >= len(loop.body.outputs)
        elif isinstance(op, Run):
            effects = any(isinstance(x, s.Extern | s.Print) for x in op.program.statements())
            is_movable = not (effects or op.program.reasons or op.program.may_go_on)
        else:
            # A counter of an outer loop is invariant too, but work on one is rarely worth moving.
            is_movable = not (may_fail(op) or isinstance(op, Counter | FailIf))
        if is_movable and found.issuperset(operands):
            found.add(position)
    return found


def _worth_hoisting(body: Graph, invariants: set[int], largest: int) -> list[int]:
    """The last invariant steps that are costly or save loads, and no more than `largest` bytes."""
    steps, costs = body.steps, dict[int, int]()
    for position in sorted(invariants):
        op, operands, _, _ = steps[position]
        own = COSTS[op.name] if isinstance(op, Map) else 0
        own = _LEAST_COST if isinstance(op, _COSTLY) or _narrows(steps, position) else own
        if op in _AFFINE and steps[position].dtype == I64:
            own = 0  # It may be part of an address, which is of more use in sight than stored.
        costs[position] = min(own + sum(costs[x] for x in set(operands)), _LEAST_COST)
    wanted, hoisted = set(body.outputs), []
    for position in reversed(range(len(steps))):
        step = steps[position]
        is_live = position in wanted or (position not in invariants and may_fail(step.op))
        if not is_live:
            continue
        is_stored = not (isinstance(step.op, View | Assemble) or is_multi_result(step.op))
        fits = is_stored and 0 < step.nbytes <= largest
        if fits and costs.get(position) == _LEAST_COST and not _spreads(steps, step):
            hoisted.append(position)
        else:
            wanted.update(step.operands)
    return hoisted


def _narrows(steps: Sequence[Step], position: int) -> bool:
    """Whether a step is elementwise work on a captured tensor with many times its bytes."""
    step = steps[position]
    sources = (steps[behind_reshapes(steps, x)] for x in step.operands)
    is_map = isinstance(step.op, Map) and bool(step.shape)
    return is_map and any(
        isinstance(x.op, Input) and x.nbytes >= _NARROWING * step.nbytes for x in sources
    )


def _tables(body: Graph, invariants: set[int], _largest: int) -> list[int]:
    """The invariant steps that each pass would store, for a gather or for a nested body."""
    steps, tables = body.steps, set[int]()
    for op, operands, _, _ in itertools.compress(steps, body.use_counts):
        if isinstance(op, Gather):
            tables.add(table_of(steps, operands[0]))
        elif isinstance(op, Control):
            carried = len(op.body.outputs) if isinstance(op, Loop) else 0
            live = (
                x for inner in op.bodies for x in itertools.compress(inner.steps, inner.use_counts)
            )
            read = (x.op.index for x in live if isinstance(x.op, Input))
            tables.update(behind_reshapes(steps, operands[n]) for n in read if n >= carried)
    found = sorted(tables & invariants)
    return [x for x in found if steps[x].shape and not isinstance(steps[x].op, Input)]


def _spreads(steps: Sequence[Step], step: Step) -> bool:
    """Whether a step is cheap work on broadcast values, which take less room than it would."""
    if not isinstance(step.op, Map) or COSTS[step.op.name] >= _LEAST_COST:
        return False
    operands = [steps[x] for x in step.operands if steps[x].shape]
    return bool(operands) and all(isinstance(x.op, Broadcast) for x in operands)


def _backward_slice(steps: Sequence[Step], roots: Sequence[int]) -> list[int]:
    needed = set(roots)
    for position in reversed(range(max(roots) + 1)):
        if position in needed:
            needed.update(steps[position].operands)
    return sorted(needed)
