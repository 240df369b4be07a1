"""The operations that only tracing knows: those that derivatives are made of, and their markers."""
