"""Each wait between CUDA streams: with it the simulator finds no race, and without it one."""

import re

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.compiler.schedule.gpu.library import Gemm, Matrices
from gpudsl.interpreters.cuda import blocks, staging
from gpudsl.interpreters.cuda.blas import Blas
from gpudsl.interpreters.cuda.blocks import Blocks
from gpudsl.interpreters.cuda.hazards import Hazards
from gpudsl.interpreters.cuda.streams import Stream
from gpudsl.interpreters.gpu.driver import LibraryCall, Region, Template
from tests.cuda_rig import SOURCE, X, add, fresh, get, put, worker


class Rig:
    """A device, a kernel and a worker. `plant` takes a wait out of the driver, if that is asked."""

    def __init__(self, built, there, monkeypatch, is_planted):
        self.driver, self.kernel = built
        self.context, self.there, self.patch = self.driver._context, there, monkeypatch.setattr
        self.plant = monkeypatch.setattr if is_planted else lambda *_: None

    def put(self, array=X):
        return put(self.driver, array)

    def get(self, span):
        return get(self.driver, span.memory)

    def add(self, source, target):
        self.driver.submit([add(self.kernel, source, target._replace(written=True))], debug=False)

    def plant_no_event_waits(self):
        self.plant(self.context.api, "cuStreamWaitEvent", lambda *_: (0,))


def read_after_write(rig):
    """the read by kernel add on stream A does not wait for the write by an upload .* on stream B"""
    x, y = rig.there(rig.put), rig.put()
    rig.plant_no_event_waits()
    rig.add(x, y)
    np.testing.assert_array_equal(rig.get(y), X * X + 1)


def read_of_work_from_before_the_lease(rig):
    """the read by kernel add on stream B does not wait for the write by kernel add on stream A"""
    rig.add(rig.put(), x := rig.put())
    rig.plant_no_event_waits()
    rig.there(rig.add, x, rig.there(rig.put))


def write_after_read(rig):
    """the write by kernel add on stream A does not wait for the read by kernel add on stream B"""
    x = rig.put()
    rig.there(rig.add, x, rig.there(rig.put))
    rig.plant_no_event_waits()
    rig.add(rig.put(), x)


def write_after_write(rig):
    """the write by kernel add on stream B does not wait for the write by kernel add on stream A"""
    x, y = rig.there(rig.put), rig.there(rig.put)
    rig.add(rig.put(), y)
    rig.plant_no_event_waits()
    rig.there(rig.add, x, y)


def read_again_after_a_write(rig):
    """the read by kernel add on stream B does not wait for the write by kernel add on stream A"""
    x, y = rig.put(), rig.there(rig.put)
    rig.there(rig.add, x, y)
    rig.add(rig.put(X + 1), x)
    rig.plant_no_event_waits()
    rig.there(rig.add, x, y)


def download(rig):
    """the read by a download .* on stream A does not wait for the write by .* on stream B"""
    x = rig.there(rig.put)
    rig.plant_no_event_waits()
    np.testing.assert_array_equal(rig.get(x), X)


def reuse_at_once(rig):
    """reused: the write by an upload .* stream B does not wait for the read by kernel add"""
    rig.plant(Blocks, "_hold", lambda *_: None)
    rig.add(rig.there(rig.put), rig.put())
    rig.there(rig.put)


def reuse_past_the_bound(rig):
    """reused: the write by an upload .* stream B does not wait for the read by kernel add"""
    rig.patch(blocks, "MOST_HELD_BYTES", 0)
    for _ in range(blocks.LEAST_HELD + 1):
        rig.add(rig.there(rig.put), rig.put())
    rig.plant_no_event_waits()
    rig.there(rig.put)


