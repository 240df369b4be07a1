"""`Tensor` and the array functions, all written in graph primitives."""
