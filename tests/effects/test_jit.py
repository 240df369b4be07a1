import dataclasses
import pickle
from typing import Generic, TypeVar

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.testing.conformance.definitions import assert_same
from tests.fakes import Fake

X = np.arange(4, dtype=np.float32)


def counting(f, **options):
    traces = []
    return gd.jit(lambda *args: traces.append(args) or f(*args), on="cpu", **options), traces


def test_the_three_spellings():
    @gd.jit
    def plain(x):
        """Doubles."""
        return 2 * x

    @gd.jit(on="cpu")
    def placed(x):
        return plain.fn(x) + 1

    assert (plain.__name__, plain.__doc__) == ("plain", "Doubles.")
    assert_same(plain(X).unwrap(), 2 * X)
    assert_same(placed(x=X).unwrap(), 2 * X + 1)
    assert_same(gd.jit(placed, "llvm")(X).unwrap(), 2 * X + 1)


def test_data_floats_and_numpy_scalars_are_run_time_arguments():
    scaled, traces = counting(lambda x, a, b: x * (1 - a / 2) + b)
    for k in (0.0, 0.1, 2.0):
        assert_same(scaled(X + k, k, np.int8(k)).unwrap(), (X + k) * (1 - k / 2) + np.int8(k))
    assert len(traces) == 1
    assert scaled(X, np.float64(1), np.int8(1)).unwrap().dtype == np.float64
    assert scaled(X.astype(np.int8), 1.0, np.int8(1)).unwrap().dtype == np.float64


def test_everything_else_is_the_signature():
    identity, traces = counting(lambda x: x)
    signatures = [1, True, 2, "1", None, X, X[:2], X.astype(int), (X,), [X], {"a": X}, {"b": X}]
    signatures += [{1: X}, {1.0: X}, [None], gd.exp, gd.float32]
    for each in signatures * 2:
        assert type(identity(each).unwrap()) is type(each)
    assert len(traces) == len(signatures)


def test_static_parameters():
    traces = []

    @gd.jit(on="cpu", static=("scale", "axes", "activation"))
    def f(x, scale, *, axes=(0,), activation=gd.abs):
        traces.append(scale)
        return activation(x * scale).sum(axes)

    for scale in [1, 1.0, 0.0, -0.0, np.nan] * 2:
        f(X, scale).unwrap()
    assert len(traces) == 5
    assert f(X, scale=2, axes=[0], activation=gd.negative).unwrap() == -12
    assert "hashable" in f(X, X).failure().message
    assert "typo" in gd.jit(f.fn, static="typo")(X, 1).failure().message


def test_a_static_argument_is_read_when_it_is_given():
    f, factors = gd.jit(lambda x, c: x * c[0], static="c"), [2.0]
    program = f.program(X, factors).flat_map(gd.download)
    factors[0] = 5.0
    assert_same(gd.run(program).unwrap(), 2 * X)
    assert_same(gd.jit(f)(X, [2.0]).unwrap(), 2 * X)


def test_each_call_gets_its_own_copy_of_a_constant_result():
    f = gd.jit(lambda: np.zeros(2))
    f().unwrap()[:] = 1
    assert not f().unwrap().any()


V = TypeVar("V")


@dataclasses.dataclass
class Layer(Generic[V]):
    weights: V
    activation: object = gd.negative

    def __post_init__(self):
        self.doubled = 2 * self.weights

    @gd.jit
    def apply(self, x):
        return self.activation(self.doubled @ x)


def test_methods_of_dataclasses():
    layer = Layer[np.ndarray](X)
    assert layer.apply(X).unwrap() == -28
    assert gd.run(layer.apply.program(X).flat_map(gd.download)).unwrap() == -28
    assert gd.jit(layer.apply.fn)(X).unwrap() == -28


def test_it_pickles():
    assert pickle.loads(pickle.dumps(gd.jit(gd.sum, "cpu", static="axis")))(X, [0]).unwrap() == 6


def test_resident_tensors_are_not_sent_again():
    target = Fake()
    weights, bias = gd.run(gd.upload(X), target).unwrap(), gd.asarray(X)
    f = gd.jit(lambda x, w: x * w + bias, on=target)
    for _ in range(3):
        assert_same(f(X, weights).unwrap(), X * X + X)
    assert target.effects.count("upload") == 2 + 3
    assert target.effects.count("compile") == 1
    assert_same(f(weights + 1, weights).unwrap(), (X + 1) * X + X)


def test_program_gives_resident_tensors_where_the_program_runs():
    outer, own = Fake(), Fake()
    step = gd.jit(lambda x, rate: {"x": x * rate})
    program = step.program(X, 2.0).flat_map(lambda out: step.program(out["x"], 3.0))
    result = gd.run(program, outer).unwrap()
    assert outer.effects == ["open", "compile", "upload", "launch", "launch"]
    assert_same(gd.run(gd.download(result["x"])).unwrap(), 6 * X)
    gd.run(gd.jit(gd.exp, on=own).program(X), outer).unwrap()
    assert "launch" in own.effects


