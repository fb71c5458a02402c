"""Write TensorRT's table from its documentation. Nothing here has run in TensorRT.

The source is the operator support matrix of TensorRT 10.15: docs/operators.md in
github.com/onnx/onnx-tensorrt. Of its restrictions, those on the shapes in If and Loop, on TopK's largest K
and on Hardmax's axis have no features.
"""

import json

from graphopt.graph.dtypes import DType
from graphopt.graph.records import REDUCTIONS
from graphopt.graph.signatures import NUMBERS, data_variable, schema, versions
from graphopt.runtimes.targets.table import FOLDER

OPSETS = range(9, 25)
# The documentation names no IR version. This one came with opset 24.
LIMITS = {"release": "10.15", "opsets": [OPSETS[0], OPSETS[-1]], "ir_version": 12}
SHORT = "float32 float16"
FLOATS = f"{SHORT} bfloat16"
NUMERIC = f"{FLOATS} int32 int64"
#: The operators by the types that their data may have.
OPERATORS = {
    "bool": "And Not Or Xor",
    "float32": "STFT",
    "int8": "DequantizeLinear",
    SHORT: "DeformConv GridSample Mish NonMaxSuppression NonZero RoiAlign",
    FLOATS: """Acos Acosh Asin Asinh Atan Atanh Attention AveragePool BatchNormalization Ceil Celu Clip Conv
        ConvTranspose Cos Cosh CumSum Dropout Einsum Elu Erf Exp Floor GRU Gelu Gemm GlobalAveragePool
        GlobalLpPool GlobalMaxPool GroupNormalization HardSigmoid HardSwish Hardmax InstanceNormalization
        IsInf LRN LSTM LayerNormalization LeakyRelu Log LogSoftmax LpNormalization LpPool MatMul MaxPool
        MeanVarianceNormalization PRelu QuantizeLinear RMSNormalization RNN RandomNormalLike RandomUniformLike
        Reciprocal Resize RotaryEmbedding Round Selu Sigmoid Sin Sinh Softmax Softplus Softsign Sqrt Tan Tanh
        ThresholdedRelu Upsample""",
    f"{FLOATS} int32": "TensorScatter",
    NUMERIC: f"""Abs Add ArgMax ArgMin DepthToSpace Div Equal Greater GreaterOrEqual IsNaN Less LessOrEqual
        Max Mean Min Mod Mul Neg Pad Pow Range Relu Scatter ScatterElements ScatterND Shrink Sign SpaceToDepth
        Sub Sum TopK {" ".join(REDUCTIONS)}""",
    f"{NUMERIC} bool": """Concat Expand EyeLike Flatten Gather GatherElements GatherND Identity OneHot Reshape
        ReverseSequence Shape Size Slice Split Squeeze Tile Transpose Trilu Unsqueeze Where""",
    # float64 and uint8 serve only at the border.
    f"{NUMERIC} bool uint8 float64": "Cast CastLike",
}
#: These have no data of their own among their inputs.
OTHERS = (
    "BlackmanWindow Constant ConstantOfShape HammingWindow HannWindow If Loop RandomNormal RandomUniform Scan"
)
_POOL = "X of rank 3; dilations above 1"
#: What is refused. A semicolon parts the forms, and an ampersand the features of one.
RESTRICTIONS = dict.fromkeys(REDUCTIONS, "axes computed") | {
    "Attention": """Q of rank 3; attn_mask of rank below 4; past_key given; nonpad_kv_seqlen given;
        softcap nonzero; the output present_key; the output qk_matmul_output""",
    "AveragePool": _POOL,
    "CumSum": "axis computed",
    "DeformConv": "X of rank 5; pads unequal at the two ends",
    "DequantizeLinear": "x_zero_point nonzero",
    "Dropout": "training_mode computed",
    "EyeLike": "input of dynamic shape",
    "GridSample": "X of rank 3; X of rank 5 or more",
    "LSTM": "input_forget=1; layout=1",
    "LayerNormalization": "the output Mean; the output InvStdDev",
    "LpPool": "dilations above 1",
    "MaxPool": f"{_POOL}; the output Indices",
    "OneHot": "depth computed",
    "QuantizeLinear": "y_zero_point nonzero",
    "Resize": """mode=cubic; antialias=1; keep_aspect_ratio_policy not at its default;
        axes given & scales computed; coordinate_transformation_mode=tf_crop_and_resize;
        coordinate_transformation_mode=half_pixel_symmetric""",
    "STFT": "frame_step computed; window computed",
    "ScatterND": "reduction not at its default",
    "Squeeze": "axes dependent on data",
    "TensorScatter": "past_cache of rank below 4; past_cache of rank 5 or more",
    "TopK": "sorted=0",
    "Unsqueeze": "axes dependent on data",
}


def refused_types(op, taken):
    """An operator's data may have another type variable in each version."""
    signatures = [*{s.since: s for opset in OPSETS if (s := schema(op, opset))}.values()]
    first = {}
    for signature in signatures:
        first.setdefault("T3" if op == "OneHot" else data_variable(signature), signature.since)
    starts = [*first.values()]
    for k, variable in enumerate(first):
        opsets = [f"opset {starts[k]} or later"] * (k > 0) + [
            f"an opset before {n}" for n in starts[k + 1 : k + 2]
        ]
        allowed = set().union(*(version.types.get(variable, ()) for version in versions(op)))
        for dtype in sorted(allowed & (NUMBERS | {DType.STRING})):
            if str(dtype) not in taken:
                yield [f"{variable}={dtype}", *opsets]
                yield from [[f"T2={dtype}"]] * op.startswith("Cast")


def table():
    forms = {op: [] for op in OTHERS.split()}
    forms |= {
        op: [*refused_types(op, types.split())] for types, ops in OPERATORS.items() for op in ops.split()
    }
    for op, text in RESTRICTIONS.items():
        forms[op] += [[feature.strip() for feature in form.split("&")] for form in text.split(";")]
    rows = ([op, [{"when": when, "is": "refused"} for when in forms[op]]] for op in sorted(forms))
    return "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in (LIMITS, *rows))


if __name__ == "__main__":
    (FOLDER / "tensorrt.jsonl").write_text(table(), "utf-8", newline="\n")
