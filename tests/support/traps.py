"""Tiny valid models, each of a kind that has made some optimizer compute the wrong thing.

Most end in a Neg, because a node that writes a graph output is often spared. An output called `keep` only
keeps an input in use.
"""

# ruff: noqa: C408

import zlib

import numpy as np
import onnx
from models import f32, i64, parse
from onnx import helper

NAN, INF = float("nan"), float("inf")
END = np.iinfo(np.int64).max
CASES = {}
_rng = np.random.default_rng(0)


def trap(fn):
    """Register a function that returns (model, input set, input set, ...)."""
    CASES[fn.__name__] = fn
    return fn


def rand(*shape):
    return _rng.standard_normal(shape).astype(np.float32)


def batchnorm(channels, suffix=""):
    """Initializers scale, bias, mean and var for a BatchNormalization."""
    values = dict(
        scale=rand(channels), bias=rand(channels), mean=rand(channels), var=abs(rand(channels)) + 0.5
    )
    return {k + suffix: v for k, v in values.items()}


def both_branches(**feed):
    return [dict(feed, c=np.array(c)) for c in (True, False)]


# ---- Arithmetic ----


@trap
def mul_zero_sub_self():
    """x*0, x-x and x/x stay NaN where x is NaN or infinite."""
    return parse(
        """(float[5] x) => (float[5] a, float[5] b, float[5] c) {
        p = Mul(x, zero)  q = Sub(x, x)  r = Div(x, x)
        a = Neg(p)  b = Neg(q)  c = Neg(r) }""",
        zero=f32(0),
    ), dict(x=f32([NAN, INF, -INF, 0, 2]))


@trap
def neutral_operand_broadcasts():
    """Adding zeros or multiplying by ones still broadcasts, at run time too."""
    m = parse(
        """(float[N] x) => (float[?] a, float[1,?] b, float[2,?] c) {
        p = Add(x, zeros)  q = Mul(x, one)  r = Div(x, ones)
        a = Neg(p)  b = Neg(q)  c = Neg(r) }""",
        zeros=f32([0, 0, 0]),
        one=f32([[1]]),
        ones=f32([[1], [1]]),
    )
    return m, dict(x=rand(1)), dict(x=rand(3))


@trap
def add_zero_signed():
    """-0.0 + 0.0 is +0.0, which a later reciprocal shows."""
    return parse("(float[2] x) => (float[2] y) { t = Add(x, zero)  y = Reciprocal(t) }", zero=f32(0)), dict(
        x=f32([-0.0, 2])
    )


@trap
def add_tiny_epsilon():
    """An epsilon of 1e-10 is not zero: it keeps Log and Div finite."""
    return parse(
        """(float[3] x) => (float[3] a, float[3] b) {
        t = Add(x, eps)  a = Log(t)  b = Div(x, t) }""",
        eps=f32(1e-10),
    ), dict(x=f32([0, 1, 2]))


@trap
def cast_chain_lossy():
    """A trip through int, bool, float16 or uint8 loses what it loses."""
    m = parse("""(float[5] x, int32[3] n) => (float[5] a, float[5] b, float[5] c, bool[5] d, int32[3] e) {
        i = Cast<to=6>(x)   a = Cast<to=1>(i)
        t = Cast<to=9>(x)   b = Cast<to=1>(t)
        h = Cast<to=10>(x)  c = Cast<to=1>(h)
        j = Cast<to=7>(x)   d = Cast<to=9>(j)
        u = Cast<to=2>(n)   e = Cast<to=6>(u) }""")
    return m, dict(x=f32([0.4, -1.7, 1e5, 2049, 0]), n=np.array([-1, 256, 7], np.int32))


@trap
def add_zero_changes_type():
    """Dropping +0 or *1 must not drop the type change before it."""
    m = parse(
        """(int32[3] n) => (float[3] a, double[3] b) {
        f = CastLike(n, zero)  a = Add(f, zero)
        d = CastLike(n, one)   b = Mul(d, one) }""",
        zero=f32(0),
        one=np.array(1.0),
    )
    return m, dict(n=np.array([1, -2, 2**24 + 1], np.int32))


