"""Brings host data into a JAX function."""

from typing import Any

import numpy as np
from jax import Array
from jax import numpy as jnp

from gpudsl.base.dtypes import BOOL, U8
from gpudsl.runtime.residents import on_host


def host_copy(data: Any) -> Any:
    """A copy, since JAX reads it later."""
    array = np.array(data)
    return array.view(U8) != 0 if array.dtype == BOOL else array


def captured(source: Any) -> Array:
    """A host array or a resident tensor that a traced function has captured, as a constant."""
    return jnp.asarray(host_copy(on_host(source, copy=False)))
