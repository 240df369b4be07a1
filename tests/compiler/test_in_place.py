"""A pass of a loop costs the size of what it changes, and not the size of its carry."""

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.testing.conformance.subject import Subject
from tests.compiler.test_materialised import ARCHITECTURES, floats, plan_of

PASSES, WIDTH = 5, 40


def loop(body, init):
    return gd.fori_loop(1, 1 + PASSES, body, init)


def nested(a, b):
    return loop(lambda i, a: loop(lambda j, a: a.at[i, j].add(b[j, i]), a), a)


def nested_with_tensor_bounds(a, b):
    return loop(lambda i, a: gd.fori_loop(0, i, lambda j, a: a.at[j].add(b[i] + a[i].sum()), a), a)


def two_updates(a, b):
    return loop(lambda i, a: a.at[i].set(a[i + 1] + b[i]).at[i + 1].set(a[i]), a)


def under_cond(a, b):
    return loop(lambda i, a: gd.cond(b[i].sum() > 0, lambda: a.at[i].add(b[i]), lambda: a), a)


def on_both_sides(a, b):
    def body(i, pair):
        a, b = pair
        return gd.cond(a[i, 0] > 0, lambda: (a.at[i].set(b[i]), b), lambda: (b.at[i].add(1), a))

    return loop(body, (a, b))


def swapped(a, b):
    return loop(lambda i, pair: (pair[1].at[i].set(pair[0][i - 1] * 2), pair[0]), (a, b))


def read_each_other(a, b):
    return loop(lambda i, s: (s[0].at[i].set(s[1][i - 1]), s[1].at[i].set(s[0][i - 1] + 1)), (a, b))


def read_after_the_update(a, b):
    def body(i, carry):
        a, total = carry
        new = a.at[i].set(b[i])
        return new, total + (a[i] * new[i]).sum()

    return loop(body, (a, b[0, 0]))


def many_indices(a, b):
    rows = abs(b[:100, 0]).astype(gd.int32)
    return loop(lambda i, a: a.at[rows + i].add(b[i]), a)


def products(a, b):
    rows, signs = abs(b[:9, 0]).astype(gd.int32), gd.where(b[0] < 0, -1, 1)
    return loop(lambda i, a: a.at[i].multiply(b[i]).at[rows + i].multiply(signs), a)


def products_of_elements(a, b):
    rows = abs(b[:3, 0]).astype(gd.int32)
    return loop(lambda i, a: a.at[rows, i].multiply(2), a)


def half_precision_products(a, b):
    rows = abs(b[:3, 0]).astype(gd.int32)
    return loop(lambda i, a: a.at[rows + i].multiply(2), a.astype(gd.float16))


def extremes(a, b):
    rows = abs(b[:9, 0]).astype(gd.int32)
    return loop(lambda i, a: a.at[i].min(b[i]).at[rows + i].max(b[i]).at[rows].min(a[i]), a)


def half_precision_extremes(a, b):
    rows = abs(b[:9, 0]).astype(gd.int32)
    return loop(lambda i, a: a.at[rows + i].max(1).at[rows].min(i - 3), a.astype(gd.bfloat16))


def in_half_precision(a, b):
    rows = abs(b[:9, 0]).astype(gd.int32)
    return loop(lambda i, a: a.at[i].add(1).at[rows].add(2), a.astype(gd.float16))


def static_slices(a, b):
    return loop(lambda i, a: a.at[0].set(a[-2] + b[i]).at[-1].set(a[1]).at[2:4, 1:].add(1), a)


def a_window(a, b):
    return loop(lambda i, a: a.at[i + gd.arange(3), 2:].set(a[i - 1 + gd.arange(3), :-2]), a)


def dynamic_slices(a, b):
    def body(i, a):
        return gd.dynamic_update_slice(a, gd.dynamic_slice(a, i + 1, 3) + b[i], 2 * i)

    return gd.fori_loop(2 * PASSES, 0, body, a, step=-2)


def scanned(a, b):
    return gd.scan_loop(lambda a, i: (a.at[i].add(b[i]), a[i - 1]), a, gd.arange(PASSES))


def columns(a, b):
    return loop(lambda i, a: a.at[:, :, i].add(a[:, :, i - 1]), a.reshape(4, 10, -1))


def a_while_loop(a, b):
    def body(carry):
        i, a = carry
        return i + 1, a.at[i].set(a[i].max() + b[i])

    return gd.while_loop(lambda carry: carry[0] < PASSES, body, (0, a))


PATTERNS = [
    nested,
    nested_with_tensor_bounds,
    two_updates,
    under_cond,
    on_both_sides,
    swapped,
    read_each_other,
    read_after_the_update,
    many_indices,
    products,
    products_of_elements,
    half_precision_products,
    extremes,
    half_precision_extremes,
    in_half_precision,
    static_slices,
    a_window,
    dynamic_slices,
    scanned,
    columns,
    a_while_loop,
]


