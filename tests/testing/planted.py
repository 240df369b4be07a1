"""A pipeline of over fifty operations, and bugs to plant in the compiler. A comment is a bug's."""

import numpy as np

import gpudsl as gd
from gpudsl.base.dtypes import F16, F32, I32, I64, U32
from gpudsl.compiler.fusion import indices
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.loops import monoids
from gpudsl.compiler.loops.scalars import RULES, Arithmetic
from gpudsl.compiler.schedule import context, reduction
from gpudsl.compiler.schedule.cpu import context as cpu_context
from gpudsl.compiler.schedule.cpu import scan, tiles
from gpudsl.compiler.schedule.cpu.sort_keys import Keys
from gpudsl.graph import node
from gpudsl.passes import bounds_checks


@gd.kernel
def halvings(n: int) -> int:
    steps = 0
    while n > 1:
        n = n // 2 if n % 2 == 0 else n ^ 1
        steps += 1
    return steps


def pipeline(x, w, gaps, n, at):
    x = x * 0.5
    x = x + 0.25
    x = gd.tanh(x)
    x = x - w[0]  # only when fused
    x = x + gd.exp(x)  # short polynomial
    x = gd.abs(x) + 1
    x = gd.log(x)  # off by a part in a thousand
    x = gd.sqrt(x + 1)  # estimated root
    x = x / 3  # rough reciprocal
    x = x @ w  # product drops a term
    x = x + gd.cumsum(x, axis=1) / 64  # scan loses its carry
    x = x - gd.sum(x, axis=1, keepdims=True) / 45  # wrong tail; half-precision accumulator
    x = x + gd.max(-gd.abs(x) - 1, axis=0)  # wrong identity
    x = x.T * 2
    transposed = w[:40].T * 2  # tile not transposed
    x = x[1::2]  # slice ignores its start
    x = gd.where(x < -2, x, x * 0.5)  # arms swapped
    x = x[at]  # negative index not wrapped
    x = gd.sort(x + 2, axis=1)  # sort ignores the sign
    x = x.at[np.array([1, 1, 2])].add(x[:3] + 1)  # scatter overwrites
    x = gd.fori_loop(0, 3, lambda _, y: y + gd.atan(y), x)  # wrong in a loop
    peaks = gd.maximum(gaps, 0.5)  # dropped NaN
    waves = gd.sin(gaps * 1e5)  # no range reduction
    zeros = gd.negative(gaps * 0)  # sign of zero
    m = n // 7  # truncating division
    m = m + n % 5  # sign of remainder
    m = m + (n >> 2)  # logical shift
    m = m + gd.round(n.astype(gd.float32) / 2).astype(gd.int32)  # ties away from even
    m = m + (n.astype(gd.float32) * 0.75).astype(gd.int16)  # cast rounds
    m = m + (n <= 3)  # strict comparison
    first = gd.argmin(m & 1)  # last of a tie
    steps = gd.map(halvings, gd.abs(m).astype(gd.int64))  # wrong in a kernel
    return {
        "x": x,
        "rest": (transposed, peaks, waves, zeros),
        "m": m,
        "first": first,
        "steps": steps,
    }


def program():
    random = np.random.default_rng(0)
    x, w = (random.standard_normal(each, np.float32) for each in [(37, 45), (45, 45)])
    gaps, n = np.float32([0.3, np.nan, 2, -1, 7, 0.1]), np.arange(-20, 21, dtype=np.int32)
    return gd.jit(pipeline).program(x, w / 7, gaps, n, np.array([3, -2, 0, 20, -9]))


def rule(name, wrong):
    right = RULES[name]
    return lambda patch: patch.setitem(RULES, name, lambda *xs: wrong(right, *xs))


def method(owner, name, wrong):
    right = getattr(owner, name)
    return lambda patch: patch.setattr(owner, name, lambda *xs, **k: wrong(right, *xs, **k))


def coarse(x):
    return (x.bitcast(U32) & 0xFFFFE000).bitcast(F32)


def swapped_after_tanh(right, self, at):
    op, operands, _ = self.kernel.values[at]
    if op == k.Apply("subtract") and self.kernel.values[operands[0]].op == k.Apply("tanh"):
        return -right(self, at)
    return right(self, at)


