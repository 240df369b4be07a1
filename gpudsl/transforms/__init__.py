"""`grad`, `vmap` and their kin: functions from graphs to graphs, applied while tracing."""
