"""Lowers a large factorisation or transform to a call of LAPACK, cuSOLVER or cuFFT.

Those libraries take interleaved complex numbers and column-major matrices. Buffers are row-major,
so a library sees each matrix transposed. Most routines can use that as it is:

    routine   operands    results
    potrf     A           L
    getrf     A           the transposed factors of A', and whether their permutation is odd
    gesv      A, B'       those factors, and X'
    geqrf     A'          Q', and R' with as many columns as A has rows
    heevd     A           the eigenvalues, and the adjoint of the eigenvectors
    gesdd     A           the singular values, U, and the adjoint of V
    geev      A'          the eigenvalues, and the transposed eigenvectors

The first element of the first result is NaN if a routine fails for a matrix.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpudsl.base.dtypes import DType, complex_dtype, is_complex, real_dtype
from gpudsl.base.errors import require
from gpudsl.base.integers import ceil_div
from gpudsl.compiler.lower.ops import CustomCall
from gpudsl.graph.expressions import Expr, concatenate, on_nodes
from gpudsl.graph.graph import Graph, Shape, Step, TensorType
from gpudsl.graph.primitives import Call
from gpudsl.graph.rewrite import Rewriter
from gpudsl.passes.complex_numbers import PLANAR

FACTORISATIONS = ("potrf", "getrf", "gesv", "geqrf", "heevd", "gesdd", "geev")

_TRANSPOSED_OPERAND = {"gesv": 1, "geqrf": 0, "geev": 0}
_ALIGNMENT = 256  # Of each result in their buffer, in bytes.


class Section(NamedTuple):
    """A batch of matrices of this `shape`, from the byte `start` of a buffer on."""

    shape: Shape
    dtype: DType
    start: int = 0

    @property
    def nbytes(self) -> int:
        """Those of one matrix."""
        return math.prod(self.shape) * self.dtype.itemsize


class Job(NamedTuple):
    """A `routine` on `problems` matrices. Each operand has a buffer, and the results share one."""

    routine: str
    problems: int
    operands: tuple[Section, ...]
    results: tuple[Section, ...]

    @property
    def end(self) -> int:
        """The first aligned byte after the results."""
        return _after(self.results[-1], self.problems)

    def __str__(self) -> str:
        (rows, columns), dtype, _ = self.operands[0]
        return f"[{self.problems}] {self.routine} of {dtype}[{rows}, {columns}]"


@dataclass(frozen=True, slots=True)
class LibraryKernel(CustomCall):
    """Does a `job`. Its result is a vector of reals, that ends with `workspace` bytes."""

    job: Job
    workspace: int

    def result_type(self, operands: Sequence[TensorType]) -> TensorType:
        job, dtype = self.job, operands[0][1]
        sizes = [math.prod(shape) * dtype.itemsize for shape, _ in operands]
        require(sizes == [job.problems * x.nbytes for x in job.operands], "its operands do not fit")
        return (ceil_div(job.end + self.workspace, dtype.itemsize),), dtype

    def summary(self) -> str:
        return str(self.job)

    def footprint(self) -> int:
        return self.job.problems * sum(x.nbytes for x in (*self.job.operands, *self.job.results))


def _after(section: Section, problems: int) -> int:
    return ceil_div(section.start + problems * section.nbytes, _ALIGNMENT) * _ALIGNMENT


def job_of(graph: Graph, step: Step, routines: Sequence[str]) -> Job | None:
    """The job for the call `step`, if it is one of `routines`."""
    assert isinstance(step.op, Call)
    is_wanted = step.op.name.removeprefix(PLANAR) in routines
    return _job(step.op, [graph.steps[x] for x in step.operands]) if is_wanted else None


def _job(op: Call, operands: Sequence[Step]) -> Job:
    routine, options, real = op.name.removeprefix(PLANAR), dict(op.attributes), operands[0].dtype
    parts = len(operands) // (1 + (routine == "gesv"))
    dtype, own = complex_dtype(real) if parts == 2 else real, 1 if routine == "fft" else 2
    shapes = [(1, *x.shape[-own:])[-2:] for x in operands[::parts]]
    (rows, columns), wanted = shapes[0], 1 + bool(options.get("vectors"))
    kept = rows if options.get("complete") else min(rows, columns)
    if routine in _TRANSPOSED_OPERAND:
        shapes[-1] = shapes[-1][::-1]
    values, square = ((1, columns), real), ((columns, columns), dtype)
    special: dict[str, Sequence[TensorType]] = {
        "getrf": [square, ((1, 1), real)],
        "geqrf": [((kept, rows), dtype), ((columns, rows), dtype)],
        "heevd": [values, square][:wanted],
        "gesdd": [values, ((rows, kept), dtype), square][: 2 * wanted - 1],
        "geev": [(x, complex_dtype(real)) for x, _ in (values, square)][:wanted],
    }
    problems, results = math.prod(operands[0].shape[:-own]), list[Section]()
    for shape, kind in special.get(routine, [(shape, dtype) for shape in shapes]):
        results.append(Section(shape, kind, _after(results[-1], problems) if results else 0))
    return Job(routine, problems, tuple(Section(x, dtype) for x in shapes), tuple(results))


def lower_job(workspace: Callable[[Job], int], rewriter: Rewriter, step: Step) -> int | list[int]:
    """Replaces a call that has a `job_of`. `workspace` gives the bytes that the library needs."""
    op = step.op
    assert isinstance(op, Call)
    job = _job(op, [rewriter.steps[x] for x in step.operands])

    def operands(*parts: Expr) -> list[Expr]:
        width, found = len(parts) // len(job.operands), []
        for number in range(len(job.operands)):
            turns = _TRANSPOSED_OPERAND.get(job.routine) == number
            own = parts[number * width :][:width]
            found.append(concatenate([(x.transposed if turns else x)[..., None] for x in own], -1))
        return found

    def results(buffer: Expr) -> list[Expr]:
        parts = zip(_parts(job, buffer), op.body.output_types, strict=True)
        return [
            (x if job.routine != "geqrf" else x[:, : shape[-2]]).reshape(*shape).astype(dtype)
            for x, (shape, dtype) in parts
        ]

    given = rewriter.expand(on_nodes(operands), *step.operands)
    kernel = LibraryKernel(job, workspace(job))
    buffer = rewriter.add(
        kernel, given, *kernel.result_type([rewriter.steps[x].type for x in given])
    )
    found = rewriter.expand(on_nodes(results), buffer)
    return found if found[1:] else found[0]


def _parts(job: Job, buffer: Expr) -> Iterator[Expr]:
    """The real and any imaginary part of each result, as its composite gives it."""
    size = real_dtype(buffer.dtype).itemsize
    for number, (shape, dtype, start) in enumerate(job.results):
        width, first = 1 + is_complex(dtype), start // size
        own = buffer[first : first + job.problems * math.prod(shape) * width]
        is_adjoint = (job.routine, number) in (("heevd", 1), ("gesdd", 2))
        turns = is_adjoint or job.routine == "geqrf" or (number and job.routine in ("gesv", "geev"))
        for part in range(width):
            x = own.reshape(job.problems, *shape, width)[..., part]
            x = x.transposed if turns else x
            yield -x if part and is_adjoint else x
