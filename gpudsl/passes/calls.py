"""Inlines calls: replaces each by its body, whose steps take the call's source line."""

from gpudsl.graph.graph import Step
from gpudsl.graph.primitives import Call
from gpudsl.graph.rewrite import Replacement, Rewriter


def inline_call(rewriter: Rewriter, step: Step) -> Replacement:
    """The rule for a `Call`. The steps of its body go through the pass's rules too."""
    assert isinstance(step.op, Call)
    results = rewriter.inline(step.op.body, step.operands)
    return results[0] if len(results) == 1 else results
