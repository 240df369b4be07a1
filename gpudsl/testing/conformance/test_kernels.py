"""Each construct of a kernel, against plain Python. `cpu` is one of the interpreters held to it."""

import math

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.graph.scalar_ir import MAX_DEPTH
from gpudsl.kernels.values import leaves
from gpudsl.testing.conformance import constructs
from gpudsl.testing.conformance.definitions import assert_same
from gpudsl.testing.conformance.subject import value

HAVE_CALLS = ("cpu", "llvm", "cuda", "cuda-sim")
LACK_CALLS = ("jax", "metal", "metal-sim", "opencl")
INTS = np.arange(-7, 9)
FLOATS = np.float32([-3, -2.5, -1.25, -0.5, 0, 0.25, 0.5, 1, 1.5, 2.5, 3.75])
MIN, MAX = -(2**63), 2**63 - 1


def tables(subject, functions, xs):
    """For each result of each function: its name, what the interpreter gives, and Python's."""
    found = subject(lambda x: [gd.map(f, x[:, None], x) for f in functions], xs)
    for f, results in zip(functions, found, strict=True):
        rows = [list(leaves(f(a, b))) for a in xs.tolist() for b in xs.tolist()]
        for k, pair in enumerate(zip(leaves(results), zip(*rows, strict=True), strict=True)):
            yield f"result {k} of {f.__name__}", pair[0].ravel(), np.array(pair[1])


def has_calls(subject, f, *args):
    """A third party's interpreter may refuse recursion and C functions, or else must run them."""
    if subject.target in (*HAVE_CALLS, *LACK_CALLS):
        return subject.target in HAVE_CALLS
    outcome = gd.jit(f, on=subject.target)(*args)
    return not (isinstance(outcome, gd.GPUFailed) and isinstance(outcome.failure(), gd.Unsupported))


def line(f, offset):
    return f"{__file__}:{f.__code__.co_firstlineno + offset}"


def test_integer_constructs(call):
    for name, found, expected in tables(call, constructs.OF_INTS, INTS):
        assert_same(found, expected, name)


def test_float_constructs_in_float32(subject):
    for name, found, expected in tables(subject, constructs.OF_FLOATS, FLOATS):
        if expected.dtype.kind == "f":
            assert found.dtype == np.float32, name
            np.testing.assert_allclose(found, expected, rtol=2e-6, atol=0, err_msg=name)
        else:
            assert_same(found, expected, name)


def test_float_is_float64_where_no_tensor_says_otherwise(subject):
    subject.assert_float64(lambda x: gd.map(lambda i: i / 4 + 2**-40, x), [INTS], INTS / 4 + 2**-40)


def test_where_python_raises_or_grows(subject):
    def ints(a, b):
        return a + b, a * b, a // b, a % b, a << b, a >> b, abs(a), 2**b

    def floats(x):
        return 1 / x, math.sqrt(x), math.log(x), int(x * 1e30), math.floor(x / x), x**0.5

    a, b = np.array([MAX, MIN, 5, -5]), np.array([1, -1, 0, 64])
    whole, real = subject(
        lambda a, b, x: (gd.map(ints, a, b), gd.map(floats, x)), a, b, np.float32([0, -1])
    )
    assert [each.tolist() for each in whole] == [
        [MIN, MAX, 5, 59],
        [MAX, MIN, 0, -320],
        [MAX, MIN, 0, -1],
        [0, 0, 0, 59],
        [-2, 0, 5, 0],
        [MAX >> 1, -1, 5, -1],
        [MAX, MIN, 5, 5],
        [2, 0, 1, 0],
    ]
    inf, nan = math.inf, math.nan
    np.testing.assert_array_equal(
        real, [[inf, -1], [0, nan], [-inf, nan], [0, MIN], [0, 1], [0, nan]]
    )