@trap
def not_less_nan():
    """Not(Less) is true on NaN, unlike GreaterOrEqual, and x == x is false."""
    m = parse("""(float[3] x, float[3] z) => (bool[3] a, bool[3] b) {
        t = Less(x, z)  a = Not(t)  e = Equal(x, x)  b = Not(e) }""")
    return m, dict(x=f32([NAN, 1, 2]), z=f32([0, NAN, 3]))


@trap
def integer_div_rounding():
    """Integer Div truncates toward zero and is exact past 2**53, folded or not."""
    m = parse(
        """(int64[3] x) => (int64[3] a, int64[3] b, int64[3] c) {
        q = Div(num, den)  a = Add(x, q)
        r = Mod(num, den)  b = Add(x, r)
        h = Div(x, den)    c = Mul(h, den) }""",
        num=i64([-7, 7, 2**60 + 3]),
        den=i64([2, -2, 3]),
    )
    return m, dict(x=i64([-7, 7, 5]))


@trap
def clip_disjoint_ranges():
    """Clip to [0,1] and then to [2,3] gives 2; a Clip with min above max gives max."""
    m = parse(
        """(float[4] x, float[4] z) => (float[4] a, float[4] b) {
        t = Clip(x, k0, k1)  a = Clip(t, k2, k3)
        u = Clip(z, k3, k1)  b = Relu(u) }""",
        k0=f32(0),
        k1=f32(1),
        k2=f32(2),
        k3=f32(3),
    )
    return m, dict(x=f32([-5, 0.5, 2.5, 9]), z=f32([-5, 0.5, 2.5, 9]))


@trap
def argmax_after_saturation():
    """Exp and Softmax saturate into ties, so ArgMax cannot skip them."""
    m = parse("""(float[1,3] x) => (int64[1,1] a, int64[1,3] b) {
        e = Exp(x)  a = ArgMax<axis=1>(e)
        s = Softmax<axis=1>(x)  b = ArgMax<axis=0>(s) }""")
    return m, dict(x=f32([[100, 300, 200]]))


@trap
def softmax_axis_opset11():
    """Before opset 13 Softmax spans every axis from `axis` on, folded or not."""
    m = parse(
        """(float[2,3,4] x) => (float[2,3,4] a, float[2,3,4] b) {
        p = Softmax<axis=1>(k)  a = Add(x, p)
        t = Transpose<perm=[0,2,1]>(x)  s = Softmax<axis=2>(t)  b = Transpose<perm=[0,2,1]>(s) }""",
        opset=11,
        ir=6,
        k=rand(2, 3, 4),
    )
    return m, dict(x=rand(2, 3, 4))


# ---- Pad, Conv and Gemm fusions ----


@trap
def pad_maxpool_negative():
    """Zero padding wins a MaxPool over negative values; the pool's own padding does not."""
    m = parse(
        """(float[1,1,4,4] x) => (float[1,1,3,3] y) {
        p = Pad(x, pads)  y = MaxPool<kernel_shape=[2,2], strides=[2,2]>(p) }""",
        pads=i64([0, 0, 1, 1] * 2),
    )
    return m, dict(x=-abs(rand(1, 1, 4, 4)) - 1)


@trap
def pad_conv_nonzero():
    """Padding with a nonzero value, by reflection or by a negative amount is not Conv padding."""
    m = parse(
        """(float[1,1,5,5] x) => (float[1,1,5,5] a, float[1,1,5,5] b, float[1,1,1,1] c) {
        p = Pad(x, pads, fill)  a = Conv(p, w)
        q = Pad<mode="reflect">(x, pads)  b = Conv(q, w)
        r = Pad(x, crop)  c = Conv(r, w) }""",
        pads=i64([0, 0, 1, 1] * 2),
        crop=i64([0, 0, -1, -1] * 2),
        fill=f32(2),
        w=rand(1, 1, 3, 3),
    )
    return m, dict(x=rand(1, 1, 5, 5))


