"""A replacement under construction, which is either committed or discarded whole."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphopt.graph.attributes import is_default
from graphopt.graph.dtypes import FLOATS, INTEGERS, DType
from graphopt.graph.inference import infer_node
from graphopt.graph.ir import Node, Value, constant
from graphopt.graph.shapes.facts import UnknownError, rank_of, require
from graphopt.graph.shapes.types import infer_vendor_types
from graphopt.graph.signatures import MOVED, Schema, signature, versions
from graphopt.graph.tensor import Tensor
from graphopt.graph.vendors import vendor_schema
from graphopt.rewrites.evaluate import evaluate
from graphopt.rewrites.language import values

#: Before this opset, arithmetic did not broadcast.
OLDEST_OPSET = 7
_NEGATIVE_AXES_FROM = 11
#: Rules merge two constants with these. If the result cannot be computed, as for shapes that do not fit, the
#: rule must not fire: the node that stayed would match it again, or be taken apart by another rule.
MERGING = frozenset({"Add", "Concat", "Max", "Min", "Mul", "Sub"})


class Draft:
    """Builds the nodes that may replace `root`. What the opset cannot express raises `UnknownError`."""

    __slots__ = ("constants", "later_opset", "nodes", "opset", "root", "stated_type")

    def __init__(self, root: Node, opset: int) -> None:
        self.root, self.opset = root, opset
        self.nodes: list[Node] = []
        self.constants: list[Value] = []
        #: The opset that has an operator which was asked for, and which this one lacks.
        self.later_opset = 0
        #: For a torch call that is being promoted: the type that it computes in.
        self.stated_type = DType.UNKNOWN

    def add(self, op: str, /, *operands: Any, **keywords: Any) -> Value:
        """The result of a new node, or of computing it now if its inputs are constant.

        An operand is a Value, None, or numbers, which take the type that the operator requires. A keyword
        names an attribute or an input.
        """
        outputs = len(values.items(operands[1])) if op == "Split" and len(operands) > 1 else 1
        require(outputs)
        node = self.add_node(op, operands, keywords, outputs)
        if all(v is None or v.const is not None for v in node.inputs) and versions(op):
            if folded := evaluate(node, self.opset):
                self.nodes.pop().graph.remove(node)
                return self.constant(folded[0])
            if op in MERGING:
                raise UnknownError
        return node.output

    def schema(self, op: str) -> Schema:
        schema = signature(op, self.opset)
        if schema is None or self.opset < OLDEST_OPSET:
            self.later_opset = max(versions(op)[0].since, OLDEST_OPSET)
            raise UnknownError
        return schema

    def add_node(self, op: str, operands: Sequence[Any], keywords: dict[str, Any], outputs: int = 1) -> Node:
        if not versions(op):
            return self._add_foreign(op, list(operands), keywords, outputs)
        schema, operands, attrs = self.schema(op), list(operands), {}
        require(outputs <= len(schema.outputs) or schema.outputs[-1].option == "*")
        places = {formal.name: k for k, formal in enumerate(schema.inputs)}
        for name, given in keywords.items():
            if given is None:
                continue
            if name in schema.attrs:
                attrs[name] = _attribute(schema.attrs[name].kind, given)
            elif name in places:
                operands += [None] * (places[name] + 1 - len(operands))
                operands[places[name]] = given
            elif not is_default(schema, name, given):
                raise UnknownError
        while operands and operands[-1] is None:
            operands.pop()
        inputs = self._typed(schema, operands)
        if op in MOVED and self.opset < MOVED[op][0]:
            late = [
                v
                for k, v in enumerate(inputs)
                if k and v and (v.const is None or k not in MOVED[op][1].values())
            ]
            if late:
                raise UnknownError
        if any(attribute.required and name not in attrs for name, attribute in schema.attrs.items()):
            raise UnknownError
        is_early = self.opset < _NEGATIVE_AXES_FROM and op not in ("OneHot", "TopK")  # their default was -1
        if is_early and attrs.get("axis", 0) < 0:
            attrs["axis"] += rank_of(inputs[0])
        return self._place(op, inputs, attrs, outputs)

    def _add_foreign(self, op: str, operands: list[Any], keywords: dict[str, Any], outputs: int) -> Node:
        """An operator of another domain, or a standard one that only a record knows."""
        while operands and operands[-1] is None:
            operands.pop()
        domain, _, name = op.rpartition(".")
        if schema := vendor_schema(domain, name):
            inputs = self._typed(schema, operands)
        else:
            dtype = next((v for v in operands if isinstance(v, Value)), self.root.output).dtype
            inputs = [v if isinstance(v, Value | None) else self.constant(v, dtype) for v in operands]
        attrs = {key: _untyped_attribute(given) for key, given in keywords.items() if given is not None}
        node = self._place(name, inputs, attrs, outputs, domain)
        if schema:
            infer_vendor_types(node, schema)
        return node

    def _place(
        self, op: str, inputs: list[Value | None], attrs: dict[str, Any], outputs: int, domain: str = ""
    ) -> Node:
        return self.adopt(
            self.root.graph.add(op, inputs, attrs, outputs=outputs, domain=domain, near=self.root)
        )

    def adopt(self, node: Node) -> Node:
        """Take a new node of the root's graph into the draft."""
        self.nodes.append(node)
        infer_node(node, self.opset)
        return node

    def constant(self, given: Any, dtype: DType = DType.UNKNOWN) -> Value:
        """A new constant, from a Tensor, or from numbers that `dtype` can hold."""
        self.constants.append(constant(given if isinstance(given, Tensor) else _tensor(given, dtype)))
        return self.constants[-1]

    # Helpers ask the draft about constants, so that the prover can run them on unknown ones.

    def is_constant(self, x: Value) -> bool:
        return x.const is not None

    def all_finite(self, x: Value) -> bool:
        """Whether `x` is a constant without NaN and infinities."""
        return x.const is not None and all_finite(x.const)

    def may_grow(self, factor: Value) -> bool:
        """Whether multiplying by this constant can make a number larger."""
        require(factor.const is not None and factor.const.size)
        return factor.const is None or bool(abs(factor.const.array()).max() > 1)

    def discard(self) -> None:
        while self.nodes:
            node = self.nodes.pop()
            node.graph.remove(node)
        self.constants.clear()

    def _typed(self, schema: Schema, operands: list[Any]) -> list[Value | None]:
        """The operands as values, checked against the operator's type constraints."""
        formals = [schema.formal(k) for k in range(len(operands))]
        if any(formal.option != "?" for formal in schema.inputs[len(operands) :]):
            raise UnknownError
        bound: dict[str, DType] = {}
        for formal, operand in zip(formals, operands, strict=True):
            if formal is None or (operand is None and formal.option != "?"):
                raise UnknownError
            if isinstance(operand, Value) and operand.dtype:
                agrees = bound.setdefault(formal.type, operand.dtype) is operand.dtype
                if not agrees or operand.dtype not in schema.types[formal.type]:
                    raise UnknownError
        inputs: list[Value | None] = []
        for formal, operand in zip(formals, operands, strict=True):
            if formal is None or operand is None or isinstance(operand, Value):
                inputs.append(operand)
                continue
            allowed = schema.types[formal.type]
            if formal.type not in bound:
                siblings = [o for f, o in zip(formals, operands, strict=True) if f and f.type == formal.type]
                if any(isinstance(sibling, Value) for sibling in siblings):
                    raise UnknownError  # it must have the type of a value whose type is unknown
                result = (self.root.output.dtype,) if formal.type == schema.outputs[0].type else ()
                first = tuple(v.dtype for v in inputs[:1] if v) if allowed & FLOATS else ()
                require(allowed)  # only a sequence or an optional will do
                bound[formal.type] = next(
                    t for t in (*result, *first, DType.INT64, *sorted(allowed)) if t in allowed
                )
            inputs.append(self.constant(operand, bound[formal.type]))
        return inputs


