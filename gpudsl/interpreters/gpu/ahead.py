"""Writes a graph's kernels for a bundle, and loads what a bundle holds."""

import contextlib
from dataclasses import asdict

from gpudsl.base import records
from gpudsl.base.errors import KernelFailed, Unsupported
from gpudsl.compiler.hardware import DeviceSpec
from gpudsl.compiler.plan import execution_plan
from gpudsl.graph.graph import Graph
from gpudsl.interpreters.gpu.compiling import Design, Options, drawn_up
from gpudsl.interpreters.gpu.dialect import Dialect
from gpudsl.interpreters.gpu.driver import Driver
from gpudsl.interpreters.gpu.executable import LaunchPlan
from gpudsl.interpreters.gpu.printer import source
from gpudsl.runtime.prebuilt import Built, BuiltGraph


def emit(graph: Graph, options: Options, dialect: Dialect, target: str) -> Built:
    """It has one source, and no binary yet."""
    design, profile = drawn_up(graph, options, dialect, target), options.target.profile
    bare = tuple(each._replace(text="") for each in design.kernels)
    return Built(
        target,
        profile.arch,
        asdict(profile),
        records.dumped(design._replace(kernels=bare)),
        execution_plan.VERSION,
        [each.emitter for each in design.blueprint.stages],
        {f"kernels.{dialect.suffix}": source(design.kernels, dialect)} if design.kernels else {},
        {},
        {},
    )


def _fits(design: Design, planned: DeviceSpec, device: DeviceSpec) -> bool:
    stages = design.blueprint.stages
    return (
        planned.warp in (1, device.warp)
        and planned.matrix_unit in (None, device.matrix_unit)
        and planned.float64 <= device.float64
        and planned.shared_bytes <= device.shared_bytes
        and planned.argument_bytes <= device.argument_bytes
        and planned.alignment % device.alignment == 0
        and all(x.threads <= device.most_threads and x.tasks <= device.most_blocks for x in stages)
        and (device.blas or all(isinstance(each.kernel, str) for each in stages))
    )


def loaded(graph: BuiltGraph, driver: Driver, backend: str, options: Options) -> LaunchPlan | None:
    """None unless what was built suits this device and these options."""
    built, (_, _, fast_math, debug) = graph.built, options.target
    if (built.target, built.plan_version) != (backend.removesuffix("-sim"), execution_plan.VERSION):
        return None
    if fast_math or debug or options.policy != "prefer_specialist":
        return None
    design = records.typed(Design, records.parsed(built.plan))
    if not _fits(design, DeviceSpec(**built.profile), driver.profile):
        return None
    names, functions = [each.name for each in design.kernels], None
    if built.binaries and driver.takes(built):
        with contextlib.suppress(KernelFailed, Unsupported):  # The text may still compile.
            functions = driver.load(b"".join(built.binaries.values()), names)
    if functions is None:
        functions = (
            driver.build("".join(built.sources.values()), names, debug=False) if names else []
        )
    return LaunchPlan(driver, graph, design, dict(zip(names, functions, strict=True)), debug=False)
