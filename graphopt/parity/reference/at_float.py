"""What `--compute-at-float` means, built with none of the rewrite's code.

A formula is a connected set of element-wise steps, reductions and reshapes on a single tensor, of which one
is not linear and at least two round. Each step reads the float32 results of the steps before it. Whatever
lies outside the formula reads a rounded copy.
"""

from graphopt.graph.dtypes import FLOATS, HALVES, DType
from graphopt.graph.inference import infer
from graphopt.graph.ir import Model, Node, Value
from graphopt.graph.records import BROADCASTING, REDUCTIONS, UNARY, VIEWS

_LAYOUT = VIEWS | {"DepthToSpace", "Expand", "Identity", "SpaceToDepth", "Tile", "Transpose"}
_SELECTING = {"Abs", "Clip", "Max", "Min", "Neg", "ReduceMax", "ReduceMin", "Relu", "Sign", "Where"}
_SUMMING = {"Add", "GlobalAveragePool", "Mean", "Neg", "ReduceMean", "ReduceSum", "Sub", "Sum"}
_KNOWN = UNARY | BROADCASTING | REDUCTIONS | _LAYOUT | _SELECTING | _SUMMING | {"PRelu"}


def at_float(model: Model) -> Model:
    """A copy in which the half-precision formulas round once. Every value keeps its name and type."""
    model = model.clone()
    infer(model)
    known = _known_ahead(model)
    claimed: set[Node] = set()
    found = []
    for graph in model.graph.graphs():
        for value in (*graph.inputs, *(v for node in graph.nodes for v in node.outputs)):
            if value.dtype in FLOATS and value not in known and value.producer not in claimed:
                steps = _steps_from(value, known)
                claimed.update(steps)
                found += [part for part in _connected(steps) if _is_formula(part, known)]
    for formula in found:
        _widen(formula)
    infer(model)
    return model


def _known_ahead(model: Model) -> set[Value]:
    """Weights, sizes, and what follows from them."""
    ports = zip(model.graph.inputs, model.graph.input_ports, strict=True)
    known = {*model.constants(), *(value for value, port in ports if port.default is not None)}
    for node in model.graph.walk():
        if node.op in ("Shape", "Size") or (node.inputs and known.issuperset(node.reads())):
            known.update(node.outputs)
    return known


def _steps_from(x: Value, known: set[Value]) -> list[Node]:
    """The nodes that compute functions of `x` alone, each after those that it reads."""
    steps: dict[Node, None] = {}
    reached = [x]
    for value in reached:
        for node in value.uses:
            varying = {v for v in node.inputs if v and v not in known}
            usable = node.op in _KNOWN or node.op.endswith(("Normalization", "Softmax"))
            if node in steps or node.domain or not usable or node.op in ("Cast", "BatchNormalization"):
                continue
            per_channel = any(v and v in known and set(v.shape or ()) - {1} for v in node.inputs)
            leads_in = value is x and (node.op in _LAYOUT or (node.op == "Add" and per_channel))
            if not leads_in and all(v is x or v.producer in steps for v in varying):
                steps[node] = None
                reached += node.outputs
    return [*steps]


def _connected(steps: list[Node]) -> list[list[Node]]:
    parts: list[list[Node]] = []
    for node in steps:
        makers = {value.producer for value in node.inputs if value}
        joined = [step for part in parts if makers.intersection(part) for step in part]
        parts = [*(part for part in parts if not makers.intersection(part)), [*joined, node]]
    return parts


def _is_formula(steps: list[Node], known: set[Value]) -> bool:
    rounding = [n for n in steps if n.op not in _LAYOUT | _SELECTING and n.output.dtype in FLOATS]
    scalings = [n for n in steps if n.op in ("Mul", "Div") and known.intersection(n.inputs[n.op == "Div" :])]
    return len(rounding) > 1 and any(n.op not in _LAYOUT | _SUMMING and n not in scalings for n in steps)


def _widen(formula: list[Node]) -> None:
    unrounded: dict[Value, Value] = {}
    for node in formula:
        for index, value in enumerate(node.inputs):
            if value and value.dtype in HALVES:
                cast = {"to": int(DType.FLOAT32)}
                node.set_input(
                    index, unrounded.get(value) or node.graph.add("Cast", [value], cast, near=node).output
                )
        if (value := node.output).dtype in HALVES:
            unrounded[value] = node.outputs[0] = Value("", node)
            value.producer = node.graph.add("Cast", node.outputs[:1], {"to": int(value.dtype)}, near=node)
            value.producer.outputs = [value]
