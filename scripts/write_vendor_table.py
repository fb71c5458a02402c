"""Write graph/vendor_operators.jsonl from the schemas and CPU kernels of the installed onnxruntime."""

import json
from pathlib import Path

from onnxruntime.capi import _pybind_state as runtime
from write_operator_table import MARKS, mask

TABLE = Path(__file__).parent.parent / "graphopt" / "graph" / "vendor_operators.jsonl"
DOMAINS = ("ai.onnx.ml", "com.microsoft")
# onnxruntime defines this one in the standard domain, and its language models use it in every layer.
OTHERS = (("", "SimplifiedLayerNormalization"),)


def describe(schema, kernels):
    allowed = {c.type_param_str: c.allowed_type_strs for c in schema.type_constraints}
    formals = (*schema.inputs, *schema.outputs)
    allowed |= {f.typeStr: [f.typeStr] for f in formals if f.typeStr not in allowed}
    # Nothing is said of a variable that may be a map or a sequence, or whose values need not agree.
    free = {f.typeStr for f in formals if f.option.name == "Variadic" and not f.isHomogeneous}
    free |= {variable for variable, names in allowed.items() if any(n[:7] != "tensor(" for n in names)}
    cpu = {}
    for kernel in kernels:
        if (kernel.domain, kernel.op_name) == (schema.domain, schema.name):
            for variable, names in kernel.type_constraints.items():
                cpu[variable] = cpu.get(variable, 0) | mask(names)
    return {
        "inputs": [[f.name, f.typeStr, MARKS[f.option.name]] for f in schema.inputs],
        "outputs": [[f.name, f.typeStr, MARKS[f.option.name]] for f in schema.outputs],
        "types": {variable: 0 if variable in free else mask(names) for variable, names in allowed.items()},
        "cpu": dict(sorted(cpu.items())),
    }


def main():
    kernels = [k for k in runtime.get_all_opkernel_def() if k.provider == "CPUExecutionProvider"]
    newest = {}
    for schema in sorted(
        runtime.get_all_operator_schema(), key=lambda s: (s.domain, s.name, s.since_version)
    ):
        if schema.domain in DOMAINS or (schema.domain, schema.name) in OTHERS:
            newest[f"{schema.domain}:{schema.name}"] = describe(schema, kernels)
    TABLE.write_text("".join(json.dumps(row, separators=(",", ":")) + "\n" for row in newest.items()))


if __name__ == "__main__":
    main()
