"""Products of which only a triangle is needed: under a mask such as `tril`'s, or by symmetry."""

from collections.abc import Sequence

from gpudsl.base.dtypes import I64
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.loops.builder import Term
from gpudsl.compiler.schedule.context import EmitterContext, backward_slice
from gpudsl.compiler.schedule.cpu.lines import FAR, Slopes, is_near
from gpudsl.compiler.schedule.cpu.ranges import mask_ranges
from gpudsl.graph import node
from gpudsl.graph.graph import Step
from gpudsl.graph.node import Node, apply
from gpudsl.graph.primitives import Constant, Map, Transpose

_LEAST_SIDE, _LEAST_TERMS = 128, 64  # For less, mirroring a triangle costs what it saves.
_LINEAR = tuple(map(k.Apply, k.SIGNS))


def is_symmetric(steps: Sequence[Step], step: Step) -> bool:
    """Whether a product is large, and of a matrix with its own transpose."""
    a, b = step.operands
    if step.shape[-1] < _LEAST_SIDE or steps[a].shape[-1] < _LEAST_TERMS:
        return False
    while steps[a].op == steps[b].op == Map("cast") and steps[a].dtype == steps[b].dtype:
        (a,), (b,) = steps[a].operands, steps[b].operands
    swap = _swap(len(step.shape))
    return any(
        (steps[x].op, steps[x].operands) == (Transpose(swap), (y,)) for x, y in [(a, b), (b, a)]
    )


def mirrored(product: Node) -> list[Node]:
    """A symmetric product, from its lower triangle alone."""
    positions = node.iota(side := product.shape[-1])
    is_lower = apply("less_equal", positions, node.reshape(positions, (side, 1)))
    lower = apply("where", is_lower, product, 0)
    return [apply("where", is_lower, lower, node.transpose(lower, _swap(len(product.shape))))]


def _swap(rank: int) -> tuple[int, ...]:
    return (*range(rank - 2), rank - 1, rank - 2)


def triangle_mask(kernel: k.Kernel, product: int) -> tuple[int, bool] | None:
    """A linear comparison of positions, and the result that it has wherever `product` matters."""
    values = kernel.values
    for select, (op, operands, _) in enumerate(values):
        if op != k.Apply("where") or values[operands[0]].op not in k.COMPARISONS:
            continue
        sides = (values[x].op for x in backward_slice(kernel, values[operands[0]].operands))
        if not all(isinstance(x, k.Position | k.Scalar | Constant) or x in _LINEAR for x in sides):
            continue
        tainted = {product}  # Were the select to stop it.
        for value_id, value in enumerate(values):
            if value_id != select and not tainted.isdisjoint(value.operands):
                tainted.add(value_id)
        taken = [x in tainted for x in operands]
        if taken in ([False, True, False], [False, False, True]) and tainted.isdisjoint(
            write.value for write in kernel.writes
        ):
            return operands[0], taken[1]
    return None


def needed_columns(
    context: EmitterContext, mask: tuple[int, bool], row: int, column: int, rows: tuple[Term, Term]
) -> tuple[Term, Term] | None:
    """A range of columns that covers a `triangle_mask`, from the first of `rows` to the second."""
    slopes, found = Slopes(context.kernel, column), list[tuple[Term, Term]]()
    sides = [x for x in context.kernel.values[mask[0]].operands if x not in slopes.varying]
    bounds = list[Term]()
    for context.index[row] in rows:
        for value_id in backward_slice(context.kernel, [mask[0]]):
            if value_id not in slopes.varying:
                context.terms[value_id] = context.evaluate(value_id)
        found += mask_ranges(context, slopes, *mask)
        bounds += [context.terms[x] for x in sides if context.terms[x].dtype == I64]
    if not found:
        return None
    (low, high), (other_low, other_high) = found
    low, high = low.apply("min", other_low), high.apply("max", other_high)
    for is_linear in map(is_near, bounds):  # One that wraps says nothing of the rows between.
        low, high = is_linear.select(low, 0), is_linear.select(high, FAR)
    return low, high
