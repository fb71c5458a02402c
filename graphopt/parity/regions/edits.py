"""Find the constants and attributes that differ between nodes which are otherwise the same.

Such an edit nearly always means something. If no test shows what, the tests have missed it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphopt.graph.attributes import default_of
from graphopt.graph.dtypes import FLOATS, HALVES, LARGEST, PRECISION, Array, DType
from graphopt.graph.ir import Model, Node
from graphopt.graph.properties import Kind, Trait
from graphopt.graph.records import record_of
from graphopt.graph.shapes.facts import MAX_ELEMENTS
from graphopt.graph.signatures import signature_of
from graphopt.graph.tensor import Tensor
from graphopt.parity.difference import ELEMENTWISE
from graphopt.parity.operands import attributes
from graphopt.parity.regions.kinds import decides, is_opaque, with_nested
from graphopt.parity.regions.structure import Region, Structure

#: The same axis can be counted from either end, and kept or dropped.
_AXES = frozenset({"axis", "axes", "dim", "dims", "keepdims"})


@dataclass(frozen=True, slots=True)
class Edit:
    #: The first model's node, and what it and its counterpart hold.
    node: Node
    ours: Array
    theirs: Array

    def changed(self) -> list[Any]:
        """Some of the numbers or strings that only one of the two has."""
        if max(self.ours.size, self.theirs.size) > 1 << 16:
            return []
        return sorted({*self.ours.ravel().tolist()} ^ {*self.theirs.ravel().tolist()}, key=repr)[:8]


def is_same_graph(region: Region) -> bool:
    """Whether both sides apply the same operators to the same operands."""
    sides = with_nested(region.ours), with_nested(region.theirs)
    ours, theirs = (
        [(n.op, [region.sources.get(v) for v in n.inputs if v and not v.const]) for n in side]
        for side in sides
    )
    return ours == theirs


def swapped_in_body(region: Region) -> Node | None:
    """The one node of a subgraph whose operator differs, if that is all."""
    ours, theirs = with_nested(region.ours), with_nested(region.theirs)
    swapped = [one for one, other in zip(ours, theirs, strict=False) if one.op != other.op]
    if len(ours) != len(theirs) or len(swapped) != 1 or not swapped[0].graph.parent:
        return None
    (node,) = swapped
    # Without a reader that may discard the result, the tests of the whole subgraph have covered it.
    later = (other for other in ours if other.graph is node.graph and other.rank > node.rank)
    return node if any(map(decides, later)) else None


def edits(region: Region, structure: Structure) -> list[Edit]:
    """Whole numbers that only say how to arrange elements are left out: the sweep of sizes judges those."""
    is_same, sides = is_same_graph(region), (with_nested(region.ours), with_nested(region.theirs))
    ours, theirs = ([node for node in side if is_same or is_opaque(node)] for side in sides)
    if [node.op for node in ours] != [node.op for node in theirs]:
        return []
    found, unshared = [], region.unshared()
    for one, other in zip(ours, theirs, strict=True):
        schemas = signature_of(one, structure.a.opset), signature_of(other, structure.b.opset)
        is_strict = schemas[0] is schemas[1] and (is_opaque(one) or record_of(one).kind is Kind.COMPARISON)
        for u, v in zip(one.inputs, other.inputs, strict=False):
            if u and v and u.const and v.const and u.dtype is v.dtype and not unshared.isdisjoint((u, v)):
                is_data = u.shape == v.shape and (u.dtype in FLOATS or u.const.size > MAX_ELEMENTS)
                is_table = u is one.inputs[0] and any(map(is_opaque, ours))
                # Between other nodes, a layer's weights may have changed because those were folded in.
                if (is_data or is_strict or is_table) and (is_same or u.const.size <= MAX_ELEMENTS):
                    edit = Edit(one, u.const.array(), v.const.array())
                    found += [edit] * _differs(edit, ELEMENTWISE.get(u.dtype, 0.0))
        given = attributes(one), attributes(other)
        own = []
        for name in sorted({*given[0], *given[1]} - _AXES):
            a, b = (
                _plain(each.get(name, default_of(s, name))) for each, s in zip(given, schemas, strict=True)
            )
            has_window = schemas[0] is schemas[1] and name == "ceil_mode" and _is_dynamic(one)
            if is_strict or has_window or a.dtype.kind == b.dtype.kind == "f":
                own += [edit] if _differs(edit := Edit(one, a, b), ELEMENTWISE[DType.FLOAT32]) else []
        found += [] if _is_reordered(own) else own
    return found


def _is_reordered(lists: list[Edit]) -> bool:
    """Whether the lists are the columns of one table, such as keys and values, in another order of rows."""
    if len(lists) < 2 or len({x.size for edit in lists for x in (edit.ours, edit.theirs)}) > 1:
        return False
    ours = zip(*(edit.ours.ravel().tolist() for edit in lists), strict=True)
    return sorted(ours) == sorted(zip(*(edit.theirs.ravel().tolist() for edit in lists), strict=True))


def _plain(attribute: Any) -> Array:
    if isinstance(attribute, Tensor):
        return attribute.array()
    items = attribute if isinstance(attribute, list | tuple) else [attribute]
    # Graphs and values are compared node by node, and as operands.
    return np.array([item for item in items if isinstance(item, int | float | str)])


def _is_dynamic(node: Node) -> bool:
    shape = node.output.shape
    return Trait.WINDOWED in record_of(node).traits and (
        shape is None or not all(type(d) is int for d in shape[2:])
    )


def _differs(edit: Edit, tolerance: float) -> bool:
    a, b = edit.ours, edit.theirs
    if a.size != b.size or not {a.dtype.kind, b.dtype.kind} <= {"f", "V"}:
        return a.ravel().tolist() != b.ravel().tolist() if a.size < 1 << 16 else not np.array_equal(a, b)
    # The largest numbers stand for "no limit" or "masked", and count as equal.
    a, b = (np.clip(np.asarray(x, np.float32).ravel(), -1e30, 1e30) for x in (a, b))
    return bool(((abs(a - b) > tolerance * abs(a)) | (np.isnan(a) != np.isnan(b))).any())


def misrounded(first: Model, second: Model) -> Iterator[str]:
    """Name the converted weights that are the first model's, rounded, in most places and not in all."""
    originals = {value.name: value.const for value in first.constants() if value.name}
    for value in second.constants():
        original, tensor = originals.get(value.name), value.const
        if not (original and tensor and original.shape == tensor.shape and tensor.size > MAX_ELEMENTS):
            continue
        if tensor.dtype in HALVES and original.dtype in FLOATS:
            top, step = LARGEST[tensor.dtype], 2.0 ** (2 - PRECISION[tensor.dtype])
            a, b = (np.clip(each.array().astype(np.float32), -top, top) for each in (original, tensor))
            # Converters also move numbers near 0 and near the largest into a safe range.
            if 0 < ((abs(a - b) > step * abs(a) + 1e-4) & (abs(a) < 1e4)).mean() < 0.5:
                yield value.name
