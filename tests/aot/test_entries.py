"""Bundles of several entries and lengths: each is stored once, and runs with no compiling."""

import functools
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpudsl as gd
from gpudsl import aot
from gpudsl.aot import bundles
from gpudsl.interpreters import LLVM
from gpudsl.interpreters.compiling import CodeGenerator
from gpudsl.interpreters.gpu.device import GPUDevice
from gpudsl.interpreters.llvm import native
from gpudsl.runtime.observing import observing
from gpudsl.testing.conformance.subject import value
from tests.aot import models
from tests.aot.test_bundles import GPUS
from tests.tools import in_new_process

N = gd.Dim("n", [2, 3, 5])
VECTOR = gd.Spec(N, gd.float32)
SHAPES = [(batch, tokens) for batch in models.BATCH.lengths for tokens in models.TOKENS.lengths]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    bundle = value(gd.build(*models.ENTRIES, target="llvm"))
    return value(bundle.save(tmp_path_factory.mktemp("entries") / "model.gpudsl"))


def assert_prefills(got, batch, tokens):
    want = value(gd.jit(models.prefill, on="cpu")(*models.prompt(batch, tokens)))
    for a, b in zip(gd.tree.leaves(got), gd.tree.leaves(want), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4, strict=True)


def generated(prefill, decode, batch, tokens, steps=3):
    """The program that gives the next tokens, by greedy decoding with a resident cache."""
    ids, empty = models.prompt(batch, tokens)

    @gd.do
    def step(state):
        logits, cache, at = state
        ids = yield from gd.compute(logits.argmax(axis=1, keepdims=True).astype(gd.int32))
        logits, cache = yield from decode.program(ids, cache, np.int32(at))
        return (yield from gd.download(ids)).ravel().tolist(), (logits, cache, at + 1)

    started = gd.upload(empty).flat_map(lambda cache: prefill.program(ids, cache))
    return started.flat_map(lambda x: gd.Stream.unfold((*x, tokens), step).take(steps).collect())


def test_a_new_process_answers_every_length_with_no_tracing_or_compiling(path):
    script = f"""
        from gpudsl.compiler import pipeline
        from gpudsl.graph import validation
        from gpudsl.interpreters.llvm import native
        from gpudsl.tracing import trace
        from gpudsl.aot import functions
        from tests.aot import models
        kept = pipeline.lower, native.object_code, trace._new_trace, functions.validate
        pipeline.lower = native.object_code = trace._new_trace = functions.validate = None
        model = gd.load({str(path)!r}).unwrap()
        for batch, tokens in {SHAPES}:
            ids, empty = models.prompt(batch, tokens)
            cache = gd.run(gd.upload(empty), "llvm").unwrap()
            _, cache = gd.run(model["prefill"].program(ids, cache)).unwrap()
            step = model["decode"].program(ids[:, :1], cache, np.int32(tokens))
            print(gd.run(step.flat_map(gd.download)).unwrap()[0].argmax())
        pipeline.lower, native.object_code, trace._new_trace, functions.validate = kept
        again = gd.build(*models.ENTRIES, target="llvm").unwrap()
        print(bytes(again) == open({str(path)!r}, "rb").read())
    """
    prefill, decode = (gd.jit(f, on="cpu") for f in (models.prefill, models.decode))
    expected = []
    for batch, tokens in SHAPES:
        ids, empty = models.prompt(batch, tokens)
        logits, _ = value(decode(ids[:, :1], value(prefill(ids, empty))[1], np.int32(tokens)))
        expected.append(str(logits.argmax()))
    assert in_new_process(script, PYTHONHASHSEED="7") == [*expected, "True"]


def test_entries_share_their_arrays_and_their_kernels(path, monkeypatch):
    files = bundles.read(path).files
    arrays = [files[name] for name in files if name.startswith("arrays/")]
    assert arrays == [models.TABLE.tobytes(), models.MIXER.tobytes()]
    objects = [files[name] for name in files if name.startswith("binaries/")]
    assert len(set(objects)) == len(objects)
    linked, library = [], native.Library
    monkeypatch.setattr(native, "Library", lambda x, names: linked.append(x) or library(x, names))
    model = value(gd.load(path, LLVM()))
    for shape in SHAPES:
        assert_prefills(value(model["prefill"](*models.prompt(*shape))), *shape)
    assert 0 < len(linked) == len(set(linked)) < len(objects)


def test_a_variant_is_read_once_at_its_first_use(path, monkeypatch):
    read, variant_in = [], bundles.variant_in
    monkeypatch.setattr(bundles, "variant_in", lambda x, k: read.append(k) or variant_in(x, k))
    model = value(gd.load(path))
    assert read == []
    for _ in range(3):
        value(model["prefill"](*models.prompt(2, 3)))
    assert read == [SHAPES.index((2, 3))]


