"""The lower-case functions that rules may call.

Every public function in this package's modules is one. Its annotations give the types that a rule is checked
against, and say how arguments are read: a constant tensor may stand for a number or a list, and an argument
that does not fit fails the guard. A first parameter of type `Draft` is filled by the engine. Where a helper
has no answer it raises `UnknownError`. The docstring's first paragraph goes into the rule reference.
"""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from importlib import import_module
from operator import or_
from types import FunctionType, NoneType, UnionType
from typing import Any, get_args, get_origin

from graphopt.graph.dims import Dim, Shape, Sym
from graphopt.graph.dtypes import DType
from graphopt.graph.ir import Value
from graphopt.graph.shapes.facts import UnknownError
from graphopt.graph.tensor import Tensor
from graphopt.rewrites.draft import Draft
from graphopt.rewrites.language import values
from graphopt.rewrites.language.terms import Type

Coercion = Callable[[Any], Any]


def _checked(kind: Any, read: Coercion = lambda given: given) -> Coercion:
    def coerce(given: Any) -> Any:
        if not isinstance(found := read(given), kind):
            raise UnknownError
        return found

    return coerce


def _dtype(given: Any) -> DType:
    found = given.dtype if isinstance(given, Value | Tensor) else DType.from_code(_checked(int)(given))
    if not found:
        raise UnknownError
    return found


def _values(given: Any) -> tuple[Value, ...]:
    found = values.items(given)
    checked = found.derived if isinstance(found, values.Operands) else {}  # a wide node has many readers
    if "values" not in checked:
        checked["values"] = all(isinstance(item, Value) for item in found)
    if not checked["values"]:
        raise UnknownError
    return found


@dataclass(frozen=True, slots=True)
class Parameter:
    takes: Type
    read: Coercion


_PARAMETERS: dict[Any, Parameter] = {
    Any: Parameter(Type.ANY, lambda given: given),
    Value: Parameter(Type.TENSOR, _checked(Value)),
    Tensor: Parameter(
        Type.TENSOR | Type.TENSOR_ATTRIBUTE, _checked(Tensor, lambda given: getattr(given, "const", given))
    ),
    DType: Parameter(Type.TENSOR | Type.TENSOR_ATTRIBUTE | Type.NUMBER, _dtype),
    str: Parameter(Type.STRING, _checked(str)),
    int: Parameter(Type.AS_NUMBER, _checked(int, values.number)),
    float: Parameter(Type.AS_NUMBER, _checked(int | float, values.number)),
    Dim: Parameter(Type.AS_NUMBER, _checked(int | Sym, values.number)),
    values.Ints: Parameter(Type.AS_LIST, lambda given: tuple(map(_checked(int), values.items(given)))),
    Shape: Parameter(Type.AS_LIST, lambda given: tuple(map(_checked(int | Sym), values.items(given)))),
    tuple[Value, ...]: Parameter(Type.AS_LIST, _values),
    tuple[Any, ...]: Parameter(Type.AS_LIST, values.items),
}
_TYPES = {
    **dict.fromkeys((bool, int, float, DType, Sym), Type.NUMBER),
    Value: Type.TENSOR,
    tuple: Type.LIST,
    str: Type.STRING,
    NoneType: Type.NONE,
}


def type_of(annotation: Any) -> Type:
    """The type that a rule sees for a result with this annotation."""
    if annotation in _TYPES:
        return _TYPES[annotation]
    if isinstance(annotation, UnionType):
        return reduce(or_, map(type_of, get_args(annotation)))
    return Type.LIST if get_origin(annotation) is tuple else Type.ANY


def _optional(plain: Parameter) -> Parameter:
    return Parameter(
        plain.takes | Type.NONE, lambda given: None if values.stated(given) is None else plain.read(given)
    )


_PARAMETERS |= {kind | None: _optional(plain) for kind, plain in _PARAMETERS.items() if kind is not Any}


@dataclass(frozen=True, slots=True)
class Helper:
    function: Callable[..., Any]
    wants_draft: bool
    parameters: tuple[Parameter, ...]
    #: The parameters' annotations.
    kinds: tuple[Any, ...]
    result: Type
    signature: str


def _describe(name: str, function: FunctionType) -> Helper:
    kinds = dict(function.__annotations__)
    result = type_of(kinds.pop("return"))
    given = {key: _PARAMETERS[kind] for key, kind in kinds.items() if kind is not Draft}
    signature, annotations = f"{name}({', '.join(given)})", tuple(kinds[key] for key in given)
    return Helper(function, len(given) < len(kinds), tuple(given.values()), annotations, result, signature)


HELPERS = {
    # A trailing underscore keeps a helper such as `len` from hiding Python's own.
    name.rstrip("_"): _describe(name.rstrip("_"), function)
    for module in (import_module(f"{__name__}.{info.name}") for info in pkgutil.iter_modules(__path__))
    for name, function in vars(module).items()
    if isinstance(function, FunctionType) and function.__module__ == module.__name__ and name[0] != "_"
}
