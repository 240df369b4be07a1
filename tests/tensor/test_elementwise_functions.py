"""The elementwise functions' names, dtypes and arguments, and that the harness misses none."""

import decimal
import inspect

import array_api_strict
import numpy as np
import pytest

import gpudsl as gd
from gpudsl.compiler.loops.polynomials import fit
from gpudsl.graph.primitives import Map
from gpudsl.graph.scalar_ops import SCALAR_OPS
from gpudsl.testing.conformance.definitions import (
    DTYPES,
    FLOATS,
    INTEGERS,
    assert_same,
    special_values,
    wrap,
)
from gpudsl.testing.conformance.elementwise_rules import (
    ARITHMETIC,
    NAMES,
    PREDICATES,
    apply,
    numpys_dtype,
    promotions,
    rules,
)
from gpudsl.testing.conformance.subject import Subject, value
from gpudsl.testing.conformance.ulp_truth import TRUE
from tests.fakes import Single

# The Array API keeps a bool a bool, where NumPy converts it or refuses.
KEEP_BOOLS = ("positive", "conj", "round")


def with_a_case(dtype):
    """The functions that gpudsl/testing/conformance runs for operands of `dtype`."""
    return {
        *PREDICATES,
        *rules(dtype),
        *([*ARITHMETIC, *TRUE] if dtype in FLOATS else promotions(dtype)),
    }


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_function_has_a_case_and_numpys_dtype_or_is_refused(dtype):
    x, tested = gd.asarray(np.ones(2, dtype)), with_a_case(dtype)
    for name in NAMES:
        expected = dtype if dtype is gd.bool and name in KEEP_BOOLS else numpys_dtype(name, dtype)
        if expected is None:
            with pytest.raises(gd.InvalidArgument, match=f"{name} is not defined for {x.dtype}"):
                apply(name, x, x)
        else:
            assert name in tested, name
            assert apply(name, x, x).dtype == expected, name


def test_every_scalar_operation_has_a_case():
    reached = set()
    for dtype in DTYPES:
        x = gd.asarray(np.ones(2, dtype))
        reached |= {apply(name, x, x)._node.op for name in with_a_case(dtype)}
    # A bit cast has tests of its own.
    assert {name for name in SCALAR_OPS if Map(name) not in reached} == {"bitcast"}


def test_every_elementwise_function_of_the_standard_is_here():
    module = inspect.getmodule(array_api_strict.sin).__name__
    standard = {
        n for n, f in vars(array_api_strict).items() if getattr(f, "__module__", "") == module
    }
    assert len(standard) > 60
    assert standard - {*NAMES} == {"clip"}


def test_numpys_spellings_name_the_same_functions():
    x = np.array([0.25, -1.75])
    functions = inspect.getmembers(gd, inspect.isfunction)
    pairs = {name: f for name, f in functions if name in gd.__all__ and name != f.__name__}
    assert len(pairs) > 10
    for alias, f in pairs.items():
        if getattr(np, alias) is not getattr(np, f.__name__):
            assert_same(Subject("cpu")(f, x), getattr(np, alias)(x), alias)


@pytest.fixture(params=["cpu", "llvm"])
def on_host(request):
    return Subject(request.param)


@pytest.mark.parametrize("dtype", [gd.float32, gd.float64])
def test_rounding_floats_to_decimals_is_numpys(on_host, dtype):
    x = np.random.default_rng(0).normal(0, 300, 99)
    x = np.concatenate([x, [0.125, -0.001, 25, 35, -0.0, np.inf, np.nan]]).astype(dtype)
    places = [-3, -1, 0, 1, 2, np.int8(5)]
    results = on_host(lambda x: [gd.round(x, k) for k in places], x)
    for got, k in zip(results, places, strict=True):
        assert_same(got, np.round(x, k), k)


@pytest.mark.parametrize("dtype", FLOATS)
def test_rounding_to_decimals_never_overflows_on_the_way(on_host, dtype):
    x = special_values(dtype)
    kept, gone, large = on_host(lambda x: [gd.round(x, k) for k in (10**9, -400, 2)], x)
    wide = x.astype(float)
    assert_same(kept, x)
    assert_same(gone, np.where(np.isfinite(wide), np.copysign(0, wide), wide).astype(dtype))
    assert_same(large[abs(wide) >= 1000], x[abs(wide) >= 1000])


@pytest.mark.parametrize("dtype", INTEGERS)
def test_rounding_integers_to_decimals_is_exact(on_host, dtype):
    x = np.concatenate(
        [special_values(dtype), np.array([5, 15, 25, 26, 50, -15, -25]).astype(dtype)]
    )
    places = [3, 0, -1, -2, -30]
    results = on_host(lambda x: [gd.round(x, k) for k in places], x)
    for got, k in zip(results, places, strict=True):
        assert_same(got, np.array([wrap(round(n, k), dtype) for n in x.tolist()], dtype), k)


def test_decimals_must_be_an_integer():
    with pytest.raises(gd.InvalidArgument, match=r"round: decimals must be an integer, not 1\.5"):
        gd.round([1.0], 1.5)


def test_python_numbers_and_lists_are_operands(on_host):
    def work(x):
        return gd.atan2(0, x), gd.copysign(3, x), gd.hypot([3.0], 4), gd.floor(-1.5), gd.isnan(1)

    got = on_host(work, np.float16([-1]))
    expected = [np.float16([np.pi]), np.float16([-3]), [5.0], -2.0, False]
    for found, wanted in zip(got, expected, strict=True):
        assert_same(found, wanted)


def test_a_device_with_no_float64_steps_packed_data_by_a_float32():
    x = np.array([1.0, -0.25])
    packed = gd.upload(x, pack=gd.PackMode.PREFER_F32)
    got = value(gd.run(packed.flat_map(lambda x: gd.download(gd.nextafter(x, 9.0))), Single()))
    assert_same(got, np.nextafter(x.astype(np.float32), 9).astype(np.float64))


def test_the_callers_decimal_context_does_not_reach_the_polynomials():
    def cube(x):
        return x**3 / 7

    with decimal.localcontext(prec=3, traps=[decimal.Inexact]):
        assert fit(cube, 0, 1, 3) == pytest.approx([0, 0, 0, 1 / 7], rel=1e-15, abs=1e-40)