@trap
def pad_conv_auto_pad():
    """A Conv with auto_pad cannot also take explicit pads."""
    m = parse(
        """(float[1,1,4,4] x) => (float[1,1,6,6] y) {
        p = Pad(x, pads)  y = Conv<auto_pad="SAME_UPPER">(p, w) }""",
        pads=i64([0, 0, 1, 1] * 2),
        w=rand(1, 1, 3, 3),
    )
    return m, dict(x=rand(1, 1, 4, 4))


@trap
def conv_bn_shared_weights():
    """Two Convs sharing weights each get their own BatchNormalization."""
    m = parse(
        """(float[1,2,3,3] x, float[1,2,3,3] z) => (float[1,2,3,3] a, float[1,2,3,3] b) {
        p = Conv(x, w, wb)  a = BatchNormalization(p, scale, bias, mean, var)
        q = Conv(z, w, wb)  b = BatchNormalization<epsilon=0.1>(q, scale2, bias2, mean2, var2) }""",
        w=rand(2, 2, 1, 1),
        wb=rand(2),
        **batchnorm(2),
        **batchnorm(2, "2"),
    )
    return m, dict(x=rand(1, 2, 3, 3), z=rand(1, 2, 3, 3))


@trap
def conv_bn_middle_is_output():
    """A Conv result that is also a graph output keeps its value from before the BatchNormalization."""
    m = parse(
        """(float[1,2,3,3] x) => (float[1,2,3,3] y, float[1,2,3,3] t) {
        t = Conv(x, w)  y = BatchNormalization(t, scale, bias, mean, var) }""",
        w=rand(2, 2, 1, 1),
        **batchnorm(2),
    )
    return m, dict(x=rand(1, 2, 3, 3))


@trap
def gemm_rank3_input():
    """MatMul+Add on a rank-3 input with dynamic dims keeps its shape."""
    m = parse(
        "(float[B,T,4] x) => (float[B,T,3] y) { t = MatMul(x, w)  y = Add(t, b) }", w=rand(4, 3), b=rand(3)
    )
    return m, dict(x=rand(2, 5, 4)), dict(x=rand(1, 1, 4))


@trap
def gemm_bias_widens():
    """A bias bigger than the product broadcasts the result, which Gemm cannot do."""
    m = parse(
        """(float[1,4] x) => (float[5,3] a, float[2,1,3] b) {
        p = MatMul(x, w)  a = Add(p, rows)  q = MatMul(x, v)  b = Add(q, deep) }""",
        w=rand(4, 3),
        v=rand(4, 3),
        rows=rand(5, 3),
        deep=rand(2, 1, 3),
    )
    return m, dict(x=rand(1, 4))


@trap
def gemm_integer():
    """An integer MatMul+Add must still load: onnxruntime has no integer Gemm."""
    m = parse(
        "(int64[2,2] x) => (int64[2,2] y) { t = MatMul(x, w)  y = Add(t, b) }",
        w=i64([[1, 2], [3, 4]]),
        b=i64([5, 6]),
    )
    return m, dict(x=i64([[1, -1], [2, 7]]))


# ---- Shapes and data movement ----


@trap
def reshape_allowzero():
    """With allowzero=1 a 0 is a real empty dim, also after merging Reshapes."""
    m = parse(
        """(float[0,4] x) => (float[?,?] y) {
        t = Reshape<allowzero=1>(x, s1)  u = Reshape<allowzero=1>(t, s2)  y = Neg(u) }""",
        s1=i64([2, 0, 2]),
        s2=i64([5, 0]),
    )
    return m, dict(x=rand(0, 4))


@trap
def reshape_dynamic_target():
    """A Reshape target read from Shape stays right for any batch, an empty one too."""
    m = parse(
        """(float[N,T,6] x) => (float[N,T,2,3] y) {
        lead = Shape<end=2>(x)  s = Concat<axis=0>(lead, tail)
        t = Reshape<allowzero=1>(x, s)  y = Neg(t) }""",
        tail=i64([2, 3]),
    )
    return m, dict(x=rand(2, 3, 6)), dict(x=rand(1, 5, 6)), dict(x=rand(0, 2, 6))


