"""Random numbers as pure functions of a key, which is a uint32 tensor whose last axis has length 2.

Element `n` of a result is made from the Threefry-2x32 hash of `n` under the key (Salmon, Moraes,
Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3", 2011). So use each key for one
thing, and get more from `split` or `fold_in`. Leading axes of a key become those of the result.
"""

from gpudsl.random.distributions import bits, integers, normal, uniform
from gpudsl.random.keys import Key, fold_in, key, split
from gpudsl.random.sampling import bernoulli, categorical, choice, permutation

__all__ = [
    "Key",
    "bernoulli",
    "bits",
    "categorical",
    "choice",
    "fold_in",
    "integers",
    "key",
    "normal",
    "permutation",
    "split",
    "uniform",
]
