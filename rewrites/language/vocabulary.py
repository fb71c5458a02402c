"""The words that mean the same on both sides of a rule: literals, operators and their keywords."""

import ast
import difflib
import math
from collections.abc import Collection, Iterable
from functools import cache
from typing import Any

from graphopt.graph.dtypes import DType
from graphopt.graph.records import RECORDS
from graphopt.graph.signatures import operator_names, versions
from graphopt.rewrites.language.syntax import RuleSyntaxError

DTYPES = {str(t): t for t in DType if t} | {
    "bf16": DType.BFLOAT16,
    **{f"f{bits}": DType[f"FLOAT{bits}"] for bits in (16, 32, 64)},
    **{f"i{bits}": DType[f"INT{bits}"] for bits in (8, 16, 32, 64)},
    **{f"u{bits}": DType[f"UINT{bits}"] for bits in (8, 16, 32, 64)},
}
CONSTANTS: dict[str, Any] = {"inf": math.inf, "nan": math.nan, "end_of_axis": 2**63 - 1} | DTYPES
NOT_LITERAL = object()


def fault(message: str, node: ast.AST) -> RuleSyntaxError:
    return RuleSyntaxError(message, getattr(node, "lineno", 1), getattr(node, "col_offset", 0) + 1)


def suggestion(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, [*known], 1)
    return f"; did you mean {close[0]}?" if close else ""


def literal(node: ast.expr) -> Any:
    """The value of a number, string, type or list of those; otherwise `NOT_LITERAL`."""
    if isinstance(node, ast.Constant) and isinstance(node.value, int | float | str | None):
        if isinstance(node.value, int) and node.value >= 2**64:
            raise fault("this number fits no integer type", node)
        return node.value
    if isinstance(node, ast.Name):
        return CONSTANTS.get(node.id, NOT_LITERAL)
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        inner = literal(node.operand)
        return -inner if isinstance(inner, int | float) else NOT_LITERAL
    if isinstance(node, ast.List | ast.Tuple):
        items = tuple(map(literal, node.elts))
        return NOT_LITERAL if NOT_LITERAL in items else items
    return NOT_LITERAL


def operator_name(node: ast.expr) -> str | None:
    """`Relu`, `com.microsoft.Gelu`, or in quotes if it has other characters, `"my-ops.Scale"`."""
    words: list[str] = []
    while isinstance(node, ast.Attribute):
        words, node = [node.attr, *words], node.value
    if isinstance(node, ast.Name) and (words or node.id[0].isupper()):
        return ".".join([node.id, *words])
    if isinstance(node, ast.Constant) and not words and isinstance(node.value, str):
        return node.value if node.value.isprintable() and all(node.value.rpartition(".")) else None
    return None


def check_operator(op: str, node: ast.AST) -> None:
    if op.startswith("aten.") or op.rpartition(".")[0] == "ai.onnx":
        raise fault("name a standard operator without a domain; such a rule serves .pt2 files too", node)
    if "." not in op and not versions(op) and op not in RECORDS:
        raise fault(f"unknown operator {op}{suggestion(op, operator_names())}", node)


@cache
def keywords_of(op: str) -> frozenset[str]:
    return frozenset(name for s in versions(op) for name in (*s.attrs, *(f.name for f in s.inputs)))


def check_call(ops: Collection[str], call: ast.Call) -> None:
    """Refuse keywords and counts of inputs that no version of the operators has, if they have signatures."""
    is_closed = all(map(versions, ops))
    known = frozenset().union(*map(keywords_of, ops))
    given = [keyword.arg for keyword in call.keywords]
    for keyword in call.keywords:
        if is_closed and keyword.arg is not None and keyword.arg not in known:
            raise fault(
                f"there is no attribute or input {keyword.arg}{suggestion(keyword.arg, known)}", keyword
            )
        if given.count(keyword.arg) > 1:
            raise fault(f"{keyword.arg or '**'} is given twice", keyword)
    count = sum(not isinstance(argument, ast.Starred) for argument in call.args)
    if is_closed and count and not any(s.formal(count - 1) for op in ops for s in versions(op)):
        raise fault(f"{ast.unparse(call.func)} does not take {count} inputs", call)