def pinned_memory(rig):
    """pinned memory: the write by the host does not wait for the read by an upload"""
    rig.plant(rig.context.api, "cuEventSynchronize", lambda _: (0,))
    data = np.arange(staging.CHUNKS * staging.CHUNK_BYTES // 4 + 1024, dtype=np.float32)
    np.testing.assert_array_equal(rig.get(rig.there(rig.put, data)), data)


def graph_table(rig):
    """the write by kernel store on stream B does not wait for .* on stream A"""
    regions = [Region(place, 0, X.nbytes, True) for place in (0, 1)]
    templates = [Template(add(rig.kernel, None, None), regions[::way]) for way in (1, -1) * 3]
    prepared, graphs = rig.driver.prepare(templates.copy, 2), []
    as_graph = rig.driver._replayer.as_graph

    def one_graph_for_all(stream, step):
        graphs.append(as_graph(stream, step))
        graphs[0]._stream, graphs[0]._stores = stream, graphs[-1]._stores
        return graphs[0]

    def twice():
        memories = [rig.put(X * 0).memory for _ in range(2)]
        for _ in range(2):
            prepared(memories, [0, 0], [])
        return memories

    rig.plant(rig.driver._replayer, "as_graph", one_graph_for_all)
    ours, theirs = twice(), rig.there(twice)
    np.testing.assert_array_equal(get(rig.driver, ours[0]), get(rig.driver, theirs[0]))


def product(rig, left=None):
    spans = [left or rig.put(), rig.put(), rig.put()._replace(written=True)]
    gemm = Gemm(X.dtype, 1, 8, 8, 8, *[Matrices(0, 0, 8, False)] * 3, False)
    rig.driver.submit([LibraryCall(gemm, *spans)], debug=False)


def cublas_operand(rig):
    """the read by a cuBLAS product .* on stream A does not wait for the write by an upload"""
    x = rig.there(rig.put)
    rig.plant_no_event_waits()
    product(rig, x)


def cublas_handle(rig):
    """workspace of a cuBLAS handle: the write by .* stream B does not wait .* on stream A"""
    rig.plant(Blas, "handle", property(lambda blas: 0))
    rig.context.cupy.cuda.cublas.create()
    product(rig)
    rig.there(product, rig)


def unloading(rig):
    """a module: the write by cuModuleUnload .* not wait for the read by kernel add on stream B"""
    (rig.kernel,) = rig.driver.build(SOURCE, ["add"], debug=False)
    rig.there(rig.add, rig.there(rig.put), rig.there(rig.put))
    del rig.kernel
    rig.plant(Stream, "has_run", lambda *_: True)
    rig.get(rig.put())


def on_legacy_stream(rig, what, **addresses):
    rig.context.call(
        gd.Other, what, lambda _: rig.context.cupy._null._submit(what, int, **addresses)
    )


def export(rig):
    """the read by a consumer on the legacy default stream does not wait for the write by an up"""
    x = rig.there(rig.put)
    rig.plant_no_event_waits()
    rig.driver.export(x.memory, X.shape, X.dtype).__dlpack__()
    on_legacy_stream(rig, "a consumer", reads=[x.memory.ptr])


def reuse_of_an_export(rig):
    """reused: the write by an upload .* stream B does not wait for the read by a consumer"""
    rig.plant(Blocks, "_hold", lambda *_: None)
    rig.patch(blocks, "LEAST_HELD", 0)
    rig.patch(blocks, "MOST_HELD", 0)
    memory = rig.there(rig.put).memory
    address, exported = memory.ptr, rig.driver.export(memory, X.shape, X.dtype)
    capsule = rig.there(exported.__dlpack__)
    del memory, exported
    rig.there(rig.put)
    on_legacy_stream(rig, "a consumer", reads=[address])
    del capsule
    rig.there(rig.put)


def lent_array(rig):
    """A cupy array that the legacy stream has yet to fill."""
    cupy = rig.context.cupy
    pointer = rig.context.call(gd.Other, "", lambda _: cupy.cuda.alloc(X.nbytes))
    array = cupy.ndarray(X.shape, X.dtype, pointer)
    on_legacy_stream(rig, "the lender", writes=[array.data.ptr])
    return array


def borrowing(rig):
    """the read by kernel add on stream B does not wait for the write by the lender"""
    y = rig.there(rig.put)
    x = y._replace(memory=rig.driver.borrow(lent_array(rig), copy=False)[0])
    rig.plant_no_event_waits()
    rig.there(rig.add, x, y)


def borrowed_copy(rig):
    """the read by a download .* does not wait for the write by a copy by cupy on stream A"""
    memory, _, _ = rig.driver.borrow(lent_array(rig), copy=True)
    rig.plant_no_event_waits()
    rig.there(get, rig.driver, memory)


def lenders_fence(rig):
    """the write by the lender on the legacy .* does not wait for the read by kernel add"""
    rig.plant(Hazards, "_precede_lenders", lambda *_: None)
    y, array = rig.there(rig.put), lent_array(rig)
    x = y._replace(memory=rig.driver.borrow(array, copy=False)[0])
    rig.there(rig.add, x, y)
    on_legacy_stream(rig, "the lender", writes=[array.data.ptr])


SCENARIOS = [
    *(read_after_write, read_of_work_from_before_the_lease, write_after_read, write_after_write),
    *(read_again_after_a_write, download, reuse_at_once, reuse_past_the_bound, pinned_memory),
    *(graph_table, cublas_operand, cublas_handle, unloading),
    *(export, reuse_of_an_export, borrowing, borrowed_copy, lenders_fence),
]


@pytest.fixture(scope="module")
def shared():
    driver = fresh()
    return driver, driver.build(SOURCE, ["add"], debug=False)[0]


@pytest.fixture
def built(shared):
    """Its streams are idle, so the worker gets stream 2."""
    shared[0]._free_idle()
    return shared


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_the_driver_has_no_race(built, monkeypatch, scenario):
    with worker() as there:
        scenario(Rig(built, there, monkeypatch, is_planted=False))


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_missing_wait_is_a_race_that_names_both_accesses(built, monkeypatch, scenario):
    """Each scenario's docstring is the report, with A for the default stream."""
    report = re.sub(r"\bA\b", "1", re.sub(r"\bB\b", "2", scenario.__doc__))
    with worker() as there, pytest.raises(gd.KernelFailed, match=f"race between streams.*{report}"):
        scenario(Rig(built, there, monkeypatch, is_planted=True))
