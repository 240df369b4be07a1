"""Arguments that are not row-major: which are read in place, and the plans over them."""

import ctypes
import mmap
import tracemalloc

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.interpreters import LLVM
from gpudsl.testing.conformance.definitions import assert_same
from gpudsl.testing.conformance.subject import Subject, value
from tests.machines import VARIANTS

BASE = np.random.default_rng(0).integers(-9, 10, (1000, 1200)).astype(np.float32)
LAYOUTS = {
    "fortran": BASE.T,
    "steps": BASE[::2, 1::3],
    "reversed": BASE[::-1, ::-1],
    "broadcast": np.broadcast_to(BASE[0], BASE.shape),
    "columns": BASE[:, 100:900],
    "columns of fortran": BASE[:, 100:900].T,
}


def squares(x):
    return (x * x).sum(0)


def kernels(f, *xs, on="llvm"):
    return value(gd.explain(f, *xs, on=on)).kernels


@pytest.mark.parametrize("name", LAYOUTS)
def test_llvm_makes_no_copy_in_a_cached_call_or_any_other(name):
    f, x = gd.jit(squares, on="llvm"), LAYOUTS[name]
    expected = squares(x)
    assert_same(value(f(x)), expected)
    tracemalloc.start()
    try:
        results = f(x), f(x=x)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < x.nbytes / 4
    for result in results:
        assert_same(value(result), expected)


def test_one_function_takes_each_layout_of_a_shape_and_traces_once():
    traces = []
    f = gd.jit(lambda x, y, s: traces.append(x) or x * s - y, on="llvm")
    for n in (5, 300):
        square = BASE[:n, :n].copy()
        xs = square, square.T, square[::-1], BASE[:n, 1 : n + 1], BASE[:n, 2 : n + 2]
        for x, y in [(x, y) for x in xs for y in xs[:2]] * 2:
            assert_same(value(f(x, y, 2.0)), x * 2 - y)
    assert len(traces) == 2


def test_a_reduction_runs_along_memory():
    for name in ("fortran", "columns of fortran"):
        (kernel,) = kernels(squares, LAYOUTS[name])
        assert "buffer0[1200*i0 + i1]" in kernel.loops
    like = [x.summary for x in kernels(squares, LAYOUTS["columns"].copy())]
    assert [x.summary for x in kernels(squares, LAYOUTS["columns"])] == like


def test_fortran_arrays_are_transposed_once_and_in_tiles():
    def shuffles(f, *xs):
        return kernels(f, *xs)[-1].source.count("shufflevector")

    x = BASE.T
    one = shuffles(lambda x: x * x + x, x)
    assert len(kernels(lambda x, y, z: x * y + z, x, x, x)) == 1
    assert shuffles(lambda x, y, z: x * y + z, x, x, x) < 1.5 * one
    assert shuffles(lambda x: x - x.mean(1, keepdims=True), x) >= one


def test_a_small_array_shares_the_row_major_plan():
    small = BASE[:20, :30]
    assert [x.loops for x in kernels(squares, small)] == [
        x.loops for x in kernels(squares, small.copy())
    ]


def test_gaps_are_not_sent_to_a_gpu_or_counted_against_a_limit():
    x = LAYOUTS["steps"]
    assert_same(Subject(LLVM(memory_limit=2 * x.nbytes))(squares, x), squares(x))
    for name in ("steps", "broadcast"):
        plan = value(gd.explain(gd.max, LAYOUTS[name], on="cuda", arch="sm_90"))
        assert plan.peak_bytes < 1.1 * min(LAYOUTS[name].nbytes, x.nbytes)


def test_a_bundle_takes_a_copy_for_its_own_code():
    x = BASE.T
    f = value(gd.load(value(gd.build(squares, gd.Spec(x.shape, x.dtype), target="llvm"))))
    for _ in range(2):
        assert_same(value(f(x)), squares(x))


def test_a_failure_names_its_line():
    def f(x, i):
        y = x + 1
        return y[i]

    error = gd.jit(f, on="llvm")(BASE.T, np.array([5000])).failure()
    assert error.where.endswith(f":{f.__code__.co_firstlineno + 2}")


@pytest.mark.parametrize("on", ["llvm", *VARIANTS.values()], ids=["llvm", *VARIANTS])
def test_nothing_outside_the_span_is_read(on):
    page, size = mmap.PAGESIZE, 1 << 19
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for start in (0, page + size):
        address = ctypes.c_void_p(memory.ctypes.data + start)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    flat = memory[page:-page].view(np.float32)
    flat[:] = BASE.reshape(-1)[: len(flat)]

    def spanning(length, step):
        """Rows from the first element to the last, with gaps between them."""
        pitch = (len(flat) - 1 - (length - 1) * step) // 130
        assert 130 * pitch + (length - 1) * step == len(flat) - 1
        return np.lib.stride_tricks.as_strided(flat, (131, length), (4 * pitch, 4 * step))

    def uses(xp, x):
        return [x.sum(0), x.sum(1), xp.pad(x, 1) + 1, xp.roll(x, 1, 1) + x, x.T @ x[:, :20]]

    for x in (spanning(162, 1), spanning(228, 3)[::-1, ::-1].T):
        got = Subject(on)(lambda x: uses(gd, x), x)
        for each, expected in zip(got, uses(np, x), strict=True):
            np.testing.assert_array_equal(each, expected)
