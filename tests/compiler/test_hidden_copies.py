"""The launches of a pass: no value is stored only to be moved, unless its reads force that."""

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.testing.conformance.subject import Subject
from tests.compiler.test_in_place import copies, loop
from tests.compiler.test_materialised import floats, plan_of

N = 130  # A square of this side is too large for a loop kernel, and for a result to be copied.


def halves(i, u):
    return u.at[1:-1:2].set(u[:-2:2] + u[2::2])


def quarters(i, u):
    return u.at[1:-1:2, 2:-1:2].add(u[:-2:2, 2:-1:2] - u[1:-1:2, 1:-2:2] + u[1:-1:2, 3::2])


def masked_column(i, m):
    return m.at[:, i].set(gd.where(gd.arange(N) > i, -m[:, i], m[:, i]))


# Each body, and the launches in a pass. Two are for an update that reads what another point writes.
BODIES = {
    "ghost column": (lambda i, p: p.at[:, -1].set(p[:, -2][::-1]), 1),
    "ghost row": (lambda i, p: p.at[0].set(p[1][::-1]), 1),
    "a row from a column": (lambda i, p: p.at[0].set(p[:, 1]), 2),
    "odd rows": (halves, 1),
    "one colour of four": (quarters, 1),
    "a column from itself": (masked_column, 1),
    "a column from its mirror": (lambda i, m: m.at[:, i].set(m[::-1, i] + 1), 2),
    "a row from the last": (lambda i, m: m.at[i, 1:].set(m[i - 1, :-1] + m[i, 1:]), 1),
    "a row from itself, shifted": (lambda i, m: m.at[i, 1:].set(m[i, :-1] + m[i, 1:]), 2),
    "a row from its sums": (lambda i, m: m.at[i].set(m.max(axis=1) - 1), 2),
    "an element from its row": (lambda i, m: m.at[i, 2].set(m[i].sum() - m[i, 2]), 1),
}


def passes(plan):
    return [x for x in plan.kernels if x.within or x.emitter == "loop"]


@pytest.mark.parametrize("on", ["llvm", "cuda"])
@pytest.mark.parametrize("name", BODIES)
def test_an_update_is_stored_by_the_kernel_that_computes_it(name, on):
    body, launches = BODIES[name]
    plan = plan_of(lambda u: loop(body, u), floats(N, N), on=on)
    assert len(passes(plan)) == launches
    assert [x.reason for x in copies(plan)] == ["an argument"]


def smooth(i, u):
    return u.at[1:-1].set(u[:-2] - u[2:])


def stacked(u):
    return gd.scan_loop(lambda h, row: (h := h[::-1] - row, h), u[0], u[:6], reverse=True)[1]


def until_large(u):
    return gd.while_loop(lambda u: abs(u).max() < 40, lambda u: smooth(0, u), u)


def twice_used_stencil(u):
    wide = gd.pad(u, 1)
    image = 4 * u - (wide[2:, 1:-1] + wide[:-2, 1:-1] + wide[1:-1, 2:] + wide[1:-1, :-2])
    return u + (u * image).max() * image


@pytest.mark.parametrize("on", ["llvm", "cuda"])
def test_a_double_buffered_loop_reads_its_argument_and_returns_either_buffer(on):
    plan = plan_of(lambda u: loop(smooth, u), floats(N, N), on=on)
    assert (len(plan.kernels), plan.peak_bytes) == (1, 3 * 4 * N * N)
    plan = plan_of(until_large, floats(N, N), on=on)  # It may make no pass at all.
    assert [x.reason for x in copies(plan) if x.nbytes > 8] == ["an argument"]


@pytest.mark.parametrize("on", ["llvm", "cuda"])
def test_a_stack_is_not_filled_first(on):
    plan = plan_of(stacked, floats(N, N), on=on)
    assert len(passes(plan)) == 1
    assert not [x for x in plan.kernels if x.summary.endswith("fill")]


def test_a_stack_shares_no_memory_with_the_temporaries_of_its_loop(compiling):
    def f(matrix, rows):
        def step(matrix, row):
            return matrix, gd.clip(row * 3, -2, 2) // 1 @ matrix

        return gd.scan_loop(step, matrix, rows)[1].max(0)

    rng = np.random.default_rng(0)
    matrix, rows = (rng.integers(-2, 3, x).astype(np.float32) for x in ((3000, 130), (12, 3000)))
    wanted = (np.clip(rows * 3, -2, 2) @ matrix).max(0)
    assert np.array_equal(gd.jit(f, on=compiling())(matrix, rows).unwrap(), wanted)


def test_a_stencil_that_is_used_twice_is_stored_and_its_padding_is_not():
    plan = plan_of(twice_used_stencil, floats(300, 300))
    assert (len(plan.kernels), copies(plan)) == (2, [])


def test_the_results_are_right_and_the_argument_is_kept(compiling):
    def every(u):
        updated = [gd.fori_loop(1, 3, body, u) for body, _ in BODIES.values()]
        smoothed = [gd.fori_loop(0, count, smooth, u) for count in (1, 2, 3)]
        swapped = gd.fori_loop(0, 3, lambda i, s: (s[1].at[i].add(s[0][0]), s[0]), (u, u + 1))
        return updated, smoothed, swapped, stacked(u), until_large(u), twice_used_stencil(u)

    u = np.random.default_rng(0).integers(-3, 4, (N, N)).astype(np.float32)
    given = u.copy()
    np.testing.assert_equal(Subject(compiling())(every, given), Subject("cpu")(every, u))
    np.testing.assert_equal(given, u)


def test_profile_runs_a_double_buffered_loop_as_a_call_does(compiling):
    u = np.random.default_rng(0).integers(-3, 4, (N, N)).astype(np.float32)
    given, f = u.copy(), gd.jit(lambda u: loop(smooth, u))
    report = gd.profile(f.program(given).flat_map(gd.download), on=compiling())
    np.testing.assert_equal(report.result.unwrap(), Subject("cpu")(f, u))
    np.testing.assert_equal(given, u)
