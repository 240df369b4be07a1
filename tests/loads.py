"""Counts what GPU kernels load from memory: in their text, and in NVIDIA's machine code."""

import re
from collections import Counter

import gpudsl as gd
from tests import nvidia


def plan_for_sm_90(f, *shapes, dtype=gd.float32):
    """The plan of `f` for tensors of these shapes."""
    specs = (gd.Spec(shape, dtype) for shape in shapes)
    return gd.explain(f, *specs, on="cuda", arch="sm_90").unwrap()


def layouts(plan):
    """How the threads of each launch divide its work, in words."""
    return [re.search(r"// \w+: (.*)", kernel.source)[1] for kernel in plan.kernels]


def memory_instructions(kernel, arch="sm_90"):
    """Counts its global loads and stores by width, such as `LDG.128`. It must not spill."""
    code, log = nvidia.cubin(kernel.source, arch)
    assert nvidia.spills(log) == 0
    found = re.findall(r"\b(LDG|STG)\.E(?:\.(U?\d+))?", nvidia.sass(code))
    return Counter(f"{name}.{width or 32}" for name, width in found)
