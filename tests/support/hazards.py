"""Formulas as people write them, each of which makes NaN or Inf somewhere in a range, and their safe twins.

A formula is ONNX text that computes `y`. It may read the weights below, and a number such as `#1e-6`.
`rows` is the last axis. The input is `x`, of shape [4, 16], unless the formula names others.
"""

import re
from dataclasses import dataclass

import numpy as np
import onnx
from models import f32, i64, parse, rand

WEIGHTS = {
    "W": rand(16, 16, seed=1) / 2, "V": rand(16, 16, seed=2) / 2, "U": rand(16, 16, seed=3) / 2,
    "B": rand(16, seed=4), "G": np.abs(rand(16, seed=5)) + 0.5, "P": rand(16, 1, seed=6),
    "K": rand(4, 3, 3, 3, seed=7) / 2, "L": rand(2, 4, 3, 3, seed=8) / 2, "E": rand(500, 16, seed=9),
    "rows": i64([-1]), "columns": i64([0]), "i0": i64(0), "i1": i64(1), "i2": i64(2), "i3": i64(3),
    "two": i64([2]), "half_of": i64(range(8)), "rolled": i64([3, 0, 1, 2]),
}  # fmt: skip
WEIGHTS["E"][321] = 0


@dataclass(frozen=True)
class Hazard:
    #: For `x`, or for each input by its name.
    bounds: tuple[float, float] | dict[str, tuple[float, float]]
    #: The nodes that the formula and its twin start with.
    start: str
    formula: str
    twin: str
    inputs: str = "float[4, 16] x"
    output: str = "float"

    @property
    def ranges(self):
        return self.bounds if isinstance(self.bounds, dict) else {"x": self.bounds}

    def model(self, safe=False):
        text = f"{self.start} {self.twin if safe else self.formula}"
        numbers = {number: f"c{k}" for k, number in enumerate(dict.fromkeys(re.findall(r"#([^,)]+)", text)))}
        text = re.sub(r"#([^,)]+)", lambda match: numbers[match[1]], text)
        constants = {name: f32(float(number)) for number, name in numbers.items()}
        weights = {name: array for name, array in WEIGHTS.items() if re.search(rf"\b{name}\b", text)}
        model = parse(f"({self.inputs}) => ({self.output} y) {{ {text} }}", **constants, **weights)
        model.graph.output[0].type.tensor_type.ClearField("shape")
        return onnx.shape_inference.infer_shapes(model)

    def feed(self, seed=0):
        """An ordinary input set in range. A dynamic axis gets the size 5."""
        rng, feed = np.random.default_rng(seed), {}
        for port in self.model().graph.input:
            tensor, (low, high) = port.type.tensor_type, self.ranges[port.name]
            numbers = rng.uniform(low, high, [dim.dim_value or 5 for dim in tensor.shape.dim])
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            feed[port.name] = (numbers if dtype.kind == "f" else np.ceil(numbers)).astype(dtype)
        return feed


TWO = "float[4, 16] x, float[4, 16] t"
LOGITS = "z = MatMul(x, W)"
COLUMNS = " ".join(f"{name} = Gather<axis = 1>(x, i{k})" for k, name in enumerate("abcd"))
LAYERS = "a = MatMul(x, W) b = Tanh(a) c = MatMul(b, V) d = Relu(c) e = MatMul(d, U) z = Add(e, B)"
LOG, ROOT = "y = Log(s)", "y = Sqrt(s)"
FLOORED_LOG, FLOORED_ROOT = "k = Max(s, #1e-7) y = Log(k)", "k = Relu(s) y = Sqrt(k)"
QUOTIENT, FLOORED_QUOTIENT = "y = Div(n, s)", "k = Max(s, #1e-6) y = Div(n, k)"
PADDED_QUOTIENT = "k = Add(s, #1e-6) y = Div(n, k)"
GUARDED_QUOTIENT = "m = Abs(s) k = Max(m, #1e-6) y = Div(n, k)"

