"""The rules of type promotion are proved against their stated meaning, and wrong edits of them are not."""

import math
from functools import reduce
from itertools import combinations
from random import Random

import numpy as np
import pytest

pytest.importorskip("z3")

from graphopt.graph.dtypes import HALVES, DType
from graphopt.graph.ir import Graph, Value, constant
from graphopt.graph.signatures import NEWEST_OPSET, NUMBERS
from graphopt.graph.tensor import Tensor
from graphopt.parity.reference.promoted import result_type
from graphopt.proofs.counterexample import Counterexample
from graphopt.proofs.solver.ill_typed import reads_only_types
from graphopt.proofs.solver.promotion import prove_promotion
from graphopt.rewrites.catalog import topic_rules
from graphopt.rewrites.draft import Draft
from graphopt.rewrites.folder import FOLDER
from graphopt.rewrites.helpers.promotion import stays_wide
from graphopt.rewrites.language.parse import parse_rules
from graphopt.rewrites.promotion.lattice import NoCommonTypeError, tensors_type
from graphopt.rewrites.standings import Standing

RULES = {rule.name.removeprefix("promote-"): rule for rule in topic_rules("types")}


def edited(name, old, new):
    assert old in RULES[name].text
    return parse_rules(RULES[name].text.replace(old, new), str(FOLDER / "types.rules"), "types")[0]


@pytest.mark.parametrize(
    "name", ["bool-and", "bool-not", "accumulating", "normalizing", "rounding", "to-first"]
)
def test_a_rule_is_proved(name):
    assert prove_promotion(RULES[name], math.inf) == Standing("proved", "all values, sizes and ranks")


def test_every_rule_reads_only_types():
    assert all(map(reads_only_types, RULES.values()))


def test_other_casts_that_give_the_same_bits_are_proved():
    rule = edited("accumulating", "cast_all(xs, i64)", "cast_all(cast_all(xs, u64), i64)")
    assert prove_promotion(rule, math.inf).level == "proved"


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("bool-or", "=> Or(a, b)", "=> Xor(a, b)"),
        ("bool-not", "=> Not(x)", "=> x"),
        ("factor", " and stays_wide(s, t)", ""),
        ("dividend", "Cast(s, to=f32)", "Cast(Cast(s, to=t), to=f32)"),
        ("whole-quotient", "cast_all(xs, common_type(xs))", "cast_all(xs, i64)"),
        ("normalizing", " and all_of_type(weights, f32)", ""),
        ("to-float", "cast_all(xs, f32)", "cast_all(cast_all(xs, f16), f32)"),
        ("accumulating", "cast_all(xs, i64)", "cast_all(cast_all(xs, i8), i64)"),
        ("logical", "cast_all(xs, bool)", "cast_all(cast_all(xs, u8), bool)"),
        ("to-first", "cast_all(others, dtype(x))", "cast_all(cast_all(others, f16), dtype(x))"),
        ("common", "common_type(xs)", "f32"),
    ],
)
def test_a_wrong_edit_is_refuted(name, old, new):
    assert isinstance(prove_promotion(edited(name, old, new), math.inf), Counterexample)


@pytest.mark.parametrize(
    ("name", "old", "new", "reason"),
    [
        ("rounding", "not is_float(x)", "is_float(x) and is_integer(x)", "fires on no"),
        # Floor takes float32 in every opset.
        ("rounding", "not is_float(x)", "dtype(x) == f32", "fires on no"),
        # An earlier rule takes each of these nodes.
        ("bool-xor", "BitwiseXor(a, b) =>", "BitwiseOr(a, b) =>", "fires on no"),
        # It is wrong only on a rank that no case has.
        ("rounding", "not is_float(x)", "not is_float(x) or rank(x) == 5", "more of a node"),
        ("bool-not", "=> Not(x)", "=> Not(Cast(Cast(x, to=u8), to=bool))", "cannot follow"),
    ],
)
def test_what_the_cases_do_not_show_is_not_proved(name, old, new, reason):
    found = prove_promotion(edited(name, old, new), math.inf)
    assert found.level == "tested" and reason in found.detail


def test_a_proof_that_runs_out_of_time_is_none():
    assert prove_promotion(RULES["common"], -math.inf) == Standing("tested", "the solver ran out of time")


def test_two_operands_decide_the_common_type_of_any_number():
    """So short lists can stand for long ones."""
    rng, types = Random(0), sorted(NUMBERS)
    for _ in range(3000):
        pool = rng.sample(types, rng.randint(1, 5))
        values = [Value() for _ in range(rng.randint(3, 9))]
        for value in values:
            value.dtype, value.shape = rng.choice(pool), rng.choice([(), (), (2,), (1, 3), None])
        try:
            common = tensors_type(values)
        except NoCommonTypeError:
            continue
        assert common is result_type(values)
        assert any(result_type(pair) is common for pair in combinations(values, 2))


@pytest.mark.parametrize("half", sorted(HALVES))
def test_a_constant_factor_is_narrowed_only_if_the_half_holds_it(half):
    """The proof assumes this of `stays_wide`."""
    draft = Draft(Graph().add("Mul"), NEWEST_OPSET)
    numbers = [2.0**k * (1 + 2.0**-j) for k in (-150, -133, -25, -14, 0, 8, 11, 16, 127) for j in range(26)]
    with np.errstate(all="ignore"):
        for dtype in sorted(NUMBERS):
            for number in np.array([*numbers, 0, -0.0, -1, 65504, np.inf, np.nan]).astype(dtype.numpy):
                wide = np.float32(number)
                back = reduce(lambda x, t: x.astype(t.numpy), (half, DType.FLOAT32), wide)
                is_wide = stays_wide(draft, constant(Tensor.of(np.array(number))), half)
                assert is_wide or back == wide or np.isnan(wide)
