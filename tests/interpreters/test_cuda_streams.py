"""Streams on CUDA: what may overlap, by happens-before, and what stays bounded, by counts."""

import gc
import os
import subprocess
import sys
import threading
from contextlib import ExitStack
from itertools import combinations, pairwise

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.base import threads
from gpudsl.base.cancellation import SCOPE, Cancelled, CancelScope
from gpudsl.interpreters.cuda import blocks, staging, streams
from gpudsl.interpreters.cuda import driver as cuda_driver
from gpudsl.testing.conformance.subject import value
from tests.cuda_rig import (
    PATIENCE,
    SOURCE,
    X,
    add,
    alive,
    fresh,
    get,
    named,
    operations,
    over,
    put,
    spy,
    unordered,
    worker,
)
from tests.runtime.test_warm_calls import calls_in

HOST_WAITS = "cuStreamSynchronize", "cuEventSynchronize"


@pytest.fixture(scope="module")
def shared():
    driver = fresh()
    return driver, driver.build(SOURCE, ["add"], debug=False)[0], over(driver)


@pytest.fixture
def driver(shared):
    """Its streams are idle, and its pool is empty."""
    gc.collect()
    shared[0]._free_idle()
    return shared[0]


@pytest.fixture
def target(shared, driver):
    return shared[2]


@pytest.fixture
def launch(shared, driver):
    def launch(source, into):
        driver.submit([add(shared[1], source, into._replace(written=True))], debug=False)
        return into

    return launch


def pool_bytes(driver):
    return driver._context.cupy.get_default_memory_pool().total_bytes()


def stream_of(driver):
    return driver._context.call(gd.Other, "", lambda stream: stream)


def chunks(count):
    return [X + k for k in range(count)]


def accumulate(total, x):
    return total + x * x


@pytest.mark.parametrize("most_bytes", [blocks.MOST_HELD_BYTES, 0], ids=["small", "large"])
def test_the_next_upload_overlaps_this_items_kernel(driver, target, monkeypatch, most_bytes):
    monkeypatch.setattr(blocks, "MOST_HELD_BYTES", most_bytes)
    count, start = 40, value(gd.run(gd.upload(X * 0), target))
    found, waits = operations(monkeypatch, driver), spy(monkeypatch, driver, *HOST_WAITS)
    program = gd.Stream.of(chunks(count)).through(gd.upload).prefetch(2).fold(accumulate, start)
    total = value(gd.run(program, target))
    uploads, kernels = named(found, "upload"), named(found, "kernel")
    assert (len(uploads), len(kernels), waits) == (count, count, [])
    assert all(up.precedes(kernel.clock) for up, kernel in zip(uploads, kernels, strict=True))
    assert all(map(unordered, uploads[1:], kernels))
    expected = sum(x * x for x in chunks(count))
    np.testing.assert_array_equal(value(gd.run(gd.download(total), target)), expected)


def test_with_no_prefetch_there_is_one_stream_and_no_event(driver, target, monkeypatch):
    start = value(gd.run(gd.upload(X * 0), target))
    found, events = operations(monkeypatch, driver), spy(monkeypatch, driver, "cuEventRecord")
    value(gd.run(gd.Stream.of(chunks(4)).through(gd.upload).fold(accumulate, start), target))
    assert (len({x.timeline for x in found}), len(found), events) == (1, 8, [])


@pytest.mark.parametrize("ahead", [0, 3])
@pytest.mark.parametrize("arrays", [1, 30])
def test_overlap_holds_whichever_thread_is_ahead(driver, launch, monkeypatch, ahead, arrays):
    monkeypatch.setattr(blocks, "MOST_HELD_BYTES", 0)
    out, found, items, sizes = put(driver, X), operations(monkeypatch, driver), [], []
    with worker() as there:
        for k in range(12 + ahead):
            items.append(there(lambda: [put(driver, X) for _ in range(arrays)]))
            if k >= ahead:
                blocks_in = [span.memory for span in items[0]]
                launch(items.pop(0)[-1], out)
                with driver._context._lock:  # As one kernel that reads them all would.
                    reads = [(index, False) for index in range(arrays)]
                    submit = driver._hazards.submit
                    driver._context.call(gd.Other, "", submit, blocks_in, reads)
                del blocks_in
                sizes.append(pool_bytes(driver))
    uploads = named(found, "upload")
    for k, kernel in enumerate(named(found, "kernel")[:-2]):
        assert all(unordered(x, kernel) for x in uploads[(k + 1) * arrays : (k + 3) * arrays])
    assert sizes[-1] == sizes[4] <= X.nbytes * (1 + arrays * (1 + ahead + blocks.LEAST_HELD))


