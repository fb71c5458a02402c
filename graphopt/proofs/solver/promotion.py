"""Prove that a rule of type promotion gives each ill-typed node that it mends its stated meaning."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import chain, islice
from typing import Any

import numpy as np

from graphopt.graph.dtypes import FLOATS, HALVES, Array, DType
from graphopt.graph.ir import Graph, Model, Port, Value, constant
from graphopt.graph.meanings.elements import Element, apply, cast, equals, parts, variable
from graphopt.graph.records import BROADCASTING, COMMUTATIVE, REDUCTIONS, UNARY
from graphopt.graph.signatures import NUMBERS, schema, signature
from graphopt.graph.tensor import Tensor
from graphopt.parity.reference.promoted import result_type
from graphopt.proofs.confirming import confirm
from graphopt.proofs.counterexample import Counterexample
from graphopt.proofs.firing import promotes
from graphopt.proofs.solver.ill_typed import LENGTH, Case, cases, ill_typed_opsets, places, reads_only_types
from graphopt.proofs.solver.paths import Explorer, OutOfTimeError
from graphopt.proofs.solver.promoted import Computation, element, meaning
from graphopt.proofs.solver.questions import Questions
from graphopt.rewrites.language.syntax import Rule
from graphopt.rewrites.preview import preview, view_of
from graphopt.rewrites.promotion.plan import rules_with
from graphopt.rewrites.standings import Standing

_LATE = "the solver ran out of time"
#: The opsets of counterexamples. Every supported onnxruntime runs them.
_OPSETS = range(21, 6, -1)
#: The models that are tried for one case, and the cases for one operator and one kind of doubt.
_MODELS, _TRIES = 4, 12
#: The arguments and attributes that let an operator run on vectors.
_ARGUMENTS: dict[str, dict[int, Any]] = {"CumSum": {1: 0}, "Pad": {1: [1, 1]}}
_ATTRIBUTES = {"Concat": {"axis": 0}}
_ON_VECTORS = (BROADCASTING - {"BitShift", "Where"} | UNARY | REDUCTIONS | {"Clip", "LayerNormalization"}) | {
    *_ARGUMENTS,
    *_ATTRIBUTES,
}


def prove_promotion(rule: Rule, deadline: float) -> Standing | Counterexample:
    """The rule takes the place of its namesake in the topic, where the first rule that fits wins."""
    rules = rules_with(rule)
    if rule not in rules or not promotes(rule):
        return Standing("tested", "it is none of the rules that promote types")
    proof = _Proof(rules[: rules.index(rule) + 1], deadline)
    try:
        if found := proof.counterexample():
            return found
    except OutOfTimeError:
        return Standing("tested", proof.obstacle or _LATE)
    if odd := next((other for other in proof.asked if not reads_only_types(other)), None):
        return Standing("tested", f"{odd.name} reads more of a node than its types")
    if proof.obstacle or not proof.has_fired:
        return Standing("tested", proof.obstacle or "it fires on no ill-typed node")
    return Standing("proved", "all values, sizes and ranks")


def _holds_in(half: DType, x: Element) -> Element:
    """Whether a half type holds a factor. `stays_wide` answers no for just these constants."""
    wide = cast(x, DType.FLOAT32)
    return equals(cast(cast(wide, half), DType.FLOAT32), wide)


def _computation(result: Any, values: list[Value]) -> Computation | None:
    """A right side as the mender reads it. None unless it is one operator on the operands, between casts."""

    def under_casts(value: Value) -> tuple[Value, tuple[DType, ...]]:
        if value.producer and value.producer.op == "Cast" and isinstance(x := value.producer.input(0), Value):
            inner, route = under_casts(x)
            return inner, (*route, value.dtype)
        return value, ()

    if not isinstance(result, Value):
        return None
    core, after = under_casts(result)
    inputs = core.producer.inputs if core.producer else [core]
    if len(inputs) != len(values) or len(after) > 1:
        return None
    op = core.producer.op if core.producer else "Identity"
    routes = dict(under_casts(given) for given in inputs if isinstance(given, Value))
    is_in_order = [*routes] == values or (op in COMMUTATIVE and [*routes] == values[::-1])
    if not is_in_order or not NUMBERS.issuperset(chain(after, *routes.values())):
        return None
    return Computation(op, tuple(reduce(cast, routes[value], element(value)) for value in values), *after)


def _claims(got: Computation, want: Computation) -> list[Element] | None:
    """What makes two computations equal. None if they differ in an operator or a type."""
    got, want = got.spelled(), want.spelled()
    pairs = [*zip(got.operands, want.operands, strict=True)]
    if (a := got.formula()) and (b := want.formula()):
        pairs = [(a, b)]
    elif (got.op, got.result) != (want.op, want.result):
        return None
    if any(x.type is not y.type for x, y in pairs):
        return None
    return [apply("Same", x, y) for x, y in pairs if x is not y]


class _Proof:
    def __init__(self, rules: Sequence[Rule], deadline: float) -> None:
        self.rules, self.rule, self.explorer = rules, rules[-1], Explorer(deadline)
        self.questions = Questions(self.explorer, is_exact=True)
        #: The rules that some case was put to, as an ordered set.
        self.asked: dict[Rule, None] = {self.rule: None}
        #: Why some case is not proved.
        self.obstacle = ""
        self.has_fired = False
        self._node = Graph().add("Identity")
        self._misfits: dict[tuple[DType, DType], Any] = {}
        self._tries: Counter[tuple[str, str]] = Counter()

    def counterexample(self) -> Counterexample | None:
        for case, rivals in cases(self.rules):
            self.explorer.remaining(0)
            self.asked.update(dict.fromkeys(rivals))
            if found := self._decide(case, rivals):
                return found
        return None

    def _decide(self, case: Case, rivals: Sequence[Rule]) -> Counterexample | None:
        if (made := self._operands(case)) is None:
            return None
        (values, premises), op = made, case.ops[0]
        self._node.output.source = Port("y", case.declared) if case.declared else None
        found = preview(rivals, view_of(self._node, op, values))
        if found is None or found[0] is not self.rule:
            return None
        self.has_fired = True
        if (want := meaning(op, values, case.declared)) is None:
            self.obstacle = self.obstacle or "it fires on operands that have no common type"
            return None
        got = _computation(found[1], values)
        # Where the operator changes, the mender inserts no casts.
        if got is None or (got.op != op and got != Computation(got.op, tuple(map(element, values)))):
            return self._doubt(case, "the mender cannot follow its right side", premises)
        if got == want:
            return None
        unconfirmed = "the solver leaves a doubt that onnxruntime does not confirm"
        if (claims := _claims(got, want)) is None:
            types = [x.type for x in (*got.operands, *want.operands)]
            return self._doubt(case, unconfirmed, premises, f"{types}")
        for claim in claims:
            read = {part for part in parts(claim) if part.op == "Variable"}
            known = [premise for premise in premises if not read.isdisjoint(parts(premise))]
            if not (answer := self.questions.follows(claim, known, {})):
                why = _LATE if answer is None else unconfirmed
                return self._doubt(case, why, [~claim, *premises], f"{claim}")
        return None

    def _operands(self, case: Case) -> tuple[list[Value], list[Element]] | None:
        """Values for the rules to read, and what is known of their elements. None if there are none such.

        A constant holds one number of those that `stays_wide` treats alike, and the proof covers them all.
        """
        values, premises = [Value(f"x{k}") for k in range(len(case.operands))], []
        for value, operand in zip(values, case.operands, strict=True):
            value.dtype, value.shape = operand.dtype, operand.shape
        for value, operand in zip(values, case.operands, strict=True):
            if operand.fits is None:
                continue
            common = result_type(values)
            if (number := 1 if operand.fits else self._misfit(value.dtype, common)) is None:
                return None
            value.const = _tensor(number, value.dtype)
            if common in HALVES:
                fits = _holds_in(common, element(value))
                premises.append(fits if operand.fits else ~fits)
        return values, premises

    def _misfit(self, dtype: DType, common: DType) -> Any:
        """A number of one type that a half type does not hold, or None."""
        if common in HALVES and (dtype, common) not in self._misfits:
            found = self.questions.example([~_holds_in(common, variable("x", dtype))], {})
            self._misfits[dtype, common] = found and found["x"]
        return self._misfits.get((dtype, common))

    def _doubt(
        self, case: Case, why: str, conditions: list[Element], kind: str = ""
    ) -> Counterexample | None:
        self.obstacle = self.obstacle or why
        self._tries[case.ops[0], kind] += 1
        if self._tries[case.ops[0], kind] > _TRIES:
            return None
        numbers = (self.questions.example(conditions, {}) if conditions else None) or {}
        for model, feed in islice(_models(case, numbers), _MODELS):
            self.explorer.remaining(0)
            if found := confirm(self.rule, model, [feed]):
                return found
        return None


def _tensor(number: Any, dtype: DType) -> Tensor:
    with np.errstate(all="ignore"):
        return Tensor.of(np.array(number, np.float64 if dtype in FLOATS else dtype.numpy), dtype)


def _models(case: Case, numbers: dict[str, Any]) -> Iterator[tuple[Model, dict[str, Array]]]:
    """The case as models of one node, whose operands start with these numbers."""
    dtypes = tuple(operand.dtype for operand in case.operands)
    for op in (op for op in case.ops if op in _ON_VECTORS):
        refusing = [schema(op, opset) for opset in ill_typed_opsets(op, dtypes)]
        opset = next((opset for opset in _OPSETS if schema(op, opset) in refusing), 0)
        if (found := signature(op, opset)) is None:
            continue
        if len(own := places(found, len(dtypes))) != len(dtypes):
            continue
        graph, feed = Graph(), {}
        inputs = {k: constant(Tensor.of(given, DType.INT64)) for k, given in _ARGUMENTS.get(op, {}).items()}
        for k, (place, operand) in enumerate(zip(own, case.operands, strict=True)):
            name = f"x{k}"
            first = _tensor(numbers.get(name, 1), operand.dtype)
            if operand.fits is not None:
                inputs[place] = constant(first, name)
                continue
            inputs[place] = graph.add_input(Port(name, operand.dtype, operand.shape))
            feed[name] = np.arange(1, LENGTH + 1).astype(operand.dtype.numpy)
            feed[name][0] = first.array()
            if operand.shape == ():
                feed[name] = first.array()
        node = graph.add(op, map(inputs.get, range(max(inputs) + 1)), dict(_ATTRIBUTES.get(op, {})))
        node.output.name, node.output.source = "y", Port("y", case.declared)
        graph.add_output(node.output, node.output.source)
        yield Model(graph, {"": opset}), feed
