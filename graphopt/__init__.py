"""Simplify ONNX and PyTorch exported graphs, mend their types, and check that they compute the same thing.

The names in `__all__` are the public API; everything else may change. Options are the command line's flags as
keywords: see docs/python.md.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from graphopt.errors import (
    CannotVerifyError,
    GraphoptError,
    MismatchError,
    ModelError,
    RuleError,
    UsageError,
)
from graphopt.options import CHECK_FIELDS, SELF_TEST_FIELDS, PathLike, from_keywords
from graphopt.report import Report, RewriteReport, SelfTestReport

if TYPE_CHECKING:
    from collections.abc import Sequence

    from onnx import ModelProto

__version__ = "0.1.0"
__all__ = [
    "CannotVerifyError",
    "GraphoptError",
    "MismatchError",
    "ModelError",
    "Report",
    "RewriteReport",
    "RuleError",
    "SelfTestReport",
    "UsageError",
    "optimize",
    "rewrite",
    "rewrite_folder",
    "verify",
    "verify_rules",
]


def rewrite(path: PathLike, output: PathLike | None = None, **options: Any) -> RewriteReport:
    """Optimize a model file, check the result, and write it unless the check finds a mismatch."""
    from graphopt.commands import rewrite_file

    return rewrite_file(path, output, from_keywords(options), _silent)


def rewrite_folder(path: PathLike, output: PathLike | None = None, **options: Any) -> list[RewriteReport]:
    """Optimize every model in a folder and copy its other files.

    The new folder appears whole or not at all.
    """
    from graphopt.folders import rewrite_models_in

    return rewrite_models_in(path, output, from_keywords(options), _silent)


def verify(a: PathLike, b: PathLike | None = None, **options: Any) -> Report:
    """Check that two model files agree, or that one is valid and makes no NaN or Inf."""
    from graphopt.commands import verify_files

    return verify_files(a, b, from_keywords(options, CHECK_FIELDS), _silent)


def verify_rules(rules: PathLike | Sequence[PathLike] = (), **options: Any) -> SelfTestReport:
    """Test and prove the rules in these files, or without any, test the built-in rules."""
    from graphopt.self_test import self_test

    return self_test(from_keywords(options | {"rules": rules}, SELF_TEST_FIELDS), _silent)


def optimize(model_proto: ModelProto, verify: bool = True, **options: Any) -> ModelProto:
    """A rewritten copy of an ONNX model. Raises `MismatchError`, and warns if it cannot be checked."""
    from graphopt.in_memory import optimize_proto

    return optimize_proto(model_proto, from_keywords(options | {"verify": verify}), _silent)


def _silent(step: str) -> None:
    pass
