"""The rewrite engine: what it does for every pass."""

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.graph import node
from gpudsl.graph.freeze import define
from gpudsl.graph.graph import Graph, Step
from gpudsl.graph.node import Placeholder, apply
from gpudsl.graph.primitives import Branch, Call, CheckIndex, Input, Iota, Loop, Map, Result, Sort
from gpudsl.graph.rewrite import Rule, rewrite
from gpudsl.passes.calls import inline_call
from gpudsl.tensor.operands import node_of

F32 = np.dtype(np.float32)
X = np.float32([1, -2, 3])


def graph_of(f):
    return define(lambda x: [node_of(f(gd.Tensor(x)))], Placeholder(X.shape, F32))


def names(graph):
    return [step.name for _, step, _ in graph.nested(calls=True) if step.operands]


def abs_to_negative(rewriter, step):
    return rewriter.keep(step._replace(op=Map("negative"))) if step.op == Map("abs") else None


RULES = [Rule(Map, abs_to_negative)]


def test_a_graph_with_nothing_for_the_rules_is_not_copied():
    graph = graph_of(gd.abs)
    assert rewrite(graph, [Rule(Sort, abs_to_negative)]) is graph


def test_the_first_rule_that_does_not_decline_wins():
    rules = [Rule(Map, lambda *_: None), *RULES, Rule(Map, lambda _, step: step.operands[0])]
    assert names(rewrite(graph_of(lambda x: gd.exp(abs(x))), rules)) == ["negative"]


def test_with_cse_equal_steps_become_one_with_the_origins_of_both():
    graph = graph_of(lambda x: abs(x) + -x)
    assert names(rewrite(graph, RULES)) == ["negative", "negative", "add"]
    result = rewrite(graph, RULES, cse=True)
    assert names(result) == ["negative", "add"]
    assert {graph.step_at(path).name for path in result.origins[1]} == {"abs", "negative"}


def test_dead_steps_go_unless_they_may_fail():
    i64 = np.dtype(np.int64)
    steps = [
        Step(Iota(), (), (3,), i64),
        Step(Map("abs"), (0,), (3,), i64),
        Step(CheckIndex(0, 2), (0,), (3,), i64),
    ]
    assert names(rewrite(Graph(tuple(steps), (0,)), RULES)) == ["checkindex"]


def test_it_enters_every_kind_of_body_and_origins_last_through_passes():
    def f(x):
        inner = Call("inner", graph_of(gd.abs))
        looped = gd.fori_loop(0, 2, lambda _, y: gd.cond(y[0] > 0, gd.abs, gd.exp, y), x)
        return gd.Tensor(*node.call(inner, [node_of(looped)]))

    graph = graph_of(f)
    assert {Loop, Branch, Call} <= graph.op_types
    result = rewrite(graph, RULES)
    assert (names(result).count("negative"), names(result).count("abs")) == (2, 0)
    result = rewrite(result, [Rule(Call, inline_call)])
    origins = [
        owner.origins[path[-1]] for path, step, owner in result.nested() if step.name == "negative"
    ]
    blamed = [(len(path), graph.step_at(path).name) for (path,) in origins]
    assert blamed == [(5, "abs"), (1, "inner")]


def test_a_loop_inside_an_inlined_call_is_blamed_on_the_call():
    inner = Call("inner", graph_of(lambda x: gd.fori_loop(0, 2, lambda _, y: abs(y), x)))
    graph = graph_of(lambda x: gd.Tensor(*node.call(inner, [node_of(x)])))
    result = rewrite(rewrite(graph, [Rule(Call, inline_call)]), RULES)
    found = {x for path, step, owner in result.nested() for x in owner.origins[path[-1]]}
    assert found == {(0,), (1,)}


def test_a_rule_may_replace_each_result_of_a_step():
    pair = Call(
        "pair", define(lambda x: [apply("abs", x), apply("exp", x)], Placeholder((3,), F32))
    )
    graph = define(lambda x: node.call(pair, [x])[::-1], Placeholder((3,), F32))
    result = rewrite(graph, [Rule(Call, inline_call), *RULES])
    assert Result not in result.op_types
    assert [result.steps[output].name for output in result.outputs] == ["exp", "negative"]


def test_origins_are_no_part_of_a_graphs_value():
    graph = graph_of(gd.exp)
    result = rewrite(graph, RULES)
    assert result.origins
    assert (result, hash(result)) == (graph, hash(graph))


@pytest.mark.parametrize(
    "wrong",
    [
        lambda step: step._replace(shape=(4,)),
        lambda step: step._replace(op=Map("add")),
        lambda step: step._replace(op=Input(0), operands=(), shape=(2,)),
    ],
)
def test_an_invalid_result_names_the_rule_when_validation_is_on(wrong, monkeypatch):
    def careless(rewriter, step):
        return rewriter.keep(wrong(step))

    with pytest.raises(gd.KernelFailed, match=r"careless.*invalid graph: step"):
        rewrite(graph_of(gd.abs), [Rule(Map, careless)])
    monkeypatch.delenv("GPUDSL_VALIDATE")
    rewrite(graph_of(gd.abs), [Rule(Map, careless)])
