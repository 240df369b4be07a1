"""Keeps the types of arrays as JAX demands them on a mesh of devices."""

from collections.abc import Callable, Sequence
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


def left_to_xla(f: Callable[..., Any], shardings: Any, *args: Any) -> Any:
    """`f(*args)`, partitioned by XLA even over explicit axes. The results get `shardings`."""
    mesh = explicit_mesh(args)
    if mesh is None:
        return f(*args)
    specs = jax.tree.map(lambda sharding: sharding.spec, shardings)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(f, out_sharding=specs)(*args)


def explicit_mesh(tree: Any) -> Any:
    """The mesh of the arrays in `tree` if it has explicit axes, and else None."""
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(tree) if isinstance(x, Array))
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def with_fallback(f: Callable[..., Any], shardings: Any, *args: Any) -> Any:
    """`f(*args)`, which is `left_to_xla` if JAX's rules for explicit axes cannot follow it."""
    try:
        return f(*args)
    except Exception:
        if explicit_mesh(args) is None:
            raise
    return left_to_xla(f, shardings, *args)
