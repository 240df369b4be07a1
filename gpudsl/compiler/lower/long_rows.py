"""Lowers a GPU's reductions of long rows that are read again, so that they take fewer passes.

A row that fits a block's registers is not split among blocks. For a longer one, a maximum and the
sum of exponentials that is shifted by it share one pass, as in an online softmax:

    m = max(x)                     peaks = max(chunk), totals = sum(exp(chunk - peak))
    s = sum(exp(x - m))     ->     m = max(peaks)
                                   s = sum(totals * exp(peaks - m))

The last factor is the user's own term, with each peak for `x`. So an infinite or NaN peak does to
the sum just what it did as an element. Half types round each term, and are left as they are.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cache, partial, reduce
from typing import NamedTuple

from gpudsl.base.dtypes import F32, F64
from gpudsl.compiler.hardware import LARGE_BYTES, TINY, CodegenTarget
from gpudsl.compiler.lower.facts import Facts, behind_reshapes, extend_facts
from gpudsl.compiler.lower.ops import Reduction
from gpudsl.graph import node
from gpudsl.graph.graph import Graph, Shape, Step
from gpudsl.graph.node import Node, apply
from gpudsl.graph.primitives import Broadcast, Constant, Map, Monoid, Reduce, Reshape
from gpudsl.graph.rewrite import Replacement, Rewriter, Rule, rewrite

HELD_WORDS = 32  # Of a row, in each thread: half of the registers that a full block leaves it.
USUAL_WORDS = 16  # As many as keep a unit fully occupied.
FEWEST_WORDS = 4  # With fewer for each thread of a block, smaller teams do better.
_FEWEST_CHUNKS = 5  # Fewer would be unrolled, and held all at once.
_ALIGNED_ELEMENTS = 8  # A chunk of a multiple of this many starts on 16 bytes, even for halves.


def largest_block(target: CodegenTarget) -> int:
    """The most threads that may hold one row."""
    grown = min(target.spec.most_threads, target.spec.registers // (2 * HELD_WORDS))
    return target.threads if target.exact_threads else max(target.threads, grown)


def lower_long_rows(graph: Graph, target: CodegenTarget) -> Graph:
    """`graph` with those reductions lowered or rewritten. Its equal steps must have been merged."""
    held_bytes = 4 * HELD_WORDS * largest_block(target)
    sums_of, spread, revisiting = cache(_shifted_sums), cache(_spread), cache(_revisiting)
    facts_of = cache(_unsplit_facts)

    def lower(rewriter: Rewriter, step: Step) -> Replacement:
        assert isinstance(step.op, Reduce)
        (monoid, axes), (x,) = (step.op.monoid, step.op.axes), step.operands
        shape, dtype = rewriter.steps[x].type
        if dtype not in (F32, F64) or len(shape) - 1 not in axes:
            return None
        if shape[-1] < FEWEST_WORDS * target.threads:
            return None
        (original,) = rewriter.source.steps[rewriter.position].operands
        if not _streams(facts_of(rewriter.source)[original], shape):
            return None
        if math.prod(shape[axis] for axis in axes) * dtype.itemsize <= held_bytes:
            is_held = len(axes) == 1 and rewriter.position in revisiting(rewriter.source)
            return rewriter.keep(step._replace(op=Reduction(monoid, axes))) if is_held else None
        if (found := sums_of(rewriter.source).get(rewriter.position)) is None:
            return None
        most = 4 * USUAL_WORDS * target.threads // dtype.itemsize
        parts = [_reduce_chunks(rewriter, found, monoid, *x) for x in _chunks(shape[-1], most)]
        # Else each task of the last pass would merge the chunks again, to save one launch.
        is_large = len(axes) == 1 and rewriter.steps[x].nbytes > LARGE_BYTES
        is_stored = is_large and found.total in spread(rewriter.source)
        results = (_merge_chunks(rewriter, step, part, is_stored=is_stored) for part in parts)
        merge = Map("maximum" if monoid == "max" else "add")
        return reduce(lambda a, b: rewriter.add(merge, [a, b], *step.type), results)

    return rewrite(graph, [Rule(Reduce, lower)], cse=True)


def _unsplit_facts(graph: Graph) -> list[Facts]:
    """Those of each step, were every reduction to run in one stage."""
    steps = [
        x._replace(op=Reduction(x.op.monoid, x.op.axes)) if isinstance(x.op, Reduce) else x
        for x in graph.steps
    ]
    return extend_facts([], steps)


def _streams(facts: Facts, shape: Shape) -> bool:
    """Whether a pass over a row reads memory along it. Only then does a block gain by holding it.

    An oversized value is computed from data in cache, and a result for each chunk would dwarf that.
    """
    axis = facts.contiguous_axis
    is_across = axis is not None and axis < len(shape) - 1 and shape[axis] > TINY
    return not (facts.is_oversized or is_across)


def _spread(graph: Graph) -> set[int]:
    """The reductions whose results are broadcast back along their rows."""
    steps, widest = graph.steps, dict[int, Shape]()
    for position, (op, operands, shape, _) in reversed(list(enumerate(steps))):
        if isinstance(op, Broadcast | Map | Reshape):
            widest |= dict.fromkeys(operands, widest.get(position, shape))
    reductions = (n for n in widest if isinstance(steps[n].op, Reduce))
    return {n for n in reductions if widest[n] == steps[steps[n].operands[0]].shape}


def _revisiting(graph: Graph) -> set[int]:
    """Those, and the steps that go on from them along the same rows."""
    found = _spread(graph)
    for position, (op, operands, _, _) in enumerate(graph.steps):
        if isinstance(op, Broadcast | Map | Reshape | Reduce) and not found.isdisjoint(operands):
            found.add(position)
    return found


class _ShiftedSum(NamedTuple):
    """The positions of `x`, `exp(x - m)` and its sum. `m` is at least the maximum of each row."""

    x: int
    term: int
    total: int


def _shifted_sums(graph: Graph) -> dict[int, _ShiftedSum]:
    """Each such sum of exponentials, by its own position and by that of its maximum."""
    steps, found = graph.steps, dict[int, _ShiftedSum]()
    for position, (op, operands, shape, _) in enumerate(steps):
        if not (isinstance(op, Reduce) and op.monoid == "sum"):
            continue
        for exponent in _operands(steps, operands[0], "exp"):
            if not (difference := _difference(steps, exponent, shape)):
                continue
            x, shift = difference
            top = behind_reshapes(steps, _per_row(steps, shift, shape) or shift)
            for peak in (
                behind_reshapes(steps, y) for y in (top, *_operands(steps, top, "maximum"))
            ):
                if steps[peak][:2] == (Reduce("max", op.axes), (x,)):
                    found[position] = found[peak] = _ShiftedSum(x, operands[0], position)
    return found


def _operands(steps: Sequence[Step], position: int, name: str) -> tuple[int, ...]:
    """Those of a step, if it is the scalar operation `name`."""
    return steps[position].operands if steps[position].op == Map(name) else ()


def _per_row(steps: Sequence[Step], position: int, rows: Shape) -> int | None:
    """The step of shape `rows`, or the scalar, that this one repeats along each row."""
    op, operands, shape, _ = steps[position]
    if isinstance(op, Broadcast) and steps[operands[0]].shape == rows:
        return operands[0]
    return None if shape else position


def _difference(steps: Sequence[Step], position: int, rows: Shape) -> tuple[int, ...]:
    """`x` and `m`, if a step is `x - m`, or `where((x == m) & c, 0, x - m)` with a `c` per row."""
    choice = _operands(steps, position, "where")
    pair = _operands(steps, choice[2] if choice else position, "subtract")
    if not pair or _per_row(steps, pair[1], rows) is None:
        return ()
    if not choice:
        return pair
    tie, _, _, dtype = steps[choice[1]]
    test, *others = _operands(steps, choice[0], "bitwise_and") or choice[:1]
    is_zero = isinstance(tie, Constant) and tie.value(dtype).item() == 0
    is_tie = {*_operands(steps, test, "equal")} == {*pair}
    is_uniform = all(_per_row(steps, x, rows) is not None for x in others)
    return pair if is_zero and is_tie and is_uniform else ()


def _chunks(length: int, most: int) -> Iterator[tuple[range, int]]:
    """Parts of a row, with the lengths of their chunks: one, if a length near `most` divides it."""
    if length <= most * HELD_WORDS // USUAL_WORDS:
        yield range(length), length
        return
    shortest, longest = most * FEWEST_WORDS // USUAL_WORDS, min(most, length // _FEWEST_CHUNKS)
    if divisors := [size for size in range(shortest, longest + 1) if length % size == 0]:
        yield range(length), max(divisors, key=lambda x: (math.gcd(x, _ALIGNED_ELEMENTS), x))
        return
    size = longest - longest % _ALIGNED_ELEMENTS
    end = (length - shortest) // size * size
    yield range(end), size
    yield range(end, length), length - end


def _reduce_chunks(
    rewriter: Rewriter, found: _ShiftedSum, monoid: Monoid, part: range, size: int
) -> int:
    """Adds what each chunk of one part of a row contributes to its maximum or to its sum."""
    (chunks,) = rewriter.expand(partial(_cut, part, size), rewriter.replacement(found.x))
    peaks = _stored_reduction(rewriter, "max", chunks)
    # These follow the peaks at once, even for the maximum, so that fusion gives both one kernel.
    totals = _stored_reduction(rewriter, "sum", *rewriter.expand(_weights, chunks, peaks))
    if monoid == "max":
        return peaks
    factors = [totals, _with_peaks(rewriter, found, found.term, peaks)]
    return rewriter.add(Map("multiply"), factors, *rewriter.steps[totals].type)


def _merge_chunks(rewriter: Rewriter, step: Step, chunks: int, *, is_stored: bool) -> int:
    """Adds the reduction `step`, of those contributions."""
    assert isinstance(step.op, Reduce)
    if is_stored and rewriter.steps[chunks].shape[-1] > 1:
        return rewriter.reshape(_stored_reduction(rewriter, step.op.monoid, chunks), step.shape)
    return rewriter.keep(step._replace(operands=(chunks,)))


def _cut(part: range, size: int, x: Node) -> list[Node]:
    taken = node.take_ranges(x, node.along(x.shape, len(x.shape) - 1, part))
    return [node.reshape(taken, (*x.shape[:-1], len(part) // size, size))]


def _weights(chunks: Node, peaks: Node) -> list[Node]:
    """`exp(x - peak)`, which is 1 at the peak even if that is infinite."""
    peaks = node.reshape(peaks, (*peaks.shape, 1))
    shifted = apply("where", apply("equal", chunks, peaks), 0, apply("subtract", chunks, peaks))
    return [apply("exp", shifted)]


def _stored_reduction(rewriter: Rewriter, monoid: Monoid, x: int) -> int:
    """Reduces the last axis away, as a first stage, which fusion never moves into a later pass."""
    shape, dtype = rewriter.steps[x].type
    op = Reduction(monoid, (len(shape) - 1,), shape[-1])
    return rewriter.reshape(rewriter.add(op, [x], *op.result_type([(shape, dtype)])), shape[:-1])


def _with_peaks(rewriter: Rewriter, found: _ShiftedSum, position: int, peaks: int) -> int:
    """Adds a step of the sum's term again, with `peaks` in place of the rows."""
    op, operands, shape, dtype = rewriter.source.steps[position]
    if position == found.x:
        return peaks
    if not shape:
        return rewriter.replacement(position)
    shape = rewriter.steps[peaks].shape
    if isinstance(op, Broadcast):
        rows = rewriter.replacement(operands[0])
        return rewriter.expand(lambda x: [node.broadcast(x, shape)], rows)[0]
    return rewriter.add(
        op, [_with_peaks(rewriter, found, x, peaks) for x in operands], shape, dtype
    )