def test_exact_types_wrap_and_round_as_numpy_does(subject):
    def mixed(byte, word, half):
        h: gd.uint64 = 0xCBF29CE484222325
        for shift in range(0, 32, 8):
            h = (h ^ gd.uint64(word >> shift & 255)) * 0x100000001B3
        return byte * 3 + 200, -byte, byte < 300, h, h > word, half * half, gd.int8(word)

    xs = np.uint8([0, 7, 255]), np.int32([-1, 77, 2**31 - 1]), np.float16([0.1, 3, 200])
    found = subject(lambda *xs: gd.map(mixed, *xs), *xs)
    hashes = []
    for word in xs[1].tolist():
        h = 0xCBF29CE484222325
        for shift in range(0, 32, 8):
            h = (h ^ (word >> shift & 255)) * 0x100000001B3 % 2**64
        hashes.append(h)
    byte, word, half = xs
    yes = np.ones(3, bool)
    expected = byte * 3 + 200, -byte, yes, np.uint64(hashes), yes, half * half, word.astype(np.int8)
    for pair in zip(found, expected, strict=True):
        assert_same(*pair)


@gd.kernel
def halved(k: float) -> float:
    return k / 2


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_float_arithmetic_on_integers_is_never_done_in_a_half_type(subject, dtype):
    def positions(i, x, scale):
        total, cells = 0.0, [0.0]
        for k in range(3):
            total += (i + k) / 2
        cells[0] = i * 0.25
        named: float = i
        floats = total, cells[0], named, halved(i), float(i) / 4, i * scale, math.sqrt(i) + 0.5
        whole = [0] * 7
        for k in range(7):
            whole[k] = int(floats[k])
        return *whole, math.ceil(i / 4 + 1), int(max(i / 2, 3)), x * 4096 < i / 2 + 1536

    def scaled(i, x):
        return x * i, x * (i / 2), gd.multiply(x, i)

    i, x = np.int64([4098, 5121, 70001, 1_000_003]), np.ones(4, dtype)
    small = np.array([2**-5] * 3 + [2**-10], dtype)
    found, products = subject(
        lambda i, x, small: (gd.map(positions, i, x, 0.75), gd.map(scaled, i, small)), i, x, small
    )
    rows = [positions(k, 1.0, 0.75) for k in i.tolist()]
    assert [column.tolist() for column in found] == list(map(list, zip(*rows, strict=True)))
    for product, divisor in zip(products, (1, 2, 1), strict=True):
        assert_same(product, (small * i / divisor).astype(dtype))


def test_a_quotient_of_integers_rounds_to_an_integer_exactly(subject):
    def roundings(i, n, x):
        quotients = int(i / n), math.floor(i / n), math.ceil(i / n), round(i / n)
        return *quotients, int(i / 2), math.floor(i * 0.5), math.trunc(-0.25 * i), round(i / 4.0)

    i = np.int64([0, 1, -1, 5, -5, 6, -6, 7, 2**24 + 3, -(2**24) - 3, 2**40 + 6])
    n, x = np.int32([1, 2, -2, 3, -3, 4, -4]), np.float32(0)
    found, by_zero = subject(
        lambda i, n, x: (gd.map(roundings, i[:, None], n, x), gd.map(roundings, i, n[0] - 1, x)[0]),
        *(i, n, x),
    )
    expected = [[list(roundings(a, b, 0)) for b in n.tolist()] for a in i.tolist()]
    assert np.stack(found, axis=-1).tolist() == expected
    assert by_zero[:3].tolist() == [0, MAX, MIN]


def test_our_elementwise_functions(subject):
    def f(x, n):
        picks = gd.where(n, x, 2), gd.clip(x, -1, max=1), gd.clip(n, None, 2), gd.minimum(x, 0)
        return *picks, gd.floor(x), gd.sign(n), gd.square(x), gd.logical_xor(x, n), gd.less(n, 1)

    n = np.arange(-5, 6, dtype=np.int32)
    inside, outside = subject(lambda *xs: (gd.map(f, *xs), f(*xs)), FLOATS, n)
    for pair in zip(inside, outside, strict=True):
        assert_same(*pair)


def test_tensors_that_are_passed_whole_or_captured(subject):
    @gd.kernel
    def row_sum(m, i):
        total = 0.0
        for j in range(m.shape[1]):
            total += m[i, j]
        return total

    def f(i, m, v: gd.Tensor1[gd.float32], scale):
        total = 0
        for each in v:
            total += each
        return (row_sum(m, i) + v[i] + total) * scale

    def work(i, m, v, scale):
        doubled = v * 2
        captured = gd.map(lambda k: doubled[int(k)] * scale, i.astype(gd.float32))
        return gd.map(f, i, m.T, v, scale), captured

    i, m, v = np.int8([[0, -1], [2, -3]]), np.arange(12, dtype="f").reshape(4, 3), FLOATS[:3]
    passed, captured = subject(work, i, m, v, 0.5)
    assert_same(passed, (m.sum(0)[i] + v[i] + v.sum()) * 0.5)
    assert_same(captured, v[i])


