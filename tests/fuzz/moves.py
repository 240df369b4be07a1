"""The steps of a random program. Each takes the scope and a tensor, and gives a new tensor.

A move may be refused for its operands, and another is then tried.
"""

import math
import string

import numpy as np

import gpudsl as gd
from tests.fuzz.kernels import TABLE, kernel_of
from tests.fuzz.values import LARGEST, as_float, fitted, is_float, safe_scale, small, tame

REARRANGING, MOVES = [], []


def move(weight=1, *, rearranges=False):
    """A move that `rearranges` only picks among elements, so it is exact for any floats."""

    def register(function):
        MOVES.extend([function] * weight)
        REARRANGING.extend([function] * weight * rearranges)
        return function

    return register


@move(3, rearranges=True)
def sliced(s, x):
    return x[s.slices(x)]


@move(2, rearranges=True)
def reshaped(s, x):
    shape, rest = [], x.size
    while rest > 1 and len(shape) < 3 and s.chance(0.7):
        shape.append(s.choice([d for d in range(1, min(rest, 400) + 1) if rest % d == 0]))
        rest //= shape[-1]
    shape.insert(s.randint(0, len(shape)), rest)
    return x.reshape(shape)


@move(2, rearranges=True)
def transposed(s, x):
    return x.transpose(s.sample(range(x.ndim), x.ndim))


@move(2, rearranges=True)
def repeated(s, x):
    match s.randrange(4):
        case 0:
            return gd.broadcast_to(x, (s.choice([2, 5]), *x.shape))
        case 1:
            return gd.tile(x, [s.choice([1, 1, 2, 3]) for _ in range(s.randint(1, x.ndim + 1))])
        case 2:
            return gd.repeat(x, s.choice([1, 2, 3]), axis=s.axis(x))
    axis = s.axis(x)
    return gd.repeat(x, s.numbers(0, 3, x.shape[axis]), axis=axis)


@move(2, rearranges=True)
def turned(s, x):
    axes = s.axes(x)
    if s.chance(0.4):
        return gd.flip(x, axis=axes)
    if s.chance(0.2):
        return gd.roll(x, s.randint(-9, 9))
    return gd.roll(x, tuple(s.randint(-9, 9) for _ in axes), axis=axes)


@move(3, rearranges=True)
def joined(s, x):
    stacks, axis = s.chance(0.3), s.axis(x)
    parts = [x]
    for _ in range(s.choice([1, 1, 2, 5])):
        length = x.shape[axis] if stacks or s.chance(0.5) else s.choice([0, 1, 2, 5])
        parts.append(s.like(x, (*x.shape[:axis], length, *x.shape[axis + 1 :])))
    s.shuffle(parts)
    return gd.stack(parts, axis=s.randint(0, x.ndim)) if stacks else gd.concat(parts, axis=axis)


@move(2, rearranges=True)
def padded(s, x):
    widths = [(s.choice([0, 0, 1, 2, 9]), s.choice([0, 0, 1, 3])) for _ in x.shape]
    mode = s.choice(["constant", "constant", "edge", "reflect", "symmetric", "wrap"])
    return gd.pad(
        x, widths, mode, **{"constant_values": s.choice([0, 5])} if mode[0] == "c" else {}
    )


@move(2, rearranges=True)
def windows(s, x):
    axes = s.axes(x)[:2]
    return gd.sliding_window_view(x, [s.choice([1, 2, 3, 3, 5, 16]) for _ in axes], axis=axes)


@move(1, rearranges=True)
def triangle(s, x):
    return s.choice([gd.tril, gd.triu])(x, k=s.randint(-2, 2))


@move(5, rearranges=True)
def gathered(s, x):
    axis = s.axis(x)
    match s.randrange(4):
        case 0:
            return gd.take(x, s.positions(x.shape[axis], s.shape(2)), axis=axis)
        case 1:
            shape = [
                s.length() if k == axis else s.choice([n, n, 1]) for k, n in enumerate(x.shape)
            ]
            return gd.take_along_axis(x, s.positions(x.shape[axis], tuple(shape)), axis=axis)
    return x[s.key(x)]


@move(3, rearranges=True)
def overwritten(s, x):
    place = x.at[s.key(x) if s.chance(0.65) else s.slices(x)]
    values = s.choice([2, s.like(x, place.get().shape), s.like(x, place.get().shape)])
    return getattr(place, s.choice(["set", "set", "min", "max"]))(values)


