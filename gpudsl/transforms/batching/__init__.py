"""Automatic batching, for `vmap`. A batched value has its lanes along a new first axis."""
