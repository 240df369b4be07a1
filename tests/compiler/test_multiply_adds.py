"""Under `fast_math`, all uses of a value agree, and so `nn` keeps its promises."""

import numpy as np
import pytest

import gpudsl as gd
from gpudsl import nn
from gpudsl.interpreters import CUDA, LLVM

f = np.float32
everywhere = pytest.mark.parametrize(
    "on", [LLVM(fast_math=True), CUDA(simulate=True, fast_math=True)], ids=["llvm", "cuda-sim"]
)


@everywhere
@pytest.mark.parametrize("length", [3, 50])
def test_large_equal_scores(on, length):
    def layers(x, t):
        by_hand = gd.exp(x * (t + 1) - x.max(1, keepdims=True) * (t + 1)) / length
        weights = nn.softmax(x * t), nn.softmax((x * (t + 2) + 7).T, 0).T, by_hand
        logs = nn.log_softmax(x * (t + 3))
        attended = nn.attention(x[:, :1] * 0, x.T[:, :1], x.T * 0 + 1 / length, x * (t + 4))
        return [*weights, gd.exp(logs), attended], nn.logsumexp(x * (t + 5), 1), x * (t + 5)

    x = np.repeat(f([[-1e9], [3e9], [1.1e30]]), length, 1)
    shares, total, scores = gd.jit(layers, on=on)(x, 1 / 0.03).unwrap()
    for found in shares:
        np.testing.assert_allclose(found, 1 / length, rtol=1e-5)
    assert (total == scores[:, 0]).all()


@everywhere
def test_layer_norm_of_constant_and_shifted_rows(on):
    x = np.repeat(f([[7.7], [1e9], [3.3e12], [1.7e25], [3e38], [1e12]]), 50, 1)
    x[-1, ::2] += 2**20
    expected = np.zeros(x.shape)
    expected[-1] = np.tile([1, -1], 25)
    found = gd.jit(lambda x, t: nn.layer_norm(x * t), on=on)(x, 0.7).unwrap()
    np.testing.assert_allclose(found, expected, atol=1e-5)


@everywhere
def test_a_product_is_contracted_into_all_of_its_uses_or_none(on):
    def forms(a, b):
        return a * a - a * a, b * b - b, b * b

    a, b = f([1 + 2**-12]), f([1 + 2**-13])
    found = gd.jit(forms, on=on)(a, b).unwrap()
    assert np.array_equal(found, forms(a, b))
