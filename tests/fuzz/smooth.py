"""Seeded random functions of real numbers, which have derivatives almost everywhere.

Values are squashed to about 1 as they are made. Indices, flags and numbers of passes come from
them by thresholds that no round number lies on, so a rounding error changes no decision.
"""

import math
import random

import numpy as np

import gpudsl as gd
from tests.fuzz import moves
from tests.fuzz.kernels import TABLE
from tests.fuzz.programs import Refused, Scope
from tests.fuzz.smooth_kernels import ROWS, smooth_kernel_of
from tests.fuzz.values import is_float

LENGTHS = [1, 2, 2, 3, 3, 4, 5, 7, 9, 17]
MOST_ELEMENTS = 700
MANY_PASSES = 34  # More than reverse mode has checkpoints.

_BORROWED = [*moves.REARRANGING, moves.accumulated, moves.scanned, moves.stencil]
_BORROWED += [moves.summed, moves.multiplied, moves.contracted] * 3
MOVES, CONTROL = [], []


def move(weight=1, *, nests=False):
    def register(function):
        (CONTROL if nests else MOVES).extend([function] * weight)
        return function

    return register


class SmoothScope(Scope):
    """Its pool has floats of one dtype. `counters` are those of the loops around it."""

    counters = ()
    passes = 1  # At most how often it runs.

    def inside(self, seed, arguments):
        inner = super().inside(seed, arguments)
        inner.counters, inner.passes, inner.made = self.counters, self.passes, self.made
        return inner

    def grow(self, count):
        for _ in range(count):
            while not self.attempt():
                pass

    def attempt(self):
        nests = self.depth < self.features.moves // 3 and self.chance(0.4 * 0.5**self.depth)
        move = self.choice(CONTROL if nests else self.choice([MOVES, MOVES, _BORROWED]))
        move = risky if self.chance(self.risk / 2) else move
        x, before = self.pool[-1] if self.chance(0.7) else self.pick(), len(self.pool)
        # A borrowed move leaves it to gpudsl to refuse operands that do not fit.
        refusals = (gd.InvalidShape, gd.InvalidArgument) if move in _BORROWED else ()
        try:
            made = move(self, x)
            self.require(is_float(made) and made.size <= MOST_ELEMENTS and made.ndim <= 4)
            self.require(made.size or 0 in self.lengths)
        except (Refused, *refusals):
            del self.pool[before:]
            return False
        stays = nests or move in moves.REARRANGING
        self.pool.append(made if stays else self.squashed(made))
        self.made.append(move.__name__)
        return True

    def squashed(self, x):
        return self.choice([gd.tanh, gd.atan, gd.asinh, lambda x: x / gd.sqrt(1 + x * x)])(x)

    def shape(self, most_axes=3):
        while math.prod(shape := super().shape(min(most_axes, 3))) > MOST_ELEMENTS // 4:
            pass
        return shape

    def like(self, x, shape, source=None):
        self.require(math.prod(shape) <= 4 * MOST_ELEMENTS)
        return super().like(x, shape, source)

    def whole(self, x):
        return gd.floor(x * 3.7 + 0.37).astype(gd.int32)

    def number(self, end):
        """A scalar from 0 to before `end`, known only at run time."""
        if self.counters and self.chance(0.6):
            return (self.choice(self.counters) + self.randrange(end)) % end
        return self.whole(self.like(x := self.pick(), (), x)) % end

    def some(self, x):
        """`x` and up to two others, which may be the same."""
        return (x, *(self.pick() for _ in range(self.choice([0, 1, 1, 2]))))

    def function(self, *, passes=1, captures=True):
        """A function from tensors to as many of their shapes, the same each time it is traced."""
        seed, outside = self.getrandbits(32), self.pool * captures

        def body(old, *counters, others=()):
            inner = self.inside(seed, ())
            inner.pool = [*outside, *others, *reversed(old)]
            inner.counters = (*(self.counters if captures else ()), *counters)
            inner.passes *= passes
            inner.grow(inner.choice([1, 1, 2, 3]))
            return tuple(inner.successor(x, old, k) for k, x in enumerate(old))

        return body

    def successor(self, x, old, place):
        fresh = self.like(x, x.shape, self.pool[-1] if self.chance(0.8) else None)
        if self.passes > 8:  # Small steps keep a long loop from being chaotic.
            fresh = 0.97 * x + gd.sin(fresh) / self.passes
        if x.ndim and x.size and self.chance(0.3):
            row = self.number(len(x))
            return self.choice([x.at[row].set(fresh[-1 - row]), x.at[row].add(fresh[0] * 0.1)])
        if place and self.chance(0.4):
            return self.like(x, x.shape, self.choice([*old, self.pick()]))
        return fresh if self.passes > 8 or self.chance(0.6) else gd.sin(fresh + x)

    def trips(self):
        is_long = self.passes == 1 and self.chance(0.15)
        return MANY_PASSES + self.randrange(9) if is_long else self.choice([0, 1, 2, 2, 3, 3, 4])


