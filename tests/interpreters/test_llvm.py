import re
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import gpudsl as gd
from benchmarks import workloads
from gpudsl.compiler.schedule.cpu import matmul
from gpudsl.interpreters import CPU, LLVM
from gpudsl.interpreters.llvm import buffers, machine, native, runtime
from gpudsl.testing.conformance.definitions import assert_same
from tests.tools import in_new_process

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def test_new_data_and_new_floats_compile_once(compiles):
    for rate in [0.5, 1.0, 2.0, 0.0, -0.0, np.inf]:
        x = normal(100)
        program = gd.upload(x).flat_map(lambda x: gd.download(x * rate + 1.0))  # noqa: B023
        assert_same(gd.run(program, "llvm").unwrap(), x * rate + 1)
    assert len(compiles) == 1


BATCHED = {
    "gelu": (partial(workloads.gelu, gd), lambda n: [(n,)]),
    "softmax": (partial(workloads.softmax, gd), lambda n: [(n, 100)]),
    "layer_norm": (partial(workloads.layer_norm, gd), lambda n: [(n, 64), (64,), (64,)]),
    "nearest_centre": (partial(workloads.nearest_centre, gd), lambda n: [(n, 16), (8, 16)]),
    "dense": (lambda x, w: gd.tanh(x @ w), lambda n: [(n, 32), (32, 48)]),
    "mlp": (
        lambda *xs: workloads.mlp(gd, *xs) / 32,
        lambda n: [(n, 8), (8, 32), (32,), (32, 8), (8,)],
    ),
    "attention": (partial(workloads.attention, gd), lambda n: [(2, n + 7, 16)] * 3),
    "mean over the batch": (lambda x: x.mean(axis=0), lambda n: [(n, 50)]),
    "integer mean": (lambda x: x.astype(gd.int32).sum(axis=0) // len(x), lambda n: [(n, 50)]),
    "last rows": (lambda x: x[::-1] - x[-1], lambda n: [(n, 50)]),
}


@pytest.mark.parametrize("name", BATCHED)
def test_a_hundred_batch_sizes_cost_a_handful_of_compiles(name, compiles):
    f, shapes = BATCHED[name]
    compiled, oracle = gd.jit(f, on="llvm"), gd.jit(f, on="cpu")
    for batch in range(1, 101):
        xs = [normal(*shape) for shape in shapes(batch)]
        np.testing.assert_allclose(compiled(*xs).unwrap(), oracle(*xs).unwrap(), atol=1e-5)
    assert 1 <= len(compiles) <= 6


def test_cache_option(compiles):
    for cache, total in [(True, 1), (False, 4)]:
        f = gd.jit(gd.exp, on=LLVM(cache=cache))
        for _ in range(3):
            f(normal(8)).unwrap()
        assert len(compiles) == total


def test_fast_math_option():
    a, b = np.float32([1e20] * 8), np.float32([1e10] * 8)

    def cancel(a, b, c):
        return a * b + c * b

    for fast in (False, True):
        target = LLVM(fast_math=fast)
        assert (
            "fmuladd" in gd.explain(cancel, a, b, a, on=target).unwrap().kernels[0].source
        ) == fast
        contracts = fast and (machine.host().has("fma") or machine.host().is_arm)
        for f in cancel, lambda *xs: gd.map(cancel, *xs):
            assert gd.jit(f, on=target)(a, b, -a).unwrap().all() == contracts
    x = np.full(10**6, 0.1, np.float32)  # Sums and functions keep their accuracy.
    careful, relaxed = (
        gd.jit(lambda x: gd.exp(x).sum(), on=LLVM(fast_math=f))(x) for f in (False, True)
    )
    assert careful == relaxed


def test_policy_option(monkeypatch):
    a, b = normal(30, 300), normal(300, 20)
    for policy, emitters in [
        ("prefer_specialist", {"matmul"}),
        ("general", {"general"}),
        ("cross_check", {"matmul", "general"}),
    ]:
        target = LLVM(policy=policy)
        assert {
            each.emitter for each in gd.explain(gd.matmul, a, b, on=target).unwrap().kernels
        } == emitters
        np.testing.assert_allclose(gd.jit(gd.matmul, on=target)(a, b).unwrap(), a @ b, atol=1e-4)

    multiply = matmul._Matmul.multiply
    monkeypatch.setattr(
        matmul._Matmul,
        "multiply",
        lambda self, *at: multiply(self, *at[:3], at[3] - 1, at[4]),
    )
    for x, y in [(a, b), (a.astype(int), b.astype(int))]:
        error = gd.jit(gd.matmul, on=LLVM(policy="cross_check", cache=False))(x, y).failure()
        assert isinstance(error, gd.KernelFailed)
        assert "matmul" in error.message


@pytest.mark.parametrize("kind", [CPU, LLVM])
def test_peak_bytes_is_the_memory_limit_that_a_call_needs(kind):
    f, xs = lambda a, b, c: a @ b @ c, [normal(2, 40, 40)] * 3
    peak = gd.explain(f, *xs, on=kind()).unwrap().peak_bytes
    assert gd.jit(f, on=kind(memory_limit=peak))(*xs).unwrap().shape == (2, 40, 40)
    assert isinstance(gd.jit(f, on=kind(memory_limit=peak - 1))(*xs).failure(), gd.OutOfMemory)


@pytest.mark.parametrize(
    "options",
    [
        {"threads": 0},
        {"threads": 1.5},
        {"memory_limit": -1},
        {"memory_limit": "1G"},
        {"policy": "fast"},
    ],
)
def test_bad_options(options):
    with pytest.raises(gd.InvalidArgument, match=next(iter(options))):
        LLVM(**options)


def test_the_thread_count_changes_no_bit():
    def f(x):
        return x.sum(), x.sum(0), x.mean(1), x.T @ x, x[:9] @ x.T, workloads.softmax(gd, x)

    x = normal(3001, 500)
    results = [gd.jit(f, on=LLVM(threads=n))(x).unwrap() for n in (1, 2, 2, 7)]
    for first, *others in zip(*results, strict=True):
        for other in others:
            assert_same(other, first)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_threads_option_starts_workers_that_work_and_then_sleep():
    script = """
        from gpudsl.testing.conformance.concurrency import until
        def tasks(): return set(os.listdir("/proc/self/task"))
        def state(task): return open(f"/proc/self/task/{task}/stat").read().rsplit(")")[-1].split()
        def settled(count):  # A worker never ends. A thread that compiles or waits soon does.
            return until(lambda: len(new := tasks() - before) == count and [new])[0]
        before, x = tasks(), np.ones((600, 600), np.float32)
        gd.jit(gd.matmul, on=LLVM(threads=1))(x, x).unwrap()
        print(len(settled(0)))
        f = gd.jit(gd.matmul, on=LLVM(threads=3))
        f(x, x).unwrap()
        workers = settled(2)
        def have_cpu_time(): return all(int(state(each)[11]) for each in workers)
        until(lambda: f(x, x).unwrap().size and have_cpu_time(), pause=0)
        until(lambda: all(state(each)[0] == "S" for each in workers))
        print(len(workers), settled(2) == workers)
    """
    assert in_new_process(script) == ["0", "2", "True"]


@pytest.mark.parametrize("threads", [2, 3, 7])
def test_each_task_runs_once_whoever_takes_it(threads):
    def f(m):
        def step(k, m):  # In place, with a short launch and a lopsided one.
            m = m.at[:, 0].add(m[:, 1] + 1)
            return gd.where(gd.arange(600)[:, None] > k % 600, m + 1, m)

        return gd.fori_loop(0, 1200, step, m)

    expected = np.zeros((600, 400), np.int32)
    for k in range(1200):
        expected[:, 0] += expected[:, 1] + 1
        expected[k % 600 + 1 :] += 1
    jitted = gd.jit(f, on=LLVM(threads=threads))
    with ThreadPoolExecutor(2) as callers:
        results = callers.map(lambda x: jitted(x).unwrap(), np.zeros((4, 600, 400), np.int32))
        assert all(np.array_equal(x, expected) for x in results)


def test_a_plan_is_one_native_call(monkeypatch):
    calls, entries = [], runtime._entries()
    counted = entries._replace(run_plan=lambda *args: calls.append(1) or entries.run_plan(*args))
    monkeypatch.setattr(runtime, "_entries", lambda: counted)
    f, xs = lambda a, b, c: a @ b @ c, [normal(2, 40, 40)] * 3
    assert len(gd.explain(f, *xs, on="llvm").unwrap().kernels) > 1
    gd.jit(f, on="llvm")(*xs).unwrap()
    assert calls == [1]


def test_other_threads_run_during_a_plan_and_ctrl_c_stops_it():
    script = """
        from gpudsl.interpreters.llvm import runtime
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
        entries = runtime._entries()
        def run_plan(*args):  # The timer's thread needs the GIL to send its signal.
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            entries.run_plan(*args)
        runtime._entries = lambda: entries._replace(run_plan=run_plan)
        x = gd.asarray(np.ones(3_000_000, np.float32))  # Hours of work.
        program = gd.download(gd.tanh(x[:, None] - x).max(axis=1))
        try:
            gd.run(program.ensure(gd.defer(lambda: print("cleanup"))), "llvm")
        except KeyboardInterrupt:
            runtime._entries = lambda: entries
            print("stopped", gd.run(gd.download(x.sum()), "llvm").unwrap() == x.size)
    """
    assert in_new_process(script) == ["cleanup", "stopped", "True"]


def test_fork_after_a_parallel_kernel():
    script = """
        x, target = np.ones(10**6), LLVM(threads=2)
        print(gd.jit(gd.sum, on=target)(x).unwrap(), flush=True)
        if not (child := os.fork()):
            print(gd.jit(lambda x: (x + x).sum(), on=target)(x).unwrap(), flush=True)
            os._exit(0)
        print(os.waitpid(child, 0)[1])
    """
    assert in_new_process(script) == ["1000000.0", "2000000.0", "0"]


def test_fork_while_another_thread_compiles():
    script = """
        def compile_one(): return gd.jit(gd.sum, on=LLVM(cache=False))([1, 2]).unwrap()
        def keep_compiling():
            while True: compile_one()
        compile_one()
        threading.Thread(target=keep_compiling, daemon=True).start()
        for _ in range(40):
            if not (child := os.fork()):
                signal.alarm(120)
                os._exit(int(compile_one()))
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
        os._exit(0)
    """
    assert in_new_process(script) == ["3"] * 40


def test_a_signal_handler_may_run_programs_during_a_long_plan():
    script = """
        f, x = gd.jit(gd.matmul, on=LLVM(threads=1)), np.ones((1500, 1500), np.float32)
        f(x, x), f(x[:64, :64], x[:64, :64])
        inner, right = [], []
        def handler(number, frame):
            if frame.f_code.co_name == "off_main_thread":
                inner.append((f(-x[:64, :64], -x[:64, :64] * 2).unwrap() == 128).all())
            if len(inner) < 5:  # A periodic timer would nest the handlers of a slow machine.
                signal.setitimer(signal.ITIMER_REAL, 0.005)
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 0.005)
        while len(inner) < 5:
            right.append((f(x, x).unwrap() == 1500).all())
        print(all(inner + right))
    """
    assert in_new_process(script) == ["True"]


def test_no_compiler_or_linker_is_needed():
    assert in_new_process('print(gd.jit(gd.sum, on="llvm")([1, 2]).unwrap())', PATH="") == ["3"]


def test_pooled_memory_is_reused_but_never_under_a_view():
    f, x = gd.jit(gd.add, on="llvm"), np.zeros(100_000)
    addresses = {f(x, 1.0).unwrap().ctypes.data for _ in range(5)}
    assert len(addresses) == 1
    view = f(x, 1.0).unwrap()[5:][::2]
    assert f(x, 2.0).unwrap().ctypes.data not in addresses
    assert (view == 1).all()


def test_the_pool_has_a_bound():
    pool, byte = buffers.Pool(), np.dtype(np.uint8)
    held = [pool.empty((100 << 20,), byte) for _ in range(8)]  # Never touched, so never paged in.
    held.clear()
    assert 400 << 20 <= pool.idle_bytes <= 512 << 20


def test_a_missing_symbol_is_an_error_and_not_a_crash():
    text = "declare void @nowhere()\ndefine void @kernel() {\ncall void @nowhere()\nret void\n}"
    with pytest.raises(RuntimeError):
        native.Library(native.object_code(text, machine.host()), ["kernel"])


@pytest.mark.parametrize(
    ("arch", "lanes"),
    [("x86-64", 4), ("x86-64-v3", 8), ("x86-64-v4", 16), ("aarch64", 4), ("apple-m1", 4)],
)
def test_every_architecture_compiles_to_vectors_of_its_width(arch, lanes):
    def f(x, h):
        return workloads.attention(gd, x, x, x), gd.log(h).astype(gd.float64) ** 1.5, x.argmax(1)

    plan = gd.explain(
        f, gd.Spec((2, 300, 64), "f4"), gd.Spec((999,), "f2"), on="llvm", arch=arch
    ).unwrap()
    target = machine.named(arch)
    for text in [runtime.runtime_text(target), *(each.source for each in plan.kernels)]:
        assert not re.search(rb"__(trunc|extend|gnu_)", native.object_code(text, target))
    (short,) = gd.explain(gd.exp, gd.Spec((1000, 9), "f4"), on="llvm", arch=arch).unwrap().kernels
    assert f"fmuladd.v{4 * lanes}f32" in short.source
    assert "expf" not in short.source