def test_memory_is_flat_over_a_long_stream_on_a_slow_device(driver, target, monkeypatch):
    monkeypatch.setattr(streams, "MOST_EVENTS", 16)
    start, events = value(gd.run(gd.upload(X * 0), target)), alive(driver, "Event")
    pinned, waits = (
        spy(monkeypatch, driver, "cuMemHostAlloc"),
        spy(monkeypatch, driver, *HOST_WAITS),
    )
    items = gd.Stream.of([X] * 300).through(gd.upload).prefetch(2)
    value(gd.run(items.fold(accumulate, start), target))
    assert not waits
    assert len(pinned) <= 1
    assert pool_bytes(driver) <= (blocks.MOST_HELD + 8) * X.nbytes
    assert alive(driver, "Event") <= events + 2 * 16 + staging.CHUNKS


def test_blocks_return_to_the_pool_as_soon_as_their_uses_have_run(driver, launch, monkeypatch):
    out, follows = put(driver, X), spy(monkeypatch, driver, "cuStreamWaitEvent")
    with worker() as there:
        for _ in range(30):
            get(driver, launch(there(put, driver, X), out).memory)
    assert (pool_bytes(driver), len(follows)) == (2 * X.nbytes, 30)


def test_short_lived_workers_reuse_streams_and_memory():
    driver = fresh()
    (kernel,), out = driver.build(SOURCE, ["add"], debug=False), put(driver, X)
    for _ in range(300):
        with worker() as there:
            driver.submit([add(kernel, there(put, driver, X), out)], debug=False)
    most = 1 + streams.MOST_LEASED
    assert len(driver._context.streams.all()) == len(driver._context.api._device.pinned) == most
    assert pool_bytes(driver) <= (1 + streams.MOST_LEASED * (blocks.MOST_HELD + 1)) * X.nbytes
    assert not driver._context.streams.leases


def test_a_lease_takes_an_idle_stream_and_never_a_busy_one_while_there_are_others():
    driver, found = fresh(), []
    for is_read in (True, True, False, False, False):
        with worker() as there:
            found.append(there(stream_of, driver))
            memory = there(put, driver, X).memory
        if is_read:
            get(driver, memory)
    assert [a is b for a, b in pairwise(found)] == [True, True, False, False]


def test_a_worker_that_gives_its_stream_back_leases_another(driver):
    def task():
        put(driver, X)
        stream = stream_of(driver)
        threads.CURRENT.worker.on_exit.close()
        return stream

    with worker() as there:
        assert there(task) is not there(task)


def test_past_the_bound_workers_share_streams_evenly(driver, launch):
    with ExitStack() as stack:
        workers = [stack.enter_context(worker()) for _ in range(2 * streams.MOST_LEASED)]
        found, x = [there(stream_of, driver) for there in workers], put(driver, X * 0)
        for there in workers[:3] + workers[-8:-6]:
            x = there(launch, x, there(put, driver, X))
    assert set(map(found.count, found)) == {2}
    assert stream_of(driver) not in found
    assert get(driver, x.memory)[0] == 677


def repeated(x, rate):
    """Enough launches for a graph."""
    return gd.fori_loop(0, 4, lambda i, x: (x[::-1] + gd.max(x) * rate + i) % 11, x)


def test_branches_have_their_own_streams_and_graphs(driver, target, monkeypatch):
    data, f, meet = np.arange(260.0), gd.jit(repeated), threading.Barrier(3, timeout=PATIENCE)
    x = value(gd.run(gd.upload(data), target))
    for _ in range(2):  # The second tries a graph.
        value(gd.run(f.program(x, 1.0).flat_map(gd.download), target))

    @gd.do
    def branch(rate):
        meet.wait()
        y = x
        for _ in range(3):
            y = yield from f.program(y, rate)
        return y

    branches = gd.parallel([branch(rate) for rate in (1.0, 2.0, 3.0)])
    found, graphs = operations(monkeypatch, driver), spy(monkeypatch, driver, "cuGraphLaunch")
    results = value(gd.run(branches, target))
    last = {kernel.timeline: kernel for kernel in named(found, "kernel")}
    first = {kernel.timeline: kernel for kernel in named(found, "kernel")[::-1]}
    assert (len(last), len(graphs)) == (3, 3 * 2)
    for a, b in combinations(last, 2):
        assert unordered(first[a], last[b])
        assert unordered(first[b], last[a])
    oracle = gd.jit(lambda x, rate: repeated(repeated(repeated(x, rate), rate), rate), on="cpu")
    for rate, result in zip((1.0, 2.0, 3.0), results, strict=True):
        np.testing.assert_array_equal(value(gd.run(gd.download(result))), value(oracle(data, rate)))


