"""The Metal stand-in, and the driver's calls on it, against the metadata in pyobjc's own wheel.

The wheel is for macOS, but can be downloaded anywhere. It is read as data, and never imported.
"""

import ast
import inspect
import os
import re
import zipfile
from pathlib import Path

import pytest

import gpudsl as gd
from gpudsl.interpreters import Metal
from gpudsl.interpreters.metal import stand_in
from gpudsl.interpreters.metal.profiles import FAMILIES
from tests.interpreters.test_metal_driver import OVERRUN, SOURCE, fresh, get, start
from tests.tools import require

# pyobjc lists a method of a class only when the runtime's own description is not enough.
# These are NSObject's, NSError's, and three setters of plain enums on MTLCompileOptions.
UNLISTED = {"alloc", "init", "respondsToSelector:", "code", "localizedDescription"}
UNLISTED |= {"setLanguageVersion:", "setMathMode:", "setMathFloatingPointFunctions:"}

CLASSES = [
    each
    for each in vars(stand_in).values()
    if inspect.isclass(each) and each.__module__ == stand_in.__name__
    if each is not stand_in.Metal and not each.__name__.startswith("_")
]
METHODS = [(owner, name) for owner in CLASSES for name in vars(owner) if not name.startswith("_")]


@pytest.fixture(scope="module")
def metadata():
    named = os.environ.get("GPUDSL_METAL_WHEEL")
    folder = Path(named) if named else Path(__file__).parents[2] / ".venv" / "wheels"
    places = [
        folder / "Metal" / "_metadata.py",
        folder,
        *folder.glob("pyobjc_framework_[Mm]etal-*"),
    ]
    path = require(
        next(filter(Path.is_file, places), None),
        "pyobjc's metadata is missing: set GPUDSL_METAL_WHEEL, or run pip download --no-deps"
        " --platform macosx_15_0_universal2 --only-binary=:all: --dest .venv/wheels"
        " pyobjc-framework-Metal",
    )
    if path.suffix != ".whl":
        return path.read_text()
    with zipfile.ZipFile(path) as wheel:
        return wheel.read("Metal/_metadata.py").decode()


@pytest.fixture(scope="module")
def selectors(metadata):
    """What is registered for each selector that the stand-in has."""
    wanted = {name.replace("_", ":").encode() for _, name in METHODS}
    return {
        node.args[1].value.decode(): ast.literal_eval(node.args[2])
        for node in ast.walk(ast.parse(metadata))
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "r"
        if node.args[1].value in wanted
    }


def test_every_method_is_a_real_selector(selectors):
    assert {name.replace("_", ":") for _, name in METHODS} - UNLISTED == set(selectors) - UNLISTED
    for owner, name in METHODS:
        parameters = set(inspect.signature(getattr(owner, name)).parameters) - {"self"}
        assert len(parameters) == name.count("_"), name


def test_pyobjc_frees_what_it_is_given_to_own(selectors):
    owned = {name: each["retval"] for name, each in selectors.items() if name.startswith("new")}
    assert "newBufferWithLength:options:" in owned
    assert [name for name, result in owned.items() if not result.get("already_retained")] == []


def test_constants_and_functions_are_the_real_ones(metadata):
    enums = {name: int(value) for name, value in re.findall(r"\$(\w+)@(-?\d+)(?=\$)", metadata)}
    for name, value in vars(stand_in.Metal).items():
        if isinstance(value, int) and not name.startswith("__"):
            assert enums[name] == value, name
        elif inspect.isclass(value):
            assert f'b"{name}"' in metadata
        elif not name.startswith("_"):
            assert re.search(rf'"{name}": \(\s*b"@",', metadata), name  # No arguments, an object.
    assert {arch: enums[f"MTLGPUFamily{arch.title()}"] for arch in FAMILIES} == FAMILIES
    assert re.search(r'b"{MTLSize=QQQ}",\s*\["width", "height", "depth"\]', metadata)


def fits(value, description):
    """Whether pyobjc takes, or gives, this Python value for an Objective-C type."""
    match description.get("type", b"v"), description.get("type_modifier"):
        case b"v", _:
            return value is None
        case b"Z", _:
            return type(value) is bool
        case b"q" | b"Q" as code, _:
            return type(value) is int and (value >= 0 or code == b"q")
        case b"@", _:
            return not isinstance(value, int | tuple | bytes)
        case b"^@", b"o":
            return value is None
        case b"^v", b"n":
            return isinstance(value, bytes)
        case b"^v", None:
            return description["c_array_of_variable_length"] and hasattr(value, "as_buffer")
        case b"{MTLSize=QQQ}", _:
            return hasattr(value, "width") or [*map(type, value)] == [int] * 3
    return False


def test_the_driver_passes_and_expects_the_real_types(selectors, monkeypatch):
    called = set()

    def checked(method, selector):
        def call(self, *args):
            result = method(self, *args)
            described = selectors[selector].get("arguments", {})
            assert sorted(described) == list(range(2, 2 + len(args))), selector
            for at, description in described.items():
                assert fits(args[at - 2], description), (selector, at)
                if "c_array_length_in_arg" in description:
                    assert len(args[at - 2]) == args[description["c_array_length_in_arg"] - 2]
            outputs = [each for each in described.values() if each.get("type_modifier") == b"o"]
            returned, *others = result if outputs else [result]
            assert len(others) == len(outputs), selector
            assert fits(returned, selectors[selector].get("retval", {})), selector
            called.add(selector)
            return result

        return call

    monkeypatch.delattr(stand_in.CompileOptions, "setMathMode_")
    for owner, name in METHODS:
        if (selector := name.replace("_", ":")) not in UNLISTED:
            monkeypatch.setattr(owner, name, checked(getattr(owner, name), selector))
    driver = fresh()
    (kernel,) = driver.build(SOURCE, ["add"], debug=False)
    assert get(driver, start(driver, kernel))[0] == 2
    with pytest.raises(gd.KernelFailed, match="cannot load"):
        driver.load(b"MTLB", ["add"])
    with pytest.raises(gd.KernelFailed, match="bounds"):
        start(driver, kernel, **OVERRUN)
    assert Metal(simulate=True).devices()[0].unified_memory
    assert set(selectors) - UNLISTED - called == {"waitUntilCompleted"}  # Its work is already done.
