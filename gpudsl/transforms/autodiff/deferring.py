"""Takes the products that a backward loop only adds up out of that loop.

    for i in passes:                          for i in passes:
        dw += h[i].T @ g[i]          ->           stack g[i]
                                              dw += einsum("ibj,ibk->jk", h, g)

One long product runs at full speed, where each short one reads and writes all of `dw`.
"""

from collections.abc import Sequence
from typing import NamedTuple

from gpudsl.graph.node import Node, apply
from gpudsl.graph.primitives import Map
from gpudsl.transforms.autodiff.residuals import nbytes
from gpudsl.transforms.ops.contractions import Contraction, Labelled, contract, without_views
from gpudsl.transforms.ops.products import Product

_MOST_GROWTH = 2  # The factors of a pass may take so many times the room of their product.


class Deferred(NamedTuple):
    """A term of a running sum: the product of two `factors`, whose axes have these `labels`."""

    factors: Sequence[Labelled]
    labels: tuple[int, ...]

    def added_to(self, total: Node, stacks: Sequence[Node]) -> Node:
        """`total` plus the terms of all passes, given a stack of each factor."""
        passes = 1 + max(0, *self.labels, *self.factors[0].labels, *self.factors[1].labels)
        a, b = (
            Labelled(x, (passes, *factor.labels))
            for x, factor in zip(stacks, self.factors, strict=True)
        )
        return apply("add", total, contract(a, b, self.labels, total.shape))


def without_products(total: Node, start: Node) -> tuple[Node, list[Deferred]]:
    """Splits `total`, which is `start` plus the terms of a pass, into the deferred and the rest."""
    terms: list[Node] = []
    rest = total
    while rest.op == Map("add"):
        rest, term = rest.operands
        terms.insert(0, term)
    deferred = [_as_deferred(term) for term in terms]
    if rest is not start or not any(deferred):
        return total, []
    for term, found in zip(terms, deferred, strict=True):
        rest = rest if found else apply("add", rest, term)
    return rest, list(filter(None, deferred))


def _as_deferred(term: Node) -> Deferred | None:
    axes = tuple(range(len(term.shape)))
    x, labels = without_views(Labelled(term, axes), ())
    if isinstance(x.op, Contraction):
        named = dict(zip(x.op.result, labels, strict=True))
        sides = ([named.get(k, len(axes) + k) for k in side] for side in (x.op.left, x.op.right))
        factors = [Labelled(y, tuple(side)) for y, side in zip(x.operands, sides, strict=True)]
    elif x.op == Product("multiply") and all(y.shape for y in x.operands):
        factors = [without_views(Labelled(y, labels), labels) for y in x.operands]
        if any(nbytes([y]) == nbytes([x]) for y, _ in factors):
            return None  # It is no outer product.
    else:
        return None
    is_small = nbytes(y for y, _ in factors) <= _MOST_GROWTH * nbytes([term])
    return Deferred(factors, axes) if is_small else None
