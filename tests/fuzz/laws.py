"""The laws of the transformations, for any function of tensors.

A law takes a `Trial` and a `Problem`, and raises `Broken` if it does not hold. It returns whether
it had anything to compare: a derivative that is not zero, or lanes that differ.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import gpudsl as gd
from gpudsl.effects.jit import Jitted
from gpudsl.graph.validation import validate
from gpudsl.tracing.trace import trace
from tests.fuzz.values import is_float

STEP = 1e-6  # Of finite differences, whose own error is then about 1e-10 of the values.
DIFFERENCE_TOLERANCE = 1e-6


class Broken(Exception):
    """A law does not hold."""


class Problem(NamedTuple):
    """A function that gives a list of tensors.

    Attributes:
        draw: Gives random arguments, from a NumPy generator.
        tolerance: A share of the largest value in a result, or of 1 if that is more.
    """

    f: Callable
    draw: Callable
    tolerance: float


class Trial:
    """Runs functions on the oracle, and holds `target` to each of the oracle's answers."""

    def __init__(self, seed, target):
        self.rng, self.target, self.jitted = np.random.default_rng([seed, 1]), target, {}

    def reference(self, problem, arguments):
        """The oracle's arrays, or its error."""
        if problem.f not in self.jitted:
            self.jitted[problem.f] = gd.jit(problem.f, on="cpu")
        return _outcome(self.jitted[problem.f](*arguments))

    def run(self, problem, arguments):
        """The same, for a transformed function. Its graph must be fit to be stored."""
        expected, oracle = self.reference(problem, arguments), self.jitted[problem.f]
        frozen = trace(oracle, tuple(arguments))[0].bind(list(map(np.asarray, arguments)))
        inputs = [(x.shape, np.dtype(x.dtype)) for x in frozen.inputs]
        validate(frozen.graph, inputs, [x.dtype for x in frozen.scalars])
        if self.target != "cpu":
            jitted = Jitted(problem.f, self.target, ())
            jitted._traces = oracle._traces
            got, what = _outcome(jitted(*arguments)), f"{problem.f.__name__} on {self.target}"
            same(what, got, expected, problem.tolerance)
            if is_error(got) and got.lane != expected.lane:
                raise Broken(f"{what}: {got}, not {expected}")
        return expected

    def directions(self, xs):
        """Random tangents or cotangents for the floats among `xs`."""
        return [np.asarray(self.rng.uniform(-1, 1, x.shape), x.dtype) for x in floats(xs)]


def _outcome(result):
    if not isinstance(result, gd.GPUFailed):
        return list(map(np.asarray, result.unwrap()))
    error = result.failure()
    if not any(words in error.message for words in ("out of range", "assert")):
        raise Broken(f"{type(error).__name__}: {error}")
    return error


def is_error(x):
    return isinstance(x, gd.GPUError)


def floats(xs):
    return [x for x in xs if is_float(x)]


def largest(xs):
    sizes = (abs(np.float64(x)) for x in xs)
    return max((np.max(x, initial=0, where=np.isfinite(x)) for x in sizes), default=0)


def same(what, got, want, tolerance):
    """Requires equal errors from the same line, or arrays that are close."""
    if is_error(got) or is_error(want):
        if not (is_error(got) and got == want and got.where == want.where):
            a, b = (x if is_error(x) else "values" for x in (got, want))
            raise Broken(f"{what}: {a}, not {b}")
        return
    for at, (a, b) in enumerate(zip(got, want, strict=True)):
        if (a.dtype, a.shape) != (b.dtype, b.shape):
            raise Broken(f"{what}: output {at} is {a.dtype}{a.shape}, not {b.dtype}{b.shape}")
        agrees = a == b
        if is_float(b):
            room = tolerance * max(1, largest([b]))
            agrees = np.isclose(np.float64(a), np.float64(b), 0, room, equal_nan=True)
        if (wrong := np.flatnonzero(~agrees)).size:
            a, b = a.ravel()[wrong[:4]], b.ravel()[wrong[:4]]
            raise Broken(f"{what}: output {at} has {wrong.size} wrong: {a} is not {b}")


def _same_pairing(what, one, other, tolerance):
    """Requires that two inner products agree, and tells whether they are other than zero."""
    terms = [
        np.concatenate([np.ravel(np.float64(x) * y) for x, y in zip(*pair, strict=True)])
        for pair in (one, other)
    ]
    a, b = (x.sum() for x in terms)
    if not abs(a - b) <= tolerance * max(1, *map(np.linalg.norm, terms)):
        raise Broken(f"{what}: {a} is not {b}")
    return abs(a) > 100 * tolerance


def _with_floats(xs, new):
    rest = iter(new)
    return [next(rest) if is_float(x) else x for x in xs]


def _of_floats(f, xs):
    """`f` from the floats among `xs` to those among its results."""
    return lambda *new: floats(f(*_with_floats(xs, new)))


