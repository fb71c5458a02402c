"""Keep a clearer graph from switching onnxruntime to a slower kernel.

onnxruntime merges a residual Add and the layer norm after it into SkipLayerNormalization once it can prove
that the Add's operands have one shape. Constant Reshape targets give it that proof, and on a CPU the merged
kernel is slower than the two that it replaces.
"""

from graphopt.graph import dims
from graphopt.graph.ir import Node, Port
from graphopt.rewrites.editor import Editor
from graphopt.rewrites.passes import ModelPass
from graphopt.rewrites.phases import Phase

_NORMS = ("LayerNormalization", "ReduceMean")


def _withhold_shapes(editor: Editor) -> None:
    """Declare one operand of each such Add with dimension names of its own.

    The model must be inferred, and is left with those names in the place of its true shapes.
    """
    for count, node in enumerate([*filter(_is_residual, editor.model.graph.walk())]):
        if value := next((v for v in node.inputs if v and v.producer), None):
            value.source = value.source or Port(value.name, value.dtype)
            value.shape = tuple(
                size if isinstance(size, int) else dims.symbol("named", f"residual_{count}_{k}")
                for k, size in enumerate(value.shape or ())
            )
            editor.log.add(WITHHOLD_SHAPES.name, [node])


def _is_residual(node: Node) -> bool:
    if node.op != "Add" or node.domain or len(node.inputs) != 2 or len(shape := node.output.shape or ()) != 3:
        return False
    alike = all(value is not None and value.shape == shape for value in node.inputs)
    dynamic = not all(isinstance(d, int) for d in shape)
    return alike and dynamic and any(user.op in _NORMS for user in node.output.uses)


WITHHOLD_SHAPES = ModelPass(
    "withhold-shapes",
    "shapes",
    "Declare a residual Add's operand with dimension names of its own, so that onnxruntime does not use "
    "SkipLayerNormalization, which is slow on a CPU. The names are false, and tract refuses them.",
    _withhold_shapes,
    phase=Phase.STEER_RUNTIME,
    opt_in=True,
)
