"""`python -m benchmarks.numerics [name ...]`: FFTs and linear algebra, beside the peers."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from benchmarks import ratios
from benchmarks.comparison import Comparison, begin, first_call, parse, processes
from benchmarks.contenders import serve_requests
from benchmarks.harness import matches
from benchmarks.layers.libraries import LIBRARIES

_TURN_SECONDS, _PAUSE_SECONDS = 0.2, 0.25
_PEERS = {"numpy": "numpy", "torch": "torch", "jax.jit": "jax"}
_NAMESPACES = {"llvm": "gpudsl", "jax.jit": "jax.numpy"}
_FRAME, _HOP, _SMALL = 1024, 256, 50_000


def normal(dtype: type, *shape: int) -> np.ndarray:
    parts = np.random.default_rng(len(shape)).standard_normal((2, *shape))
    return (parts[0] + 1j * parts[1] if np.dtype(dtype).kind == "c" else parts[0]).astype(dtype)


def positive_definite(dtype: type, *shape: int) -> np.ndarray:
    a = normal(dtype, *shape, shape[-1])
    return a @ a.mT + shape[-1] * np.eye(shape[-1], dtype=dtype)


def system(dtype: type, *shape: int) -> list[np.ndarray]:
    """Matrices that need pivoting but are well conditioned, and a right side for each."""
    return [positive_definite(dtype, *shape)[..., ::-1, :].copy(), normal(dtype, *shape, 1)]


def spectrogram(xp: Any, signal: Any, window: Any) -> Any:
    """The power of each frequency in each frame. Each library frames it in its own way."""
    if xp.__name__ == "torch":
        spectra = xp.stft(signal, _FRAME, _HOP, window=window, center=False, return_complex=True).T
    elif xp.__name__ == "jax.numpy":
        hops, count = signal.reshape(-1, _HOP), (len(signal) - _FRAME) // _HOP + 1
        frames = xp.concatenate([hops[k : k + count] for k in range(_FRAME // _HOP)], axis=1)
        spectra = xp.fft.rfft(frames * window)
    else:
        spectra = xp.fft.rfft(
            np.lib.stride_tricks.sliding_window_view(signal, _FRAME)[::_HOP] * window
        )
    return spectra.real**2 + spectra.imag**2


def eigenproblem(xp: Any, a: Any) -> Any:
    """The eigenvalues and the eigenvectors, combined so that no sign matters."""
    values, vectors = xp.linalg.eigh(a)
    return vectors * vectors * values[..., None, :]


def _fft(xp: Any, x: Any) -> Any:
    return xp.fft.fft(x)


def _solve(xp: Any, a: Any, b: Any) -> Any:
    return xp.linalg.solve(a, b)


_C64, _F32, _F64 = np.complex64, np.float32, np.float64
CASES: dict[str, tuple[Callable[..., Any], Callable[[], list[np.ndarray]]]] = {
    "fft_rows": (_fft, lambda: [normal(_C64, 4096, 1024)]),
    "fft_rows_f64": (_fft, lambda: [normal(np.complex128, 2000, 1000)]),
    "rfft_rows": (lambda xp, x: xp.fft.rfft(x), lambda: [normal(_F32, 4096, 1024)]),
    "fft_long": (_fft, lambda: [normal(_C64, 1 << 22)]),
    "fft_prime": (_fft, lambda: [normal(_C64, 1_000_003)]),
    "fft_prime_rows": (_fft, lambda: [normal(_C64, 1024, 1009)]),
    "fft_2d": (lambda xp, x: xp.fft.fft2(x), lambda: [normal(_C64, 2048, 2048)]),
    "spectrogram": (spectrogram, lambda: [normal(_F32, 1 << 22), np.hanning(_FRAME).astype(_F32)]),
    "solve_4x4": (_solve, lambda: system(_F32, _SMALL, 4)),
    "solve_8x8_f64": (_solve, lambda: system(_F64, _SMALL, 8)),
    "eigh_3x3": (eigenproblem, lambda: [positive_definite(_F64, _SMALL, 3)]),
    "eigh_8x8": (eigenproblem, lambda: [positive_definite(_F64, _SMALL, 8)]),
    "cholesky": (lambda xp, a: xp.linalg.cholesky(a), lambda: [positive_definite(_F64, 2048)]),
    "solve": (_solve, lambda: system(_F64, 2048)),
    "svdvals": (lambda xp, a: xp.linalg.svdvals(a), lambda: [normal(_F64, 1024, 1024)]),
}


def _prepare(library: str, name: str) -> Callable[[], Any]:
    xp = import_module(_NAMESPACES.get(library, library))
    function, arguments = CASES[name]
    return LIBRARIES[library](partial(function, xp), arguments())


def _serve(library: str, pipe: Connection) -> None:
    serve_requests(partial(_prepare, library), pipe, first_call)


def main() -> None:
    options = parse("numerics", __doc__, list(CASES), _PEERS)
    with processes(_serve, begin(options.peers)) as pipes:
        comparison = Comparison(pipes, matches, options.rounds, _TURN_SECONDS, _PAUSE_SECONDS)
        speeds = comparison.print_table("workload", options.names)
        ratios.record(options.ratios, ratios.NUMERICS, speeds)


if __name__ == "__main__":
    main()