def _with_directions(problem, f, like):
    """`f`, which takes the arguments of `problem` and then directions with the types of `like`."""

    def draw(rng):
        directions = (np.asarray(rng.uniform(-1, 1, x.shape), x.dtype) for x in floats(like))
        return [*problem.draw(rng), *directions]

    return Problem(f, draw, problem.tolerance)


def forward(problem, arguments):
    """From the arguments and their tangents, to the tangents of the results."""

    def jvp(*given):
        xs, tangents = given[: len(arguments)], given[len(arguments) :]
        return gd.jvp(_of_floats(problem.f, xs), floats(xs), tangents)[1]

    return _with_directions(problem, jvp, arguments)


def reverse(problem, arguments, results):
    """From the arguments and the cotangents of the results, to those of the arguments."""

    def vjp(*given):
        xs, cotangents = given[: len(arguments)], given[len(arguments) :]
        return list(gd.vjp(_of_floats(problem.f, xs), *floats(xs))[1](list(cotangents)))

    return _with_directions(problem, vjp, results)


def result_types(problem, arguments):
    """Zeros like the results, which a function that fails has too."""
    graph = trace(gd.jit(problem.f), tuple(arguments))[0].frozen.graph
    return [np.zeros(*each) for each in graph.output_types]


class Batch(NamedTuple):
    """A way to map a problem: so many lanes, on these axes of the arguments and of the results."""

    size: int
    in_axes: tuple
    out_axis: int

    @staticmethod
    def choose(rng, arguments):
        axes = [int(rng.integers(-x.ndim - 1, x.ndim + 1)) for x in arguments]
        is_mapped = rng.random(len(axes)) < rng.choice([0.2, 0.6, 0.9])
        is_mapped[rng.integers(len(axes))] = True
        in_axes = tuple(axis if flag else None for axis, flag in zip(axes, is_mapped, strict=True))
        return Batch(int(rng.choice([1, 2, 3, 3, 4, 5])), in_axes, int(rng.choice([0, 0, -1])))

    def stacked(self, lanes):
        pairs = zip(zip(*lanes, strict=True), self.in_axes, strict=True)
        return [xs[0] if axis is None else np.stack(xs, axis) for xs, axis in pairs]

    def lane(self, arguments, number):
        pairs = zip(arguments, self.in_axes, strict=True)
        return [x if axis is None else np.asarray(np.take(x, number, axis)) for x, axis in pairs]

    def of(self, problem):
        def vmap(*xs):
            return gd.vmap(problem.f, self.in_axes, self.out_axis)(*xs)

        def draw(rng):
            return self.stacked([problem.draw(rng) for _ in range(self.size)])

        return Problem(vmap, draw, problem.tolerance)


def modes_agree(trial, problem):
    """`<c, jvp(t)>` is `<vjp(c), t>`, and both fail as the function does."""
    xs = problem.draw(trial.rng)
    values, types = trial.reference(problem, xs), result_types(problem, xs)
    ts, cs = trial.directions(xs), trial.directions(types)
    pushed = trial.run(forward(problem, xs), [*xs, *ts])
    pulled = trial.run(reverse(problem, xs, types), [*xs, *cs])
    if any(map(is_error, (values, pushed, pulled))):
        same("jvp", pushed, values, 0)
        same("vjp", pulled, values, 0)
        return False
    return _same_pairing("forward and reverse", (cs, pushed), (ts, pulled), problem.tolerance)


def differences_agree(trial, problem):
    """`jvp` is the central difference, unless the two one-sided ones show a kink or a jump."""
    xs = problem.draw(trial.rng)
    ts = trial.directions(xs)

    def at(step):
        moved = (np.asarray(x + step * t) for x, t in zip(floats(xs), ts, strict=True))
        return trial.reference(problem, _with_floats(xs, moved))

    def slopes(high, low, width):
        return [np.asarray((a - b) / width) for a, b in zip(high, low, strict=True)]

    points = [at(k * STEP) for k in (-2, -1, 0, 1, 2)]
    if any(map(is_error, points)):
        return False
    points = list(map(floats, points))
    # These are of the second order, as the central one is.
    sides = [
        [
            np.asarray((4 * b - 3 * a - c) / (2 * sign * STEP))
            for a, b, c in zip(*points[2::sign], strict=True)
        ]
        for sign in (1, -1)
    ]
    try:
        same("one-sided differences", *sides, DIFFERENCE_TOLERANCE / 4)
    except Broken:
        return False
    pushed, central = trial.run(forward(problem, xs), [*xs, *ts]), slopes(*points[3:0:-2], 2 * STEP)
    same("jvp and differences", pushed, central, DIFFERENCE_TOLERANCE)
    return largest(central) > 100 * DIFFERENCE_TOLERANCE


