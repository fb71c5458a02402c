"""What a program takes and gives, and in which types it computes its results."""

from graphopt.formats.pt2.calls import names_in
from graphopt.formats.pt2.program import Program, program_of
from graphopt.graph.dtypes import DType
from graphopt.graph.ir import Graph, Model, Port, Value
from graphopt.parity.difference import ELEMENTWISE
from graphopt.parity.pt2.inputs import user_ports

_OF_COMPLEX = {DType.COMPLEX64: DType.FLOAT32, DType.COMPLEX128: DType.FLOAT64}


def result_values(model: Model) -> dict[str, Value | None]:
    """The outputs and gradients, under the names that a run gives them. A constant has no value."""
    values, found = iter(model.graph.outputs), dict[str, Value | None]()
    positions = {port.name: position for position, port in enumerate(user_ports(model))}
    for (kind, spec), output in zip(
        program_of(model).specs("output"), model.graph.source["outputs"], strict=True
    ):
        value = [None, *(next(values) for _ in names_in(output))][-1]
        if kind in ("user_output", "loss_output"):
            found[f"output {sum(name.startswith('output') for name in found)}"] = value
        elif kind == "gradient_to_parameter":
            found[f"the gradient of {spec['parameter_name']}"] = value
        elif kind == "gradient_to_user_input":
            found[f"the gradient of input {positions.get(spec['user_input_name'])}"] = value
    return found


def interface_difference(program: Model, other: Model) -> str:
    """Why the second model cannot stand in for the program, as a sentence; empty if it can."""
    mine, results = user_ports(program), result_values(program)
    tensors = [value.dtype for value in results.values() if value]
    if isinstance(other.source, Program):
        theirs, gives = user_ports(other), [v.dtype for v in result_values(other).values() if v]
    else:
        theirs = [port for port in other.graph.input_ports if port.default is None]
        gives = [port.dtype for port in other.graph.output_ports]
        by_name = {port.name: port for port in theirs}
        theirs = [by_name[port.name] for port in mine] if by_name.keys() == {p.name for p in mine} else theirs
    if len(mine) != len(theirs):
        return f"The first model takes {len(mine)} inputs, and the second {len(theirs)}."
    for a, b in zip(mine, theirs, strict=True):
        if a.dtype is not b.dtype or not _shapes_agree(a, b):
            return (
                f"The input {a.name!r} is {_spelled(a)} in the first model, and {_spelled(b)} in the second."
            )
    if not len(tensors) <= len(gives) <= len(results):
        return f"The first model gives {len(tensors)} outputs, and the second {len(gives)}."
    for position, (one, another) in enumerate(
        zip(tensors, gives, strict=True) if len(tensors) == len(gives) else ()
    ):
        if one is not another:
            return f"Output {position} is {one} in the first model, and {another} in the second."
    return ""


def _shapes_agree(a: Port, b: Port) -> bool:
    if a.shape is None or b.shape is None or (not a.shape and b.shape == (1,)):
        return True
    fixed = (
        pair for pair in zip(a.shape, b.shape, strict=False) if all(type(n) is int and n > 0 for n in pair)
    )
    return len(a.shape) == len(b.shape) and all(m == n for m, n in fixed)


def _spelled(port: Port) -> str:
    return f"{port.dtype}[{', '.join(map(str, port.shape or ()))}]"


def working_types(model: Model) -> dict[Value, DType]:
    """For each value of the main graph, the narrowest float type on the way to it."""
    return _working_types(model.graph)


def _working_types(graph: Graph) -> dict[Value, DType]:
    found: dict[Value, DType] = {}
    for node in graph.nodes:
        types = [found[value] for value in node.inputs if value in found]
        types += [t for nested in node.subgraphs() for t in _working_types(nested).values()]
        types += [t for v in node.outputs if (t := _OF_COMPLEX.get(v.dtype, v.dtype)) in ELEMENTWISE]
        if types:
            found |= dict.fromkeys(node.outputs, max(types, key=ELEMENTWISE.__getitem__))
    return found
