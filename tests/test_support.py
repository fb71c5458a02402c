"""The table of what a runtime runs: its format, and onnxruntime's table against onnxruntime itself."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

import graphopt
from graphopt.graph.dtypes import HALVES, DType
from graphopt.graph.inference import infer
from graphopt.graph.ir import Graph, Model, Port
from graphopt.graph.records import BROADCASTING, REDUCTIONS, UNARY
from graphopt.graph.signatures import NEWEST_OPSET, NUMBERS, data_variable, schema
from graphopt.runtimes.support import ONNXRUNTIME, Support

RELEASE = ".".join(map(str, ONNXRUNTIME.release))
needs_the_tables_release = pytest.mark.skipif(
    not onnxruntime.__version__.startswith(f"{RELEASE}."), reason=f"the table describes onnxruntime {RELEASE}"
)
F16, F32, F64 = DType.FLOAT16, DType.FLOAT32, DType.FLOAT64


def node_of(op, opset, dtypes, **attrs):
    graph = Graph()
    node = graph.add(op, [graph.add_input(Port(f"x{k}", t, (1,))) for k, t in enumerate(dtypes)], attrs)
    graph.add_output(node.output, Port("y"))
    infer(Model(graph, {"": opset}))
    return node


def really_runs(op, opset, dtypes, **attrs):
    feed = {f"x{k}": np.ones(1, dtype.numpy) for k, dtype in enumerate(dtypes)}
    inputs = [helper.make_tensor_value_info(name, t, [1]) for name, t in zip(feed, dtypes, strict=True)]
    nodes = [helper.make_node(op, [*feed], ["y"], **attrs)]
    graph = helper.make_graph(nodes, op, inputs, [onnx.ValueInfoProto(name="y")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)
    except Exception:
        return False
    return True


@needs_the_tables_release
@pytest.mark.skipif(onnx.defs.onnx_opset_version() != NEWEST_OPSET, reason="needs the table's onnx")
def test_the_table_is_current():
    script = runpy.run_path(Path(__file__).parent.parent / "scripts" / "write_support_table.py")
    assert script["TABLE"].read_text("utf-8") == script["table"](), "run scripts/write_support_table.py"


@needs_the_tables_release
@pytest.mark.parametrize("op", sorted((UNARY | BROADCASTING | REDUCTIONS | {"Clip", "PRelu"}) - {"Cast"}))
def test_a_node_runs_where_the_table_says(op):
    attrs = {"direction": "LEFT"} if op == "BitShift" else {}
    for opset in ONNXRUNTIME.opsets:
        if (found := schema(op, opset)) is None:
            continue
        data = data_variable(found)
        formals = [f for f in found.inputs if f.option != "?" or op == "Clip"]
        for dtype in (found.types[data] & NUMBERS) - {DType.BFLOAT16}:
            dtypes = [dtype if f.type == data else min(found.types[f.type]) for f in formals]
            node, runs = node_of(op, opset, dtypes, **attrs), really_runs(op, opset, dtypes, **attrs)
            assert ONNXRUNTIME.lacks_kernel(node, opset) != runs, (opset, dtype)
            assert runs or not ONNXRUNTIME.accepts(node, opset), (opset, dtype)


@needs_the_tables_release
@pytest.mark.parametrize("base", [F16, F32, DType.INT64])
@pytest.mark.parametrize("exponent", sorted(NUMBERS - HALVES - {DType.BOOL}))
def test_an_operand_with_a_type_of_its_own_counts(base, exponent):
    node = node_of("Pow", 15, [base, exponent])
    assert ONNXRUNTIME.lacks_kernel(node, 15) != really_runs("Pow", 15, [base, exponent])


def test_a_fallback_runs_and_is_never_produced():
    node = node_of("Softplus", 18, [F64])
    assert not ONNXRUNTIME.lacks_kernel(node, 18) and ONNXRUNTIME.lacks_kernel(node, 19)
    assert ONNXRUNTIME.lacks_kernel(node, 18, fallbacks=False) and not ONNXRUNTIME.accepts(node, 18)


@pytest.mark.parametrize(
    ("opset", "graph", "missing"),
    [
        (17, "(float[4] x, uint64[4] e) => (float[4] y) { y = Pow(x, e) }", "Pow on float32 and uint64"),
        (17, "(float16[4] x, uint8[4] e) => (float16[4] y) { y = Pow(x, e) }", None),
        (22, "(float[1,1,2] x) => (float[1,1,1] y) { y = GlobalLpPool(x) }", "GlobalLpPool on float32"),
        (18, "(double[4] x) => (double[4] y) { y = LeakyRelu(x) }", None),
        (19, "(double[4] x) => (double[4] y) { y = LeakyRelu(x) }", "LeakyRelu on float64"),
    ],
)
def test_the_report_names_what_is_left_without_a_kernel(tmp_path, opset, graph, missing):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> g {graph}')
    onnx.save(model, path := tmp_path / "model.onnx")
    notes = graphopt.rewrite(path, tmp_path / "out.onnx", verify=False).notes
    named = [note.split(",")[0] for note in notes if "no CPU kernel" in note]
    assert named == ([f"onnxruntime has no CPU kernel for {missing}"] if missing else [])


def test_another_runtime_is_another_table(tmp_path):
    lines = {
        "": {"release": [0, 1], "opsets": [9, 20]},
        "Elu": [{"opsets": [9, 15], "types": {"T": "float32"}, "attrs": {"alpha": [1.0]}}],
        "Relu": [{}],
        "Tanh": [],
    }
    (path := tmp_path / "support_toy.jsonl").write_text("\n".join(map(json.dumps, lines.items())))
    toy = Support(path)

    def answers(op, opset, dtype, **attrs):
        node = node_of(op, opset, [dtype], **attrs)
        return toy.accepts(node, opset), toy.lacks_kernel(node, opset)

    runs, fails, unknown = (True, False), (False, True), (False, False)
    assert answers("Elu", 15, F32) == answers("Relu", 9, F64) == answers("Relu", 23, F64) == runs
    assert answers("Elu", 16, F32) == answers("Elu", 15, F64) == answers("Tanh", 15, F32) == fails
    assert answers("Elu", 15, F32, alpha=2.0) == fails
    assert answers("Sin", 15, F32) == answers("Elu", 15, F16) == answers("Elu", 15, DType.UNKNOWN) == unknown
    assert toy.missing_types("Elu", 15) == {F64}
    assert (toy.release, toy.last_opset("Elu"), toy.last_opset("Relu")) == ((0, 1), 15, NEWEST_OPSET)


def test_asking_starts_no_runtime():
    code = "import sys, graphopt.runtimes.support as s; s.ONNXRUNTIME.opsets; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"onnx", "onnxruntime", "ml_dtypes", "torch"} & {*loaded.split()}
    assert [m for m in loaded.split() if m.startswith("graphopt.runtimes.")] == ["graphopt.runtimes.support"]
