"""Transposed convolution, as a sub-pixel convolution: no zeros are put between the inputs.

Input `i` reaches output `i * stride + k * dilation` through element `k` of a filter. So outputs
that are a stride apart, which make a *phase*, all use the same subset of each filter. Subsets of
one size become the filters of an ordinary convolution, whose results are then interleaved.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from gpudsl.base.errors import InvalidArgument
from gpudsl.base.integers import ceil_div
from gpudsl.graph import node
from gpudsl.graph.node import Node
from gpudsl.graph.windows import WindowAxis, windows

Correlate: TypeAlias = Callable[[Node, Node, Sequence[WindowAxis]], Node]
_Part: TypeAlias = tuple[Node, Sequence[range]]

# Each part takes a step of the graph, and a few numbers in a file could ask for any number of them.
_MOST_PARTS = 4096


class TransposedAxis(NamedTuple):
    """One axis: its filters have `size` elements, and `length` outputs follow those `cropped`."""

    size: int
    stride: int
    dilation: int
    cropped: int
    length: int

    @property
    def period(self) -> int:
        """The distance between the elements of a filter that belong to one phase."""
        return self.stride // math.gcd(self.stride, self.dilation)

    @property
    def phases(self) -> int:
        """How many phases have any element. The other outputs are zeros."""
        return min(self.period, self.size)

    @property
    def strides(self) -> int:
        """How many whole strides cover the output."""
        return ceil_div(self.length, self.stride)

    def taps(self, phase: int) -> int:
        """The elements in a phase. None has more than the first."""
        return ceil_div(self.size - phase, self.period)

    def place(self, element: int) -> tuple[int, int]:
        """The stride, and the slot in it, that input 0 reaches by that element of a filter."""
        return divmod(element * self.dilation - self.cropped, self.stride)


class _Run(NamedTuple):
    """Some `phases`, whose results at `positions` go to these `slots` of each stride."""

    phases: range
    positions: range
    slots: range


class _Phases(NamedTuple):
    """Consecutive `phases` of an axis, which all have the same number of taps."""

    axis: TransposedAxis
    phases: range

    def window(self, inputs: int) -> tuple[range, WindowAxis]:
        """Which of so many `inputs` their ordinary convolution reads, and its geometry."""
        axis, phases = self
        taps, step = axis.taps(phases[0]), axis.dilation * axis.period // axis.stride
        start = -axis.place(phases[-1])[0] - (taps - 1) * step
        stop = axis.strides - axis.place(phases[0])[0]
        before, after = max(min(stop, 0) - start, 0), max(stop - max(start, inputs), 0)
        return range(inputs)[max(start, 0) : max(stop, 0)], WindowAxis(taps, 1, step, before, after)

    def runs(self) -> Iterator[_Run]:
        """Them, counted from the first, in groups that start in the same stride."""
        axis, phases = self
        last, _ = axis.place(phases[-1])
        done = 0
        while rest := phases[done:]:
            shift, slot = axis.place(rest[0])
            slots = range(slot, axis.stride, axis.dilation)[: len(rest)]
            positions = range(last - shift, last - shift + axis.strides)
            yield _Run(range(done, done + len(slots)), positions, slots)
            done += len(slots)


def transposed_convolution(
    x: Node, w: Node, axes: Sequence[TransposedAxis], correlate: Correlate
) -> Node:
    """`(N, G, O, *lengths)` from `(N, G, C, *spatial)` and the filters `(G, O, C, *window)`."""
    leading = (*x.shape[:2], w.shape[1])
    shape = (*leading, *(size for axis in axes for size in (axis.strides, axis.stride)))
    if math.prod(map(_count_runs, axes)) > _MOST_PARTS:
        raise InvalidArgument(
            f"a transposed convolution interleaves at most {_MOST_PARTS:,} parts, and this has "
            "more: make its window, its stride or its dilation smaller"
        )
    parts: list[_Part] = []
    if any(axis.phases < axis.stride for axis in axes):
        zeros = node.broadcast(node.constant(np.zeros((), x.dtype)), shape)
        parts.append((zeros, list(map(range, shape))))
    for chosen in itertools.product(*map(_by_taps, axes)):
        reads, geometry = zip(*map(_Phases.window, chosen, x.shape[3:]), strict=True)
        images = node.take_ranges(x, [*map(range, x.shape[:3]), *reads])
        parts += _interleaved(correlate(images, _split(w, chosen), geometry), leading, chosen)
    covered = (*leading, *(axis.strides * axis.stride for axis in axes))
    kept = (*leading, *(axis.length for axis in axes))
    result = node.reshape(node.assemble(shape, parts), covered)
    return node.take_ranges(result, list(map(range, kept)))


def _count_runs(axis: TransposedAxis) -> int:
    """How many runs an axis has. It stops counting once there are too many."""
    runs = (run for each in _by_taps(axis) for run in each.runs())
    return len(list(itertools.islice(runs, _MOST_PARTS + 1)))


def _by_taps(axis: TransposedAxis) -> list[_Phases]:
    """The phases with the most taps, and any that have one fewer."""
    phases, longer = range(axis.phases), axis.size % axis.period
    return [_Phases(axis, each) for each in (phases[:longer], phases[longer:]) if each]


def _split(filters: Node, chosen: Sequence[_Phases]) -> Node:
    """`(G, O, C, *window)` as `(G, O * phases, C, *taps)`, flipped."""
    (groups, outputs, channels, *_), rank = filters.shape, len(chosen)
    elements = (range(phases[0], axis.size) for axis, phases in chosen)
    filters = node.take_ranges(filters, [*map(range, filters.shape[:3]), *elements])
    filters = windows(filters, [WindowAxis(len(p), axis.period, 1, 0, 0) for axis, p in chosen], 0)
    taps, phases = range(3, 3 + rank), range(3 + rank, 3 + 2 * rank)
    flipped = [range(n)[:: -1 if k in taps else 1] for k, n in enumerate(filters.shape)]
    outputs *= math.prod(filters.shape[3 + rank :])
    shape = (groups, outputs, channels, *filters.shape[3 : 3 + rank])
    order = (0, 1, *phases, 2, *taps)
    return node.reshape(node.transpose(node.take_ranges(filters, flipped), order), shape)


def _interleaved(sums: Node, leading: Sequence[int], chosen: Sequence[_Phases]) -> Iterator[_Part]:
    """`(N, G, O * phases, *positions)` as parts of `(N, G, O)` by each axis's strides and slots."""
    rank, whole = len(chosen), list(map(range, leading))
    sums = node.reshape(sums, (*leading, *(len(x.phases) for x in chosen), *sums.shape[3:]))
    sums = node.transpose(sums, (0, 1, 2, *(3 + k + by for k in range(rank) for by in (rank, 0))))
    in_order = (sorted(each.runs(), key=lambda run: run.slots.start) for each in chosen)
    for runs in itertools.product(*in_order):
        source = [each for run in runs for each in (run.positions, run.phases)]
        target = [each for run in runs for each in (range(len(run.positions)), run.slots)]
        yield node.take_ranges(sums, whole + source), whole + target
