"""`check_grads` catches wrong derivatives, raises no false alarm, and says what it cannot tell."""

import math

import numpy as np
import pytest

import gpudsl as gd
from gpudsl import nn
from gpudsl.interpreters.cpu import CPU
from gpudsl.testing import Faulty, Recording, Report, check_grads

FLOATS = ["float16", "bfloat16", "float32", "float64"]


def normal(*shape, dtype="float32", seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(getattr(gd, dtype))


def assert_right(f, *args, on="cpu", order=1):
    report = check_grads(f, *args, on=on, order=order)
    assert report, report
    assert not report.inconclusive, report
    return report


def sine(factor):
    """`sin`, whose derivative is off by `factor`."""
    return gd.custom_vjp(gd.sin, lambda xs, _, g: (g * gd.cos(xs[0]) * factor,))


def model(params, x, labels):
    hidden = nn.layer_norm(nn.gelu(x @ params["w"] + params["b"]))
    scores = nn.log_softmax(nn.relu(hidden) @ params["out"])
    return -scores[np.arange(len(labels)), labels].mean()


def model_arguments(dtype):
    shapes = {"w": (6, 16), "b": (16,), "out": (16, 3)}
    params = {key: normal(*shape, dtype=dtype, seed=1) for key, shape in shapes.items()}
    return params, normal(5, 6, dtype=dtype), np.array([0, 2, 1, 1, 0])


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_model_is_right(dtype):
    assert_right(model, *model_arguments(dtype))


def test_the_report_is_like_that_of_check():
    report = assert_right(nn.softmax, normal(2, 5), on="llvm")
    assert isinstance(report, Report)
    assert (report.verdict, report.target, report.mode, report.index) == (
        "rounding",
        "llvm",
        None,
        None,
    )
    assert repr(report) == "llvm has derivatives that agree with finite differences"


def test_both_modes_run_on_the_target_in_the_dtype_given():
    target = Recording("cpu")
    report = assert_right(gd.sin, normal(3, dtype="float16"), on=target, order=2)
    assert target.count("launch") == 2 + 4
    assert [x.dtype for x in report.actual.unwrap().values()] == [np.float16]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("is_summed", [False, True])
def test_a_rule_that_is_three_per_cent_off_is_caught(dtype, is_summed):
    f = sine(1.03)
    report = check_grads(
        (lambda x: f(x).sum()) if is_summed else f, normal(9, dtype=dtype), on="cpu"
    )
    assert (report.verdict, report.argument) == ("diverged", "args[0]")
    assert report.values[0] / report.values[1] == pytest.approx(1.03, abs=0.003)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_one_wrong_element_among_many_is_named(dtype):
    x = normal(100, 200, dtype=dtype)
    factor = np.ones_like(x)
    factor[71, 13] = 1.03125
    args = 3, {"a": x[0], "b": x}
    report = check_grads(lambda n, p: (sine(factor)(p["b"]) + n * p["a"]).sum(), *args, on="cpu")
    assert not report
    assert (report.mode, report.argument, report.index) == ("reverse", "args[1]['b']", (71, 13))
    slope = math.cos(x[71, 13])
    assert report.values == pytest.approx((1.03125 * slope, slope), rel=1e-4)


def test_a_wrong_report_prints_its_place_and_values():
    def f(x):
        return sine(np.float32([1, 2]))(x).sum()

    *lines, values, note = repr(check_grads(f, np.float32([1, 0]), on="cpu")).splitlines()
    assert lines == [
        "cpu has a derivative that differs from finite differences",
        "  mode       reverse",
        "  of         result",
        "  by         args[0] at [1]",
    ]
    assert values.startswith("  derivative is 2, and by finite differences 1 (allowed: ")
    assert "custom_vjp" in note


WRONG_RULES = {
    "no cotangent": lambda xs, _, g: (gd.ones_like(xs[0]) @ xs[1].T, xs[0].T @ g),
    "transposed": lambda xs, _, g: (g @ xs[1], xs[0].T @ g),
    "swapped": lambda xs, _, g: (xs[0].T @ g, g @ xs[1].T),
    "zero": lambda xs, _, g: (g @ xs[1].T, None),
    "nan": lambda xs, _, g: (g @ xs[1].T * np.nan, xs[0].T @ g),
    "huge": lambda xs, _, g: (g @ xs[1].T * 1e30, xs[0].T @ g),
}


@pytest.mark.parametrize("name", WRONG_RULES)
def test_a_wrong_rule_is_caught(name):
    f = gd.custom_vjp(gd.matmul, WRONG_RULES[name])
    report = check_grads(lambda a, b: f(a, b).sum(), normal(3, 3), normal(3, 3, seed=1), on="cpu")
    assert not report
    assert report.values is not None, report


def test_forward_mode_names_an_output_that_a_sum_would_drown():
    x = normal(4)
    report = check_grads(lambda x: (1e20 * x, {"small": sine(1.03)(x)}), x, on="cpu")
    assert (report.verdict, report.mode) == ("diverged", "forward")
    assert report.output == f"result[1]['small'] at {list(report.index)}"
    assert report.values[1] == pytest.approx(math.cos(x[report.index]), rel=1e-3)


def test_a_rule_that_is_wrong_only_at_second_order():
    cosine = gd.custom_vjp(gd.cos, lambda xs, _, g: (g * gd.sin(xs[0]),))
    f = gd.custom_vjp(gd.sin, lambda xs, _, g: (g * cosine(xs[0]),))
    assert_right(f, normal(3))
    report = check_grads(f, normal(3), on="cpu", order=2)
    assert (report.verdict, report.mode) == ("diverged", "reverse over reverse")


def test_higher_orders():
    assert_right(lambda x, y: gd.tanh(x * y) / y, normal(3), 1.5, order=3)


@pytest.mark.parametrize("scale", [1e-30, 1e-12, 1e-4, 1e4, 1e9, 1e30])
@pytest.mark.parametrize("name", ["log", "normalised", "plus one", "softmax"])
def test_any_scale(name, scale):
    f = {
        "log": lambda x: gd.log(abs(x)),
        "normalised": lambda x: x / abs(x).sum(),
        "plus one": lambda x: (x + 1).sum(),
        "softmax": lambda x: nn.softmax(x / max(scale, 1)),
    }[name]
    x = normal(7) * np.float32(scale)
    assert_right(f, x)
    wrong = gd.custom_vjp(lambda x: x, lambda xs, _, g: (g * 1.03,))
    assert not check_grads(lambda x: f(wrong(x)), x, on="cpu")


@gd.kernel
def newton(a):
    x = a
    while abs(x * x - a) > 1e-4 * a:
        x = (x + a / x) * 0.5
    return x


def recurrent(w, xs):
    def step(h, x):
        return gd.tanh(h @ w * 0.3 + x).astype(gd.float32), h.sum()

    return gd.scan_loop(step, gd.zeros(4, gd.float32), xs)


TABLE = normal(3, 4)
RIGHT = {
    "near a kink": (lambda x: nn.relu(x - 1).sum(), np.float32([1 + 2e-7, 1 - 1e-7, 3, -2])),
    "near zero": (lambda x: abs(x).sum(), np.float32([1e-7, -1e-9, 3, -2])),
    "near a tie": (lambda x: (x.max(), gd.sort(x)), np.float32([1, 1 + 2e-7, 0.5])),
    "near a jump": (lambda x: x * gd.floor(x), np.float32([2 - 2e-7, 2.5])),
    "near an edge": (lambda x: (gd.acos(x), gd.log1p(-x)), np.float32([1 - 1e-7, 0.5])),
    "mixed scales": (lambda x: gd.log(x).sum(), np.float32([1e-25, 1e-8, 1, 2, 3, 1e20])),
    "fast": (gd.sin, np.float32([1e5, 3e7, 1e9])),
    "narrow": (lambda x: x * gd.exp(-((1e8 * x) ** 2)), 0.0),
    "flat": (lambda x: x**3, np.zeros(2, np.float32)),
    "saturated": (gd.tanh, np.float32([0.5, 12, -40])),
    "cancelling": (lambda x: gd.expm1(x) + ((x + 1e4) - 1e4), np.float32([0, 1e-3])),
    "no effect": (lambda x, y: nn.softmax(x + y), normal(4), np.float32(0.3)),
    "unused": (lambda x, y: gd.floor(x), normal(4), normal(2)),
    "casts": (lambda x: gd.sin(x.astype(gd.bfloat16)).astype(gd.float32) * x, normal(5)),
    "narrow within wide": (
        lambda x: gd.log2(abs(x).astype(gd.float32)),
        normal(5, dtype="float64"),
    ),
    "constants": (lambda x: gd.erf(TABLE @ x * 0.1), normal(4)),
    "a rounded rule": (
        gd.custom_vjp(lambda x: x / 3, lambda xs, _, g: (g * (1 / 3),)),
        normal(4, dtype="bfloat16"),
    ),
    "carries": (recurrent, normal(4, 4), normal(6, 4)),
    "a kernel": (lambda x: gd.map(newton, x), np.float32([2, 9, 1e-3])),
    "a loop that may not end": (lambda x: 1 + gd.map(newton, x * x), np.float32([1e-3])),
    "masked": (nn.log_softmax, np.float32([0.5, -np.inf, 2])),
    "random": (lambda x: x * gd.random.normal(gd.random.key(1), 3), normal(3)),
    "empty": (lambda x, y: (x * 2, y.sum()), normal(0, 3), normal(2)),
    "all empty": (gd.sin, normal(0)),
    "python floats": (lambda a, xs: a * gd.sin(xs), 0.5, [1.0, 2.0]),
    "tensors": (lambda x: x * x, gd.asarray(TABLE) + 1),
    "integer results": (lambda x: (*gd.top_k(x, 2), "text", None), normal(4)),
}


@pytest.mark.parametrize("name", RIGHT)
def test_no_false_alarm(name):
    assert_right(*RIGHT[name])


def test_what_is_not_a_float_is_passed_as_it_is():
    others = 3, True, "same", None, np.arange(2), [1, 0], gd.float16, gd.sin

    def f(x, *given):
        assert all(a is b for a, b in zip(given[:5], others, strict=False))
        assert given[5:] == others[5:]
        return x[: given[0]]

    assert_right(f, normal(4), *others)


def test_a_python_float_stays_weak():
    def f(x, a):
        assert (x * a).dtype == gd.float16
        return x * a

    assert_right(f, normal(3, dtype="float16"), 0.1)


UNRELIABLE = {
    "relu": (nn.relu, [1, 0, -1], [(1,)]),
    "max": (gd.max, [2, 1, 2], [(0,), (2,)]),
    "sort": (gd.sort, [2, 1, 2], [(0,), (2,)]),
    "one point": (lambda x: gd.where(x == 2, 2, x), [1, 2, 3], [(1,)]),
    "floor": (lambda x: x + gd.floor(x), [0.5, 1], [(1,)]),
    "sqrt": (gd.sqrt, [4, 0], [(1,)]),
    "index": (lambda x: x * x[x.astype(gd.int32)[0]], [-3, 1, 2.5], [(0,)]),
    "absorbed": (lambda x: 1e30 + x, [1], [(0,)]),
}


@pytest.mark.parametrize("name", UNRELIABLE)
def test_an_unreliable_difference_is_inconclusive(name):
    f, x, places = UNRELIABLE[name]
    report = check_grads(f, np.float32(x), on="cpu")
    assert report, report
    assert report.inconclusive
    assert report.index in places, report
    assert f"show nothing about {len(places)} of {len(x)} elements" in repr(report)


def test_kinks_do_not_hide_a_wrong_element():
    x, factor = np.maximum(normal(300), 0), np.ones(300, np.float32)
    factor[at := int(np.argmax(x))] = 1.03
    report = check_grads(lambda x: nn.relu(sine(factor)(x)).sum(), x, on="cpu")
    assert (report.verdict, report.index) == ("diverged", (at,))


def test_a_nan_result_is_inconclusive():
    report = check_grads(gd.log, np.float32([2, -1]), on="cpu")
    assert report.inconclusive
    assert "result at [1] is not finite" in repr(report)


def test_a_derivative_that_overflows_in_its_own_type_is_wrong():
    f = gd.custom_vjp(
        lambda x: gd.logaddexp(x, 0), lambda xs, _, g: (g * (gd.exp(xs[0]) / (1 + gd.exp(xs[0]))),)
    )
    assert_right(f, np.float64([1, 100]))
    report = check_grads(f, np.float32([1, 100]), on="cpu")
    assert (report.verdict, report.argument, report.index) == ("diverged", "args[0]", (1,))
    assert "leaves the range of float32" in repr(report)


def test_a_derivative_that_rounding_ruins_is_inconclusive():
    f = gd.custom_vjp(lambda x: x * x, lambda xs, _, g: (g * 2 * ((xs[0] + 2**30) - 2**30),))
    report = check_grads(lambda x, y: f(x) + 1e3 * y, np.float32([1.5]), normal(1), on="cpu")
    assert (report.ok, report.inconclusive) == (True, True)
    assert (report.argument, report.values) == ("args[0]", (0, 3))


def test_a_stopped_value_is_held_constant():
    def straight_through(x):
        return x + gd.stop_gradient(gd.round(x) - x)

    def looped(x):
        return gd.fori_loop(0, 3, gd.checkpoint(lambda _, a: gd.sin(a) * gd.stop_gradient(a)), x)

    for f in (lambda x: x * gd.stop_gradient(x), lambda x: straight_through(x) ** 2, looped):
        assert_right(f, normal(4), order=2)
    assert not check_grads(lambda x: sine(1.03)(x) * gd.stop_gradient(x), normal(4), on="cpu")


def test_a_stopped_value_within_a_custom_vjp_is_not_held():
    f = gd.custom_vjp(lambda x: gd.sin(gd.stop_gradient(x)), lambda xs, _, g: (g * gd.cos(xs[0]),))
    assert_right(f, normal(3))


def test_a_rule_that_is_not_linear_is_right_only_in_reverse():
    f = gd.custom_vjp(lambda x: x, lambda xs, _, g: (gd.where(abs(g) > 0.1, g, 0),))
    report = check_grads(f, normal(3), on="cpu")
    assert (report.verdict, report.mode) == ("diverged", "forward")


class Negating(CPU):
    """An interpreter whose cosine has the wrong sign."""

    name = "negating"

    def _settings(self):
        def adjust(op, xs, x, dtype):
            return -x if getattr(op, "name", None) == "cos" else x

        return super()._settings()._replace(adjust=adjust)


def test_a_fault_of_the_interpreter_is_traced_to_its_operation():
    report = check_grads(gd.sin, normal(3), on=Negating())
    assert (report.verdict, report.mode) == ("diverged", "reverse")
    assert report.operation.startswith("cos")
    assert repr(report).startswith("negating diverges from the oracle\n  mode       reverse\n")
    assert "the gradient by args[0]" in repr(report)


@pytest.mark.parametrize(
    ("f", "on", "kind"),
    [
        (lambda x: x @ x[:2], "cpu", gd.InvalidShape),
        (lambda x: x[x.argmax() + 9], "cpu", gd.InvalidArgument),
        (gd.sin, Faulty("cpu", times=None), gd.KernelFailed),
        (gd.sin, "no such interpreter", gd.GPUError),
        (gd.custom_vjp(gd.sin, lambda *_: ()), "cpu", gd.InvalidArgument),
    ],
)
def test_a_failure_is_a_value(f, on, kind):
    report = check_grads(f, normal(3), on=on)
    assert not report
    assert isinstance(report.actual.failure(), kind)
    assert type(report.actual.failure()).__name__ in repr(report)


@pytest.mark.parametrize(
    ("f", "args", "order", "message"),
    [
        (3, [1.0], 1, "takes a function"),
        (gd.sin, [1.0], 0, "order counts from 1"),
        (gd.sin, [1.0], 1.5, "order"),
        (gd.sin, [np.arange(3)], 1, "no argument has a float"),
        (gd.sin, [], 1, "no argument has a float"),
        (gd.argmax, [np.ones(3)], 1, "the result has no float"),
    ],
)
def test_bad_input(f, args, order, message):
    with pytest.raises(gd.InvalidArgument, match=message):
        check_grads(f, *args, on="cpu", order=order)


def test_it_is_seeded_and_leaves_its_arguments_alone():
    x = normal(20, dtype="float64")
    reports = {repr(check_grads(sine(1.03), x, on="cpu")) for _ in range(2)}
    assert len(reports) == 1
    np.testing.assert_array_equal(x, normal(20, dtype="float64"))