def assert_streams_in_place(bundle, on, monkeypatch):
    expected = generated(gd.jit(models.prefill), gd.jit(models.decode), 2, 3)
    expected, events = value(gd.run(expected, "cpu")), []
    plan = CodeGenerator.plan

    def plan_only_sampling(self, graph, **options):
        assert max(step.nbytes for step in graph.steps) < models.TABLE.nbytes
        return plan(self, graph, **options)

    monkeypatch.setattr(CodeGenerator, "plan", plan_only_sampling)
    model = value(gd.load(bundle, session := value(gd.run(gd.open_session(on)))))
    with observing(events.append):
        for tokens in (6, 3):
            got = value(gd.run(generated(model["prefill"], model["decode"], 2, tokens), session))
    assert got == expected
    uploads = [x.nbytes for x in events if x.kind == "upload"]
    assert uploads.count(models.TABLE.nbytes) == uploads.count(models.MIXER.nbytes) == 1
    # A prefill may copy the cache, which its program holds. No step of decoding does.
    cache_bytes = models.prompt(2, 3)[1]["keys"].nbytes
    assert sum(x.nbytes >= cache_bytes for x in events if x.kind == "launch") <= 2


def test_a_stream_passes_a_cache_between_entries_with_no_copy(path, monkeypatch):
    assert_streams_in_place(path, "llvm", monkeypatch)


@pytest.mark.sweep
@pytest.mark.parametrize("interpreter", GPUS, indirect=True)
def test_a_gpu_uploads_each_array_and_loads_the_kernels_once(interpreter, monkeypatch):
    target, arch, toolchain, on = GPUS[interpreter]
    bundle = value(gd.build(*models.ENTRIES, target=target, arch=arch, toolchain=toolchain))
    loads, load = [], GPUDevice._load_bundled
    monkeypatch.setattr(GPUDevice, "_load_bundled", lambda *x: loads.append(x) or load(*x))
    assert_streams_in_place(bundle, on(), monkeypatch)
    assert len(loads) == 1


def test_every_interpreter_runs_an_entry(path, interpreter):
    prefill = value(gd.load(path, interpreter))["prefill"]
    assert_prefills(value(prefill(*models.prompt(2, 3))), 2, 3)


def test_an_entry_is_like_a_jit_function(path):
    model, arguments = value(gd.load(path)), models.prompt(1, 6)
    prefill = model["prefill"]
    assert (list(model), "decode" in model, "other" in model) == (
        ["prefill", "decode"],
        True,
        False,
    )
    assert prefill.dims == {"batch": (1, 2), "tokens": (1, 2, 3, 6)}
    assert repr(model) == "<loaded prefill, decode>"
    assert "prefill(int32[batch, tokens], {'keys': float32[batch, 1024, 64]})" in repr(prefill)
    copies = pickle.loads(pickle.dumps([model, prefill]))
    for f in (copies[0]["prefill"], copies[1], gd.jit(prefill, on="cpu")):
        assert_prefills(value(f(*arguments)), 1, 6)
    assert_prefills(value(prefill(cache=arguments[1], ids=arguments[0])), 1, 6)
    assert gd.testing.check(prefill.program(*arguments), "llvm").ok
    assert value(gd.explain(prefill, gd.Spec((1, 6), gd.int32), arguments[1])).kernels
    assert any(x.kind == "kernel" for x in gd.profile(prefill.program(*arguments)).spans)
    error = prefill(arguments[0] + 500, arguments[1]).failure()
    assert ("out of range" in error.message, error.where[:10]) == (True, "models.py:")


def test_threads_share_a_loaded_bundle(path):
    prefill = value(gd.load(path, LLVM(threads=2)))["prefill"]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(
            lambda shape: prefill(*models.prompt(*shape)), shapes := sorted(SHAPES * 3)
        )
    for shape, got in zip(shapes, results, strict=True):
        assert_prefills(value(got), *shape)


@pytest.mark.parametrize(
    ("ids", "batch", "kind", "why"),
    [
        (np.ones((1, 4), "i4"), 1, gd.InvalidShape, "with tokens in 1..3, 6, not int32[1, 4]"),
        (np.ones((3, 1), "i4"), 3, gd.InvalidShape, "with batch in 1, 2, not int32[3, 1]"),
        (np.ones((1, 2), "i4"), 2, gd.InvalidShape, "batch is 1 in ids, but 2 in cache['keys']"),
        (np.ones(2, "i4"), 1, gd.InvalidShape, "ids must be int32[batch, tokens], not int32[2]"),
        (np.ones((1, 2), "i8"), 1, gd.InvalidArgument, "not int64[1, 2]"),
    ],
)
def test_lengths_that_do_not_fit(path, ids, batch, kind, why):
    prefill, cache = value(gd.load(path))["prefill"], models.prompt(batch, 1)[1]
    results = prefill(ids, cache), gd.run(prefill.program(ids, cache)), gd.jit(prefill)(ids, cache)
    for error in (x.failure() for x in results):
        assert (type(error), why in error.message) == (kind, True), error


