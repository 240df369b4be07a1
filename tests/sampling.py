"""`--sample`: the slow interpreters run a covering sample of the cases.

Every case still runs on `cpu`, `llvm` and `cuda-sim`. For each other interpreter, the cases are
grouped by test function or by file, and it runs a share of each group: at least one case. The
shares are dealt from a seeded shuffle, so they are the same in every run, and interpreters with
the same grouping take different cases where there are enough.
"""

import random
from collections import defaultdict

COMPLETE = "cuda-sim"  # Of the two simulators, the one with float64.
# Each runs one case in so many, of each group. PoCL takes about a second to compile a case, and
# what only `opencl` has is a dialect table and a driver, so it need not run every function.
SHARES = {
    "metal-sim": (3, "function"),
    "llvm-baseline": (2, "function"),
    "llvm-wide": (2, "function"),
    "jax": (6, "function"),
    "opencl": (6, "file"),
}


def left_out(cases):
    """Of `(test's node id, interpreter)` pairs, the node ids that are not in the sample."""
    by_function, groups, omitted = defaultdict(list), defaultdict(list), set()
    for node, interpreter in cases:
        by_function[node.partition("[")[0], interpreter].append(node)
    for (function, interpreter), nodes in by_function.items():
        # Cases that `COMPLETE` lacks were written for this interpreter, and all of them run.
        if interpreter in SHARES and len(by_function.get((function, COMPLETE), ())) == len(nodes):
            by_file = SHARES[interpreter][1] == "file"
            groups[function.partition("::")[0] if by_file else function, interpreter] += nodes
    for (group, interpreter), nodes in groups.items():
        random.Random(group).shuffle(nodes)
        step = min(SHARES[interpreter][0], len(nodes))
        first = list(SHARES).index(interpreter) % step
        omitted |= set(nodes) - set(nodes[first::step])
    return omitted
