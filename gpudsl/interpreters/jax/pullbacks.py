"""A JAX primitive for a linear map of tangents that is given by its transpose.

`jax.custom_vjp` has no forward mode. Here reverse mode calls the given function as it is, even if
that is not linear, and forward mode transposes it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import jax
from jax import Array
from jax import numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from gpudsl.interpreters.jax.derivatives import pushed_forward
from gpudsl.interpreters.jax.meshes import sharded_as, varying_as, with_fallback
from gpudsl.interpreters.jax.settings import tracing_settings

# From the residuals and the cotangents of the results, to a cotangent for each tangent.
PullBack: TypeAlias = Callable[[list[Array], list[Array]], list[Array]]


class _Map(NamedTuple):
    """The primitive's parameter. Its operands are `residuals` arrays, and then the tangents.

    Attributes:
        results: For each result, the number of the residual whose type it has.
    """

    pull_back: PullBack
    residuals: int
    results: tuple[int, ...]


def transpose_of(
    pull_back: PullBack,
    residuals: Sequence[Array],
    tangents: Sequence[Array],
    results: Sequence[int],
) -> list[Array]:
    """The transpose of `pull_back` at `tangents`. It gives tangents of the residuals `results`."""
    operands = varying_as((), [*residuals, *tangents])
    return list(_PRIMITIVE.bind(*operands, linear=_Map(pull_back, len(residuals), tuple(results))))


def _pulled_back(
    linear: _Map, residuals: Sequence[Array], kinds: Sequence[Any], cotangents: Sequence[Array]
) -> list[Array]:
    shardings = [kind.sharding for kind in kinds]
    found = with_fallback(linear.pull_back, shardings, list(residuals), list(cotangents))
    return list(map(sharded_as, varying_as(residuals, found), kinds))


def _evaluate(*operands: Array, linear: _Map) -> list[Array]:
    residuals, tangents = operands[: linear.residuals], list(operands[linear.residuals :])
    with tracing_settings():
        pull_back = partial(_pulled_back, linear, residuals, list(map(jax.typeof, tangents)))
        _, transposed = jax.vjp(pull_back, [jnp.zeros_like(residuals[k]) for k in linear.results])
        return list(transposed(tangents)[0])


def _jvp(operands: Sequence[Array], tangents: Sequence[Any], *, linear: _Map) -> Any:
    given = [None if type(t) is ad.Zero else t for t in tangents]
    results = _PRIMITIVE.bind(*operands, linear=linear)
    return results, pushed_forward(partial(_evaluate, linear=linear), operands, given)


def _transpose(cotangents: Sequence[Any], *operands: Any, linear: _Map) -> list[Array | None]:
    residuals, tangents = operands[: linear.residuals], operands[linear.residuals :]
    kinds = [t.aval if type(t) is ad.UndefinedPrimal else jax.typeof(t) for t in tangents]
    with tracing_settings():
        found = _pulled_back(linear, residuals, kinds, list(map(ad.instantiate_zeros, cotangents)))
    pairs = zip(tangents, found, strict=True)
    return [
        *[None] * len(residuals),
        *(x if type(t) is ad.UndefinedPrimal else None for t, x in pairs),
    ]


def _batch(operands: Sequence[Array], axes: Sequence[int | None], *, linear: _Map) -> Any:
    size = next(x.shape[k] for x, k in zip(operands, axes, strict=True) if k is not None)
    moved, in_axes = list(operands), list(axes)
    for k in (*linear.results, *range(linear.residuals, len(operands))):
        moved[k], in_axes[k] = batching.bdim_at_front(operands[k], axes[k], size), 0  # type: ignore[no-untyped-call]
    mapped = jax.vmap(linear.pull_back, (in_axes[: linear.residuals], 0))
    results = _PRIMITIVE.bind(*moved, linear=linear._replace(pull_back=mapped))
    return results, [0] * len(results)


def _primitive() -> Any:
    primitive: Any = Primitive("transposed_pullback")
    primitive.multiple_results = True
    primitive.def_impl(_evaluate)
    primitive.def_abstract_eval(lambda *kinds, linear: [kinds[k] for k in linear.results])
    mlir.register_lowering(primitive, mlir.lower_fun(_evaluate, multiple_results=True))
    ad.primitive_jvps[primitive] = _jvp
    ad.primitive_transposes[primitive] = _transpose
    batching.primitive_batchers[primitive] = _batch
    return primitive


_PRIMITIVE = _primitive()
