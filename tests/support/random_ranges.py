"""Is any value that onnxruntime computes outside its range?

`python tests/support/random_ranges.py FIRST COUNT` tries many random graphs; the test suite tries a few.
"""

import sys
from collections import Counter
from contextlib import suppress
from functools import cache
from itertools import product
from random import Random

import numpy as np
from node_cases import feed_of, with_constant_inputs
from random_graphs import Grafted, M, N, random_model

from graphopt.formats.onnx.functions import inline_functions
from graphopt.formats.onnx.read import from_proto
from graphopt.graph.dtypes import FLOATS, INTEGERS, LARGEST, DType
from graphopt.graph.inference import infer
from graphopt.graph.ir import Graph, Model, Port
from graphopt.graph.ranges.analysis import Analysis
from graphopt.graph.records import BROADCASTING, RECORDS, REDUCTIONS, UNARY
from graphopt.graph.shapes.facts import UnknownError
from graphopt.proofs.instances import Slot
from graphopt.rewrites.language.parse import parse_rules
from graphopt.rewrites.language.syntax import Operator, Variadic
from graphopt.runtimes.program import compile_model
from graphopt.runtimes.runtime import CrashError, Runtime
from graphopt.runtimes.session import RunError, Session

NOT_RUN = "onnxruntime does not run it"
SHAPES = [(4, 16), (2, 3, 4), (N, 16), (N, M, 5), (3, 70), (2, 2, 5, 4), (N, 3, 6), (1,)]
TYPES = [DType.FLOAT32] * 7 + [DType.FLOAT16] * 2 + [DType.FLOAT64, DType.INT32, DType.INT64]
# The formulas whose relations the analysis knows, and near misses of them. Only the left sides are used.
FORMULAS = """
pattern top(x) = ReduceMax(x, axes=[-1] | [0]) | Unsqueeze(ReduceMax(x, axes=[-1], keepdims=0), [-1])
pattern bottom(x) = ReduceMin(x, axes=[-1] | [0])
pattern total(x) = ReduceSum(x, axes=[-1] | [0]) | ReduceMean(x, axes=[-1]) | ReduceMax(x, axes=[-1])
pattern square(x) = Mul(x, x) | Pow(x, 2) | Abs(x) | Mul(x, Identity(x)) | Mul(x, Neg(x))
pattern small(x) = Add(x, 0.00001 | 1e-12 | 1e-30 | 1 | -0.00001) | Max(x, 1e-12 | 0.5) | Clip(x, 1e-12) | x
pattern zero(x) = Equal(x, 0 | 1) | Less(Abs(x), 0.001) | Greater(x, 0 | 2.5) | LessOrEqual(x, 0) | IsNaN(x) | IsInf(x)
pattern risky(x) = Log(x) | Sqrt(x) | Reciprocal(x) | Div(Sin(x), x) | Div(1, Sub(1, x)) | Acos(x) | Exp(x) | x
a: Div(e := Exp(Sub(x, top(x))), total(e)) => x
b: Log(total(Exp(Sub(x, top(x) | bottom(x))))) => x
c: Div(x | Tanh(x), Sqrt(small(total(square(x)))) | small(total(square(x))) | small(Abs(x))) => x
d: Mul(x, Reciprocal(Sqrt(small(total(square(x))))) | Pow(small(total(square(x))), -0.5)) => x
e: Div(x, small(ReduceL2(x, axes=[-1]) | ReduceL1(x, axes=[-1]))) => x
f: Div(c := Sub(x, ReduceMean(x, axes=[-1])), Sqrt(small(ReduceMean(square(c), axes=[-1])))) => x
g: Div(Sub(x, bottom(x)), small(Sub(top(x), bottom(x)))) => x
h: Where(zero(x), 1, risky(x)) | Where(zero(x), risky(x), 1) | Where(Not(zero(x)), risky(x), x) => x
i: risky(Where(zero(x) | And(zero(x), zero(x)) | Or(zero(x), zero(x)), 1 | -inf | x, x)) => x
j: Where(Equal(d := Sub(x, 2.5 | 0.1), 0), 1, Div(1, d)) => x
k: Softmax(Where(zero(x), -inf | -10000, x) | Add(x, Where(zero(x), -inf, 0)) | x, axis=-1) => x
l: MatMul(Softmax(x, axis=-1), const(_) | _) | MatMul(x | Relu(x), const(_)) | MatMul(x, Abs(const(_))) => x
m: Sub(Max(x, y) | Add(x, Abs(y)) | Relu(x), Min(x, y) | x | Sub(x, Abs(y))) => x
n: Cast(Cast(risky(x), to=f16 | i32 | bool | f64 | u8), to=f32) => x
o: Pow(x | Abs(x), scalar(_) | 0.45 | -1 | 3 | y) | Mul(x, 1e30 | 1e-30 | 300 | 0) => x
p: Where(IsNaN(Sub(y := risky(x), y)), 0, y) | Where(Greater(x, y), Sub(x, y), 0) => x
r: risky(Add(Sub(square(x), x) | Mul(x, Tanh(x)) | Add(x, Sqrt(Add(square(x), 1))), 1 | 0.26 | 0.001)) => x
q: Div(1, Where(Equal(s := total(Cast(zero(x), to=f32)), 0), 1, s)) => x
"""


