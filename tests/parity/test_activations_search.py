"""Each way to spell an activation is found, and its kernel computes what onnxruntime does."""

import io

import numpy as np
import onnx
import pytest
from kernel_cache import kernel_cache  # noqa: F401
from models import parse, run
from needs import RECENT_OPSET

from graphopt.formats.onnx.read import from_proto
from graphopt.graph.inference import infer
from graphopt.kernels.structured import forward
from graphopt.parity.activations_search import find_sites

X = np.linspace(-9, 9, 301, dtype=np.float32)
CONSTANTS = {
    "zero": 0, "half": 0.5, "one": 1, "two": 2, "three": 3, "six": 6, "sixth": 1 / 6, "root2": 2**0.5,
    "cubic": 0.044715, "scale": 0.7978845608, "quick": 1.702, "largest": np.finfo(np.float32).max,
}  # fmt: skip
TANH_GELU = (
    "p = Mul(cube, cubic) q = Add(x, p) r = Mul(q, scale) t = Tanh(r) u = Add(t, one) h = Mul(x, half) "
)
GELU = "d = Div(x, root2) e = Erf(d) a = Add(e, one) m = Mul(x, a) y = Mul(m, half)"
POW_GELU = "cube = Pow(x, three) " + TANH_GELU + "y = Mul(h, u)"
SPELLINGS = [
    ("relu", "y = Relu(x)"),
    ("leaky_relu", "y = LeakyRelu(x)"),
    ("leaky_relu", "y = LeakyRelu<alpha=-0.3>(x)"),
    ("leaky_relu", "y = PRelu(x, half)"),
    ("elu", "y = Elu<alpha=0.4>(x)"),
    ("selu", "y = Selu(x)"),
    ("selu", "y = Selu<alpha=2.0, gamma=3.0>(x)"),
    ("celu", "y = Celu<alpha=2.0>(x)"),
    ("softplus", "y = Softplus(x)"),
    ("softplus", "e = Exp(x) a = Add(e, one) y = Log(a)"),
    ("hardsigmoid", "y = HardSigmoid(x)"),
    ("hardsigmoid", "y = HardSigmoid<alpha=0.3, beta=0.6>(x)"),
    ("hardsigmoid", "a = Add(x, three) c = Clip(a, zero, six) y = Div(c, six)"),
    ("hardswish", "y = HardSwish(x)"),
    ("hardswish", "h = HardSigmoid<alpha=0.16666667>(x) y = Mul(h, x)"),
    ("hardswish", "a = Add(x, three) c = Clip(a, zero, six) d = Mul(c, sixth) y = Mul(x, d)"),
    ("hardtanh", "y = Clip(x, zero, six)"),
    ("softshrink", "y = Shrink<lambd=0.7, bias=0.7>(x)"),
    ("silu", "s = Sigmoid(x) y = Mul(x, s)"),
    ("silu", "y = Swish(x)"),
    ("mish", "y = Mish(x)"),
    ("mish", "s = Softplus(x) t = Tanh(s) y = Mul(t, x)"),
    ("sigmoid", "y = Sigmoid(x)"),
    ("tanh", "y = Tanh(x)"),
    ("gelu", "y = Gelu(x)"),
    ("gelu", "y = com.microsoft.Gelu(x)"),
    ("gelu", GELU),
    ("gelu", "c = CastLike(two, x) r = Sqrt(c) " + GELU.replace("root2", "r")),
    ("gelu_tanh", 'y = Gelu<approximate="tanh">(x)'),
    ("gelu_tanh", "y = com.microsoft.FastGelu(x)"),
    ("gelu_tanh", POW_GELU),
    ("gelu_tanh", "s = Mul(x, x) cube = Mul(s, x) " + TANH_GELU + "y = Mul(u, h)"),
    ("relu_nan_to_num", "c = Clip(x, zero, largest) n = IsNaN(x) y = Where(n, zero, c)"),
    ("relu_nan_to_num", "r = Relu(x) n = IsNaN(r) w = Where(n, zero, r) y = Min(w, largest)"),
]


