"""What `nn.attention`'s offset and heads, and quantised weights, refuse and cost."""

import numpy as np
import pytest

import gpudsl as gd
from gpudsl import nn
from gpudsl.testing.conformance.subject import value
from gpudsl.testing.conformance.test_attention import cache

Q, K, W = gd.zeros((2, 6, 3, 8)), gd.zeros((2, 2, 9, 8)), gd.zeros((4, 64), gd.float32)
CODES, SCALES = np.zeros((4, 2, 8), np.int8), np.ones((4, 2, 1), np.float32)


@pytest.mark.parametrize(
    ("build", "kind", "words"),
    [
        (lambda: nn.attention(Q, K, K, offset=2), gd.InvalidArgument, "without causal=True"),
        (lambda: nn.attention(Q, K, K, offset=gd.asarray(0)), gd.InvalidArgument, "causal=True"),
        (lambda: nn.attention(Q, K, K, causal=True, offset=1.5), gd.InvalidArgument, "offset"),
        (lambda: nn.attention(Q, K, K, causal=True, offset=None), gd.InvalidArgument, "offset"),
        (lambda: nn.attention(Q, K, K, causal=True, offset=W[0, 0]), gd.InvalidArgument, "float32"),
        (lambda: nn.attention(Q, K, K, causal=True, offset=[1, 2]), gd.InvalidShape, "offset"),
        (lambda: nn.attention(Q, K, K, causal=True, offset=[[[1]]]), gd.InvalidShape, "offset"),
        (lambda: nn.attention(Q[:, :5], K, K), gd.InvalidShape, "5 query heads .* multiple of 2"),
        (lambda: nn.attention(K, Q, Q), gd.InvalidShape, "2 query heads"),
        (lambda: nn.attention(Q, K, K, gd.zeros((2, 3, 9))), gd.InvalidShape, "mask"),
        (lambda: nn.quantize(W, 3), gd.InvalidArgument, "8 or 4, not 3"),
        (lambda: nn.quantize(W, group=48), gd.InvalidShape, "multiple of group=48"),
        (lambda: nn.quantize(W, group=0), gd.InvalidArgument, "even and positive"),
        (lambda: nn.quantize(W[0, 0]), gd.InvalidShape, "last axis"),
        (lambda: nn.quantize(CODES), gd.InvalidArgument, "floats, not int8"),
        (lambda: nn.Quantized(CODES.view(np.uint8), SCALES).T, gd.InvalidArgument, "no zeros"),
        (lambda: nn.Quantized(CODES, SCALES[..., 0])[0], gd.InvalidShape, r"and \(4, 2\)"),
    ],
)
def test_bad_input(build, kind, words):
    with pytest.raises(kind, match=words):
        build()


def test_empty_slots_do_not_reach_a_gradient():
    def loss(q, k, v, offset):
        return gd.sin(nn.attention(q, k, v, causal=True, offset=offset)).sum()

    q, k, v = cache(40, 100)
    gradients = gd.jit(gd.grad(loss, (0, 1, 2)), on="llvm")
    expected = value(gradients(q, k[:, :, :100], v[:, :, :100], 60))
    for got, exact in zip(value(gradients(q, k, v, np.int32(60))), expected, strict=True):
        np.testing.assert_allclose(got[:, :, :100], exact, atol=1e-5)
        assert not got[:, :, 100:].any()


@pytest.mark.parametrize("on", ["llvm", "cuda", "metal"])
@pytest.mark.parametrize("rows", [1, 5, 200])
def test_a_cache_is_not_copied_for_its_heads_or_its_mask(on, rows):
    q, k = gd.Spec((2, 8, rows, 64), gd.float16), gd.Spec((2, 2, 8192, 64), gd.float16)
    arch = {"llvm": "x86-64-v3", "cuda": "sm_90", "metal": "apple9"}[on]

    def f(q, k, v, offset):
        return nn.attention(q, k, v, causal=True, offset=offset)

    for offset in (np.int32(0), np.zeros((2, 1), np.int32)):
        plan = value(gd.explain(f, q, k, k, offset, on=on, arch=arch))
        assert sum("attention" in x.emitter for x in plan.kernels) == 1
        assert plan.peak_bytes < 2 * (4 << 20) + (2 << 20)


@pytest.mark.parametrize("rows", [1, 4, 64])
@pytest.mark.parametrize("bits", [8, 4])
def test_a_product_never_stores_quantised_weights_as_floats(bits, rows):
    w = value(gd.jit(nn.quantize, on="cpu")(np.ones((576, 576), np.float32), bits))
    assert w.nbytes == 576 * 576 * bits // 8 + 576 * 9 * (4 + (bits == 4))
    x = np.ones((rows, 576), np.float32)
    plan = value(gd.explain(lambda x, w: x @ w.T, x, w, on="llvm"))
    assert [kernel.emitter for kernel in plan.kernels] == ["matmul"]
    assert plan.peak_bytes == w.nbytes + 2 * x.nbytes
    assert (x[:, :576] @ w).shape == (rows, 576)


@pytest.mark.parametrize("bits", [8, 4])
def test_nor_do_two_products(bits):
    w = value(gd.jit(nn.quantize, on="cpu")(np.ones((1024, 1024), np.float32), bits))
    x = gd.Spec((2, 1024), gd.float32)
    plan = value(gd.explain(lambda x, w: gd.tanh(x @ w.T) @ w, x, w, on="llvm"))
    assert plan.peak_bytes < w.nbytes + 100_000
