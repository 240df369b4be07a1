"""The workloads. Each has a function for gpudsl and for each peer that is good at it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import gpudsl as gd

_PEERS = "numpy", "torch", "jax.jit"
_GROUP = 64  # Quantised weights have a scale for each group of so many inputs.


class Case(NamedTuple):
    """`make_args()` gives NumPy arrays, and each of `functions` takes its own library's copies."""

    make_args: Callable[[], Sequence[np.ndarray]]
    functions: dict[str, Callable[..., Any]]


def normal(*shapes: Any, dtype: Any = np.float32) -> Callable[[], list[np.ndarray]]:
    def make_args() -> list[np.ndarray]:
        random = np.random.default_rng(7)
        return [random.standard_normal(shape, dtype) for shape in shapes]

    return make_args


def alike(make_args: Callable[[], Any], f: Callable[..., Any], *peers: str) -> Case:
    """A function that is spelled the same in gpudsl and in these peers, or else in all."""
    return Case(make_args, dict.fromkeys(("llvm", *(peers or _PEERS)), f))


def layer(name: str, *shapes: Any, in_torch: str = "", **options: Any) -> Case:
    """A function of `gpudsl.nn`, beside that of `torch.nn.functional`."""

    def on_torch(*xs: Any) -> Any:
        import torch

        return getattr(torch.nn.functional, in_torch or name)(*xs, **options)

    ours = getattr(gd.nn, name)
    return Case(normal(*shapes), {"llvm": lambda *xs: ours(*xs, **options), "torch": on_torch})


def resize(shape: tuple[int, ...], **options: Any) -> Case:
    return layer("resize", shape, in_torch="interpolate", **options)


def compressed(
    rows: int, compress: Callable[[np.ndarray], Sequence[np.ndarray]], expand: Callable[..., Any]
) -> Case:
    """`x @ weights.T`, where gpudsl expands the weights as it goes. Peers have them as float32."""

    def make_args() -> list[np.ndarray]:
        x, weights = normal((rows, 4096), (4096, 4096))()
        parts = compress(weights)
        return [x, expand(np, *parts), *parts]

    peers = dict.fromkeys(("numpy", "torch"), lambda x, weights, *_: x @ weights.T)
    return Case(make_args, {"llvm": lambda x, _, *parts: x @ expand(gd, *parts).T, **peers})


def to_int8(weights: np.ndarray, largest: int = 127) -> tuple[np.ndarray, np.ndarray]:
    groups = weights.reshape(len(weights), -1, _GROUP)
    scales = abs(groups).max(2, keepdims=True) / largest
    return np.rint(groups / scales).astype(np.int8), scales


def from_int8(xp: Any, levels: Any, scales: Any) -> Any:
    return (levels * scales).reshape(levels.shape[0], -1)


