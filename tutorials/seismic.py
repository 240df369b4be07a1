"""A seismic shot: receivers record a wave, and its echo gives the depth of a layer of rock."""

import argparse
from typing import Any

import numpy as np

import gpudsl as gd

ROWS, COLUMNS, BORDER = 200, 300, 50  # In cells. The border absorbs.
SOURCE = BORDER + 5, BORDER + 30  # The receivers are the rest of its row.
DX, DT, STEPS = 10.0, 0.0015, 800  # Metres and seconds.
FREQUENCY, DELAY = 12.0, 0.1  # Of the source's pulse.


# --8<-- [start:simulation]
@gd.jit
def shoot(speed: Any, damping: Any, pulse: Any) -> Any:
    """The field after `pulse` has been played, and a row of pressures for each step."""
    courant = (speed * (DT / DX)) ** 2

    def step(state: Any, push: Any) -> Any:
        before, now = state
        p = gd.pad(now, 1)
        laplacian = p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] - 4 * now
        after = (2 * now - (1 - damping) * before + courant * laplacian) / (1 + damping)
        return (now, after.at[SOURCE].add(push)), now[SOURCE[0], BORDER:-BORDER]

    still = gd.zeros_like(speed)
    (_, field), record = gd.scan_loop(step, (still, still), pulse)
    return field, record


# --8<-- [end:simulation]
def ground(upper: float, lower: float, depth: float) -> np.ndarray:
    """The speed of sound in two layers, which meet `depth` metres below the source."""
    below = (np.arange(ROWS) - SOURCE[0]) * DX
    return np.tile(np.where(below < depth, upper, lower)[:, None], COLUMNS).astype(np.float32)


def sponge() -> np.ndarray:
    """Damping that rises smoothly from zero across the border, so that little is reflected."""
    y, x = (
        np.maximum(abs(np.arange(n) - (n - 1) / 2) - (n / 2 - BORDER), 0) for n in (ROWS, COLUMNS)
    )
    return (0.1 * (y[:, None] ** 2 + x**2) / BORDER**2).astype(np.float32)


def ricker(steps: int) -> np.ndarray:
    """The Ricker wavelet, a short pulse with no mean."""
    phase = (np.pi * FREQUENCY * (np.arange(steps) * DT - DELAY)) ** 2
    return ((1 - 2 * phase) * np.exp(-phase)).astype(np.float32)


# --8<-- [start:survey]
def survey(record: np.ndarray) -> tuple[float, float]:
    """The speed of the upper layer and its depth, from the times of the peaks in `record`."""
    cells = np.arange(30, 70)
    offsets, traces = cells * DX, record[:, SOURCE[1] - BORDER + cells]
    times = np.arange(len(record))[:, None] * DT
    direct = traces.argmax(axis=0) * DT
    slowness, start = np.polyfit(offsets, direct, 1)
    echo = np.where(times > direct + 0.15, traces, 0).argmax(axis=0) * DT
    path = (echo - start) / slowness
    return 1 / slowness, np.mean(np.sqrt(path**2 - offsets**2) / 2)


# --8<-- [end:survey]
def main() -> None:
    from matplotlib.figure import Figure

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", default="seismic.png")
    output, speed, depth = parser.parse_args().output, 2000.0, 600.0
    layers = ground(speed, 3000.0, depth)
    field, _ = shoot(layers, sponge(), ricker(400)).unwrap()
    _, record = shoot(layers, sponge(), ricker(STEPS)).unwrap()
    found = survey(record)
    print(f"the upper layer has {speed:.0f} m/s, and is {depth:.0f} m deep")
    print(f"the record gives {found[0]:.0f} m/s and {found[1]:.0f} m")

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(4, 3))
    x, z = (np.arange(COLUMNS) - SOURCE[1]) * DX, (np.arange(ROWS) - SOURCE[0]) * DX
    offsets = x[BORDER:-BORDER]
    style: dict[str, Any] = {"cmap": "RdBu_r", "vmin": -0.2, "vmax": 0.2, "aspect": "auto"}
    left.imshow(field, extent=(x[0], x[-1], z[-1], z[0]), **style)
    left.axhline(depth, color="k", linewidth=0.8)
    left.plot(offsets[::10], 0 * offsets[::10], "kv", markersize=4)
    left.plot(0, 0, "r*", markersize=11)
    left.set(title=f"the wave after {400 * DT:.1f} s", xlabel="offset (m)", ylabel="depth (m)")
    right.imshow(record, extent=(offsets[0], offsets[-1], STEPS * DT, 0), **style)
    for path in (abs(offsets), np.hypot(offsets, 2 * depth)):
        right.plot(offsets, DELAY + path / speed, "k--", linewidth=0.8)
    right.set(title="the record, and ray theory", xlabel="offset (m)", ylabel="time (s)")
    figure.savefig(output, dpi=90)


if __name__ == "__main__":
    main()
