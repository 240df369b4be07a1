"""The Metal driver, on hand-written kernels, with faults injected through the stand-in."""

import contextlib
import importlib.metadata
import os
import pickle
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.interpreters import Metal
from gpudsl.interpreters.gpu.driver import Dispatch, Span
from gpudsl.interpreters.gpu.loading import Owner
from gpudsl.interpreters.metal import libraries, stand_in
from gpudsl.interpreters.metal.driver import MetalDriver
from gpudsl.runtime.interpreter import Deviation
from gpudsl.runtime.registry import lookup
from tests.tools import require

SOURCE = """
#include <metal_stdlib>
using namespace metal;
typedef uint u32; typedef float f32;
struct add_arguments { u32 count; f32 amount; };
[[max_total_threads_per_threadgroup(64)]] kernel void add(
    const device f32* b0 [[buffer(0)]], device f32* b1 [[buffer(1)]],
    constant add_arguments& a [[buffer(2)]],
    uint thread_id [[thread_position_in_threadgroup]],
    uint block_id [[threadgroup_position_in_grid]]) {
  u32 i = block_id * 64 + thread_id;
  if (i < a.count) b1[i] = b0[i] + a.amount;
}
"""
X = np.arange(64, dtype=np.float32)


def fresh(arch="apple9", **changes):
    try:
        found = stand_in.stand_ins(arch)._replace(**changes)
    except gd.DeviceUnavailable as error:
        require(False, error.message)
    return MetalDriver(found, libraries.usable_devices(found)[0])


@pytest.fixture
def driver():
    return fresh()


@pytest.fixture(scope="module")
def kernel():
    return fresh().build(SOURCE, ["add"], debug=False)[0]


@pytest.fixture
def deferred(monkeypatch):
    """Makes command buffers run only when they are waited for. Lists those committed."""
    committed, commit = [], stand_in.CommandBuffer.commit
    monkeypatch.setattr(stand_in.CommandBuffer, "commit", lambda self: committed.append(self))
    monkeypatch.setattr(stand_in.CommandBuffer, "waitUntilCompleted", commit)
    return committed


def start(driver, kernel, source=None, *, debug=False, **changes):
    """Submits a plan that adds 2, and gives its output."""
    source = Span(source or driver.write(X.view(np.uint8)), 0, 256)
    middle, out = Span(driver.allocate(1024), 256, 256), Span(driver.allocate(256), 0, 256)
    first = Dispatch(kernel, 1, 64, [source, middle], struct.pack("If", 64, 1), "first")
    second = first._replace(buffers=[middle, out], label="second")._replace(**changes)
    driver.submit([first, second], debug=debug)
    return out.memory


def get(driver, memory):
    into = np.empty(256, np.uint8)
    driver.read(memory, into)
    return into.view(np.float32)


OVERRUN = {"blocks": 2, "constants": struct.pack("If", 65, 0)}


def test_kernels_run_in_order_from_many_threads(driver, kernel):
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(lambda _: get(driver, start(driver, kernel)), range(16)):
            np.testing.assert_array_equal(result, X + 2)


def test_a_short_plan_is_one_command_buffer_and_only_a_read_waits(driver, kernel, deferred):
    out = start(driver, kernel, start(driver, kernel))
    assert [each.status() for each in deferred] == [0, 0]
    np.testing.assert_array_equal(get(driver, out), X + 4)
    start(driver, kernel, debug=True)
    assert [each.status() for each in deferred] == [4] * 4


def test_a_late_failure_follows_the_data(driver, kernel, deferred):
    weights = start(driver, kernel)
    broken = start(driver, kernel, weights, **OVERRUN)
    derived, bystander = start(driver, kernel, broken), start(driver, kernel, weights)
    np.testing.assert_array_equal(get(driver, bystander), X + 4)
    for memory in (derived, broken, broken, start(driver, kernel, derived)):
        with pytest.raises(gd.KernelFailed, match=r"(?s)first or one of the 1 after it: .*bounds"):
            get(driver, memory)
    np.testing.assert_array_equal(get(driver, weights), X + 2)


def test_debug_names_the_kernel_at_fault(driver, kernel, deferred):
    with pytest.raises(gd.KernelFailed, match=r"^second: "):
        start(driver, kernel, debug=True, **OVERRUN)


@pytest.mark.parametrize(
    ("code", "kind"), [(8, gd.OutOfMemory), (2, gd.KernelFailed), (11, gd.Other), (0, gd.Other)]
)
def test_a_command_buffers_error_gets_its_kind(driver, kernel, monkeypatch, code, kind):
    error = stand_in.Error(code, "trouble") if code else None
    monkeypatch.setattr(stand_in.CommandBuffer, "status", lambda _: 5)
    monkeypatch.setattr(stand_in.CommandBuffer, "error", lambda _: error)
    with pytest.raises(kind, match="trouble" if code else "no reason") as caught:
        start(driver, kernel)
    assert getattr(caught.value, "code", code) == code


