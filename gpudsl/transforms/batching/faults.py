"""Failures in lanes. The one to report is the one that a loop over the lanes would meet first.

A check therefore fails nothing at once. It records its lowest bad lane, if that is below the one on
record, and the lanes from there on do no more that could fail or loop. One step at the end then
fails as the recorded lane did.
"""

import math
from typing import NamedTuple

from gpudsl.base.dtypes import BOOL, I64
from gpudsl.base.errors import BAD_VALUE, LANE_FAILURE, out_of_range
from gpudsl.graph import node
from gpudsl.graph import scalar_ir as s
from gpudsl.graph.graph import Graph
from gpudsl.graph.node import Node, apply
from gpudsl.graph.primitives import Run
from gpudsl.tensor.axes import flat
from gpudsl.transforms.control import integer
from gpudsl.transforms.scalar_code import Writer


class Site(NamedTuple):
    """One way to fail. `message` and `kind` are as `errors.device_fault` takes them."""

    where: str
    message: str
    kind: int


class Fault(NamedTuple):
    """Scalars: the lowest lane that has failed, or the number of lanes; its site; and its index."""

    lane: Node
    site: Node
    index: Node  # type: ignore[assignment]

    @staticmethod
    def none(lanes: int) -> "Fault":
        """The fault before any check."""
        return Fault(integer(lanes), integer(-1), integer(0))

    def recording(self, failed: Node, sites: Node, indices: Node) -> "Fault":
        """This fault, or else the first of `failed`, which has only lanes that are below it.

        Its first axis is that of the lanes. The other two broadcast to its shape.
        """
        first = node.reshape(node.reduce("argmax", flat(failed), (0,)), ())
        failing, site, index = (
            node.gather(flat(node.broadcast(x, failed.shape)), first, 0) if x.shape else x
            for x in (failed, sites, indices)
        )
        lane = apply("floor_divide", first, math.prod(failed.shape[1:]))
        return Fault(
            *(
                apply("where", failing, *pair)
                for pair in zip((lane, site, index), self, strict=True)
            )
        )


def site_of(reason: s.Reason, bounds: tuple[int, int] | None) -> tuple[Site, int]:
    """The site for a scalar program's failure, and the number of lanes of any inner `vmap`."""
    if bounds is None:
        return Site(reason.where, reason.message, LANE_FAILURE), 1
    if bounds[0] < 0:
        return Site(reason.where, reason.message, bounds[0]), bounds[1]
    return Site(reason.where, out_of_range("{}", *bounds).message, BAD_VALUE), 1


def names_lanes(graph: Graph) -> bool:
    """Whether a graph has the step that ends a `vmap` whose lanes may fail."""
    programs = (x.op.program for _, x, _ in graph.nested(calls=True) if isinstance(x.op, Run))
    return any(x.bounds and x.bounds[0] < 0 for program in programs for x in program.reasons)


def raising(fault: Fault, sites: list[Site], lanes: int) -> Node:
    """A scalar whose computation fails as the fault says, if there is one."""
    writer = Writer()
    site, lane, index = parameters = tuple(writer.fresh(I64) for _ in fault)
    (packed, fits), cases = writer.compute(_packed, lane, index, count := writer.fresh(I64)), []
    for number, (where, message, kind) in enumerate(sites):
        in_lane = s.Fail(s.Reason(where, message, (kind, lanes)), packed)
        too_large = s.Fail(s.Reason(where, message, (kind, 0)), index)
        arm: s.Body = (in_lane,) if kind == LANE_FAILURE else (s.If(fits, (in_lane,)), too_large)
        cases.append(s.If(writer.let("equal", BOOL, site, s.Literal.of(number, I64)), arm))
    body = (*writer.take(), *cases, s.Return((site,)))
    program = s.Program((s.Function("vmap", (*parameters, count), (I64,), body),))
    return node.run(program, (), [fault.site, fault.lane, fault.index, integer(lanes)])[0]


def _packed(lane: Node, index: Node, lanes: Node) -> list[Node]:
    scaled = apply("multiply", index, lanes)
    fits = apply("equal", apply("floor_divide", scaled, lanes), index)
    return [apply("add", scaled, lane), apply("bitwise_and", fits, apply("less", scaled, 2**62))]
