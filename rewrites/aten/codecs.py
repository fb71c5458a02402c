"""The ways in which an ATen argument stands for an input or an attribute of a rule-language operator.

Each has an `up`, which enters the argument into a `Form`, and a `down`, which reads it off a node. Either
raises `UndefinedError` where the two sides would not mean the same.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from graphopt.formats.pt2.calls import is_tensor
from graphopt.graph.dims import Shape
from graphopt.graph.dtypes import FLOATS, HALVES, INTEGERS, DType
from graphopt.graph.ir import Node, Value
from graphopt.graph.shapes.facts import UndefinedError, at, only, paired, rank_of, require
from graphopt.graph.signatures import NEWEST_OPSET, signature
from graphopt.graph.tensor import Tensor

#: The operator of a helper node that holds a list of sizes, some of them symbolic, as an int64 vector.
SIZE_LIST = "::size_list"
_T = TypeVar("_T")


def need(given: _T | None, condition: object = True) -> _T:
    if given is None or not condition:
        raise UndefinedError
    return given


def list_of(given: Any, kind: Any = int) -> list[Any]:
    """A list argument. A file is untrusted, so an argument may be anything."""
    require(isinstance(given, list) and all(isinstance(n, kind) for n in given))
    require(all(type(n) is not bool and (type(n) is not int or -(2**63) <= n < 2**63) for n in given))
    return [*given]


@dataclass(slots=True)
class Form:
    """The inputs and attributes that a call's arguments have been read into so far."""

    arguments: dict[str, Any]
    result: Value
    #: By position: a value, a constant, or a list of sizes.
    inputs: dict[int, Value | Tensor | list[int | Value]] = field(default_factory=dict)
    attrs: dict[str, Any] = field(default_factory=dict)

    @property
    def shape(self) -> Shape:
        """That of the first input."""
        first = self.inputs.get(0)
        return need(first.shape if isinstance(first, Value) else None)


@dataclass(frozen=True, slots=True)
class SizeOf:
    """An argument that is the size of a tensor's axis at run time."""

    value: Value
    axis: int


@dataclass(frozen=True, slots=True)
class Codec:
    up: Callable[[Form, Any], None]
    #: None for an argument that is left out on the way down.
    down: Callable[[Node], Any] | None
    #: The inputs, by position, and the attributes that it accounts for.
    covers: tuple[int | str, ...] = ()
    #: What the argument is when the call leaves it out.
    default: Any = None
    keyword: bool = False


def attribute_of(node: Node, name: str) -> Any:
    return node.attrs.get(name, need(signature(node.op, NEWEST_OPSET)).attrs[name].default)


def integers_of(node: Node, index: int) -> list[int]:
    found: list[int] = need(need(node.input(index)).const).array().reshape(-1).tolist()
    return found


def refuse(_: Node) -> Any:
    raise UndefinedError


def tensor(index: int, rank: int | None = None, optional: bool = False) -> Codec:
    def checked(value: Any) -> Any:
        if value is None and optional:
            return None
        return need(value, is_tensor(value) and rank in (None, len(need(value.shape))))

    def up(form: Form, given: Any) -> None:
        if checked(given):
            form.inputs[index] = given

    return Codec(up, lambda node: checked(node.input(index)), (index,))


def tensors() -> Codec:
    def up(form: Form, given: Any) -> None:
        ranks = {*map(rank_of, list_of(given, Value))}  # torch skips an empty vector among matrices
        form.inputs |= dict(enumerate(need(given, len(ranks) == 1)))

    return Codec(up, lambda node: [*node.inputs], tuple(range(1024)))


def exact(number: Any, dtype: DType) -> Tensor:
    """The constant that torch computes with, when it is given this Python number."""
    need(number, type(number) in (bool, int, float) and dtype in FLOATS | INTEGERS | {DType.BOOL})
    require(type(number) is float or -(2**63) <= number < 2**64)
    with np.errstate(all="ignore"):
        array = np.array(number).astype(dtype.numpy)
    # Beside half-precision tensors a number may keep float precision.
    rounds = dtype in FLOATS - HALVES and np.isfinite(array)
    return Tensor.of(need(array, rounds or array.item() == number))


