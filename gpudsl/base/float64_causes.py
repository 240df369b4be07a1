"""The ways in which float64 gets into a program, worded for refusals and for `explain`."""

from typing import Literal, TypeAlias

Cause: TypeAlias = Literal[
    "earlier", "carry", "array", "where", "default", "kernel", "integers", "cast", "scalar"
]

# For each cause, what it is and how to stay in float32. Of several, the first here is blamed.
CAUSES: dict[Cause, tuple[str, str]] = {
    "earlier": ("work that has already widened", "mend that line first"),
    "carry": ("a loop's float64 carry", "start it from float32, as in zeros(n, dtype=float32)"),
    "array": ("a float64 array", "convert it to float32"),
    "where": ("two Python floats in where", "make one float32, as in np.float32(0)"),
    "default": ("a default dtype", "pass dtype=float32"),
    "kernel": ("float64 within a kernel", "give it only float32 operands and constants"),
    "integers": (
        "integers that become floats",
        "make them float32 first, as with astype or dtype=",
    ),
    "cast": ("a cast to float64", "cast to float32 instead"),
    "scalar": (
        "a float64 scalar, such as NumPy's",
        "make that scalar float32, or a Python float",
    ),
}
