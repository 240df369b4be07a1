"""Code that was compiled ahead of time, and the graph that carries it to an interpreter."""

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
    """A graph with compiled code. An interpreter that cannot use `built` compiles it as usual."""

    built: Built

    def __eq__(self, other: object) -> bool:
        """By value, so that loading a bundle again finds its code in a session's cache."""
        if not isinstance(other, BuiltGraph):
            return False
        return (self.built, self.steps, self.outputs) == (other.built, other.steps, other.outputs)

    def __hash__(self) -> int:
        return super().__hash__()

    @property
    def plain(self) -> Graph:
        """The graph without its compiled code."""
        return Graph(self.steps, self.outputs)
