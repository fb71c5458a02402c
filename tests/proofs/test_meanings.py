"""The operators' meanings, and the theories that read them, against onnxruntime."""

import itertools
import math
import random
from dataclasses import replace

import numpy as np
import pytest

z3 = pytest.importorskip("z3")

from concrete import FUNCTIONS, Bits, computed, element, rational  # noqa: E402
from drawn_nodes import MEANING_DRAWS, WITH_MEANING, Node, drawn, edges, ints  # noqa: E402
from meanings import compare, outcome  # noqa: E402
from models import f32  # noqa: E402
from needs import needs_onnxruntime  # noqa: E402

from graphopt.graph.dtypes import FLOATS, DType  # noqa: E402
from graphopt.graph.meanings import elementwise, movement  # noqa: E402
from graphopt.graph.meanings.call import Meaning  # noqa: E402
from graphopt.graph.meanings.elements import apply, choose  # noqa: E402
from graphopt.graph.records import RECORDS  # noqa: E402
from graphopt.graph.signatures import NUMBERS  # noqa: E402
from graphopt.proofs.solver import integers  # noqa: E402
from graphopt.proofs.solver.calls import Call, schema_of  # noqa: E402
from graphopt.proofs.solver.ieee import Ieee  # noqa: E402
from graphopt.proofs.solver.reals import Real, Reals  # noqa: E402

current = needs_onnxruntime("1.32", "the meanings follow its kernels, and older ones crash on invalid nodes")
NAN, INF = math.nan, math.inf
#: The attributes that no meaning reads, and why.
WITHOUT_EFFECT = {
    "momentum": "it serves training, which has no meaning",
    "qk_matmul_output_mode": "it changes only Attention's fourth output, which has no meaning",
    "softmax_precision": "it changes only the rounding",
    "round_mode": "it serves casts to float8, which are unknown functions",
    "saturate": "it serves casts to float8, which are unknown functions",
    "seed": "what Dropout gives in training is left open",
    "stash_type": "it changes only the rounding",
    "storage_order": "it changes only MaxPool's indices, which have no meaning",
}


def test_every_meaning_has_nodes_to_be_tested_on():
    assert set(WITH_MEANING) <= MEANING_DRAWS.keys()


@current
@pytest.mark.parametrize("op", WITH_MEANING)
def test_a_meaning_agrees_with_onnxruntime(op):
    """Operators with more to get wrong get more nodes."""
    schema, found = schema_of(op), {}
    wanted = 2 + 2 * (len(schema.attrs) + len(schema.inputs) - 1)
    for seed in range(40 * wanted):
        found[seed] = outcome(node := drawn(op, seed), seed)
        assert ":" not in found[seed], f"seed {seed}: {node}"
        if [*found.values()].count("agrees") == wanted:
            return
    pytest.fail(f"too few nodes ran: {found}")


def _pool(op, values, opset=18, **attrs):
    return Node(op, opset, [f32([[values]])], attrs)


