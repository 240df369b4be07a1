"""The smoke test: a photograph reduced to a few colours, and each workload at a small size."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.gpu_check import libraries
from benchmarks.gpu_check.stage import Stage
from benchmarks.gpu_check.workers import Failed
from benchmarks.gpu_workloads import all_cases
from benchmarks.harness import matches

# NASA's portrait of Eileen Collins, in the public domain: scikit-image's `astronaut` at half size.
PHOTOGRAPH = Path(__file__).with_name("astronaut.npz")
# Large enough that products reach the tiled kernels, and that reductions and scans take two passes.
SMALL_SCALE = 1e-3
_COLOURS, _ITERATIONS = 16, 5


def quantise(xp: Any, pixels: Any, palette: Any) -> Any:
    """K-means in integers, so that every interpreter must give the same bits."""
    pixels = pixels.astype(xp.int32)

    def nearest(palette: Any) -> Any:
        difference = pixels[:, None, :] - palette
        return xp.argmin(xp.sum(difference * difference, axis=-1), axis=1)

    def recentre(_: Any, palette: Any) -> Any:
        labels = nearest(palette)
        counts = xp.bincount(labels, length=len(palette)).astype(xp.int32)[:, None]
        totals = xp.zeros_like(palette).at[labels].add(pixels)
        return xp.where(counts > 0, totals // counts, palette)

    palette = xp.fori_loop(0, _ITERATIONS, recentre, palette.astype(xp.int32))
    return palette[nearest(palette)].astype(xp.uint8)


def check_photograph(on: str, scale: float) -> str:
    """Compares with the oracle. Below the small scale, it takes fewer pixels."""
    import gpudsl as gd

    stride = min(16, math.ceil(math.sqrt(SMALL_SCALE / scale)))
    with np.load(PHOTOGRAPH) as file:
        pixels = file["pixels"][::stride, ::stride].reshape(-1, 3)
    palette = np.random.default_rng(0).choice(pixels, _COLOURS)
    got, expected = (
        libraries.unwrap(gd.jit(partial(quantise, gd), on=target)(pixels, palette))
        for target in (on, "cpu")
    )
    if not np.array_equal(got, expected):
        raise Failed(f"{np.sum(got != expected)} of {got.size} values differ from the oracle's")
    return f"{len(pixels):,} pixels in {len(np.unique(got, axis=0))} colours equal the oracle's"


def check_workload(on: str, scale: float, name: str) -> str:
    """Compares with NumPy in float64."""
    case = all_cases(scale)[name]
    if not matches(libraries.load(libraries.OURS, on, False, case).sample, case.reference()):
        raise Failed("its result differs from NumPy's")
    return f"shapes {case.workload.shapes}"


def run(stage: Stage) -> None:
    on, scale = stage.options.on, min(stage.options.scale, SMALL_SCALE)
    rows = {"photograph": partial(check_photograph, on, scale)}
    rows |= {name: partial(check_workload, on, scale, name) for name in all_cases()}
    stage.run_rows(rows, stage.options.jobs)