HAZARDS = {
    # Logarithms
    "log_of_softmax": Hazard((-20, 20), LOGITS, f"s = Softmax(z) {LOG}", "y = LogSoftmax(z)"),
    "cross_entropy": Hazard((-4, 4), f"{LOGITS} p = Sigmoid(z) s = Sub(#1, p)", LOG, FLOORED_LOG),
    "kl_divergence": Hazard(
        {"x": (-15, 15), "t": (-1, 1)}, f"{LOGITS} q = Softmax(z) p = Softmax(t)",
        "r = Div(p, q) l = Log(r) y = Mul(p, l)",
        "a = LogSoftmax(t) b = LogSoftmax(z) l = Sub(a, b) y = Mul(p, l)", TWO,
    ),
    "focal_loss": Hazard(
        (-15, 15), f"{LOGITS} s = Sigmoid(z) q = Sub(#1, s) w = Pow(q, #2)",
        "l = Log(s) y = Mul(w, l)", "k = Clip(s, #1e-7, #1) l = Log(k) y = Mul(w, l)",
    ),
    "log1p_of_minus": Hazard((0, 1), "n = Neg(x) s = Add(n, #1)", LOG, FLOORED_LOG),
    "log_spectrum": Hazard(
        (-32768, 32767), f"{LOGITS} i = MatMul(x, V) a = Mul(z, z) b = Mul(i, i) s = Add(a, b)",
        LOG, "k = Add(s, #1e-10) y = Log(k)",
    ),
    "log_sum_exp": Hazard(
        (-10, 10), "z = Mul(x, #12)", f"e = Exp(z) s = ReduceSum(e, rows) {LOG}",
        "m = ReduceMax(z, rows) d = Sub(z, m) e = Exp(d) s = ReduceSum(e, rows) l = Log(s) y = Add(l, m)",
    ),
    "dead_units": Hazard(
        (-3, 3),
        f"{LOGITS} a = Tanh(z) b = MatMul(a, V) c = Add(b, #1.5) d = Gather<axis = 1>(c, half_of) r = Relu(d)"
        " s = ReduceSum(r, rows)",
        LOG, "k = Add(s, #1) y = Log(k)",
    ),
    "variance_head": Hazard((-3, 3), f"{LAYERS} s = Add(z, #10.5)", LOG, FLOORED_LOG),
    "gumbel_noise": Hazard(
        (1e-9, 1), "", "l = Log(x) s = Neg(l) y = Log(s)", f"l = Log(x) s = Neg(l) {FLOORED_LOG}"
    ),
    "log_determinant": Hazard(
        (0.5, 2), f"{COLUMNS} e = Add(a, #1.6) f = Add(d, #1.3) p = Mul(e, f) q = Mul(b, c) s = Sub(p, q)",
        LOG, FLOORED_LOG,
    ),
    # Roots, powers and arcs
    "one_pass_variance": Hazard(
        (0, 255), "m = ReduceMean(x, rows)",
        f"q = Mul(x, x) a = ReduceMean(q, rows) b = Mul(m, m) v = Sub(a, b) s = Add(v, #1e-5) {ROOT}",
        f"d = Sub(x, m) q = Mul(d, d) v = ReduceMean(q, rows) s = Add(v, #1e-5) {ROOT}",
    ),
    "pairwise_distance": Hazard(
        {"x": (-100, 100), "t": (-100, 100)},
        "a = ReduceSumSquare(x, rows) u = Transpose(t) b = ReduceSumSquare(u, columns) p = MatMul(x, u)"
        " q = Mul(p, #2) c = Add(a, b) d = Sub(c, q) s = Add(d, #1e-3)",
        ROOT, FLOORED_ROOT, TWO,
    ),
    "angle": Hazard(
        (-3, 3),
        "l = ReduceL2(x, rows) m = Max(l, #1e-12) u = Div(x, m) v = Gather(u, rolled) p = Mul(u, v)"
        " c = ReduceSum(p, rows)",
        "y = Acos(c)", "k = Clip(c, #-1, #1) y = Acos(k)",
    ),
    "atanh_of_tanh": Hazard(
        (-2, 2), f"{LOGITS} t = Tanh(z)", "y = Atanh(t)", "k = Clip(t, #-0.999, #0.999) y = Atanh(k)"
    ),
    "hyperbolic_distance": Hazard(
        {"x": (-9, 9), "t": (-9, 9)},
        "a = ReduceSumSquare(x, rows) b = ReduceSumSquare(t, rows) c = Add(a, #1) d = Add(b, #1) e = Sqrt(c)"
        " f = Sqrt(d) g = Mul(e, f) p = Mul(x, t) q = ReduceSum(p, rows) s = Sub(g, q)",
        "y = Acosh(s)", "k = Max(s, #1) y = Acosh(k)", TWO,
    ),
    "discriminant": Hazard(
        (1, 2), f"{COLUMNS} e = Add(b, #2.99) p = Mul(e, e) q = Mul(a, c) r = Mul(q, #4) s = Sub(p, r)",
        ROOT, FLOORED_ROOT,
    ),
    "gamma": Hazard(
        (0, 1), "a = Mul(x, #1.02) s = Sub(a, #0.0001)",
        "y = Pow(s, #0.45)", "k = Clip(s, #0, #1) y = Pow(k, #0.45)",
    ),
    "power": Hazard(
        {"x": (0, 4), "t": (-2, 2)}, "", "y = Pow(x, t)", "k = Add(x, #1e-3) y = Pow(k, t)", TWO
    ),
    "root_of_gelu": Hazard(
        (-3, 3), f"{LOGITS} a = Div(z, #1.41421) e = Erf(a) f = Add(e, #1) g = Mul(z, f) s = Add(g, #0.33994)",
        ROOT, FLOORED_ROOT,
    ),
    "convolutions": Hazard(
        (0, 1),
        "a = Conv<pads = [1, 1, 1, 1]>(x, K) b = Relu(a) c = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(b)"
        " d = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(c, L) s = Add(d, #29)",
        ROOT, FLOORED_ROOT, "float[1, 3, 16, 16] x",
    ),
    "after_layer_norm": Hazard(
        (-3, 3), f"{LOGITS} n = LayerNormalization(z, G) p = MatMul(n, P) s = Add(p, #17.9)", ROOT, FLOORED_ROOT
    ),
    # Divisions
    "cosine_similarity": Hazard(
        {"x": (-1, 1), "t": (-1, 1)},
        "p = Mul(x, t) n = ReduceSum(p, rows) a = ReduceL2(x, rows) b = ReduceL2(t, rows) s = Mul(a, b)",
        QUOTIENT, FLOORED_QUOTIENT, TWO,
    ),
    "harmonic_mean": Hazard(
        {"x": (0, 1), "t": (0, 1)}, "n = Mul(x, t) s = Add(x, t)", QUOTIENT, PADDED_QUOTIENT, TWO
    ),
    "standard_score": Hazard(
        (1, 255), "m = ReduceMean(x, rows) n = Sub(x, m) q = Mul(n, n) v = ReduceMean(q, rows) s = Sqrt(v)",
        QUOTIENT, PADDED_QUOTIENT, "float[N, 16] x",
    ),
    "aspect_ratio": Hazard((1, 640), f"{COLUMNS} n = Sub(c, a) s = Sub(d, b)", QUOTIENT, FLOORED_QUOTIENT),
    "perspective_divide": Hazard(
        (-5, 5), "n = MatMul(x, W) d = MatMul(x, P) s = Add(d, #7.3)", QUOTIENT, GUARDED_QUOTIENT
    ),
    "peak_normalization": Hazard(
        (-1, 1), "n = Identity(x) a = Abs(x) s = ReduceMax(a, rows)", QUOTIENT, FLOORED_QUOTIENT
    ),
    "min_max_scaling": Hazard(
        (0, 255), "a = ReduceMin(x, rows) b = ReduceMax(x, rows) n = Sub(x, a) s = Sub(b, a)",
        QUOTIENT, PADDED_QUOTIENT,
    ),
    "shifted_pole": Hazard(
        (-9, 9), "a = Mul(x, #3) s = Sub(a, #7.5) n = Sin(s)",
        QUOTIENT, "zero = Equal(s, #0) k = Where(zero, #1, s) y = Div(n, k)",
    ),
    "distance_to_center": Hazard(
        (-4, 4), "n = Sub(x, B) s = ReduceL2(n, rows)", QUOTIENT, FLOORED_QUOTIENT
    ),
    "pole_behind_layers": Hazard(
        (-3, 3), f"{LAYERS} n = Identity(z) s = Add(z, #9.3)", QUOTIENT, GUARDED_QUOTIENT
    ),
    "tangent_by_hand": Hazard(
        (0.1, 4), "n = Cos(x) c = Add(n, #1) s = Mul(c, #0.5)", QUOTIENT, FLOORED_QUOTIENT
    ),
    "gap_of_top_two": Hazard(
        (-3, 3),
        f"{LOGITS} w = Add(z, B) v, i = TopK(w, two) a = Gather<axis = 1>(v, i0) n = Gather<axis = 1>(v, i1)"
        " s = Sub(a, n)",
        QUOTIENT, FLOORED_QUOTIENT,
    ),
    "mean_over_mask": Hazard(
        {"x": (-3, 3), "mask": (0, 1)},
        "m = Cast<to = 1>(mask) p = Mul(x, m) n = ReduceSum(p, rows) s = ReduceSum(m, rows)",
        QUOTIENT, FLOORED_QUOTIENT, "float[N, 32] x, int64[N, 32] mask",
    ),
    "mean_of_confident": Hazard(
        (-3, 3),
        f"{LOGITS} a = Add(z, #1.5) p = Sigmoid(a) c = Greater(p, #0.4) m = Cast<to = 1>(c) q = Mul(p, m)"
        " n = ReduceSum(q, rows) s = ReduceSum(m, rows)",
        QUOTIENT, FLOORED_QUOTIENT,
    ),
    "mean_outside_band": Hazard(
        (0, 100),
        "a = Less(x, #61.2) b = Greater(x, #61.7) c = Or(a, b) m = Cast<to = 1>(c) q = Mul(x, m)"
        " n = ReduceSum(q, rows) s = ReduceSum(m, rows)",
        QUOTIENT, FLOORED_QUOTIENT,
    ),
    "kernel_weights": Hazard(
        (-2, 2), f"{LOGITS} a = Mul(z, z) b = Mul(a, #-25) n = Exp(b) s = ReduceSum(n, rows)",
        QUOTIENT, PADDED_QUOTIENT,
    ),
    "padding_token": Hazard(
        {"ids": (0, 499)}, "n = Gather(E, ids) s = ReduceL2(n, rows)",
        QUOTIENT, FLOORED_QUOTIENT, "int64[1, N] ids",
    ),
    # Overflow and masks
    "softplus_by_hand": Hazard(
        (-10, 10), LOGITS, "e = Exp(z) s = Add(e, #1) y = Log(s)",
        "a = Abs(z) n = Neg(a) e = Exp(n) s = Add(e, #1) l = Log(s) r = Relu(z) y = Add(r, l)",
    ),
    "tanh_by_hand": Hazard(
        (-6, 6), f"{LOGITS} d = Mul(z, #2)",
        "e = Exp(d) n = Sub(e, #1) s = Add(e, #1) y = Div(n, s)", "y = Tanh(z)",
    ),
    "scale_behind_layers": Hazard(
        (-3, 3), f"{LAYERS} s = Mul(z, #6.3)", "y = Exp(s)", "k = Min(s, #20) y = Exp(k)"
    ),
    "half_logits": Hazard(
        (-35, 35), f"{LOGITS} v = MatMul(x, V) k = Transpose(v)",
        "a = Cast<to = 10>(z) b = Cast<to = 10>(k) y = MatMul(a, b)",
        "s = MatMul(z, k) p = Softmax(s) y = Cast<to = 10>(p)", output="float16",
    ),
    "half_tangent": Hazard(
        (0, 3), "", "t = Tan(x) y = Cast<to = 10>(t)",
        "k = Min(x, #1.5) t = Tan(k) y = Cast<to = 10>(t)", output="float16",
    ),
    "half_softmax_by_hand": Hazard(
        (-10, 10), f"{LOGITS} h = Cast<to = 10>(z)",
        "e = Exp(h) s = ReduceSum(e, rows) p = Div(e, s) y = Cast<to = 1>(p)",
        "p = Softmax(h) y = Cast<to = 1>(p)",
    ),
    "half_energy": Hazard(
        (-70.3, 70.3), "", "q = Mul(x, x) y = ReduceSum(q, rows)",
        "q = Abs(x) y = ReduceSum(q, rows)", "float16[4, 16] x", "float16",
    ),
    "masked_row": Hazard(
        (-3, 3), f"{LOGITS} c = Less(z, #-0.5)",
        "s = Where(c, #-inf, z) y = Softmax(s)", "s = Where(c, #-1e4, z) y = Softmax(s)",
    ),
    "boolean_mask": Hazard(
        {"x": (-3, 3), "mask": (0, 1)}, LOGITS,
        "s = Where(mask, z, #-inf) y = Softmax(s)", "s = Where(mask, z, #-1e9) y = Softmax(s)",
        "float[4, 16] x, bool[4, 16] mask",
    ),
    "running_product": Hazard(
        (-300, 300), "", "y = ReduceProd(x, rows)", "t = Tanh(x) y = ReduceProd(t, rows)"
    ),
}  # fmt: skip
