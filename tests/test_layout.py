"""Imports point down the list of layers and never in a circle, and the generated files are up to date."""

import ast
import graphlib
import runpy
import tomllib
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
#: The files directly in `graphopt/` and in `graphopt/timing/` are the layer "api".
LAYERS = [
    "cli",
    "api",
    "precision",
    "proofs",
    "parity",
    "rewrites",
    "runtimes",
    "kernels",
    "formats",
    "graph",
]
LINKED = ["cli", "kernels", "rewrites"]


@cache
def source_files():
    """By their paths within the package."""
    own = {p.relative_to(ROOT / "graphopt"): p for p in (ROOT / "graphopt").rglob("*.*")}
    found = {name: path for name, path in own.items() if name.parts[0] not in LINKED}
    found |= {p.relative_to(ROOT): p for folder in LINKED for p in (ROOT / folder).rglob("*.*")}
    return {name: path for name, path in found.items() if "__pycache__" not in name.parts}


@cache
def imports():
    """For each module, those that it imports anywhere: in a function too, or only for type checking."""
    files = {
        ".".join(["graphopt", *name.with_suffix("").parts]).removesuffix(".__init__"): path
        for name, path in source_files().items()
        if name.suffix == ".py"
    }
    found = {module: set() for module in files}
    for module, path in files.items():
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                found[module] |= {name if name in files else node.module for name in names} & files.keys()
            elif isinstance(node, ast.Import):
                found[module] |= {alias.name for alias in node.names} & files.keys()
    return found


def layer_of(module):
    part = [*module.split("."), ""][1]
    return part if part in LAYERS else "api"


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down(layer):
    modules = [m for m in imports() if layer_of(m) == layer and m != "graphopt.__main__"]
    above = LAYERS[: LAYERS.index(layer)]
    assert len(modules) > 3
    upward = [(m, other) for m in modules for other in imports()[m] if layer_of(other) in above]
    assert [pair for pair in upward if pair[1] != "graphopt.errors"] == []


def test_no_imports_form_a_circle():
    assert len([*graphlib.TopologicalSorter(imports()).static_order()]) == len(imports())


def test_rule_reference_is_current():
    script = runpy.run_path(ROOT / "scripts" / "write_rule_reference.py")
    assert script["PAGE"].read_text("utf-8") == script["page"](), "run scripts/write_rule_reference.py"


def test_every_source_file_is_packaged():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["setuptools"]
    files = source_files()
    assert {".".join(["graphopt", *name.parent.parts]) for name in files} == {*settings["packages"]}
    assert {f"*{name.suffix}" for name in files} <= {"*.py", "*.typed", *settings["package-data"]["*"]}