def model_of(body, element="float", opset=RECENT_OPSET):
    dtype = onnx.helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, element.upper()))
    constants = {name: np.array(value, dtype) for name, value in CONSTANTS.items() if name in body}
    text = f"({element}[n] x) => ({element}[n] y) {{ {body} }}"
    return parse(text, opset, 10, ["com.microsoft"], **constants)


def sites_of(proto):
    model = from_proto(proto)
    infer(model)
    return find_sites(model.graph, model.opset)


@pytest.mark.parametrize(("name", "body"), SPELLINGS)
def test_a_spelling_maps_to_the_kernel_with_its_meaning(name, body):
    if "= Swish" in body and RECENT_OPSET < 24:
        pytest.skip("needs onnxruntime 1.24: Swish")
    proto = model_of(body)
    (site,) = sites_of(proto)
    assert (site.kernel.activation, site.input.name) == (name, "x")
    np.testing.assert_allclose(forward(name, X, **site.parameters), run(proto, x=X)[0], 1e-5, 1e-5)


@pytest.mark.parametrize("element", ["float16", "bfloat16"])
@pytest.mark.parametrize(("name", "body"), [("gelu", GELU), ("gelu_tanh", POW_GELU), SPELLINGS[15]])
def test_constants_may_be_rounded_to_half(name, body, element):
    assert [site.kernel.symbol for site in sites_of(model_of(body, element))] == [f"{name}_forward_{element}"]


@pytest.mark.parametrize(
    ("body", "found"),
    [
        ("q = Mul(x, quick) s = Sigmoid(q) y = Mul(x, s)", [("sigmoid", "q")]),
        ("h = HardSigmoid(x) y = Mul(h, x)", [("hardsigmoid", "x")]),
        ("r = Relu(x) n = IsNaN(r) y = Where(n, zero, r)", [("relu", "x")]),
        ("a = Add(x, one) s = Sigmoid(a) y = Mul(a, s)", [("silu", "a")]),
        ("s = Sigmoid(x) m = Mul(x, s) y = Tanh(m)", [("silu", "x"), ("tanh", "m")]),
        (POW_GELU.replace("cubic", "sixth"), [("tanh", "r")]),
        (GELU.replace("root2", "two"), []),
        ("h = HardSigmoid<alpha=0.16666667>(x) y = Elu(h)", [("hardsigmoid", "x"), ("elu", "h")]),
        ("y = Shrink(x)", []),
        ("y = Swish<alpha=2.0>(x)", []),
        ("y = Clip(x, zero)", []),
        ("y = Clip(x, six, zero)", []),
        ("y = PRelu(x, x)", []),
        ("y = com.microsoft.FastGelu(x, half)", []),
        ("y = com.microsoft.Relu(x)", []),
        ('y = Gelu<approximate="other">(x)', []),
        ('y = Elu<alpha="text">(x)', []),
        ("i = Cast<to=6>(x) r = Relu(i) y = Cast<to=1>(r)", []),
    ],
)
def test_lookalikes(body, found):
    assert [(site.kernel.activation, site.input.name) for site in sites_of(model_of(body))] == found


def test_bounds_that_are_attributes():
    (site,) = sites_of(model_of("y = Clip<min=0.0, max=6.0>(x)", opset=9))
    assert site.parameters == {"min_val": 0, "max_val": 6}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_what_torchscript_exports(dtype):
    torch = pytest.importorskip("torch")
    nn = torch.nn

    class Guarded(nn.Module):
        def forward(self, x):
            return torch.nan_to_num(torch.relu(x))

    layers = nn.Sequential(Guarded(), nn.SiLU(), nn.Mish(), nn.GELU(), nn.GELU("tanh"), nn.Hardswish())
    file, x = io.BytesIO(), torch.zeros(3, dtype=getattr(torch, dtype))
    torch.onnx.export(layers, (x,), file, dynamo=False, opset_version=13)
    found = [site.kernel.activation for site in sites_of(onnx.load_from_string(file.getvalue()))]
    assert found == ["relu_nan_to_num", "silu", "mish", "gelu", "gelu_tanh", "hardswish"]