def all_finite(x: Tensor) -> bool:
    return x.dtype in INTEGERS or (x.dtype in FLOATS and bool(np.isfinite(x.array()).all()))


def _tensor(given: Any, dtype: DType) -> Tensor:
    numbers = tuple(map(values.number, given)) if isinstance(given, tuple) else given
    if isinstance(numbers, str) or (wide := np.array(numbers)).dtype.kind not in "biuf":
        raise UnknownError
    require(dtype in FLOATS | INTEGERS | {DType.BOOL})
    with np.errstate(all="ignore"):
        array = wide.astype(dtype.numpy)
        kept = np.isfinite(array) == np.isfinite(wide) if dtype in FLOATS else array == wide
    if not kept.all():
        raise UnknownError
    return Tensor(dtype, array.shape, array)


def _attribute(kind: str, given: Any) -> Any:
    if kind in ("INTS", "FLOATS", "STRINGS"):
        return tuple(_attribute(kind[:-1], item) for item in values.items(given))
    if kind == "INT" and isinstance(number := values.number(given), int) and -(2**63) <= number < 2**63:
        return int(number)
    if kind == "FLOAT":
        return float(_tensor(values.number(given), DType.FLOAT32).array())
    if kind == "TENSOR" and isinstance(given, Value) and given.const is not None:
        return given.const
    if (kind, type(given)) in (("STRING", str), ("TENSOR", Tensor)):
        return given
    raise UnknownError


def _untyped_attribute(given: Any) -> Any:
    """Without a signature the value decides the kind: 2 is an INT, 2.0 a FLOAT, and so is a constant's."""
    if isinstance(given, Value) and given.const is not None and len(given.const.shape) < 2:
        given = values.items(given) if given.const.shape else values.items(given)[0]
    kinds = {type(item) for item in (given if isinstance(given, tuple) else [given])}
    kind = "STRING" if str in kinds else "FLOAT" if float in kinds else "INT"
    is_tensor = isinstance(given, Value | Tensor)
    return _attribute("TENSOR" if is_tensor else kind + "S" * isinstance(given, tuple), given)