@trap
def shape_start_end():
    """Shape's start and end, and a reversing Slice of it, pick the right dims."""
    m = parse(
        """(float[N,3,4,5] x) => (int64 a, int64[2] b, int64[3] c, float[N,3,4,5] keep) {
        keep = Neg(x)  s = Shape<start=1, end=-1>(x)  g = Gather(s, last)  a = Neg(g)
        t = Shape<start=-2>(x)  b = Neg(t)
        u = Shape(x)  v = Slice(u, back, zero, zero, back)  c = Neg(v) }""",
        last=i64(-1),
        back=i64([-1]),
        zero=i64([0]),
    )
    return m, dict(x=rand(1, 3, 4, 5)), dict(x=rand(2, 3, 4, 5))


@trap
def slice_negative_steps():
    """A full reversal keeps the shape but is no identity, and it composes with a second Slice."""
    m = parse(
        """(float[6] x) => (float[6] a, float[2] b) {
        r = Slice(x, back, first, zero, back)  a = Neg(r)
        s = Slice(x, four, zero, zero, back)  t = Slice(s, zero, end, zero, two)  b = Neg(t) }""",
        back=i64([-1]),
        first=i64([-END]),
        zero=i64([0]),
        four=i64([4]),
        two=i64([2]),
        end=i64([END]),
    )
    return m, dict(x=rand(6))


@trap
def transpose_chain():
    """Transposes compose in order, and a missing perm reverses the axes."""
    m = parse("""(float[2,2,2] x) => (float[2,2,2] a, float[2,2,2] b) {
        p = Transpose<perm=[1,0,2]>(x)  q = Transpose<perm=[0,2,1]>(p)  a = Neg(q)
        r = Transpose(x)  s = Transpose<perm=[1,2,0]>(r)  b = Neg(s) }""")
    return m, dict(x=rand(2, 2, 2))


@trap
def reduce_chain_axes():
    """After a reduction that drops an axis, the next one counts the axes that are left."""
    m = parse(
        """(float[2,3,4] x) => (float[3] a, float[2,3,1] b) {
        p = ReduceSum<keepdims=0>(x, zero)  a = ReduceSum<keepdims=0>(p, one)
        q = ReduceSum<keepdims=0>(x, two)  b = Unsqueeze(q, two) }""",
        zero=i64([0]),
        one=i64([1]),
        two=i64([2]),
    )
    return m, dict(x=rand(2, 3, 4))


@trap
def expand_broadcasts():
    """Expand may add a leading 1, or grow a dynamic dim that happens to be 1."""
    m = parse(
        """(float[3] x, float[N,3] z) => (float[1,3] a, float[4,3] b) {
        p = Expand(x, s1)  a = Neg(p)  q = Expand(z, s2)  b = Neg(q) }""",
        s1=i64([1, 1]),
        s2=i64([4, 3]),
    )
    return m, dict(x=rand(3), z=rand(1, 3)), dict(x=rand(3), z=rand(4, 3))


@trap
def anonymous_dims_differ():
    """Two unnamed dims are not known to be equal."""
    m = parse("""(float[?,?] x, float[?,?] z) => (float[?,?] y) {
        s = Shape(z)  t = Reshape(x, s)  y = Neg(t) }""")
    return m, dict(x=rand(2, 3), z=rand(3, 2)), dict(x=rand(1, 4), z=rand(2, 2))


@trap
def stale_value_info():
    """A value_info left from a batch-1 export must not freeze a dynamic batch."""
    m = parse("""(float[N,4] x) => (int64[2] y, float[N,4] keep) <float[1,4] t> {
        keep = Neg(x)  t = Relu(x)  s = Shape(t)  y = Neg(s) }""")
    return m, dict(x=rand(1, 4)), dict(x=rand(3, 4))


# ---- Merging and folding ----


@trap
def cse_tensor_attribute():
    """Nodes that differ only in a tensor attribute are different nodes."""
    m = parse("""(float[N] x) => (float[N] y, int32[N] z) {
        s = Shape(x)
        a = ConstantOfShape<value=float[1] {1}>(s)  b = ConstantOfShape<value=float[1] {2}>(s)
        c = ConstantOfShape<value=int32[1] {1065353216}>(s)
        y = Sub(a, b)  z = Neg(c) }""")
    return m, dict(x=rand(2)), dict(x=rand(5))


