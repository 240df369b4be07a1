"""Reduces a photograph to a few colours with k-means, written as one GPU program.

    python tutorials/quickstart.py [photograph] [--colours 16] [--output quantised.png]

The same program runs on the `cpu` oracle and on the best interpreter present. All of its arithmetic
is on whole numbers, so the two pictures must be equal to the last bit.
"""

import argparse
import math
import sys
import time
from pathlib import Path

import numpy as np
import skimage.data
from PIL import Image, ImageOps

import gpudsl as gd

ASTRONAUT = Path(skimage.data.data_dir, "astronaut.png")  # By NASA, in the public domain.

# Pixels at a time. The oracle fuses nothing, so it needs a kilobyte or so for each.
BATCH = 1 << 18


def membership(pixels: gd.Tensor2[gd.uint8], palette: gd.Tensor2[gd.uint8]) -> gd.Tensor2[gd.bool]:
    """For each pixel and colour, whether that colour is the pixel's nearest."""
    difference = pixels.astype(gd.float32)[:, None, :] - palette.astype(gd.float32)
    nearest = gd.argmin(gd.sum(difference * difference, axis=-1), axis=1)
    return nearest[:, None] == gd.asarray(np.arange(len(palette)))


def improve(pixels: gd.Tensor2[gd.uint8], palette: gd.Tensor2[gd.uint8]) -> gd.Tensor2[gd.uint8]:
    """Moves each colour to the mean of its pixels. A colour with none stays where it is."""
    member = membership(pixels, palette)[:, :, None]
    count = member.sum(axis=0)
    total = gd.where(member, pixels[:, None, :], 0).sum(axis=0)
    return gd.where(count > 0, total / count + 0.5, palette).astype(gd.uint8)


def paint(pixels: gd.Tensor2[gd.uint8], palette: gd.Tensor2[gd.uint8]) -> gd.Tensor2[gd.uint8]:
    """Each pixel's nearest colour."""
    return gd.where(membership(pixels, palette)[:, :, None], palette, 0).max(axis=1)


@gd.do
def quantise(image: np.ndarray, first_palette: np.ndarray, rounds: int) -> gd.Do[np.ndarray]:
    """The program. Tensor expressions are pure; `yield from` marks each effect."""
    pixels = yield from gd.upload(image, shape=(-1, 3))
    palette = yield from gd.upload(first_palette)
    sample = pixels[:: math.ceil(len(pixels) / BATCH)]
    for _ in range(rounds):
        palette = yield from gd.compute(improve(sample, palette))
    batches = [paint(pixels[at : at + BATCH], palette) for at in range(0, len(pixels), BATCH)]
    painted = yield from gd.traverse(gd.download, batches)
    picture: np.ndarray = np.concatenate(painted)
    return picture.reshape(image.shape)


def read_photograph(path: Path) -> np.ndarray:
    """The picture as rows of RGB bytes."""
    with Image.open(path) as file:
        picture = ImageOps.exif_transpose(file)
        if picture.mode.startswith("I;16"):  # Pillow would clip these, and not scale them.
            picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
        return np.asarray(picture.convert("RGB"))


def timed(program: gd.GPU[np.ndarray], on: str | None) -> tuple[np.ndarray, float]:
    start = time.perf_counter()
    match gd.run(program, on):
        case gd.GPUSuccess(picture):
            return picture, time.perf_counter() - start
        case gd.GPUFailed(error):
            sys.exit(f"{type(error).__name__}: {error}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Reduces a photograph to a few colours.")
    parser.add_argument("photograph", nargs="?", type=Path, default=ASTRONAUT)
    parser.add_argument("--colours", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--output", type=Path, default=Path("quantised.png"))
    options = parser.parse_args()
    if options.colours < 1 or options.rounds < 0:
        parser.error("--colours must be at least 1, and --rounds at least 0")
    if options.photograph.resolve() == options.output.resolve():
        parser.error("the output would overwrite the photograph: give another --output")
    try:
        image = read_photograph(options.photograph)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        sys.exit(f"cannot read {options.photograph}: {error}")

    colours = np.random.default_rng(0).choice(image.reshape(-1, 3), options.colours)
    program = quantise(image, colours, options.rounds)  # A value: nothing has run yet.
    height, width, _ = image.shape
    print(f"{width} x {height} pixels, {options.colours} colours, {options.rounds} rounds")

    _, first = timed(program, None)
    picture, seconds = timed(program, None)
    best = gd.run(gd.active_backend()).unwrap()
    print(f"{best:>6}: {seconds:7.3f} s ({first:.3f} s the first time, with compiling)", flush=True)
    expected, oracle_seconds = timed(program, "cpu")
    print(f"   cpu: {oracle_seconds:7.3f} s, {oracle_seconds / seconds:.0f} times as long")
    agree = np.array_equal(picture, expected)
    print("the pictures agree bit for bit" if agree else "the pictures DIFFER")

    try:
        Image.fromarray(picture).save(options.output)
    except (OSError, ValueError) as error:
        sys.exit(f"cannot write {options.output}: {error}")
    print(f"wrote {options.output}")
    sys.exit(0 if agree else 1)


if __name__ == "__main__":
    main()
