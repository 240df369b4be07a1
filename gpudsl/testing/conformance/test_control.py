"""Loops and branches, against the same code with Python's own control flow on NumPy arrays."""

import inspect

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.interpreters import Interpreter
from gpudsl.testing.conformance.concurrency import stopped_by_ctrl_c
from gpudsl.testing.conformance.definitions import assert_same
from gpudsl.testing.conformance.subject import value

X = np.float32([3, 1, 4, 1, 5, 9, 2, 6])


def line():
    frame = inspect.currentframe().f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def python_for(lower, upper, body, carry):
    for i in range(lower, upper):
        carry = body(i, carry)
    return carry


def python_while(cond, body, carry):
    while cond(carry):
        carry = body(carry)
    return carry


def assert_trees(got, expected):
    assert got.keys() == expected.keys()
    for name, each in expected.items():
        pairs = zip(got[name], each, strict=True) if type(each) is tuple else [(got[name], each)]
        for a, b in pairs:
            assert_same(a, b, name)


def test_counted_loops(subject):
    def loops(loop, x, n, grid):
        return {
            "sum": loop(0, 8, lambda i, total: total + x[i], 0),
            "tensor bound": loop(1, n, lambda i, v: v * 2 + x[i], x),
            "swap": loop(0, n, lambda _, pair: (pair[1], pair[0]), (x, -x)),
            "rotate": loop(0, 4, lambda _, s: (s[1], s[2], s[0] + s[1]), (x, x + 1, x + 2)),
            "twice": loop(0, 3, lambda _, s: (s[0] + s[1],) * 2, (x, x)),
            "moved": loop(0, 3, lambda _, g: g.T[::-1] + 1, grid),
            "unchanged": loop(0, 3, lambda _, s: (s[0] + s[1], s[1]), (x, x * 2)),
            "replaced": loop(0, n, lambda _, v: x * 2, -x),
            "no trips": loop(n, 2, lambda _, v: v + 1, x),
            "no elements": loop(0, 3, lambda _, s: (s[0] + 1, s[1] + 1), (x[:0], x)),
        }

    arguments = X, np.int32(5), np.arange(25, dtype=np.int16).reshape(5, 5)
    got = subject(lambda *xs: loops(gd.fori_loop, *xs), *arguments)
    assert_trees(got, loops(python_for, *arguments))


