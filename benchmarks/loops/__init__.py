"""Scientific kernels with state, as pure loops for gpudsl and JAX and as plain loops for Numba."""
