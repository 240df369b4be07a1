"""What the attention specialists of all devices share: their claim, and the online softmax."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Self, TypeVar

from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.fusion.affine import Axis
from gpudsl.compiler.hardware import TINY
from gpudsl.compiler.loops.builder import Term
from gpudsl.compiler.loops.exponentials import exp
from gpudsl.compiler.loops.floats import at_least
from gpudsl.compiler.lower.contractions import contract
from gpudsl.compiler.lower.ops import Contraction
from gpudsl.compiler.schedule.attention_pattern import SCORES, Heads, recognise_attention
from gpudsl.compiler.schedule.context import backward_slice
from gpudsl.compiler.schedule.interface import Specialist
from gpudsl.compiler.schedule.matmul import LONGEST_PRODUCT, NO_ROW, strides
from gpudsl.graph.graph import Graph, Step, is_call
from gpudsl.graph.primitives import Call
from gpudsl.graph.rewrite import Rewriter

R = TypeVar("R")

_LABEL = "attend"
RUN = 256  # The most terms of a score, or runs of keys, that are added one after another.


class Attention(NamedTuple):
    """The kernel's value `result` is the sum over the axis `key` of `softmax(score) * value`.

    Attributes:
        guarded: Whether a row of -inf gives zeros and +inf scores share a row. Else both give NaN.
        product: The value that `score` is made from: the sum over the axis `depth` of
            `left * right`. All four are None if fusion has left that product to another kernel.
    """

    result: int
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

    @classmethod
    def find(cls, kernel: k.Kernel) -> Self | None:
        """The attention that the kernel is built around, which only a specialist can emit."""
        values = kernel.values
        for value_id, (op, operands, _) in enumerate(values):
            if isinstance(op, k.Fold) and op.contraction and op.label == _LABEL:
                score, value = values[operands[0]].operands
                row, column = (NO_ROW, *kernel.grid)[-2:]
                guarded = bool(dict(op.contraction.attributes)["guarded"])
                fields = value_id, score, value, row, column, op.axes[0], guarded
                sources = (x for y in backward_slice(kernel, [score]) for x in values[y].operands)
                for product in (score, *sources):
                    inner, terms, _ = values[product]
                    if isinstance(inner, k.Fold):
                        left, right = values[terms[0]].operands
                        return cls(*fields, product, left, right, inner.axes[0])
                return cls(*fields)
        return None

    def contraction(self, kernel: k.Kernel) -> Contraction:
        """The operation that the kernel's `result` comes from."""
        fold = kernel.values[self.result].op
        assert isinstance(fold, k.Fold)
        assert fold.contraction is not None
        return fold.contraction

    def with_rows(self, kernel: k.Kernel) -> tuple[k.Kernel, Self]:
        """The kernel with an axis for its queries, and its attention.

        With one query for each head, heads that share their keys and values count as the queries.
        """
        limit, shared = kernel.axes[self.key].limit, (self.right, self.value)
        differ = any(strides(kernel, x, self.row) for x in shared if x is not None)
        differ = differ or self.row == NO_ROW or bool(limit and limit.stride(self.row))
        if not differ or self.contraction(kernel).has_rows:
            return kernel, self
        row, axes = len(kernel.axes), (*kernel.axes, Axis(1, None))
        grid = (*kernel.grid[:-1], row, self.column)
        return kernel._replace(axes=axes, grid=grid), self._replace(row=row)

    def final_result(self, mean: Term, top: Term, total: Term) -> Term:
        """A query's result, from its weighted mean, its largest score and its total weight."""
        return mean if self.guarded else ((top == math.inf) | (total == 0.0)).select(math.nan, mean)


def attending(step: Step) -> Contraction:
    """The operation that a call of `attention` is lowered to."""
    assert isinstance(step.op, Call)
    return Contraction(_LABEL, step.op.attributes, chain="consumer", has_rows=step.shape[-2] > 1)


def attention_specialists(
    heads: Heads, emit: Callable[[k.Kernel], R | None]
) -> list[Specialist[R]]:
    """For an attention and for its scores, which fuse back to back into one kernel."""

    def claims(graph: Graph, step: Step) -> bool:
        is_attention = is_call(step, "attention") and step.shape[-1] > TINY
        return is_attention and heads.fit(step, graph.steps[step.operands[0]].shape[-1])

    def lower(rewriter: Rewriter, step: Step) -> int:
        return contract(rewriter, step, attending(step))

    def lower_scores(rewriter: Rewriter, step: Step) -> int:
        return contract(rewriter, step, Contraction(chain="producer", has_rows=step.shape[-2] > 1))

    # Scores that get a kernel of their own are left to the matmul specialists.
    return [
        Specialist(claims, lower, emit, partial(recognise_attention, heads), factors=(1,)),
        Specialist(lambda _, step: is_call(step, SCORES), lower_scores, lambda kernel: None),
    ]


def key_runs(keys: int) -> list[int]:
    """The lengths of the nested runs that so many keys are cut into, longest first.

    Each run has a softmax of its own, which is merged into that of the run around it. The rounding
    error therefore grows with the logarithm of the number of keys.
    """
    lengths, length = list[int](), LONGEST_PRODUCT
    while length < keys:
        lengths, length = [length, *lengths], length * RUN
    return lengths


def normaliser(total: Term) -> Term:
    """The reciprocal of a total weight, which is 0 or at least 1. It is finite for 0."""
    return total.like(1.0) / at_least(total, 0.5)


def merge_runs(
    a: tuple[Term, Term], b: tuple[Term, Term], *, normaliser: Callable[[Term], Term] = normaliser
) -> tuple[Term, Term, Term, Term]:
    """From the maximum and total weight of two runs: those of both, and each run's share."""
    top = running_max(a[0], b[0])
    first, second = (total * softmax_weight(maximum, top) for maximum, total in (a, b))
    scale = normaliser(first + second)
    return top, first + second, first * scale, second * scale


def softmax_weight(score: Term, top: Term, exp: Callable[[Term], Term] = exp) -> Term:
    """`exp(score - top)` for the running maximum `top`, where `inf - inf` counts as 0."""
    return exp((score == top).select(0.0, score - top))


def running_max(top: Term, score: Term) -> Term:
    """The next running maximum, which is never NaN."""
    return (score > top).select(score, top)
