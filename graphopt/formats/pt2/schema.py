"""The JSON schema of an exported program, version 8, and a walk that checks a document against it."""

from collections.abc import Callable, Mapping
from typing import Any

from graphopt.errors import ModelError
from graphopt.graph.dtypes import DType

Json = dict[str, Any]

MAJOR = 8
#: Graphs nested in graphs.
MAX_NESTING = 24
# Each graph takes seven levels of JSON.
_MAX_DEPTH = 7 * MAX_NESTING + 16

DTYPES = {
    1: DType.UINT8, 2: DType.INT8, 3: DType.INT16, 4: DType.INT32, 5: DType.INT64, 6: DType.FLOAT16,
    7: DType.FLOAT32, 8: DType.FLOAT64, 10: DType.COMPLEX64, 11: DType.COMPLEX128, 12: DType.BOOL,
    13: DType.BFLOAT16, 28: DType.UINT16, 29: DType.FLOAT8_E4M3FN, 30: DType.FLOAT8_E5M2,
    31: DType.FLOAT8_E4M3FNUZ, 32: DType.FLOAT8_E5M2FNUZ, 33: DType.FLOAT8_E8M0FNU, 34: DType.UINT32,
    35: DType.UINT64,
}  # fmt: skip
DTYPE_CODES = {dtype: code for code, dtype in DTYPES.items()}
STRIDED = 7
CPU = {"type": "cpu", "index": None}
POSITIONAL, KEYWORD = 1, 2
#: Where a graph describes its values.
VALUE_TABLES = ("tensor_values", "sym_int_values", "sym_bool_values", "sym_float_values", "custom_obj_values")

# A kind is a Python type, the name of a record or union, [kind] for a list, or {key kind: kind} for a map.
# These are strings that torch does more with than to store them, so they have kinds of their own.
_TEXTS = ("Name", "Keyword", "Target", "Expression", "Path")

#: A field that ends in "?" may be missing or null.
RECORDS: dict[str, Json] = {
    "Device": {"type": str, "index?": int},
    "SymExpr": {"expr_str": "Expression", "hint?": "SymExprHint"},
    "TensorMeta": {
        "dtype": int, "sizes": ["SymInt"], "requires_grad": bool, "device": "Device", "strides": ["SymInt"],
        "storage_offset": "SymInt", "layout": int,
    },
    "TensorArgument": {"name": "Name"},
    "TokenArgument": {"name": "Name"},
    "GraphArgument": {"name": "Name", "graph": "Graph"},
    "CustomObjArgument": {"name": "Name", "class_fqn": str},
    "ComplexValue": {"real": float, "imag": float},
    "NamedArgument": {"name": "Keyword", "arg": "Argument", "kind?": int},
    "Node": {
        "target": "Target", "inputs": ["NamedArgument"], "outputs": ["Argument"], "metadata": {str: str},
        "is_hop_single_tensor_return?": bool, "name?": "Name",
    },
    "Graph": {
        "inputs": ["Argument"], "outputs": ["Argument"], "nodes": ["Node"],
        "tensor_values": {"Name": "TensorMeta"}, "sym_int_values": {"Name": "SymInt"},
        "sym_bool_values": {"Name": "SymBool"}, "is_single_tensor_return?": bool,
        "custom_obj_values?": {"Name": "CustomObjArgument"}, "sym_float_values?": {"Name": "SymFloat"},
    },
    "UserInputSpec": {"arg": "Argument"},
    "InputToConstantInputSpec": {"name": "Keyword", "value": "ConstantValue"},
    "InputToParameterSpec": {"arg": "TensorArgument", "parameter_name": "Path"},
    "InputToBufferSpec": {"arg": "TensorArgument", "buffer_name": "Path", "persistent": bool},
    "InputToTensorConstantSpec": {"arg": "TensorArgument", "tensor_constant_name": "Path"},
    "InputToCustomObjSpec": {"arg": "CustomObjArgument", "custom_obj_name": "Path"},
    "InputTokenSpec": {"arg": "TokenArgument"},
    "UserOutputSpec": {"arg": "Argument"},
    "LossOutputSpec": {"arg": "TensorArgument"},
    "BufferMutationSpec": {"arg": "TensorArgument", "buffer_name": "Path"},
    "ParameterMutationSpec": {"arg": "TensorArgument", "parameter_name": "Path"},
    "GradientToParameterSpec": {"arg": "TensorArgument", "parameter_name": "Path"},
    "GradientToUserInputSpec": {"arg": "TensorArgument", "user_input_name": "Name"},
    "UserInputMutationSpec": {"arg": "TensorArgument", "user_input_name": "Name"},
    "OutputTokenSpec": {"arg": "TokenArgument"},
    "GraphSignature": {"input_specs": ["InputSpec"], "output_specs": ["OutputSpec"]},
    "RangeConstraint": {"min_val?": int, "max_val?": int},
    "ModuleCallSignature": {
        "inputs": ["Argument"], "outputs": ["Argument"], "in_spec": str, "out_spec": str,
        "forward_arg_names?": [str],
    },
    "ModuleCallEntry": {"fqn": str, "signature?": "ModuleCallSignature"},
    "NamedTupleDef": {"field_names": [str]},
    "GraphModule": {
        "graph": "Graph", "signature": "GraphSignature", "module_call_graph": ["ModuleCallEntry"],
        "metadata?": {str: str}, "treespec_namedtuple_fields?": {str: "NamedTupleDef"},
    },
    "SchemaVersion": {"major": int, "minor": int},
    "ExportedProgram": {
        "graph_module": "GraphModule", "opset_version": {str: int},
        "range_constraints": {str: "RangeConstraint"}, "schema_version": "SchemaVersion",
        "verifiers?": [str], "torch_version?": str, "guards_code?": [str],
    },
    "PayloadMeta": {"path_name": str, "is_param": bool, "use_pickle": bool, "tensor_meta?": "TensorMeta"},
    "PayloadConfig": {"config": {"Path": "PayloadMeta"}},
}  # fmt: skip

