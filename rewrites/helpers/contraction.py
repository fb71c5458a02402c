"""A helper that writes an Einsum as transposes, sums and matrix products."""

import re
from collections import Counter

from graphopt.graph.ir import Value
from graphopt.graph.shapes.facts import rank_of, require, shape_of
from graphopt.rewrites.draft import Draft
from graphopt.rewrites.helpers.places import size_of

#: A tensor, with a letter for each of its axes.
_Term = tuple[Value, str]
_MAX_OPERANDS = 64


def contraction(draft: Draft, equation: str, xs: tuple[Value, ...]) -> Value:
    """What an Einsum gives. No operand may name an axis twice."""
    require(len(xs) <= _MAX_OPERANDS)
    terms, result = _parsed(equation, xs)
    done = _summed(draft, terms[0], result + "".join(letters for _, letters in terms[1:]))
    for k, term in enumerate(terms[1:], 2):
        needed = result + "".join(letters for _, letters in terms[k:])
        done = _product(draft, done, _summed(draft, term, needed + done[1]), needed)
    x = _arranged(draft, done, result)
    return draft.add("Identity", x) if x in xs else x


def _parsed(equation: str, xs: tuple[Value, ...]) -> tuple[list[_Term], str]:
    """The axes of an ellipsis get digits for letters, which count from its end."""
    left, arrow, right = equation.replace(" ", "").replace("...", ".").partition("->")
    texts = left.split(",")
    require(len(texts) == len(xs) and all(re.fullmatch(r"[A-Za-z]*\.?[A-Za-z]*", t) for t in (*texts, right)))
    spans = [rank_of(x) - len(text) + 1 if "." in text else 0 for x, text in zip(xs, texts, strict=True)]
    require(min(spans) >= 0 and max(spans) <= 10)
    digits = "9876543210"[10 - max(spans) :]
    terms = [(x, t.replace(".", digits[len(digits) - n :])) for x, t, n in zip(xs, texts, spans, strict=True)]
    require(all(len({*letters}) == len(letters) == rank_of(x) for x, letters in terms))
    counts = Counter(left)
    implied = "." + "".join(sorted(c for c in counts if c.isalpha() and counts[c] == 1))
    result = (right if arrow else implied).replace(".", digits)
    require(len({*result}) == len(result) and {*digits} <= {*result} <= {*left, *digits})
    return terms, result


def _summed(draft: Draft, term: _Term, needed: str) -> _Term:
    x, letters = term
    if not (axes := tuple(k for k, c in enumerate(letters) if c not in needed)):
        return term
    return draft.add("ReduceSum", x, axes, keepdims=0), "".join(c for c in letters if c in needed)


def _arranged(draft: Draft, term: _Term, wanted: str) -> Value:
    """With its axes in this order, and one of size 1 for each letter that it lacks."""
    x, letters = term
    if (perm := tuple(letters.index(c) for c in wanted if c in letters)) != tuple(range(len(letters))):
        x = draft.add("Transpose", x, perm=perm)
    absent = tuple(k for k, c in enumerate(wanted) if c not in letters)
    return draft.add("Unsqueeze", x, absent) if absent else x


def _product(draft: Draft, a: _Term, b: _Term, needed: str) -> _Term:
    """One axis of each operand is the matrix's and the others broadcast, so no sizes are multiplied."""
    kept = "".join(c for c in dict.fromkeys(a[1] + b[1]) if c in needed)
    if not (inner := "".join(c for c in a[1] if c not in needed)):
        return draft.add("Mul", _arranged(draft, a, kept), _arranged(draft, b, kept)), kept
    row, column = ("".join(c for c in one[1] if c not in other[1])[-1:] for one, other in ((a, b), (b, a)))
    batch, row, column = "".join(c for c in kept if c not in row + column), row or "<", column or ">"
    # All but the last of the inner axes are summed after the product.
    lead = batch + inner[:-1]
    left, right = _arranged(draft, a, lead + row + inner[-1]), _arranged(draft, b, lead + inner[-1] + column)
    # An Einsum broadcasts an inner size of 1, and a MatMul does not.
    if shape_of(left)[-1] != shape_of(right)[-2]:
        left = draft.add("Expand", left, draft.add("Unsqueeze", size_of(draft, right, -2), (0,)))
        depth = draft.add("Unsqueeze", size_of(draft, left, -1), (0,))
        right = draft.add("Expand", right, draft.add("Concat", depth, (1,), axis=0))
    return _summed(draft, (draft.add("MatMul", left, right), lead + row + column), kept)
