"""Weights quantised to 8 or 4 bits, in groups."""


class Quantized:
    """A quantised matrix."""


def quantize() -> None:
    """Quantises a matrix."""
