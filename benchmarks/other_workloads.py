"""Ten more workloads, with stencils, indexing, sorting and loops, at sizes that are not 2^n.

`conv2d`, `add_at` and `fori_loop` are not in the Array API. `namespaces.py` gives each library's.
"""

from typing import Any

from benchmarks.workloads import Workload


def stencil_3d(xp: Any, u: Any) -> Any:
    inner = slice(1, -1)
    centre = u[inner, inner, inner]
    around = u[:-2, inner, inner] + u[2:, inner, inner] + u[inner, :-2, inner]
    around = around + u[inner, 2:, inner] + u[inner, inner, :-2] + u[inner, inner, 2:]
    return centre + 0.1 * (around - 6 * centre)


def matrix_vector(xp: Any, a: Any, x: Any) -> Any:
    return (a @ x) @ a


def channel_spread(xp: Any, x: Any) -> Any:
    d = x - xp.mean(x, axis=(0, 1), keepdims=True)
    return xp.sqrt(xp.mean(d * d, axis=(0, 1), keepdims=True))


def convolution(xp: Any, images: Any, filters: Any) -> Any:
    return xp.clip(xp.conv2d(images, filters), 0.0, None)


def covariance(xp: Any, x: Any, y: Any) -> Any:
    x, y = (m - xp.mean(m, axis=0, keepdims=True) for m in (x, y))
    return x.mT @ y / (x.shape[0] - 1)


def hashing(xp: Any, keys: Any) -> Any:
    h = (keys ^ (keys >> 16)) * 73244475
    h = (h ^ (h >> 15)) * 73244475
    return (h ^ (h >> 16)) % 1009


def embedding_bag(xp: Any, table: Any, ids: Any) -> Any:
    return xp.sum(table[ids], axis=1)


def segment_sum(xp: Any, totals: Any, ids: Any, values: Any) -> Any:
    return xp.add_at(totals, ids, values)


def sort(xp: Any, x: Any) -> Any:
    return xp.sort(x)


def oscillators(xp: Any, position: Any, speed: Any) -> Any:
    def step(_: Any, state: Any) -> Any:
        x, v = state
        v = v - 0.001 * (x + 0.1 * x * x * x)
        return x + 0.001 * v, v

    return xp.fori_loop(0, 2000, step, (position, speed))[0]


OTHER_WORKLOADS = {
    workload.function.__name__: workload
    for workload in [
        Workload(stencil_3d, [(190, 203, 217)]),
        Workload(matrix_vector, [(5000, 3001), (3001,)]),
        Workload(channel_spread, [(120, 900, 90)]),
        Workload(convolution, [(6, 30, 62, 62), (50, 30, 3, 3)], flops=2 * 6 * 50 * 270 * 60 * 60),
        Workload(covariance, [(1500, 500), (1500, 700)], "float64", flops=2 * 1500 * 500 * 700),
        Workload(hashing, [(6_000_000,)], integers={0: 2**31}),
        Workload(embedding_bag, [(50_000, 100), (20_000, 12)], integers={1: 50_000}),
        Workload(segment_sum, [(10_000,), (3_000_000,), (3_000_000,)], integers={1: 10_000}),
        Workload(sort, [(1_000_003,)]),
        Workload(oscillators, [(30_000,), (30_000,)]),
    ]
}