def vmap_is_the_loop(trial, problem):
    """Failures too: that of the first lane to fail, which is named unless all fail alike."""
    batch = Batch.choose(trial.rng, problem.draw(trial.rng))
    mapped = batch.of(problem)
    xs = mapped.draw(trial.rng)
    got = trial.run(mapped, xs)
    lanes = [trial.reference(problem, batch.lane(xs, k)) for k in range(batch.size)]
    if failed := [k for k, x in enumerate(lanes) if is_error(x)]:
        first = lanes[failed[0]]
        same(f"vmap with {batch}", got, first, 0)
        are_alike = all(is_error(x) and x == first for x in lanes)
        if got.lane != failed[0] and not (are_alike and got.lane is None):
            raise Broken(f"vmap with {batch} names lane {got.lane}, but {failed} fail")
        return not are_alike
    want = [np.stack(each, batch.out_axis) for each in zip(*lanes, strict=True)]
    same(f"vmap with {batch}", got, want, problem.tolerance)
    return any(not np.array_equal(a, b) for a, b in zip(lanes[0], lanes[-1], strict=True))


def vmap_of_vmap(trial, problem):
    return vmap_is_the_loop(trial, Batch.choose(trial.rng, problem.draw(trial.rng)).of(problem))


def vmap_of_derivative(trial, problem):
    xs = problem.draw(trial.rng)
    if trial.rng.random() < 0.25:
        return vmap_is_the_loop(trial, forward(problem, xs))
    return vmap_is_the_loop(trial, reverse(problem, xs, result_types(problem, xs)))


def derivative_of_vmap(trial, problem):
    """A mapped argument gets each lane's cotangent, and a shared one gets their sum."""
    one = problem.draw(trial.rng)
    batch, each = Batch.choose(trial.rng, one), reverse(problem, one, result_types(problem, one))
    mapped = batch.of(problem)
    xs = mapped.draw(trial.rng)
    types = result_types(mapped, xs)
    cs = trial.directions(types)
    got = trial.run(reverse(mapped, xs, types), [*xs, *cs])
    lanes = [
        trial.reference(
            each, [*batch.lane(xs, k), *(np.asarray(np.take(c, k, batch.out_axis)) for c in cs)]
        )
        for k in range(batch.size)
    ]
    if errors := list(filter(is_error, lanes)):
        same(f"vjp of vmap with {batch}", got, errors[0], 0)
        return False
    axes = [axis for axis, x in zip(batch.in_axes, xs, strict=True) if is_float(x)]
    want = [
        np.asarray(sum(parts)) if axis is None else np.stack(parts, axis)
        for parts, axis in zip(zip(*lanes, strict=True), axes, strict=True)
    ]
    same(f"vjp of vmap with {batch}", got, want, problem.tolerance)
    return largest(want) > 100 * problem.tolerance


def second_orders_agree(trial, problem):
    """The Hessian of a scalar of the results, times a vector, is the same in all pairs of modes."""
    xs = problem.draw(trial.rng)
    weights = trial.directions(result_types(problem, xs))
    us, vs, count = trial.directions(xs), trial.directions(xs), len(xs)

    def scalar(*given):
        pairs = zip(floats(problem.f(*given)), weights, strict=True)
        return [sum((gd.sin(y) * w).sum() for y, w in pairs)]

    loss = problem._replace(f=scalar)
    one = [np.ones((), floats(xs)[0].dtype)]
    pushed, pulled = forward(loss, xs), reverse(loss, xs, one)
    slope = loss._replace(f=lambda *given: pushed.f(*given, *map(gd.asarray, us)))
    gradient = loss._replace(f=lambda *given: pulled.f(*given[:count], *map(gd.asarray, one)))
    want = trial.run(forward(gradient, xs), [*xs, *us])
    got = trial.run(reverse(gradient, xs, xs), [*xs, *us])
    same("reverse over reverse", got, want, problem.tolerance)
    got = trial.run(reverse(slope, xs, one), [*xs, *one])
    same("reverse over forward", got, want, problem.tolerance)
    got = trial.run(forward(slope, xs), [*xs, *vs])
    if is_error(got) or is_error(want):
        same("forward over forward", got, want, 0)
        return False
    return _same_pairing("forward over forward", (one, got), (vs, want), problem.tolerance)


def differences_of_gradient(trial, problem):
    xs = problem.draw(trial.rng)
    return differences_agree(trial, reverse(problem, xs, result_types(problem, xs)))


def jacobian_is_the_derivative(trial, problem):
    """Its product with a tangent is `jvp`, whichever mode it chooses."""
    xs = problem.draw(trial.rng)
    ts = trial.directions(xs)

    def jacobian(*given):
        f = _of_floats(problem.f, given)
        rows = gd.jacobian(lambda ys: [y.reshape(-1)[:8] for y in f(*ys)])(floats(given))
        pairs = (zip(row, ts, strict=True) for row in rows)
        return [sum(gd.tensordot(block, t, axes=t.ndim) for block, t in each) for each in pairs]

    got = trial.run(problem._replace(f=jacobian), xs)
    want = trial.reference(forward(problem, xs), [*xs, *ts])
    want = want if is_error(want) else [y.ravel()[:8] for y in want]
    same("jacobian", got, want, problem.tolerance)
    return not is_error(want) and largest(want) > 100 * problem.tolerance


NEED_FLOAT64 = differences_agree, differences_of_gradient
