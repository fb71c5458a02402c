"""The choice of nodes to convert, against trying every choice."""

import itertools
import random

import pytest

from graphopt.graph.dtypes import DType
from graphopt.graph.inference import infer
from graphopt.graph.ir import Graph, Model, Port
from graphopt.precision.operands import slots_of
from graphopt.precision.placement import place
from graphopt.precision.retype import retype


def casts(graph, narrow):
    values = [*graph.inputs, *(node.output for node in graph.nodes)]
    return sum(len({node in narrow for node in (value.producer, *value.uses)}) - 1 for value in values)


@pytest.mark.parametrize("seed", range(40))
def test_no_choice_needs_fewer_casts(seed):
    rng, graph = random.Random(seed), Graph()
    values = [graph.add_input(Port("x", DType.FLOAT32, (2, 2)))]
    for op in rng.sample(["Add"] * 7 + ["MatMul"] * 3 + ["Sub"] * 3, 13):
        values.append(graph.add(op, rng.choices(values[-4:], k=2)).output)
    for value in values:
        if not value.uses:
            graph.add_output(value, Port(f"y{len(graph.outputs)}", DType.FLOAT32))
    infer(model := Model(graph, {"": 18}))
    free = {n: slots_of(n, 18, DType.FLOAT32, DType.FLOAT16) for n in graph.nodes if n.op != "Sub"}
    heavy, light = ([n for n in free if n.op == op] for op in ("MatMul", "Add"))
    choices = (itertools.compress(light, flags) for flags in itertools.product((0, 1), repeat=len(light)))
    fewest = min(casts(graph, {*heavy, *choice}) for choice in choices)
    plan = place(model, free)
    assert set(heavy) <= plan.keys()
    retype(model, plan, DType.FLOAT32, DType.FLOAT16)
    assert model.operator_counts()["Cast"] == fewest
