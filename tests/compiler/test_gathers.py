"""Taking a few elements of a computed value costs those elements, and not the whole value."""

import random

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.testing.conformance.subject import Subject
from tests.compiler.test_materialised import ARCHITECTURES, floats, plan_of

WIDTH = 20


def loop(body, init):
    return gd.fori_loop(0, 9, body, init)


def total(row, a):
    return loop(lambda i, s: s + row(i), a[0])


def below_the_diagonal(a):
    return gd.where(gd.arange(len(a))[:, None] > gd.arange(WIDTH), a, 0)


def made_outside(a):
    scaled = a * 2 + 1
    return total(lambda i: scaled[i] - scaled[i + 1], a)


# None of these stores anything of the size of `a`, but for a carry.
NARROWED = {
    "capture": lambda a: total(lambda i: (a * 2)[i], a),
    "carry": lambda a: loop(lambda i, x: x.at[i].set((x * 2 + a)[i + 1]), a),
    "transposed": lambda a: total(lambda i: a.T[i, i + 1], a),
    "sliced carry": lambda a: loop(lambda i, x: x.at[i, i].add(x[1:, 1:][i, i]), a),
    "range": lambda a: total(lambda i: (gd.arange(len(a)) * 2)[i].astype(a.dtype), a),
    "mask": lambda a: total(lambda i: below_the_diagonal(a)[i], a),
    "made outside": made_outside,
    "no loop": lambda a: (a * 2)[gd.arange(3) * 7],
}
HOISTED = {
    "padded": lambda a: total(lambda i: gd.pad(a, 1)[i, 1:-1], a),
    "nested": lambda a: loop(lambda i, s: s + total(lambda j: gd.pad(a, 1)[i, j], a), a[0]),
}


@pytest.mark.parametrize("on", ARCHITECTURES)
@pytest.mark.parametrize("name", NARROWED)
def test_a_source_is_not_stored(name, on):
    plan = plan_of(NARROWED[name], floats(5000, WIDTH), on=on)
    assert plan.peak_bytes < (1.1 + ("carry" in name)) * 4 * 5000 * WIDTH


@pytest.mark.parametrize("on", ARCHITECTURES)
@pytest.mark.parametrize("name", HOISTED)
def test_an_invariant_source_is_stored_once(name, on):
    kernels = plan_of(HOISTED[name], floats(5000, WIDTH), on=on).kernels
    assert [x.within for x in kernels if x.summary.startswith("[5000, ")] == [()]


def test_they_are_right(compiling):
    def every(a):
        return [f(a) for f in (NARROWED | HOISTED).values()]

    a = np.random.default_rng(0).integers(-9, 9, (50, WIDTH)).astype(np.float32)
    np.testing.assert_equal(Subject(compiling())(every, a), Subject("cpu")(every, a))


def viewed(rng, x):
    axis, order = rng.randrange(x.ndim), rng.sample(range(x.ndim), x.ndim)
    part = rng.choice([slice(1, None), slice(None, None, -1), slice(None, None, 2), slice(1)])
    forms = [
        lambda: x.transpose(order),
        lambda: x[(slice(None),) * axis + (part,)] if x.shape[axis] > 1 else x,
        lambda: x.reshape(-1, x.shape[axis]),
        lambda: gd.broadcast_to(x, (2, *x.shape)),
        lambda: x[..., None],
        lambda: x * 3 - gd.arange(x.shape[-1], dtype=x.dtype),
        lambda: x - x.sum(),
        lambda: x + x[::-1],
    ]
    return rng.choice(forms)()


def random_gather(seed, x, at):
    rng = random.Random(seed)
    for _ in range(rng.randint(1, 4)):
        x = viewed(rng, x)
    at = rng.choice([at, at[0], at[:1], at[:, None]])
    return x[tuple(rng.choice([(at + n) % n - 1, at % n, slice(None)]) for n in x.shape)]


def test_gathers_through_random_views_are_right():
    def every(x, at):
        return [random_gather(seed, x, at) for seed in range(60)]

    x, at = np.arange(6 * 20 * 9, dtype=np.int32).reshape(6, 20, 9), np.int32([7, 100])
    np.testing.assert_equal(Subject("llvm")(every, x, at), Subject("cpu")(every, x, at))


def test_an_index_that_is_used_again_is_checked_once():
    def f(a, b, i):
        return a[i] + a[i, i] + b[i]

    a, b = np.ones((5, 5), np.float32), np.ones(4, np.float32)
    plan = plan_of(f, a, b, np.int32(0), on="llvm")
    assert sum(kernel.loops.count("bitwise_or") for kernel in plan.kernels) == 2
    for i in np.int32([4, 5]):
        ours, oracle = (gd.jit(f, on=on)(a, b, i).failure() for on in ("llvm", "cpu"))
        assert str(ours) == str(oracle)
