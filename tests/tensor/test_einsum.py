import numpy as np
import pytest

import gpudsl as gd
from gpudsl.testing.conformance.definitions import DTYPES, assert_same
from gpudsl.testing.conformance.subject import Subject

CASES = [
    ("ij,jk", (3, 4), (4, 5)),
    ("ij , jk -> ki", (3, 4), (4, 5)),
    ("ji", (3, 4)),
    ("bA,a", (2, 3), (4,)),
    ("ii", (4, 4)),
    ("iji->ij", (3, 2, 3)),
    ("iii,ij->j", (3, 3, 3), (3, 2)),
    ("ijij->", (2, 3, 2, 3)),
    (",i->i", (), (3,)),
    ("", ()),
    ("i,i", (5,), (5,)),
    ("bhqd,bhkd->bhqk", (2, 3, 7, 6), (2, 3, 9, 6)),
    ("...ij,...jk", (2, 1, 3, 4), (5, 4, 2)),
    ("i...,...i->...", (3, 2, 4), (4, 3)),
    ("a...a->...a", (2, 3, 4, 2)),
    ("i...->i", (3,)),
    ("ij,ij->j", (1, 4), (3, 4)),
    ("ij,jk->ik", (3, 1), (4, 5)),
    ("ij,jk->ik", (3, 0), (0, 5)),
    ("ij,j->i", (0, 3), (3,)),
    ("ij,j->i", (2, 1), (0,)),
    ("ij,kl->", (2, 3), (4, 5)),
    ("ab,bc,cd,da->", (2, 3), (3, 4), (4, 5), (5, 2)),
    ("pi,qj,ijkl,rk,sl->pqrs", (2, 3), (2, 3), (3, 3, 3, 3), (2, 3), (2, 3)),
]


def whole(random, shape, dtype=np.int64):
    return random.integers(-3 * (dtype is not gd.bool), 3, shape).astype(dtype)


def random_case(random):
    sizes = dict(zip("abcdeF", random.integers(1, 5, 6), strict=True))
    terms = [random.choice(list(sizes), random.integers(5)) for _ in range(random.integers(1, 5))]
    output = [
        each for each in random.permutation(np.unique(np.concat(terms))) if random.random() < 0.4
    ]
    shapes = []
    for term in terms:
        own = {each: 1 if random.random() < 0.1 else size for each, size in sizes.items()}
        shapes.append([own[each] for each in term])
    return ",".join(map("".join, terms)) + "->" + "".join(output), *shapes


@pytest.mark.parametrize(("target", "count"), [("cpu", 400), ("llvm", 25)])
def test_subscripts(target, count):
    random = np.random.default_rng(0)
    shapes = [*CASES, *(random_case(random) for _ in range(count))]
    cases = [(text, *(whole(random, shape) for shape in rest)) for text, *rest in shapes]
    results = Subject(target)(lambda cases: [gd.einsum(*case) for case in cases], cases)
    for case, got in zip(cases, results, strict=True):
        assert_same(got, np.einsum(*case), case[0])


def test_lists_of_labels():
    def forms(xp, a, b):
        return [
            xp.einsum(a, [5, 1], b, [1, 0]),
            xp.einsum(a, [0, 1], b, (1, 2), [2, 0]),
            xp.einsum(a, [..., 1], [1, ...]),
            xp.einsum(a, [1, 0], optimize="greedy"),
        ]

    a, b = np.arange(6).reshape(2, 3), np.arange(12).reshape(3, 4)
    for got, want in zip(
        Subject("cpu")(lambda *xs: forms(gd, *xs), a, b), forms(np, a, b), strict=True
    ):
        assert_same(got, want)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_dtype_is_kept_and_half_types_are_rounded_once(dtype):
    random = np.random.default_rng(1)
    xs = [whole(random, shape, dtype) for shape in [(3, 700), (700, 90), (90, 2, 2)]]
    wide = [x.astype(np.float64 if gd.isdtype(dtype, "real floating") else dtype) for x in xs]
    got = Subject("cpu")(lambda xs: gd.einsum("ij,jk,klm->il", *xs), xs)
    assert_same(got, np.einsum("ij,jk,klm->il", *wide).astype(dtype))


def plan(text, *shapes):
    specs = [gd.Spec(shape, gd.float32) for shape in shapes]
    return gd.explain(lambda *xs: gd.einsum(text, *xs), *specs, on="llvm").unwrap()


def test_a_contraction_reaches_the_matmul_specialist():
    made = plan("bqhd,bkhd->bhqk", (2, 64, 4, 32), (2, 96, 4, 32))
    assert [kernel.emitter for kernel in made.kernels] == ["matmul"]


@pytest.mark.parametrize("text", ["ij,jk,k->i", "ij,jk,i->k", "ij,kl,j,k->", "ij,kl,jk->"])
def test_the_order_avoids_large_products(text):
    n, terms = 1000, text.partition("->")[0].split(",")
    assert plan(text, *((n,) * len(term) for term in terms)).flops < 20 * n**2