def test_branches_that_one_thread_takes_in_turn_still_get_streams_of_their_own(
    driver, target, monkeypatch
):
    negate = gd.jit(gd.negative)
    x = value(gd.run(gd.upload(X), target))
    value(gd.run(negate.program(x).flat_map(gd.download), target))
    found = operations(monkeypatch, driver)
    value(gd.run(gd.parallel([negate.program(x)] * 4, limit=1), target))
    assert len({kernel.timeline for kernel in named(found, "kernel")}) == 4


def test_an_update_in_place_waits_for_other_streams_readers(driver, target, monkeypatch):
    def run(program):
        return value(gd.run(program, target))

    data = np.arange(1 << 16, dtype=np.float32)
    head, store = gd.jit(lambda x: x[:8] + 1), gd.jit(lambda x: x.at[0].set(-1))
    old, found = run(gd.upload(data)), operations(monkeypatch, driver)
    with worker() as there:
        before = there(run, head.program(old))
        reader, size = found[-1], pool_bytes(driver)
        new = run(store.program(old))
        assert pool_bytes(driver) < size + data.nbytes  # It was not copied.
        assert reader.precedes(found[-1].clock)
        results = [before, *(there(run, head.program(x)) for x in (new, old))]
    assert [run(gd.download(x))[0] for x in results] == [1, 0, 1]


def test_a_bounds_flag_is_read_after_the_stream_that_sets_it(driver, target):
    x = value(gd.run(gd.upload(X), target))

    def gather(index):
        return gd.upload(np.array([index])).flat_map(lambda i: gd.compute(x[i]))

    items = gd.Stream.of([3, 64]).through(gather).prefetch(2).through(gd.download)
    assert value(gd.run(items.take(1).collect(), target))[0].tolist() == [3]
    assert isinstance(gd.run(items.collect(), target).failure(), gd.InvalidArgument)


def stall(monkeypatch, driver, name):
    """Makes the first such call of the driver API stop, once it is `reached`, until `resume`."""
    api, reached, resume = driver._context.api, threading.Event(), threading.Event()
    call = getattr(api, name)

    def stalled(*args):
        if not reached.is_set():
            reached.set()
            assert resume.wait(PATIENCE)
        return call(*args)

    monkeypatch.setattr(api, name, stalled)
    return reached, resume


