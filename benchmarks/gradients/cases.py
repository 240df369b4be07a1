"""The losses. Each is written once, over a `Library`, and differentiated by its first arguments."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np


class Library(NamedTuple):
    """What a loss needs, each in the fastest form that the library's own users would write."""

    xp: Any
    relu: Callable[..., Any]
    cross_entropy: Callable[..., Any]  # The mean, of logits and integer labels.
    conv: Callable[..., Any]  # Of images, filters and a bias, padded by 1.
    max_pool: Callable[..., Any]  # By 2.
    layer_norm: Callable[..., Any]
    attention: Callable[..., Any]  # Of three `(batch, position, head, feature)`.
    rnn: Callable[..., Any]  # Every state of `h = tanh(x @ u + h @ w + b)`, from zeros.


class Case(NamedTuple):
    """`loss(library, *parameters, *data)`. `per_example` maps over the data's first axis."""

    loss: Callable[..., Any]
    make_parameters: Callable[[], list[np.ndarray]]
    make_data: Callable[[], list[np.ndarray]]
    per_example: bool = False


def weights(
    *shapes: Sequence[int], fan_in: Callable[..., int] = lambda *x: x[0]
) -> list[np.ndarray]:
    random = np.random.default_rng(3)
    return [random.standard_normal(x, np.float32) / np.float32(fan_in(*x) ** 0.5) for x in shapes]


def normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(5).standard_normal(shape, np.float32)


def labels(count: int) -> np.ndarray:
    return np.random.default_rng(7).integers(0, 10, count)


def dense(*widths: int) -> list[np.ndarray]:
    return weights(*(x for pair in itertools.pairwise(widths) for x in (pair, pair[1:])))


def mlp(lib: Library, *arguments: Any) -> Any:
    *parameters, x, y = arguments
    for k in range(0, len(parameters), 2):
        x = (lib.relu(x) if k else x) @ parameters[k] + parameters[k + 1]
    return lib.cross_entropy(x.reshape(-1, 10), y.reshape(-1))


def cnn(lib: Library, w1: Any, b1: Any, w2: Any, b2: Any, w: Any, b: Any, x: Any, y: Any) -> Any:
    x = lib.max_pool(lib.relu(lib.conv(x, w1, b1)))
    x = lib.max_pool(lib.relu(lib.conv(x, w2, b2)))
    return lib.cross_entropy(x.reshape(x.shape[0], -1) @ w + b, y)


def cnn_parameters() -> list[np.ndarray]:
    filters = weights((16, 1, 3, 3), (32, 16, 3, 3), fan_in=lambda _, *rest: int(np.prod(rest)))
    first, second = weights((16,), (32,))
    return [filters[0], first, filters[1], second, *dense(32 * 7 * 7, 10)]


def attention_block(lib: Library, wq: Any, wk: Any, wv: Any, wo: Any, x: Any) -> Any:
    normed = lib.layer_norm(x)
    heads = ((normed @ w).reshape(*x.shape[:2], 4, -1) for w in (wq, wk, wv))
    y = x + lib.attention(*heads).reshape(x.shape) @ wo
    return (y * y).mean()


def rnn(lib: Library, u: Any, w: Any, b: Any, xs: Any) -> Any:
    states = lib.rnn(u, w, b, xs)
    return (states * states).mean()


def pairwise(lib: Library, points: Any) -> Any:
    """The energy of a softened gravity."""
    differences = points[:, None] - points[None]
    return -(1 / lib.xp.sqrt((differences * differences).sum(-1) + 0.01)).sum()


CASES = {
    "mlp": Case(mlp, lambda: dense(784, 512, 256, 10), lambda: [normal(256, 784), labels(256)]),
    "cnn": Case(cnn, cnn_parameters, lambda: [normal(64, 1, 28, 28), labels(64)]),
    "attention": Case(
        attention_block, lambda: weights(*[(256, 256)] * 4), lambda: [normal(4, 512, 256)]
    ),
    "rnn": Case(rnn, lambda: weights((32, 128), (128, 128), (128,)), lambda: [normal(300, 16, 32)]),
    "pairwise": Case(pairwise, lambda: [normal(2000, 3)], list),
    "per_example": Case(
        mlp, lambda: dense(256, 128, 10), lambda: [normal(128, 256), labels(128)], True
    ),
}
