"""Operators that behave alike. Rules name a group as `for Op in Unary`."""


def _group(names: str) -> frozenset[str]:
    return frozenset(names.split())


#: One input, and each element of the result depends on that element alone.
UNARY = _group("""
    Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast Ceil Celu Cos Cosh Elu Erf Exp Expm1 Floor Gelu
    HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Log Log1p Mish Neg Not Reciprocal Relu Round Selu
    Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu
""")
COMPARISONS = _group("Equal Greater GreaterOrEqual Less LessOrEqual")
#: Elementwise, over operands that are all broadcast together.
BROADCASTING = COMPARISONS | _group("""
    Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Max Mean Min Mod Mul Or Pow StringConcat Sub Sum
    Where Xor
""")
#: With two operands, these give the same value either way round.
COMMUTATIVE = _group("Add And BitwiseAnd BitwiseOr BitwiseXor Equal Max Min Mul Or Xor")
REDUCTIONS = _group("""
    ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
    ReduceSumSquare
""")
#: They change the shape and keep the elements in order.
VIEWS = _group("Flatten Reshape Squeeze Unsqueeze")
#: Far dearer than a pass over their input, so a rewrite never computes one of them twice.
HEAVY = _group("""
    Attention Conv ConvInteger ConvTranspose Einsum Gemm GRU LSTM MatMul MatMulInteger QLinearConv
    QLinearMatMul RNN
""")

NAMED = {"Unary": UNARY, "Comparisons": COMPARISONS, "Reductions": REDUCTIONS, "Views": VIEWS}
#: Before 1.32, onnxruntime gets these wrong on int64 numbers of over 31 bits.
INT64_ORDERING = frozenset({"Clip", "Max", "Min", "ReduceMax", "ReduceMin", "Relu", "Sign"})
