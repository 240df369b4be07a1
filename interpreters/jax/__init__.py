"""`jax`: the graph as written, handed to XLA."""
