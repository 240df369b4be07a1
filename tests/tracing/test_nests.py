"""Deep nests of loops and branches: how often they are traced, and how deep they may go."""

import os
import pickle
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

import gpudsl as gd
from gpudsl import aot
from gpudsl.base.nesting import MAX_NESTING
from gpudsl.testing.conformance.subject import value

X = np.float32([1, 2, 3])


def computed(tree):
    return value(gd.run(gd.download(tree), "cpu"))


def afresh(loop, depth, outer, x):
    return loop(depth, lambda s: s + (afresh(loop, depth - 1, 0, x) if depth else x[0]), 0.0)


def handed_down(loop, depth, outer, x):
    return loop(depth, lambda s: handed_down(loop, depth - 1, s, x) if depth else s + x[0], outer)


def all_captured(loop, depth, outer, x):
    def body(s):
        return all_captured(loop, depth - 1, outer + s, x) if depth else outer + s + x[0]

    return loop(depth, body, 0)


def under_branches(loop, depth, outer, x):
    def body(s):
        if not depth:
            return s + x[0]
        return gd.cond(x[0] > 0, lambda: s + under_branches(loop, depth - 1, 0, x), lambda: s)

    return loop(depth, body, 0)


def with_clocks(loop, depth, outer, x):
    def body(s):
        return s[0] + (with_clocks(loop, depth - 1, 0, x) if depth else x[0]), s[1] + 0.5

    return loop(depth, body, (0, 0.0))[0]


def once_by_count(body, init):
    return gd.fori_loop(0, 1, lambda _, s: body(s), init)


def once_by_test(body, init):
    return gd.while_loop(lambda s: s[0] < 1, lambda s: (s[0] + 1, body(s[1])), (0, init))[1]


def once_by_scan(body, init):
    return gd.scan_loop(lambda s, _: (body(s),) * 2, init, length=1)[0]


@pytest.mark.parametrize("once", [once_by_count, once_by_test, once_by_scan])
@pytest.mark.parametrize("nest", [afresh, handed_down, all_captured, under_branches, with_clocks])
def test_a_body_is_traced_a_few_times_for_each_loop_around_it(nest, once):
    depth, traces = 12, Counter()

    def loop(level, body, init):
        return once(lambda s: traces.update([level]) or body(s), init)

    found = computed(nest(loop, depth - 1, 0, gd.asarray(X)))
    assert (found.dtype, found) == (np.float32, 1)
    assert max(traces.values()) <= 3 * depth + 2


def test_what_an_inner_scan_stacks_has_its_final_dtype_in_every_trace():
    seen, x = set(), gd.asarray(X)

    def body(s):
        _, sums = gd.scan_loop(lambda total, x: (total + x, total), 0, x)
        seen.add((sums.shape, sums.dtype))
        return s + sums[2]

    found = computed(once_by_count(lambda s: s + once_by_count(body, 0), 0))
    assert (found.dtype, found, seen) == (np.float32, 3, {((3,), np.dtype(np.float32))})


def test_an_error_deep_in_a_nest_does_not_multiply_the_traces():
    traces, x = Counter(), gd.asarray(X)

    def nest(depth, top):
        def body(s):
            traces[depth] += 1
            first = s if top is None else top
            if not depth and first.dtype == gd.float32:
                raise LookupError
            return s + (nest(depth - 1, first) if depth else x[0])

        return once_by_count(body, 0)

    with pytest.raises(LookupError):
        nest(11, None)
    assert max(traces.values()) <= 40


def test_a_body_can_run_a_nest_of_its_own_while_it_is_traced():
    def inner(x):
        return afresh(lambda _, body, init: once_by_count(body, init), 2, 0, x)

    def body(s):
        by_jit = gd.jit(inner, on="cpu")(X).unwrap()
        return s + by_jit + computed(inner(gd.asarray(X)))

    found = computed(once_by_count(lambda s: s + once_by_count(body, 0), 0))
    assert (found.dtype, found) == (np.float32, 2)


def chain(length, k=0):
    def cases(n, x):
        if k == length:
            return -x
        return gd.cond(n == k, lambda: x + k, lambda: chain(length, k + 1)(n, x))

    return cases


def loops(depth, x):
    return gd.fori_loop(0, 1, lambda _, s: loops(depth - 1, s), x) if depth else x + 1


@pytest.mark.parametrize("on", ["cpu", "llvm"])
def test_the_deepest_nests_run(on):
    f = gd.jit(chain(MAX_NESTING), on=on)
    assert value(f(np.int64(MAX_NESTING - 1), X))[0] == MAX_NESTING
    assert value(gd.run(gd.download(loops(MAX_NESTING, gd.asarray(X))), on))[0] == 2


def test_a_deeper_nest_is_refused_with_the_limit():
    too_deep = gd.jit(chain(MAX_NESTING + 1), on="cpu")(np.int64(0), X)
    assert f"nest at most {MAX_NESTING} deep" in too_deep.failure().message
    with pytest.raises(gd.InvalidArgument, match="nest at most") as caught:
        loops(10**6, gd.asarray(X))
    assert caught.value.where.startswith(__file__)


def test_endless_recursion_inside_a_deep_nest_is_a_typed_error():
    def endless():
        return endless()

    def nest(depth):
        return gd.cond(True, lambda: nest(depth - 1) if depth else endless(), lambda: 0)

    with pytest.raises(gd.InvalidArgument, match="recursion limit inside 21"):
        nest(20)


@pytest.mark.parametrize(
    "opened",
    [
        "gd.load('f.gpudsl').unwrap()(np.int64(59), x)",
        "aot.deserialize(open('f.json', 'rb').read(), 'llvm').unwrap()(np.int64(59), x)",
        "gd.run(gd.download(pickle.load(open('f.pickle', 'rb'))), 'cpu')",
    ],
)
def test_a_long_chain_opens_in_a_new_process(opened, tmp_path):
    f, arguments = chain(60), (np.int64(59), X)
    if "gd.load" in opened:
        value(gd.build(f, *arguments, target="llvm")).save(tmp_path / "f.gpudsl")
    elif "json" in opened:
        text = value(aot.serialize(f, *arguments))
        (tmp_path / "f.json").write_bytes(text if isinstance(text, bytes) else text.encode())
    else:
        (tmp_path / "f.pickle").write_bytes(pickle.dumps(f(*map(gd.asarray, arguments))))
    script = "import pickle, numpy as np, gpudsl as gd; from gpudsl import aot\n"
    script += f"x = np.float32([1, 2, 3]); assert {opened}.unwrap()[0] == 60"
    environment = os.environ | {"GPUDSL_CACHE_DIR": str(tmp_path / "cache")}
    for _ in range(2 if "json" in opened else 1):  # The second finds the plan on disk.
        subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
