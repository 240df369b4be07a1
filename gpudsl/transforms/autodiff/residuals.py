"""Chooses the residuals of a loop: the values of a pass that are saved for its backward pass.

Whatever is not saved is computed again. A product, a reduction or an inner loop is saved, unless
it is far larger than the pass's inputs. Of cheaper work, the side with the fewer bytes is saved. So
a pass that reads one element of a large carry saves that element, and one that makes all pairs of
its carry saves the carry.
"""

import math
from collections.abc import Collection, Iterable, Sequence

from gpudsl.graph.graph import is_multi_result
from gpudsl.graph.node import Node
from gpudsl.graph.primitives import Call, Reduce, Result, Scan, Sort
from gpudsl.transforms.dependence import can_fail
from gpudsl.transforms.ops.contractions import Contraction
from gpudsl.transforms.ops.convolutions import Convolution
from gpudsl.transforms.ops.recurrences import Recurrence

_COSTLY = Call | Contraction | Convolution | Recurrence | Reduce | Result | Scan | Sort
_MOST_GROWTH = 4  # A costly value that is so many times the largest input is computed again.


def nbytes(xs: Iterable[Node]) -> int:
    """The room that they take."""
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in xs)


def choose_residuals(
    results: Sequence[Node],
    cotangents: Collection[Node],
    number: Node,
    carry: dict[Node, Node],
    since: int,
    turned: int,
) -> list[Node]:
    """The nodes from which, with the pass's `number` and `cotangents`, `results` can be computed.

    `carry` has the next value for each input of the pass. That is the input of the following
    pass, so if the input is saved it is free. Nodes from before `since` are invariant. Checks
    from after `turned` belong to the backward pass, and stay there.
    """
    order = _ancestors(results, since, ())
    captured = (y for x in order for y in x.operands if y.serial < since)
    largest = max(nbytes([x]) for x in (number, *carry, *captured))
    backward, cuts = set(cotangents), {x: frozenset([x]) for x in carry}
    cuts[number] = frozenset()
    for x in order:
        if not backward.isdisjoint(x.operands) or (x.serial > turned and can_fail(x)):
            backward.add(x)
        elif varying := [cuts[y] for y in x.operands if y in cuts]:
            cut, size = frozenset[Node]().union(*varying), nbytes([x])
            is_costly = isinstance(x.op, _COSTLY) and size <= _MOST_GROWTH * largest
            is_saved = (is_costly or size < nbytes(cut)) and not is_multi_result(x.op)
            cuts[x] = frozenset([x]) if is_saved else cut
    needed = {y for x in backward for y in x.operands} | set(results)
    saved = frozenset[Node]().union(*(cuts[x] for x in needed if x in cuts))
    available = {*saved, *(carry[x] for x in saved if x in carry and carry[x] in cuts)}
    # What is cheap to make from the others is not saved after all.
    derivable = {number}
    for x in order:
        given = (y in available or y in derivable or y not in cuts for y in x.operands)
        if x in cuts and x.operands and not isinstance(x.op, _COSTLY) and all(given):
            derivable.add(x)
    stops = (available - derivable) | {carry[x] for x in saved if x in carry and cuts.get(carry[x])}
    return [x for x in _ancestors(results, since, stops) if x in stops]


def _ancestors(roots: Sequence[Node], since: int, stops: Collection[Node]) -> list[Node]:
    """The nodes after `since` that `roots` need, as far back as `stops`, oldest first."""
    found = {x for x in roots if x.serial > since}
    stack = list(found)
    while stack:
        if (x := stack.pop()) not in stops:
            stack += (new := [y for y in x.operands if y.serial > since and y not in found])
            found.update(new)
    return sorted(found, key=lambda x: x.serial)
