"""The chain rule's sums of products, in which an exact zero wins over infinity and NaN.

The plain product is computed first. Only if it has a NaN are the terms that are not finite counted,
by the same product of indicators, and the finite ones summed without them.
"""

import math
from collections.abc import Sequence

from jax import Array, lax
from jax import numpy as jnp

from gpudsl.interpreters.jax.derivatives import Rule, differentiated_as
from gpudsl.interpreters.jax.meshes import varying_as
from gpudsl.interpreters.jax.reductions import matmul
from gpudsl.transforms.ops.contractions import Contraction


def contract(op: Contraction, a: Array, b: Array) -> Array:
    """The product `op` with ordinary multiplication, which JAX can differentiate."""
    sizes = dict(zip(op.left + op.right, a.shape + b.shape, strict=True))
    batch = [[label] for label in op.result if label in op.left and label in op.right]
    rows = [label for label in op.result if label not in op.right]
    columns = [label for label in op.result if label not in op.left]
    inner = [label for label in op.left if label not in op.result]

    def grouped(x: Array, labels: Sequence[int], *groups: Sequence[int]) -> Array:
        moved = x.transpose([labels.index(label) for group in groups for label in group])
        return moved.reshape([math.prod(sizes[label] for label in group) for group in groups])

    left, right = (
        grouped(a, op.left, *batch, rows, inner),
        grouped(b, op.right, *batch, inner, columns),
    )
    return matmul(left, right).reshape([sizes[label] for label in op.result])


def with_zeros_winning(product: Rule, a: Array, b: Array) -> Array:
    """`product(a, b)`, a sum of products, without the terms that have a factor of 0."""

    @differentiated_as(product)
    def rescued(a: Array, b: Array) -> Array:
        plain = product(a, b)
        operands = varying_as((), (plain, a, b))
        result: Array = lax.cond(
            jnp.isnan(plain).any(),
            lambda plain, a, b: jnp.where(jnp.isnan(plain), _by_counting(product, a, b), plain),
            lambda plain, a, b: plain,
            *operands,
        )
        return result

    return rescued(a, b)


def _by_counting(product: Rule, a: Array, b: Array) -> Array:
    def parts(x: Array, order: Sequence[int]) -> Array:
        sign, is_finite = jnp.where(jnp.isnan(x), 0, jnp.sign(x)), jnp.isfinite(x)
        found = jnp.where(is_finite, x, 0), jnp.isinf(x) * sign, sign, ~is_finite, x != 0
        return jnp.stack([found[k] for k in order], dtype=x.dtype)

    pairs = parts(a, (0, 1, 2, 3, 4)), parts(b, (0, 2, 1, 4, 3))
    finite, *counts = lax.map(lambda pair: product(*pair), pairs)
    # The infinite terms by their signs, and all those that are not finite.
    net, total = jnp.round(counts[0] + counts[1]), jnp.round(counts[2] + counts[3])
    result: Array = finite + jnp.where(
        total == 0, 0, jnp.where(abs(net) == total, net * math.inf, math.nan)
    )
    return result
