"""What a release offered and what users stored with it still works. Each release has a folder here."""

import json
import runpy
from pathlib import Path

import numpy as np
import onnx
import pytest
from models import f32, run

import graphopt
from graphopt.rewrites.language.parse import read_rules

HERE = Path(__file__).parent
RELEASES = sorted(path.parent for path in HERE.glob("*/surface.json"))
WRITTEN = sorted(HERE.glob("*/models/*.written.onnx"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


def stated(release):
    return json.loads((release / "surface.json").read_text("utf-8"))


def test_commands_flags_names_and_json_fields_remain(release):
    today, promised = runpy.run_path(HERE / "surface.py")["surface"](), stated(release)
    del promised["selectors"]
    assert {kind: sorted({*facts} - {*today[kind]}) for kind, facts in promised.items()} == {
        kind: [] for kind in promised
    }


def test_every_name_topic_and_tag_can_be_ignored_and_explained(release, encoder, cli):
    words = stated(release)["selectors"]
    assert graphopt.rewrite(encoder, ignore=words, dry_run=True, verify=False).rules == {}
    assert [word for word in words if cli("rules", word, "--json").code] == []


def test_exit_codes(cli, encoder, tmp_path):
    other = encoder.with_name("mixed_types.onnx")
    assert cli("verify", encoder, encoder).code == 0
    assert cli("verify", encoder, other).code == 1
    assert cli("verify", tmp_path / "absent.onnx").code == 2
    model = onnx.load(encoder)
    model.graph.node[0].domain = "unknown"
    model.opset_import.add(domain="unknown", version=1)
    onnx.save(model, tmp_path / "unknown.onnx")
    assert cli("rewrite", tmp_path / "unknown.onnx", "--require-verify").code == 3


def test_released_rule_files_load_whole_and_fire(release, encoder):
    """The release's built-in rules use its whole language. Here they stand for a user's files."""
    files = sorted((release / "rules").glob("*.rules"))
    names = {rule.name for path in files for rule in read_rules(path)}
    assert len(names) == 242
    assert names <= {*stated(release)["selectors"]}
    # The two files that change meaning would apply to their own results for ever.
    files = [path for path in files if path.stem not in ("sanitize-relu", "propagate-nan")]
    report = graphopt.rewrite(encoder, rules=files, opset=23, dry_run=True)
    assert report.status == "verified"
    assert {"attention", "gelu"} <= report.rules.keys()


@pytest.mark.parametrize("written", WRITTEN, ids=lambda path: path.name)
def test_a_written_model_keeps_its_meaning(written, tmp_path, cli):
    flag = written.name.removesuffix(".written.onnx")
    original = written.with_name(f"{flag}.onnx")
    assert json.loads(cli("inspect", written, "--json").out)["rewritten_with"] == [flag.replace("_", "-")]
    assert graphopt.verify(original, written).status == "verified"
    again = graphopt.rewrite(written, tmp_path / "again.onnx")
    assert again.status == graphopt.verify(original, again.output).status == "verified"
    assert onnx.load(again.output).metadata_props == onnx.load(written).metadata_props


def test_a_stored_propagate_nan_leaves_the_gradient_of_amax_nan(tmp_path):
    again = graphopt.rewrite(HERE / "af2c2e2/models/propagate_nan.written.onnx", tmp_path / "again.onnx")
    gradient, largest = run(again.output, x=f32([[1, np.nan, *[0] * 68]]))
    assert np.isnan(largest).all()
    assert np.isnan(gradient).all()
