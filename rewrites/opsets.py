"""Move a model to another opset.

Most new versions of an operator only add types or attributes, and `normal_form` already hides the attributes
that became inputs. The table holds the versions that changed anything else.
"""

from collections.abc import Callable
from typing import Any

from graphopt.errors import UsageError
from graphopt.formats import dims
from graphopt.formats.dtypes import DType
from graphopt.formats.graph import Model, Node
from graphopt.formats.operators import MOVED, NEWEST_OPSET, schema, signature
from graphopt.rewrites.attributes import is_default
from graphopt.rewrites.draft import OLDEST_OPSET, Draft
from graphopt.rewrites.shapes import MALFORMED, infer
from graphopt.rewrites.shapes.facts import UnknownError, axis_of, ints_of, rank_of, shape_of

#: The oldest IR version that may hold each opset, from the opset on which it is needed.
_IR_VERSIONS = {9: 4, 10: 5, 11: 6, 12: 7, 15: 8, 19: 9, 21: 10, 23: 11, 24: 12, 25: 13, 28: 14}

#: Edits a node across one version: forwards if the flag is true. Raises UnknownError if it cannot.
Step = Callable[[Node, Draft, bool], None]


#: onnxruntime runs these up to opset 21, and has no kernel for the version that opset 22 brought.
STRANDED = frozenset({
    "Bernoulli", "GlobalLpPool", "MaxRoiPool", "Multinomial", "RandomNormal", "RandomNormalLike",
    "RandomUniform", "RandomUniformLike", "RoiAlign",
})  # fmt: skip
_STRANDED_AFTER = 21


def loadable_opset(model: Model, target: int) -> tuple[int, list[str]]:
    """The opset nearest to `target` at which onnxruntime still loads the model, and why if it is another."""
    ops = sorted({node.op for node in model.graph.walk() if not node.domain} & STRANDED)
    if not ops or not model.opset <= _STRANDED_AFTER < target:
        return target, []
    why = f"onnxruntime cannot run {', '.join(ops)} in a later one"
    return _STRANDED_AFTER, [f"The model has opset {_STRANDED_AFTER}, not {target}: {why}."]


def convert_opset(model: Model, target: int) -> None:
    if not OLDEST_OPSET <= target <= NEWEST_OPSET:
        raise UsageError(f"--opset must be between {OLDEST_OPSET} and {NEWEST_OPSET}")
    source = model.opsets.get("", target)
    if source > NEWEST_OPSET:
        raise UsageError(
            f"the model's opset {source} is newer than graphopt knows, so it cannot be converted"
        )
    infer(model)
    up = target > source
    crossed = range(source + 1, target + 1) if up else range(source, target, -1)
    for node in model.graph.walk() if crossed else ():
        if not node.domain and schema(node.op, source) is not None:
            name = str(node)
            try:
                for version in crossed:
                    if step := _STEPS.get((node.op, version)):
                        step(node, Draft(node, target), up)
                _conform(node, source, target)
            except MALFORMED:
                raise UsageError(
                    f"{name} has no equivalent in opset {target}; the model's is {source}"
                ) from None
    model.opsets[""] = target
    model.ir_version = max([model.ir_version, *(ir for first, ir in _IR_VERSIONS.items() if first <= target)])


