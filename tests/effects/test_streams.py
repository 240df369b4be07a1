"""`Stream` and `iterate`: laziness, bounded memory, cleanups and bad input."""

import gc
import itertools
import operator
import pickle
import subprocess
import sys
import threading
import tracemalloc
from collections import Counter

import numpy as np
import pytest

import gpudsl as gd
from gpudsl import Stream
from gpudsl.base import trees
from gpudsl.interpreters import LLVM
from gpudsl.testing import Recording
from gpudsl.testing.conformance.concurrency import PATIENCE_SECONDS, until
from gpudsl.testing.doubles import Proxy
from tests.effects.pipelines import forever, workers
from tests.scaling import calls_made

X = np.arange(4, dtype=np.float32)


def tell(log, entry):
    return gd.defer(lambda: log.append(entry))


def items(stream, on="cpu"):
    return gd.run(stream.collect(), on).unwrap()


def test_a_stream_is_a_value_that_each_run_starts_afresh():
    data, log = [1, 2, 3], []
    stream = Stream.of(data).map(lambda n: log.append(n) or -n)
    data.clear()
    assert not log
    assert items(stream) == items(stream) == [-1, -2, -3]
    assert items(Stream.of(itertools.count).filter(lambda n: n % 2).batch(2).take(2)) == [
        [1, 3],
        [5, 7],
    ]
    assert gd.run(stream.drain()) == gd.GPUSuccess(None)
    assert [x.tolist() for x in items(Stream.of(X.reshape(2, 2)))] == [[0, 1], [2, 3]]
    assert items(Stream.of([None, 0]).prefetch(1).prefetch(0)) == [None, 0]


def test_a_filter_may_ask_the_device():
    rows = Stream.of(X.reshape(4, 1)).through(gd.upload)
    for test in (lambda x: x.sum() > 1, lambda x: gd.download(x > 1)):
        assert [x.item() for x in items(rows.filter(test).through(gd.download))] == [2, 3]


@pytest.mark.parametrize("n", [1, 3])
def test_prefetch_runs_exactly_so_far_ahead_while_the_consumer_is_busy(n):
    pulled = []

    def consume(k):
        until(lambda: len(pulled) >= k + 1 + n, 0.001)
        return len(pulled) - k - 1

    stream = Stream.of(itertools.count).map(lambda k: pulled.append(k) or k).prefetch(n)
    assert items(stream.map(consume).take(20)) == [n] * 20


def test_a_generator_is_made_read_and_closed_on_one_thread():
    seen = []

    def generate():
        try:
            while True:
                yield seen.append(threading.current_thread())
        finally:
            seen.append(("closed", threading.current_thread()))

    assert items(Stream.of(generate).prefetch(2).take(3)) == [None] * 3
    assert set(seen) == {seen[0], ("closed", seen[0])}
    assert seen[0] is not threading.current_thread()


@pytest.mark.parametrize("fails", [False, True])
def test_no_cleanup_runs_while_an_item_before_it_is_in_use(fails):
    log, reached_end = [], threading.Event()

    def generate():
        yield from (1, 2)
        reached_end.set()
        if fails:
            raise gd.Other

    def use(n):
        reached_end.wait(PATIENCE_SECONDS)
        threading.Event().wait(0.02)
        log.append(n)

    source = Stream.of(generate).ensure(tell(log, "cleanup")).recover(lambda _: gd.pure(9))
    gd.run(source.prefetch(3).map(abs).prefetch(3).map(use).drain(), "cpu").unwrap()
    assert log == [1, 2, "cleanup", 9][: 3 + fails]


def test_a_resource_outlives_the_last_short_batch():
    session = gd.run(gd.open_session("cpu")).unwrap()
    rows = Stream.of([X] * 3).through(lambda x: gd.upload(x).on(session))
    stream = rows.ensure(gd.close_session(session)).batch(2).prefetch(2).through(gd.download)
    assert list(map(len, items(stream))) == [2, 1]
    assert session.closed


