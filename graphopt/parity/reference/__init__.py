"""A model that computes what another one means, built without the rules that it is used to check.

Nothing here reads a rule file, the promotion table or the lattice, so a fault in one is a mismatch.
"""

from graphopt.formats.meaning import Meaning
from graphopt.formats.onnx.functions import inline_functions
from graphopt.graph.ir import Model
from graphopt.parity.reference.at_float import at_float
from graphopt.parity.reference.nan import guard_relu, keep_nan, tie_masks, tie_nans
from graphopt.parity.reference.promoted import promote
from graphopt.parity.reference.runnable import make_runnable
from graphopt.rewrites.promotion.validity import plainly_healthy


def reference_model(model: Model, meaning: Meaning) -> Model:
    """The model itself if there is nothing to do, and otherwise a copy with the same names."""
    ties = meaning.propagate_nan or meaning.propagate_nan_ties
    asked = meaning.sanitize_relu or ties or meaning.compute_at_float
    model.graph.sort()
    if not asked and plainly_healthy(model):
        return model
    twin = model.clone()
    inline_functions(twin)
    changed = promote(twin)
    nodes = [n for n in twin.graph.walk() if not n.domain and n.outputs and n.input(0)]
    for node in tie_masks(nodes, meaning.propagate_nan_ties) if ties else ():
        tie_nans(node, twin.opset)
    for node in nodes:
        if meaning.sanitize_relu:
            guard_relu(node, twin.opset)
        if meaning.propagate_nan:
            keep_nan(node, twin.opset)
        changed |= make_runnable(node, twin.opset)
    twin.graph.sort()
    return at_float(twin) if meaning.compute_at_float else twin if changed or asked else model
