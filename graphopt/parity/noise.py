"""A model's own rounding: the types that it computes in, and the inputs that are exact."""

from collections import defaultdict

from graphopt.graph.dtypes import FLOATS, HALVES, PRECISION, DType
from graphopt.graph.ir import Model, Value
from graphopt.graph.properties import Trait
from graphopt.graph.records import record_of
from graphopt.parity.inputs.roles import role_of
from graphopt.parity.operands import is_torch_call
from graphopt.runtimes.executor import Executor
from graphopt.runtimes.instrument import all_nodes, infer_types, types_named

_PARTS = {DType.COMPLEX64: DType.FLOAT32, DType.COMPLEX128: DType.FLOAT64}


def working_types(model: Model) -> dict[Value, DType]:
    """For each value of an inferred model, the narrowest float type that computing it rounds to.

    In ONNX, a cast that is widened again does not count: it rounds the same way in any model that keeps it.
    A torch call counts with the types of its results, which the program states.
    """
    through: dict[Value, set[DType]] = {}
    in_functions = (
        {v.dtype for n in all_nodes(model) for v in n.inputs if v and v.const} if model.functions else set()
    )
    for node in model.graph.nodes:
        types = {*in_functions} if model.function_of(node) else set()
        for inner in (node, *(n for graph in node.subgraphs() for n in graph.walk())):
            is_call = is_torch_call(inner)
            if inner.op != "CastLike" and not is_call:
                types.update(v.dtype for v in inner.inputs if v and v.const is not None)
            if is_call or Trait.CONVERTS not in record_of(inner).traits:
                types.update(_PARTS.get(v.dtype, v.dtype or v.item) for v in inner.outputs)
        if Trait.READS_SHAPE not in record_of(node).traits:
            types.update(*(through.get(value, ()) for value in node.reads()))
        through |= dict.fromkeys(node.outputs, types & FLOATS)
    values = (*through, *model.graph.inputs, *model.graph.outputs)
    return {v: narrowest({*through.get(v, ()), v.dtype}) for v in values}


def narrowest(types: set[DType]) -> DType:
    return min(types & FLOATS, key=PRECISION.__getitem__, default=DType.FLOAT32)


def output_types(executor: Executor) -> defaultdict[str, DType]:
    """The working type of each output. State that a run changes gets the narrowest type in the model."""
    model, copies, found = executor.model, dict[Value, Value](), {}
    stated = types_named(model) | {v.dtype for n in model.graph.walk() if is_torch_call(n) for v in n.outputs}
    if stated & (HALVES | {DType.FLOAT64, DType.COMPLEX128}):  # otherwise all is float32, with no inference
        infer_types(model := model.clone(copies))
        found = working_types(model)
    types = {p.name: found.get(copies.get(v, v), DType.FLOAT32) for p, v in executor.outputs if v}
    overall = narrowest({dtype for value, dtype in found.items() if value.producer and value.dtype in FLOATS})
    return defaultdict(lambda: overall, types)


def masks_of(model: Model) -> set[str]:
    """Return the names of the float inputs that are masks. They are exact, and must not be perturbed."""
    infer_types(model := model.clone())
    return {v.name for v in model.graph.inputs if v.dtype in FLOATS and "mask" in role_of(v, model).uses}


def is_in_half(model: Model) -> bool:
    """Whether its weights, its interface or most of its results are in half precision."""
    if not types_named(model) & HALVES:
        return False
    infer_types(model := model.clone())
    ports = (*model.graph.inputs, *model.graph.outputs)
    weights = (value for value in model.constants() if value.const and value.const.size > 1)
    nodes = (node for node in all_nodes(model) if Trait.CONVERTS not in record_of(node).traits)
    results = [value.dtype in HALVES for node in nodes for value in node.outputs if value.dtype in FLOATS]
    return any(value.dtype in HALVES for value in (*ports, *weights)) or 2 * sum(results) >= len(results)