@cache
def patterns():
    plain = UNARY | BROADCASTING | REDUCTIONS
    singles = {op: Operator(frozenset({op}), None, (Variadic(None),), {}, "_") for op in sorted(RECORDS)}
    singles = {op: pattern for op, pattern in singles.items() if RECORDS[op].range and op != "NanToNum"}
    formulas = [rule.pattern for rule in parse_rules(FORMULAS)]
    return formulas, [singles[op] for op in singles if op in plain], [*singles.values()]


def numeric_model(rng):
    graph, opset = Graph(), rng.choice((11, 13, 17, 18, 20, 23))
    slot, wanted = Slot(rng.choice(TYPES), rng.choice(SHAPES)), rng.randint(2, 14)
    for _ in range(30):
        instance = Grafted(graph, opset, rng, {}, slot.dtype if slot.dtype in FLOATS else DType.FLOAT32)
        try:
            value = instance.root(rng.choice(rng.choice(patterns())), slot)
            slot = Slot(value.dtype, value.shape) if value.dtype in TYPES and value.shape else slot
        except UnknownError:
            instance.draft.discard()
        if len(graph.nodes) >= wanted:
            break
    for k, value in enumerate(v for node in graph.nodes for v in node.outputs if not v.uses and v.dtype):
        graph.add_output(value, Port(f"out{k}", value.dtype))
    return Model(graph, {"": opset}, 10)


def random_bounds(dtype, rng):
    if dtype not in FLOATS:
        low, high = rng.choice([(0, 1), (1, 9), (0, 100), (-5, 5), (0, 2**31 - 1), (-(2**62), 2**62)])
        limits = (np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max) if dtype in INTEGERS else (0, 1)
        return max(low, limits[0]), min(high, limits[1])
    size = min(rng.choice((1, 1, 3, 3, 20, 100, 255, 3e4, 1e-3, 1e-20, 1e-40, 1e19, 3e38)), LARGEST[dtype])
    low, high = rng.choice([(-1, 1), (-1, 1), (0, 1), (-1, 0), (0.5, 1), (0.999, 1), (-1, -0.1), (-0.1, 1)])
    return low * size, high * size


def values_within(bounds, dtype, shape, rng):
    """Corners, level rows, numbers near zero and near each other, and plain ones."""
    low, high = map(float, bounds)
    plain = low + (high - low) * rng.random(shape)
    level = low + (high - low) * rng.random((*shape[:-1], 1) if shape else ())
    found = [
        plain,
        rng.choice([low, high], shape),
        rng.choice([low, high, 0.0, -0.0, 1.0, 2.5, 0.1], shape),
        np.full(shape, rng.choice([low, high, 0.0])),
        level * (1 + rng.choice([0, 1e-7, 1e-3]) * rng.integers(-2, 3, shape)),
        plain * 10.0 ** -rng.uniform(0, 45, shape),
        plain * 10.0 ** -rng.uniform(0, 30),
        plain * (rng.random(shape) < 0.15),
    ][rng.integers(8)]
    return np.asarray(np.clip(found, low, high)).astype(dtype.numpy)


def escapes(found, array):
    """What an array shows that its range rules out."""
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "biuf" or not array.size:
        return None
    x = array.astype(np.float64)
    if np.broadcast_shapes(x.shape, found.low.shape, found.high.shape, found.nan.shape) != x.shape:
        return f"bounds of shape {found.low.shape} for a value of shape {x.shape}"
    tests = {
        "a NaN": np.isnan(x) & ~found.nan,
        "too low": x < found.low,
        "too high": x > found.high,
        "too near 0": (abs(x) < found.least) | ((x != 0) & (abs(x) < found.grain)),
    }
    if rows := found.rows:
        is_number = ~np.isnan(x).any(rows.axes, keepdims=True)
        tests["no peak"] = is_number & (x.max(rows.axes, keepdims=True) < rows.peak)
        tests["too large a sum"] = is_number & (x.sum(rows.axes, keepdims=True) > rows.total)
    for name, wrong in tests.items():
        if wrong.any():
            at = tuple(np.argwhere(np.broadcast_to(wrong, x.shape))[0])
            low, high = (np.broadcast_to(end, x.shape)[at] for end in (found.low, found.high))
            return f"{name}: {x[at]!r} for {low!r} to {high!r}"
    return None


