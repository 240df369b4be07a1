"""Restores a shaken photograph with the FFT, and compresses one with the SVD."""

import argparse
from typing import Any

import numpy as np
from skimage import data

import gpudsl as gd
from gpudsl import fft, linalg

NOISE, LENGTH, RANK = 0.005, 21, 30


# --8<-- [start:restore]
def filtered(image: Any, response: Any) -> Any:
    return fft.irfft2(fft.rfft2(image) * response, s=image.shape)


def wiener(blurred: Any, kernel: Any, log_weight: Any) -> Any:
    """Undoes the blur, except at the frequencies where more noise than picture is left."""
    response = fft.rfft2(kernel)
    down = fft.fftfreq(blurred.shape[0], dtype=gd.float32)[:, None]
    across = fft.rfftfreq(blurred.shape[1], dtype=gd.float32)
    penalty = gd.exp(log_weight) * (down**2 + across**2)
    return filtered(blurred, response.conj() / (abs(response) ** 2 + penalty))


# --8<-- [end:restore]
# --8<-- [start:tune]
@gd.jit
def tune(sharp: Any, blurred: Any, kernel: Any) -> Any:
    """The weight that best restores a picture whose original is known, by gradient descent."""
    slope = gd.grad(lambda w: gd.log(((wiener(blurred, kernel, w) - sharp) ** 2).mean()))
    return gd.fori_loop(0, 30, lambda _, w: w - 2 * slope(w), gd.float32(0))


# --8<-- [end:tune]
# --8<-- [start:compress]
@gd.jit
def compress(image: Any) -> Any:
    """The nearest matrix of rank `RANK`."""
    u, values, vh = linalg.svd(image, full_matrices=False)
    return u[:, :RANK] * values[:RANK] @ vh[:RANK]


# --8<-- [end:compress]
@gd.jit
def shake(image: Any, seed: Any) -> tuple[Any, Any]:
    """The picture with a diagonal blur and noise, and the blur's kernel."""
    path = gd.arange(LENGTH) - LENGTH // 2
    kernel = gd.zeros_like(image).at[path, path].set(1 / LENGTH)
    noise = gd.random.normal(gd.random.key(seed), image.shape, dtype=gd.float32)
    return filtered(image, fft.rfft2(kernel)) + NOISE * noise, kernel


def decibels(image: np.ndarray, original: np.ndarray) -> float:
    """The peak signal-to-noise ratio."""
    return float(-10 * np.log10(((image - original) ** 2).mean()))


def main() -> None:
    from matplotlib.figure import Figure

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", default="deblur.png")
    output = parser.parse_args().output
    known, original = np.float32(data.astronaut().mean(-1) / 255), np.float32(data.camera() / 255)
    log_weight = tune(known, *shake(known, np.int64(0)).unwrap()).unwrap()
    blurred, kernel = shake(original, np.int64(1)).unwrap()
    restore = gd.jit(wiener)
    pictures = {
        "shaken": blurred,
        "divided by the blur": restore(blurred, kernel, np.float32(-20)).unwrap(),
        "restored": restore(blurred, kernel, log_weight).unwrap(),
        f"the original at rank {RANK}": compress(original).unwrap(),
    }
    figure = Figure(figsize=(10, 2.9), layout="constrained")
    for axes, (title, image) in zip(figure.subplots(1, 4), pictures.items(), strict=True):
        print(label := f"{title}: {decibels(image, original):.1f} dB")
        axes.imshow(image, cmap="gray", vmin=0, vmax=1)
        axes.set(xticks=[], yticks=[])
        axes.set_title(label, fontsize=10)
    figure.savefig(output, dpi=90)


if __name__ == "__main__":
    main()
