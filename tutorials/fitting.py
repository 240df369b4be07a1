"""Finds a plate's diffusivity from one noisy picture, by differentiating through its simulation."""

import argparse
from typing import Any

import numpy as np

import gpudsl as gd

STEPS, SIZE, TRUTH, NOISE = 400, 96, 0.17, 0.05


# --8<-- [start:simulation]
def simulate(diffusivity: Any, u: Any) -> Any:
    def step(_: Any, u: Any) -> Any:
        inside = u[1:-1, 1:-1]
        around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
        return u.at[1:-1, 1:-1].set(inside + diffusivity * (around - 4 * inside))

    return gd.fori_loop(0, STEPS, step, u)


def misfit(diffusivity: Any, start: Any, seen: Any) -> Any:
    return ((simulate(diffusivity, start) - seen) ** 2).mean()


# --8<-- [end:simulation]
# --8<-- [start:fit]
@gd.jit
def improve(diffusivity: Any, start: Any, seen: Any) -> Any:
    """One step of Newton's method."""
    slope, curvature = gd.jvp(lambda k: gd.grad(misfit)(k, start, seen), (diffusivity,), (1.0,))
    return diffusivity - slope / curvature


survey = gd.jit(gd.vmap(misfit, in_axes=(0, None, None)))


# --8<-- [end:fit]
def draw(path: str, start: Any, seen: Any, guesses: list[Any]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 2.6), layout="constrained")
    first, second, curve = figure.subplots(1, 3, width_ratios=(1, 1, 1.8))
    for axes, u, title in (first, start, "at the start"), (second, seen, "as it is seen later"):
        axes.imshow(u, cmap="inferno", vmin=0, vmax=1)
        axes.set(title=title, xticks=[], yticks=[])
    for values, style in (np.linspace(0.01, 0.24, 64), "-"), (guesses, "o"):
        curve.plot(values, survey(np.float32(values), start, seen).unwrap(), style)
    curve.set(xlabel="diffusivity", ylabel="misfit")
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", default="fitting.png")
    options = parser.parse_args()
    y, x = np.mgrid[-1 : 1 : SIZE * 1j, -1 : 1 : SIZE * 1j]
    start = np.float32(abs(np.hypot(x, y) - 0.5) < 0.2)
    noise = NOISE * np.random.default_rng(0).standard_normal(start.shape, np.float32)
    seen = gd.jit(simulate)(TRUTH, start).unwrap() + noise
    guesses = [np.float32(0.02)]
    for number in range(1, 7):
        guesses.append(improve(guesses[-1], start, seen).unwrap())
        print(f"step {number}: diffusivity {guesses[-1]:.3f}")
    draw(options.output, start, seen, guesses)


if __name__ == "__main__":
    main()
