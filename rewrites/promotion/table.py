"""How each ONNX operator promotes its operands.

The operands are the inputs that have the type of the operator's data. Its other inputs are arguments:
conditions, indices and scales, which take the type that the operator asks for.
"""

from enum import Enum


class Kind(Enum):
    DEFAULT = "the operands' common type"
    INT_TO_FLOAT = "the common type, or float32 if that is no float"
    ACCUMULATING = "the common type, or int64 if that is no float"
    LOGICAL = "bool: whatever is not zero is true"
    FIRST = "the type of the first operand"
    NORMALIZING = "like int-to-float, but a half-precision input with float32 weights keeps its type"
    ROUNDING = "the operand's type: integers are whole already"
    ARGUMENTS = "none: quantized data and sizes are never promoted"
    OPAQUE = "none: the operator takes any value as it is"


_ROWS = {
    Kind.DEFAULT: """
        Add Sub Mul Mod Pow Max Min Sum Abs Neg Sign Clip Relu PRelu Where Range IsInf IsNaN
        Equal Greater GreaterOrEqual Less LessOrEqual
        BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor
        MatMul Gemm GroupedMatMul Einsum Conv ConvTranspose
        AveragePool MaxPool GlobalMaxPool MaxUnpool ReduceMax ReduceMin ArgMax ArgMin TopK Unique NonZero
        Concat SequenceConstruct Scatter ScatterElements ScatterND TensorScatter
        CenterCropPad Col2Im Compress DepthToSpace Expand Flatten Gather GatherElements GatherND Reshape
        Resize ReverseSequence Slice SpaceToDepth Split SplitToSequence Squeeze Tile Transpose Trilu Unsqueeze
        Upsample
    """,
    Kind.INT_TO_FLOAT: """
        Div Mean Reciprocal Sqrt Exp Expm1 Log Log1p Erf Det DFT STFT
        Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh
        Celu Elu Gelu GeGLU HardSigmoid HardSwish LeakyRelu Mish Selu Shrink Sigmoid Softplus Softsign SwiGLU
        Swish ThresholdedRelu Hardmax LogSoftmax Softmax Dropout Bernoulli Multinomial
        ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMean LogCumSumExp
        GlobalAveragePool GlobalLpPool LpPool MaxRoiPool RoiAlign LRN LpNormalization
        MeanVarianceNormalization RMSNormalization AffineGrid GridSample DeformConv
        Attention CausalConvWithState LinearAttention RotaryEmbedding GRU LSTM RNN
        NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss
    """,
    Kind.ACCUMULATING: "CumProd CumSum ReduceL1 ReduceProd ReduceSum ReduceSumSquare",
    Kind.LOGICAL: "And Not Or Xor",
    Kind.FIRST: "Pad",
    Kind.NORMALIZING: "BatchNormalization GroupNormalization InstanceNormalization LayerNormalization",
    Kind.ROUNDING: "Ceil Floor Round",
    Kind.ARGUMENTS: """
        ConvInteger DequantizeLinear DequantizePacked DynamicQuantizeLinear MatMulInteger Pack QLinearConv
        QLinearMatMul QuantizeLinear Unpack
        BlackmanWindow HammingWindow HannWindow MelWeightMatrix ConstantOfShape NonMaxSuppression OneHot
        ImageDecoder RegexFullMatch StringConcat StringNormalizer StringSplit TfIdfVectorizer
        If Loop SequenceAt SequenceErase SequenceInsert
    """,
    Kind.OPAQUE: """
        BitCast Cast CastLike Identity Shape Size EyeLike RandomNormalLike RandomUniformLike
        ConcatFromSequence SequenceLength SequenceMap Optional OptionalGetElement OptionalHasElement Scan
    """,
}
KINDS = {op: kind for kind, ops in _ROWS.items() for op in ops.split()}

#: Their inputs are all operands, though a valid node may mix types among them.
ALL_OPERANDS = frozenset({"BatchNormalization", "Pow", "RMSNormalization"})
#: A 0-dim operand of these stays at float precision beside a half-precision tensor.
SCALING = frozenset({"Div", "Mul"})
#: What an operator is on bool.
ON_BOOL = {
    "Add": "Or",
    "Max": "Or",
    "Mul": "And",
    "Min": "And",
    "BitwiseAnd": "And",
    "BitwiseNot": "Not",
    "BitwiseOr": "Or",
    "BitwiseXor": "Xor",
}
