"""Hands factorisations to cuSOLVER and long transforms to cuFFT, through cupy's array functions.

Those allocate and may wait for the device, so they cannot be part of a CUDA graph.
"""

import importlib
import math
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpudsl.base.errors import KernelFailed
from gpudsl.compiler.lower.library_calls import Job, Section
from gpudsl.interpreters.gpu.driver import Region


class Solvers(NamedTuple):
    """cupy's wrappers of the libraries, or the simulator's stand-ins.

    Attributes:
        xp: Has NumPy's `linalg`, `fft` and `arange`.
        lu: The name of a module with `lu_factor` and `lu_solve`, which is slow to import.
        raising: A context in which a routine that fails raises `LinAlgError`.
        array: The array of a shape and a dtype at an address.
        submit: Queues a function, given the addresses that it reads and those that it writes.
    """

    xp: Any
    lu: str
    raising: Callable[[], Any]
    array: Callable[[int, tuple[int, ...], np.dtype[Any]], Any]
    submit: Callable[[Callable[[], None], Sequence[int], Sequence[int]], object]


def load_solvers(cupy: Any) -> Solvers:
    """The real libraries. Raises `ImportError` if one is not installed."""
    _ = cupy.cuda.cusolver, cupy.cuda.cufft

    def array(address: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        memory = cupy.cuda.UnownedMemory(address, math.prod(shape) * dtype.itemsize, None)
        return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0))

    raising = partial(importlib.import_module("cupyx").errstate, linalg="raise")
    return Solvers(cupy, "cupyx.scipy.linalg", raising, array, lambda work, _reads, _writes: work())


class Solution:
    """One job, with all but its addresses worked out. `regions` are as in a `LibraryRoutine`."""

    def __init__(self, solvers: Solvers, job: Job, regions: Sequence[Region]) -> None:
        self._solvers, self._job, self._regions = solvers, job, regions

    def launch(self, words: Sequence[int]) -> None:
        """Queues it on cupy's current stream. `words` starts with the address of each place."""
        *reads, result = (words[region.place] + region.start for region in self._regions)
        operands = list(map(self._array, reads, self._job.operands))
        results = [self._array(result, section) for section in self._job.results]
        self._solvers.submit(partial(self._run, operands, results), reads, [result])

    def _array(self, address: int, section: Section) -> Any:
        shape = self._job.problems, *section.shape
        return self._solvers.array(address + section.start, shape, np.dtype(section.dtype))

    def _run(self, operands: Sequence[Any], results: Sequence[Any]) -> None:
        solvers = self._solvers
        try:
            with solvers.raising(), warnings.catch_warnings(action="ignore"):  # Of a zero pivot.
                if self._job.routine == "fft":
                    results[0][...] = solvers.xp.fft.fft(operands[0])
                    return
                for k in range(self._job.problems):
                    self._solve([x[k] for x in operands], [x[k] for x in results])
        except (RuntimeError, ImportError) as error:  # Those of the libraries have no other base.
            raise KernelFailed(f"{self._job}: {error}") from None

    def _solve(self, operands: Sequence[Any], results: Sequence[Any]) -> None:
        try:
            for target, x in zip(results, self._results(*operands), strict=True):
                target[..., : x.shape[-1]] = x
        except np.linalg.LinAlgError:
            results[0][...] = math.nan

    def _results(self, a: Any, *right: Any) -> Sequence[Any]:
        xp, (routine, _, _, results) = self._solvers.xp, self._job
        if routine in ("getrf", "gesv"):
            lu = importlib.import_module(self._solvers.lu)
            factors, swaps = found = lu.lu_factor(a.T, check_finite=False)
            if right:
                return factors.T, lu.lu_solve(found, right[0].T, trans=1, check_finite=False).T
            return factors.T, (swaps != xp.arange(len(a))).sum(keepdims=True) % 2
        if routine == "potrf":
            return [xp.linalg.cholesky(a)]
        if routine == "geqrf":
            is_complete = results[0].shape[0] > len(a)
            return [x.T for x in xp.linalg.qr(a.T, "complete" if is_complete else "reduced")]
        if routine == "gesdd":
            if len(results) == 1:
                return [xp.linalg.svd(a, compute_uv=False)]
            u, values, vh = xp.linalg.svd(a, full_matrices=results[1].shape[1] > a.shape[1])
            return values, u, vh
        if len(results) == 1:
            return [xp.linalg.eigvalsh(a) if routine == "heevd" else xp.linalg.eigvals(a.T)]
        values, vectors = xp.linalg.eigh(a) if routine == "heevd" else xp.linalg.eig(a.T)
        return values, vectors.T.conj() if routine == "heevd" else vectors.T