def _conform(node: Node, source: int, target: int) -> None:
    """Drop attributes that the target lacks if they are at their defaults, and check all else."""
    old, new = signature(node.op, source), signature(node.op, target)
    if new is None:
        raise UnknownError
    node.attrs.pop("consumed_inputs", None)
    for name in node.attrs.keys() - new.attrs.keys():
        if old is None or not is_default(old, name, node.attrs.pop(name)):
            raise UnknownError
    if target > source or (old and old.since == new.since):
        return
    while node.inputs and node.inputs[-1] is None:
        node.inputs.pop()
    lowered = MOVED[node.op][1].values() if node.op in MOVED and target < MOVED[node.op][0] else None
    if node.op == "Slice" and lowered and node.input(4) and set(ints_of(node.inputs[4])) == {1}:
        node.set_inputs(node.inputs[:4])
    for k, value in enumerate(node.inputs):
        formal = new.formal(k)
        if formal is None or (value is None and formal.option != "?"):
            raise UnknownError
        if value and lowered is not None and k and (value.const is None or k not in lowered):
            raise UnknownError
        if value and value.dtype and value.dtype not in new.types[formal.type]:
            raise UnknownError
    if len(node.outputs) > len(new.outputs) and new.outputs[-1].option != "*":
        raise UnknownError
    if node.output.dtype and node.output.dtype not in new.types[new.outputs[0].type]:
        raise UnknownError
    if target < 11 <= source:  # negative axes came with opset 11
        axes = (
            ints_of(node.inputs[k])
            if lowered and (k := MOVED[node.op][1].get("axes", 0)) and node.input(k)
            else ()
        )
        if min(axes, default=0) < 0:
            raise UnknownError
        if node.attrs.get("axis", 0) < 0:
            node.attrs["axis"] = axis_of(node)


def _refuse(node: Node, draft: Draft, up: bool) -> None:
    raise UnknownError


def _softmax(node: Node, draft: Draft, up: bool) -> None:
    """Before opset 13 it spans every axis from `axis` on."""
    data, axis = node.inputs[0], node.attrs.setdefault("axis", 1 if up else -1)
    assert data is not None
    if axis == -1 or (data.shape is not None and all(d == 1 for d in data.shape[axis_of(node) + 1 :])):
        return
    result, readers = node.output, [*node.output.uses]
    if up:
        node.set_inputs([draft.add("Flatten", data, axis=axis)])
        restore = {"allowzero": 1} if draft.opset >= 14 else {}
        restored = draft.add_node("Reshape", [result, draft.add("Shape", data)], restore).output
    else:
        perm = [*range(rank_of(data))]
        perm[axis], perm[-1] = perm[-1], perm[axis]
        node.set_inputs([draft.add("Transpose", data, perm=tuple(perm))])
        restored = draft.add_node("Transpose", [result], {"perm": tuple(perm)}).output
    node.attrs["axis"] = 1 if up else rank_of(data) - 1
    restored.name, restored.source, result.name, result.source = result.name, result.source, "", None
    for reader in readers:
        reader.set_inputs(restored if v is result else v for v in reader.inputs)


def _split(node: Node, draft: Draft, up: bool) -> None:
    if node.input(1) is None and up:
        node.attrs["num_outputs"] = len(node.outputs)
    elif node.attrs.pop("num_outputs", None) is not None:
        sizes = tuple(shape_of(value)[axis_of(node)] for value in node.outputs)
        if len(set(sizes)) > 1:
            node.set_input(1, draft.constant(dims.static(sizes), DType.INT64))


def _upsample(node: Node, draft: Draft, up: bool) -> None:
    if not up:
        raise UnknownError
    if "scales" in node.attrs:
        node.set_input(1, draft.constant(node.attrs.pop("scales"), DType.FLOAT32))
    elif draft.opset >= 10:
        node.op = "Resize"


def _resize_11(node: Node, draft: Draft, up: bool) -> None:
    """Opset 10 rounds down where it enlarges, and up where it shrinks."""
    data, scales = node.inputs[:2]
    if not up:
        raise UnknownError
    node.attrs["coordinate_transformation_mode"] = "asymmetric"
    if node.attrs.get("mode", "nearest") == "nearest":
        factors = scales.const.array() if scales and scales.const is not None else None
        if factors is not None and factors.min() < 1 < factors.max():
            raise UnknownError
        node.attrs["nearest_mode"] = "ceil" if factors is not None and factors.min() < 1 else "floor"
    node.set_inputs([data, draft.constant((), DType.FLOAT32), scales])


