"""The simulator's exceptions. The stand-ins turn them into the errors of the real libraries."""


class Fault(Exception):
    """A launch did what a GPU refuses or leaves undefined. It has changed no buffer."""


class BuildError(Exception):
    """The text does not compile, or uses what the simulator does not know."""
