"""How the pool divides its workers between callers. Python functions stand for kernels."""

import ctypes
import threading
import time
from array import array
from collections import Counter

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.interpreters import LLVM
from gpudsl.interpreters.llvm import runtime
from gpudsl.testing.conformance.concurrency import until

Kernel = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)


class Caller(threading.Thread):
    """Runs one launch of very many tasks, until it is stopped."""

    def __init__(self, threads, serving):
        super().__init__()
        self.frame, self.threads, self.tasks = array("Q", [0] * 8), threads, Counter()

        def task(_arguments, number, scratch):
            self.tasks[number] += 1
            serving[scratch] = self
            time.sleep(0.001)

        self.kernel = Kernel(task)
        self.start()

    def run(self):
        address = ctypes.cast(self.kernel, ctypes.c_void_p).value
        bytecode = array("Q", [4, 0, address, 1 << 20, 0, runtime.END, 0, 0])
        runtime.run_plan(bytecode, self.threads, False, self.frame, None)

    def stop(self):
        self.frame[runtime.CANCEL_SLOT] = 1
        self.join()
        assert set(self.tasks.values()) <= {1}


def test_workers_are_divided_evenly_as_callers_come_and_go_in_mid_launch():
    serving, callers = {}, []

    def shares_become(*expected):
        def are_as_expected():
            serving.clear()
            time.sleep(0.03)
            counts = Counter(serving.copy().values())
            return sorted(counts[x] for x in callers) == sorted(expected)

        until(are_as_expected, 0)

    try:
        for expected in [(6,), (3, 3), (2, 2, 2), (2, 2, 1, 1)]:
            callers.append(Caller(6, serving))
            shares_become(*expected)
        for expected in [(2, 2, 2), (3, 3), (6,)]:
            callers.pop(0).stop()
            shares_become(*expected)
    finally:
        for caller in callers:
            caller.stop()


@pytest.mark.parametrize(("threads", "branches"), [(2, 2), (5, 3), (3, 40)])
def test_branches_that_share_a_pool_give_the_bits_of_one_thread(threads, branches):
    def diffuse(x):
        return gd.fori_loop(0, 60, lambda _, x: (x + gd.roll(x, 1, 0)) / 2 + x.mean(), x)

    x = np.random.default_rng(0).standard_normal((256, 512)).astype(np.float32) / 1e18
    expected = gd.jit(diffuse, LLVM(threads=1))(x).unwrap()
    work = gd.jit(diffuse).program(x).flat_map(gd.download)
    repeated = gd.sequence([work] * (1 + 20 // branches))
    found = gd.run(gd.parallel([repeated] * branches), LLVM(threads=threads)).unwrap()
    assert all(np.array_equal(each, expected) for branch in found for each in branch)
