"""`parallel`, `timeout`, `retry`, `bracket` and `run_async`, one promise at a time."""

import asyncio
import contextvars
import pickle
import signal
import subprocess
import sys
import threading
import time
from functools import partial

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.base import cancellation
from gpudsl.compiler import pipeline
from gpudsl.testing import Faulty, Recording
from gpudsl.testing.conformance.concurrency import PATIENCE_SECONDS, stopped_by_ctrl_c, until
from tests.effects.pipelines import forever, workers

X = np.arange(4, dtype=np.float32)


@pytest.fixture(autouse=True)
def _no_thread_is_left():
    yield
    assert not workers()


def tell(log, entry):
    return gd.defer(lambda: log.append(entry))


def after(event, program):
    return gd.defer(lambda: event.wait(PATIENCE_SECONDS)).flat_map(lambda _: program)


def spin(x):
    return gd.while_loop(lambda s: s.sum() >= 0, lambda s: abs(s) * 0.5 + 1, x)


endless = gd.jit(spin)


@pytest.mark.parametrize(("count", "limit", "together"), [(40, None, 40), (12, 3, 3), (2, 9, 2)])
def test_branches_run_at_once_up_to_the_limit(count, limit, together):
    barrier, threads = threading.Barrier(together, timeout=PATIENCE_SECONDS), set()

    def meet(n):
        threads.add(threading.current_thread())
        barrier.wait()
        return n

    program = gd.parallel((gd.pure(n).map(meet) for n in range(count)), limit=limit)
    assert gd.run(program, "cpu").unwrap() == list(range(count))
    assert len(threads) == together


@pytest.mark.parametrize("first", [gd.Other("first"), ZeroDivisionError()])
def test_the_earliest_error_in_order_wins_and_only_later_branches_are_cancelled(first):
    begun, cancelled, log = threading.Event(), threading.Event(), []

    def throw():
        raise first

    program = gd.parallel(
        [
            after(cancelled, tell(log, "not cancelled")),
            after(cancelled, gd.defer(throw)),
            after(begun, gd.fail(gd.Other("second"))),
            gd.defer(begun.set).flat_map(lambda _: forever()).ensure(gd.defer(cancelled.set)),
        ]
    )
    if isinstance(first, gd.GPUError):
        assert gd.run(program, "cpu") == gd.GPUFailed(first)
    else:
        with pytest.raises(ZeroDivisionError):
            gd.run(program, "cpu")
    assert log == ["not cancelled"]


def test_branches_have_their_own_targets_and_contexts_and_compute_their_tensors():
    variable, one, other = contextvars.ContextVar("v"), Recording("llvm"), Recording("cpu")
    variable.set("outer")
    branch = gd.defer(lambda: (variable.get(), variable.set("inner") and gd.asarray(X) + 1))
    found = gd.run(gd.parallel([branch.on(one), branch, branch], limit=1), other).unwrap()
    assert [name for name, _ in found] == ["outer"] * 3
    assert (one.count("launch"), other.count("launch")) == (1, 2)


def test_branches_that_need_one_graph_open_and_compile_once():
    on, barrier = Recording("llvm"), threading.Barrier(6, timeout=PATIENCE_SECONDS)
    work = gd.download(gd.tanh(gd.asarray(X) * 17).sum()).on(on)
    gd.run(gd.parallel([gd.defer(barrier.wait).flat_map(lambda _: work)] * 6), "cpu").unwrap()
    assert [on.count(x) for x in ("open", "compile", "launch")] == [1, 1, 6]


def test_many_branches_and_deep_nests():
    assert gd.run(gd.parallel(map(gd.pure, range(5000))), "cpu").unwrap() == list(range(5000))
    assert gd.run(gd.parallel([])).unwrap() == []
    nested = timed = forever()
    for _ in range(100):
        nested = gd.parallel([nested])
    for _ in range(5000):
        timed = timed.timeout(3600)
    for program in (nested, timed):
        assert isinstance(gd.run(program.timeout(0.05), "cpu").failure(), gd.TimedOut)


def test_a_host_with_no_more_threads(monkeypatch):
    start, allowed = threading.Thread.start, [1]

    def rationed(thread):
        if not allowed:
            raise RuntimeError("can't start new thread")
        start(thread), allowed.pop()

    monkeypatch.setattr(threading.Thread, "start", rationed)
    slow = gd.defer(lambda: time.sleep(0.01) or 1)
    assert gd.run(gd.parallel([slow] * 3), "cpu").unwrap() == [1, 1, 1]
    for program in (gd.parallel([slow]), slow.timeout(9), gd.Stream.of([1]).prefetch(1).drain()):
        assert isinstance(gd.run(program, "cpu").failure(), gd.OutOfMemory)


