"""Estimates what each value of a graph costs, and which way its data runs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpudsl.compiler.fusion.indices import squeezed
from gpudsl.compiler.fusion.kernel import FETCH_COST
from gpudsl.graph.graph import Shape, Step
from gpudsl.graph.primitives import (
    Broadcast,
    Gather,
    Map,
    Reduce,
    Reshape,
    Run,
    Slice,
    Transpose,
    Window,
)
from gpudsl.graph.scalar_ops import SCALAR_OPS
from gpudsl.passes.divergence import Divergence, divergence_of
from gpudsl.passes.kernel_inlining import Flat

_MOST_WORK = 1 << 20  # Estimates saturate: a graph with shared parts would double them each step.

# The calls that `compiler/attention.py` makes: two kinds of attention, and the product inside one.
ATTENTION, GUARDED_ATTENTION, SCORES = "attention", "guarded attention", "scores"


@dataclass(frozen=True, slots=True)
class Folding(Reduce):
    """A reduction, as fusion sees it. `axes` are in loop order, and none has length 1.

    With `piece`, it folds each run of that many positions of `axes[0]` on its own, and the result
    has a new first axis over the runs. `claimed` marks the sum of a specialist's matrix product,
    and `is_scores` one that an attention's kernel can take in.
    """

    piece: int | None = None
    claimed: bool = False
    is_scores: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Attending(Folding):
    """`softmax(scores) @ values`, as a claimed sum with those two operands.

    Its shape is that of a product's sum: the rows, a 1, and the columns.
    """

    guarded: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class Picked(Run):
    """The `number`th result of a scalar program, as a step of its own.

    With `together`, all of its results are stored by one kernel, since it is too costly to repeat.
    """

    flat: Flat
    number: int
    together: bool

    @property
    def facts(self) -> Divergence:
        """What is known of the program."""
        return divergence_of(self.flat)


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


def last_long_axis(shape: Shape) -> int | None:
    """The last axis with more than one position."""
    return max((k for k, size in enumerate(shape) if size > 1), default=None)


def facts_of(step: Step, steps: Sequence[Step], facts: Sequence[Facts]) -> Facts:
    """For a step that comes after `steps`."""
    level = max((facts[k].level for k in step.operands), default=0)
    stored = Facts(0, level, True, last_long_axis(step.shape))
    if isinstance(step.op, Map | Picked):
        arguments = (
            step.operands[: len(step.op.flat.parameters)]
            if isinstance(step.op, Picked)
            else step.operands
        )
        every = [facts[k] for k in dict.fromkeys(arguments)]
        full = [facts[k] for k in dict.fromkeys(arguments) if steps[k].shape]
        own = step.op.facts.cost if isinstance(step.op, Picked) else SCALAR_OPS[step.op.name].cost
        work = min(own + sum(each.work for each in full or every), _MOST_WORK)
        grain = next((each.grain for each in full if each.grain is not None), None)
        return Facts(work, level, all(each.reads_flat for each in full), grain)
    if not step.operands:
        return stored
    known, source = facts[step.operands[0]], steps[step.operands[0]].shape
    grain = known.grain
    match step.op:
        case Attending():
            return Facts(_MOST_WORK, level + 1, False, stored.grain)
        case Folding(_, axes, piece):
            work = 0 if piece else math.prod(source[k] for k in axes) * (known.work + 1)
            return Facts(min(work, _MOST_WORK), level + 1, False, stored.grain)
        case Gather():
            work = min(FETCH_COST + facts[step.operands[1]].work, _MOST_WORK)
            return stored._replace(work=work, reads_flat=False)
        case Broadcast() | Window():
            return Facts(0, level, math.prod(source) == 1, None)
        case Transpose(order):
            return known._replace(
                reads_flat=False, grain=grain if grain is None else order.index(grain)
            )
        case Slice():
            kept = grain is not None and step.shape[grain] > 1
            return known._replace(reads_flat=False, grain=grain if kept else None)
        case Reshape() if grain is not None and squeezed(source) == squeezed(step.shape):
            long_axes = [k for k, size in enumerate(step.shape) if size != 1]
            return known._replace(grain=long_axes[len(squeezed(source[:grain]))])
        case Reshape():
            in_order = grain is not None and grain == last_long_axis(source)
            return known._replace(grain=stored.grain if in_order else None)
    return stored