@trap
def cse_graph_attribute():
    """Ifs with one condition and different branches are different nodes."""
    m = parse("""(bool c, float[2] x) => (float[2] y) {
        a = If(c) <then_branch = t1 () => (float[2] o) { o = Sin(x) }, else_branch = e1 () => (float[2] o) { o = Cos(x) }>
        b = If(c) <then_branch = t1 () => (float[2] o) { o = Exp(x) }, else_branch = e1 () => (float[2] o) { o = Neg(x) }>
        y = Sub(a, b) }""")
    return m, *both_branches(x=rand(2))


@trap
def cse_signed_zero():
    """Constants 0.0 and -0.0 compare equal but divide differently."""
    m = parse(
        """(float[2] x) => (float[2] a, float[2] b) {
        p = Div(x, pos)  q = Div(x, neg)  a = Neg(p)  b = Neg(q) }""",
        pos=f32([0.0]),
        neg=f32([-0.0]),
    )
    return m, dict(x=f32([1, -2]))


@trap
def huge_constant_of_shape():
    """A 4 MB ConstantOfShape is not written into the file."""
    m = parse(
        """(float[1024] x) => (float[1,1] y) {
        k = ConstantOfShape<value=float[1] {2}>(s)  t = Mul(k, x)  y = ReduceMax(t) }""",
        s=i64([1024, 1024]),
    )
    return m, dict(x=rand(1024))


@trap
def huge_expand_tile():
    """A 4 MB Expand, Tile or outer product of small constants is not written into the file."""
    m = parse(
        """(int64[2] i) => (float[2,1024] y) {
        e = Expand(row, s)  t = Tile(col, reps)  o = Mul(row, col)
        a = Gather(e, i)  b = Gather(t, i)  c = Gather(o, i)  y = Sum(a, b, c) }""",
        row=rand(1, 1024),
        col=rand(1024, 1),
        s=i64([1024, 1024]),
        reps=i64([1, 1024]),
    )
    return m, dict(i=i64([3, 1000]))


@trap
def qdq_weights_stay_small():
    """int8 weights stay int8, and a Quantize/Dequantize pair still rounds."""
    m = parse(
        """(float[1,768] x) => (float[1,512] y) {
        q = QuantizeLinear(x, step, zp)  d = DequantizeLinear(q, step, zp)
        w = DequantizeLinear(wq, step, zp)  y = MatMul(d, w) }""",
        step=f32(0.25),
        zp=np.array(0, np.int8),
        wq=_rng.integers(-9, 9, (768, 512), np.int8),
    )
    return m, dict(x=rand(1, 768))


@trap
def half_precision_constants():
    """Folded float16 and bfloat16 values keep their type, rounding and overflow."""
    m = parse(
        """(float[3] x, float16[3] z) => (float[3] a, float16[3] b) {
        bf = Cast<to=16>(k)  xb = Cast<to=16>(x)  cat = Concat<axis=0>(bf, xb)
        wide = Cast<to=1>(cat)  lo, hi = Split<num_outputs=2>(wide)  a = Add(lo, hi)
        h = Cast<to=10>(k)  b = Add(z, h) }""",
        k=f32([1.01171875, 1e5, 257]),
    )
    return m, dict(x=rand(3), z=np.array([0, 1, 2], np.float16))


@trap
def strings():
    """String constants fold and merge by content."""
    m = parse(
        """(string[2] x) => (string[6] y, bool[2] same) {
        k = Concat<axis=0>(a, b)  y = Concat<axis=0>(x, k)  same = Equal(x, b) }""",
        opset=19,
        ir=9,
        a=np.array(["ab", "c"], object),
        b=np.array(["a", "bc"], object),
    )
    return m, dict(x=np.array(["a", "\u00e9"]))


# ---- Randomness ----


@trap
def random_not_merged():
    """Two unseeded draws stay two draws."""
    m = parse(
        """(float[64] x) => (bool[1] differ) {
        a = RandomUniformLike(x)  b = RandomUniformLike(x)
        d = Sub(a, b)  n = ReduceL1(d)  differ = Greater(n, zero) }""",
        zero=f32(0),
    )
    return m, dict(x=rand(64))


