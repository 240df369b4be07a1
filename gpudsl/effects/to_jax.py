"""`to_jax`: a function of tensors as a function of JAX arrays."""

from collections.abc import Callable
from typing import Any

from gpudsl.base.errors import InvalidArgument
from gpudsl.runtime.registry import lookup
from gpudsl.tracing.trace import traceable


def to_jax(f: Callable[..., Any], *, check: bool = True) -> Callable[..., Any]:
    """A JAX function over pytrees, fit for `jax.jit`, `jax.grad`, `jax.vmap` and sharding.

    `f` is a pure function of tensors, and is traced once for each signature, as by `jit`. The
    result returns JAX arrays and raises its errors, as any JAX function does. JAX differentiates it
    by the rules of `grad`, and obeys `stop_gradient`, `checkpoint` and `custom_vjp` within it.

    Args:
        f: The function, or what `jit` made of it.
        check: Whether an index out of range fails, and an integer result that does not fit 32
            bits outside JAX's x64 mode. With False, a gather takes the nearer end, an update is
            dropped, the integer wraps, and the compiled code never calls back into Python.

    Raises:
        DeviceUnavailable: If JAX is not installed.
    """
    if not callable(f):
        raise InvalidArgument(f"to_jax takes a function of tensors, not a {type(f).__name__}")
    interpreter: Any = lookup("jax")
    function: Callable[..., Any] = interpreter.function(traceable(f), check=bool(check))
    return function
