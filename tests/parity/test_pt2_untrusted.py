"""No code from a .pt2 file runs. Each archive here would write a marker file in the test's own folder."""

import contextlib
import io
import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from programs import (  # noqa: F401
    CONSTANTS,
    MODEL,
    SAMPLES,
    WEIGHTS,
    Net,
    edited,
    export,
    graph_of,
    in_process,
    module_of,
)

import graphopt
from graphopt.cli.main import main
from graphopt.formats.pt2 import symbols

X = torch.ones(2, 3)


class Marker:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def saved(thing):
    torch.save(thing, buffer := io.BytesIO())
    return buffer.getvalue()


def touch(marker):
    return f"__import__('pathlib').Path({str(marker)!r}).touch()"


def sample_pickle(entries, marker):
    entries[SAMPLES] = saved(((Marker(marker),), {}))


def weight_pickle(entries, marker):
    payload = entries[WEIGHTS]["config"]["w"]
    payload["use_pickle"], entries[f"data/weights/{payload['path_name']}"] = True, saved(Marker(marker))


def unused_constant_pickle(entries, marker):
    payload = {"path_name": "opaque_obj_0", "is_param": False, "use_pickle": True, "tensor_meta": None}
    entries[CONSTANTS]["config"]["spare"] = payload
    entries["data/constants/opaque_obj_0"] = pickle.dumps(Marker(marker))


def second_program(entries, marker):
    for name in (MODEL, WEIGHTS, CONSTANTS):
        folder, _, file = name.rpartition("/")
        entries[f"{folder}/{file.replace('model', 'other')}"] = entries[name]
    entries["data/sample_inputs/other.pt"] = saved(((Marker(marker),), {}))


def shape_expression(entries, marker):
    size = graph_of(entries)["tensor_values"]["mul"]["sizes"][0]["as_expr"]
    size["expr_str"] = f"[{touch(marker)}, {size['expr_str']}][1]"


def shape_expression_in_a_string(entries, marker):
    size = graph_of(entries)["tensor_values"]["mul"]["sizes"][0]["as_expr"]
    size["expr_str"] = f"FloorDiv({size['expr_str']}, {touch(marker) + ' or 1'!r})"


def guard_code(entries, marker):
    entries[MODEL]["guards_code"] = [f"{touch(marker)} is None"]


def module_beside(marker):
    marker.with_name(f"{marker.parent.name}.py").write_text(touch(marker))
    return marker.parent.name


def module_name(entries, marker):
    context = {
        "default_factory_module": module_beside(marker),
        "default_factory_name": "f",
        "dict_context": [],
    }
    spec = {"type": "collections.defaultdict", "context": context, "children_spec": []}
    entries[MODEL]["graph_module"]["module_call_graph"][0]["signature"]["out_spec"] = json.dumps([1, spec])


def call(entries, target, **arguments):
    inputs = [{"name": name, "arg": arg, "kind": 1} for name, arg in arguments.items()]
    graph_of(entries)["nodes"].append({"target": target, "inputs": inputs, "outputs": [], "metadata": {}})
    return graph_of(entries)["nodes"][-1]


def operator_name(entries, marker):
    target = "torch.export.custom_ops._call_custom_autograd_function_in_pre_dispatch"
    node = call(entries, target, name={"as_string": f"{module_beside(marker)}.Function"})
    node["outputs"] = [{"as_tensor": {"name": "custom"}}]
    graph_of(entries)["tensor_values"]["custom"] = graph_of(entries)["tensor_values"]["p_w"]
    graph_of(entries)["nodes"][0]["inputs"][1]["arg"] = node["outputs"][0]
    graph_of(entries)["nodes"].insert(0, graph_of(entries)["nodes"].pop())


def operator_that_maps_a_file(entries, marker):
    node = call(
        entries,
        "torch.ops.aten.from_file.default",
        filename={"as_string": str(marker)},
        shared={"as_bool": True},
        size={"as_int": 1},
    )
    node["outputs"] = [{"as_tensor": {"name": "mapped"}}]
    graph_of(entries)["tensor_values"]["mapped"] = graph_of(entries)["tensor_values"]["p_w"]


