"""One record for each operator that graphopt knows, and the sets of operators that follow from them.

`properties.py` explains the fields. Inputs, attributes and types are ONNX's own, in `signatures.py`.
PyTorch's operators have their records in `aten.py`.
"""

import math

import numpy as np

from graphopt.graph.aten import ATEN_RECORDS
from graphopt.graph.dtypes import DType
from graphopt.graph.ir import Node
from graphopt.graph.properties import Kind as K
from graphopt.graph.properties import Operator, ShapeFunction, Special, TypeAttribute
from graphopt.graph.properties import Promotion as P
from graphopt.graph.properties import Trait as T
from graphopt.graph.properties import Use as U
from graphopt.graph.shapes import compute, layout

_VECTOR, _NUMBER = (1,), (0, 1)
_RECURRENT = {0: (3,), 1: (3,), 2: (3,), 3: (2,), 4: _VECTOR, 5: (3,)}

#: An operator of another domain is listed as "domain.Name".
RECORDS: dict[str, Operator] = {
    "Abs": Operator(K.UNARY, P.DEFAULT, T.EXACT),
    "Acos": Operator(K.UNARY, P.INT_TO_FLOAT, uses={0: U.POSITIVE}),
    "Acosh": Operator(K.UNARY, P.INT_TO_FLOAT),
    "Add": Operator(K.BROADCASTING, P.DEFAULT, T.COMMUTATIVE | T.ADDITIVE, function=np.add),
    "AffineGrid": Operator(K.OTHER, P.INT_TO_FLOAT, T.COORDINATES),
    "And": Operator(K.BROADCASTING, P.LOGICAL, T.COMMUTATIVE, function=np.logical_and),
    "ArgMax": Operator(
        K.OTHER, P.DEFAULT, T.STEPPED | T.DROPS_NAN | T.LIMIT_AT_INF | T.MASKABLE | T.FOLDS,
        shape=compute.arg_reduction_shape,
    ),
    "ArgMin": Operator(
        K.OTHER, P.DEFAULT, T.STEPPED | T.DROPS_NAN | T.FOLDS, shape=compute.arg_reduction_shape,
    ),
    "Asin": Operator(K.UNARY, P.INT_TO_FLOAT, uses={0: U.POSITIVE}),
    "Asinh": Operator(K.UNARY, P.INT_TO_FLOAT),
    "Atan": Operator(K.UNARY, P.INT_TO_FLOAT, T.LIMIT_AT_INF),
    "Atanh": Operator(K.UNARY, P.INT_TO_FLOAT, uses={0: U.POSITIVE}),
    "Attention": Operator(K.HEAVY, P.INT_TO_FLOAT, T.LIMIT_AT_INF, shape=compute.attention_shape),
    "AveragePool": Operator(K.POOL, P.DEFAULT, T.WINDOWED | T.FOLDS, shape=compute.pool_shape),
    "BatchNormalization": Operator(
        K.OTHER, P.NORMALIZING, T.WEIGHTED | T.PROMOTES_ALL | T.FOLDS, shape=compute.first_output_shape,
        uses={4: U.POSITIVE}, ranks=dict.fromkeys((1, 2, 3, 4), _VECTOR),
    ),
    "Bernoulli": Operator(
        K.RANDOM, P.INT_TO_FLOAT, shape=compute.same_shape, dtype=TypeAttribute("dtype", like=0),
    ),
    "BitCast": Operator(K.OTHER, P.OPAQUE, T.FIXED_TYPE | T.READS_BITS, dtype=TypeAttribute("to")),
    "BitShift": Operator(K.BROADCASTING, P.DEFAULT),
    "BitwiseAnd": Operator(K.BROADCASTING, P.DEFAULT, T.COMMUTATIVE),
    "BitwiseNot": Operator(K.UNARY, P.DEFAULT),
    "BitwiseOr": Operator(K.BROADCASTING, P.DEFAULT, T.COMMUTATIVE),
    "BitwiseXor": Operator(K.BROADCASTING, P.DEFAULT, T.COMMUTATIVE),
    "BlackmanWindow": Operator(
        K.OTHER, P.ARGUMENTS, T.FIXED_TYPE, dtype=TypeAttribute("output_datatype", default=DType.FLOAT32),
    ),
    "Cast": Operator(
        K.UNARY, P.OPAQUE, T.ANY_TYPE | T.CONVERTS, dtype=TypeAttribute("to"), uses={0: U.CARRIED},
    ),
    "CastLike": Operator(
        K.OTHER, P.OPAQUE, T.ABSORBS_NAN | T.ANY_TYPE | T.CONVERTS, shape=compute.same_shape,
        uses={0: U.CARRIED},
    ),
    "CausalConvWithState": Operator(K.OTHER, P.INT_TO_FLOAT),
    "Ceil": Operator(K.UNARY, P.ROUNDING, T.STEPPED, passes=Special.ANY),
    # With a negative alpha it grows exponentially, and the kernel states no bound.
    "Celu": Operator(
        K.UNARY, P.INT_TO_FLOAT,
        activation=lambda a: ("celu", {"alpha": a["alpha"]}) if a["alpha"] > 0 else None,
    ),
    "CenterCropPad": Operator(K.OTHER, P.DEFAULT),
    "Clip": Operator(
        K.PARAMETRIC, P.DEFAULT, T.EXACT | T.LIMIT_AT_INF | T.FOLDS,
        activation=lambda _, low, high: ("hardtanh", {"min_val": low, "max_val": high}), depth=2,
        ranks={1: _NUMBER, 2: _NUMBER},
    ),
    "Col2Im": Operator(K.OTHER, P.DEFAULT),
    "Compress": Operator(K.SELECTION, P.DEFAULT, shape=layout.compress_shape),
    "Concat": Operator(
        K.SELECTION, P.DEFAULT, shape=layout.concat_shape, uses={1: U.CARRIED, 2: U.CARRIED, 3: U.CARRIED},
    ),
    "ConcatFromSequence": Operator(K.CONTAINER),
    "Constant": Operator(K.OTHER),
    "ConstantOfShape": Operator(K.OTHER, P.ARGUMENTS, shape=layout.constant_of_shape_shape, uses={0: U.SIZE}),
    "Conv": Operator(
        K.HEAVY, P.DEFAULT, T.WINDOWED | T.WEIGHTED | T.FOLDS, shape=compute.conv_shape, ranks={2: _VECTOR},
    ),
    "ConvInteger": Operator(K.HEAVY, P.ARGUMENTS, T.WINDOWED, shape=compute.conv_shape),
    "ConvTranspose": Operator(
        K.HEAVY, P.DEFAULT, T.WEIGHTED | T.UPSAMPLES, shape=compute.conv_transpose_shape, ranks={2: _VECTOR},
    ),
    "Cos": Operator(K.UNARY, P.INT_TO_FLOAT, T.PERIODIC),
    "Cosh": Operator(K.UNARY, P.INT_TO_FLOAT),
    "CumProd": Operator(K.OTHER, P.ACCUMULATING, T.ACCUMULATES, shape=compute.same_shape, uses={1: U.START}),
    "CumSum": Operator(
        K.OTHER, P.ACCUMULATING, T.ACCUMULATES | T.FOLDS, shape=compute.same_shape, uses={1: U.START},
        ranks={1: _NUMBER},
    ),
    "DFT": Operator(K.OTHER, P.INT_TO_FLOAT, T.COORDINATES),
    "DeformConv": Operator(K.OTHER, P.INT_TO_FLOAT, T.WEIGHTED, ranks={3: _VECTOR}),
    "DepthToSpace": Operator(
        K.REARRANGEMENT, P.DEFAULT, T.FOLDS | T.UPSAMPLES, shape=layout.depth_to_space_shape,
    ),
    "DequantizeLinear": Operator(
        K.QUANTIZER, P.ARGUMENTS, shape=compute.same_shape, dtype=TypeAttribute("output_dtype", like=1),
    ),
    "DequantizePacked": Operator(K.QUANTIZER, P.ARGUMENTS),
    "Det": Operator(K.OTHER, P.INT_TO_FLOAT, T.COORDINATES, shape=compute.det_shape),
    "Div": Operator(K.BROADCASTING, P.INT_TO_FLOAT, uses={1: U.POSITIVE}, function=np.divide),
    "Dropout": Operator(K.OTHER, P.INT_TO_FLOAT, shape=compute.same_shape),
    "DynamicQuantizeLinear": Operator(K.QUANTIZER, P.ARGUMENTS, shape=compute.dynamic_quantize_linear_shape),
    "Einsum": Operator(K.HEAVY, P.DEFAULT, T.WEIGHTED | T.FOLDS, shape=compute.einsum_shape),
    "Elu": Operator(
        K.UNARY, P.INT_TO_FLOAT, T.LIMIT_AT_INF, activation=lambda a: ("elu", {"alpha": a["alpha"]}),
    ),
    "Equal": Operator(K.COMPARISON, P.DEFAULT, T.COMMUTATIVE, function=np.equal),
    "Erf": Operator(
        K.UNARY, P.INT_TO_FLOAT, T.LIMIT_AT_INF, passes=Special.NAN, function=np.vectorize(math.erf), depth=2,
    ),
    "Exp": Operator(K.UNARY, P.INT_TO_FLOAT, T.LIMIT_AT_INF | T.MASKABLE, function=np.exp, depth=0),
    "Expand": Operator(
        K.REARRANGEMENT, P.DEFAULT, shape=layout.expand_shape, uses={1: U.SIZE}, ranks={1: _NUMBER},
    ),
    "Expm1": Operator(K.UNARY, P.INT_TO_FLOAT),
    "EyeLike": Operator(
        K.OTHER, P.OPAQUE, T.FIXED_TYPE | T.FOLDS, shape=compute.same_shape,
        dtype=TypeAttribute("dtype", like=0),
    ),
    "Flatten": Operator(K.VIEW, P.DEFAULT, shape=layout.flatten_shape),
    "Floor": Operator(K.UNARY, P.ROUNDING, T.STEPPED, passes=Special.ANY),
    "GRU": Operator(
        K.HEAVY, P.INT_TO_FLOAT, T.WEIGHTED, shape=compute.recurrent_shape, uses={4: U.LENGTH},
        ranks=_RECURRENT,
    ),
    "Gather": Operator(K.SELECTION, P.DEFAULT, T.ABSORBS_NAN, shape=layout.gather_shape, indices={1: 0}),
    "GatherElements": Operator(
        K.SELECTION, P.DEFAULT, T.FOLDS, shape=layout.gather_elements_shape, indices={1: 0},
    ),
    "GatherND": Operator(K.SELECTION, P.DEFAULT, T.FOLDS, shape=layout.gather_nd_shape, indices={1: 0}),
    "GeGLU": Operator(K.OTHER, P.INT_TO_FLOAT),
    "Gelu": Operator(
        K.UNARY, P.INT_TO_FLOAT,
        activation=lambda a: ({"none": "gelu", "tanh": "gelu_tanh"}[a["approximate"]], {}),
    ),
    "Gemm": Operator(
        K.HEAVY, P.DEFAULT, T.WEIGHTED | T.FOLDS, shape=compute.gemm_shape,
        ranks={0: (1, 2), 1: (2,), 2: (0, 1, 2)},
    ),
    "GlobalAveragePool": Operator(
        K.POOL, P.INT_TO_FLOAT, T.ADDITIVE | T.FOLDS, shape=compute.global_pool_shape,
    ),
    "GlobalLpPool": Operator(K.POOL, P.INT_TO_FLOAT, shape=compute.global_pool_shape),
    "GlobalMaxPool": Operator(K.POOL, P.DEFAULT, T.DROPS_NAN, shape=compute.global_pool_shape),
    "Greater": Operator(K.COMPARISON, P.DEFAULT, function=np.greater),
    "GreaterOrEqual": Operator(K.COMPARISON, P.DEFAULT, function=np.greater_equal),
    "GridSample": Operator(K.OTHER, P.INT_TO_FLOAT, T.COORDINATES, shape=compute.grid_sample_shape),
    "GroupNormalization": Operator(K.NORMALIZATION, P.NORMALIZING, T.WEIGHTED),
    "GroupedMatMul": Operator(K.OTHER, P.DEFAULT, T.WEIGHTED),
    "HammingWindow": Operator(
        K.OTHER, P.ARGUMENTS, T.FIXED_TYPE, dtype=TypeAttribute("output_datatype", default=DType.FLOAT32),
    ),
    "HannWindow": Operator(
        K.OTHER, P.ARGUMENTS, T.FIXED_TYPE, dtype=TypeAttribute("output_datatype", default=DType.FLOAT32),
    ),
    "HardSigmoid": Operator(
        K.UNARY, P.INT_TO_FLOAT, T.LIMIT_AT_INF,
        activation=lambda a: ("hardsigmoid", {"alpha": a["alpha"], "beta": a["beta"]}), depth=0,
    ),
    "HardSwish": Operator(K.UNARY, P.INT_TO_FLOAT, activation=lambda _: ("hardswish", {})),
    "Hardmax": Operator(K.OTHER, P.INT_TO_FLOAT, shape=compute.same_shape),
    "Identity": Operator(K.UNARY, P.OPAQUE, T.MOVES, passes=Special.ANY, function=np.positive),
    "If": Operator(K.CONTROL, P.ARGUMENTS),
    "ImageDecoder": Operator(K.OTHER, P.ARGUMENTS),
    "InstanceNormalization": Operator(
        K.NORMALIZATION, P.NORMALIZING, T.WEIGHTED | T.FOLDS, ranks={1: _VECTOR, 2: _VECTOR},
    ),
    "IsInf": Operator(K.UNARY, P.DEFAULT, T.ABSORBS_NAN, function=np.isinf),
    "IsNaN": Operator(K.UNARY, P.DEFAULT, T.ABSORBS_NAN, function=np.isnan, depth=0),
    "LRN": Operator(K.OTHER, P.INT_TO_FLOAT, shape=compute.same_shape),
    "LSTM": Operator(
        K.HEAVY, P.INT_TO_FLOAT, T.WEIGHTED, shape=compute.recurrent_shape, uses={4: U.LENGTH},
        ranks=_RECURRENT,
    ),
    "LayerNormalization": Operator(
        K.NORMALIZATION, P.NORMALIZING, T.WEIGHTED | T.FOLDS, shape=compute.first_output_shape,
    ),
    "LeakyRelu": Operator(
        K.UNARY, P.INT_TO_FLOAT, activation=lambda a: ("leaky_relu", {"negative_slope": a["alpha"]}),
    ),
    "Less": Operator(K.COMPARISON, P.DEFAULT, function=np.less),
    "LessOrEqual": Operator(K.COMPARISON, P.DEFAULT, function=np.less_equal),
    "LinearAttention": Operator(K.OTHER, P.INT_TO_FLOAT),
    "Log": Operator(K.UNARY, P.INT_TO_FLOAT, uses={0: U.POSITIVE}, function=np.log),
    "Log1p": Operator(K.UNARY, P.INT_TO_FLOAT),
    "LogCumSumExp": Operator(K.OTHER, P.INT_TO_FLOAT, T.ACCUMULATES),
    "LogSoftmax": Operator(K.NORMALIZATION, P.INT_TO_FLOAT, T.MASKABLE | T.FOLDS),
    "Loop": Operator(K.CONTROL, P.ARGUMENTS, uses={0: U.SIZE}),
    "LpNormalization": Operator(K.NORMALIZATION, P.INT_TO_FLOAT, T.FOLDS),
    "LpPool": Operator(K.POOL, P.INT_TO_FLOAT, T.WINDOWED, shape=compute.pool_shape),
    "MatMul": Operator(K.HEAVY, P.DEFAULT, T.WEIGHTED | T.FOLDS, shape=compute.matmul_shape),
    "MatMulInteger": Operator(K.HEAVY, P.ARGUMENTS, shape=compute.matmul_shape),
    "Max": Operator(
        K.BROADCASTING, P.DEFAULT, T.COMMUTATIVE | T.EXACT | T.LIMIT_AT_INF,
        uses={0: U.CARRIED, 1: U.CARRIED}, function=np.maximum,
    ),
    "MaxPool": Operator(
        K.POOL, P.DEFAULT, T.EXACT | T.WINDOWED | T.DROPS_NAN | T.LIMIT_AT_INF | T.FOLDS,
        shape=compute.pool_shape,
    ),
    "MaxRoiPool": Operator(K.OTHER, P.INT_TO_FLOAT, T.COORDINATES),
    "MaxUnpool": Operator(K.OTHER, P.DEFAULT),
    "Mean": Operator(K.BROADCASTING, P.INT_TO_FLOAT, T.ADDITIVE),
    "MeanVarianceNormalization": Operator(K.OTHER, P.INT_TO_FLOAT, shape=compute.same_shape),
    "MelWeightMatrix": Operator(
        K.OTHER, P.ARGUMENTS, T.FIXED_TYPE, dtype=TypeAttribute("output_datatype", default=DType.FLOAT32),
    ),
    "Min": Operator(
        K.BROADCASTING, P.DEFAULT, T.COMMUTATIVE | T.EXACT | T.LIMIT_AT_INF,
        uses={0: U.CARRIED, 1: U.CARRIED}, function=np.minimum,
    ),
    "Mish": Operator(K.UNARY, P.INT_TO_FLOAT, activation=lambda _: ("mish", {})),
    "Mod": Operator(K.BROADCASTING, P.DEFAULT, T.COORDINATES, uses={1: U.POSITIVE}),
    "Mul": Operator(K.BROADCASTING, P.DEFAULT, T.COMMUTATIVE, function=np.multiply),
    "Multinomial": Operator(
        K.RANDOM, P.INT_TO_FLOAT, shape=compute.multinomial_shape,
        dtype=TypeAttribute("dtype", default=DType.INT32),
    ),
    # No opset has it. In a rule it stands for torch's `nan_to_num`.
    "NanToNum": Operator(K.OTHER, shape=compute.same_shape),
    "Neg": Operator(K.UNARY, P.DEFAULT, T.ADDITIVE | T.EXACT, function=np.negative),
    "NegativeLogLikelihoodLoss": Operator(K.OTHER, P.INT_TO_FLOAT),
    "NonMaxSuppression": Operator(K.OTHER, P.ARGUMENTS, T.STEPPED, shape=layout.non_max_suppression_shape),
    "NonZero": Operator(K.OTHER, P.DEFAULT, shape=layout.non_zero_shape),
    "Not": Operator(K.UNARY, P.LOGICAL, function=np.logical_not),
    "OneHot": Operator(
        K.OTHER, P.ARGUMENTS, T.COORDINATES | T.FOLDS, shape=layout.one_hot_shape,
        uses={0: U.CLASS, 1: U.SIZE},
    ),
    "Optional": Operator(K.CONTAINER),
    "OptionalGetElement": Operator(K.CONTAINER, uses={0: U.CARRIED}),
    "OptionalHasElement": Operator(K.CONTAINER, shape=layout.scalar_shape),
    "Or": Operator(K.BROADCASTING, P.LOGICAL, T.COMMUTATIVE, function=np.logical_or),
    "PRelu": Operator(
        K.PARAMETRIC, P.DEFAULT, T.WEIGHTED | T.FOLDS, shape=compute.prelu_shape,
        activation=lambda _, slope: ("leaky_relu", {"negative_slope": slope}),
    ),
    "Pack": Operator(K.OTHER, P.ARGUMENTS),
    "Pad": Operator(K.SELECTION, P.FIRST, T.FOLDS, shape=layout.pad_shape, uses={1: U.SIZE}),
    "Pow": Operator(K.BROADCASTING, P.DEFAULT, T.PROMOTES_ALL, function=np.power),
    "QLinearConv": Operator(
        K.HEAVY, P.ARGUMENTS, T.WINDOWED, shape=compute.qlinear_conv_shape, ranks={8: _VECTOR},
    ),
    "QLinearMatMul": Operator(K.HEAVY, P.ARGUMENTS, shape=compute.qlinear_matmul_shape),
    "QuantizeLinear": Operator(
        K.QUANTIZER, P.ARGUMENTS, shape=compute.same_shape,
        dtype=TypeAttribute("output_dtype", like=2, default=DType.UINT8), uses={1: U.POSITIVE},
    ),
    "RMSNormalization": Operator(K.NORMALIZATION, P.INT_TO_FLOAT, T.WEIGHTED | T.PROMOTES_ALL),
    "RNN": Operator(
        K.HEAVY, P.INT_TO_FLOAT, T.WEIGHTED, shape=compute.recurrent_shape, uses={4: U.LENGTH},
        ranks=_RECURRENT,
    ),
    "RandomNormal": Operator(
        K.RANDOM, shape=layout.stated_shape, dtype=TypeAttribute("dtype", default=DType.FLOAT32),
    ),
    "RandomNormalLike": Operator(K.RANDOM, shape=compute.same_shape, dtype=TypeAttribute("dtype", like=0)),
    "RandomUniform": Operator(
        K.RANDOM, shape=layout.stated_shape, dtype=TypeAttribute("dtype", default=DType.FLOAT32),
    ),
    "RandomUniformLike": Operator(K.RANDOM, shape=compute.same_shape, dtype=TypeAttribute("dtype", like=0)),
    "Range": Operator(
        K.OTHER, P.DEFAULT, T.COORDINATES | T.FOLDS | T.COUNTS, shape=layout.range_shape,
        uses={1: U.SIZE, 2: U.SIZE}, ranks=dict.fromkeys((0, 1, 2), _NUMBER),
    ),
    "Reciprocal": Operator(K.UNARY, P.INT_TO_FLOAT, uses={0: U.POSITIVE}, function=np.reciprocal),
    "ReduceL1": Operator(K.REDUCTION, P.ACCUMULATING, T.ACCUMULATES),
    "ReduceL2": Operator(K.REDUCTION, P.INT_TO_FLOAT),
    "ReduceLogSum": Operator(K.REDUCTION, P.INT_TO_FLOAT),
    "ReduceLogSumExp": Operator(K.REDUCTION, P.INT_TO_FLOAT, T.LIMIT_AT_INF | T.MASKABLE),
    "ReduceMax": Operator(
        K.REDUCTION, P.DEFAULT, T.EXACT | T.DROPS_NAN | T.LIMIT_AT_INF | T.MASKABLE,
        uses={0: U.CARRIED, 1: U.START},
    ),
    "ReduceMean": Operator(K.REDUCTION, P.INT_TO_FLOAT, T.ADDITIVE, uses={1: U.START}),
    "ReduceMin": Operator(
        K.REDUCTION, P.DEFAULT, T.EXACT | T.DROPS_NAN | T.LIMIT_AT_INF, uses={0: U.CARRIED},
    ),
    "ReduceProd": Operator(K.REDUCTION, P.ACCUMULATING, T.ACCUMULATES),
    "ReduceSum": Operator(K.REDUCTION, P.ACCUMULATING, T.ADDITIVE | T.ACCUMULATES, uses={1: U.START}),
    "ReduceSumSquare": Operator(K.REDUCTION, P.ACCUMULATING, T.ACCUMULATES),
    "RegexFullMatch": Operator(K.OTHER, P.ARGUMENTS),
    "Relu": Operator(
        K.UNARY, P.DEFAULT, T.EXACT | T.LIMIT_AT_INF | T.RECTIFIES, passes=Special.NAN | Special.POSINF,
        activation=lambda _: ("relu", {}), depth=1,
    ),
    "Reshape": Operator(K.VIEW, P.DEFAULT, shape=layout.reshape_shape, uses={1: U.SHAPE}, ranks={1: _VECTOR}),
    "Resize": Operator(
        K.OTHER, P.DEFAULT, T.FOLDS | T.UPSAMPLES, shape=layout.resize_shape, uses={2: U.SIZE, 3: U.SIZE},
    ),
    "ReverseSequence": Operator(K.SELECTION, P.DEFAULT, shape=compute.same_shape, uses={1: U.LENGTH}),
    "RoiAlign": Operator(K.OTHER, P.INT_TO_FLOAT, T.COORDINATES, shape=compute.roi_align_shape),
    "RotaryEmbedding": Operator(K.OTHER, P.INT_TO_FLOAT, shape=compute.same_shape, indices={3: 1}),
    "Round": Operator(K.UNARY, P.ROUNDING, T.STEPPED, passes=Special.ANY),
    "STFT": Operator(K.OTHER, P.INT_TO_FLOAT, T.WINDOWED | T.COORDINATES, shape=compute.stft_shape),
    "Scan": Operator(K.CONTROL),
    "Scatter": Operator(K.OTHER, P.DEFAULT, shape=compute.same_shape, indices={1: 0}),
    "ScatterElements": Operator(K.SELECTION, P.DEFAULT, T.FOLDS, shape=compute.same_shape, indices={1: 0}),
    "ScatterND": Operator(
        K.SELECTION, P.DEFAULT, T.ABSORBS_NAN | T.FOLDS, shape=compute.same_shape, indices={1: 0},
    ),
    "Selu": Operator(
        K.UNARY, P.INT_TO_FLOAT, activation=lambda a: ("selu", {"alpha": a["alpha"], "scale": a["gamma"]}),
    ),
    "SequenceAt": Operator(K.CONTAINER, P.ARGUMENTS, uses={0: U.CARRIED}),
    "SequenceConstruct": Operator(K.CONTAINER, P.DEFAULT),
    "SequenceEmpty": Operator(K.CONTAINER),
    "SequenceErase": Operator(K.CONTAINER, P.ARGUMENTS),
    "SequenceInsert": Operator(K.CONTAINER, P.ARGUMENTS),
    "SequenceLength": Operator(K.CONTAINER, shape=layout.scalar_shape),
    "SequenceMap": Operator(K.CONTAINER),
    "Shape": Operator(
        K.OTHER, P.OPAQUE, T.ABSORBS_NAN | T.ANY_TYPE | T.READS_SHAPE, shape=layout.shape_shape,
    ),
    "Shrink": Operator(
        K.UNARY, P.INT_TO_FLOAT,
        activation=lambda a: ("softshrink", {"lambd": a["lambd"]}) if a["bias"] == a["lambd"] else None,
    ),
    "Sigmoid": Operator(
        K.UNARY, P.INT_TO_FLOAT, T.LIMIT_AT_INF, passes=Special.NAN, activation=lambda _: ("sigmoid", {}),
        depth=0,
    ),
    "Sign": Operator(K.UNARY, P.DEFAULT, T.EXACT | T.STEPPED),
    "Sin": Operator(K.UNARY, P.INT_TO_FLOAT, T.PERIODIC),
    "Sinh": Operator(K.UNARY, P.INT_TO_FLOAT),
    "Size": Operator(
        K.OTHER, P.OPAQUE, T.ABSORBS_NAN | T.ANY_TYPE | T.READS_SHAPE, shape=layout.scalar_shape,
    ),
    "Slice": Operator(
        K.SELECTION, P.DEFAULT, T.ABSORBS_NAN, shape=layout.slice_shape, uses={1: U.START, 2: U.LENGTH},
        ranks=dict.fromkeys((1, 2, 3, 4), _VECTOR),
    ),
    "Softmax": Operator(K.NORMALIZATION, P.INT_TO_FLOAT, T.LIMIT_AT_INF | T.MASKABLE | T.FOLDS),
    "SoftmaxCrossEntropyLoss": Operator(K.OTHER, P.INT_TO_FLOAT),
    "Softplus": Operator(
        K.UNARY, P.INT_TO_FLOAT, T.LIMIT_AT_INF, activation=lambda _: ("softplus", {"threshold": np.inf}),
        depth=0,
    ),
    "Softsign": Operator(K.UNARY, P.INT_TO_FLOAT),
    "SpaceToDepth": Operator(K.REARRANGEMENT, P.DEFAULT, T.FOLDS, shape=layout.space_to_depth_shape),
    "Split": Operator(K.SELECTION, P.DEFAULT, T.ABSORBS_NAN, shape=layout.split_shape),
    "SplitToSequence": Operator(K.CONTAINER, P.DEFAULT),
    "Sqrt": Operator(K.UNARY, P.INT_TO_FLOAT, uses={0: U.POSITIVE}, function=np.sqrt),
    "Squeeze": Operator(K.VIEW, P.DEFAULT, shape=layout.squeeze_shape, uses={1: U.START}),
    "StringConcat": Operator(K.BROADCASTING, P.ARGUMENTS),
    "StringNormalizer": Operator(K.OTHER, P.ARGUMENTS),
    "StringSplit": Operator(K.OTHER, P.ARGUMENTS),
    "Sub": Operator(K.BROADCASTING, P.DEFAULT, T.ADDITIVE, function=np.subtract),
    "Sum": Operator(K.BROADCASTING, P.DEFAULT, T.ADDITIVE),
    "SwiGLU": Operator(K.OTHER, P.INT_TO_FLOAT),
    "Swish": Operator(
        K.UNARY, P.INT_TO_FLOAT, activation=lambda a: ("silu", {}) if a["alpha"] == 1 else None,
    ),
    "Tan": Operator(K.UNARY, P.INT_TO_FLOAT, T.PERIODIC),
    "Tanh": Operator(
        K.UNARY, P.INT_TO_FLOAT, T.LIMIT_AT_INF, passes=Special.NAN, activation=lambda _: ("tanh", {}),
        depth=6,
    ),
    "TensorScatter": Operator(K.SELECTION, P.DEFAULT, shape=compute.same_shape),
    "TfIdfVectorizer": Operator(K.OTHER, P.ARGUMENTS),
    "ThresholdedRelu": Operator(K.UNARY, P.INT_TO_FLOAT, T.ABSORBS_NAN),
    "Tile": Operator(
        K.REARRANGEMENT, P.DEFAULT, shape=layout.tile_shape, uses={1: U.SIZE}, ranks={1: _VECTOR},
    ),
    "TopK": Operator(
        K.OTHER, P.DEFAULT, T.STEPPED | T.LIMIT_AT_INF | T.MASKABLE | T.FOLDS, shape=layout.top_k_shape,
        uses={1: U.SIZE}, ranks={1: _VECTOR},
    ),
    "Transpose": Operator(K.REARRANGEMENT, P.DEFAULT, shape=layout.transpose_shape),
    "Trilu": Operator(K.SELECTION, P.DEFAULT, T.ABSORBS_NAN | T.FOLDS, shape=compute.same_shape),
    "Unique": Operator(K.OTHER, P.DEFAULT),
    "Unpack": Operator(K.OTHER, P.ARGUMENTS),
    "Unsqueeze": Operator(K.VIEW, P.DEFAULT, shape=layout.unsqueeze_shape, uses={1: U.START}),
    "Upsample": Operator(K.OTHER, P.DEFAULT, T.UPSAMPLES, shape=layout.resize_shape, uses={1: U.SIZE}),
    "Where": Operator(
        K.BROADCASTING, P.DEFAULT, T.MOVES | T.ABSORBS_NAN, uses={0: U.CONDITION, 1: U.CARRIED, 2: U.CARRIED},
        function=np.where,
    ),
    "Xor": Operator(K.BROADCASTING, P.LOGICAL, T.COMMUTATIVE),
    "com.microsoft.Attention": Operator(K.HEAVY, traits=T.LIMIT_AT_INF),
    "com.microsoft.EmbedLayerNormalization": Operator(
        K.OTHER, indices={0: 2, 1: 4}, ranks={2: (2,), 3: (2,), 4: (2,), 5: _VECTOR, 6: _VECTOR},
    ),
    "com.microsoft.GatherBlockQuantized": Operator(K.OTHER, indices={1: 0}),
    "com.microsoft.MultiHeadAttention": Operator(K.HEAVY, traits=T.LIMIT_AT_INF),
    "com.microsoft.Gelu": Operator(K.OTHER, activation=lambda _: ("gelu", {})),
    "com.microsoft.FastGelu": Operator(K.OTHER, activation=lambda _: ("gelu_tanh", {}), ranks={1: _VECTOR}),
    "com.microsoft.FusedConv": Operator(K.OTHER, ranks={2: _VECTOR}),
    "com.microsoft.BiasGelu": Operator(K.OTHER, ranks={1: _VECTOR}),
    "com.microsoft.SkipLayerNormalization": Operator(K.OTHER, ranks=dict.fromkeys((2, 3, 4), _VECTOR)),
    "com.microsoft.SkipSimplifiedLayerNormalization": Operator(K.OTHER, ranks={2: _VECTOR, 3: _VECTOR}),
}  # fmt: skip
#: The record of an operator that has none: nothing is known of it.
UNKNOWN = Operator(K.OTHER)

