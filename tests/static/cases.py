"""What type checkers must accept, and, on the lines marked `# rejected`, what they must not."""

from typing import Any, NewType, assert_never, assert_type

import numpy as np
from numpy.typing import NDArray

import gpudsl as gd
from gpudsl import Tensor, Tensor0, Tensor1, Tensor2, Tensor3
from gpudsl import float32 as f32
from gpudsl import float64 as f64
from gpudsl import int32 as i32

Batch = NewType("Batch", int)
Time = NewType("Time", int)
In = NewType("In", int)
Out = NewType("Out", int)


def softmax(x: Tensor2[f32]) -> Tensor2[f32]:
    e = gd.exp(x - gd.max(x, axis=-1, keepdims=True))
    return e / gd.sum(e, axis=-1, keepdims=True)


def layers(x: Tensor3[f32], w: Tensor3[f32]) -> None:
    softmax(gd.nn.conv1d(x, w, padding=[(2, 0)])[0])
    gd.nn.resize(gd.nn.conv_transpose2d(x, w[None], stride=(2, 1)), (8, 8), mode="linear")
    gd.nn.conv_transpose2d(x, w[None], output_padding=0.5)  # rejected
    gd.nn.resize(x, scale_factor=1.5, mode="cubic")  # rejected


def ranks_and_dtypes(v: Tensor1[f32], m: Tensor2[f32], d: Tensor2[f64], t: Tensor3[f32]) -> None:
    softmax(m)
    softmax(d.astype(f32))
    softmax(t.sum(axis=0))
    softmax(gd.mean(t, 1))
    softmax(v[:, None])
    softmax(v.reshape(2, -1))
    softmax(v - m.max(axis=1, keepdims=True))
    softmax(v[:, None] * v)
    softmax(v * v[:, None])
    softmax(v + m)
    softmax(t[None][0].sum(axis=0))
    softmax(t[0].T)
    softmax(t[0].mT)
    softmax(t @ m[0])
    softmax(t[0] @ m)
    softmax(gd.where(v > 0, v, t[0]))
    softmax(np.ones((2, 2), f32) @ m)
    softmax(t.astype("float32").max(1))
    softmax(gd.where(m > 0, v, 0.0))
    softmax(v)  # rejected
    softmax(t)  # rejected
    softmax(d)  # rejected
    softmax(d * 2.0)  # rejected
    softmax(m.sum(axis=0))  # rejected
    softmax(m.astype(f64))  # rejected
    softmax(m > 0)  # rejected
    softmax(m.astype(i32))  # rejected
    softmax(gd.exp(d))  # rejected
    softmax(gd.exp(v))  # rejected
    softmax(gd.argmin(t, axis=0))  # rejected
    whole: Tensor0[f32] = m.sum()
    softmax(whole)  # rejected


def named_axes(
    x: Tensor[f32, Batch, In],
    w: Tensor[f32, In, Out],
    b: Tensor[f32, Out],
    u: Tensor[f32, In],
    s: Tensor[f32, Batch, Time, In],
    wide: Tensor[f64, In, Out],
) -> None:
    assert_type(x @ w, Tensor[f32, Batch, Out])
    assert_type(gd.matmul(x, w) + b, Tensor[f32, Batch, Out])
    assert_type(b * (x @ w), Tensor[f32, Batch, Out])
    assert_type(x @ u, Tensor[f32, Batch])
    assert_type(u @ w, Tensor[f32, Out])
    assert_type(s @ w, Tensor[f32, Batch, Time, Out])
    assert_type(s @ s.mT, Tensor[f32, Batch, Time, Time])
    assert_type(w.T @ x.T, Tensor[f32, Out, Batch])
    softmax((x @ s.mT)[0])
    assert_type(x.at[0].set(1), Tensor[f32, Batch, In])
    assert_type(x @ wide, Tensor[Any, Batch, Out])
    w @ x  # rejected
    gd.matmul(w, x)  # rejected
    x @ b  # rejected
    x @ w.T  # rejected
    wide @ x  # rejected
    s @ s  # rejected


