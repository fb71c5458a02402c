"""The steps of a rewrite, for a model of torch calls."""

from collections import Counter
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from json import dumps, loads

from graphopt.formats.meaning import Meaning
from graphopt.formats.pt2.calls import arguments, described, is_tensor
from graphopt.formats.pt2.operators import AUTOCAST, LOOPS, WRAPPERS, effects_of
from graphopt.formats.pt2.program import Program, program_of
from graphopt.formats.pt2.schema import CPU, Json
from graphopt.formats.pt2.symbols import InexpressibleError, symbol_names
from graphopt.graph.ir import Graph, Model, Node, Value
from graphopt.rewrites.aten import guards, in_place, layout
from graphopt.rewrites.aten.memory import Memory, family, is_random, switches_mode
from graphopt.rewrites.aten.promotion import promote
from graphopt.rewrites.aten.table import Row
from graphopt.rewrites.aten.translate import Translation
from graphopt.rewrites.catalog import Selection, topic_rules
from graphopt.rewrites.editor import Constraints, Log
from graphopt.rewrites.language.syntax import Rule
from graphopt.rewrites.passes.redundancy import DEAD_CODE, DUPLICATE_WEIGHTS
from graphopt.rewrites.simplify import simplify, unsettled

#: One round may free a weight for folding, or leave calls that the next can raise.
MAX_ROUNDS = 6
#: Two parameters that happen to be equal are still two entries of the state dict. And a list of sizes costs
#: no node here, so nothing is gained by making it a constant.
_NOT_FOR_PROGRAMS = (DUPLICATE_WEIGHTS.name, "reshape-constant-target")
_GUARD_TOPICS = ("propagate-nan", "sanitize-relu")
_MAKES_A_TENSOR = {"clone", "lift_fresh_copy", "_to_copy", "zeros", "ones", "full", "scalar_tensor", "arange"}


def promote_types(model: Model, log: Log) -> None:
    for graph in plain_graphs(model):
        promote(graph, log)
        layout.describe_new(graph, program_of(model))


def guard_rules(meaning: Meaning) -> list[Rule]:
    return [rule for topic in _GUARD_TOPICS if topic in meaning.options() for rule in topic_rules(topic)]


def change_meaning(model: Model, meaning: Meaning, log: Log, idle: Container[Node] = ()) -> None:
    """Apply --sanitize-relu and --propagate-nan, except to the `idle` calls."""
    for graph in [*model.graph.graphs()]:
        guards.apply_guards(graph, guard_rules(meaning), log, idle)
        layout.describe_new(graph, program_of(model))


def simplify_program(model: Model, selection: Selection, log: Log) -> None:
    """The rules work on a copy, which takes the model's place only if torch can express all of it."""
    copy, own = model.clone(), Log()
    if not plain_graphs(copy):
        log.notes.append("The program switches autocast or gradients on and off, so no rule was applied.")
        return
    try:
        for _ in range(MAX_ROUNDS):
            before = len(own.places)
            for graph in reversed(plain_graphs(copy)):
                _simplify_graph(copy, graph, selection.without(*_NOT_FOR_PROGRAMS), own)
            if len(own.places) == before:
                break
        else:
            own.notes.append(unsettled(f"{MAX_ROUNDS} rounds", own.places[before:]))
    except InexpressibleError as error:
        log.notes.append(f"No rule was applied, because {error}.")
        return
    model.graph = copy.graph
    log.extend(own)


def plain_graphs(model: Model) -> list[Graph]:
    """The graphs whose calls mean what they say, outer ones first. Under autocast, casts are implicit."""
    if any(switches_mode(node) for node in model.graph.walk()):
        return []
    return [*_plain_graphs(model.graph, False)]


def _plain_graphs(graph: Graph, autocast: bool) -> Iterator[Graph]:
    if not autocast:
        yield graph
    for node in graph.nodes:
        if node.op in WRAPPERS | LOOPS:
            inside = arguments(node).get("#2") is not False if node.op == AUTOCAST else False
            for nested in node.subgraphs():
                yield from _plain_graphs(nested, autocast or inside)


def _simplify_graph(model: Model, graph: Graph, selection: Selection, log: Log) -> None:
    if DEAD_CODE in selection:
        _remove_proven_assertions(graph, log)
    with raised(model, graph) as target:
        simplify(replace(model, graph=graph), selection, target, log)


@contextmanager
def raised(model: Model, graph: Graph, more_rows: Sequence[Row] = ()) -> Iterator[Constraints]:
    """Within the block rules may edit the graph. After it the graph holds torch calls again."""
    program = program_of(model)
    before = layout.survey(graph, program)
    undone = in_place.take_out_of_place(graph, program)
    memory = Memory(graph, program)
    frozen = {n for n in graph.nodes if any(map(memory.is_volatile, (*n.inputs, *n.outputs)))}
    impure = frozen | _impure(graph)
    with translated(model, graph, memory, impure, more_rows) as translation:
        yield Constraints(translation.is_buildable, lambda node: node not in impure)
    in_place.put_back_in_place(graph, program, undone)
    layout.mend(graph, program, before, frozen, translation.device)


