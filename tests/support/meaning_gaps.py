"""The nodes on which a meaning and onnxruntime are known to disagree, and why that is left so."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np

from graphopt.graph.records import RECORDS, REDUCTIONS

_POOLS = ("AveragePool", "MaxPool")
_ROUNDED = [op for op, record in RECORDS.items() if record.meaning and not record.meaning.exact]


@dataclass(frozen=True)
class Gap:
    ops: Collection[str]
    #: Part of what `meanings.compare` says.
    fault: str
    reason: str
    applies: Callable = lambda node: True


def _has_shaped_list(node):
    return node.inputs[node.op != "ConstantOfShape"].ndim != 1


def _has_empty_misfit(node):
    others = {tuple(np.delete(x.shape, node.attrs["axis"])) for x in node.inputs}
    return len(others) > 1 and any(x.size == 0 for x in node.inputs)


def _has_misfit_heads(node):
    (q, k, v), mask, past = node.inputs[:3], node.input(3), node.input(4)
    if (
        len({(x.ndim, len(x)) for x in (q, k, v)}) > 1
        or k.shape[:-1] != v.shape[:-1]
        or (q.ndim == 4 and q.shape[3] != k.shape[3])
    ):
        return True
    keys = k.shape[-2] + (0 if past is None else past.shape[-2])
    return mask is not None and (mask.ndim > 4 or mask.shape[-1] != keys)


def _hides_a_nan(node):
    hides = (
        node.attrs.keys() & {"is_causal", "left_window_size", "right_window_size"}
        or node.input(6) is not None
    )
    return hides and not all(np.isfinite(x).all() for x in node.inputs if x is not None)


def _overflows(node):
    x = node.inputs[0]
    if x.dtype.kind not in "iu":
        return False
    sizes = [abs(number) for number in x.ravel().tolist()]
    most = (
        math.prod(filter(None, sizes))
        if node.op == "ReduceProd"
        else sum(n ** (1 + ("Square" in node.op)) for n in sizes)
    )
    return most > min(np.iinfo(x.dtype).max, 2**53)


#: ONNX calls these invalid, though onnxruntime runs them. No proof speaks of a model that has one.
INVALID_BUT_RUN = (
    Gap({*REDUCTIONS, "ArgMax", "ArgMin", "Hardmax", "LogSoftmax", "Softmax"}, "strict", "a scalar has no axis", lambda n: n.inputs[0].ndim == 0),
    Gap({"CumSum", "Hardmax", "LogSoftmax", "LpNormalization", "Softmax"}, "strict", "the axis is out of range, even if the tensor is empty", lambda n: n.inputs[0].size == 0),
    Gap({"ConstantOfShape", "Expand", "Pad", "Unsqueeze"}, "strict", "a list must be a vector", _has_shaped_list),
    Gap({"Concat"}, "strict", "even an empty operand must fit the others", _has_empty_misfit),
    Gap({"Conv", "ConvTranspose"}, "strict", "each spatial axis has one stride", lambda n: len(n.attrs.get("strides", ())) > n.inputs[0].ndim - 2),
    Gap({"Reshape"}, "strict", "with allowzero, a 0 cannot stand beside a -1", lambda n: n.attrs.get("allowzero") and {0, -1} <= {*n.inputs[1].flat}),
    Gap({"GlobalLpPool"}, "strict", "a norm needs a positive p", lambda n: n.attrs.get("p", 2) < 1),
    Gap({"Attention"}, "strict", "the operands' shapes must go together", _has_misfit_heads),
    Gap({"Attention"}, "lax", "ONNX allows empty operands", lambda n: any(x is not None and not x.size for x in n.inputs)),
    Gap({"Attention"}, "number", "a kernel may skip the keys that a query cannot see, with their NaN", _hides_a_nan),
    Gap({"Attention"}, "number", "the kernel lets a single query see all new keys", lambda n: n.attrs.get("is_causal") and n.input(4) is not None and n.inputs[0].shape[-2] == 1 < n.inputs[1].shape[-2]),
    Gap({"Gemm"}, "strict", "an operand must be a matrix", lambda n: n.inputs[0].ndim == 1),
    Gap({"Pad"}, "strict", "an axis may be named once", lambda n: n.input(3) is not None and len({*(n.input(3) % n.inputs[0].ndim).flat}) < n.input(3).size),
    Gap({"PRelu"}, "strict", "the slope may not make the result larger", lambda n: np.broadcast(*n.inputs).shape != n.inputs[0].shape),
    Gap({*_POOLS, "ConvTranspose"}, "strict", "pads cannot be given with auto_pad", lambda n: any(n.attrs.get("pads", ())) and n.attrs.get("auto_pad", "NOTSET") != "NOTSET"),
)  # fmt: skip
#: A proof takes these to run, though onnxruntime, or one of its kernels, refuses them.
REFUSED = (
    Gap(_POOLS, "padding values must be non-negative", "a stride is longer than the window", lambda n: "SAME" in n.attrs.get("auto_pad", "")),
    Gap({"ScatterND"}, "invalid indice", "an index is in the range of another indexed axis only", lambda n: n.inputs[1].shape[-1] > 1),
    Gap({"Mod"}, "fmod attribute must be true", "a rule mends a float Mod that its opset forbids, and needs its meaning"),
    Gap({"Conv", "ConvTranspose"}, "both 'auto_pad' and 'pads'", "pads of 0 count as none", lambda n: not any(n.attrs["pads"])),
    Gap({"ReduceMax", "ReduceMin"}, "empty set with bool type", "ONNX defines the extreme of no truth values"),
    Gap({"MatMul"}, "Tensor type mismatch", "an unsigned product has no terms", lambda n: n.inputs[0].shape[-1] == 0),
)  # fmt: skip
#: What a proof assumes of results, though onnxruntime does otherwise.
IDEALIZED = (
    Gap(REDUCTIONS - {"ReduceMax", "ReduceMin"}, "bits", "onnxruntime reduces integers in float64 and saturates; a proof wraps around", _overflows),
    Gap(_ROUNDED, "not together", "the last digit may depend on an element's place in a vector"),
    Gap({"Cast", "CastLike"}, "not together", "so may the integer for a float that is out of its range", lambda n: n.inputs[0].dtype.kind in "fV"),
)  # fmt: skip


def gap_of(node, fault):
    gaps = (*INVALID_BUT_RUN, *REFUSED, *IDEALIZED)
    return next(
        (gap for gap in gaps if node.op in gap.ops and gap.fault in fault and gap.applies(node)), None
    )
