"""A small constant exponent needs no general `pow`. The conformance suite checks the values."""

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.graph.scalar_ops import CONSTANT_POWERS
from gpudsl.interpreters import LLVM
from gpudsl.testing.conformance.definitions import assert_same
from gpudsl.testing.conformance.subject import Subject
from gpudsl.testing.conformance.test_functions import bases, errors
from tests.compiler.test_materialised import floats, plan_of, summaries


def is_general(f, on, dtype=gd.float32):
    """Only the general `pow` asks whether its exponent is whole."""
    (kernel,) = plan_of(f, gd.Spec(1000, dtype), on=on).kernels
    return "floor" in kernel.source


def pull(square: float) -> float:
    return square**-1.5


@pytest.mark.parametrize("on", ["llvm", "cuda", "metal"])
def test_explain_shows_no_pow(on):
    assert not any(
        "pow" in x for x in summaries(lambda x: [x**y for y in CONSTANT_POWERS], floats(9), on=on)
    )
    assert summaries(lambda x: x**-1.5, floats(9), on=on) == ["[9] x^-1.5"]
    assert summaries(lambda x: x**-1.25, floats(9), on=on) == ["[9] pow"]


@pytest.mark.parametrize("on", ["llvm", "cuda", "metal"])
@pytest.mark.parametrize("dtype", [gd.float16, gd.float32])
def test_the_code_has_no_general_power(on, dtype):
    assert is_general(lambda x: x**-1.25, on, dtype)
    assert not is_general(lambda x: x**-1.5, on, dtype)
    assert not is_general(lambda x: gd.map(pull, x), on, dtype)


def test_a_device_whose_division_is_rough_divides_for_no_power():
    assert is_general(lambda x: x**-1.5, "opencl")
    assert is_general(lambda x: gd.map(pull, x), "opencl")
    assert not is_general(lambda x: x**6, "opencl")


def test_a_program_outside_jit_keeps_the_exponent_a_constant():
    program = gd.upload(np.ones(9)).flat_map(lambda x: gd.download(x**-1.5))
    spans = gd.profile(program, "llvm").spans
    assert [x.name for x in spans if x.kind == "kernel"] == ["[9] x^-1.5"]


@pytest.mark.parametrize("dtype", [gd.float32, gd.float64])
def test_a_kernel_has_the_same_accuracy(dtype):
    call, (x, exact) = Subject("llvm"), bases(-1.5, dtype)
    got = call(lambda x: gd.map(pull, x), x)
    assert errors(call, "pow", got, [x, np.full_like(x, -1.5)], exact).max() <= 3.5


@pytest.mark.parametrize("dtype", [np.float16, gd.bfloat16, np.float32, np.float64])
def test_dividing_by_a_power_of_two_is_an_exact_multiplication(dtype):
    def f(x):
        return x / 4, x / -0.5, x / 4096

    x = np.random.default_rng(0).integers(0, 256, 1 << 16, np.uint8).view(dtype)
    assert "divide" not in " ".join(summaries(f, x, on="llvm"))
    assert summaries(lambda x: x / 3, x, on="llvm")[0].endswith("divide")
    for got, wanted in zip(*(gd.jit(f, on=on)(x).unwrap() for on in ("llvm", "cpu")), strict=True):
        assert_same(got, wanted)


def test_fast_math_still_rounds_a_quotient_by_a_power_of_two():
    def f(x, y):
        return x / 0.5 - y, x / 2 + y

    x = y = np.float32([3e38, 2**-149, 1])
    results = (gd.jit(f, on=on)(x, y).unwrap() for on in (LLVM(fast_math=True), "cpu"))
    for got, wanted in zip(*results, strict=True):
        assert_same(got, wanted)