@trap
def random_not_folded():
    """A seeded draw moves on from one run of a session to the next."""
    m = parse("""(float[4] x) => (float[4] y) {
        r = RandomUniform<shape=[4], seed=7.0>()  y = Add(x, r) }""")
    return m, dict(x=rand(4)), dict(x=rand(4))


@trap
def dropout_training():
    """A Dropout in training mode still drops."""
    m = parse(
        """(float[256] x) => (float[1] lowest) {
        d = Dropout(x, half, yes)  lowest = ReduceMin(d) }""",
        half=f32(0.5),
        yes=np.array(True),
    )
    return m, dict(x=np.ones(256, np.float32))


# ---- Subgraphs and functions ----


@trap
def if_captures_outer_values():
    """Values read only inside a branch stay alive and follow renames."""
    m = parse(
        """(bool c, float[2] x) => (float[2] y) {
        r = Relu(x)  same = Identity(r)  twin = Relu(x)  k2 = Add(k, k)
        y = If(c) <then_branch = t () => (float[2] a) { a = Add(same, k2) },
                   else_branch = e () => (float[2] b) { b = Mul(twin, k) }> }""",
        k=f32([2, 3]),
    )
    return m, *both_branches(x=f32([1, -1]))


@trap
def loop_input_shadows_outer():
    """A body input named like an outer constant is the loop state, not that constant."""
    m = parse(
        """(int64 turns, float[2] x) => (float[2] y) {
        start = Add(x, k)
        y = Loop(turns, yes, start) <body = b (int64 i, bool go, float[2] k) => (bool more, float[2] next) {
            more = Identity(go)  next = Add(k, k) }> }""",
        yes=np.array(True),
        k=f32([1, 2]),
    )
    return m, dict(turns=i64(3), x=rand(2)), dict(turns=i64(0), x=rand(2))


@trap
def loop_constant_inputs():
    """A Loop with only constant inputs still depends on what its body captures, and its state may grow."""
    m = parse(
        """(float[2] x) => (float[?] y, int64[1] size) {
        y = Loop(turns, yes, start) <body = b (int64 i, bool go, float[?] acc) => (bool more, float[?] next) {
            more = Identity(go)  next = Concat<axis=0>(acc, x) }>
        size = Shape(y) }""",
        turns=i64(3),
        yes=np.array(True),
        start=f32([9]),
    )
    return m, dict(x=rand(2)), dict(x=rand(2))


@trap
def loop_builds_sequence():
    """SequenceEmpty has no inputs but cannot become an initializer."""
    m = parse(
        """(int64 turns, float[2] x) => (float[?] y) {
        empty = SequenceEmpty<dtype=1>()
        s = Loop(turns, yes, empty) <body = b (int64 i, bool go, seq(float[2]) acc) => (bool more, seq(float[2]) next) {
            more = Identity(go)  next = SequenceInsert(acc, x) }>
        y = ConcatFromSequence<axis=0>(s) }""",
        yes=np.array(True),
    )
    return m, dict(turns=i64(1), x=rand(2)), dict(turns=i64(3), x=rand(2))


@trap
def function_attributes():
    """Nested local functions survive, with passed and default attributes."""
    m = parse(
        """(float[3] x) => (float[3] y) {
            a = local.Twice<slope=0.5>(x)  b = local.Leak(x)  y = Sub(a, b) }
        <domain: "local", opset_import: ["": 18]>
        Leak <slope: float = 0.2> (v) => (w) { w = LeakyRelu<alpha: float = @slope>(v) }
        <domain: "local", opset_import: ["": 18, "local": 1]>
        Twice <slope> (v) => (w) {
            t = local.Leak<slope: float = @slope>(v)  w = local.Leak<slope: float = @slope>(t) }""",
        ir=9,
        domains=["local"],
    )
    return m, dict(x=f32([-4, 0, 2]))


