"""Rewrites a graph for fusion, and estimates what each of its values costs.

Calls are inlined, equal steps become one, empty sums become zeros, and a reduction is split in
two stages where the schedule asks for that.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from gpudsl.compiler.fusion.indices import squeezed
from gpudsl.compiler.hardware import Limits
from gpudsl.graph.dtypes import BOOL, I64, DType
from gpudsl.graph.graph import Graph, Shape, Step
from gpudsl.graph.primitives import (
    Broadcast,
    Call,
    Constant,
    Input,
    Map,
    Monoid,
    Primitive,
    Reduce,
    Reshape,
    Slice,
    Transpose,
)
from gpudsl.graph.scalar_ops import SCALAR_OPS

_MOST_WORK = 1 << 20  # Estimates saturate: a graph with shared parts would double them each step.


@dataclass(frozen=True, slots=True)
class Folding(Reduce):
    """A reduction, as fusion sees it. `axes` are in loop order, and none has length 1.

    With `piece`, it folds each run of that many positions of `axes[0]` on its own, and the result
    has a new first axis over the runs. `claimed` marks the sum of a specialist's matrix product.
    """

    piece: int | None = None
    claimed: bool = False


class Facts(NamedTuple):
    """What is known of a step from the steps before it.

    Attributes:
        work: To compute one element from stored and broadcast values, in additions.
        level: The most reductions on a path from the inputs. Equal levels are independent.
        reads_flat: Whether an element can be found from its row-major position alone.
        grain: The axis along which the data behind it is contiguous, if it is read only once.
    """

    work: int
    level: int
    reads_flat: bool
    grain: int | None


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
        return _last_long_axis(self.step.shape) in self.axes


# How many positions of the first reduced axis to fold apart, or None for all at once.
Piece: TypeAlias = Callable[[Terms], int | None]
# A specialist takes a call with the work around it, or else alone, from buffers to a buffer.
Claim: TypeAlias = Literal["fused", "alone"] | None


class Prepared(NamedTuple):
    """A graph with no `Call`, whose reductions are all `Folding`.

    Attributes:
        facts: For each step.
        stored: The steps that must go to a buffer.
    """

    graph: Graph
    facts: list[Facts]
    stored: set[int]


def prepare(
    graph: Graph, limits: Limits, piece: Piece, claims: Callable[[Graph, Step], Claim]
) -> Prepared:
    """`claims` says whether a specialist wants a `Call` step."""
    rewriter = _Rewriter(limits, piece, claims)
    outputs = rewriter.inline(graph, None, None)
    return Prepared(Graph(tuple(rewriter.steps), outputs), rewriter.facts, rewriter.stored)


def behind_views(steps: Sequence[Step], at: int) -> int:
    """The step whose elements step `at` only rearranges."""
    while isinstance(steps[at].op, Reshape | Broadcast | Transpose | Slice):
        (at,) = steps[at].operands
    return at


def _last_long_axis(shape: Shape) -> int | None:
    return max((k for k, size in enumerate(shape) if size > 1), default=None)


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

    def inline(self, graph: Graph, inputs: list[int] | None, claim: Claim) -> tuple[int, ...]:
        new: list[int] = []
        for step in graph.steps:
            operands = [new[each] for each in step.operands]
            match step.op:
                case Input(index) if inputs is not None:
                    new.append(inputs[index])
                case Call(_, body):
                    wanted = self.claims(graph, step)
                    new += self.inline(body, operands, wanted)
                    if wanted == "alone":
                        self.stored.update(
                            behind_views(self.steps, each) for each in (*operands, new[-1])
                        )
                case Reduce(monoid, axes):
                    new.append(self.reduce(monoid, operands[0], axes, claim))
                case Map("pow") if self.is_two(operands[1]):
                    new.append(self.add(Map("multiply"), operands[:1] * 2, step.shape, step.dtype))
                case op:
                    new.append(self.add(op, operands, step.shape, step.dtype))
        return tuple(new[each] for each in graph.outputs)

    def add(self, op: Primitive, operands: list[int], shape: Shape, dtype: DType) -> int:
        step = Step(op, tuple(operands), shape, dtype)
        at = self.positions.setdefault(step, len(self.steps))
        if at == len(self.steps):
            self.facts.append(self.facts_of(step))
            self.steps.append(step)
        return at

    def is_two(self, at: int) -> bool:
        op, _, _, dtype = self.steps[at]
        return isinstance(op, Constant) and op.value(dtype).item() == 2

    def facts_of(self, step: Step) -> Facts:
        if not step.operands:
            return Facts(0, 0, True, _last_long_axis(step.shape))
        known, source = self.facts[step.operands[0]], self.steps[step.operands[0]].shape
        grain = known.grain
        match step.op:
            case Map(name):
                every = [self.facts[k] for k in dict.fromkeys(step.operands)]
                full = [self.facts[k] for k in dict.fromkeys(step.operands) if self.steps[k].shape]
                work = SCALAR_OPS[name].cost + sum(each.work for each in full or every)
                grain = next((each.grain for each in full if each.grain is not None), None)
                level = max(each.level for each in every)
                return Facts(min(work, _MOST_WORK), level, all(e.reads_flat for e in full), grain)
            case Folding(_, axes, piece):
                work = 0 if piece else math.prod(source[k] for k in axes) * (known.work + 1)
                return Facts(
                    min(work, _MOST_WORK), known.level + 1, False, _last_long_axis(step.shape)
                )
            case Broadcast():
                return Facts(0, known.level, math.prod(source) == 1, None)
            case Transpose(order):
                return known._replace(
                    reads_flat=False, grain=grain if grain is None else order.index(grain)
                )
            case Slice():
                kept = grain is not None and step.shape[grain] > 1
                return known._replace(reads_flat=False, grain=grain if kept else None)
        if grain is not None and squeezed(source) == squeezed(step.shape):
            long_axes = [k for k, size in enumerate(step.shape) if size != 1]
            return known._replace(grain=long_axes[len(squeezed(source[:grain]))])
        in_order = grain is not None and grain == _last_long_axis(source)
        return known._replace(grain=_last_long_axis(step.shape) if in_order else None)

    def reduce(self, monoid: Monoid, x: int, axes: tuple[int, ...], claim: Claim = None) -> int:
        _, _, source, dtype = self.steps[x]
        shape = tuple(1 if k in axes else size for k, size in enumerate(source))
        result = I64 if monoid.startswith("arg") else dtype
        if 0 in source:
            zero = self.add(Constant(bytes(result.itemsize)), [], (), result)
            return self.add(Broadcast(), [self.reshape(zero, (1,) * len(shape))], shape, result)
        grain = self.facts[x].grain
        axes = tuple(sorted((k for k in axes if source[k] > 1), key=lambda k: k == grain))
        claimed, piece = claim is not None, None
        if axes and claim != "alone":
            piece = self.piece(Terms(self.steps[x], axes, self.facts[x], claimed))
        if piece is not None and len(axes) > 1 and source[axes[0]] < self.limits.rows:
            return self.reduce(monoid, self.reduce(monoid, x, axes[1:]), axes[:1])
        if piece is None or piece >= source[axes[0]]:
            return self.add(Folding(monoid, axes, None, claimed), [x], shape, result)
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
