"""Finds attention in a graph, however its softmax is spelled, and makes it the composite.

    s = f(q @ k)                  s = f(Call("_scores")(q, k))
    softmax(s) @ v          ->    Call("attention")(s, v)

`f` is any elementwise work. The softmax is `nn.softmax` or, for `e = exp(s - max(s))`, either
`e / sum(e)` or `e * (1 / sum(e))`. Queries and values so narrow that their loops would be unrolled
are padded with zeros.
"""

import math
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from gpudsl.base.dtypes import F32, F64
from gpudsl.compiler.hardware import LARGE_BYTES, TINY
from gpudsl.compiler.lower.facts import squeezed
from gpudsl.compiler.schedule.matmul import LONGEST_PRODUCT
from gpudsl.graph import node
from gpudsl.graph.composites import call, instantiate
from gpudsl.graph.graph import Graph, Step, is_call
from gpudsl.graph.node import Node
from gpudsl.graph.primitives import Broadcast, Call, Constant, Map, Monoid, Reduce, Reshape
from gpudsl.graph.rewrite import Replacement, Rewriter, Rule, rewrite

SCORES = "_scores"  # The name for a matmul whose result goes into an attention.


@dataclass(frozen=True)
class Heads:
    """The shapes of attention that a device's emitter takes.

    Attributes:
        widest_bytes: Of one query, key or value, if it is to run at full speed.
        fewest_rows: Of queries.
    """

    widest_bytes: int
    fewest_rows: int

    def fit(self, result: Step, keys: int) -> bool:
        """Whether the emitter can take an attention with this result and so many keys."""
        return result.dtype in (F32, F64) and result.shape[-2] >= self.fewest_rows and keys > TINY

    def admit(self, result: Step, keys: int, depth: int) -> bool:
        """Whether it should, with queries so deep: for its speed, or else to save the scores' room.

        Separate products are faster for wide heads, and for few queries with very many keys.
        """
        *batch, rows, width = result.shape
        (least, most), itemsize = sorted((width, depth)), result.dtype.itemsize
        if rows < self.fewest_rows:
            return self.fit(result, keys) and least > TINY and most * itemsize <= self.widest_bytes
        if not (self.fit(result, keys) and least and most > TINY and depth <= LONGEST_PRODUCT):
            return False
        if least > TINY and most * itemsize <= self.widest_bytes and keys <= LONGEST_PRODUCT:
            return True
        is_large = math.prod(batch) * rows * keys * itemsize > LARGE_BYTES
        # Otherwise the scores and their weights are both stored.
        return is_large and 2 * rows * keys > (rows + keys) * (depth + width)


class _Match(NamedTuple):
    """The positions of the softmax's operand and of the product behind it."""

    scores: int
    product: int
    guarded: bool


def recognise_attention(heads: Heads, graph: Graph) -> Graph:
    """`graph` with each attention that `heads` admits as a call."""

    @cache
    def matches(body: Graph) -> tuple[dict[int, _Match], set[int]]:
        matcher = _Matcher(body, heads)
        found = {n: match for n in range(len(body.steps)) if (match := matcher.match(n))}
        return found, {match.product for match in found.values()}

    def replace(rewriter: Rewriter, step: Step) -> Replacement:
        assert isinstance(step.op, Call)
        attentions, products = matches(rewriter.source)
        if match := attentions.get(rewriter.position):
            weights, values = step.operands
            shape = rewriter.steps[weights].shape
            scores = rewriter.reshape(rewriter.replacement(match.scores), shape)
            return rewriter.expand(partial(_attend, guarded=match.guarded), scores, values)[0]
        if rewriter.position in products:
            return rewriter.expand(_scores, *step.operands)[0]
        return rewriter.keep(step)

    products = [step for _, step, _ in graph.nested() if is_call(step, "matmul")]
    return rewrite(graph, [Rule(Call, replace)]) if len(products) > 1 else graph


def _attend(scores: Node, values: Node, *, guarded: bool) -> list[Node]:
    (result,) = call("attention", scores, _padded(values, -1), guarded=guarded)
    return [node.take_ranges(result, [*map(range, result.shape[:-1]), range(values.shape[-1])])]


