"""What an update of a resident tensor costs, in bytes and launches."""

import threading

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.interpreters.compiling import CodeGenerator
from gpudsl.interpreters.llvm import runtime
from gpudsl.runtime.observing import observing
from gpudsl.testing import Recording
from gpudsl.testing.conformance.concurrency import stopped_by_ctrl_c
from gpudsl.testing.doubles import Proxy

WIDTH = 64
ROW = np.arange(WIDTH, dtype=np.float32)


def attend(cache, i, row):
    keys = cache["keys"].at[i].set(row)
    values = cache["values"].at[i].set(keys[:8].sum(0))
    return {"keys": keys, "values": values}, gd.nn.softmax(keys[:8] @ row) @ values[:8]


UPDATES = {
    "a row": lambda x, i, row: x.at[i].set(row),
    "a fixed slice": lambda x, i, row: x.at[9:1:-2, 1:].add(row[1:]),
    "a moving slice": lambda x, i, row: x.at[i + gd.arange(4)].multiply(row),
    "repeated indices": lambda x, i, row: x.at[gd.arange(100) % 7 + i].add(row),
    "an inner axis": lambda x, i, row: x.reshape(4, -1, WIDTH).at[:, i].max(row).reshape(x.shape),
    "the last axis": lambda x, i, row: x.reshape(WIDTH, -1).at[:, i].set(row).reshape(x.shape),
    "a dynamic slice": lambda x, i, row: gd.dynamic_update_slice(
        x.reshape(4, -1, WIDTH), gd.stack([row, row])[None], i, axis=1
    ).reshape(x.shape),
    "a swap": lambda x, i, row: x.at[i].set(x[0]).at[0].set(x[i]),
    "positions from floats": lambda x, i, row: x.at[(row * 0.3).astype(gd.int32), 0].add(1.0),
    "a position from a search": lambda x, i, row: x.at[gd.argmax(x[i])].set(row),
    "under a condition": lambda x, i, row: gd.cond(
        row.sum() > 0, lambda: x.at[i].set(row), lambda: x.at[i + 1, 2].add(1)
    ),
    "in a loop": lambda x, i, row: gd.fori_loop(
        0, 3, lambda t, x: x.at[i + t].set(x[i + t - 1] + row), x
    ),
}
set_row = gd.jit(UPDATES["a row"])


def opened(target):
    return gd.run(gd.open_session(target)).unwrap()


def table(session, rows=1024, dtype=np.float32):
    return gd.run(gd.upload(np.ones((rows, WIDTH), dtype)), session).unwrap()


def step(x, k, session):
    return gd.run(set_row.program(x, np.int32(k % 1024), ROW + k), session).unwrap()


def cost(program, session):
    """The launches of a program, and the bytes that it allocates and that its kernels move."""
    events = []
    with observing(lambda event: events.append((event.kind, event.nbytes))):
        profile = gd.profile(program, session)
    kernels = [span for span in profile.spans if span.kind == "kernel"]
    allocated = sum(nbytes for _, nbytes in events)
    return profile.result.unwrap(), len(kernels), allocated, sum(x.nbytes for x in kernels)


@gd.jit
def every_update(xs, i, row):
    return [f(x, i, row) for f, x in zip(UPDATES.values(), xs, strict=True)]


def test_the_cost_does_not_grow_with_the_tensor(compiling):
    session, costs = opened(compiling()), []
    for rows in 4096, 16384:
        xs = [table(session, rows) for _ in UPDATES]
        ys, *found = cost(every_update.program(xs, np.int32(5), ROW), session)
        costs.append(found)
        expected = gd.run(every_update.program(xs, np.int32(5), ROW), "cpu").unwrap()
        assert np.array_equal(*gd.run(gd.download([ys, expected]), session).unwrap())
    assert all(large <= small for small, large in zip(*costs, strict=True))
    assert costs[0][1] < 4096 * WIDTH * 4 / 2


