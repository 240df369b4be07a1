"""Float products that keep their exponents apart, so that no partial product leaves the range."""

from typing import TypeAlias

import numpy as np
from jax import Array, lax
from jax import numpy as jnp

from gpudsl.base.dtypes import I64
from gpudsl.interpreters.jax.bits import flushed, signed_bits

Scaled: TypeAlias = tuple[Array, Array]  # A mantissa, and the power of two that it is times.

_BLOCK = 64  # This many mantissas of a half or more have a product that is a normal float32.


def split(x: Array) -> Scaled:
    """A mantissa of size 1/2 to 1, and an exponent. Zero, inf and NaN stay as they are."""
    mantissa, exponent = jnp.frexp(flushed(x))
    return mantissa, exponent.astype(I64)


def multiply(a: Scaled, b: Scaled) -> Scaled:
    """The product, with its mantissa in range again."""
    mantissa, carry = split(a[0] * b[0])
    return mantissa, a[1] + b[1] + carry


def joined(x: Scaled) -> Array:
    """Undoes `split`. Each half of the exponent is that of a normal float, built from its bits."""
    (result, exponent), info = x, np.finfo(x[0].dtype)
    exponent = jnp.clip(exponent, 2 * info.minexp, -2 * info.minexp)
    for part in exponent >> 1, exponent - (exponent >> 1):
        bits = (part + (info.maxexp - 1) << info.nmant).astype(signed_bits(result).dtype)
        result = result * lax.bitcast_convert_type(bits, result.dtype)
    return result


def reduce(x: Array, axes: tuple[int, ...]) -> Array:
    """The product over `axes`, which are dropped."""
    kept = [size for axis, size in enumerate(x.shape) if axis not in axes]
    mantissa, exponent = split(jnp.moveaxis(x, axes, range(-len(axes), 0)).reshape(*kept, -1))
    total = exponent.sum(-1)
    while mantissa.shape[-1] > 1:
        mantissa, carry = split(_blocks(mantissa).prod(-1))
        total += carry.sum(-1)
    return joined((mantissa[..., 0], total))


def scan(x: Array, axis: int) -> Array:
    """The running product along `axis`."""
    mantissa, exponent = split(jnp.moveaxis(x, axis, -1))
    mantissa, carry = _scan_mantissas(mantissa)
    return jnp.moveaxis(joined((mantissa, exponent.cumsum(-1) + carry)), -1, axis)


def _scan_mantissas(x: Array) -> Scaled:
    """Along the last axis. Each block is scanned, and then multiplied by those before it."""
    mantissa, exponent = split(_blocks(x).cumprod(-1))
    if mantissa.shape[-2] > 1:
        earlier, carry = _scan_mantissas(mantissa[..., :-1, -1])
        carry += exponent[..., :-1, -1].cumsum(-1)
        first = [(0, 0)] * (x.ndim - 1) + [(1, 0)]
        starts = jnp.pad(earlier, first, constant_values=1)[..., None]
        mantissa, exponent = multiply(
            (mantissa, exponent), (starts, jnp.pad(carry, first)[..., None])
        )
    flat, length = (*x.shape[:-1], -1), x.shape[-1]
    return mantissa.reshape(flat)[..., :length], exponent.reshape(flat)[..., :length]


def _blocks(x: Array) -> Array:
    """The last axis cut into blocks, on a new last axis. Ones fill up the last block."""
    size = min(x.shape[-1], _BLOCK)
    padding = [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % size)]
    return jnp.pad(x, padding, constant_values=1).reshape(*x.shape[:-1], -1, size)
