"""Reading and writing .pt2 archives: what is kept, and what a bad one is told."""

import copy
import struct
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch
from programs import (
    MODEL,
    SAMPLES,
    WEIGHTS,
    Net,
    edited,
    entries_of,
    export,
    graph_of,
    module_of,
    read,
    same,
    zipped,
)
from torch._export.serde import schema as theirs

import graphopt
from graphopt.errors import ModelError, UsageError
from graphopt.formats.pt2 import operators, schema
from graphopt.formats.pt2.samples import sample_inputs
from graphopt.formats.pt2.save import save
from graphopt.graph.tensor import FileRange

WHOLE = torch.arange(24.0).reshape(4, 6)


def forward(net, x, ids, scale):
    y = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
    kept = y.masked_fill(ids[:, None] > 1, float("-inf"))
    return {"y": kept @ net.w * scale, "rest": (net.turned + net.part, None, x.shape[0], x.nonzero())}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    net = Net(forward, w=torch.nn.Parameter(torch.ones(3, 2)), turned=WHOLE.t(), part=WHOLE[1, 2:])
    batch = torch.export.Dim("batch", max=9)
    inputs = torch.ones(4, 3), torch.tensor([0, 1, 2, 3]), 2.5
    target = tmp_path_factory.mktemp("pt2") / "my modèle.pt2"
    return export(target, net, *inputs, dynamic=[{0: batch}, {0: batch}, None])


def test_the_schema_is_torchs():
    assert theirs.SCHEMA_VERSION[0] == schema.MAJOR
    for name, fields in (schema.RECORDS | schema.UNIONS).items():
        assert [field.rstrip("?") for field in fields] == [*getattr(theirs, name).__dataclass_fields__]
    from torch._export.serde.serialize import _SERIALIZE_TO_TORCH_DTYPE as types

    assert {code: f"torch.{dtype}" for code, dtype in schema.DTYPES.items()}.items() <= {
        code: str(dtype) for code, dtype in types.items()
    }.items()


def test_effects_of_operators():
    assert operators.effects_of("add_.Tensor") == operators.Effects(("self",), ("self",))
    assert operators.effects_of("linear.default") == operators.Effects()
    assert operators.effects_of("dropout.default") == operators.Effects((), ("*",), random=True)
    assert operators.effects_of("_unsafe_view.default").shares
    assert operators.effects_of("from_file.default") is None
    twins = map(operators.out_of_place, ("pow_.Scalar", "__iand__.Tensor", "__and__.Tensor", "relu.default"))
    assert [*twins] == ["pow.Tensor_Scalar", "__and__.Tensor", None, None]


def test_weights_stay_on_disk_and_honour_strides(path):
    weights = {weight.path: weight.tensor for weight in read(path).source.weights.values()}
    assert isinstance(weights["w"].data, FileRange)
    assert np.array_equal(weights["turned"].array(), WHOLE.t())
    assert np.array_equal(weights["part"].array(), WHOLE[1, 2:])


def test_sample_inputs_are_read_as_data(path):
    x, ids, scale = sample_inputs(read(path).source)
    assert (x.tolist(), ids.tolist(), scale) == ([[1, 1, 1]] * 4, [0, 1, 2, 3], 2.5)


def test_a_round_trip_keeps_everything_known_or_not(path, tmp_path):
    def extend(entries):
        entries["extra/notes.txt"] = b"kept"
        node = graph_of(entries)["nodes"][-1]
        for part in (
            entries[MODEL],
            graph_of(entries),
            node,
            node["inputs"][0],
            entries[WEIGHTS]["config"]["w"],
        ):
            part["future"] = [1]
        node["inputs"].append({"name": "new", "arg": {"as_future": [{"name": "inputs_0"}]}, "kind": 2})

    source = edited(path, tmp_path / "future.pt2", extend)
    save(read(source).clone(), tmp_path / "copy.pt2")
    assert entries_of(tmp_path / "copy.pt2") == entries_of(source)
    assert all(e.data.offset % 64 == 0 for e in read(tmp_path / "copy.pt2").source.archive.entries.values())


