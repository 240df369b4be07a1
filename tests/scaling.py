"""Checks growth by counting calls, which unlike a clock gives the same answer on any machine."""

import sys


def calls_made(action, *events):
    count = 0

    def note(frame, event, argument):
        nonlocal count
        count += event in (events or ("call", "c_call"))

    sys.setprofile(note)
    try:
        action()
    finally:
        sys.setprofile(None)
    return count


def assert_linear(action, size):
    """Ten times the size may make at most twelve times the calls."""
    action(size // 2)  # Imports and first-use caches are no part of the growth.
    assert calls_made(lambda: action(10 * size)) <= 12 * calls_made(lambda: action(size))
