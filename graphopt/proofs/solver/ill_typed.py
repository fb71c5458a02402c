"""List the ill-typed nodes that the proof of a promotion rule goes through.

A rule that reads only types cannot tell most nodes apart, so a few stand for all:

- Operators are alike if the same rules cover them, no rule names them on its right side, and the stated
  meaning treats them alike.
- An operand counts by its type, and by whether it is 0-dim or has an unknown rank.
- At most two operands decide the common type of a list, and `cast_all` casts each operand by itself. So a
  list of three or more is like a short one: its first operand, those that decide, and any one of the others.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import combinations_with_replacement, product

from graphopt.graph.dtypes import FLOATS, INTEGERS, DType
from graphopt.graph.properties import Promotion, Trait
from graphopt.graph.records import COMMUTATIVE, RECORDS
from graphopt.graph.signatures import NEWEST_OPSET, NUMBERS, Schema, data_variable, signature, versions
from graphopt.proofs.solver.promoted import Kind, kind_of, likeness
from graphopt.rewrites.draft import OLDEST_OPSET
from graphopt.rewrites.language.syntax import Name, Operator, Pattern, Rule, Variadic, roots
from graphopt.rewrites.language.terms import Apply, Build, Call, Term, Type, Variable, subterms

#: This many operands stand for any more.
_MANY = 3
#: Higher kinds come first, so that integers without a common type do not meet before a float decides.
_TYPES = sorted(NUMBERS, key=lambda t: (t not in FLOATS, t not in INTEGERS, t is not DType.FLOAT32, t))
#: The pairs whose common type is neither of the two.
_JOINT = (DType.FLOAT16, DType.BFLOAT16), (DType.UINT8, DType.INT8)
_TYPE_HELPERS = frozenset(
    {"all_of_type", "cast_all", "cast_like", "common_type", "declared_type", "dtype"}
    | {"is_float", "is_half", "is_integer", "is_whole", "lossless"}
)
#: The length of an operand that has dimensions.
LENGTH = 16


@dataclass(frozen=True, slots=True)
class Operand:
    dtype: DType
    shape: tuple[int, ...] | None
    #: For a 0-dim constant, whether the common type holds its value. None for any other operand.
    fits: bool | None = None


@dataclass(frozen=True, slots=True)
class Case:
    #: Operators that are alike. The first stands for all.
    ops: tuple[str, ...]
    operands: tuple[Operand, ...]
    declared: DType


def cases(rules: Sequence[Rule]) -> Iterator[tuple[Case, Sequence[Rule]]]:
    """The cases that the last rule may fit, each with those of the rules that may."""
    built = {t.op for rule in rules for t in _terms(rule) if isinstance(t, Build)}
    for count in range(1, _MANY + 1):
        groups: dict[tuple[tuple[Rule, ...], object], list[str]] = defaultdict(list)
        for op in sorted(op for root in _roots(rules[-1]) for op in root.ops):
            if count in _counts(op) and _may_fit(rules[-1], op, count):
                rivals = tuple(rule for rule in rules if _may_fit(rule, op, count))
                is_known = signature(op, NEWEST_OPSET) is not None
                traits = likeness(op, count), op in built and op, count == 2 and op in COMMUTATIVE, is_known
                groups[rivals, traits].append(op)
        for (rivals, _), members in groups.items():
            ops = tuple(members)
            declared_types = _declared_types(ops[0], rivals)
            for operands in _operand_lists(ops, count, rivals):
                if any(ill_typed_opsets(op, tuple(x.dtype for x in operands)) for op in ops):
                    yield from ((Case(ops, operands, declared), rivals) for declared in declared_types)


def _operand_lists(ops: Sequence[str], count: int, rules: Sequence[Rule]) -> Iterator[tuple[Operand, ...]]:
    plain = [Operand(dtype, shape) for dtype in _TYPES for shape in ((LENGTH,), ())]
    if count < _MANY:
        options = plain + [Operand(dtype, None) for dtype in _TYPES]
        if _calls(rules, "stays_wide"):
            options += [Operand(dtype, (), fits) for dtype in _TYPES for fits in (True, False)]
        yield from product(options, repeat=count)
    elif kind_of(ops[0]) in (Kind.FIRST, Kind.NORMALIZING) or any(
        len(root.inputs) > 1 for rule in rules for root in _roots(rule)
    ):
        tails: list[tuple[Operand, ...]] = [*combinations_with_replacement(plain, 2)]
        for (a, b), shape in product(_JOINT, ((LENGTH,), ())):
            tails += [(Operand(a, shape), Operand(b, shape), other) for other in plain]
        yield from ((first, *tail) for first in plain for tail in tails)
    else:
        yield from combinations_with_replacement(plain, _MANY)


def _declared_types(op: str, rules: Sequence[Rule]) -> Sequence[DType]:
    reads = _calls(rules, "declared_type")
    tests = [call.operands[0] for call in _calls(rules, "is_integer")]
    if not all(read in tests for read in reads) or len(reads) > sum(test in reads for test in tests):
        return DType.UNKNOWN, *_TYPES
    return (DType.UNKNOWN, DType.INT64) if reads or op == "Div" else (DType.UNKNOWN,)


def places(schema: Schema, count: int) -> list[int]:
    """The positions of the operands, as opposed to the arguments. Required ones may exceed the count."""
    is_all, data = Trait.PROMOTES_ALL in RECORDS[schema.op].traits, data_variable(schema)
    formals = {k: formal for k in range(len(schema.inputs) + count) if (formal := schema.formal(k))}
    own = [k for k, formal in formals.items() if is_all or formal.type == data]
    return own[: max(count, sum(not formals[k].option for k in own))]


@cache
def _schemas(op: str) -> dict[int, Schema]:
    """Each version of an operator that the mender asks the rules about, by its first opset."""
    if op not in RECORDS or RECORDS[op].promotion in (Promotion.ARGUMENTS, Promotion.OPAQUE):
        return {}
    opsets = sorted({max(version.since, OLDEST_OPSET) for version in versions(op)})
    return {opset: found for opset in opsets if (found := signature(op, opset))}


@cache
def _counts(op: str) -> set[int]:
    return {min(len(places(s, n)), _MANY) for s in _schemas(op).values() for n in range(1, _MANY + 1)}


@cache
def ill_typed_opsets(op: str, dtypes: tuple[DType, ...]) -> list[int]:
    """The first opset of each version that refuses these operands. The last fills any required places."""
    found = []
    for opset, schema in _schemas(op).items():
        own, groups = places(schema, len(dtypes)), defaultdict(set)
        if min(len(own), _MANY) != min(len(dtypes), _MANY):
            continue
        for k, place in enumerate(own):
            if formal := schema.formal(place):
                groups[formal.type].add(dtypes[min(k, len(dtypes) - 1)])
        if any(len(types) > 1 or not types <= schema.types[name] for name, types in groups.items()):
            found.append(opset)
    return found


def _roots(rule: Rule) -> list[Operator]:
    return [root for root in roots(rule.pattern) if isinstance(root, Operator)]


def _may_fit(rule: Rule, op: str, count: int) -> bool:
    def takes(inputs: Sequence[Pattern]) -> bool:
        is_fixed = len(inputs) < _MANY and all(isinstance(part, Name) for part in inputs)
        return len(inputs) == count or not is_fixed

    return any(op in root.ops and takes(root.inputs) for root in _roots(rule))


def _terms(rule: Rule) -> list[Term]:
    return [part for term in (*(t for _, t in rule.clauses), rule.replacement) for part in subterms(term)]


def _calls(rules: Sequence[Rule], helper: str) -> list[Call]:
    return [t for rule in rules for t in _terms(rule) if isinstance(t, Call) and t.helper == helper]


def reads_only_types(rule: Rule) -> bool:
    """Whether the rule treats alike all the nodes that one case stands for."""
    root = rule.pattern.inner if isinstance(rule.pattern, Name) else rule.pattern
    if not isinstance(root, Operator) or root.keywords or root.output is not None:
        return False
    names = [part.name for part in root.inputs if isinstance(part, Name) and part.inner is None]
    lists = [part.name for part in root.inputs[-1:] if isinstance(part, Variadic)]
    if not len({*names, *lists}) == len(root.inputs) < _MANY:
        return False
    lets = {name: term for name, term in rule.clauses if name}

    def is_common_type(term: Term) -> bool:
        term = lets.get(term.name, term) if isinstance(term, Variable) else term
        if lists or not isinstance(term, Call) or term.helper != "common_type":
            return False
        return {getattr(item, "name", "") for item in term.operands[0].operands} == {*names}

    def is_plain(term: Term) -> bool:
        on_types = all(operand.type is Type.NUMBER for operand in term.operands)
        if isinstance(term, Call) and term.helper == "stays_wide":
            return is_common_type(term.operands[1])
        if isinstance(term, Call) and term.helper == "cost":
            return on_types
        if isinstance(term, Call):
            return term.helper in _TYPE_HELPERS
        if isinstance(term, Apply) and term.symbol == "spread":
            return term.operands[0].type is Type.LIST
        if isinstance(term, Apply):
            is_choice = term.symbol == "if" and term.operands[0].type is Type.NUMBER
            return term.symbol == "list" or is_choice or on_types
        if isinstance(term, Build):
            return all((term.op, name, t.type) == ("Cast", "to", Type.NUMBER) for name, t in term.keywords)
        return not isinstance(term, Variable) or term.name != root.variable

    guards = [term for name, term in rule.clauses if name is None]
    return all(guard.type is Type.NUMBER for guard in guards) and all(map(is_plain, _terms(rule)))