def first_escape(model, bounds, feeds):
    """The model is inferred. Returns a sentence, `NOT_RUN`, or None if every value kept to its range."""
    values = [v for node in model.graph.nodes for k, v in enumerate(node.outputs) if k not in node.omitted]
    values = [value for value in values if value.dtype]
    for k, value in enumerate(values):
        value.name = value.name or f"value {k}"
    analysis, outcome = Analysis(model, bounds), NOT_RUN
    session = Session(compile_model(model, [value.name for value in values]))
    for feed in feeds:
        try:
            arrays = session.run(feed)
        except RunError:
            continue
        outcome = None
        for value in values:
            if escape := escapes(analysis.of(value), arrays.get(value.name)):
                node = value.producer
                operands = [
                    (str(x.dtype), x.shape, analysis.of(x).lowest, analysis.of(x).highest)
                    for x in node.inputs
                    if x
                ]
                return f"{node.op} {node.attrs} in opset {model.opset} gives {escape}, from {operands}"
    return outcome


def _fault(worker, seed):
    rng, generator = Random(seed), np.random.default_rng(seed)
    model = numeric_model(rng) if seed % 4 else from_proto(random_model(seed)[0])
    infer(model)
    ports = model.graph.input_ports
    if not model.graph.outputs or any(port.shape is None for port in ports):
        return NOT_RUN
    bounds = {port.name: random_bounds(port.dtype, rng) for port in ports}

    def feed(turn):
        sizes = [
            tuple(d if isinstance(d, int) and d else (1, 3, 2, 40)[turn % 4] for d in p.shape) for p in ports
        ]
        return {
            p.name: values_within(bounds[p.name], p.dtype, s, generator)
            for p, s in zip(ports, sizes, strict=True)
        }

    try:
        with np.errstate(all="ignore"):
            return first_escape(model, bounds, map(feed, range(24)))
    except RunError:
        return NOT_RUN


def node_case_fault(worker, proto, feed, constant_weights):
    """One of ONNX's node tests, with its floats anywhere between those of its data, or in a wider range."""
    rng = np.random.default_rng(0)
    model = from_proto(with_constant_inputs(proto, feed, keep=1)[0] if constant_weights else proto)
    inline_functions(model)
    infer(model)
    given = {port.name: np.asarray(feed[port.name]) for port in model.graph.input_ports}
    if not all(x.dtype.kind in "biuf" and x.size and np.isfinite(x).all() for x in given.values()):
        return NOT_RUN
    outcome = NOT_RUN
    for scale in (1, 30):
        bounds = {name: (float(x.min()), float(x.max())) for name, x in given.items()}
        # The first input is the data. A later float may be a scale or a count, which must stay as it is.
        varied = [
            name for k, (name, x) in enumerate(given.items()) if x.dtype.kind == "f" and (not k or x.size > 8)
        ]
        varied = varied if model.graph.nodes and "Range" not in model.operator_counts() else []
        bounds |= {name: (bounds[name][0] * scale, bounds[name][1] * scale) for name in varied}
        feeds = [
            given | {n: values_within(bounds[n], DType.of(given[n]), given[n].shape, rng) for n in varied}
            for _ in range(8)
        ]
        with np.errstate(all="ignore"), suppress(RunError):
            if (outcome := first_escape(model, bounds, feeds)) is not None:
                break
    return outcome


def _reported(runtime, function, *arguments):
    """A crash of onnxruntime is no finding, but an exception of ours is."""
    try:
        return runtime.call(function, *arguments)
    except CrashError as crash:
        return str(crash) if "exit status" in str(crash) else NOT_RUN


def node_case_faults(cases):
    with Runtime() as runtime, runtime.impatient():
        for case, constant_weights in product(cases, (False, True)):
            if all(isinstance(x, np.ndarray | np.generic) for x in feed_of(case).values()):
                yield (
                    case.name,
                    _reported(runtime, node_case_fault, case.model, feed_of(case), constant_weights),
                )


def faults(seeds):
    """Each seed's fault, `NOT_RUN` or None. onnxruntime crashes on some graphs, so it runs apart."""
    with Runtime() as runtime, runtime.impatient():
        for seed in seeds:
            yield _reported(runtime, _fault, seed)


if __name__ == "__main__":
    from random_ranges import faults  # the worker must find this module by its name

    first, count = map(int, sys.argv[1:])
    counts = Counter()
    for seed, fault in enumerate(faults(range(first, first + count)), first):
        counts[fault if fault in (None, NOT_RUN) else "escaped"] += 1
        if fault not in (None, NOT_RUN):
            print(seed, fault, flush=True)
    print(f"{counts[None]} kept to their ranges, {counts['escaped']} did not, {counts[NOT_RUN]} do not run")
    sys.exit(bool(counts["escaped"]))
