"""`python -m benchmarks.gpu_check`: tests and times a GPU from a plain checkout, offline.

Each stage is a module with a function `run(stage)`. It declares its rows, and runs them in worker
processes. The main process never opens the device.
"""
