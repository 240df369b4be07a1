"""`--sample`: the slow interpreters run a covering sample of each test's cases.

Every case still runs on `cpu`, `llvm` and `cuda-sim`, and every test function still runs on each
interpreter. A function's cases are shuffled, with its name as the seed, and dealt out in turn, so
the sample is the same in every run and does not change when other functions are added.
"""

import random
from collections import defaultdict

# Each runs one case in so many. `cuda-sim` is the GPU dialect that runs all, since it has float64.
ONE_IN = {"metal-sim": 3, "llvm-baseline": 2, "llvm-wide": 2, "jax": 6, "opencl": 6}


def left_out(cases):
    """Of `(function's name, interpreter, item)` triples, the items that are not in the sample."""
    groups = defaultdict(list)
    for function, interpreter, item in cases:
        groups[function, interpreter].append(item)
    omitted = []
    for (function, interpreter), items in groups.items():
        # A function with other cases for each interpreter is about that interpreter.
        if interpreter in ONE_IN and len(groups.get((function, "cuda-sim"), ())) == len(items):
            random.Random(function).shuffle(items)
            hands = min(ONE_IN[interpreter], len(items))
            hand = list(ONE_IN).index(interpreter) % hands
            omitted += [item for turn, item in enumerate(items) if turn % hands != hand]
    return omitted
