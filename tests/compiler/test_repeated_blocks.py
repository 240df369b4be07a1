"""A network's repeated blocks are lowered and fused once, and mean what they would in place."""

import sys
from functools import partial

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.compiler import pipeline
from gpudsl.compiler.lower import repeated_blocks
from gpudsl.compiler.lower.ops import BlockCall
from gpudsl.interpreters import LLVM
from gpudsl.testing.conformance.subject import value
from gpudsl.tracing.trace import trace

WIDTH, SLOTS = 32, 40


def floats(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32) / 5


def matrices(layers):
    return [[floats(3 * n + k, WIDTH, WIDTH) for k in range(3)] for n in range(layers)]


def decoder(x, weights, caches, position):
    updated, at = [], position + gd.arange(len(x))
    for number, ((a, b, c), cache) in enumerate(zip(weights, caches, strict=True)):
        with gd.scope(f"layer {number}"):
            y = gd.nn.rms_norm(x)
            cache = gd.dynamic_update_slice(cache, gd.nn.rope(y @ a.T, at), position)
            x = x + gd.nn.attention(y, cache, cache, causal=True, offset=position)
            x = x + gd.nn.silu(x @ b.T) @ c.T
            updated.append(cache)
    return x, updated


def arguments(layers, position=3, slots=SLOTS):
    caches = [floats(n, slots, WIDTH) for n in range(layers)]
    return floats(99, 9, WIDTH), matrices(layers), caches, np.int32(position)


@pytest.fixture
def fused(monkeypatch):
    """Each graph that fusion has been given."""
    graphs, fuse = [], pipeline.fuse
    monkeypatch.setattr(pipeline, "fuse", lambda *xs: graphs.append(xs[0]) or fuse(*xs))
    return graphs


def calls(graphs):
    return sum(isinstance(step.op, BlockCall) for graph in graphs for step in graph.steps)


def assert_agrees(f, *args, on=None):
    got, expected = (value(gd.jit(f, on=x)(*args)) for x in (on or LLVM(cache=False), "cpu"))
    for pair in zip(gd.tree.leaves(got), gd.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-4, atol=1e-4 * np.abs(pair[1]).max())


def test_more_layers_add_only_their_calls_and_operands(fused):
    sizes = []
    for layers in (4, 24):
        fused.clear()
        plan = value(gd.explain(decoder, *arguments(layers), on="llvm"))
        assert (calls(fused), len(fused)) == (2 * layers, 4)  # The first block reads an input.
        sizes.append(sum(len(graph.steps) for graph in fused))
    assert sizes[1] - sizes[0] == 20 * (4 + 2 + 3)  # Each layer's inputs, calls and results.
    assert sum("sin" in kernel.summary.split() for kernel in plan.kernels) == 1
    attentions = [x for x in plan.kernels if x.emitter == "attention"]
    assert [x.scope for x in attentions] == [f"layer {number}" for number in range(24)]


def test_the_plan_is_no_longer_and_no_larger_than_that_of_the_whole_graph(monkeypatch):
    plans = [value(gd.explain(decoder, *arguments(6), on="llvm"))]
    monkeypatch.setattr(pipeline, "outline_repeated_blocks", lambda graph, _: graph)
    plans.append(value(gd.explain(decoder, *arguments(6), on="llvm")))
    assert len(plans[0].kernels) <= len(plans[1].kernels)
    assert plans[0].peak_bytes <= 1.02 * plans[1].peak_bytes


@pytest.mark.parametrize("interpreter", ["llvm", "cuda-sim", "metal-sim"], indirect=True)
def test_a_decoder_agrees_and_fails_on_its_own_line(interpreter):
    assert_agrees(decoder, *arguments(3), on=interpreter)
    for position in (SLOTS - 8, -1, 2**31 - 1):
        got, expected = (
            gd.jit(decoder, on=x)(*arguments(3, position)).failure() for x in (interpreter, "cpu")
        )
        assert (type(got), str(got)) == (type(expected), str(expected))


def test_resident_caches_are_updated_in_place(fused):
    x, weights, caches, position = arguments(3, slots=4096)
    resident = value(gd.run(gd.upload({"caches": tuple(map(gd.asarray, caches))}), "llvm"))
    resident = value(gd.run(gd.compute([each + 0 for each in resident["caches"]]), "llvm"))
    plan = value(gd.explain(decoder, x, weights, resident, position, on="llvm"))
    assert calls(fused) == 6
    assert not any(kernel.copy for kernel in plan.kernels)
    program = gd.jit(decoder).program(x, weights, resident, position)
    got = value(gd.run(program.flat_map(lambda new: gd.download([new[1], resident])), "llvm"))
    expected = value(gd.jit(decoder, on="cpu")(x, weights, caches, position))[1]
    np.testing.assert_allclose(got[0], expected, atol=1e-5)
    np.testing.assert_array_equal(got[1], caches)


def test_quantised_weights_still_fuse(fused):
    def f(x, weights):
        for w in weights:
            x = x + gd.tanh(x @ w.T)
        return x

    quantize = gd.jit(partial(gd.nn.quantize, bits=4), on="cpu")
    weights = [value(quantize(floats(n, 512, 512))) for n in range(4)]
    plan = value(gd.explain(f, floats(0, 2, 512), weights, on="llvm"))
    assert calls(fused) == 4
    assert plan.peak_bytes < sum(w.nbytes for w in weights) + 20_000


def residual(block):
    def f(x, weights):
        extras = []
        for number, w in enumerate(weights):
            y, *more = block(x, *w, number)
            x, extras = x + y, extras + more
        return x, extras

    return f


