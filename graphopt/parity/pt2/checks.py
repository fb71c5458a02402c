"""The steps of the check for exported programs."""

from collections.abc import Mapping

from graphopt.formats.meaning import Meaning
from graphopt.formats.pt2.operators import effects_of
from graphopt.formats.pt2.program import program_of
from graphopt.graph.ir import Model, Node, Value
from graphopt.parity.formats import FormatChecks
from graphopt.parity.pt2.inputs import ProgramInputs
from graphopt.parity.regions.structure import Structure
from graphopt.rewrites.aten.memory import Memory, is_random
from graphopt.runtimes.executor import Executor, executor_for
from graphopt.runtimes.runtime import Runtime
from graphopt.runtimes.torch_executor import TorchExecutor


class ProgramChecks(FormatChecks):
    generator = ProgramInputs

    def executor(self, model: Model, meaning: Meaning | None, runtime: Runtime) -> Executor:
        memory = Memory(model.graph, program_of(model))
        written = frozenset(value.name for value in model.constants() if memory.is_volatile(value))
        return executor_for(model, runtime, meaning=meaning or Meaning(), written=written)

    def in_float64(self, executor: Executor) -> Executor | None:
        return executor.widened() if isinstance(executor, TorchExecutor) else None

    def is_random(self, model: Model) -> bool:
        return any(map(is_random, model.graph.walk()))

    def partners(self, first: Model, second: Model) -> dict[Value, Value]:
        """A rewrite keeps the names of values, and torch names them alike in any export."""
        named = {value.name: value for node in first.graph.nodes for value in node.outputs}
        return {v: named[v.name] for node in second.graph.nodes for v in node.outputs if v.name in named}

    def in_onnx_operators(self, model: Model) -> tuple[Model, Mapping[Value, Value]]:
        from graphopt.rewrites.aten.shadow import shadow

        return shadow(model)

    def stray_effects(self, structure: Structure) -> list[Node]:
        pairing = structure.pairing
        covered = {node for region in structure.regions for node in (*region.ours, *region.theirs)}
        paired = {*pairing.partners, *pairing.partners.values()}
        memories = {m.graph: Memory(m.graph, program_of(m)) for m in (structure.a, structure.b)}
        return [
            node
            for node in (*structure.a.graph.nodes, *structure.b.graph.nodes)
            if (effects := effects_of(node.op)) and effects.writes and node.outputs
            if node not in covered and node.output not in paired and not _is_idle(node, memories[node.graph])
        ]


def _is_idle(node: Node, memory: Memory) -> bool:
    """Whether it writes to a temporary that no later call reads."""
    written = memory.storage(node.output)
    if written in memory.external | memory.returned:
        return False
    later = (n for n in node.graph.nodes if n.rank > node.rank and not _is_guard(n))
    return not any(memory.storage(value) is written for reader in later for value in reader.reads())


def _is_guard(node: Node) -> bool:
    return node.op.startswith("nan_to_num_.") and not node.output.uses


CHECKS = ProgramChecks()
