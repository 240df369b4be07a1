"""A kernel that the vendor's compiler rejects stops only those who chose that back end."""

import logging

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.interpreters import CUDA, Metal
from gpudsl.runtime import registry

X = np.arange(4, dtype=np.float32)


@pytest.fixture(params=[CUDA, Metal])
def builds(request, monkeypatch):
    """Makes the default target's GPU one that rejects every kernel, and lists its builds."""
    gpu, texts = request.param(simulate=True, block_size=64, debug=True), []

    def reject(_, text, *__, **___):
        texts.append(text)
        raise gd.KernelFailed("does not compile: an internal error")

    monkeypatch.setitem(registry._loaded, request.param._backend, gpu)
    monkeypatch.setattr(type(gpu.driver(0)), "build", reject)
    return texts


def test_the_default_target_steps_down_with_one_warning(builds, caplog):
    f, x = gd.jit(lambda x: x * 3 - 7 * x * x), gd.run(gd.upload(X)).unwrap()
    with caplog.at_level(logging.WARNING, "gpudsl"):
        for _ in range(2):
            np.testing.assert_array_equal(f(X).unwrap(), f.fn(X))
            found = gd.run(f.program(x).flat_map(gd.download)).unwrap()
            np.testing.assert_array_equal(found, f.fn(X))
    (warning,) = caplog.messages
    assert "-sim to llvm: does not compile: an internal error" in warning
    assert len(builds) == 1


def test_a_chosen_back_end_reports_it(builds, monkeypatch):
    name = gd.run(gd.active_backend()).unwrap().removesuffix("-sim")
    program = gd.download(gd.asarray(X) * X - X / 7)
    for on in (name, [name, "llvm"]):
        assert gd.run(program, on).failure() == gd.KernelFailed(
            "does not compile: an internal error"
        )
    monkeypatch.setenv("GPUDSL_BACKEND", f"{name},llvm")
    assert isinstance(gd.run(program).failure(), gd.KernelFailed)
