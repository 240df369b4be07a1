"""`GPU` programs and what runs them: the run loop, transfers and `jit`."""
