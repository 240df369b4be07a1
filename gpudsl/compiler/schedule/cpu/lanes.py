"""Chooses which loops run in vector lanes, and how many lanes.

On each path through the nest, one loop is vectorised. If it is an outer one, all within it runs
once for each lane, so a short or strided inner axis costs nothing extra. The cheapest choice under
a simple count of instructions wins.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from gpudsl.base.dtypes import is_float
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.fusion.affine import Affine, path
from gpudsl.compiler.fusion.nest import Loop
from gpudsl.compiler.hardware import TINY, Processor

SCRATCH_BYTES = 1 << 20  # What each thread has.
_LANE_TABLE_BYTES = SCRATCH_BYTES // 4  # Tables, once each lane has its own.
_PACKED_BYTES, _MOST_PACKED = 32 << 10, 8

# Costs, in vector instructions.
_PER_PASS, _PER_LOOP, _PER_FOLDED_HALF = 1, 4, 4
_GATHER_PER_LANE, _SCATTER_PER_LANE = 1.5, 2.0

# Several registers in one vector give independent chains of work to hide latency. A longer body
# has fewer, to keep them in registers and to compile quickly.
_UNROLL_FOR_COST = ((4, 48), (2, 200))
_UNROLL_FROM_VECTORS = 8
# A scalar program's loop is one long chain. But all lanes wait for the slowest, so fewer pay.
_UNROLL_LOOPS_OF_SIZE = ((2, 200),)
_LANE_LOCAL_BYTES = 16 << 10  # Its arrays should stay in the nearest cache.

# A kernel this cheap is scheduled as if its first axis were long, and so reuses that machine code.
_NEGLIGIBLE_COST, _LONG = 1 << 13, 1 << 10


class Lanes(NamedTuple):
    """The choice for a kernel.

    Attributes:
        of: The number of lanes of each vectorised axis.
        packed: Strided reads that an inner loop would repeat, with the one inner axis they move
            along. They are copied to scratch once for each vector of rows.
        cost: Of running each loop once, and of the whole kernel under None.
    """

    of: dict[int, int]
    packed: dict[int, int]
    cost: dict[int | None, float]


def choose_lanes(kernel: k.Kernel, top: Loop, processor: Processor) -> Lanes:
    """The cheapest choice. It depends on the shapes and the processor, but not on its threads."""
    extents = [axis.extent for axis in kernel.axes]
    actual = _Model(kernel, processor, extents).best(top)
    if kernel.grid and actual.cost[None] < _NEGLIGIBLE_COST and extents[kernel.grid[0]] < _LONG:
        extents[kernel.grid[0]] = _LONG
        return _Model(kernel, processor, extents).best(top)._replace(cost=actual.cost)
    return actual


class _Model:
    def __init__(self, kernel: k.Kernel, processor: Processor, extents: list[int]) -> None:
        self.kernel, self.processor, self.extents = kernel, processor, extents
        self.apparent, turns = kernel.apparent_offsets(), kernel.serial_axes(k.Scatter)
        # Updates are applied one at a time, so only their columns can have the lanes.
        self.serial = {axis for turn in turns for axis in path(kernel.axes, turn)}

    def best(self, loop: Loop) -> Lanes:
        inner = [self.best(each) for each in loop.inner()]
        own = self.own_cost(loop, None, 1, {})
        body = own + sum(
            plan.cost[each.axis] for plan, each in zip(inner, loop.inner(), strict=True)
        )
        plain = Lanes({}, {}, {})
        for plan in inner:
            plain = Lanes(plain.of | plan.of, plain.packed | plan.packed, plain.cost | plan.cost)
        if loop.axis is None:
            plain.cost[None] = body
            return plain
        plain.cost[loop.axis] = _PER_LOOP + self.extents[loop.axis] * body
        vector = self.vectorised(loop, loop.axis)
        if vector and (not inner or vector.cost[loop.axis] < plain.cost[loop.axis]):
            return vector
        return plain

    def vectorised(self, loop: Loop, axis: int) -> Lanes | None:
        if axis in self.serial:
            return None
        within = [each.axis for each in loop.walk() if each.axis is not None]
        if any((limit := self.kernel.axes[each].limit) and limit.stride(axis) for each in within):
            return None  # The lanes would disagree on a trip count.
        hot = max(
            loop.walk(), key=lambda each: self.passes(each) * self.own_cost(each, None, 1, {})
        )
        programs = self.kernel.programs(at for each in loop.walk() for at in each.values())
        looping = [each for each in self.kernel.programs(hot.values()) if each.has_loop]
        itemsize = max((each.itemsize for each in looping), default=0) or self.itemsize(hot)
        width = self.processor.vector_bytes // itemsize
        packed = dict(list(self.packable(loop, axis, 4 * width))[:_MOST_PACKED])
        lanes = width * self.unroll(loop, hot, axis, width, packed)
        if looping and self.extents[axis] >= _UNROLL_FROM_VECTORS * width:
            size = max(each.size for each in looping)
            lanes = width * next((by for by, most in _UNROLL_LOOPS_OF_SIZE if size <= most), 1)
        if lanes * self.table_bytes(loop) > _LANE_TABLE_BYTES:
            return None
        if lanes * sum(each.local_bytes for each in programs) > _LANE_LOCAL_BYTES:
            return None

        cost: dict[int | None, float] = {}

        def total(each: Loop) -> float:
            body = self.own_cost(each, axis, width, packed) + sum(map(total, each.inner()))
            assert each.axis is not None
            passes = self.extents[each.axis]
            if each is loop:
                passes = -(-passes // width)
                body += (
                    sum(self.extents[along] for along in packed.values()) * width * _GATHER_PER_LANE
                )
            cost[each.axis] = _PER_LOOP + passes * body
            return cost[each.axis]

        cost[axis] = total(loop) + len(loop.folds) * math.log2(lanes) * _PER_FOLDED_HALF
        return Lanes({axis: lanes}, packed, cost)

    def table_bytes(self, loop: Loop) -> int:
        values = (self.kernel.values[at] for each in loop.walk() for at in each.values())
        return sum(op.size * dtype.itemsize for op, _, dtype in values if isinstance(op, k.Table))

    def passes(self, loop: Loop) -> int:
        return math.prod(self.extents[axis] for axis in path(self.kernel.axes, loop.axis))

    def itemsize(self, loop: Loop) -> int:
        """The widest type that `loop` works in. Halves are computed as float32."""
        folded = [self.kernel.values[at].operands[0] for at in loop.folds]
        used = [*loop.values(), *folded, *(write.value for write in loop.writes)]
        dtypes = [self.kernel.values[at].dtype for at in used]
        return max((max(each.itemsize, 4 * is_float(each)) for each in dtypes), default=4)

    def accesses(self, loop: Loop, packed: dict[int, int]) -> Iterator[tuple[Affine, float]]:
        for at in loop.values():
            op = self.kernel.values[at].op
            if isinstance(op, k.Read | k.Lookup) and at not in packed:
                yield op.offset, _GATHER_PER_LANE
            elif isinstance(op, k.Gather):
                yield self.apparent[at], _GATHER_PER_LANE
        if loop.fills is not None:
            yield self.kernel.values[loop.fills].op.offset, _SCATTER_PER_LANE  # type: ignore[union-attr]
        for write in loop.writes:
            yield write.offset, _SCATTER_PER_LANE

    def own_cost(self, loop: Loop, axis: int | None, width: int, packed: dict[int, int]) -> float:
        """One pass, without the inner loops, when `axis` has the lanes."""
        cost: float = _PER_PASS + 2 * len(loop.folds) + len(loop.writes)
        cost += sum(self.kernel.values[at].cost for at in loop.values())
        for offset, per_lane in self.accesses(loop, packed):
            stride = offset.stride(axis)
            if abs(stride) > 1:
                shuffled = 0 < stride <= TINY and per_lane == _GATHER_PER_LANE
                cost += 2 * stride if shuffled else width * per_lane
        return cost

    def packable(self, loop: Loop, axis: int, most_lanes: int) -> Iterator[tuple[int, int]]:
        for each in loop.walk():
            below = path(self.kernel.axes, each.axis)
            below = below[below.index(axis) + 1 :]
            for at in each.values():
                op, _, dtype = self.kernel.values[at]
                if isinstance(op, k.Read) and abs(op.offset.stride(axis)) > 1 and len(below) > 1:
                    moving = [inner for inner in below if op.offset.stride(inner)]
                    size = self.extents[moving[0]] * most_lanes * dtype.itemsize
                    limited = self.kernel.axes[moving[0]].limit is not None
                    if len(moving) == 1 and size <= _PACKED_BYTES and not limited:
                        yield at, moving[0]

    def unroll(self, loop: Loop, hot: Loop, axis: int, width: int, packed: dict[int, int]) -> int:
        strided = any(abs(offset.stride(axis)) > 1 for offset, _ in self.accesses(hot, packed))
        if strided or self.extents[axis] < _UNROLL_FROM_VECTORS * width:
            return 1
        cost = sum(self.own_cost(each, None, 1, packed) for each in loop.walk())
        spare = self.processor.registers // 2
        for factor, most_cost in _UNROLL_FOR_COST:
            if cost <= most_cost and factor * len(hot.folds) <= spare:
                return factor
        return 1