def test_bad_calls_are_failures():
    f, leaked = gd.jit(lambda x: x + 1), []
    gd.jit(lambda x, s: leaked.extend([x, s]))(X, 1.0).unwrap()
    outcomes = {
        "too many": f(X, X),
        "object": f(object()),
        "Spec": f(gd.Spec((3,), gd.float32)),
        "outside its trace": gd.run(gd.download(leaked[0] + 1)),
        "outside its": gd.run(gd.download(leaked[1] + 1)),
        "static=": gd.jit(gd.reshape)(X, [2, 2]),
        "names from": gd.jit(gd.exp, static=0)(X),
        "NoneType": f([1.0, None]),
        "strings": f(["a"]),
        "gd.stack": gd.run(gd.upload([gd.asarray(X)])),
        "gd.run": gd.jit(gd.download)(X),
        "gd.where": gd.jit(lambda x: x if x[0] > 0 else -x)(X),
        "function": gd.jit(3)(X),
    }
    for words, outcome in outcomes.items():
        assert isinstance(outcome.failure(), gd.InvalidArgument), words
        assert words in outcome.failure().message
    with pytest.raises(ZeroDivisionError):
        gd.jit(lambda x: 1 / 0)(X)


def test_explain_runs_nothing(compiles):
    def f(x, w):
        return gd.tanh(x @ w).sum(axis=1)

    specs = gd.Spec((10**6, 64), gd.float32), np.ones((64, 32), np.float32)
    plan = gd.explain(f, *specs, on="llvm").unwrap()
    assert compiles == []
    assert [each.emitter for each in plan.kernels] == ["matmul", "general"]
    assert plan.flops == 10**6 * 32 * (2 * 64 + 2)
    assert plan.peak_bytes == 4 * (10**6 * (64 + 32 + 1) + 64 * 32)
    assert "define void @kernel" in plan.kernels[0].source
    assert "parallel i0 < 1000000" in plan.kernels[1].loops
    assert "2 kernels" in str(plan)
    oracle = gd.explain(gd.jit(f, on="cpu"), *specs).unwrap()
    assert (len(oracle.kernels), oracle.flops) == (3, plan.flops)
    assert isinstance(gd.explain(f, X, X[:2], on="llvm").failure(), gd.InvalidShape)
    assert isinstance(gd.explain(f, *specs, on=Fake()).failure(), gd.Unsupported)
    assert "aarch64" in gd.explain(f, *specs, on="llvm", arch="z80").failure().message


def test_explain_opens_no_device_and_blames_the_step_at_fault():
    class Planner(Fake):
        def explain(self, graph, arch):
            raise gd.Unsupported(f"for {arch}").at_step(1)

    def f(x):
        y = gd.exp(x)
        return gd.tanh(y)

    target = Planner(open=gd.DeviceUnavailable("no driver"))
    for arch in (None, "new"):
        error = gd.explain(f, X, on=target, arch=arch).failure()
        assert error == gd.Unsupported(f"for {arch}")
        assert error.where == f"{__file__}:{f.__code__.co_firstlineno + 1}"
    assert target.effects == []
    assert gd.explain(f, X, on=[target, Planner(), "cpu"]).unwrap().backend == "cpu"


def test_a_function_that_fails_on_a_lazy_argument_is_blamed_on_its_own_line():
    def f(x):
        return x @ x[:2]

    lazy = gd.asarray(X) + 1
    for outcome in (gd.jit(f, on="cpu")(lazy), gd.run(gd.jit(f).program(lazy), "cpu")):
        assert outcome.failure().where == f"{__file__}:{f.__code__.co_firstlineno + 1}"


def test_a_jit_function_called_by_another_is_inlined():
    @gd.jit(on="nowhere", static="axis")
    def inner(x, table, scale, axis):
        return {"y": (x * scale.astype(x.dtype) + table[x.argmax()]).sum(axis), "table": np.ones(2)}

    def outer(x):
        found = inner(x, [1.0, 2.0, 3.0], 0.5, axis=0)
        assert isinstance(found, gd.GPUSuccess)
        assert {type(each) for each in found.unwrap().values()} == {gd.Tensor}
        step = gd.jit(lambda y: y + x[1])  # Only its closure is traced.
        y = gd.fori_loop(0, 2, lambda _, y: step(y).unwrap(), found.unwrap()["y"])
        return y + step(np.float64(10)).unwrap()

    on = gd.testing.Recording("cpu")
    assert gd.jit(outer, on)(np.arange(3.0)).unwrap() == 1.5 + 9 + 2 + 11
    assert on.count("launch") == 1


def test_an_inlined_call_fails_the_outer_one_at_its_own_line():
    inner = gd.jit(lambda x: x @ x[:2])
    error = gd.jit(lambda x: inner(x).unwrap(), "cpu")(np.ones(3)).failure()
    assert (error, error.where) == (alone := inner(np.ones(3)).failure(), alone.where)


def test_a_call_that_needs_nothing_traced_still_gives_arrays():
    total = gd.jit(gd.sum, "cpu")
    outer = gd.jit(lambda x: x[: total(np.int32([1, 1])).unwrap().item()], "cpu")
    assert outer(np.arange(5)).unwrap().tolist() == [0, 1]
    square = gd.jit(lambda x: x @ x, "cpu")
    failing = gd.jit(lambda x: x + square(gd.ones((2, 3))).unwrap(), "cpu")
    assert isinstance(failing(1.0).failure(), gd.InvalidShape)


def test_a_loaded_function_is_inlined_too():
    loaded = gd.aot.deserialize(gd.aot.serialize(lambda x, s: x * s, np.ones(2), 1.0).unwrap())
    outer = gd.jit(lambda x: loaded.unwrap()(x + 1, 3.0).unwrap(), "cpu")
    assert outer(np.ones(2)).unwrap().tolist() == [6, 6]
