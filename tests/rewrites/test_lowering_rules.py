"""The lowering rules that rest on helpers, on more forms of node than their drawn tests reach."""

import math
import warnings
from collections import Counter
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
from drawn_nodes import Node, in_file, ints
from models import f32, parse, rand, session
from needs import needs_onnxruntime
from node_cases import agrees, cases, feed_of, with_constant_inputs
from onnx import AttributeProto, helper, numpy_helper
from probe_draws import DRAWS, Draw

from graphopt.errors import ModelError
from graphopt.formats.onnx.read import from_proto
from graphopt.formats.onnx.write import to_proto
from graphopt.graph.dtypes import DType
from graphopt.proofs.firing import fire, lowers
from graphopt.rewrites import catalog
from graphopt.rewrites.engine import RuleIndex
from graphopt.rewrites.language.syntax import Rule

current = needs_onnxruntime("1.32", "older kernels differ on rare settings, and crash on some")
RULES = RuleIndex(rule for rule in catalog.everything() if isinstance(rule, Rule) and lowers(rule))


def model_of(node, fed=(0,), dynamic=()):
    """The operands in `fed` are inputs, and the axes of the first that are in `dynamic` have names."""
    inputs, attrs = in_file(node)
    made = helper.make_node(node.op, [f"x{k}" * (x is not None) for k, x in enumerate(inputs)], ["y"])
    for name, given in attrs.items():
        kind = AttributeProto.INTS if isinstance(given, list | tuple) else None
        made.attribute.append(helper.make_attribute(name, given, attr_type=kind))
    given = {k: np.asarray(x) for k, x in enumerate(inputs) if x is not None}
    feed = {f"x{k}": given.pop(k) for k in fed if k in given}
    ports = [
        helper.make_tensor_value_info(
            name,
            DType.of(x),
            [f"d{k}" if name == "x0" and k in dynamic else n for k, n in enumerate(x.shape)],
        )
        for name, x in feed.items()
    ]
    constants = [numpy_helper.from_array(x, f"x{k}") for k, x in given.items()]
    graph = helper.make_graph([made], "g", ports, [helper.make_empty_tensor_value_info("y")], constants)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", node.opset)]), feed


def lowered(model):
    """By rule, what each that fires makes of a model of one node."""
    left = from_proto(model)
    found = {
        rule.name: fire(rule, left).right for rule, _ in RULES.candidates(left.graph.outputs[0].producer)
    }
    return {name: right for name, right in found.items() if right}


def result_of(model, feed):
    try:
        return session(model).run(None, feed)[0]
    except Exception:  # onnxruntime's errors share no base class
        return None


def checked(node, wanted=None, **options):
    """The rules that fire on a node that runs. Each must give its result."""
    model, feed = model_of(node, **options)
    if (wanted := result_of(model, feed) if wanted is None else wanted) is None:
        return []
    for name, right in (found := lowered(model)).items():
        (got,) = session(to_proto(right)).run(None, feed)
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), f"{name}: {node}"
        np.testing.assert_allclose(got, wanted, 1e-5, 1e-5, err_msg=f"{name}: {node}")
    return [*found]


def _col2im(d):
    block = d.choices((1, 2, 3), k=d.choice((1, 2, 2, 3)))
    image, count = [d.randint(5, 7) for _ in block], len(block)
    strides, dilations, pads = (
        d.maybe(tuple(d.choices(options, k=k)))
        for options, k in (((1, 2, 3), count), ((1, 2), count), ((0, 1, 2), 2 * count))
    )
    dilations = dilations if count < 3 else None  # onnxruntime misplaces the dilated blocks of a volume
    padded = np.add(image, np.reshape(pads or [0] * 2 * count, (2, count)).sum(0))
    places = (padded - (ints(block) - 1) * ints(dilations or 1) - 1) // ints(strides or 1) + 1
    x = d.array([d.size(), d.randint(1, 2) * math.prod(block), math.prod(places)])
    return d.node(x, ints(image), ints(block), strides=strides, dilations=dilations, pads=pads)


