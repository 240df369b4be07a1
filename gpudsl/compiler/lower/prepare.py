"""Rewrites a graph for fusion.

Calls are inlined, scans and sorts become simpler steps, equal steps become one, empty sums become
zeros, and a reduction is split in two stages where the schedule asks for that.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from gpudsl.base.dtypes import BOOL, F32, F64, I64, DType
from gpudsl.compiler.fusion.indices import squeezed
from gpudsl.compiler.hardware import Limits
from gpudsl.compiler.lower import scans, scatters, sorts
from gpudsl.compiler.lower.facts import (
    ATTENTION,
    GUARDED_ATTENTION,
    SCORES,
    Attending,
    Facts,
    Folding,
    Picked,
    facts_of,
    last_long_axis,
)
from gpudsl.graph.freeze import define
from gpudsl.graph.graph import Graph, Path, Shape, Step
from gpudsl.graph.node import Node
from gpudsl.graph.primitives import (
    Assemble,
    Broadcast,
    Call,
    Constant,
    Gather,
    Input,
    Map,
    Monoid,
    Primitive,
    Reduce,
    Reshape,
    Result,
    Run,
    Scan,
    Scatter,
    Slice,
    Sort,
    Transpose,
)
from gpudsl.passes.divergence import divergence_of
from gpudsl.passes.kernel_inlining import flatten

_MOST_MERGED_PARTS = 16  # A longer chain of updates is cut, so that the work stays linear.
_SHORT_SCATTER = 64  # A float32 sum of no more terms than this may be serial.


class Terms(NamedTuple):
    """What a reduction folds: `axes` of `step`, in loop order, or a specialist's product."""

    step: Step
    axes: tuple[int, ...]
    facts: Facts
    claimed: bool

    @property
    def length(self) -> int:
        """How many terms each result has."""
        return math.prod(self.step.shape[k] for k in self.axes)

    @property
    def rows(self) -> int:
        """How many results there are."""
        return math.prod(self.step.shape) // self.length

    @property
    def inner(self) -> int:
        """How many terms lie at each position of the first axis."""
        return self.length // self.step.shape[self.axes[0]]

    @property
    def runs_along_rows(self) -> bool:
        """Whether the last axis is one of those folded."""
        return last_long_axis(self.step.shape) in self.axes


# How many positions of the first reduced axis to fold apart, or None for all at once.
# With 0, the other axes are folded first.
Piece: TypeAlias = Callable[[Terms], int | None]
# A specialist takes a call with the work around it, or else alone, from buffers to a buffer.
# The scores of an attention go with that.
Claim: TypeAlias = Literal["fused", "alone", "scores"] | None


class Prepared(NamedTuple):
    """A graph with no `Call` and no whole `Scan` or `Sort`, whose reductions are all `Folding`.

    Attributes:
        facts: For each step.
        stored: The steps that must go to a buffer.
        origins: For each step, those of the graph as it was that it is a part of.
    """

    graph: Graph
    facts: list[Facts]
    stored: set[int]
    origins: list[set[int]]

    def paths(self, steps: Iterable[int]) -> tuple[Path, ...]:
        """The origins of all of `steps`, in order."""
        return tuple((at,) for at in sorted({at for each in steps for at in self.origins[each]}))


def prepare(
    graph: Graph, limits: Limits, piece: Piece, claims: Callable[[Graph, Step], Claim]
) -> Prepared:
    """`claims` says whether a specialist wants a `Call` step."""
    rewriter = _Rewriter(limits, piece, claims)
    outputs = rewriter.inline(graph, None, None)
    rewritten = Graph(tuple(rewriter.steps), outputs)
    return Prepared(rewritten, rewriter.facts, rewriter.stored, rewriter.origins)


def behind_views(steps: Sequence[Step], at: int) -> int:
    """The step whose elements step `at` only rearranges."""
    while isinstance(steps[at].op, Reshape | Broadcast | Transpose | Slice):
        (at,) = steps[at].operands
    return at


def _slice_of(outer: Slice, inner: Slice) -> Slice:
    axes = list(zip(outer.starts, outer.steps, inner.starts, inner.steps, strict=True))
    return Slice(tuple(a + by * b for a, by, b, _ in axes), tuple(x * y for _, x, _, y in axes))


