"""`GPU` programs and what runs them: sessions, the run loop, `jit` and the interpreter protocol."""
