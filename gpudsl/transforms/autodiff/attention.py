"""Reverse mode through attention, without storing its scores.

    softmax(f(q @ k)) @ v

Each row of the result needs only one row of the scores. So the backward pass is a loop over blocks
of rows, which computes the scores of one block again and pulls the cotangent back through them. It
is found in the graph, however the softmax is spelled: `f` is any elementwise work.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from gpudsl.graph import composites, node
from gpudsl.graph.graph import Graph, Shape, Step
from gpudsl.graph.node import Node, apply
from gpudsl.graph.primitives import Broadcast, Call, Map, Reduce, Reshape
from gpudsl.transforms.autodiff.cotangents import Sum
from gpudsl.transforms.autodiff.linearising import Active, Dual, or_zeros
from gpudsl.transforms.autodiff.regions import with_pullback
from gpudsl.transforms.autodiff.transposing import Tangents
from gpudsl.transforms.control import integer, repeat
from gpudsl.transforms.dependence import mask_of
from gpudsl.transforms.ops.markers import Layer
from gpudsl.transforms.replay import blaming, closure, line_of

# In elements. Fewer scores than this are stored, and a block of this many stays in a CPU's cache.
_SMALL = 1 << 17
_FEWEST_BLOCKS = 16  # Or, with several values of a block live at once, little would be saved.


class _Blocks(NamedTuple):
    """Cuts the leading axes `shape`: a block has one position of each axis before `axis`, `size`
    positions of that axis, and all of those after it. The last block of an axis may overlap.
    """

    shape: Shape
    axis: int
    size: int

    @property
    def counts(self) -> Shape:
        """The number of blocks along each axis that is cut."""
        return (*self.shape[: self.axis], -(-self.shape[self.axis] // self.size))

    def digits(self, number: Node) -> list[Node]:
        """The place of a block among those `counts`."""
        counts = self.counts
        above = (
            apply("floor_divide", number, math.prod(counts[k + 1 :])) for k in range(len(counts))
        )
        return [apply("remainder", x, count) for x, count in zip(above, counts, strict=True)]

    def positions(self, number: Node) -> tuple[Node, Node]:
        """Those of a block on `axis`, and whether each is in no earlier block."""
        first = apply("multiply", self.digits(number)[-1], self.size)
        start = apply("minimum", first, self.shape[self.axis] - self.size)
        positions = apply("add", start, node.iota(self.size))
        return positions, apply("less_equal", first, positions)

    def take(self, x: Node, number: Node, *, has_rows: bool = True) -> Node:
        """A block of a tensor that broadcasts to `shape`, and has one more axis."""
        shape = (1,) * (len(self.shape) + 1 - len(x.shape)) + x.shape
        cut = shape[: min(self.axis + 1, len(self.shape) - (not has_rows))]
        if math.prod(cut) == 1:
            return node.reshape(x, shape if x.shape else ())
        places, rows = [*self.digits(number)[:-1], self.positions(number)[0]], integer(0)
        for length, place in zip(cut, places, strict=False):
            if length > 1:
                rows = apply("add", apply("multiply", rows, length), place)
        block = node.gather(node.reshape(x, (math.prod(cut), *shape[len(cut) :])), rows, 0)
        return node.reshape(
            block, (*(1,) * (len(cut) - 1), math.prod(rows.shape), *shape[len(cut) :])
        )


def attention_tangent(step: Active, result: Node) -> Node | None:
    """In reverse mode, the tangent of a `matmul` that ends a large attention. Otherwise None."""
    visit, scores = step.visit, step.primals[0].shape
    is_large = math.prod(scores) > _SMALL and 0 not in result.shape
    if not (is_large and step.mode.is_reverse) or step.mode.stores_scores:
        return None
    graph = visit.body.graph
    inside = _row_wise_steps(graph, visit.position)
    if not _is_attention([graph.steps[k] for k in inside[:-1]]):
        return None
    # Each operand from outside, and whether it has the rows. A product's right operand has not.
    leaves = list(
        dict.fromkeys(
            (operand, not (_is_call(graph.steps[k], "matmul") and number))
            for k in inside
            for number, operand in enumerate(graph.steps[k].operands)
            if operand not in inside
            or (_is_call(graph.steps[k], "matmul") and (number or k != inside[-1]))
        )
    )
    duals: list[Dual] = [visit.values[k][0] for k, _ in leaves]
    blocks, primals = _blocks(scores, math.prod(result.shape)), [x.primal for x in duals]

    def attend(number: Node, *operands: Node) -> list[Node]:
        given = {
            leaf: blocks.take(x, number, has_rows=leaf[1])
            for leaf, x in zip(leaves, operands, strict=True)
        }
        block: dict[int, Node] = {}
        for k in inside:
            is_product, operands_of = (
                _is_call(graph.steps[k], "matmul"),
                enumerate(graph.steps[k].operands),
            )
            xs = [given.get((x, not (is_product and n))) or block[x] for n, x in operands_of]
            with blaming(line_of(visit.body.lines[k]) if visit.body.lines else None):
                block[k] = _on_block(graph.steps[k], xs, blocks)
        return [block[inside[-1]]]

    body, _ = closure(attend, [integer(0), *primals])
    tangents = [x.tangent for x in duals]

    def pull_back(cotangents: Tangents, sums: dict[int, Sum]) -> None:
        def pull_block(number: Node, totals: list[Node]) -> list[Node]:
            cotangent = blocks.take(or_zeros(cotangents[0], result), number)
            if blocks.shape[blocks.axis] % blocks.size:
                is_new = node.reshape(
                    blocks.positions(number)[1],
                    (blocks.size, *(1,) * (len(scores) - blocks.axis - 1)),
                )
                cotangent = apply("where", is_new, cotangent, 0)
            mode = step.mode._replace(stores_scores=True)
            tape = mode.record(body, [number, *primals], mask_of(tangents) << 1, 1)
            return list(
                tape.pull_back([cotangent], dict(zip(tape.seeds, totals, strict=True))).values()
            )

        starts = [or_zeros(each.pop(), each) for each in sums.values()]
        for each, cotangent in zip(
            sums.values(), repeat(math.prod(blocks.counts), pull_block, starts), strict=True
        ):
            each.add(cotangent)

    return with_pullback([result], [0], tangents, pull_back)[0].tangent


def _is_call(step: Step, name: str) -> bool:
    return isinstance(step.op, Call) and step.op.name == name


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
        if _is_call(step, "matmul"):
            inside.update([position] if shape[-1] == scores[-1] else ())
        elif (
            isinstance(op, Map | Broadcast)
            or (isinstance(op, Reshape) and shape == (1,) * (len(shape) - len(source)) + source)
            or (isinstance(op, Reduce) and op.axes == (len(shape) - 1,))
            or (isinstance(op, Layer) and op.axes in (None, (-1,)))
            or _is_call(step, "softmax")
        ):
            inside.add(position)
            stack += operands
    return sorted(inside)


def _is_attention(steps: Sequence[Step]) -> bool:
    ops = [step.op for step in steps]
    is_spelled = Map("exp") in ops and any(isinstance(op, Reduce | Layer) for op in ops)
    has_softmax = is_spelled or any(_is_call(step, "softmax") for step in steps)
    return has_softmax and any(_is_call(step, "matmul") for step in steps)


def _blocks(scores: Shape, results: int) -> _Blocks:
    """Blocks grow with the problem, to keep a GPU busy, but hold less than the result does."""
    most = min(max(_SMALL, results // 2), math.prod(scores) // _FEWEST_BLOCKS)
    axis = next(
        (k for k in range(len(scores) - 1) if math.prod(scores[k + 1 :]) <= most), len(scores) - 2
    )
    count = -(-scores[axis] // max(most // math.prod(scores[axis + 1 :]), 1))
    return _Blocks(scores[:-1], axis, -(-scores[axis] // count))


def _on_block(step: Step, xs: list[Node], blocks: _Blocks) -> Node:
    """A step of `_row_wise_steps`, on blocks of its operands. They have every axis, or none."""
    op, _, shape, dtype = step
    if isinstance(op, Call):
        return composites.call(op.name, *xs)[0]
    shape = (1,) * (len(blocks.shape) + 1 - len(shape)) + shape
    cut = (*(1,) * blocks.axis, min(shape[blocks.axis], blocks.size), *shape[blocks.axis + 1 :])
    if isinstance(op, Reshape | Broadcast):
        return node.broadcast(xs[0], cut)
    if isinstance(op, Reduce):
        return node.reduce(op.monoid, xs[0], (len(cut) - 1,))
    return Node(op, tuple(xs), cut, dtype)
