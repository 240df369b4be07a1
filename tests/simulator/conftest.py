"""Runs the simulator's tests in each language, with each compiler."""

import shutil

import pytest

from tests.tools import require


@pytest.fixture(
    scope="module",
    params=[("g++",), pytest.param(("clang++-19", "clang++"), marks=pytest.mark.sweep)],
    ids=["gcc", "clang"],
)
def host(request):
    found = next(filter(None, map(shutil.which, request.param)), None)
    require(found, f"{request.param[0]} is not installed")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CXX", found)
        yield


@pytest.fixture(scope="module", params=["cuda", "metal"])
def language(request):
    return request.param
