"""Native code in a process: cancellation, exit, and the memory that it keeps."""

import gc
import sys

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.compiler.schedule.cpu import general
from gpudsl.interpreters import LLVM
from gpudsl.interpreters.llvm import machine, native
from gpudsl.testing.conformance.definitions import assert_same
from tests.tools import in_new_process, require


def polls(f, *shapes):
    plan = gd.explain(f, *(gd.Spec(x, gd.float32) for x in shapes), on=LLVM(threads=1)).unwrap()
    return ["load atomic" in kernel.source for kernel in plan.kernels]


def scatter(x):
    return gd.zeros(x.size).at[x.astype(gd.int64)].add(x)


def test_a_deadline_stops_tasks_that_would_take_hours():
    script = """
        from gpudsl.interpreters.llvm import runtime
        def ring(*_): raise TimeoutError
        signal.signal(signal.SIGALRM, ring)
        entries = runtime._entries()
        def run_plan(*args):
            signal.setitimer(signal.ITIMER_REAL, 0.03)
            entries.run_plan(*args)
        runtime._entries = lambda: entries._replace(run_plan=run_plan)
        x = np.ones(3_000_000, np.float32)
        for f in [
            lambda x: (x[:, None] * x % 7).sum(),
            lambda x: gd.tanh(x[:, None] - x).max(),
            lambda x: (gd.arange(10**14) % x[0].astype(gd.int64)).sum(),
            lambda x: gd.sin(gd.arange(10**14) * x[0]).sum(),
        ]:
            try:
                gd.jit(f, on="llvm")(x).unwrap()
            except TimeoutError:
                print("stopped")
    """
    assert in_new_process(script) == ["stopped"] * 4


def test_only_a_long_task_polls():
    assert polls(lambda x: (x[:, None] * x % 7).sum(), 3_000_000)[0]
    assert any(polls(scatter, 1 << 30))
    assert any(polls(gd.cumsum, 1 << 40))
    assert polls(gd.matmul, (1 << 24, 256), (256, 256)) == [True]
    assert polls(lambda q: gd.nn.attention(q, q, q), (60_000, 64)) == [True]
    assert not any(polls(lambda x: (gd.tanh(x), x.sum(0), x.sum(), x.argmax(1)), (1 << 15, 4096)))


def test_polling_changes_no_bit(monkeypatch):
    def f(x):
        sums = x.sum(), x.sum(0), x.sum(1), x.argmin(1), gd.cumsum(x, axis=1)
        return *sums, x * 2, scatter(abs(x[0]))

    x = np.random.default_rng(0).standard_normal((37, 5003), np.float32)
    expected = gd.jit(f, on=LLVM(cache=False))(x).unwrap()
    monkeypatch.setattr(general, "_POLL_COST", 100)
    monkeypatch.setattr(general, "_LONG_TASK_COST", 0)
    for found, wanted in zip(gd.jit(f, on=LLVM(cache=False))(x).unwrap(), expected, strict=True):
        assert_same(found, wanted)


@pytest.mark.parametrize("cache", [True, False], ids=["running", "compiling"])
def test_exit_while_daemon_threads_are_at_work(cache):
    script = f"""
        import atexit
        atexit.register(lambda: print(ticks.acquire(timeout=60) and ticks.acquire(timeout=60)))
        f, x = gd.jit(gd.sort, LLVM(cache={cache})), np.ones({10**6 if cache else 9})
        ticks = threading.Lock()
        def serve():
            while f(x).unwrap() is not None:
                if ticks.locked(): ticks.release()
        threading.Thread(target=serve, daemon=True).start()
    """
    assert in_new_process(script) == ["True"]  # An exit handler can still wait for the thread.


@pytest.mark.parametrize("name", ["jax", "opencl"])
def test_exit_while_a_daemon_thread_is_in_another_library(name):
    require(isinstance(gd.run(gd.pure(0), name), gd.GPUSuccess), f"{name} is not available")
    script = f"""
        f, x = gd.jit(gd.exp, "{name}"), np.ones(10**6, np.float32)
        print(f(x).unwrap().size)
        is_serving = threading.Event()
        def serve():
            while True: f(x), is_serving.set()
        threading.Thread(target=serve, daemon=True).start()
        assert is_serving.wait(120)
    """
    assert in_new_process(script) == ["1000000"]


def test_deadlines_at_any_point_of_a_compile_leave_llvm_usable():
    script = """
        def ring(*_):
            if is_due: raise TimeoutError  # A signal may be handled after its timer is cancelled.
        def double(): return gd.jit(lambda x: x + x, LLVM(cache=False))(np.ones(1)).unwrap()
        signal.signal(signal.SIGALRM, ring)
        double()
        for step in range(1, 200):
            try:
                is_due = True
                signal.setitimer(signal.ITIMER_REAL, step * 3e-5)
                double()
                is_due = False
            except TimeoutError:
                is_due = False
            signal.setitimer(signal.ITIMER_REAL, 0)
        print(double()[0])
    """
    assert in_new_process(script) == ["2.0"]


def test_a_linker_is_dropped_with_its_libraries():
    def linkers():
        return {x for x in gc.get_objects() if type(x) is kind}

    code = native.object_code("define void @kernel() {\nret void\n}", machine.host())
    kind = machine.binding().LLJIT
    before = linkers()  # Other tests' linkers may go at any time.
    kept = [native.Library(code, ["kernel"]) for _ in range(200)]
    assert len(linkers() - before) >= 5
    kept.clear()
    native.Library(code, ["kernel"])
    assert len(linkers() - before) <= 1


def test_loading_a_bundle_again_loads_no_more_code(tmp_path):
    x, path = np.ones(3), tmp_path / "double.gpudsl"
    gd.build(lambda x: x + x, x, target="llvm").unwrap().save(path).unwrap()
    gd.load(path, on="llvm").unwrap()(x).unwrap()
    first = next(native._library_numbers)
    assert gd.load(path, on="llvm").unwrap()(x).unwrap().tolist() == [2, 2, 2]
    assert next(native._library_numbers) == first + 1


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_idle_blocks_give_way_to_other_allocations():
    script = """
        import resource
        from gpudsl.interpreters.llvm.buffers import POOL
        big, byte = np.zeros(200 << 20, np.uint8), np.dtype(np.uint8)
        f, session = gd.jit(lambda x: ~x, "cpu"), gd.run(gd.open_session("llvm")).unwrap()
        lent = gd.asarray(big, copy=False)
        now = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (now + (500 << 20),) * 2)
        for call in [
            lambda: gd.run(gd.upload(big), session),
            lambda: gd.run(gd.download(lent), session),
            lambda: f(big),
            lambda: f(big),
        ]:
            POOL.empty((400 << 20,), byte)
            print(POOL.idle_bytes > 0, call().unwrap().shape == big.shape)
    """
    assert in_new_process(script) == ["True"] * 8
