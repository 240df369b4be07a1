"""A public path to the records of plans and kernel times, which `gpudsl.reports` defines."""

from gpudsl.reports.plan import Plan, PlannedCopy, PlannedKernel
from gpudsl.reports.profile import KernelTime
from gpudsl.reports.widening import Widening

__all__ = ["KernelTime", "Plan", "PlannedCopy", "PlannedKernel", "Widening"]
