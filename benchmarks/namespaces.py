"""Adapts each library to `xp`, the array namespace that the workloads take."""

from collections.abc import Callable
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from benchmarks import workloads


class _Extended:
    """A module with some functions added."""

    def __init__(self, module: ModuleType, **functions: Callable[..., Any]) -> None:
        self._module = module
        vars(self).update(functions)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _add_at(x: Any, ids: Any, values: Any) -> Any:
    return x.at[ids].add(values)


def _set_column(x: Any, index: Any, column: Any) -> Any:
    return x.at[:, index].set(column)


def python_loop(start: int, stop: int, body: Callable[..., Any], state: Any) -> Any:
    for _ in range(start, stop):
        state = body(None, state)
    return state


def of_gpudsl() -> Any:
    import gpudsl as gd

    return _Extended(
        gd,
        add_at=_add_at,
        set_column=_set_column,
        largest=lambda x, k: gd.top_k(x, k).values,
        conv2d=gd.nn.conv2d,
        softmax=gd.nn.softmax,
        attention=gd.nn.attention,
    )


def of_jax() -> Any:
    import jax

    def conv2d(images: Any, filters: Any) -> Any:
        return jax.lax.conv(images, filters, (1, 1), "VALID")

    def attention(*qkv: Any, causal: bool = False) -> Any:
        one_head = (x[:, :, None] for x in qkv)
        return jax.nn.dot_product_attention(*one_head, is_causal=causal)[:, :, 0]

    return _Extended(
        jax.numpy,
        add_at=_add_at,
        set_column=_set_column,
        largest=lambda x, k: jax.lax.top_k(x, k)[0],
        conv2d=conv2d,
        softmax=jax.nn.softmax,
        attention=attention,
        fori_loop=jax.lax.fori_loop,
    )


def of_numpy(xp: ModuleType = np) -> Any:
    """NumPy, or cupy in its place."""

    def conv2d(images: Any, filters: Any) -> Any:
        windows = xp.lib.stride_tricks.sliding_window_view(images, filters.shape[2:], (2, 3))
        return xp.einsum("nchwij,ocij->nohw", windows, filters, optimize=True)

    def add_at(x: Any, ids: Any, values: Any) -> Any:
        xp.add.at(x := x.copy(), ids, values)
        return x

    def set_column(x: Any, index: Any, column: Any) -> Any:
        x[:, index] = column  # In place, as its users would.
        return x

    def attention(q: Any, k: Any, v: Any, causal: bool = False) -> Any:
        scores = (q @ k.mT) * q.shape[-1] ** -0.5
        if causal:
            scores = xp.where(xp.tri(*scores.shape[-2:], dtype=bool), scores, -np.inf)
        return workloads.softmax(xp, scores) @ v

    return _Extended(
        xp,
        add_at=add_at,
        set_column=set_column,
        largest=lambda x, k: xp.sort(xp.partition(x, -k)[-k:])[::-1],
        bincount=lambda x, length: xp.bincount(x, minlength=length),
        astype=lambda x, dtype: x.astype(dtype),
        conv2d=conv2d,
        softmax=partial(workloads.softmax, xp),
        attention=attention,
        fori_loop=python_loop,
    )


def of_torch(fori_loop: Callable[..., Any] = python_loop) -> Any:
    import torch

    def attention(q: Any, k: Any, v: Any, causal: bool = False) -> Any:
        """Its fused kernels need an axis of heads."""
        fused = torch.nn.functional.scaled_dot_product_attention
        return fused(q[None], k[None], v[None], is_causal=causal)[0]

    def set_column(x: Any, index: Any, column: Any) -> Any:
        """In place. Indexing by a scalar tensor would make the host wait for it."""
        return x.index_copy_(1, index.long()[None], column[:, None])

    same = ("exp", "tanh", "sqrt", "clip", "sin", "cos", "atan2", "conv2d")
    return SimpleNamespace(
        **{name: getattr(torch, name) for name in same},
        sum=lambda x, axis=None, keepdims=False: x.sum(axis, keepdims),
        mean=lambda x, axis, keepdims: x.mean(axis, keepdims),
        max=lambda x, axis, keepdims: x.amax(axis, keepdims),
        argmin=lambda x, axis: x.argmin(axis),
        cumulative_sum=lambda x, axis: x.cumsum(axis),
        sort=lambda x: x.sort().values,
        add_at=lambda x, ids, values: x.index_add(0, ids, values),
        set_column=set_column,
        largest=lambda x, k: x.topk(k).values,
        bincount=lambda x, length: x.bincount(minlength=length),
        astype=lambda x, dtype: x.to(dtype),
        softmax=lambda x: x.softmax(-1),
        attention=attention,
        fori_loop=fori_loop,
    )
