"""Reductions as monoids over tuples of registers: a value, and for `argmin` its position too."""

from typing import TypeAlias

from gpudsl.base.dtypes import BOOL, DType, extremes, is_float
from gpudsl.compiler.loops.builder import Builder, Term
from gpudsl.graph.primitives import Monoid

State: TypeAlias = tuple[Term, ...]


def identity(builder: Builder, monoid: Monoid, dtype: DType, position: DType) -> State:
    """The state before any element."""
    if monoid in ("sum", "prod"):
        return (builder.literal(int(monoid == "prod"), dtype),)
    low, high = extremes(dtype)
    extreme = builder.literal(high if monoid.endswith("min") else low, dtype)
    return (extreme, builder.literal(0, position)) if monoid.startswith("arg") else (extreme,)


def _beats(monoid: Monoid, x: Term, best: Term) -> Term:
    """Whether `x` is strictly better, where a NaN is better than any number."""
    no_better = x >= best if monoid == "argmin" else x <= best
    return ~no_better & (best == best) if is_float(x.dtype) else ~no_better


def absorb(monoid: Monoid, state: State, x: Term, position: Term) -> State:
    """The state after one more element, whose `position` is later than all so far."""
    if not monoid.startswith("arg"):
        return merge(monoid, state, (x,))
    wins = _beats(monoid, x, state[0])
    return wins.select(x, state[0]), wins.select(position.convert(state[1].dtype), state[1])


def merge(monoid: Monoid, a: State, b: State) -> State:
    """Combines two partial states, however their elements were interleaved."""
    if monoid == "sum":
        return (a[0] + b[0],)
    if monoid == "prod":
        return (a[0] * b[0],)
    if monoid in ("min", "max"):
        on_bools = "and" if monoid == "min" else "or"
        return (a[0].apply(on_bools if a[0].dtype == BOOL else monoid, b[0]),)
    wins = _beats(monoid, b[0], a[0]) | (~_beats(monoid, a[0], b[0]) & (b[1] < a[1]))
    return wins.select(b[0], a[0]), wins.select(b[1], a[1])
