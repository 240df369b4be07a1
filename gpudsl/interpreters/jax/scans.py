"""Finds the `xs` and `ys` of `lax.scan` in a loop with a known number of trips.

    x = Gather(xs, i)                ->    x is an input of the body, and
    ys = Scatter(set, ys, i, y)            y is an output, which `lax.scan` stacks

Left in the body, each would cost reverse mode a pass over the whole tensor on every trip.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpudsl.base.dtypes import I64, DType
from gpudsl.graph import primitives as p
from gpudsl.graph.graph import Graph, Step


class Scan(NamedTuple):
    """A loop's body, whose steps have kept their positions.

    Attributes:
        body: After the loop's own inputs it takes one row for each of `reads`. In the place of
            each output in `writes`, it gives one row.
        reads: The number of an operand of the loop, and the row that each trip reads.
        writes: By the number of a carried value, the row that each trip writes. They cover it.
    """

    body: Graph
    reads: list[tuple[int, range]]
    writes: dict[int, range]


class _Affine(NamedTuple):
    """An integer that is `start + step * trip`."""

    start: int
    step: int


def as_scan(
    body: Graph, trips: int, initial: Sequence[int | None], allows: Callable[[DType], bool]
) -> Scan:
    """The scan for a loop. `initial` has the value of each operand that is an int64 constant."""
    affine = _affine_steps(body, trips, initial)

    def rows(positions: int, source: Step) -> range | None:
        start, step = affine.get(positions, (0, 0))
        if not step or not trips or 0 in source.shape or not allows(source.dtype):
            return None
        found = range(start, start + step * trips, step)
        return found if all(0 <= found[k] < source.shape[0] for k in (0, -1)) else None

    steps, outputs, scan = list(body.steps), list(body.outputs), Scan(body, [], {})
    for position, step in enumerate(body.steps):
        if step.op == p.Gather(0) and not body.steps[step.operands[1]].shape:
            source = body.steps[step.operands[0]]
            read = rows(step.operands[1], source)
            if read and isinstance(source.op, p.Input) and source.op.index >= len(outputs):
                steps[position] = Step(p.Input(len(initial) + len(scan.reads)), (), *step.type)
                scan.reads.append((source.op.index, read))
    for number, output in enumerate(body.outputs):
        update = _sole_source(body, output)
        if update and isinstance(update.op, p.Scatter) and update.op.combine == "set":
            matrix, positions, row = update.operands
            stack, written = _sole_source(body, matrix), rows(positions, update)
            is_stack = stack and stack.op == p.Input(number)
            if is_stack and written and len(written) == update.shape[0]:
                outputs[number], scan.writes[number] = row, written
    return scan._replace(body=Graph(tuple(steps), tuple(outputs)))


def _sole_source(body: Graph, position: int) -> Step | None:
    """The step behind any reshapes, unless it or one of them has a second use."""
    while body.use_counts[position] == 1:
        if not isinstance((step := body.steps[position]).op, p.Reshape):
            return step
        (position,) = step.operands
    return None


def _affine_steps(body: Graph, trips: int, initial: Sequence[int | None]) -> dict[int, _Affine]:
    """The steps that hold one int64, which is an affine function of the number of the trip."""
    found: dict[int, _Affine] = {}
    for position, step in enumerate(body.steps):
        if step.dtype != I64 or step.nbytes != I64.itemsize:
            continue
        match step.op, [found.get(operand) for operand in step.operands]:
            case p.Constant() as constant, _:
                found[position] = _Affine(int(constant.value(I64).item()), 0)
            case p.Input(index), _:
                start, stride = initial[index], _stride(body, index, position)
                if start is not None and stride is not None:
                    found[position] = _Affine(start, stride)
            case p.Reshape(), [_Affine() as x]:
                found[position] = x
            case p.CheckIndex(_, length), [_Affine() as x]:
                if all(0 <= x.start + x.step * trip < length for trip in (0, trips - 1)):
                    found[position] = x
            case p.Map("add"), [_Affine() as a, _Affine() as b]:
                found[position] = _Affine(a.start + b.start, a.step + b.step)
            case p.Map("subtract"), [_Affine() as a, _Affine() as b]:
                found[position] = _Affine(a.start - b.start, a.step - b.step)
    return found


def _stride(body: Graph, index: int, position: int) -> int | None:
    """The constant that each trip adds to input `index`, which is the step at `position`."""
    if index >= len(body.outputs):
        return 0
    following = body.steps[body.outputs[index]]
    if following.op != p.Map("add") or following.operands[0] != position:
        return None
    added = body.steps[following.operands[1]].op
    return int(added.value(I64).item()) if isinstance(added, p.Constant) else None
