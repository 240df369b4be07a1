"""Tests programs against the oracle, and their recovery code against injected faults.

`gpudsl.testing.strategies` has Hypothesis strategies, and `gpudsl.testing.conformance` the suite
for an interpreter. Those two need the `testing` extra.
"""

from gpudsl.testing.checking import assert_agrees, check
from gpudsl.testing.doubles import Effect, Faulty, Recording
from gpudsl.testing.gradient_reports import GradReport
from gpudsl.testing.gradients import check_grads
from gpudsl.testing.nans import NanReport, NanSource, trace_nan
from gpudsl.testing.reports import Report
from gpudsl.testing.reproducers import replay
from gpudsl.testing.sweeps import Fault, Sweep, fault_sweep

__all__ = [
    "Effect",
    "Fault",
    "Faulty",
    "GradReport",
    "NanReport",
    "NanSource",
    "Recording",
    "Report",
    "Sweep",
    "assert_agrees",
    "check",
    "check_grads",
    "fault_sweep",
    "replay",
    "trace_nan",
]
