"""Gradients of whole models, beside `jax.jit` and torch."""