def test_failures_name_their_line_and_the_first_element_wins(subject):
    def f(n, t):
        assert n != 100, "one hundred"
        if n > 50:
            return [1, 2, 3][n - 60]
        for i in range(0, 1, n - 20):
            n += i
        return t[n, 1]

    jitted, t = gd.jit(lambda n, t: gd.map(f, n, t), on=subject.target), np.ones((3, 2), int)
    for given, error, offset in [
        ([0, 100, 5], gd.KernelFailed("assertion failed: one hundred"), 1),
        ([0, -4, 100], gd.InvalidArgument("index -4 is out of range for axis 0 of length 3"), 6),
        ([57, 63, 3], gd.InvalidArgument("index 3 is out of range for axis 0 of length 3"), 3),
        ([20, 0, 0], gd.KernelFailed("the step of a range is zero"), 4),
    ]:
        found = jitted(np.array(given), t).failure()
        assert (found, found.where) == (error, line(f, offset))
    assert value(jitted(np.array([-3, 2, 62]), t)).tolist() == [1, 1, 3]


def test_general_recursion_runs_to_a_stated_depth(subject):
    @gd.kernel
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    @gd.kernel
    def depth(n: int) -> int:
        return 0 if n == 0 else 1 + depth(n - 1)

    def both(a, b):
        return gd.map(fibonacci, a), gd.map(depth, b)

    small, deep = np.arange(12), np.array([0, MAX_DEPTH])
    expected = [[fibonacci(n) for n in range(12)], deep.tolist()]
    if not has_calls(subject, both, small, deep):
        with pytest.raises(gd.Unsupported):
            subject(both, small, deep)
        found = value(gd.jit(both, on=[subject.target, "cpu"])(small, deep))
        assert [each.tolist() for each in found] == expected
        return
    assert [each.tolist() for each in subject(both, small, deep)] == expected
    with pytest.raises(gd.KernelFailed, match=f"depth is over {MAX_DEPTH} calls") as caught:
        subject(both, small, deep + 1)
    assert caught.value.where == line(depth, 2)


def test_extern(subject):
    @gd.extern(symbol="ldexpf")
    def scaled(x: gd.float32, by: gd.int32 = 1) -> gd.float32:
        return math.ldexp(x, int(by))

    def work(x):
        return gd.map(scaled, x, 3), gd.map(lambda x: scaled(x) + scaled(by=2, x=1), x)

    if not has_calls(subject, work, FLOATS):
        with pytest.raises(gd.Unsupported):
            subject(work, FLOATS)
        return
    direct, called = subject(work, FLOATS)
    assert_same(direct, FLOATS * 8)
    assert_same(called, FLOATS * 2 + 4)


@gd.kernel
def halvings(n):
    """It never ends for 0."""
    count = 0
    while n % 2 == 0:
        n, count = n // 2, count + 1
    return count


@gd.kernel
def positive(n):
    assert n > 0
    return n


def test_no_loop_runs_on_what_a_failure_has_left(subject):
    def f(n, table, at):
        return gd.map(halvings, gd.map(positive, n)), gd.map(halvings, table[at])

    n, table, at = np.int64([6, 8]), np.int64([4, 7, 0]), np.int64([0, 1])
    np.testing.assert_array_equal(subject(f, n, table, at), [[1, 3], [2, 0]])
    with pytest.raises(gd.KernelFailed, match="assert"):
        subject(f, n - 7, table, at)
    with pytest.raises(gd.InvalidArgument, match="index 5"):
        subject(f, n, table, at * 5)


def test_captured_tensors_decide_float_and_rounding_gives_int64(subject):
    def f(x, scale, byte):
        ramp = gd.generate(3, lambda i: x[i] * scale + 0.5 * i)
        return ramp, gd.map(lambda v: math.floor(v) - 5 + round(v) * 300, byte)

    ramp, wide = subject(f, np.float32([1, 2, 3]), 0.25, np.uint8([1]))
    assert_same(ramp, np.float32([0.25, 1, 1.75]))
    assert_same(wide, np.int64([296]))
