"""What the tests of GPU scans and scatters share."""

import itertools
from functools import partial

import numpy as np

import gpudsl as gd
from gpudsl.compiler.schedule.gpu.context import BlockContext
from gpudsl.interpreters import CUDA, Metal, OpenCL
from gpudsl.testing.conformance.definitions import assert_same
from gpudsl.testing.conformance.subject import value
from tests import nvidia
from tests.compiler.test_gpu_schedule import ARCHITECTURES
from tests.gpus import altered

DEVICES = {
    "cuda-sim": lambda: altered(CUDA(simulate=True)),
    "metal-sim": lambda: altered(Metal(simulate=True)),
    "opencl": lambda: altered(OpenCL()),
    "no shuffles": lambda: altered(CUDA(simulate=True, block_size=64), warp=1, most_blocks=3),
    "one warp": lambda: altered(CUDA(simulate=True, block_size=32), units=1),
    "large blocks": lambda: altered(CUDA(simulate=True, block_size=1024)),
}


def kernels_of(f, *specs, on="cuda"):
    specs = [gd.Spec(*spec) for spec in specs]
    return value(gd.explain(f, *specs, on=on, arch=ARCHITECTURES[on])).kernels


def assert_as_the_oracle(cases, target):
    """Each case is a function and its arguments. All are built at once."""

    def every(arguments):
        return {name: case[0](*arguments[name]) for name, case in cases.items()}

    arguments = {name: list(case[1:]) for name, case in cases.items()}
    found, expected = (value(gd.jit(every, on=on)(arguments)) for on in (target, "cpu"))
    for name in cases:
        assert_same(found[name], expected[name], name)


def failure_without_barrier(nth, monkeypatch, f, *xs):
    """What the simulator says of `f`, if the `nth` barrier of its kernels is left out."""
    count, barrier = itertools.count(), BlockContext.barrier
    target = altered(CUDA(simulate=True, cache=False), most_blocks=1)
    monkeypatch.setattr(BlockContext, "barrier", lambda x: next(count) == nth or barrier(x))
    error = gd.jit(f, on=target)(*xs).failure()
    assert isinstance(error, gd.KernelFailed)
    return error.message


def machine_code(kernel):
    """The SASS of a kernel, which must not spill."""
    cubin, report = nvidia.cubin(kernel.source, "sm_90")
    assert nvidia.spills(report) == 0
    return nvidia.sass(cubin)


def along(f, axis):
    return partial(f, axis=axis)


def signs(shape, dtype):
    """Factors whose products are exact, and leave the range of a float32 often."""
    random = np.random.default_rng(1)
    return (random.choice([-1, 1], shape) * 2.0 ** random.integers(-3, 4, shape)).astype(dtype)
