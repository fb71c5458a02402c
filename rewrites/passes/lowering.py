"""What a user sees of the lowerings that are no patterns. Their code is in `rewrites/lowering/`."""

from functools import partial

from graphopt.rewrites.passes import Pass
from graphopt.rewrites.phases import Phase

_lowering = partial(Pass, topic="lower", phase=Phase.LOWER)

PLAIN_FORM = _lowering(
    name="plain-form",
    doc="Spell a node in the way that most runtimes know: defaults written out, operands for every axis, "
    "explicit "
    "padding and sizes, positive axes, and no unused outputs.",
)
CHANGE_TYPE = _lowering(
    name="change-type",
    doc="Compute a node in another type that holds all its values: a wider one, or a narrower one if "
    "ranges show that.",
)
NARROW_TYPE = _lowering(
    name="narrow-type",
    doc="Compute a float64 node in float32, or an integer one in a type that may not hold its values. "
    "The summary "
    "names such nodes.",
    tags=frozenset({"changes-nan"}),
)
UNROLL = _lowering(
    name="unroll",
    doc="Write out the turns of a Loop or a Scan whose length is fixed.",
)
FUNCTION_BODY = _lowering(
    name="function-body",
    doc="Replace an operator with the body that ONNX defines it by, and simplify that.",
)
FUNCTION_BODY_WITH_NAN = _lowering(
    name="function-body-with-nan",
    doc="The same for DynamicQuantizeLinear and for an Attention that is given the lengths of its keys, "
    "whose "
    "bodies spread a NaN that onnxruntime's kernels pass over.",
    tags=frozenset({"changes-nan"}),
)
LOWERING_PASSES = (PLAIN_FORM, CHANGE_TYPE, NARROW_TYPE, UNROLL, FUNCTION_BODY, FUNCTION_BODY_WITH_NAN)
