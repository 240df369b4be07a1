"""The GPU schedule: gives a kernel's loops to blocks, warps and threads."""
