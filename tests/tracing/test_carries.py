"""What loops and branches make of their trees, and what they refuse."""

from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest

import gpudsl as gd
from gpudsl import InvalidArgument, InvalidShape
from gpudsl.testing.conformance.definitions import assert_same
from gpudsl.testing.conformance.subject import value

x = gd.asarray(np.float32([1, 2, 3]))
half, octets, words = (x.astype(dtype) for dtype in (gd.float16, gd.uint8, gd.uint64))
yes = x[0] > 0
Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True)
class State:
    weights: object
    name: object = None


def computed(tree):
    return value(gd.run(gd.download(tree), "cpu"))


def thrice(body, init):
    return gd.fori_loop(0, 3, body, init)


@pytest.mark.parametrize(
    ("body", "init", "expected"),
    [
        (lambda i, s: s + x[i], 0, np.float32(6)),
        (lambda i, s: s + half[i], 0.5, np.float16(6.5)),
        (lambda i, s: s * 10 + octets[i], 1, np.uint8(1123 % 256)),
        (lambda i, s: s + words[i], 2**62, np.uint64(2**62 + 6)),
        (lambda i, s: s * 1000 + octets[i].astype(gd.int64), 0, np.int64(1002003)),
        (lambda i, s: s + octets[i].astype(gd.int64), 0, np.int64(6)),
        (lambda i, s: s + x[i].astype(gd.float64), 0.0, np.float64(6)),
        (lambda i, s: s + (x[i] > 1), 0, np.int64(2)),
        (lambda i, s: gd.maximum(s, x[i]), -np.inf, np.float32(3)),
        (lambda i, s: gd.where(x[i] > 1, s, x[i]), 7, np.float32(1)),
        (lambda i, s: gd.cond(x[i] > 1, lambda: s + x[i], lambda: s), 0, np.float32(5)),
        (lambda i, s: gd.cond(x[i] > 2, lambda: s, lambda: octets[i]), 0, np.uint8(2)),
        (lambda i, s: thrice(lambda j, t: t + half[j], s), 0, np.float16(18)),
        (lambda i, s: gd.sum(x * s), 1, np.float32(216)),
        (lambda i, s: s + x[i].astype(gd.float64), 0, np.float64(6)),
        (lambda i, s: s + x[i].astype(gd.int64), 0, np.int64(6)),
        (lambda i, s: half[i], 0, np.float16(3)),
        (lambda i, s: s + i, 0, np.int64(3)),
        (lambda i, s: s / 2, 8, np.float64(1)),
        (lambda i, s: s / (s + s), 8, np.float64(0.5)),
        (lambda i, s: s + 0.1, 0.0, np.float64(0.1 + 0.1 + 0.1)),
        (lambda i, s: gd.where(x[i] > 1, s + 0.5, 0.0), 0.0, np.float32(1)),
        (lambda i, s: ~s, True, np.False_),
        (lambda i, s: 2, half[0], np.float16(2)),
    ],
)
@pytest.mark.filterwarnings("ignore:.*starts from a Python int")
def test_a_python_number_takes_the_dtype_that_the_body_gives_it(body, init, expected):
    assert_same(computed(thrice(body, init)), expected)


@pytest.mark.filterwarnings("ignore:.*starts from a Python int")
def test_a_dtype_passes_from_one_number_to_the_next():
    got = computed(thrice(lambda i, s: (s[1], s[2], s[0] + s[2] + half[i]), (0, 0, 0)))
    assert_same(np.array(got), np.float16([1, 3, 6]))


def test_a_float_that_stays_weak():
    time, v = computed(thrice(lambda _, s: (s[0] + 0.1, s[1] * s[0]), (0.0, x.astype(gd.float64))))
    assert_same(time, np.float64(0.1 + 0.1 + 0.1))
    time, v = computed(thrice(lambda _, s: (s[0] + 0.1, s[1] + s[0]), (0.0, half)))
    assert (time.dtype, v.dtype) == (np.float64, np.float16)  # Time is never kept in a half.
    rate, _ = thrice(lambda _, s: (s[0], s[1] * s[0]), (0.1, x))
    assert (rate.dtype, (rate * half).dtype) == (np.float64, np.float16)


def test_a_python_number_takes_the_dtype_of_the_other_branch():
    got = gd.cond(yes, lambda: (1, half[1], 1, 1, True), lambda: (half[0], 0.5, 2, 0.5, yes))
    expected = np.float16(1), np.float16(2), np.int64(1), np.float64(1), np.True_
    for each, wanted in zip(computed(got), expected, strict=True):
        assert_same(each, wanted)
    assert (got[3] * half).dtype == np.float16


def test_floats_are_picked_outside_a_branch_only_where_that_cannot_fail():
    def fails():
        return gd.cond(x[gd.asarray(9)] > 0, lambda: 1.0, lambda: 2.0)

    assert computed(gd.cond(yes, lambda: 3.0, fails)) == 3


