"""The order of the work is data, a limit leaves a note, and a new format needs no change to the pipeline."""

import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import onnx
import pytest
from models import f32, ops, parse, write

import graphopt
from graphopt.formats import files
from graphopt.formats.format import SIGNATURES, Saved, format_named
from graphopt.formats.onnx import functions
from graphopt.formats.onnx.read import from_proto
from graphopt.formats.onnx.write import to_proto
from graphopt.rewrites import catalog, simplify
from graphopt.rewrites.passes import ModelPass, NodePass
from graphopt.rewrites.phases import SWEEPS, TOPICS, Phase

TWICE_NEGATED = "(float[n] x) => (float[n] y) { a = Neg(x)  b = Neg(a)  y = Sin(b) }"
MAGIC = b"BOXED"


def test_every_rule_file_has_a_phase():
    folder = Path(catalog.__file__).with_name("rules")
    assert sorted(TOPICS) == sorted(path.stem for path in folder.glob("*.rules"))


def test_a_node_pass_belongs_to_a_phase_of_sweeps():
    assert all(chosen.phase in SWEEPS for chosen in catalog.PASSES if isinstance(chosen, NodePass))


def test_a_pass_runs_in_its_phase(monkeypatch):
    seen = {}

    def spy(phase):
        def run(editor):
            seen[phase] = len(editor.model.graph.nodes)

        return ModelPass(f"spy-{phase.value}", "spies", "Count the nodes.", run, phase=phase)

    monkeypatch.setattr(catalog, "PASSES", (*catalog.PASSES, spy(Phase.DECLARE), spy(Phase.INTERFACE)))
    graphopt.optimize(parse(TWICE_NEGATED), verify=False)
    assert [*seen.items()] == [(Phase.INTERFACE, 3), (Phase.DECLARE, 1)]


def test_the_name_of_a_users_file_does_not_delay_its_rules(tmp_path):
    (path := tmp_path / "linear.rules").write_text("mine: Mul(x, 1) => Abs(Neg(Abs(x)))")
    model = parse("(float[n] x) => (float[n] y) { a = Mul(x, one)  y = Sin(a) }", one=f32(1))
    assert "Abs" in ops(graphopt.optimize(model, verify=False, rules=path))


def test_the_limit_on_sweeps_leaves_a_note(tmp_path, monkeypatch):
    path = write(tmp_path, parse(TWICE_NEGATED))
    assert graphopt.rewrite(path, verify=False).notes == ()
    monkeypatch.setattr(simplify, "MAX_SWEEPS", 1)
    (note,) = graphopt.rewrite(path, verify=False).notes
    assert note.startswith("Simplification stopped at its limit of 1 sweeps")
    assert "neg" in note


def test_the_limit_on_inlining_leaves_a_note(tmp_path, monkeypatch):
    text = """<ir_version: 8, opset_import: ["": 18, "f": 1]> g (float[n] x) => (float[n] y) { y = f.Twice(x) }
        <domain: "f", opset_import: ["": 18]> Twice (a) => (c) { b = Sin(a)  c = Sin(b) }"""
    monkeypatch.setattr(functions, "MAX_INLINED_NODES", 0)
    report = graphopt.rewrite(write(tmp_path, onnx.parser.parse_model(text)), verify=False)
    assert ops(onnx.load(report.output)) == ["Twice"]
    assert [note for note in report.notes if note.startswith("Functions were not inlined")]


@pytest.fixture
def boxed(monkeypatch):
    """A format whose files are five bytes and then an ONNX model."""

    def load(source, outputs):
        return replace(from_proto(onnx.load_from_string(source.path.read_bytes()[5:])), format="boxed")

    def save(model, path, external, weights_name):
        path.write_bytes(MAGIC + to_proto(model).SerializeToString())
        return Saved(path)

    new = replace(
        format_named("onnx"),
        name="boxed",
        load=load,
        save=save,
        content_for_runtime=lambda source, model: source.path.read_bytes()[5:],
        publish=lambda saved, destination: files.publish(saved.path, destination),
    )
    monkeypatch.setitem(sys.modules, "graphopt.formats.boxed.format", SimpleNamespace(FORMAT=new))
    monkeypatch.setitem(SIGNATURES, "boxed", MAGIC)


def test_a_new_format_is_rewritten_checked_and_inspected(boxed, tmp_path, cli):
    (path := tmp_path / "m.boxed").write_bytes(MAGIC + parse(TWICE_NEGATED).SerializeToString())
    report = graphopt.rewrite(path)
    assert (report.status, report.output) == ("verified", str(tmp_path / "m.opt.boxed"))
    assert ops(onnx.load_from_string(Path(report.output).read_bytes()[5:])) == ["Sin"]
    assert graphopt.verify(path, report.output).status == "verified"
    assert '"format": "boxed"' in cli("inspect", path, "--json").out
