"""The process of each library that differentiates the losses."""

from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

import gpudsl as gd
from benchmarks.comparison import first_call
from benchmarks.contenders import serve_requests
from benchmarks.gradients.cases import CASES, Case, Library


def _rnn(xp: Any, scan: Any, u: Any, w: Any, b: Any, xs: Any) -> Any:
    """The inputs are projected before the loop, as torch's own layer does."""

    def step(h: Any, x: Any) -> tuple[Any, Any]:
        h = xp.tanh(x + h @ w)
        return h, h

    return scan(step, xp.zeros((xs.shape[1], w.shape[0]), dtype=xp.float32), xs @ u + b)[1]


def _cross_entropy(xp: Any, nn: Any, logits: Any, labels: Any) -> Any:
    return -xp.take_along_axis(nn.log_softmax(logits), labels[:, None], axis=1).mean()


def _heads_first(attention: Any, *heads: Any) -> Any:
    return attention(*(x.swapaxes(1, 2) for x in heads)).swapaxes(1, 2)


def _transformed(case: Case, library: Library, grad: Any, vmap: Any) -> Callable[..., Any]:
    count, data = len(case.make_parameters()), len(case.make_data())
    gradient = grad(partial(case.loss, library), tuple(range(count)))
    return vmap(gradient, (None,) * count + (0,) * data) if case.per_example else gradient


def _arrays(case: Case) -> list[np.ndarray]:
    return [*case.make_parameters(), *case.make_data()]


GPUDSL = Library(
    gd,
    gd.nn.relu,
    partial(_cross_entropy, gd, gd.nn),
    partial(gd.nn.conv2d, padding=1),
    lambda x: gd.nn.max_pool2d(x, 2),
    gd.nn.layer_norm,
    partial(_heads_first, gd.nn.attention),
    partial(_rnn, gd, gd.scan_loop),
)


def our_gradient(case: Case) -> Callable[..., Any]:
    return _transformed(case, GPUDSL, gd.grad, gd.vmap)


def _gpudsl(case: Case) -> Callable[[], Any]:
    """NumPy arrays in and out."""
    jitted, arrays = gd.jit(our_gradient(case), on="llvm"), _arrays(case)
    return lambda: jitted(*arrays).unwrap()


def _jax(case: Case) -> Callable[[], Any]:
    """Inputs and results stay JAX arrays, so no conversion is timed."""
    import jax
    from jax import lax
    from jax import numpy as jnp

    def max_pool(x: Any) -> Any:  # On a CPU this is faster to differentiate than `reduce_window`.
        return x.reshape(*x.shape[:2], x.shape[2] // 2, 2, x.shape[3] // 2, 2).max((3, 5))

    library = Library(
        jnp,
        jax.nn.relu,
        partial(_cross_entropy, jnp, jax.nn),
        lambda x, w, b: lax.conv(x, w, (1, 1), "SAME") + b[:, None, None],
        max_pool,
        jax.nn.standardize,
        jax.nn.dot_product_attention,
        partial(_rnn, jnp, lax.scan),
    )
    jitted, arrays = (
        jax.jit(_transformed(case, library, jax.grad, jax.vmap)),
        jax.device_put(_arrays(case)),
    )
    return lambda: jax.block_until_ready(jitted(*arrays))


def _torch(case: Case) -> Callable[[], Any]:
    """Eager autograd with torch's fused layers, and `torch.func` for per-example gradients."""
    import torch
    from torch.nn import functional

    def rnn(u: Any, w: Any, b: Any, xs: Any) -> Any:
        first, parameters = xs.new_zeros(1, xs.shape[1], len(b)), [u.T, w.T, b, torch.zeros_like(b)]
        return torch.rnn_tanh(xs, first, parameters, True, 1, 0.0, True, False, False)[0]

    library = Library(
        torch,
        torch.relu,
        functional.cross_entropy,
        partial(functional.conv2d, padding=1),
        lambda x: functional.max_pool2d(x, 2),
        lambda x: functional.layer_norm(x, x.shape[-1:]),
        partial(_heads_first, functional.scaled_dot_product_attention),
        rnn,
    )
    parameters, data = (
        list(map(torch.tensor, x)) for x in (case.make_parameters(), case.make_data())
    )
    if case.per_example:
        return partial(
            _transformed(case, library, torch.func.grad, torch.func.vmap), *parameters, *data
        )
    parameters = [x.requires_grad_() for x in parameters]
    return lambda: torch.autograd.grad(case.loss(library, *parameters, *data), parameters)


LIBRARIES = {"llvm": _gpudsl, "jax.jit": _jax, "torch": _torch}


def serve(library: str, pipe: Connection) -> None:
    answer = partial(first_call, as_numpy=lambda gradients: list(map(np.asarray, gradients)))
    serve_requests(lambda name: LIBRARIES[library](CASES[name]), pipe, answer)
