"""The Python calls that gpudsl makes for a repeated call on resident tensors."""

import sys
from pathlib import Path

import numpy as np
import pytest

import gpudsl as gd

PACKAGE = str(Path(gd.__file__).parent)
SIMULATED = ("simulator", "stand_in")  # These stand for the vendor's libraries.


def calls_in(action):
    files = []
    sys.setprofile(lambda frame, event, _: event == "call" and files.append(frame.f_code))
    try:
        action()
    finally:
        sys.setprofile(None)
    own = (x for x in files if x.co_filename.startswith(PACKAGE))
    return [x.co_name for x in own if not any(name in x.co_filename for name in SIMULATED)]


@pytest.mark.parametrize("target", ["of run", "of jit", "both", "a session", "the environment"])
@pytest.mark.parametrize("size", [8, 1 << 16])
def test_a_warm_call_makes_at_most_80(target, size, monkeypatch):
    on = gd.run(gd.open_session("cuda-sim")).unwrap() if target == "a session" else "cuda-sim"
    x = gd.run(gd.upload(np.ones(size, np.float32)), on).unwrap()
    add = gd.jit(lambda x: x + x, on=on if target in ("of jit", "both") else None)
    if target in ("of jit", "the environment"):
        monkeypatch.setenv("GPUDSL_BACKEND", on)
        on = None
    assert gd.run(add.program(x).flat_map(gd.download), on).unwrap().sum() == 2 * size
    calls = calls_in(lambda: gd.run(add.program(x), on))
    assert 10 < len(calls) <= 80, calls
