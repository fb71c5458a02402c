"""Random well-typed graphs, made of the rules' own left sides and of single operators, and their judge.

`python tests/support/random_graphs.py FIRST COUNT` tries many; the test suite tries a few.
"""

import sys
from contextlib import suppress
from dataclasses import replace
from functools import cache
from random import Random

import numpy as np
import onnx
from models import default_session, session

from graphopt.errors import UsageError
from graphopt.formats.onnx.read import from_proto
from graphopt.formats.onnx.write import to_proto
from graphopt.graph import dims
from graphopt.graph.dtypes import FLOATS, DType
from graphopt.graph.inference import infer
from graphopt.graph.ir import Graph, Model, Port, constant
from graphopt.graph.shapes.facts import UnknownError
from graphopt.graph.tensor import Tensor
from graphopt.parity.releases import installed
from graphopt.proofs import samples
from graphopt.proofs.instances import Instance, Slot
from graphopt.rewrites import catalog
from graphopt.rewrites.language.parse import parse_rules
from graphopt.rewrites.language.syntax import Operator, Rule, Variadic, parts
from graphopt.runtimes.runtime import CrashError, Runtime
from graphopt.runtimes.stepper import prepared
from graphopt.transform import Request, transform

EXCUSED = "the original crashes onnxruntime, overflows, or amplifies its own rounding"
N, M = dims.symbol("named", "n"), dims.symbol("named", "m")
SHAPES = [(2, 3, 4), (N, 4), (N, M, 4), (N, 1, 6), (3, 3), (N, 2, 3, 4), (5,), (1, 2, M, 3)]
TYPES = [DType.FLOAT32] * 6 + [DType.INT64] * 2 + [DType.INT32, DType.BOOL, DType.FLOAT64]
# What exporters write for sizes. Only the left sides are used.
SHAPE_IDIOMS = """
a: Reshape(x, Concat(Unsqueeze(Gather(Shape(x), 0), [0]), [-1], axis=0)) => x
b: Reshape(Flatten(x, axis=_), Shape(x), allowzero=0 | 1) => x
c: Reshape(x, Concat(Slice(Shape(x), [0], [-1]), [2, -1], axis=0), allowzero=0 | 1) => x
d: Expand(Slice(x, [0], [1], [0]), Shape(x)) => x
e: Add(x, ConstantOfShape(Shape(x))) => x
f: Slice(x, [0], Sub(Gather(Shape(x), [0]), 1), [0]) => x
g: Range(0, Gather(Shape(x), -1 | 0), 1 | 2) => x
h: Reshape(x, Concat(Gather(Shape(x), [-1]), ReduceProd(Slice(Shape(x), [0], [-1])), axis=0), allowzero=1) => x
i: Expand(x, Where(Equal(s := Concat([2], Shape(x), axis=0), -1), 1, s)) => x
j: Div(Mul(Shape(x), 3), 2) | Mod(Shape(x), 2) | Max(Sub(Shape(x), 2), 1) | Size(x) => x
k: Concat(x, x, axis=_) | Concat(Slice(x, [0], [1], [-1]), Slice(x, [1], [end_of_axis], [-1]), axis=-1) => x
l: Reshape(x, Concat(Gather(Shape(x), [1]), Gather(Shape(x), [0]), [-1], axis=0)) => x
m: Slice(x, [0], Cast(Ceil(Div(Mul(Cast(Gather(Shape(x), [0]), to=1), 3 | 7), 5)), to=7), [0]) => x
n: Cast(Floor(Mul(Div(Cast(Shape(x), to=1), 3 | 7), 21)) | Div(Div(Cast(Shape(x), to=1), 0.1), 10), to=7) => x
o: Cast(Div(Mul(Cast(Shape(x), to=6), 1000000000), 1000000000 | 3), to=7) => x
"""


@cache
def patterns():
    rules = [r for r in catalog.everything() if isinstance(r, Rule) and r.topic != "types"]
    ops = sorted({op for r in rules for p in parts(r.pattern) if isinstance(p, Operator) for op in p.ops})
    singles = [Operator(frozenset({op}), None, (Variadic(None),), {}, "_") for op in ops]
    return rules, parse_rules(SHAPE_IDIOMS), singles


@cache
def selection(rule_file):
    return catalog.select(rule_files=[rule_file] if rule_file else [])


class Grafted(Instance):
    """An instance whose inputs are, where they can be, values that the graph has already."""

    def new_input(self, name, dtype, shape):
        values = [*self.graph.inputs, *(v for node in self.graph.nodes for v in node.outputs)]
        fitting = [v for v in values if (v.dtype, v.shape) == (dtype, shape)]
        if fitting and self.rng.random() < 0.9:
            return fitting[-1] if self.rng.random() < 0.6 else self.rng.choice(fitting)
        return super().new_input(name, dtype, shape)


