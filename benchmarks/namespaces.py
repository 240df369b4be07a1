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


def python_loop(start: int, stop: int, body: Callable[..., Any], state: Any) -> Any:
    for _ in range(start, stop):
        state = body(None, state)
    return state


def of_gpudsl() -> Any:
    import gpudsl as gd

    return _Extended(gd, add_at=_add_at, conv2d=gd.nn.conv2d, attention=gd.nn.attention)


def of_jax() -> Any:
    import jax

    def conv2d(images: Any, filters: Any) -> Any:
        return jax.lax.conv(images, filters, (1, 1), "VALID")

    def attention(*qkv: Any) -> Any:
        return jax.nn.dot_product_attention(*(x[:, :, None] for x in qkv))[:, :, 0]

    return _Extended(
        jax.numpy, add_at=_add_at, conv2d=conv2d, attention=attention, fori_loop=jax.lax.fori_loop
    )


def of_numpy(xp: ModuleType = np) -> Any:
    """NumPy, or cupy in its place."""

    def conv2d(images: Any, filters: Any) -> Any:
        windows = xp.lib.stride_tricks.sliding_window_view(images, filters.shape[2:], (2, 3))
        return xp.einsum("nchwij,ocij->nohw", windows, filters, optimize=True)

    def add_at(x: Any, ids: Any, values: Any) -> Any:
        xp.add.at(x := x.copy(), ids, values)
        return x

    attention = partial(workloads.attention, xp)
    return _Extended(xp, add_at=add_at, conv2d=conv2d, attention=attention, fori_loop=python_loop)


def of_torch(fori_loop: Callable[..., Any] = python_loop) -> Any:
    import torch

    def attention(q: Any, k: Any, v: Any) -> Any:
        """Its fused kernels need an axis of heads."""
        return torch.nn.functional.scaled_dot_product_attention(q[None], k[None], v[None])[0]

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
        attention=attention,
        fori_loop=fori_loop,
    )
