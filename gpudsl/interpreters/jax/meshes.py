"""Makes the types of arrays agree on a mesh of devices, where JAX demands that they do."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import Array, lax


def varying_as(xs: Sequence[Array], tree: Any) -> Any:
    """Under `shard_map`, `tree` with each leaf varying over the mesh axes of all, and of `xs`."""

    def axes(x: Array) -> frozenset[Any]:
        return frozenset(jax.typeof(x).manual_axis_type.varying)

    wanted = frozenset().union(*map(axes, [*xs, *jax.tree.leaves(tree)]))
    if not wanted:
        return tree
    return jax.tree.map(lambda x: lax.pcast(x, tuple(wanted - axes(x)), to="varying"), tree)


def sharded_as(x: Array, kind: Any) -> Array:
    """`x` with the sharding of the JAX type `kind`, over a mesh with explicit axes."""
    if jax.typeof(x).sharding.spec == kind.sharding.spec or not kind.sharding.mesh.explicit_axes:
        return x
    return jax.sharding.reshard(x, kind.sharding)  # type: ignore[no-any-return, no-untyped-call]