def random_model(seed):
    """A ModelProto that onnxruntime loads."""
    rng = Random(seed)
    while True:
        graph, opset = Graph(), rng.choice((11, 13, 15, 17, 18, 20, 23, 24))
        slot = Slot(rng.choice(TYPES), rng.choice(SHAPES))
        for _ in range(rng.randint(3, 9)):
            slot = _graft(graph, opset, rng, slot)
        values = [v for node in graph.nodes for v in node.outputs if v.dtype and v.shape is not None]
        for k, value in enumerate(v for v in values if not v.uses or rng.random() < 0.08):
            graph.add_output(value, Port(f"out{k}", value.dtype, (None,) * len(value.shape)))
        behaved = graph.outputs and _well_behaved(graph)
        graph = _in_branches(graph, rng) if behaved and rng.random() < 0.2 else graph
        if behaved and rng.random() < 0.2:
            _hide_ranks(graph, rng)
        proto = to_proto(Model(graph, {"": opset}, 10))
        try:
            onnx.checker.check_model(proto, full_check=True)
            if behaved:
                runner = session(proto)
                runner.run(None, _feed(graph.input_ports, samples.ordinary, 3, 2, np.random.default_rng(0)))
                return proto, runner
        except Exception:
            continue


def _in_branches(graph, rng):
    """The graph as both branches of an If, which capture its first nodes' results from outside."""
    outer, copies = Graph(), {}
    for value, port in zip(graph.inputs, graph.input_ports, strict=True):
        copies[value] = outer.add_input(port)
    graph.sort()
    nodes = [*graph.nodes]
    outer.copy_nodes(nodes[: (cut := rng.randrange(len(nodes)))], copies)
    branches = {}
    for name in ("then_branch", "else_branch"):
        branch, inner = branches.setdefault(name, Graph()), dict(copies)
        branch.copy_nodes(nodes[cut:], inner)
        branch.set_outputs(
            [(inner[v], port) for v, port in zip(graph.outputs, graph.output_ports, strict=True)]
        )
    ports = [*graph.output_ports]
    if rng.random() < 0.5:
        rows = outer.add_input(Port("rows", DType.FLOAT32, ("n", 2)))
        ports.append(Port("product", DType.FLOAT32, (None, 2)))
        for branch in branches.values():
            branch.add_output(_quantized_product(branch, rows, rng), ports[-1])
    known = constant(Tensor.of(rng.random() < 0.5))
    condition = known if rng.random() < 0.4 else outer.add_input(Port("choice", DType.BOOL, ()))
    results = outer.add("If", [condition], branches, outputs=len(ports)).outputs
    outer.set_outputs([*zip(results, ports, strict=True)])
    return outer


def _quantized_product(graph, rows, rng):
    """Drawn from few numbers, so that two branches often hold the same weights or scale."""
    weights = Tensor.of(np.full((2, 2), rng.choice((1, 2))), DType.UINT8)
    scale = Tensor.of(rng.choice((0.5, 0.25)), DType.FLOAT32)
    decoded = graph.add("DequantizeLinear", [constant(weights), constant(scale)])
    return graph.add("MatMul", [rows, decoded.output]).output


def _hide_ranks(graph, rng):
    """Pass some inputs through a Loop that leaves them as they are. Its results have no known rank."""
    for value, port in zip(graph.inputs, graph.input_ports, strict=True):
        if rng.random() < 0.7:
            body = Graph()
            body.add_input(Port("turn", DType.INT64, ()))
            for state in (Port("going", DType.BOOL, ()), replace(port, name="state")):
                copy = body.add("Identity", [body.add_input(state)]).output
                body.add_output(copy, replace(state, name=f"next_{state.name}"))
            loop = graph.add("Loop", [], {"body": body})
            value.replace_with(loop.output)
            loop.set_inputs([constant(Tensor.of(2, DType.INT64)), constant(Tensor.of(True)), value])


def _feed(ports, sample, n, m, rng):
    return {p.name: sample(p.dtype, tuple({"n": n, "m": m}.get(d, d) for d in p.shape), rng) for p in ports}


def _graft(graph, opset, rng, slot):
    rules, idioms, singles = patterns()
    source = rng.choice(rng.choice((rules, rules, rules, idioms, singles)))
    given = rng.choice(source.examples) if getattr(source, "examples", ()) and rng.random() < 0.5 else {}
    instance = Grafted(graph, opset, rng, given)
    try:
        value = instance.root(getattr(source, "pattern", source), slot)
        if any(
            v.dtype in (DType.FLOAT16, DType.BFLOAT16)
            for n in instance.draft.nodes
            for v in (*n.inputs, *n.outputs)
            if v
        ):
            raise UnknownError  # onnxruntime's own rounding of halves depends on the neighbouring nodes
    except UnknownError:
        instance.draft.discard()
        return slot
    return Slot(value.dtype, value.shape) if value.dtype and value.shape and rng.random() < 0.85 else slot


