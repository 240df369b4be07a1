"""A convolutional network for handwritten digits: trained with Adam, and served from a bundle."""

import argparse
import math
from typing import Any, NamedTuple

import numpy as np
from sklearn.datasets import load_digits

import gpudsl as gd
from gpudsl import nn, random, tree

UNSEEN, BATCH, STEPS = 297, 64, 600
LAYERS = {"first": (16, 1, 3, 3), "second": (32, 16, 3, 3), "last": (10, 32 * 4 * 4)}


# --8<-- [start:model]
def new_model(key: Any) -> dict[str, Any]:
    def layer(key: Any, shape: tuple[int, ...]) -> tuple[Any, Any]:
        weights = random.normal(key, shape) * math.sqrt(2 / math.prod(shape[1:]))
        return weights, gd.zeros(shape[0], dtype=gd.float32)

    keys = random.split(key, len(LAYERS))
    return {name: layer(keys[k], shape) for k, (name, shape) in enumerate(LAYERS.items())}


def scores(model: dict[str, Any], pixels: Any) -> Any:
    x = pixels.reshape(-1, 1, 8, 8) / 16
    x = nn.relu(nn.conv2d(x, *model["first"], padding=1))
    x = nn.max_pool2d(nn.relu(nn.conv2d(x, *model["second"], padding=1)), 2)
    weights, bias = model["last"]
    return x.reshape(len(pixels), -1) @ weights.T + bias


def loss(model: dict[str, Any], pixels: Any, labels: Any) -> Any:
    chances = nn.log_softmax(scores(model, pixels))
    return -gd.take_along_axis(chances, labels[:, None], axis=1).mean()


# --8<-- [end:model]
# --8<-- [start:adam]
class State(NamedTuple):
    """The model, Adam's two running means, and the loss of each step so far."""

    model: Any
    mean: Any
    square: Any
    losses: Any


@gd.jit
def step(state: State, number: Any, pixels: Any, labels: Any) -> State:
    batch = random.integers(random.key(number), BATCH, 0, len(labels))
    value, slopes = gd.value_and_grad(loss)(state.model, pixels[batch], labels[batch])
    mean = tree.map(lambda m, g: 0.9 * m + 0.1 * g, state.mean, slopes)
    square = tree.map(lambda s, g: 0.999 * s + 0.001 * g * g, state.square, slopes)
    count = (number + 1).astype(gd.float32)
    rate = 3e-3 * gd.sqrt(1 - 0.999**count) / (1 - 0.9**count)
    model = tree.map(lambda w, m, s: w - rate * m / (gd.sqrt(s) + 1e-8), state.model, mean, square)
    return State(model, mean, square, state.losses.at[number].set(value))


# --8<-- [end:adam]
# --8<-- [start:train]
@gd.do
def train(pixels: np.ndarray, labels: np.ndarray) -> gd.Do[Any]:
    data = yield from gd.upload({"pixels": pixels, "labels": labels})
    model = new_model(random.key(2**32))
    zeros = tree.map(gd.zeros_like, model)
    state = State(model, zeros, zeros, gd.zeros(STEPS, dtype=gd.float32))
    for number in np.arange(STEPS):
        state = yield from step.program(state, number, **data)
    return (yield from gd.download((state.model, state.losses)))


# --8<-- [end:train]
# --8<-- [start:serve]
def ship(model: dict[str, Any], path: str) -> None:
    def classify(pixels: Any) -> Any:
        return scores(model, pixels).argmax(axis=1)

    bundle = gd.build(classify, gd.Spec((UNSEEN, 64), gd.float32), target="llvm").unwrap()
    bundle.save(path).unwrap()


def serve(path: str, pixels: np.ndarray) -> np.ndarray:
    return gd.load(path).unwrap()(pixels).unwrap()


# --8<-- [end:serve]
def draw(losses: np.ndarray, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 2.6), layout="constrained")
    axes = figure.subplots()
    axes.semilogy(losses, linewidth=0.8)
    axes.set(xlabel="step", ylabel="loss of the batch", xlim=(0, len(losses)))
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bundle", default="digits.gpudsl")
    parser.add_argument("--output", default="digits.png")
    options, digits = parser.parse_args(), load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    pixels, labels = np.float32(digits.data)[order], np.int32(digits.target)[order]
    model, losses = gd.run(train(pixels[UNSEEN:], labels[UNSEEN:])).unwrap()
    ship(model, options.bundle)
    right = (serve(options.bundle, pixels[:UNSEEN]) == labels[:UNSEEN]).sum()
    print(f"the loss falls from {losses[0]:.2f} to {losses[-20:].mean():.4f}")
    print(f"{right} of {UNSEEN} digits that it has not seen are right")
    draw(losses, options.output)


if __name__ == "__main__":
    main()
