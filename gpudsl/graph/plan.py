"""A public path to the records of a plan, which `gpudsl.reports.plan` defines."""

from gpudsl.reports.plan import KernelTime, Plan, PlannedKernel

__all__ = ["KernelTime", "Plan", "PlannedKernel"]
