"""The programs that functions become: their types, their shape, and when they are made anew."""

import math
import pickle
import sys
import types

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.graph import scalar_ir as s
from gpudsl.interpreters import CPU
from gpudsl.testing.conformance import constructs
from gpudsl.testing.conformance.subject import value

F16, F32, F64 = (np.array([1, 2], dtype) for dtype in ("f2", "f4", "f8"))
U8, I32, I64 = (np.array([1, 2], dtype) for dtype in ("u1", "i4", "i8"))
SCALE = 2


def program(f, *xs):
    found = gd.map(f, *xs)
    return (found[0] if isinstance(found, tuple) else found)._node.operands[0].op.program


def computed(f, *xs, on="cpu"):
    return value(gd.run(gd.download(gd.map(f, *xs)), on)).tolist()


def kinds(f, *xs):
    return [getattr(x, "name", type(x).__name__) for x in program(f, *xs).statements()]


def annotated(x: float, y: "gd.float32") -> tuple[float, gd.float64]:
    return x, y


def summed(x):
    total = 0
    for i in range(3):
        for _ in range(i):
            if x > 1:
                total += x
    return total


def counted(x):
    count = 0
    while count < 300:
        count += 1
    return count if x > 1 else x


@gd.kernel
def power(x, n):
    return 1 if n == 0 else x * power(x, n - 1)


def narrow_list(x):
    a: list[gd.float16] = [0.0] * 2
    a[0] = x
    return a[0]


