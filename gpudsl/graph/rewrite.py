"""Replays a graph through rules."""
