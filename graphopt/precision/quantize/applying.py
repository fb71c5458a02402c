"""Make a copy of the model with its layers in chosen forms, or with a switch for each."""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any

from graphopt.graph.dtypes import DType
from graphopt.graph.inference import infer
from graphopt.graph.ir import Graph, Model, Node, Port, Value, constant
from graphopt.graph.shapes.facts import UnknownError
from graphopt.graph.tensor import Tensor
from graphopt.precision.quantize.building import Builder
from graphopt.precision.quantize.layers import Form, Kind, Layer
from graphopt.precision.quantize.static import join_sums
from graphopt.rewrites.draft import Draft
from graphopt.rewrites.editor import Constraints, Editor, Log

#: The input of a `switched` model, which holds the number of the one layer that is quantized.
SWITCH = "graphopt quantized layer"
QUANTIZE = "quantize"


def applied(model: Model, choice: Mapping[Layer, Form], log: Log | None = None) -> Model:
    copy, readers = _copied(model, choice)
    editor, shared = Editor(copy, Constraints(), log or Log()), dict[Hashable, Any]()
    first = next(iter(copy.graph.nodes))
    successors: dict[Node, Node | None] = {}  # a recurrent layer has two weights, and is replaced for each
    for layer, reader, place in readers:
        node = successors.get(reader) or reader
        build = Builder(Draft(node, copy.opset), shared)
        build.outer = Builder(Draft(first, copy.opset), shared) if node.graph.parent else None
        old, new = choice[layer].build(build, node, place)
        editor.commit(QUANTIZE, [node], _pairs(node, old, new), build.draft)
        successors[reader] = new.producer
    if any(form.kind is Kind.STATIC for form in choice.values()):
        join_sums([*copy.graph.nodes])
    infer(copy)
    return copy


def switched(model: Model, forms: Mapping[Layer, Form]) -> Model:
    """One model for trying each layer's form by itself, so that the weights are loaded only once."""
    copy, readers = _copied(model, forms)
    switch, numbers = (
        copy.graph.add_input(Port(SWITCH, DType.INT64, ())),
        {layer: k for k, layer in enumerate(forms)},
    )
    for layer, node, place in readers:
        draft = _aside(node, copy.opset)
        pairs = _pairs(node, *forms[layer].build(Builder(draft), node, place))
        branches, users = (
            {"then_branch": draft.root.graph, "else_branch": Graph()},
            [[*old.uses] for old, _ in pairs],
        )
        draft.root.graph.remove(draft.root)
        for k, (old, new) in enumerate(pairs):
            branches["then_branch"].add_output(new, Port(f"quantized {k}", old.dtype))
            kept = branches["else_branch"].add("Identity", [old]).output
            branches["else_branch"].add_output(kept, Port(f"float {k}", old.dtype))
        is_chosen = node.graph.add(
            "Equal", [switch, constant(Tensor.of(numbers[layer], DType.INT64))], near=node
        )
        either = node.graph.add("If", [is_chosen.output], branches, outputs=len(pairs), near=node)
        for (old, _), result, readers_of_old in zip(pairs, either.outputs, users, strict=True):
            result.dtype, result.shape = old.dtype, old.shape
            for user in readers_of_old:
                user.replace_input(old, result)
        copy.opsets |= {made.domain: copy.opsets.get(made.domain, 1) for made in draft.nodes if made.domain}
    return copy


def nodes_of(model: Model, layer: Layer, form: Form) -> Iterator[Node | None]:
    """The nodes that a form takes, for a look at them. A None says that the opset cannot express it."""
    for node, place in layer.readers:
        draft = _aside(node, model.opset)
        try:
            form.build(Builder(draft), node, place)
            yield from draft.nodes
        except UnknownError:
            yield None
        finally:
            draft.discard()


def _aside(node: Node, opset: int) -> Draft:
    """A draft in a graph of its own, for nodes that stand in for this one."""
    root = Graph().add("Identity")
    root.output.dtype = node.output.dtype
    return Draft(root, opset)


def _copied(model: Model, layers: Mapping[Layer, Form]) -> tuple[Model, list[tuple[Layer, Node, int]]]:
    """A copy, and its nodes that read these layers' weights, in order."""
    copies: dict[Value, Value] = {}
    copy = model.clone(copies)
    order = {node: k for k, node in enumerate(copy.graph.walk())}
    found = [
        (layer, copies[node.output].producer, place) for layer in layers for node, place in layer.readers
    ]
    return copy, sorted(
        ((layer, node, k) for layer, node, k in found if node), key=lambda each: order[each[1]]
    )


def _pairs(node: Node, old: Value, new: Value) -> list[tuple[Value, Value]]:
    """A recurrent layer has further outputs."""
    if len(node.outputs) == 1 or new.producer is None:
        return [(old, new)]
    return [(a, b) for a, b in zip(node.outputs, new.producer.outputs, strict=True) if a.uses]
