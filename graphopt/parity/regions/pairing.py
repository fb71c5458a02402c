"""Which value of a second model stands for which value of the first, whatever they are called."""

from collections import Counter
from collections.abc import Callable, Container, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from graphopt.graph.dtypes import FLOATS
from graphopt.graph.ir import Graph, Model, Node, Value
from graphopt.graph.properties import Kind, Trait
from graphopt.graph.records import is_random, record_of
from graphopt.graph.signatures import NEWEST_OPSET, signature_of
from graphopt.graph.tensor import FileRange, Tensor

#: A constant with this many elements is taken to be one particular layer's.
_WEIGHT = 16


@dataclass(frozen=True, slots=True)
class Pairing:
    #: For a value of the second model, the value of the first that it equals or is claimed to.
    partners: dict[Value, Value]
    #: The pairs that only a run can prove. Every other comes from the same operator on paired operands.
    claims: list[tuple[Value, Value]]
    #: For each value of the first model, the earliest one that is computed in the same way.
    first: dict[Value, Value]


def cone(value: Value, boundary: Container[Value]) -> list[Node]:
    """Return the nodes that compute a value from those in `boundary`, in order."""
    found = [value.producer] if value.producer else []
    seen = {*found}
    for node in found:
        before = {v.producer for v in node.reads() if v.producer and v not in boundary} - seen
        seen |= before
        found += before
    return sorted(found, key=lambda node: node.rank)


def pair(a: Model, b: Model, inputs: Mapping[Value, Value], refused: Container[Value] = ()) -> Pairing:
    """Both models are sorted and inferred. No claim is made for the values of `b` in `refused`."""
    _share_weights([*a.constants(), *b.constants()])
    numbering = _ValueNumbering(a, inputs)
    named = {value.name: value for node in a.graph.nodes for value in node.outputs if value.name}
    proven = numbering.match(b, {}).partners
    count = min(len(a.graph.outputs), len(b.graph.outputs))
    outputs = [*zip(_results(b, count, a), _results(a, count, b), strict=False)]
    # Names count only if the proven pairs mostly share theirs. Renumbering puts old names in wrong places.
    votes = Counter(
        numbering.same(named[v.name], u) for v, u in proven.items() if v.producer and v.name in named
    )
    guesses = dict(outputs)
    if votes[True] >= 4 * votes[False]:
        guesses |= {v: named[v.name] for node in b.graph.nodes for v in node.outputs if v.name in named}
    readers = _weight_readers(a.graph.nodes)
    for mark, node in _weight_readers(b.graph.nodes).items():
        if mark in readers and node.output not in proven:
            guesses.setdefault(node.output, readers[mark].output)
    _walk_back(b, guesses, numbering.match(b, guesses).partners)
    pairing = numbering.match(b, {v: u for v, u in guesses.items() if v not in refused and _comparable(v, u)})
    for value, partner in outputs:
        if value.const is not None and partner.const is not None:
            is_paired = constant_key(value.const) == constant_key(partner.const)
        else:
            is_paired = value in pairing.partners and numbering.same(pairing.partners[value], partner)
        if not is_paired:
            pairing.claims.append((value, partner))
    pairing.claims.sort(key=lambda claim: claim[1].producer.rank if claim[1].producer else -1)
    return pairing


def _results(model: Model, count: int, other: Model) -> list[Value]:
    """The outputs. A program may give the state that it updates as further outputs, or write it in place."""
    outputs = model.graph.outputs
    given, updates = outputs[len(outputs) - count :], outputs[: len(outputs) - count]
    if len(other.graph.outputs) > count:
        in_place = (node for node in model.graph.nodes if node.op.partition(".")[0].endswith("_"))
        updates = [node.output for node in in_place if node.outputs and not node.output.uses]
    return given + updates


def _comparable(value: Value, partner: Value) -> bool:
    if partner.producer is None or value.item or partner.item:  # an empty sequence shows nothing
        return False
    if any(partner is partner.producer.outputs[k] for k in partner.producer.omitted):
        return False
    types = {value.dtype, partner.dtype}
    return len(types) == 1 or types <= FLOATS or not all(types)


def _walk_back(b: Model, guesses: dict[Value, Value], paired: dict[Value, Value]) -> None:
    """Guess that the operands of two paired nodes are pairs too, for as long as the operators agree."""

    def likeness(mine: Value | None, theirs: Value | None) -> int:
        if mine is None or theirs is None or mine.producer is None or theirs.producer is None:
            return 0
        return 2 * (paired.get(mine) is theirs) + (mine.producer.op == theirs.producer.op)

    for node in reversed(b.graph.nodes):
        partner = next((guesses[v].producer for v in node.outputs if v in guesses), None)
        if partner is None or (partner.op, len(partner.inputs)) != (node.op, len(node.inputs)):
            continue
        if node.attrs.get("perm") != partner.attrs.get("perm"):  # their operands are in different layouts
            continue
        orders = [partner.inputs, partner.inputs[::-1]]  # the operands may have changed places
        order = max(orders, key=lambda operands: sum(map(likeness, node.inputs, operands)))
        for mine, theirs in zip((*node.inputs, *node.outputs), (*order, *partner.outputs), strict=False):
            if mine and theirs and mine.producer and mine not in paired:
                guesses.setdefault(mine, theirs)


