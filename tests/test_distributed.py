"""`run_all` and `map_blocks`, on a real cluster of processes on loopback."""

import os
import threading
import time

import cloudpickle
import dask.array as da
import numpy as np
import psutil
import pytest
from distributed import Client, LocalCluster

import gpudsl as gd
from gpudsl.distributed import map_blocks, run_all
from gpudsl.interpreters import LLVM
from gpudsl.testing.conformance.subject import value

X = np.arange(35, dtype=np.float32).reshape(7, 5)
LIMIT = 500 << 20


@pytest.fixture(scope="module")
def client():
    # With no address the scheduler would still take port 8787, as may another process's cluster.
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "memory_limit": LIMIT}
    options["scheduler_kwargs"] = {"dashboard": False}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        Client(cluster) as client,
    ):
        yield client


def test_programs_pickle_however_long_they_are():
    @gd.kernel
    def clipped(v):
        return min(v, 9.0)

    resident, lazy, program = gd.run(gd.upload(X)).unwrap(), gd.asarray(X), gd.pure(0)
    for _ in range(3000):
        lazy, program = lazy + 1, program.map(lambda n: n + 1)
    program = program.flat_map(lambda n: gd.download(gd.map(clipped, resident) + lazy - n))
    back = cloudpickle.loads(cloudpickle.dumps(program.on(LLVM(threads=1))))
    np.testing.assert_array_equal(value(gd.run(back)), np.minimum(X, 9) + X)


@pytest.mark.parametrize(
    "f",
    [
        lambda xp, x, y, w: xp.exp(x / 9) * y,
        lambda xp, x, y, w: x @ w,
        lambda xp, x, y, w: xp.argmax(x * y, axis=1),
        lambda xp, x, y, w: xp.stack([x, x], axis=2).astype(np.int8),
    ],
)
def test_dtype_and_shape_come_from_tracing(f):
    x, y = da.from_array(X, (3, 5)), da.from_array(X[:, :1], 4)
    made, want = map_blocks(lambda *xs: f(gd, *xs), x, y, X.T), f(np, X, X[:, :1], X.T)
    assert (made.shape, made.dtype) == (want.shape, want.dtype)
    np.testing.assert_allclose(made.compute(scheduler="sync"), want, rtol=1e-6)


def test_blocks_that_shrink_and_functions_that_do_not_fit():
    x = da.from_array(X, (3, 2))
    sums = map_blocks(lambda x: x.sum(axis=0, keepdims=True), x)
    assert sums.chunks == ((1, 1, 1), (2, 2, 1))
    np.testing.assert_array_equal(sums.sum(axis=0).compute(scheduler="sync"), X.sum(axis=0))
    for f in (gd.sum, lambda x: x.sum(axis=0), lambda x: x.T, lambda x: x @ X):
        with pytest.raises(gd.InvalidShape):
            map_blocks(f, x)
    with pytest.raises(gd.InvalidArgument, match="one tensor"):
        map_blocks(lambda x: (x, x), x)


@pytest.mark.sweep
def test_each_program_has_its_result_in_order(client):
    good = [gd.upload(X * n).map(lambda x: x.sum()) for n in range(9)]
    lock = threading.Lock()
    bad = [gd.upload(X).map(lambda x: x @ x), gd.pure(lock), "no program"]
    results = run_all([*good, *bad], client, on="llvm")
    assert [each.unwrap() for each in results[:9]] == [X.sum() * n for n in range(9)]
    assert [type(x.failure()) for x in results[9:]] == [gd.InvalidShape, *[gd.InvalidArgument] * 2]
    assert __file__ in results[9].failure().where
    (mapped,) = run_all([gd.upload(X).map(lambda x: gd.map(lambda v: min(v, 2.0), x))], client)
    np.testing.assert_array_equal(value(mapped), np.minimum(X, 2))
    with pytest.raises(ZeroDivisionError):
        run_all([gd.defer(lambda: 1 / 0)], client)
    with pytest.raises(gd.InvalidArgument, match="index 9 is out of range"):
        map_blocks(lambda x, at: x[:, at], da.from_array(X, (3, 5)), np.array([9])).compute()


@pytest.mark.sweep
def test_a_worker_keeps_its_interpreter_and_takes_its_share_of_the_cores(client):
    def seen():
        from gpudsl.distributed import _UNPICKLED
        from gpudsl.interpreters.llvm import machine

        kept = [x for (x,) in _UNPICKLED._entries.values() if isinstance(x, gd.testing.Recording)]
        threads = gd.interpreters.LLVM()._options(machine.host()).threads
        return (
            [(x.count("open"), x.count("compile")) for x in kept],
            threads,
            machine.usable_cores(),
        )

    for _ in range(2):
        run_all(
            [gd.upload(X + n).map(gd.exp) for n in range(20)], client, gd.testing.Recording("llvm")
        )
    for counts, threads, cores in client.run(seen).values():
        assert (counts, threads) == ([(1, 1)], max(1, cores // 2))


@pytest.mark.sweep
def test_an_array_of_four_times_the_memory_goes_through(client):
    rows = 4 * 2 * LIMIT // (4 * 1024)
    x = da.broadcast_to(da.arange(rows, chunks=4096, dtype=np.float32)[:, None], (rows, 1024)) + 1
    total = map_blocks(lambda x: gd.sqrt(x * x).astype(gd.int32), x, on="llvm").sum(dtype=np.int64)
    before = client.run(os.getpid)
    assert total.compute() == pytest.approx(1024 * rows * (rows + 1) / 2, rel=1e-6)
    assert client.run(os.getpid) == before  # None was restarted for its memory.
    assert all(psutil.Process(each).memory_info().rss < LIMIT for each in before.values())


@pytest.mark.sweep
def test_killing_a_worker_loses_no_result(client, tmp_path):
    def dying(number):
        if number == 7 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), 9)
        time.sleep(0.02)
        return gd.upload(X + number)

    programs = [gd.pure(n).flat_map(dying).map(gd.max) for n in range(20)]
    assert [each.unwrap() for each in run_all(programs, client, "llvm")] == list(range(34, 54))
    assert (tmp_path / "died").exists()
    client.wait_for_workers(2, timeout=120)  # Another test may have the cluster next.


@pytest.mark.sweep
def test_pipelines_travel(client):
    def total(rows):
        stream = gd.Stream.of(lambda: iter(rows)).through(gd.upload).prefetch(2).batch(2)
        return stream.fold(lambda sum, pair: sum + gd.stack(pair).sum(), 0.0).retry(1).timeout(600)

    def forever():
        return gd.defer(forever)

    totals = gd.parallel([total(X), total(-X)]).flat_map(gd.download)
    held = gd.bracket(gd.open_session("llvm"), totals.on, gd.close_session)
    programs = [held, forever().timeout(0.01), gd.Stream.of(iter(X)).drain()]
    both, late, once = run_all(programs, client)
    assert both.unwrap() == [X.sum(), -X.sum()]
    assert isinstance(late.failure(), gd.TimedOut)
    assert "give Stream.of a function" in once.failure().message
