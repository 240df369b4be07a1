"""Draws the Mandelbrot set with two plain Python functions as kernels.

python tutorials/mandelbrot.py [--width 1200] [--centre -0.7 0] [--span 3.2] [--output set.png]
"""

import argparse
import math
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image

import gpudsl as gd

BAILOUT = 256.0  # Far past the 4 that proves an escape, so that the smooth count has no seams.


@gd.kernel
def escape_time(cr: float, ci: float, limit: int) -> float:
    """How many steps the point takes to get away, as a smooth number. Zero if it stays."""
    zr = zi = 0.0
    for n in range(limit):
        size = zr * zr + zi * zi
        if size > BAILOUT:
            return n + 2 - math.log2(math.log2(size))
        zr, zi = zr * zr - zi * zi + cr, 2.0 * zr * zi + ci
    return 0.0


@gd.kernel
def shade(steps: float, phase: float) -> gd.uint8:
    """One channel of a palette that goes round and round. The set itself is black."""
    if steps <= 0.0:
        return gd.uint8(0)
    return gd.uint8(127.5 - 127.5 * math.cos(0.9 * math.sqrt(steps) + phase))


@gd.jit
def picture(
    re: gd.Tensor1[gd.float32], im: gd.Tensor1[gd.float32], limit: int
) -> gd.Tensor3[gd.uint8]:
    """Arguments of `map` broadcast, as they do for any elementwise function."""
    steps = gd.map(escape_time, re[None, :], im[:, None], limit)
    return gd.map(shade, steps[:, :, None], np.float32([-1.2, -0.6, 0.0]))


def main() -> None:
    parser = argparse.ArgumentParser(description="Draws the Mandelbrot set.")
    parser.add_argument("--width", type=int, default=1200)
    parser.add_argument("--centre", type=float, nargs=2, default=(-0.7, 0.0), metavar=("RE", "IM"))
    parser.add_argument("--span", type=float, default=3.2, help="of the real axis")
    parser.add_argument("--limit", type=int, default=500)
    parser.add_argument("--output", type=Path, default=Path("mandelbrot.png"))
    options = parser.parse_args()
    if options.width < 2 or not options.span > 0:
        parser.error("--width must be at least 2, and --span above 0")

    (x, y), half, height = options.centre, options.span / 2, options.width * 3 // 4
    re = np.linspace(x - half, x + half, options.width, dtype=np.float32)
    im = np.linspace(y + 0.75 * half, y - 0.75 * half, height, dtype=np.float32)
    start = time.perf_counter()
    match picture(re, im, options.limit):
        case gd.GPUSuccess(pixels):
            print(f"{options.width} x {height} pixels in {time.perf_counter() - start:.2f} s")
        case gd.GPUFailed(error):
            sys.exit(f"{type(error).__name__}: {error}")
    print(f"in plain Python, 0.3 + 0.6i gets away in {escape_time(0.3, 0.6, 500):.1f} steps")
    try:
        Image.fromarray(pixels).save(options.output)
    except (OSError, ValueError) as error:
        sys.exit(f"cannot write {options.output}: {error}")
    print(f"wrote {options.output}")


if __name__ == "__main__":
    main()
