"""Lowering: rewrites a graph into the operations that fusion works on."""
