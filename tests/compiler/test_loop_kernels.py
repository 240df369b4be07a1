"""A loop becomes a loop: what is fused, hoisted, narrowed and skewed, by counts."""

import itertools
import random

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.compiler.fusion.affine import Affine, Axis
from gpudsl.compiler.plan.dependence import Access, may_collide
from gpudsl.compiler.schedule.cpu import general
from gpudsl.testing.conformance.subject import Subject
from tests.compiler.test_materialised import ARCHITECTURES, floats, plan_of

everywhere = pytest.mark.parametrize("on", ARCHITECTURES)


def repeated(plan):
    return [x for x in plan.kernels if x.within or x.emitter == "loop"]


def scalar_recurrence(a):
    return gd.fori_loop(0, len(a), lambda i, total: total * 0.5 + a[i, 0], a[0, 0])


def down_columns(a):
    return gd.fori_loop(1, len(a), lambda i, y: y.at[i].add(y[i - 1] * a[i]), a)


def along_rows(a):
    return gd.fori_loop(2, 48, lambda j, y: y.at[1:, 49 - j].add(y[1:, 50 - j] - y[1:, 51 - j]), a)


def through_a_block(a):
    def body(k, y):
        return y.at[1:, 2:, k].set(y[1:, 2:, k - 1] * a.reshape(y.shape)[:-1, :-2, k])

    return gd.fori_loop(1, 6, body, a.reshape(40, 10, 6))


def cell_by_cell(a):
    def row(i, y):
        return gd.fori_loop(1, 60, lambda j, y: y.at[i, j].max(y[i - 1, j] - y[i, j - 1]), y)

    return gd.fori_loop(1, 40, row, a)


def each_point_alone(a):
    return gd.fori_loop(0, 9, lambda _, z: gd.where(z < 9, z * a[0] + a[:, :1], z), a)


ONE_KERNEL = [
    scalar_recurrence,
    down_columns,
    along_rows,
    through_a_block,
    cell_by_cell,
    each_point_alone,
]


@everywhere
@pytest.mark.parametrize("f", ONE_KERNEL)
def test_a_loop_is_one_launch_with_no_index_arithmetic(f, on):
    (kernel,) = repeated(plan_of(f, floats(40, 60), on=on))
    assert (kernel.emitter, kernel.within) == ("loop", ())
    assert not {"gather", "scatter"} & set(kernel.summary.split())


def test_loops_that_are_one_launch_are_right(compiling):
    def every(a):
        return [f(a) for f in ONE_KERNEL]

    a = np.random.default_rng(0).integers(-1, 2, (40, 60)).astype(np.float32)
    for got, wanted in zip(Subject(compiling())(every, a), Subject("cpu")(every, a), strict=True):
        np.testing.assert_array_equal(got, wanted)


@everywhere
def test_a_recurrence_is_carried_in_registers(on):
    (kernel,) = repeated(plan_of(along_rows, floats(40, 60), on=on))
    (line,) = (x for x in kernel.loops.splitlines() if "from earlier passes" in x)
    assert line.count(" v") == 3  # One store, and the reads of the next two passes.


@everywhere
def test_strips_that_read_their_neighbours_stay_apart(on):
    def f(a):
        return gd.fori_loop(1, len(a), lambda i, y: y.at[i, 1:].set(y[i - 1, :-1] + 1), a)

    assert all(x.within for x in repeated(plan_of(f, floats(40, 60), on=on)))


def filled_by_loops(a):
    def rows(i, y):
        return y.at[i, 1:].set(y[i - 1, 1:] + a[i, :-1])

    def columns(j, y):
        return y.at[:, 198 - j].set(a[:, j] - y[:, 199 - j])

    def reads_ahead(i, y):
        return y.at[i].set(y[i + 1] + a[i])

    stacked = gd.scan_loop(lambda total, x: (total + x, total), a[0], a)[1]
    bodies = enumerate((rows, columns, reads_ahead), 1)
    return stacked, *(gd.fori_loop(1, 190, f, gd.full_like(a, n)) for n, f in bodies)


