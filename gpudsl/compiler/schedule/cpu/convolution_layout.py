"""How the CPU's convolution lays out its input in scratch, and cuts its work into tasks.

A task copies a part of each channel into *planes*, with the padding as zeros. The planes and the
result share one flat, row-major numbering of positions. So each tap of the window is a constant
offset, and a vector may run on from the end of one line of the image into the next.

Along each axis, taps either *share* planes, one for each phase of the stride, or have one each.
Sharing copies less, but adds a halo to the axis, whose positions are computed and thrown away.
"""

import itertools
import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from gpudsl.base.integers import ceil_div
from gpudsl.compiler.hardware import TINY, Processor
from gpudsl.compiler.schedule.convolution import Geometry, Sweep
from gpudsl.compiler.schedule.cpu.tiles import K_TILE, even_block

_PLANES_BYTES, _SUMS_BYTES = 320 << 10, 256 << 10  # Together they stay in L2.
_MOST_POSITIONS = 1536  # Of one task.
# In cycles: to copy a vector, to start on a line, to start on a task, and to wake a thread.
_COPY, _LINE, _TASK, _THREAD = 2.5, 8, 2000, 10_000
_LATENCY = 5  # The fewest cycles for a step of the micro-kernel.
_GROUP_TASKS = 8  # Many groups are cut into so many tasks for each thread.
_IMBALANCE = 0.3  # The share of one task's time for which other threads are expected to wait.


class Planes(NamedTuple):
    """Along one axis: `number` planes, which start `step` apart in the input and are `pitch` long.

    The tap at `u` past the window's start is in plane `u % period // step`, `u // period` further.
    """

    number: int
    step: int
    period: int
    pitch: int


class Layout(NamedTuple):
    """A task has `outputs` channels of so many `groups`, at `positions` of the `total` flat ones.

    It reads `halo` more. The register tile has `rows` channels, by so many `vectors` of positions.
    """

    planes: tuple[Planes, ...]
    total: int
    halo: int
    rows: int
    vectors: int
    outputs: int
    positions: int
    groups: int


def k_tile(geometry: Geometry) -> tuple[int, int]:
    """The terms in a K-tile, and the most channels that those are from."""
    channels, taps = geometry.channels, geometry.taps
    if taps > K_TILE:
        return K_TILE, min(2, channels)
    each = ceil_div(channels, ceil_div(channels, K_TILE // taps))
    return each * taps, each


@lru_cache(maxsize=256)
def choose_layout(geometry: Geometry, itemsize: int, processor: Processor) -> Layout | None:
    """The one with the least estimated time, or None if none fits. All give the same bits."""
    choices = itertools.product(*(dict.fromkeys(_planes(sweep)) for sweep in geometry.sweeps))
    layouts = (x for planes in choices for x in _layouts(geometry, planes, itemsize, processor))
    width = processor.vector_bytes // itemsize
    return min(layouts, key=lambda x: _cycles(geometry, x, width, processor.threads), default=None)


def _planes(sweep: Sweep) -> Iterator[Planes]:
    reach = (sweep.taps - 1) * sweep.dilation
    if reach >= sweep.stride:
        after = sweep.results + reach - sweep.before - sweep.length
        # The padding that ends one line can be the padding that starts the next.
        overlap = max(0, min(sweep.before, after, reach)) if sweep.stride == 1 else 0
        yield Planes(sweep.stride, 1, sweep.stride, sweep.results + reach // sweep.stride - overlap)
    yield Planes(sweep.taps, sweep.dilation, reach + 1, sweep.results)


def _layouts(
    geometry: Geometry, planes: tuple[Planes, ...], itemsize: int, processor: Processor
) -> Iterator[Layout]:
    halo, unused, area = 0, 0, 1
    for sweep, (_, _, period, pitch) in reversed(list(zip(geometry.sweeps, planes, strict=True))):
        halo += (sweep.taps - 1) * sweep.dilation // period * area
        unused, area = unused + (pitch - sweep.results) * area, area * pitch
    total, width = geometry.batch * area - unused, processor.vector_bytes // itemsize
    copies = k_tile(geometry)[1] * math.prod(x.number for x in planes)
    room = min(_MOST_POSITIONS, _PLANES_BYTES // (itemsize * copies) - halo - 3 * width)
    sums = processor.registers * 3 // 4
    tiles = [(sums // vectors, vectors) for vectors in ((2, 3, 4) if sums > 12 else (2, 3))]
    if geometry.outputs <= TINY:  # Eight sums hide the latency of a multiply-add.
        # A vector that several rows use needs a register too, as does the broadcast weight.
        fitting = (processor.registers - 1) // (geometry.outputs + (geometry.outputs > 1))
        tiles = [(geometry.outputs, min(most, fitting)) for most in (4, 8)]
    groups = max(1, geometry.groups // (_GROUP_TASKS * processor.threads))
    for rows, vectors in tiles:
        lanes = vectors * width
        for downs in {1, 2, 3, 4, 8, 16, ceil_div(geometry.outputs, 64)}:
            outputs = even_block(geometry.outputs, downs, rows)
            longest = (
                min(room, _SUMS_BYTES // (itemsize * outputs * geometry.slots)) // lanes * lanes
            )
            fewest = ceil_div(total, longest) if longest > 0 else 0
            threads = processor.threads
            for across in {
                even_block(fewest, 1, n) for n in (1, threads, 2 * threads, 4 * threads)
            } - {0}:
                yield Layout(
                    planes,
                    total,
                    halo,
                    rows,
                    vectors,
                    outputs,
                    even_block(total, across, lanes),
                    groups,
                )


def _cycles(geometry: Geometry, layout: Layout, width: int, threads: int) -> float:
    planes, total, halo, rows, vectors, outputs, positions, groups = layout
    terms, pitch = geometry.channels * geometry.taps * geometry.slots, planes[-1].pitch
    run = min(pitch, positions + halo)
    line = _LINE + _COPY * ceil_div(run, width) * min(4, geometry.sweeps[-1].stride)
    packing = (
        geometry.channels * math.prod(x.number for x in planes) * (positions + halo) / run * line
    )
    step = max(rows * vectors / 2, vectors, _LATENCY)  # Of the micro-kernel.
    product = terms * outputs / width * (positions / (rows * vectors) * step + 2 * _COPY)
    task = _TASK + groups * (packing + product)
    tasks = ceil_div(geometry.groups, groups) * ceil_div(geometry.outputs, outputs)
    tasks *= ceil_div(total, positions)
    if min(threads, tasks) == 1:
        return tasks * task
    return (ceil_div(tasks, threads) + _IMBALANCE) * task + _THREAD
