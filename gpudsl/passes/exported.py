"""Makes values inside a loop or a branch into results of a smaller one, which computes just those.

Each is a vector of int64 positions. A loop gives those of all its passes, one after another, and a
branch gives -1 for those of the side that it does not take. The steps of a body keep their numbers,
and so their source lines.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from gpudsl.base.dtypes import BOOL, I64, DType
from gpudsl.graph.graph import Graph, Operation, Shape, Step
from gpudsl.graph.primitives import (
    Branch,
    Broadcast,
    Constant,
    Input,
    Loop,
    Map,
    Reshape,
    Result,
    Scatter,
)

_UNUSED = Step(Constant(b"\0"), (), (), BOOL)


def cone(steps: Sequence[Step], roots: Iterable[int]) -> list[int]:
    """The steps that `roots` are computed from, and they themselves, in order."""
    found = list(seen := set(roots))
    for position in found:
        new = set(steps[position].operands) - seen
        found += new
        seen |= new
    return sorted(seen)


def with_carries(loop: Loop, steps: Sequence[Step], roots: Iterable[int]) -> list[int]:
    """`roots` in a loop's body, and its outputs for its flag and each carry that they depend on."""
    outputs, found = loop.body.outputs, {*roots, loop.body.outputs[0]}
    while new := {outputs[x] for x in _inputs(steps, found) if x < len(outputs)} - found:
        found |= new
    return sorted(found)


def from_branch(
    outer: list[Step], branch: Step, sides: Sequence[tuple[Sequence[Step], Sequence[int]]]
) -> list[int]:
    """Adds a branch to `outer`, and gives its results: the positions of each side in turn.

    Each of `sides` is the steps of a body, and the positions among them.
    """
    kept = sorted({0}.union(*(_inputs(*side) for side in sides)))
    bodies = []
    for number, side in enumerate(sides):
        body, outputs = _pruned(*side, kept), list[int]()
        for other, (steps, positions) in enumerate(sides):
            outputs += (
                x if other == number else _full(body, -1, steps[x].shape) for x in positions
            )
        bodies.append(Graph(tuple(body), tuple(outputs)))
    owner = _add(outer, Branch(tuple(bodies)), [branch.operands[x] for x in kept], (), BOOL)
    return [_add(outer, Result(n), [owner], *x) for n, x in enumerate(bodies[0].output_types)]


def from_loop(
    outer: list[Step], step: Step, steps: Sequence[Step], positions: Sequence[int]
) -> list[int]:
    """Adds a loop of known length to `outer`, and gives the `positions` of all its passes."""
    loop = step.op
    assert isinstance(loop, Loop)
    assert loop.trips is not None
    roots = with_carries(loop, steps, positions)
    needed = sorted({0, *_inputs(steps, roots)})
    carries = [x for x in needed if x < len(loop.body.outputs)]
    captured = needed[len(carries) :]
    body = _pruned(steps, roots, [*carries, *[None] * (1 + len(positions)), *captured])
    made = _add(body, Input(len(carries)), [], ())
    outputs = [loop.body.outputs[x] for x in carries]
    outputs.append(_add(body, Map("add"), [made, _full(body, 1, ())], ()))
    starts = [*(step.operands[x] for x in carries), _full(outer, 0, ())]
    shapes = [(loop.trips, *steps[x].shape) for x in positions]
    for position, shape in zip(positions, shapes, strict=True):
        stack = _add(body, Input(len(outputs)), [], shape)
        at, row = (
            _add(body, Reshape(), [made], (1,)),
            _add(body, Reshape(), [position], (1, shape[1])),
        )
        outputs.append(_add(body, Scatter("set"), [stack, at, row], shape))
        starts.append(_full(outer, -1, shape))
    operands = [*starts, *(step.operands[x] for x in captured)]
    owner = _add(outer, Loop(Graph(tuple(body), tuple(outputs)), loop.trips), operands, (), BOOL)
    stacks = [_add(outer, Result(n), [owner], x) for n, x in enumerate(shapes, len(carries) + 1)]
    return [_add(outer, Reshape(), [x], (math.prod(outer[x].shape),)) for x in stacks]


def _inputs(steps: Sequence[Step], roots: Iterable[int]) -> set[int]:
    ops = (steps[x].op for x in cone(steps, roots))
    return {op.index for op in ops if isinstance(op, Input)}


def _pruned(
    steps: Sequence[Step], roots: Iterable[int], inputs: Sequence[int | None]
) -> list[Step]:
    """The steps that `roots` need, in their places. `inputs` has the old number of each new one."""
    body = [_UNUSED] * len(steps)
    for position in cone(steps, roots):
        op = (step := steps[position]).op
        body[position] = (
            step._replace(op=Input(inputs.index(op.index))) if isinstance(op, Input) else step
        )
    return body


def _add(
    steps: list[Step], op: Operation, operands: Sequence[int], shape: Shape, dtype: DType = I64
) -> int:
    steps.append(Step(op, tuple(operands), shape, dtype))
    return len(steps) - 1


def _full(steps: list[Step], value: int, shape: Shape) -> int:
    scalar = _add(steps, Constant(np.int64(value).tobytes()), [], ())
    if not shape:
        return scalar
    return _add(steps, Broadcast(), [_add(steps, Reshape(), [scalar], (1,) * len(shape))], shape)
