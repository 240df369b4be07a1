"""The conformance suite: the tests that every interpreter must pass."""

import functools
import importlib
import inspect
import pkgutil

_FIXTURES = {"interpreter", "subject", "call"}


def suite(interpreter):
    """A class of pytest tests, which an `Interpreter` or the name of one must pass."""
    import pytest

    from gpudsl.base.errors import InvalidArgument
    from gpudsl.runtime import registry
    from gpudsl.testing.conformance.subject import Subject

    name = interpreter if isinstance(interpreter, str) else interpreter.name
    if not isinstance(interpreter, str) and name in registry._BUILT_IN:
        raise InvalidArgument(f"suite: {name!r} is built in, so give yours a name of its own")

    def named(self, monkeypatch):
        if not isinstance(interpreter, str):
            monkeypatch.setitem(registry._loaded, name, interpreter)
        monkeypatch.delenv("GPUDSL_BACKEND", raising=False)
        return name

    def subject(self, interpreter):
        return Subject(interpreter)

    members = {"interpreter": named, "subject": subject, "call": subject}
    members = {key: pytest.fixture(f, name=key) for key, f in members.items()}
    for found in pkgutil.iter_modules(__path__):
        if found.name.startswith("test_"):
            for key, test in vars(importlib.import_module(f".{found.name}", __name__)).items():
                if key.startswith("test_") and _FIXTURES & set(inspect.signature(test).parameters):
                    members[f"{found.name}_{key.removeprefix('test_')}"] = _as_member(test)
    return type("TestConformance", (), members)


def _as_member(test):
    from gpudsl.testing.conformance.subject import expectation

    @functools.wraps(test)
    def run(**arguments):
        with expectation(arguments.values()):
            test(**arguments)

    return staticmethod(run)
