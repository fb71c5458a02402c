"""One-node faults in a small transformer are named, and amplified rounding is told from a fault."""

import numpy as np
import pytest
from checks import compare, model
from models import f32, i64, rand

from graphopt.graph.ir import constant
from graphopt.graph.tensor import Tensor
from graphopt.runtimes import stepper

LAYER = """
    [q#] q# = MatMul(h#, wq#)  [k#] k# = MatMul(h#, wk#)  [t#] t# = Transpose<perm=[0,2,1]>(k#)
    [s#] s# = MatMul(q#, t#)  [d#] d# = Div(s#, four)  [m#] m# = Add(d#, bias)  [p#] p# = Softmax<axis=-1>(m#)
    [c#] c# = MatMul(p#, h#)  [g#] g# = Erf(c#)  [r#] r# = Add(g#, h#)
    [u#] u# = ReduceMean<axes=[-1]>(r#)  [z#] z# = Sub(r#, u#)  [e#] e# = Pow(z#, two)
    [v#] v# = ReduceMean<axes=[-1]>(e#)  [a#] a# = Add(v#, eps)  [o#] o# = Sqrt(a#)  [n#] h+ = Div(z#, o#)
"""


def transformer():
    layers = "".join(LAYER.replace("#", str(k)).replace("+", str(k + 1)) for k in range(2))
    weights = {f"w{n}{k}": rand(16, 16, seed=2 * k + j) / 4 for k in range(2) for j, n in enumerate("qk")}
    return model(
        f"""(int64[B,T] ids, int64[B,T] keep) => (float[B,T,16] h2) {{
        [embed] h0 = Gather(table, ids)  f = Cast<to=1>(keep)  w = Unsqueeze(f, axis)
        [invert] i = Sub(one, w)  [mask] bias = Mul(i, lowest)  {layers} }}""",
        opset=17,
        table=rand(50, 16),
        axis=i64([1]),
        **{k: f32(v) for k, v in {"one": 1, "two": 2, "four": 4, "eps": 1e-12, "lowest": -3e38}.items()},
        **weights,
    )


def operator(op):
    return lambda node: setattr(node, "op", op)


def attribute(**changes):
    return lambda node: node.attrs.update(changes)


def scaled(index, factor):
    return lambda node: node.set_input(index, constant(Tensor.of(node.inputs[index].const.array() * factor)))


def swap(node):
    node.set_inputs(node.inputs[::-1])


FAULTS = [
    ("r0", operator("Sub")),
    ("g1", operator("Tanh")),
    ("o0", operator("Abs")),
    ("u1", operator("ReduceMax")),
    ("p0", operator("LogSoftmax")),
    ("p1", attribute(axis=1)),
    ("v0", attribute(axes=(1,))),
    ("t1", attribute(perm=(0, 1, 2))),
    ("d0", scaled(1, 1.01)),
    ("a1", scaled(1, 1e10)),
    ("k1", scaled(1, 1.02)),
    ("embed", scaled(0, 1.01)),
    ("mask", scaled(1, 0)),
    ("z0", swap),
    ("n1", swap),
    ("invert", swap),
    ("c0", swap),
]


def rename(graph, shuffled):
    """Either new names, or the old ones in other places."""
    values = [node.output for node in graph.nodes]
    names = np.roll([v.name for v in values], 3) if shuffled else [f"t{k}x" for k in range(len(values))]
    for value, name in zip(values, names, strict=True):
        value.name = value.producer.name = str(name)


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize(("name", "plant"), FAULTS, ids=[name for name, _ in FAULTS])
def test_a_planted_fault_is_named(name, plant, shuffled):
    a, b = transformer(), transformer()
    plant(next(node for node in b.graph.nodes if node.name == name))
    rename(b.graph, shuffled)
    verdict = compare(a, b)
    assert (verdict.status, verdict.node) == ("mismatch", name)


def test_regions_span_chunks(monkeypatch):
    monkeypatch.setattr(stepper, "_CHUNK_NODES", 3)
    b = transformer()
    swap(next(node for node in b.graph.nodes if node.name == "z1"))
    assert compare(transformer(), b).node == "z1"


