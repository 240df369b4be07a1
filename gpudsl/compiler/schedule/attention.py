"""How an attention specialist recognises its work, in a graph and then in a kernel.

The work is `softmax(scores) @ values`, where the scores are any elementwise function of a product.
The softmax is `nn.softmax`, or is written out as `e / sum(e)` for `e = exp(x - max(x))`.
"""

import math
from collections import Counter
from typing import NamedTuple

from gpudsl.base.dtypes import F32, F64
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.hardware import TINY
from gpudsl.compiler.loops.builder import Term
from gpudsl.compiler.loops.exponentials import exp
from gpudsl.compiler.lower.facts import ATTENTION, GUARDED_ATTENTION, SCORES
from gpudsl.compiler.schedule.context import backward_slice
from gpudsl.compiler.schedule.matmul import LONGEST_PRODUCT
from gpudsl.graph.graph import Graph, Step
from gpudsl.graph.primitives import (
    Branch,
    Broadcast,
    Call,
    Input,
    Loop,
    Map,
    Monoid,
    Primitive,
    Reduce,
    Reshape,
)


class Heads(NamedTuple):
    """The shapes that a specialist takes.

    Attributes:
        widest_bytes: Of one query, key or value.
        fewest_rows: Of queries.
    """

    widest_bytes: int
    fewest_rows: int


class Attention(NamedTuple):
    """Value `at` of a kernel is the sum over `key` of `softmax(score) * value`.

    Attributes:
        product: The fold that `score` is made from: the sum over `depth` of `left * right`. All
            four are None if fusion has left that product to another kernel.
        guarded: Whether a row of -inf gives zeros and +inf scores share a row. Else both give NaN.
    """

    at: int
    score: int
    value: int
    row: int
    column: int
    key: int
    guarded: bool
    product: int | None = None
    left: int | None = None
    right: int | None = None
    depth: int | None = None


def claims_attention(graph: Graph, step: Step) -> bool:
    """Whether this is one of the calls that `with_attention` makes."""
    return isinstance(step.op, Call) and step.op.name in (ATTENTION, GUARDED_ATTENTION, SCORES)


def with_attention(graph: Graph, heads: Heads) -> Graph:
    """`graph` with each attention as a call on its scores and values. No step changes its place."""
    steps = list(graph.steps)
    users = Counter([*graph.outputs, *(each for step in steps for each in step.operands)])
    for at, step in enumerate(graph.steps):
        match step.op:
            case Loop(body, trips):
                steps[at] = step._replace(op=Loop(with_attention(body, heads), trips))
            case Branch(bodies):
                inner = tuple(with_attention(each, heads) for each in bodies)
                steps[at] = step._replace(op=Branch(inner))
            case Call("matmul") if step.dtype in (F32, F64) and step.nbytes:
                for changed, new in _Matcher(graph, users, heads).rewrite(at).items():
                    steps[changed] = new
    return graph if steps == list(graph.steps) else Graph(tuple(steps), graph.outputs)


