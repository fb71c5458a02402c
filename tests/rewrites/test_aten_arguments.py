"""A call with an argument of the wrong kind is left as it is, and gives no traceback."""

import json
import runpy
from pathlib import Path

import pytest
from programs import export, in_process, read  # noqa: F401

from graphopt.formats.pt2.schema import CPU
from graphopt.rewrites.aten.layout import _strides_of
from graphopt.rewrites.aten.translate import Translation

ODD = [
    None,  # left out
    *({"as_int": n} for n in (0, -9, 9, 2**70)),
    *({"as_ints": ns} for ns in ([], [0], [9, -9], [2**70], [-1, -1, -1, -1, -1])),
    *({"as_none": True}, {"as_float": "NaN"}, {"as_floats": [0.5]}, {"as_bool": True}, {"as_string": "a"}),
    *({"as_tensors": []}, {"as_future": 1}, {"as_tensor": {"name": 0}}, {"as_tensors": [{"name": 0}]}),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    table = runpy.run_path(str(Path(__file__).with_name("test_aten_table.py")))
    return read(
        export(tmp_path_factory.mktemp("odd") / "m.pt2", table["everything"], *table["INPUTS"].values())
    )


@pytest.mark.parametrize("odd", ODD, ids=str)
def test_odd_argument(model, odd):
    graph, lifted, refused = model.graph, 0, 0
    translation = Translation(graph, model.source.symbols, CPU)
    for call in [node for node in graph.nodes if node.outputs and node.domain == "aten" and node.inputs]:
        for name, text in call.attrs.items():
            (node,) = graph.copy_nodes([call], {})
            node.attrs[name] = json.dumps(json.loads(text) | {"arg": odd})
            if odd is None:
                del node.attrs[name]
            _strides_of(node, node.output)
            if translation.lift(node):
                lifted += 1
                translation.is_buildable(node)
            else:
                refused += 1
            graph.remove(node)
    assert min(refused, lifted) > 0