@pytest.mark.parametrize("on", ARCHITECTURES)
@pytest.mark.parametrize("f", PATTERNS)
def test_the_kernels_of_a_pass_do_not_grow_with_the_carry(f, on):
    def repeated(rows):
        kernels = plan_of(f, floats(rows, WIDTH), floats(rows, WIDTH), on=on).kernels
        return [x.summary for x in kernels if x.emitter == "loop" or x.within]

    assert repeated(1000)
    assert repeated(1000) == repeated(100_000)


def test_updates_in_place_are_right_and_move_few_bytes(compiling):
    def every(a, b):
        return [f(a, b) for f in PATTERNS]

    a, b = np.random.default_rng(0).integers(-3, 4, (2, 2000, WIDTH)).astype(np.float32)
    np.testing.assert_equal(Subject(compiling())(every, a, b), Subject("cpu")(every, a, b))
    spans = gd.profile(gd.jit(every).program(a, b), on=compiling()).spans
    repeated = [x for x in spans if x.kind == "kernel" and x.count > 1]
    assert len(repeated) > len(PATTERNS)
    assert max(x.nbytes / x.count for x in repeated) < a.nbytes / 2


def copies(plan):
    return [x.copy for x in plan.kernels if x.copy]


@pytest.mark.parametrize("on", ARCHITECTURES)
def test_a_chain_of_updates_copies_its_argument_once(on):
    def f(a, i):
        for step in range(6):
            a = a.at[i + step].set(a[i - step] * 2)
        return a

    plan = plan_of(f, floats(1000, WIDTH), gd.Spec((), gd.int32), on=on)
    assert [(x.nbytes, x.reason) for x in copies(plan)] == [(4000 * WIDTH, "an argument")]
    assert plan.peak_bytes < 2.1 * 4000 * WIDTH


@pytest.mark.parametrize("on", ARCHITECTURES)
@pytest.mark.parametrize("inside", [lambda u: u[2:, 2:] + u[:-2, :-2], lambda u: u[2:] @ u[:, 2:]])
def test_an_update_of_the_interior_copies_at_most_the_border(inside, on):
    def f(u):
        return loop(lambda _, u: u.at[1:-1, 1:-1].set(inside(u)), u)

    moved = [x.summary for x in plan_of(f, floats(300, 300), on=on).kernels if x.within]
    assert {x for x in moved if x.endswith("copy")} <= {"[300] copy", "[298] copy"}


@pytest.mark.parametrize("on", ARCHITECTURES)
@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_over_scalars_is_one_kernel_after_its_start(reverse, on):
    def f(x):
        return gd.scan_loop(lambda c, x: (0.9 * c + x, c), 0.0, x, reverse=reverse)

    plan = plan_of(f, floats(1000), on=on)
    start, last = plan.kernels
    assert start.summary == "[] fill"
    assert (last.emitter, last.summary.partition(":")[0]) == ("loop", "[] for 1000")
    assert ("less" in last.summary, copies(plan)) == (False, [])  # No test, and no bounds check.
    assert plan.peak_bytes < 2.1 * 4000


@pytest.mark.parametrize("on", ARCHITECTURES)
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_dynamic_slices_store_no_positions_and_check_one_number(axis, on):
    def read(x, start, part):
        return gd.dynamic_slice(x, start, 60, axis) * part

    def write(x, start, part):
        return gd.dynamic_update_slice(x * 2, part, start, axis)

    part = floats(*(60 if k == axis else 100 for k in range(3)))
    for f, kernels, results in ((read, 1, 600_000), (write, 2, 1_000_000)):
        plan = plan_of(f, floats(100, 100, 100), gd.Spec((), gd.int32), part, on=on)
        checks = [x.summary for x in plan.kernels if "less" in x.summary]
        assert (len(plan.kernels), [x[:2] for x in checks]) == (kernels + 1, ["[]"])
        assert plan.peak_bytes - 4 * (1_600_000 + results) < 60 * 8


def test_explain_gives_a_reason_for_storing_a_padded_tensor():
    plan = plan_of(lambda a: gd.pad(a, 1), floats(100, 100), on="llvm")
    assert [(x.nbytes, x.reason) for x in copies(plan)] == [(40_000, "part of a larger tensor")]


def test_explain_names_the_line_that_forces_a_copy():
    def body(i, carry):
        a, total = carry
        new = a.at[i].set(0)
        return new, total + (new * a).sum()

    plan = plan_of(lambda a: loop(body, (a, a[0])), floats(1000), on="llvm")
    (kernel,) = (x for x in plan.kernels if x.copy and x.within)
    first = body.__code__.co_firstlineno
    assert [heading for _, heading in kernel.within] == [f"for {PASSES}"]
    assert kernel.where == (f"{__file__}:{first + 2}",)
    assert kernel.copy.where == (f"{__file__}:{first + 3}",)
    assert f"copy of 4 kB: the original is read later, at test_in_place.py:{first + 3}" in str(plan)
