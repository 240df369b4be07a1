"""The `cusolver` and `cufft` specialists, for what the generated kernels have left."""

from functools import partial

from gpudsl.compiler.hardware import CodegenTarget
from gpudsl.compiler.lower.library_calls import FACTORISATIONS, LibraryKernel, job_of, lower_job
from gpudsl.compiler.schedule.gpu.library import LibraryRoutine
from gpudsl.compiler.schedule.interface import Specialist
from gpudsl.graph.graph import Graph, Step

_LONGEST_OWN_TRANSFORM = 4096  # Up to here even a prime length is convolved in a few fused kernels.


def specialists(target: CodegenTarget) -> list[Specialist[LibraryRoutine]]:
    """The specialist, if the device has those libraries."""
    lower = partial(lower_job, lambda _: 0)
    return [Specialist(_claims, lower, lambda _: None)] * target.spec.solvers


def _claims(graph: Graph, step: Step) -> bool:
    """The library takes a call for each matrix, and a plain body a few launches for each column."""
    if (job := job_of(graph, step, ("fft", *FACTORISATIONS))) is None:
        return False
    if job.routine == "fft":
        return job.problems > 0 and job.operands[0].shape[1] > _LONGEST_OWN_TRANSFORM
    return job.routine == "geev" or job.problems <= min(job.operands[0].shape)


def emit_job(kernel: LibraryKernel) -> LibraryRoutine:
    """The call for `kernel`. A lone operand is given twice."""
    count, name = len(kernel.job.operands), "cufft" if kernel.job.routine == "fft" else "cusolver"
    return LibraryRoutine((kernel.job,), (0, count - 1, count), name)