def argument_name(entries, marker):
    node = call(entries, "math.ceil", **{f"{touch(marker)}, key": {"as_int": 1}})
    node["inputs"][0]["kind"], node["outputs"] = 2, [{"as_sym_int": {"as_name": "number"}}]
    graph_of(entries)["sym_int_values"]["number"] = {"as_int": 1}


def parameter_name(entries, marker):
    code = "+".join(f"chr({ord(c)})" for c in touch(marker))
    name = f'w" if exec({code}) else "training'
    entries[WEIGHTS]["config"][name] = entries[WEIGHTS]["config"].pop("w")
    entries[MODEL]["graph_module"]["signature"]["input_specs"][0]["parameter"]["parameter_name"] = name


#: For each: whether the program can be checked all the same, without the part that holds the code.
ARCHIVES = {
    sample_pickle: True,
    unused_constant_pickle: True,
    second_program: True,
    guard_code: True,
    module_name: True,
    parameter_name: True,
    weight_pickle: False,
    shape_expression: False,
    shape_expression_in_a_string: False,
    operator_name: False,
    operator_that_maps_a_file: False,
    argument_name: False,
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    net = Net(lambda n, x: (x * n.w).sin(), w=torch.nn.Parameter(torch.ones(3)))
    return export(tmp_path_factory.mktemp("clean") / "m.pt2", net, X, dynamic=[{0: torch.export.Dim.DYNAMIC}])


@pytest.mark.parametrize("plant", ARCHIVES, ids=lambda plant: plant.__name__)
def test_no_command_leaves_a_marker(clean, plant, tmp_path, monkeypatch):
    marker = tmp_path / "marker"
    monkeypatch.syspath_prepend(tmp_path)
    path = edited(clean, tmp_path / "m.pt2", lambda entries: plant(entries, marker))
    status = "verified" if ARCHIVES[plant] else "unverified"
    for report in (graphopt.rewrite(path), graphopt.verify(path), graphopt.verify(clean, path)):
        assert report.status == status, report.reason
        assert ARCHIVES[plant] or "--trust" in report.reason
    with contextlib.nullcontext() if ARCHIVES[plant] else pytest.raises(graphopt.ModelError, match="--trust"):
        assert graphopt.rewrite(path, tmp_path / "m.onnx").status == "verified"
    monkeypatch.setattr(sys, "argv", ["graphopt", "inspect", str(path)])
    with pytest.raises(SystemExit, match=r"^0$"):
        main()
    assert not marker.exists()
    # The archive is a real test only if torch, left to itself, does run its code.
    with contextlib.suppress(Exception):
        module_of(path)(X)
    assert marker.exists()


def test_trust_lets_a_pickled_weight_load(clean, tmp_path):
    def pickled(entries):
        payload = entries[WEIGHTS]["config"]["w"]
        payload["use_pickle"] = True
        entries[f"data/weights/{payload['path_name']}"] = saved(torch.nn.Parameter(torch.ones(3)))

    path = edited(clean, tmp_path / "m.pt2", pickled)
    assert graphopt.rewrite(path).status == "unverified"
    assert graphopt.rewrite(path, trust=True).status == "verified"


def test_the_real_worker_process_runs_none_of_it_either(clean, tmp_path):
    marker = tmp_path / "marker"
    path = edited(
        clean, tmp_path / "m.pt2", lambda e: [plant(e, marker) for plant in (sample_pickle, guard_code)]
    )
    command = [
        sys.executable,
        "-P",
        "-c",
        "from graphopt.cli.main import main; main()",
        "rewrite",
        path,
        "--json",
    ]
    assert json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["status"] == "verified"
    assert not marker.exists()


@pytest.mark.parametrize(
    "text",
    [
        "Symbol('s0').name",
        "Symbol('a b')",
        "Integer('1')",
        "exec(1)",
        "Add(*[1])",
        "Symbol('s0', **{})",
        "Float('1e999999999', precision=53)",
        "Pow(Integer(9), Pow(Integer(9), Integer(99)))",
        "Add(" * 300 + "1" + ")" * 300,
    ],
    ids=lambda text: text[:30],
)
def test_only_arithmetic_passes_for_an_expression(text):
    assert symbols.parse(text) is None
    assert symbols.parse("Max(Integer(1), Pow(Symbol('s0', integer=True), Integer(-2)))") is not None
