"""Chooses among the GPU's own kernels for matrix products."""

from functools import partial

from gpudsl.compiler.hardware import CodegenTarget
from gpudsl.compiler.loops.ir import Routine
from gpudsl.compiler.schedule.gpu import matrix_units
from gpudsl.compiler.schedule.gpu.split_reductions import split_k
from gpudsl.compiler.schedule.interface import Specialist
from gpudsl.compiler.schedule.matmul import lower_matmul, terms_up_to


def specialists(target: CodegenTarget) -> list[Specialist[Routine]]:
    """The matmul specialists of a device, best first."""
    found: list[Specialist[Routine]] = []
    fused = partial(lower_matmul, partial(split_k, target=target))
    if target.spec.matrix_unit == "mma":
        unit = matrix_units.TensorCores
        emit, run = partial(unit.emit, target=target), partial(terms_up_to, unit.run)
        found.append(Specialist(matrix_units.claims_halves, fused, emit, unchecked_terms=run))
    if target.spec.matrix_unit == "simdgroup":
        emit = partial(matrix_units.SimdgroupMatrices.emit, target=target)
        found.append(Specialist(matrix_units.claims_tiled, fused, emit))
    emit = partial(matrix_units.ThreadTiles.emit, target=target)
    return [*found, Specialist(matrix_units.claims_tiled, fused, emit)]
