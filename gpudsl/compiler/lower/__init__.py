"""Lowering: graph-to-graph passes that turn primitives into the operations that fusion knows."""