def test_a_rewrite_keeps_the_calling_convention(path, tmp_path):
    graphopt.rewrite(path, tmp_path / "out.pt2", verify=False)
    inputs = torch.randn(7, 3), torch.arange(7), 2.5
    same(module_of(tmp_path / "out.pt2")(*inputs), module_of(path)(*inputs), atol=1e-6)
    with pytest.raises(AssertionError, match="<= 9"):
        module_of(tmp_path / "out.pt2")(torch.randn(10, 3), torch.arange(10), 2.5)


def test_an_archive_that_was_zipped_again_is_read(path, tmp_path):
    packed = zipped(tmp_path / "packed.pt2", entries_of(path), zipfile.ZIP_DEFLATED)
    save(read(packed), tmp_path / "copy.pt2")
    assert entries_of(tmp_path / "copy.pt2") == entries_of(path)


def test_rewriting_in_place_and_without_torch(path, tmp_path):
    (own := tmp_path / "M.PT2").write_bytes(path.read_bytes())
    script = (
        "import sys, graphopt; graphopt.rewrite(sys.argv[1], sys.argv[1], verify=False, sanitize_relu=True);"
        "assert not {'torch', 'onnx', 'onnxruntime'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-P", "-c", script, own], check=True)
    assert "sanitize_relu" in read(own).metadata["graphopt"]


def branching(entries):
    return next(node for node in graph_of(entries)["nodes"] if "cond" in node["target"])


def nested(entries):
    branch = branching(entries)["inputs"][1]["arg"]["as_graph"]
    for _ in range(schema.MAX_NESTING):
        inner = {"name": "", "arg": {"as_graph": copy.deepcopy(branch)}}
        branch["graph"]["nodes"] = [{"target": "t", "inputs": [inner], "outputs": [], "metadata": {}}]
        branch["graph"]["outputs"] = []


def weight(entries):
    return entries[WEIGHTS]["config"]["w"]


DAMAGE = {
    "schema version is 9.*upgrade graphopt": lambda e: e[MODEL]["schema_version"].update(major=9),
    "schema version is 7.*export it again": lambda e: e[MODEL]["schema_version"].update(major=7),
    "archive version": lambda e: e.update(archive_version=b"1"),
    "big-endian": lambda e: e.update(byteorder=b"big"),
    "AOTInductor": lambda e: e.update({"data/aotinductor/model/a.so": b""}),
    "before torch 2.9": lambda e: e.update({"data/weights/model.pt": b""}),
    "not valid JSON": lambda e: e.update({MODEL: b"{"}),
    "nested too deeply": lambda e: e.update({MODEL: b"[" * 100_000}),
    "nested deeper than the limit of 24": nested,
    "lacks the entry 'data/weights": lambda e: e.pop(WEIGHTS),
    "weight 'w' is missing": lambda e: e.pop(f"data/weights/{weight(e)['path_name']}"),
    "weight 'w' is short": lambda e: e.update({f"data/weights/{weight(e)['path_name']}": b"1234"}),
    "impossible sizes": lambda e: weight(e)["tensor_meta"].update(storage_offset={"as_int": -4}),
    r"float32\[2, 2\], but the graph": lambda e: weight(e)["tensor_meta"]["sizes"][0].update(as_int=2),
    "nothing before it defines": lambda e: graph_of(e)["nodes"].reverse(),
    "twice": lambda e: graph_of(e)["nodes"].append(graph_of(e)["nodes"][0]),
    "does not describe": lambda e: graph_of(e)["tensor_values"].clear(),
    "a Node lacks its 'target'": lambda e: graph_of(e)["nodes"][0].pop("target"),
    "stands where a value of type list belongs": lambda e: graph_of(e).update(nodes=3),
    "takes no graph": lambda e: graph_of(e)["nodes"][-1].update(inputs=branching(e)["inputs"]),
    "different outputs": lambda e: graph_of(e)["outputs"].pop(),
    "holds the programs": lambda e: e.update({"models/a.json": b"", "models/b.json": e.pop(MODEL)}),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_bad_archive_gets_one_clear_message(path, tmp_path, message):
    bad = edited(path, tmp_path / "bad.pt2", DAMAGE[message])
    with pytest.raises(ModelError, match=f"cannot read .*bad.pt2: .*{message}"):
        graphopt.rewrite(bad, verify=False)
    assert [*tmp_path.iterdir()] == [bad]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("message", "write"),
    [
        ("TorchScript", lambda p: torch.jit.trace(torch.nn.ReLU(), torch.ones(1)).save(p)),
        ("checkpoint", lambda p: torch.save({"w": WHOLE}, p)),
        ("torch 2.7 or earlier", lambda p: zipped(p, {"serialized_exported_program.json": {}}, folder="")),
        ("numpy archive", lambda p: zipped(p, {"x.npy": b""}, folder="")),
        ("no exported program", lambda p: zipped(p, {"README": b""})),
    ],
)
def test_another_kind_of_zip_is_named(tmp_path, message, write):
    write(tmp_path / "other.pt2")
    with pytest.raises(ModelError, match=message):
        read(tmp_path / "other.pt2")