def test_a_timeout_names_its_line_and_runs_the_cleanups_to_their_ends():
    log = []
    slow_cleanup = gd.sequence([gd.defer(lambda: time.sleep(0.02)), tell(log, "cleanup")])
    program = forever().recover(gd.pure).attempt().ensure(slow_cleanup).timeout(0.01)
    error = gd.run(program, "cpu").failure()
    assert error == gd.TimedOut("the program did not end within 0.01 s")
    assert error.where.startswith(__file__)
    assert log == ["cleanup"]
    assert pickle.loads(pickle.dumps(error)) == error


def test_an_outer_deadline_is_not_recovered_inside_and_a_cleanup_may_have_its_own():
    log = []
    inner = forever().timeout(3600).recover(lambda _: tell(log, "handler"))
    cleanup = forever().timeout(0.02).recover(lambda error: tell(log, error.message))
    error = gd.run(inner.ensure(cleanup).timeout(0.01), "cpu").failure()
    assert "0.01 s" in error.message
    assert log == ["the program did not end within 0.02 s"]
    assert (
        gd.run(gd.pure(1).timeout(float("inf")).timeout(10**400).timeout(np.float32(99))).unwrap()
        == 1
    )
    assert isinstance(gd.run(tell(log, "never").timeout(0)).failure(), gd.TimedOut)
    assert "never" not in log


def test_a_callback_is_never_interrupted_nor_is_a_run_within_it():
    log = []

    def late(_):
        time.sleep(0.05)
        log.append(gd.run(gd.upload(X).flat_map(lambda x: gd.download(x.sum())), "llvm").unwrap())
        log.append(gd.jit(gd.sum, "llvm")(X).unwrap())

    program = gd.pure(None).map(late).map(log.append).timeout(0.04)
    until(lambda: isinstance(gd.run(program, "cpu").failure(), gd.TimedOut) and log)
    assert log == [6, 6]


@gd.kernel
def count_up(n):
    while n >= 0:
        n = n % 1000 + 1
    return n


def cubed(x):
    return gd.exp(x[:, None, None] * x[:, None] + x).sum()


@pytest.mark.parametrize(
    ("on", "f", "data"),
    [
        ("llvm", spin, X),
        ("llvm", spin, np.ones(1 << 20, np.float32)),
        ("llvm", partial(gd.map, count_up), np.int32([1])),
        ("llvm", cubed, np.ones(200_000, np.float32)),
        ("cpu", spin, X),
        ("cpu", partial(gd.map, count_up), np.int32([1])),
    ],
)
def test_a_deadline_or_a_failed_sibling_stops_a_computation_that_would_never_end(on, f, data):
    session = gd.run(gd.open_session(on)).unwrap()
    work = gd.jit(f).program(data)
    for seconds in (0.3, 0.05):  # The second finds it compiled.
        assert isinstance(gd.run(work.timeout(seconds), session).failure(), gd.TimedOut)
    failing = gd.defer(lambda: time.sleep(0.05) or gd.fail(gd.Other("sibling")))
    assert gd.run(gd.parallel([failing, work, work]), session) == gd.GPUFailed(gd.Other("sibling"))
    assert session.live_bytes == 0
    assert gd.run(gd.download(gd.asarray(X).sum()), session).unwrap() == 6


def test_a_cancelled_update_leaves_the_old_tensor_as_it_was():
    def scribble(x):
        x = x.at[0].set(5)
        return x.at[1].set(spin(x[:4]).sum())

    session = gd.run(gd.open_session("llvm")).unwrap()
    old = gd.run(gd.compute(gd.ones(1 << 18, gd.float32)), session).unwrap()
    for _ in range(2):
        failure = gd.run(gd.jit(scribble).program(old).timeout(0.3), session).failure()
        assert isinstance(failure, gd.TimedOut)
    assert gd.run(gd.download(old), session).unwrap().tolist() == [1] * (1 << 18)


def test_ctrl_c_cancels_every_branch_and_producer():
    log, begun = [], threading.Barrier(3, timeout=PATIENCE_SECONDS)
    work = gd.defer(begun.wait).flat_map(lambda _: endless.program(X))
    stream = gd.Stream.of([1]).through(lambda _: work).ensure(tell(log, "stream")).prefetch(1)
    program = gd.parallel([work.ensure(tell(log, "branch")).timeout(3600), stream.drain()])

    def all_have_begun():
        begun.wait()
        until(lambda: log)

    (watcher := threading.Thread(target=all_have_begun)).start()
    with stopped_by_ctrl_c(during=until):
        gd.run(program, "llvm")
    watcher.join()
    assert sorted(log) == ["branch", "stream"]


