"""Waits and interrupts for tests, which hold however slowly the machine runs each thread."""

import contextlib
import gc
import os
import signal
import sys
import threading
import time
import traceback

import pytest

PATIENCE_SECONDS = 120  # Only a test that is about to fail waits this long.
_HEAD_START_SECONDS = 0.1  # To get from Python into native code. No outcome depends on it.


def until(holds, pause=0.01):
    """Waits for `holds()` to be true, and gives what it gave."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (found := holds()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(pause)
    return found


@contextlib.contextmanager
def threads_joined():
    """At its end, waits for the threads that the block started, but not for daemons."""
    before = set(threading.enumerate())
    yield
    for thread in set(threading.enumerate()) - before:
        if not thread.daemon:
            thread.join(PATIENCE_SECONDS)


def _is_running(code):
    stacks = map(traceback.walk_stack, sys._current_frames().values())
    return any(frame.f_code is code for stack in stacks for frame, _ in stack)


@contextlib.contextmanager
def stopped_by_ctrl_c(during=None):
    """Sends SIGINT to a block that would never end, and expects its `KeyboardInterrupt`.

    The signal waits until some thread is in the function `during`, and cannot outlive the block.
    """
    begun, ended = threading.Event(), threading.Event()

    def interrupt():
        begun.wait()
        try:
            until(lambda: during is None or ended.is_set() or _is_running(during.__code__))
        finally:
            if not ended.wait(_HEAD_START_SECONDS):
                os.kill(os.getpid(), signal.SIGINT)

    thread = threading.Thread(target=interrupt, daemon=True)
    with contextlib.ExitStack() as stack:
        handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # It may be ignored.
        stack.callback(signal.signal, signal.SIGINT, handler)
        if gc.isenabled():
            gc.disable()  # Python drops what is raised in the collector's callbacks.
            stack.callback(gc.enable)
        thread.start()
        stack.callback(thread.join)
        stack.callback(ended.set)
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012
            begun.set()
            yield
