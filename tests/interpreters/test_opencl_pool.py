"""OpenCL's pool reuses buffers and sub-buffers, within its bounds, and never two at once."""

import gc
import importlib
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.base import idle_memory
from tests.interpreters import test_opencl_driver as shared
from tests.interpreters.test_opencl_driver import X, failing, get, start

driver, module, spare = shared.driver, shared.module, shared.spare


@pytest.fixture
def pools(driver):
    return importlib.import_module("gpudsl.interpreters.opencl.pool")


class Buffers:
    """Makes buffers that hold nothing, and knows which of them are alive."""

    class Buffer:
        def __init__(self, size):
            self.size, self.int_ptr = size, id(self)

        def get_sub_region(self, start, nbytes):
            return object()

    def __init__(self):
        self.made, self.live = 0, weakref.WeakSet()

    def __call__(self, size):
        self.made += 1
        self.live.add(buffer := self.Buffer(size))
        return buffer

    def sizes(self):
        return sorted(buffer.size for buffer in self.live)


@pytest.fixture
def buffers():
    gc.disable()  # A buffer must go with its last reference.
    yield Buffers()
    gc.enable()


def test_only_a_dropped_block_of_about_the_same_size_is_reused(pools, buffers):
    pool = pools.Pool(buffers, 1 << 20)
    first, second = pool.allocate(10_000), pool.allocate(10_000)
    block = first.block
    assert block is not second.block
    del first
    assert pool.allocate(12_000).block is not block
    assert pool.allocate(9_500).block is block
    assert buffers.sizes() == [10_240, 10_240, 12_288]


def test_what_is_idle_is_bounded_with_no_further_call(pools, buffers, monkeypatch):
    pool = pools.Pool(buffers, 4096)
    held = [pool.allocate(size) for size in (1024, 1024, 2048, 1024, 4097)]
    assert buffers.sizes() == [1024, 1024, 1024, 2048, 4097]
    held.clear()
    assert buffers.sizes() == [1024, 1024, 2048]
    monkeypatch.setattr(pools, "MOST_BLOCKS", 3)
    held = [pool.allocate(1) for _ in range(8)]
    held.clear()
    assert buffers.sizes() == [256] * 3


def test_a_block_that_is_often_used_outlasts_the_others(pools, buffers):
    pool, results = pools.Pool(buffers, 4096), []
    for _ in range(20):
        pool.allocate(2048)
        results.append(pool.allocate(1024))
    assert buffers.made == 21


def test_freeing_spares_what_is_in_use(pools, buffers):
    pool = pools.Pool(buffers, 4096)
    held, _ = pool.allocate(1024), pool.allocate(512).nbytes
    assert (pool.free_idle(), pool.free_idle(), buffers.sizes()) == (True, False, [1024])
    assert pool.allocate(512).block.buffer.size == 512
    assert pool.allocate(1024).block is not held.block


def test_a_block_keeps_only_so_many_sub_buffers(pools, buffers):
    block = pools.Block(buffers(1 << 20))
    first = block.region(0, 8)
    assert block.region(0, 8) is first is not block.region(0, 16)
    for nbytes in range(2 * pools._MOST_REGIONS):
        block.region(256, nbytes)
    assert len(block._regions) <= pools._MOST_REGIONS


def test_threads_never_share_a_block(pools, buffers):
    pool, users = pools.Pool(buffers, 2048), {}

    def use(number):
        memory = pool.allocate(256 << number % 3)
        if number % 50 == 0:
            pool.free_idle()
        assert users.setdefault(memory.block, number) == number
        del users[memory.block]

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(use, range(3000)))
    finally:
        sys.setswitchinterval(interval)
    assert sum(buffers.sizes()) <= 2048


def test_a_warm_run_makes_no_buffer_and_queued_work_is_unharmed(spare, module, monkeypatch):
    (kernel,) = spare.build(shared.SOURCE, ["add"], debug=False)
    cl, made = module.cl, []
    new, cut = cl.Buffer, cl.Buffer.get_sub_region
    monkeypatch.setattr(new, "get_sub_region", lambda *xs: made.append("region") or cut(*xs))
    monkeypatch.setattr(
        cl, "Buffer", lambda *xs: made.append("buffer" if xs[3] is None else "upload") or new(*xs)
    )
    gate = cl.UserEvent(spare._context)  # Nothing runs until all the work has been queued.
    cl.enqueue_barrier(spare._queue, [gate])
    try:
        outputs = [start(spare, kernel, amount) for amount in range(5)]
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
    assert [made.count(kind) for kind in ("upload", "buffer", "region")] == [5, 1 + 5, 1]
    for amount in range(5):
        np.testing.assert_array_equal(get(spare, outputs.pop(0)), X + 2 * amount)
    made.clear()
    np.testing.assert_array_equal(get(spare, start(spare, kernel)), X + 2)
    assert made == ["upload"]


def test_idle_buffers_go_when_the_device_runs_out(spare, module, monkeypatch):
    spare.allocate(1 << 16)
    works, fails = module.cl.Buffer, failing(module.cl, -4)
    monkeypatch.setattr(
        module.cl, "Buffer", lambda *xs: (fails if spare._pool._nbytes else works)(*xs)
    )
    held = spare.allocate(1 << 10)
    assert held.nbytes == 1 << 10
    with pytest.raises(gd.OutOfMemory, match="allocating 1024 bytes"):
        spare.allocate(1 << 10)


def test_idle_buffers_go_when_another_allocator_runs_out(driver, monkeypatch):
    def allocate():
        if any(lease() is None for lease in driver._pool._leases.values()):
            raise MemoryError
        return "room"

    driver.allocate(1 << 16)
    with monkeypatch.context() as forked:
        forked.setattr(driver._owner, "_process", -1)
        assert not driver.free_idle()
    with pytest.raises(MemoryError):
        allocate()
    assert idle_memory.with_room(allocate) == "room"
