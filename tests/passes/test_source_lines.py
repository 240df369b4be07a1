"""Every pass keeps source lines, on a device with no float64 too."""

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.testing.conformance.subject import value

TARGETS = [("llvm", None), ("cuda", "sm_90"), ("metal", "apple7")]


def model(x, rows, s):
    scaled = x * (1 - s / 3)  # float64 work for the host.
    picked = scaled[rows]
    looped = gd.fori_loop(0, 3, lambda _, y: gd.tanh(y @ y.T @ y), picked)
    return gd.cumsum(looped, axis=1)


def numbers(kernels):
    first = model.__code__.co_firstlineno
    return [{int(line.rpartition(":")[2]) - first for line in kernel.where} for kernel in kernels]


@pytest.mark.parametrize(("on", "arch"), TARGETS)
def test_each_kernel_of_a_plan_names_its_lines(on, arch):
    specs = gd.Spec((64, 32), gd.float32), gd.Spec(16, gd.int32), 0.5
    kernels = value(gd.explain(model, *specs, on=on, arch=arch)).kernels
    found = numbers(kernels)
    assert set().union(*found) == {1, 2, 3, 4}
    products = [
        lines for lines, kernel in zip(found, kernels, strict=True) if "sum[" in kernel.summary
    ]
    assert len(products) >= 2
    assert all(lines == {3} for lines in products)


@pytest.mark.sweep
def test_a_fault_names_its_line_after_float64_legalisation():
    error = gd.jit(model, on="metal-sim")(np.ones((4, 3), np.float32), np.int32([4]), 0.5).failure()
    assert error.where == f"{__file__}:{model.__code__.co_firstlineno + 2}"
