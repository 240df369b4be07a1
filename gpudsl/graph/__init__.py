"""The symbolic graph: what tensors build and what interpreters read."""
