"""Recognize the test that sets a softmax's wholly masked rows apart."""

import math

from graphopt.graph.ir import Value
from graphopt.graph.ranges.relations import is_same, row_statistic, source
from graphopt.graph.ranges.step import Known, Step


def finds_masked_rows(known: Known, condition: Value, weights: Value) -> bool:
    """Whether `weights` is a softmax that is NaN only where this test of the rows' maximum holds."""
    test, softmax = source(known, condition)[1], source(known, weights)[1]
    if not (test and softmax and softmax.op == "Softmax" and test.op in ("Equal", "Less")):
        return False
    top, bound, scores = test.input(0), test.input(1), softmax.input(0)
    if not (top and bound and scores and (row := row_statistic(known, top))):
        return False
    x, limit = known.of(scores), known.of(bound).number
    if limit is None or (limit == -math.inf) != (test.op == "Equal") or not scores.shape:
        return False
    step = Step(softmax, known, known.of)
    axes = step.from_end([step.attr("axis")])
    return (
        row.node.op == "ReduceMax"
        and is_same(known, row.value(0), scores)
        and row.reduced_axes() == axes
        and (known.opset >= 13 or axes == (-1,))
        and not (x.may_be_nan or x.spoilt or x.highest == math.inf)
    )
