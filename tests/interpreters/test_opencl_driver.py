"""The OpenCL driver, on hand-written kernels and a real runtime."""

import importlib
import os
import pickle
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.interpreters import OpenCL, opencl
from gpudsl.interpreters.gpu.driver import Dispatch, Span
from gpudsl.runtime.interpreter import Deviation
from tests.tools import require

SOURCE = """
#warning "a build log must not become a Python warning"
struct add_arguments { uint count; float amount; };
__kernel __attribute__((reqd_work_group_size(64, 1, 1))) void add(
    const __global float* restrict b0, __global float* restrict b1, const struct add_arguments a) {
  uint i = get_global_id(0);
  if (i < a.count) b1[i] = b0[i] + a.amount;
}
"""
X = np.arange(64, dtype=np.float32)


@pytest.fixture(scope="module")
def driver():
    try:
        return OpenCL().driver(0)
    except gd.DeviceUnavailable as error:
        require(False, error.message)


@pytest.fixture(scope="module")
def kernel(driver):
    return driver.build(SOURCE, ["add"], debug=False)[0]


@pytest.fixture
def module(driver):
    return importlib.import_module("gpudsl.interpreters.opencl.driver")


@pytest.fixture
def spare(driver, module):
    """A driver that a test may ruin."""
    return module.OpenCLDriver(driver._device, driver._owner)


def start(driver, kernel, amount=1, *, debug=False, **changes):
    offset = driver.profile.alignment
    source = Span(driver.write(np.frombuffer(X.tobytes(), np.uint8)), 0, 256)
    middle = Span(driver.allocate(offset + 256), offset, 256)
    out = Span(driver.allocate(256), 0, 256)
    first = Dispatch(kernel, 1, 64, [source, middle], struct.pack("If", 64, amount), "the adder")
    driver.submit([first._replace(**changes), first._replace(buffers=[middle, out])], debug=debug)
    return out.memory


def get(driver, memory):
    into = np.empty(256, np.uint8)
    driver.read(memory, into)
    return into.view(np.float32)


def failing(cl, code):
    def fail(*_, **__):
        raise cl.RuntimeError(cl._cl._ErrorRecord(msg="injected", code=code, routine="clCall"))

    return fail


def test_threads_share_a_kernel_without_mixing_arguments(driver, kernel):
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            outputs = list(pool.map(lambda amount: start(driver, kernel, amount), range(400)))
    finally:
        sys.setswitchinterval(interval)
    for amount, memory in enumerate(outputs):
        np.testing.assert_array_equal(get(driver, memory), X + 2 * amount)


@pytest.fixture
def waits(module, monkeypatch):
    """Makes a launch do nothing, and end only when it is waited for. Lists those that were."""
    waits = []

    class Pending:
        command_execution_status = module.cl.command_execution_status.QUEUED

        def __init__(self, command):
            self.held = command.buffers

        def wait(self):
            waits.append(1)
            self.command_execution_status, self.held = 0, None

    monkeypatch.setattr(module.OpenCLDriver, "_launch", lambda _, command: Pending(command))
    return waits


@pytest.mark.parametrize(
    ("nbytes", "shared", "ahead"), [(1024, False, 4), (4096, True, 8), (8192, True, 1)]
)
def test_a_loop_runs_only_so_many_bytes_ahead(
    driver, module, waits, monkeypatch, nbytes, shared, ahead
):
    monkeypatch.setattr("gpudsl.interpreters.gpu.backlog.MOST_BYTES", 4500)
    spare = module.OpenCLDriver(driver._device, driver._owner)
    room = spare.allocate(nbytes)
    for _ in range(8):
        spans = [Span(room if shared else spare.allocate(nbytes), 0, 256)]
        spare.submit([Dispatch(None, 1, 64, spans, bytes(8), "")] * 2, debug=False)
    assert len(waits) == 2 * (8 - ahead)


@pytest.mark.parametrize("short", ["Buffer", "_launch"])
def test_memory_that_only_queued_work_holds_is_waited_for(spare, module, waits, monkeypatch, short):
    start(spare, None)
    owner = module.cl if short == "Buffer" else spare
    works, fails = getattr(owner, short), failing(module.cl, -4)
    monkeypatch.setattr(owner, short, lambda *xs: (works if len(waits) == 2 else fails)(*xs))
    start(spare, None)
    assert len(waits) == 2
    monkeypatch.setattr(owner, short, fails)
    with pytest.raises(gd.OutOfMemory):
        start(spare, None)


