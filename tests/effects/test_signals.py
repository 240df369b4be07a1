"""An exception from a signal handler is the user's: nothing turns it into a failure or drops it."""

import signal
import weakref
from functools import partial

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.base import disk_cache, signals
from gpudsl.interpreters import CPU, LLVM
from gpudsl.runtime.interpreter import Executable, HostDevice

KINDS = [TimeoutError, MemoryError, ValueError, gd.Other, gd.Unsupported, gd.OutOfMemory]
X = np.ones(3)


@pytest.fixture
def install():
    before = signal.getsignal(signal.SIGUSR1)
    yield partial(signal.signal, signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, before)


def ring(*_):
    signal.raise_signal(signal.SIGUSR1)


def throw(error, *_):
    raise error


def interpreter_that(action, stage):
    """The oracle, but it calls `action` at one stage."""

    def at(name):
        if name == stage:
            action()

    class Hooked(HostDevice):
        def compile(self, graph):
            at("compile")
            run = CPU().open(0).compile(graph).run
            return Executable(lambda *args: at("run") or run(*args))

        def download(self, buffer):
            at("download")
            return super().download(buffer)

    class Hooks(CPU):
        def open(self, device):
            at("open")
            return Hooked()

    return Hooks()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("stage", ["open", "compile", "run", "download"])
def test_it_passes_recover_and_fallback_once_the_cleanups_have_run(install, stage, kind):
    install(partial(throw, error := kind("deadline")))
    log, target = [], [interpreter_that(ring, stage), "cpu"]

    @gd.do
    def steps():
        y = yield from gd.compute(gd.asarray(X) + 1)
        return (yield from gd.download(y))

    program = steps().on(target).ensure(gd.defer(lambda: log.append("cleanup")))
    with pytest.raises(kind) as raised:
        gd.run(program.recover(lambda _: gd.pure(None)), "cpu")
    assert raised.value is error
    assert log == ["cleanup"]


@pytest.mark.parametrize("kind", KINDS)
def test_it_passes_tracing_conversion_and_the_fast_path(install, kind):
    install(partial(throw, kind("deadline")))

    class Slow:
        def __array__(self, dtype=None, copy=None):
            ring()

    actions = []
    fast = gd.jit(gd.exp, on=interpreter_that(lambda: [f() for f in actions], "run"))
    fast(X).unwrap()
    actions.append(ring)
    for call in (partial(gd.jit(ring, "cpu"), X), partial(fast, X), partial(gd.asarray, Slow())):
        with pytest.raises(kind, match=r"deadline$"):
            call()


def test_every_form_of_handler_is_recognised(install):
    def one_shot(number, frame):
        signal.signal(number, signal.SIG_IGN)
        raise TimeoutError

    def forgetful(number, frame):
        del number, frame
        raise TimeoutError

    class Deadline:
        def __call__(self, number, frame):
            throw(TimeoutError())

    for handler in (one_shot, forgetful, Deadline()):
        install(handler)
        with pytest.raises(TimeoutError):
            gd.jit(gd.exp, on=interpreter_that(ring, "run"))(X)


def test_it_passes_an_interpreter_that_wraps_exceptions(install):
    def wrap():
        try:
            ring()
        except OSError as error:
            raise gd.KernelFailed("the driver failed") from error

    install(partial(throw, TimeoutError()))
    with pytest.raises(TimeoutError):
        gd.jit(gd.exp, on=interpreter_that(wrap, "run"))(X)


@pytest.mark.parametrize("name", ["fstat", "replace"])
def test_the_disk_cache_does_not_take_it_for_a_failed_read_or_write(
    install, monkeypatch, tmp_path, name
):
    store = disk_cache.Store(tmp_path, 1 << 20)
    store.write("entry", b"data")
    install(partial(throw, TimeoutError()))
    with monkeypatch.context() as patch:
        patch.setattr(disk_cache.os, name, ring)
        with pytest.raises(TimeoutError):
            store.write("entry", store.read("entry"))


def test_the_same_exception_from_an_interpreter_is_a_failure_even_after_a_deadline(install):
    f = gd.jit(gd.exp, on=interpreter_that(partial(throw, TimeoutError("lost")), "run"))
    install(partial(throw, TimeoutError()))
    try:
        ring()
    except TimeoutError:
        failure = f(X).failure()
    assert isinstance(failure, gd.KernelFailed)


def test_a_program_may_turn_it_into_a_failure_itself(install):
    @gd.do
    def steps():
        try:
            yield from gd.defer(ring)
        except TimeoutError:
            yield from gd.fail(gd.Other("too late"))

    install(partial(throw, TimeoutError()))
    assert gd.run(steps(), LLVM()).failure() == gd.Other("too late")


def test_a_thread_that_is_slow_to_end_keeps_nothing_of_its_action(monkeypatch):
    lingering = []
    monkeypatch.setattr(
        signals._thread, "start_new_thread", lambda work, _: lingering.append(work) or work()
    )
    alive = weakref.ref(x := np.ones(3))
    assert signals.off_main_thread(x.sum) == 3
    del x
    assert (len(lingering), alive()) == (1, None)
