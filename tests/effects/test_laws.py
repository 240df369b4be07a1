"""The monad and recovery laws, over programs that fail, transfer, compute and have effects."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import gpudsl as gd
from tests.fakes import Fake

LOG = []
BROKEN = Fake("broken", launch=gd.KernelFailed("launch"))
KINDS = [gd.OutOfMemory, gd.InvalidShape, gd.KernelFailed, gd.Other]

numbers = st.integers(-3, 3)
errors = st.builds(lambda kind, text: kind(text), st.sampled_from(KINDS), st.sampled_from("ab"))


def tell(n):
    return gd.defer(lambda: LOG.append(n) or n)


def on_device(n):
    return gd.upload(np.int32([n, 1])).flat_map(lambda x: gd.download(x.sum())).map(int)


def bad_shape(n):
    return gd.upload(np.zeros(2)).flat_map(lambda x: gd.defer(lambda: x @ np.zeros(abs(n) + 3)))


@gd.do
def guarded(body, last):
    try:
        return (yield from body)
    except gd.OutOfMemory:
        return -1
    finally:
        yield from last


def as_function(options):
    """A function of a number or of an error, whose program and whose result depend on it."""

    def function(x):
        n = len(x.message) + ord(type(x).__name__[0]) if isinstance(x, gd.GPUError) else x
        return options[n % len(options)].map(lambda y: 2 * y + n)

    return function


def functions(of):
    return st.lists(of, min_size=1, max_size=3).map(as_function)


programs = st.recursive(
    st.one_of(
        numbers.map(gd.pure),
        errors.map(gd.fail),
        numbers.map(tell),
        numbers.map(on_device),
        numbers.map(bad_shape),
        numbers.map(lambda n: on_device(n).on(BROKEN)),
    ),
    lambda inner: st.one_of(
        st.builds(gd.GPU.flat_map, inner, functions(inner)),
        st.builds(gd.GPU.recover, inner, functions(inner), st.sampled_from([gd.GPUError, *KINDS])),
        st.builds(gd.GPU.ensure, inner, inner),
        st.builds(guarded, inner, inner),
        st.lists(inner, max_size=3).map(lambda each: gd.sequence(each).map(sum)),
    ),
    max_leaves=6,
)
arrows = functions(programs)
law = settings(max_examples=60)


def observe(program):
    LOG.clear()
    return gd.run(program, "cpu"), list(LOG)


def same(*programs):
    first, *rest = map(observe, programs)
    assert all(each == first for each in rest)


@law
@given(numbers, programs, arrows)
def test_pure_is_the_identity_of_bind(n, p, f):
    same(gd.pure(n).flat_map(f), f(n))
    same(p.flat_map(gd.pure), p, p)


@law
@given(programs, arrows, arrows)
def test_bind_is_associative_and_do_is_bind(p, f, g):
    @gd.do
    def steps():
        return (yield from g((yield from f((yield from p)))))

    same(p.bind(f).bind(g), p.bind(lambda x: f(x).bind(g)), steps())


@law
@given(programs)
def test_map_composes_and_is_bind_then_pure(p):
    same(p.map(abs).map(str), p.map(lambda x: str(abs(x))), p.bind(lambda x: gd.pure(str(abs(x)))))


@law
@given(numbers, errors, arrows)
def test_failure_skips_bind_and_success_skips_recover(n, error, f):
    assert observe(gd.fail(error).flat_map(f)) == (gd.GPUFailed(error), [])
    assert observe(gd.pure(n).recover(f)) == (gd.GPUSuccess(n), [])


@law
@given(errors, arrows, st.sampled_from(KINDS))
def test_recover_takes_only_its_kinds(error, handler, kind):
    same(gd.fail(error).recover(handler), handler(error))
    same(
        gd.fail(error).recover(handler, kind),
        handler(error) if type(error) is kind else gd.fail(error),
    )


@law
@given(programs, arrows, arrows)
def test_recover_is_associative_with_fail_as_its_identity(p, h, k):
    same(p.recover(gd.fail), p)
    same(p.recover(h).recover(k), p.recover(lambda e: h(e).recover(k)))


@law
@given(programs)
def test_attempt_gives_the_outcome_as_a_value(p):
    outcome, log = observe(p)
    assert observe(p.attempt()) == (gd.GPUSuccess(outcome), log)


@law
@given(programs, programs)
def test_ensure_always_runs_and_the_bodys_error_wins(p, cleanup):
    (first, first_log), (last, last_log) = observe(p), observe(cleanup)
    cleanup_decides = isinstance(first, gd.GPUSuccess) and isinstance(last, gd.GPUFailed)
    assert observe(p.ensure(cleanup)) == (last if cleanup_decides else first, first_log + last_log)


@law
@given(programs, programs)
def test_sequence_is_bind_in_order(p, q):
    both = p.bind(lambda x: q.map(lambda y: [x, y]))
    same(gd.sequence([p, q]), gd.traverse([p, q].__getitem__, [0, 1]), both)