def test_a_finally_block_is_a_cleanup_and_an_except_block_is_not():
    log, late = [], gd.pure(None).map(lambda _: time.sleep(0.03))

    def helper():
        yield from tell(log, "helper")

    @gd.do
    def in_finally(fails):
        try:
            yield from gd.fail(gd.Other()) if fails else gd.pure(1)
        finally:
            yield from late
            try:
                yield from gd.fail(gd.OutOfMemory())
            except gd.OutOfMemory:
                yield from helper()
        yield from forever()

    @gd.do
    def in_except():
        try:
            yield from gd.fail(gd.Other())
        except (gd.Other, gd.OutOfMemory):
            yield from forever()

    @gd.do
    def swallowing():
        try:
            yield from forever()
        except BaseException:
            yield from tell(log, "handled")
        return "ignored"

    def kind(program):
        return type(gd.run(program.timeout(0.02), "cpu").failure())

    until(lambda: log.clear() or (kind(in_finally(False)), log) == (gd.TimedOut, ["helper"]))
    until(lambda: log.clear() or (kind(in_finally(True)), log) == (gd.Other, ["helper"]))
    until(lambda: log.clear() or (kind(swallowing()), log) == (gd.TimedOut, ["handled"]))
    assert kind(in_except()) is gd.TimedOut


def test_the_try_block_before_a_finally_can_be_cancelled():
    log = []

    @gd.do
    def body():
        try:
            yield from tell(log, "began")
            yield from forever()
        finally:
            yield from tell(log, "cleaned")

    def outcome():
        log.clear()
        return type(gd.run(body().timeout(0.02), "cpu").failure()), log

    until(lambda: outcome() == (gd.TimedOut, ["began", "cleaned"]))


def test_retry_counts_its_runs_and_doubles_its_delay(monkeypatch):
    monkeypatch.setattr(cancellation, "sleep", (delays := []).append)
    work = gd.defer(lambda: gd.asarray(X) + 1)  # Lazy, so `retry` must compute it.
    assert gd.run(work.retry(3, delay=0.5), on := Faulty("cpu", times=3)).unwrap().shape == (4,)
    assert (on.fired, delays) == (3, [0.5, 1, 2])
    error = gd.run(work.retry(2), Faulty("cpu", times=None)).failure()
    assert error == gd.KernelFailed("launch number 3 failed on cue")
    for never in (work.retry(0), work.retry(9, only=gd.OutOfMemory | gd.TimedOut)):
        assert "number 1 " in gd.run(never, Faulty("cpu")).failure().message
    assert gd.run(gd.fail(gd.Other()).retry(20_000)) == gd.GPUFailed(gd.Other())


def test_a_deadline_cuts_a_delay_short_and_each_try_has_its_own():
    program = gd.fail(gd.Other()).retry(1, delay=3600).timeout(0.01)
    assert isinstance(gd.run(program, "cpu").failure(), gd.TimedOut)
    tries = []
    flaky = gd.defer(lambda: tries.append(1) or (gd.pure(1) if len(tries) > 1 else forever()))
    assert gd.run(flaky.timeout(0.05).retry(100), "cpu") == gd.GPUSuccess(1)


def test_bracket_releases_what_a_late_acquire_gives_and_nothing_else():
    log = []
    release = partial(tell, log)
    late = gd.sequence([gd.defer(lambda: time.sleep(0.03)), gd.pure("late")])
    until(lambda: gd.run(gd.bracket(late, gd.pure, release).timeout(0.02)).failure() and log)
    assert gd.run(gd.bracket(gd.fail(gd.Other()), gd.pure, release)) == gd.GPUFailed(gd.Other())
    with pytest.raises(ZeroDivisionError):
        gd.run(gd.bracket(gd.pure(0), lambda n: 1 / n, release))
    assert "use given to bracket" in gd.run(gd.bracket(gd.pure(1), abs, release)).failure().message
    assert log == [[None, "late"], 0, 1]


def test_bracket_computes_its_result_before_the_release():
    def use(session):
        return gd.upload(X).on(session).map(lambda x: x * 2)

    program = gd.bracket(gd.open_session("cpu"), use, gd.close_session).flat_map(gd.download)
    assert gd.run(program, "llvm").unwrap().tolist() == [0, 2, 4, 6]


ONE = gd.pure(1)


@pytest.mark.parametrize(
    ("program", "words"),
    [
        (gd.parallel([ONE], limit=-1), "limit must be 1 or more, not -1"),
        (gd.parallel([ONE], limit=0), "limit must be 1 or more"),
        (gd.parallel([ONE], limit=1.5), "limit must be an integer"),
        (gd.parallel([ONE, 2]), "item 1 must be a GPU program, not int"),
        (gd.parallel(ONE), "expected an iterable"),
        (gd.parallel([gd.Stream.of([1])]), ".collect()"),
        *((ONE.timeout(x), "from 0 up") for x in (-1, float("nan"), "1", None, True)),
        (ONE.retry(-1), "times must be 0 or more"),
        (ONE.retry(1, delay=-1), "delay must be a number"),
        (ONE.retry(1, only=ValueError), "not a kind of GPUError"),
        (gd.bracket(1, gd.pure, gd.pure), "acquire must be a GPU program"),
        (gd.bracket(ONE, gd.pure, ONE), "takes a function"),
        (gd.bracket(ONE, gd.pure, abs), "release given to bracket must be a GPU program"),
    ],
)
def test_bad_input_is_a_failure_that_names_the_cause_and_the_line(program, words):
    error = gd.run(program, "cpu").failure()
    assert type(error) is gd.InvalidArgument
    assert words in error.message
    assert error.where.startswith(__file__)


