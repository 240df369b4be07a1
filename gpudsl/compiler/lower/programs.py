"""Lowers each scalar program to one elementwise step for each result, which fusion places alone.

%1 = Run %0          %2 = ProgramResult(0) %0
%2 = Result(0) %1 -> %3 = ProgramResult(1) %0
%3 = Result(1) %1
"""

from gpudsl.compiler.lower.ops import ProgramResult
from gpudsl.graph.graph import Graph, Step
from gpudsl.graph.primitives import Run
from gpudsl.graph.rewrite import Rewriter, Rule, rewrite
from gpudsl.passes.divergence import divergence_of
from gpudsl.passes.kernel_inlining import flatten


def lower_programs(graph: Graph, *, prints: bool) -> Graph:
    """`graph` with no `Run`. Without `prints`, the programs lose their `Print` statements."""

    def lower(rewriter: Rewriter, step: Step) -> list[int]:
        op, operands, shape, _ = step
        assert isinstance(op, Run)
        flat = flatten(op.program, prints=prints, guarded=op.guarded)
        divergence = divergence_of(flat)
        used = rewriter.source.use_counts[rewriter.position] - 1  # That it may fail counts as one.
        together = divergence.prints or (used > 1 and not divergence.is_plain)
        # They are adjacent, so fusion meets them one after the other.
        return [
            rewriter.add(
                ProgramResult(flat, number, together, shape), operands, shape, result.dtype
            )
            for number, result in enumerate(flat.results)
        ]

    return rewrite(graph, [Rule(Run, lower)])
