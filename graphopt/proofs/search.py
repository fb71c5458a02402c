"""Every rule tests itself: its left side becomes a model, the rule must fire, and both sides must agree."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

import numpy as np

from graphopt.errors import CannotVerifyError, RuleError
from graphopt.formats.meaning import Meaning
from graphopt.graph import dims
from graphopt.graph.dims import Shape
from graphopt.graph.dtypes import DType
from graphopt.graph.inference import infer
from graphopt.graph.ir import Graph, Model, Node, Port
from graphopt.graph.shapes.facts import UnknownError, require
from graphopt.graph.signatures import schema
from graphopt.parity.reference import reference_model
from graphopt.parity.reference.nan import nan_to_num
from graphopt.parity.releases import installed
from graphopt.proofs.counterexample import Counterexample
from graphopt.proofs.firing import UntestedError, pair_of, promotes
from graphopt.proofs.instances import Instance, Slot
from graphopt.proofs.judging import Pair, foreign_refusal
from graphopt.proofs.operands import DTYPES
from graphopt.rewrites.catalog import phase_of
from graphopt.rewrites.editor import Editor, Log, Target
from graphopt.rewrites.engine import try_rule
from graphopt.rewrites.language.syntax import Rule
from graphopt.rewrites.phases import Phase
from graphopt.rewrites.promotion.mend import mend
from graphopt.runtimes.session import LoadError, RunError

# The first is the newest that a built-in rule needs; the others spell axes and bounds differently.
_OPSETS = (24, 24, 24, 18, 13, 11, 9)
_N = dims.symbol("named", "n")
# Above 64 elements, so that a kernel's vector loop runs as well as its scalar tail.
_SHAPES: tuple[Shape, ...] = (
    (2, 3, 4),
    (67,),
    (_N, 3),
    (2, 1, 3),
    (3, 3),
    (1, 2, 3, 4),
    (_N, 2, 4),
    (2, 2, 2),
)
_EVERY_HALF: tuple[Shape, ...] = ((2**16,), (32, 32, 64), (256, 1, 256), (256, 256))


@dataclass(frozen=True, slots=True)
class _Search:
    """Tries until the rule has fired `wanted` times, or `attempts` are used up."""

    given: dict[str, Any]
    attempts: int
    wanted: int
    exhaustive: bool = False


def _searches(rule: Rule) -> Iterator[_Search]:
    for example in rule.examples:
        yield _Search(example, 100, 6)
    yield _Search({}, 60 if rule.examples else 600, 8 if rule.examples else 14)
    for example in (*rule.examples[:1], {}):
        # The example's input shapes are dropped, so that an input can hold every float16.
        open_example = {k: v for k, v in example.items() if getattr(v, "values", True) is not None}
        yield _Search(open_example, 12, 1, exhaustive=True)


def find_fault(
    rule: Rule, seed: int = 0, empty: bool = True, custom_ops: tuple[Path, ...] = (), *, effort: int = 1
) -> Counterexample | str | None:
    """A counterexample, or why the rule fails its test without one; None if it passes.

    With `empty`, dynamic dimensions are 0 in some input sets. Raises `UntestedError`.
    """
    if rule.is_dead:
        return f"the rule can never fire: {rule.fault}"
    rng = Random(f"{seed} {rule.name}")
    generator = np.random.default_rng(rng.getrandbits(32))
    total = 0
    suspected_faults: list[str] = []
    obstacles: list[str] = []
    for number, search in enumerate(_searches(rule)):
        fired, earlier = 0, len(obstacles)
        for attempt in range(search.attempts * effort):
            try:
                pair = _attempt(rule, search, attempt, rng, custom_ops)
            except RuleError as error:
                return str(error).removeprefix(f"{rule.location}: ")
            except UntestedError as error:
                obstacles.append(str(error))
                continue
            if pair is None or (search.exhaustive and not pair.is_exhaustive()):
                continue
            if found := pair.counterexample(pair.feeds(generator, empty)):
                return found
            suspected_faults += filter(None, [pair.suspected_fault])
            obstacles += filter(None, [pair.obstacle])
            if (fired := fired + bool(pair.compared)) == search.wanted * effort:
                break
        if number < len(rule.examples) and not fired:
            if not obstacles[earlier:]:
                return (
                    f"the rule does not fire on `given` example {number + 1}, or onnxruntime cannot run that"
                )
            suspected_faults.append(obstacles[earlier])
        total += fired
    if reasons := suspected_faults or ([] if total else obstacles):
        raise UntestedError(reasons[0])
    return (
        None if total else "the rule never fires on a model built from its left side; add a `given` example"
    )


def _attempt(
    rule: Rule, search: _Search, attempt: int, rng: Random, custom_ops: tuple[Path, ...]
) -> Pair | None:
    """One random model on which the rule fires, if this attempt finds one. Raises `UntestedError`."""
    plain = attempt < 2 or search.exhaustive
    float_type = DType.FLOAT16 if search.exhaustive or (attempt % 4 == 3) else DType.FLOAT32
    dtype = float_type if plain or rng.random() < 0.4 else rng.choice(DTYPES)
    shape = _EVERY_HALF[attempt % len(_EVERY_HALF)] if search.exhaustive else rng.choice(_SHAPES)
    opset = search.given.get("opset") or (_OPSETS[0] if plain else rng.choice(_OPSETS))
    graph, mends = Graph(), promotes(rule)
    try:
        require(isinstance(opset, int))
        instance = Instance(graph, opset, rng, search.given, float_type, ill_typed=mends)
        result = instance.root(rule.pattern, Slot(dtype, shape), rule.replaces_all)
        assert result.producer is not None
        for k, value in enumerate(result.producer.outputs if rule.replaces_all else [result]):
            # An ill-typed result is declared in half of the attempts, as its first operand's type.
            declared = value.dtype if attempt % 2 or not mends else DType.UNKNOWN
            graph.add_output(value, Port(f"result{k}", declared, item=value.item))
            value.source = graph.output_ports[k] if mends else None
        if "reader" in search.given:
            graph.add_output(instance.get("reader"), Port("reader"))
        left = Model(graph, {"": opset} | {node.domain: 1 for node in graph.nodes if node.domain})
        Editor(left, Target(), Log()).release([v for n in graph.nodes for v in n.outputs], [*graph.nodes])
    except UnknownError:
        return None
    return pair_of(rule, left, custom_ops)
