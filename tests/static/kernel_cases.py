"""What type checkers must make of kernels. They must refuse the lines marked `# rejected`."""

from typing import assert_type

import gpudsl as gd
from gpudsl import Tensor1, Tensor2
from gpudsl import float32 as f32


@gd.kernel
def steps(x: float, limit: int = 10) -> int:
    return limit if x > 0 else 0


@gd.kernel
def parts(x: float) -> tuple[float, int]:
    return x, steps(x)


@gd.extern(symbol="fdim")
def excess(x: float, y: float) -> float:
    return max(x - y, 0.0)


@gd.extern
def cbrt(x: f32) -> f32:
    return x


def kernels_keep_their_types() -> None:
    assert_type(steps(1.0, limit=3), int)
    assert_type(excess(1.0, 2.0), float)
    assert_type(cbrt(f32(8)), f32)
    steps("one")  # rejected
    excess(1.0)  # rejected
    gd.kernel(3)  # rejected
    gd.extern(symbol=3)  # rejected


def combinators(x: Tensor2[f32]) -> Tensor2[f32]:
    kept, counts = gd.map(parts, x)
    first, second = gd.scan(lambda a, b: (a[0] + b[0], b[1]), (kept, counts))
    gd.generate((2, 3), lambda i, j: i + j).sum()
    gd.reduce(max, 0.0, first + second, axis=(0, 1)).astype(f32)
    assert_type(gd.filter(lambda v: v > 0, x), gd.GPU[Tensor1[f32]])
    gd.map(x, steps)  # rejected
    gd.map(steps, x).unwrap()  # rejected
    gd.reduce(parts, 0.0, x)  # rejected
    gd.filter(steps, x).sum()  # rejected
    return gd.map(steps, x, 200)