def without_tail(right, self, *rest):
    vector = self.context.vector
    if not (self.monoid == "sum" and vector.axis == self.axis and vector.count is not None):
        right(self, *rest)


def in_halves(right, self, monoid, *rest):
    state = right(self, monoid, *rest)
    if monoid != "sum":
        return state
    return (self.arithmetic.apply("cast", [self.arithmetic.apply("cast", state, F16)], F32),)


def forgetful(right, self):
    totals = right(self)
    self.total.set(0.0)
    return totals


def rounding_cast(right, self, name, xs, dtype):
    if name == "cast" and xs[0].dtype == F32 and dtype == np.int16:
        xs = [RULES["round"](xs[0])]
    return right(self, name, xs, dtype)


def from_zero(right, builder, monoid, dtype, position):
    return right(builder, "sum" if monoid == "max" and dtype == F32 else monoid, dtype, position)


BUGS = {
    "only when fused": method(context.EmitterContext, "evaluate", swapped_after_tanh),
    "short polynomial": rule("exp", lambda _, x: x * x * (x * (1 / 6) + 0.5) + x + 1.0),
    "off by a part in a thousand": rule("log", lambda right, x: right(x) * 1.001),
    "estimated root": rule("sqrt", lambda right, x: coarse(right(x))),
    "rough reciprocal": rule("divide", lambda _, a, b: a * coarse(b.like(1.0) / b)),
    "product drops a term": method(
        tiles.TileContext, "product", lambda f, x, n, *r: f(x, n - 1, *r)
    ),
    "scan loses its carry": method(scan.Carry, "step", forgetful),
    "wrong tail": method(reduction.Reduction, "step", without_tail),
    "half-precision accumulator": method(context.EmitterContext, "accumulate", in_halves),
    "wrong identity": method(monoids, "identity", from_zero),
    "tile not transposed": method(cpu_context, "transposed", lambda _, rows: rows),
    "slice ignores its start": method(
        indices,
        "through_slice",
        lambda f, x, at: f(type(x)((0, 0), x.steps) if 2 in x.steps else x, at),
    ),
    "arms swapped": rule("where", lambda f, c, a, b: f(c, b, a) if a.dtype == F32 else f(c, a, b)),
    "negative index not wrapped": method(
        bounds_checks, "wrapped", lambda _, at, check: node.cast(at, I64)
    ),
    "sort ignores the sign": method(
        Keys, "load", lambda f, keys, *at: keys.magnitude(f(keys, *at))
    ),
    "scatter overwrites": method(
        context.EmitterContext,
        "combine_into",
        lambda _, x, at, access, lanes, value: x.builder.store(access, value.splat(lanes)),
    ),
    "wrong in a loop": rule("atan", lambda right, x: right(x) + 0.01),
    "dropped NaN": rule("maximum", lambda _, a, b: (a > b).select(a, b)),
    "no range reduction": rule("sin", lambda right, x: right(x.apply("min", 1000.0))),
    "sign of zero": rule("negative", lambda _, x: x.like(0) - x),
    "truncating division": method(Arithmetic, "_divmod", lambda f, x, a, b: (a / b, f(x, a, b)[1])),
    "sign of remainder": method(Arithmetic, "_divmod", lambda f, x, a, b: (f(x, a, b)[0], a % b)),
    "logical shift": rule(
        "bitwise_right_shift",
        lambda f, a, b: (
            f(a.bitcast(U32), b.bitcast(U32)).bitcast(I32) if a.dtype == I32 else f(a, b)
        ),
    ),
    "ties away from even": rule("round", lambda _, x: (x + 0.5).apply("floor")),
    "cast rounds": method(Arithmetic, "apply", rounding_cast),
    "strict comparison": rule("less_equal", lambda f, a, b: a < b if a.dtype == I32 else f(a, b)),
    "last of a tie": method(
        monoids,
        "_beats",
        lambda f, monoid, x, best: x <= best if monoid == "argmin" else f(monoid, x, best),
    ),
    "wrong in a kernel": rule("bitwise_xor", lambda f, a, b: a - 2 if a.dtype == I64 else f(a, b)),
}
