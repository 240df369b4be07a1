"""Turns pure Python functions of tensors into graphs, control flow included. Nothing here runs."""
