"""The two IRs, tensor graphs and scalar programs, with their validators and `rewrite`."""
