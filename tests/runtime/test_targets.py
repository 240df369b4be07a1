import gc
import logging
import subprocess
import sys
import weakref

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.interpreters import CPU, LLVM
from gpudsl.runtime import registry
from tests.fakes import Fake
from tests.scaling import calls_made

X = np.arange(4.0)


def backend(on=None):
    return gd.run(gd.active_backend(), on).value_or(None)


def missing():
    return Fake("missing", open=gd.DeviceUnavailable("no driver"))


def test_a_name_or_an_interpreter_is_exact(monkeypatch):
    monkeypatch.setenv("GPUDSL_BACKEND", "llvm")
    assert [backend("cpu"), backend(CPU()), backend(Fake())] == ["cpu", "cpu", "fake"]
    assert gd.run(gd.pure(1), missing()) == gd.GPUFailed(gd.DeviceUnavailable("no driver"))
    error = gd.run(gd.pure(1), "lvm").failure()
    assert isinstance(error, gd.DeviceUnavailable)
    assert "llvm" in error.message


def test_a_list_takes_the_first_available_and_else_cpu(caplog):
    caplog.set_level(logging.INFO, "gpudsl")
    later = Fake("later")
    assert backend([missing(), "nowhere", "llvm", later]) == "llvm"
    assert later.effects == []
    assert [each.args[0] for each in caplog.records] == ["missing", "nowhere"]
    assert backend([missing()]) == backend([]) == "cpu"
    assert "stepping down to cpu" in caplog.text


def test_the_default_prefers_a_gpu_and_then_llvm(monkeypatch):
    for name in ("cuda", "metal"):
        monkeypatch.setitem(registry._loaded, name, missing())
    assert backend() == "llvm"
    assert [each.backend for each in gd.run(gd.list_devices()).unwrap()] == ["llvm", "cpu"]
    for name in ("metal", "cuda"):
        monkeypatch.setitem(registry._loaded, name, Fake(name))
        assert backend() == name


def test_a_list_looks_for_a_missing_device_once_and_a_name_every_time(monkeypatch):
    for name in ("cuda", "metal"):
        monkeypatch.setitem(registry._loaded, name, missing())
    default, named = gd.jit(gd.exp), gd.jit(gd.exp, on="llvm")
    for f in (default, named) * 2:
        f(X).unwrap()
    assert calls_made(lambda: default(X)) <= 1.3 * calls_made(lambda: named(X))
    cuda = registry._loaded["cuda"]
    assert cuda.effects == ["open"]
    cuda.faults.clear()
    assert [backend(), backend("cuda"), backend()] == ["llvm", "missing", "missing"]


@pytest.mark.parametrize(
    ("setting", "chosen"),
    [("cpu", "cpu"), (" nowhere , LLVM ", "llvm"), ("nowhere,", "cpu"), ("nowhere", None)],
)
def test_the_environment_replaces_the_default_and_any_list(monkeypatch, setting, chosen):
    monkeypatch.setenv("GPUDSL_BACKEND", setting)
    assert backend() == backend([Fake()]) == chosen
    assert gd.run(gd.active_backend().on([Fake()]), "cpu").value_or(None) == chosen


def test_auto_means_the_default_and_blank_means_unset(monkeypatch):
    default = backend()
    monkeypatch.setenv("GPUDSL_BACKEND", "auto")
    assert backend([Fake()]) == default
    monkeypatch.setenv("GPUDSL_BACKEND", " ")
    assert backend([Fake()]) == "fake"


def test_on_covers_its_own_part_alone():
    here = gd.active_backend()
    parts = [
        here,
        here.on(Fake()),
        gd.fail(gd.Other()).on("llvm").recover(lambda _: here),
        here.on("llvm").on(Fake()),
    ]
    assert gd.run(gd.sequence(parts), "cpu").unwrap() == ["cpu", "fake", "cpu", "llvm"]
    fallback = here.on(missing()).recover(lambda _: here.on("llvm"), only=gd.DeviceUnavailable)
    assert gd.run(fallback, "cpu").unwrap() == "llvm"


@pytest.mark.parametrize("effect", ["upload", "compile"])
@pytest.mark.parametrize("through", ["run", "on", "session"])
def test_unsupported_steps_down_before_any_handler_sees_it(effect, through, caplog):
    first, second, calls = (
        Fake("first", **{effect: gd.Unsupported("no float64")}),
        Fake("second"),
        [],
    )
    program = gd.upload(X).map(lambda x: calls.append(1) or x + 1).flat_map(gd.download)
    program, targets = program.recover(calls.append), [first, second]
    outcome = {
        "run": lambda: gd.run(program, targets),
        "on": lambda: gd.run(program.on(targets), "cpu"),
        "session": lambda: gd.run(gd.with_session(targets, lambda _: program), "cpu"),
    }[through]()
    assert outcome.unwrap().tolist() == [1, 2, 3, 4]
    assert calls == [1]
    assert "launch" in second.effects
    assert "stepping down from first to second: no float64" in caplog.text
    assert (first.effects[-1], second.effects[-1]) == ("close", "close") or through != "session"


