"""The Array API's `linalg` extension. Each function takes a batch of matrices in the last two axes.

Integers become float64, and half floats float32. A matrix that holds NaN or an infinity gives NaN.
"""

from gpudsl.linalg.decompositions import (
    EighResult,
    EigResult,
    QRResult,
    SVDResult,
    cholesky,
    eig,
    eigh,
    eigvals,
    eigvalsh,
    qr,
    svd,
    svdvals,
)
from gpudsl.linalg.norms import matrix_norm, matrix_rank, norm, vector_norm
from gpudsl.linalg.products import cross, diagonal, matrix_power, outer, trace
from gpudsl.linalg.systems import SlogdetResult, det, inv, pinv, slogdet, solve
from gpudsl.tensor.contractions import matmul, tensordot, vecdot
from gpudsl.tensor.manipulation import matrix_transpose

__all__ = [
    "EigResult",
    "EighResult",
    "QRResult",
    "SVDResult",
    "SlogdetResult",
    "cholesky",
    "cross",
    "det",
    "diagonal",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "inv",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "norm",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "svd",
    "svdvals",
    "tensordot",
    "trace",
    "vecdot",
    "vector_norm",
]