_SHAPE_BY_KIND: dict[K, ShapeFunction] = {
    **dict.fromkeys((K.UNARY, K.PARAMETRIC, K.NORMALIZATION), compute.same_shape),
    **dict.fromkeys((K.BROADCASTING, K.COMPARISON), compute.broadcast_shape),
    K.REDUCTION: compute.reduction_shape,
}


def record_of(node: Node) -> Operator:
    if node.domain == "aten":
        return ATEN_RECORDS.get(node.op.partition(".")[0], UNKNOWN)
    return RECORDS.get(f"{node.domain}.{node.op}" if node.domain else node.op, UNKNOWN)


def shape_function(record: Operator) -> ShapeFunction | None:
    return record.shape or _SHAPE_BY_KIND.get(record.kind)


def having(*properties: K | P | T) -> frozenset[str]:
    """The standard operators that have any of these kinds, promotions or traits."""
    traits = T(sum(wanted.value for wanted in properties if isinstance(wanted, T)))
    return frozenset(
        op
        for op, record in RECORDS.items()
        if "." not in op
        and (record.kind in properties or record.promotion in properties or record.traits & traits)
    )


def is_random(node: Node) -> bool:
    if node.op == "Dropout" and not node.domain:
        training = node.input(2)
        return training is not None and (training.const is None or bool(training.const.array().any()))
    return record_of(node).kind is K.RANDOM