def _scores(queries: Node, keys: Node) -> list[Node]:
    operands = _padded(queries, -1), _padded(keys, -2)
    body = instantiate("matmul", tuple((x.shape, x.dtype) for x in operands)).body
    return node.call(Call(SCORES, body), operands)


def _padded(x: Node, axis: int) -> Node:
    """`x`, with zeros to make `axis` too long to unroll."""
    shape = list(x.shape)
    shape[axis] = TINY + 1 - shape[axis]
    if shape[axis] <= 0:
        return x
    zeros = node.broadcast(node.constant(np.zeros((), x.dtype)), tuple(shape))
    return node.concatenate([x, zeros], axis % len(shape))


def _matrices(step: Step) -> tuple[object, ...]:
    """The type of a batch of matrices, but for any batch axes of length 1."""
    return squeezed(step.shape[:-2]), step.shape[-2:], step.dtype


class _Matcher:
    def __init__(self, graph: Graph, heads: Heads) -> None:
        self.steps, self.use_counts, self.heads = graph.steps, graph.use_counts, heads

    def match(self, position: int) -> _Match | None:
        steps, result = self.steps, self.steps[position]
        if not is_call(result, "matmul"):
            return None
        weights = result.operands[0]
        keys = steps[weights].shape[-1]
        while steps[weights].op == Reshape() and self.use_counts[weights] == 1:
            (weights,) = steps[weights].operands
        if self.use_counts[weights] != 1 or steps[weights].shape[-1:] != (keys,):
            return None
        guarded = is_call(steps[weights], "softmax")
        scores = steps[weights].operands[0] if guarded else self.spelled_softmax(weights)
        if scores is None or (product := self.product_behind(scores)) is None:
            return None
        depth = steps[steps[product].operands[0]].shape[-1]
        return _Match(scores, product, guarded) if self.heads.admit(result, keys, depth) else None

    def operands(self, position: int, name: str) -> tuple[int, ...]:
        """Those of a step, if it is the scalar operation `name`."""
        return self.steps[position].operands if self.steps[position].op == Map(name) else ()

    def spelled_softmax(self, position: int) -> int | None:
        """The step of which this one is the softmax over the last axis, written out."""
        factors = self.operands(position, "multiply")
        forms = [(self.operands(position, "divide"), False), (factors, True), (factors[::-1], True)]
        for (weights, total), is_reciprocal in (form for form in forms if form[0]):
            if self.use_counts[weights] != 2:
                continue
            if self.row_reduction(total, "sum", is_reciprocal=is_reciprocal) != weights:
                continue
            for shifted in self.operands(weights, "exp"):
                pair = self.operands(shifted, "subtract")
                if pair and self.row_reduction(pair[1], "max") == pair[0]:
                    return pair[0]
        return None

    def row_reduction(
        self, position: int, monoid: Monoid, *, is_reciprocal: bool = False
    ) -> int | None:
        """The step `x`, if this one broadcasts `monoid` of each row of `x`, or its reciprocal."""
        if self.steps[position].op != Broadcast():
            return None
        (position,) = self.steps[position].operands
        shape, position = self.steps[position].shape, self.behind_reshapes(position)
        if is_reciprocal:
            pair = self.operands(position, "divide")
            if not (pair and self.is_one(pair[0])):
                return None
            position = self.behind_reshapes(pair[1])
        op, operands, reduced_shape, _ = self.steps[position]
        is_match = op == Reduce(monoid, (len(shape) - 1,)) and reduced_shape == shape
        return operands[0] if is_match else None

    def behind_reshapes(self, position: int) -> int:
        while self.steps[position].op == Reshape():
            (position,) = self.steps[position].operands
        return position

    def is_one(self, position: int) -> bool:
        op, _, _, dtype = self.steps[position]
        return isinstance(op, Constant) and op.value(dtype).item() == 1

    def product_behind(self, scores: int) -> int | None:
        """A matmul of the same type, from which only elementwise steps lead to `scores`."""
        pending, seen = [scores], {scores}
        for position in pending:
            step = self.steps[position]
            if is_call(step, "matmul") and _matrices(step) == _matrices(self.steps[scores]):
                return position
            if isinstance(step.op, Map | Reshape):
                pending += [operand for operand in step.operands if operand not in seen]
                seen.update(step.operands)
        return None
