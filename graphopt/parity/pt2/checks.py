"""The steps of the check for exported programs."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from graphopt.formats.meaning import Meaning
from graphopt.formats.pt2.program import program_of
from graphopt.graph.dtypes import Array
from graphopt.graph.ir import Model, Value
from graphopt.graph.properties import Trait
from graphopt.graph.records import record_of
from graphopt.parity.difference import Difference, Tolerance, difference, differences
from graphopt.parity.formats import FormatChecks
from graphopt.parity.inputs.probes import Kind
from graphopt.parity.noise import output_types, working_types
from graphopt.parity.pt2.inputs import ProgramInputs
from graphopt.parity.regions import Region, RegionResults
from graphopt.parity.verdict import Feed, Settings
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

    def is_random(self, model: Model) -> bool:
        return any(map(is_random, model.graph.walk()))

    def partners(self, first: Model, second: Model) -> dict[Value, Value]:
        """A rewrite keeps the names of values, and torch names them alike in any export."""
        named = {value.name: value for node in first.graph.nodes for value in node.outputs}
        return {v: named[v.name] for node in second.graph.nodes for v in node.outputs if v.name in named}

    def regions(
        self,
        first: Executor,
        second: Executor,
        sets: Sequence[tuple[Kind, Feed]],
        settings: Settings,
        stub: bool,
    ) -> RegionResults | None:
        """Calls share memory and cannot be cut out, so the second program runs whole, on our values."""
        assert isinstance(first, TorchExecutor) and isinstance(second, TorchExecutor)
        if stub:
            return None
        types, pairs = working_types(first.model), self.partners(first.model, second.model)
        limits = {value.name: Tolerance.fit_for(dtype, dtype, settings) for value, dtype in types.items()}
        ends = output_types(first)
        inner: dict[str, Difference] = {}
        outer: dict[str, Difference] = {}
        for kind, feed in sets:
            results, found, saturated = first.force(second, feed, limits, partial(_compare, limits, kind))
            excused = _past_saturation(first.model, saturated) if kind is Kind.NON_FINITE else set()
            for name, each in found.items():
                each = Difference(saturated=True) if each.fault and name in excused else each
                inner[name] = inner.get(name, each) | each
            found = differences(*results, lambda n: Tolerance.fit_for(ends[n], ends[n], settings), kind)
            outer |= {name: each for name, each in found.items() if each.fault}
        regions = [
            Region(value, partner, [value.producer], inner[value.name])
            for value, partner in pairs.items()
            if value.producer and value.name in inner
        ]
        # A result that still differs was computed from values that the first program has no name for.
        regions += [Region(Value(name), Value(name), [], each) for name, each in outer.items()]
        return RegionResults(regions, next((region for region in regions if region.failed), None))


def _compare(limits: Mapping[str, Tolerance], kind: Kind, name: str, want: Array, got: Array) -> Difference:
    return difference(want, got, limits[name], kind)


def _past_saturation(model: Model, saturated: set[str]) -> set[str]:
    """Return the values, other than guards, that depend on a number which a guard made from Inf.

    Where arithmetic on such a number overflows depends on its order.
    """
    reached: set[str] = set()
    guards: set[str] = set()
    for node in model.graph.nodes:
        names, record = {value.name for value in node.outputs}, record_of(node)
        if Trait.RECTIFIES in record.traits or record.function is np.nan_to_num:
            guards |= names
            reached |= names & saturated
        if any(value and value.name in reached for value in node.inputs):
            reached |= names
    return reached - guards


CHECKS = ProgramChecks()
