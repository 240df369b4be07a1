"""The CUDA driver's DLPack, in both directions, with streams that put off their work."""

import gc
from types import SimpleNamespace

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.interpreters import simulator
from tests.cuda_rig import SOURCE, X, add, fresh, get, hold, put, raising, spy


@pytest.fixture(scope="module")
def driver():
    return fresh()


@pytest.fixture
def busy(driver, monkeypatch):
    """The caller's current stream."""
    cupy = driver._context.cupy
    stream = cupy.cuda.Stream(non_blocking=True)
    stream._held = True
    monkeypatch.setattr(cupy._local, "stream", stream, raising=False)
    return stream


def foreign(array, device=(2, 0)):
    """From before DLPack 1.0. It notes each stream that it is asked to make wait."""
    streams = []
    return SimpleNamespace(
        __dlpack__=lambda stream: streams.append(stream) or array.__dlpack__(),
        __dlpack_device__=lambda: device,
        streams=streams,
    )


def aligned(array):
    made = simulator.allocate(array.nbytes).view(array.dtype)
    made[:] = array
    return made


@pytest.mark.parametrize("device", [(2, 0), (13, 0)])
@pytest.mark.parametrize("dtype", [np.bool_, np.float16, np.int64])
def test_borrowing_copies_only_when_it_must(driver, dtype, device):
    base = aligned((np.arange(48) % 5).astype(dtype))
    grid, ours = base.reshape(6, 8), driver._context.streams.default.handle
    for array, copy, shared in [
        (grid, False, True),
        (base[:1].reshape(()), False, True),
        (grid, True, False),
        (grid.T, False, False),
        (base[1:], False, False),
        (base[::-2], False, False),
    ]:
        memory, shape, found = driver.borrow(given := foreign(array, device), copy=copy)
        assert (shape, found, given.streams) == (array.shape, dtype, [ours])
        assert (memory.ptr == array.ctypes.data) == shared
        assert memory.ptr % 16 == 0
        np.testing.assert_array_equal(get(driver, memory, dtype), array.ravel())
    assert driver.borrow(foreign(grid[:0]), copy=True) == (None, (0, 8), dtype)


@pytest.mark.parametrize("copy", [False, True])
def test_an_array_is_not_read_before_the_current_stream_has_made_it(driver, busy, copy):
    host = aligned(X * 0)
    busy._enqueue(lambda: np.copyto(host, X))
    memory, _, _ = driver.borrow(foreign(host), copy=copy)
    np.testing.assert_array_equal(get(driver, memory), X)


def test_cupys_stream_waits_for_a_copy_and_for_others_the_host_does(driver, busy, monkeypatch):
    own = driver._context.cupy.ndarray(X.shape, X.dtype, put(driver, X).memory.pointer)
    hold(monkeypatch, driver)
    waits = spy(monkeypatch, driver, "cuStreamSynchronize")
    first, _, _ = driver.borrow(own, copy=True)
    busy._enqueue(lambda: own._host.fill(0))
    busy._drain()
    assert not waits
    second, _, _ = driver.borrow(foreign(host := aligned(X)), copy=True)
    host.fill(0)
    np.testing.assert_array_equal([get(driver, first), get(driver, second)], [X, X])


def test_blocking_streams_wait_for_launches_only_while_an_array_is_lent(monkeypatch):
    driver, streams = fresh(), []
    (kernel,), out = driver.build(SOURCE, ["add"], debug=False), put(driver, X)
    monkeypatch.setattr(driver._context.api, "cuEventRecord", lambda _, x: [streams.append(x)])
    lent = out._replace(memory=driver.borrow(foreign(aligned(X)), copy=False)[0])
    driver.submit([add(kernel, lent, out)], debug=False)
    assert streams == [1]
    del lent
    driver.submit([add(kernel, put(driver, X), out)], debug=False)
    assert streams == [1]


def test_what_cannot_be_borrowed_says_why(driver):
    needs_grad = foreign(X)
    needs_grad.__dlpack__ = raising(BufferError("requires gradient, use tensor.detach()"))
    for obj, message in [
        (needs_grad, "detach"),
        (foreign(X, (2, 1)), "on CUDA device 1"),
        (X, "not in CUDA memory"),
        (object(), "__dlpack_device__"),
    ]:
        with pytest.raises(gd.InvalidArgument, match=message):
            driver.borrow(obj, copy=False)


@pytest.mark.parametrize("dtype", [gd.bfloat16, np.bool_, np.float16, np.uint64])
@pytest.mark.parametrize("shape", [(), (2, 3), (0, 3)])
@pytest.mark.parametrize("copy", [None, True])
def test_an_export_is_the_memory_itself_unless_a_copy_is_asked_for(driver, dtype, shape, copy):
    data = np.arange(np.prod(shape, dtype=int)).astype(dtype).reshape(shape)
    memory = put(driver, data).memory if data.size else None
    exported = driver.export(memory, shape, data.dtype)
    assert exported.__dlpack_device__() == (2, 0)
    for version in (None, (1, 0)):
        capsule = exported.__dlpack__(max_version=version, dl_device=(2, 0), copy=copy)
        if not data.size:  # Its own byte has been dropped, so the stand-in does not know it.
            assert "dltensor" in repr(capsule)
            continue
        taken = driver._context.cupy.from_dlpack(capsule)
        np.testing.assert_array_equal(taken._host, data, strict=True)
        assert (taken.data.ptr == memory.ptr) == (not copy)


def test_a_consumers_stream_waits_for_what_was_submitted(driver, monkeypatch):
    cupy = driver._context.cupy
    hold(monkeypatch, driver)
    for ordered in (False, True):
        exported = driver.export(put(driver, X).memory, X.shape, X.dtype)
        stream = cupy.cuda.Stream(non_blocking=True).ptr if ordered else -1
        taken = cupy.from_dlpack(exported.__dlpack__(stream=stream))
        assert np.array_equal(taken._host, X) == ordered


def test_memory_is_kept_until_its_consumer_lets_go():
    driver = fresh()
    live = driver._context.cupy._live
    capsule = driver.export(put(driver, X).memory, X.shape, X.dtype).__dlpack__()
    gc.collect()
    assert len(live) == 1
    del capsule
    assert not live


def test_the_host_gets_only_a_copy_and_bad_requests_are_refused(driver):
    exported = driver.export(put(driver, X).memory, X.shape, X.dtype)
    np.testing.assert_array_equal(np.from_dlpack(exported, device="cpu"), X)
    for options, kind in [
        ({"dl_device": (1, 0), "copy": False}, BufferError),
        ({"dl_device": (2, 1)}, BufferError),
        ({"stream": 0}, ValueError),
        ({"stream": -2}, ValueError),
        ({"stream": "default"}, TypeError),
    ]:
        with pytest.raises(kind):
            exported.__dlpack__(**options)