@pytest.mark.parametrize("name", ["cuMemcpyHtoDAsync", "cuEventSynchronize", "cuMemcpyDtoHAsync"])
def test_a_transfer_holds_up_no_other_thread(driver, launch, monkeypatch, name):
    data = np.ones(staging.CHUNK_BYTES // 4 + 1, np.float32)
    reached, resume = stall(monkeypatch, driver, name)
    with worker() as there, worker() as elsewhere:
        try:
            stalled = there(lambda: get(driver, put(driver, data).memory), wait=False)
            assert reached.wait(PATIENCE)
            result = elsewhere(lambda: get(driver, launch(put(driver, X), put(driver, X)).memory))
            assert not stalled.done()
        finally:
            resume.set()
    np.testing.assert_array_equal(result, X * X + 1)
    np.testing.assert_array_equal(stalled.result(), data)


def test_a_write_waits_for_a_download_that_has_begun(driver, launch, monkeypatch):
    source, x = put(driver, X), put(driver, X)
    reached, resume = stall(monkeypatch, driver, "cuMemcpyDtoHAsync")
    wait = driver._hazards._await_downloads
    monkeypatch.setattr(driver._hazards, "_await_downloads", lambda *xs: (resume.set(), wait(*xs)))
    with worker() as there:
        old = there(get, driver, x.memory, wait=False)
        assert reached.wait(PATIENCE)
        launch(source, x)
    np.testing.assert_array_equal([old.result(), get(driver, x.memory)], [X, X * X + 1])


def test_the_legacy_stream_does_not_order_leased_streams(driver, launch, monkeypatch):
    own = driver._context.cupy.ndarray(X.shape, X.dtype, put(driver, X).memory.pointer)
    lent = put(driver, X)._replace(memory=driver.borrow(own, copy=False)[0])
    with worker() as first, worker() as second:
        outs = [there(put, driver, X) for there in (first, second)]
        found = operations(monkeypatch, driver)
        launch(lent, put(driver, X))
        first(launch, lent, outs[0])
        second(launch, lent, outs[1])
    assert all(unordered(a, b) for a, b in combinations(named(found, "kernel"), 2))


@pytest.mark.parametrize("error", [Cancelled, KeyboardInterrupt])
def test_what_an_interrupt_leaves_queued_is_still_waited_for(driver, launch, monkeypatch, error):
    def interrupted(*args, call=driver._context.api.cuLaunchKernel):
        call(*args)
        raise error

    with worker() as there:
        x, y = there(put, driver, X), put(driver, X)
        monkeypatch.setattr(driver._context.api, "cuLaunchKernel", interrupted)
        with pytest.raises(error):
            launch(x, y)
        np.testing.assert_array_equal(there(get, driver, y.memory), X * X + 1)


def test_a_cancelled_upload_stops_between_chunks(driver, monkeypatch):
    copies, data = spy(monkeypatch, driver, "cuMemcpyHtoDAsync"), np.ones(3 << 20, np.float32)
    (scope := CancelScope()).cancel()
    with worker() as there:
        there(SCOPE.set, scope)
        with pytest.raises(Cancelled):
            there(put, driver, data)
        assert len(copies) <= 1
        there(SCOPE.set, None)
        np.testing.assert_array_equal(get(driver, there(put, driver, data).memory), data)


def test_running_out_of_memory_frees_what_is_held_back(driver, launch):
    out = put(driver, X)
    with worker() as there:
        launch(there(put, driver, X), out)
    assert driver._free_idle()
    assert pool_bytes(driver) == X.nbytes


def test_a_busy_stream_cannot_keep_modules_loaded_without_bound(driver, monkeypatch):
    monkeypatch.setattr(cuda_driver, "MOST_RETIRING", 1)
    before, counts = alive(driver, "Module"), []
    with worker() as there:
        there(put, driver, X)
    for _ in range(3):
        driver.build(SOURCE, ["add"], debug=False)
        get(driver, put(driver, X).memory)
        counts.append(alive(driver, "Module") - before)
    assert counts == [1, 2, 0]


def test_a_warm_call_costs_the_same_after_workers_have_shared_its_input(
    driver, target, monkeypatch
):
    x, f = value(gd.run(gd.upload(X), target)), gd.jit(lambda x: x + x)

    def call():
        return value(gd.run(f.program(x), target))

    call()
    before = calls_in(call)
    with worker() as there:
        there(call)
    call()
    calls = spy(monkeypatch, driver)
    assert calls_in(call) == before
    assert [name for name in calls if not name.startswith("cuCtx")] == ["cuLaunchKernel"]


@pytest.mark.sweep
@pytest.mark.skipif(not hasattr(os, "fork"), reason="it needs fork")
def test_a_forked_child_takes_back_the_streams_and_locks_of_other_threads():
    script = """
import os, signal, threading
from gpudsl.interpreters.cuda import streams
from tests.cuda_rig import X, fresh, get, put, worker
streams.MOST_LEASED = 1
driver, reached, resume = fresh(), threading.Event(), threading.Event()
api = driver._context.api
def stalled(*args):
    del api.cuMemcpyHtoDAsync
    reached.set(), resume.wait()
    return api.cuMemcpyHtoDAsync(*args)
api.cuMemcpyHtoDAsync = stalled
with worker() as there:
    there(put, driver, X, wait=False)
    reached.wait()
    if not os.fork():
        signal.alarm(100)
        with worker() as here:
            found = get(driver, here(put, driver, X).memory)
        os._exit(bool((found != X).any() or driver._context.streams.leases))
    resume.set()
assert os.wait()[1] == 0
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=PATIENCE)
