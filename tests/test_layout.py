"""Imports point down the list of layers, and the generated files are up to date."""

import ast
import runpy
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LAYERS = ["cli", "graphopt", "parity", "rewrites", "kernels", "formats"]


def imported_layers(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        assert not getattr(node, "level", 0), f"{path} has a relative import"
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import | ast.ImportFrom) else []
        for name in (
            [f"{node.module}.{name}" for name in names] if isinstance(node, ast.ImportFrom) else names
        ):
            package, part = [*name.split("."), ""][:2]
            if package == "graphopt" and part != "errors":
                yield part if part in LAYERS else "graphopt"


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down(layer):
    paths = [*(ROOT / layer).glob("*.py" if layer == "graphopt" else "**/*.py")]
    above = LAYERS[: LAYERS.index(layer)]
    assert len(paths) > 3
    assert [str(p) for p in paths if p.name != "__main__.py" and set(imported_layers(p)) & set(above)] == []


def test_rule_reference_is_current():
    script = runpy.run_path(ROOT / "scripts" / "write_rule_reference.py")
    assert script["PAGE"].read_text("utf-8") == script["page"](), "run scripts/write_rule_reference.py"


def test_every_source_file_is_packaged():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["setuptools"]
    layers = (layer for layer in LAYERS if layer != "graphopt")
    files = [p for layer in layers for p in (ROOT / layer).glob("**/*.*") if p.suffix != ".pyc"]
    assert {".".join(["graphopt", *p.parent.relative_to(ROOT).parts]) for p in files} <= {
        *settings["packages"]
    }
    assert {f"*{p.suffix}" for p in files} <= {"*.py", *settings["package-data"]["*"]}