class _Rewriter:
    def __init__(
        self, limits: Limits, piece: Piece, claims: Callable[[Graph, Step], Claim]
    ) -> None:
        self.limits = limits
        self.piece = piece
        self.stored: set[int] = set()
        self.claims = claims
        self.steps: list[Step] = []
        self.facts: list[Facts] = []
        self.positions: dict[Step, int] = {}
        self.origins: list[set[int]] = []
        # Products and the elementwise work on them, each with what it is before any reshape.
        self.epilogues: dict[int, int] = {}
        self.origin = 0  # The step of the outermost graph that is being rewritten.

    def inline(self, graph: Graph, inputs: list[int] | None, claim: Claim) -> tuple[int, ...]:
        new: list[int] = []
        users = Counter([*graph.outputs, *(each for step in graph.steps for each in step.operands)])
        picks: dict[int, list[int]] = {}  # For each `Run`.
        for step in graph.steps:
            operands = [new[each] for each in step.operands]
            self.origin = len(new) if inputs is None else self.origin
            match step.op:
                case Input(index) if inputs is not None:
                    new.append(inputs[index])
                case _ if 0 in step.shape:
                    new.append(self.filled(0, step.shape, step.dtype))
                case Run():
                    picks[len(new)] = self.run(step.op, operands, step.shape, users[len(new)] > 1)
                    new.append(-1)
                case Result(index) if step.operands[0] in picks:
                    new.append(picks[step.operands[0]][index])
                case scans.Scanning() | sorts.Merge() | sorts.Radix() | scatters.Spreading():
                    new.append(self.add(step.op, operands, step.shape, step.dtype))
                case Scan(monoid, axis):
                    running = partial(scans.running, monoid, axis, self.limits)
                    new.append(self.expand(running, operands))
                case Sort():
                    new.append(self.expand(partial(sorts.order_of, self.limits), operands))
                case Gather() if self.is_sorted_by(graph, step, users):
                    (keys,) = graph.steps[step.operands[1]].operands
                    new.append(self.expand(sorts.carried, [new[keys], operands[0]]))
                case Scatter():
                    new.append(self.scatter(step.op, operands))
                case Assemble():
                    private = {new[each] for each in step.operands if users[each] == 1}
                    new.append(self.assemble(step, step.op, operands, private))
                case Call(name) if name in (ATTENTION, GUARDED_ATTENTION):
                    new.append(self.attend(step, *operands, guarded=name == GUARDED_ATTENTION))
                case Call(name, body):
                    wanted = "scores" if name == SCORES else self.claims(graph, step)
                    new += self.inline(body, operands, wanted)
                    if wanted == "alone":
                        self.stored.update(
                            behind_views(self.steps, each) for each in (*operands, new[-1])
                        )
                case Reduce(monoid, axes):
                    new.append(self.reduce(monoid, operands[0], axes, claim))
                case Map("pow") if self.is_two(operands[1]):
                    new.append(self.add(Map("multiply"), operands[:1] * 2, step.shape, step.dtype))
                case Map():
                    new.append(self.map(step, operands))
                case op:
                    new.append(self.add(op, operands, step.shape, step.dtype))
        return tuple(new[each] for each in graph.outputs)

    def add(self, op: Primitive, operands: list[int], shape: Shape, dtype: DType) -> int:
        step = Step(op, tuple(operands), shape, dtype)
        at = self.positions.setdefault(step, len(self.steps))
        if at == len(self.steps):
            self.facts.append(facts_of(step, self.steps, self.facts))
            self.steps.append(step)
            self.origins.append(set())
            if isinstance(op, Reshape) and operands[0] in self.epilogues:
                self.epilogues[at] = self.epilogues[operands[0]]
            elif (isinstance(op, Folding) and op.claimed and not op.is_scores) or (
                isinstance(op, Map) and any(each in self.epilogues for each in operands)
            ):
                self.epilogues[at] = at
        self.origins[at].add(self.origin)
        return at

    def map(self, step: Step, operands: list[int]) -> int:
        """Work on a reshaped product goes before the reshape, where it can be fused with it."""
        early = [self.epilogues.get(each, each) for each in operands]
        shapes = {self.steps[each].shape for each in early} - {()}
        if len(shapes) != 1 or squeezed(min(shapes)) == squeezed(step.shape):
            return self.add(step.op, operands, step.shape, step.dtype)
        return self.reshape(self.add(step.op, early, min(shapes), step.dtype), step.shape)

    def is_sorted_by(self, graph: Graph, gather: Step, users: Counter[int]) -> bool:
        """Whether it is the only use of a sort, which could move its values instead."""
        values, order = (graph.steps[each] for each in gather.operands)
        if type(order.op) is not Sort or users[gather.operands[1]] > 1:
            return False
        return sorts.can_carry(graph.steps[order.operands[0]], values, self.limits)

    def is_two(self, at: int) -> bool:
        op, _, _, dtype = self.steps[at]
        return isinstance(op, Constant) and op.value(dtype).item() == 2

    def filled(self, value: int, shape: Shape, dtype: DType) -> int:
        scalar = self.add(Constant(np.array(value, dtype).tobytes()), [], (), dtype)
        return self.add(Broadcast(), [self.reshape(scalar, (1,) * len(shape))], shape, dtype)

    def expand(self, f: Callable[..., Sequence[Node]], operands: list[int]) -> int:
        return self.inline(define(f, *(self.steps[each] for each in operands)), operands, None)[0]

    def run(self, op: Run, operands: list[int], shape: Shape, has_several_uses: bool) -> list[int]:
        """The results lie side by side, so fusion meets them one after the other."""
        flat = flatten(op.program, prints=self.limits.prints, guarded=op.guarded)
        facts = divergence_of(flat)
        together = facts.prints or (has_several_uses and not facts.is_plain)
        picks = [
            self.add(
                Picked(op.program, flat=flat, number=number, together=together),
                operands,
                shape,
                result.dtype,
            )
            for number, result in enumerate(flat.results)
        ]
        self.stored.update(picks if together else ())
        return picks

    def attend(self, step: Step, scores: int, values: int, *, guarded: bool) -> int:
        *rows, columns = step.shape
        scores = self.reshape(scores, (*rows, self.steps[scores].shape[-1]))
        op = Attending("sum", (len(rows),), claimed=True, guarded=guarded)
        whole = self.add(op, [scores, values], (*rows, 1, columns), step.dtype)
        return self.reshape(whole, step.shape)

    def scatter(self, op: Scatter, operands: list[int]) -> int:
        (x, positions, updates), (_, _, shape, dtype) = operands, self.steps[operands[0]]
        (count,) = self.steps[positions].shape
        if count == 0:
            return x
        if count > 1 and not self.limits.long_tasks:
            return self.expand(partial(scatters.in_parallel, op, self.limits), operands)
        if dtype == F32 and op.combine in ("sum", "prod") and count > _SHORT_SCATTER:
            x, updates = (
                self.add(Map("cast"), [k], self.steps[k].shape, F64) for k in (x, updates)
            )
            return self.add(Map("cast"), [self.scatter(op, [x, positions, updates])], shape, F32)
        piece = scatters.piece_for(op, shape[0], self.steps[updates].shape, self.limits)
        if piece is None:
            return self.add(op, operands, shape, dtype)
        return self.expand(partial(scatters.in_pieces, op, piece), operands)

    def assemble(self, step: Step, op: Assemble, operands: list[int], private: set[int]) -> int:
        """A part that is assembled for this alone gives its own parts, which saves it a buffer."""
        parts: list[tuple[Slice, int]] = []
        for place, at in zip(op.places, operands, strict=True):
            inner, within, _, _ = self.steps[at]
            if isinstance(inner, Assemble) and at in private and len(within) < _MOST_MERGED_PARTS:
                parts += zip(map(partial(_slice_of, place), inner.places), within, strict=True)
            else:
                parts.append((place, at))
        places, sources = zip(*parts, strict=True)
        return self.add(Assemble(places), list(sources), step.shape, step.dtype)

    def reduce(self, monoid: Monoid, x: int, axes: tuple[int, ...], claim: Claim = None) -> int:
        _, _, source, dtype = self.steps[x]
        shape = tuple(1 if k in axes else size for k, size in enumerate(source))
        result = I64 if monoid.startswith("arg") else dtype
        if 0 in source:
            return self.filled(1 if monoid == "prod" else 0, shape, result)
        grain = self.facts[x].grain
        axes = tuple(sorted((k for k in axes if source[k] > 1), key=lambda k: k == grain))
        claimed, piece = claim is not None, None
        if axes and claim in (None, "fused"):
            piece = self.piece(Terms(self.steps[x], axes, self.facts[x], claimed))
        if (
            piece is not None
            and len(axes) > 1
            and (not piece or source[axes[0]] < self.limits.rows)
        ):
            return self.reduce(monoid, self.reduce(monoid, x, axes[1:]), axes[:1])
        if piece is None or piece >= source[axes[0]]:
            whole = Folding(monoid, axes, None, claimed, claim == "scores")
            return self.add(whole, [x], shape, result)
        pieces = (-(-source[axes[0]] // piece), *shape)
        partial = self.add(Folding(monoid, axes, piece, claimed), [x], pieces, result)
        if monoid in ("argmin", "argmax"):
            extreme: Monoid = "min" if monoid == "argmin" else "max"
            best = self.add(Folding(extreme, axes, piece), [x], pieces, dtype)
            return self.reshape(self.first_best(extreme, best, partial), shape)
        return self.reshape(self.reduce(monoid, partial, (0,)), shape)

    def reshape(self, x: int, shape: Shape) -> int:
        return self.add(Reshape(), [x], shape, self.steps[x].dtype)

    def first_best(self, extreme: Monoid, values: int, positions: int) -> int:
        """The least of the pieces' `positions` among those whose value is the best, or NaN."""
        _, _, shape, dtype = self.steps[values]
        best = self.add(Broadcast(), [self.reduce(extreme, values, (0,))], shape, dtype)
        ties = self.add(Map("equal"), [values, best], shape, BOOL)
        nans = self.add(Map("not_equal"), [values, values], shape, BOOL)
        wins = self.add(Map("bitwise_or"), [ties, nans], shape, BOOL)
        never = self.add(Constant(np.int64(np.iinfo(I64).max).tobytes()), [], (), I64)
        return self.reduce(
            "min", self.add(Map("where"), [wins, positions, never], shape, I64), (0,)
        )
