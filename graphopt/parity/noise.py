"""A model's own rounding: the types that it computes in, and how it amplifies their last bits."""

import random

from graphopt.graph.dtypes import FLOATS, PRECISION, DType
from graphopt.graph.ir import Model, Node, Value, constant
from graphopt.graph.properties import Kind, Promotion, Trait
from graphopt.graph.records import (
    COMPARISONS,
    EXACT,
    having,
)
from graphopt.graph.tensor import Tensor
from graphopt.parity.inputs.roles import role_of
from graphopt.runtimes.instrument import all_nodes, infer_types

#: The operators that round their results.
_ARITHMETIC = (
    (
        having(Kind.UNARY, Kind.BROADCASTING, Kind.REDUCTION, Kind.NORMALIZATION, Kind.HEAVY, Kind.POOL)
        | having(Promotion.NORMALIZING, Trait.ACCUMULATES)
    )
    - EXACT
    - having(Trait.STEPPED, Trait.ANY_TYPE, Trait.DROPS_NAN, Trait.COORDINATES, Trait.ABSORBS_NAN)
)
#: A constant of more elements than this is taken for a weight.
_WEIGHT = 64
_STEPS = having(Kind.COMPARISON, Trait.STEPPED)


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
    infer_types(model := model.clone())
    rng = random.Random(seed)
    for node in _inexact_nodes(model):
        rounds = node.op in _ARITHMETIC or node.domain or node.subgraphs()
        for value in [v for v in node.outputs if rounds and v.dtype in FLOATS]:
            # Always down: a mask at the lowest number must not overflow.
            factor = Tensor.of(1 - rng.randint(1, 3) * 2.0 ** -PRECISION[value.dtype], value.dtype)
            product = model.graph.add("Mul", near=node)
            value.replace_with(product.output)
            product.set_inputs([value, constant(factor)])
    return model


def has_steps(model: Model) -> bool:
    """Whether some node can turn the last bit of an inexact value into a whole step, as a quantizer does."""
    infer_types(model := model.clone())
    return any(
        node.op in _STEPS
        or "Quant" in node.op
        or (node.op == "Cast" and PRECISION.get(node.output.dtype, 0) < PRECISION[DType.FLOAT32])
        for node in _inexact_nodes(model)
    )


def _inexact_nodes(model: Model) -> list[Node]:
    """Those that inputs or weights flow into. Masks and sizes are exact even as floats, and must stay so."""
    inexact = {v for v in model.graph.inputs if v.dtype in FLOATS and "mask" not in role_of(v, model).uses}
    found = []
    for node in model.graph.nodes:
        reads = node.reads()[: 1 if node.op == "CastLike" else None]
        if any(v in inexact or (v.const is not None and v.const.size > _WEIGHT) for v in reads):
            found.append(node)
            # Quantized weights are integers, and what they give becomes a float a step later.
            exact = node.op in ("Shape", "Size") or node.op in COMPARISONS
            inexact.update(() if exact else node.outputs)
    return found
