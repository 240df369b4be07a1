"""Failures as values, since XLA code cannot trap, and the errors that they become."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax import numpy as jnp

from gpudsl.base.dtypes import DType
from gpudsl.base.errors import GPUError
from gpudsl.graph.freeze import Frozen
from gpudsl.runtime.failures import Blame


class Fault(NamedTuple):
    """The first check that failed, or -1, and the value that failed it."""

    check: Any
    value: Any


class Check(NamedTuple):
    """A step that can fail. `path` leads to it through the bodies of loops, branches and calls."""

    path: tuple[int, ...]
    dtype: DType
    error: Callable[[int], GPUError]
    reason: int = 0  # Tells apart the checks of one step.


def failure(checks: Sequence[Check], fault: Fault) -> GPUError | None:
    """The error that a concrete `fault` stands for, if any."""
    if (found := int(fault.check)) < 0:
        return None
    path, dtype, describe, _ = checks[found]
    return describe(int(np.asarray(fault.value).astype(dtype))).at_step(*path)


def halved(fault: Fault) -> Fault:
    """`fault` with its value as two int32, since a caller may have no 64-bit types."""
    return Fault(fault.check, lax.bitcast_convert_type(fault.value, np.int32))


def report(checks: Sequence[Check], work: Frozen, fault: Fault) -> None:
    """Raises the error of a `halved` fault. If it is being traced, a callback does so later."""
    raise_it = partial(_raise, checks, work)
    if isinstance(fault.check, jax.core.Tracer):
        fault = _first_in_batch(fault)
        lax.cond(fault.check < 0, lambda _: None, partial(jax.debug.callback, raise_it), fault)
    else:
        raise_it(fault)


def _raise(checks: Sequence[Check], work: Frozen, fault: Fault) -> None:
    whole = np.array(fault.value).view(np.int64)[0]
    if error := failure(checks, Fault(fault.check, whole)):
        with Blame(work):
            raise error


@jax.custom_batching.custom_vmap
def _first_in_batch(fault: Fault) -> Fault:
    """Without this, `vmap` would call back once for each row, whether it failed or not."""
    return fault


@_first_in_batch.def_vmap
def _(size: int, is_batched: list[Fault], fault: Fault) -> tuple[Fault, Fault]:
    check, value = (
        x if batched else jnp.broadcast_to(x, (size, *x.shape))
        for x, batched in zip(fault, is_batched[0], strict=True)
    )
    failed = check >= 0
    is_first = failed & (jnp.cumsum(failed, dtype=np.int32) == 1)
    found = (check + 1) * is_first, value * is_first[:, None]
    first = Fault(found[0].sum(dtype=np.int32) - 1, found[1].sum(0, np.int32))
    return _first_in_batch(first), Fault(False, False)
