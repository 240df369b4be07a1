"""Devices and sessions: the lifetime of tensors, threads, and leaks."""

import gc
import os
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.testing.conformance.concurrency import PATIENCE_SECONDS, threads_joined
from gpudsl.testing.conformance.definitions import assert_same

X = np.arange(8, dtype=np.float32)


def test_devices_and_the_active_backend(interpreter, subject):
    (device, *_), name = gd.run(
        gd.sequence([gd.list_devices(), gd.active_backend()]), interpreter
    ).unwrap()
    assert (device.backend, name) == (subject.name, subject.name)
    assert device.name
    assert not gd.run(gd.open_session(interpreter, device.id)).unwrap().closed
    assert isinstance(gd.run(gd.open_session(interpreter, 99)).failure(), gd.DeviceUnavailable)


def test_a_tensor_is_freed_when_dropped_or_closed(interpreter):
    session = gd.run(gd.open_session(interpreter)).unwrap()
    kept, dropped = gd.run(gd.upload(X).map(lambda x: [x + 1, x * 2]), session).unwrap()
    assert session.live_bytes == 2 * X.nbytes
    del dropped
    assert session.live_bytes == X.nbytes
    assert_same(gd.run(gd.download(kept), session).unwrap(), X + 1)
    for _ in range(2):
        assert gd.run(gd.close_session(session)) == gd.GPUSuccess(None)
    assert session.closed
    assert session.live_bytes == 0


def test_use_after_close(interpreter):
    session = gd.run(gd.open_session(interpreter)).unwrap()
    x = gd.run(gd.upload(X), session).unwrap()
    gd.run(gd.download(x + 1), "cpu").unwrap()  # A copy elsewhere must not bring it back.
    gd.run(gd.close_session(session)).unwrap()
    outcomes = [
        gd.run(gd.pure(1), session),
        gd.run(gd.pure(1), [session, "cpu"]),
        gd.run(gd.download(x), interpreter),
        gd.run(gd.download(x + 1), "cpu"),
        gd.run(gd.compute(x), interpreter),
        gd.jit(gd.exp, on=interpreter)(x),
        gd.jit(gd.exp, on=session)(X),
    ]
    for outcome in outcomes:
        assert isinstance(outcome.failure(), gd.InvalidArgument)
        assert "closed" in outcome.failure().message


def test_with_session_always_closes(interpreter, subject):
    seen = []

    def run(use):
        return gd.run(gd.with_session(interpreter, lambda s: seen.append(s) or use()), "cpu")

    assert run(gd.active_backend) == gd.GPUSuccess(subject.name)
    assert_same(run(lambda: gd.upload(X).flat_map(gd.download)).unwrap(), X)
    assert run(lambda: gd.fail(gd.Other("no"))) == gd.GPUFailed(gd.Other("no"))
    with pytest.raises(ZeroDivisionError):
        run(lambda: 1 / 0)
    for escape in [lambda x: x, lambda x: {"lazy": [x + 1]}]:
        error = run(lambda: gd.upload(X).map(escape).attempt()).failure()  # noqa: B023
        assert isinstance(error, gd.InvalidArgument)
    outsider = gd.run(gd.upload(X), interpreter).unwrap()
    assert run(lambda: gd.pure(outsider)).unwrap() is outsider
    assert [each.closed for each in seen] == [True] * 7


def test_resident_weights_go_to_the_oracle(interpreter):
    weights = gd.run(gd.upload(X).map(lambda x: x * 2), interpreter).unwrap()
    for target in (interpreter, "cpu"):
        assert gd.run(gd.download(weights @ weights), target).unwrap() == 4 * X @ X


def test_one_program_from_many_threads(interpreter):
    x = np.random.default_rng(0).integers(0, 9, (300, 300)).astype(np.float32)

    def peaks(x):
        return (x[:, :24] @ x[:24]).max(axis=0) + x.sum()

    program = gd.upload(x).map(peaks).flat_map(gd.download)
    start = threading.Barrier(8, timeout=PATIENCE_SECONDS)

    def work(_):
        start.wait()
        return [gd.run(program, interpreter).unwrap() for _ in range(10)]

    with ThreadPoolExecutor(8) as pool:
        for results in pool.map(work, range(8)):
            assert_same(np.array(results), np.tile(peaks(x), (10, 1)))


@pytest.mark.sweep
def test_ten_thousand_sessions_leak_nothing(interpreter):
    data = np.ones(20_000, np.float32)  # Large enough to be pooled.
    program = gd.with_session(
        interpreter, lambda _: gd.upload(data).flat_map(lambda x: gd.compute(x * 2)).map(len)
    )

    def after(rounds):
        with threads_joined():  # A kernel may be optimised in the background.
            for _ in range(rounds):
                assert gd.run(program, "cpu") == gd.GPUSuccess(len(data))
        gc.collect()
        # Python's bounded cache of attribute look-ups takes thousands of rounds to fill.
        getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()
        return np.array(
            [
                tracemalloc.get_traced_memory()[0],
                sys.getallocatedblocks(),
                len(os.listdir("/dev/fd")),
            ]
        )

    before = after(100)
    after(6000)  # Tracing makes a round several times slower.
    tracemalloc.start()
    try:
        *earlier, end = [after(1000) for _ in range(4)]
    finally:
        tracemalloc.stop()
    _, objects_more, files_more = end - before
    # A table from before tracing counts in full whenever it is first rebuilt, even at one size.
    assert np.median(np.diff([x[0] for x in (*earlier, end)])) < 1000  # A byte for each round.
    assert objects_more < 100
    assert files_more == 0


@pytest.mark.sweep
def test_a_chain_of_100_000_operations(interpreter):
    def chain(x):
        for _ in range(50_000):
            x = (x + 1.0) * -1
        return gd.download(x)

    assert_same(gd.run(gd.upload(X + 1).flat_map(chain), interpreter).unwrap(), X + 1)


def test_more_than_any_machine_has(interpreter):
    huge = gd.broadcast_to(gd.asarray(X), (2**50, 8)) + 1
    assert isinstance(gd.run(gd.download(huge), interpreter).failure(), gd.OutOfMemory)