def _well_behaved(graph):
    """Without what has no defined result: a float that may be cast out of an integer's range, or a divisor of 0."""
    for node in graph.nodes:
        first = node.inputs[0] if node.inputs else None
        if (
            node.op in ("Cast", "CastLike")
            and first.dtype in FLOATS
            and node.output.dtype not in FLOATS | {DType.BOOL}
            and not _is_scaled_size(first)
        ):
            return False
        if node.op == "Expand" and len(node.inputs[1].shape or ()) != 1:
            return False  # ONNX wants a vector, though onnxruntime takes others
        if node.op in ("Div", "Mod", "Pow") and first.dtype not in FLOATS and node.inputs[1].const is None:
            return False
    if any(fault.invalid for fault in installed().faults([*graph.nodes], {})):  # later releases refuse these
        return False
    return all(port.dtype in TYPES or port.dtype.bits == 8 for port in graph.input_ports)


def _is_scaled_size(value):
    node = value.producer
    if node is None or node.op not in ("Cast", "Ceil", "Div", "Floor", "Gather", "Mul"):
        return node is not None and node.op == "Shape"
    ordinary = all(v.const is not None and (abs(v.const.array()) < 100).all() for v in node.inputs[1:])
    return (
        ordinary
        and (node.op != "Div" or node.inputs[1].const.array().all())
        and _is_scaled_size(node.inputs[0])
    )


def faults(seeds, rule_file=None):
    """Each seed's fault, `EXCUSED` or None. onnxruntime crashes on some originals, so it runs apart."""
    with Runtime() as runtime:
        for seed in seeds:
            try:
                yield runtime.call(_fault, seed, rule_file, True)
            except CrashError as crash:
                try:
                    runtime.call(_fault, seed, rule_file, False)
                    yield str(crash)
                except CrashError:
                    yield EXCUSED


def _fault(worker, seed, rule_file, rewrite):
    """Without `rewrite`, only the original runs."""
    proto, original = random_model(seed)
    chosen = selection(rule_file)
    result, log = _rewritten(proto, chosen, Random(f"opset {seed}"))
    written, fired = to_proto(result), dict(log.fired)
    try:
        onnx.checker.check_model(written, full_check=True)
        rewritten = session(written if rewrite else proto)
    except Exception as error:
        return f"it is invalid: {error} {fired}"
    rounds = written.opset_import != proto.opset_import  # an older kernel may add in another order
    rounds |= any(r.tags and r.name in fired for r in chosen.chosen)
    ports, rng, verdict = from_proto(proto).graph.input_ports, np.random.default_rng(seed), None
    attends = any(node.op == "Attention" for node in result.graph.walk())
    trials = [(samples.ordinary, 3, 2), (samples.ordinary, 1, 4), (samples.non_finite, 2, 1)]
    trials += [(samples.ordinary, 25, 5)] * any(node.op == "Cast" for node in from_proto(proto).graph.walk())
    trials += [] if attends else [(samples.ordinary, 0, 2), (samples.ordinary, 2, 0)]
    trials += [] if rounds else [(samples.edges, 2, 3)] * 2
    for sample, n, m in trials:
        feed, probe = _feed(ports, sample, n, m, rng), sample is samples.non_finite
        if 0 in (n, m) and not _valid_when_empty(proto, feed):
            continue
        try:
            wanted = original.run(None, feed)
        except Exception:
            continue
        try:
            results = rewritten.run(None, feed)
        except Exception as error:
            return f"at n={n}, m={m} it fails: {error} {fired}"
        for k, (want, got) in enumerate(zip(wanted, results, strict=True)):
            if _agree(want, got, rounds, probe) or _is_the_releases_fault(proto, written, feed):
                continue
            # In 1.23, ArgMax on an empty tensor may keep its axis, against the original's declared rank.
            rank = len(proto.graph.output[k].type.tensor_type.shape.dim)
            if installed().is_before((1, 32)) and not want.size and want.ndim != rank == got.ndim:
                continue
            if not (rounds and want.shape == got.shape and _ill_conditioned(proto, feed, k, probe)):
                return f"output {k} at n={n}, m={m} on {sample.__name__}: {want!r} became {got!r} {fired}"
            verdict = EXCUSED
    if fault := _default_session_fault(proto, written if rewrite else proto, ports, rng):
        return f"{fault} {fired}"
    again = transform(from_proto(written), Request(chosen)).fired
    return f"a second rewrite fires {dict(again)} after {fired}" if again else verdict