def test_a_bundle_of_several_entries_needs_a_name(path):
    model = value(gd.load(path))
    assert "has the entries prefill, decode" in model(*models.prompt(1, 1)).failure().message
    for name in ("generate", 0):
        with pytest.raises(gd.InvalidArgument, match="there are: prefill, decode"):
            model[name]


def test_one_function_takes_dims_with_no_entry():
    def f(pair, scale, mode):
        return gd.concat(pair) * scale, mode

    other = gd.Spec(gd.Dim("m", range(3)), gd.float32)
    loaded = value(gd.load(value(gd.build(f, (VECTOR, other), 1.0, "fast", target="llvm"))))
    assert loaded["f"] is loaded
    for n, m in [(5, 0), (2, 2), (5, 0), (3, 1)]:
        got, _ = value(loaded((np.ones(n, "f4"), np.zeros(m, "f4")), 2.0, "fast"))
        assert got.tolist() == [2] * n + [0] * m


def test_entries_are_named_as_asked_and_may_list_other_lengths():
    entries = (
        gd.Entry(lambda x: x + 1, VECTOR, name="more"),
        gd.Entry(functools.partial(gd.pow, 2.0), gd.Spec(gd.Dim("n", [4]), gd.float32)),
        gd.Entry(gd.jit(lambda x, by: x * by, static="by"), VECTOR, 0.5, name="half"),
    )
    loaded, x = value(gd.load(value(gd.build(*entries, target="llvm")))), np.ones(3, np.float32)
    for _ in range(2):  # The second call takes the fast path.
        assert [value(loaded["more"](x[:n])).tolist() for n in (2, 3)] == [[2] * 2, [2] * 3]
    assert value(loaded["half"](x, 0.5)).tolist() == [0.5] * 3
    assert "n in 4," in loaded["pow"](x).failure().message


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        ((gd.Entry(gd.exp, VECTOR), gd.Entry(gd.exp, VECTOR)), "two entries are named 'exp'"),
        ((gd.Entry(lambda x: x, VECTOR),), "not '<lambda>': give it one with name="),
        ((gd.Entry(gd.exp, VECTOR, name=3),), "not 3"),
        ((gd.Entry(gd.exp, VECTOR), VECTOR), "put the Spec within an Entry"),
        ((gd.exp, gd.Entry(gd.exp, VECTOR)), "or else only entries"),
        (([gd.Entry(gd.exp, VECTOR)],), r"build(*entries, ...)"),
        ((gd.add, VECTOR, gd.Spec(gd.Dim("n", [2]), gd.float32)), "and Dim('n', [2]): equal"),
        ((gd.add, VECTOR, N), "Dim('n', [2, 3, 5]) is not an argument"),
        (
            (gd.exp, gd.Spec((N, gd.Dim("m", range(342))), gd.float32)),
            "at most 1,024 combinations of lengths, and this would have 1,026",
        ),
    ],
)
def test_entries_that_cannot_be_built(arguments, why):
    error = gd.build(*arguments, target="llvm").failure()
    assert (type(error), why in error.message) == (gd.InvalidArgument, True), error


def test_a_failure_at_one_length_names_it():
    def halves(x):
        return x.reshape(2, -1)

    def widens(x):
        return x.astype(gd.float64) if len(x) == 5 else x

    for f, target, kind, n in [
        (halves, "llvm", gd.InvalidShape, 3),
        (widens, "metal", gd.Unsupported, 5),
    ]:
        error = gd.build(gd.Entry(gd.exp, VECTOR), gd.Entry(f, VECTOR), target=target).failure()
        assert (type(error), error.message.partition(":")[0]) == (kind, f"{f.__name__} with n={n}")
        assert error.where == f"{__file__}:{f.__code__.co_firstlineno + 1}"
    with pytest.raises(KeyError) as raised:
        gd.build(lambda x: {2: x}[len(x)], VECTOR, target="llvm")
    assert raised.value.__notes__ == ["while tracing <lambda> with n=3"]


def test_only_build_takes_dims_and_entries():
    for result in (
        gd.explain(gd.exp, VECTOR),
        aot.serialize(gd.exp, VECTOR),
        gd.jit(gd.exp)(VECTOR),
    ):
        assert "only gd.build takes a Spec with a Dim" in result.failure().message
    assert "an Entry is for build" in aot.serialize(gd.Entry(gd.exp, VECTOR)).failure().message
    assert "not a Entry" in gd.explain(gd.Entry(gd.exp, VECTOR)).failure().message
