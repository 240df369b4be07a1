"""Names for the work that is built inside a `with` block."""


def scope(name: str) -> None:
    """Labels work."""
