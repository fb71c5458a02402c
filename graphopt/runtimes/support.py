"""Which nodes a runtime can run. The answers come from a table, so no runtime has to be installed.

A runtime's table is the file `support_NAME.jsonl` beside this one. Its first line gives the release and the
opsets that it describes, and each further line an operator, with the forms in which the runtime takes it:

    ["",{"release":[1,32],"opsets":[7,28]}]
    ["Mod",[{"opsets":[10,27],"types":{"T":"float32 float64"},"attrs":{"fmod":[1]}}, ...]]

A node runs if it fits one form. What a form does not mention is free. An operator without forms never runs,
and of one without a line nothing is known. An operator of another domain is listed as "domain.Name".
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from graphopt.graph.attributes import default_of
from graphopt.graph.dtypes import HALVES, DType
from graphopt.graph.ir import Node
from graphopt.graph.signatures import NEWEST_OPSET, NUMBERS, data_variable, signature, signature_of

_ANY_TYPE = frozenset(DType)
_JUDGED_AS = {dtype: DType.FLOAT32 if dtype in HALVES else dtype for dtype in NUMBERS}


@dataclass(frozen=True, slots=True)
class Form:
    """One way in which a runtime takes an operator."""

    opsets: range
    #: The types that each type variable may have.
    types: dict[str, frozenset[DType]]
    #: The values that each attribute may have.
    attrs: dict[str, list[Any]]
    #: The runtime has no kernel for it, and runs ONNX's definition instead. That may be slower or less exact,
    #: and works in a few opsets only, so no rewrite produces such a node.
    fallback: bool


class Support:
    """One runtime's table. Each line is parsed when it is first needed."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._parsed: dict[str, list[Form]] = {}

    def accepts(self, node: Node, opset: int, fallbacks: bool = False) -> bool:
        """Whether a rewrite may produce a standard node: its types are known, and it has a kernel."""
        return self._fits(node, opset, lambda dtype: dtype, fallbacks)

    def lacks_kernel(self, node: Node, opset: int, fallbacks: bool = True) -> bool:
        """Whether a standard node is known not to run.

        Half precision is judged as float32, since it is meant for a GPU, which has kernels of its own.
        """
        known = node.op in self._lines and opset >= self.opsets[0] and signature_of(node, opset) is not None
        return known and not self._fits(node, opset, _JUDGED_AS.get, fallbacks)

    def missing_types(self, op: str, opset: int) -> frozenset[DType]:
        """The types that a standard operator allows for its data and has no kernel for, halves aside."""
        schema = signature(op, opset)
        if schema is None or not schema.inputs or op not in self._lines:
            return frozenset()
        variable = data_variable(schema)
        taken = (form.types.get(variable, _ANY_TYPE) for form in self.forms(op, opset) if not form.fallback)
        return (schema.types[variable] & NUMBERS).difference(HALVES, *taken)

    def lacks_float64(self, node: Node, variable: str) -> bool:
        """Whether a node of any domain runs with this type variable as float32, and not as float64."""
        forms = self._all_forms(f"{node.domain}.{node.op}" if node.domain else node.op)
        types = {dtype for form in forms for dtype in form.types.get(variable, ())}
        return DType.FLOAT32 in types and DType.FLOAT64 not in types

    def last_opset(self, op: str) -> int:
        """The last opset in which an operator runs, if the runtime drops it, and otherwise the newest."""
        last = max((form.opsets[-1] for form in self._all_forms(op)), default=NEWEST_OPSET)
        return last if last < self.opsets[-1] else NEWEST_OPSET

    def forms(self, op: str, opset: int) -> list[Form]:
        """An opset that is newer than the table is taken to be like the table's last."""
        opset = min(opset, self.opsets[-1])
        return [form for form in self._all_forms(op) if opset in form.opsets]

    @cached_property
    def release(self) -> tuple[int, ...]:
        return tuple(json.loads(self._lines[""])[1]["release"])

    @cached_property
    def opsets(self) -> range:
        return _inclusive(*json.loads(self._lines[""])[1]["opsets"])

    @cached_property
    def _lines(self) -> dict[str, str]:
        return {line[2 : line.index('"', 2)]: line for line in self._path.read_text("utf-8").splitlines()}

    def _all_forms(self, op: str) -> list[Form]:
        if op not in self._parsed:
            self._parsed[op] = [
                Form(
                    _inclusive(*row["opsets"]) if "opsets" in row else self.opsets,
                    {variable: _types(names) for variable, names in row.get("types", {}).items()},
                    row.get("attrs", {}),
                    row.get("fallback", False),
                )
                for row in (json.loads(self._lines[op])[1] if op and op in self._lines else ())
            ]
        return self._parsed[op]

    def _fits(
        self, node: Node, opset: int, judged_as: Callable[[DType], DType | None], fallbacks: bool
    ) -> bool:
        """Whether the node has one of its operator's forms. A type that is judged as None fits any."""
        if (schema := signature_of(node, opset)) is None:
            return False
        types = [(formal.type, judged_as(value.dtype)) for formal, value in schema.pairs(node)]
        return any(
            all(dtype is None or dtype in form.types.get(variable, _ANY_TYPE) for variable, dtype in types)
            and all(node.attrs.get(name, default_of(schema, name)) in ok for name, ok in form.attrs.items())
            for form in self.forms(node.op, opset)
            if fallbacks or not form.fallback
        )


def _inclusive(first: int, last: int) -> range:
    return range(first, last + 1)


def _types(names: str) -> frozenset[DType]:
    return frozenset(DType[name] for name in names.upper().split())


#: onnxruntime's CPU provider. scripts/write_support_table.py writes its table.
ONNXRUNTIME = Support(Path(__file__).with_name("support_onnxruntime.jsonl"))
