"""What the sample of `make conformance` covers."""

from tests.sampling import SHARES, left_out

SIZES = {"a.py::one": 1, "a.py::two": 2, "a.py::many": 24, "b.py::one": 1}
CASES = [
    (f"{function}[{interpreter}-{case}]", interpreter)
    for function, count in SIZES.items()
    for interpreter in ["cpu", "llvm", "cuda-sim", "cuda", "metal", *SHARES]
    for case in range(count)
]


def kept(interpreter):
    omitted = left_out(CASES)
    return [node for node, name in CASES if name == interpreter and node not in omitted]


def test_the_oracle_llvm_one_simulator_and_real_gpus_run_every_case():
    for interpreter in ("cpu", "llvm", "cuda-sim", "cuda", "metal"):
        assert len(kept(interpreter)) == sum(SIZES.values())


def test_the_others_run_a_share_of_each_function_or_file():
    for interpreter, count in {"metal-sim": 11, "llvm-wide": 15, "jax": 7}.items():
        assert len(kept(interpreter)) == count
        assert {node.partition("[")[0] for node in kept(interpreter)} == set(SIZES)
    assert [node[0] for node in kept("opencl")] == list("aaaab")


def test_two_interpreters_take_different_cases():
    wide, baseline = (
        {node.rpartition("-")[2] for node in kept(name) if "many" in node}
        for name in ("llvm-wide", "llvm-baseline")
    )
    assert len(wide | baseline) == 24


def test_cases_of_one_interpreter_alone_all_run():
    assert left_out([(f"a.py::own[{case}]", "opencl") for case in range(9)]) == set()