def to_int4(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Two neighbouring weights to a byte, each with 8 added."""
    levels, scales = to_int8(weights, 7)
    nibbles = (levels + 8).astype(np.uint8)
    return nibbles[..., ::2] | nibbles[..., 1::2] << 4, scales


def from_int4(xp: Any, packed: Any, scales: Any) -> Any:
    nibbles = xp.stack([packed & 15, packed >> 4], axis=-1).reshape(*packed.shape[:2], _GROUP)
    return from_int8(xp, nibbles.astype(xp.int8) - 8, scales)


def periodic(xp: Any) -> Callable[[Any], Any]:
    roll = xp.roll
    return lambda u: (roll(u, 1, 0) + roll(u, -1, 0) + roll(u, 1, 1) + roll(u, -1, 1)) / 4


def periodic_on_jax(u: Any) -> Any:
    import jax.numpy

    return periodic(jax.numpy)(u)


def rows_by(rows: int, *, transposed: bool) -> Case:
    """A few rows by weights of shape `(inputs, outputs)`, or of `(outputs, inputs)`."""
    if transposed:
        return alike(normal((rows, 3072), (6000, 3072)), lambda x, w: x @ w.T)
    return alike(normal((rows, 3072), (3072, 6000)), lambda x, w: x @ w)


_SORTS = {"llvm": gd.sort, "numpy": np.sort}

MAIN = {
    "conv_3x3": layer("conv2d", (8, 64, 56, 56), (64, 64, 3, 3), padding=1),
    "conv_7x7_stride_2": layer("conv2d", (4, 3, 224, 224), (64, 3, 7, 7), stride=2, padding=3),
    "depthwise_7x7": layer("conv2d", (4, 96, 56, 56), (96, 1, 7, 7), padding=3, groups=96),
    "product_of_4_rows": rows_by(4, transposed=False),
    "matrix_vector": alike(normal((5000, 3000), 3000), lambda a, x: a @ x),
    "gram": alike(normal((3000, 700), dtype=np.float64), lambda a: a.T @ a, "numpy", "torch"),
    "grouped_int8": compressed(1, to_int8, from_int8),
    "top_k": Case(
        normal((32, 128_000)),
        {"llvm": lambda x: gd.top_k(x, 5)[0], "torch": lambda x: x.topk(5)[0]},
    ),
    "sort_rows": Case(normal((8000, 256)), _SORTS),
    "sort": Case(normal(2_000_000, dtype=np.float64), _SORTS),
    "periodic_stencil": Case(
        normal((2048, 2048)),
        {"llvm": periodic(gd), "numpy": periodic(np), "jax.jit": periodic_on_jax},
    ),
    "square_root_as_power": alike(
        normal(4_000_000, dtype=np.float64), lambda x: abs(x) ** 0.5, "numpy", "jax.jit"
    ),
    "fractional_part": alike(normal(4_000_000), lambda x: x % 1.0),
    "fortran_order": alike(
        lambda: [normal((2000, 2000))()[0].T], lambda x: (x * x).sum(0), "numpy", "torch"
    ),
}

VARIANTS = {
    "depthwise_3x3": layer("conv2d", (8, 144, 56, 56), (144, 1, 3, 3), padding=1, groups=144),
    "conv_1x1": layer("conv2d", (8, 256, 28, 28), (128, 256, 1, 1), 128),
    "conv_transposed": layer(
        "conv_transpose2d", (4, 128, 32, 32), (128, 64, 4, 4), 64, stride=2, padding=1
    ),
    "conv_1d": layer("conv1d", (2, 80, 3000), (384, 80, 3), 384, padding=1),
    "conv_3d": layer("conv3d", (1, 32, 16, 40, 40), (32, 32, 3, 3, 3), padding=1),
    "resize_nearest": resize((4, 64, 80, 80), scale_factor=2),
    "resize_linear": resize((4, 64, 80, 80), scale_factor=2, mode="bilinear"),
    # torch computes positions in float32, so it is accurate only for a ratio such as this 2.5.
    "resize_photographs": resize((8, 3, 720, 1280), size=(288, 512), mode="bilinear"),
    "product_of_2_rows_t": rows_by(2, transposed=True),
    "product_of_8_rows_t": rows_by(8, transposed=True),
    "product_of_16_rows": rows_by(16, transposed=False),
    "product_of_16_rows_t": rows_by(16, transposed=True),
    "float16_weights": compressed(
        2, lambda w: [w.astype(np.float16)], lambda xp, w: w.astype(xp.float32)
    ),
    "grouped_int4": compressed(1, to_int4, from_int4),
    "lower_triangle": Case(
        normal((1500, 800), (800, 1500)),
        {
            "llvm": lambda a, b: gd.tril(a @ b),
            "numpy": lambda a, b: np.tril(a @ b),
            "torch": lambda a, b: (a @ b).tril_(),
        },
    ),
    "argsort_rows": Case(  # With no ties, so that NumPy's faster, unstable sort has one answer.
        lambda: [np.random.default_rng(7).permutation(2_000_000).astype("f4").reshape(-1, 1000)],
        {"llvm": gd.argsort, "numpy": np.argsort, "torch": lambda x: x.argsort()},
    ),
    "count_mask": Case(
        lambda: [normal(30_000_000)()[0] > 0],
        {"llvm": gd.sum, "numpy": np.count_nonzero, "torch": lambda x: x.count_nonzero()},
    ),
    "strided_argument": alike(
        lambda: [normal((4000, 3000))()[0][::2, 500:2500]], lambda x: x * 2 + 1, "numpy", "torch"
    ),
}

CASES = MAIN | VARIANTS
