"""Public names."""

from gpudsl.effects.to_jax import to_jax

__all__ = ["to_jax"]
