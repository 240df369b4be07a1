"""The `lapack` specialist: kernels that call SciPy's LAPACK on each matrix of a batch.

LAPACK overwrites its operands, so each is first copied into a result or into the workspace.
"""

import math
from collections.abc import Callable
from functools import partial

from gpudsl.base.dtypes import I32, I64, DType, is_complex, real_dtype
from gpudsl.base.integers import ceil_div
from gpudsl.compiler.hardware import CACHE_LINE
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Accumulator, Builder, Term
from gpudsl.compiler.lower.library_calls import (
    FACTORISATIONS,
    Job,
    LibraryKernel,
    job_of,
    lower_job,
)
from gpudsl.compiler.schedule.interface import Specialist
from gpudsl.graph.graph import Graph, Step

LIBRARY = "scipy.linalg.cython_lapack"

_PREFIXES = {"float32": "s", "float64": "d", "complex64": "c", "complex128": "z"}
_REAL_NAMES = {"heevd": "syevd", "ungqr": "orgqr"}
_THREADED = 10_000  # From about this many elements, the library has its own threads share a matrix.
_MOST_CALLERS = 32  # OpenBLAS is built with buffers for a fixed number.
_BLOCK = 64  # The widest panel that the blocked algorithms ask workspace for.


def specialists(threads: int) -> list[Specialist[ir.Routine]]:
    """The specialist, for a processor with so many threads."""

    def claims(graph: Graph, step: Step) -> bool:
        job = job_of(graph, step, FACTORISATIONS)
        return job is not None and _Calls(job, threads).longest < 2**31  # It counts in 32 bits.

    def workspace(job: Job) -> int:
        calls = _Calls(job, threads)
        return calls.tasks * calls.task_bytes

    return [Specialist(claims, partial(lower_job, workspace), lambda _: None)]


def emit_lapack(kernel: LibraryKernel, threads: int) -> ir.Routine:
    """The routine for `kernel`."""
    calls = _Calls(kernel.job, threads, _Calls(kernel.job, threads).task_bytes)
    return calls.builder.finish(calls.tasks, "lapack")


