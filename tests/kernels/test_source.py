"""Where the source of a kernel comes from, and when it is read."""

import doctest
import importlib
import pickle
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.kernels import source
from gpudsl.testing.conformance import constructs
from gpudsl.testing.conformance.subject import value

LIBRARY = """\
import gpudsl as gd

@gd.kernel
def square(x):
    return x * x

@gd.kernel
def norm(x, y):
    if x > 0:
        x += 1
        y += 1
    return square(x) + square(y)

@gd.kernel
def unused(x):
    return {x: x}
"""


def computed(f, *xs):
    return value(gd.run(gd.download(gd.map(f, *xs)), "cpu")).tolist()


@pytest.fixture
def library(tmp_path, monkeypatch):
    (tmp_path / "shapes").mkdir()
    (tmp_path / "shapes/__init__.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield importlib.import_module("shapes")
    del sys.modules["shapes"]


def test_a_kernel_stays_an_ordinary_function():
    @gd.kernel
    def f(x):
        """Adds one."""
        return x + 1

    assert (f(1), f.__name__, f.__doc__) == (2, "f", "Adds one.")
    assert pickle.loads(pickle.dumps(constructs.gcd)) is constructs.gcd


def test_only_what_is_reached_is_parsed_and_only_once(library, monkeypatch):
    counts, parsed = Counter(), source._parsed
    monkeypatch.setattr(source, "_parsed", lambda f: counts.update([f.__name__]) or parsed(f))

    def caller(x):
        return library.norm(x, 2) + library.square(x)

    assert not counts
    for dtype in (np.int32, np.float32, np.float64):
        assert computed(caller, dtype([0, 3])) == [4, 34]
        assert computed(library.square, dtype([3])) == [9]
    assert counts == {"caller": 1, "norm": 1, "square": 1}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("x += 1", "x += 2"),
        ("x > 0", "x < 0"),
        ("        y += 1", "    y += 1"),
        ("norm(x, y)", "norm(y, x)"),
        ("import", "\nimport"),
        ("def norm", "def norm("),
    ],
)
def test_a_file_that_has_changed_is_not_trusted(library, tmp_path, old, new):
    (tmp_path / "shapes/__init__.py").write_text(LIBRARY.replace(old, new))
    with pytest.raises(gd.InvalidArgument, match="has changed since it was imported"):
        gd.map(library.norm, [1], [2])


def test_a_reloaded_module_is_read_again(library, tmp_path):
    assert computed(library.square, [3]) == [9]
    (tmp_path / "shapes/__init__.py").write_text(LIBRARY.replace("x * x", "x * x * x"))
    assert computed(importlib.reload(library).square, [3]) == [27]


def test_no_source():
    with pytest.raises(gd.InvalidArgument, match="source of <lambda> cannot be had from <string>"):
        gd.map(eval("lambda x: x"), [1])


def test_lambdas_that_share_a_line():
    fs = [lambda x: x + 1, lambda x: x * 5, lambda x: 7, lambda x: x]
    fs.append((lambda k: lambda x: x - k)(9))
    assert [computed(f, [2]) for f in fs] == [[3], [10], [7], [2], [-7]]


def test_doctest():
    text = """
    >>> @gd.kernel
    ... def double(x):
    ...     return 2 * x
    >>> computed(lambda x: double(x) + 1, [1, 2])
    [3, 5]
    """
    test = doctest.DocTestParser().get_doctest(text, dict(globals()), "example", None, 0)
    assert tuple(doctest.DocTestRunner().run(test)) == (0, 2)


def test_notebook(tmp_path, monkeypatch):
    cells = [
        "import math, gpudsl as gd\n%pwd\n@gd.kernel\ndef f(x):\n    return math.sqrt(x)",
        "show = lambda: print(gd.jit(lambda x: gd.map(f, x), on='cpu')([9.0]).unwrap())\nshow()",
        "def f(x):\n    return -x\nshow()",
    ]
    script = (
        "from IPython.core.interactiveshell import InteractiveShell\n"
        f"for cell in {cells!r}:\n"
        "    InteractiveShell.instance().run_cell(cell, store_history=True).raise_error()"
    )
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "[3.]\n[-9.]\n", done.stderr
