"""Make single edits to models, and see whether `graphopt verify` notices.

    python tests/support/mutations.py FIRST COUNT [MODEL.onnx ...]

The models are random graphs, a few small networks, and any that are named, which need input sets in
MODEL.0.npz. The judge is plain onnxruntime on many inputs, among them some that aim at the edit.
"""

import sys
import tempfile
from collections import Counter
from pathlib import Path
from random import Random

import numpy as np
import onnx
from models import f32, i64, parse, rand, session
from onnx import numpy_helper
from random_graphs import random_model

from graphopt.formats.onnx.read import from_proto
from graphopt.parity.check import compare_models
from graphopt.parity.verdict import Settings
from graphopt.runtimes.runtime import Runtime

ENCODER = Path(__file__).parents[2] / "fixtures" / "encoder.onnx"
CLASSIFIER = """(float[b,3,h,w] x) => (int64[b,1] label, float[b,40] scores) {
    c = Conv<pads=[1,1,1,1]>(x, kernel, bias)  n = BatchNormalization<epsilon=1e-5>(c, gain, bias, mean, gain)
    r = Clip(n, zero, six)  p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r)  l = LeakyRelu<alpha=0.1>(p)
    g = GlobalAveragePool(l)  f = Flatten(g)  z = Gemm<alpha=1.0>(f, classes)  scores = Softmax<axis=1>(z)
    label = ArgMax<axis=1>(z) }"""
DECODER = """(int64[b,n] ids, int64[b,n] mask, bool greedy, int64 mode) => (float[b,?,8] y) {
    e = Gather(table, ids)  len = Shape<start=1>(ids)  at = Slice(places, first, len)  h = Add(e, at)
    u = LayerNormalization<epsilon=1e-5>(h, gain)  t = Transpose<perm=[0,2,1]>(u)  s = MatMul(u, t)
    m = Cast<to=9>(mask)  mu = Unsqueeze(m, second)  w = Where(mu, s, low)  p = Softmax<axis=-1>(w)
    a = MatMul(p, h)  size = Size(len)  count = ReduceSum<keepdims=0>(len)  long = Greater(count, hundred)
    v = If(long) <then_branch = far () => (float[b,n,8] v1) { d = Mul(a, half)  v1 = Tanh(d) },
                  else_branch = near () => (float[b,n,8] v2) { v2 = Relu(a) }>
    hot = Div(v, half)  q = Where(greedy, hot, v)  third = Equal(mode, three)  o = Sigmoid(q)
    z = Where(third, o, q)  y = Slice(z, window, end, second) }"""
SWAPS = [
    {"Add", "Sub", "Mul", "Max", "Min"},
    {"Relu", "Abs", "Tanh", "Sigmoid", "Neg", "Erf"},
    {"Greater", "GreaterOrEqual", "Less", "Equal"},
    {"ReduceMax", "ReduceMin", "ReduceSum", "ReduceMean"},
    {"And", "Or", "Xor"},
    {"Floor", "Ceil", "Round"},
]


def small_networks():
    classifier = parse(
        CLASSIFIER, kernel=rand(8, 3, 3, 3), bias=rand(8, seed=1), gain=abs(rand(8, seed=2)) + 0.5,
        mean=rand(8, seed=3), classes=rand(8, 40) / 4, zero=f32(0), six=f32(6),
    )  # fmt: skip
    decoder = parse(
        DECODER, table=rand(3000, 8), places=rand(300, 8), gain=rand(8), first=i64([0]), second=i64([1]),
        low=f32(-1e9), half=f32(0.5), hundred=i64(100), three=i64(3000), window=i64([-200]), end=i64([2**62]),
    )  # fmt: skip
    return [classifier, decoder, onnx.load(ENCODER)]


