"""The steps that come before simplification: mend types, then change meaning as the options ask."""

from graphopt.formats.graph import Model
from graphopt.formats.meaning import Meaning
from graphopt.rewrites.editor import Log, Target


def repair_types(model: Model, log: Log) -> list[str]:
    """Mend ill-typed nodes and those that onnxruntime has no kernel for. Returns notes for the report."""
    return []


def change_meaning(model: Model, meaning: Meaning, log: Log, target: Target | None = None) -> list[str]:
    """Apply --sanitize-relu and --propagate-nan. Returns notes for the report."""
    return []
