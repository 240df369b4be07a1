"""What the attention specialists of all devices share: their claim, and the online softmax."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.loops.builder import Term
from gpudsl.compiler.loops.exponentials import exp
from gpudsl.compiler.lower.contractions import contract
from gpudsl.compiler.lower.ops import Contraction
from gpudsl.compiler.schedule.attention_pattern import SCORES, Heads, recognise_attention
from gpudsl.compiler.schedule.context import backward_slice
from gpudsl.compiler.schedule.interface import Specialist
from gpudsl.graph.graph import Graph, Step
from gpudsl.graph.primitives import Call
from gpudsl.graph.rewrite import Rewriter

R = TypeVar("R")

_LABEL = "attend"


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


def attention_specialists(
    heads: Heads, emit: Callable[[k.Kernel], R | None]
) -> list[Specialist[R]]:
    """For an attention and for its scores, which fuse back to back into one kernel."""

    def claims(graph: Graph, step: Step) -> bool:
        if not (isinstance(step.op, Call) and step.op.name == "attention"):
            return False
        return heads.admit(step, graph.steps[step.operands[0]].shape[-1])

    def claims_scores(graph: Graph, step: Step) -> bool:
        return isinstance(step.op, Call) and step.op.name == SCORES

    def lower(rewriter: Rewriter, step: Step) -> int:
        assert isinstance(step.op, Call)
        return contract(rewriter, step, Contraction(_LABEL, step.op.attributes, chain="consumer"))

    # Scores that get a kernel of their own are left to the matmul specialists.
    lower_scores = partial(contract, op=Contraction(chain="producer"))
    return [
        Specialist(claims, lower, emit, partial(recognise_attention, heads), factors=(1,)),
        Specialist(claims_scores, lower_scores, lambda kernel: None),
    ]


def find_attention(kernel: k.Kernel) -> Attention | None:
    """The attention that the kernel is built around. Only a specialist can emit such a kernel."""
    for value_id, (op, operands, _) in enumerate(kernel.values):
        if isinstance(op, k.Fold) and op.contraction and op.label == _LABEL:
            score, value = kernel.values[operands[0]].operands
            (row, column), guarded = kernel.grid[-2:], dict(op.contraction.attributes)["guarded"]
            found = Attention(value_id, score, value, row, column, op.axes[0], bool(guarded))
            behind = (x for y in backward_slice(kernel, [score]) for x in kernel.values[y].operands)
            for product in (score, *behind):
                inner, terms, _ = kernel.values[product]
                if isinstance(inner, k.Fold):
                    left, right = kernel.values[terms[0]].operands
                    depth = inner.axes[0]
                    return found._replace(product=product, left=left, right=right, depth=depth)
            return found
    return None


def softmax_weight(score: Term, top: Term) -> Term:
    """`exp(score - top)` for the running maximum `top`, where `inf - inf` counts as 0."""
    return exp((score == top).select(0.0, score - top))


def running_max(top: Term, score: Term) -> Term:
    """The next running maximum, which is never NaN."""
    return (score > top).select(score, top)


def final_result(found: Attention, mean: Term, top: Term, total: Term) -> Term:
    """A query's result, from its weighted mean, its largest score and its total weight."""
    return mean if found.guarded else ((top == math.inf) | (total == 0.0)).select(math.nan, mean)
