"""Moves the choice between an updated tensor and the old one into the update.

    where(c, x.at[i].set(v), x)     ->    x.at[where(c, i, nowhere)].set(v)
    where(c, x.at[2:5].set(v), x)   ->    x.at[2:5].set(where(c, v, x[2:5]))

`c` is a lone bool. The `where` would need both versions, and so a copy of `x`.
"""

from gpudsl.compiler.lower.facts import behind_reshapes, is_update
from gpudsl.compiler.lower.ops import DynamicUpdate, UniqueScatter
from gpudsl.graph.graph import Graph, Step
from gpudsl.graph.node import apply
from gpudsl.graph.primitives import Assemble, Map, Reshape, Scatter
from gpudsl.graph.rewrite import Replacement, Rewriter, Rule, rewrite

_UPDATES = Assemble, Scatter, UniqueScatter, DynamicUpdate


def sink_conditions(graph: Graph) -> Graph:
    """`graph` after that rule, for any chain of updates that has no other use."""
    has_updates = not graph.op_types.isdisjoint(_UPDATES)
    return rewrite(graph, [Rule(Map, _sink)]) if has_updates else graph


def _sink(rewriter: Rewriter, step: Step) -> Replacement:
    if step.op != Map("where") or rewriter.steps[step.operands[0]].shape or not step.nbytes:
        return None
    _, *sides = rewriter.source.steps[rewriter.position].operands
    for is_inverted in (False, True):
        if chain := _updates(rewriter.source, sides[is_inverted], sides[not is_inverted]):
            holds = step.operands[0]
            if is_inverted:
                (holds,) = rewriter.expand(lambda x: [apply("bitwise_invert", x)], holds)
            result = step.operands[2 - is_inverted]
            for update in chain:
                result = _conditional(
                    rewriter, update, holds, rewriter.reshape(result, update.shape)
                )
            return rewriter.reshape(result, step.shape)
    return None


def _updates(graph: Graph, new: int, old: int) -> list[Step]:
    """The updates that lead from the step `old` to `new`, in order, if that is all that does."""
    steps, found = graph.steps, list[Step]()
    while behind_reshapes(steps, new) != behind_reshapes(steps, old):
        step = steps[new]
        if graph.use_counts[new] > 1:
            return []
        if is_update(steps, step):
            found.append(step)
        elif step.op != Reshape():
            return []
        new = step.operands[0]
    return found[::-1]


def _conditional(rewriter: Rewriter, update: Step, holds: int, base: int) -> int:
    """Adds an update of the old graph to `base`, such that it changes nothing unless `holds`."""
    others = list(map(rewriter.replacement, update.operands[1:]))

    def unless(chosen: int, otherwise: int) -> int:
        return rewriter.add(Map("where"), [holds, chosen, otherwise], *rewriter.steps[chosen].type)

    if isinstance(update.op, Assemble):
        others = [
            unless(part, rewriter.add(place, [base], *rewriter.steps[part].type))
            for place, part in zip(update.op.places[1:], others, strict=True)
        ]
    else:
        others[0] = unless(others[0], rewriter.full(-1, (), rewriter.steps[others[0]].dtype))
    return rewriter.keep(update._replace(operands=(base, *others)))
