"""The ranges that can be proved of a model's values, whichever format it has."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from graphopt.graph.inference import infer
from graphopt.graph.ir import Model, Node, Value
from graphopt.parity.formats import checks_for
from graphopt.parity.inputs.bounds import InputBounds, Span, input_bounds

if TYPE_CHECKING:
    from graphopt.graph.ranges.analysis import Analysis
    from graphopt.graph.ranges.interval import Range


@dataclass(eq=False)
class Proved:
    """The model is inferred, and has no functions. Nothing is analysed before it is asked for."""

    model: Model
    given: Mapping[str, Span]

    @staticmethod
    def for_copy(model: Model, given: Mapping[str, Span]) -> Proved:
        """For a model as it was read."""
        checks_for(model).flatten(copy := model.clone())
        infer(copy)
        return Proved(copy, given)

    @cached_property
    def bounds(self) -> InputBounds:
        return input_bounds(self.model, self.given)

    @cached_property
    def _stand_in(self) -> tuple[Model, Mapping[Value, Value] | None]:
        return checks_for(self.model).in_onnx_operators(self.model)

    @cached_property
    def analysis(self) -> Analysis:
        from graphopt.graph.ranges.analysis import Analysis

        return Analysis(self._stand_in[0], self.bounds.spans)

    def of(self, value: Value) -> Range | None:
        values = self._stand_in[1]
        found = value if values is None else values.get(value)
        return None if found is None else self.analysis.of(found)

    @property
    def is_finite(self) -> bool:
        """Whether no input within the bounds gives an output that is, or came of, NaN or Inf."""
        if self.bounds.missing:
            return False
        return all(map(self.analysis.is_sound, self.analysis.model.graph.outputs))

    def doubts(self) -> dict[Node, str]:
        """The nodes that may make a harmful NaN or Inf, in order, each with a phrase on its operands."""
        own = {node.name: node for node in self.model.graph.walk()} if self._stand_in[1] is not None else {}
        found: dict[Node, str] = {}
        for node in self.analysis.doubts():
            found.setdefault(own.get(node.name, node), self._operands_text(node))
        return found

    def _operands_text(self, node: Node) -> str:
        if node in self.analysis.unknown:
            return "graphopt knows no range for its result"
        operands = [*dict.fromkeys(filter(None, node.inputs))][:4]
        return "; ".join(f"{v.name or 'a constant'!r} {_range_text(self.analysis.of(v))}" for v in operands)


def _range_text(x: Range) -> str:
    text = f"is {x.lowest:.6g}" if x.lowest == x.highest else f"may span {x.lowest:.6g} to {x.highest:.6g}"
    return text + " or be NaN" * x.may_be_nan