def test_run_async_leaves_the_loop_free_for_any_number_of_runs():
    barrier = threading.Barrier(51, timeout=PATIENCE_SECONDS)

    async def main():
        program = gd.defer(barrier.wait).flat_map(lambda _: gd.download(gd.asarray(X).sum()))
        tasks = [asyncio.create_task(gd.run_async(program, "llvm")) for _ in range(50)]
        await asyncio.sleep(0)
        barrier.wait()
        return await asyncio.gather(*tasks)

    assert asyncio.run(main()) == [gd.GPUSuccess(6)] * 50


def test_run_async_gives_failures_and_raises_bugs():
    assert asyncio.run(gd.run_async(gd.fail(gd.Other()))) == gd.GPUFailed(gd.Other())
    for bad in (gd.run_async(1), gd.run_async(ONE, 5)):
        error = asyncio.run(bad).failure()
        assert (type(error), error.where.startswith(__file__)) == (gd.InvalidArgument, True)
    with pytest.raises(ZeroDivisionError):
        asyncio.run(gd.run_async(gd.pure(0).map(lambda n: 1 / n)))


def test_cancelling_a_task_again_and_again_stops_the_kernel_and_waits_for_the_cleanup():
    log, begun, may_end = [], threading.Event(), threading.Event()
    work = gd.defer(begun.set).flat_map(lambda _: endless.program(X))

    async def main():
        program = work.ensure(after(may_end, tell(log, "cleanup")))
        task = asyncio.create_task(gd.run_async(program, "llvm"))
        while not begun.is_set():
            await asyncio.sleep(0.01)
        for _ in range(3):
            await asyncio.sleep(0.05)
            task.cancel()
        assert not task.done()
        may_end.set()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert log == ["cleanup"]
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(gd.run_async(work, "llvm"), 0.05)

    asyncio.run(main())


def test_a_cancelled_compile_stops_and_is_not_remembered():
    def layers(x):
        for width in range(2, 30):
            x = gd.tanh(x @ gd.ones((len(x), width)) / 40)
        return x

    def cancelling(*_):
        emitted.append(cancellation.SCOPE.get().cancel())

    emitted, work = [], gd.jit(layers).program(X).flat_map(gd.download).timeout(3600)
    with pytest.MonkeyPatch.context() as patch:
        simplify = pipeline.simplify_loops
        patch.setattr(pipeline, "simplify_loops", lambda x: cancelling() or simplify(x))
        assert isinstance(gd.run(work, "llvm").failure(), gd.TimedOut)
    assert len(emitted) == 1
    np.testing.assert_allclose(gd.run(work, "llvm").unwrap(), gd.run(work, "cpu").unwrap())


def test_a_body_that_yields_only_results_is_cancelled_between_them():
    @gd.do
    def steps():
        while True:
            yield from gd.GPUSuccess(1)

    assert isinstance(gd.run(steps().timeout(0.01), "cpu").failure(), gd.TimedOut)


@pytest.mark.parametrize("is_handled", [False, True])
def test_a_second_ctrl_c_leaves_a_cleanup_unless_the_first_was_handled(is_handled, request):
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(partial(signal.signal, signal.SIGINT, handler))
    log, press = [], gd.defer(lambda: signal.raise_signal(signal.SIGINT))

    @gd.do
    def handling():
        try:
            yield from press
        except KeyboardInterrupt:
            yield from gd.pure(None)

    cleanup = gd.sequence([press, tell(log, "cleanup")])
    with pytest.raises(KeyboardInterrupt):
        gd.run((handling() if is_handled else press).ensure(cleanup), "cpu")
    assert log == ["cleanup"] * is_handled


def test_a_task_that_is_pending_at_exit_runs_its_cleanups():
    script = """if True:
        import asyncio, threading, gpudsl as gd
        begun = threading.Event()
        def forever():
            return gd.defer(lambda: begun.set() or forever())
        program = forever().ensure(gd.defer(lambda: print("cleanup")))
        loop = asyncio.new_event_loop()
        task = loop.create_task(gd.run_async(program, "cpu"))
        loop.run_until_complete(asyncio.sleep(0))
        begun.wait()
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "cleanup\n")
