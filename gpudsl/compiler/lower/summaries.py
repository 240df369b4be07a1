"""Keeps facts about a loop's large floats up to date from its small ones, at run time.

    m = m.at[k].set(row)    ->    bound = maximum(bound, max(abs(row)))

A *summary* is a scalar that errs on the safe side: an upper bound on a tensor's magnitudes, or
whether it may hold -0. That of a carry is one more carry, so no pass has to read the whole tensor.
"""

import math
from functools import partial, reduce
from typing import Literal, TypeAlias

from gpudsl.base.dtypes import BOOL, F32, is_half
from gpudsl.compiler.lower.carries import NewCarries
from gpudsl.compiler.lower.ops import DynamicUpdate
from gpudsl.graph import node
from gpudsl.graph.graph import Graph
from gpudsl.graph.node import Node, apply
from gpudsl.graph.primitives import Assemble, Broadcast, Input, Map, Reshape, Scatter, View
from gpudsl.graph.rewrite import Rewriter

Kind: TypeAlias = Literal["bound", "negative zero"]

_SMALL = 16  # A value is read whole if the body computes one with so many times the elements.
_LARGEST_INPUT = 4  # An input is read once, unless it is this much larger than what is computed.
_MOST_STEPS = 64  # That one summary is derived from.


class Summaries:
    """Adds summaries to a loop's body as it is rewritten. Steps are named by their old positions.

    Attributes:
        largest: The most elements of any value that the body computes.
    """

    def __init__(self, body: Graph, carries: NewCarries) -> None:
        self._body, self._carries = body, carries
        computed = (math.prod(x.shape) for x in body.steps if isinstance(x.op, Map))
        self.largest = max(computed, default=0)
        self._added: dict[tuple[Kind, int], int] = {}

    def is_small(self, position: int) -> bool:
        """Whether reading all of a step takes a small part of a pass."""
        return math.prod(self._body.steps[position].shape) * _SMALL <= self.largest

    def has(self, kind: Kind, root: int) -> bool:
        """Whether that summary of a step can be had with no large read in each pass."""
        seen, pending, outputs = {root}, [root], self._body.outputs
        while pending and len(seen) <= _MOST_STEPS:
            op, _, shape, _ = self._body.steps[position := pending.pop()]
            if self.is_small(position):
                continue
            if isinstance(op, Input) and math.prod(shape) <= _LARGEST_INPUT * self.largest:
                sources = outputs[op.index : op.index + 1]
            elif found := self._rule(kind, position):
                _, sources = found
            else:
                return False
            pending += {*sources} - seen
            seen.update(sources)
        return not pending

    def add(self, rewriter: Rewriter, kind: Kind, position: int) -> int:
        """The new step with a summary that it `has`."""
        if (kind, position) not in self._added:
            self._added[kind, position] = self._derive(rewriter, kind, position)
        return self._added[kind, position]

    def _derive(self, rewriter: Rewriter, kind: Kind, position: int) -> int:
        op, _, _, dtype = self._body.steps[position]
        is_carry = isinstance(op, Input) and op.index < len(self._body.outputs)
        if self.is_small(position) or (isinstance(op, Input) and not is_carry):
            return _measure(rewriter, kind, rewriter.replacement(position))
        if isinstance(op, Input):
            return self._carries.add(
                rewriter,
                ((), dtype if kind == "bound" else BOOL),
                lambda outer, operands: _measure(outer, kind, operands[op.index]),
                lambda inner: self.add(inner, kind, self._body.outputs[op.index]),
            )
        found = self._rule(kind, position)
        assert found is not None
        name, sources = found
        parts = [self.add(rewriter, kind, x) for x in sources]
        return rewriter.expand(lambda *xs: [reduce(partial(apply, name), xs)], *parts)[0]

    def _rule(self, kind: Kind, position: int) -> tuple[str, tuple[int, ...]] | None:
        """The operation that gives a step's summary, and the steps whose summaries it takes.

        Rounding is monotonic, so a bound holds although it is itself rounded. A sum or a
        difference is -0 only if its first operand is.
        """
        op, operands, _, dtype = self._body.steps[position]
        either = "maximum" if kind == "bound" else "bitwise_or"
        if isinstance(op, View | Assemble):
            return either, operands
        if op == Map("where"):
            return either, operands[1:]
        is_sum = op in (Map("add"), Map("subtract"))
        if isinstance(op, Scatter | DynamicUpdate) and self._body.steps[operands[2]].dtype == dtype:
            operands, is_sum = operands[::2], isinstance(op, DynamicUpdate) and op.combine == "sum"
            if op.combine == "set":
                return either, operands
        if is_sum:
            return ("add", operands) if kind == "bound" else (either, operands[:1])
        return ("multiply", operands) if op == Map("multiply") and kind == "bound" else None


def _measure(rewriter: Rewriter, kind: Kind, position: int) -> int:
    """Adds the summary of a new step, read from all of its elements."""

    def summary(x: Node) -> list[Node]:
        if kind == "bound":
            terms = apply("abs", x)
        else:
            terms = apply(
                "bitwise_and", apply("equal", x, 0), node.elementwise("signbit", [x], BOOL)
            )
        wide = node.cast(terms, F32) if is_half(terms.dtype) else terms
        most = node.reduce("max", wide, tuple(range(len(x.shape))))
        return [node.cast(node.reshape(most, ()), terms.dtype)]

    if not rewriter.steps[position].nbytes:
        return rewriter.full(0, (), rewriter.steps[position].dtype if kind == "bound" else BOOL)
    while isinstance(rewriter.steps[position].op, Reshape | Broadcast):
        (position,) = rewriter.steps[position].operands
    return rewriter.expand(summary, position)[0]