def test_only_debug_or_a_long_queue_waits(spare, module, waits):
    start(spare, None, debug=True)
    assert len(waits) == 2
    for _ in range(module._MOST_QUEUED // 2):
        start(spare, None)
    assert len(waits) == 2
    start(spare, None)
    assert len(waits) == 4


def test_a_failure_that_shows_late_is_never_read_as_data(spare, monkeypatch):
    event = SimpleNamespace(command_execution_status=1)
    monkeypatch.setattr(spare, "_launch", lambda _: event)
    out = start(spare, None)
    event.command_execution_status = -5
    for _ in range(2):
        with pytest.raises(gd.KernelFailed, match="the adder failed with OpenCL error -5"):
            get(spare, out)


def test_real_errors_are_typed_and_leave_the_device_usable(driver, kernel):
    with pytest.raises(gd.KernelFailed, match=r"(?s)does not compile.*nonsense"):
        driver.build(SOURCE.replace("a.amount", "nonsense"), ["add"], debug=False)
    with pytest.raises(gd.KernelFailed, match="INVALID_KERNEL_NAME"):
        driver.build(SOURCE, ["absent"], debug=False)
    with pytest.raises(gd.KernelFailed, match=r"the adder: .*INVALID_WORK_GROUP_SIZE"):
        start(driver, kernel, threads=32)
    with pytest.raises(gd.OutOfMemory, match="in one buffer"):
        driver.allocate(1 << 70)
    np.testing.assert_array_equal(get(driver, start(driver, kernel, debug=True)), X + 2)


def test_injected_errors_get_their_kinds(spare, module, monkeypatch):
    cl, driver, memory = module.cl, spare, spare.allocate(256)
    monkeypatch.setattr(cl, "enqueue_copy", failing(cl, -5))
    with pytest.raises(gd.TransferFailed, match="injected"):
        get(driver, memory)
    monkeypatch.setattr(cl, "Buffer", failing(cl, -4))
    with pytest.raises(gd.OutOfMemory):
        driver.allocate(8)
    monkeypatch.setattr(cl, "Buffer", failing(cl, -34))
    with pytest.raises(gd.TransferFailed):
        driver.write(X.view(np.uint8))
    with pytest.raises(gd.Other) as caught:
        driver.allocate(8)
    assert caught.value.code == -34


def test_gpus_come_first_and_a_broken_platform_hides_nothing(module, monkeypatch):
    cl = module.cl
    cpu, gpu, dead = (
        SimpleNamespace(type=kind, available=up, compiler_available=True, endian_little=True)
        for kind, up in [(cl.device_type.CPU, 1), (cl.device_type.GPU, 1), (cl.device_type.GPU, 0)]
    )
    listings = [lambda: [cpu], failing(cl, -1), lambda: [dead, gpu]]
    platforms = [SimpleNamespace(get_devices=each) for each in listings]
    monkeypatch.setattr(cl, "get_platforms", lambda: platforms)
    assert module.usable_devices() == [gpu, cpu]
    monkeypatch.setattr(cl, "get_platforms", failing(cl, -1001))
    with pytest.raises(gd.DeviceUnavailable, match="apt-get install pocl-opencl-icd"):
        module.usable_devices()


def test_no_kernel_may_fill_the_local_memory_of_an_nvidia_gpu(driver, module):
    class Device(SimpleNamespace):
        local_mem_size = 48 << 10

        def __getattr__(self, name):
            return getattr(driver._device, name)

    nvidia, amd = (module.profile_of(Device(vendor_id=x)).shared_bytes for x in (0x10DE, 0x1002))
    assert 47 << 10 < nvidia < amd == 48 << 10


def test_deviations_are_what_the_device_reports(driver, module):
    config = module.cl.device_fp_config
    for bits, expected in [
        (config.DENORM, {Deviation.ROUNDS_DIVISION}),
        (config.CORRECTLY_ROUNDED_DIVIDE_SQRT, {Deviation.FLUSHES_SUBNORMALS}),
    ]:
        assert module.deviations_of(SimpleNamespace(single_fp_config=bits)) == expected
    assert OpenCL().deviations() >= module.deviations_of(driver._device)


def test_the_interpreter_declares_the_deviations_of_every_device(module, monkeypatch):
    config = module.cl.device_fp_config
    exact = config.DENORM | config.CORRECTLY_ROUNDED_DIVIDE_SQRT
    devices = [
        SimpleNamespace(name="gpu", host_unified_memory=0, single_fp_config=bits)
        for bits in (exact, config.DENORM, config.CORRECTLY_ROUNDED_DIVIDE_SQRT)
    ]
    monkeypatch.setattr(module, "usable_devices", lambda: devices)
    monkeypatch.setattr(opencl._runtime, "_results", {})
    assert OpenCL().deviations() == {Deviation.ROUNDS_DIVISION, Deviation.FLUSHES_SUBNORMALS}


def test_a_forked_child_is_refused_and_does_not_hang(driver):
    script = """
import os, gpudsl as gd
from gpudsl.interpreters import OpenCL
driver = OpenCL().driver(0)
if not os.fork():
    for call in (OpenCL().devices, lambda: driver.allocate(8)):
        try:
            call()
        except gd.DeviceUnavailable as error:
            print(error, flush=True)
    os._exit(0)
os.wait()
"""
    require(hasattr(os, "fork"), "this system has no fork")
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=120)
    assert done.stdout.count(b"spawn") == 2, done.stderr


def test_a_missing_pyopencl_names_its_remedy():
    script = """
import sys, gpudsl as gd
sys.modules["pyopencl"] = None
print(repr(gd.run(gd.list_devices(), "opencl").failure()))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=120)
    assert done.stdout.startswith(b"DeviceUnavailable('opencl needs the opencl extra, or `pip")


def test_names_and_options(driver):
    assert pickle.loads(pickle.dumps(OpenCL())).driver(0) is driver
    assert [OpenCL().profile(arch).float64 for arch in ("generic", "generic-fp64")] == [False, True]
    with pytest.raises(gd.InvalidArgument, match="generic, generic-fp64"):
        OpenCL().profile("sm_90")
    with pytest.raises(gd.DeviceUnavailable, match="no device -1"):
        OpenCL().driver(-1)