def keys_for_later(x, weights):
    x, keys = residual(lambda x, a, b, c, n: (gd.tanh(k := x @ a * 2) @ b, k.T))(x, weights)
    return gd.pad(gd.stack(keys), 1), x[-1]


def tied(x, weights):
    w = gd.tanh(weights[0][0] + weights[0][0].T)
    return residual(lambda x, *_: (x @ w,))(x, weights)


def with_context(x, weights):
    context = gd.tanh(x @ weights[0][2])
    return residual(lambda x, a, b, *_: ((x @ a + context[0]) @ b,))(context, weights)


def looks_up(x, a, b, c, n):
    return (b[gd.argmax(x @ a, axis=-1)],)


NETWORKS = {  # With the number of calls, for four layers.
    "inner values that are results": (residual(lambda x, a, b, *_: ((y := x @ a) @ b, y)), 4),
    "inner values that are stacked": (keys_for_later, 4),
    "several results of one call": (residual(lambda x, a, *_: (x @ a, *gd.top_k(x @ a, 3))), 3),
    "a value from an earlier block": (with_context, 3),
    "a large value that all share": (tied, 0),
    "a constant of its own": (residual(lambda x, a, b, c, n: (x @ a / (n + 1),)), 0),
    "an index from the data": (residual(looks_up), 0),
    "a loop": (residual(lambda x, a, *_: (gd.fori_loop(0, 2, lambda _, y: y / 2, x @ a),)), 0),
    "a gradient": (
        gd.grad(lambda *xs: residual(lambda x, a, b, *_: (gd.tanh(x @ a) @ b,))(*xs)[0].sum(), 1),
        0,
    ),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_which_blocks_are_outlined(fused, name):
    f, count = NETWORKS[name]
    assert_agrees(f, floats(99, 9, WIDTH), matrices(4))
    assert calls(fused) == count


def test_no_large_value_is_stored_to_leave_or_enter_a_block():
    def pairs(x, a, *_):
        differences = (x @ a)[:, None] - x
        return gd.tanh(differences).mean(1), (differences**2).sum()

    x = gd.Spec((1024, WIDTH), gd.float32)
    assert value(gd.explain(residual(pairs), x, matrices(6), on="llvm")).peak_bytes < 4 << 20

    def from_outer(u, weights):
        return residual(lambda x, w, _: (gd.tanh(x @ w)[:, None],))(u[:, None] * u, weights)[
            0
        ].sum()

    u = gd.Spec(4096, gd.float32)
    assert value(gd.explain(from_outer, u, [[u]] * 6, on="llvm")).peak_bytes < 1.1 * (64 << 20)


def test_a_chain_beside_the_blocks_is_not_copied_into_each(monkeypatch):
    def f(x, w, t):
        for _ in range(400):
            t = t + 0.125
            x = x + gd.tanh(x @ w + t)
        return x

    visits, is_copied = [], repeated_blocks._Stages._is_copied
    monkeypatch.setattr(
        repeated_blocks._Stages, "_is_copied", lambda *xs: visits.append(0) or is_copied(*xs)
    )
    graph = trace(f, (floats(0, 9, WIDTH), floats(0, WIDTH, WIDTH), np.float32(0)))[0].frozen.graph
    assert repeated_blocks.outline_repeated_blocks(graph, None) is graph
    assert len(visits) <= 16 * len(graph.steps)


MOVES = [
    lambda x, y, w, i: y @ w,
    lambda x, y, w, i: (w @ y.T).T,
    lambda x, y, w, i: gd.nn.layer_norm(y),
    lambda x, y, w, i: y * gd.tanh(x),
    lambda x, y, w, i: y + w[i],
    lambda x, y, w, i: y + gd.sin(gd.arange(WIDTH, dtype=gd.float32) * i.astype(gd.float32)),
    lambda x, y, w, i: gd.dynamic_update_slice(y, x[:2], i),
    lambda x, y, w, i: y + gd.dynamic_update_slice(w, y[:2], i).mean(0),
    lambda x, y, w, i: gd.roll(y, 1, axis=1),
    lambda x, y, w, i: gd.cumsum(y, axis=0) / 4,
    lambda x, y, w, i: gd.sort(y),
    lambda x, y, w, i: gd.nn.attention(y, w, w, causal=True, offset=i),
    lambda x, y, w, i: y - w.sum(0) / 4,
]


def random_network(seed):
    random = np.random.default_rng(seed)
    moves = random.permutation([0, *random.integers(len(MOVES), size=3)])
    kept, is_post_norm, backwards = random.integers(6), *(random.random(2) < 0.4)

    def f(x, weights, i):
        extras = []
        for w in weights:
            y = x
            for number, move in enumerate(moves):
                y = MOVES[move](x, y, w[number % 3], i)
                extras += [y[1:], y * 2][seed % 2 :] * int(number == kept)
            x = gd.nn.layer_norm(x + y) if is_post_norm else x + y
        return [*extras, x][:: -1 if backwards else 1]

    return f


def test_random_networks_agree(fused):
    for seed in range(10):
        assert_agrees(random_network(seed), floats(99, 9, WIDTH), matrices(4), np.int64(seed % 7))
    assert calls(fused) >= 20


def test_a_new_length_prints_no_kernel_again(monkeypatch):
    on, printed = LLVM(threads=1), []
    f, (_, *rest) = gd.jit(decoder, on=on), arguments(3)
    value(f(floats(0, 11, WIDTH), *rest))
    generator = sys.modules["gpudsl.interpreters.llvm.generator"]
    monkeypatch.setattr(generator, "print_routine", lambda *xs: printed.append(xs))
    assert value(f(floats(0, 13, WIDTH), *rest))[0].shape == (13, WIDTH)
    assert not printed
