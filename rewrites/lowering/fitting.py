"""Fit a model to a target: its opset, its nodes and its declarations."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from graphopt.errors import UsageError
from graphopt.graph.dtypes import FLOATS, DType
from graphopt.graph.inference import infer, infer_node
from graphopt.graph.ir import Model, Node, Value, constant
from graphopt.graph.records import EXACT, HEAVY
from graphopt.graph.tensor import Tensor
from graphopt.graph.traversal import reachable
from graphopt.rewrites.catalog import Selection
from graphopt.rewrites.editor import Constraints, Log
from graphopt.rewrites.engine import apply_once
from graphopt.rewrites.language.syntax import Rule
from graphopt.rewrites.lowering.older_opset import lower_opset
from graphopt.rewrites.lowering.retyping import Retyping
from graphopt.rewrites.lowering.search import Search
from graphopt.rewrites.opsets import convert_opset, lower_ir_version
from graphopt.rewrites.passes.lowering import NARROW_TYPE
from graphopt.rewrites.simplify import simplify
from graphopt.runtimes.targets.features import depends_on_data
from graphopt.runtimes.targets.table import Fault, Target

#: If nodes are left that will not do, the model is tried in these opsets. Most exporters write one of them.
_OTHER_OPSETS = (13, 18, 21)
_CAST_LIKE_FROM = 15
#: The one lowering whose pattern has several nodes, none of which is at fault by itself.
_SECOND_COUNT = "lower-second-count"
#: They can make a large integer of small ones.
_GROWING = frozenset({"BitShift", "CumProd", "MatMul", "Mul", "Pow", "ReduceProd"})


def faults_in(model: Model, target: Target) -> dict[Node, Fault]:
    """The likeliest fault of each node that has one. A node that the user keeps is the user's concern."""
    return {
        n: fault for n in model.graph.walk() if not n.pinned and (fault := target.fault_of(n, model.opset))
    }


def limits_passed(model: Model, target: Target) -> list[str]:
    """Phrases on what the target refuses in a model as a whole."""
    (first, last), newest = target.limits.opsets, target.limits.ir_version
    found = [f"it has opset {model.opset}, and {target} loads {first} to {last}"] * (
        not first <= (model.opset or first) <= last
    )
    return found + [f"it has IR version {model.ir_version}, and {target} loads at most {newest}"] * (
        model.ir_version > newest
    )


def put_side_inputs_first(model: Model) -> None:
    """Order the nodes by how many matrix products and convolutions lie before them.

    A runtime that fuses an attention puts it where its first product stood. OpenCV does so even if the mask
    is computed only later, and then reads a mask that is not there.
    """
    graph, depths = model.graph, dict[Value, int].fromkeys(model.graph.inputs, 0)
    graph.sort()
    for node in graph.nodes:
        if before := [depths[value] for value in node.reads() if value in depths]:
            depths |= dict.fromkeys(node.outputs, depth := max(before) + (node.op in HEAVY))
            node.rank += depth * len(graph.nodes)
        else:  # it works on weights alone, and so goes just before its first reader
            node.rank = math.inf
    graph.sort()


def set_outputs_apart(model: Model) -> None:
    """Give an output that nodes read too a node of its own.

    OpenCV would fuse it with its reader, and lose it.
    """
    graph, outputs = model.graph, []
    for value, port in zip(graph.outputs, graph.output_ports, strict=True):
        if (
            value.producer
            and value.dtype in FLOATS
            and not value.pinned
            and any(node.op for node in value.uses)
        ):
            infer_node(copy := graph.add("Identity", [value]), model.opset)
            value = copy.output
        outputs.append((value, port))
    graph.set_outputs(outputs)


def declare_for(target: Target, model: Model) -> None:
    """Leave out the declarations that the target cannot use."""
    limits = target.limits
    if model.ir_version > limits.ir_version:
        lower_ir_version(model)
        model.ir_version = min(model.ir_version, limits.ir_version)
    for node in model.graph.walk():  # tract tells RandomNormalLike from RandomNormal by the node's name
        if node.op.startswith("Random") and node.op.endswith("Like") and not node.name.endswith("Like"):
            node.name += f"/{node.op}"
    used = {"", *(node.domain for node in model.graph.walk())}
    model.opsets = {domain: version for domain, version in model.opsets.items() if domain in used}
    for graph in model.graph.graphs() if limits.checks_declarations else ():
        for value in (value for node in graph.nodes for value in node.outputs):
            value.source = None
        graph.output_ports = [
            replace(port, shape=port.shape and tuple(d if isinstance(d, int) else None for d in port.shape))
            for port in graph.output_ports
        ]