class _Calls:
    """Emits a job when it is made. An array is its address. Workspaces are `stride` bytes apart.

    Attributes:
        task_bytes: The workspace that each task turns out to need.
        longest: The largest integer that the library is given.
    """

    def __init__(self, job: Job, threads: int, stride: int = 0) -> None:
        self.builder = b = Builder()
        (self.columns, self.rows), self.dtype, _ = job.operands[0]  # As the library sees it.
        self.job, self.real, self.longest = job, real_dtype(self.dtype), self.rows * self.columns
        self.tasks = 1 if self.longest >= _THREADED else min(job.problems, threads, _MOST_CALLERS)
        self.task_bytes = self._slots = 0
        buffers = [
            b.scalar(("buffer", n), ir.BufferArgument(n, 0), I64)
            for n in range(len(job.operands) + 1)
        ]
        task = b.let("task", (), I64, 1)
        self._workspace = buffers[-1] + b.size("end", job.end) + task * b.size("stride", stride)
        with b.loop(task, b.size("problems", job.problems), b.size("tasks", self.tasks)) as problem:
            starts = [*buffers[:-1], *(buffers[-1] for _ in job.results)]
            arrays = [
                start + self._size(x.start) + problem * self._size(x.nbytes)
                for start, x in zip(starts, (*job.operands, *job.results), strict=True)
            ]
            routine: Callable[..., None] = getattr(self, f"_{job.routine}")
            routine(*arrays)
            b.emit(ir.Poll())

    def _size(self, value: int) -> Term:
        self._slots += 1
        return self.builder.size(self._slots, value)

    def _array(self, length: int, dtype: DType) -> Term:
        address = self._workspace + self._size(self.task_bytes)
        self.task_bytes += ceil_div(length * dtype.itemsize, CACHE_LINE) * CACHE_LINE
        return address

    def _work(self, length: int, dtype: DType | None = None) -> tuple[Term, int]:
        """An array and its length, with room for the blocked algorithms."""
        length += 2 * _BLOCK * (self.rows + self.columns + _BLOCK)
        return self._array(length, self.dtype if dtype is None else dtype), length

    def _at(self, array: Term, position: Term | int = 0) -> ir.Access:
        return self.builder.access(ir.Pointer(array.operand), array.like(position))

    def _extern(self, library: str | None, symbol: str, *arguments: Term) -> None:
        b = self.builder
        address = b.argument(symbol, ir.SymbolArgument(library, symbol))
        operands = tuple(x.operand for x in arguments)
        b.emit(ir.Extern(b.register(I64, 1).register, symbol, None, address, operands))

    def _call(self, name: str, *arguments: Term | int | str) -> Term:
        """Calls a routine by its complex name, with all by reference. Gives whether it failed."""
        b, pointers = self.builder, []
        for x in (*arguments, 0):
            pointers.append(x if isinstance(x, Term) else self._array(1, I32))
            if not isinstance(x, Term):
                self.longest = max(self.longest, value := ord(x) if isinstance(x, str) else x)
                b.store(self._at(pointers[-1]), self._size(value).convert(I32))
        name = name if is_complex(self.dtype) else _REAL_NAMES.get(name, name)
        self._extern(LIBRARY, _PREFIXES[self.dtype.name] + name, *pointers)
        return b.load(self._at(pointers[-1]), I32, 1) != 0

    def _copy(self, source: Term, target: Term | None = None, length: int | None = None) -> Term:
        length = self.rows * self.columns if length is None else length
        target = self._array(length, self.dtype) if target is None else target
        self._extern(None, "memcpy", target, source, self._size(length * self.dtype.itemsize))
        return target

    def _padded(self, a: Term) -> tuple[Term, int]:
        """A copy, and its leading dimension: an odd number of cache lines, which do not collide."""
        line = CACHE_LINE // self.dtype.itemsize
        pitch = (ceil_div(self.rows, line) | 1) * line
        copy = self._array(pitch * self.columns, self.dtype)
        self._call("lacpy", "A", self.rows, self.columns, a, self.rows, copy, pitch)
        return copy, pitch

    def _poison(self, result: Term, has_failed: Term) -> None:
        with self.builder.when(has_failed):
            self.builder.store(self._at(result), self.builder.literal(math.nan, self.real))

    def _potrf(self, a: Term, factor: Term) -> None:
        self._poison(factor, self._call("potrf", "U", self.rows, self._copy(a, factor), self.rows))

    def _factorised(self, a: Term, factors: Term) -> Term:
        n, swaps = self.rows, self._array(self.rows, I32)
        self._call("getrf", n, n, self._copy(a, factors), n, swaps)
        return swaps

    def _getrf(self, a: Term, factors: Term, is_odd: Term) -> None:
        b, swaps = self.builder, self._factorised(a, factors)
        count = Accumulator(b.literal(0))
        with b.loop(0, self._size(self.rows)) as k:
            is_swap = b.load(self._at(swaps, k), I32, 1).convert(I64) != k + 1
            count.set(is_swap.select(count.get() ^ 1, count.get()))
        b.store(self._at(is_odd), count.get().convert(self.real))

    def _gesv(self, a: Term, right: Term, factors: Term, x: Term) -> None:
        (count, n), swaps = self.job.operands[1].shape, self._factorised(a, factors)
        self._call("getrs", "T", n, count, factors, n, swaps, self._copy(right, x, count * n), n)

    def _geqrf(self, a: Term, q: Term, r: Term) -> None:
        (kept, m), n, count = self.job.results[0].shape, self.columns, min(self.rows, self.columns)
        scales, work = self._array(count, self.dtype), self._work(0)
        self._call("geqrf", m, n, self._copy(a, r), m, scales, *work)
        self._call("ungqr", m, kept, count, self._copy(r, q, m * count), m, scales, *work)

    def _heevd(self, a: Term, values: Term, vectors: Term | None = None) -> None:
        n, (job, length) = self.rows, ("N", 0) if vectors is None else ("V", 2 * self.rows**2)
        kinds = dict.fromkeys((self.dtype, self.real))
        work = [*(x for kind in kinds for x in self._work(length, kind)), *self._work(0, I32)]
        has_failed = self._call("heevd", job, "L", n, self._copy(a, vectors), n, values, *work)
        self._poison(values, has_failed)

    def _gesdd(self, a: Term, values: Term, u: Term | None = None, vh: Term | None = None) -> None:
        """The library sees a wide matrix, whose left vectors are `V` and whose right ones `U`."""
        m, n, wanted = self.rows, self.columns, u is not None
        kept = self.job.results[1].shape[1] if wanted else 1
        job = "N" if not wanted else "A" if kept > m else "S"
        bases = values if vh is None else vh, m, values if u is None else u, kept
        work: list[Term | int] = [*self._work(4 * m * m * wanted)]
        if is_complex(self.dtype):
            work.append(self._work((5 * m + 2 * n) * m * wanted, self.real)[0])
        work.append(self._array(8 * m, I32))
        has_failed = self._call("gesdd", job, m, n, *self._padded(a), values, *bases, *work)
        self._poison(values, has_failed)

    def _geev(self, a: Term, values: Term, vectors: Term | None = None) -> None:
        b, n = self.builder, self.rows
        start = "geev", "N", "N" if vectors is None else "V", n, *self._padded(a)
        if is_complex(self.dtype):
            bases, work = (values, 1, values if vectors is None else vectors, n), self._work(0)
            self._poison(
                values, self._call(*start, values, *bases, *work, self._array(2 * n, self.real))
            )
            return
        parts = self._array(n, self.real), self._array(n, self.real)
        packed = values if vectors is None else self._array(n * n, self.real)
        has_failed = self._call(*start, *parts, values, 1, packed, n, *self._work(0))
        with b.loop(0, self._size(n)) as j:
            re, im = (b.load(self._at(part, j), self.real, 1) for part in parts)
            b.store(self._at(values, j * 2), re)
            b.store(self._at(values, j * 2 + 1), im)
            if vectors is not None:
                self._unpack(packed, vectors, j, im)
        self._poison(values, has_failed)

    def _unpack(self, packed: Term, vectors: Term, j: Term, im: Term) -> None:
        """A conjugate pair of eigenvectors comes as one real column and one imaginary column."""
        b, n = self.builder, self._size(self.rows)
        first = (im < 0).select(j - 1, j).apply("max", 0)
        with b.loop(0, n) as i:
            columns = first, (first + 1).apply("min", n - 1)
            x, y = (b.load(self._at(packed, k * n + i), self.real, 1) for k in columns)
            b.store(self._at(vectors, (j * n + i) * 2), x)
            b.store(
                self._at(vectors, (j * n + i) * 2 + 1), (im < 0).select(-y, (im > 0).select(y, 0))
            )
