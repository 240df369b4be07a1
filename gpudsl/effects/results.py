"""What running a program gives."""

from typing import TypeAlias, TypeVar

from returns.result import Failure, Success

from gpudsl.graph.errors import GPUError

A = TypeVar("A")

GPUSuccess = Success
GPUFailed = Failure
GPUResult: TypeAlias = Success[A] | Failure[GPUError]
