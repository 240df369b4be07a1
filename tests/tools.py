"""What a test does when a tool that it needs is missing."""

import os
import subprocess
import sys
import textwrap

import pytest


def require(found, reason):
    """Gives `found`. Without it the test is skipped, or fails in CI, where every tool must be."""
    if not found:
        if os.environ.get("CI", "").lower() == "true":
            pytest.fail(reason, pytrace=False)
        pytest.skip(reason)
    return found


def in_new_process(script, **environment):
    prelude = "import os, signal, threading, numpy as np, gpudsl as gd\n"
    prelude += "from gpudsl.interpreters import LLVM\n"
    command = [sys.executable, "-c", prelude + textwrap.dedent(script)]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=300, env=os.environ | environment
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