@everywhere
def test_a_fill_leaves_out_what_its_loop_overwrites(on):
    kernels = plan_of(filled_by_loops, floats(300, 200), on=on).kernels
    fills = [x.summary.removesuffix(" fill") for x in kernels if x.summary.endswith("fill")]
    assert sorted(fills) == sorted(["[200]", "[22000]", "[189]", "[300, 9]", "[300, 2]", "[60000]"])


def test_trimmed_fills_are_right(compiling):
    a = np.random.default_rng(0).integers(-3, 4, (300, 200)).astype(np.float32)
    np.testing.assert_equal(*(Subject(on)(filled_by_loops, a) for on in (compiling(), "cpu")))


def test_the_dependence_test_agrees_with_enumeration():
    rng, verdicts = random.Random(0), []
    for _ in range(400):
        axes = [Axis(rng.randint(2, 3), None) for _ in range(4)]
        strips = [(axis, rng.choice([1, -1, 3, 4, 12, 40])) for axis in range(2)]

        def access(strips=strips):
            counters = [(axis, rng.choice([1, -2, 12, 100])) for axis in rng.sample([2, 3], 1)]
            return Access(Affine((*strips, *counters), rng.randrange(5)), 200, rng.randint(1, 2))

        def touched(x, outer, axes=axes):
            for *point, n in itertools.product(
                *(range(a.extent) for a in axes[:3]), range(x.length)
            ):
                where = x.offset.fixed(dict(enumerate([*point, outer]))).constant
                yield point[:2], where + x.stride * n

        a, b = access(), access()
        truth = any(
            p != q and x == y
            for outer in range(axes[3].extent)
            for (p, x), (q, y) in itertools.product(touched(a, outer), touched(b, outer))
        )
        assert may_collide(a, b, axes, 2, {3}) == truth
        verdicts.append(truth)
    assert 50 < sum(verdicts) < 350


@everywhere
@pytest.mark.parametrize(
    "stencil",
    [
        lambda u: sum(gd.roll(u, by, axis) for by in (1, -1) for axis in (0, 1)) - 4 * u,
        lambda u: gd.concat([u[1:], u[:1]]) - gd.concat([u[:, -1:], u[:, :-1]], axis=1),
        lambda u: gd.pad(u, 1)[2:, 1:-1] + gd.pad(u, 1)[1:-1, :-2],
        lambda u: u.at[1:-1, 1:-1].set(u[2:, 2:] + u[:-2, :-2]),
    ],
)
def test_a_stencil_over_joined_views_is_one_kernel(stencil, on):
    assert len(plan_of(stencil, floats(300, 200), on=on).kernels) == 1


@everywhere
def test_invariant_work_is_done_once(on):
    def f(a):
        return gd.fori_loop(0, 9, lambda _, x: gd.exp(a) * (x - x.mean()), a)

    kernels = plan_of(f, floats(300, 200), on=on).kernels
    assert [bool(x.within) for x in kernels if "exp" in x.summary] == [False]


def test_invariant_work_does_not_make_a_loop_of_no_passes_fail(compiling):
    def f(a, n):
        return gd.fori_loop(0, n, lambda _, x: x + gd.exp(a[n - 99]), a)

    np.testing.assert_array_equal(Subject(compiling())(f, np.ones(5, np.float32), np.int32(0)), 1)


@everywhere
@pytest.mark.parametrize(
    "index", [lambda at: at, lambda at: -1 - at, lambda at: gd.maximum(at, 0), lambda at: 2 * at]
)
def test_an_affine_index_is_checked_at_one_element(index, on):
    plan = plan_of(lambda x, k: x[index(k + gd.arange(5000))], floats(20_000), np.int32(0), on=on)
    assert sorted(x.summary.split()[0] for x in plan.kernels)[1:] == ["[]"] * (
        len(plan.kernels) - 1
    )
    assert plan.peak_bytes < 4 * 25_000 + 2000


