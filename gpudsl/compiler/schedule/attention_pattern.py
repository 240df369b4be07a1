"""Finds attention in a graph, however its softmax is spelled, and makes it the composite.

    s = f(q @ k)                  s = f(Call("_scores")(q, k))
    softmax(s) @ v          ->    Call("attention")(s, v)

`f` is any elementwise work. The softmax is `nn.softmax` or, for `e = exp(s - max(s))`, either
`e / sum(e)` or `e * (1 / sum(e))`.
"""

from functools import cache
from typing import NamedTuple

from gpudsl.base.dtypes import F32, F64
from gpudsl.compiler.hardware import TINY
from gpudsl.compiler.schedule.matmul import LONGEST_PRODUCT, is_call
from gpudsl.graph.composites import instantiate
from gpudsl.graph.graph import Graph, Step
from gpudsl.graph.primitives import Broadcast, Call, Constant, Map, Monoid, Reduce, Reshape
from gpudsl.graph.rewrite import Replacement, Rewriter, Rule, rewrite

SCORES = "_scores"  # The name for a matmul whose result goes into an attention.


class Heads(NamedTuple):
    """The shapes of attention that a device's emitter takes.

    Attributes:
        widest_bytes: Of one query, key or value.
        fewest_rows: Of queries.
    """

    widest_bytes: int
    fewest_rows: int

    def admit(self, result: Step, keys: int, *depths: int) -> bool:
        """Whether it takes an attention with this result, so many keys, and queries so deep."""
        *_, rows, width = result.shape
        return (
            result.dtype in (F32, F64)
            and rows >= self.fewest_rows
            and min(keys, width, *depths) > TINY
            and max((width, *depths)) * result.dtype.itemsize <= self.widest_bytes
            and keys <= LONGEST_PRODUCT
        )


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
            weights, values = (rewriter.steps[operand] for operand in step.operands)
            scores = rewriter.reshape(rewriter.replacement(match.scores), weights.shape)
            attributes = (("guarded", match.guarded),)
            op = instantiate("attention", (weights.type, values.type), attributes)
            return rewriter.add(op, [scores, step.operands[1]], step.shape, step.dtype)
        is_scores = rewriter.position in products
        return rewriter.keep(step._replace(op=Call(SCORES, step.op.body)) if is_scores else step)

    products = [step for _, step, _ in graph.nested() if is_call(step, "matmul")]
    return rewrite(graph, [Rule(Call, replace)]) if len(products) > 1 else graph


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
            if is_call(step, "matmul") and step.type == self.steps[scores].type:
                return position
            if isinstance(step.op, Map | Reshape):
                pending += [operand for operand in step.operands if operand not in seen]
                seen.update(step.operands)
        return None
