"""Lowers a factorisation of small matrices to a `Rowwise` step, whose row is one problem.

The routine is the composite's own body for a single matrix. Its results share the result's row.
"""

import itertools
import math
from dataclasses import dataclass, field
from functools import lru_cache

from gpudsl.compiler.lower.ops import RowRoutine, Rowwise
from gpudsl.graph.expressions import Expr, on_nodes
from gpudsl.graph.graph import Graph, Step
from gpudsl.graph.primitives import Call
from gpudsl.graph.rewrite import Rewriter, Rule, rewrite
from gpudsl.passes.calls import inline_call
from gpudsl.passes.complex_numbers import PLANAR, reinstantiated

_COMPOSITES = ("solve", "pivots", "cholesky", "qr", "eigh", "svd")


@dataclass(frozen=True, slots=True)
class RowProgram(RowRoutine):
    """Runs `body`, and lays its outputs end to end. It has no calls, and it cannot fail."""

    composite: str
    body: Graph = field(repr=False)

    @property
    def name(self) -> str:
        return self.composite

    @property
    def starts(self) -> list[int]:
        """Where each output begins in the row, and then the row's length."""
        sizes = (math.prod(shape) for shape, _ in self.body.output_types)
        return list(itertools.accumulate(sizes, initial=0))


def matrices_of(graph: Graph, step: Step) -> tuple[int, int] | None:
    """If a row program can do the call `step`: how many problems it has, and their largest size."""
    assert isinstance(step.op, Call)
    if step.op.name.removeprefix(PLANAR) not in _COMPOSITES:
        return None
    shapes = [graph.steps[x].shape for x in step.operands]
    return math.prod(shapes[0][:-2]), max(math.prod(shape[-2:]) for shape in shapes)


def row_program(operands: list[Step], call: Step) -> RowProgram:
    """The program for one problem of a call that has `matrices_of`."""
    assert isinstance(call.op, Call)
    return _program(reinstantiated(call.op, [(x.shape[-2:], x.dtype) for x in operands]))


@lru_cache(maxsize=128)
def _program(call: Call) -> RowProgram:
    body = rewrite(call.body, [Rule(Call, inline_call)], cse=True)
    return RowProgram(call.name.removeprefix(PLANAR), body)


def lower_factorisation(rewriter: Rewriter, step: Step) -> int | list[int]:
    """Replaces a call that has `matrices_of`."""
    operands = [rewriter.steps[x] for x in step.operands]
    program, batch = row_program(operands, step), operands[0].shape[:-2]
    starts = program.starts

    def results(row: Expr) -> list[Expr]:
        parts = zip(itertools.pairwise(starts), program.body.output_types, strict=True)
        return [row[..., a:b].reshape(*batch, *x).astype(dtype) for (a, b), (x, dtype) in parts]

    op = Rowwise(program, len(operands), len(batch), starts[-1])
    row = rewriter.add(op, step.operands, (*batch, op.size), operands[0].dtype)
    found = rewriter.expand(on_nodes(results), row)
    return found if found[1:] else found[0]
