"""XLA's own convolution, for the `convolution` composite and for its derivatives."""

from functools import partial

import jax
from jax import Array, lax

from gpudsl.graph.graph import Shape
from gpudsl.interpreters.jax.meshes import left_to_xla, varying_as
from gpudsl.transforms.ops.convolutions import Convolution, Geometry, Role


def convolve(op: Convolution, a: Array, b: Array) -> Array:
    """The product `op` with ordinary multiplication, which JAX can differentiate."""
    # JAX cannot work out the sharding of a convolution's transpose. Images keep their batch's.
    sharding = jax.typeof(b if op.role == Role.IMAGES else a).sharding
    batch = sharding.spec[:1] if op.role != Role.FILTERS else ()
    sharding = sharding.update(spec=jax.P(*batch))  # type: ignore[no-untyped-call]
    result: Array = left_to_xla(partial(_product, op), sharding, a, b)
    return result


def _product(op: Convolution, a: Array, b: Array) -> Array:
    if op.role == Role.RESULTS:
        return _correlate(op.geometry, op.shape, a, b)
    a, b = varying_as((), (a, b))
    correlate = partial(_correlate, op.geometry, b.shape)
    linear = partial(correlate, a) if op.role == Role.FILTERS else partial(correlate, filters=a)
    (result,) = jax.linear_transpose(linear, lax.full_like(a, 0, shape=op.shape))(b)
    return result  # type: ignore[no-any-return]


def _correlate(geometry: Geometry, shape: Shape, images: Array, filters: Array) -> Array:
    """`(N, G, C, *spatial)` with `(G, O, C, *window)`, to a `shape` of `(N, G, O, *out)`."""
    axes = geometry.axes(images.shape, filters.shape, shape)
    found = lax.conv_general_dilated(
        lax.collapse(images, 1, 3),
        lax.collapse(filters, 0, 2),
        geometry.strides,
        [(axis.before, axis.after) for axis in axes],
        rhs_dilation=geometry.dilations,
        feature_group_count=len(filters),
        precision=lax.Precision.HIGHEST,
    )
    return lax.slice(found.reshape(*shape[:3], *found.shape[2:]), (0,) * len(shape), shape)
