"""The CPU schedule: gives a kernel's loops to threads and to vector lanes."""
