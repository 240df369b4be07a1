"""Small models, each with its float32 arguments, for the tests of `grad` and `vmap`."""

import math

import numpy as np

import gpudsl as gd
from gpudsl import nn

LABELS = np.array([0, 2, 1, 1, 0, 2, 2, 1, 0])
TOKENS = np.array([[3, 0, 3, 7], [-1, 3, 5, 0], [2, 2, 2, 2]])


def normal(*shapes):
    """An array of each shape."""
    random = np.random.default_rng(math.prod(shapes[0]))
    return [np.asarray(random.standard_normal(shape), np.float32) for shape in shapes]


def cross_entropy(scores):
    rows = np.arange(len(scores))
    return -nn.log_softmax(scores)[rows, LABELS[rows]].mean()


def perceptron(x, w, bias, gain, out):
    return cross_entropy(nn.layer_norm(nn.gelu(x @ w / 4 + bias), gain) @ out / 4)


def convolutional(x, first, bias, depthwise, strided, transposed):
    x = nn.max_pool2d(nn.relu(nn.conv2d(x, first / 4, bias, padding=1)), 2)
    x = nn.conv2d(nn.conv2d(x, depthwise, padding=(0, 1), groups=6), strided / 8, stride=(1, 2))
    return cross_entropy(nn.conv_transpose2d(gd.tanh(x), transposed, stride=2).mean((2, 3)))


def attention(q, k, v):
    """Its 2 * 263 * 257 scores are too many for reverse mode to keep."""
    return gd.sin(nn.attention(q, k, v, causal=True)).sum()


def recurrent(xs, w, start):
    def step(h, x):
        h = gd.tanh(h @ w / 4 + x)
        return h, (h * x).sum()

    last, ys = gd.scan_loop(step, start, xs)
    return (last * last).sum() + gd.sin(ys).sum()


def loops(x, rate):
    """More passes than there are checkpoints, then loops whose bounds and branches vary."""

    def decay(carry):
        return carry[0] + 1, carry[1] + gd.sin(carry[1] * rate) / 64

    def branch(i, a):
        return gd.cond(a[i] > 0, lambda: a.at[i].multiply(rate[i]), lambda: gd.cos(a))

    _, x = gd.while_loop(lambda carry: carry[0] < 45, decay, (0, x))
    return (gd.fori_loop(0, x.argmax() % 2 + 3, branch, x) ** 2).sum()


def indexing(table, updates):
    rows, found = TOKENS[1], table[TOKENS]
    changed = [getattr(table.at[TOKENS[0]], how)(updates) for how in ("set", "add", "multiply")]
    parts = found * found[::-1], *changed, table.at[rows].max(updates), gd.cumsum(table, axis=0)
    parts += gd.sort(table, axis=0) * table, gd.pad(table, 2, mode="reflect")
    return sum(gd.sin(part).sum() for part in parts)


@gd.kernel
def square_root(a):
    x = a
    while abs(x * x - a) > 1e-6 * a:
        x = (x + a / x) / 2
    return x


@gd.kernel
def potential(i, x):
    total = 0.0
    for j in range(len(x)):
        if j != i:
            total += 1 / (1 + (x[i] - x[j]) ** 2)
    return total


@gd.kernel
def interpolated(at, table):
    place = min(max(at + 3, 0.0), len(table) - 1.5)
    low = int(place)
    return table[low] + (place - low) * (table[low + 1] - table[low])


def kernels(x, table):
    parts = gd.map(square_root, 1 + x * x), gd.map(potential, gd.arange(len(x)), x)
    return gd.sin(gd.stack([*parts, gd.map(interpolated, x, table)])).sum()


def checkpointed(x, ws):
    block = gd.checkpoint(lambda x, w: gd.tanh(gd.sin(x @ w / 4) @ w.T / 4))
    return gd.scan_loop(lambda x, w: (block(x, w), None), block(x, ws[0]), ws)[0].sum()


def customised(x, w):
    def backward(primals, output, cotangent):
        inner = cotangent * (1 - output * output)
        return inner @ primals[1].T, primals[0].T @ inner

    layer = gd.custom_vjp(lambda x, w: gd.tanh(x @ w), backward)
    return gd.fori_loop(0, 2, lambda _, a: layer(a, w / 4), x).sum()


MODELS = {
    f.__name__: (f, normal(*shapes))
    for f, shapes in {
        perceptron: [(9, 17), (17, 33), (33,), (33,), (33, 3)],
        convolutional: [(2, 3, 8, 9), (6, 3, 3, 3), (6,), (6, 1, 2, 3), (5, 6, 2, 2), (5, 3, 3, 2)],
        attention: [(2, 263, 8), (2, 257, 8), (1, 257, 6)],
        recurrent: [(7, 3, 9), (9, 9), (3, 9)],
        loops: [(5,), (5,)],
        indexing: [(8, 5), (4, 5)],
        kernels: [(6,), (8,)],
        checkpointed: [(6, 9), (3, 9, 9)],
        customised: [(6, 9), (9, 9)],
    }.items()
}


def gradient(f, args):
    """The function that gives the gradient of `f` by each argument."""
    return gd.grad(f, range(len(args)))


def assert_near(got, exact, name="", dtype=np.float32):
    """Each array is within float32's noise of the largest element of its float64 counterpart."""
    for number, (a, b) in enumerate(zip(got, exact, strict=True)):
        assert (a.dtype, a.shape) == (dtype, b.shape), (name, number)
        noise = 128 * np.finfo(np.float32).eps * abs(b).max(initial=0)
        np.testing.assert_allclose(a, b, 0, noise, equal_nan=False, err_msg=f"{name} {number}")
