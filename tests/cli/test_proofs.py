"""What the commands say about standings, with a stand-in for the prover and for the shipped file."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from fake_prover import fake_prover  # noqa: F401
from models import parse, write
from needs import needs_links
from shipped import RULES, ship  # noqa: F401

import graphopt
from graphopt import self_test
from graphopt.proofs import workers
from graphopt.proofs.counterexample import Counterexample
from graphopt.rewrites import catalog
from graphopt.rewrites.language.syntax import Rule
from graphopt.rewrites.phases import Phase
from graphopt.saving_counterexamples import save_counterexample

# ruff: noqa: F811 - a test names the fixtures that are imported above

RIGHT, NEVER = "Neg(Neg(x)) => x", "Relu(x) => x\n  if rank(x) > 99"
FOUND = Counterexample("counterexample: x", b"left", b"right", {"x": np.float32([1])})


@pytest.fixture
def mine(tmp_path):
    def make(rules, stem="mine"):
        (path := tmp_path / f"{stem}.rules").write_text("".join(f"{n}: {t}\n" for n, t in rules.items()))
        return path

    return make


@pytest.fixture
def no_solver(monkeypatch):
    monkeypatch.setattr(self_test, "has_solver", lambda: False)


@pytest.fixture
def model(tmp_path):
    """Two rules and one pass apply."""
    nodes = "a = Neg(x)  b = Neg(a)  c = Relu(b)  d = Relu(c)  unused = Cos(x)  y = Sin(d)"
    return write(tmp_path, parse(f"(float[2] x) => (float[2] y) {{ {nodes} }}"))


def rewritten(model, **options):
    report = graphopt.rewrite(model, dry_run=True, verify=False, **options)
    return {*report.rules}, report.proved_firings


def test_each_of_a_users_rules_gets_a_standing(cli, mine, fake_prover, tmp_path):
    rules = dict.fromkeys(["good", "small", "crash", "error", "wrong"], RIGHT)
    rules |= {"drawn": "Add(x, 0) => x", "never": NEVER, "wrong-never": NEVER, "foreign": "my.ops.Op(x) => x"}
    result = cli("verify", "--rules", mine(rules, "types"), "--json", "--html", page := tmp_path / "p.html")
    report = json.loads(result.out)
    assert (result.code, [*report["failures"]]) == (1, ["wrong", "drawn", "never", "wrong-never"])
    assert report["proofs"] == {
        "good": "proved",
        "small": "bounded",
        **dict.fromkeys(["crash", "error", "never", "foreign"], "tested"),
        **dict.fromkeys(["wrong", "drawn", "wrong-never"], "refuted"),
    }
    details = report["proof_details"]
    assert details["good"].startswith("user in") and details["error"] == "it gave up"
    assert details["crash"].startswith("the solver crashed")
    assert all(details[name].startswith("nothing is known") for name in ("never", "foreign"))
    assert report["failures"]["wrong"].endswith("types.rules:5: counterexample: x = -1")
    counts = "1 proved, 1 bounded, 2 tested, 1 untested, 1 failed, 3 refuted"
    assert counts in result.err and ["small", "bounded"] in [
        line.split()[:2] for line in result.err.split("\n")
    ]
    assert counts in page.read_text() and "<td>small</td><td>bounded</td>" in page.read_text()


def test_a_solver_that_hangs_costs_one_rule(mine, fake_prover, monkeypatch):
    monkeypatch.setattr(workers, "_GRACE_SECONDS", 0)
    rules = [r for r in catalog.everything([mine({"hang": RIGHT, "good": RIGHT})]) if catalog.is_users(r)]
    hang, good = workers.examine_rules(rules, seconds=3, workers=1)
    assert (hang.standing.level, hang.failure, good.standing.level) == ("tested", "", "proved")


def test_without_the_solver(cli, mine, no_solver):
    report = graphopt.verify_rules(mine({"neg-neg": RIGHT, "other": RIGHT}))
    assert (report.status, {*report.proofs.values()}) == ("verified", {"tested"})
    assert ["pip install 'graphopt[prove]'" in note for note in report.notes] == [True]
    result = cli("verify", "--prove")
    assert (result.code, "graphopt[prove]" in result.err) == (2, True)


def test_built_in_rules_are_proved_again_only_when_asked(ship, fake_prover, monkeypatch):
    ship({"neg-neg": "bounded"})
    monkeypatch.setattr(catalog, "everything", lambda files: [RULES["neg-neg"], RULES["mul-one"]])
    assert graphopt.verify_rules().proofs == {"neg-neg": "bounded", "mul-one": "tested"}
    assert {*graphopt.verify_rules(prove=True).proof_details.values()} == {"algebra in 30 s"}


def test_a_saved_counterexample_replays(cli, mine, no_solver, tmp_path):
    rules = {
        "last-digit": "Div(x, 3) => Mul(x, 1 / 3)",
        "narrow": "Relu(x) => Abs(x)\n  if dtype(x) == bf16\n  given x: bf16[4]",
        "good": RIGHT,
    }
    report = graphopt.verify_rules(mine(rules), save_counterexamples=(folder := tmp_path / "a b" / "c"))
    assert len(os.listdir(folder)) == 6
    assert report.counterexamples["narrow"]["inputs"] == str(folder / "narrow.npz")
    commands = [shlex.split(note.partition(": graphopt ")[2]) for note in report.notes if "replay" in note]
    assert [cli(*command).code for command in commands] == [1, 1]


@pytest.mark.parametrize("name", ["../up", "/root", "..", "a\\b", "-x", "nul.x", "\U00020000" * 300])
def test_a_name_stays_in_the_folder(name, tmp_path):
    paths = save_counterexample(name, FOUND, tmp_path).values()
    assert sorted(map(Path, paths)) == sorted(tmp_path.iterdir())


def test_saving_loses_no_file(tmp_path):
    (own := tmp_path / "r.right.onnx").write_text("mine")
    paths = save_counterexample("r", FOUND, tmp_path)
    assert (own.read_text(), Path(paths["left"]).name) == ("mine", "r-2.left.onnx")
    assert save_counterexample("r", FOUND, tmp_path) == paths


@needs_links
def test_saving_does_not_write_through_a_link(tmp_path):
    (tmp_path / "r.npz").symlink_to(target := tmp_path / "absent")
    save_counterexample("r", FOUND, tmp_path)
    assert not target.exists()


def test_bad_usage(cli, model, tmp_path):
    for flags in (["--prove"], ["--save-counterexamples", tmp_path / "new"]):
        result = cli("verify", model, *flags)
        assert (result.code, f"{flags[0]} goes with a bare" in result.err) == (2, True)
    assert "takes a folder" in cli("verify", "--save-counterexamples", model).err
    assert os.listdir(tmp_path) == [Path(model).name]
    with pytest.raises(TypeError, match="prove"):
        graphopt.rewrite(model, prove=True)


def simplifying(selection):
    """Lowerings need no --select."""
    return {r.name for r in selection.chosen if catalog.phase_of(r) is not Phase.LOWER}


def test_choosing_by_standing(cli, ship, model):
    ship({"neg-neg": "proved", "add-zero": "proved", "relu-relu": "bounded"})
    assert rewritten(model) == ({"neg-neg", "relu-relu", "dead-code"}, 1)
    assert rewritten(model, select="proved") == ({"neg-neg"}, 1)
    assert rewritten(model, select="proved,passes") == ({"neg-neg", "dead-code"}, 1)
    assert rewritten(model, ignore="bounded,passes") == ({"neg-neg"}, 1)
    assert simplifying(catalog.select(["proved"])) == {"neg-neg", "promote-types"}
    kept = catalog.select(ignore=["tested"]).chosen
    assert {r.name for r in kept if isinstance(r, Rule)} == {"neg-neg", "relu-relu"}
    assert "withhold-shapes" not in {r.name for r in catalog.select(["passes"]).chosen}
    assert "proofs: 1 of 3 firings by proved rules" in cli("rewrite", model, "--no-verify").err


def test_rules_shows_standings(cli, ship):
    ship({"neg-neg": "proved", "add-zero": "proved"})
    listed = json.loads(cli("rules", "proved", "--json").out)
    assert [(e["name"], e["standing"], e["standing_detail"]) for e in listed] == [
        (name, "proved", "as shipped") for name in ("add-zero", "neg-neg")
    ]
    assert "Standing: proved (as shipped)" in cli("rules", "neg-neg").out
    assert "Standing" not in cli("rules", "dead-code").out
    assert ["mul-one", "tested"] in [line.split()[:2] for line in cli("rules", "tested").out.split("\n")]
    assert (cli("rules", "bounded").code, cli("rules", "bounded").out) == (0, "")


@pytest.mark.parametrize("word", sorted(catalog.KINDS))
def test_a_users_name_keeps_its_meaning(word, mine, ship):
    ship({"neg-neg": "proved", "mul-one": "bounded"})
    for name, stem in ((word, "mine"), ("own", word)):
        files = [mine({name: "Abs(Abs(x)) => Abs(x)"}, stem)]
        assert simplifying(catalog.select([word], [], files)) == {name, "promote-types"}
        assert len(catalog.select([], [word], files).chosen) == len(catalog.select().chosen)
        assert [entry.name for entry in catalog.describe(word, files)] == [name]


def test_a_users_rule_does_not_count_as_the_built_in_one(ship, mine, model):
    ship({"neg-neg": "proved"})
    assert rewritten(model, rules=mine({"neg-neg": "Neg(Neg(x)) => Abs(x)"}), select="neg-neg")[1] == 0


def test_mending_is_proved_only_if_every_promotion_is(ship, tmp_path):
    path = write(tmp_path, parse("(float16[2] a, float[2] b) => (float[2] y) { y = Add(a, b) }"))
    ship(levels := {rule.name: "proved" for rule in catalog.topic_rules("types")})
    assert rewritten(path, select="proved") == ({"promote-types"}, 1)
    levels.popitem()
    ship(levels)
    assert rewritten(path, select="proved") == ({"promote-types"}, 0)


def test_rules_that_an_option_fires_are_counted(ship, tmp_path):
    path = write(tmp_path, parse("(float[2] x) => (float[2] y) { y = Relu(x) }"))
    fired, proved = rewritten(path, select="proved", sanitize_relu=True)
    assert (len(fired), proved) == (1, 0)
    ship(dict.fromkeys(fired, "proved"))
    assert rewritten(path, select="proved", sanitize_relu=True) == (fired, 1)


def test_rules_that_a_move_to_another_opset_fires_are_counted(ship, tmp_path):
    text = "(double[2] x) => (double[2] y) { y = Clip(x, lo, hi) }"
    path = write(tmp_path, parse(text, opset=12, lo=np.array(-1.0), hi=np.array(2.0)))
    fired, proved = rewritten(path, select="proved", opset=11)
    assert ([RULES[name].topic for name in fired], proved) == (["kernels"], 0)


@pytest.mark.parametrize("command", ["rules proved", "rewrite model.onnx --select proved,passes"])
def test_only_proving_needs_the_solver(command, model, tmp_path):
    """The worker gets the same path, so it would meet this module too."""
    (folder := tmp_path / "modules").mkdir()
    (folder / "z3.py").write_text("open('imported', 'w').close()")
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    arguments = [sys.executable, "-m", "graphopt", *command.split()]
    subprocess.run(arguments, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path}, check=True)
    assert not (tmp_path / "imported").exists()
