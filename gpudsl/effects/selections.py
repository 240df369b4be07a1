"""`compress`, `filter`, `nonzero` and `unique_*`: the programs whose result shapes depend on data.

Each has two stages on the device, and between them the host reads one number: how many elements
there will be. The first stage keeps all that the second needs, so nothing is computed twice.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple, SupportsIndex, TypeAlias, TypeVar, overload

import numpy as np

from gpudsl.base.dtypes import BOOL, I64
from gpudsl.base.errors import InvalidShape
from gpudsl.base.location import caller
from gpudsl.effects.combinators import traverse
from gpudsl.effects.evaluation import force, to_host
from gpudsl.effects.program import GPU, Effect, errors_as_failures
from gpudsl.effects.transfers import compute
from gpudsl.graph import composites, node
from gpudsl.graph.node import Node
from gpudsl.kernels.combinators import filter_mask
from gpudsl.kernels.values import leaves, with_leaves
from gpudsl.runtime.session import Session
from gpudsl.tensor.arguments import axis_of
from gpudsl.tensor.axes import flat
from gpudsl.tensor.operands import converted, node_as, node_of
from gpudsl.tensor.tensor import AnyTensor, Tensor, Tensor1

A = TypeVar("A")
D = TypeVar("D", bound=np.generic)
_Of: TypeAlias = Tensor[D, *tuple[Any, ...]]


class UniqueCountsResult(NamedTuple):
    """What `unique_counts` gives. The fields are as in `UniqueAllResult`."""

    values: Tensor1[Any]
    counts: Tensor1[np.int64]


class UniqueInverseResult(NamedTuple):
    """What `unique_inverse` gives. The fields are as in `UniqueAllResult`."""

    values: Tensor1[Any]
    inverse_indices: _Of[np.int64]


class UniqueAllResult(NamedTuple):
    """What `unique_all` gives.

    Attributes:
        values: The distinct elements, sorted.
        indices: Where each first occurs in `x` flattened.
        inverse_indices: For each element of `x`, in its shape, its position in `values`.
        counts: How often each occurs.
    """

    values: Tensor1[Any]
    indices: Tensor1[np.int64]
    inverse_indices: _Of[np.int64]
    counts: Tensor1[np.int64]


class _Mask(NamedTuple):
    """A resident vector of bools, of which `total` are true."""

    flags: Node
    total: int

    def prefix_sum(self) -> Node:
        """The inclusive prefix sum of the flags."""
        return node.scan("sum", node.cast(self.flags, I64), 0)

    def compact(self, values: Node) -> Node:
        """Stream compaction: the elements of a vector where the mask is true.

        Each is scattered to the exclusive prefix sum of the flags. A kept element is the last to
        be written to its position, and those after the last kept one fall out of range.
        """
        places = node.apply("subtract", self.prefix_sum(), node.cast(self.flags, I64))
        return _scattered(values, places, self.total, ascending=True)

    def positions(self) -> Node:
        return self.compact(node.iota(self.flags.shape[0]))


def _scattered(values: Node, places: Node, length: int, *, ascending: bool) -> Node:
    blank = node.broadcast(converted(0, values.dtype), (length, 1))
    column = node.reshape(values, (*values.shape, 1))
    return flat(node.scatter("set", blank, places, column, ascending=ascending))


def _two_stages(flags: Node, needed: list[Node], finish: Callable[..., A]) -> GPU[A]:
    """Computes `flags` and `needed`, and then the tensors of `finish(mask, *needed)`."""
    total = node.reduce("sum", node.cast(flat(flags), I64), (0,))
    first: list[AnyTensor] = [Tensor(x) for x in (total, flags, *needed)]

    def action(session: Session) -> Any:
        count, resident, *rest = force(session, first)
        mask = _Mask(flat(resident._node), int(to_host(session, count)[0]))
        return force(session, finish(mask, *(x._node for x in rest)))

    return Effect(action, caller())


@overload
def compress(mask: object, x: _Of[D], /, axis: SupportsIndex | None = None) -> GPU[_Of[D]]: ...
@overload
def compress(mask: object, x: object, /, axis: SupportsIndex | None = None) -> GPU[AnyTensor]: ...
@errors_as_failures
def compress(mask: Any, x: Any, /, axis: SupportsIndex | None = None) -> GPU[AnyTensor]:
    """The program that gives the elements of `x` where `mask` is true, in order.

    With no `axis` it is NumPy's `x[mask]`: the mask has the shape of `x`, or of its leading axes,
    which become one. With an `axis` it is NumPy's `compress`: the mask is a vector, which picks
    positions of that axis and counts as false past its end.
    """
    flags, source = node_as(mask, BOOL), node_of(x)
    rank = len(flags.shape)
    if axis is None:
        if flags.shape != source.shape[:rank]:
            raise InvalidShape(
                f"compress: a mask of shape {flags.shape} fits neither {source.shape} nor its "
                "leading axes: give an axis to select along another"
            )
        along, shape = 0, (math.prod(flags.shape), *source.shape[rank:])
    elif rank == 1:
        along, shape = axis_of("compress", axis, len(source.shape)), source.shape
    else:
        raise InvalidShape(f"compress: with an axis the mask is a vector, not of {flags.shape}")

    def finish(mask: _Mask, resident: Node) -> AnyTensor:
        resident = node.reshape(resident, shape)
        if shape == mask.flags.shape:
            return Tensor(mask.compact(resident))
        positions = mask.positions()
        if mask.flags.shape[0] > shape[along]:
            positions = node.check_index(positions, along, shape[along])
        if not shape[along]:  # There is nothing to read, and the check fails for any position.
            zero = converted(0, source.dtype)
            resident = node.broadcast(zero, (*shape[:along], 1, *shape[along + 1 :]))
        return Tensor(node.gather(resident, positions, along))

    return _two_stages(flags, [source], finish)


@errors_as_failures
def nonzero(x: object, /) -> GPU[tuple[Tensor1[np.int64], ...]]:
    """The program that gives the positions of the non-zero elements: a vector for each axis."""
    flags = node_as(x, BOOL)
    if not flags.shape:
        raise InvalidShape("nonzero: a tensor of shape () has no positions: use x[None]")

    def finish(mask: _Mask) -> tuple[Tensor1[np.int64], ...]:
        rest, found = mask.positions(), []
        for size in reversed(flags.shape[1:]):
            found.append(node.apply("remainder", rest, size))
            rest = node.apply("floor_divide", rest, size)
        return tuple(Tensor(x) for x in (rest, *reversed(found)))

    return _two_stages(flags, [], finish)


def _unique(x: object, pick: Callable[[UniqueAllResult], A], *, with_order: bool) -> GPU[A]:
    """Only the fields that `pick` keeps are computed. Two of them need the sorting order."""
    source = node_of(x)
    vector = flat(source)
    (size,) = vector.shape
    order = node.argsort(vector, 0)
    if with_order:
        ordered = node.gather(vector, order, 0)
    else:  # A sort that carries no positions moves less.
        (ordered,) = composites.call("sort", vector, axis=0, descending=False)
    later, earlier = (node.take_ranges(ordered, [range(size)[k]]) for k in np.s_[1:, :-1])
    leading = node.broadcast(converted(True, BOOL), (min(size, 1),))
    is_new = node.concatenate([leading, node.apply("not_equal", later, earlier)], 0)

    def finish(mask: _Mask, ordered: Node, order: Node = order) -> A:
        starts, end = mask.positions(), node.broadcast(converted(size, I64), (min(size, 1),))
        stops = node.concatenate([node.take_ranges(starts, [range(1, mask.total)]), end], 0)
        ranks = node.apply("subtract", mask.prefix_sum(), 1)
        inverse = _scattered(ranks, order, size, ascending=False)
        fields = (
            node.gather(ordered, starts, 0),
            node.gather(order, starts, 0),
            node.reshape(inverse, source.shape),
            node.apply("subtract", stops, starts),
        )
        return pick(UniqueAllResult._make(map(Tensor, fields)))

    return _two_stages(is_new, [ordered, order] if with_order else [ordered], finish)


@overload
def unique_values(x: _Of[D], /) -> GPU[Tensor1[D]]: ...
@overload
def unique_values(x: object, /) -> GPU[Tensor1[Any]]: ...
@errors_as_failures
def unique_values(x: object, /) -> GPU[Tensor1[Any]]:
    """The program that gives the distinct elements of `x`, sorted.

    Each NaN is distinct, and they come last. The two zeros are one value, given as it first occurs.
    """
    return _unique(x, lambda found: found.values, with_order=False)


@errors_as_failures
def unique_counts(x: object, /) -> GPU[UniqueCountsResult]:
    """The program that gives `unique_values`, and how often each occurs."""
    return _unique(x, lambda all: UniqueCountsResult(all.values, all.counts), with_order=False)


@errors_as_failures
def unique_inverse(x: object, /) -> GPU[UniqueInverseResult]:
    """The program that gives `unique_values`, and the indices into them that make `x` again."""
    return _unique(
        x, lambda all: UniqueInverseResult(all.values, all.inverse_indices), with_order=True
    )


@errors_as_failures
def unique_all(x: object, /) -> GPU[UniqueAllResult]:
    """The program that gives `unique_values` with their first positions, inverse and counts."""
    return _unique(x, lambda found: found, with_order=True)


@overload
def filter(pred: Callable[[Any], object], x: _Of[D], /) -> GPU[Tensor1[D]]: ...
@overload
def filter(pred: Callable[[Any], object], x: object, /) -> GPU[Any]: ...
@errors_as_failures
def filter(pred: Callable[[Any], object], x: object, /) -> GPU[Any]:
    """The program that gives the elements for which `pred` holds, as a vector in row-major order.

    If `x` is a tuple of tensors, `pred` takes a tuple, and the result is one.
    """
    mask, tensors = filter_mask(pred, x)
    if not isinstance(tensors, tuple):
        return compress(mask, tensors)
    xs = list(leaves(tensors))
    kept = compute(mask).flat_map(lambda flags: traverse(lambda x: compress(flags, x), xs))
    return kept.map(lambda results: with_leaves(tensors, results))
