"""The GPU interpreters, scheduling as they would for other devices."""

from dataclasses import replace
from functools import partial

import gpudsl as gd
from benchmarks import namespaces
from gpudsl.interpreters import CUDA
from tests.tools import require


class WithoutBlas(CUDA):
    """Plans for a named architecture as if cuBLAS were not installed."""

    def profile(self, arch):
        return replace(super().profile(arch), blas=False)


def altered(interpreter, **changes):
    """`interpreter` with some fields of its profile changed. It must be available."""
    outcome = gd.run(gd.pure(None), interpreter)
    require(isinstance(outcome, gd.GPUSuccess), f"{interpreter.name} is unavailable: {outcome}")

    class Altered(type(interpreter)):
        def _generator(self, profile):
            return super()._generator(replace(profile, **changes))

    made = Altered.__new__(Altered)
    vars(made).update(interpreter.__getstate__())
    return made


def traceable(workload):
    """A benchmark's workload as a function of tensors, and the specs of its arguments."""
    function, shapes, dtype, integers, _, integer_dtype = workload
    specs = [gd.Spec(x, integer_dtype if k in integers else dtype) for k, x in enumerate(shapes)]
    return partial(function, namespaces.of_gpudsl()), specs


def planned_kernels(workload, target, arch):
    """The launches of a benchmark's workload."""
    function, specs = traceable(workload)
    return gd.explain(function, *specs, on=target, arch=arch).unwrap().kernels