def test_nothing_else_steps_down():
    program, second = gd.download(gd.asarray(X) + 1), Fake()
    for error in (gd.OutOfMemory("x"), gd.KernelFailed("x"), gd.DeviceUnavailable("x")):
        assert gd.run(program, [Fake(launch=error), second]) == gd.GPUFailed(error)
    assert gd.run(gd.fail(gd.Unsupported("mine")), [Fake(), second]) == gd.GPUFailed(
        gd.Unsupported("mine")
    )
    assert second.effects == []
    refuses = Fake(compile=gd.Unsupported("x"))
    assert (
        gd.run(program, refuses) == gd.run(program, [refuses]) == gd.GPUFailed(gd.Unsupported("x"))
    )


def test_another_interpreter_copies_a_tensor_once():
    home, away = Fake(), Fake()
    x, constant = gd.run(gd.upload(X), home).unwrap(), gd.asarray(X)
    for _ in range(3):
        assert gd.run(gd.download(x @ constant), away).unwrap() == X @ X
    assert (home.effects.count("download"), away.effects.count("upload")) == (1, 2)


def test_closing_a_session_frees_the_copies_of_its_tensors():
    home, away = gd.run(gd.traverse(gd.open_session, ["cpu", "llvm"])).unwrap()
    x = gd.run(gd.upload(X), home).unwrap()
    gd.run(gd.download(x + 1), away).unwrap()
    assert away.live_bytes == X.nbytes
    gd.run(gd.close_session(home)).unwrap()
    assert away.live_bytes == 0


def test_compute_moves_a_tensor_out_of_a_session_that_then_closes():
    inner = gd.with_session(
        Fake(), lambda _: gd.upload(X).flat_map(lambda x: gd.compute(x).on("cpu"))
    )
    assert gd.run(inner.flat_map(gd.download)).unwrap().tolist() == X.tolist()


def test_tensors_keep_an_interpreters_session_alive():
    target = Fake()
    effects, alive = target.effects, weakref.ref(target)
    x = gd.run(gd.upload(X), target).unwrap()
    del target
    gc.collect()
    assert gd.run(gd.download(x)).unwrap().tolist() == X.tolist()
    assert "close" not in effects
    del x
    gc.collect()
    assert (effects[-1], alive()) == ("close", None)


def test_sessions_are_separate_and_open_the_device_asked_for():
    target = Fake()
    first, second = gd.run(
        gd.sequence([gd.open_session(target), gd.open_session(target, 1)])
    ).unwrap()
    assert target.device == 1
    x = gd.run(gd.upload(X), second).unwrap()
    assert (first.live_bytes, second.live_bytes) == (0, x.size * 8)


def test_memory_limit_is_exceeded_and_then_recovered_from():
    data = np.ones((1000, 100), np.float32)
    session = gd.run(gd.open_session(LLVM(memory_limit=3 * data.nbytes))).unwrap()
    attempts = []

    def gram_sums(x, rows):
        def halve(error):
            attempts.append((rows, session.live_bytes, error.message))
            return gram_sums(x, rows // 2)

        batches = gd.traverse(lambda at: gd.download(x[at : at + rows] @ x.T), range(0, 1000, rows))
        return batches.map(np.concatenate).recover(halve, only=gd.OutOfMemory)

    result = gd.run(gd.upload(data).flat_map(lambda x: gram_sums(x, 1000)), session).unwrap()
    assert (result == np.full((1000, 1000), 100)).all()
    assert [each[:2] for each in attempts] == [(rows, data.nbytes) for rows in (1000, 500, 250)]
    assert "memory_limit is 1,200,000" in attempts[0][2]
    assert isinstance(gd.run(gd.upload(np.ones(10**6)), session).failure(), gd.OutOfMemory)
    assert session.live_bytes == 0


def test_third_parties_register_through_an_entry_point(tmp_path, monkeypatch):
    (tmp_path / "plugin-1.0.dist-info").mkdir()
    (tmp_path / "plugin-1.0.dist-info/METADATA").write_text("Name: plugin\nVersion: 1.0\n")
    (tmp_path / "plugin-1.0.dist-info/entry_points.txt").write_text(
        "[gpudsl.interpreters]\nfake = tests.fakes:Fake\nbroken = no_such_module:X\n"
        "wrong = builtins:dict\ncpu = builtins:dict\n"
    )
    monkeypatch.setattr(registry, "_loaded", {})
    assert backend("fake") is None
    monkeypatch.syspath_prepend(tmp_path)
    assert backend(["broken", "wrong", "fake"]) == "fake"
    assert gd.jit(gd.sum, on="fake")(X).unwrap() == 6
    assert "no_such_module" in gd.run(gd.pure(1), "broken").failure().message
    assert backend("cpu") == "cpu"


def test_import_loads_no_back_end():
    script = """
import sys, gpudsl, gpudsl.interpreters
def loaded(): return [m for m in sys.modules if m.startswith(("llvmlite", "gpudsl.compiler"))]
assert not loaded() and "gpudsl.interpreters.cpu" not in sys.modules
assert gpudsl.jit(gpudsl.sum, on="cpu")([1, 2]).unwrap() == 3 and not loaded()
sys.modules["llvmlite"] = None
assert gpudsl.run(gpudsl.active_backend(), ["llvm"]).unwrap() == "cpu"
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
