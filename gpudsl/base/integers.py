"""Rounding of sizes."""


def ceil_div(a: int, b: int) -> int:
    """`a / b`, rounded up."""
    return (a + b - 1) // b


def next_power_of_two(least: int) -> int:
    """The smallest power of two that is at least `least`."""
    return 1 << max(0, least - 1).bit_length()
