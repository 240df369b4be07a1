"""What `check` allows: all that the semantics do, no more, and it says when that is everything."""

import numpy as np
import pytest
from typer.testing import CliRunner

import gpudsl as gd
from gpudsl import nn, testing
from gpudsl.cli import app
from tests.testing.test_check import Skewed, a_thousandth_more, call


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def histogram(weights):
    return gd.bincount(np.arange(weights.size) % 3, weights, length=3)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_logaddexp_where_its_terms_cancel(dtype):
    a = np.linspace(0.01, 0.99, 500)
    program = call(gd.logaddexp, np.log(a).astype(dtype), np.log(1.0001 - a).astype(dtype))
    assert testing.assert_agrees(program, "llvm").verdict == "rounding"
    assert not testing.check(program, Skewed(lambda x: x + 1e-5)).ok


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("count", [63, 30_000])
def test_a_serial_sum_of_like_weights(dtype, count):
    program = call(histogram, np.full(count, 0.1, dtype))
    assert not testing.assert_agrees(program, "llvm").inconclusive
    assert not testing.check(program, Skewed(lambda x: x - 0.1)).ok  # One term is lost.


@pytest.mark.parametrize("wrong", [np.nan, np.inf, 1.0])
@pytest.mark.parametrize("f", [gd.prod, gd.cumprod, lambda x: gd.ones(1).at[[0] * 99].multiply(x)])
def test_no_order_of_factors_excuses_a_product_that_is_not_zero(f, wrong):
    program = call(f, np.arange(99, dtype=np.float32))
    assert testing.check(program, Skewed(lambda x: np.full_like(x, wrong))).verdict == "diverged"


def test_a_run_that_gives_nan_excuses_a_nan_and_no_number():
    program = call(lambda x: gd.sqrt(x.sum()), np.float32([0.1, 0.7, -0.1, -0.7]))
    report = testing.check(program, Skewed(lambda x: x * np.nan))
    assert (report.ok, report.inconclusive, "agrees" in str(report)) == (True, True, False)
    assert not testing.check(program, Skewed(lambda x: x + 1)).ok


def model(x, layers):
    for w in layers:
        h = nn.layer_norm(x)
        x = x + nn.attention(h @ w[0], h @ w[1], h @ w[2])
        x = x + nn.gelu(nn.layer_norm(x) @ w[3]) @ w[4]
    return x


def test_a_model_in_float16_agrees_and_a_fault_in_it_does_not():
    layers = [normal(5, 64, 64, dtype=np.float16, seed=k) / 8 for k in range(3)]
    program = call(model, normal(32, 64, dtype=np.float16), layers)
    assert not testing.assert_agrees(program, "llvm").inconclusive
    small = call(lambda x: nn.softmax(x @ x.T / 64), normal(9, 64, dtype=np.float16))
    assert not testing.check(small, Skewed(lambda x: x * 1.01)).ok


@pytest.mark.parametrize(("dtype", "is_blind"), [(gd.bfloat16, True), (gd.float32, False)])
def test_a_deep_model_shows_nothing_in_bfloat16(dtype, is_blind):
    def deep(x, w):
        return gd.fori_loop(0, 20, lambda _, y: nn.layer_norm(nn.gelu(y @ w)), x)

    program = call(deep, normal(64, 128, dtype=dtype), normal(128, 128, dtype=dtype, seed=1))
    report = testing.assert_agrees(program, "llvm")
    assert report.inconclusive == ("shows nothing about result" in str(report)) == is_blind


def test_the_result_of_which_nothing_is_shown_is_named():
    x = normal(3000)
    program = call(lambda x: {"fine": gd.exp(x), "noise": x.sum()}, np.concatenate([x, -x]))
    report = testing.assert_agrees(program, "llvm")
    assert (report.verdict, report.inconclusive) == ("rounding", True)
    assert "shows nothing about result['noise']" in str(report)
    assert not testing.check(program, Skewed(a_thousandth_more)).inconclusive  # It diverges.


def test_a_tolerance_may_show_nothing_and_underflow_does_not():
    program = call(nn.softmax, np.concatenate([normal(50), normal(200) - 1000]))
    assert not testing.assert_agrees(program, "llvm").inconclusive
    assert testing.assert_agrees(program, "llvm", atol=1).inconclusive


def test_the_command_says_that_it_shows_nothing(tmp_path):
    np.save(path := tmp_path / "x.npy", np.concatenate([normal(3000), -normal(3000)]))
    done = CliRunner().invoke(app, ["check", "gpudsl:sum", str(path), "--on", "llvm"])
    assert (done.exit_code, "shows nothing" in done.output) == (0, True)
