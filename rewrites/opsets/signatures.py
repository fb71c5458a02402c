"""Hold a node to the attributes, inputs, outputs and types that its operator has in the target opset."""

from graphopt.graph.attributes import is_default
from graphopt.graph.dtypes import DType
from graphopt.graph.ir import Model
from graphopt.graph.signatures import MOVED, Schema, signature, versions
from graphopt.rewrites.opsets.move import Move, NoEquivalentError, exactly, require


def conform(move: Move, typed: bool) -> None:
    """Drop what the target lacks if it has no effect, and refuse the rest. Types count if `typed`."""
    node = move.node
    if (new := signature(node.op, move.target)) is None:
        raise NoEquivalentError(f"the operator came with opset {versions(node.op)[0].since}")
    _attributes(move, new)
    if not move.up:
        _inputs(move, new)
        _inputs_as_attributes(move)
    if new.outputs[-1].option != "*":
        count = len(new.outputs)
        require(move.drop_unused_outputs(count), f"it has only {count} of its outputs there")
    if typed:
        _types(move, new)


def _attributes(move: Move, new: Schema) -> None:
    node, old = move.node, signature(move.op, move.source)
    assert old is not None
    if move.up and node.op in MOVED and node.attrs.keys() & MOVED[node.op][1].keys():
        move.dtype()  # Clip's and Pad's numbers become tensors of the input's type
    for name in ("consumed_inputs", "output_sequence"):  # hints to the runtime, in the oldest opsets
        node.attrs.pop(name, None)
    for name in sorted(node.attrs.keys() - new.attrs.keys()):
        given = node.attrs.pop(name)
        shown = f"={given}" if isinstance(given, int | float | str | tuple) else ""
        reason = f"it has {name}{shown}, and that attribute does not exist there"
        require(is_default(old, name, given), reason)
    for name, attribute in new.attrs.items():
        require(not attribute.required or name in node.attrs, f"the attribute {name} is required there")


def _inputs(move: Move, new: Schema) -> None:
    node = move.node
    while node.inputs and node.inputs[-1] is None and new.formal(len(node.inputs) - 1) is None:
        node.inputs.pop()
    for k in range(max(len(node.inputs), len(new.inputs))):
        formal = new.formal(k)
        if node.input(k) is not None:
            require(formal, f"{move.label(k)} does not exist there")
        elif formal is not None:
            require(formal.option == "?", f"the input {formal.name!r} is required there")


def _inputs_as_attributes(move: Move) -> None:
    """The writer turns these inputs into attributes, so they must be constants that an attribute can hold."""
    node = move.node
    if node.op not in MOVED or move.target >= MOVED[node.op][0]:
        return
    for k, value in enumerate(node.inputs):
        if k and value:
            require(k in MOVED[node.op][1].values(), f"{move.label(k)} does not exist there")
            array = move.array(k)
            if value.dtype is DType.FLOAT64:
                fits = exactly(array, DType.FLOAT32) is not None
                require(fits, f"{move.label(k)} would be rounded to a float32 attribute")
            if value.const is None:
                move.put(k, array, value.dtype)


def _types(move: Move, new: Schema) -> None:
    node = move.node
    as_attributes = node.op in MOVED and move.target < MOVED[node.op][0]
    bound: dict[str, DType] = {}
    for formal, value in new.pairs(node):
        if not value.dtype or (as_attributes and formal in new.inputs[1:]):
            continue
        allowed = new.types[formal.type]
        require(value.dtype in allowed, f"it does not allow {value.dtype} there, for {formal.name!r}")
        # The values that go through If, Loop and Scan share a type variable, but not a type.
        first = value.dtype if node.subgraphs() else bound.setdefault(formal.type, value.dtype)
        require(first is value.dtype, f"it cannot mix {first} and {value.dtype} there")


def unwritable_output(model: Model) -> str | None:
    """Why an output that no node of its graph computes cannot be written as a Constant or an Identity."""
    identity = signature("Identity", model.opset)
    assert identity is not None
    allowed = identity.types[identity.inputs[0].type]
    for graph in model.graph.graphs():
        for value, port in zip(graph.outputs, graph.output_ports, strict=True):
            if value.const is not None and (dtype := value.dtype) not in allowed:
                return f"the output {port.name!r} is a {dtype} constant, which opset {model.opset} lacks"
    return None