#: Exactly one field is present.
UNIONS: dict[str, Json] = {
    "SymExprHint": {"as_int": int, "as_bool": bool, "as_float": float},
    "SymInt": {"as_expr": "SymExpr", "as_int": int},
    "SymFloat": {"as_expr": "SymExpr", "as_float": float},
    "SymBool": {"as_expr": "SymExpr", "as_bool": bool},
    "SymIntArgument": {"as_name": "Name", "as_int": int},
    "SymFloatArgument": {"as_name": "Name", "as_float": float},
    "SymBoolArgument": {"as_name": "Name", "as_bool": bool},
    "OptionalTensorArgument": {"as_tensor": "TensorArgument", "as_none": bool},
    "Argument": {
        "as_none": bool, "as_tensor": "TensorArgument", "as_tensors": ["TensorArgument"], "as_int": int,
        "as_ints": [int], "as_float": float, "as_floats": [float], "as_string": str, "as_strings": [str],
        "as_sym_int": "SymIntArgument", "as_sym_ints": ["SymIntArgument"], "as_scalar_type": int,
        "as_memory_format": int, "as_layout": int, "as_device": "Device", "as_bool": bool, "as_bools": [bool],
        "as_sym_bool": "SymBoolArgument", "as_sym_bools": ["SymBoolArgument"], "as_graph": "GraphArgument",
        "as_optional_tensors": ["OptionalTensorArgument"], "as_custom_obj": "CustomObjArgument",
        "as_operator": "Target", "as_sym_float": "SymFloatArgument", "as_sym_floats": ["SymFloatArgument"],
        "as_optional_tensor": "OptionalTensorArgument", "as_complex": "ComplexValue",
        "as_nested_tensors": [["TensorArgument"]], "as_int_lists": [[int]],
        "as_string_to_argument": {str: "Argument"}, "as_float_lists": [[float]],
    },
    "ConstantValue": {"as_none": bool, "as_int": int, "as_float": float, "as_string": str, "as_bool": bool},
    "InputSpec": {
        "user_input": "UserInputSpec", "parameter": "InputToParameterSpec", "buffer": "InputToBufferSpec",
        "tensor_constant": "InputToTensorConstantSpec", "custom_obj": "InputToCustomObjSpec",
        "token": "InputTokenSpec", "constant_input": "InputToConstantInputSpec",
    },
    "OutputSpec": {
        "user_output": "UserOutputSpec", "loss_output": "LossOutputSpec",
        "buffer_mutation": "BufferMutationSpec", "gradient_to_parameter": "GradientToParameterSpec",
        "gradient_to_user_input": "GradientToUserInputSpec", "user_input_mutation": "UserInputMutationSpec",
        "token": "OutputTokenSpec", "parameter_mutation": "ParameterMutationSpec",
    },
}  # fmt: skip

_FIELDS = {
    name: [(field.rstrip("?"), field.endswith("?"), kind) for field, kind in fields.items()]
    for name, fields in RECORDS.items()
}


def only(union: Json) -> tuple[str, Any]:
    """A union's tag and its content."""
    return next(iter(union.items()))


def conform(data: Any, kind: Any, edits: Mapping[str, Callable[[Any], Any]], depth: int = 0) -> Any:
    """A copy of `data` with only the fields that the schema has, or a ModelError if it breaks the schema.

    Each part of a named kind goes through `edits[kind]`, and a union with a newer tag through `edits[""]`.
    """
    if type(kind) is type:
        if type(data) is kind or _passes_for(data, kind):
            return data
        raise _wrong(data, f"a value of type {kind.__name__}")
    if depth > _MAX_DEPTH:
        raise ModelError(f"its graphs are nested deeper than the limit of {MAX_NESTING}")
    depth += 1
    if type(kind) is list:
        return [conform(item, kind[0], edits, depth) for item in conform(data, list, edits)]
    if type(kind) is dict:
        ((key, item),) = kind.items()
        pairs = conform(data, dict, edits).items()
        return {conform(k, key, edits, depth): conform(v, item, edits, depth) for k, v in pairs}
    if kind in _TEXTS:
        copy = conform(data, str, edits)
    elif type(data) is not dict or (kind in UNIONS and len(data) != 1):
        raise _wrong(data, f"a {kind}")
    elif kind in UNIONS:
        tag, content = only(data)
        if tag in UNIONS[kind]:
            copy = {tag: conform(content, UNIONS[kind][tag], edits, depth)}
        else:
            copy = edits[""](data) if "" in edits else data
    else:
        copy = {}
        for field, optional, inner in _FIELDS[kind]:
            if data.get(field) is not None:
                copy[field] = conform(data[field], inner, edits, depth)
            elif not optional:
                raise ModelError(f"it is damaged: a {kind} lacks its {field!r}")
            elif field in data:
                copy[field] = None
    return edits[kind](copy) if kind in edits else copy


def _passes_for(data: Any, kind: type) -> bool:
    if kind is float:
        return type(data) is int or data in ("Infinity", "-Infinity", "NaN")
    return kind is int and type(data) is bool


def _wrong(data: Any, expected: str) -> ModelError:
    shown = f"a {type(data).__name__}" if isinstance(data, list | dict) else repr(data)[:40]
    return ModelError(f"it is damaged: {shown} stands where {expected} belongs")