_TOTAL = ["sin", "cos", "exp", "expm1", "sinh", "cosh", "erf", "erfc", "square", "negative"]
_POSITIVE = ["log", "log1p", "log2", "log10", "sqrt", "acosh", "reciprocal"]
_PAIRS = ["add", "subtract", "multiply", "multiply", "logaddexp"]
_BY_POSITIVE = ["divide", "hypot", "atan2", "remainder", "copysign"]


@move(4)
def mapped(s, x):
    match s.randrange(7):
        case 0:
            return getattr(gd, s.choice(_POSITIVE))(1.3 + x * x)
        case 1:
            return s.choice([gd.asin, gd.acos, gd.atanh, gd.tan])(0.8 * gd.sin(x))
        case 2:
            return s.choice([gd.nn.relu, gd.nn.gelu, gd.nn.sigmoid, gd.abs])(x + 0.013)
        case 3:
            return gd.where(x > 0.31, s.choice([gd.log, gd.sqrt])(x), x)  # The other side is NaN.
        case 4:
            return s.choice([gd.clip(x, -0.41, 0.63), x**3, x * s.number(3).astype(x.dtype)])
    return getattr(gd, s.choice(_TOTAL))(x)


@move(5)
def combined(s, x):
    y = s.like(x, tuple(s.choice([n, n, n, 1]) for n in x.shape[s.chance(0.2) :]))
    match s.randrange(7):
        case 0:
            return getattr(gd, s.choice(_BY_POSITIVE))(x + 0.013, 0.7 + y * y)
        case 1:
            return s.choice([gd.maximum, gd.minimum])(x, y + 0.013)
        case 2:
            return s.choice([gd.where(x > y + 0.013, x * y, y), (0.7 + x * x) ** gd.sin(y)])
        case 3:
            return x[..., None] * s.like(x, (s.length(),))
    return getattr(gd, s.choice(_PAIRS))(x, y)


@move(3)
def reduced(s, x):
    s.require(x.size)
    f = s.choice([gd.max, gd.min, gd.mean, gd.var, gd.prod, gd.nn.logsumexp])
    return f(gd.cos(x) if f is gd.prod else x, s.axes(x), keepdims=s.chance(0.5))


@move(2)
def normalised(s, x):
    s.require(x.size)
    axis = s.axis(x)
    match s.randrange(4):
        case 0:
            weight, bias = (s.like(x, x.shape[-1:]) for _ in range(2))
            return gd.nn.layer_norm(x, weight, s.choice([bias, None]), eps=0.1)
        case 1:
            return gd.cumulative_prod(gd.sin(x), axis=axis, include_initial=s.chance(0.3))
    return s.choice([gd.nn.softmax, gd.nn.log_softmax])(x, axis=axis)


@move(2)
def ranked(s, x):
    s.require(x.size)
    axis = s.axis(x)
    if s.chance(0.5):
        return gd.top_k(x, s.randint(1, x.shape[axis]), axis=axis)[0]
    return gd.sort(x, axis=axis, descending=s.chance(0.3))


@move(2)
def scattered(s, x):
    """Positions repeat."""
    s.require(x.ndim and x.size)
    at = s.positions(len(x), (s.choice([2, 5, 9]),))
    values = s.like(x, (len(at), *x.shape[1:]))
    if s.chance(0.15):
        return gd.bincount(s.whole(x).reshape(-1) % 3, s.like(x, (x.size,)), length=3)
    return getattr(x.at[at], s.choice(["set", "add", "multiply", "min", "max"]))(values)


@move(3)
def at_run_time(s, x):
    s.require(x.size)
    axis = s.axis(x)
    length = s.randint(1, x.shape[axis])
    start = s.number(x.shape[axis] - length + 1)
    part, key = gd.dynamic_slice(x, start, length, axis), (*[slice(None)] * axis, start)
    updated = gd.dynamic_update_slice(x, s.like(x, part.shape), start, axis)
    return s.choice([part, updated, x[key], x.at[key].set(gd.sin(x[key]))])


