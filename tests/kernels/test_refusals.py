"""What is outside the subset is refused, with its line, a caret and the way out."""

import runpy
import sys
import textwrap
from functools import partial

import numpy as np
import pytest

import gpudsl as gd

HEAD = """\
import math, numpy as np, gpudsl as gd
T, PAIR, WORDS = np.ones((2, 2)), (1, 2), {"a": 1}
def plain(x): return x
@gd.kernel
def whole(n: int) -> int: return n
@gd.kernel
def first(t: gd.Tensor1[gd.float32]): return t[0]
@gd.kernel
def f(x: float, n: int, spare=0):
"""

# The body, with what the caret is under between « and », and words of the message.
REFUSED = [
    ("«try:»\n    return x\nexcept ValueError:\n    return 0", "test the operands with `if`"),
    ("«raise ValueError(x)»", "assert condition"),
    ("«with T:»\n    return x", "`with` cannot"),
    ("«import os»", "move it out"),
    ("«global T»", "return the value"),
    ("«del x»", "leave it out"),
    ("«match n:»\n    case 1: return x", "`if` and `elif`"),
    ("«def g(): return 1»", "@gd.kernel"),
    ("g = «lambda: 1»", "gd.kernel(...)"),
    ("a = «[x for _ in range(3)]»", "[0.0] * n"),
    ("return sum(«(x for _ in range(3))»)", "`for` loop"),
    ("é = «{1: x}»", "a dict"),
    ("return «1j» * x", "no complex"),
    ("return «x @ x»", "sum of products"),
    ("return «x & 1»", "int(x)"),
    ("return «~(x > 0)»", "not x"),
    ("return «x is n»", "=="),
    ("return «x + 'a'»", "a number is needed"),
    ("return «gd.uint64(n) + n»", "gd.uint64(n)"),
    ("return «gd.uint8(n) + 300»", "300 does not fit uint8"),
    ("return «9 ** 9 ** 9»", "too large"),
    ("return «plain(x)»", "decorate it with `@gd.kernel`"),
    ("«print(x)»", "gd.debug_print"),
    ("return «np.sqrt(x)»", "`math` or `gd`"),
    ("return «gd.sum(x)»", "outside the kernel"),
    ("return «math.gamma(x)»", "@gd.extern"),
    ("return «math.sine»(x)", "spelling"),
    ("return «math.sin(x, x)»", "too many"),
    ("return «gd.clip(x, low=1)»", "low"),
    ("return «x(2)»", "cannot be called"),
    ("return «whole(x)»", "`n` of whole is annotated `int`, but is a float32"),
    ("return «whole()»", "missing a required argument"),
    ("return «whole(**WORDS)»", "name each argument"),
    ("return «first(T)»", "a tensor of float64 with rank 2"),
    ("return «first(x)»", "but is a float32"),
    ("return «missing»", "not defined"),
    ("if x:\n    y = 1\nreturn «y»", "may have no value"),
    ("for i in range(n):\n    pass\nreturn «i»", "may have no value"),
    ("while x:\n    x = «y»\n    y = 0", "may have no value"),
    ("«if x:»\n    return 1", "returns nothing"),
    ("«return»", "returns nothing"),
    ("if x:\n    return 1\nreturn «1, 2»", "an int on one path and a tuple of 2"),
    ("y = «x if n else PAIR»", "same form"),
    ("y = 0\nwhile x:\n    y = («y», 1)\nreturn x", "same form"),
    ("«y: int = x»", "int(x)"),
    ("«y: complex = x»", "no type that a kernel can find"),
    ("«a, b» = x, x, x", "3 items are unpacked into 2"),
    ("«a, *b» = PAIR", "slice"),
    ("return «PAIR[2]»", "index 2 is out of range"),
    ("return «(x, PAIR)[n]»", "not a constant"),
    ("return «x[0]»", "cannot be indexed"),
    ("return «T[n]»", "t[i, j]"),
    ("return «T[n, x]»", "must be an integer"),
    ("return T[n, «1:»]", "one element at a time"),
    ("return «T + 1»", "index it"),
    ("return «T.sum»()", "nothing has methods"),
    ("«T[0, 0]» = x", "x.at[i].set(v)"),
    ("«math.pi» = 3", "return the value"),
    ("for i in «range(x)»:\n    pass", "must be an integer"),
    ("for i in «range(0, n, 0)»:\n    pass", "step of a range is zero"),
    ("for i, y in «enumerate(PAIR)»:\n    pass", "loop over a `range`"),
    ("for k in «WORDS»:\n    pass", "cannot loop over a dict"),
    ("a = [0.0] * «n»", "constant integer"),
    ("a = «[]»", "[0.0] * 8"),
    ("a = «[[x] * 2] * 2»", "flat list"),
    ("a = «[x] * 1025»", "can have 1024"),
    ("a = [x] * 1000\nb = «[x] * 25»\nreturn x", "1025 elements"),
    ("a = [x]\n«a.append»(x)", "fixed size"),
    ("a = [x]\n«a += [x]»", "cannot grow"),
    ("a: list[int] = [0]\n«a[0]» = x", "into a list of int64"),
    ("return «[x]»", "tuple(a)"),
    ("a, b = [x], [x]\nwhile x:\n    a, b = «b», a\nreturn x", "copy the elements"),
    ("a = [x]\nif n:\n    a = [1.0]\nreturn «a»[0]", "copy the elements"),
    ("a = [x]\nreturn «f(x, n, a)» if n else x", "passed back"),
    ("a = «[x]»\nreturn f(x, n - 1) + a[0] if n else x", "not a tail call"),
    ("return «f(x, n, (spare, 1))» if n else x", "change with every call"),
    ("assert x, «f'{x}'»", "constant string"),
    ("gd.debug_print(«f'{x:.2f}'»)", "no format"),
    ("«gd.debug_print(T)»", "cannot be printed"),
]


