"""Automatic differentiation. Reverse mode is forward mode, and then a transpose.

Tangents and cotangents of half floats are kept in float32.
"""