def risky(s, x):
    """An index that is out of range for some arguments, and for others not."""
    s.require(x.ndim and x.size)
    beyond = s.choice([1, -1]) * (len(x) + 1 + s.number(3))
    row = gd.where(s.number(s.choice([3, 7])) == 1, beyond, s.number(len(x)))
    match s.randrange(3):
        case 0:
            return x * x[row]
        case 1:
            return x + gd.dynamic_slice(x, row, 1)
    return x.at[row].set(0.3)


@move(3)
def dense(s, x):
    """Layers that share a weight, which in a loop is the same in each pass."""
    s.require(x.ndim and x.size)
    n, source = x.shape[-1], s.pool[s.randrange(len(s.pool)) // 3]
    weight = s.like(x, (n, n), source)
    match s.randrange(4):
        case 0:
            return gd.tanh(x @ weight) @ weight.T
        case 1:
            return (x[..., None] * weight).sum(-2) + s.like(x, (n,), source)
        case 2:
            return gd.einsum("ij,...j,i->...i", weight, x, weight[0])
    return x @ weight


@move(2)
def convolved(s, x):
    groups, rank = s.choice([1, 1, 2]), s.choice([1, 2, 2, 2])
    channels, filters = (groups * s.choice([1, 2, 3]) for _ in range(2))
    images = s.like(x, (s.choice([1, 2]), channels, *s.choices([5, 6, 7], k=rank)), x)
    window = s.choices([1, 2, 3], k=rank)
    options = {
        name: tuple(s.choices(values, k=rank))
        for name, values in [("stride", [1, 1, 2, 3]), ("padding", [0, 1]), ("dilation", [1, 1, 2])]
    }
    bias = s.choice([None, s.like(x, (filters,))])
    if rank == 2 and s.chance(0.3):
        weight = s.like(x, (channels, filters // groups, *window))
        return gd.nn.conv_transpose2d(images, weight, bias, groups=groups, **options)
    weight = s.like(x, (filters, channels // groups, *window))
    return [gd.nn.conv1d, gd.nn.conv2d][rank - 1](images, weight, bias, groups=groups, **options)


@move()
def pooled(s, x):
    images = s.like(x, (1, s.choice([1, 2]), *s.choices([3, 4, 7], k=2)), x)
    if s.chance(0.25):
        return gd.nn.resize(
            images, s.choices([2, 5, 8], k=2), mode=s.choice(["nearest", "bilinear"])
        )
    pool = s.choice([gd.nn.max_pool2d, gd.nn.avg_pool2d])
    return pool(images, s.choice([2, 3]), s.choice([None, 1, 2]), s.choice([0, 1]))


@move(2)
def attended(s, x):
    batch, (rows, keys, width) = s.choice([(), (2,), (2, 3)]), s.choices([1, 2, 3, 5, 7], k=3)
    shared = tuple(s.choice([n, n, 1]) for n in batch)
    q = s.like(x, (*batch, rows, width), x)
    k, v = (s.like(x, (*shared, keys, width)) for _ in range(2))
    bias = s.like(x, s.choice([(), (keys,), (rows, 1), (rows, keys), (*shared, 1, keys)]))
    scores = s.choice([q @ k.mT + bias, (q @ k.mT) * bias, gd.tanh(q @ k.mT) - (q * 2) @ v.mT])
    match s.randrange(4):
        case 0:
            mask = s.choice([None, (bias > 0.013) | (gd.arange(keys) == 0), bias])
            return gd.nn.attention(q, k, v, mask=mask, causal=mask is None and s.chance(0.5))
        case 1:
            e = gd.exp(scores - scores.max(-1, keepdims=True))
            total = e.sum(-1, keepdims=True)
            return s.choice([(e / total) @ v, (e @ v) / total])
    weights = gd.nn.softmax(scores, axis=s.choice([-1, -1, -2]))
    return weights @ v + s.choice([0, weights.sum(-1, keepdims=True), weights[..., :1]])


@move()
def filtered(s, x):
    s.require(x.ndim and x.size)
    axis = s.axis(x)
    if s.chance(0.5):
        return gd.fft.irfft(gd.fft.rfft(x, axis=axis) * (0.3 + 0.4j), s.randint(1, 9), axis)
    return gd.fft.ifft(x + 1j * s.like(x, x.shape), axis=axis).imag


@move(2)
def factorised(s, x):
    """The matrices are near a diagonal one, whose values are far apart."""
    n, linalg = s.choice([1, 2, 3]), gd.linalg
    a = gd.diag(gd.arange(1, n + 1, dtype=x.dtype)) + 0.1 * gd.sin(s.like(x, (2, n, n), x))
    choices = [linalg.inv, linalg.det, linalg.slogdet, linalg.cholesky, linalg.qr, linalg.eigh]
    choices += [linalg.svd, *[linalg.eig] * s.features.eig]
    results = (s.choice(gd.tree.leaves(f(a))[-2:]) for f in s.sample(choices, 3))
    return sum((y.real * 0.3).reshape(2, -1)[:, -1] for y in results)


@move()
def noisy(s, x):
    key = gd.random.fold_in(gd.random.key(s.randrange(99)), s.number(5))
    if s.chance(0.5):
        return x + 0.3 * gd.random.normal(key, x.shape, x.dtype) * x
    return gd.where(gd.random.uniform(key, x.shape) < 0.7, x, 0)


@move(4)
def kernel_mapped(s, x):
    s.require(x.size <= 64 and s.passes <= 8)
    kernel = smooth_kernel_of(s.randrange(10**6), s.risk / 4)
    a, b = (s.whole(s.like(x, x.shape[s.chance(0.3) :]) * 9) % 101 for _ in range(2))
    table, y = s.whole(s.like(x, (TABLE,))).astype(gd.int64), s.like(x, x.shape[s.chance(0.3) :])
    constants = np.linspace(-1, 1.1, ROWS * TABLE, dtype=x.dtype).reshape(ROWS, TABLE)
    weights = s.like(x, (ROWS, TABLE)) if s.chance(0.6) else constants
    return gd.map(kernel, a, s.choice([b, b, 4]), x, table, y, weights)[1]


def _composed(f, g):
    return f[0] * g[0], f[1] * g[0] + g[1]


def _softer(a, b):
    return max(a, b) + math.log1p(math.exp(-abs(a - b))) if abs(a - b) > 0.31 else _log_sum(a, b)


@gd.kernel
def _log_sum(a, b):
    return math.log(math.exp(a) + math.exp(b))


@move()
def kernel_folded(s, x):
    s.require(x.size <= 64)
    axis, start = s.axis(x), s.like(x, ())
    if s.chance(0.4):
        return gd.scan(_softer, x, axis) if s.chance(0.5) else gd.reduce(_softer, start, x, axis)
    maps = gd.sin(x), s.like(x, x.shape)
    if s.chance(0.5):
        return gd.scan(_composed, maps, axis)[1]
    return gd.reduce(_composed, (start, start), maps, axis)[1]


@move(3, nests=True)
def branched(s, x):
    return s.keep(gd.cond(s.number(2) == 0, s.function(), s.function(), s.some(x)))


@move(2, nests=True)
def guarded(s, x):
    """The side that is not taken works on NaN or infinity, of which nothing may leak."""
    body, scalar = s.function(), s.like(x, ())
    holds = scalar > 0.13
    spoil = s.choice([lambda y: gd.sqrt(y - 0.03), lambda y: 0.2 / gd.where(holds, y, 0)])

    def spoiled(x):
        return body((x * spoil(scalar),))[0]

    return gd.cond(holds, spoiled, gd.sin, x) if s.chance(0.6) else gd.where(holds, spoiled(x), x)


@move(3, nests=True)
def recurrent(s, x):
    """Carries that swap, repeat and pass through, among products that need their old values."""
    n, count, seed = s.choice([1, 2, 3, 6]), s.randint(2, 4), s.getrandbits(32)
    init = [s.like(x, (n,), each) for each in (x, *(s.pick() for _ in range(count - 1)))]
    fixed, weight, trips = s.like(x, (n,)), s.like(x, (n, n)) / n, s.choice([1, 2, 3, 5])

    def body(i, old):
        rng, values = random.Random(seed), [fixed, gd.full_like(fixed, 0.4), *old]
        forms = [
            lambda a, b: gd.sin(a * b),
            lambda a, b: gd.tanh(a @ weight + b),
            lambda a, b: gd.tanh(weight @ a) * gd.cos(b),
            lambda a, b: gd.sin((weight * a).sum(-1) * b[i % n]),
            lambda a, b: a.at[i % n].set(gd.cos(b.sum())),
            lambda a, b: gd.sin(a + i.astype(a.dtype) * 0.3),
            lambda a, b: a[::-1],
        ]
        for _ in range(rng.randint(1, 4)):
            values.append(rng.choice(forms)(*rng.choices(values, k=2)))
        return rng.sample([values[-1], *rng.choices(values, k=count - 1)], count)

    last = gd.fori_loop(0, trips if s.chance(0.75) else trips + s.number(2), body, init)
    return s.keep([gd.sin(sum(last)), *last[1:]])


@move(3, nests=True)
def counted_loop(s, x):
    trips, step, start = s.trips(), s.choice([1, 1, 1, 2, -1]), s.choice([0, 0, 1, -2])
    body = s.function(passes=max(trips, 1))
    stop = start + step * (trips if s.chance(0.6) else trips + 1 - s.number(3))
    return s.keep(gd.fori_loop(start, stop, lambda i, old: body(old, i), s.some(x), step=step))


@move(2, nests=True)
def open_loop(s, x):
    trips = s.trips()
    body, limit = s.function(passes=trips + 2), s.choice([-0.41, 0.13, 0.63])

    def goes_on(state):
        count, (first, *_) = state
        return (count < trips - 1) | ((count < trips + 2) & (first > limit).any())

    start = s.number(2), s.some(x)
    return s.keep(gd.while_loop(goes_on, lambda c: (c[0] + 1, body(c[1], c[0])), start)[1])


@move(3, nests=True)
def scanned_loop(s, x):
    trips, carry = s.trips(), s.some(x)
    body, rows = s.function(passes=max(trips, 1)), s.like(x, (trips, *s.shape(1)))
    shown = s.randrange(2 * len(carry))

    def step(old, row):
        new = body(old, others=[row])
        return new, (*new, *old)[shown] * (1 + 0.1 * gd.sin(row.sum()))

    last, ys = gd.scan_loop(step, carry, rows, reverse=s.chance(0.3))
    return s.keep([last[0] + 0.3 * gd.sin(ys[::2].sum() / (1 + ys.size)), *last[1:]])


@move(2, nests=True)
def checkpointed(s, x):
    return s.keep(gd.checkpoint(s.function())(s.some(x)))


@move(2, nests=True)
def customised(s, x):
    """The rule is the true one. If the body captures nothing, the rule is the only way through."""
    captures = s.chance(0.5)
    body = s.function(captures=captures)
    f = body if captures else lambda xs: body(gd.stop_gradient(xs))
    custom = gd.custom_vjp(lambda xs: f(xs), lambda xs, _, g: gd.vjp(body, *xs)[1](g))
    return s.keep(custom(s.some(x)))


@move(nests=True)
def vectorised(s, x):
    s.require(x.ndim and 0 < x.size <= 64)
    axis, body, other = s.axis(x), s.function(), s.pick()
    return gd.vmap(lambda row: body((row, other))[0], axis, s.axis(x))(x)


@move(nests=True)
def differentiated(s, x):
    s.require(not s.depth)
    body = s.function()
    if s.chance(0.5):
        return s.squashed(gd.grad(lambda x: gd.sin(body((x,))[0]).sum())(x))
    return s.squashed(gd.jvp(lambda x: body((x,))[0], (x,), (s.like(x, x.shape),))[1])


class SmoothProgram:
    """`program(*program.draw(rng))` gives a list of tensors.

    Attributes:
        moves: After a trace, the name of each move.
    """

    def __init__(self, seed, features, dtype, risk=0.0):
        self.seed, self.features, self.dtype, self.risk = seed, features, dtype, risk
        rng = random.Random(seed)
        self.lengths = rng.sample(LENGTHS, 3) + [0] * (rng.random() < 0.03)
        s = SmoothScope(rng.getrandbits(32), features, self.lengths, risk)
        self.shapes = [s.shape() for _ in range(rng.randint(2, 3))]

    def draw(self, rng):
        return [np.asarray(rng.uniform(-1.2, 1.2, shape), self.dtype) for shape in self.shapes]

    def __call__(self, *inputs):
        s = SmoothScope(self.seed + 2**40, self.features, self.lengths, self.risk)
        s.pool = list(inputs)
        s.grow(s.randint(1, max(1, self.features.moves // 2)))
        self.moves = s.made
        return [s.pool[-1], *s.choices(s.pool[len(inputs) :], k=s.choice([0, 1, 1, 2]))]
