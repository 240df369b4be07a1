"""Finds the line of the user's code that asked for something."""

import sys
from types import FrameType, TracebackType


def _is_ours(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] == "gpudsl"  # type: ignore[no-any-return]


def caller() -> str | None:
    """`file:line` of the innermost running frame outside this package."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and _is_ours(frame):
        frame = frame.f_back
    return None if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"


def raiser(traceback: TracebackType | None) -> str | None:
    """`file:line` of the innermost frame of a traceback outside this package."""
    where = None
    while traceback is not None:
        if not _is_ours(traceback.tb_frame):
            where = f"{traceback.tb_frame.f_code.co_filename}:{traceback.tb_lineno}"
        traceback = traceback.tb_next
    return where