def graphs(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            yield from graphs(attribute.g) if attribute.HasField("g") else ()


def tensors(graph):
    values = (
        a.t for node in graph.node if node.op_type == "Constant" for a in node.attribute if a.HasField("t")
    )
    return [
        t for t in (*graph.initializer, *values) if t.data_type in (1, 2, 3, 6, 7, 11) and 0 not in t.dims
    ]


def edit_weight(graph, rng, notes):
    tensor = rng.choice([t for t in tensors(graph) if np.prod(t.dims) > 8])
    array = numpy_helper.to_array(tensor).copy()
    row = rng.randrange(len(array))
    place = row if rng.random() < 0.7 else (row, *(rng.randrange(size) for size in array.shape[1:]))
    array[place] = rng.choice((array[place] * 0, array[place] * 2, array[place] + 1))
    tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    notes.append(row)
    return f"row {row} of {tensor.name}"


def edit_constant(graph, rng, notes):
    tensor = rng.choice([t for t in tensors(graph) if np.prod(t.dims) <= 8])
    array = numpy_helper.to_array(tensor).copy()
    old = array.flat[place := rng.randrange(array.size)].item()
    new = rng.choice(
        (old * 1.01, old * 10, old + 0.5, 0) if isinstance(old, float) else (old + 1, old - 1, old // 2)
    )
    with np.errstate(over="ignore"):
        array.flat[place] = new
    tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    notes += [old, new, (old + new) / 2]
    return f"{tensor.name} from {old} to {new}"


def edit_attribute(graph, rng, notes):
    node = rng.choice([n for n in graph.node if n.op_type not in ("Constant", "If", "Loop") and n.attribute])
    attribute = rng.choice(node.attribute)
    if attribute.type == attribute.FLOAT:
        attribute.f *= rng.choice((1.05, 10, 0.01))
    elif attribute.type == attribute.INT:
        attribute.i = (
            rng.choice((6, 7, 10, 11)) if attribute.name == "to" else attribute.i + rng.choice((1, -1))
        )
    else:
        attribute.ints[:] = rng.sample([*attribute.ints], len(attribute.ints))
    return f"{attribute.name} of {node.op_type} {node.output[0]}"


def edit_operand(graph, rng, notes):
    index = rng.choice([k for k, node in enumerate(graph.node) if node.input])
    node = graph.node[index]
    if len(node.input) > 1 and rng.random() < 0.4:
        node.input[-2], node.input[-1] = node.input[-1], node.input[-2]
    else:
        near = [
            name for other in graph.node[max(index - 5, 0) : index] for name in (*other.input, *other.output)
        ]
        node.input[rng.randrange(len(node.input))] = rng.choice(near)
    return f"an operand of {node.op_type} {node.output[0]}"


def edit_operator(graph, rng, notes):
    node, family = rng.choice([(node, ops) for node in graph.node for ops in SWAPS if node.op_type in ops])
    old, node.op_type = node.op_type, rng.choice(sorted(family - {node.op_type}))
    return f"{old} {node.output[0]} to {node.op_type}"


def edit_branch(graph, rng, notes):
    branch = rng.choice([*graphs(graph)][1:])
    return "in a branch, " + rng.choice((edit_constant, edit_operand, edit_operator))(branch, rng, notes)


EDITS = (edit_weight, edit_constant, edit_attribute, edit_operand, edit_operator, edit_branch)


def feeds(model, notes, samples, rng):
    """Inputs of many sizes and magnitudes. `notes` are the numbers and rows that the edit is about."""
    counts = [abs(int(n)) + 1 for n in notes if 1 < abs(n) < 500]
    for turn in range(6 if samples else 60):
        sizes, feed = {}, {}
        for port in model.graph.input:
            kind = port.type.tensor_type
            dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
            length = (3, 1, 8, 25, 150, 250, *counts)[turn % (6 + len(counts))]
            shape = [
                d.dim_value
                or sizes.setdefault(
                    d.dim_param,
                    2 if d.dim_param in ("b", "batch") else min(length, 30 if d.dim_param in "hwm" else 500),
                )
                for d in kind.shape.dim
            ]
            if samples:
                x = samples[port.name] * (1 if dtype.kind != "f" else (1, 1, 3, 1e-3, 30, 0.1)[turn])
            elif dtype.kind == "f":
                x = rng.uniform(-1, 1, shape) * (2, 2, 8, 1e-3, 1000, 0.1, 50)[turn % 7]
            else:
                x = rng.integers(
                    0, 2 if dtype.kind == "b" or "mask" in port.name or "type" in port.name else 9, shape
                )
            x = np.array(x, dtype)
            marks = [
                n
                for n in (*notes, *[3000] * (x.ndim == 0))
                if abs(n) <= (1000 if dtype.kind == "f" else 2**31)
            ]
            if x.size and marks and turn % 2 and "mask" not in port.name and dtype.kind != "b":
                x.flat[rng.integers(x.size)] = np.array(rng.choice(marks)).astype(dtype)
            feed[port.name] = x
        yield feed


def differ(first, second, feed, share):
    """Whether the second fails where the first runs, or is off by this share of a result's size."""
    try:
        wanted = first.run(None, feed)
    except Exception:
        return False
    try:
        results = second.run(None, feed)
    except Exception:
        return True
    for a, b in zip(wanted, results, strict=True):
        if a.shape != b.shape or (a.dtype.kind != "f" and (a != b).any()):
            return True
        finite = np.isfinite(a)
        if a.dtype.kind == "f" and finite.any():
            with np.errstate(all="ignore"):
                if not (abs(a - b) <= share * (abs(a) + abs(a[finite]).max() * (share > 1e-4)))[finite].all():
                    return True
        if share < 1e-4 and not np.array_equal(a[~finite], b[~finite], equal_nan=True):
            return True
    return False


def mutant(seed, fixed):
    """A model, a valid copy with one edit, what the edit is, its numbers, and the model's sample inputs."""
    rng = Random(f"mutant {seed}")
    original, samples = rng.choice(fixed) if seed % 2 else (random_model(seed)[0], None)
    for _ in range(40):
        changed, notes = onnx.ModelProto(), []
        changed.CopyFrom(original)
        try:
            what = rng.choice(EDITS)(changed.graph, rng, notes)
            return original, changed, what, notes, samples, session(changed)
        except Exception:  # the model has no such place, or the edit leaves it invalid
            continue
    return None


def outcomes(seeds, paths=()):
    """For each seed: the edit, whether the judge saw it move an output, and the status."""
    fixed = [(model, None) for model in small_networks()]
    fixed += [(onnx.load(path), dict(np.load(Path(path).with_suffix(".0.npz")))) for path in paths]
    with Runtime() as runtime, tempfile.TemporaryDirectory() as folder:
        for seed in seeds:
            if (found := mutant(seed, fixed)) is None:
                continue
            original, changed, what, notes, samples, second = found
            first, saved = session(original), Path(folder, f"{seed}.npz")
            tried = feeds(original, notes, samples, np.random.default_rng(seed))
            moves = any(differ(first, second, feed, 2e-4) for feed in tried)
            verdict = compare_models(
                from_proto(original), from_proto(changed), Settings(save_inputs=saved), runtime
            )
            status = verdict.status
            if status == "mismatch" and saved.exists():
                shown = differ(first, second, dict(np.load(saved)), 1e-5)
                moves, status = moves or shown, status if shown else "mismatch that its inputs do not show"
            yield seed, f"{what}: {verdict.reason}", moves, status


if __name__ == "__main__":
    start, count = map(int, sys.argv[1:3])
    total = Counter()
    for seed, what, moves, status in outcomes(range(start, start + count), sys.argv[3:]):
        total[f"{'move an output' if moves else 'were not seen to'}, and are {status}"] += 1
        if status != "mismatch" and (moves or status != "verified"):
            print(seed, "moves" if moves else "still", status, what[:300], flush=True)
    print(*(f"{number} {what}" for what, number in sorted(total.items())), sep="\n")
    sys.exit(bool(total["move an output, and are verified"]))
