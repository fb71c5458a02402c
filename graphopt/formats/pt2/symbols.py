"""Shape expressions, which an archive spells as sympy source. They are parsed and never evaluated."""

import ast
import re
from collections.abc import Callable
from functools import reduce

from graphopt.errors import ModelError
from graphopt.formats.pt2.schema import Json, only
from graphopt.graph import dims
from graphopt.graph.dims import Atom, Dim, Shape, Sym

MAX_EXPRESSION = 20_000
#: torch counts up to the number in a symbol's name.
SYMBOL = re.compile(r"[a-z]{1,3}[0-9]{1,6}")
_FLOAT = re.compile(r"-?[0-9]{1,30}(\.[0-9]{0,30})?(e[-+]?[0-9]{1,3})?")
_CONSTANTS = {"true", "false", "oo"}
_FUNCTIONS = set(
    """Abs Add And CeilDiv CeilToInt CleanDiv Equality ExprCondPair FloatPow FloatTrueDiv FloorDiv FloorToInt
    GreaterThan Identity IntTrueDiv Integer IsNonOverlappingAndDenseIndicator LessThan Max Min Mod
    ModularIndexing Mul Not OpaqueUnaryFn_sqrt Or Piecewise PythonMod RShift Rational RoundDecimal RoundToInt
    StrictGreaterThan StrictLessThan ToFloat TruncToFloat TruncToInt Unequality Where ceiling floor""".split()  # noqa: SIM905
)
_POWERS = {"Pow", "PowByNatural", "LShift"}
_ARITHMETIC: dict[str, Callable[[Dim, Dim], Dim]] = {
    "Add": lambda a, b: a + b,
    "Mul": lambda a, b: a * b,
    "FloorDiv": dims.floor_divide,
    "Max": dims.maximum,
    "Min": dims.minimum,
}
_SPELLINGS = {"floordiv": "FloorDiv", "min": "Min", "max": "Max", "broadcast": "Max"}


class InexpressibleError(ModelError):
    """Something that an exported program has no way to say."""


def parse(text: str) -> ast.expr | None:
    """The expression, if it is nothing but arithmetic on symbols and numbers."""
    try:
        tree = ast.parse(text, mode="eval").body if len(text) <= MAX_EXPRESSION else None
        return tree if tree and _is_arithmetic(tree) else None
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _is_arithmetic(tree: ast.expr) -> bool:
    match tree:
        case ast.Constant(int(number)) | ast.UnaryOp(ast.USub(), ast.Constant(int(number))):
            return number < 2**64
        case ast.Name(name) | ast.UnaryOp(ast.USub(), ast.Name(name)):
            return name in _CONSTANTS
        case ast.Call(ast.Name("Symbol"), [ast.Constant(str(name))], assumptions):
            return bool(SYMBOL.fullmatch(name)) and all(map(_is_assumption, assumptions))
        case ast.Call(ast.Name("Float"), [ast.Constant(str(digits))], [ast.keyword("precision", bits)]):
            return bool(_FLOAT.fullmatch(digits)) and ast.unparse(bits) == "53"
        case ast.Call(ast.Name(name), [base, exponent], []) if name in _POWERS:
            # sympy computes a power of two numbers at once, however long that takes.
            return _is_arithmetic(base) and _is_arithmetic(exponent) and bool(symbol_names(ast.unparse(tree)))
        case ast.Call(ast.Name(name), operands, []):
            return name in _FUNCTIONS and all(map(_is_arithmetic, operands))
    return False


def _is_assumption(keyword: ast.keyword) -> bool:
    is_flag = isinstance(keyword.value, ast.Constant) and isinstance(keyword.value.value, bool)
    return is_flag and bool(re.fullmatch("[a-z][a-z_]*", keyword.arg or ""))


def symbol_names(text: str) -> list[str]:
    return re.findall(r"Symbol\('(\w+)'", text)


def declared(shape: Shape | None) -> tuple[int | str, ...] | None:
    """The shape as a port declares it."""
    return None if shape is None else tuple(size if isinstance(size, int) else repr(size) for size in shape)


class Symbols:
    """A program's dimensions, to and from their JSON."""

    def __init__(self) -> None:
        #: The size that each symbol had when the program was exported.
        self.hints: dict[str, int] = {}
        self._dims: dict[str, Dim] = {}
        self._texts: dict[Dim, str] = {}

    def read(self, size: Json) -> Dim:
        tag, content = only(size)
        if tag != "as_expr":
            return int(content) if tag == "as_int" else dims.fresh()
        text = content["expr_str"]
        if text not in self._dims:
            tree = parse(text)
            self._dims[text] = self._convert(tree) if tree else dims.fresh()
            self._texts.setdefault(self._dims[text], text)
        dim = self._dims[text]
        hint = (content.get("hint") or {}).get("as_int")
        if isinstance(dim, Sym) and hint is not None:
            self._learn(dim, hint)
        return dim

    def _learn(self, dim: Sym, hint: int) -> None:
        """An input's dimension is `a * symbol + b`, and the symbol may appear nowhere by itself."""
        (monomial, factor), *others = [term for term in dim.terms.items() if term[0]]
        if not others and len(monomial) == 1 and monomial[0].op == "named":
            self.hints.setdefault(str(monomial[0].args[0]), (hint - dim.terms.get((), 0)) // factor)

    def _convert(self, tree: ast.expr) -> Dim:
        match tree:
            case ast.Call(ast.Name("Integer"), [ast.Constant() | ast.UnaryOp(_, ast.Constant()) as number]):
                return int(ast.literal_eval(number))
            case ast.Call(ast.Name("Pow"), [base, ast.Call(ast.Name("Integer"), [ast.Constant(int(n))])]) if (
                n <= 8
            ):
                return dims.product([self._convert(base)] * n)
            case ast.Call(ast.Name(name), [_, _, *_] as operands) if name in _ARITHMETIC:
                return reduce(_ARITHMETIC[name], map(self._convert, operands))
            case ast.Call(ast.Name("Symbol"), [ast.Constant(str(name))]):
                dim = dims.symbol("named", name)
            case _:
                dim = dims.symbol("expression", ast.unparse(tree), low=-float("inf"))
        self._texts.setdefault(dim, ast.unparse(tree))
        return dim

    def write(self, dim: Dim) -> Json:
        if isinstance(dim, int):
            return {"as_int": dim}
        return {"as_expr": {"expr_str": self._spell(dim), "hint": None}}

    def _spell(self, dim: Dim) -> str:
        if isinstance(dim, int):
            return f"Integer({dim})"
        if dim in self._texts:
            return self._texts[dim]
        if dim.atom:
            return self._spell_atom(dim.atom)
        terms = (
            _call("Mul", [f"Integer({factor})", *(self._spell(dims.from_terms({(a,): 1})) for a in atoms)])
            for atoms, factor in dim.terms.items()
        )
        return _call("Add", [*terms])

    def _spell_atom(self, atom: Atom) -> str:
        if atom.op not in _SPELLINGS:
            raise InexpressibleError("a value's shape is not known")
        operands = atom.args[0] if isinstance(atom.args[0], frozenset) else atom.args
        spelled = [self._spell(operand) for operand in operands if isinstance(operand, int | Sym)]
        return (
            f"FloorDiv({', '.join(spelled)})"
            if atom.op == "floordiv"
            else _call(_SPELLINGS[atom.op], spelled)
        )


def _call(commutative: str, operands: list[str]) -> str:
    return operands[0] if len(operands) == 1 else f"{commutative}({', '.join(sorted(operands))})"
