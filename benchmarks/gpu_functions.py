"""The workloads that only GPUs run. `namespaces.py` gives what the Array API lacks."""

from typing import Any

TOP, BINS = 40, 256
LEVELS = 16  # Of a quantised weight. With more, a long sum would overflow float16.


def copy(xp: Any, x: Any) -> Any:
    """A copy that no compiler may leave out, since it changes -0."""
    return x + 0.0


def running_sum_rows(xp: Any, x: Any) -> Any:
    return xp.cumulative_sum(x, axis=1)


def top_k(xp: Any, logits: Any) -> Any:
    return xp.largest(logits, TOP)


def bincount(xp: Any, ids: Any) -> Any:
    return xp.bincount(ids, length=BINS)


def cache_update(xp: Any, cache: Any, entry: Any, position: Any) -> Any:
    """A peer may write in place, since doing so again changes nothing."""
    return xp.set_column(cache, position, entry)


def library_softmax(xp: Any, x: Any) -> Any:
    """The library's own function, where it has one."""
    return xp.softmax(x)


def library_attention(xp: Any, q: Any, k: Any, v: Any) -> Any:
    """The library's own function, where it has one."""
    return xp.attention(q, k, v)


def causal_attention(xp: Any, q: Any, k: Any, v: Any) -> Any:
    return xp.attention(q, k, v, causal=True)


def quantised_matmul(xp: Any, x: Any, weights: Any, scales: Any) -> Any:
    return x @ ((xp.astype(weights, x.dtype) - LEVELS // 2) * scales)


def _normalised(xp: Any, x: Any) -> Any:
    x = x / xp.sum(x, axis=0, keepdims=True)
    return x / xp.sum(x, axis=1, keepdims=True)


def sinkhorn_unrolled(xp: Any, scores: Any) -> Any:
    """A straight line of small kernels, whose time is that of launching them."""
    x = xp.exp(scores)
    for _ in range(16):
        x = _normalised(xp, x)
    return x


def sinkhorn_loop(xp: Any, scores: Any) -> Any:
    """Small kernels in a loop of known length."""
    return xp.fori_loop(0, 64, lambda _, x: _normalised(xp, x), xp.exp(scores))