def test_trees_of_every_kind():
    def body(_, s):
        pair = s["b"].weights
        return {"b": State(Pair(pair.right, pair.left + 1), "net"), "a": [s["a"][0] * 2, None]}

    init = {"a": [np.int8([1, 2]), None], "b": State(Pair(x, -x), "net")}
    got = computed(thrice(body, init))
    assert (list(got), got["a"][1], got["b"].name) == (["a", "b"], None, "net")
    assert_same(got["a"][0], np.int8([8, 16]))
    assert_same(np.array(got["b"].weights), np.float32([[0, -1, -2], [3, 4, 5]]))
    picked = gd.cond(False, lambda: {"a": x, "b": -x}, lambda: {"b": x + 1, "a": x * 2})
    assert_same(computed(picked)["a"], np.float32([2, 4, 6]))


@pytest.mark.parametrize("empty", [(), [], {}, None, State(())])
def test_empty_trees(empty):
    assert thrice(lambda _, s: s, empty) == empty
    assert gd.while_loop(lambda _: ~yes, lambda s: s, empty) == empty
    assert gd.cond(yes, lambda s: s, lambda s: s, empty) == empty


def test_how_often_each_function_is_traced():
    calls = []

    def noted(name, f):
        return lambda *args: calls.append(name) or f(*args)

    gd.while_loop(noted("cond", lambda v: v[0] < 9), noted("body", lambda v: v + 1), x)
    gd.while_loop(noted("cond", lambda n: n < 9), noted("body", lambda n: n + 1), 0)
    gd.cond(True, noted("true", lambda: x), noted("false", lambda: -x))
    assert calls == ["body", "cond", "cond"] * 2 + ["true", "false"]


def test_what_a_body_leaves_unchanged_is_not_carried():
    def peak(loop):
        spec = gd.Spec(1000, gd.float32)
        return value(gd.explain(loop, spec, on="cpu")).peak_bytes

    carried = peak(lambda v: thrice(lambda i, s: (s[0] + s[1][i], s[1]), (v[0], v))[0])
    assert carried == peak(lambda v: thrice(lambda i, total: total + v[i], v[0])) < 5000


def test_the_counter_has_the_dtype_of_the_bounds():
    def last(lower, upper):
        return computed(gd.fori_loop(lower, upper, lambda i, _: i, 0))

    assert_same(last(0, octets[2]), np.uint8(2))
    assert_same(last(octets[2], 256), np.int64(255))
    assert_same(last(np.int8(-5), octets[0]), np.int16(0))
    assert_same(last(2**63 - 3, 2**63 - 1), np.int64(2**63 - 2))


def test_a_scan_types_its_carry_as_other_loops_do_and_stacks_in_that_type():
    total, sums = computed(gd.scan_loop(lambda s, x: (s + x, s), 0.0, half))
    assert_same(total, np.float16(6))
    assert_same(sums, np.float16([0, 1, 3]))
    time, scaled = computed(gd.scan_loop(lambda t, x: (t + 0.5, t * x), 0.0, x))
    assert_same(time, np.float32(1.5))
    assert_same(scaled, np.float32([0, 1, 3]))
    ys = computed(gd.scan_loop(lambda c, _: (c, State(0.1, "kept")), None, length=2)[1])
    assert (ys.weights.tolist(), ys.name) == ([0.1, 0.1], "kept")


def test_known_trips_count_in_the_flops():
    def flops(lower, upper):
        plan = gd.explain(lambda v: gd.fori_loop(lower, upper, lambda _, s: s + 1, v), x, on="cpu")
        return value(plan).flops

    assert flops(np.int8(-100), np.int8(100)) == flops(0, 200) > 200 * 3 > flops(5, 0)


def test_a_jit_function_can_be_a_body_and_operands_become_tensors():
    double = gd.jit(lambda v: v.astype(gd.int32) * 2)
    assert_same(computed(gd.cond(yes, double, double, np.int8([1, 2]))), np.int32([2, 4]))
    assert computed(gd.cond(yes, lambda a: a, lambda a: 1 / a, 0.0)) == 0


def keep(_, s):
    return s


def pair(carry, given):
    return carry, given


def halved(carry, _):
    return half, None


