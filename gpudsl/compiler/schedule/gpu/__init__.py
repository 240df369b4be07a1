"""The GPU schedule: maps a kernel's loops to blocks, warps and threads."""
