"""Named lengths."""


class Dim:
    """A length in a `Spec` that is any of a list."""