@move(2)
def accumulated(s, x):
    place = x.at[s.key(x) if s.chance(0.75) else s.slices(x)]
    values = s.like(x, place.get().shape)
    if s.chance(0.75):
        return place.add(s.choice([1, values, values]))
    return place.multiply(gd.sign(values) if is_float(x) else values | 1)


@move()
def counted(s, x):
    length, terms = s.length() + 1, x.reshape(-1)
    bins = (terms.astype(gd.int64) % length) + s.chance(s.risk)
    return gd.bincount(bins, s.choice([None, s.like(x, terms.shape)]), length=length)


@move(2, rearranges=True)
def ordered(s, x):
    axis = s.axis(x)
    if s.chance(0.2):
        return s.choice(gd.top_k(x, s.randint(0, min(x.shape[axis], 9)), axis=axis))
    return s.choice([gd.sort, gd.argsort])(x, axis=axis, descending=s.chance(0.3))


@move(1, rearranges=True)
def searched(s, x):
    row = gd.sort(x.reshape(-1)[: s.length()])
    return gd.searchsorted(row, s.like(x, s.pick().shape), side=s.choice(["left", "right"]))


@move(3, rearranges=True)
def extreme(s, x):
    name = s.choice(["min", "max", "min", "max", "argmin", "argmax"])
    return getattr(gd, name)(x, s.axes(x), keepdims=s.chance(0.5))


@move(4)
def summed(s, x):
    dtype = x.dtype if s.chance(0.7) else None
    return gd.sum(x, s.axes(x), dtype=dtype, keepdims=s.chance(0.5))


@move(2)
def folded(s, x):
    axes, keepdims = s.axes(x), s.chance(0.5)
    match s.randrange(4):
        case 0:
            return s.choice([gd.any, gd.all])(x > s.randint(0, 6), axes, keepdims=keepdims)
        case 1:
            return gd.count_nonzero(x, axis=axes, keepdims=keepdims)
    return gd.prod(_factors(x, math.prod(x.shape[k] for k in axes)), axes, keepdims=keepdims)


def _factors(x, count):
    """Values of which any `count` have an exact product, and seldom 0."""
    if count <= 8:
        return x
    return gd.where(x < 0, -1, 1).astype(x.dtype) if is_float(x) else x | 1


@move(3)
def scanned(s, x):
    options = {"axis": s.axis(x), "include_initial": s.chance(0.3)}
    options["dtype"] = s.choice([None, x.dtype])
    if s.chance(0.25):
        return gd.cumulative_prod(_factors(x, x.shape[options["axis"]]), **options)
    return gd.cumulative_sum(x, **options)


@move(2)
def normalised(s, x):
    """The shape of softmax: a costly value that is both reduced and used."""
    axes = s.axes(x)
    e = small((x - x.max(axes, keepdims=True)) % 5)
    return e - e.sum(axes, keepdims=True, dtype=e.dtype)


@move(2)
def stencil(s, x):
    if s.chance(0.3):
        return gd.diff(x, axis=s.axis(x), n=s.choice([1, 2]))
    before = (slice(None),) * s.axis(x)
    return x[(*before, slice(1, None))] + x[(*before, slice(None, -1))]


@move()
def neighbours(s, x):
    """A stencil over part of a costly value, most of which is then never used."""
    costly = small(s.choice([summed, extreme])(s, x))
    return stencil(s, costly[tuple(s.choice([0, slice(None), slice(None)]) for _ in costly.shape)])


def _terms(x, y):
    """A product in floats is exact only if an integer operand is small too."""
    in_floats = gd.isdtype(gd.result_type(x, y), "real floating")
    return [as_float(x), as_float(y)] if in_floats else [x, y]


@move(5)
def multiplied(s, x):
    x, y = _terms(x, s.pick())
    match s.randrange(6):
        case 0:
            return gd.vecdot(x, s.like(y, x.shape), axis=s.axis(x) - x.ndim)
        case 1:
            axis = s.axis(x)
            return gd.tensordot(x, s.like(y, (s.length(), x.shape[axis])), axes=([axis], [1]))
        case 2:
            return x @ s.like(y, (*x.shape[-1:], s.length()))
    return s.choice([lambda: x @ y, lambda: x @ y.mT, lambda: x.mT @ y])()


