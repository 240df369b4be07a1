"""Scans, sorts and scatters as parallel algorithms, written in simpler primitives."""
