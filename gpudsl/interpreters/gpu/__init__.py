"""What the GPU interpreters share: the printer, the launch plan and the driver protocol."""
