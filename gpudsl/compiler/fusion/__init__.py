"""Fusion: a graph becomes a few kernels, each a nest of loops around scalar expressions."""
