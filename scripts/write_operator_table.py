"""Write graphopt/graph/operators.jsonl from the installed onnx's schemas and onnxruntime's CPU kernels."""

import json
from pathlib import Path

import onnx
from onnxruntime.capi import _pybind_state as runtime

TABLE = Path(__file__).parent.parent / "graphopt" / "graph" / "operators.jsonl"
MARKS = {"Single": "", "Optional": "?", "Variadic": "*"}


def mask(type_names):
    """One bit for each tensor type, by its ONNX number."""
    names = (name[7:-1].upper() for name in type_names if name.startswith("tensor("))
    return sum({1 << onnx.TensorProto.DataType.Value(name) for name in names})


def default(attribute):
    if not attribute.default_value.type:
        return None
    value = onnx.helper.get_attribute_value(attribute.default_value)
    if isinstance(value, list):
        return [v.decode() if isinstance(v, bytes) else v for v in value]
    return value.decode() if isinstance(value, bytes) else value


def describe(schema, kernels):
    types = {c.type_param_str: mask(c.allowed_type_strs) for c in schema.type_constraints}
    for formal in (*schema.inputs, *schema.outputs):
        types.setdefault(formal.type_str, mask([formal.type_str]))
    cpu = {}
    for kernel in kernels:
        if kernel.op_name == schema.name and kernel.version_range[0] <= schema.since_version:
            first, last = kernel.version_range
            if first == schema.since_version or schema.since_version <= last < 2**31 - 1:
                for variable, names in kernel.type_constraints.items():
                    cpu[variable] = cpu.get(variable, 0) | mask(names)
    return {
        "since": schema.since_version,
        "inputs": [[f.name, f.type_str, MARKS[f.option.name]] for f in schema.inputs],
        "outputs": [[f.name, f.type_str, MARKS[f.option.name]] for f in schema.outputs],
        "attrs": {k: [a.type.name, a.required, default(a)] for k, a in sorted(schema.attributes.items())},
        "types": types,
        "cpu": dict(sorted(cpu.items())),
    }


def main():
    kernels = [k for k in runtime.get_all_opkernel_def() if k.provider == "CPUExecutionProvider"]
    kernels = [k for k in kernels if k.domain == ""]
    versions = {}
    for schema in sorted(onnx.defs.get_all_schemas_with_history(), key=lambda s: (s.name, s.since_version)):
        if schema.domain == "":
            versions.setdefault(schema.name, []).append(describe(schema, kernels))
    TABLE.write_text("".join(json.dumps(row, separators=(",", ":")) + "\n" for row in versions.items()))


if __name__ == "__main__":
    main()