def refusal(tmp_path, text):
    path = tmp_path / "kernels.py"
    path.write_text(text, encoding="utf-8")
    f = runpy.run_path(str(path))["f"]  # Nothing is refused until it is used.
    with pytest.raises(gd.InvalidArgument) as caught:
        gd.map(f, np.float32([1]), 2)
    return path, caught.value


@pytest.mark.parametrize(("body", "words"), REFUSED)
def test_refused(tmp_path, body, words):
    marked = HEAD + textwrap.indent(body, "    ") + "\n"
    path, error = refusal(tmp_path, marked.replace("«", "").replace("»", ""))
    ((number, line),) = [x for x in enumerate(marked.splitlines(), 1) if "«" in x[1]]
    before, under, after = line.strip().replace("»", "«").split("«")
    first, source, carets, advice = error.message.split("\n")
    assert error.where == f"{path}:{number}"
    assert first.startswith(f"{error.where}: in f: ")
    assert source == f"    {before}{under}{after}"
    assert carets == " " * (4 + len(before)) + "^" * len(under)
    assert advice
    assert words in first + advice


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("yield x", "a generator"),
        ("return f(x, n)", "no path returns a value"),
        ("return 'text'", "the result is a str"),
        ("return ()", "the result is a tuple of 0"),
        ("return " + " + ".join(["x"] * 600), "nest too deeply"),
    ],
    ids=lambda text: text[:20],
)
def test_refused_as_a_whole(tmp_path, body, words, request):
    request.addfinalizer(partial(sys.setrecursionlimit, sys.getrecursionlimit()))
    sys.setrecursionlimit(1000)  # A deep nest of loops, in another test, may have raised it.
    path, error = refusal(tmp_path, f"def f(x, n):\n    {body}\n")
    assert words in error.message
    assert error.where == f"{path}:1"


def add(a, b):
    return a + b


def halved(n: int):
    return n // 2


def untyped(x) -> float:
    return x


X = np.ones((2, 3), np.float32)


@pytest.mark.parametrize(
    ("build", "kind", "words"),
    [
        (lambda: gd.map(X, add), gd.InvalidArgument, "expected a function"),
        (lambda: gd.map(add, X), gd.InvalidArgument, "missing a required argument: 'b'"),
        (lambda: gd.map(add, X, X.T), gd.InvalidShape, "do not broadcast"),
        (lambda: gd.map(add, X, "a"), gd.InvalidArgument, "strings are not numbers"),
        (lambda: gd.map(halved, X), gd.InvalidArgument, "annotated `int`, but is a float32"),
        (lambda: gd.map(add, np.uint8([1]), 300), gd.InvalidArgument, "300 does not fit uint8"),
        (lambda: gd.map(halved, 2**63), gd.InvalidArgument, "does not fit int64"),
        (lambda: gd.map(np.sin, X), gd.InvalidArgument, "`math` or `gd`"),
        (lambda: gd.generate((2, -1), add), gd.InvalidShape, "negative length"),
        (lambda: gd.generate(2, add), gd.InvalidArgument, "missing a required"),
        (lambda: gd.reduce(add, 0, (X, X)), gd.InvalidArgument, "init is a number, but"),
        (lambda: gd.reduce(add, 0, X, axis=2), gd.InvalidShape, "axis 2 is out of range"),
        (lambda: gd.reduce(add, X, X, axis=0), gd.InvalidShape, "does not broadcast"),
        (lambda: gd.reduce(add, 300, np.uint8([1])), gd.InvalidArgument, "does not fit"),
        (lambda: gd.scan(divmod, X), gd.InvalidArgument, "must give what it takes"),
        (lambda: gd.scan(add, ()), gd.InvalidArgument, "holds no tensor"),
        (lambda: gd.scan(divmod, 0.0, X), gd.InvalidArgument, "use gd.scan_loop(body, init, xs)"),
        (lambda: gd.scan(add, 0.0, gd.asarray(X)), gd.InvalidArgument, "use gd.scan_loop("),
        (lambda: gd.scan(add, {"total": X}), gd.InvalidArgument, "use gd.scan_loop("),
        (lambda: gd.kernel(len), gd.InvalidArgument, "def or lambda"),
        (lambda: gd.extern(untyped), gd.InvalidArgument, "parameter x of untyped needs a C type"),
        (lambda: gd.extern(halved), gd.InvalidArgument, "the result of halved needs a C type"),
        (lambda: gd.extern(symbol="f(); g")(add), gd.InvalidArgument, "C identifier"),
        (lambda: gd.extern(library=3)(add), gd.InvalidArgument, "must be a path"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*starts from a Python int")
def test_bad_arguments_are_blamed_on_the_call(build, kind, words):
    with pytest.raises(kind) as caught:
        build()
    assert words in caught.value.message
    assert caught.value.where == f"{__file__}:{build.__code__.co_firstlineno}"
