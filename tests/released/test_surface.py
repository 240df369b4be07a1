"""The names, commands and routes of 701d89e are all there, with only compatible additions."""

import json
import pkgutil
from collections import namedtuple
from dataclasses import make_dataclass

import pytest

import gpudsl as gd
from tests.released import programs, surface
from tests.released.record import FIXTURES


def recorded(name):
    return json.loads((FIXTURES / name).read_text())


def assert_compatible(old, new):
    assert old.keys() - new.keys() == set()
    assert [(k, why) for k in old for why in surface.broken_parameters(old[k], new[k])] == []


def test_names_and_signatures():
    def problems(path, old):
        if "same_as" in old:
            if pkgutil.resolve_name(path) is not pkgutil.resolve_name(old["same_as"]):
                yield f"it is no longer {old['same_as']}"
            return
        yield from surface.broken(old, new := surface.describe(path))
        for base in old.get("bases", ()) if new else ():
            if not issubclass(pkgutil.resolve_name(path), pkgutil.resolve_name(base)):
                yield f"it is no longer a {base}"

    names = recorded("names.json")
    version = names["gpudsl.__array_api_version__"].pop("value").strip("'")  # It names the latest.
    assert gd.zeros(1).__array_namespace__(api_version=version) is gd
    found = [f"{path}: {why}" for path, old in names.items() for why in problems(path, old)]
    assert not found, "\n".join(found)


def test_star_imports_give_what_they_gave():
    for path, entry in recorded("names.json").items():
        parent, _, name = path.rpartition(".")
        if parent in ("gpudsl", "gpudsl.nn", "gpudsl.random", "gpudsl.testing", "gpudsl.aot"):
            assert entry["kind"] == "module" or name in pkgutil.resolve_name(parent).__all__, path


def test_commands_and_flags():
    assert_compatible(recorded("commands.json"), surface.commands())


def test_the_service_has_its_routes_and_takes_a_released_clients_request(tmp_path):
    order = {"function": recorded("ordering.function.json"), "target": "llvm", "arch": "x86-64"}
    with surface.service() as client:
        assert_compatible(recorded("routes.json"), surface.routes(client))
        assert client.get("/docs").status_code == 200
        answer = client.post("/compile", json=order)
    assert (answer.status_code, answer.headers["X-Cache"]) == (200, "miss")
    (tmp_path / "built.gpudsl").write_bytes(answer.content)
    outcome = gd.load(tmp_path / "built.gpudsl").unwrap()(*programs.GOOD["ordering"])
    programs.assert_as_recorded(outcome, recorded("outcomes.json")["ordering: good"])


@pytest.mark.parametrize(
    ("new", "is_compatible"),
    [
        (lambda a, /, b, c=1, *, d=2: 0, True),
        (lambda renamed, b, c=1, d=2, e=3, *, f=4, **rest: 0, True),
        (lambda a, /, b=0, c=1, *, d=2: 0, True),
        (lambda a, /, renamed, c=1, *, d=2: 0, False),
        (lambda a, /, b, c=0, *, d=2: 0, False),
        (lambda a, /, b, c, *, d=2: 0, False),
        (lambda a, /, b, inserted=0, c=1, *, d=2: 0, False),
        (lambda a, b, /, c=1, *, d=2: 0, False),
        (lambda a, /, b, *, c=1, d=2: 0, False),
        (lambda a, /, b, c=1: 0, False),
        (lambda a, /, b, c=1, *, d=2, required: 0, False),
    ],
)
def test_only_compatible_signatures_pass(new, is_compatible):
    old = surface.parameters(lambda a, /, b, c=1, *, d=2: 0)
    assert is_compatible != any(surface.broken_parameters(old, surface.parameters(new)))


def test_a_dataclass_may_gain_a_field_but_a_named_tuple_may_not():
    def is_broken(old, new):
        return any(surface.broken(surface.describe_class(old), surface.describe_class(new)))

    assert not is_broken(make_dataclass("A", ["x"]), make_dataclass("A", ["x", ("y", int, 0)]))
    assert is_broken(namedtuple("A", "x"), namedtuple("A", "x y", defaults=[0]))