def test_a_large_model_gets_few_sets_and_still_a_nan():
    head, w = "(float[N,1500] x) => (float[N,1500] y)", rand(1500, 1500)
    a = model(f"{head} {{ y = MatMul(x, w) }}", w=w)
    b = model(
        f"{head} {{ c = IsNaN(x) i = IsInf(x) o = Or(c, i) t = Where(o, k, x) y = MatMul(t, w) }}",
        w=w,
        k=f32(0),
    )
    verdict = compare(a, b)
    assert (verdict.status, verdict.input_sets) == ("mismatch", 3)


def test_a_flipped_bucket_is_no_mismatch():
    def quantized(first):
        body = f"{first} q = QuantizeLinear(t, step) y = DequantizeLinear(q, step)"
        constants = {"three": f32(3), "third": f32(1 / 3), "off": f32(0.334), "step": f32(0.1)}
        return model(f"(float[N] x) => (float[N] y) {{ {body} }}", **constants)

    ties = ({"x": (np.arange(200) + 0.5) * 0.3},)
    verdict = compare(quantized("t = Div(x, three)"), quantized("t = Mul(x, third)"), inputs=ties)
    assert (verdict.status, len(verdict.notes)) == ("verified", 1)
    assert (
        compare(quantized("t = Div(x, three)"), quantized("t = Mul(x, off)"), inputs=ties).status
        == "mismatch"
    )


def test_a_value_that_is_rescaled_under_its_name_is_not_blamed():
    head = "(float[N,8] x) => (float[N,8] y)"
    tail = "".join(f"t{k + 1} = Sin(t{k}) " for k in range(9))
    k = {"w": rand(8, 8), "w2": rand(8, 8) * 2, "two": f32(2)}
    a = model(f"{head} {{ p = MatMul(x, w) q = Relu(p) t0 = Mul(q, two) {tail} [last] y = Cos(t9) }}", **k)
    b = model(f"{head} {{ p = MatMul(x, w2) t0 = Relu(p) {tail} y = Sin(t9) }}", **k)
    assert compare(a, b).node == "last"


def test_a_fault_is_followed_into_a_region_that_agreed_by_itself():
    def chain(first, last):
        steps = "".join(f"t{k + 1} = Neg(t{k}) " for k in range(6))
        return model(
            f"(float[8] x) => (float[8] y) {{ [first] t0 = {first}(x) {steps} y = {last} }}", one=f32(1)
        )

    assert (
        compare(chain("Sin", "Identity(t6)"), chain("Cos", "Mul(t6, one)")).reason.count("first part at Sin")
        == 1
    )


def chaotic(first, last="y = Neg(s6)"):
    """Each step multiplies an error by about a hundred."""
    steps = "".join(f"m{k} = Mul(s{k}, gain) s{k + 1} = Sin(m{k}) " for k in range(6))
    constants = {"gain": f32(150), "three": f32(3), "third": f32(1 / 3), "off": f32(0.3337)}
    return model(f"(float[N,64] x) => (float[N,64] y) {{ {first} {steps} {last} }}", **constants)


def test_amplified_rounding_is_checked_in_regions():
    verdict = compare(chaotic("s0 = Div(x, three)"), chaotic("s0 = Mul(x, third)"))
    assert verdict.status == "verified"
    assert 0 < verdict.region_error < 1e-6 and verdict.max_error > 0.5
    assert "amplifies rounding" in verdict.notes[0]


@pytest.mark.parametrize(
    ("b", "node"),
    [(chaotic("s0 = Mul(x, off)"), "first"), (chaotic("s0 = Mul(x, third)", "y = Abs(s6)"), "last")],
)
def test_a_fault_does_not_hide_in_amplified_rounding(b, node):
    verdict = compare(chaotic("[first] s0 = Div(x, three)", "[last] y = Neg(s6)"), b)
    assert (verdict.status, verdict.node) == ("mismatch", node)


def test_small_errors_that_add_up_are_not_called_rounding():
    def chain(factor):
        steps = "".join(f"t{k + 1} = Mul(t{k}, k) " for k in range(30))
        return model(f"(float[64] t0) => (float[64] t30) {{ {steps} }}", k=f32(factor))

    assert compare(chain(1), chain(1.00005)).status == "mismatch"
