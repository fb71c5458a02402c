"""Helpers that say how to get from one shape to another. Each is right for every size, empty ones too."""

from graphopt.graph import dims
from graphopt.graph.dims import Shape
from graphopt.graph.ir import Value
from graphopt.graph.shapes.facts import (
    MAX_ELEMENTS,
    UnknownError,
    at,
    elements_of,
    numbers,
    paired,
    rank_of,
    require,
    shape_of,
)
from graphopt.rewrites.draft import Draft


def view(draft: Draft, x: Value, sizes: Shape) -> Value:
    """`x` in this shape, through at most one Squeeze, Unsqueeze or Reshape with a constant operand."""
    try:
        return with_unit_axes(draft, x, sizes)
    except UnknownError:
        root = draft.root
        replaces = root.op == "Reshape" and root.output.shape == sizes
        return draft.add("Reshape", x, constant_target(x, sizes, root.input(1) if replaces else None))


def with_unit_axes(draft: Draft, x: Value, sizes: Shape) -> Value:
    """`x` in this shape, if that only adds or only removes axes of size 1."""
    own = shape_of(x)
    if own == sizes:
        return x
    short, long = sorted((own, sizes), key=len)
    extra: list[int] = []
    for axis, size in enumerate(long):
        if short[axis - len(extra) :][:1] != (size,):
            extra.append(axis)
    if len(extra) != len(long) - len(short) or any(long[axis] != 1 for axis in extra):
        raise UnknownError
    return draft.add("Unsqueeze" if long is sizes else "Squeeze", x, tuple(extra))


def constant_target(x: Value, sizes: Shape, before: Value | None) -> tuple[int, ...]:
    """The Reshape target that gives `x` this shape, where the target `before` did.

    A -1 is ambiguous beside a size that is 0, so it stands only beside sizes that cannot be, or that stood
    beside a -1 before.
    """
    own = x.shape or ()
    target = [
        d if isinstance(d, int) and d > 0 else 0 if own[k : k + 1] == (d,) else -1
        for k, d in enumerate(sizes)
    ]
    if -1 in target:
        rest = [d for d, entry in zip(sizes, target, strict=True) if entry != -1 and dims.lowest(d) < 1]
        if rest:
            old = elements_of(before)
            beside = dims.atoms(d for d, entry in paired(sizes, old) if entry != -1)
            if -1 not in old or 0 in rest or not dims.atoms(rest) <= beside:
                raise UnknownError
        if target.count(-1) > 1 or 0 in sizes:
            raise UnknownError
    return tuple(target)


def allowzero_for(draft: Draft, x: Value, y: Value, s: Value, allowzero: int) -> int:
    """The `allowzero` with which the target `s` does to `x` what it did to `y`."""
    if allowzero:
        return 1
    target, own, other = elements_of(s), x.shape or (), y.shape or ()
    zeros = [k for k, d in enumerate(target) if d != -1 and dims.lowest(d) < 1]
    if all(own[k : k + 1] and own[k : k + 1] == other[k : k + 1] for k in zeros):
        return 0
    result = shape_of(draft.root.output)
    if any(at(result, k) != target[k] for k in zeros):
        raise UnknownError
    return 1


def with_rank(draft: Draft, x: Value, rank: int) -> Value:
    """`x` with leading axes of size 1 up to this rank."""
    require(rank <= MAX_ELEMENTS)
    return with_unit_axes(draft, x, (1,) * max(rank - rank_of(x), 0) + shape_of(x))


def growth(x: Value, sizes: Shape) -> tuple[int, ...]:
    """The constant with which Expand gives `x` this shape."""
    own = (1,) * (len(sizes) - rank_of(x)) + shape_of(x)
    return numbers(1 if have == want else want for have, want in paired(own, sizes))


def keeps_order(x: Value, perm: tuple[int, ...]) -> bool:
    """Whether a Transpose of `x` moves only axes of size 1."""
    moved = [axis for axis in perm if at(shape_of(x), axis) != 1]
    return moved == sorted(moved)