REFUSED = [
    (
        lambda: thrice(lambda i, s: s * gd.argmax(s), x),
        InvalidArgument,
        "has float32 but .* has float64",
    ),
    (
        lambda: thrice(lambda i, s: gd.argmax(x), 0.5),
        InvalidArgument,
        "a Python float but .* int64",
    ),
    (lambda: thrice(lambda i, s: 0.5, octets[0]), InvalidArgument, "uint8 but .* a Python float"),
    (lambda: thrice(lambda i, s: 300, octets[0]), InvalidArgument, "300 does not fit uint8"),
    (lambda: thrice(lambda i, s: s + 1, False), InvalidArgument, "bool but .* int64"),
    (lambda: thrice(lambda i, s: s + x, 0.0), InvalidShape, r"shape \(\) but .* shape \(3,\)"),
    (lambda: thrice(lambda i, s: {"a": [x[1:]]}, {"a": [x]}), InvalidShape, r"at \['a'\]\[0\], "),
    (lambda: thrice(lambda i, s: State(half), State(x)), InvalidArgument, r"at \.weights, "),
    (lambda: thrice(lambda i, s: Pair(x, half), Pair(x, x)), InvalidArgument, r"at \.right, "),
    (lambda: thrice(lambda i, s: list(s), (x, x)), InvalidArgument, "tuple of 2 but .* list of 2"),
    (lambda: thrice(lambda i, s: s[:1], (x, x)), InvalidArgument, "tuple of 2 but .* tuple of 1"),
    (lambda: thrice(lambda i, s: {"b": x}, {"a": x}), InvalidArgument, r"\['a'\], .* nothing"),
    (lambda: thrice(lambda i, s: None, x), InvalidArgument, "a tensor but .* None"),
    (lambda: thrice(lambda i, s: (x, "b"), (x, "a")), InvalidArgument, r"\[1\], .*'a' but .*'b'"),
    (lambda: thrice(lambda i, s: [gd.pure(s)], [x]), InvalidArgument, r"at \[0\], is a program"),
    (lambda: thrice(keep, {"a": object()}), InvalidArgument, r"\['a'\], is a object"),
    (lambda: thrice(x, keep), InvalidArgument, "takes functions"),
    (lambda: thrice(lambda i, s: s if i else -s, x), InvalidArgument, "`if`"),
    (lambda: thrice(lambda i, s: s[i : i + 1], x), InvalidArgument, "gd.dynamic_slice"),
    (lambda: thrice(lambda i, s: gd.jit(abs, "cpu")(s), x), InvalidArgument, "Success"),
    (
        lambda: gd.fori_loop(0, octets, keep, x),
        InvalidShape,
        r"bound must have shape \(\), not \(3",
    ),
    (lambda: gd.fori_loop(0, 2.5, keep, x), InvalidArgument, "a Python int and a Python float"),
    (lambda: gd.fori_loop(0, yes, keep, x), InvalidArgument, "bool"),
    (lambda: gd.fori_loop(np.int64(0), words[0], keep, x), InvalidArgument, "int64 and uint64"),
    (lambda: gd.fori_loop(0, 2**63, keep, x), InvalidArgument, "does not fit int64"),
    (lambda: gd.fori_loop(None, 3, keep, x), InvalidArgument, "not None"),
    (lambda: gd.fori_loop(0, 3, keep, x, step=0), InvalidArgument, "step must not be 0"),
    (lambda: gd.fori_loop(0, 3, keep, x, step=True), InvalidArgument, "integer, not True"),
    (lambda: gd.fori_loop(0, 3, keep, x, step=1.0), InvalidArgument, "integer, not 1.0"),
    (lambda: gd.fori_loop(0, 3, keep, x, step=octets[0]), InvalidArgument, "int, not a tensor"),
    (lambda: gd.fori_loop(words[0], -2, keep, x, step=-1), InvalidArgument, "not fit uint64"),
    (lambda: gd.scan_loop(pair, 0), InvalidArgument, "give the number of passes as length="),
    (lambda: gd.scan_loop(pair, 0, x, length=2), InvalidShape, r"is 2, but xs has shape \(3,"),
    (lambda: gd.scan_loop(pair, 0, (x, x[1:])), InvalidShape, r"\(3,\), but xs\[1\] has shape"),
    (lambda: gd.scan_loop(pair, 0, [1, 2]), InvalidShape, r"xs\[0\] has no axis.*gd.asarray"),
    (lambda: gd.scan_loop(pair, 0, {"a": object()}), InvalidArgument, r"\['a'\], is a object"),
    (lambda: gd.scan_loop(pair, 0, length=-1), InvalidShape, "negative length"),
    (lambda: gd.scan_loop(pair, 0, length=True), InvalidArgument, "integer, not True"),
    (lambda: gd.scan_loop(pair, 0, length=octets[0]), InvalidArgument, "tensor.*use fori_loop"),
    (lambda: gd.scan_loop(pair, 0, length=2**64), InvalidShape, "overflows 64 bits"),
    (lambda: gd.scan_loop(pair, 0, x, reverse=yes), InvalidArgument, "True or False"),
    (lambda: gd.scan_loop(x, 0, x), InvalidArgument, "takes functions"),
    (lambda: gd.scan_loop(keep, 0, x), InvalidArgument, "a pair, not a Tensor"),
    (lambda: gd.scan_loop(keep, 0, (x, x, x)), InvalidArgument, "a pair, not a tuple of 3"),
    (lambda: gd.scan_loop(lambda c, _: (c, gd.pure(c)), 0, x), InvalidArgument, "y .* a program"),
    (lambda: gd.scan_loop(halved, x, x), InvalidArgument, "float32 but .* float16"),
    (lambda: gd.scan_loop(halved, x, length=0), InvalidArgument, "float32 but .* float16"),
    (lambda: gd.scan_loop(halved, half[0], x), InvalidShape, r"shape \(\) but .* shape \(3,"),
    (lambda: gd.while_loop(lambda s: s > 0, abs, x), InvalidShape, r"cond must .* not \(3,\)"),
    (lambda: gd.while_loop(lambda s: None, abs, x), InvalidArgument, "not None"),
    (lambda: gd.while_loop(lambda s: gd.pure(yes), abs, x), InvalidArgument, "program"),
    (lambda: gd.cond(x[:1] > 0, abs, abs, x), InvalidShape, r"predicate .* not \(1,\)"),
    (lambda: gd.cond(yes, lambda: x, lambda: half), InvalidArgument, "float32 but .* float16"),
    (lambda: gd.cond(yes, lambda: octets[0], lambda: 0.5), InvalidArgument, "uint8 but .* float"),
    (lambda: gd.cond(yes, lambda: [x], lambda: [x[0]]), InvalidShape, r"\[0\], .*\(3,\) but"),
    (lambda: gd.cond(yes, lambda: x, lambda: (x,)), InvalidArgument, "a tensor but .* tuple of 1"),
    (lambda: gd.cond(yes, lambda: x, lambda: gd.download(x)), InvalidArgument, "if_false is a pro"),
]


