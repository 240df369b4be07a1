"""A CUDA driver with a simulated device of its own, and a hand-written kernel for it."""

import struct
from concurrent.futures import Future
from contextlib import contextmanager
from queue import SimpleQueue

import numpy as np

import gpudsl as gd
from gpudsl.base.threads import Worker
from gpudsl.interpreters import CUDA
from gpudsl.interpreters.cuda import stand_in
from gpudsl.interpreters.cuda.driver import CUDADriver
from gpudsl.interpreters.gpu.driver import Dispatch, Span
from tests.tools import require

PATIENCE = 120  # Seconds, for what takes none.
SOURCE = """
typedef unsigned int u32; typedef float f32;
struct add_arguments { u32 count; f32 amount; };
extern "C" __global__ void __launch_bounds__(64) add(
    const f32* __restrict__ b0, f32* __restrict__ b1, const add_arguments a) {
  u32 i = blockIdx.x * 64 + threadIdx.x;
  if (i < a.count) b1[i] = b0[i] * b0[i] + a.amount;
}
"""
X = np.arange(64, dtype=np.float32)


def fresh(arch="sm_90", **changes):
    try:
        found = stand_in.stand_ins(arch)
    except gd.DeviceUnavailable as error:
        require(False, error.message)
    driver = CUDADriver(found._replace(**changes), 0)
    driver.open()
    return driver


def over(driver, **options):
    """`cuda-sim` on this driver."""

    class Private(CUDA):
        def driver(self, device):
            return driver

    return Private(simulate=True, **options)


def put(driver, array):
    return Span(driver.write(array.reshape(-1).view(np.uint8)), 0, array.nbytes)


def get(driver, memory, dtype=np.float32):
    into = np.empty(memory.pointer.mem.size, np.uint8)
    driver.read(memory, into)
    return into.view(dtype)


def add(kernel, source, target, count=64):
    return Dispatch(kernel, 1, 64, [source, target], struct.pack("If", count, 1), "the adder")


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


def spy(monkeypatch, driver, *names):
    """A list that gets the name of each of these calls of the driver API, or else of every one."""
    api, calls = driver._context.api, []
    for name in names or [name for name in dir(api) if name.startswith("cu")]:
        call = getattr(api, name)
        monkeypatch.setattr(api, name, lambda *xs, n=name, f=call: calls.append(n) or f(*xs))
    return calls


def hold(monkeypatch, driver):
    """Has the driver's default stream put off all work until something waits for it."""
    monkeypatch.setattr(driver._context.streams.default.cupy_stream, "_held", True)


def alive(driver, kind):
    """How many of a kind of object the stand-in has, such as "Module" or "Instance"."""
    return sum(type(x).__name__ == kind for x in driver._context.api._handles.values())


@contextmanager
def worker():
    """A function that has one `Worker` call another, and gives the result, or else a future."""
    requests = SimpleQueue()

    def perform(future, action, *args):
        try:
            future.set_result(action(*args))
        except BaseException as error:
            future.set_exception(error)

    def serve():
        while request := requests.get():
            perform(*request)
            request.clear()  # The caller alone keeps what it passed.
            idle.put(None)

    def call(action, *args, wait=True):
        requests.put([future := Future(), action, *args])
        if not wait:
            return future
        idle.get(timeout=PATIENCE)
        return future.result()

    idle = SimpleQueue()
    (thread := Worker("test", serve)).start()
    try:
        yield call
    finally:
        requests.put(None)
        thread.finish()


def operations(monkeypatch, driver):
    """A list that gets each operation of the simulated streams, with its vector clock."""
    order, found = driver._context.api._device.order, []
    begin = order.begin
    monkeypatch.setattr(order, "begin", lambda *xs: found.append(x := begin(*xs)) or x)
    return found


def named(found, kind):
    """The operations that are an "upload", a "kernel" or the like."""
    return [operation for operation in found if kind in operation.what]


def unordered(first, second):
    return not (first.precedes(second.clock) or second.precedes(first.clock))
