"""What a kernel does besides arithmetic: printing, and calling C."""

import math
import shutil
import subprocess

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.runtime.registry import lookup
from gpudsl.testing.conformance.subject import Subject, value
from gpudsl.testing.conformance.test_kernels import HAVE_CALLS
from tests.tools import require

TEXT = '100% %s %n %d {} "quoted" \\ ??/ @ asm( __shared__ /* é'


@gd.kernel
def chatty(n: int, x: gd.float32) -> int:
    for k in range(n):
        if k % 2:
            gd.debug_print(TEXT, n, k, x / 3, x > 1, gd.uint64(-k), x * 0 / (x * 0))
    return n


def test_debug_print_prints_once_for_each_element_and_only_under_debug(interpreter, capfd):
    kind = type(lookup(interpreter))
    n, x = np.arange(37) % 5, np.linspace(0, 2, 37, dtype=np.float32)

    def f(n, x):
        counts = gd.map(chatty, n, x)
        return counts[:3, None] + counts

    expected = n[:3, None] + n
    np.testing.assert_array_equal(Subject(interpreter)(f, n, x), expected)
    assert capfd.readouterr().out == ""
    if interpreter == "jax":  # It has no such option.
        return
    loud = kind(debug=True, **({"simulate": True} if interpreter.endswith("-sim") else {}))
    if interpreter in ("metal", "metal-sim"):
        with pytest.raises(gd.Unsupported, match="no printf"):
            Subject(loud)(f, n, x)
        return
    np.testing.assert_array_equal(Subject(loud)(f, n, x), expected)
    lines = [
        f"{TEXT} {count} {k} {float(each / 3):.9g} {int(each > 1)} {2**64 - k} nan"
        for count, each in zip(n, x, strict=True)
        for k in range(1, count, 2)
    ]
    assert sorted(capfd.readouterr().out.splitlines()) == sorted(lines)


MIX = "mix(signed char a, unsigned short b, float c, long long d) { return a * 1000 + b + c * d; }"


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    require(shutil.which("g++"), "g++ is not installed")
    path = tmp_path_factory.mktemp("extern") / "a library.so"
    command = ["g++", "-shared", "-fPIC", "-O2", "-x", "c++", "-", "-o", path]
    subprocess.run(command, input=f'extern "C" double {MIX}', text=True, check=True)
    return path


def test_extern_calls_the_c_library_and_the_users_own(interpreter, library):
    calls = []

    @gd.extern(library=library, cuda=f"__device__ double {MIX}")
    def mix(a: gd.int8, b: gd.uint16, c: gd.float32, d: int) -> float:
        calls.append(a)
        return int(a) * 1000 + int(b) + float(c) * d

    @gd.extern(symbol="ldexpf")
    def scaled(x: gd.float32, by: gd.int32) -> gd.float32:
        return math.ldexp(x, int(by))

    def both(n):
        return mix(n, 60000 - n, scaled(0.75, n % 4), n * 8) if n % 3 else -1.0

    n = np.arange(-50, 51)
    outcome = gd.jit(lambda n: gd.map(both, n), on=interpreter)(n)
    if interpreter not in HAVE_CALLS:
        assert isinstance(outcome.failure(), gd.Unsupported)
        assert "C function" in outcome.failure().message
        outcome = gd.jit(lambda n: gd.map(both, n), on=[interpreter, "llvm"])(n)
    assert bool(calls) == (interpreter == "cpu")
    np.testing.assert_array_equal(value(outcome), [both(int(each)) for each in n])


def test_a_missing_library_or_symbol_is_named(library):
    for options, words in [
        ({"library": library.with_name("absent.so")}, "absent.so"),
        ({"library": library, "symbol": "mixed_up"}, "mixed_up"),
        ({"symbol": "not_in_libm"}, "not_in_libm from the C library"),
    ]:

        @gd.extern(**options)
        def same(x: float) -> float:
            return x

        with pytest.raises(gd.InvalidArgument, match=words):
            Subject("llvm")(lambda x, f=same: gd.map(f, x), np.ones(3))