@pytest.mark.parametrize(
    ("f", "xs", "expected"),
    [
        (lambda x: x * 2.5 + 1, [F16], "float16"),
        (lambda x: x + 1, [U8], "uint8"),
        (lambda x, n: x + n, [U8, 1], "uint8"),
        (lambda x, a: x * a, [F32, 0.1], "float32"),
        (lambda x, a: x * a, [F32, np.float64(0.1)], "float64"),
        (lambda x, n: (x * n, n / n, n * 0.5, math.sqrt(n), gd.exp(n)), [F32, I64], "float32 " * 5),
        (lambda n: (n / n, float(n), gd.float32(n) * n), [I32], "float64 float64 float32"),
        (lambda x, y: (float(x), x * 2, x + y), [F16, F32], "float32 float16 float32"),
        (lambda x: (math.floor(x), round(x), gd.floor(x)), [F32], "int64 int64 float32"),
        (lambda x: (x if x else 0, x if x else -1, x > 0), [U8], "uint8 int64 bool"),
        (annotated, [I32, F16], "float16 float64"),
        (summed, [I32], "int32"),
        (summed, [F16], "float16"),
        (counted, [U8], "int64"),
        (power, [F32, I64], "float32"),
        (power, [I32, 3], "int32"),
        (narrow_list, [F64], "float16"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*starts from a Python int")
def test_types(f, xs, expected):
    found = gd.map(f, *xs)
    assert [str(x.dtype) for x in (found if type(found) is tuple else [found])] == expected.split()


def test_a_weak_value_is_not_cut_short():
    def exact(x, a: gd.float64):
        return a

    assert computed(counted, U8) == [1, 300]
    assert computed(exact, F32, 0.1) == [0.1, 0.1]
    assert computed(lambda x, n: n / 200_000, F16, [100_000]) == [0.5, 0.5]
    assert computed(lambda x, n: x < n, U8, 256) == [True, True]


def test_edges_of_mixed_types():
    def f(u, n, flag):
        orders = u < n, u == n, u < -1, u < 2.5, u == 2**63 + 5, n < math.nan, n != math.nan
        return *orders, u >> n, flag + flag, flag**2, n**-1, 2**-1, math.cbrt(-27 * n**3)

    xs = np.uint64([1, 2**63 + 5]), I64, np.array([True, False])
    found = value(gd.run(gd.download(gd.map(f, *xs)), "cpu"))
    rows = map(f, *(each.tolist() for each in xs))
    for column, expected in zip(found, zip(*rows, strict=True), strict=True):
        assert column.tolist() == pytest.approx(list(expected), rel=1e-15)


def test_types_settle_through_recursion_and_tuples():
    def pair(n):
        if n == 0:
            return 0, 0.5
        a, b = pair(n - 1)
        return b, a + b

    def total(n, so_far=0):
        return so_far if n == 0 else total(n - 1, so_far + n / 2)

    found = value(gd.run(gd.download(gd.map(pair, [7])), "cpu"))
    assert tuple(each.item() for each in found) == pair(7)
    assert computed(total, [1000]) == [250250]
    assert not program(total, I64).recursions


def test_the_counter_of_a_device_loop_is_an_int():
    def work(x):
        def step(i, x):
            return gd.map(lambda a, k: a + k + i, x, i)

        return gd.fori_loop(0, 3, step, x)

    for x in (F32, I64):
        found = value(gd.jit(work, on="cpu")(x))
        assert (found.dtype, found.tolist()) == (x.dtype, [7, 8])


def test_mandelbrot_in_float32_is_tight_and_has_no_float64():
    found = program(constructs.escape_time, F32, 0.5, 200)
    assert len(found.functions) == 1
    assert "float64" not in str(found)
    (loop,) = (each for each in found.statements() if isinstance(each, s.Loop))
    assert len(loop.body) <= 14
    assert program(constructs.escape_time, F32, -0.25, 10**12) is found


def test_simple_work_needs_no_branch_or_division():
    assert kinds(lambda x: x**2, F32) == ["multiply", "Return"]
    assert "If" not in kinds(lambda x: x if 0 < x < 2 or x == 5 else -x, F32)
    collatz = kinds(constructs.collatz, I64, I64)
    assert collatz.count("If") == 1
    assert not {"floor_divide", "remainder"} & set(collatz)


def test_an_index_that_is_known_to_be_in_range_is_not_checked():
    def f(t):
        a = [0.0] * 4
        for i in range(len(t)):
            for j in range(4):
                a[j] = a[j] + t[i]
        return a[-1]

    assert not program(f, F32).reasons
    assert computed(f, F32) == 3


def test_only_calls_that_need_a_stack_have_one():
    assert not program(constructs.tail_calls, I64, I64).recursions
    assert program(power, F32, I64).recursions


def test_captured_values_are_never_stale(monkeypatch):
    settings, table = types.SimpleNamespace(shift=0), np.array([0, 0, 0])

    @gd.kernel
    def inner(x, by=0):
        return x + by

    def f(x):
        return inner(x) * SCALE + settings.shift + table[x] + pair[1]

    pair = (0, 0)
    first = program(f, I64)
    assert computed(f, I64) == [2, 4]
    monkeypatch.setattr(sys.modules[__name__], "SCALE", 3)
    assert computed(f, I64) == [3, 6]
    monkeypatch.undo()
    assert program(f, I64) is first
    built = gd.map(f, I64)
    table[1] = 10
    assert value(gd.run(gd.download(built), "cpu")).tolist() == [2, 4]
    assert computed(f, I64) == [12, 4]
    assert program(f, I64) is first
    settings.shift = 100
    assert computed(f, I64) == [112, 104]
    pair = (0, 0.5)
    assert computed(f, I64) == [112.5, 104.5]
    inner.__defaults__ = (1,)
    assert computed(f, I64) == [114.5, 106.5]
    inner = gd.kernel(lambda x: -x)
    assert computed(f, I64) == [108.5, 96.5]


def test_captures_are_told_apart_by_their_bits():
    def giving(constant):
        return lambda: constant

    for constant in (0.0, -0.0, 0, False, 1, True, 1.0, np.float32(1), np.int8(1), math.nan):
        found = value(gd.run(gd.download(gd.map(giving(constant))), "cpu"))
        expected = np.asarray(constant)
        assert (found.dtype, found.tobytes()) == (expected.dtype, expected.tobytes())
    assert program(giving(math.nan)) is program(giving(float("nan")))


def test_captures_that_were_one_object_may_become_two():
    def reading(a, b):
        return lambda i: a[i] - b[i]

    assert computed(reading(I64, I64), [0]) == [0]
    assert computed(reading(I64, I64 * 3), [0]) == [-2]


@gd.extern
def fdim(x: float, y: float) -> float:
    return max(x - y, 0.0) if type(x) is float else math.nan


def test_an_extern_has_exact_types_and_pickles():
    found = program(fdim, F32, 1)
    assert [each.dtype for each in found.functions[0].parameters] == [np.float64] * 2
    assert pickle.loads(pickle.dumps(found)) == found
    assert computed(fdim, F32, 1.5) == [0, 0.5]
    assert fdim(3.0, 1.0) == 2


def test_debug_print_spaces_as_print_does(capsys):
    def f(n):
        gd.debug_print("100%d", n, f"twice {n} is {2 * n}", (n, 0.5), f"{n=}")
        gd.debug_print()
        return n

    f(3)
    plain = capsys.readouterr().out
    assert plain == "100%d 3 twice 3 is 6 (3, 0.5) n=3\n\n"
    computed(f, [3])
    assert not capsys.readouterr().out
    computed(f, [3], on=CPU(debug=True))
    assert capsys.readouterr().out == plain
