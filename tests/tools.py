"""What a test does when a tool that it needs is missing."""

import os

import pytest


def require(found, reason):
    """Gives `found`. Without it the test is skipped, or fails in CI, where every tool must be."""
    if not found:
        if os.environ.get("CI", "").lower() == "true":
            pytest.fail(reason, pytrace=False)
        pytest.skip(reason)
    return found
