"""The functions of a bundle."""


class Entry:
    """A function and its specs."""
