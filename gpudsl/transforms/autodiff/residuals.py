"""Chooses the residuals of a loop's pass or of a branch: what is saved for its backward pass.

Whatever is not saved is computed again. A product, a reduction or an inner loop is saved, unless
it is far larger than the pass's inputs. Of cheaper work, the side with the fewer bytes is saved. So
a pass that reads one element of a large carry saves that element, and one that makes all pairs of
its carry saves the carry.
"""

import math
from collections.abc import Collection, Iterable, Sequence

from gpudsl.graph.graph import is_multi_result
from gpudsl.graph.node import Node
from gpudsl.graph.primitives import Call, Gather, Reduce, Result, Scan, Sort
from gpudsl.transforms.control import Counter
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
    carry: dict[Node, Node],
    since: int,
    turned: int,
    counter: Node | None = None,
) -> list[Node]:
    """The nodes from which, with the cotangents and any loop's `counter`, `results` follow.

    `carry` has the next value for each input of the pass. That is the input of the following
    pass, so if the input is saved it is free. Nodes from before `since` are invariant, and those
    from after `turned` were built by the transpose, and are never saved.
    """
    order, free = _ancestors(results, since, ()), {counter} if counter else set()
    captured = (y for x in order for y in x.operands if y.serial < since)
    largest = max(nbytes([x]) for x in (*carry, *captured))
    passes = counter.op.trips if counter and isinstance(counter.op, Counter) else 1
    backward, cuts = set[Node](), {x: frozenset([x]) for x in carry}
    cuts |= dict.fromkeys(free, frozenset())
    sparse: set[Node] = set()
    for x in order:
        if x.serial > turned:
            backward.add(x)
        elif isinstance(x.op, Gather) and _MOST_GROWTH * passes * nbytes([x]) <= nbytes(
            x.operands[:1]
        ):
            cuts[x] = frozenset([x])  # So that a loop around this one need not keep its source.
            sparse.add(x)
        elif varying := [cuts[y] for y in x.operands if y in cuts]:
            cut, size = frozenset[Node]().union(*varying), nbytes([x])
            is_costly = isinstance(x.op, _COSTLY) and size <= _MOST_GROWTH * largest
            is_saved = (is_costly or size < nbytes(cut)) and not is_multi_result(x.op)
            cuts[x] = frozenset([x]) if is_saved else cut
    needed = {y for x in backward for y in x.operands} | set(results)
    saved = frozenset[Node]().union(*(cuts[x] for x in needed if x in cuts))
    available = {*saved, *(carry[x] for x in saved if x in carry and carry[x] in cuts)}
    # What is cheap to make from the others is not saved after all.
    derivable = set(free)
    for x in order:
        given = (y in available or y in derivable or y not in cuts for y in x.operands)
        is_cheap = x.operands and not (isinstance(x.op, _COSTLY) or x in sparse)
        if x in cuts and is_cheap and all(given):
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
