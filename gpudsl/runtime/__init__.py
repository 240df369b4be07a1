"""The interpreter protocol, the registry of interpreters, sessions and resident buffers."""