def _max_unpool(d):
    kernel = tuple(d.choices((2, 3), k=d.randint(1, 3)))
    strides, pads = d.maybe(kernel, 0.7), d.maybe(tuple(d.choices((0, 0, 1), k=2 * len(kernel))), 0.3)
    shape = [d.size(), d.randint(1, 2), *(d.randint(2, 3) for _ in kernel)]
    wanted = d.maybe(ints([*shape[:2], *(size * 3 + 1 for size in shape[2:])]), 0.3)
    places = ints(d.sample(range(math.prod(shape)), math.prod(shape))).reshape(shape)
    return d.node(d.array(shape), places, wanted, kernel_shape=kernel, strides=strides, pads=pads)


def _einsum(d):
    """Up to four operands, with letters that are summed, kept or shared in any way."""
    sizes, lead = {c: d.randint(1, 3) for c in "abcDE"}, d.shape(0, 2) * d.chance(0.3)
    terms = ["".join(d.sample([*sizes], d.randint(0, 3))) for _ in range(d.randint(1, 4))]
    used, dots = sorted({*"".join(terms)}), "..." * bool(lead)
    result = d.maybe(f"->{dots}" + "".join(d.sample(used, d.randint(0, len(used)))), 0.7) or ""
    shapes = [[size if d.chance(0.8) else 1 for size in lead] + [sizes[c] for c in term] for term in terms]
    return d.node(*map(d.array, shapes), equation=",".join(dots + term for term in terms) + result)


_DRAWS = DRAWS | {
    "Col2Im": _col2im,
    "Einsum": lambda d: d.choice((_einsum, DRAWS["Einsum"]))(d),
    "MaxUnpool": _max_unpool,
}
#: For each operator: its opsets, and of 60 nodes, how many each rule must lower.
EXPECTED = {
    "Col2Im": ((18,), {"lower-col2im": 55}),
    "CumSum": ((11, 14), {"lower-running": 40}),
    "DequantizeLinear": ((10, 13, 21), {"lower-dequantize": 55}),
    "Einsum": ((12, 21), {"lower-einsum": 45}),
    "GatherElements": ((11, 21), {"lower-gather-elements": 60}),
    "GatherND": ((11, 21), {"lower-gather-nd": 45}),
    "GridSample": ((16, 20), {"lower-grid-sample": 35}),
    "MaxUnpool": ((11, 21), {"lower-max-unpool": 55}),
    "OneHot": ((11, 21), {"lower-one-hot": 55}),
    "Pad": ((13, 19), {"lower-negative-pad": 3, "lower-repeating-pad": 10}),
    "QuantizeLinear": ((11, 13, 21), {"lower-quantize": 55}),
    "Resize": ((11, 13, 19), {"lower-resize": 20, "lower-resize-nearest": 15, "lower-resize-signal": 3}),
}
_TYPES = {"DequantizeLinear": DType.INT8, "OneHot": DType.INT64}


def drawn(op, seed):
    opsets = EXPECTED[op][0]
    return _DRAWS[op](Draw(op, opsets[seed % len(opsets)], _TYPES.get(op, DType.FLOAT32), seed))


def fired_on(op, seed):
    fed = range(4) if op == "Einsum" else (0, 1) if op.startswith(("Gather", "Max")) and seed % 3 else (0,)
    return checked(drawn(op, seed), fed=fed, dynamic=(0,) * (seed % 5 < 2))


@current
@pytest.mark.parametrize("op", EXPECTED)
def test_a_lowering_agrees_with_onnxruntime_on_drawn_nodes(op):
    fired = Counter(name for seed in range(60) for name in fired_on(op, seed))
    assert not Counter(EXPECTED[op][1]) - fired, fired


def _complex(x):
    return x[..., 0].astype(complex) + (1j * x[..., 1] if x.shape[-1] == 2 else 0)


def _parts(z):
    return f32(np.stack([z.real, z.imag][: 1 + np.iscomplexobj(z)], -1))


