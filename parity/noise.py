"""A model's own rounding: the types that it computes in, and how it amplifies their last bits."""

import random

from graphopt.formats.dtypes import FLOATS, PRECISION, DType
from graphopt.formats.graph import Model, Node, Value, constant
from graphopt.formats.tensor import Tensor
from graphopt.parity.instrument import all_nodes, infer_types
from graphopt.rewrites.operator_groups import HEAVY

_ARITHMETIC = HEAVY | set(
    """
    Add AveragePool BatchNormalization Cos CumSum Div Erf Exp Gelu GlobalAveragePool GroupNormalization
    InstanceNormalization LayerNormalization Log LogSoftmax Mul Pow RMSNormalization Reciprocal ReduceL2
    ReduceMean ReduceSum Sigmoid Sin Softmax Softplus Sqrt Sub Sum Tanh
    """.split()  # noqa: SIM905
)


def working_types(model: Model) -> dict[Value, DType]:
    """For each value of an inferred model, the narrowest float type that computing it rounds to.

    A cast that is widened again does not count: it rounds the same way in any model that keeps it.
    """
    through: dict[Value, set[DType]] = {}
    in_functions = (
        {v.dtype for n in all_nodes(model) for v in n.inputs if v and v.const} if model.functions else set()
    )
    for node in model.graph.nodes:
        types = {*in_functions} if model.function_of(node) else set()
        for inner in (node, *(n for graph in node.subgraphs() for n in graph.walk())):
            types.update(
                v.dtype for v in inner.inputs if v and v.const is not None and inner.op != "CastLike"
            )
            types.update(v.dtype or v.item for v in inner.outputs if inner.op not in ("Cast", "CastLike"))
        if node.op not in ("Shape", "Size"):
            types.update(*(through.get(value, ()) for value in node.reads()))
        through |= dict.fromkeys(node.outputs, types & FLOATS)
    values = (*through, *model.graph.inputs, *model.graph.outputs)
    return {
        v: min({*through.get(v, ()), v.dtype} & FLOATS, key=PRECISION.__getitem__, default=DType.FLOAT32)
        for v in values
    }


def nudged(model: Model, seed: int) -> Model:
    """A copy in which each inexact result is a step or two off, as another order of operations leaves it."""
    model = model.clone()
    infer_types(model)
    rng, graph = random.Random(seed), model.graph
    inexact = {value for value in graph.inputs if value.dtype in FLOATS and "mask" not in value.name.lower()}
    for node in [*graph.nodes]:
        if not _is_inexact(node, inexact):
            continue
        results = [value for value in node.outputs if value.dtype in FLOATS]
        inexact.update(results)
        for value in results if node.op in _ARITHMETIC or node.domain or node.subgraphs() else ():
            # Always down: a mask at the lowest number must not overflow.
            factor = Tensor.of(1 - rng.randint(1, 3) * 2.0 ** -PRECISION[value.dtype], value.dtype)
            product = graph.add("Mul", near=node)
            value.replace_with(product.output)
            product.set_inputs([value, constant(factor)])
            inexact.add(product.output)
    return model


def _is_inexact(node: Node, inexact: set[Value]) -> bool:
    """Masks and sizes are computed exactly, even in floats, and would break if they were nudged."""
    reads = node.reads()
    weighted = any(value.const is not None and value.const.size > 64 for value in reads)
    return weighted or any(value in inexact for value in reads[: 1 if node.op == "CastLike" else None])
