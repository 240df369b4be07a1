"""Reverse mode through attention, without storing its scores.

    softmax(f(q @ k)) @ v

Each row of the result needs only one row of the scores. So the backward pass is a loop over blocks
of rows, which computes the scores of one block again and pulls the cotangent back through them. It
is found in the graph: the softmax may be spelled out, and `f` is any elementwise work.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from gpudsl.graph import composites, node
from gpudsl.graph.graph import Graph, Step, is_call
from gpudsl.graph.node import Node, line_of
from gpudsl.graph.primitives import Broadcast, Call, Map, Reduce, Reshape
from gpudsl.transforms.autodiff.linearising import Active, or_zeros
from gpudsl.transforms.autodiff.regions import accumulating, with_pullback
from gpudsl.transforms.autodiff.row_blocks import RowBlocks, trimmed
from gpudsl.transforms.autodiff.transposing import Tangents
from gpudsl.transforms.control import integer, repeat
from gpudsl.transforms.dependence import mask_of
from gpudsl.transforms.ops.markers import Layer
from gpudsl.transforms.replay import LANES, blaming, closure

# In elements: the most scores that are stored; a block worth a launch; one that a CPU caches.
_MOST_STORED, _SMALLEST_BLOCK, _CACHED_BLOCK = 1 << 17, 1 << 15, 1 << 18
_FEWEST_BLOCKS = 16  # Or, with several values of a block live at once, little would be saved.


class _Use(NamedTuple):
    """A step as an operand. All have the rows of the scores, but a product's right operand."""

    position: int
    has_rows: bool


def attention_tangent(step: Active, result: Node) -> Node | None:
    """In reverse mode, the tangent of a `matmul` that ends a large attention. Otherwise None."""
    visit, scores, lanes = step.visit, step.primals[0].shape, LANES.get()
    is_large = lanes * math.prod(scores) > _MOST_STORED and 0 not in result.shape
    if not (is_large and step.mode.is_reverse) or step.mode.stores_scores:
        return None
    steps, inside = visit.body.graph.steps, _row_wise_steps(visit.body.graph, visit.position)
    if not _is_attention([steps[k] for k in inside[:-1]]):
        return None
    # A block is no larger than the result, so memory is linear in the length. It grows with the
    # result, to keep a GPU busy.
    results = lanes * math.prod(result.shape)
    most = max(_SMALLEST_BLOCK, min(results, _CACHED_BLOCK), results // 2)
    blocks = RowBlocks.of(scores, min(most // lanes, math.prod(scores) // _FEWEST_BLOCKS))
    own = {_Use(k, True) for k in inside}
    uses = list(dict.fromkeys(x for k in inside for x in _uses(steps[k]) if x not in own))
    primals, tangents = zip(*(visit.values[x.position][0] for x in uses), strict=True)

    def attend(number: Node, *operands: Node) -> list[Node]:
        pairs = zip(uses, operands, strict=True)
        block = {use: blocks.take(x, number, has_rows=use.has_rows) for use, x in pairs}
        for k in inside:
            with blaming(line_of(visit.body.lines[k]) if visit.body.lines else None):
                block[_Use(k, True)] = _on_block(
                    steps[k], [block[x] for x in _uses(steps[k])], blocks
                )
        return [block[_Use(visit.position, True)]]

    body, _ = closure(attend, [integer(0), *primals])
    mode = step.mode._replace(stores_scores=True)

    def pull_back(cotangents: Tangents, totals: list[Node]) -> list[Node]:
        def pull_block(number: Node, totals: list[Node]) -> list[Node]:
            cotangent = blocks.take_once(or_zeros(cotangents[0], result), number)
            tape = mode.record(body, [number, *primals], mask_of(tangents) << 1, 1)
            return [
                *tape.pull_back([cotangent], dict(zip(tape.seeds, totals, strict=True))).values()
            ]

        return repeat(math.prod(blocks.counts), pull_block, totals)

    return with_pullback([result], [0], tangents, accumulating(pull_back))[0].tangent


def _uses(step: Step) -> list[_Use]:
    return [_Use(x, not (k and is_call(step, "matmul"))) for k, x in enumerate(step.operands)]


def _row_wise_steps(graph: Graph, last: int) -> list[int]:
    """The steps that make each row of the weights of the product `last` from one row, in order."""
    steps, weights = graph.steps, graph.steps[last].operands[0]
    scores, inside, stack = steps[weights].shape, {last}, [weights]
    while stack:
        position = stack.pop()
        op, operands, shape, _ = step = steps[position]
        if position in inside or shape[-2:] not in (scores[-2:], (scores[-2], 1)):
            continue
        source = steps[operands[0]].shape if operands else ()
        if is_call(step, "matmul"):
            inside.update([position] if shape[-1] == scores[-1] else ())
        elif (
            isinstance(op, Map | Broadcast)
            or (isinstance(op, Reshape) and trimmed(shape) == trimmed(source))
            or (isinstance(op, Reduce) and op.axes == (len(shape) - 1,))
            or (isinstance(op, Layer) and op.axes in (None, (-1,)))
            or is_call(step, "softmax")
        ):
            inside.add(position)
            stack += operands
    return sorted(inside)


def _is_attention(steps: Sequence[Step]) -> bool:
    ops = [step.op for step in steps]
    is_spelled = Map("exp") in ops and any(isinstance(op, Reduce | Layer) for op in ops)
    has_softmax = is_spelled or any(is_call(step, "softmax") for step in steps)
    return has_softmax and any(is_call(step, "matmul") for step in steps)


def _on_block(step: Step, xs: list[Node], blocks: RowBlocks) -> Node:
    """A step of `_row_wise_steps`, on blocks of its operands. They have every axis, or none."""
    op, _, shape, dtype = step
    if isinstance(op, Call):
        return composites.call(op.name, *xs)[0]
    cut = blocks.shape_of(shape)
    if isinstance(op, Reshape | Broadcast):
        return node.broadcast(xs[0], cut)
    if isinstance(op, Reduce):
        return node.reduce(op.monoid, xs[0], (len(cut) - 1,))
    return Node(op, tuple(xs), cut, dtype)