@pytest.mark.parametrize("stride", [1, -1, 3])
def test_a_clipped_index_fails_at_its_first_bad_element(stride, compiling):
    def f(x, start, low, high):
        return x[gd.minimum(gd.maximum(start + stride * gd.arange(6), low), high)]

    ours, oracle = gd.jit(f, on=compiling()), gd.jit(f, on="cpu")
    for case in itertools.product([-20, -9, -2, 4, 7, 12], [-30, -8, 0, 9], [-10, 7, 8, 30]):
        got, wanted = (
            g(np.arange(8, dtype=np.int32), *map(np.int32, case)) for g in (ours, oracle)
        )
        np.testing.assert_equal(*(x.value_or(None) for x in (got, wanted)))
        assert wanted.value_or(None) is not None or str(got.failure()) == str(wanted.failure())


@pytest.mark.parametrize(
    ("step", "loops"),
    [
        (lambda m, at, k: m.at[0, 0].add(gd.where(at < k, m[k] * m[1], 0).sum()), 1),
        (lambda m, at, k: gd.where((at[:, None] > k) & (at > k), m - m[:, k, None] * m[k], m), 2),
        (lambda m, at, k: m.at[0, 0].add(gd.where(at < k, m[k], 1).sum()), 0),
        (lambda m, at, k: m.at[0, 0].add(gd.where(at < k, m[k], 0) @ m[1]), 0),  # 0 * inf is NaN.
    ],
)
def test_a_mask_narrows_a_loop_only_where_the_result_stays_the_same(step, loops, monkeypatch):
    narrowed, narrow = [], general._narrowed
    monkeypatch.setattr(
        general, "_narrowed", lambda *a: narrowed.append(a[0].builder) or narrow(*a)
    )

    def f(m):
        return gd.fori_loop(0, 300, lambda k, m: step(m, gd.arange(300), k), m)

    plan_of(f, floats(300, 300), on="llvm")
    assert max(map(narrowed.count, narrowed), default=0) == loops  # In one kernel.


@pytest.mark.parametrize("wild", [1, np.inf, np.nan])
def test_a_masked_factor_skips_only_finite_partners(wild, compiling):
    def f(a, x):
        def step(k, out):
            masked = gd.where(gd.arange(300) < 20 * k, x, 0)
            return out.at[k].set(masked @ a + a.T @ masked)

        return gd.fori_loop(0, 15, step, gd.zeros((15, 40), a.dtype))

    a, x = np.ones((300, 40), np.float32), np.arange(300, dtype=np.float32)
    a[250, 7] = wild
    np.testing.assert_equal(Subject(compiling())(f, a, x), Subject("cpu")(f, a, x))
    tests = [k.within for k in plan_of(f, a, x).kernels if "not_equal" in k.summary]
    assert tests == [()]


def test_a_masked_product_may_have_no_rows():
    def f(a, x):
        return gd.fori_loop(0, 3, lambda k, _: a @ gd.where(gd.arange(300) < k, x, 0), a[:, 0])

    assert Subject("llvm")(f, np.ones((0, 300), np.float32), np.ones(300, np.float32)).shape == (0,)