_X = np.arange(6, dtype=np.float32).reshape(2, 3)
_ROW, _KERNEL = f32([[[1, 2, 3]]]), f32([[[1, 2]]])
RARE = {
    "a window that overhangs": _pool("MaxPool", [1, 2], kernel_shape=(3,), strides=(2,)),
    "no window": _pool("MaxPool", [1, 2], kernel_shape=(3,)),
    "the mean of a window that overhangs": _pool("AveragePool", [1], 8, kernel_shape=(2,), strides=(2,), count_include_pad=1),
    "a pool's automatic padding with a dilation": _pool("MaxPool", [1, 2, 3], kernel_shape=(2,), dilations=(2,), auto_pad="SAME_UPPER"),
    "a Conv's automatic padding with a dilation": Node("Conv", 18, [_ROW, _KERNEL], {"dilations": (2,), "auto_pad": "SAME_UPPER"}),
    "too much output padding": Node("ConvTranspose", 18, [_ROW, _KERNEL], {"output_padding": (1,), "dilations": (2,)}),
    "too large an output shape": Node("ConvTranspose", 18, [_ROW, _KERNEL], {"output_shape": (5,)}),
    "a global pool of -Inf": _pool("GlobalMaxPool", [-INF]),
    "a pool of nothing": Node("GlobalMaxPool", 18, [np.zeros((0, 1, 0), np.float32)]),
    "no positions along an empty axis": Node("ArgMax", 18, [np.zeros((0, 0), np.float32)]),
    "an axis that is reduced twice": Node("ReduceSum", 18, [_X, ints([1, -1])]),
    "an axis that is squeezed twice": Node("Squeeze", 18, [_X[:1], ints([0, -2])]),
    "cutting more than an empty tensor has": Node("Pad", 18, [_X[:0], ints([-1, 0, 2, 0])]),
    "an edge that is cut away": Node("Pad", 18, [_X, ints([0, -3, 0, 0])], {"mode": "edge"}),
    "normalizing nothing": Node("LayerNormalization", 18, [_X[:, :0], f32([])]),
    "a vector as one channel": Node("BatchNormalization", 18, [_X[0], *[f32([2])] * 4]),
    "broadcasting before opset 8": Node("Max", 7, [_X, _X[0]]),
    "the sign of a half's NaN": Node("Sign", 18, [np.array([NAN], np.float16)]),
    **{f"clipping a half's Inf in opset {n}": Node("Clip", n, [np.array([INF, -INF], np.float16)], is_moderate=False) for n in (10, 11, 12, 13)},
    "a NaN in a wide LogSoftmax": Node("LogSoftmax", 18, [np.array([1, NAN, 2])]),
    "Celu of -0": Node("Celu", 18, [f32([-0.0])]),
    "Celu with an alpha of 0": Node("Celu", 18, [f32([1, 0, -1])], {"alpha": 0.0}),
    "shrinking integers": Node("Shrink", 18, [ints([3, -3, 0])], {"bias": 1.5}),
    "two diagonals": Node("Trilu", 18, [_X, ints([0, 0])]),
    "scattering out of range": Node("ScatterND", 18, [_X, ints([[2]]), _X[:1]]),
    "a NaN that Gemm does not read": Node("Gemm", 18, [_X, _X.T, f32([NAN])], {"beta": 0.0}),
    "Where on -0": Node("Where", 18, [np.array([True, False]), f32([-0.0]), f32([-0.0])]),
}  # fmt: skip


@current
@pytest.mark.parametrize("name", RARE)
def test_a_meaning_agrees_on_a_node_that_is_seldom_drawn(name):
    assert compare(RARE[name]) in ("agrees", "both refuse")


@current
@pytest.mark.parametrize("source", sorted(NUMBERS), ids=str)
def test_every_cast_agrees_on_the_edges_of_its_type(source):
    for target in sorted(NUMBERS):
        node = Node("Cast", 21, [edges(source)], {"to": int(target)}, is_moderate=False)
        assert compare(node, most=100) == "agrees" or outcome(node) == "known gap", target


@current
@pytest.mark.parametrize(
    "op", ["ArgMax", "ArgMin", "GlobalMaxPool", "MaxPool", "ReduceMax", "ReduceMin", "Relu"]
)
def test_a_meaning_under_an_option_agrees_with_the_reference_model(op):
    option = "sanitize-relu" if op == "Relu" else "propagate-nan"
    nodes = (replace(drawn(op, seed), options=(option,)) for seed in range(0, 3000, 3))
    with_nan = (
        n for n in nodes if n.opset >= 9 and n.inputs[0].dtype == np.float32 and np.isnan(n.inputs[0]).any()
    )
    found = [outcome(node) for node in itertools.islice(with_nan, 6)]
    assert "agrees" in found and not any(":" in entry for entry in found), found


def test_under_propagate_nan_a_nan_equals_a_nan():
    node = Node("Equal", 18, [f32([NAN, NAN, 1, 0]), f32([NAN, 1, 1, -0.0])], options=("propagate-nan",))
    ((_, _, elements),) = computed(node, is_exact=True)
    assert [z3.is_true(Bits()(x)) for x in elements] == [True, False, True, True]


@pytest.mark.parametrize("op", [op for op in WITH_MEANING if schema_of(op).attrs])
def test_every_attribute_is_read_or_has_no_effect(op, monkeypatch):
    read, plain = {"num_outputs"}, Call._attribute  # `Call.output_count` reads that one by itself
    monkeypatch.setattr(
        Call, "_attribute", lambda call, name, *rest: read.add(name) or plain(call, name, *rest)
    )
    for seed in range(0, 30, 3):
        if not (unread := schema_of(op).attrs.keys() - read - WITHOUT_EFFECT.keys()):
            break
        computed(drawn(op, seed), is_exact=True)
    assert not unread