def test_limits_are_enforced_and_leave_the_device_usable(driver, kernel):
    room = driver.write(np.zeros(1024, np.uint8))
    whole = Span(room, 0, 256)
    for changes, message in [
        ({"threads": 128}, "needs 128 threads.*smaller block_size"),
        ({"blocks": 1 << 22}, "threadgroups"),
        ({"constants": bytes(4104)}, "4104 bytes in setBytes"),
        ({"buffers": [whole] * 31}, "32 buffer indices"),
        ({"buffers": [whole, Span(room, 258, 256)]}, "offset 258"),
    ]:
        with pytest.raises(gd.KernelFailed, match=message):
            start(driver, kernel, **changes)
        assert get(driver, start(driver, kernel))[0] == 2


def test_what_cannot_be_built_says_why(driver, monkeypatch):
    hoard = SOURCE.replace("u32 i =", "threadgroup f32 s0[8193]; s0[0] = 0; u32 i =")
    with pytest.raises(gd.KernelFailed, match="32772 bytes of threadgroup memory"):
        driver.build(hoard, ["add"], debug=False)
    with pytest.raises(gd.KernelFailed, match=r"(?s)does not compile.*nonsense"):
        driver.build(SOURCE.replace("a.amount", "nonsense"), ["add"], debug=False)
    with pytest.raises(gd.KernelFailed, match="no kernel named absent"):
        driver.build(SOURCE, ["absent"], debug=False)
    with pytest.raises(gd.KernelFailed, match="need apple7"):
        fresh("mac2").build("simdgroup_load(m, s0, 8);", [], debug=False)
    monkeypatch.setattr(stand_in.Pipeline, "threadExecutionWidth", lambda _: 64)
    with pytest.raises(gd.Unsupported, match="groups of 32, and has 64"):
        driver.build(SOURCE, ["add"], debug=False)
    assert fresh("mac2").build(SOURCE, ["add"], debug=False)


def test_older_systems_turn_fast_math_off_the_old_way(driver, monkeypatch):
    monkeypatch.delattr(stand_in.CompileOptions, "setMathMode_")
    assert driver.build(SOURCE, ["add"], debug=False)
    monkeypatch.setattr(stand_in.CompileOptions, "setFastMathEnabled_", lambda *_: None)
    with pytest.raises(gd.KernelFailed, match="fast math"):
        driver.build(SOURCE, ["add"], debug=False)


def test_the_language_is_one_that_the_system_and_the_kernels_have(driver, monkeypatch):
    options, versions = stand_in.CompileOptions, []
    monkeypatch.setattr(options, "setLanguageVersion_", lambda _, number: versions.append(number))
    for _ in range(2):
        with pytest.raises(gd.KernelFailed, match=r"older than 2\.3"):
            driver.build(SOURCE, ["add"], debug=False)
        monkeypatch.delattr(options, "setMathMode_", raising=False)
    assert [divmod(each, 1 << 16) for each in versions] == [(3, 2), (2, 3)]


def test_an_access_ends_with_its_span_and_not_its_buffer(driver, kernel):
    room = driver.write(np.zeros(1024, np.uint8))
    for spans in [
        (Span(room, 0, 252), Span(room, 256, 256)),
        (Span(room, 0, 256), Span(room, 256, 4)),
    ]:
        with pytest.raises(gd.KernelFailed, match="out-of-bounds"):
            start(driver, kernel, buffers=spans)


def pending(committed):
    return sum(each.status() == 0 for each in committed)


def test_a_loop_that_never_reads_runs_only_so_many_bytes_ahead(kernel, deferred, monkeypatch):
    monkeypatch.setattr("gpudsl.interpreters.gpu.backlog.MOST_BYTES", 4500)
    driver, x, ahead = fresh(), None, []
    for _ in range(8):  # Each makes 1280 bytes, and shares 256 with the one before.
        x = start(driver, kernel, x)
        ahead.append(pending(deferred))
    assert ahead == [1, 2, 3, 3, 3, 3, 3, 3]
    np.testing.assert_array_equal(get(driver, x), X + 16)


@pytest.mark.parametrize(("nbytes", "ahead"), [(4096, 8), (8192, 1)])
def test_a_shared_buffer_counts_once_and_the_newest_runs_on(
    kernel, deferred, monkeypatch, nbytes, ahead
):
    monkeypatch.setattr("gpudsl.interpreters.gpu.backlog.MOST_BYTES", 4500)
    driver = fresh()
    room = driver.allocate(nbytes)
    spans = [Span(room, 0, 256), Span(room, 256, 256)]
    for _ in range(8):
        driver.submit([Dispatch(kernel, 1, 64, spans, bytes(8), "")], debug=False)
    assert pending(deferred) == ahead


def test_memory_that_only_queued_work_holds_is_waited_for(kernel, deferred, monkeypatch):
    monkeypatch.setattr(stand_in, "MEMORY_BYTES", 4000)
    driver = fresh()
    broken, _held = start(driver, kernel, **OVERRUN), driver.allocate(1500)
    assert pending(deferred) == 1
    assert driver.allocate(2000)
    with pytest.raises(gd.KernelFailed, match="bounds"):
        get(driver, broken)