def test_a_deadline_ends_a_producer_that_hangs_and_an_endless_filter():
    log = []
    hanging = Stream.of([1]).through(lambda _: forever()).ensure(tell(log, "cleanup")).prefetch(2)
    for stream in (hanging, Stream.of(itertools.count).filter(lambda _: False)):
        assert isinstance(gd.run(stream.drain().timeout(0.2), "cpu").failure(), gd.TimedOut)
    assert log == ["cleanup"]


def test_depth_is_no_limit_and_a_stream_pickles():
    stream = Stream.of([1, 2])
    for _ in range(3000):
        stream = stream.map(operator.neg).through(gd.pure).take(5).ensure(gd.pure(None))
    program = gd.parallel([stream.prefetch(1).fold(operator.add, 0).retry(2).timeout(600)])
    assert gd.run(pickle.loads(pickle.dumps(program)), "cpu").unwrap() == [3]

    def restarting(n):
        failing = Stream.of([gd.pure(n), gd.fail(gd.Other())]).through(lambda step: step)
        return failing.recover(lambda _: restarting(n + 1))

    def cost(count):
        return calls_made(lambda: items(restarting(0).take(count)), "call")

    assert items(restarting(0).take(2000)) == list(range(2000))
    assert cost(200) < 2.1 * cost(100)


def test_unfold_and_fold_compute_their_states_so_each_graph_is_compiled_once():
    def doubling(x):
        return gd.pure((x.sum(), x * 2))

    on, add = Recording("llvm"), gd.jit(operator.add)
    for f in (operator.add, add.program):
        program = gd.upload((X, np.float32(0))).flat_map(
            lambda start, f=f: Stream.unfold(start[0], doubling).take(20).fold(f, start[1])
        )
        assert gd.run(program.flat_map(gd.download), on).unwrap() == 6 * (2**20 - 1)
    assert on.count("launch") == 80
    assert on.count("compile") <= 3


def test_a_fold_does_not_search_a_large_table_at_every_item(monkeypatch):
    searched, leaves_in = [], trees.leaves_in
    monkeypatch.setattr(trees, "leaves_in", lambda *x: searched.append(1) or leaves_in(*x))
    counts = Stream.of(range(20_000)).fold(lambda table, n: table.update({n: n}) or table, {})
    assert len(gd.run(counts, "cpu").unwrap()) == 20_000
    assert len(searched) < 10


@pytest.mark.parametrize("length", [6000, pytest.param(100_000, marks=pytest.mark.sweep)])
def test_a_long_stream_runs_in_flat_memory(length):
    blocks = {}

    def load(n):
        if n in (3000, length - 1):  # By the first, Python's free lists have filled.
            blocks[n] = sys.getallocatedblocks()
        return gd.upload(X)

    def program(total):
        rows = Stream.of(range(length)).through(load).prefetch(2).map(lambda x: x + 1)
        return rows.fold(operator.add, total).flat_map(gd.download)

    effects = Counter()

    class Counting(Proxy):
        def _before(self, effect):
            effects[effect.kind] += 1

    gc.collect()
    gc.disable()
    try:
        result = gd.run(gd.upload(0 * X).flat_map(program), Counting(LLVM(memory_limit=200)))
    finally:
        gc.enable()
    assert result.unwrap().tolist() == (length * (X + 1)).tolist()
    assert (effects["compile"], effects["launch"]) == (1, length)
    assert blocks[length - 1] - blocks[3000] < 500