def _is_the_releases_fault(proto, written, feed):
    """Only on an empty tensor, and never in the current onnxruntime."""
    nodes = [node for model in (proto, written) for node in prepared(from_proto(model), feed).graph.walk()]
    return any(x.size == 0 for x in feed.values()) and bool(installed().explain_difference(nodes, feed))


def _rewritten(proto, chosen, rng):
    """One in four goes to an older opset, if it can."""
    older = [opset for opset in (7, 10, 11, 13, 17) if opset < proto.opset_import[0].version]
    if rng.random() < 0.25:
        with suppress(UsageError):
            return (model := from_proto(proto)), transform(model, Request(chosen, opset=rng.choice(older)))
    return (model := from_proto(proto)), transform(model, Request(chosen))


def _default_session_fault(proto, written, ports, rng):
    """What the original does right with onnxruntime's optimizations on, the result must too."""
    feed = _feed(ports, samples.ordinary, 3, 2, rng)
    if installed().is_before((1, 27)) and any(x.size == 0 for x in feed.values()):
        return None  # its optimizer loses the result of adding an empty constant

    def steady(model):
        results = session(model).run(None, feed), default_session(model).run(None, feed)
        return [_agree(*pair, True, False) for pair in zip(*results, strict=True)]

    try:
        before = steady(proto)
    except Exception:
        return None
    try:
        after = steady(written)
    except Exception as error:
        return f"in a default session it fails: {error}"
    # A quantized product that comes to be fused is computed in 8 bits.
    names = (o.name for o, a, b in zip(proto.graph.output, before, after, strict=True) if a and not b)
    return next((f"in a default session {name} differs" for name in names if name != "product"), None)


def _ill_conditioned(proto, feed, output, probe):
    """Where `rounding` promises nothing: a step of the original overflows, or its own last digits decide."""
    model = from_proto(proto)
    for node in [n for n in model.graph.nodes if n.op == "If"]:  # its branches are the same
        branch = node.attrs["then_branch"]
        model.graph.copy_nodes(branch.nodes, inner := {})
        model.graph.sink.set_inputs(inner.get(v, v) for v in branch.outputs)
        model.graph.remove(node)
    infer(model)
    steps = [v for node in model.graph.nodes for v in node.outputs if v.dtype in FLOATS]
    exposed = model.clone(copies := {})
    exposed.graph.set_outputs([(copies[v], Port(f"step{k}")) for k, v in enumerate(steps)])
    finite = {name: np.where(np.isfinite(x), x, x.dtype.type(1)) for name, x in feed.items()}
    if any(np.isinf(x).any() for x in session(to_proto(exposed)).run(None, finite)):
        return True
    want, rng = session(proto).run(None, feed)[output], Random(0)
    for _ in range(8):
        nudged = model.clone(copies := {})
        for value in (copies[v] for v in steps):
            node = nudged.graph.add("Mul")
            value.replace_with(node.output)
            factor = 1 + rng.choice((-2, 2)) * np.finfo(value.dtype.numpy).eps
            node.set_inputs([value, constant(Tensor.of(factor, value.dtype))])
        if not _agree(want, session(to_proto(nudged)).run(None, feed)[output], True, probe):
            return True
    return False


def _valid_when_empty(proto, feed):
    """onnxruntime lets some invalid shapes through when a tensor is empty, and gives uninitialized memory."""
    pinned = onnx.ModelProto.FromString(proto.SerializeToString())
    for info in pinned.graph.input:
        for dim, size in zip(info.type.tensor_type.shape.dim, feed[info.name].shape, strict=True):
            dim.dim_value = size
    try:
        onnx.shape_inference.infer_shapes(pinned, strict_mode=True, data_prop=True)
    except onnx.shape_inference.InferenceError:
        return False
    return True


def _agree(want, got, rounds, probe):
    if (want.shape, want.dtype) != (got.shape, got.dtype):
        return False
    if want.dtype.kind != "f" or not rounds:
        return np.array_equal(want, got, equal_nan=want.dtype.kind == "f")
    finite = np.isfinite(want)
    if not np.array_equal(finite, np.isfinite(got)):
        return False
    scale = max(np.abs(want[finite]).max(initial=0), 1)
    return probe or np.allclose(got[finite], want[finite], rtol=1e-4, atol=1e-4 * scale)


if __name__ == "__main__":
    from random_graphs import faults  # under a name that the worker can import

    first, count = map(int, sys.argv[1:])
    results = []
    for seed, found in enumerate(faults(range(first, first + count)), first):
        results.append(found)
        if found not in (None, EXCUSED):
            print(seed, " ".join(found.split())[:600], flush=True)
    passed, excused = results.count(None), results.count(EXCUSED)
    print(
        f"of {count} random graphs {passed} agree, {excused} cannot be judged, {count - passed - excused} fail"
    )
    sys.exit(passed + excused < count)
