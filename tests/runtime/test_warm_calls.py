"""A repeated call on resident tensors makes few Python calls, and means what a first one does."""

import sys
from pathlib import Path

import numpy as np
import pytest

import gpudsl as gd
from gpudsl import aot
from gpudsl.testing import Faulty

PACKAGE = str(Path(gd.__file__).parent)
SIMULATED = ("simulator", "stand_in")  # These stand for the vendor's libraries.


def calls_in(action):
    files = []
    sys.setprofile(lambda frame, event, _: event == "call" and files.append(frame.f_code))
    try:
        action()
    finally:
        sys.setprofile(None)
    own = (x for x in files if x.co_filename.startswith(PACKAGE))
    return [x.co_name for x in own if not any(name in x.co_filename for name in SIMULATED)]


@pytest.mark.parametrize("target", ["of run", "of jit", "both", "a session", "the environment"])
@pytest.mark.parametrize("size", [8, 1 << 16])
def test_a_warm_call_makes_at_most_80(target, size, monkeypatch):
    on = gd.run(gd.open_session("cuda-sim")).unwrap() if target == "a session" else "cuda-sim"
    x = gd.run(gd.upload(np.ones(size, np.float32)), on).unwrap()
    add = gd.jit(lambda x: x + x, on=on if target in ("of jit", "both") else None)
    if target in ("of jit", "the environment"):
        monkeypatch.setenv("GPUDSL_BACKEND", on)
        on = None
    assert gd.run(add.program(x).flat_map(gd.download), on).unwrap().sum() == 2 * size
    calls = calls_in(lambda: gd.run(add.program(x), on))
    assert 10 < len(calls) <= 80, calls


SCALE = 2.0


@pytest.mark.parametrize("on", ["llvm", "cuda-sim"])
@pytest.mark.parametrize("size", [8, 1 << 16])
def test_a_warm_call_means_what_a_first_one_does(on, size, monkeypatch):
    session = gd.run(gd.open_session(on)).unwrap()
    f = gd.jit(lambda x, i, a: x * SCALE + x[i] * a)
    store = gd.jit(lambda x: x.at[0].set(5))
    old = gd.run(gd.upload(np.ones(size, np.float32)), session).unwrap()

    def first_of(*args):
        return gd.run(f.program(*args), session).map(lambda x: gd.run(gd.download(x)).unwrap()[0])

    assert [first_of(old, np.int32(0), a).unwrap() for a in (1.0, 3.0)] == [3, 5]
    new = gd.run(store.program(old), session).unwrap()
    assert [first_of(x, np.int32(0), 1.0).unwrap() for x in (new, old, new)] == [15, 3, 15]
    error = first_of(old, np.int32(size), 1.0).failure()
    assert (type(error), error.where.rpartition(":")[0]) == (gd.InvalidArgument, __file__)
    monkeypatch.setitem(globals(), "SCALE", 4.0)
    assert first_of(old, np.int32(0), 1.0).unwrap() == 5
    del new
    live = session.live_bytes
    kept = gd.run(f.program(old, np.int32(0), 1.0), session)
    assert session.live_bytes == live + 4 * size
    gd.run(gd.close_session(session))
    assert "closed" in gd.run(f.program(kept.unwrap(), np.int32(0), 1.0), on).failure().message


@pytest.mark.parametrize("error", [gd.OutOfMemory, gd.Unsupported, gd.KernelFailed])
def test_a_warm_call_that_fails_is_not_tried_again(error):
    faulty, double = Faulty("llvm", "launch", nth=3, error=error), gd.jit(lambda x: x * 2)
    x = gd.run(gd.upload(np.ones(8)), faulty).unwrap()
    outcomes = [gd.run(double.program(x), faulty) for _ in range(4)]
    assert [type(x) for x in outcomes] == [gd.GPUSuccess] * 2 + [gd.GPUFailed, gd.GPUSuccess]
    assert type(outcomes[2].failure()) is error


def test_a_warm_call_steps_down():
    faulty, double = Faulty("llvm", "launch", 2, gd.Unsupported), gd.jit(lambda x: x * 2)
    x = gd.run(gd.upload(np.ones(8)), faulty).unwrap()
    for _ in range(2):
        assert gd.run(double.program(x).flat_map(gd.download), [faulty, "cpu"]).unwrap().sum() == 16
    assert faulty.fired == 1


def test_a_loaded_function_takes_a_scalar_for_an_array_every_time():
    text = aot.serialize(lambda x, a: x * a, np.ones(8), np.ones(())).unwrap()
    f, x = aot.deserialize(text, "llvm").unwrap(), gd.run(gd.upload(np.ones(8)), "llvm").unwrap()
    for a in map(np.float64, (2, 3)):
        assert gd.run(f.program(x, a).flat_map(gd.download)).unwrap().sum() == 8 * a


def test_a_loaded_function_checks_a_static_float_every_time():
    scaled = gd.jit(lambda x, a: x * a, static="a")
    f = aot.deserialize(aot.serialize(scaled, np.ones(8), 2.0).unwrap(), "llvm").unwrap()
    x = gd.run(gd.upload(np.ones(8)), "llvm").unwrap()
    for call in (lambda a: gd.run(f.program(x, a)), lambda a: f(np.ones(8), a)):
        assert [type(call(a)) for a in (2.0, 2.0, 3.0)] == [gd.GPUSuccess] * 2 + [gd.GPUFailed]


def test_a_lone_effect_is_blamed_on_its_own_line():
    program, line = gd.compress(np.ones(4, bool), np.ones((2, 2)), 0), sys._getframe().f_lineno
    assert gd.run(program, "cpu").failure().where == f"{__file__}:{line}"
