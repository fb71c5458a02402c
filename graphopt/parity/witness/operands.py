"""What a rule for wishes sees of one call in one run."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphopt.graph.dtypes import Array
from graphopt.parity.witness.tape import Call


@dataclass(frozen=True, slots=True)
class Operands:
    call: Call
    values: Mapping[str, Array]
    #: Which of the call's results the wish is for.
    position: int

    def __getitem__(self, k: int) -> Array:
        return np.asarray(self.values[self.call.inputs[k]], np.float64)

    @property
    def result(self) -> Array:
        return np.asarray(self.values[self.call.outputs[self.position]], np.float64)

    def has(self, k: int) -> bool:
        return k < len(self.call.inputs) and bool(self.call.inputs[k])

    def shape(self, k: int) -> tuple[int, ...]:
        return self.values[self.call.inputs[k]].shape

    def attr(self, name: str, default: Any = None) -> Any:
        return self.call.attrs.get(name, default)

    def integers(self, k: int, name: str = "") -> list[int]:
        """An argument that is an operand, or an attribute in older opsets. It is empty if it is left out."""
        return self.values[self.call.inputs[k]].ravel().tolist() if self.has(k) else [*self.attr(name, ())]


#: Takes the wish for the result and an operand's position. Gives the wish for that operand, or None.
Rule = Callable[[Operands, Array, int], Any]