def test_a_tree_and_lazy_tensors(compiling):
    session, costs = opened(compiling()), []
    for rows in 1024, 16384:
        cache = {"keys": table(session, rows), "values": table(session, rows)}
        lazy = attend(cache, gd.asarray(np.array(3)), gd.asarray(ROW))
        costs.append(cost(gd.compute(lazy), session)[1:])
    assert costs[0] == costs[1]


def test_narrow_types(compiling):
    session, rows = opened(compiling()), gd.asarray(np.array([3, 3, 8]))
    xs = [table(session, 4096, dtype) for dtype in (np.float16, np.int8, np.bool_)]
    assert cost(gd.compute([x.at[rows].add(x[0]) for x in xs]), session)[2] < 8192


@pytest.mark.parametrize(("target", "on"), [("llvm", "llvm"), ("metal", "metal-sim")])
def test_a_bundle_updates_in_place_with_no_compiler(target, on, monkeypatch):
    specs = gd.Spec((1024, WIDTH), gd.float32), np.int32(0), ROW
    bundle = gd.build(UPDATES["a swap"], *specs, target=target).unwrap()
    monkeypatch.delattr(CodeGenerator, "plan")
    loaded = gd.load(bundle, session := opened(on)).unwrap()
    array = np.arange(1024 * WIDTH, dtype=np.float32).reshape(-1, WIDTH)
    x = gd.run(gd.upload(array, copy=False), session).unwrap()
    for k in 1, 2, 3:
        y, _, allocated, _ = cost(loaded.program(x, np.int32(k), ROW), session)
        assert k == 1 or allocated < 8192
        assert gd.run(gd.download(y), session).unwrap()[[0, k], 0].tolist() == [k * WIDTH, 0]
    assert loaded(x, np.int32(9), ROW).unwrap()[[0, 3], 0].tolist() == [9 * WIDTH, 3 * WIDTH]


def test_an_old_version_is_updated_again_and_again(compiling):
    x = table(session := opened(compiling()))
    kept = step(x, 0, session)
    for k in range(3):
        kept, _, allocated, _ = cost(set_row.program(x, np.int32(k), ROW), session)
        assert allocated < 8192
    assert gd.run(gd.download((kept - x).sum(1)), session).unwrap().nonzero()[0].tolist() == [2]


