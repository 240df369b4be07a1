"""The vectoriser's cost model: chooses which loops of a kernel are vectorised, and how widely.

One loop on each path through the nest is vectorised. If it is an outer loop, all within it runs
once for each lane, so a short or strided inner axis costs nothing extra. The choice with the fewest
estimated instructions wins.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from gpudsl.base.dtypes import is_float
from gpudsl.base.integers import ceil_div
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.fusion.affine import Affine, path
from gpudsl.compiler.fusion.nest import Loop
from gpudsl.compiler.hardware import TINY, Processor
from gpudsl.compiler.schedule.cpu.lines import Slopes

SCRATCH_BYTES = 1 << 20  # Of each thread.
_LANE_TABLE_BYTES = SCRATCH_BYTES // 4  # For tables, when each lane needs its own copy.
_PACKED_BYTES, _MOST_PACKED = 32 << 10, 8  # The size of one packed read, and their number.

# Costs, in vector instructions.
_PER_ITERATION, _PER_LOOP, _PER_HORIZONTAL_STEP = 1, 4, 4
_GATHER_PER_LANE, _SCATTER_PER_LANE = 1.5, 2.0

# Unrolling gives independent dependency chains, which hide latency. A costlier body is unrolled
# less, to stay in registers and compile quickly. Each pair is a factor and the most cost for it.
_UNROLL_FOR_COST = ((4, 48), (2, 200))
_MOST_GATHERED_LANES = 32  # Where an index jumps, each lane is loaded by code of its own.
_UNROLL_FROM_VECTORS = 8  # A shorter axis is not unrolled.
# The same for a scalar program with loops, by its size. Its loop is one long chain, but all lanes
# wait for the slowest, so only a small factor pays.
_UNROLL_LOOPS_OF_SIZE = ((2, 200),)
_LANE_LOCAL_BYTES = 16 << 10  # A scalar program's local arrays should stay in L1.

# A kernel this cheap is scheduled as if its first axis were long, to share that kernel's code.
_NEGLIGIBLE_COST, _LONG = 1 << 13, 1 << 10


class Lanes(NamedTuple):
    """How a kernel is vectorised.

    Attributes:
        of: The number of lanes of each vectorised axis.
        packed: The ids of strided reads that an inner loop would repeat, each with the one inner
            axis that it moves along. They are copied to scratch once for each vector of rows.
        cost: The instructions to run each loop once, by its axis, and the whole kernel under None.
    """

    of: dict[int, int]
    packed: dict[int, int]
    cost: dict[int | None, float]


def choose_lanes(kernel: k.Kernel, root: Loop, processor: Processor) -> Lanes:
    """The cheapest choice. It depends on the shapes and the processor, but not on its threads."""
    extents = [axis.extent for axis in kernel.axes]
    actual = _CostModel(kernel, processor, extents).best(root)
    if kernel.grid and actual.cost[None] < _NEGLIGIBLE_COST and extents[kernel.grid[0]] < _LONG:
        extents[kernel.grid[0]] = _LONG
        return _CostModel(kernel, processor, extents).best(root)._replace(cost=actual.cost)
    return actual


class _CostModel:
    def __init__(self, kernel: k.Kernel, processor: Processor, extents: list[int]) -> None:
        self.kernel, self.processor, self.extents = kernel, processor, extents
        self.apparent, update_axes = kernel.apparent_offsets(), kernel.serial_axes(k.Scatter)
        # A scatter applies its updates in order, so only the axes within an update are vectorised.
        self.serial = {outer for axis in update_axes for outer in path(kernel.axes, axis)}
        self.serial |= kernel.ordered_axes()

    def best(self, loop: Loop) -> Lanes:
        inner = [self.best(child) for child in loop.inner()]
        scalar = Lanes({}, {}, {})
        for choice in inner:
            scalar.of.update(choice.of)
            scalar.packed.update(choice.packed)
            scalar.cost.update(choice.cost)
        body = self.own_cost(loop, None, 1, {}) + sum(scalar.cost[x.axis] for x in loop.inner())
        if loop.axis is None:
            scalar.cost[None] = body
            return scalar
        scalar.cost[loop.axis] = _PER_LOOP + self.extents[loop.axis] * body
        vector = self.vectorised(loop, loop.axis)
        if vector and (not inner or vector.cost[loop.axis] < scalar.cost[loop.axis]):
            return vector
        return scalar

    def vectorised(self, loop: Loop, axis: int) -> Lanes | None:
        if axis in self.serial:
            return None
        limits = [self.kernel.axes[x.axis].limit for x in loop.walk() if x.axis is not None]
        if any(limit and limit.stride(axis) for limit in limits):
            return None  # The lanes would disagree on a trip count.
        hot = max(loop.walk(), key=lambda x: self.iterations(x) * self.own_cost(x, None, 1, {}))
        programs = self.kernel.programs(v for nested in loop.walk() for v in nested.values())
        looping = [
            program for program in self.kernel.programs(hot.values()) if program.usually_loops
        ]
        itemsize = max((program.itemsize for program in looping), default=0) or self.itemsize(hot)
        width = self.processor.vector_bytes // itemsize
        packed = dict(list(self.packable(loop, axis, 4 * width))[:_MOST_PACKED])
        lanes = width * self.unroll(loop, hot, axis, width, packed)
        if looping and self.extents[axis] >= _UNROLL_FROM_VECTORS * width:
            size = max(program.size for program in looping)
            lanes = width * next((n for n, most in _UNROLL_LOOPS_OF_SIZE if size <= most), 1)
        if lanes * self.table_bytes(loop) > _LANE_TABLE_BYTES:
            return None
        if lanes * sum(program.local_bytes for program in programs) > _LANE_LOCAL_BYTES:
            return None

        cost: dict[int | None, float] = {}

        def total(nested: Loop) -> float:
            body = self.own_cost(nested, axis, width, packed) + sum(map(total, nested.inner()))
            assert nested.axis is not None
            iterations = self.extents[nested.axis]
            if nested is loop:
                iterations = ceil_div(iterations, width)
                body += sum(self.extents[x] for x in packed.values()) * width * _GATHER_PER_LANE
            cost[nested.axis] = _PER_LOOP + iterations * body
            return cost[nested.axis]

        cost[axis] = total(loop) + len(loop.folds) * math.log2(lanes) * _PER_HORIZONTAL_STEP
        return Lanes({axis: lanes}, packed, cost)

    def table_bytes(self, loop: Loop) -> int:
        values = (self.kernel.values[v] for nested in loop.walk() for v in nested.values())
        return sum(op.size * dtype.itemsize for op, _, dtype in values if isinstance(op, k.Table))

    def iterations(self, loop: Loop) -> int:
        return math.prod(self.extents[axis] for axis in path(self.kernel.axes, loop.axis))

    def itemsize(self, loop: Loop) -> int:
        """The widest type that `loop` works in. Halves are computed as float32.

        An index that is linear along the loop does not count, since scalar code follows it.
        """
        assert loop.axis is not None
        linear = Slopes(self.kernel, loop.axis).of
        folded = [self.kernel.values[value_id].operands[0] for value_id in loop.folds]
        used = [x for x in loop.values() if x not in linear]
        used += [*folded, *(write.value for write in loop.writes)]
        dtypes = [self.kernel.values[value_id].dtype for value_id in used]
        return max((max(dtype.itemsize, 4 * is_float(dtype)) for dtype in dtypes), default=4)

    def accesses(self, loop: Loop, packed: dict[int, int]) -> Iterator[tuple[Affine, float]]:
        for value_id in loop.values():
            op = self.kernel.values[value_id].op
            if isinstance(op, k.Read | k.Lookup) and value_id not in packed:
                yield op.offset, _GATHER_PER_LANE
            elif isinstance(op, k.Gather):
                yield self.apparent[value_id], _GATHER_PER_LANE
            elif isinstance(op, k.Scatter):
                yield op.offset, _SCATTER_PER_LANE
        if loop.fills is not None:
            yield self.kernel.values[loop.fills].op.offset, _SCATTER_PER_LANE  # type: ignore[union-attr]
        for write in loop.writes:
            yield write.offset, _SCATTER_PER_LANE

    def own_cost(self, loop: Loop, axis: int | None, width: int, packed: dict[int, int]) -> float:
        """The cost of one iteration, without inner loops, when `axis` is vectorised."""
        cost: float = _PER_ITERATION + 2 * len(loop.folds) + len(loop.writes)
        cost += sum(self.kernel.values[value_id].cost for value_id in loop.values())
        for offset, per_lane in self.accesses(loop, packed):
            stride = offset.stride(axis)
            if abs(stride) > 1:
                shuffled = 0 < stride <= TINY and per_lane == _GATHER_PER_LANE
                cost += 2 * stride if shuffled else width * per_lane
        return cost

    def packable(self, loop: Loop, axis: int, most_lanes: int) -> Iterator[tuple[int, int]]:
        for nested in loop.walk():
            below = path(self.kernel.axes, nested.axis)
            below = below[below.index(axis) + 1 :]
            for value_id in nested.values():
                op, _, dtype = self.kernel.values[value_id]
                if isinstance(op, k.Read) and abs(op.offset.stride(axis)) > 1 and len(below) > 1:
                    moving = [inner for inner in below if op.offset.stride(inner)]
                    size = self.extents[moving[0]] * most_lanes * dtype.itemsize
                    limited = self.kernel.axes[moving[0]].limit is not None
                    if len(moving) == 1 and size <= _PACKED_BYTES and not limited:
                        yield value_id, moving[0]

    def unroll(self, loop: Loop, hot: Loop, axis: int, width: int, packed: dict[int, int]) -> int:
        strided = any(abs(offset.stride(axis)) > 1 for offset, _ in self.accesses(hot, packed))
        if strided or self.extents[axis] < _UNROLL_FROM_VECTORS * width:
            return 1
        cost = sum(self.own_cost(nested, None, 1, packed) for nested in loop.walk())
        spare = self.processor.registers // 2
        gathers = (self.kernel.values[x] for x in hot.values())
        is_gathering = any(
            type(op) is k.Gather and (self.kernel.slope(operands[0]) or Affine()).stride(axis)
            for op, operands, _ in gathers
        )
        for factor, most_cost in _UNROLL_FOR_COST:
            if is_gathering and factor * width > _MOST_GATHERED_LANES:
                continue
            if cost <= most_cost and factor * len(hot.folds) <= spare:
                return factor
        return 1