def test_a_mapped_file_of_ten_times_the_limit(tmp_path):
    limit, rows = 1 << 20, 2000
    data = np.random.default_rng(0).integers(0, 99, (10 * limit // 64 + 7, 16), np.int32)
    np.save(path := tmp_path / "data.npy", data)
    mapped, on = np.load(path, mmap_mode="r"), Recording(LLVM(memory_limit=limit))
    assert isinstance(gd.run(gd.upload(mapped), on).failure(), gd.OutOfMemory)
    starts = Stream.of(range(0, len(mapped), rows))
    chunks = starts.through(lambda at: gd.upload(mapped[at : at + rows]))
    total = chunks.prefetch(3).fold(lambda sum, x: sum + x.sum(0), np.zeros(16, np.int64))
    session = gd.run(gd.open_session(on)).unwrap()
    gd.run(total, session).unwrap()
    tracemalloc.start()
    try:
        found = gd.run(total.flat_map(gd.download), session).unwrap()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert found.tolist() == data.sum(0).tolist()
    assert peak < limit
    assert on.count("compile") == 2  # The last chunk is shorter.
    assert session.live_bytes == 0


def test_an_iterator_is_lazy_and_ends_after_a_failure():
    log = []
    stream = Stream.of([1, 0, 2]).through(lambda n: tell(log, n) if n else gd.fail(gd.Other()))
    iterator = gd.iterate(stream.ensure(tell(log, "cleanup")), "cpu")
    assert not log
    assert (next(iterator), log) == (gd.GPUSuccess(None), [1])
    assert (next(iterator), log) == (gd.GPUFailed(gd.Other()), [1, "cleanup"])
    assert (list(iterator), iterator.close(), log) == ([], gd.GPUSuccess(None), [1, "cleanup"])
    assert isinstance(next(gd.iterate(stream, "nowhere")).failure(), gd.GPUError)
    assert "takes a Stream" in next(gd.iterate([1])).failure().message


def test_closing_leaving_or_dropping_an_iterator_runs_the_cleanups_once():
    log = []
    stream = Stream.of(itertools.count).ensure(tell(log, "cleanup")).prefetch(2)
    gd.iterate(stream).close()
    with gd.iterate(stream) as iterator:
        next(iterator)
    for _ in gd.iterate(stream):
        break
    with pytest.raises(ZeroDivisionError):
        list(gd.iterate(stream.map(lambda n: 1 / n)))
    in_branch = gd.defer(lambda: next(gd.iterate(stream)) and len(log))
    assert gd.run(gd.parallel([in_branch])).unwrap() == [5]
    assert not workers()
    failing = stream.ensure(gd.fail(gd.Other("cleanup")))
    assert gd.iterate(failing).close() == gd.GPUFailed(gd.Other("cleanup"))
    with pytest.raises(gd.Other), gd.iterate(failing):
        pass


def test_another_thread_may_close_an_iterator_and_its_own_callback_may_not():
    begun = threading.Event()
    hanging = Stream.of([1]).map(lambda _: begun.set()).through(lambda _: forever())
    iterator = gd.iterate(hanging, "cpu")
    (closer := threading.Thread(target=lambda: begun.wait() and iterator.close())).start()
    assert list(iterator) == []
    closer.join()
    own = gd.iterate(Stream.of([1]).map(lambda _: next(own)), "cpu")
    assert "own callback" in next(own).failure().message
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(gd.iterate(Stream.of([1]).map(lambda _: next(iter([])))))


def test_an_iterator_that_its_own_producer_drops_is_closed():
    log, holder, may_drop = [], [], threading.Event()
    source = Stream.of(itertools.count).map(lambda n: n and may_drop.wait() and holder.clear())
    holder.append(gd.iterate(source.ensure(tell(log, "cleanup")).prefetch(1), "cpu"))
    next(holder[0])
    may_drop.set()
    until(lambda: log and not workers())
    assert log == ["cleanup"]


def test_an_iterator_that_is_open_at_exit_is_closed_but_not_by_a_forked_child():
    script = (
        "import itertools, os, gpudsl as gd\n"
        "stream = gd.Stream.of(itertools.count).ensure(gd.defer(lambda: print('cleanup')))\n"
        "next(kept := gd.iterate(stream.prefetch(2), 'cpu'))\n"
        "os.wait() if os.fork() else print(*(type(x.failure()).__name__ for x in kept))"
    )
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", script]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "InvalidArgument\ncleanup\n", "")


def test_an_iterator_serves_one_run(tmp_path):
    shared = iter([1, 2])
    for stream in (Stream.of(n for n in [1, 2]), Stream.of(lambda: shared)):
        assert items(stream) == [1, 2]
        error = gd.run(stream.collect()).failure()
        assert type(error) is gd.InvalidArgument
        assert "an earlier run has used" in error.message
    (tmp_path / "lines").write_text("a\n")
    with open(tmp_path / "lines") as file:
        rewound = Stream.of(lambda: (file.seek(0), file)[1])
        assert items(rewound) == items(rewound) == ["a\n"]


ONE = Stream.of([1])


@pytest.mark.parametrize(
    ("stream", "words"),
    [
        *((Stream.of(x), "takes a sequence") for x in (5, None, ONE, gd.pure([1]), np.array(1))),
        (Stream.of(lambda: 5), "must give an iterable, not int"),
        (Stream.of(lambda: gd.pure([1])), "must give an iterable"),
        (Stream.unfold(0, 1), "unfold takes a function"),
        (Stream.unfold(0, lambda n: (n, n)), "step given to unfold must be a GPU program"),
        (Stream.unfold(0, gd.pure), "(item, state) or None, not int"),
        (Stream.unfold((1, 2, 3), gd.pure), "not a tuple of 3"),
        (ONE.through(abs), "through must be a GPU program, not int"),
        (ONE.through(gd.jit(abs, "cpu")), ".program"),
        *((f(ONE, 1), "takes a function") for f in (Stream.map, Stream.through, Stream.filter)),
        (ONE.filter(lambda _: X > 0), "one truth value, not (4,)"),
        (ONE.filter(gd.jit(abs, "cpu")), "gave a GPUResult"),
        (ONE.take(-1), "take: n must be 0 or more"),
        (ONE.take(1.0), "must be an integer"),
        (ONE.batch(0), "batch: n must be 1 or more"),
        (ONE.prefetch(-2), "prefetch: n must be 0 or more, not -2"),
        (ONE.ensure(print), "must be a GPU program"),
        (ONE.recover(abs, only=int), "not a kind of GPUError"),
        (ONE.through(abs).recover(lambda _: []), "must give a Stream or a GPU program"),
    ],
)
def test_bad_input_is_a_failure_that_names_the_cause_and_the_line(stream, words):
    (outcome,) = gd.iterate(stream, "cpu")
    assert outcome == gd.run(stream.drain(), "cpu")
    error = outcome.failure()
    assert type(error) is gd.InvalidArgument
    assert words in error.message
    assert error.where.startswith(__file__)


def test_a_stream_is_neither_a_program_nor_an_iterable():
    assert ".collect()" in gd.run(ONE).failure().message
    assert ".through(gd.download)" in gd.run(gd.download([ONE])).failure().message
    assert "takes a function" in gd.run(ONE.fold(0, abs)).failure().message
    assert ".program" in gd.run(ONE.fold(gd.jit(operator.add, "cpu"), 0.0)).failure().message
    with pytest.raises(gd.InvalidArgument, match=r"gd\.iterate"):
        list(ONE)


def test_a_stream_keeps_nothing_of_the_iterator_that_its_function_made():
    log = []

    def generate():
        try:
            yield from (1, 2)
        finally:
            log.append("closed")

    stream = Stream.of(lambda: enumerate(generate())).take(1)
    assert (items(stream), items(stream), log) == ([(0, 1)], [(0, 1)], ["closed"] * 2)


def test_a_fold_computes_a_tensor_that_appears_late_beside_a_large_table():
    def step(state, x):
        return state if x is None else (state[0], state[1] + x.sum())

    rows = Stream.of(range(30)).through(lambda n: gd.upload(np.ones(1000)) if n else gd.pure(None))
    program = rows.fold(step, (list(range(5000)), 0.0)).flat_map(gd.download)
    assert gd.run(program, LLVM(memory_limit=20_000)).unwrap()[1] == 29_000
