"""Turn elements into z3's formulas. This file has integers and truth values; the floats are in two others."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import z3

from graphopt.graph.dtypes import FLOATS, INTEGERS, SIGNED, DType
from graphopt.graph.meanings.elements import WHOLE, Element

#: Enough for sums of a few 64-bit numbers, and for comparing those with any number below 2**100.
_WHOLE_BITS = 104
_BITWISE: dict[str, Callable[..., Any]] = {
    "Add": lambda a, b: a + b,
    "Mul": lambda a, b: a * b,
    "Neg": lambda a: -a,
    "BitwiseAnd": lambda a, b: a & b,
    "BitwiseOr": lambda a, b: a | b,
    "BitwiseXor": lambda a, b: a ^ b,
    "BitwiseNot": lambda a: ~a,
}
_LOGIC: dict[str, Callable[..., Any]] = {
    "And": z3.And,
    "Not": z3.Not,
    "Less": lambda a, b: z3.And(z3.Not(a), b),
    "LessOrEqual": z3.Implies,
    "Equal": lambda a, b: a == b,
}


def type_of(element: Element) -> DType:
    assert isinstance(element.type, DType)
    return element.type


def is_whole(dtype: DType) -> bool:
    return dtype in INTEGERS or dtype is WHOLE


def is_signed(dtype: DType) -> bool:
    return dtype in SIGNED or dtype is WHOLE


def bits_of(dtype: DType) -> int:
    return _WHOLE_BITS if dtype is WHOLE else dtype.bits if dtype in INTEGERS else 64


class Theory:
    """One question's formulas. A subclass says what floats are."""

    def __init__(self) -> None:
        #: What is known of the variables that were made up on the way.
        self.facts: list[Any] = []
        #: For each unknown function, the operands and the result of each use.
        self.uses: dict[str, list[tuple[list[Any], Any]]] = {}
        self._done: dict[Element, Any] = {}

    def __call__(self, element: Element) -> Any:
        if element not in self._done:
            self._done[element] = self._translate(element, [*map(self, element.args)])
        return self._done[element]

    def _translate(self, element: Element, args: list[Any]) -> Any:
        op, dtype = element.op, type_of(element)
        if op == "Variable":
            return self.variable(element.label, dtype)
        if op == "Choose":
            return self.choose(*args) if dtype in FLOATS else z3.If(*args)
        source = type_of(element.args[0]) if args else dtype
        if op == "Same":
            return self.same(args[0], args[1], source)
        if op == "Fails":  # an integer division by 0, or of the lowest value by -1, stops the run
            if not is_whole(source):
                return z3.BoolVal(False)
            overflows = z3.And(is_signed(source), args[0] == 1 << (bits_of(source) - 1), args[1] == -1)
            return z3.Or(args[1] == 0, overflows)
        if source in FLOATS or (op == "Cast" and dtype in FLOATS):
            found = self.float_operation(element, args)
        elif op == "Unsigned":
            found = args[0]
        elif op in ("IsNaN", "IsFinite") and (is_whole(source) or source is DType.BOOL):
            found = z3.BoolVal(op == "IsFinite")
        elif source is DType.BOOL:
            found = _logic(element, args)
        else:
            found = self._integer(element, args, source) if is_whole(source) else None
        return self.unknown(element, args) if found is None else found

    def _integer(self, element: Element, args: list[Any], source: DType) -> Any:
        op, signed, bits = element.op, is_signed(source), bits_of(source)
        match op:
            case "Constant":
                return z3.BitVecVal(_whole_number(element.label, source), bits)
            case "Abs":
                return z3.If(args[0] < 0, -args[0], args[0]) if signed else args[0]
            case "Equal":
                return args[0] == args[1]
            case "Less":
                return args[0] < args[1] if signed else z3.ULT(*args)
            case "LessOrEqual":
                return args[0] <= args[1] if signed else z3.ULE(*args)
            case "Div" | "Mod":
                divide = {"Div": (z3.UDiv, lambda a, b: a / b), "Mod": (z3.URem, z3.SRem)}[op][signed]
                found = z3.If(args[1] == 0, self.unknown(element, args), divide(*args))
                self._relate_division(element, args, found)
                return found
            case "Function" if element.label == "Shift LEFT":
                return args[0] << args[1]
            case "Function" if element.label == "Shift RIGHT":
                return args[0] >> args[1] if signed else z3.LShR(*args)
            case "Cast" if element.type is DType.BOOL:
                return args[0] != 0
            case "Cast" if is_whole(target := type_of(element)):
                if (more := bits_of(target) - bits) <= 0:
                    return z3.Extract(bits_of(target) - 1, 0, args[0])
                return (z3.SignExt if signed else z3.ZeroExt)(more, args[0])
        return _BITWISE[op](*args) if op in _BITWISE else None

    def _relate_division(self, element: Element, args: list[Any], found: Any) -> None:
        """A quotient and its remainder make up the dividend, which z3 cannot find bit by bit."""
        op = "Mod" if element.op == "Div" else "Div"
        other = self._done.get(Element.of(op, element.type, element.args, element.label, element.kernel))
        if other is not None:
            whole, rest = (found, other) if op == "Mod" else (other, found)
            self.facts.append(z3.Or(args[1] == 0, args[0] - whole * args[1] == rest))

    def unknown(self, element: Element, args: Sequence[Any]) -> Any:
        """The result of a function of which nothing is known."""
        types = [type_of(operand) for operand in element.args]
        name = f"{element.kernel} {element.op} {element.label} {types} {element.type}"
        return self.function(name, args, types, type_of(element))

    def function(self, name: str, args: Sequence[Any], types: Sequence[DType], dtype: DType) -> Any:
        """A new variable, which equals that of each other use with the same operands."""
        earlier = self.uses.setdefault(name, [])
        result = self.variable(f"{name} {len(earlier)}", dtype)
        for operands, other in earlier:
            self.facts.append(
                z3.Implies(z3.And(*map(self.same, args, operands, types)), self.same(result, other, dtype))
            )
        earlier.append(([*args], result))
        return result

    def variable(self, name: str, dtype: DType) -> Any:
        return z3.Bool(name) if dtype is DType.BOOL else z3.BitVec(name, bits_of(dtype))

    def same(self, a: Any, b: Any, dtype: DType) -> Any:
        return a == b

    def choose(self, condition: Any, a: Any, b: Any) -> Any:
        return z3.If(condition, a, b)

    def float_operation(self, element: Element, args: list[Any]) -> Any:
        """None if nothing is known of it."""
        raise NotImplementedError

    def value(self, model: Any, element: Element) -> Any:
        """An element in one of z3's answers, as a Python number."""
        found = model.eval(self(element), model_completion=True)
        if element.type is DType.BOOL:
            return z3.is_true(found)
        return found.as_signed_long() if is_signed(type_of(element)) else found.as_long()


def _logic(element: Element, args: list[Any]) -> Any:
    if element.op == "Constant":
        return z3.BoolVal(element.label not in ("0", "0.0", "-0.0", "bottom", "lowest"))
    if element.op == "Cast" and is_whole(target := type_of(element)):
        return z3.If(args[0], *(z3.BitVecVal(number, bits_of(target)) for number in (1, 0)))
    return _LOGIC[element.op](*args) if element.op in _LOGIC else None


def _whole_number(text: str, dtype: DType) -> int:
    if text in ("top", "largest", "bottom", "lowest"):
        limits = np.iinfo(dtype.numpy)
        return int(limits.max if text in ("top", "largest") else limits.min)
    return int(text) if text.lstrip("-").isdigit() else 0 if text == "nan" else int(float(text))
