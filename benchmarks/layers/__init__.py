"""Layers of real models, and operations of data work, beside NumPy, torch and `jax.jit`."""
