"""What the GPU interpreters share: the C-family printer, the launcher and the driver protocol."""
