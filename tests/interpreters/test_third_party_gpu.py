"""Another package's GPU interpreter: a dialect, a profile and a driver, by their released names."""

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.compiler.hardware import Profile
from gpudsl.interpreters import CUDA, DeviceInfo
from gpudsl.interpreters.gpu.backlog import Backlog, Held
from gpudsl.interpreters.gpu.dialect import Dialect
from gpudsl.interpreters.gpu.driver import Dispatch, Driver, LibraryCall, Span
from gpudsl.interpreters.gpu.interpreter import GPUInterpreter
from gpudsl.interpreters.gpu.loading import Once, Owner

PROFILE = Profile(
    arch="acme1",
    units=4,
    warp=1,
    most_threads=64,
    most_blocks=1 << 20,
    shared_bytes=16 << 10,
    argument_bytes=1024,
    buffers=16,
    alignment=256,
    float64=False,
    converts_half=False,
)
DIALECT = Dialect(
    suffix="acme",
    header=CUDA.dialect.header,
    function="__device__ inline",
    kernel='extern "C" __global__ void {name}',
    buffer="{const}{type}* {name}",
    constants="const {struct} a",
    device="",
    shared="",
    array="alignas(16) __shared__ {type} {name}[{size}];",
    barrier="__syncthreads();",
    words="make_uint{length}({words})",
    operations={"task": "blockIdx.x", "thread": "threadIdx.x", "sqrt f32": "sqrtf({0})"},
    helpers={},
)


class AcmeDriver(Driver):
    """Its device is the simulator."""

    profile = PROFILE

    def __init__(self):
        self.inner, self.owner = CUDA(simulate=True).driver(0), Owner("Acme")
        self.backlog = Backlog(1 << 30)

    def allocate(self, nbytes):
        return self.inner.allocate(nbytes)

    def write(self, data):
        return self.inner.write(data)

    def read(self, memory, into):
        self.inner.read(memory, into)
        self.backlog.clear()

    def build(self, source, names, *, debug):
        return self.inner.build(source, names, debug=debug)

    def submit(self, commands, *, debug):
        self.owner.check()
        for command in commands:
            assert not isinstance(command, LibraryCall)
            function, blocks, threads, buffers, constants, label = command
            spans = [Span(x.memory, x.start, x.nbytes, x.written) for x in buffers]
            self.inner.submit(
                [Dispatch(function, blocks, threads, spans, constants, label)], debug=debug
            )
            self.backlog.append(label, {Held(id(x.memory), x.nbytes) for x in spans})


def acme(table):
    class Acme(GPUInterpreter):
        name, dialect = "acme", table
        driver = staticmethod(Once(lambda device: AcmeDriver()))

        def devices(self):
            return [DeviceInfo(0, self.name, "Acme One", unified_memory=False)]

        def profile(self, arch):
            return PROFILE

    return Acme()


pytestmark = pytest.mark.parametrize("interpreter", ["cuda-sim"], indirect=True)
X = np.float32([[1, 4], [9, 16]])


def test_it_explains_and_runs(interpreter):
    def f(x):
        return gd.sqrt(x).sum(axis=1)

    (kernel,) = gd.explain(f, X, on=acme(DIALECT), arch="acme1").unwrap().kernels
    assert "sqrtf(" in kernel.source
    assert gd.jit(f, on=acme(DIALECT))(X).unwrap().tolist() == [3, 7]


def test_an_edited_dialect_does_not_find_the_old_text_on_disk(interpreter, tmp_path, monkeypatch):
    monkeypatch.setenv("GPUDSL_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("GPUDSL_CACHE_BYTES", str(1 << 20))
    wrong = DIALECT._replace(operations=DIALECT.operations | {"sqrt f32": "{0}"})
    results = [gd.jit(gd.sqrt, on=acme(table))(X).unwrap().sum() for table in (wrong, DIALECT)]
    assert results == [30, 10]