@dataclass(frozen=True, slots=True)
class Fitting:
    target: Target
    selection: Selection
    #: The user's bounds on the inputs.
    ranges: Mapping[str, tuple[float, float]]
    #: Whether the user named an opset, which then stays.
    opset_is_fixed: bool

    def fit(self, model: Model, log: Log) -> None:
        """Edit an inferred model, which has no functions."""
        if self.target.limits.hides_sizes:
            apply_once(
                model,
                [r for r in self.selection.chosen if isinstance(r, Rule) and r.name == _SECOND_COUNT],
                log,
            )
            infer(model)
        self._lower(model, log)
        for opset in () if self.opset_is_fixed else _OTHER_OPSETS:
            if opset != model.opset and opset <= self.target.limits.opsets[1] and self._refusals(model):
                self._try_in(opset, model, log)
        if self.target.limits.hides_sizes:
            self._show_sizes(model, log)
        if self.target.runtime != "onnxruntime":  # which chooses its own order
            put_side_inputs_first(model)
            set_outputs_apart(model)
        narrowed = [nodes[0] for name, nodes in log.places if name == NARROW_TYPE.name]
        if narrowed:
            log.notes.append(
                f"{self.target} lacks the types of {_named(narrowed)}, so narrower ones are used there, "
                "which may not "
                "hold every value. For integers, --range can show that they do."
            )
        log.notes += self._silent_narrowing(model)

    def _show_sizes(self, model: Model, log: Log) -> None:
        """Give each output that the target would keep as a symbolic size the plain type int64."""
        hidden = [value for value in model.graph.outputs if _may_be_symbolic(value)]
        if hidden and model.opset < _CAST_LIKE_FROM and not self.opset_is_fixed:
            self._try_in(_CAST_LIKE_FROM, model, log)
        plain: dict[Value, Value] = {}
        for value in filter(_may_be_symbolic, model.graph.outputs) if model.opset >= _CAST_LIKE_FROM else ():
            plain[value] = model.graph.add("CastLike", [value, constant(Tensor.of(0, DType.INT64))]).output
        if plain:
            pairs = zip(model.graph.outputs, model.graph.output_ports, strict=True)
            model.graph.set_outputs([(plain.get(value, value), port) for value, port in pairs])
            infer(model)

    def _lower(self, model: Model, log: Log) -> None:
        """Twice, since simplifying what was lowered can change the operands of other nodes."""
        for is_last in (False, True):
            fired = len(log.places)
            retyping = Retyping(model, self.ranges, narrows=True)
            Search(partial(_risks, self.target), self.selection, retyping).lower(model, log)
            if len(log.places) == fired:
                return
            infer(model)
            if not is_last:
                simplify(model, self.selection, Constraints.for_target(self.target, model), log)

    def _refusals(self, model: Model) -> int:
        return sum(fault.is_certain for fault in faults_in(model, self.target).values())

    def _try_in(self, opset: int, model: Model, log: Log) -> None:
        moved, steps = model.clone(), Log()
        with suppress(UsageError):
            if opset < moved.opset:
                lower_opset(moved, opset, self.selection, steps)
            else:
                convert_opset(moved, opset, steps)
            simplify(moved, self.selection, Constraints.for_target(self.target, moved), steps)
            self._lower(moved, steps)
            if not self._refusals(moved):
                steps.notes.append(
                    f"The opset went from {model.opset} to {opset}, in which {self.target} takes the model."
                )
                model.graph, model.opsets, model.ir_version = moved.graph, moved.opsets, moved.ir_version
                log.extend(steps)

    def _silent_narrowing(self, model: Model) -> list[str]:
        """Name the nodes for which it matters that the target computes a wide type in a narrower one."""
        notes, retyping = [], Retyping(model, self.ranges, narrows=True)
        for wide, narrow in self.target.limits.narrows.items():
            nodes = [
                n
                for n in model.graph.walk()
                if n.op not in EXACT and any(str(v.dtype) == wide for v in n.outputs)
            ]
            if wide == "int64":
                nodes = [n for n in nodes if n.op in _GROWING and depends_on_data(n.output)]
                nodes = [n for n in nodes if not (self.ranges and retyping.holds(DType.INT32, n.output))]
            if nodes:
                where = _named([node.name for node in nodes])
                notes.append(
                    f"{self.target} computes {wide} as {narrow}, which may not hold the values at {where}."
                )
        return notes


def _may_be_symbolic(value: Value) -> bool:
    """Whether an int64 value comes of a size or a cast, through int64 values alone."""

    def operands(value: Value) -> list[Value]:
        node = value.producer
        return [v for v in node.reads() if v.dtype is DType.INT64] if node and node.op != "CastLike" else []

    sources = reachable([value], operands) if value.dtype is DType.INT64 else ()
    return any(v.producer and v.producer.op in ("Cast", "Shape", "Size", "Range", "NonZero") for v in sources)


def _risks(target: Target, model: Model) -> dict[Node, float]:
    return {node: fault.risk for node, fault in faults_in(model, target).items()}


def _named(names: list[str]) -> str:
    return ", ".join(map(repr, names[:3])) + f" and {len(names) - 3} more" * (len(names) > 3)