def test_idle_threads_do_not_read_a_row_that_is_updated_in_place(compiling):
    def f(x):
        def step(k, x):
            return gd.where(gd.arange(33) * k % 7 // 2 < 2, x + 1, x)

        return gd.fori_loop(0, 3, lambda k, x: step(k, x) + (x[0, 0] > 99), x)

    x = np.zeros((70, 33), np.int32)
    np.testing.assert_array_equal(Subject(compiling())(f, x), Subject("cpu")(f, x))


def triangle(a, lower=0, upper=0, step=1):
    """Its columns are all in range only if `lower` and `upper` are 0."""

    def row(i, a):
        bounds = (i + lower, len(a) + upper) if step > 0 else (i + upper, lower - 1)
        return gd.fori_loop(*bounds, lambda j, a: a.at[i, j].add(a[j, i] + 1), a, step=step)

    return gd.fori_loop(0, len(a), row, a)


@everywhere
@pytest.mark.parametrize("step", [1, -1])
def test_a_triangular_nest_has_no_bounds_checks(step, on):
    kernels = plan_of(lambda a: triangle(a, step=step), floats(40, 40), on=on).kernels
    assert not any("where" in x.summary for x in kernels)


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize(("lower", "upper"), [(0, 0), (0, 1), (-1, 0), (-6, 0), (-7, 0), (9, -9)])
def test_a_triangular_nest_wraps_and_fails_at_its_edges(lower, upper, step):
    a = np.arange(36, dtype=np.int32).reshape(6, 6)
    got, wanted = (
        gd.jit(lambda a: triangle(a, lower, upper, step), on=on)(a) for on in ("llvm", "cpu")
    )
    assert str(got) == str(wanted)


def bubble(x):
    def exchange(j, x):
        return x.at[j].set(gd.minimum(x[j], x[j + 1])).at[j + 1].set(gd.maximum(x[j], x[j + 1]))

    return gd.fori_loop(0, 39, lambda i, x: gd.fori_loop(0, 39 - i, exchange, x), x[:, 0])


def staircase(a):
    def row(i, a):
        return gd.fori_loop(58, i, lambda j, a: a.at[i, j].add(a[i, j + 1]), a, step=-1)

    return gd.fori_loop(0, len(a), row, a)


def small_matrices(a):
    def step(t, state):
        x, p = state
        gain = gd.clip(p @ a[:4, :2] @ a[4:6, :2], -3, 3)
        x = gd.clip(x + gain @ (a[t, :2] - a[:2, 4:8] @ (p @ x)), -3, 3)
        return x, gd.clip(p - gain @ (a[:2, :4] @ p), -3, 3)

    return gd.fori_loop(0, 40, step, (a[0, :4], a[4:8, :4]))[1]


@everywhere
@pytest.mark.parametrize("f", [bubble, staircase, small_matrices])
def test_triangular_nests_and_small_matrices_are_straight_line_code(f, on):
    (kernel,) = repeated(plan_of(f, floats(40, 60), on=on))
    assert (kernel.emitter, kernel.within) == ("loop", ())
    assert not {"gather", "scatter"} & set(kernel.summary.split())
    assert ("from earlier passes" in kernel.loops) == (f is staircase)


def short_dot_products(a):
    def row(i, a):
        def cell(j, a):
            return a.at[i, j].set(gd.where(gd.arange(a.shape[1]) < j, a[i] * a[j], 0).sum() % 5)

        return gd.fori_loop(0, i, cell, a)

    return gd.fori_loop(0, len(a), row, a)


def swapped_rows(a):
    def step(t, rows):
        return rows[1], (gd.roll(rows[0], 1) + rows[1][::-1] + a[a[t % 40, 0].astype(int)]) % 7

    return gd.fori_loop(0, 1001, step, (a[0], a[1]))[0]


def reads_what_it_has_yet_to_fill(a):
    def step(t, y):
        return y.at[t].set((y[t + gd.arange(30)].sum() + a[0, 0]) % 7)

    return gd.fori_loop(0, 970, step, gd.ones(20_000, a.dtype))


INLINED = [short_dot_products, swapped_rows, reads_what_it_has_yet_to_fill]


@pytest.mark.parametrize("f", INLINED)
def test_a_cpu_inlines_short_kernels_in_their_loop(f):
    (kernel,) = repeated(plan_of(f, floats(40, 60), on="llvm"))
    assert (kernel.emitter, kernel.within) == ("loop", ())
    assert "kernel(" in kernel.loops


def test_a_kernel_that_threads_can_share_keeps_its_launch():
    assert all(x.within for x in repeated(plan_of(swapped_rows, floats(40, 200_000), on="llvm")))


@pytest.mark.parametrize("f", INLINED)
def test_inlined_kernels_are_right(f):
    a = np.random.default_rng(0).integers(-1, 2, (40, 60)).astype(np.float32)
    np.testing.assert_equal(Subject("llvm")(f, a), Subject("cpu")(f, a))


def test_triangular_nests_and_small_matrices_are_right(compiling):
    def every(a):
        return [f(a) for f in (bubble, staircase, small_matrices)]

    a = np.random.default_rng(0).integers(-1, 2, (40, 60)).astype(np.float32)
    np.testing.assert_equal(Subject(compiling())(every, a), Subject("cpu")(every, a))


@everywhere
@pytest.mark.parametrize(
    "index", [lambda at, k: at ^ (1 << k), lambda at, k: at | k, lambda at, k: abs(at - 9 * k)]
)
def test_indices_made_of_bits_and_distances_need_no_check(index, on):
    def checks(n):
        def f(x):
            return gd.fori_loop(
                0, 8, lambda k, y: y + x[index(gd.arange(256), k)], x[0] + gd.zeros(256, x.dtype)
            )

        return any("less" in x.summary for x in plan_of(f, floats(n), on=on).kernels)

    assert (checks(256), checks(255)) == (False, True)


@everywhere
def test_an_index_that_is_always_negative_needs_no_test(on):
    def f(x):
        return gd.fori_loop(0, 50, lambda k, total: total * 2 + x[-1 - k], x[0])

    (kernel,) = repeated(plan_of(f, floats(50), on=on))
    assert kernel.summary.split(": ")[1] == "multiply add"


@everywhere
def test_a_narrow_invariant_is_stored_in_place_of_a_wide_one(on):
    def f(a, labels):
        return gd.fori_loop(0, 9, lambda _, x: gd.where(labels == 2, x[::-1], x + 1), a)

    kernels = plan_of(f, floats(300, 200), gd.Spec((300, 200), gd.int32), on=on).kernels
    assert [bool(x.within) for x in kernels if "equal" in x.summary] == [False]


@everywhere
def test_a_dynamic_slice_is_read_from_one_position(on):
    plan = plan_of(lambda x, k: gd.dynamic_slice(x, k, 5000), floats(9000), np.int32(0), on=on)
    (loops,) = (x.loops for x in plan.kernels if x.summary.startswith("[5000]"))
    assert "int64" not in loops.partition("parallel")[2]


@everywhere
@pytest.mark.parametrize("dtype", [gd.float32, gd.float16])
def test_a_run_of_updates_that_may_wrap_is_not_merged_first(dtype, on):
    def f(x, k):
        return x.at[k + gd.arange(500)].add(1.0)

    kernels = plan_of(f, gd.Spec(9000, dtype), np.int32(0), on=on).kernels
    assert [x.summary.split()[0] for x in kernels if "[]" not in x.summary] == ["[9000]", "[500]"]


def test_runs_of_indices_wrap_repeat_and_fail_as_any_others(compiling):
    def f(x, k):
        at = gd.arange(5)
        runs = [k + at, k - at, k + 3 * at]  # The last can meet itself.
        return *(x.at[run].add(x[:5] + 1) for run in runs), gd.dynamic_slice(x, abs(k + 3), 3)

    ours, oracle = gd.jit(f, on=compiling()), gd.jit(f, on="cpu")
    for k in range(-14, 14):
        got, wanted = (g(np.arange(12, dtype=np.int32), np.int32(k)) for g in (ours, oracle))
        assert str(got) == str(wanted)


def test_a_large_stencil_keeps_several_steps_in_the_cache():
    def f(u):
        return gd.fori_loop(0, 40, lambda _, u: u.at[1:-1].set((u[2:] + u[:-2]) >> 1), u)

    def headings(rows):
        (kernel,) = repeated(plan_of(f, gd.Spec((rows, 500), gd.int32), on="llvm"))
        return kernel.within[0][1]

    assert headings(50) == "for 40"
    assert headings(2000).endswith("launches at a time")
    u = np.random.default_rng(0).integers(0, 1 << 20, (2000, 500), np.int32)
    np.testing.assert_array_equal(Subject("llvm")(f, u), Subject("cpu")(f, u))
