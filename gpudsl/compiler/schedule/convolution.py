"""How a convolution specialist claims its work in a graph, and finds it again in a fused kernel."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.lower.ops import WindowedContraction
from gpudsl.compiler.schedule.matmul import LONGEST_PRODUCT, NO_ROW
from gpudsl.graph import node
from gpudsl.graph.graph import Graph, Step, is_call
from gpudsl.graph.primitives import Call
from gpudsl.graph.rewrite import Rewriter
from gpudsl.graph.subpixel import TransposedAxis


class Sweep(NamedTuple):
    """An axis of a convolution. Tap `t` of result `y` reads `y*stride + t*dilation - before`."""

    length: int
    results: int
    taps: int
    stride: int
    dilation: int
    before: int

    @property
    def is_pointwise(self) -> bool:
        """Whether each result reads just its own position."""
        return (self.taps, self.stride, self.before, self.length) == (1, 1, 0, self.results)


class Geometry(NamedTuple):
    """The sizes of a convolution. `outputs` and `channels` are those of one group.

    If it has `transposed` axes, each result of the sweeps stands for a whole stride of results.
    """

    batch: int
    groups: int
    outputs: int
    channels: int
    sweeps: tuple[Sweep, ...]
    transposed: tuple[TransposedAxis, ...] = ()

    @property
    def taps(self) -> int:
        """The most elements of a filter that one result takes."""
        if self.transposed:
            return math.prod(axis.taps(0) for axis in self.transposed)
        return math.prod(sweep.taps for sweep in self.sweeps)

    @property
    def slots(self) -> int:
        """The results at each position."""
        return math.prod(axis.stride for axis in self.transposed)


class Windowed(NamedTuple):
    """In a kernel, value `result` is a convolution of the values `input` and `weight`.

    The grid's axes are `image`, `group`, `row` (an output channel) and `column` (a flat position).
    One of length 1 is `NO_ROW`, and nothing reads its position. `weight` moves along the axis
    `inner`, and `input` along `channel` and the flat `source`.
    """

    geometry: Geometry
    result: int
    weight: int
    input: int
    image: int
    group: int
    row: int
    column: int
    inner: int
    channel: int
    source: int


def geometry_of(steps: Sequence[Step], step: Step) -> Geometry:
    """The sizes of a call of `convolution` or `transposed_convolution`."""
    assert isinstance(step.op, Call)
    given: dict[str, Any] = dict(step.op.attributes)
    lengths, window = (steps[x].shape[3:] for x in step.operands)
    options = window, given["strides"], given["dilations"]
    sizes = step.shape[0], *steps[step.operands[1]].shape[:3]
    sweeps: list[Sweep] = []
    if is_call(step, "transposed_convolution"):
        axes = tuple(map(TransposedAxis, *options, given["cropped"], given["lengths"]))
        for length, axis in zip(lengths, axes, strict=True):  # A window with every phase's taps.
            first, last = axis.place(0)[0], axis.place(axis.size - 1)[0]
            sweeps.append(Sweep(length, axis.strides, last - first + 1, 1, 1, last))
        return Geometry._make((*sizes, tuple(sweeps), axes))
    for sweep in map(Sweep, lengths, step.shape[3:], *options, given["before"]):
        if sweeps and sweep.is_pointwise and sweeps[-1].is_pointwise:
            length = sweeps.pop().length * sweep.length
            sweep = sweep._replace(length=length, results=length)
        sweeps.append(sweep)
    return Geometry._make((*sizes, tuple(sweeps), ()))


def can_contract(graph: Graph, step: Step, geometry: Geometry) -> bool:
    """Whether a call has data, and sums that are short enough to bound their error."""
    has_data = all(graph.steps[x].nbytes for x in step.operands)
    return has_data and geometry.channels * geometry.taps <= LONGEST_PRODUCT


def flat_operands(rewriter: Rewriter, x: int, w: int, geometry: Geometry) -> list[int]:
    """The filters `w` and the images `x`, as a `WindowedContraction` takes them.

    The terms of a filter go by channel and then by tap, or the other way if it is transposed.
    """

    def flattened(operand: int, leading: int) -> int:
        shape = rewriter.steps[operand].shape
        return rewriter.reshape(operand, (*shape[:leading], math.prod(shape[leading:])))

    if geometry.transposed:
        order = (0, 1, *range(3, 3 + len(geometry.transposed)), 2)
        (w,) = rewriter.expand(lambda w: [node.transpose(w, order)], w)
    return [flattened(w, 2), flattened(x, 3)]


def contract(
    rewriter: Rewriter, step: Step, operands: Sequence[int], geometry: Geometry, **options: Any
) -> int:
    """Replaces a call by a `WindowedContraction` of its `flat_operands`, with these `options`."""
    shape = (*step.shape[:3], math.prod(step.shape[3:]))
    op = WindowedContraction("convolution", geometry=geometry, shape=shape, **options)
    return rewriter.reshape(rewriter.add(op, operands, shape, step.dtype), step.shape)


def lower_convolution(rewriter: Rewriter, step: Step) -> int:
    """The rule for a claimed call."""
    (x, w), geometry = step.operands, geometry_of(rewriter.steps, step)
    return contract(rewriter, step, flat_operands(rewriter, x, w, geometry), geometry)


def find_convolution(kernel: k.Kernel) -> Windowed | None:
    """The convolution that a kernel is built around."""
    for value_id, (op, operands, _) in enumerate(kernel.values):
        if isinstance(op, k.Fold) and isinstance(op.contraction, WindowedContraction):
            axes, factors = iter(kernel.grid), kernel.values[operands[0]].operands
            grid = (next(axes) if length > 1 else NO_ROW for length in op.contraction.shape)
            return Windowed._make((op.contraction.geometry, value_id, *factors, *grid, *op.axes))
    return None