def number(index: int, like: int | None = None, default: Any = None) -> Codec:
    """A Python number, with the type of the argument at `like`, or else of the result."""

    def up(form: Form, given: Any) -> None:
        model = form.result if like is None else form.inputs.get(like)
        form.inputs[index] = exact(given, need(model if isinstance(model, Value) else None).dtype)

    def down(node: Node) -> Any:
        value = need(node.input(index))
        # A value with a source is a weight of the module, which must stay one.
        plain = value.shape == () and value.source is None and value.dtype in FLOATS | INTEGERS | {DType.BOOL}
        return need(value.const, plain).array().item()

    return Codec(up, down, (index,), default)


def sizes(index: int) -> Codec:
    """The target shape of a Reshape or an Expand."""

    def up(form: Form, given: Any) -> None:
        form.inputs[index] = [need(size, size != 0) for size in list_of(given, int | Value)]

    def down(node: Node) -> list[int | Value | SizeOf]:
        source, target = need(node.input(0)), need(node.input(index))
        if target.producer and target.producer.op == SIZE_LIST:
            symbolic = iter(target.producer.inputs)
            listed = [need(next(symbolic)) if n is None else n for n in target.producer.attrs["sizes"]]
        else:
            listed = [*integers_of(node, index)]
        shape = need(source.shape)
        if node.op == "Expand":  # it broadcasts both ways, and torch's only one
            listed = [1] * (len(shape) - len(listed)) + listed
            added = len(listed) - len(shape)
            pairs = paired(listed[added:], shape, need(node.output.shape)[added:])
            return listed[:added] + [-1 if old == new != 1 else need(n, old == 1) for n, old, new in pairs]
        copies = not attribute_of(node, "allowzero")
        return [
            n
            if n != 0 or not copies
            else size
            if isinstance(size := at(shape, k), int)
            else SizeOf(source, k)
            for k, n in enumerate(listed)
        ]

    return Codec(up, down, (index, "allowzero"))


def integers(index: int, single: bool = False) -> Codec:
    """Axes. To torch and to ONNX an empty list means different things."""

    def up(form: Form, given: Any) -> None:
        listed = list_of([given] if single else given)
        require(listed and (form.shape or form.result.shape))
        form.inputs[index] = Tensor.of(listed, DType.INT64)

    def down(node: Node) -> Any:
        listed = integers_of(node, index)
        return only(listed) if single else need(listed, listed)

    return Codec(up, down, (index,))


def attribute(name: str, kind: type, default: Any = None, keyword: bool = False) -> Codec:
    def up(form: Form, given: Any) -> None:
        need(given, type(given) is kind or (kind is float and type(given) is int))
        form.attrs[name] = int(given) if kind is bool else kind(given)

    return Codec(up, lambda node: kind(need(attribute_of(node, name))), (name,), default, keyword)


def axis(name: str, default: int | None = None) -> Codec:
    """torch lets a 0-dim tensor have an axis, and ONNX does not."""
    plain = attribute(name, int, default)
    return Codec(lambda form, given: plain.up(form, need(given, form.shape)), plain.down, (name,), default)


def window(name: str, default: int) -> Codec:
    """One number for each spatial axis. ONNX pads each end separately."""
    repeats = 2 if name == "pads" else 1

    def up(form: Form, given: Any) -> None:
        count = len(form.shape) - 2
        listed = given * count if len(list_of(given)) == 1 else given
        form.attrs[name] = tuple(need(listed, len(listed) == count > 0)) * repeats

    def down(node: Node) -> list[int]:
        count = rank_of(node.input(0)) - 2
        listed = tuple(node.attrs.get(name, (default,) * count * repeats))
        return need([*listed[:count]], listed == listed[:count] * repeats)

    return Codec(up, down, (name, "kernel_shape"), [default])


def fixed(value: Any) -> Codec:
    """An argument that must have this value."""
    return Codec(lambda _, given: require(given == value), lambda _: value)


def absent(*values: Any) -> Codec:
    """An optional argument that must have its default, which comes first, or a value as harmless."""
    values = values or (None,)
    return Codec(lambda _, given: require(given in values), None, default=values[0])


def ignored(value: Any = None) -> Codec:
    """An argument that does not bear on the result. It is written as `value`, if that is given."""
    return Codec(lambda form, given: None, None if value is None else lambda _: value)


def derived(enter: Callable[[Form], None]) -> Codec:
    """For a row that is raised and never lowered: `enter` completes the form from the whole call."""
    return Codec(lambda form, _: enter(form), refuse)