def _demanding(call):
    call.require(call[0].rank > 2)
    return movement.flatten.compute(call)


@current
@pytest.mark.parametrize(
    ("node", "meaning", "fault"),
    [
        (Node("Relu", 18, [f32([NAN])]), elementwise.plain(lambda x: choose(x > 0, x, 0)), "bits"),
        (Node("Neg", 18, [f32([0])]), elementwise.plain(lambda x: -x + 0), "bits"),
        (Node("Div", 18, [ints([-7]), ints([2])]), elementwise.plain(lambda a, b: (a - 1) / b), "bits"),
        (Node("HardSwish", 18, [_X]), elementwise.activation(lambda x: x * elementwise.clipped(x / 5 + 0.5, 0, 1)), "number"),
        (Node("Transpose", 18, [_X]), elementwise.IDENTITY, "shape"),
        (Node("Flatten", 18, [_X]), Meaning(_demanding), "strict"),
        (Node("Flatten", 18, [_X], {"axis": 3}), elementwise.IDENTITY, "lax"),
    ],
)  # fmt: skip
def test_a_wrong_meaning_is_caught(node, meaning, fault, monkeypatch):
    assert ":" not in outcome(node)
    monkeypatch.setitem(RECORDS, node.op, replace(RECORDS[node.op], meaning=meaning))
    assert outcome(node).startswith(f"{fault}:")


@pytest.mark.parametrize("op", ["Add", "Mul", "Div"])
def test_rough_arithmetic_allows_the_true_results(op):
    """Each unknown result is given the true one for its operands, and then all that is stated must hold."""
    function, dtype = RECORDS[op].function, DType.FLOAT16
    numbers = np.array([NAN, INF, -INF, 0, -0.0, 1, -1, 3, -3, 6e-8, 65504], np.float16)
    exact = Ieee(is_rough=False)

    class Rough(Ieee):
        def unknown(self, made, args):
            found = exact.float_operation(made, args)
            return z3.If(z3.fpIsNaN(found), exact(element(1, dtype)), found)  # a NaN is never taken from here

    for a, b in itertools.product(numbers, repeat=2):
        with np.errstate(all="ignore"):
            claim = apply(
                "Same", apply(op, element(a, dtype), element(b, dtype)), element(function(a, b), dtype)
            )
        rough = Rough(is_rough=True)
        assert z3.is_true(z3.simplify(z3.And(rough(claim), *rough.facts))), (a, b)


def test_the_facts_about_products_and_quotients_of_sizes_are_true():
    a, b = z3.Ints("a b")
    first, second = z3.Var(0, z3.IntSort()), z3.Var(1, z3.IntSort())
    for _, facts in (integers._product(a, b), integers._quotient(a, b)):
        real = z3.substitute_funs(facts, (integers._TIMES, first * second), (integers._OVER, z3.If(second == 0, 0, first / second)))  # fmt: skip
        for x, y in itertools.product(range(-5, 8), repeat=2):
            assert z3.is_true(z3.simplify(z3.substitute(real, (a, z3.IntVal(x)), (b, z3.IntVal(y))))), (x, y)


def test_the_facts_about_rising_functions_are_true():
    """Exp and Log are also asked at each other's results, where a table keeps them exact inverses."""
    points = [0, 1, -1, 0.5, -0.5, 2.75, random.Random(0).uniform(-3, 3)]
    table = {(name, x): FUNCTIONS[name](x) for name in ("Erf", "Exp", "Tanh") for x in points}
    table |= {("Log", table["Exp", x]): x for x in points} | {("Log", 0): 5, ("Log", -1): -5}
    theory, known = Reals((), has_range=False), []
    for (name, x), result in random.Random(0).sample([*table.items()], len(table)):
        theory._rising(name, Real(rational(x)))
        known.append((theory.uses[name][-1][1], rational(result)))
    assert z3.is_true(z3.simplify(z3.substitute(z3.And(theory.facts), *known)))


@pytest.mark.parametrize("dtype", sorted(FLOATS), ids=str)
def test_an_element_comes_back_from_the_solver_as_it_went_in(dtype):
    theory, solver = Ieee(is_rough=False), z3.SimpleSolver()
    solver.check()
    for number in edges(dtype):
        assert repr(theory.value(solver.model(), element(number, dtype))) == repr(float(number))
