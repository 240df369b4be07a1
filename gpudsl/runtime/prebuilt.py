"""Code that was compiled ahead of time, and the graph that carries it to an interpreter."""

from dataclasses import dataclass
from typing import Any

from gpudsl.graph.graph import Graph


@dataclass(frozen=True, eq=False)
class Built:
    """The kernels of some graphs, compiled for one architecture. It is compared by identity.

    Attributes:
        profile: What the plans take the hardware to be, as JSON's values.
        kernels: The name of each.
        toolchains: The version of each tool that made `binaries`, by its name.
    """

    target: str
    arch: str
    profile: dict[str, Any]
    plan_version: int
    kernels: list[str]
    sources: dict[str, bytes]
    binaries: dict[str, bytes]
    toolchains: dict[str, str]


@dataclass(frozen=True, eq=False)
class BuiltGraph(Graph):
    """A graph with compiled code. An interpreter that cannot use `built` compiles it as usual.

    Attributes:
        plan: A table of the target's own records, at `built.plan_version`.
        digest: A hash of the graph, the plan and the code. It stands for them in a comparison, so
            a bundle that is loaded again finds its code in a session's cache at no cost.
    """

    built: Built
    plan: bytes
    digest: str

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BuiltGraph) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    @property
    def plain(self) -> Graph:
        """The graph without its compiled code."""
        return Graph(self.steps, self.outputs)
