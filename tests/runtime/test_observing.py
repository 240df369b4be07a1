"""What observers are told."""

import sys
import threading

import numpy as np

import gpudsl as gd
from gpudsl.interpreters import CPU
from gpudsl.runtime.observing import observing

X = np.arange(6, dtype=np.float32)


def here():
    return f"{__file__}:{sys._getframe(1).f_lineno}"


def test_each_step_of_a_program_is_an_event_on_the_line_that_asked_for_it():
    upload, uploaded_at = gd.upload(X), here()
    program, downloaded_at = upload.flat_map(lambda x: gd.download(x[:2] + 1)), here()
    events = []
    with observing(events.append):
        assert gd.run(program, CPU()).unwrap().tolist() == [1, 2]
    assert [each.kind for each in events] == ["open", "upload", "compile", "launch", "download"]
    _, up, compiled, launch, down = events
    assert (up.where, up.nbytes) == (uploaded_at, 24)
    assert (down.where, down.nbytes) == (downloaded_at, 8)
    assert compiled.work.graph == launch.work.graph
    assert {each.backend for each in events} == {"cpu"}
    assert [each.start for each in events] == sorted(each.start for each in events)


def test_a_compile_says_whether_it_was_a_hit():
    f, events = gd.jit(lambda x: x + 1, CPU()), []
    with observing(events.append):
        f(X), f(X), f(X[:3])
    assert [each.hit for each in events if each.kind == "compile"] == [False, True, False]


def test_a_failure_is_an_event():
    events = []
    with observing(events.append):
        result = gd.jit(lambda x, i: x[i], "cpu")(X, np.array([6]))
    assert (events[-1].kind, events[-1].error) == ("launch", result.failure())


def test_observers_nest_and_see_only_their_own_thread():
    f, outer, inner = gd.jit(lambda x: x + 1, "cpu"), [], []
    f(X)
    with observing(outer.append):
        thread = threading.Thread(target=f, args=(X,))
        thread.start(), thread.join()
        assert not outer
        with observing(inner.append):
            f(X)
        f(X)
    f(X)
    assert (len(outer), len(inner)) == (8, 4)