@pytest.mark.parametrize("installed", [True, False])
def test_a_pyobjc_that_leaks_is_refused(monkeypatch, installed):
    def version(name):
        if not installed:
            raise importlib.metadata.PackageNotFoundError(name)
        return {"pyobjc-framework-Metal": number}[name]

    objc = SimpleNamespace(autorelease_pool=contextlib.nullcontext)
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setitem(sys.modules, "Metal", stand_in.Metal)
    monkeypatch.setitem(sys.modules, "objc", objc)
    monkeypatch.setattr(importlib.metadata, "version", version)
    for number in ["9.2", "12.2.2", "13.0", "13.1", "14.0a1"]:
        objc.__version__ = "99.0" if installed else number
        if number in ("13.1", "14.0a1"):
            assert libraries.load().metal is stand_in.Metal
        else:
            with pytest.raises(gd.DeviceUnavailable, match=rf"{number}.*pip install.*Metal>=13\.1"):
                libraries.load()


def test_memory_is_limited_and_comes_back(kernel, monkeypatch):
    monkeypatch.setattr(stand_in, "MEMORY_BYTES", 4000)
    driver = fresh()
    with pytest.raises(gd.OutOfMemory, match="its limit is 2000"):
        driver.allocate(2001)
    for _ in range(10):
        start(driver, kernel)
    held = [driver.allocate(2000), driver.allocate(2000)]
    with pytest.raises(gd.OutOfMemory, match="could not allocate"):
        driver.write(X.view(np.uint8))
    held.pop()
    assert driver.allocate(2000)


def test_an_interrupted_encoder_is_ended_inside_a_pool(kernel, monkeypatch):
    events = []

    @contextlib.contextmanager
    def pool():
        events.append("pool")
        try:
            yield
        finally:
            events.append("drain")

    def interrupt(*_):
        raise KeyboardInterrupt

    driver = fresh(pool=pool)
    monkeypatch.setattr(stand_in.Encoder, "setBytes_length_atIndex_", interrupt)
    monkeypatch.setattr(stand_in.Encoder, "endEncoding", lambda _: events.append("end"))
    with pytest.raises(KeyboardInterrupt):
        start(driver, kernel)
    assert events[-3:] == ["pool", "end", "drain"]


def test_each_missing_piece_names_its_remedy(kernel, monkeypatch):
    found, driver = stand_in.stand_ins("apple9"), fresh(owner=Owner("Metal"))
    monkeypatch.setattr(sys, "platform", "linux")
    with pytest.raises(gd.DeviceUnavailable, match=r"macOS.*metal-sim"):
        libraries.load()
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setitem(sys.modules, "Metal", None)
    with pytest.raises(gd.DeviceUnavailable, match="pip install pyobjc-framework-Metal"):
        libraries.load()
    monkeypatch.setattr(stand_in.Metal, "MTLCopyAllDevices", lambda _: None)
    with pytest.raises(gd.DeviceUnavailable, match="system_profiler"):
        libraries.usable_devices(found)
    monkeypatch.setattr(os, "getpid", lambda: -1)
    with pytest.raises(gd.DeviceUnavailable, match="spawn"):
        driver.allocate(8)


@pytest.mark.parametrize("arch", ["apple7", "apple8", "apple9", "apple10", "mac2"])
def test_a_device_gets_its_familys_profile(arch):
    profile = fresh(arch).profile
    assert profile == Metal().profile(arch)
    assert (profile.warp, profile.matrix_unit) == (
        (1, None) if arch == "mac2" else (32, "simdgroup")
    )


def test_names_and_options(driver):
    first = Metal(simulate=True, arch="apple7")
    copy = pickle.loads(pickle.dumps(first))
    assert (Metal().name, copy.name, lookup("metal-sim").arch) == ("metal", "metal-sim", "apple9")
    assert copy.driver(0) is first.driver(0)
    assert Metal().deviations() == copy.deviations() == {Deviation.FLUSHES_SUBNORMALS}
    with pytest.raises(gd.InvalidArgument, match="apple9, apple8"):
        Metal().profile("m1")
    with pytest.raises(gd.InvalidArgument, match="simulate=True"):
        Metal(arch="apple9")


def test_a_generated_plan_of_several_kernels_is_one_command_buffer(driver, deferred):
    def spread(x):
        return (x - x.mean(axis=0)).max(axis=1)

    x = np.arange(64 * 500, dtype=np.float32).reshape(64, 500) % 8
    counts = []
    for debug in (False, True):
        deferred.clear()
        found = gd.jit(spread, on=Metal(simulate=True, debug=debug))(x).unwrap()
        np.testing.assert_array_equal(found, spread(x))
        counts.append(len(deferred))
    assert counts[0] == 1 < counts[1]
