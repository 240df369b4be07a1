"""A third party's interpreter, which records what it is asked and fails on request."""

import numpy as np

from gpudsl.interpreters import CPU, Device, DeviceInfo, Executable, Interpreter
from gpudsl.passes.float64 import refuse_float64, without_float64


class Fake(Interpreter):
    """`faults` maps an effect to the exception it raises, or to a function that may give one."""

    def __init__(self, name="fake", **faults):
        self.name, self.faults, self.effects = name, faults, []

    def note(self, effect, subject=None):
        self.effects.append(effect)
        fault = self.faults.get(effect)
        if fault := fault(subject) if callable(fault) else fault:
            raise fault

    def devices(self):
        return [DeviceInfo(number, self.name, f"fake {number}", False) for number in (0, 1)]

    def open(self, device):
        self.note("open")
        self.device = device
        return _FakeDevice(self)


class _FakeDevice(Device):
    def __init__(self, owner):
        self.note = owner.note

    def upload(self, array):
        self.note("upload", array)
        return [array.copy()]

    def download(self, buffer):
        self.note("download")
        return buffer[0].copy()

    def compile(self, graph):
        self.note("compile", graph)
        oracle = CPU().open(0).compile(graph).run

        def run(buffers, scalars):
            self.note("launch", graph)
            return [[each] for each in oracle([buffer[0] for buffer in buffers], scalars)]

        return Executable(run)

    def close(self):
        self.note("close")


class Single(Fake):
    """It has no float64."""

    def dtypes(self):
        return super().dtypes() - {np.dtype(np.float64)}

    def open(self, device):
        return _SingleDevice(self)


class _SingleDevice(_FakeDevice):
    def upload(self, array):
        if array.dtype == np.float64:
            raise refuse_float64("fake")
        return super().upload(array)

    def compile(self, graph):
        narrowed = without_float64(graph, "fake")
        steps, run = narrowed.graph.steps, super().compile(narrowed.graph).run
        bodies = [step.op.body.steps for step in steps if hasattr(step.op, "body")]
        assert all(step.dtype != np.float64 for each in [steps, *bodies] for step in each)
        return Executable(
            lambda buffers, scalars: run(buffers, narrowed.scalars(scalars)),
            dtypes=[steps[at].dtype for at in narrowed.graph.outputs],
        )
