"""The simulated CUDA driver's statuses, and the exceptions that carry them."""

from enum import IntEnum


class Result(IntEnum):
    """`CUresult`."""

    CUDA_SUCCESS = 0
    CUDA_ERROR_INVALID_VALUE = 1
    CUDA_ERROR_INVALID_DEVICE = 101
    CUDA_ERROR_INVALID_IMAGE = 200
    CUDA_ERROR_INVALID_CONTEXT = 201
    CUDA_ERROR_INVALID_HANDLE = 400
    CUDA_ERROR_NOT_FOUND = 500
    CUDA_ERROR_NOT_READY = 600
    CUDA_ERROR_ILLEGAL_ADDRESS = 700
    CUDA_ERROR_NOT_SUPPORTED = 801


class CUDAError(RuntimeError):
    """Both of cupy's `CUDARuntimeError` and `CUDADriverError`."""

    def __init__(self, status: int, text: str = "") -> None:
        super().__init__(text or f"CUDA error {status}")
        self.status = status


class Race(CUDAError):
    """Two conflicting accesses to `what` are not ordered. It counts as a kernel's fault."""

    def __init__(self, what: str, first: str, second: str) -> None:
        text = f"race between streams on {what}: {second} does not wait for {first}"
        super().__init__(Result.CUDA_ERROR_ILLEGAL_ADDRESS, text)
