"""The CPU schedule: maps a kernel's loops to threads and vector lanes."""
