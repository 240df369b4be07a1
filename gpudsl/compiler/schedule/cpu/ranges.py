"""Narrows a loop to the range of a mask, where the iterations outside it would change nothing.

    for i < n: total += where(i < k, f(i), 0)    ->    for i < min(n, k): the same

Such an iteration adds a reduction's identity, or stores an element that it has just read from the
same place. The body keeps its mask, so the range only has to include all that the mask selects.
A minimum or a maximum may have any number outside its mask, so it gets one more iteration each way.
"""

from collections.abc import Iterator

from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.fusion.nest import Loop
from gpudsl.compiler.loops.builder import Term
from gpudsl.compiler.schedule.context import EmitterContext
from gpudsl.compiler.schedule.cpu.lines import FAR, Segment, Slopes
from gpudsl.graph.primitives import Constant

_CONNECTIVES = k.Apply("bitwise_and"), k.Apply("bitwise_or")
_DEEPEST = 4  # Of the logic in a mask.


def loop_mask(kernel: k.Kernel, loop: Loop) -> tuple[int, bool] | None:
    """A condition, and the value that it must have for an iteration of `loop` to matter."""
    inside = [kernel.values[v].op for nested in loop.walk() for v in nested.values()]
    has_effects = any(isinstance(op, k.Scatter | k.Scan | k.Run) for op in inside)
    if loop.axis is None or has_effects or loop.fills is not None:
        return None
    masks = {_fold_mask(kernel, fold) for fold in loop.folds}
    masks |= {_write_mask(kernel, write) for nested in loop.walk() for write in nested.writes}
    return masks.pop() if len(masks) == 1 else None


def active_range(context: EmitterContext, loop: Loop) -> tuple[Term, Term] | None:
    """The start and the stop outside of which `loop` has no effect, if there are such."""
    if loop.axis is None or (mask := loop_mask(context.kernel, loop)) is None:
        return None
    inner = {nested.axis for nested in loop.walk()} - {loop.axis}
    ranges = list(mask_ranges(context, _slopes(context, loop.axis, inner), *mask))
    if not ranges:
        return None
    start, stop = ranges[0]
    for low, high in ranges[1:]:
        start, stop = start.apply("max", low), stop.apply("min", high)
    folds = (context.kernel.values[value_id].op for value_id in loop.folds)
    if any(isinstance(op, k.Fold) and op.monoid != "sum" for op in folds):
        start = (start.apply("min", context.extent(loop.axis)) - 1).apply("max", 0)
        stop = stop.apply("max", start) + 1
    return start, stop


def _slopes(context: EmitterContext, axis: int, inner: set[int | None]) -> Slopes:
    """Within an outer vector loop, what has lanes cannot bound a range."""
    if context.vector is None:
        return Slopes(context.kernel, axis, inner)
    wide = {value_id for value_id, term in context.terms.items() if term.lanes > 1}
    return Slopes(context.kernel, axis, inner, context.vector.axis, wide)


def _write_mask(kernel: k.Kernel, write: k.Write) -> tuple[int, bool] | None:
    """A condition, and the value that it must have for `write` to change anything."""
    op, operands, _ = kernel.values[write.value]
    for number in (1, 2) if op == k.Apply("where") else ():
        if kernel.values[operands[number]].op == k.Read(write.buffer, write.offset):
            return operands[0], number == 2
    return None


def _fold_mask(kernel: k.Kernel, value_id: int) -> tuple[int, bool] | None:
    """The same for a reduction's term, which is otherwise a sum's 0, or any one number."""
    fold, (term,), _ = kernel.values[value_id]
    op, operands, dtype = kernel.values[term]
    assert isinstance(fold, k.Fold)
    for number in (2, 1) if op == k.Apply("where") else ():
        filler = kernel.values[operands[number]].op
        is_zero = isinstance(filler, Constant) and filler.value(dtype) == 0
        is_repeated = fold.monoid in ("min", "max") and isinstance(filler, Constant | k.Scalar)
        if is_repeated or (fold.monoid == "sum" and is_zero):
            return operands[0], number == 2
    return None


def mask_ranges(
    context: EmitterContext, slopes: Slopes, mask: int, wanted: bool, depth: int = 0
) -> Iterator[tuple[Term, Term]]:
    """Ranges that each include every position where `mask` is `wanted`."""
    b, values = context.builder, context.kernel.values
    (op, operands, _), zero, far = values[mask], b.literal(0), b.literal(FAR)
    if mask not in slopes.moving:
        holds = context.terms[mask] if wanted else context.terms[mask] ^ 1
        yield zero, (holds.any() if holds.lanes > 1 else holds).select(far, zero)
    elif depth < _DEEPEST and op == k.Apply("bitwise_invert"):
        yield from mask_ranges(context, slopes, operands[0], not wanted, depth + 1)
    elif depth < _DEEPEST and op == k.Apply("bitwise_and" if wanted else "bitwise_or"):
        for operand in operands:
            yield from mask_ranges(context, slopes, operand, wanted, depth + 1)
    elif depth < _DEEPEST and op in _CONNECTIVES and not slopes.varying.issuperset(operands):
        fixed, moving = sorted(operands, key=slopes.varying.__contains__)
        is_everywhere = context.terms[fixed] ^ (not wanted)
        for start, stop in mask_ranges(context, slopes, moving, wanted, depth + 1):
            yield is_everywhere.select(zero, start), is_everywhere.select(far, stop)
    elif mask in slopes.tests:
        head = Segment(context, slopes, zero)
        starts_wanted, length = head.holds(mask) ^ (not wanted), head.length()
        rest = Segment(context, slopes, length.apply("min", context.extent(slopes.axis)))
        ends_wanted = (rest.holds(mask) ^ (not wanted)) | (rest.length() < FAR)
        yield starts_wanted.select(zero, length), ends_wanted.select(far, length)
