"""Loads a stencil's neighbouring vectors once, and shifts them into place in registers.

A vector that is as wide as a cache line crosses two of them unless it is aligned, which halves the
rate of loads. `x[i - 1]`, `x[i]` and `x[i + 1]` then cost less as one load and two shuffles.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping

from gpudsl.compiler.fusion.kernel import Read
from gpudsl.compiler.hardware import CACHE_LINE
from gpudsl.compiler.schedule.cpu.context import TaskContext


def load_neighbours(
    context: TaskContext, value_ids: Iterable[int], plain: Mapping[int, Read]
) -> set[int]:
    """Evaluates those of the values that are reads with close neighbours, and gives their ids.

    `plain` has the reads that are speculative elsewhere, and not at this point.
    """
    vector, values, b = context.vector, context.kernel.values, context.builder
    if vector is None or vector.count is not None or context.processor.vector_bytes < CACHE_LINE:
        return set()
    groups: dict[Hashable, list[tuple[int, int, Read]]] = defaultdict(list)
    for value_id in value_ids:
        op, size = plain.get(value_id, values[value_id].op), values[value_id].dtype.itemsize
        if not isinstance(op, Read) or op.size is not None or op.offset.stride(vector.axis) != 1:
            continue
        if size >= 4 and vector.lanes * size > CACHE_LINE:
            key, _ = context.access_group(op.buffer, op.offset)
            groups[key].append((op.offset.constant, value_id, op))
    loaded = set()
    for group in (sorted(x, key=lambda read: read[0]) for x in groups.values() if len(x) > 1):
        (low, first, read), (high, _, last) = group[0], group[-1]
        dtype = values[first].dtype
        width = CACHE_LINE // dtype.itemsize
        main = b.load(
            context.buffer_access(read.buffer, read.offset, dtype)[0], dtype, vector.lanes
        )
        access, _ = context.buffer_access(last.buffer, last.offset, dtype)
        moved = b.wrap(access.offset) + (vector.lanes - width)
        end = b.load(access._replace(offset=moved.operand), dtype, width)
        # The elements that follow `main` come first in this.
        extra = end.permute(
            end, [min(n + width - (high - low), width - 1) for n in range(vector.lanes)]
        )
        for constant, value_id, _ in group:
            lanes = range(constant - low, constant - low + vector.lanes)
            context.terms[value_id] = main.permute(extra, lanes) if constant > low else main
            loaded.add(value_id)
    return loaded