def test_loops_that_end_on_a_condition(subject):
    def collatz(state):
        n, steps = state
        return n % 2 * (3 * n + 1) + (1 - n % 2) * (n // 2), steps + 1

    def loops(loop, x, n):
        return {
            "collatz": loop(lambda s: s[0] != 1, collatz, (n, 0)),
            "reduced": loop(lambda v: v.sum() < 1000, lambda v: v * 2 + 1, x),
            "never": loop(lambda v: v[0] < 0, lambda v: v - 1, x),
        }

    got = subject(lambda *xs: loops(gd.while_loop, *xs), X, np.int32(27))
    assert got["collatz"][1] == 111
    assert_trees(got, loops(python_while, X, np.int32(27)))


def test_the_counter_reaches_the_end_of_its_dtype(subject):
    def last(lower, upper):
        return gd.fori_loop(lower, upper, lambda i, s: (i, s[1] + 1), (lower, 0))

    bounds = (np.int8(-128), np.int8(127)), (np.uint64(2**64 - 3), np.uint64(2**64 - 1))
    got = subject(lambda pairs: [last(*pair) for pair in pairs], bounds)
    for (counter, trips), (lower, upper) in zip(got, bounds, strict=True):
        assert_same(counter, upper - 1)
        assert trips == int(upper) - int(lower)


def test_branches_and_nesting(subject):
    def nested(loop, choose, x, flag):
        def outer(i, v):
            return choose(
                x[i] > 3, lambda u: loop(0, i, lambda j, w: w + x[j], u), lambda u: u * 2 - x[i], v
            )

        return {
            "plain": choose(flag, lambda a, b: (a + b, a), lambda a, b: (a - b, b), x, x[::-1]),
            "number": choose(flag, lambda: x.sum(), lambda: np.float32(0)),
            "floats": x * choose(flag, lambda: 0.1, lambda: 0.7),
            "nested": loop(0, 8, outer, x),
        }

    def python_if(pred, if_true, if_false, *operands):
        return (if_true if pred else if_false)(*operands)

    jitted = gd.jit(lambda *xs: nested(gd.fori_loop, gd.cond, *xs), on=subject.target)
    for flag in np.array([True, False]):
        assert_trees(value(jitted(X, flag)), nested(python_for, python_if, X, flag))


def test_python_floats_bring_no_float64_into_a_float32_loop(subject):
    def run(loop, x, dt):
        def body(_, state):
            time, v = state
            return time + 0.25, v + time * x * (1 - dt)

        return loop(0, 4, body, (0.0, x))

    time, v = subject(lambda *xs: run(gd.fori_loop, *xs), X, 0.5)
    assert_same(time, np.float32(1))
    assert_same(v, run(python_for, X, 0.5)[1])


def test_loops_and_branches_on_lazy_tensors(interpreter):
    @gd.do
    def program():
        x = yield from gd.upload(X)
        doubled = gd.while_loop(lambda v: v.max() < 100, lambda v: v * 2.0, x + 0.5)
        kept = yield from gd.compute(doubled)
        return (yield from gd.download(gd.cond(kept[0] > 0, lambda: kept - x, lambda: x)))

    assert_same(value(gd.run(program(), interpreter)), (X + 0.5) * 16 - X)


def test_an_index_fails_only_in_a_body_that_runs(subject):
    lines = {}

    def f(x, at, flag, trips):
        def pick(*_):
            lines["pick"], found = line(), x[at]
            return found

        return gd.cond(flag, pick, lambda: x[0]) + gd.fori_loop(0, trips, pick, x[1])

    jitted = gd.jit(f, on=subject.target)
    assert value(jitted(X, np.int32(8), np.False_, np.int32(0))) == X[0] + X[1]
    for flag, trips in [(np.True_, 0), (np.False_, 2)]:
        error = jitted(X, np.int32(8), flag, np.int32(trips)).failure()
        assert error == gd.InvalidArgument("index 8 is out of range for axis 0 of length 8")
        assert error.where == lines["pick"]
    assert value(jitted(X, np.int32(-1), np.True_, np.int32(2))) == 2 * X[-1]


def test_a_bad_index_stops_a_loop_that_would_never_end(subject):
    lines = {}

    def f(x):
        def inner(i, total):
            lines["inner"], found = line(), x[i]
            return total + found

        def body(state):
            return state[0] + 3, gd.fori_loop(state[0], state[0] + 1, inner, state[1])

        return gd.while_loop(lambda state: state[1] >= 0, body, (0, 0.0))

    error = gd.jit(f, on=subject.target)(X).failure()
    assert error == gd.InvalidArgument("index 9 is out of range for axis 0 of length 8")
    assert error.where == lines["inner"]


def test_a_loop_costs_the_same_code_and_memory_for_any_number_of_trips(interpreter, subject):
    if type(subject.interpreter).explain is Interpreter.explain:
        pytest.skip(f"{subject.name} does not describe its plans")
    traces = []

    def f(x, trips):
        def body(i, v):
            traces.append(trips)
            return (v - v.mean()).at[i % 1000].add(1)

        return gd.fori_loop(0, trips, body, x)

    few, many = (
        value(gd.explain(f, gd.Spec(1000, gd.float32), n, on=interpreter)) for n in (10**6, 10**9)
    )
    assert traces == [10**6, 10**9]
    assert (len(few.kernels), few.peak_bytes) == (len(many.kernels), many.peak_bytes)


def test_ctrl_c_stops_an_endless_loop_and_leaves_the_session_usable(interpreter):
    def count(start, stop):
        return gd.while_loop(lambda n: n != stop, lambda n: n + 2, start)

    session = value(gd.run(gd.open_session(interpreter)))
    jitted = gd.jit(count, on=session)
    try:
        assert value(jitted(np.int32(0), np.int32(10))) == 10
        for endless in (jitted, lambda *xs: gd.run(jitted.program(*xs))):
            with stopped_by_ctrl_c():
                endless(np.int32(0), np.int32(1))
            assert value(jitted(np.int32(4), np.int32(20))) == 20
    finally:
        value(gd.run(gd.close_session(session)))


def test_a_branch_on_a_flag_that_the_loop_also_carries(subject):
    def body(i, carry):
        is_low = carry[1].sum() < 20
        return is_low, gd.cond(is_low, lambda: carry[1] + 1, lambda: carry[1] - 100)

    is_low, x = subject(lambda x: gd.fori_loop(0, 6, body, (False, x)), np.float32([1, 2, 3, 4]))
    assert is_low
    assert_same(x, np.float32([-94, -93, -92, -91]))
