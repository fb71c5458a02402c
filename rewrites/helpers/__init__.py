"""The lower-case functions that rules may call.

Every public function in this package's modules is one. Its annotations say how arguments are read: a constant
tensor may stand for a number or a list, and an argument that does not fit fails the guard. A first parameter
of type `Draft` is filled by the engine. The docstring goes into the rule reference.
"""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from types import FunctionType
from typing import Any

from graphopt.graph.dims import Dim, Shape, Sym
from graphopt.graph.dtypes import DType
from graphopt.graph.ir import Value
from graphopt.graph.shapes.facts import UnknownError
from graphopt.graph.tensor import Tensor
from graphopt.rewrites.draft import Draft
from graphopt.rewrites.language import values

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


_COERCIONS: dict[Any, Coercion] = {
    Any: lambda given: given,
    Value: _checked(Value),
    Tensor: _checked(Tensor, lambda given: getattr(given, "const", given)),
    DType: _dtype,
    str: _checked(str),
    int: _checked(int, values.number),
    float: _checked(int | float, values.number),
    Dim: _checked(int | Sym, values.number),
    values.Ints: lambda given: tuple(map(_checked(int), values.items(given))),
    Shape: lambda given: tuple(map(_checked(int | Sym), values.items(given))),
    tuple[Any, ...]: values.items,
}
_COERCIONS |= {
    kind | None: lambda given, coerce=coerce: None if values.stated(given) is None else coerce(given)
    for kind, coerce in _COERCIONS.items()
    if kind is not Any
}


@dataclass(frozen=True, slots=True)
class Helper:
    function: Callable[..., Any]
    wants_draft: bool
    coercions: tuple[Coercion, ...]
    signature: str


def _describe(name: str, function: FunctionType) -> Helper:
    kinds = {key: kind for key, kind in function.__annotations__.items() if key != "return"}
    given = {key: kind for key, kind in kinds.items() if kind is not Draft}
    coercions = tuple(_COERCIONS[kind] for kind in given.values())
    return Helper(function, len(given) < len(kinds), coercions, f"{name}({', '.join(given)})")


HELPERS = {
    # A trailing underscore keeps a helper such as `len` from hiding Python's own.
    name.rstrip("_"): _describe(name.rstrip("_"), function)
    for module in (import_module(f"{__name__}.{info.name}") for info in pkgutil.iter_modules(__path__))
    for name, function in vars(module).items()
    if isinstance(function, FunctionType) and function.__module__ == module.__name__ and name[0] != "_"
}
