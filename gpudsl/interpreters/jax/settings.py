"""The JAX configuration that graphs are traced under."""

from collections.abc import Iterator
from contextlib import contextmanager

import jax


@contextmanager
def tracing_settings() -> Iterator[None]:
    """Sets it for this thread and this block. A rule that JAX calls later must set it again."""
    with (
        jax.enable_x64(True),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        yield