def _weight_readers(nodes: Iterable[Node]) -> dict[Hashable, Node]:
    """The nodes that are alone in applying their operator to some weight."""
    marks = [
        ((node.op, constant_key(value.const)), node)
        for node in nodes
        for value in node.inputs
        if value and value.const is not None and value.const.size >= _WEIGHT and node.outputs
    ]
    counts = Counter(mark for mark, _ in marks)
    return {mark: node for mark, node in marks if counts[mark] == 1}


class _ValueNumbering:
    """The first model's nodes, by what they compute from what."""

    def __init__(self, model: Model, inputs: Mapping[Value, Value]) -> None:
        self.inputs = inputs
        self.nodes: dict[Hashable, Node] = {}
        #: For each value, the first that is computed in the same way.
        self.first = {value: value for value in model.graph.inputs}
        describe = describer(model, self.first)
        for node in model.graph.nodes:
            self.first |= zip(node.outputs, self.nodes.setdefault(describe(node), node).outputs, strict=True)

    def same(self, one: Value, other: Value) -> bool:
        return self.first.get(one, one) is self.first.get(other, other)

    def match(self, model: Model, guesses: dict[Value, Value]) -> Pairing:
        partners = dict(self.inputs)
        claims = []
        describe = describer(model, partners)
        for node in model.graph.nodes:
            equal = self.nodes.get(describe(node))
            for index, value in enumerate(node.outputs):
                guess = guesses.get(value)
                if equal and (guess is None or self.same(guess, equal.outputs[index])):
                    partners[value] = equal.outputs[index]
                elif guess is not None and index not in node.omitted:
                    partners[value] = self.first[guess]
                    claims.append((value, guess))
        return Pairing(partners, claims, self.first)


def _share_weights(values: list[Value]) -> None:
    """Make equal weights one object. Comparing their bytes in full takes less time than hashing them."""
    seen: dict[Hashable, list[Tensor]] = {}
    for value in values:
        if (tensor := value.const) is not None and _is_weight(tensor):
            alike = seen.setdefault((tensor.dtype, tensor.shape, tensor.head()), [])
            twin = next((other for other in alike if other is tensor), None)
            twin = twin or next(
                (other for other in alike if _same_bytes(other, tensor, len(alike) > 2)), None
            )
            alike += [] if twin else [tensor]
            value.const = twin or tensor


def _same_bytes(a: Tensor, b: Tensor, by_digest: bool) -> bool:
    if by_digest or not (isinstance(a.data, FileRange) and isinstance(b.data, FileRange)):
        return a.digest() == b.digest()
    return all(ours == theirs for ours, theirs in zip(a.chunks(), b.chunks(), strict=True))


def _is_weight(tensor: Tensor) -> bool:
    return tensor.size >= 1 << 14


def constant_key(tensor: Tensor) -> Hashable:
    """Equal for two constants of paired models exactly when their types, shapes and bits are."""
    return tensor if _is_weight(tensor) else (tensor.dtype, tensor.shape, tensor.digest())


def describer(
    model: Model, known: Mapping[Value, Hashable], constant: Callable[[Tensor], Hashable] = constant_key
) -> Callable[[Node], Hashable]:
    """A function that gives equal descriptions only for nodes that must give equal results."""
    functions = tuple(function.source.SerializeToString() for function in model.functions.values())
    sparse = {
        t.values.name: t.SerializeToString() for t in getattr(model.graph.source, "sparse_initializer", ())
    }

    def operand(value: Value | None, local: dict[Value, int]) -> Hashable:
        if value is None:
            return None
        if value.const is not None:
            return constant(value.const)
        return local[value] if value in local else known.get(value) or sparse.get(value.name) or value

    def attribute(content: Any, local: dict[Value, int]) -> Hashable:
        if isinstance(content, Graph):
            inner = [*content.inputs, *(value for node in content.nodes for value in node.outputs)]
            local = local | {value: k for k, value in enumerate(inner, len(local))}
            return tuple(describe(node, local) for node in (*content.nodes, content.sink))
        if isinstance(content, Tensor):
            return content.dtype, content.shape, content.digest()
        return repr(content)  # -0.0 is not 0.0

    def describe(node: Node, local: dict[Value, int]) -> Hashable:
        return (
            (node.op, node.domain, _version(node, model)),
            (len(node.outputs), node.omitted, is_random(node) and node.name),
            model.function_of(node) and (functions, getattr(node.source, "overload", "")),
            tuple(operand(value, local) for value in node.inputs),
            tuple((name, attribute(node.attrs[name], local)) for name in sorted(node.attrs)),
        )

    return lambda node: describe(node, {})


def _version(node: Node, model: Model) -> int | None:
    """The operators that only rearrange elements or read a shape have meant the same in every opset."""
    if (schema := signature_of(node, model.opset)) is None or model.opset > NEWEST_OPSET:
        return model.opsets.get(node.domain)
    record = record_of(node)
    is_stable = record.kind in (Kind.VIEW, Kind.REARRANGEMENT) or Trait.READS_SHAPE in record.traits
    return 0 if is_stable else schema.since