def test_lent_memory_is_copied_once():
    session, size = opened("llvm"), 1024 * WIDTH * 4
    x = gd.run(gd.upload(np.ones((1024, WIDTH), np.float32), copy=False), session).unwrap()
    copies = [cost(set_row.program(x, np.int32(0), ROW), session)[2] // size for _ in range(3)]
    assert copies == [1, 0, 0]


def test_records_go_with_their_versions():
    versions, size = [table(session := opened("llvm"))], 1024 * WIDTH * 4
    for k in range(10):
        versions.append(step(versions[-1], k, session))
    record = ROW.nbytes + 8
    assert session.live_bytes == size + 10 * record
    del versions[:6]
    assert session.live_bytes == size + 4 * record
    del versions[:-1]
    assert session.live_bytes == size
    gd.run(gd.close_session(session)).unwrap()
    assert session.live_bytes == 0


def test_a_long_chain_is_bounded_and_needs_no_stack():
    session, rows = opened("llvm"), 32768
    first = x = table(session, rows)
    middle = None
    for k in range(3000):
        x = step(x, k, session)
        middle = x if k == 2040 else middle
    assert session.live_bytes == 2 * rows * WIDTH * 4 + 2048 * (ROW.nbytes + 8)
    assert (gd.run(gd.download(first), session).unwrap() == 1).all()
    assert gd.run(gd.download(first.sum()), session).unwrap() == rows * WIDTH
    assert gd.run(gd.download(middle[2040 % 1024, 0] + 0), session).unwrap() == 2040
    del first, middle
    assert session.live_bytes == rows * WIDTH * 4


def test_a_limit_with_no_room_for_a_copy():
    session = opened(gd.interpreters.LLVM(memory_limit=1024 * WIDTH * 5))
    x = table(session)
    y = step(x, 1, session)
    assert isinstance(gd.run(gd.download((x - y).sum()), session).failure(), gd.OutOfMemory)
    bad = gd.run(set_row.program(y, np.int32(5000), ROW), session)
    assert isinstance(bad.failure(), gd.InvalidArgument)
    assert [a[1, 2] for a in gd.run(gd.download([x, y]), session).unwrap()] == [1, 3]


def test_a_reader_does_not_wait_for_an_update():
    class Pausing(Proxy):
        def _before(self, effect):
            if effect.kind == "launch" and threading.current_thread() is writer:
                paused.release()
                resume.acquire()

    paused, resume, results = threading.Semaphore(0), threading.Semaphore(0), []
    writer = threading.Thread(target=lambda: results.append(step(x, 7, session)), daemon=True)
    x = table(session := opened(Pausing("llvm")))
    writer.start()
    for _ in range(2):
        assert paused.acquire(timeout=60)
        assert gd.run(gd.download(x.sum()), session).unwrap() == 1024 * WIDTH
        resume.release()
    writer.join()
    assert gd.run(gd.download(results[0]), session).unwrap()[7, 0] == 7


def test_ctrl_c_after_the_buffer_was_overwritten():
    @gd.jit
    def f(x, limit):
        x = x.at[3].add(1.0)
        return x, gd.while_loop(lambda n: n != limit, lambda n: n + 2, x[3, 0].astype(gd.int64))

    x = table(session := opened("llvm"))
    assert gd.run(f.program(table(session), np.int64(10)), session).unwrap()
    with stopped_by_ctrl_c(during=runtime._run_on_this_thread):
        gd.run(f.program(x, np.int64(11)), session)
    assert (gd.run(gd.download(x), session).unwrap() == 1).all()
    assert gd.run(gd.download(step(x, 0, session)[3].sum()), session).unwrap() == WIDTH


def test_small_tensors_take_one_launch():
    x = table(recording := Recording("llvm"), 100)
    step(x, 0, recording)
    assert recording.count("launch") == 1


def test_explain_agrees_with_profile(compiling):
    x = table(session := opened(compiling()))
    plan = gd.explain(set_row, x, np.int32(0), ROW, on=session).unwrap()
    profile = gd.profile(set_row.program(x, np.int32(0), ROW), session)
    ran = [(span.name, span.where) for span in profile.spans if span.kind == "kernel"]
    assert [(kernel.summary, kernel.where) for kernel in plan.kernels] == ran
    assert not any(kernel.copy for kernel in plan.kernels)
    assert 1024 * WIDTH * 4 < plan.peak_bytes < 1024 * WIDTH * 5
    assert "<svg" in plan.svg()
    spec = gd.Spec(x.shape, x.dtype)
    assert gd.explain(set_row, spec, np.int32(0), ROW, on=session).unwrap().peak_bytes > 2**19


def test_a_loop_updates_in_place_unless_its_positions_come_from_floats():
    def searching(x, i, row):
        return gd.fori_loop(0, 3, lambda _, x: x.at[gd.argmin(x[:4, 0])].add(row + 1), x)

    x = table(session := opened("llvm"))
    for f, copies in (UPDATES["in a loop"], 0), (searching, 1):
        plan = gd.explain(f, x, np.int32(5), ROW, on=session).unwrap()
        assert sum(bool(k.copy and k.copy.nbytes > 4096) for k in plan.kernels) == copies
        assert "<svg" in plan.svg()
    past_the_end = gd.jit(UPDATES["in a loop"]).program(x, np.int32(1022), ROW)  # In its last pass.
    assert "out of range" in gd.run(past_the_end, session).failure().message
    assert (gd.run(gd.download(x), session).unwrap() == 1).all()
