"""What is compiled ahead of time, and a graph that brings it along."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from gpudsl.graph.graph import Graph


class Built(NamedTuple):
    """A graph, compiled for one architecture.

    Attributes:
        profile: What the plan takes the hardware to be, as JSON's values.
        plan: In the target's own records, at `plan_version`.
        toolchains: The version of each tool that made `binaries`, by its name.
    """

    target: str
    arch: str
    profile: dict[str, Any]
    plan: bytes
    plan_version: int
    emitters: list[str]
    sources: dict[str, str]
    binaries: dict[str, bytes]
    toolchains: dict[str, str]


@dataclass(frozen=True, eq=False)
class BuiltGraph(Graph):
    """To most interpreters, a graph like any other. One that `built` fits need not compile it."""

    built: Built

    def __eq__(self, other: object) -> bool:
        return self is other

    def __hash__(self) -> int:
        return id(self)

    @property
    def plain(self) -> Graph:
        """Without what was built."""
        return Graph(self.steps, self.outputs)
