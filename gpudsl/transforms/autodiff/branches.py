"""The derivative of a branch: a branch on the same flag, between those of the two bodies.

In reverse mode the first branch also gives the residuals of both bodies, with zeros for the one
that did not run. The second reads them, so a body that reads one element of a large operand does
not keep that operand.
"""

from collections.abc import Sequence
from functools import partial

from gpudsl.graph import node
from gpudsl.graph.node import Node
from gpudsl.graph.primitives import Constant
from gpudsl.transforms.autodiff.linearising import Active, Dual, tangent_placeholder
from gpudsl.transforms.autodiff.regions import (
    accumulating,
    as_duals,
    pushed_forward,
    varied_results,
    with_pullback,
)
from gpudsl.transforms.autodiff.residuals import choose_residuals
from gpudsl.transforms.autodiff.transposing import Tangents
from gpudsl.transforms.control import branch
from gpudsl.transforms.dependence import mask_of
from gpudsl.transforms.facts import uniform
from gpudsl.transforms.ops.markers import zeros_like
from gpudsl.transforms.replay import Body, enclosed, placeholder


def branch_rule(step: Active) -> list[Dual]:
    """The results of a branch, with their tangents."""
    flag, bodies, varied = step.primals[0], step.visit.bodies, varied_results(step)
    if not step.mode.is_reverse:
        return as_duals(
            branch(flag, *(partial(pushed_forward, step, x, varied) for x in bodies)), varied
        )
    first, second = sides = [_Side(step, body, varied) for body in bodies]
    count = len(first.tape.outputs)

    def forward(taken: _Side) -> list[Node]:
        results = taken.forward(*step.primals)
        own = (results[count:] if x is taken else map(zeros_like, x.saved) for x in sides)
        return [*results[:count], *(x for residuals in own for x in residuals)]

    results = branch(flag, partial(forward, first), partial(forward, second))
    residuals = results[count:][: len(first.saved)], results[count + len(first.saved) :]

    @accumulating
    def pull_back(cotangents: Tangents, totals: list[Node]) -> list[Node]:
        pairs = zip(sides, residuals, strict=True)
        return branch(
            flag, *(partial(x.backward, step.primals, y, cotangents, totals) for x, y in pairs)
        )

    return with_pullback(results[:count], varied, step.tangents, pull_back)


class _Side:
    """One body, recorded for reverse mode. `forward` gives its outputs, then what is `saved`."""

    def __init__(self, step: Active, body: Body, varied: Sequence[int]) -> None:
        self.since, self.inputs = node.next_serial(), list(map(placeholder, step.primals))
        pairs = zip(step.primals, self.inputs, strict=True)
        given = [x if isinstance(x.op, Constant) else y for x, y in pairs]
        self.tape = step.mode.record(body, given, mask_of(step.tangents), step.useful)
        turned, outputs = node.next_serial(), self.tape.outputs
        trial = {k: tangent_placeholder(outputs[k]) for k in varied}
        pulled = self.tape.pull_back(list(map(trial.get, range(len(outputs)))))
        operands = {x: x for x in self.inputs}
        saved = choose_residuals([*pulled.values()], operands, self.since, turned)
        self.saved = [x for x in saved if x not in operands]
        self.forward = enclosed([*outputs, *self.saved], self.inputs, self.since)

    def backward(
        self,
        primals: Sequence[Node],
        residuals: Sequence[Node],
        cotangents: Tangents,
        totals: Sequence[Node],
    ) -> list[Node]:
        """The cotangents of the active operands, added to `totals`."""
        own = {x: placeholder(x) for x in (*cotangents, *totals) if x and uniform(x) != 0}
        starts = dict(zip(self.tape.seeds, map(own.get, totals), strict=True))
        pulled = self.tape.pull_back([x and own.get(x) for x in cotangents], starts)
        arguments = [*self.inputs, *self.saved, *own.values()]
        return enclosed([*pulled.values()], arguments, self.since)(*primals, *residuals, *own)