UNARY = having(K.UNARY)
COMPARISONS = having(K.COMPARISON)
BROADCASTING = having(K.BROADCASTING, K.COMPARISON)
COMMUTATIVE = having(T.COMMUTATIVE)
REDUCTIONS = having(K.REDUCTION)
VIEWS = having(K.VIEW)
HEAVY = having(K.HEAVY)
#: Every element of the result is an element of the first operand, and all of those are there.
REARRANGING = having(K.VIEW, K.REARRANGEMENT) | {"Identity"}
#: Every element of the result is an element of an operand, or zero.
MOVING = having(K.VIEW, K.REARRANGEMENT, K.SELECTION, T.MOVES)
#: They round nothing.
EXACT = MOVING | having(T.EXACT)
#: Before 1.32, onnxruntime gets these wrong on int64 numbers of over 31 bits.
INT64_ORDERING = frozenset({"Clip", "Max", "Min", "ReduceMax", "ReduceMin", "Relu", "Sign"})
#: The groups that a rule can name, as in `for Op in Unary`.
NAMED = {
    "Unary": UNARY, "Comparisons": COMPARISONS, "Reductions": REDUCTIONS, "Views": VIEWS,
    "Promoting": having(*{*P} - {P.ARGUMENTS, P.OPAQUE}), "IntToFloat": having(P.INT_TO_FLOAT),
    "Accumulating": having(P.ACCUMULATING), "Logical": having(P.LOGICAL), "LikeFirst": having(P.FIRST),
    "Normalizing": having(P.NORMALIZING), "Rounding": having(P.ROUNDING),
}  # fmt: skip