class _Matcher(NamedTuple):
    graph: Graph
    users: Counter[int]
    heads: Heads

    def rewrite(self, at: int) -> dict[int, Step]:
        steps = self.graph.steps
        step = steps[at]
        weights, values = step.operands
        keys = steps[weights].shape[-1]
        while steps[weights].op == Reshape() and self.users[weights] == 1:
            (weights,) = steps[weights].operands
        found = self.softmax(weights) if self.users[weights] == 1 else None
        if found is None or steps[weights].shape[-1] != keys:
            return {}
        name, scores = found
        product = self.product_behind(scores)
        if product is None:
            return {}
        widths = steps[steps[product].operands[0]].shape[-1], step.shape[-1]
        if min(keys, *widths) <= TINY or step.shape[-2] < self.heads.fewest_rows:
            return {}
        if max(widths) * step.dtype.itemsize > self.heads.widest_bytes or keys > LONGEST_PRODUCT:
            return {}
        inner = steps[product].op
        assert isinstance(inner, Call)
        call = Call(name, self.part(at, (scores, values)))
        return {
            at: step._replace(op=call, operands=(scores, values)),
            product: steps[product]._replace(op=Call(SCORES, inner.body)),
        }

    def operands(self, at: int | None, op: Primitive) -> tuple[int, ...] | tuple[None, None]:
        step = None if at is None else self.graph.steps[at]
        return step.operands if step and step.op == op else (None, None)

    def softmax(self, at: int) -> tuple[str, int] | None:
        """Which softmax over the last axis step `at` is, and of what."""
        op, operands, _, _ = self.graph.steps[at]
        if isinstance(op, Call) and op.name == "softmax":
            return GUARDED_ATTENTION, operands[0]
        grown, total = self.operands(at, Map("divide"))
        x, top = self.operands(self.operands(grown, Map("exp"))[0], Map("subtract"))
        if x is None or grown is None or self.users[grown] != 2:
            return None
        is_softmax = self.of_rows(total, "sum") == grown and self.of_rows(top, "max") == x
        return (ATTENTION, x) if is_softmax else None

    def of_rows(self, at: int | None, monoid: Monoid) -> int | None:
        """The step whose rows are each reduced by `monoid`, and spread out again, in step `at`."""
        steps, reduced = self.graph.steps, self.operands(at, Broadcast())[0]
        if reduced is None:
            return None
        shape = steps[reduced].shape
        while steps[reduced].op == Reshape():
            (reduced,) = steps[reduced].operands
        source = self.operands(reduced, Reduce(monoid, (len(shape) - 1,)))[0]
        return source if steps[reduced].shape == shape else None

    def product_behind(self, at: int) -> int | None:
        """A product of the same size and type, from which only elementwise steps lead to `at`."""
        steps, pending, seen = self.graph.steps, [at], {at}
        for each in pending:
            op, operands, shape, dtype = steps[each]
            if isinstance(op, Call) and op.name == "matmul":
                if (shape, dtype) == steps[at][2:]:
                    return each
            elif isinstance(op, Map | Reshape):
                pending += [x for x in operands if x not in seen]
                seen.update(operands)
        return None

    def part(self, output: int, inputs: tuple[int, ...]) -> Graph:
        """The steps from `inputs` to `output`."""
        steps, needed = self.graph.steps, [output]
        for at in needed:
            needed += [x for x in dict.fromkeys(steps[at].operands) if x not in (*inputs, *needed)]
        order = [*inputs, *sorted(needed)]
        new = {old: at for at, old in enumerate(order)}
        leaves = [Step(Input(n), (), *steps[x][2:]) for n, x in enumerate(inputs)]
        rest = [
            steps[at]._replace(operands=tuple(new[x] for x in steps[at].operands))
            for at in sorted(needed)
        ]
        return Graph((*leaves, *rest), (len(order) - 1,))


def find_attention(kernel: k.Kernel) -> Attention | None:
    """The attention that the kernel is built around. Only a specialist can emit such a kernel."""
    for at, (op, operands, _) in enumerate(kernel.values):
        if isinstance(op, k.Attend):
            score, value = kernel.values[operands[0]].operands
            row, column = kernel.grid[-2:]
            found = Attention(at, score, value, row, column, op.axes[0], op.guarded)
            behind = [
                score,
                *(x for y in backward_slice(kernel, [score]) for x in kernel.values[y].operands),
            ]
            for product in behind:
                inner, terms, _ = kernel.values[product]
                if isinstance(inner, k.Fold):
                    left, right = kernel.values[terms[0]].operands
                    depth = inner.axes[0]
                    return found._replace(product=product, left=left, right=right, depth=depth)
            return found
    return None


def weight(score: Term, top: Term) -> Term:
    """`exp(score - top)` for the largest score so far, where an infinity less itself is 0."""
    return exp((score == top).select(0.0, score - top))


def larger(top: Term, score: Term) -> Term:
    """The largest score so far, which is never NaN."""
    return (score > top).select(score, top)


def settled(found: Attention, mean: Term, top: Term, total: Term) -> Term:
    """The result for a query, given its largest score and its total weight."""
    return mean if found.guarded else ((top == math.inf) | (total == 0.0)).select(math.nan, mean)