def elementwise(
    x: Tensor[f32, Batch, In],
    d: Tensor[f64, Batch, In],
    n: Tensor[i32, Batch, In],
    w: Tensor[f32, In, Out],
    h: Tensor[gd.bfloat16, In],
    one: Tensor0[f32],
) -> None:
    assert_type(x * x - 1, Tensor[f32, Batch, In])
    assert_type(2.0 / x**2, Tensor[f32, Batch, In])
    assert_type(one * x + one, Tensor[f32, Batch, In])
    assert_type(gd.clip(gd.tanh(-x), 0.0, None), Tensor[f32, Batch, In])
    assert_type(gd.where(x > 0, x, 0.0), Tensor[f32, Batch, In])
    assert_type((x < d) & (n == 3), Tensor[gd.bool, Batch, In])
    assert_type(n // 2 + n, Tensor[i32, Batch, In])
    assert_type(h * 0.5, Tensor[gd.bfloat16, In])
    assert_type(x + d, Tensor[Any, Batch, In])
    assert_type(n * 0.5, Tensor[Any, Batch, In])
    assert_type(n / n, Tensor[Any, Batch, In])
    assert_type(gd.sqrt(n), Tensor[Any, Batch, In])
    assert_type(x * np.float64(2), Tensor[Any, Batch, In])
    assert_type(x.clip(np.float64(0), 1), Tensor[Any, Batch, In])
    softmax(gd.where(d > 0, d, np.float32(0)).sum(axis=np.array([], int), dtype=f32))
    softmax(x + w)
    softmax(x + np.ones(3, f32))
    softmax(x + h)


@gd.do
def classify(features: NDArray[f32], weights: NDArray[f32]) -> gd.Do[NDArray[f32]]:
    x = yield from gd.upload(features)
    w = yield from gd.upload(weights)
    d = yield from gd.upload(weights, dtype=f64)
    softmax(d)  # rejected
    name = yield from gd.active_backend()
    assert_type(name, str)
    scores, labels = yield from gd.download((x, x.argmax(axis=1)))
    assert_type(scores, NDArray[f32])
    assert_type(labels, NDArray[np.int64])
    assert_type((yield from gd.download({"x": x})), Any)
    return (yield from gd.download(softmax(x @ w)))


@gd.do
def wrong_result() -> gd.Do[str]:
    return (yield from gd.pure(1))  # rejected


def programs(features: NDArray[f32], p: gd.GPU[int]) -> None:
    assert_type(classify(features, features), gd.GPU[NDArray[f32]])
    assert_type(p.map(str).ensure(p).on(["llvm", "cpu"]), gd.GPU[str])
    assert_type(p.bind(lambda n: gd.pure(n > 0)), gd.GPU[bool])
    assert_type(p.recover(lambda e: gd.pure(e.code), only=gd.Other), gd.GPU[int])
    assert_type(p.recover(gd.fail), gd.GPU[int])
    assert_type(gd.sequence([p, p]), gd.GPU[list[int]])
    assert_type(gd.defer(lambda: p), gd.GPU[int])
    assert_type(gd.with_session("cpu", lambda _: p), gd.GPU[int])
    classify(features)  # rejected
    p.flat_map(str)  # rejected
    p.recover(lambda e: gd.pure(e.code))  # rejected
    gd.run(1)  # rejected


def results(p: gd.GPU[int]) -> None:
    match gd.run(p):
        case gd.GPUSuccess(value):
            assert_type(value, int)
        case gd.GPUFailed(error):
            assert_type(error, gd.GPUError)
        case other:
            assert_never(other)
    match gd.run(p):
        case gd.GPUSuccess(_):
            pass
        case unhandled:
            assert_never(unhandled)  # rejected


def jitted(features: NDArray[f32], m: Tensor2[f32], v: Tensor1[f32]) -> None:
    fast = gd.jit(softmax, on="llvm")
    fast(features).unwrap().anything()
    fast.fn(m)
    fast.fn(v)  # rejected


def creation(x: Tensor[f32, Batch, In], v: Tensor1[f32], kind: str, shape: list[int]) -> None:
    assert_type(gd.zeros_like(x), Tensor[f32, Batch, In])
    assert_type(gd.full_like(x, 1, dtype=i32), Tensor[i32, Batch, In])
    assert_type(gd.ones_like(x, x.dtype, device=x.device), Tensor[f32, Batch, In])
    assert_type(gd.astype(x, f64, copy=False), Tensor[f64, Batch, In])
    assert_type(gd.arange(0, 1, 0.1, dtype=f32), Tensor1[f32])
    assert_type(gd.linspace(0, gd.pi, 9, dtype=f32), Tensor1[f32])
    assert_type(gd.zeros(3), Tensor1[f64])
    softmax(gd.zeros(x.shape, f32))
    softmax(gd.ones(shape, dtype=kind))
    softmax(gd.full((2, 3), v.max()))
    softmax(gd.eye(3, dtype=f32))
    softmax(gd.linspace(v, v + 1, 5))
    softmax(gd.meshgrid(v, v)[0])
    softmax(gd.meshgrid(v, gd.arange(3))[0])
    softmax(gd.asarray([v, v], copy=True))
    softmax(gd.zeros_like(v))  # rejected
    softmax(gd.zeros((2, 3)))  # rejected
    softmax(gd.eye(3))  # rejected
    softmax(gd.arange(3, dtype=f32))  # rejected
    gd.zeros(3, device="cuda")  # rejected
    gd.complex256(1)  # rejected


def rearranging(x: Tensor[f32, Batch, In], v: Tensor1[f32], d: Tensor2[f64]) -> None:
    assert_type(gd.tril(gd.roll(gd.flip(x, 0), 1)), Tensor[f32, Batch, In])
    assert_type(x.flatten(), Tensor1[f32])
    softmax(gd.stack([v, v], axis=1))
    softmax(gd.concat((x, v[None])))
    softmax(gd.concat([x, d.astype(f32), np.ones((1, 3), f32)]))
    softmax(gd.pad(x, ((1, 1), (0, 0)), "edge"))
    softmax(gd.sliding_window_view(v, 3))
    softmax(gd.tile(v, (2, 1)).repeat([1, 2], axis=0).swapaxes(0, 1))
    softmax(gd.split(x, 2)[0].take([0], axis=0))
    softmax(gd.broadcast_arrays(v, x)[0])
    softmax(gd.unstack(x[None])[0])
    gd.concat([x, d]).sum()
    softmax(gd.flip(v))  # rejected
    softmax(gd.pad(d, 1))  # rejected
    softmax(x.ravel())  # rejected
    gd.pad(x, 1, "mirror")  # rejected


def analysing(
    x: Tensor[f32, Batch, In], u: Tensor[f32, In], b: Tensor[f32, Out], n: Tensor2[i32]
) -> None:
    assert_type(gd.sort(x, descending=True), Tensor[f32, Batch, In])
    assert_type(x.argsort(0), Tensor[np.int64, Batch, In])
    assert_type(gd.searchsorted(u, x), Tensor[np.int64, Batch, In])
    assert_type(x.cumsum(1).round(2), Tensor[f32, Batch, In])
    assert_type(gd.outer(u, b), Tensor[f32, In, Out])
    assert_type(x.std(ddof=1), Tensor0[f32])
    assert_type(x.prod(), Tensor0[f32])
    assert_type((x > 0).all(), Tensor0[gd.bool])
    assert_type(gd.finfo(x).eps, float)
    values, indices = gd.top_k(x, 2)
    softmax(values)
    softmax(x - x.var(1, keepdims=True))
    softmax(gd.diff(x, prepend=x[:, :1]))
    softmax(n.cumsum(0, dtype=f32))
    softmax(n.var(0, f32, keepdims=True))
    softmax(gd.cumulative_sum(x, axis=1, include_initial=True))
    softmax(gd.einsum("bi,o->bo", x, b))
    softmax(gd.tensordot(u, b, axes=0))
    softmax(gd.vecdot(x[:, None], x))
    gd.einsum("ij,ij", x, n).sum()
    softmax(indices)  # rejected
    softmax(gd.sort(u))  # rejected
    softmax(x.any(0))  # rejected
    softmax(gd.outer(u, b).var())  # rejected


def loops_and_slices(x: Tensor[f32, Time, In], u: Tensor[f32, In], d: Tensor2[f64]) -> None:
    def cell(state: Tensor[f32, In], row: Tensor[f32, In]) -> tuple[Tensor[f32, In], Tensor1[f32]]:
        return state, row

    def total(state: Tensor[f32, In], _: None) -> tuple[Tensor[f32, In], Tensor0[f32]]:
        return state, state.sum()

    def keep(_: object, state: Tensor[f32, In]) -> Tensor[f32, In]:
        return state

    last, rows = gd.scan_loop(cell, u, x, reverse=True)
    assert_type(last, Tensor[f32, In])
    softmax(rows)
    gd.scan_loop(lambda carry, x: (carry, None), {"a": 0}, {"x": x})[0]["a"].sum()
    assert_type(gd.fori_loop(9, 0, keep, u, step=-2), Tensor[f32, In])
    assert_type(gd.dynamic_update_slice(x, u[None], u.argmax()), Tensor[f32, Time, In])
    softmax(gd.dynamic_slice(x, u.argmax(), 2, axis=1))
    softmax(gd.dynamic_slice(np.ones((3, 3), f32), 1, 2))
    softmax(gd.scan_loop(total, u, length=3)[1])  # rejected
    softmax(gd.dynamic_slice(d, 0, 2))  # rejected
    softmax(gd.dynamic_update_slice(u, u, 0))  # rejected
    gd.scan_loop(keep, u, x)  # rejected
    gd.fori_loop(0, 9, keep, u, step=u.argmax())  # rejected
    gd.dynamic_slice(x, 0.5, 2)  # rejected


@gd.jit
def doubled(x: Any) -> Any:
    return 2 * x


@gd.do
def result_steps(data: NDArray[f32]) -> gd.Do[Any]:
    return (yield from doubled(data))


@gd.do
def result_steps_assigned(data: NDArray[f32]) -> gd.Do[int]:
    y = yield from doubled(data)
    return len(y)


async def pipelines(number: gd.GPU[int], text: gd.GPU[str], data: NDArray[f32]) -> None:
    def step(n: int) -> gd.GPU[tuple[str, int] | None]:
        return gd.pure((str(n), n + 1) if n < 3 else None)

    def add(total: int, word: str) -> int:
        return total + len(word)

    assert_type(gd.parallel([number, number], limit=2), gd.GPU[list[int]])
    assert_type(number.timeout(1).retry(2, only=gd.TimedOut, delay=0.1), gd.GPU[int])
    assert_type(gd.bracket(number, lambda _: text, gd.pure), gd.GPU[str])
    assert_type(await gd.run_async(text), gd.GPUResult[str])
    assert_type(number.lash(lambda _: text), gd.GPU[int | str])
    assert_type(number.apply(gd.pure(hex)), gd.GPU[str])
    assert_type(gd.GPU.from_result(gd.run(text)), gd.GPU[str])
    words = gd.Stream.unfold(0, step)
    assert_type(words, gd.Stream[str])
    assert_type(gd.Stream.of(lambda: range(3)).through(lambda _: text), gd.Stream[str])
    assert_type(words.map(len).batch(2).prefetch(1).collect(), gd.GPU[list[list[int]]])
    assert_type(words.recover(lambda _: gd.Stream.of([1])), gd.Stream[str | int])
    assert_type(words.fold(add, 0), gd.GPU[int])
    assert_type(words.fold(lambda total, _: number, 0), gd.GPU[int])
    assert_type(next(gd.iterate(words.take(1))), gd.GPUResult[str])
    assert_type(gd.upload({"w": data}), gd.GPU[dict[str, Tensor[f32, *tuple[Any, ...]]]])
    gd.upload([{"w": data}]).map(lambda tree: tree[0]["w"])
    gd.run(words)  # rejected
    gd.iterate(text)  # rejected
    words.through(len)  # rejected
    words.map(hex)  # rejected
    words.map(len).fold(add, 0)  # rejected
    gd.parallel([1])  # rejected
    gd.bracket(text, step, gd.pure)  # rejected
    number.retry(1, only=ValueError)  # rejected
    number.timeout("1")  # rejected


def derivatives(w: Tensor2[f32], v: Tensor1[f32]) -> None:
    def loss(w: Tensor2[f32], v: Tensor1[f32]) -> Tensor0[f32]:
        return (w @ v).sum()

    assert_type(gd.grad(loss)(w, v), Tensor2[f32])
    assert_type(gd.value_and_grad(loss)(w, v), tuple[Tensor0[f32], Tensor2[f32]])
    assert_type(gd.jvp(softmax, (w,), (w,))[1], Tensor2[f32])
    assert_type(gd.checkpoint(softmax)(gd.stop_gradient(w)), Tensor2[f32])
    softmax(gd.vmap(gd.grad(loss, 1), (None, 0))(w, w))
    softmax(gd.hessian(loss, 1)(w, v))
    gd.grad(loss)(v, v)  # rejected
    gd.grad(loss, 1)(w)  # rejected
    gd.grad(loss, "w")  # rejected


def decoder_layers(x: Tensor[f32, Time, In], key: gd.random.Key, ids: Tensor1[i32]) -> None:
    assert_type(gd.nn.rope(gd.nn.rms_norm(x, x[0]), ids, base=1e5), Tensor[f32, Time, In])
    assert_type(gd.nn.silu(gd.nn.softplus(gd.rsqrt(x))), Tensor[f32, Time, In])
    assert_type(gd.nn.cross_entropy(x, ids), Tensor[f32, *tuple[Any, ...]])
    assert_type(gd.random.categorical(key, x), Tensor[np.int64, *tuple[Any, ...]])
    assert_type(gd.random.permutation(key, x), Tensor[f32, *tuple[Any, ...]])
    assert_type(gd.nn.quantize(x, 4, group=32), gd.nn.Quantized)
    gd.nn.attention(x, x @ gd.nn.quantize(x).T, gd.nn.quantize(x)[ids], causal=True, offset=ids[0])
    gd.nn.quantize(x, bits="4")  # rejected
    gd.nn.rope(x, base=x)  # rejected
    gd.nn.one_hot(ids, 2.5)  # rejected
    gd.random.choice(key, [1, 2])  # rejected


def numerics(x: Tensor[f32, Time, In], w: Tensor[np.int8, In, Out]) -> None:
    assert_type(gd.matmul(x.astype(np.int8), w, dtype=i32), Tensor[i32, Time, Out])
    assert_type(x.view(i32), Tensor[i32, *tuple[Any, ...]])
    assert_type(gd.nan_to_num(gd.gradient(x, 0.5, axis=0)), Tensor[f32, Time, In])
    assert_type(gd.isclose(x, 1.0), Tensor[np.bool_, Time, In])
    assert_type(gd.median(x), Tensor0[f32])
    assert_type(gd.interp(x, [0, 1], [2, 3]), Tensor[f64, Time, In])
    assert_type(gd.histogram(x)[0], Tensor1[np.int64])
    softmax(gd.vstack([x.diagonal(), gd.quantile(x, 0.5, 0)]))
    softmax(gd.cov(x, dtype=f32))
    softmax(gd.cov(x))  # rejected
    gd.quantile(x, 0.5, method="cubic")  # rejected
    gd.histogram(x, "auto")  # rejected
    gd.trace(x, out=x)  # rejected


def serving(path: str) -> None:
    rows = gd.Spec((gd.Dim("rows", range(1, 9)), 4), f32)
    entries = gd.Entry(softmax, rows), gd.Entry(softmax, rows, name="again")
    assert_type(gd.build(*entries, target="llvm").unwrap(), gd.Bundle)
    model = gd.load(path).unwrap()
    assert_type(model["softmax"], gd.Loaded)
    assert_type(model["softmax"].dims["rows"], tuple[int, ...])
    assert_type(list(model), list[str])
    gd.Dim("rows", 8)  # rejected
    gd.Entry(rows)  # rejected
    model[0]  # rejected
