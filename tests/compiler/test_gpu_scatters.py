"""Scatters on GPUs: their launches and atomics, and their values on the simulators."""

import re

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.interpreters import CUDA
from gpudsl.testing.conformance.definitions import assert_same
from gpudsl.testing.conformance.subject import value
from gpudsl.testing.conformance.test_reductions import whole_numbers
from tests.compiler.scan_checks import (
    ARCHITECTURES,
    DEVICES,
    assert_as_the_oracle,
    failure_without_barrier,
    kernels_of,
    machine_code,
    signs,
)
from tests.runtime.test_resident_updates import cost, opened

MANY = 2**24


def update(name):
    return lambda x, i, v: getattr(x.at[i], name)(v)


def histogram(length):
    return lambda i: gd.bincount(i, length=length)


def update_kernels(name, rows, count, dtype, on="cuda"):
    return kernels_of(update(name), (rows, dtype), (count, gd.int32), (count, dtype), on=on)


@pytest.mark.parametrize("on", ARCHITECTURES)
@pytest.mark.parametrize(("bins", "is_privatised"), [(256, True), (8000, True), (10**6, False)])
def test_a_histogram_is_one_atomic_kernel(bins, is_privatised, on):
    plans = [kernels_of(histogram(bins), (MANY, gd.int32), on=on)]
    plans += [update_kernels(name, bins, MANY, gd.int32, on) for name in ("add", "min", "max")]
    for kernels in plans:
        (atomic,) = (x for x in kernels if x.emitter == "atomic")
        assert len(kernels) <= 4
        assert ("in shared memory" in atomic.source) == is_privatised


def test_updates_are_counted_in_64_bits_though_no_buffer_is_large():
    kernels = kernels_of(lambda x, i: x.at[i].add(1), ((9, 1024), gd.int32), (MANY, gd.int32))
    (atomic,) = (x for x in kernels if x.emitter == "atomic")
    assert "u64 r0 = threadIdx.x" in atomic.source


def test_counts_of_64_bits_take_native_shared_atomics():
    _, kernel = kernels_of(histogram(256), (MANY, gd.uint8))
    code = machine_code(kernel)
    assert "LDG.E.128" in code
    assert "ATOMS" in code
    assert "CAS" not in code


@pytest.mark.parametrize(
    ("name", "rows", "count", "dtype", "launches"),
    [
        ("add", 100, 200, gd.float32, 2),
        ("add", 10**6, 200, gd.float32, 5),
        ("set", 10**6, 200, gd.float32, 4),
        ("set", 1000, MANY, gd.float32, 5),
        ("max", 1000, MANY, gd.float32, 5),
        ("add", 1000, MANY, gd.int8, 5),
        ("min", 1000, MANY, gd.int64, 7),
    ],
)
def test_launches_with_no_sort(name, rows, count, dtype, launches):
    assert len(update_kernels(name, rows, count, dtype)) <= launches


@pytest.mark.parametrize("name", ["add", "multiply"])
def test_floats_are_combined_by_two_scans_and_no_atomic(name):
    kernels = update_kernels(name, 1000, MANY, gd.float32)
    first = next(n for n, x in enumerate(kernels) if x.emitter == "scan")
    # Between the scans is the copy of the argument, and after them the end of the bounds check.
    assert [x.emitter for x in kernels[first:]] == ["scan", "general", "scan", "general"]
    assert not any(x.emitter == "atomic" for x in kernels)
    assert "ATOM" not in machine_code(kernels[first + 2])


