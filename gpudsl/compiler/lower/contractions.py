"""Makes contractions for specialists, and moves the work around them to where they can fuse."""

import itertools
import math
from collections import defaultdict

from gpudsl.base.integers import ceil_div
from gpudsl.compiler.lower.facts import WIDENS, behind_views, squeezed, widened_halves
from gpudsl.compiler.lower.ops import Contraction, WindowedContraction
from gpudsl.graph.graph import Graph, Shape, Step
from gpudsl.graph.primitives import Broadcast, Map, Reduce, Reshape
from gpudsl.graph.rewrite import Replacement, Rewriter, Rule, rewrite

_DEEPEST_PROLOGUE = 16  # Fusion would store a longer chain of operations.


def contract(rewriter: Rewriter, step: Step, op: Contraction) -> int:
    """Replaces a call on two matrices by `op`, and if that is split-K by the sum of its chunks."""
    if op.chunk is None:
        return rewriter.keep(step._replace(op=op))
    _, operands, shape, dtype = step
    chunks = ceil_div(rewriter.steps[operands[0]].shape[-1], op.chunk)
    partials = rewriter.add(op, operands, (chunks, *shape), dtype)
    return rewriter.reshape(
        rewriter.add(Reduce("sum", (0,)), [partials], (1, *shape), dtype), shape
    )


def hoist_reshape(rewriter: Rewriter, position: int, shape: Shape, depth: int = 0) -> int:
    """A step of the old graph in another shape, as `f(reshape(x))`, so that `f` can be a prologue.

    Fusion cannot follow merged axes into a broadcast, such as a scale for each channel.
    """
    steps = rewriter.source.steps
    op, operands, own_shape, dtype = steps[position]
    is_private = rewriter.source.use_counts[position] == 1 and depth < _DEEPEST_PROLOGUE
    if not (own_shape and is_private and isinstance(op, Map | Reshape)):
        return rewriter.reshape(
            _rebroadcast(rewriter, rewriter.replacement(position), shape), shape
        )
    if isinstance(op, Reshape):
        return hoist_reshape(rewriter, operands[0], shape, depth + 1)
    early = [
        hoist_reshape(rewriter, x, shape, depth + 1) if steps[x].shape else rewriter.replacement(x)
        for x in operands
    ]
    return rewriter.add(op, early, shape, dtype)


def sink_reshapes(graph: Graph) -> Graph:
    """Turns `f(reshape(product))` into `reshape(f(product))`, so that `f` fuses as an epilogue."""
    if graph.op_types.isdisjoint((Contraction, WindowedContraction)):
        return graph
    # In each body: contractions and elementwise work on them, each with itself before any reshape.
    unreshaped: dict[Rewriter, dict[int, int]] = defaultdict(dict)
    convolved: set[tuple[Rewriter, int]] = set()  # Those of them that have a convolution's shape.

    def note_contraction(rewriter: Rewriter, step: Step) -> Replacement:
        assert isinstance(step.op, Contraction)
        result = rewriter.keep(step)
        if step.op.chain != "producer":
            unreshaped[rewriter][result] = result
        if isinstance(step.op, WindowedContraction):
            convolved.add((rewriter, result))
        return result

    def sink(rewriter: Rewriter, step: Step) -> Replacement:
        known, (op, operands, shape, dtype) = unreshaped[rewriter], step
        if known.keys().isdisjoint(operands):
            return None
        if isinstance(op, Reshape):
            known[result := rewriter.keep(step)] = known[operands[0]]
            return result
        target = next(rewriter.steps[known[x]].shape for x in operands if x in known)
        early = tuple(
            known[x] if x in known else _rebroadcast(rewriter, x, target) for x in operands
        )
        windowed = [rewriter.steps[x].shape for x in early if (rewriter, x) in convolved]
        if windowed:  # Its positions are flat, so those of a residual must be too.
            data = (x for x in early if not isinstance(rewriter.steps[x].op, Broadcast))
            flat = {x: rewriter.reshape(x, windowed[0]) for x in data if rewriter.steps[x].shape}
            early = tuple(flat.get(operand, operand) for operand in early)
        shapes = {rewriter.steps[operand].shape for operand in early} - {()}
        if len(shapes) == 1 and (windowed or squeezed(min(shapes)) != squeezed(shape)):
            step = Step(op, early, min(shapes), dtype)
        epilogue = rewriter.keep(step)
        result = rewriter.reshape(epilogue, shape)
        known[epilogue] = known[result] = epilogue
        convolved.update([(rewriter, epilogue)] if windowed and len(shapes) == 1 else [])
        return result

    rules = [Rule(Contraction, note_contraction), Rule(Map | Reshape, sink)]
    return rewrite(graph, rules, cse=True)


def widen_last(graph: Graph) -> Graph:
    """Turns a product's `view(cast(halves))` into `cast(view(halves))`, with a cast of its own.

    A view that must be stored is then stored as halves. And a matrix unit or a library finds the
    halves even if another user has their cast stored. No later pass may merge equal steps.
    """
    narrow_views: dict[tuple[Rewriter, int], int] = {}

    def narrow(rewriter: Rewriter, position: int) -> int:
        steps, chain = rewriter.steps, []
        cast = behind_views(steps, position)
        while position != cast:
            chain.append(position)
            (position,) = steps[position].operands
        (halves,) = steps[cast].operands
        for view in reversed(chain):
            if (rewriter, view) not in narrow_views:
                step = steps[view]._replace(operands=(halves,), dtype=steps[halves].dtype)
                narrow_views[rewriter, view] = rewriter.keep(step)
            halves = narrow_views[rewriter, view]
        return halves

    def widen(rewriter: Rewriter, step: Step) -> Replacement:
        assert isinstance(step.op, Contraction)
        if step.op.isolated and WIDENS not in step.op.attributes:
            return None  # It reads the casts from buffers, which others may share.
        operands = (
            x
            if widened_halves(rewriter.steps, x) is None
            else rewriter.add(Map("cast"), [narrow(rewriter, x)], *rewriter.steps[x].type)
            for x in step.operands
        )
        return rewriter.keep(step._replace(operands=tuple(operands)))

    return rewrite(graph, [Rule(Contraction, widen)])


def _rebroadcast(rewriter: Rewriter, position: int, target: Shape) -> int:
    """A broadcast, such as a bias, in the shape `target` if it stays one. Else `position`."""
    op, operands, shape, dtype = rewriter.steps[position]
    if not isinstance(op, Broadcast) or 0 in shape:
        return position
    axes = [x for x in zip(rewriter.steps[operands[0]].shape, shape, strict=True) if x[1] > 1]
    groups = itertools.groupby(axes, lambda axis: axis[0] == 1)
    runs = [(repeats, math.prod(size for _, size in group)) for repeats, group in groups]
    source: list[int] = []
    for size in target:
        repeats, left = runs.pop(0) if runs else (True, 1)
        if left % size:
            return position
        source.append(1 if repeats else size)
        runs[:0] = [(repeats, left // size)] * (left > size)
    return rewriter.add(op, [rewriter.reshape(operands[0], tuple(source))], target, dtype)
