"""Transformations and analyses of the IRs that the compiler and the `jax` interpreter share."""