@move(2)
def contracted(s, x):
    """Axes of equal length may share a letter, within one operand too."""
    operands, lengths = _terms(x, s.pick())[: s.choice([1, 2, 2])], {}

    def letter(length):
        same = [each for each, n in lengths.items() if n == length]
        found = s.choice(same) if same and s.chance(0.7) else string.ascii_lowercase[len(lengths)]
        lengths[found] = length
        return found

    terms = ",".join("".join(map(letter, each.shape)) for each in operands)
    kept = s.sample(list(lengths), s.randint(0, min(len(lengths), 3)))
    s.require(math.prod(lengths.values()) * LARGEST**2 < 2**24)
    return gd.einsum(f"{terms}->{''.join(kept)}", *operands)


@move(2)
def created(s, x):
    dtype, length = s.dtype(), x.shape[s.axis(x)]
    match s.randrange(5):
        case 0:
            made = gd.arange(s.randint(-3, 3), length * 2, s.choice([1, 2, 3]), dtype=gd.int32) % 8
        case 1:
            made = gd.eye(length, s.length(), k=s.randint(-1, 1), dtype=dtype)
        case 2:
            made = gd.full(s.shape(), s.choice([0, 1, 5]), dtype=dtype)
        case 3:
            made = gd.asarray(s.numbers(0, 8, s.shape(2)))
        case _:
            made = s.choice(gd.meshgrid(gd.arange(length), gd.arange(s.length()))) % 8
    return combined(s, x, made.astype(dtype)) if s.chance(0.7) else made.astype(dtype)


