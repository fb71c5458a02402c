"""The tables say what the real runtimes do, also of probes that they were not written from."""

import runpy
from pathlib import Path

import pytest
from checks import model
from needs import needs_onnxruntime
from probes import probes_of
from targets import REAL, real

from graphopt import UsageError
from graphopt.graph.inference import infer
from graphopt.graph.signatures import versions
from graphopt.runtimes.targets.features import features_of
from graphopt.runtimes.targets.table import FOLDER, target_named, target_names

SCRIPTS = Path(__file__).parents[2] / "scripts"
SAMPLE = ("Add", "ConvInteger", "LogSoftmax", "Mod", "Pad", "Softplus", "Trilu")


@pytest.fixture(scope="module")
def probes():
    return [probe for op in SAMPLE for probe in probes_of(op, with_node_tests=False, seed=1)[::5]]


@needs_onnxruntime("1.32", "the tables were written with it as the reference")
@pytest.mark.xdist_group("targets")
@pytest.mark.parametrize("name", REAL)
def test_a_table_foretells_what_the_runtime_does(name, probes):
    target, outcomes = target_named(name), []
    for probe in (probe for probe in probes if probe.opset <= target.limits.opsets[1]):
        risks = [fault.risk for fault in target.faults.get(probe.op, ()) if fault.when <= probe.features]
        outcomes.append(
            (max(risks, default=probe.op not in target.faults), real(name).verdict(probe) != "right")
        )
    failures, certain = (
        [risk for risk, failed in outcomes if failed],
        [failed for risk, failed in outcomes if risk == 1],
    )
    assert len(outcomes) > 100 and len(failures) > 5
    assert sum(map(bool, failures)) >= 0.8 * len(failures)
    assert sum(certain) >= 0.9 * len(certain) > 0


def test_every_release_since_1_17_has_a_table():
    older = [name for name in target_names() if name.startswith("onnxruntime:")]
    newest = int(target_named("onnxruntime").limits.release.split(".")[1])
    assert older == [f"onnxruntime:1.{minor}" for minor in range(17, newest)]
    limits = [target_named(name).limits for name in (*older, "onnxruntime")]
    assert [each.opsets[1] for each in limits] == sorted(each.opsets[1] for each in limits)
    assert (limits[0].ir_version, limits[3].ir_version) == (9, 10)


@pytest.mark.parametrize(
    ("given", "name"),
    [
        ("onnxruntime:1.17.3", "onnxruntime:1.17"),
        (" OpenVINO", "openvino"),
        ("onnxruntime:9.0", "onnxruntime"),
    ],
)
def test_names_as_users_type_them(given, name):
    assert target_named(given).name == name


@pytest.mark.parametrize(
    "given", ["", "ort", "onnxruntime:1.16", "onnxruntime:", "onnxruntime:x", "tract:0.1", "../x"]
)
def test_an_unknown_target_is_refused(given):
    with pytest.raises(UsageError, match="--target"):
        target_named(given)


def test_the_tensorrt_table_is_current_and_names_real_operators():
    script = runpy.run_path(SCRIPTS / "write_tensorrt_table.py")
    assert (FOLDER / "tensorrt.jsonl").read_text("utf-8") == script["table"]()
    assert all(map(versions, target_named("tensorrt").faults))


def test_the_cause_of_failures_is_found_among_incidental_features():
    script = runpy.run_path(SCRIPTS / "write_target_table.py")
    forms = [
        (mode, rank, dtype) for mode in ("wrap", "edge") for rank in range(5) for dtype in ("int8", "float32")
    ]
    answers = [
        ({f"mode={mode}", f"X of rank {rank}", f"T={dtype}"}, "refused" if dtype == "int8" else "wrong" if mode == "wrap" else "right")
        for mode, rank, dtype in forms
    ]  # fmt: skip
    assert script["Answers"](answers).faults() == [
        {"when": ["T=int8"], "is": "refused", "failed": 10, "of": 10},
        {"when": ["mode=wrap"], "is": "wrong", "failed": 5, "of": 5},
    ]


def test_features_tell_sizes_from_data():
    infer(
        own := model(
            "(float[n, 4] x, int64[2] s) => (float y) { k = Shape(x) a = Reshape(x, k) y = Reshape(a, s) }"
        )
    )
    by_shape, by_data = (features_of(node, 18) for node in [*own.graph.nodes][1:])
    assert {"shape computed", "data of dynamic shape", "T=float32", "opset 14 or later"} <= by_shape & by_data
    assert "shape dependent on data" in by_data - by_shape
