"""What a node does to numbers, as far as the choice of a region's tests depends on it."""

from collections.abc import Iterable

import numpy as np

from graphopt.graph.dtypes import FLOATS
from graphopt.graph.ir import Node
from graphopt.graph.properties import Kind, Trait
from graphopt.graph.records import UNKNOWN, record_of


def with_nested(nodes: Iterable[Node]) -> list[Node]:
    return [n for node in nodes for n in (node, *(n for graph in node.subgraphs() for n in graph.walk()))]


def only_moves(node: Node) -> bool:
    """Whether it treats all numbers alike, so that one test shows as much as many."""
    record = record_of(node)
    is_plain = record.moves and record.function not in (np.where, np.nan_to_num)
    return (is_plain and "reduction" not in node.attrs) or Trait.READS_SHAPE in record.traits


def is_opaque(node: Node) -> bool:
    """Whether it may decide inside, in ways that graphopt has no record of: a tree, a lookup, a filter."""
    record = record_of(node)
    if (
        node.op.partition(".")[0] in ("NonMaxSuppression", "Trilu", "tril", "triu")
        or record.kind is Kind.CONTAINER
    ):
        return True
    if node.domain == "aten":  # most calls have no record, and those that give floats are plain layers
        return record is UNKNOWN and any(value.dtype not in FLOATS and value.shape for value in node.outputs)
    return record.kind is Kind.OTHER and record.shape is None and not node.subgraphs()


def accumulates(node: Node) -> bool:
    """Whether its result can grow with a dynamic size, so that short operands say nothing of its range."""
    is_sum = Trait.ACCUMULATES in record_of(node).traits or node.op.startswith("sum.")
    shape = node.inputs[0].shape if node.inputs and node.inputs[0] else ()
    return is_sum and (shape is None or not all(isinstance(size, int) for size in shape))


def decides(node: Node) -> bool:
    """Whether it has a threshold, a step or a branch, which ordinary numbers may never cross."""
    record, source = record_of(node), node.input(0)
    if Trait.CONVERTS in record.traits:
        return bool(source and node.outputs and source.dtype is not node.output.dtype)
    return (
        record.kind in (Kind.COMPARISON, Kind.PARAMETRIC, Kind.QUANTIZER)
        or bool(record.traits & Trait.STEPPED or record.activation or node.subgraphs())
        or record.function in (np.maximum, np.minimum, np.where, np.isnan, np.isinf, np.nan_to_num)
        or is_opaque(node)
        or node.op in ("Mod", "Shrink", "ThresholdedRelu")
    )


def computes(node: Node) -> bool:
    """Whether it does arithmetic on floats."""
    return not only_moves(node) and any(v.dtype in FLOATS or not v.dtype for v in node.outputs)


def is_heavy(node: Node) -> bool:
    """Whether it is a layer whose results can be any numbers."""
    return record_of(node).kind is Kind.HEAVY or bool(node.subgraphs()) or node.domain not in ("", "aten")


def discards(node: Node) -> bool:
    """Whether a change of its operands can leave its result as it was."""
    record = record_of(node)
    selects = record.kind is Kind.SELECTION or record.traits & Trait.DROPS_NAN
    saturates = record.traits & Trait.LIMIT_AT_INF and record.kind is Kind.UNARY
    return bool(selects or saturates) or decides(node)
