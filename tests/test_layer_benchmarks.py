"""The parts of the layer benchmarks and of the chart that need no peer. No test asserts a time."""

import numpy as np
import pytest

import gpudsl as gd
from benchmarks import chart, numerics, ratios
from benchmarks.layers import cases


@pytest.mark.parametrize(
    ("compress", "expand", "levels"),
    [(cases.to_int8, cases.from_int8, 127), (cases.to_int4, cases.from_int4, 7)],
)
def test_quantised_weights_come_back_within_half_a_level(compress, expand, levels):
    (weights,) = cases.normal((5, 128))()
    got = gd.jit(lambda *parts: expand(gd, *parts), on="llvm")(*compress(weights)).unwrap()
    assert got.dtype == np.float32
    assert abs(got - weights).max() <= abs(weights).max() / levels / 2


def test_speeds_from_several_runs_make_one_chart(tmp_path):
    path = tmp_path / "new" / "ratios.json"
    ratios.record(path, ratios.LAYERS, {"won": 9.0, "lost": 0.01})
    ratios.record(path, ratios.MODELS, {"level": 1.0})
    ratios.record(path, ratios.LAYERS, {"won": 100.0})
    ratios.record(path, ratios.KERNELS, {})
    assert ratios.read(path) == {"layers": {"won": 100.0, "lost": 0.01}, "models": {"level": 1.0}}
    chart.draw(ratios.read(path), tmp_path / "chart.svg")
    text = (tmp_path / "chart.svg").read_text()
    for words in "won", "100", "lost", "0.01", "level", "mean 1.00, worst 0.01":
        assert f"<!-- {words} -->" in text


def test_the_spectrogram_and_the_eigenproblem_mean_the_same_in_each_library():
    signal, window = numerics.normal(float, 2048), np.hanning(1024)
    matrices = numerics.positive_definite(float, 5, 3)
    for f, xs in [(numerics.spectrogram, (signal, window)), (numerics.eigenproblem, (matrices,))]:
        got = gd.jit(lambda *xs, f=f: f(gd, *xs), on="cpu")(*xs).unwrap()
        np.testing.assert_allclose(got, f(np, *xs), 1e-9, strict=True)
