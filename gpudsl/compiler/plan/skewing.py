"""Time skewing: finds loops, such as a stencil's, whose passes a CPU can run as a wavefront.

Each kernel of the body is cut into blocks along its outermost axis. If, in every buffer that the
loop writes, a block touches only its own stretch of memory and that of its two neighbours, then
block `b` of a launch can run as soon as blocks up to `b + 1` of the launch before it have. The
runtime then takes a few blocks through many passes while they are in the cache.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from gpudsl.base.integers import ceil_div
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.fusion.affine import Affine
from gpudsl.compiler.fusion.launches import Blocked, Launch, Slot
from gpudsl.compiler.fusion.simplify import simplify_loops
from gpudsl.compiler.plan.execution_plan import Repeat, Swap, Wavefront
from gpudsl.compiler.plan.memory import swap_classes

_BLOCKS_IN_CACHE = 12  # At most. With smaller blocks, the 20 ns to start each task would tell.
_MOST_STAGES = 32
_LEAST_CACHES = 4  # Less data than so many fills of the cache stays close to its cores anyway.
_LEAST_PASSES = 2  # In one wavefront.


class _Reach(NamedTuple):
    """At position `i` of the outermost axis, an access lies in `stride * i + (low..high)`."""

    memory: Hashable
    stride: int
    low: int
    high: int


def skew(
    loop: Repeat, launches: Sequence[Launch], cache_bytes: int
) -> tuple[Wavefront, list[Launch]] | None:
    """How to run `loop` as a wavefront, with its launches cut into blocks. None if it cannot be.

    `cache_bytes` is how much data one thread can keep close.
    """
    numbers = [item for item in loop.body if not isinstance(item, Swap)]
    body = [launches[number] for number in numbers if isinstance(number, int)]
    kernels = [simplify_loops(x.kernel) for x in body if isinstance(x.kernel, k.Kernel)]
    if loop.flag or (loop.trips or 0) < _LEAST_PASSES or not 0 < len(numbers) == len(kernels):
        return None
    classes = swap_classes(loop.body)

    def memory(slot: Slot) -> Hashable:
        return (
            min(classes[slot.number])
            if slot.kind == "temporary" and slot.number in classes
            else slot
        )

    written = {
        memory(x.buffers[n])
        for x, kernel in zip(body, kernels, strict=True)
        for n in kernel.written()
    }
    sizes: dict[Slot, int] = defaultdict(int)
    reaches = []
    for launch, kernel in zip(body, kernels, strict=True):
        memories = list(map(memory, launch.buffers))
        if not _is_general(kernel, {n for n, x in enumerate(memories) if x in written}):
            return None
        reaches.append([x for x in _reaches(kernel, memories) if x.memory in written])
        for buffer, nbytes in kernel.working_sets().items():
            sizes[launch.buffers[buffer]] = max(sizes[launch.buffers[buffer]], nbytes)
    if (total := sum(sizes.values())) <= _LEAST_CACHES * cache_bytes:
        return None
    main = max(
        range(len(kernels)),
        key=lambda n: (len(kernels[n].grid) > 1, sum(kernels[n].working_sets().values())),
    )
    rows = _extent(kernels[main])
    height = max(1, cache_bytes * rows // (total * _BLOCKS_IN_CACHE))
    while (
        stages := min(_MOST_STAGES, cache_bytes * rows // (total * height) - 2)
    ) >= _LEAST_PASSES * len(body):
        if cut := _cut(kernels, reaches, main, height):
            ends = (
                first + ceil_div(_extent(x), block)
                for x, (block, first) in zip(kernels, cut, strict=True)
            )
            blocked = [
                launch._replace(kernel=Blocked(kernel, block))
                for launch, kernel, (block, _) in zip(body, kernels, cut, strict=True)
            ]
            return Wavefront(stages, max(ends), tuple(first for _, first in cut)), blocked
        height += max(1, height // 2)
    return None


def _extent(kernel: k.Kernel) -> int:
    return kernel.axes[kernel.grid[0]].extent if kernel.grid else 1


def _is_general(kernel: k.Kernel, written: set[int]) -> bool:
    """Whether the general emitter can run any block of it, and its accesses are all in sight."""
    for op, _, _ in kernel.values:
        if isinstance(op, k.Scan):
            return False
        if isinstance(op, k.Run) and any(buffer in written for buffer, _ in op.tables):
            return False
    # Each block would repeat a reduction that lies outside the grid.
    outermost = [
        n for n, x in enumerate(kernel.axes) if x.parent is None and x.extent > 1 and not x.unrolled
    ]
    is_ordered = bool(kernel.serial_axes(k.Scatter)) or any(axis.limit for axis in kernel.axes)
    is_special = kernel.prints() or is_ordered or kernel.needs_specialist()
    return outermost == list(kernel.grid[:1]) and not is_special


def _reaches(kernel: k.Kernel, memories: Sequence[Hashable]) -> Iterator[_Reach]:
    outer = dict.fromkeys(kernel.grid[:1], 0)

    def reach(buffer: int, offset: Affine, moved: int = 0) -> _Reach:
        low, high = offset.fixed(outer).bounds(kernel.axes)
        stride = offset.stride(next(iter(outer), None))
        return _Reach(memories[buffer], stride, low + min(moved, 0), high + max(moved, 0))

    yield from (reach(buffer, offset) for buffer, offset, _ in kernel.writes)
    for op, _, _ in kernel.values:
        if isinstance(op, k.Read):
            yield reach(op.buffer, op.offset)
        elif isinstance(op, k.Gather | k.Scatter):
            yield reach(op.buffer, op.offset, op.stride * (op.length - 1))


def _pitches(
    reaches: Sequence[Sequence[_Reach]], main: int, height: int
) -> Mapping[Hashable, Fraction]:
    """The elements of each memory in one block, if that is `height` rows of the kernel `main`."""
    pitches = {x.memory: Fraction(x.stride * height) for x in reaches[main]}
    for kernel in list(reaches) * len(reaches):
        if known := next((x for x in kernel if x.memory in pitches and x.stride > 0), None):
            block = pitches[known.memory] / known.stride
            pitches = {x.memory: x.stride * block for x in kernel} | pitches
    return pitches


def _cut(
    kernels: Sequence[k.Kernel], reaches: Sequence[Sequence[_Reach]], main: int, height: int
) -> list[tuple[int, int]] | None:
    """For each kernel, the rows in a block and its first block. None if blocks reach far."""
    pitches, cut = _pitches(reaches, main, height), []
    spans: dict[Hashable, list[Fraction]] = defaultdict(list)  # Relative to a block's own stretch.
    for kernel, accesses in zip(kernels, reaches, strict=True):
        if any(pitches.get(x.memory, 0) <= 0 or x.stride < 0 for x in accesses):
            return None
        extent, written = _extent(kernel), accesses[0]
        block = (
            min(extent, int(pitches[written.memory] / written.stride)) if written.stride else extent
        )
        if block < 1:
            return None
        first = max(0, written.low // pitches[written.memory])
        for memory, stride, low, high in accesses:
            if block < extent and stride * block != pitches[memory]:
                return None
            start = first * pitches[memory]
            spans[memory] += low - start, high + stride * (block - 1) - start
        cut.append((block, first))
    return (
        cut if all(max(x) - min(x) < 2 * pitches[memory] for memory, x in spans.items()) else None
    )
