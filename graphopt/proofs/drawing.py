"""Draw a random model of a rule's left side."""

from collections.abc import Sequence
from random import Random
from typing import Any

from graphopt.graph import dims
from graphopt.graph.dims import Shape
from graphopt.graph.dtypes import DType
from graphopt.graph.ir import Graph, Model, Port
from graphopt.graph.shapes.facts import UnknownError, require
from graphopt.proofs.cases import Case
from graphopt.proofs.firing import USUAL_OPSET, promotes
from graphopt.proofs.instances import Instance, Slot
from graphopt.proofs.operands import ALL_DTYPES, DTYPES
from graphopt.rewrites.editor import Constraints, Editor, Log
from graphopt.rewrites.language.syntax import Rule

# The older opsets spell axes and bounds differently.
_OPSETS = (USUAL_OPSET, USUAL_OPSET, USUAL_OPSET, 18, 13, 11, 9)
_N, _M = dims.symbol("named", "n"), dims.symbol("named", "m")
# One is above 64 elements, so that a kernel's vector loop runs as well as its scalar tail.
_SHAPES: tuple[Shape, ...] = (
    *((2, 3, 4), (67,), (_N, 3), (2, 1, 3), (3, 3), (1, 2, 3, 4), (_N, 2, 4), (2, 2, 2)),
    *((_N, 2, 5, 7), (2, 4, 7)),
)
_EVERY_HALF: tuple[Shape, ...] = ((2**16,), (32, 32, 64), (256, 1, 256), (256, 256))


def usual(rule: Rule, given: dict[str, Any], attempt: int, rng: Random) -> Case | None:
    """A model of common types and shapes. The first two attempts are the plainest."""
    plain = attempt < 2
    float_type = DType.FLOAT16 if attempt % 4 == 3 else DType.FLOAT32
    dtype = float_type if plain or rng.random() < 0.4 else rng.choice(DTYPES)
    slot, opset = Slot(dtype, rng.choice(_SHAPES)), USUAL_OPSET if plain else rng.choice(_OPSETS)
    return _built(rule, given, slot, float_type, opset, attempt, rng)


def for_every_half(rule: Rule, given: dict[str, Any], attempt: int, rng: Random) -> Case | None:
    """A model whose input may have room for every float16, so without the example's input shapes."""
    given = {name: entry for name, entry in given.items() if getattr(entry, "values", True) is not None}
    slot = Slot(DType.FLOAT16, _EVERY_HALF[attempt % len(_EVERY_HALF)])
    return _built(rule, given, slot, DType.FLOAT16, USUAL_OPSET, attempt, rng)


def unusual(rule: Rule, lengths: Sequence[int], rng: Random) -> Case | None:
    """A model of any rank and type, which follows only a part of an example, or none."""
    example = rng.choice(rule.examples) if rule.examples and rng.random() < 0.7 else {}
    given = {name: entry for name, entry in example.items() if "left" in example or rng.random() < 0.7}
    rank, side = rng.choice((0, 1, 1, 2, 2, 3, 3, 3, 4, 4, 4, 5)), rng.choice((1, 2, 2, 3, 3, 4))
    is_square = rng.random() < 0.35
    shape = [side if is_square else rng.choice((1, 1, 2, 3, 4, 5, 6, _N, _M)) for _ in range(rank)]
    if shape and lengths and rng.random() < 0.3:
        shape[rng.randrange(rank)] = rng.choice(lengths)
    dtype = DType.FLOAT32 if rng.random() < 0.55 else rng.choice(ALL_DTYPES)
    slot = Slot(dtype, tuple(shape))
    return _built(rule, given, slot, DType.FLOAT32, rng.choice((*_OPSETS, 12)), rng.randrange(2), rng)


def _built(
    rule: Rule, given: dict[str, Any], slot: Slot, float_type: DType, opset: int, attempt: int, rng: Random
) -> Case | None:
    graph, mends, opset = Graph(), promotes(rule), given.get("opset") or opset
    try:
        require(isinstance(opset, int))
        instance = Instance(graph, opset, rng, given, float_type, ill_typed=mends)
        result = instance.root(rule.pattern, slot, rule.replaces_all)
        assert result.producer is not None
        for k, value in enumerate(result.producer.outputs if rule.replaces_all else [result]):
            # An ill-typed result is declared in half of the attempts, as its first operand's type.
            declared = value.dtype if attempt % 2 or not mends else DType.UNKNOWN
            graph.add_output(value, Port(f"result{k}", declared, item=value.item))
            value.source = graph.output_ports[k] if mends else None
        if "reader" in given:
            graph.add_output(instance.get("reader"), Port("reader"))
        left = Model(graph, {"": opset} | {node.domain: 1 for node in graph.nodes if node.domain})
        Editor(left, Constraints(), Log()).release(
            [v for n in graph.nodes for v in n.outputs], [*graph.nodes]
        )
    except UnknownError:
        return None
    return Case.of(left)