@contextmanager
def translated(
    model: Model, graph: Graph, memory: Memory, impure: set[Node], more_rows: Sequence[Row] = ()
) -> Iterator[Translation]:
    """The graph as the rule engine sees it: by itself, with its calls raised as far as is safe.

    `impure` grows by the calls that must stay for the sake of an output.
    """
    program, device = program_of(model), _main_device(graph)
    translation = Translation(graph, program.symbols, device, more_rows)
    variables = [(value, value.const) for value in _variables(graph, program, memory, device)]
    nested = {node: node.attrs for node in graph.nodes if node.subgraphs()}
    parent, inputs, ports = graph.parent, graph.inputs, graph.input_ports
    graph.parent, graph.inputs, graph.input_ports = None, [], []  # their shapes are set, and stay so
    for value, _ in variables:
        value.const = None
    for node in nested:
        node.attrs = {"identity": id(node)}
    for node in [*graph.nodes]:
        if _makes_an_output(node, memory):
            impure.add(node)
        tensors = [value for value in (*node.inputs, *node.outputs) if is_tensor(value)]
        at_home = all(layout.device_of(value) in (device, None) for value in tensors)
        # Where no weight can be stored, a constant would only come down as the call that it was.
        if node not in impure and not node.pinned and at_home and (node.inputs or not parent):
            translation.lift(node)
    yield translation
    graph.parent, graph.inputs, graph.input_ports = parent, inputs, ports
    for node, attrs in nested.items():
        node.attrs = attrs
    translation.lower()
    for value, tensor in variables:
        value.const = tensor


def _main_device(graph: Graph) -> Json:
    devices = (layout.device_of(value) for node in graph.nodes for value in node.outputs if value.shape)
    counts = Counter(dumps(device) for device in devices if device)
    device: Json = loads(counts.most_common(1)[0][0]) if counts else CPU
    return device


def _variables(graph: Graph, program: Program, memory: Memory, device: Json) -> list[Value]:
    """The weights that no rule may take for constants.

    A folded weight must leave the state dict, so that an old one fails to load. So one that has another
    reader, or another name, is not folded.
    """
    has_gradients = any(kind.startswith(("gradient", "loss")) for kind, _ in program.specs("output"))
    updated = program.named_in_signature()
    entries = Counter(weight.entry for weight in program.weights.values())
    weights = {weight.tensor: weight for weight in program.weights.values()}
    found = []
    for value in {v: None for node in (*graph.nodes, graph.sink) for v in node.inputs if v and v.const}:
        weight = weights.get(value.const)
        if weight and weight.tensor:
            stored = program.archive.entries[weight.entry].data.length
            if (
                weight.name in updated
                or (weight.kind == "parameter" and has_gradients)
                or (weight.folder == "weights" and len(value.uses) > 1)
                or entries[weight.entry] > 1
                or weight.tensor.nbytes > stored  # an expanded tensor
                or memory.is_volatile(value)
                or layout.device_of(value) != device
            ):
                found.append(value)
    return found


def _makes_an_output(node: Node, memory: Memory) -> bool:
    """Whether the call is what keeps an output apart from the inputs, the weights and the other outputs."""
    if family(node) not in _MAKES_A_TENSOR or len(node.outputs) != 1:
        return False
    operand = node.input(0)
    if memory.storage(node.output) not in memory.returned:
        return False
    if operand is None or not is_tensor(operand):
        return True
    return operand.dtype is node.output.dtype and memory.storage(operand) in memory.external | memory.returned


def _impure(graph: Graph) -> set[Node]:
    """The calls that do more than compute their results from their inputs."""
    found = set()
    known = {name for value in graph.inputs for name in _data_dependent_sizes(value)}
    for node in graph.nodes:
        sizes = {name for value in node.outputs for name in _data_dependent_sizes(value)}
        effects = effects_of(node.op)
        if node.op in WRAPPERS | LOOPS:
            is_plain = not any(_impure(nested) for nested in node.subgraphs())
        else:
            is_plain = effects is not None and not effects.writes and not is_random(node)
        # Later shapes and assertions name the symbol that such a call defines.
        if not is_plain or not node.outputs or not sizes <= known:
            found.add(node)
        known |= sizes
    return found


def _data_dependent_sizes(value: Value) -> list[str]:
    found = described(value)
    sizes = found.json.get("sizes", [found.json]) if found else []
    texts = (size["as_expr"]["expr_str"] for size in sizes if "as_expr" in size)
    return [name for text in texts for name in symbol_names(text) if "u" in name]


def _remove_proven_assertions(graph: Graph, log: Log) -> None:
    """torch asserts the type of whatever it casts. Only for an input can that fail."""
    for node in [*graph.nodes]:
        if node.op == "_assert_tensor_metadata.default" and not node.pinned and not node.outputs:
            given, value = arguments(node), node.input(0)
            checks = {name for name, expected in given.items() if expected is not None}
            is_input = value is None or (value in graph.inputs and graph.parent is None)
            holds = value and given.get("dtype") in (None, value.dtype)
            if holds and not is_input and checks <= {"a", "dtype", "device", "layout"}:
                graph.remove(node)
                log.add(DEAD_CODE.name, [node], 1)
