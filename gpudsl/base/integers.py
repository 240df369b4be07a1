"""Rounding of sizes."""


def ceil_div(a: int, b: int) -> int:
    """`a / b`, rounded up."""
    return (a + b - 1) // b


def next_power_of_two(least: int) -> int:
    """The smallest power of two that is at least `least`."""
    return 1 << max(0, least - 1).bit_length()


def previous_power_of_two(most: int) -> int:
    """The largest power of two that is at most `most`, or 1 if there is none."""
    return 1 << max(1, most).bit_length() - 1
