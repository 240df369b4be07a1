"""Random choices: their distributions, weights of zero, and weights that are refused."""

import numpy as np
import pytest
from scipy import special, stats

import gpudsl as gd
from gpudsl import InvalidArgument, random
from gpudsl.random import sampling
from gpudsl.testing.conformance.definitions import assert_same
from gpudsl.testing.conformance.subject import Subject, value

INF, NAN, HUGE = np.inf, np.nan, float(np.finfo(np.float32).max)
KEY = random.key(2025)
UNLIKELY = 1e-3  # The seeds are fixed, so a test that passes once always does.
cpu = Subject("cpu")


def assert_distributed(draws, weights):
    weights = np.array(weights, float)
    counts, is_possible = np.bincount(draws.ravel(), minlength=len(weights)), weights > 0
    assert not counts[~is_possible].any()
    expected = weights[is_possible] / weights.sum() * draws.size
    assert stats.chisquare(counts[is_possible], expected).pvalue > UNLIKELY


def test_every_interpreter_chooses_the_same_and_refuses_bad_weights(subject):
    def draw(key, logits, weights, p):
        return [
            random.categorical(key, logits, shape=(20, 2)),
            random.choice(key, 4, 40, p=weights),
            random.bernoulli(key, p, 40),
            random.permutation(key, 40),
        ]

    key, logits = cpu(lambda: KEY), np.float32([[0, -INF, 1], [-INF, 2, 2]])
    given = [key, logits, np.float32([0, 4, 1, 0]), 0.3]
    for got, expected in zip(subject(draw, *given), cpu(draw, *given), strict=True):
        assert_same(got, expected)
    for place, bad, words in [
        (1, np.float32([[0, 0, 1], [0, NAN, INF]]), "categorical: .* no NaN"),
        (1, np.float32([[-INF] * 3, [0, 0, 1]]), "categorical: .* above -inf"),
        *((2, np.float32([0, 0, x, 0]), "choice: the weights") for x in (0, NAN, INF)),
        (2, np.float32([1, 1, -1e-9, 1]), "choice: the weights"),
        *((3, x, "bernoulli: p") for x in (-0.1, 1 + 1e-12, NAN)),
    ]:
        with pytest.raises(InvalidArgument, match=words) as caught:
            subject(draw, *given[:place], bad, *given[place + 1 :])
        assert caught.value.where == f"{__file__}:{draw.__code__.co_firstlineno + 1 + place}"


def test_a_bad_row_under_vmap_names_its_lane():
    logits = np.float32([[0, 1], [0, 1], [NAN, 1], [NAN, 1]])
    with pytest.raises(InvalidArgument, match="no NaN") as caught:
        cpu(gd.vmap(random.categorical), cpu(lambda: random.split(KEY, 4)), logits)
    assert caught.value.lane == 2


@pytest.mark.parametrize(
    "logits",
    [
        np.float32([-INF, 0, 1, -2, -INF, 0.5]),
        np.float32([HUGE, -HUGE, HUGE]),
        np.float32([-HUGE, -INF, -HUGE]),
        np.float16([2048, 2046, 2048]),
        np.float64([1e12, 1e12 + 1]),
        np.int32([0, 1, 2]),
    ],
)
def test_categorical_follows_the_softmax(logits):
    draws = cpu(lambda x: random.categorical(KEY, x, shape=20_000), logits)
    assert draws.dtype == np.int64
    assert_distributed(draws, special.softmax(logits.astype(float)))


def test_infinite_logits_share_the_draws():
    assert_distributed(cpu(lambda: random.categorical(KEY, [INF, 9, INF], 0, 999)), [1, 0, 1])


@pytest.mark.parametrize(
    "weights",
    [
        np.float32([0, 0.1, 0, 0.6, 0.3, 0]),
        np.float32([HUGE, 0, HUGE / 2, HUGE]),
        np.float64([1e-300, 3e-300, 0]),
        np.int64([5, 0, 1]),
        np.array([True, False, True]),
    ],
)
def test_choice_follows_the_weights(weights):
    def draw(p):
        return [random.choice(KEY, len(p), (100, 200), p=each) for each in (p, weights)]

    of_tensor, of_host_data = cpu(draw, weights)
    assert_same(of_tensor, of_host_data)
    assert_distributed(of_tensor, weights)


def test_a_weight_of_zero_is_not_drawn_at_either_end_of_the_random_numbers(monkeypatch):
    def extremes(key, shape, dtype):
        return gd.broadcast_to(np.array([0, 2**64 - 1], dtype)[:, None], shape)

    monkeypatch.setattr(sampling, "bits", extremes)
    monkeypatch.setattr(sampling, "integers", lambda key, shape, low, high: [low, high - 1])
    weights = np.float32([0, 0, *np.full(3000, 0.1), 0])
    assert cpu(lambda p: random.choice(KEY, 3003, 2, p=p), weights).tolist() == [2, 3001]
    assert cpu(lambda: random.categorical(KEY, [-INF, -HUGE, -INF], shape=2)).tolist() == [1, 1]
    assert cpu(lambda: random.bernoulli(KEY, [0, 1], (2, 2))).tolist() == [[False, True]] * 2


def test_choice_takes_no_memory_for_each_draw_and_category():
    def draw(p):
        return random.choice(KEY, 50_000, 10_000, p=p)

    plan = value(gd.explain(draw, gd.Spec(50_000, gd.float32), on="llvm"))
    assert plan.peak_bytes < 64 * (50_000 + 10_000)


def test_uniform_choices_and_bools():
    p = np.float16([0, 0.01, 0.5, 1])
    chosen, bools = cpu(
        lambda p: (random.choice(KEY, 7, 9999), random.bernoulli(KEY, p, (9999, 4))), p
    )
    assert_distributed(chosen, np.ones(7))
    assert bools.dtype == bool
    for column, each in zip(bools.T, p.astype(float), strict=True):
        assert stats.binomtest(int(column.sum()), 9999, each).pvalue > UNLIKELY


def test_every_permutation_is_as_likely():
    orders = cpu(lambda: random.permutation(random.split(KEY, 6000), 4))
    assert (np.sort(orders) == np.arange(4)).all()
    assert_distributed(np.unique(orders, axis=0, return_inverse=True)[1], np.ones(24))
    x = np.arange(12.0).reshape(3, 4)
    assert_same(cpu(lambda: random.permutation(random.split(KEY)[1], x, 1)), x[:, orders[1]])
    assert cpu(lambda: random.permutation(KEY, 0)).shape == (0,)


def test_leading_axes_of_a_key_lead_the_result():
    keys, x = random.split(KEY, 3), np.float32([[0.1, 0.5, 0.9, 0.3], [0.7, 0.2, 0.4, 0.6]] * 2)

    def draw(key):
        return [
            random.categorical(key, x, axis=0),
            random.choice(key, 4, (2, 5), p=x[0]),
            random.bernoulli(key, x),
            random.permutation(key, x, axis=1),
        ]

    for together, *each in zip(*cpu(lambda: [draw(keys), *map(draw, keys)]), strict=True):
        assert_same(together, np.stack(each))
    paired = cpu(lambda: random.categorical(keys, x[:3], shape=()))
    assert_same(paired, cpu(lambda: gd.vmap(random.categorical)(keys, x[:3])))