ARITHMETIC = ["add", "subtract", "multiply", "maximum", "minimum"]
TESTS = ["less", "less_equal", "greater", "equal", "not_equal", "logical_and", "logical_xor"]
ON_INTEGERS = ["floor_divide", "remainder", "pow", "bitwise_and", "bitwise_or", "bitwise_xor"]
ON_INTEGERS += ["bitwise_left_shift", "bitwise_right_shift"]
ROUNDED = ["add", "subtract", "multiply", "remainder", "copysign", "maximum", "minimum", "less"]
ROUNDINGS = ["floor", "ceil", "trunc", "round", "sign", "signbit", "isnan", "isinf", "isfinite"]
INEXACT = ["exp", "expm1", "log", "log1p", "log2", "log10", "sin", "cos", "tan", "asin", "acos"]
INEXACT += ["atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "erf", "erfc", "sqrt"]
INEXACT_PAIRS = ["pow", "atan2", "hypot", "logaddexp", "divide"]


@move(7)
def combined(s, x, y=None):
    y = s.pick() if y is None else y
    if s.chance(0.35):
        x, y = (gd.expand_dims(each, s.randint(0, each.ndim)) for each in (x, y))
    elif s.chance(0.3):
        y = fitted(y, x.shape)
    names = ARITHMETIC * 3 + TESTS + ON_INTEGERS * (not is_float(x) and not is_float(y))
    name = s.choice(names)
    return getattr(gd, name)(x, y.astype(x.dtype) if name in ON_INTEGERS else y)


@move(4)
def mapped(s, x):
    match s.randrange(6):
        case 0:
            return x * s.choice([2, 3, s.scalar if is_float(x) else 5]) + 1
        case 1:
            return x // s.choice([2, 3])
        case 2:
            return gd.where(x > (y := s.like(x, x.shape)), x, y + 1)
        case 3:
            return small(x.astype(s.dtype()) % 8) if not is_float(x) else x.astype(s.dtype())
    names = ["abs", "negative", "square", "sign", "logical_not"]
    return getattr(gd, s.choice(names + ["bitwise_invert"] * (not is_float(x))))(x)


@move(3)
def unruly(s, x):
    """Fractions, NaN, infinities and -0, through operations that have one right answer."""
    x = as_float(x)
    wild = x * 0.3
    for special in s.sample([np.nan, np.inf, -np.inf, -0.0], s.randint(0, 3)):
        wild = gd.where(x == s.randint(-LARGEST, LARGEST), special, wild)
    for _ in range(s.randint(1, 3)):
        if not is_float(wild):
            break
        if s.chance(0.45):
            wild = s.choice(REARRANGING)(s, wild)
        elif s.chance(0.6):
            names = ROUNDED + ["divide", "floor_divide"] * s.features.exact_division
            wild = getattr(gd, s.choice(names))(wild, s.like(wild, wild.shape) * 1.1)
        elif s.chance(0.25):
            wild = gd.nextafter(abs(wild) + 1, s.like(wild, wild.shape))
        elif s.chance(0.6):
            name = s.choice(ROUNDINGS)
            if name == "signbit":  # The sign of a NaN that an operation makes is not specified.
                wild = gd.where(gd.isnan(wild), 0, wild)
            wild = getattr(gd, name)(wild)
        else:
            wild = wild.astype(s.dtype())
    s.show(wild)
    return tame(wild)


@move(3)
def inexact(s, x):
    """A function is judged in ulp if it is an output, and goes on as a few of its middle bits."""
    name, x = s.choice(INEXACT + INEXACT_PAIRS), as_float(x)
    x = x if x.dtype == gd.float64 else x.astype(gd.float32)
    x = abs(x) if name == "logaddexp" else x  # Its bound is not in ulp of a result that cancels.
    xs = [x, as_float(s.like(s.pick(), x.shape)).astype(x.dtype)][: 1 + (name in INEXACT_PAIRS)]
    steps = tuple(s.choice([0.4, 0.13 if name != "acosh" else 1.7]) for _ in xs)
    result = getattr(gd, name)(*(each * step for each, step in zip(xs, steps, strict=True)))
    s.show(result, inexact=name)
    factor = safe_scale(name, steps, x.dtype)
    s.require(factor is not None)
    return tame(gd.floor(result * factor + 0.37) % 7)


def _next_carry(s):
    """A function for a body, which gives the same graph each time that it is traced."""
    seed = s.getrandbits(32)

    def body(*given):
        *counters, old = given
        inner = s.inside(seed, [*counters, *old])
        inner.grow(inner.randint(1, 1 + s.features.moves // 3))

        def new(like):
            fresh = inner.like(like, like.shape, inner.pool[-1] if inner.chance(0.7) else None)
            if counters and like.size and like.ndim and inner.chance(0.3):
                row = counters[0] % len(like) if not inner.chance(inner.risk) else counters[0]
                return like.at[row].set(fresh[-1 - row])
            swapped = inner.like(like, like.shape, inner.choice(old))
            return inner.choice([fresh, small(fresh + like), small(fresh - like), swapped, like])

        return tuple(map(new, old))

    return body


def _carry(s, x):
    s.require(s.depth < 2 + s.chance(0.2))
    return (x, *(s.pick() for _ in range(s.choice([0, 1, 1, 2]))))


def _some_number(s):
    """From 0 to 3, and known only at run time."""
    return (s.pick().astype(gd.int32).sum(dtype=gd.int32) + s.randrange(4)) % 4


@move(2)
def branched(s, x):
    carry = _carry(s, x)
    results = gd.cond(_some_number(s) < 2, _next_carry(s), _next_carry(s), carry)
    return s.keep(results)


@move(3)
def looped(s, x):
    carry = _carry(s, x)
    body = _next_carry(s)
    if s.chance(0.6):
        stop = s.choice([0, 1, 2, 3, 5]) if s.chance(0.6) else _some_number(s)
        return s.keep(gd.fori_loop(s.choice([0, 0, 1, -1]), stop, body, carry))
    limit = s.choice([-1, 3, 6])
    _, results = gd.while_loop(
        lambda state: (state[0] < 4) & ((state[0] < 1) | (state[1][0] > limit).any()),
        lambda state: (state[0] + 1, body(*state)),
        (_some_number(s) - 1, carry),
    )
    return s.keep(results)


@move(3)
def kernel_mapped(s, x):
    kernel = kernel_of(s.randrange(10**6), s.risk / 4)
    a, b = (each.astype(gd.int64) % 101 for each in (x, s.like(x, x.shape[s.chance(0.3) :])))
    real = as_float(s.like(x, x.shape[s.chance(0.3) :])).astype(gd.float32)
    table = fitted(s.pick().astype(gd.int64) % 9, (TABLE,))
    return s.keep(gd.map(kernel, a, b if s.chance(0.8) else s.randrange(9), real, table))


def _composed(f, g):
    """Affine maps of integers, which wrap: associative, and not commutative."""
    return f[0] * g[0], f[1] * g[0] + g[1]


def _last_nonzero(a, b):
    return b if b != 0 else a


@move(2)
def kernel_folded(s, x):
    axes, whole = s.axes(x), x.astype(gd.int32)
    f, start, xs = _last_nonzero, 5, x
    if s.chance(0.5):
        f, start, xs = _composed, (3, 1), (whole | 1, s.like(whole, x.shape))
    made = gd.scan(f, xs, axes) if s.chance(0.5) else gd.reduce(f, start, xs, axes)
    return s.keep(made) if isinstance(made, tuple) else made


INDEXING = [kernel_mapped, gathered, gathered, overwritten, accumulated, counted, looped, branched]
