"""Sizes for dynamic dimensions that satisfy what the graph asks of them."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphopt.graph import dims
from graphopt.graph.dims import Atom, Dim, Sym
from graphopt.graph.ir import Model, Node, Value
from graphopt.graph.properties import Trait
from graphopt.graph.records import BROADCASTING, having, record_of
from graphopt.graph.shapes.evaluation import evaluate, symbols

Sizes = dict[Atom, int]

#: The largest size that is tried to satisfy a constraint.
_SEARCHED = 8192
_WINDOWS = having(Trait.WINDOWED)


@dataclass(frozen=True, slots=True)
class Constraint:
    left: Dim
    #: "==" or ">=". "~" is broadcasting, which equal sizes satisfy best.
    relation: str
    right: Dim

    def holds(self, sizes: Mapping[Atom, Any]) -> Any:
        left, right = evaluate(self.left, sizes), evaluate(self.right, sizes)
        return (left >= right if self.relation == ">=" else left == right) | np.isnan(left + right)


@dataclass(frozen=True, slots=True)
class Dimensions:
    """The dynamic dimensions of an inferred model's inputs."""

    #: Each symbol's kind: "batch", "length", or "extent" for one that a window slides along.
    kinds: dict[Atom, str]
    constraints: list[Constraint]
    #: The most that windows and pooling shrink an extent.
    stride: int

    def solve(self, wanted: Sizes, fixed: Mapping[Atom, int], flexible: set[Atom]) -> Sizes:
        """The nearest sizes that satisfy the constraints. Those in `flexible` give way first."""
        sizes = wanted | dict(fixed)
        moved: dict[Atom, int] = {}
        for _ in range(3):
            broken = [c for c in self.constraints if not c.holds(sizes)]
            for constraint in broken:
                if not constraint.holds(sizes):
                    free = (symbols(constraint.left) | symbols(constraint.right)) - fixed.keys()
                    order = sorted(free, key=lambda a: (moved.get(a, 0), a not in flexible, -a.serial))
                    change = self._repair(constraint, [a for a in order if a in sizes], sizes)
                    sizes |= change
                    moved |= {atom: moved.get(atom, 0) + 1 for atom in change}
        return sizes

    def _repair(self, constraint: Constraint, free: list[Atom], sizes: Sizes) -> Sizes:
        groups = [[atom] for atom in free]
        extents = [atom for atom in free if self.kinds[atom] == "extent"]
        tried = np.arange(1.0, _SEARCHED + 1)
        for group in [extents] * (
            len(extents) > 1
        ) + groups:  # moving all extents together keeps an image square
            good = tried[np.broadcast_to(constraint.holds(sizes | dict.fromkeys(group, tried)), tried.shape)]
            if len(good):
                return dict.fromkeys(group, int(good[np.argmin(abs(good - sizes[group[0]]))]))
        return {}


def dimensions_of(model: Model) -> Dimensions:
    kinds: dict[Atom, str] = {}
    for value in model.graph.inputs:
        shape = value.shape or ()
        for axis, dim in enumerate(shape):
            if isinstance(dim, Sym) and dim.atom:
                name = (dim.name or "").lower()
                leads = axis == 0 and len(shape) > 1 and not re.search("seq|len|time", name)
                if "batch" in name or leads:
                    kinds[dim.atom] = "batch"
                kinds.setdefault(dim.atom, "length")
    # Subgraphs give no constraints, since a branch may not be taken.
    constraints = {*_declared(kinds)}
    strides: dict[Value, int] = {}
    for node in model.graph.nodes:
        constraints.update(c for c in _constraints(node) if c.left != c.right)
        stride = max((strides.get(value, 1) for value in node.reads()), default=1)
        if node.op in _WINDOWS and isinstance(steps := node.attrs.get("strides"), tuple):
            stride = min(stride * max(steps, default=1), _SEARCHED) if max(steps, default=1) > 0 else stride
        elif Trait.UPSAMPLES in record_of(node).traits:
            stride = 1
        strides.update(dict.fromkeys(node.outputs, stride))
    signals = [v for v in model.graph.inputs if v.dtype.name.startswith(("FLOAT", "BFLOAT", "UINT8"))]
    if (stride := max(strides.values(), default=1)) > 1:
        for atom in dims.atoms(dim for value in signals for dim in value.shape or ()):
            if kinds.get(atom) == "length":
                kinds[atom] = "extent"
    relevant = [c for c in constraints if symbols(c.left - c.right) & kinds.keys()]
    # A slice such as [-1:] has a size that is a formula, and yet always 1, which broadcasts with anything.
    large = dict.fromkeys(kinds, _SEARCHED)
    relevant = [
        c
        for c in relevant
        if c.relation != "~" or 1 not in (evaluate(c.left, large), evaluate(c.right, large))
    ]
    return Dimensions(kinds, sorted(relevant, key=repr), stride)


def _declared(kinds: dict[Atom, str]) -> Iterator[Constraint]:
    """Exporters name a dimension after its formula, as in "past_length + length" or "2*n"."""
    named = {str(atom.args[0]): dims.from_terms({(atom,): 1}) for atom in kinds if atom.op == "named"}
    for name, dim in named.items():
        terms = [[factor.strip() for factor in term.split("*")] for term in name.split("+")]
        factors = [factor for term in terms for factor in term]
        if len(factors) > 1 and all(f in named or re.fullmatch("[0-9]{1,6}", f) for f in factors):
            products = (dims.product(named[f] if f in named else int(f) for f in term) for term in terms)
            yield Constraint(dim, "==", sum(products))


def _constraints(node: Node) -> Iterator[Constraint]:
    shapes = [value.shape for value in node.inputs if value is not None and value.shape is not None]
    result = node.outputs[0].shape if node.outputs else None
    if node.domain or not shapes:
        return
    if node.op in _WINDOWS and result:
        yield from (Constraint(dim, ">=", 1) for dim in result[1:] if isinstance(dim, Sym))
    if len(shapes) < len([value for value in node.inputs if value is not None]):
        return
    first, second = shapes[0], shapes[min(1, len(shapes) - 1)]
    if node.op in BROADCASTING or node.op == "Expand":
        for shape in shapes[: 1 if node.op == "Expand" else None]:
            for other in (*shapes[: 0 if node.op == "Expand" else None], result or ()):
                pairs = zip(reversed(shape), reversed(other), strict=False)
                yield from (Constraint(m, "~", n) for m, n in pairs if 1 not in (m, n))
    elif node.op == "MatMul" and first and second:
        yield Constraint(first[-1], "==", second[-min(2, len(second))])
    elif node.op == "Gemm" and len(first) == len(second) == 2:
        inner = first[not node.attrs.get("transA")], second[bool(node.attrs.get("transB"))]
        yield Constraint(inner[0], "==", inner[1])
    elif node.op == "Conv" and min(len(first), len(second)) > 2:
        yield Constraint(first[1], "==", second[1] * node.attrs.get("group", 1))
    elif node.op in ("BatchNormalization", "InstanceNormalization") and len(first) > 1 and second:
        yield Constraint(first[1], "==", second[0])
    elif node.op == "Concat" and first and isinstance(axis := node.attrs.get("axis"), int):
        for shape in shapes[1:]:
            sides = enumerate(zip(first, shape, strict=False))
            yield from (Constraint(m, "==", n) for k, (m, n) in sides if k != axis % len(first))
    elif node.op == "Reshape" and result is not None:
        yield Constraint(dims.product(first), "==", dims.product(result))