@trap
def custom_op_standard_name():
    """An op called Identity in another domain is not the standard Identity."""
    m = parse(
        """(float[3] x) => (float[3] y) { r = Abs(x)  t = local.Identity(r)  y = Exp(t) }
        <domain: "local", opset_import: ["": 18]>
        Identity (v) => (w) { w = Neg(v) }""",
        domains=["local"],
    )
    return m, dict(x=rand(3))


@trap
def contrib_and_ml_ops():
    """Ops from other domains keep their opset imports."""
    m = parse(
        """(float[1,3] x) => (float[1,3] y) {
        g = com.microsoft.Gelu(k)  t = Add(x, g)
        y = ai.onnx.ml.Scaler<offset=[1.0], scale=[2.0]>(t) }""",
        domains=["com.microsoft", "ai.onnx.ml"],
        k=rand(1, 3),
    )
    return m, dict(x=rand(1, 3))


# ---- The model's interface and file ----


@trap
def overridable_initializer():
    """An initializer that is also an input is a default that the caller may replace."""
    m = parse("""(float[2] x, float[2] k) => (float[2] y) { d = Add(k, k)  y = Mul(x, d) }""", k=f32([1, 2]))
    return m, dict(x=rand(2)), dict(x=rand(2), k=f32([5, -5]))


@trap
def old_ir3_opset7():
    """Under IR 3 every initializer must be listed as an input, and old ops take attributes."""
    m = parse(
        """(float[2,3] x, float[3] k) => (float[1,2,2] y) {
        d = Add(k, k)  t = Mul(x, d)  c = Clip<min=-1.0, max=1.0>(t)  r = Relu(c)
        s = Slice<starts=[1], ends=[3], axes=[1]>(r)  y = Unsqueeze<axes=[0]>(s) }""",
        opset=7,
        ir=3,
        k=rand(3),
    )
    return m, dict(x=rand(2, 3))


@trap
def old_opset11_shapes():
    """Rewrites of an opset-11 model use only what opset 11 has."""
    m = parse(
        """(float[N,2,3] x) => (float[N,6] y, int64[1] d) {
        s = Shape(x)  n = Gather(s, zero)  target = Concat<axis=0>(n, six)
        t = Reshape(x, target)  y = Neg(t)  d = Gather(s, one) }""",
        opset=11,
        ir=6,
        zero=i64([0]),
        one=i64([1]),
        six=i64([6]),
    )
    return m, dict(x=rand(1, 2, 3)), dict(x=rand(4, 2, 3))


@trap
def identity_input_to_output():
    """An input passed straight through keeps both names, and an unused input stays."""
    m = parse("(float[2] unused, float[2] x) => (float[2] y) { y = Identity(x) }")
    return m, dict(unused=rand(2), x=rand(2))


@trap
def duplicate_outputs():
    """Outputs with equal values each keep their name and place."""
    m = parse("""(float[2] x) => (float[2] d, float[2] b, float[2] a, float[2] c) {
        a = Relu(x)  b = Relu(x)  c = Identity(a)  d = Identity(a) }""")
    return m, dict(x=f32([1, -1]))


@trap
def metadata_kept():
    """Model properties and the doc strings of the model, its inputs and its outputs survive."""
    m = parse("(float[2] x) => (float[2] y) { r = Relu(x)  y = Identity(r) }", ir=10)
    helper.set_model_props(m, {"labels": "cat,dog"})
    m.doc_string, m.domain, m.model_version = "about the model", "org.example", 3
    m.graph.input[0].doc_string, m.graph.output[0].doc_string = "about x", "about y"
    return m, dict(x=rand(2))


@trap
def external_data():
    """Weights stored beside the model are found, and the result loads from another folder."""
    m = parse("(float[2,32] x) => (float[2,16] y) { t = Transpose(w)  y = MatMul(x, t) }", w=rand(16, 32))
    onnx.external_data_helper.convert_model_to_external_data(
        m, location="external_data.data", size_threshold=0
    )
    return m, dict(x=rand(2, 32))


def build(name):
    """The model and its input sets, which are to be run in order in one session."""
    global _rng
    _rng = np.random.default_rng(zlib.crc32(name.encode()))
    return CASES[name]()
