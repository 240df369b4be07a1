"""Estimates the bytes that a kernel's loops fetch again, because no cache holds them that long."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.fusion.affine import innermost, path
from gpudsl.compiler.fusion.traffic import distinct_bytes

_SHARED_CACHE_BYTES = 4 << 20  # The last level, on the smallest of current GPUs and processors.


def reread_bytes(kernel: k.Kernel, task_cache_bytes: int) -> int:
    """What the nest moves beyond its footprint, if each task has that much cache to itself."""
    reads: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for value_id, (op, _, _) in enumerate(kernel.values):
        if isinstance(op, k.Read) and (scope := innermost(dict(op.offset.terms))) is not None:
            reads[op.buffer][scope].append(value_id)
    return sum(sum(_fetched_again(kernel, x, task_cache_bytes)) for x in reads.values())


def _fetched_again(kernel: k.Kernel, reads: dict[int, list[int]], cache: int) -> Iterator[int]:
    """For the reads of one buffer, by loop: repeats of each loop, and then its several passes."""
    paths = {scope: path(kernel.axes, scope) for scope in reads}
    for scope, value_ids in reads.items():
        moving = {axis for x in value_ids for axis, _ in _read(kernel, x).offset.terms}
        repeats = math.prod(
            kernel.axes[axis].extent
            for depth, axis in enumerate(paths[scope])
            if axis not in moving
            and _bytes_within(kernel, value_ids, paths[scope][:depth]) > _SHARED_CACHE_BYTES
        )
        if repeats > 1:
            yield (repeats - 1) * _bytes_within(kernel, value_ids, ())
    if len(reads) > 1:
        every = [value_id for value_ids in reads.values() for value_id in value_ids]
        around = [axis for axis in min(paths.values()) if all(axis in x for x in paths.values())]
        once, by_task = (_bytes_within(kernel, every, fixed) for fixed in ((), around))
        if by_task > (_SHARED_CACHE_BYTES if around and by_task == once else cache):
            yield sum(_bytes_within(kernel, x, ()) for x in reads.values()) - once


def _read(kernel: k.Kernel, value_id: int) -> k.Read:
    op = kernel.values[value_id].op
    assert isinstance(op, k.Read)
    return op


def _bytes_within(kernel: k.Kernel, reads: Sequence[int], loops: Sequence[int]) -> int:
    """What these reads touch in one iteration of `loops`."""
    return distinct_bytes(kernel.with_extents(dict.fromkeys(loops, 1)).touches(reads, ()))
