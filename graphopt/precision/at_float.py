"""Make a half-precision model's activations and norms compute in float32 and round once."""

from graphopt.graph.dtypes import HALVES, DType
from graphopt.graph.ir import Model, Node
from graphopt.precision.formulas import formulas
from graphopt.precision.operands import Slots, slots_of, standard_op
from graphopt.precision.retype import retype
from graphopt.rewrites.editor import Log

NAME = "compute-at-float"


def compute_at_float(model: Model, log: Log) -> int:
    """Edit an inferred model, and return how many places changed. Fused operators already round only once."""
    before = log.fired[NAME]
    for half in sorted(HALVES):
        plan: dict[Node, Slots] = {}
        for formula in formulas(model):
            steps = {n: slots for n in formula if (slots := slots_of(n, model.opset, half, DType.FLOAT32))}
            if steps:
                log.add(NAME, steps)
                plan |= steps
        if plan:
            nodes = len([*model.graph.walk()])
            retype(model, plan, half, DType.FLOAT32)
            log.saved[NAME] += nodes - len([*model.graph.walk()])
            model.graph.sort()
    for node in model.graph.walk():
        half_statistics = standard_op(node) and node.attrs.get("stash_type") in HALVES
        if half_statistics and not node.pinned and not any(value.uses for value in node.outputs[1:]):
            del node.attrs["stash_type"]
            log.add(NAME, [node])
    return log.fired[NAME] - before
