"""Products with zero are skipped in loops, and no result changes: not -0, infinity or NaN."""

import itertools

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.compiler.schedule.cpu import general
from gpudsl.testing.conformance.definitions import assert_same
from tests.compiler.test_materialised import plan_of

N, PASSES = 100, 9


def after(k, x):
    return gd.where(gd.arange(N) > 11 * k, x, 0)


def outer(m, u, v, k):
    return m - gd.outer(after(k, u), after(k, v)), u


def scaled(m, u, v, k):
    return m + 2 * gd.outer(u, after(k, v)) / u[0], u


def by_a_cast_mask(m, u, v, k):
    return m - gd.outer((u * (gd.arange(N) < 11 * k)).at[11 * k].add(1), v), u


def set_meanwhile(m, u, v, k):
    return (m.at[:, k].set(v) - gd.outer(after(k, u), u)).at[k].set(u), u


def product_with_the_carry(m, u, v, k):
    return m.at[N - 1 - k].set(v), after(k, u) @ m + m @ after(k, u)


def product_with_an_updated_carry(m, u, v, k):
    return (m := m - gd.outer(after(k, u), v)), after(k, u) @ m


def added_to_a_row(m, u, v, k):
    return m.at[k].add(v), after(k, u) @ m


def partly_used(m, u, v, k):
    column = m @ u
    return m, gd.where(gd.arange(N) > 11 * k, column + column[5 * k], v)


def used_where_a_mask_fails(m, u, v, k):
    return m, gd.where(gd.arange(N) > 11 * k, v, u @ m)


def filled_in(m, u, v, k):
    return m.at[:, 11 * k].set(v), m @ m[k]


# With how many of its loops are narrowed.
STEPS = {
    outer: 2,
    scaled: 1,
    by_a_cast_mask: 2,
    set_meanwhile: 2,
    product_with_the_carry: 1,
    product_with_an_updated_carry: 3,
    added_to_a_row: 1,
    partly_used: 1,
    used_where_a_mask_fails: 1,
    filled_in: 1,
}


def looped(step):
    def f(m, us, vs):
        def body(k, state):
            m, row = step(state[0], us[k], vs[k], k)
            return m, state[1].at[k].set(row)

        start = gd.zeros_like(m) if step is filled_in else m
        return gd.fori_loop(0, PASSES, body, (start, gd.zeros_like(us)))

    return f


def operands(rng):
    shapes = (N, N), (PASSES, N), (PASSES, N)
    return [rng.choice(np.float32([-2, -1, 0, 1, 2]), shape) for shape in shapes]


@pytest.mark.parametrize("step", STEPS)
def test_the_loops_are_narrowed(step, monkeypatch):
    narrowed, find = set(), general.active_range

    def spy(context, loop):
        if found := find(context, loop):
            narrowed.add((context.kernel.axes, loop.axis))
        return found

    monkeypatch.setattr(general, "active_range", spy)
    plan_of(looped(step), *operands(np.random.default_rng(0)), on="llvm")
    assert len(narrowed) == STEPS[step]


@pytest.mark.parametrize("step", STEPS)
def test_no_special_value_is_lost(step):
    ours, oracle = (gd.jit(looped(step), on=on) for on in ("llvm", "cpu"))
    rng = np.random.default_rng(1)
    for wild in (0.0, -0.0, np.inf, np.nan):
        for number in (0, 1, 2) * 3:
            arrays = operands(rng)
            arrays[1][:, 0] = rng.choice([-1, 1, 2, 0 if number == 2 and wild == 0 else 1], PASSES)
            target = arrays[number]
            places = rng.choice(target.size, 40 if wild == 0 else 1)
            target.flat[places] = wild
            for got, wanted in zip(ours(*arrays).unwrap(), oracle(*arrays).unwrap(), strict=True):
                assert_same(got, wanted, f"{wild} in operand {number}")


def test_a_carry_that_overflows_in_mid_loop_is_multiplied_by_zero():
    def step(m, u, v, k):
        return m + gd.outer(v, v), after(k + 1, u) @ m

    m, us, vs = operands(np.random.default_rng(2))
    vs[:] = 0
    vs[:, 3] = 1e19
    ours, oracle = (gd.jit(looped(step), on=on)(m, us, vs).unwrap()[1] for on in ("llvm", "cpu"))
    assert np.isnan(oracle[:, 3]).tolist() == [False] * 4 + [True] * 5
    assert_same(ours, oracle)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, gd.bfloat16])
def test_halves_and_empty_updates_have_summaries(dtype):
    def step(m, u, v, k):
        m = (m - gd.outer(after(k, u), v)).at[3:3, k].set(u[:0])
        return m, after(k, u) @ m

    m, us, vs = (x.astype(dtype) for x in operands(np.random.default_rng(3)))
    m[1], vs[6, 2] = -0.0, np.inf
    results = (gd.jit(looped(step), on=on)(m, us, vs).unwrap() for on in ("llvm", "cpu"))
    for got, wanted in zip(*results, strict=True):
        assert_same(got, wanted)


def test_a_table_is_not_read_whole_for_the_sake_of_one_row():
    def f(table, x):
        return gd.fori_loop(0, 20, lambda k, x: x.at[k].set(table[k] @ after_long(k, x)), x)

    def after_long(k, x):
        return gd.where(gd.arange(1000) < k, x, 0)

    plan = plan_of(f, np.ones((500, 1000), np.float32), np.ones(1000, np.float32), on="llvm")
    assert not any("abs" in kernel.summary for kernel in plan.kernels)


@pytest.mark.parametrize("wild", [1, -0.0, np.inf])
def test_a_carry_that_is_added_to_its_mirror_image_stays_in_place(wild):
    def f(y, weights):
        def step(k, y):
            at = gd.arange(5000)
            mirrored = gd.where(at < 400 * k, y[400 * k - 1 - at], 0)
            return y + gd.minimum(weights[k], mirrored @ gd.ones_like(y)) * mirrored

        return gd.fori_loop(0, 12, step, y)

    y, weights = np.arange(5000, dtype=np.float32) % 7, np.ones(12, np.float32)
    y[4990] = weights[5] = wild
    assert_same(*(gd.jit(f, on=on)(y, weights).unwrap() for on in ("llvm", "cpu")))
    assert "double-buffered" not in str(plan_of(f, y, weights, on="llvm"))


@pytest.mark.parametrize("reduce", [gd.min, gd.max])
def test_an_extreme_under_a_mask_still_sees_the_filler(reduce):
    def f(x, low, high, filler):
        return reduce(gd.where((gd.arange(300) >= low) & (gd.arange(300) < high), x, filler))

    ours, oracle = gd.jit(f, on="llvm"), gd.jit(f, on="cpu")
    x, ends = np.arange(300, dtype=np.float32), np.int64([-5, 0, 1, 64, 128, 299, 300, 1000])
    for low, high, filler in itertools.product(ends, ends, [-1.0, 150.5, 1000.0, np.nan]):
        assert_same(ours(x, low, high, filler).unwrap(), oracle(x, low, high, filler).unwrap())
