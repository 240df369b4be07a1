"""Forward mode: replays a graph, and builds the tangent of each value beside it.

    y = sin(x)      ->      y = sin(x)
                            dy = dx * cos(x)

For reverse mode the tangents are only a record of linear operations, which is then transposed.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from gpudsl.base.dtypes import accumulator
from gpudsl.graph import node
from gpudsl.graph.node import Node, Placeholder
from gpudsl.graph.primitives import Call
from gpudsl.transforms.autodiff.transposing import Tangents, transpose
from gpudsl.transforms.dependence import members, useful_results
from gpudsl.transforms.replay import Body, Visit, replay


class Dual(NamedTuple):
    """A value and its tangent, which is None if it is known to be zero."""

    primal: Node
    tangent: Node | None = None


class Active(NamedTuple):
    """A step that has an operand with a tangent. `useful` is the set of results that need one."""

    visit: Visit
    primals: list[Node]
    tangents: list[Node | None]
    useful: int
    mode: Mode

    @property
    def op(self) -> Any:
        """Its operation."""
        return self.visit.op

    def results(self) -> list[Node]:
        """Its results, without their tangents."""
        return self.visit.copy(self.primals)


Rule: TypeAlias = Callable[[Active], Sequence[Dual]]


class Mode(NamedTuple):
    """How to differentiate.

    Attributes:
        rules: By the type of an operation, or the name of a composite.
        stores_scores: Whether attention is differentiated step by step, however large it is.
    """

    rules: Mapping[object, Rule]
    is_reverse: bool
    stores_scores: bool = False

    def linearise(self, body: Body, inputs: Sequence[Dual], wanted: int) -> list[Dual]:
        """The outputs of `body`. Only those in the set `wanted` are sure to have their tangents."""
        useful = useful_results(body.graph, wanted)

        def step(visit: Visit, operands: list[Dual]) -> Sequence[Dual]:
            primals, tangents = [x.primal for x in operands], [x.tangent for x in operands]
            if not (useful[visit.position] and any(tangents)):
                return list(map(Dual, visit.copy(primals)))
            rule = self.rules[visit.op.name if isinstance(visit.op, Call) else type(visit.op)]
            return rule(Active(visit, primals, tangents, useful[visit.position], self))

        return replay(body, inputs, step)

    def record(self, body: Body, inputs: Sequence[Node], active: int, wanted: int) -> Tape:
        """Runs `body` for reverse mode. `active` is the set of inputs to differentiate by."""
        seeds = {k: tangent_placeholder(inputs[k]) for k in members(active)}
        duals = [Dual(x, seeds.get(k)) for k, x in enumerate(inputs)]
        outputs = self._replace(is_reverse=True).linearise(body, duals, wanted)
        return Tape([x.primal for x in outputs], [x.tangent for x in outputs], seeds)


class Tape(NamedTuple):
    """A function's `outputs`, and their `tangents` as linear functions of the inputs' `seeds`."""

    outputs: list[Node]
    tangents: list[Node | None]
    seeds: dict[int, Node]

    def pull_back(
        self, cotangents: Tangents, totals: Mapping[int, Node | None] | None = None
    ) -> dict[int, Node]:
        """The cotangent of each active input, by its number, added to any that is in `totals`."""
        starts = {seed: (totals or {}).get(k) for k, seed in self.seeds.items()}
        return dict(zip(self.seeds, transpose(self.tangents, cotangents, starts), strict=True))


def tangent_placeholder(like: Any) -> Node:
    """A new leaf, to stand for a tangent or a cotangent of a value of the type of `like`."""
    return node.leaf(Placeholder(like.shape, accumulator(like.dtype)))


def or_zeros(tangent: Node | None, like: Any) -> Node:
    """The tangent of a value of the type of `like`, as a node even if it is zero."""
    return tangent or node.full(0, like.shape, accumulator(like.dtype))
