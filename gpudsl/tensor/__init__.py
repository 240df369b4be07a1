"""`Tensor` and the array functions, all written in graph primitives."""

# Tensor's methods are the array functions, so this module must start loading before them.
from gpudsl.tensor import tensor as tensor
