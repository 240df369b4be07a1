"""Large half-precision products go to cuBLAS as they are stored, with float32 sums."""

import importlib

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.compiler.schedule.gpu import library
from gpudsl.interpreters import CUDA
from gpudsl.interpreters.cuda import blas, stand_in_blas
from tests import nvidia

HALVES = [gd.float16, gd.bfloat16]
RNG = np.random.default_rng(0)


def widened(a, b):
    return a.astype(gd.float32) @ b.astype(gd.float32)


def emitters(f, *specs, arch="sm_90"):
    return [x.emitter for x in gd.explain(f, *specs, on="cuda", arch=arch).unwrap().kernels]


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    ("f", "left", "expected"),
    [
        (gd.matmul, (1024, 1024), ["blas"]),
        (lambda a, b: a.T @ b.T, (1024, 1024), ["blas"]),
        (gd.matmul, (4, 256, 1024), ["blas"]),
        (widened, (1024, 1024), ["blas"]),
        (lambda a, b: gd.tanh(a @ b) @ b, (1024, 1024), ["blas", "general", "blas"]),
        (lambda a, b: (a @ b, b @ a, a.T @ a), (1024, 1024), ["blas"] * 3),
        (lambda a, b: (a @ b, a.astype(gd.float32)), (1024, 1024), ["general", "blas"]),
        (gd.matmul, (32, 1024), None),
    ],
)
def test_no_operand_is_widened_in_memory(dtype, f, left, expected):
    found = emitters(f, gd.Spec(left, dtype), gd.Spec((1024, 1024), dtype))
    assert found == expected if expected else "blas" not in found


def test_an_operand_that_must_be_rearranged_is_stored_once_as_halves():
    def f(x, v, w):
        return [x.transpose((1, 0, 2)) @ y for y in (v, w)]

    specs = [gd.Spec(x, gd.float16) for x in [(4, 256, 1024), (1024, 1024), (1024, 1024)]]
    plan = gd.explain(f, *specs, on="cuda", arch="sm_90").unwrap()
    assert [x.emitter for x in plan.kernels] == ["general", "blas", "blas"]
    assert plan.peak_bytes == 6 * (2 << 20)


def heads(x):
    return x.reshape(2, 512, 2, 512).transpose((0, 2, 1, 3))


UNADDRESSABLE = {
    "strided": lambda a, b: a[:, ::2] @ b[::2],
    "reversed": lambda a, b: a[::-1] @ b,
    "constant": lambda a, b: a @ gd.ones(b.shape, b.dtype),
    "two batch strides": lambda a, b: heads(a) @ heads(b).mT,
    "partly shared": lambda a, b: a.reshape(2, 2, 256, 1024) @ b.reshape(2, 1024, 512),
}


@pytest.mark.parametrize(("dtype", "emitter"), [(gd.float16, "mma"), (gd.float32, "matmul")])
@pytest.mark.parametrize("name", UNADDRESSABLE)
def test_what_the_library_cannot_address_keeps_its_epilogue(name, dtype, emitter):
    specs = [gd.Spec((1024, 1024), dtype)] * 2
    assert emitters(lambda a, b: gd.tanh(UNADDRESSABLE[name](a, b)), *specs) == [emitter]


def test_a_product_of_few_terms_keeps_its_epilogue():
    specs = [gd.Spec((4096, 128), gd.float16)] * 2
    assert emitters(lambda a, b: gd.tanh(a @ b.T), *specs) == ["mma"]


def test_turing_has_float16_alone():
    half, brain = ([gd.Spec((1024, 1024), dtype)] * 2 for dtype in HALVES)
    assert emitters(gd.matmul, *half, arch="sm_75") == ["blas"]
    assert emitters(gd.matmul, *brain, arch="sm_75")[-2:] == ["blas", "general"]


def test_quantised_weights_are_left_to_the_fused_kernel():
    specs = [gd.Spec((1024, 1024), dtype) for dtype in (gd.float16, gd.int8)]
    scales = gd.Spec(1024, gd.float16)
    assert emitters(lambda x, q, s: x @ (q.astype(s.dtype) * s), *specs, scales) == ["mma"]


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    ("terms", "calls"), [(264, [264]), (8200, [8200]), (16400, [4096] * 4 + [16])]
)
def test_the_result_is_rounded_once(dtype, terms, calls, monkeypatch):
    monkeypatch.setattr(library, "_LEAST_WORK", 1)
    made, pack = [], blas.Product.__init__
    monkeypatch.setattr(blas.Product, "__init__", lambda *xs: made.append(xs[2]) or pack(*xs))
    a, b = (RNG.integers(0, 4, (n, terms)).astype(dtype) for n in (64, 72))
    exact, target = a.astype(np.float32) @ b.astype(np.float32).T, CUDA(simulate=True, cache=False)
    found = gd.jit(lambda a, b: a @ b.T, on=target)(a, b).unwrap()
    np.testing.assert_array_equal(found, exact.astype(dtype), strict=True)
    assert [(x.dtype, x.terms) for x in made] == [(dtype, n) for n in calls]
    found = gd.jit(lambda a, b: widened(a, b.T), on=target)(a, b).unwrap()
    np.testing.assert_array_equal(found, exact, strict=True)


def test_partial_sums_stay_in_float32(monkeypatch):
    modes, x = [], np.ones((512, 512), np.float16)
    monkeypatch.setattr(stand_in_blas.Cublas, "setMathMode", lambda *args: modes.append(args[2]))
    gd.jit(gd.matmul, on="cuda-sim")(x, x).unwrap()
    assert modes == [blas.NO_REDUCED_PRECISION]


def test_the_codes_of_types_are_nvidias():
    nvidia.nvrtc()
    codes = importlib.import_module("cuda.bindings.runtime").cudaDataType
    known = {
        "float32": codes.CUDA_R_32F,
        "float16": codes.CUDA_R_16F,
        "bfloat16": codes.CUDA_R_16BF,
    }
    assert known == blas.DATA_TYPES
