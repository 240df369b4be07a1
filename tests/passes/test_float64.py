"""The rule for a device with no float64, in the details that the conformance suite leaves."""

import sys

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.graph.primitives import Constant, Parameter
from gpudsl.graph.scalar_ops import SCALAR_OPS
from gpudsl.interpreters import Executable
from gpudsl.testing.conformance.definitions import assert_same, special_values
from gpudsl.testing.conformance.subject import refused, value
from tests.fakes import Fake, Single, _FakeDevice

f = np.float32
X, DATA = f([1, 2, 3]), np.float64([1, 2, 3]) / 3


def next_line():
    return f"{__file__}:{sys._getframe(1).f_lineno + 1}"


def packed(target):
    return value(gd.run(gd.upload(DATA, pack=gd.PackMode.PREFER_F32), target))


FLOAT_OPS = [name for name, op in SCALAR_OPS.items() if op.ufunc and "bitwise" not in name]


@pytest.mark.parametrize("name", FLOAT_OPS)
def test_the_host_gives_the_oracles_bits_for_every_operation(name):
    def work(s, t):
        result = getattr(gd, name)(*(s, t)[: SCALAR_OPS[name].ufunc.nin]).astype(gd.float64)
        return result.astype(f), (result - result.astype(f)).astype(f)  # And the bits after those.

    single, oracle = (gd.jit(work, on=each) for each in (Single(), "cpu"))
    values = [0.0, -0.0, 0.1, 0.5, -3.0, 1e300, np.inf, -np.inf, np.nan]
    for s in values:
        for t in values:
            assert_same(np.array(value(single(s, t))), np.array(value(oracle(s, t))), (s, t))


def test_a_float32_tensor_is_compared_exactly_at_the_ends_of_its_range():
    x = special_values(f)
    compare = gd.jit(lambda x, s: [x < s, x <= s, x > s, x >= s, x == s, x != s], on=Single())
    for s in np.float64([1e-60, -1e-60, 2e-45, x[11], np.nextafter(float(x[11]), np.inf)]):
        assert_same(np.array(value(compare(x, s))), np.array(compare.fn(x.astype(float), s)), s)


def test_constants_stay_constants_and_new_floats_compile_nothing():
    graphs = []
    scaled = gd.jit(
        lambda x, s: x * (1 - s / 3) + gd.sqrt(2.0).astype(f), on=Single(compile=graphs.append)
    )
    for s in (0.1, 0.2):
        assert_same(value(scaled(X, s)), X * (1 - s / 3) + f(2**0.5))
    (graph,) = graphs
    leaves = [type(step.op) for step in graph.steps if isinstance(step.op, Constant | Parameter)]
    assert sorted(leaves, key=str) == [Constant, Parameter]


def test_a_packed_input_excuses_only_the_work_that_is_connected_to_it():
    target = Single()
    p = packed(target)
    joined = gd.jit(lambda p, x: (p + x.astype(gd.float64), x.astype(gd.int32).mean() < p), target)
    total, less = value(joined(p, X))
    assert_same(total, (f(DATA) + X).astype(np.float64))
    assert not less.any()
    for apart in [
        lambda p, x, s: (p * 2, x.astype(gd.float64)),
        lambda p, x, s: (p * s, x.astype(gd.float64) * s),
        lambda p, x, s: p.astype(f).astype(gd.float64),
        lambda p, x, s: (p > 0).mean(),
        lambda p, x, s: (p * s, s),
        lambda p, x, s: p + DATA,
    ]:
        with refused():
            value(gd.jit(apart, on=target)(p, X, 0.1))


def test_packing_a_narrower_type_excuses_nothing():
    program = gd.upload(X, pack=gd.PackMode.PREFER_F16).map(lambda x: x.astype(gd.float64))
    with refused():
        value(gd.run(program, Single()))


def test_unpacked_data_is_blamed_on_its_upload_wherever_it_lives():
    line = next_line()
    upload = gd.upload(DATA)
    elsewhere = value(gd.run(upload, "cpu"))
    for program in (upload, gd.download(elsewhere + packed("cpu"))):
        error = gd.run(program, Single()).failure()
        assert (type(error), error.where) == (gd.Unsupported, line)
        assert "PREFER_F32" in error.message


def test_a_result_is_packed_and_stays_so_through_every_way_of_computing():
    target = Single()
    session = value(gd.run(gd.open_session(target)))
    halve, traces = gd.jit(lambda x: traces.append(x) or x / 2), []
    program = (
        gd.pure(packed(session) * 3)
        .attempt()  # Computes it.
        .flat_map(lambda x: gd.compute(x.unwrap() + 1))
        .flat_map(halve.program)
        .flat_map(lambda x: halve.program(x - 1))
    )
    result = value(gd.run(program, session))
    del program
    want = (((f(DATA) * 3 + 1) / 2 - 1) / 2).astype(np.float64)
    assert len(traces) == 1
    traces.clear()
    assert session.live_bytes == 3 * 4
    assert_same(value(gd.run(gd.download(result), session)), want)
    assert_same(value(gd.run(gd.download(result / 3), "cpu")), want / 3)
    assert_same(value(gd.jit(gd.negative, on=session)(result * 2)), -2 * want)


def test_memory_limit_counts_a_result_as_it_is_stored():
    target = Single()
    target.memory_limit = 2 * X.nbytes
    assert_same(value(gd.run(gd.download(-packed(target)), target)), -f(DATA).astype(float))


def test_a_long_chain_is_narrowed_without_recursion():
    def chain(p, x, s):
        mask = gd.where(x > 1, s, 0.0)
        for _ in range(3000):
            p, s, mask = -p, s + 1.0, mask[::-1]
        return p * s + mask.astype(f)

    want = f(DATA) * f(3000.5) + f([0, 0.5, 0.5])
    assert_same(value(gd.jit(chain, on=Single())(packed("cpu"), X, 0.5)), want.astype(float))


def test_the_wrong_number_of_stored_dtypes_is_a_failure(monkeypatch):
    monkeypatch.setattr(_FakeDevice, "compile", lambda *_: Executable(list, dtypes=[X.dtype] * 2))
    assert isinstance(gd.jit(gd.exp, on=Fake())(X).failure(), gd.KernelFailed)