def test_a_dft_agrees_with_numpy():
    """onnxruntime's own kernel is less accurate than the lowering."""
    kinds = [(np.fft.fft, 0, 0, 1), (np.fft.fft, 0, 0, 2), (np.fft.ifft, 1, 0, 2), (np.fft.rfft, 0, 1, 1)]
    for seed in range(60):
        d = Draw("DFT", (17, 20)[seed % 2], DType.FLOAT32, seed)
        transform, inverse, onesided, parts = d.choice([*kinds, (np.fft.irfft, 1, 1, 2)])
        x = d.array([2, *(d.randint(2, 7) for _ in range(d.randint(1, 2))), parts])
        axis, length = d.maybe(d.randrange(1, x.ndim - 1) - x.ndim * d.chance()), d.maybe(d.randint(1, 9))
        operands = [None if n is None else ints(n) for n in (length, axis)]
        node = d.node(x, *operands, axis=axis, inverse=inverse, onesided=onesided)
        signal = _complex(x) if parts == 2 else _complex(x).real
        wanted = transform(signal, length, (axis or (1 if d.opset < 20 else -2)) % x.ndim)
        assert checked(node, _parts(wanted), dynamic=(0,)) == ["lower-dft"], str(node)


def test_an_stft_agrees_with_numpy():
    for seed in range(30):
        d = Draw("STFT", 17, DType.FLOAT32, seed)
        length, step, onesided = d.randint(1, 8), d.randint(1, 4), d.randrange(2)
        x, window = d.array([2, d.randint(8, 20), 1 if onesided else d.randint(1, 2)]), d.maybe(rand(length))
        node = d.node(
            x, ints(step), window, d.maybe(ints(length), 1 if window is None else 0.5), onesided=onesided
        )
        frames = np.lib.stride_tricks.sliding_window_view(_complex(x), length, 1)[:, ::step]
        wanted = np.fft.fft(frames * (1 if window is None else window))[..., : length // (1 + onesided) + 1]
        assert checked(node, _parts(wanted), dynamic=(0, 1)) == ["lower-stft"], str(node)


_NONE = np.zeros((0, 1, 2), np.int64)
DYNAMIC = {
    "rows that are empty": (Node("GatherND", 13, [rand(2, 3, 0), ints([[1, -1]])]), (2,)),
    "blocks that are empty": (Node("GatherND", 14, [rand(2, 3, 0, 2), ints([[1, -1]])]), (0, 2)),
    "blocks": (Node("GatherND", 14, [rand(2, 3, 4, 2), ints([[1, -1], [-2, 0]])]), (0, 1, 2)),
    "every axis": (Node("GatherElements", 13, [rand(2, 3), ints([[-1, 0], [2, 1]])], {"axis": 1}), (0, 1)),
    "several turns": (Node("Pad", 19, [rand(2, 3), ints([0, 2, 5, 7])], {"mode": "wrap"}), (0, 1)),
    "an empty batch": (Node("MaxUnpool", 11, [f32(_NONE), _NONE], {"kernel_shape": (2,)}), (0, 2)),
    "sizes that are not known to be equal": (Node("Einsum", 13, [rand(2, 3), rand(3)], {"equation": "ij,j"}), (1,)),
    "a size of 1 that is summed": (Node("Einsum", 13, [rand(2, 1), rand(3)], {"equation": "ij,j"}), (1,)),
}  # fmt: skip


@current
@pytest.mark.parametrize("name", DYNAMIC)
def test_a_lowering_serves_dynamic_sizes(name):
    node, dynamic = DYNAMIC[name]
    assert checked(node, dynamic=dynamic)


def test_a_resize_may_take_its_batch_from_the_input():
    text = """(float[n, 2, 3] x) => (float[] y) {
        all = Shape(x) lead = Slice(all, zero, two) sizes = Concat<axis=0>(lead, five) y = Resize<mode="linear">(x, , , sizes)
    }"""
    model, feed = parse(text, zero=ints([0]), two=ints([2]), five=ints([5])), {"x": rand(4, 2, 3)}
    found = lowered(model)
    assert [*found] == ["lower-resize-signal", "lower-resize"]
    for right in found.values():
        np.testing.assert_allclose(result_of(to_proto(right), feed), result_of(model, feed), 1e-5, 1e-5)


@pytest.mark.parametrize(
    "node",
    [
        Node("Trilu", 14, [np.zeros((1024, 1024), np.float32)]),
        Node("GatherElements", 13, [np.zeros((512, 512, 1), t) for t in (np.float32, np.int64)], {"axis": 2}),
        Node("MaxUnpool", 11, [rand(1, 1, 1), ints([[[0]]]), ints([1, 1, 2**20])], {"kernel_shape": (2,)}),
    ],
    ids=lambda node: node.op,
)
def test_a_lowering_stores_nothing_as_large_as_its_result(node):
    (right,) = lowered(model_of(node, fed=(0, 1))[0]).values()
    assert sum(v.const.nbytes for v in right.constants()) < 2**16


@needs_onnxruntime("1.32", "some of the cases have the newest opsets")
@pytest.mark.xdist_group("node cases")
def test_the_node_tests_of_onnx_are_lowered():
    ops, missed = {"Col2Im", "DFT", "OneHot", "Resize", "ReverseSequence", "STFT", "TensorScatter"}, []
    for case in cases():
        if (
            len(nodes := case.model.graph.node) == 1
            and nodes[0].op_type in ops
            and "bfloat16" not in case.name
        ):
            model, feed = with_constant_inputs(case.model, feed_of(case), keep=1)
            missed += [case.name] * (not (found := lowered(model)))
            for name, right in found.items():
                (got,), (wanted,) = session(to_proto(right)).run(None, feed), case.data_sets[0][1]
                # A frequency that cancels to 0 keeps the rounding of its terms.
                atol = 1e-6 * abs(wanted).max() if name in ("lower-dft", "lower-stft") else case.atol
                assert agrees(wanted, got, replace(case, atol=atol)), (name, case.name)
    assert missed == []


_ODD_INTEGERS = (0, -1, -7, 3, 2**20, 2**31, 2**63 - 1, -(2**63))
_ODD_FLOATS = (0, -1, 1e-30, 1e6, 3e38, math.inf, math.nan)


def _odd(d, given):
    """An operand or attribute with another number, length, rank, type or word."""
    if isinstance(given, str):
        return d.choice(("", "?", given[1:], given + ",", given + given, given.replace("->", "->z")))
    if isinstance(given, int | float):
        return type(given)(d.choice(_ODD_FLOATS if isinstance(given, float) else _ODD_INTEGERS))
    x = np.array(given)
    if x.size and x.dtype in (np.float32, np.int64) and d.chance(0.6):
        x.flat[d.randrange(x.size)] = d.choice(_ODD_FLOATS if x.dtype.kind == "f" else _ODD_INTEGERS)
    elif isinstance(given, tuple) or d.chance():
        x = np.resize(x, d.choice((0, 1, x.size + 1, 70)))
    else:
        x = d.choice(
            (x[None], x.astype(str).astype(object), np.ones_like(x, bool), np.ones_like(x, np.float32))
        )
    return tuple(x.tolist()) if isinstance(given, tuple) else x


def odd_model(op, seed):
    d = Draw(op, 20, DType.FLOAT32, seed)
    signals = {
        "DFT": d.node(rand(2, 4, 2), ints(4), ints(1), inverse=1, onesided=seed % 2),
        "STFT": d.node(rand(2, 8, 1), ints(2), rand(4), ints(4), onesided=1),
    }
    node = signals.get(op) or drawn(op, seed)
    entries = {k: x for k, x in (*enumerate(node.inputs), *node.attrs.items()) if x is not None}
    key = d.choice([*entries])
    entries[key] = _odd(d, entries[key])
    inputs = [entries.get(k) for k in range(len(node.inputs))]
    model, _ = model_of(replace(node, inputs=inputs, attrs={name: entries[name] for name in node.attrs}))
    if (sizes := model.graph.input[0].type.tensor_type.shape.dim) and d.chance(0.3):
        d.choice(sizes).dim_value = d.choice((0, 2**20, 2**40, 2**63 - 1))
    return model


@pytest.mark.parametrize("op", [*EXPECTED, "DFT", "STFT"])
def test_an_odd_node_raises_nothing_and_gets_no_huge_constant(op):
    for seed in range(60):
        with warnings.catch_warnings(action="error"), suppress(ModelError):
            for right in lowered(odd_model(op, seed)).values():
                assert sum(v.const.nbytes for v in right.constants()) < 2**28, seed
