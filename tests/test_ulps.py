"""The measure of error, which the conformance suite relies on, and the table that it prints."""

import math
import sys

import numpy as np
import pytest

from benchmarks import ulps
from gpudsl.testing.conformance.ulp_samples import hard_angles
from gpudsl.testing.conformance.ulp_truth import truth

f = np.float32
MAX, LEAST = np.finfo(f).max, np.finfo(f).smallest_subnormal


@pytest.mark.parametrize(
    ("name", "xs", "got", "expected"),
    [
        ("hypot", (3, 4), 5 + 3 * 2**-21, 3),
        ("hypot", (3, 4), np.nan, math.inf),
        ("hypot", (3, 4), np.inf, (2**128 - 5) * 2**21),
        ("hypot", (MAX, 1), np.inf, 1),
        ("hypot", (MAX, MAX), np.inf, 0),
        ("hypot", (MAX, MAX), -np.inf, math.inf),
        ("hypot", (MAX, MAX), MAX, (math.sqrt(2) - 1) * 2**23),
        ("sin", (7 * LEAST,), 0, 7),
        ("sin", (-0.0,), 0.0, math.inf),
        ("log", (-1,), 0.0, math.inf),
        ("log", (-1,), np.nan, 0),
    ],
)
def test_errors_are_counted_in_last_places(name, xs, got, expected):
    assert truth(name, [f([x]) for x in xs]).errors(f([got]))[0] == pytest.approx(expected)


def test_the_samples_include_the_hardest_angle_of_float64():
    assert 6381956970095103 * 2.0**797 in hard_angles(np.float64)


def test_the_table(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["ulps", "tan", "--on", "cpu", "--count", "50"])
    ulps.main()
    head, _, row = capsys.readouterr().out.splitlines()
    assert head == "| function | float32 on `cpu` | float64 on `cpu` |"
    assert row.startswith("| `tan` | 0.50 | ")
