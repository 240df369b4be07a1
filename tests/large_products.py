"""Checks of the products that only large sizes reach, for simulators and real GPUs alike."""

import gpudsl as gd
from gpudsl.testing.conformance.definitions import assert_same
from gpudsl.testing.conformance.subject import value
from gpudsl.testing.conformance.test_reductions import whole_numbers
from tests.gpus import altered

LAYOUTS = {
    "plain": lambda a, b, v: (a @ b + v).clip(0, None),
    "transposed": lambda a, b, v: (b.T @ a.T).T + v,
}
TILES = [
    ("cuda", gd.float32, 300, "matmul: tiles of 128 x 64"),
    ("cuda", gd.float64, 40, "matmul: tiles of 64 x 64"),
    ("cuda", gd.int8, 48, "matmul: tiles of 128 x 64"),
    ("cuda", gd.float16, 72, "mma: tiles of 128 x 128"),
    ("cuda", gd.bfloat16, 37, "mma: tiles of 128 x 128"),
    ("metal", gd.float32, 300, "simdgroup: tiles of 64 x 64"),
    ("metal", gd.int32, 37, "matmul: tiles of 128 x 64"),
]


def check_largest_tiles(interpreter, dtype, terms, tile):
    target = altered(interpreter, units=1, most_blocks=3)
    for (rows, columns), f in zip([(256, 248), (251, 253)], LAYOUTS.values(), strict=True):
        shapes = (rows, terms), (terms, columns), (columns,)
        xs = [whole_numbers(shape, dtype, k) for k, shape in enumerate(shapes)]
        assert tile in value(gd.explain(f, *xs, on=target)).kernels[0].source
        assert_same(value(gd.jit(f, on=target)(*xs)), value(gd.jit(f, on="cpu")(*xs)))


def check_library(target, dtype):
    a, b = whole_numbers((2, 130, 4200), dtype, 1), whole_numbers((2, 4200, 135), dtype, 2)
    for f in [gd.matmul, lambda a, b: b.mT[:, 3:] @ a.mT, lambda a, b: a[1] @ b]:
        assert [each.emitter for each in value(gd.explain(f, a, b, on=target)).kernels] == ["blas"]
        assert_same(value(gd.jit(f, on=target)(a, b)), value(gd.jit(f, on="cpu")(a, b)))