def test_truncation_and_flipped_bits_are_noticed(path, tmp_path):
    data, bad = path.read_bytes(), tmp_path / "bad.pt2"
    bad.write_bytes(data[: len(data) // 2])
    with pytest.raises(ModelError, match="truncated"):
        read(bad)
    bad.write_bytes(data.replace(struct.pack("<2f", 22, 23), struct.pack("<2f", 22, 24)))
    with pytest.raises(ModelError, match="checksum"):
        graphopt.rewrite(bad, verify=False)


def test_a_size_of_an_unknown_kind_cannot_be_passed_on(tmp_path):
    """Found by fuzzing: a new value would need the same size."""

    def blur(entries):
        graph_of(entries)["tensor_values"]["relu"]["sizes"] = [{"as_future": 1}]

    path = edited(export(tmp_path / "m.pt2", torch.relu, torch.ones(2)), tmp_path / "odd.pt2", blur)
    with pytest.raises(ModelError, match="shape is not known"):
        graphopt.rewrite(path, verify=False, sanitize_relu=True)


def test_a_call_without_its_arguments_is_an_error_and_no_traceback(tmp_path):
    """Found by fuzzing."""

    def retarget(entries):
        graph_of(entries)["nodes"][-1]["target"] = "torch.ops.aten.view.default"

    path = export(tmp_path / "m.pt2", lambda x: (x[::2] * 1).erfinv(), torch.ones(4))
    with pytest.raises(ModelError, match="lacks the argument 'size'"):
        graphopt.rewrite(edited(path, tmp_path / "odd.pt2", retarget), verify=False)


def test_an_unknown_argument_keeps_its_values_when_its_call_is_edited(tmp_path):
    """Found by fuzzing."""
    unknown = {"name": "new", "arg": {"as_future": [{"name": "inputs_0"}]}, "kind": 2}
    path = export(tmp_path / "m.pt2", torch.atan2, torch.ones(2).long(), torch.ones(2))
    path = edited(path, tmp_path / "odd.pt2", lambda e: graph_of(e)["nodes"][0]["inputs"].append(unknown))
    cast, call = graph_of(entries_of(graphopt.rewrite(path, verify=False).output))["nodes"]
    assert call["inputs"][0]["arg"] == cast["outputs"][0] and call["inputs"][2] == unknown


def test_a_zip_bomb_is_refused_before_it_is_unpacked(path, tmp_path):
    bomb = zipped(tmp_path / "bomb.pt2", entries_of(path) | {SAMPLES: bytes(80 << 20)}, zipfile.ZIP_DEFLATED)
    with pytest.raises(ModelError, match="limit of 100 times"):
        read(bomb)


@pytest.mark.parametrize(
    "option", [{"dtype": "float16"}, {"opset": 20}, {"dim": {"s": 1}}, {"external_data": False}]
)
def test_options_for_onnx_are_refused(path, option):
    with pytest.raises(UsageError, match="applies to ONNX models"):
        graphopt.rewrite(path, verify=False, **option)