@pytest.mark.parametrize(("build", "kind", "words"), REFUSED)
def test_bad_control_flow_fails_on_the_line_that_builds_it(build, kind, words):
    with pytest.raises(kind, match=words) as caught:
        build()
    lines = (f.__code__.co_firstlineno + by for f, by in ((build, 0), (thrice, 1)))
    assert caught.value.where in [f"{__file__}:{line}" for line in lines]


@pytest.mark.parametrize(
    ("which", "name"), [(0, "counter, int64[]"), (1, "carry['v'], float32[3]")]
)
def test_a_tensor_that_escapes_from_a_body_is_named(which, name):
    def leak(v):
        seen = []
        thrice(lambda i, s: seen.extend([i, s["v"]]) or s, {"v": v})
        return seen[which] + 1

    loop = f"{__file__}:{thrice.__code__.co_firstlineno + 1}"
    for outcome in gd.jit(leak, on="cpu")(x), gd.run(gd.download(leak(x)), "cpu"):
        error = outcome.failure()
        assert isinstance(error, InvalidArgument)
        assert f"{name}, of the fori_loop at {loop} is used outside" in error.message
        assert error.where.startswith(__file__)


def test_the_counter_widens_no_float_and_never_wraps():
    def body(i, carry):
        x, hits = carry
        return gd.where(i > 1, x * (i % 2 + 1) + i, gd.clip(x, i, None)), hits + (small < i)

    small, x = gd.asarray(np.int8(100)), np.float16([0, 1])
    got, hits = gd.jit(lambda x: gd.fori_loop(0, 300, body, (x, 0)), on="cpu")(x * 0).unwrap()
    assert (got.dtype, hits) == (np.float16, 199)


def narrowed_on_the_way(i, carry):
    n, last = carry
    return n + 1, gd.cond(i > 280, lambda: n, lambda: last)


@pytest.mark.parametrize(
    "f",
    [
        lambda byte: gd.fori_loop(0, 300, lambda i, n: i, byte),
        lambda byte: gd.fori_loop(0, 300, lambda i, n: gd.cond(i > 9, lambda: i, lambda: n), byte),
        lambda byte: gd.fori_loop(0, 300, narrowed_on_the_way, (0, byte)),
        lambda byte: gd.fori_loop(0, 2, lambda i, n: gd.cond(i > 0, lambda: 300, lambda: 1), byte),
        lambda byte: gd.cond(byte > 0, lambda: thrice(lambda i, n: n + 200, 0), lambda: byte),
    ],
)
def test_an_int_that_is_only_known_at_run_time_never_narrows_unasked(f):
    with pytest.raises(InvalidArgument, match="use astype"):
        f(gd.asarray(np.uint8(1)))


def test_ints_from_a_branch_stay_weak():
    sign = gd.cond(x[0] > 0, lambda: 1, lambda: -1)
    count = thrice(lambda i, n: gd.cond(x[i] > 1, lambda: n + 1, lambda: n), 0)
    assert (x * sign / count).dtype == x.dtype
