"""Times a stream of uploads and kernels, with and without `prefetch`, and each half alone."""

import time
from typing import Any

import numpy as np

from benchmarks.gpu_check.libraries import unwrap
from benchmarks.gpu_check.workers import Failed

_ITEMS, _LENGTH = 16, 1 << 24
# On an H100, this many passes over an item should take about as long as its upload.
_PASSES, _LEAST_PASSES = 100, 2


def measure(on: str, scale: float, rounds: int) -> str:
    """The best times. With full overlap, the prefetched stream takes as long as the slower half."""
    import gpudsl as gd

    passes = max(_LEAST_PASSES, int(_PASSES * min(scale, 1)))
    chunk = np.ones(max(1, int(_LENGTH * scale)), np.int32)
    resident = unwrap(gd.run(gd.upload(chunk), on))

    def churn(total: Any, x: Any) -> Any:
        return total + gd.sum(gd.fori_loop(0, passes, lambda _, x: x[::-1] ^ 2, x) & 1)

    def summed(items: gd.Stream[Any], step: Any = churn) -> gd.GPU[Any]:
        return items.fold(step, np.int64(0)).flat_map(gd.download)

    uploads = gd.Stream.of([chunk] * _ITEMS).through(lambda x: gd.upload(x, copy=False))
    programs = {
        "uploads alone": summed(uploads, lambda total, x: total + x[-1] * np.int64(chunk.size)),
        "kernels alone": summed(gd.Stream.of([resident] * _ITEMS)),
        "in turn": summed(uploads),
        "prefetched": summed(uploads.prefetch(2)),
    }
    times: dict[str, list[float]] = {name: [] for name in programs}
    for _ in range(1 + rounds):
        for name, program in programs.items():
            start = time.perf_counter()
            total = unwrap(gd.run(program, on))
            times[name].append(time.perf_counter() - start)
            if total != _ITEMS * chunk.size:
                raise Failed(f"{name}: the sum is {total}, and not {_ITEMS * chunk.size}")
    return ", ".join(f"{name} {min(found[1:]) * 1e3:.4g} ms" for name, found in times.items())