def _resize_13(node: Node, draft: Draft, up: bool) -> None:
    """Until opset 13 an input that is not wanted is empty, and from then on it is left out."""
    if node.attrs.get("coordinate_transformation_mode") == "tf_half_pixel_for_nn":
        raise UnknownError
    for k in (1, 2):
        if (value := node.input(k)) is None and not up:
            node.set_input(k, draft.constant((), DType.FLOAT32))
        elif value is not None and value.shape == (0,) and up:
            node.set_input(k, None)


def _scatter(node: Node, draft: Draft, up: bool) -> None:
    node.op = "ScatterElements" if up else "Scatter"


def _inference_only(node: Node, draft: Draft, up: bool) -> None:
    if node.attrs.pop("spatial", 1) != 1 or any(value.uses for value in node.outputs[1:]):
        raise UnknownError
    node.attrs.pop("is_test", None)
    if len(node.outputs) - len(node.omitted) > 1 and node.op != "Dropout":
        raise UnknownError


def _old_broadcast(node: Node, draft: Draft, up: bool) -> None:
    """Before opset 7 the second operand could be aligned at any axis."""
    node.attrs.pop("broadcast", None)
    if "axis" in node.attrs:
        a, b = node.inputs
        if missing := rank_of(a) - axis_of(node) - rank_of(b):
            node.set_input(1, draft.add("Unsqueeze", b, tuple(range(rank_of(b), rank_of(b) + missing))))
        del node.attrs["axis"]


def _renamed(attribute: str, pairs: dict[Any, Any], old_default: Any, new_default: Any) -> Step:
    """An attribute whose values or default changed. None stands for its absence."""

    def step(node: Node, draft: Draft, up: bool) -> None:
        table = pairs if up else {new: old for old, new in pairs.items()}
        given = table[node.attrs.pop(attribute, old_default if up else new_default)]
        node.attrs |= {} if given is None else {attribute: given}

    return step


def _dft(node: Node, draft: Draft, up: bool) -> None:
    if up:
        node.set_input(2, draft.constant(node.attrs.pop("axis", 1), DType.INT64))
    else:
        node.attrs["axis"] = ints_of(node.inputs[2])[0] if node.input(2) else -2
        node.set_inputs(node.inputs[:2])


def _group_norm(node: Node, draft: Draft, up: bool) -> None:
    """Scale and bias went from one for each group to one for each channel."""
    channels, groups = shape_of(node.inputs[0])[1], node.attrs["num_groups"]
    if not up or not isinstance(channels, int):
        raise UnknownError
    for k in (1, 2):
        node.set_input(
            k, draft.add("Gather", node.inputs[k], tuple(c * groups // channels for c in range(channels)))
        )


_STEPS: dict[tuple[str, int], Step] = {
    **{
        (op, 7): _old_broadcast
        for op in ("Add", "And", "Div", "Equal", "Gemm", "Greater", "Less", "Mul", "Or", "Pow", "Sub", "Xor")
    },
    **{(op, 13): _softmax for op in ("Hardmax", "LogSoftmax", "Softmax")},
    **{("BatchNormalization", version): _inference_only for version in (7, 9, 14)},
    ("Cast", 6): _refuse,
    ("DFT", 20): _dft,
    ("Dropout", 7): _inference_only,
    ("Dropout", 10): _inference_only,
    ("GridSample", 20): _renamed(
        "mode", {"bilinear": "linear", "nearest": "nearest", "bicubic": "cubic"}, "bilinear", "linear"
    ),
    ("GroupNormalization", 21): _group_norm,
    ("PRelu", 7): _refuse,
    ("Resize", 11): _resize_11,
    ("Resize", 13): _resize_13,
    ("RoiAlign", 16): _renamed(
        "coordinate_transformation_mode", {None: "output_half_pixel"}, None, "half_pixel"
    ),
    ("Scan", 9): _refuse,
    ("Scatter", 11): _scatter,
    ("ScatterElements", 11): _scatter,
    ("Split", 18): _split,
    ("Tile", 6): _refuse,
    ("Upsample", 9): _upsample,
    ("Upsample", 10): _upsample,
}
