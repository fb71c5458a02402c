"""One record for each operator that graphopt knows, and the sets of operators that follow from them.

`properties.py` explains the fields. Inputs, attributes and types are ONNX's own, in `signatures.py`.
PyTorch's operators have their records in `aten.py`.
"""

import math

import numpy as np

from graphopt.graph.aten import ATEN_RECORDS
from graphopt.graph.dtypes import DType
from graphopt.graph.ir import Node
from graphopt.graph.meanings import attention, movement, sums, windows
from graphopt.graph.meanings import elementwise as each
from graphopt.graph.properties import Kind as K
from graphopt.graph.properties import Operator, ShapeFunction, Special, TypeAttribute
from graphopt.graph.properties import Promotion as P
from graphopt.graph.properties import Trait as T
from graphopt.graph.properties import Use as U
from graphopt.graph.ranges import arithmetic, curves, products
from graphopt.graph.ranges import movement as moved
from graphopt.graph.ranges import sums as folded
from graphopt.graph.shapes import compute, layout

_VECTOR, _NUMBER = (1,), (0, 1)
_RECURRENT = {0: (3,), 1: (3,), 2: (3,), 3: (2,), 4: _VECTOR, 5: (3,)}

#: An operator of another domain is listed as "domain.Name".
RECORDS: dict[str, Operator] = {
    "Abs": Operator(K.UNARY, P.DEFAULT, T.EXACT, meaning=each.ABS, range=arithmetic.abs_),
    "Acos": Operator(
        K.UNARY, P.INT_TO_FLOAT, uses={0: U.POSITIVE}, meaning=each.named("Acos"), range=curves.ACOS,
    ),
    "Acosh": Operator(K.UNARY, P.INT_TO_FLOAT, meaning=each.named("Acosh"), range=curves.ACOSH),
    "Add": Operator(
        K.BROADCASTING, P.DEFAULT, T.COMMUTATIVE | T.ADDITIVE, function=np.add, meaning=each.ADD,
        range=arithmetic.add,
    ),
    "AffineGrid": Operator(K.OTHER, P.INT_TO_FLOAT, T.COORDINATES, uses={1: U.SIZE}),
    "And": Operator(
        K.BROADCASTING, P.LOGICAL, T.COMMUTATIVE, function=np.logical_and, meaning=each.AND,
        range=arithmetic.and_,
    ),
    "ArgMax": Operator(
        K.OTHER, P.DEFAULT, T.STEPPED | T.DROPS_NAN | T.LIMIT_AT_INF | T.MASKABLE | T.FOLDS,
        shape=compute.arg_reduction_shape, meaning=sums.ARG_MAX, range=moved.position,
    ),
    "ArgMin": Operator(
        K.OTHER, P.DEFAULT, T.STEPPED | T.DROPS_NAN | T.FOLDS, shape=compute.arg_reduction_shape,
        meaning=sums.ARG_MIN, range=moved.position,
    ),
    "Asin": Operator(
        K.UNARY, P.INT_TO_FLOAT, uses={0: U.POSITIVE}, meaning=each.named("Asin"), range=curves.ASIN,
    ),
    "Asinh": Operator(K.UNARY, P.INT_TO_FLOAT, meaning=each.named("Asinh"), range=curves.ASINH),
    "Atan": Operator(K.UNARY, P.INT_TO_FLOAT, T.LIMIT_AT_INF, meaning=each.named("Atan"), range=curves.ATAN),
    "Atanh": Operator(
        K.UNARY, P.INT_TO_FLOAT, uses={0: U.POSITIVE}, meaning=each.named("Atanh"), range=curves.ATANH,
    ),
    "Attention": Operator(
        K.HEAVY, P.INT_TO_FLOAT, T.LIMIT_AT_INF, shape=compute.attention_shape, range=products.attention,
        meaning=attention.ATTENTION,
    ),
    "AveragePool": Operator(
        K.POOL, P.DEFAULT, T.WINDOWED | T.FOLDS, shape=compute.pool_shape, meaning=windows.AVERAGE_POOL,
        range=folded.average_pool,
    ),
    "BatchNormalization": Operator(
        K.OTHER, P.NORMALIZING, T.WEIGHTED | T.PROMOTES_ALL | T.FOLDS, shape=compute.first_output_shape,
        uses={4: U.POSITIVE}, ranks=dict.fromkeys((1, 2, 3, 4), _VECTOR), meaning=sums.BATCH_NORM,
        range=folded.batch_norm,
    ),
    "Bernoulli": Operator(
        K.RANDOM, P.INT_TO_FLOAT, shape=compute.same_shape, dtype=TypeAttribute("dtype", like=0),
        range=moved.zero_or_one,
    ),
    "BitCast": Operator(K.OTHER, P.OPAQUE, T.FIXED_TYPE | T.READS_BITS, dtype=TypeAttribute("to")),
    "BitShift": Operator(K.BROADCASTING, P.DEFAULT, meaning=each.BIT_SHIFT),
    "BitwiseAnd": Operator(K.BROADCASTING, P.DEFAULT, T.COMMUTATIVE, meaning=each.primitive("BitwiseAnd")),
    "BitwiseNot": Operator(K.UNARY, P.DEFAULT, meaning=each.primitive("BitwiseNot")),
    "BitwiseOr": Operator(K.BROADCASTING, P.DEFAULT, T.COMMUTATIVE, meaning=each.primitive("BitwiseOr")),
    "BitwiseXor": Operator(K.BROADCASTING, P.DEFAULT, T.COMMUTATIVE, meaning=each.primitive("BitwiseXor")),
    "BlackmanWindow": Operator(
        K.OTHER, P.ARGUMENTS, T.FIXED_TYPE, dtype=TypeAttribute("output_datatype", default=DType.FLOAT32),
        uses={0: U.SIZE},
    ),
    "Cast": Operator(
        K.UNARY, P.OPAQUE, T.ANY_TYPE | T.CONVERTS, dtype=TypeAttribute("to"), uses={0: U.CARRIED},
        meaning=each.CAST, range=arithmetic.cast,
    ),
    "CastLike": Operator(
        K.OTHER, P.OPAQUE, T.ABSORBS_NAN | T.ANY_TYPE | T.CONVERTS, shape=compute.same_shape,
        uses={0: U.CARRIED}, meaning=each.CAST, range=arithmetic.cast,
    ),
    "CausalConvWithState": Operator(K.OTHER, P.INT_TO_FLOAT),
    "Ceil": Operator(
        K.UNARY, P.ROUNDING, T.STEPPED, passes=Special.ANY, meaning=each.primitive("Ceil"), range=curves.CEIL,
    ),
    # With a negative alpha it grows exponentially, and the kernel states no bound.
    "Celu": Operator(
        K.UNARY, P.INT_TO_FLOAT,
        activation=lambda a: ("celu", {"alpha": a["alpha"]}) if a["alpha"] > 0 else None, meaning=each.CELU,
        range=curves.CELU,
    ),
    "CenterCropPad": Operator(K.OTHER, P.DEFAULT, uses={1: U.SIZE}),
    "Clip": Operator(
        K.PARAMETRIC, P.DEFAULT, T.EXACT | T.LIMIT_AT_INF | T.FOLDS,
        activation=lambda _, low, high: ("hardtanh", {"min_val": low, "max_val": high}), depth=2,
        ranks={1: _NUMBER, 2: _NUMBER}, meaning=each.CLIP, range=arithmetic.clip,
    ),
    "Col2Im": Operator(K.OTHER, P.DEFAULT, uses={1: U.SIZE, 2: U.SIZE}),
    "Compress": Operator(K.SELECTION, P.DEFAULT, shape=layout.compress_shape, range=moved.any_element),
    "Concat": Operator(
        K.SELECTION, P.DEFAULT, shape=layout.concat_shape, uses={1: U.CARRIED, 2: U.CARRIED, 3: U.CARRIED},
        meaning=movement.concat, range=moved.concat,
    ),
    "ConcatFromSequence": Operator(K.CONTAINER),
    "Constant": Operator(K.OTHER),
    "ConstantOfShape": Operator(
        K.OTHER, P.ARGUMENTS, shape=layout.constant_of_shape_shape, uses={0: U.SIZE},
        meaning=movement.constant_of_shape, range=moved.constant_of_shape,
    ),
    "Conv": Operator(
        K.HEAVY, P.DEFAULT, T.WINDOWED | T.WEIGHTED | T.FOLDS, shape=compute.conv_shape, ranks={2: _VECTOR},
        meaning=windows.CONV, range=products.conv,
    ),
    "ConvInteger": Operator(K.HEAVY, P.ARGUMENTS, T.WINDOWED, shape=compute.conv_shape),
    "ConvTranspose": Operator(
        K.HEAVY, P.DEFAULT, T.WEIGHTED | T.UPSAMPLES, shape=compute.conv_transpose_shape, ranks={2: _VECTOR},
        meaning=windows.CONV_TRANSPOSE, range=products.conv,
    ),
    "Cos": Operator(K.UNARY, P.INT_TO_FLOAT, T.PERIODIC, meaning=each.named("Cos"), range=curves.COS),
    "Cosh": Operator(K.UNARY, P.INT_TO_FLOAT, meaning=each.named("Cosh"), range=curves.COSH),
    "CumProd": Operator(K.OTHER, P.ACCUMULATING, T.ACCUMULATES, shape=compute.same_shape, uses={1: U.START}),
    "CumSum": Operator(
        K.OTHER, P.ACCUMULATING, T.ACCUMULATES | T.FOLDS, shape=compute.same_shape, uses={1: U.START},
        ranks={1: _NUMBER}, meaning=sums.CUMULATIVE_SUM, range=folded.cumulative_sum,
    ),
    "DFT": Operator(K.OTHER, P.INT_TO_FLOAT, T.COORDINATES, uses={1: U.SIZE}),
    "DeformConv": Operator(K.OTHER, P.INT_TO_FLOAT, T.WEIGHTED, ranks={3: _VECTOR}),
    "DepthToSpace": Operator(
        K.REARRANGEMENT, P.DEFAULT, T.FOLDS | T.UPSAMPLES, shape=layout.depth_to_space_shape,
        meaning=movement.depth_to_space, range=moved.any_element,
    ),
    "DequantizeLinear": Operator(
        K.QUANTIZER, P.ARGUMENTS, shape=compute.same_shape, dtype=TypeAttribute("output_dtype", like=1),
        meaning=each.DEQUANTIZE, range=arithmetic.dequantize,
    ),
    "DequantizePacked": Operator(K.QUANTIZER, P.ARGUMENTS),
    "Det": Operator(K.OTHER, P.INT_TO_FLOAT, T.COORDINATES, shape=compute.det_shape),
    "Div": Operator(
        K.BROADCASTING, P.INT_TO_FLOAT, uses={1: U.POSITIVE}, function=np.divide, meaning=each.DIV,
        range=arithmetic.div,
    ),
    "Dropout": Operator(
        K.OTHER, P.INT_TO_FLOAT, shape=compute.same_shape, meaning=each.DROPOUT, range=moved.dropout,
    ),
    "DynamicQuantizeLinear": Operator(K.QUANTIZER, P.ARGUMENTS, shape=compute.dynamic_quantize_linear_shape),
    "Einsum": Operator(
        K.HEAVY, P.DEFAULT, T.WEIGHTED | T.FOLDS, shape=compute.einsum_shape, range=products.einsum,
    ),
    "Elu": Operator(
        K.UNARY, P.INT_TO_FLOAT, T.LIMIT_AT_INF, activation=lambda a: ("elu", {"alpha": a["alpha"]}),
        meaning=each.ELU, range=curves.elu,
    ),
    "Equal": Operator(
        K.COMPARISON, P.DEFAULT, T.COMMUTATIVE, function=np.equal, meaning=each.EQUAL, range=arithmetic.EQUAL,
    ),
    "Erf": Operator(
        K.UNARY, P.INT_TO_FLOAT, T.LIMIT_AT_INF, passes=Special.NAN, function=np.vectorize(math.erf), depth=2,
        meaning=each.named("Erf"), range=curves.ERF,
    ),
    "Exp": Operator(
        K.UNARY, P.INT_TO_FLOAT, T.LIMIT_AT_INF | T.MASKABLE, function=np.exp, depth=0,
        meaning=each.named("Exp"), range=curves.EXP,
    ),
    "Expand": Operator(
        K.REARRANGEMENT, P.DEFAULT, shape=layout.expand_shape, uses={1: U.SIZE}, ranks={1: _NUMBER},
        meaning=movement.expand, range=moved.expand,
    ),
    "Expm1": Operator(K.UNARY, P.INT_TO_FLOAT, meaning=each.named("Expm1"), range=curves.EXPM1),
    "EyeLike": Operator(
        K.OTHER, P.OPAQUE, T.FIXED_TYPE | T.FOLDS, shape=compute.same_shape,
        dtype=TypeAttribute("dtype", like=0), range=moved.zero_or_one,
    ),
    "Flatten": Operator(
        K.VIEW, P.DEFAULT, shape=layout.flatten_shape, meaning=movement.flatten, range=moved.view,
    ),
    "Floor": Operator(
        K.UNARY, P.ROUNDING, T.STEPPED, passes=Special.ANY, meaning=each.primitive("Floor"),
        range=curves.FLOOR,
    ),
    "GRU": Operator(
        K.HEAVY, P.INT_TO_FLOAT, T.WEIGHTED, shape=compute.recurrent_shape, uses={4: U.LENGTH},
        ranks=_RECURRENT, range=products.recurrent,
    ),
    "Gather": Operator(
        K.SELECTION, P.DEFAULT, T.ABSORBS_NAN, shape=layout.gather_shape, indices={1: 0},
        meaning=movement.gather, range=moved.gather,
    ),
    "GatherElements": Operator(
        K.SELECTION, P.DEFAULT, T.FOLDS, shape=layout.gather_elements_shape, indices={1: 0},
        meaning=movement.gather_elements, range=moved.any_element,
    ),
    "GatherND": Operator(
        K.SELECTION, P.DEFAULT, T.FOLDS, shape=layout.gather_nd_shape, indices={1: 0},
        range=moved.any_element,
    ),
    "GeGLU": Operator(K.OTHER, P.INT_TO_FLOAT),
    "Gelu": Operator(
        K.UNARY, P.INT_TO_FLOAT,
        activation=lambda a: ({"none": "gelu", "tanh": "gelu_tanh"}[a["approximate"]], {}), meaning=each.GELU,
        range=curves.gated,
    ),
    "Gemm": Operator(
        K.HEAVY, P.DEFAULT, T.WEIGHTED | T.FOLDS, shape=compute.gemm_shape,
        ranks={0: (1, 2), 1: (2,), 2: (0, 1, 2)}, meaning=sums.GEMM, range=products.gemm,
    ),
    "GlobalAveragePool": Operator(
        K.POOL, P.INT_TO_FLOAT, T.ADDITIVE | T.FOLDS, shape=compute.global_pool_shape,
        meaning=sums.GLOBAL_AVERAGE_POOL, range=folded.GLOBAL_AVERAGE_POOL,
    ),
    "GlobalLpPool": Operator(
        K.POOL, P.INT_TO_FLOAT, shape=compute.global_pool_shape, meaning=sums.GLOBAL_LP_POOL,
    ),
    "GlobalMaxPool": Operator(
        K.POOL, P.DEFAULT, T.DROPS_NAN, shape=compute.global_pool_shape, meaning=sums.GLOBAL_MAX_POOL,
        range=folded.GLOBAL_MAX_POOL,
    ),
    "Greater": Operator(
        K.COMPARISON, P.DEFAULT, function=np.greater, meaning=each.GREATER, range=arithmetic.GREATER,
    ),
    "GreaterOrEqual": Operator(
        K.COMPARISON, P.DEFAULT, function=np.greater_equal, meaning=each.GREATER_OR_EQUAL,
        range=arithmetic.GREATER_OR_EQUAL,
    ),
    "GridSample": Operator(K.OTHER, P.INT_TO_FLOAT, T.COORDINATES, shape=compute.grid_sample_shape),
    "GroupNormalization": Operator(K.NORMALIZATION, P.NORMALIZING, T.WEIGHTED, range=folded.instance_norm),
    "GroupedMatMul": Operator(K.OTHER, P.DEFAULT, T.WEIGHTED),
    "HammingWindow": Operator(
        K.OTHER, P.ARGUMENTS, T.FIXED_TYPE, dtype=TypeAttribute("output_datatype", default=DType.FLOAT32),
        uses={0: U.SIZE},
    ),
    "HannWindow": Operator(
        K.OTHER, P.ARGUMENTS, T.FIXED_TYPE, dtype=TypeAttribute("output_datatype", default=DType.FLOAT32),
        uses={0: U.SIZE},
    ),
    "HardSigmoid": Operator(
        K.UNARY, P.INT_TO_FLOAT, T.LIMIT_AT_INF,
        activation=lambda a: ("hardsigmoid", {"alpha": a["alpha"], "beta": a["beta"]}), depth=0,
        meaning=each.HARD_SIGMOID, range=curves.HARD_SIGMOID,
    ),
    "HardSwish": Operator(
        K.UNARY, P.INT_TO_FLOAT, activation=lambda _: ("hardswish", {}), meaning=each.HARD_SWISH,
        range=curves.gated,
    ),
    "Hardmax": Operator(
        K.OTHER, P.INT_TO_FLOAT, shape=compute.same_shape, meaning=sums.HARDMAX, range=moved.zero_or_one,
    ),
    "Identity": Operator(
        K.UNARY, P.OPAQUE, T.MOVES, passes=Special.ANY, function=np.positive, meaning=each.IDENTITY,
        range=moved.same,
    ),
    "If": Operator(K.CONTROL, P.ARGUMENTS),
    "ImageDecoder": Operator(K.OTHER, P.ARGUMENTS),
    "InstanceNormalization": Operator(
        K.NORMALIZATION, P.NORMALIZING, T.WEIGHTED | T.FOLDS, ranks={1: _VECTOR, 2: _VECTOR},
        meaning=sums.INSTANCE_NORM, range=folded.instance_norm,
    ),
    "IsInf": Operator(
        K.UNARY, P.DEFAULT, T.ABSORBS_NAN, function=np.isinf, meaning=each.IS_INF, range=arithmetic.is_inf,
    ),
    "IsNaN": Operator(
        K.UNARY, P.DEFAULT, T.ABSORBS_NAN, function=np.isnan, depth=0, meaning=each.primitive("IsNaN"),
        range=arithmetic.is_nan,
    ),
    "LRN": Operator(K.OTHER, P.INT_TO_FLOAT, shape=compute.same_shape, range=folded.local_response),
    "LSTM": Operator(
        K.HEAVY, P.INT_TO_FLOAT, T.WEIGHTED, shape=compute.recurrent_shape, uses={4: U.LENGTH},
        ranks=_RECURRENT, range=products.recurrent,
    ),
    "LayerNormalization": Operator(
        K.NORMALIZATION, P.NORMALIZING, T.WEIGHTED | T.FOLDS, shape=compute.layer_norm_shape,
        meaning=sums.LAYER_NORM, range=folded.layer_norm,
    ),
    "LeakyRelu": Operator(
        K.UNARY, P.INT_TO_FLOAT, activation=lambda a: ("leaky_relu", {"negative_slope": a["alpha"]}),
        meaning=each.LEAKY_RELU, range=curves.LEAKY_RELU,
    ),
    "Less": Operator(
        K.COMPARISON, P.DEFAULT, function=np.less, meaning=each.primitive("Less"), range=arithmetic.LESS,
    ),
    "LessOrEqual": Operator(
        K.COMPARISON, P.DEFAULT, function=np.less_equal, meaning=each.primitive("LessOrEqual"),
        range=arithmetic.LESS_OR_EQUAL,
    ),
    "LinearAttention": Operator(K.OTHER, P.INT_TO_FLOAT),
    "Log": Operator(
        K.UNARY, P.INT_TO_FLOAT, uses={0: U.POSITIVE}, function=np.log, meaning=each.named("Log"),
        range=curves.LOG,
    ),
    "Log1p": Operator(K.UNARY, P.INT_TO_FLOAT, meaning=each.named("Log1p"), range=curves.LOG1P),
    "LogCumSumExp": Operator(K.OTHER, P.INT_TO_FLOAT, T.ACCUMULATES),
    "LogSoftmax": Operator(
        K.NORMALIZATION, P.INT_TO_FLOAT, T.MASKABLE | T.FOLDS, meaning=sums.LOG_SOFTMAX,
        range=folded.log_softmax,
    ),
    "Loop": Operator(K.CONTROL, P.ARGUMENTS, uses={0: U.SIZE}),
    "LpNormalization": Operator(
        K.NORMALIZATION, P.INT_TO_FLOAT, T.FOLDS, meaning=sums.LP_NORM, range=folded.unit_length,
    ),
    "LpPool": Operator(K.POOL, P.INT_TO_FLOAT, T.WINDOWED, shape=compute.pool_shape),
    "MatMul": Operator(
        K.HEAVY, P.DEFAULT, T.WEIGHTED | T.FOLDS, shape=compute.matmul_shape, meaning=sums.MATMUL,
        range=products.matmul,
    ),
    "MatMulInteger": Operator(K.HEAVY, P.ARGUMENTS, shape=compute.matmul_shape),
    "Max": Operator(
        K.BROADCASTING, P.DEFAULT, T.COMMUTATIVE | T.EXACT | T.LIMIT_AT_INF,
        uses={0: U.CARRIED, 1: U.CARRIED}, function=np.maximum, meaning=each.MAX, range=arithmetic.largest,
    ),
    "MaxPool": Operator(
        K.POOL, P.DEFAULT, T.EXACT | T.WINDOWED | T.DROPS_NAN | T.LIMIT_AT_INF | T.FOLDS,
        shape=compute.pool_shape, meaning=windows.MAX_POOL, range=folded.max_pool,
    ),
    "MaxRoiPool": Operator(K.OTHER, P.INT_TO_FLOAT, T.COORDINATES),
    "MaxUnpool": Operator(K.OTHER, P.DEFAULT, uses={2: U.SIZE}),
    "Mean": Operator(K.BROADCASTING, P.INT_TO_FLOAT, T.ADDITIVE, meaning=each.MEAN, range=arithmetic.total),
    "MeanVarianceNormalization": Operator(K.OTHER, P.INT_TO_FLOAT, shape=compute.same_shape),
    "MelWeightMatrix": Operator(
        K.OTHER, P.ARGUMENTS, T.FIXED_TYPE, dtype=TypeAttribute("output_datatype", default=DType.FLOAT32),
        uses={0: U.SIZE, 1: U.SIZE},
    ),
    "Min": Operator(
        K.BROADCASTING, P.DEFAULT, T.COMMUTATIVE | T.EXACT | T.LIMIT_AT_INF,
        uses={0: U.CARRIED, 1: U.CARRIED}, function=np.minimum, meaning=each.MIN, range=arithmetic.smallest,
    ),
    "Mish": Operator(
        K.UNARY, P.INT_TO_FLOAT, activation=lambda _: ("mish", {}), meaning=each.MISH, range=curves.gated,
    ),
    "Mod": Operator(
        K.BROADCASTING, P.DEFAULT, T.COORDINATES, uses={1: U.POSITIVE}, meaning=each.MOD,
        range=arithmetic.mod,
    ),
    "Mul": Operator(
        K.BROADCASTING, P.DEFAULT, T.COMMUTATIVE, function=np.multiply, meaning=each.MUL,
        range=arithmetic.mul,
    ),
    "Multinomial": Operator(
        K.RANDOM, P.INT_TO_FLOAT, shape=compute.multinomial_shape,
        dtype=TypeAttribute("dtype", default=DType.INT32),
    ),
    # No opset has it. In a rule it stands for torch's `nan_to_num`.
    "NanToNum": Operator(
        K.OTHER, shape=compute.same_shape, meaning=each.NAN_TO_NUM, range=arithmetic.nan_to_num,
    ),
    "Neg": Operator(
        K.UNARY, P.DEFAULT, T.ADDITIVE | T.EXACT, function=np.negative, meaning=each.primitive("Neg"),
        range=arithmetic.neg,
    ),
    "NegativeLogLikelihoodLoss": Operator(K.OTHER, P.INT_TO_FLOAT),
    "NonMaxSuppression": Operator(K.OTHER, P.ARGUMENTS, T.STEPPED, shape=layout.non_max_suppression_shape),
    "NonZero": Operator(K.OTHER, P.DEFAULT, shape=layout.non_zero_shape, range=moved.a_size),
    "Not": Operator(
        K.UNARY, P.LOGICAL, function=np.logical_not, meaning=each.primitive("Not"), range=arithmetic.not_,
    ),
    "OneHot": Operator(
        K.OTHER, P.ARGUMENTS, T.COORDINATES | T.FOLDS, shape=layout.one_hot_shape,
        uses={0: U.CLASS, 1: U.SIZE}, range=moved.one_hot,
    ),
    "Optional": Operator(K.CONTAINER),
    "OptionalGetElement": Operator(K.CONTAINER, uses={0: U.CARRIED}),
    "OptionalHasElement": Operator(K.CONTAINER, shape=layout.scalar_shape),
    "Or": Operator(
        K.BROADCASTING, P.LOGICAL, T.COMMUTATIVE, function=np.logical_or, meaning=each.OR,
        range=arithmetic.largest,
    ),
    "PRelu": Operator(
        K.PARAMETRIC, P.DEFAULT, T.WEIGHTED | T.FOLDS, shape=compute.prelu_shape,
        activation=lambda _, slope: ("leaky_relu", {"negative_slope": slope}), meaning=each.PRELU,
        range=arithmetic.prelu,
    ),
    "Pack": Operator(K.OTHER, P.ARGUMENTS),
    "Pad": Operator(
        K.SELECTION, P.FIRST, T.FOLDS, shape=layout.pad_shape, uses={1: U.SIZE}, meaning=movement.pad,
        range=moved.pad,
    ),
    "Pow": Operator(
        K.BROADCASTING, P.DEFAULT, T.PROMOTES_ALL, function=np.power, meaning=each.POW,
        range=arithmetic.power,
    ),
    "QLinearConv": Operator(
        K.HEAVY, P.ARGUMENTS, T.WINDOWED, shape=compute.qlinear_conv_shape, ranks={8: _VECTOR},
    ),
    "QLinearMatMul": Operator(K.HEAVY, P.ARGUMENTS, shape=compute.qlinear_matmul_shape),
    "QuantizeLinear": Operator(
        K.QUANTIZER, P.ARGUMENTS, shape=compute.same_shape,
        dtype=TypeAttribute("output_dtype", like=2, default=DType.UINT8), uses={1: U.POSITIVE},
        meaning=each.QUANTIZE, range=arithmetic.quantize,
    ),
    "RMSNormalization": Operator(
        K.NORMALIZATION, P.INT_TO_FLOAT, T.WEIGHTED | T.PROMOTES_ALL, meaning=sums.RMS_NORM,
        range=folded.layer_norm,
    ),
    "RNN": Operator(
        K.HEAVY, P.INT_TO_FLOAT, T.WEIGHTED, shape=compute.recurrent_shape, uses={4: U.LENGTH},
        ranks=_RECURRENT, range=products.recurrent,
    ),
    "RandomNormal": Operator(
        K.RANDOM, shape=layout.stated_shape, dtype=TypeAttribute("dtype", default=DType.FLOAT32),
    ),
    "RandomNormalLike": Operator(K.RANDOM, shape=compute.same_shape, dtype=TypeAttribute("dtype", like=0)),
    "RandomUniform": Operator(
        K.RANDOM, shape=layout.stated_shape, dtype=TypeAttribute("dtype", default=DType.FLOAT32),
        range=moved.uniform,
    ),
    "RandomUniformLike": Operator(
        K.RANDOM, shape=compute.same_shape, dtype=TypeAttribute("dtype", like=0), range=moved.uniform,
    ),
    "Range": Operator(
        K.OTHER, P.DEFAULT, T.COORDINATES | T.FOLDS | T.COUNTS, shape=layout.range_shape,
        uses={1: U.SIZE, 2: U.SIZE}, ranks=dict.fromkeys((0, 1, 2), _NUMBER), range=moved.counting,
    ),
    "Reciprocal": Operator(
        K.UNARY, P.INT_TO_FLOAT, uses={0: U.POSITIVE}, function=np.reciprocal, meaning=each.RECIPROCAL,
        range=arithmetic.reciprocal,
    ),
    "ReduceL1": Operator(
        K.REDUCTION, P.ACCUMULATING, T.ACCUMULATES, meaning=sums.REDUCE_L1, range=folded.REDUCE_L1,
    ),
    "ReduceL2": Operator(K.REDUCTION, P.INT_TO_FLOAT, meaning=sums.REDUCE_L2, range=folded.REDUCE_L2),
    "ReduceLogSum": Operator(
        K.REDUCTION, P.INT_TO_FLOAT, meaning=sums.REDUCE_LOG_SUM, range=folded.REDUCE_LOG_SUM,
    ),
    "ReduceLogSumExp": Operator(
        K.REDUCTION, P.INT_TO_FLOAT, T.LIMIT_AT_INF | T.MASKABLE, meaning=sums.REDUCE_LOG_SUM_EXP,
        range=folded.REDUCE_LOG_SUM_EXP,
    ),
    "ReduceMax": Operator(
        K.REDUCTION, P.DEFAULT, T.EXACT | T.DROPS_NAN | T.LIMIT_AT_INF | T.MASKABLE,
        uses={0: U.CARRIED, 1: U.START}, meaning=sums.REDUCE_MAX, range=folded.REDUCE_MAX,
    ),
    "ReduceMean": Operator(
        K.REDUCTION, P.INT_TO_FLOAT, T.ADDITIVE, uses={1: U.START}, meaning=sums.REDUCE_MEAN,
        range=folded.REDUCE_MEAN,
    ),
    "ReduceMin": Operator(
        K.REDUCTION, P.DEFAULT, T.EXACT | T.DROPS_NAN | T.LIMIT_AT_INF, uses={0: U.CARRIED},
        meaning=sums.REDUCE_MIN, range=folded.REDUCE_MIN,
    ),
    "ReduceProd": Operator(
        K.REDUCTION, P.ACCUMULATING, T.ACCUMULATES, meaning=sums.REDUCE_PROD, range=folded.REDUCE_PROD,
    ),
    "ReduceSum": Operator(
        K.REDUCTION, P.ACCUMULATING, T.ADDITIVE | T.ACCUMULATES, uses={1: U.START}, meaning=sums.REDUCE_SUM,
        range=folded.REDUCE_SUM,
    ),
    "ReduceSumSquare": Operator(
        K.REDUCTION, P.ACCUMULATING, T.ACCUMULATES, meaning=sums.REDUCE_SUM_SQUARE,
        range=folded.REDUCE_SUM_SQUARE,
    ),
    "RegexFullMatch": Operator(K.OTHER, P.ARGUMENTS),
    "Relu": Operator(
        K.UNARY, P.DEFAULT, T.EXACT | T.LIMIT_AT_INF | T.RECTIFIES, passes=Special.NAN | Special.POSINF,
        activation=lambda _: ("relu", {}), depth=1, meaning=each.RELU, range=arithmetic.relu,
    ),
    "Reshape": Operator(
        K.VIEW, P.DEFAULT, shape=layout.reshape_shape, uses={1: U.SHAPE}, ranks={1: _VECTOR},
        meaning=movement.reshape, range=moved.view,
    ),
    "Resize": Operator(
        K.OTHER, P.DEFAULT, T.FOLDS | T.UPSAMPLES, shape=layout.resize_shape, uses={2: U.SIZE, 3: U.SIZE},
        range=moved.resize,
    ),
    "ReverseSequence": Operator(
        K.SELECTION, P.DEFAULT, shape=compute.same_shape, uses={1: U.LENGTH},
        meaning=movement.reverse_sequence, range=moved.any_element,
    ),
    "RoiAlign": Operator(K.OTHER, P.INT_TO_FLOAT, T.COORDINATES, shape=compute.roi_align_shape),
    "RotaryEmbedding": Operator(
        K.OTHER, P.INT_TO_FLOAT, shape=compute.same_shape, indices={3: 1}, range=products.rotary,
        meaning=attention.ROTARY_EMBEDDING,
    ),
    "Round": Operator(
        K.UNARY, P.ROUNDING, T.STEPPED, passes=Special.ANY, meaning=each.primitive("Round"),
        range=curves.ROUND,
    ),
    "STFT": Operator(
        K.OTHER, P.INT_TO_FLOAT, T.WINDOWED | T.COORDINATES, shape=compute.stft_shape,
        uses={1: U.SIZE, 3: U.SIZE},
    ),
    "Scan": Operator(K.CONTROL),
    "Scatter": Operator(K.OTHER, P.DEFAULT, shape=compute.same_shape, indices={1: 0}, range=moved.scatter),
    "ScatterElements": Operator(
        K.SELECTION, P.DEFAULT, T.FOLDS, shape=compute.same_shape, indices={1: 0}, range=moved.scatter,
    ),
    "ScatterND": Operator(
        K.SELECTION, P.DEFAULT, T.ABSORBS_NAN | T.FOLDS, shape=compute.same_shape, indices={1: 0},
        meaning=movement.scatter_nd, range=moved.scatter,
    ),
    "Selu": Operator(
        K.UNARY, P.INT_TO_FLOAT, activation=lambda a: ("selu", {"alpha": a["alpha"], "scale": a["gamma"]}),
        meaning=each.SELU, range=curves.SELU,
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
        meaning=movement.shape, range=moved.a_size,
    ),
    "Shrink": Operator(
        K.UNARY, P.INT_TO_FLOAT,
        activation=lambda a: ("softshrink", {"lambd": a["lambd"]}) if a["bias"] == a["lambd"] else None,
        meaning=each.SHRINK, range=curves.stays_or_vanishes,
    ),
    "Sigmoid": Operator(
        K.UNARY, P.INT_TO_FLOAT, T.LIMIT_AT_INF, passes=Special.NAN, activation=lambda _: ("sigmoid", {}),
        depth=0, meaning=each.SIGMOID, range=curves.SIGMOID,
    ),
    "Sign": Operator(K.UNARY, P.DEFAULT, T.EXACT | T.STEPPED, meaning=each.SIGN, range=curves.SIGN),
    "Sin": Operator(K.UNARY, P.INT_TO_FLOAT, T.PERIODIC, meaning=each.named("Sin"), range=curves.SIN),
    "Sinh": Operator(K.UNARY, P.INT_TO_FLOAT, meaning=each.named("Sinh"), range=curves.SINH),
    "Size": Operator(
        K.OTHER, P.OPAQUE, T.ABSORBS_NAN | T.ANY_TYPE | T.READS_SHAPE, shape=layout.scalar_shape,
        meaning=movement.size, range=moved.a_size,
    ),
    "Slice": Operator(
        K.SELECTION, P.DEFAULT, T.ABSORBS_NAN, shape=layout.slice_shape, uses={1: U.START, 2: U.LENGTH},
        ranks=dict.fromkeys((1, 2, 3, 4), _VECTOR), meaning=movement.slice_, range=moved.slice_,
    ),
    "Softmax": Operator(
        K.NORMALIZATION, P.INT_TO_FLOAT, T.LIMIT_AT_INF | T.MASKABLE | T.FOLDS, meaning=sums.SOFTMAX,
        range=folded.softmax,
    ),
    "SoftmaxCrossEntropyLoss": Operator(K.OTHER, P.INT_TO_FLOAT),
    "Softplus": Operator(
        K.UNARY, P.INT_TO_FLOAT, T.LIMIT_AT_INF, activation=lambda _: ("softplus", {"threshold": np.inf}),
        depth=0, meaning=each.SOFTPLUS, range=curves.softplus,
    ),
    "Softsign": Operator(K.UNARY, P.INT_TO_FLOAT, meaning=each.SOFTSIGN, range=curves.softsign),
    "SpaceToDepth": Operator(
        K.REARRANGEMENT, P.DEFAULT, T.FOLDS, shape=layout.space_to_depth_shape,
        meaning=movement.space_to_depth, range=moved.any_element,
    ),
    "Split": Operator(
        K.SELECTION, P.DEFAULT, T.ABSORBS_NAN, shape=layout.split_shape, meaning=movement.split,
        range=moved.any_element,
    ),
    "SplitToSequence": Operator(K.CONTAINER, P.DEFAULT),
    "Sqrt": Operator(
        K.UNARY, P.INT_TO_FLOAT, uses={0: U.POSITIVE}, function=np.sqrt, meaning=each.primitive("Sqrt"),
        range=curves.SQRT,
    ),
    "Squeeze": Operator(
        K.VIEW, P.DEFAULT, shape=layout.squeeze_shape, uses={1: U.START}, meaning=movement.squeeze,
        range=moved.view,
    ),
    "StringConcat": Operator(K.BROADCASTING, P.ARGUMENTS),
    "StringNormalizer": Operator(K.OTHER, P.ARGUMENTS),
    "StringSplit": Operator(K.OTHER, P.ARGUMENTS),
    "Sub": Operator(
        K.BROADCASTING, P.DEFAULT, T.ADDITIVE, function=np.subtract, meaning=each.SUB, range=arithmetic.sub,
    ),
    "Sum": Operator(K.BROADCASTING, P.DEFAULT, T.ADDITIVE, meaning=each.SUM, range=arithmetic.total),
    "SwiGLU": Operator(K.OTHER, P.INT_TO_FLOAT),
    "Swish": Operator(
        K.UNARY, P.INT_TO_FLOAT, activation=lambda a: ("silu", {}) if a["alpha"] == 1 else None,
        meaning=each.SWISH, range=curves.gated,
    ),
    "Tan": Operator(K.UNARY, P.INT_TO_FLOAT, T.PERIODIC, meaning=each.named("Tan"), range=curves.tan),
    "Tanh": Operator(
        K.UNARY, P.INT_TO_FLOAT, T.LIMIT_AT_INF, passes=Special.NAN, activation=lambda _: ("tanh", {}),
        depth=6, meaning=each.named("Tanh"), range=curves.TANH,
    ),
    "TensorScatter": Operator(K.SELECTION, P.DEFAULT, shape=compute.same_shape),
    "TfIdfVectorizer": Operator(K.OTHER, P.ARGUMENTS),
    "ThresholdedRelu": Operator(
        K.UNARY, P.INT_TO_FLOAT, T.ABSORBS_NAN, meaning=each.THRESHOLDED_RELU, range=curves.stays_or_vanishes,
    ),
    "Tile": Operator(
        K.REARRANGEMENT, P.DEFAULT, shape=layout.tile_shape, uses={1: U.SIZE}, ranks={1: _VECTOR},
        meaning=movement.tile, range=moved.any_element,
    ),
    "TopK": Operator(
        K.OTHER, P.DEFAULT, T.STEPPED | T.LIMIT_AT_INF | T.MASKABLE | T.FOLDS, shape=layout.top_k_shape,
        uses={1: U.SIZE}, ranks={1: _VECTOR}, range=moved.top_k,
    ),
    "Transpose": Operator(
        K.REARRANGEMENT, P.DEFAULT, shape=layout.transpose_shape, meaning=movement.transpose,
        range=moved.transpose,
    ),
    "Trilu": Operator(
        K.SELECTION, P.DEFAULT, T.ABSORBS_NAN | T.FOLDS, shape=compute.same_shape, meaning=movement.trilu,
        range=moved.trilu,
    ),
    "Unique": Operator(K.OTHER, P.DEFAULT),
    "Unpack": Operator(K.OTHER, P.ARGUMENTS),
    "Unsqueeze": Operator(
        K.VIEW, P.DEFAULT, shape=layout.unsqueeze_shape, uses={1: U.START}, meaning=movement.unsqueeze,
        range=moved.view,
    ),
    "Upsample": Operator(
        K.OTHER, P.DEFAULT, T.UPSAMPLES, shape=layout.resize_shape, uses={1: U.SIZE}, range=moved.resize,
    ),
    "Where": Operator(
        K.BROADCASTING, P.DEFAULT, T.MOVES | T.ABSORBS_NAN, uses={0: U.CONDITION, 1: U.CARRIED, 2: U.CARRIED},
        function=np.where, meaning=each.WHERE, range=arithmetic.where,
    ),
    "Xor": Operator(K.BROADCASTING, P.LOGICAL, T.COMMUTATIVE, meaning=each.XOR, range=moved.zero_or_one),
    "com.microsoft.Attention": Operator(K.HEAVY, traits=T.LIMIT_AT_INF),
    "com.microsoft.DynamicQuantizeLSTM": Operator(K.OTHER, shape=compute.recurrent_shape),
    "com.microsoft.EmbedLayerNormalization": Operator(
        K.OTHER, indices={0: 2, 1: 4}, ranks={2: (2,), 3: (2,), 4: (2,), 5: _VECTOR, 6: _VECTOR},
    ),
    "com.microsoft.GatherBlockQuantized": Operator(K.OTHER, indices={1: 0}),
    "com.microsoft.MultiHeadAttention": Operator(
        K.HEAVY, traits=T.LIMIT_AT_INF, shape=compute.multi_head_attention_shape,
    ),
    "com.microsoft.Gelu": Operator(K.OTHER, activation=lambda _: ("gelu", {}), meaning=each.ERF_GELU),
    "com.microsoft.FastGelu": Operator(K.OTHER, activation=lambda _: ("gelu_tanh", {}), ranks={1: _VECTOR}),
    "com.microsoft.FusedConv": Operator(K.OTHER, ranks={2: _VECTOR}),
    "com.microsoft.BiasGelu": Operator(K.OTHER, ranks={1: _VECTOR}, meaning=each.BIAS_GELU),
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
