"""Checks of the products that only large sizes reach, for simulators and real GPUs alike."""

import itertools
from functools import partial

import gpudsl as gd
from gpudsl.testing.conformance.definitions import assert_same
from gpudsl.testing.conformance.subject import value
from gpudsl.testing.conformance.test_reductions import whole_numbers
from tests.gpus import altered
from tests.quantised import PACKINGS, quantised, quantised_arrays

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
# For each tile, the rows and columns of a product that takes it, on a device with one unit.
TENSOR_CORE_TILES = {
    (128, 128): (120, 248),
    (64, 128): (56, 248),
    (64, 64): (56, 184),
    (16, 64): (8, 120),
    (64, 16): (120, 8),
}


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


def check_products(target, cases):
    """Runs each function on its arrays, all in one build, against the oracle. Gives the plan."""

    def together(arguments):
        return [f(*xs) for (f, _), xs in zip(cases, arguments, strict=True)]

    arrays = [xs for _, xs in cases]
    results = (value(gd.jit(together, on=on)(arrays)) for on in (target, "cpu"))
    for number, (got, expected) in enumerate(zip(*results, strict=True)):
        assert_same(got, expected, f"case {number}")
    return value(gd.explain(together, arrays, on=target))


def check_tensor_core_tile(interpreter, tile):
    """Each operand is copied and staged, in both orientations, through a whole turn of stages."""
    (m, n), k = TENSOR_CORE_TILES[tile], 264 if 16 in tile else 168
    layouts = [
        (lambda a, b: a @ b, (m, k), (k, n)),
        (lambda a, b: a.T.astype(gd.float32) @ b.T.astype(gd.float32), (k, m), (n, k)),
        (lambda a, b: (a - 1) @ b.T, (m, k), (n, k)),
        (lambda a, b: a.T @ (b + 1), (k, m), (k, n)),
        (lambda a, b: (a.T + 1) @ (b.T - 1), (k - 3, m - 1), (n - 1, k - 3)),
    ]
    cases = [
        (f, [whole_numbers(shape, gd.float16, seed) for seed, shape in enumerate(shapes)])
        for f, *shapes in layouts
    ]
    kernels = check_products(altered(interpreter, units=1, most_blocks=1), cases).kernels
    assert all("mma: tiles of {} x {}".format(*tile) in each.source for each in kernels)
    assert sum("copy_async" in each.source for each in kernels) == len(cases) - 1


def check_quantised(interpreter, rows, dtype, outputs=(131, 136)):
    """Each packing, grouped along each axis."""
    cases = [
        (partial(quantised, packing, axis), quantised_arrays(packing, axis, rows, n, dtype))
        for packing, (axis, n) in itertools.product(PACKINGS, zip((-1, -2), outputs, strict=True))
    ]
    plan = check_products(altered(interpreter, units=1), cases)
    assert [each.emitter for each in plan.kernels] == ["mma"] * len(cases)
