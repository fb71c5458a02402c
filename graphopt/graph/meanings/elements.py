"""One element of a tensor, as a formula in a few primitive operations."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

from graphopt.graph.dtypes import DType

#: An element type, or the name of one that is still open.
Type: TypeAlias = DType | str
#: An integer that never overflows, as in a rule's guard.
WHOLE = DType.UNKNOWN
#: The operations whose last digits depend on the kernel that they are part of.
ROUNDING = frozenset({"Add", "Div", "Function", "Mul", "Pow", "Sqrt"})
_TESTS = frozenset({"Equal", "IsFinite", "IsNaN", "Less", "LessOrEqual", "Same"})
#: Every type that holds one of these holds it exactly.
_SMALL_NUMBERS = frozenset(map(str, range(128)))

_kernel: ContextVar[str] = ContextVar("kernel", default="")
_elements: WeakValueDictionary[tuple[Any, ...], Element] = WeakValueDictionary()


class Element:
    """Elements that are built alike are one object.

    `op` is "Variable", "Constant", "Cast", "Choose", "Function", "IsFinite", "Fails" (a division of its
    operands stops the run), "Same" (the same bits, or both NaN), "Unsigned" (a zero loses its sign if the
    second operand is true), or the ONNX operator of that name. `label` is a variable's or a function's name,
    or a constant's text.
    """

    __slots__ = ("__weakref__", "args", "kernel", "label", "op", "type")
    op: str
    type: Type
    args: tuple[Element, ...]
    label: str
    #: The operator that this is a step of, unless IEEE 754 fixes the step's result.
    kernel: str

    @staticmethod
    def of(op: str, type: Type, args: tuple[Element, ...] = (), label: str = "", kernel: str = "") -> Element:
        identity = op, type, args, label, kernel
        if (found := _elements.get(identity)) is None:
            found = _elements[identity] = Element()
            found.op, found.type, found.args, found.label, found.kernel = identity
        return found

    def __repr__(self) -> str:
        return f"{self.label or self.op}({', '.join(map(repr, self.args))})" if self.args else self.label

    def __add__(self, other: Operand) -> Element:
        return apply("Add", self, other)

    def __mul__(self, other: Operand) -> Element:
        return apply("Mul", self, other)

    def __sub__(self, other: Operand) -> Element:
        return self + -like(self, other)

    def __truediv__(self, other: Operand) -> Element:
        return apply("Div", self, other)

    def __rtruediv__(self, other: float) -> Element:
        return like(self, other) / self

    def __neg__(self) -> Element:
        return apply("Neg", self)

    def __abs__(self) -> Element:
        return apply("Abs", self)

    def __lt__(self, other: Operand) -> Element:
        return apply("Less", self, other)

    def __gt__(self, other: Operand) -> Element:
        return like(self, other) < self

    def __le__(self, other: Operand) -> Element:
        return apply("LessOrEqual", self, other)

    def __ge__(self, other: Operand) -> Element:
        return like(self, other) <= self

    def __and__(self, other: Element) -> Element:
        return apply("And", self, other)

    def __or__(self, other: Element) -> Element:
        return ~(~self & ~other)

    def __invert__(self) -> Element:
        return self.args[0] if self.op == "Not" else apply("Not", self)

    __radd__ = __add__
    __rmul__ = __mul__


#: A number stands for a constant of the other operand's type.
Operand: TypeAlias = Element | float | str


@contextmanager
def within(kernel: str) -> Iterator[None]:
    """Mark the arithmetic that is built meanwhile as steps of this kernel."""
    token = _kernel.set(kernel)
    try:
        yield
    finally:
        _kernel.reset(token)


def constant(number: float | str, type: Type) -> Element:
    """A number, or a type's "largest" or "lowest" finite value, or its "top" or "bottom" one of all."""
    return Element.of("Constant", type, label=str(int(number) if isinstance(number, bool) else number))


def variable(name: str, type: Type) -> Element:
    return Element.of("Variable", type, label=name)


def like(x: Element, given: Operand) -> Element:
    return given if isinstance(given, Element) else constant(given, x.type)


def apply(op: str, first: Element, *others: Operand, label: str = "") -> Element:
    args = first, *(like(first, other) for other in others)
    kernel = _kernel.get() if op in ROUNDING else ""
    return Element.of(op, DType.BOOL if op in _TESTS else first.type, args, label, kernel)


def function(name: str, first: Element, *others: Operand) -> Element:
    """A function of which a proof knows little more than that it gives equal results on equal operands."""
    return apply("Function", first, *others, label=name)


def cast(x: Element, to: Type) -> Element:
    if x.type == to:
        return x
    is_small = (
        x.op == "Constant" and x.label.removesuffix(".0") in _SMALL_NUMBERS and x.type is not DType.BOOL
    )
    return constant(x.label.removesuffix(".0"), to) if is_small else Element.of("Cast", to, (x,))


def choose(condition: Element, a: Operand, b: Operand) -> Element:
    model = a if isinstance(a, Element) else b
    assert isinstance(model, Element)
    a, b = like(model, a), like(model, b)
    if condition.op == "Constant":
        return b if condition.label == "0" else a
    return a if a is b else Element.of("Choose", model.type, (condition, a, b))


def is_nan(x: Element) -> Element:
    is_truth = x.op == "Cast" and x.args[0].type is DType.BOOL
    return constant(False, DType.BOOL) if is_truth else apply("IsNaN", x)


def is_finite(x: Element) -> Element:
    return apply("IsFinite", x)


def equals(a: Element, b: Operand) -> Element:
    return apply("Equal", a, b)


def parts(*roots: Element) -> list[Element]:
    """These elements and all that they consist of, each once and after its operands."""
    found: dict[Element, None] = {}

    def visit(element: Element) -> None:
        if element not in found:
            for operand in element.args:
                visit(operand)
            found[element] = None

    for root in roots:
        visit(root)
    return [*found]
