"""Prefix scans across a team of threads, by the hypercube algorithm.

A team is the threads whose numbers differ only in some range of bits. At each step a thread learns
the totals of the neighbouring subcubes, and adds those that come before its own to its prefix. So
butterfly shuffles suffice, and every member also ends with the team's total.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpudsl.compiler.loops.builder import Term
from gpudsl.compiler.loops.monoids import State
from gpudsl.compiler.schedule.gpu.combine import exchange
from gpudsl.compiler.schedule.gpu.context import BlockContext


class Operator(NamedTuple):
    """An associative operation on states. `merge` takes the earlier one first."""

    merge: Callable[[State, State], State]
    identity: State
    commutes: bool = True


def team_scan(
    context: BlockContext, op: Operator, states: Sequence[State], first_bit: int, bits: int
) -> tuple[list[State], list[State]]:
    """For each state, the total of the members before this thread, and that of the whole team.

    The members differ in `bits` bits from `first_bit` on. The whole block must get here together.
    """
    prefixes, totals = [op.identity] * len(states), list(states)
    bit, end = first_bit, first_bit + bits
    while bit < end:
        views, count = exchange(context, totals, bit, end)
        rank = context.thread >> bit & (1 << count) - 1
        for number, view in enumerate(views):
            if 1 << bit < context.target.spec.warp:
                own, other = view
                earlier = choose(rank > 0, other, op.identity)
                if not op.commutes:
                    own, other = choose(rank > 0, other, own), choose(rank > 0, own, other)
                totals[number] = op.merge(own, other)
            else:
                earlier, totals[number] = op.identity, view[0]
                for member, state in enumerate(view[1:], 1):
                    earlier = choose(rank == member, totals[number], earlier)
                    totals[number] = op.merge(totals[number], state)
            prefixes[number] = op.merge(earlier, prefixes[number]) if bit > first_bit else earlier
        bit += count
    return prefixes, totals


def exclusive_sum(context: BlockContext, x: Term) -> tuple[Term, Term]:
    """The sum of an integer over the block's earlier threads, and over all. Lanes stay apart."""
    op = Operator(lambda a, b: (a[0] + b[0],), (x.like(0),))
    ((prefix,),), ((total,),) = team_scan(context, op, [(x,)], 0, context.threads.bit_length() - 1)
    return prefix, total


def choose(condition: Term, if_true: State, if_false: State) -> State:
    """Selects between two states."""
    return tuple(map(condition.select, if_true, if_false))
