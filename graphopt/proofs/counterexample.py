"""Two models and the inputs on which they differ."""

from dataclasses import dataclass, field

from graphopt.graph.dtypes import Array


@dataclass(frozen=True, slots=True, eq=False)
class Counterexample:
    """What refutes a rule, in a form that onnxruntime can replay."""

    #: The finding in words. It starts with "counterexample: ".
    text: str
    #: Serialized, self-contained ONNX models with the same input and output names: the reference side,
    #: and what the rule made of it.
    left: bytes = field(repr=False)
    right: bytes = field(repr=False)
    #: The inputs as both models take them, so bfloat16 is held as float32.
    feed: dict[str, Array] = field(repr=False)