def indices(rows, count):
    """Some are negative, most rows have a few, and one has half of them."""
    random = np.random.default_rng(2)
    return np.where(random.random(count) < 0.5, rows // 3, random.integers(-rows, rows, count))


def case(name, rows, count, dtype, *width):
    x, v = whole_numbers((rows, *width), dtype), whole_numbers((count, *width), dtype, 1)
    if name == "multiply" and x.dtype.kind == "f":
        x, v = signs(x.shape, dtype), signs(v.shape, dtype)
    elif x.dtype.kind == "f":
        x[::2], v[::2] = -0.0, np.where(v[::2] > 0, -0.0, v[::2])
        v[5], x[3] = np.nan, np.inf
    elif x.dtype.itemsize == 8:
        x, v = (y * y.dtype.type(2**31 + 1) for y in (x, v))
    return update(name), x, indices(rows, count), v


def few_cases():
    return {
        "histogram": (histogram(250), indices(250, 17_003).astype(np.int32) % 250),
        "sums that carry": case("add", 50, 9000, gd.int64),
        "global": case("min", 3000, 501, gd.int32, 5),
        "pairs": case("add", 100, 200, gd.float32),
    }


@pytest.mark.parametrize("gpu", ["cuda-sim", "metal-sim", "opencl"])
def test_values(gpu):
    assert_as_the_oracle(few_cases(), DEVICES[gpu]())


@pytest.mark.sweep
def test_values_by_atomics():
    cases = [("max", 40, 3000, gd.uint32, 3), ("add", 40, 1100, gd.int32, 8)]
    cases += [("set", 900, 5000, gd.float16, 2), ("add", 900, 5000, gd.int8)]
    cases += [("max", 900, 5000, x) for x in (gd.bool, gd.float16, gd.float64, gd.uint64)]
    cases += [("min", 900, 5000, x) for x in (gd.float32, gd.int64)]
    others = {
        "one term": (lambda x, i: x.at[i].add(-3), *case("add", 40, 3000, gd.int64, 3)[1:3]),
        "one position": (lambda x, i: x.at[gd.full(9000, 1) * i].add(2), np.arange(5), np.int64(3)),
        "many in a loop": (
            lambda x, i: gd.fori_loop(0, 3, lambda t, x: x.at[i % 5].add(t), x),
            *case("add", 5, 300, gd.int64)[1:3],
        ),
        "of its own elements": (lambda x: (y := x * x).at[y].add(y), np.arange(200) % 9),
        "in a loop": (
            lambda x, i: gd.fori_loop(0, 3, lambda t, x: x.at[i].add(t), x),
            *case("add", 5, 12, gd.int64)[1:3],
        ),
    }
    assert_as_the_oracle({str(x): case(*x) for x in cases} | others, DEVICES["cuda-sim"]())


@pytest.mark.sweep
def test_values_by_comparing_and_by_sorting():
    cases = [("add", 900, 33_003, gd.float32), ("add", 200, 1100, gd.float16, 36)]
    cases += [("multiply", 900, 33_003, gd.float32), ("multiply", 50, 30, gd.float32, 3)]
    cases += [("multiply", 900, 5000, gd.int32), ("set", 10_000, 2100, gd.int16)]
    cases += [(x, rows, 60, gd.float32, 2) for x in ("set", "add", "min") for rows in (30, 900)]
    assert_as_the_oracle({str(x): case(*x) for x in cases}, DEVICES["cuda-sim"]())


@pytest.mark.sweep
def test_a_dialect_with_no_atomics_sorts(monkeypatch):
    spelled = {x: text for x, text in CUDA.dialect.operations.items() if "atomic" not in x}
    monkeypatch.setattr(CUDA, "dialect", CUDA.dialect._replace(operations=spelled))
    target = CUDA(simulate=True, cache=False)
    cases = {name: case(name, 900, 5000, gd.int32) for name in ("add", "max")}
    assert_as_the_oracle(cases, target)
    plan = value(gd.explain(*cases["add"], on=target))
    assert {"scan", "atomic"} & {x.emitter for x in plan.kernels} == {"scan"}


def test_a_bad_index_is_skipped_and_reported():
    i = np.zeros(9000, np.int32)
    i[[700, 8000]] = 256, -1
    error = gd.jit(histogram(256), on=DEVICES["cuda-sim"]())(i).failure()
    assert isinstance(error, gd.InvalidArgument)
    assert "index 256" in error.message


@pytest.mark.parametrize("nth", range(3))
def test_a_missing_barrier_is_caught(nth, monkeypatch):
    i = np.arange(17_000)
    message = failure_without_barrier(nth, monkeypatch, lambda i: histogram(64)(i & 63), i)
    assert re.search("race|uninitialised", message)
    assert "atomic kernel" in message


def test_compaction_scatters_from_within_its_scan():
    session, x = opened(DEVICES["cuda-sim"]()), whole_numbers(33_003, gd.float32)
    resident = value(gd.run(gd.upload(x), session))
    kept, launches, _, _ = cost(gd.compress(resident > 2, resident), session)
    assert_same(value(gd.run(gd.download(kept), session)), x[x > 2])
    assert launches <= 6  # The mask and its count take up to three, and the result is cleared.


CACHES = {
    "a step": lambda c, i, p, x: c.at[:, i].set(x[:, None, :]),
    "the last axis": lambda c, i, p, x: c.at[:, :, :, i].set(x[:, 0, None, None]),
    "a few steps": lambda c, i, p, x: c.at[:, i + gd.arange(3)].set(x[:, None, None, :]),
    "each head": lambda c, i, p, x: c.at[:, :, i].set(x[:, None, :]),
    "each row's own": lambda c, i, p, x: c.at[gd.arange(len(p)), p].set(x[:, None, :]),
    "each row's own, for all heads": lambda c, i, p, x: c.at[gd.arange(len(p)), :, p].set(
        x[:, None, :]
    ),
}


@pytest.mark.parametrize("name", CACHES)
@pytest.mark.parametrize("index", [gd.int32, gd.uint32])
def test_a_cache_in_a_loop_takes_one_store_and_no_copy(name, index):
    def decode(c, i, p, x):
        return gd.fori_loop(0, 100, lambda t, c: CACHES[name](c, i + t, p + t, x), c * 2)

    specs = ((32, 64, 64, 128), gd.float16), ((), index), (32, index), ((32, 128), gd.float16)
    kernels = kernels_of(decode, *specs)
    summaries = [x.summary for x in kernels]
    assert sum("scatter set" in x for x in summaries) == 1
    assert not any(re.search(r"\bmax\[", x) for x in summaries)  # As from comparing positions.
    assert sum(x.nbytes >= 2**25 for x in kernels) == 1
    assert sum(bool(x.within) for x in kernels) <= 4  # With the positions and their check.


def test_a_resident_cache_is_updated_in_place():
    session, shape = opened(DEVICES["cuda-sim"]()), (4, 64, 64, 32)
    i, p, x = np.int32(-2), np.int32([5, 0, -1, 5]), whole_numbers((4, 32), gd.float32)
    for name, f in CACHES.items():
        old = value(gd.run(gd.upload(np.ones(shape, np.float32)), session))
        new, launches, allocated, _ = cost(gd.jit(f).program(old, i, p, x), session)
        assert launches <= 6, name  # Half of them save the old elements.
        assert allocated < 4 * np.prod(shape) / 8, name
        expected = value(gd.jit(f, on="cpu")(np.ones(shape, np.float32), i, p, x))
        assert_same(value(gd.run(gd.download(new), session)), expected, name)


def test_positions_that_may_repeat_are_not_taken_for_distinct():
    rows = gd.arange(6)
    updates = {
        "overlapping rows": lambda x, p: x.at[3 * rows + p % 4].add(1.0),
        "a repeated row": lambda x, p: x.reshape(4, 8).at[rows // 2, p].add(1.0),
        "one row": lambda x, p: x.reshape(4, 8).at[:, p].add(1.0),
        "opposite runs": lambda x, p: x.at[(p[0] + rows) % 8 + (p[1] - rows) % 8].add(1.0),
    }
    x, p = np.zeros(32, np.float32), np.int32([3, 0, 0, 0, 3, 3])
    assert_as_the_oracle({name: (f, x, p) for name, f in updates.items()}, DEVICES["cuda-sim"]())


def test_a_row_whose_position_is_bad_does_not_race_with_the_next():
    c, x = np.ones((4, 64, 2, 8), np.float32), np.ones((4, 8), np.float32)
    f = gd.jit(CACHES["each row's own"], on=DEVICES["cuda-sim"]())
    error = f(c, np.int32(0), np.int32([69, 5, 0, 0]), x).failure()
    assert isinstance(error, gd.InvalidArgument)
    assert "index 69" in error.message
