"""The checks in conftest.py see what the simulators run."""

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.testing.conformance.subject import value


@pytest.mark.parametrize("compiling", ["cuda-sim", "metal-sim"], indirect=True)
def test_a_simulated_kernel_reaches_the_real_compiler(compiling, simulated_sources):
    target, x = compiling(cache=False), np.float32([1, 2])
    (kernel,) = value(gd.explain(gd.negative, x, on=target)).kernels
    value(gd.jit(gd.negative, on=target)(x))
    assert simulated_sources[target.name.removesuffix("-sim")] == {kernel.source}
