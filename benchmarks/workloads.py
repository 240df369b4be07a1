"""The main workloads. Each is written once, untuned, for any array namespace `xp`."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np


def multiply(xp: Any, a: Any, b: Any) -> Any:
    return a * b


def gelu(xp: Any, x: Any) -> Any:
    return 0.5 * x * (1 + xp.tanh(0.7978845608 * (x + 0.044715 * x * x * x)))


def haversine(xp: Any, lat1: Any, lon1: Any, lat2: Any, lon2: Any) -> Any:
    across = xp.cos(lat1) * xp.cos(lat2) * xp.sin((lon2 - lon1) / 2) ** 2
    t = xp.sin((lat2 - lat1) / 2) ** 2 + across
    return 2 * xp.atan2(xp.sqrt(t), xp.sqrt(1 - t))


def total(xp: Any, x: Any) -> Any:
    return xp.sum(x)


def column_norms(xp: Any, x: Any) -> Any:
    return xp.sqrt(xp.sum(x * x, axis=0))


def running_sum(xp: Any, x: Any) -> Any:
    return xp.cumulative_sum(x, axis=0)


def softmax(xp: Any, x: Any) -> Any:
    e = xp.exp(x - xp.max(x, axis=-1, keepdims=True))
    return e / xp.sum(e, axis=-1, keepdims=True)


def layer_norm(xp: Any, x: Any, gain: Any, bias: Any) -> Any:
    d = x - xp.mean(x, axis=-1, keepdims=True)
    return d / xp.sqrt(xp.mean(d * d, axis=-1, keepdims=True) + 1e-5) * gain + bias


def symmetrize(xp: Any, x: Any) -> Any:
    return x + x.mT


def blur(xp: Any, image: Any) -> Any:
    rows = (image[:, :-2] + image[:, 1:-1] + image[:, 2:]) / 3
    return (rows[:-2, :] + rows[1:-1, :] + rows[2:, :]) / 3


def nearest_centre(xp: Any, points: Any, centres: Any) -> Any:
    d = points[:, None, :] - centres[None, :, :]
    return xp.argmin(xp.sum(d * d, axis=-1), axis=1)


def gravity(xp: Any, position: Any, mass: Any) -> Any:
    return acceleration(xp, position, position, mass)


def acceleration(xp: Any, points: Any, position: Any, mass: Any) -> Any:
    """The acceleration at each of `points`, from all the bodies."""
    d = position[None, :, :] - points[:, None, :]
    r2 = xp.sum(d * d, axis=-1) + 0.01
    return xp.sum(d * (mass / (r2 * xp.sqrt(r2)))[:, :, None], axis=1)


def matmul(xp: Any, a: Any, b: Any) -> Any:
    return a @ b


def mlp(xp: Any, x: Any, w1: Any, b1: Any, w2: Any, b2: Any) -> Any:
    return xp.clip(x @ w1 + b1, 0.0, None) @ w2 + b2


def attention(xp: Any, q: Any, k: Any, v: Any) -> Any:
    return softmax(xp, (q @ k.mT) * 0.125) @ v


def widened(x: np.ndarray) -> np.ndarray:
    """Floats as float64, for a reference result."""
    return x.astype(np.float64) if x.dtype.kind == "f" else x


class Workload(NamedTuple):
    """A function and its inputs.

    Attributes:
        integers: Maps the position of each integer input to the exclusive bound of its values.
        flops: Its multiplications and additions, if matrix products are most of its work.
    """

    function: Callable[..., Any]
    shapes: list[tuple[int, ...]]
    dtype: str = "float32"
    integers: Mapping[int, int] = {}
    flops: int = 0
    integer_dtype: str = "int32"

    def inputs(self) -> list[np.ndarray]:
        """The same arrays in every process. Floats are standard normal."""
        random = np.random.default_rng(0)
        return [
            random.integers(self.integers[index], size=shape, dtype=self.integer_dtype)
            if index in self.integers
            else random.standard_normal(shape, np.float32).astype(self.dtype, copy=False)
            for index, shape in enumerate(self.shapes)
        ]


_N = 1 << 23
WORKLOADS = {
    workload.function.__name__: workload
    for workload in [
        Workload(multiply, [(_N,), (_N,)]),
        Workload(gelu, [(_N,)]),
        Workload(haversine, [(_N // 4,)] * 4, "float64"),
        Workload(total, [(2 * _N,)]),
        Workload(column_norms, [(4096, 2048)]),
        Workload(running_sum, [(_N,)]),
        Workload(softmax, [(4096, 2048)]),
        Workload(layer_norm, [(8192, 1024), (1024,), (1024,)]),
        Workload(symmetrize, [(2048, 2048)]),
        Workload(blur, [(2048, 4096)]),
        Workload(nearest_centre, [(100_000, 16), (64, 16)]),
        Workload(gravity, [(4096, 3), (4096,)]),
        Workload(matmul, [(1024, 1024), (1024, 1024)], flops=2 * 1024**3),
        Workload(mlp, [(2048, 256), (256, 1024), (1024,), (1024, 256), (256,)], flops=1 << 31),
        Workload(attention, [(8, 1024, 64)] * 3, flops=1 << 31),
    ]
}
