"""One record for each operator that graphopt knows, and the sets of operators that follow from them.

`properties.py` explains the fields. Inputs, attributes and types are ONNX's own, in `signatures.py`.
PyTorch's operators have their records in `aten.py`.
"""

import math

import numpy as np

from graphopt.graph.aten import ATEN_RECORDS
from graphopt.graph.dtypes import DType
from graphopt.graph.ir import Node
from graphopt.graph.meanings import elementwise as each
from graphopt.graph.meanings import movement, sums, windows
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
    "Abs": Operator(K.UNARY, P.DEFAULT, T.EXACT, meaning=each.ABS),
    "Acos": Operator(K.UNARY, P.INT_TO_FLOAT, uses={0: U.POSITIVE}, meaning=each.named("Acos")),
    "Acosh": Operator(K.UNARY, P.INT_TO_FLOAT, meaning=each.named("Acosh")),
    "Add": Operator(K.BROADCASTING, P.DEFAULT, T.COMMUTATIVE | T.ADDITIVE, function=np.add, meaning=each.ADD),
    "AffineGrid": Operator(K.OTHER, P.INT_TO_FLOAT, T.COORDINATES),
    "And": Operator(K.BROADCASTING, P.LOGICAL, T.COMMUTATIVE, function=np.logical_and, meaning=each.AND),
    "ArgMax": Operator(
        K.OTHER, P.DEFAULT, T.STEPPED | T.DROPS_NAN | T.LIMIT_AT_INF | T.MASKABLE | T.FOLDS,
        shape=compute.arg_reduction_shape, meaning=sums.ARG_MAX,
    ),
    "ArgMin": Operator(
        K.OTHER, P.DEFAULT, T.STEPPED | T.DROPS_NAN | T.FOLDS, shape=compute.arg_reduction_shape,
        meaning=sums.ARG_MIN,
    ),
    "Asin": Operator(K.UNARY, P.INT_TO_FLOAT, uses={0: U.POSITIVE}, meaning=each.named("Asin")),
    "Asinh": Operator(K.UNARY, P.INT_TO_FLOAT, meaning=each.named("Asinh")),
    "Atan": Operator(K.UNARY, P.INT_TO_FLOAT, T.LIMIT_AT_INF, meaning=each.named("Atan")),
    "Atanh": Operator(K.UNARY, P.INT_TO_FLOAT, uses={0: U.POSITIVE}, meaning=each.named("Atanh")),
    "Attention": Operator(K.HEAVY, P.INT_TO_FLOAT, T.LIMIT_AT_INF, shape=compute.attention_shape),
    "AveragePool": Operator(
        K.POOL, P.DEFAULT, T.WINDOWED | T.FOLDS, shape=compute.pool_shape, meaning=windows.AVERAGE_POOL,
    ),
    "BatchNormalization": Operator(
        K.OTHER, P.NORMALIZING, T.WEIGHTED | T.PROMOTES_ALL | T.FOLDS, shape=compute.first_output_shape,
        uses={4: U.POSITIVE}, ranks=dict.fromkeys((1, 2, 3, 4), _VECTOR), meaning=sums.BATCH_NORM,
    ),
    "Bernoulli": Operator(
        K.RANDOM, P.INT_TO_FLOAT, shape=compute.same_shape, dtype=TypeAttribute("dtype", like=0),
    ),
    "BitCast": Operator(K.OTHER, P.OPAQUE, T.FIXED_TYPE | T.READS_BITS, dtype=TypeAttribute("to")),
    "BitShift": Operator(K.BROADCASTING, P.DEFAULT, meaning=each.BIT_SHIFT),
    "BitwiseAnd": Operator(K.BROADCASTING, P.DEFAULT, T.COMMUTATIVE, meaning=each.primitive("BitwiseAnd")),
    "BitwiseNot": Operator(K.UNARY, P.DEFAULT, meaning=each.primitive("BitwiseNot")),
    "BitwiseOr": Operator(K.BROADCASTING, P.DEFAULT, T.COMMUTATIVE, meaning=each.primitive("BitwiseOr")),
    "BitwiseXor": Operator(K.BROADCASTING, P.DEFAULT, T.COMMUTATIVE, meaning=each.primitive("BitwiseXor")),
    "BlackmanWindow": Operator(
        K.OTHER, P.ARGUMENTS, T.FIXED_TYPE, dtype=TypeAttribute("output_datatype", default=DType.FLOAT32),
    ),
    "Cast": Operator(
        K.UNARY, P.OPAQUE, T.ANY_TYPE | T.CONVERTS, dtype=TypeAttribute("to"), uses={0: U.CARRIED},
        meaning=each.CAST,
    ),
    "CastLike": Operator(
        K.OTHER, P.OPAQUE, T.ABSORBS_NAN | T.ANY_TYPE | T.CONVERTS, shape=compute.same_shape,
        uses={0: U.CARRIED}, meaning=each.CAST,
    ),
    "CausalConvWithState": Operator(K.OTHER, P.INT_TO_FLOAT),
    "Ceil": Operator(K.UNARY, P.ROUNDING, T.STEPPED, passes=Special.ANY, meaning=each.primitive("Ceil")),
    # With a negative alpha it grows exponentially, and the kernel states no bound.
    "Celu": Operator(
        K.UNARY, P.INT_TO_FLOAT,
        activation=lambda a: ("celu", {"alpha": a["alpha"]}) if a["alpha"] > 0 else None, meaning=each.CELU,
    ),
    "CenterCropPad": Operator(K.OTHER, P.DEFAULT),
    "Clip": Operator(
        K.PARAMETRIC, P.DEFAULT, T.EXACT | T.LIMIT_AT_INF | T.FOLDS,
        activation=lambda _, low, high: ("hardtanh", {"min_val": low, "max_val": high}), depth=2,
        ranks={1: _NUMBER, 2: _NUMBER}, meaning=each.CLIP,
    ),
    "Col2Im": Operator(K.OTHER, P.DEFAULT),
    "Compress": Operator(K.SELECTION, P.DEFAULT, shape=layout.compress_shape),
    "Concat": Operator(
        K.SELECTION, P.DEFAULT, shape=layout.concat_shape, uses={1: U.CARRIED, 2: U.CARRIED, 3: U.CARRIED},
        meaning=movement.concat,
    ),
    "ConcatFromSequence": Operator(K.CONTAINER),
    "Constant": Operator(K.OTHER),
    "ConstantOfShape": Operator(
        K.OTHER, P.ARGUMENTS, shape=layout.constant_of_shape_shape, uses={0: U.SIZE},
        meaning=movement.constant_of_shape,
    ),
    "Conv": Operator(
        K.HEAVY, P.DEFAULT, T.WINDOWED | T.WEIGHTED | T.FOLDS, shape=compute.conv_shape, ranks={2: _VECTOR},
        meaning=windows.CONV,
    ),
    "ConvInteger": Operator(K.HEAVY, P.ARGUMENTS, T.WINDOWED, shape=compute.conv_shape),
    "ConvTranspose": Operator(
        K.HEAVY, P.DEFAULT, T.WEIGHTED | T.UPSAMPLES, shape=compute.conv_transpose_shape, ranks={2: _VECTOR},
        meaning=windows.CONV_TRANSPOSE,
    ),
    "Cos": Operator(K.UNARY, P.INT_TO_FLOAT, T.PERIODIC, meaning=each.named("Cos")),
    "Cosh": Operator(K.UNARY, P.INT_TO_FLOAT, meaning=each.named("Cosh")),
    "CumProd": Operator(K.OTHER, P.ACCUMULATING, T.ACCUMULATES, shape=compute.same_shape, uses={1: U.START}),
    "CumSum": Operator(
        K.OTHER, P.ACCUMULATING, T.ACCUMULATES | T.FOLDS, shape=compute.same_shape, uses={1: U.START},
        ranks={1: _NUMBER}, meaning=sums.CUMULATIVE_SUM,
    ),
    "DFT": Operator(K.OTHER, P.INT_TO_FLOAT, T.COORDINATES),
    "DeformConv": Operator(K.OTHER, P.INT_TO_FLOAT, T.WEIGHTED, ranks={3: _VECTOR}),
    "DepthToSpace": Operator(
        K.REARRANGEMENT, P.DEFAULT, T.FOLDS | T.UPSAMPLES, shape=layout.depth_to_space_shape,
        meaning=movement.depth_to_space,
    ),
    "DequantizeLinear": Operator(
        K.QUANTIZER, P.ARGUMENTS, shape=compute.same_shape, dtype=TypeAttribute("output_dtype", like=1),
    ),
    "DequantizePacked": Operator(K.QUANTIZER, P.ARGUMENTS),
    "Det": Operator(K.OTHER, P.INT_TO_FLOAT, T.COORDINATES, shape=compute.det_shape),
    "Div": Operator(
        K.BROADCASTING, P.INT_TO_FLOAT, uses={1: U.POSITIVE}, function=np.divide, meaning=each.DIV,
    ),
    "Dropout": Operator(K.OTHER, P.INT_TO_FLOAT, shape=compute.same_shape, meaning=each.DROPOUT),
    "DynamicQuantizeLinear": Operator(K.QUANTIZER, P.ARGUMENTS, shape=compute.dynamic_quantize_linear_shape),
    "Einsum": Operator(K.HEAVY, P.DEFAULT, T.WEIGHTED | T.FOLDS, shape=compute.einsum_shape),
    "Elu": Operator(
        K.UNARY, P.INT_TO_FLOAT, T.LIMIT_AT_INF, activation=lambda a: ("elu", {"alpha": a["alpha"]}),
        meaning=each.ELU,
    ),
    "Equal": Operator(K.COMPARISON, P.DEFAULT, T.COMMUTATIVE, function=np.equal, meaning=each.EQUAL),
    "Erf": Operator(
        K.UNARY, P.INT_TO_FLOAT, T.LIMIT_AT_INF, passes=Special.NAN, function=np.vectorize(math.erf), depth=2,
        meaning=each.named("Erf"),
    ),
    "Exp": Operator(
        K.UNARY, P.INT_TO_FLOAT, T.LIMIT_AT_INF | T.MASKABLE, function=np.exp, depth=0,
        meaning=each.named("Exp"),
    ),
    "Expand": Operator(
        K.REARRANGEMENT, P.DEFAULT, shape=layout.expand_shape, uses={1: U.SIZE}, ranks={1: _NUMBER},
        meaning=movement.expand,
    ),
    "Expm1": Operator(K.UNARY, P.INT_TO_FLOAT, meaning=each.named("Expm1")),
    "EyeLike": Operator(
        K.OTHER, P.OPAQUE, T.FIXED_TYPE | T.FOLDS, shape=compute.same_shape,
        dtype=TypeAttribute("dtype", like=0),
    ),
    "Flatten": Operator(K.VIEW, P.DEFAULT, shape=layout.flatten_shape, meaning=movement.flatten),
    "Floor": Operator(K.UNARY, P.ROUNDING, T.STEPPED, passes=Special.ANY, meaning=each.primitive("Floor")),
    "GRU": Operator(
        K.HEAVY, P.INT_TO_FLOAT, T.WEIGHTED, shape=compute.recurrent_shape, uses={4: U.LENGTH},
        ranks=_RECURRENT,
    ),
    "Gather": Operator(
        K.SELECTION, P.DEFAULT, T.ABSORBS_NAN, shape=layout.gather_shape, indices={1: 0},
        meaning=movement.gather,
    ),
    "GatherElements": Operator(
        K.SELECTION, P.DEFAULT, T.FOLDS, shape=layout.gather_elements_shape, indices={1: 0},
        meaning=movement.gather_elements,
    ),
    "GatherND": Operator(K.SELECTION, P.DEFAULT, T.FOLDS, shape=layout.gather_nd_shape, indices={1: 0}),
    "GeGLU": Operator(K.OTHER, P.INT_TO_FLOAT),
    "Gelu": Operator(
        K.UNARY, P.INT_TO_FLOAT,
        activation=lambda a: ({"none": "gelu", "tanh": "gelu_tanh"}[a["approximate"]], {}), meaning=each.GELU,
    ),
    "Gemm": Operator(
        K.HEAVY, P.DEFAULT, T.WEIGHTED | T.FOLDS, shape=compute.gemm_shape,
        ranks={0: (1, 2), 1: (2,), 2: (0, 1, 2)}, meaning=sums.GEMM,
    ),
    "GlobalAveragePool": Operator(
        K.POOL, P.INT_TO_FLOAT, T.ADDITIVE | T.FOLDS, shape=compute.global_pool_shape,
        meaning=sums.GLOBAL_AVERAGE_POOL,
    ),
    "GlobalLpPool": Operator(K.POOL, P.INT_TO_FLOAT, shape=compute.global_pool_shape),
    "GlobalMaxPool": Operator(
        K.POOL, P.DEFAULT, T.DROPS_NAN, shape=compute.global_pool_shape, meaning=sums.GLOBAL_MAX_POOL,
    ),
    "Greater": Operator(K.COMPARISON, P.DEFAULT, function=np.greater, meaning=each.GREATER),
    "GreaterOrEqual": Operator(
        K.COMPARISON, P.DEFAULT, function=np.greater_equal, meaning=each.GREATER_OR_EQUAL,
    ),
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
        meaning=each.HARD_SIGMOID,
    ),
    "HardSwish": Operator(
        K.UNARY, P.INT_TO_FLOAT, activation=lambda _: ("hardswish", {}), meaning=each.HARD_SWISH,
    ),
    "Hardmax": Operator(K.OTHER, P.INT_TO_FLOAT, shape=compute.same_shape, meaning=sums.HARDMAX),
    "Identity": Operator(
        K.UNARY, P.OPAQUE, T.MOVES, passes=Special.ANY, function=np.positive, meaning=each.IDENTITY,
    ),
    "If": Operator(K.CONTROL, P.ARGUMENTS),
    "ImageDecoder": Operator(K.OTHER, P.ARGUMENTS),
    "InstanceNormalization": Operator(
        K.NORMALIZATION, P.NORMALIZING, T.WEIGHTED | T.FOLDS, ranks={1: _VECTOR, 2: _VECTOR},
        meaning=sums.INSTANCE_NORM,
    ),
    "IsInf": Operator(K.UNARY, P.DEFAULT, T.ABSORBS_NAN, function=np.isinf, meaning=each.IS_INF),
    "IsNaN": Operator(
        K.UNARY, P.DEFAULT, T.ABSORBS_NAN, function=np.isnan, depth=0, meaning=each.primitive("IsNaN"),
    ),
    "LRN": Operator(K.OTHER, P.INT_TO_FLOAT, shape=compute.same_shape),
    "LSTM": Operator(
        K.HEAVY, P.INT_TO_FLOAT, T.WEIGHTED, shape=compute.recurrent_shape, uses={4: U.LENGTH},
        ranks=_RECURRENT,
    ),
    "LayerNormalization": Operator(
        K.NORMALIZATION, P.NORMALIZING, T.WEIGHTED | T.FOLDS, shape=compute.first_output_shape,
        meaning=sums.LAYER_NORM,
    ),
    "LeakyRelu": Operator(
        K.UNARY, P.INT_TO_FLOAT, activation=lambda a: ("leaky_relu", {"negative_slope": a["alpha"]}),
        meaning=each.LEAKY_RELU,
    ),
    "Less": Operator(K.COMPARISON, P.DEFAULT, function=np.less, meaning=each.primitive("Less")),
    "LessOrEqual": Operator(
        K.COMPARISON, P.DEFAULT, function=np.less_equal, meaning=each.primitive("LessOrEqual"),
    ),
    "LinearAttention": Operator(K.OTHER, P.INT_TO_FLOAT),
    "Log": Operator(
        K.UNARY, P.INT_TO_FLOAT, uses={0: U.POSITIVE}, function=np.log, meaning=each.named("Log"),
    ),
    "Log1p": Operator(K.UNARY, P.INT_TO_FLOAT, meaning=each.named("Log1p")),
    "LogCumSumExp": Operator(K.OTHER, P.INT_TO_FLOAT, T.ACCUMULATES),
    "LogSoftmax": Operator(K.NORMALIZATION, P.INT_TO_FLOAT, T.MASKABLE | T.FOLDS, meaning=sums.LOG_SOFTMAX),
    "Loop": Operator(K.CONTROL, P.ARGUMENTS, uses={0: U.SIZE}),
    "LpNormalization": Operator(K.NORMALIZATION, P.INT_TO_FLOAT, T.FOLDS, meaning=sums.LP_NORM),
    "LpPool": Operator(K.POOL, P.INT_TO_FLOAT, T.WINDOWED, shape=compute.pool_shape),
    "MatMul": Operator(
        K.HEAVY, P.DEFAULT, T.WEIGHTED | T.FOLDS, shape=compute.matmul_shape, meaning=sums.MATMUL,
    ),
    "MatMulInteger": Operator(K.HEAVY, P.ARGUMENTS, shape=compute.matmul_shape),
    "Max": Operator(
        K.BROADCASTING, P.DEFAULT, T.COMMUTATIVE | T.EXACT | T.LIMIT_AT_INF,
        uses={0: U.CARRIED, 1: U.CARRIED}, function=np.maximum, meaning=each.MAX,
    ),
    "MaxPool": Operator(
        K.POOL, P.DEFAULT, T.EXACT | T.WINDOWED | T.DROPS_NAN | T.LIMIT_AT_INF | T.FOLDS,
        shape=compute.pool_shape, meaning=windows.MAX_POOL,
    ),
    "MaxRoiPool": Operator(K.OTHER, P.INT_TO_FLOAT, T.COORDINATES),
    "MaxUnpool": Operator(K.OTHER, P.DEFAULT),
    "Mean": Operator(K.BROADCASTING, P.INT_TO_FLOAT, T.ADDITIVE, meaning=each.MEAN),
    "MeanVarianceNormalization": Operator(K.OTHER, P.INT_TO_FLOAT, shape=compute.same_shape),
    "MelWeightMatrix": Operator(
        K.OTHER, P.ARGUMENTS, T.FIXED_TYPE, dtype=TypeAttribute("output_datatype", default=DType.FLOAT32),
    ),
    "Min": Operator(
        K.BROADCASTING, P.DEFAULT, T.COMMUTATIVE | T.EXACT | T.LIMIT_AT_INF,
        uses={0: U.CARRIED, 1: U.CARRIED}, function=np.minimum, meaning=each.MIN,
    ),
    "Mish": Operator(K.UNARY, P.INT_TO_FLOAT, activation=lambda _: ("mish", {}), meaning=each.MISH),
    "Mod": Operator(K.BROADCASTING, P.DEFAULT, T.COORDINATES, uses={1: U.POSITIVE}, meaning=each.MOD),
    "Mul": Operator(K.BROADCASTING, P.DEFAULT, T.COMMUTATIVE, function=np.multiply, meaning=each.MUL),
    "Multinomial": Operator(
        K.RANDOM, P.INT_TO_FLOAT, shape=compute.multinomial_shape,
        dtype=TypeAttribute("dtype", default=DType.INT32),
    ),
    # No opset has it. In a rule it stands for torch's `nan_to_num`.
    "NanToNum": Operator(K.OTHER, shape=compute.same_shape, meaning=each.NAN_TO_NUM),
    "Neg": Operator(
        K.UNARY, P.DEFAULT, T.ADDITIVE | T.EXACT, function=np.negative, meaning=each.primitive("Neg"),
    ),
    "NegativeLogLikelihoodLoss": Operator(K.OTHER, P.INT_TO_FLOAT),
    "NonMaxSuppression": Operator(K.OTHER, P.ARGUMENTS, T.STEPPED, shape=layout.non_max_suppression_shape),
    "NonZero": Operator(K.OTHER, P.DEFAULT, shape=layout.non_zero_shape),
    "Not": Operator(K.UNARY, P.LOGICAL, function=np.logical_not, meaning=each.primitive("Not")),
    "OneHot": Operator(
        K.OTHER, P.ARGUMENTS, T.COORDINATES | T.FOLDS, shape=layout.one_hot_shape,
        uses={0: U.CLASS, 1: U.SIZE},
    ),
    "Optional": Operator(K.CONTAINER),
    "OptionalGetElement": Operator(K.CONTAINER, uses={0: U.CARRIED}),
    "OptionalHasElement": Operator(K.CONTAINER, shape=layout.scalar_shape),
    "Or": Operator(K.BROADCASTING, P.LOGICAL, T.COMMUTATIVE, function=np.logical_or, meaning=each.OR),
    "PRelu": Operator(
        K.PARAMETRIC, P.DEFAULT, T.WEIGHTED | T.FOLDS, shape=compute.prelu_shape,
        activation=lambda _, slope: ("leaky_relu", {"negative_slope": slope}), meaning=each.PRELU,
    ),
    "Pack": Operator(K.OTHER, P.ARGUMENTS),
    "Pad": Operator(
        K.SELECTION, P.FIRST, T.FOLDS, shape=layout.pad_shape, uses={1: U.SIZE}, meaning=movement.pad,
    ),
    "Pow": Operator(K.BROADCASTING, P.DEFAULT, T.PROMOTES_ALL, function=np.power, meaning=each.POW),
    "QLinearConv": Operator(
        K.HEAVY, P.ARGUMENTS, T.WINDOWED, shape=compute.qlinear_conv_shape, ranks={8: _VECTOR},
    ),
    "QLinearMatMul": Operator(K.HEAVY, P.ARGUMENTS, shape=compute.qlinear_matmul_shape),
    "QuantizeLinear": Operator(
        K.QUANTIZER, P.ARGUMENTS, shape=compute.same_shape,
        dtype=TypeAttribute("output_dtype", like=2, default=DType.UINT8), uses={1: U.POSITIVE},
    ),
    "RMSNormalization": Operator(
        K.NORMALIZATION, P.INT_TO_FLOAT, T.WEIGHTED | T.PROMOTES_ALL, meaning=sums.RMS_NORM,
    ),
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
    "Reciprocal": Operator(
        K.UNARY, P.INT_TO_FLOAT, uses={0: U.POSITIVE}, function=np.reciprocal, meaning=each.RECIPROCAL,
    ),
    "ReduceL1": Operator(K.REDUCTION, P.ACCUMULATING, T.ACCUMULATES, meaning=sums.REDUCE_L1),
    "ReduceL2": Operator(K.REDUCTION, P.INT_TO_FLOAT, meaning=sums.REDUCE_L2),
    "ReduceLogSum": Operator(K.REDUCTION, P.INT_TO_FLOAT, meaning=sums.REDUCE_LOG_SUM),
    "ReduceLogSumExp": Operator(
        K.REDUCTION, P.INT_TO_FLOAT, T.LIMIT_AT_INF | T.MASKABLE, meaning=sums.REDUCE_LOG_SUM_EXP,
    ),
    "ReduceMax": Operator(
        K.REDUCTION, P.DEFAULT, T.EXACT | T.DROPS_NAN | T.LIMIT_AT_INF | T.MASKABLE,
        uses={0: U.CARRIED, 1: U.START}, meaning=sums.REDUCE_MAX,
    ),
    "ReduceMean": Operator(
        K.REDUCTION, P.INT_TO_FLOAT, T.ADDITIVE, uses={1: U.START}, meaning=sums.REDUCE_MEAN,
    ),
    "ReduceMin": Operator(
        K.REDUCTION, P.DEFAULT, T.EXACT | T.DROPS_NAN | T.LIMIT_AT_INF, uses={0: U.CARRIED},
        meaning=sums.REDUCE_MIN,
    ),
    "ReduceProd": Operator(K.REDUCTION, P.ACCUMULATING, T.ACCUMULATES, meaning=sums.REDUCE_PROD),
    "ReduceSum": Operator(
        K.REDUCTION, P.ACCUMULATING, T.ADDITIVE | T.ACCUMULATES, uses={1: U.START}, meaning=sums.REDUCE_SUM,
    ),
    "ReduceSumSquare": Operator(K.REDUCTION, P.ACCUMULATING, T.ACCUMULATES, meaning=sums.REDUCE_SUM_SQUARE),
    "RegexFullMatch": Operator(K.OTHER, P.ARGUMENTS),
    "Relu": Operator(
        K.UNARY, P.DEFAULT, T.EXACT | T.LIMIT_AT_INF | T.RECTIFIES, passes=Special.NAN | Special.POSINF,
        activation=lambda _: ("relu", {}), depth=1, meaning=each.RELU,
    ),
    "Reshape": Operator(
        K.VIEW, P.DEFAULT, shape=layout.reshape_shape, uses={1: U.SHAPE}, ranks={1: _VECTOR},
        meaning=movement.reshape,
    ),
    "Resize": Operator(
        K.OTHER, P.DEFAULT, T.FOLDS | T.UPSAMPLES, shape=layout.resize_shape, uses={2: U.SIZE, 3: U.SIZE},
    ),
    "ReverseSequence": Operator(K.SELECTION, P.DEFAULT, shape=compute.same_shape, uses={1: U.LENGTH}),
    "RoiAlign": Operator(K.OTHER, P.INT_TO_FLOAT, T.COORDINATES, shape=compute.roi_align_shape),
    "RotaryEmbedding": Operator(K.OTHER, P.INT_TO_FLOAT, shape=compute.same_shape, indices={3: 1}),
    "Round": Operator(K.UNARY, P.ROUNDING, T.STEPPED, passes=Special.ANY, meaning=each.primitive("Round")),
    "STFT": Operator(K.OTHER, P.INT_TO_FLOAT, T.WINDOWED | T.COORDINATES, shape=compute.stft_shape),
    "Scan": Operator(K.CONTROL),
    "Scatter": Operator(K.OTHER, P.DEFAULT, shape=compute.same_shape, indices={1: 0}),
    "ScatterElements": Operator(K.SELECTION, P.DEFAULT, T.FOLDS, shape=compute.same_shape, indices={1: 0}),
    "ScatterND": Operator(
        K.SELECTION, P.DEFAULT, T.ABSORBS_NAN | T.FOLDS, shape=compute.same_shape, indices={1: 0},
        meaning=movement.scatter_nd,
    ),
    "Selu": Operator(
        K.UNARY, P.INT_TO_FLOAT, activation=lambda a: ("selu", {"alpha": a["alpha"], "scale": a["gamma"]}),
        meaning=each.SELU,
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
        meaning=movement.shape,
    ),
    "Shrink": Operator(
        K.UNARY, P.INT_TO_FLOAT,
        activation=lambda a: ("softshrink", {"lambd": a["lambd"]}) if a["bias"] == a["lambd"] else None,
        meaning=each.SHRINK,
    ),
    "Sigmoid": Operator(
        K.UNARY, P.INT_TO_FLOAT, T.LIMIT_AT_INF, passes=Special.NAN, activation=lambda _: ("sigmoid", {}),
        depth=0, meaning=each.SIGMOID,
    ),
    "Sign": Operator(K.UNARY, P.DEFAULT, T.EXACT | T.STEPPED, meaning=each.SIGN),
    "Sin": Operator(K.UNARY, P.INT_TO_FLOAT, T.PERIODIC, meaning=each.named("Sin")),
    "Sinh": Operator(K.UNARY, P.INT_TO_FLOAT, meaning=each.named("Sinh")),
    "Size": Operator(
        K.OTHER, P.OPAQUE, T.ABSORBS_NAN | T.ANY_TYPE | T.READS_SHAPE, shape=layout.scalar_shape,
        meaning=movement.size,
    ),
    "Slice": Operator(
        K.SELECTION, P.DEFAULT, T.ABSORBS_NAN, shape=layout.slice_shape, uses={1: U.START, 2: U.LENGTH},
        ranks=dict.fromkeys((1, 2, 3, 4), _VECTOR), meaning=movement.slice_,
    ),
    "Softmax": Operator(
        K.NORMALIZATION, P.INT_TO_FLOAT, T.LIMIT_AT_INF | T.MASKABLE | T.FOLDS, meaning=sums.SOFTMAX,
    ),
    "SoftmaxCrossEntropyLoss": Operator(K.OTHER, P.INT_TO_FLOAT),
    "Softplus": Operator(
        K.UNARY, P.INT_TO_FLOAT, T.LIMIT_AT_INF, activation=lambda _: ("softplus", {"threshold": np.inf}),
        depth=0, meaning=each.SOFTPLUS,
    ),
    "Softsign": Operator(K.UNARY, P.INT_TO_FLOAT, meaning=each.SOFTSIGN),
    "SpaceToDepth": Operator(
        K.REARRANGEMENT, P.DEFAULT, T.FOLDS, shape=layout.space_to_depth_shape,
        meaning=movement.space_to_depth,
    ),
    "Split": Operator(
        K.SELECTION, P.DEFAULT, T.ABSORBS_NAN, shape=layout.split_shape, meaning=movement.split,
    ),
    "SplitToSequence": Operator(K.CONTAINER, P.DEFAULT),
    "Sqrt": Operator(
        K.UNARY, P.INT_TO_FLOAT, uses={0: U.POSITIVE}, function=np.sqrt, meaning=each.primitive("Sqrt"),
    ),
    "Squeeze": Operator(
        K.VIEW, P.DEFAULT, shape=layout.squeeze_shape, uses={1: U.START}, meaning=movement.squeeze,
    ),
    "StringConcat": Operator(K.BROADCASTING, P.ARGUMENTS),
    "StringNormalizer": Operator(K.OTHER, P.ARGUMENTS),
    "StringSplit": Operator(K.OTHER, P.ARGUMENTS),
    "Sub": Operator(K.BROADCASTING, P.DEFAULT, T.ADDITIVE, function=np.subtract, meaning=each.SUB),
    "Sum": Operator(K.BROADCASTING, P.DEFAULT, T.ADDITIVE, meaning=each.SUM),
    "SwiGLU": Operator(K.OTHER, P.INT_TO_FLOAT),
    "Swish": Operator(
        K.UNARY, P.INT_TO_FLOAT, activation=lambda a: ("silu", {}) if a["alpha"] == 1 else None,
        meaning=each.SWISH,
    ),
    "Tan": Operator(K.UNARY, P.INT_TO_FLOAT, T.PERIODIC, meaning=each.named("Tan")),
    "Tanh": Operator(
        K.UNARY, P.INT_TO_FLOAT, T.LIMIT_AT_INF, passes=Special.NAN, activation=lambda _: ("tanh", {}),
        depth=6, meaning=each.named("Tanh"),
    ),
    "TensorScatter": Operator(K.SELECTION, P.DEFAULT, shape=compute.same_shape),
    "TfIdfVectorizer": Operator(K.OTHER, P.ARGUMENTS),
    "ThresholdedRelu": Operator(K.UNARY, P.INT_TO_FLOAT, T.ABSORBS_NAN, meaning=each.THRESHOLDED_RELU),
    "Tile": Operator(
        K.REARRANGEMENT, P.DEFAULT, shape=layout.tile_shape, uses={1: U.SIZE}, ranks={1: _VECTOR},
        meaning=movement.tile,
    ),
    "TopK": Operator(
        K.OTHER, P.DEFAULT, T.STEPPED | T.LIMIT_AT_INF | T.MASKABLE | T.FOLDS, shape=layout.top_k_shape,
        uses={1: U.SIZE}, ranks={1: _VECTOR},
    ),
    "Transpose": Operator(
        K.REARRANGEMENT, P.DEFAULT, shape=layout.transpose_shape, meaning=movement.transpose,
    ),
    "Trilu": Operator(
        K.SELECTION, P.DEFAULT, T.ABSORBS_NAN | T.FOLDS, shape=compute.same_shape, meaning=movement.trilu,
    ),
    "Unique": Operator(K.OTHER, P.DEFAULT),
    "Unpack": Operator(K.OTHER, P.ARGUMENTS),
    "Unsqueeze": Operator(
        K.VIEW, P.DEFAULT, shape=layout.unsqueeze_shape, uses={1: U.START}, meaning=movement.unsqueeze,
    ),
    "Upsample": Operator(K.OTHER, P.DEFAULT, T.UPSAMPLES, shape=layout.resize_shape, uses={1: U.SIZE}),
    "Where": Operator(
        K.BROADCASTING, P.DEFAULT, T.MOVES | T.ABSORBS_NAN, uses={0: U.CONDITION, 1: U.CARRIED, 2: U.CARRIED},
        function=np.where, meaning=each.WHERE,
    ),
    "Xor": Operator(K.BROADCASTING, P.LOGICAL, T.COMMUTATIVE, meaning=each.XOR),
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
