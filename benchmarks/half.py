"""Compare half-precision converters by the error that their models have when every node really rounds.

    python benchmarks/half.py [--dir DIR] [--tools a,b] [--dtype bfloat16] [NAME ...]

onnxruntime's CPU provider passes float32 between float16 nodes, which hides overflow. So the judge, which
shares no code with graphopt, puts casts around each such node. Tools that calibrate get NAME.0.npz. The error
is the relative L2 distance of the first output from the float32 model's, on NAME.1.npz.

The other converters come from: pip install onnxslim onnxsim onnxconverter-common nvidia-modelopt
"""

import argparse
import importlib.util
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from corpus import DEFAULT_DIR
from onnx_ir.passes.common import NameFixPass
from race import measure, session

MODELS = (
    "minilm",
    "flan-t5-dynamo",
    "distilgpt2-script",
    "smollm2-script",
    "whisper-dynamo",
    "resnet50-dynamo",
)
HALVES = {ir.DataType.FLOAT16, ir.DataType.BFLOAT16}
HEAVY = {"Attention", "Conv", "Gemm", "MatMul"}
#: They do no arithmetic, or round by themselves.
UNWRAPPED = {"Cast", "CastLike", "If", "Loop", "Scan", "Shape"}
COLUMNS = {"seconds": ".1f", "size": ".2f", "half_share": ".2f", "ort_cpu": ".1e", "true_error": ".1e"}

_LIBRARY_CALL = """
import importlib, sys, onnx
convert = importlib.import_module(sys.argv[1]).convert_float_to_float16
onnx.save(convert(onnx.load(sys.argv[2]), keep_io_types=True), sys.argv[3])
"""
#: For each tool, the module that it needs and its command line.
TOOLS = {
    "graphopt": (
        "graphopt",
        ["graphopt", "rewrite", "{a}", "-o", "{b}", "--dtype", "{dtype}", "--inputs", "{feed}"],
    ),
    "onnxslim": ("onnxslim", ["onnxslim", "{a}", "{b}", "--dtype", "fp16"]),
    "onnxsim": ("onnxsim", ["onnxsim", "{a}", "{b}", "--no-certify", "--fp16-quantize"]),
    "modelopt": (
        "modelopt",
        [
            *(sys.executable, "-m", "modelopt.onnx.autocast", "--keep_io_types"),
            *("--onnx_path", "{a}", "--output_path", "{b}", "--calibration_data", "{feed}"),
        ],
    ),
    "ort-float16": (
        "onnxruntime",
        [sys.executable, "-c", _LIBRARY_CALL, "onnxruntime.transformers.float16", "{a}", "{b}"],
    ),
    "onnxconverter": (
        "onnxconverter_common",
        [sys.executable, "-c", _LIBRARY_CALL, "onnxconverter_common.float16", "{a}", "{b}"],
    ),
}


def typed(path: Path) -> ir.Model:
    """The model with freshly inferred types, for which some tools' nodes must first be put in order."""
    model = ir.load(path)
    model.graph.sort()
    proto = ir.to_proto(model)
    proto.graph.ClearField("value_info")
    return ir.from_proto(onnx.shape_inference.infer_shapes(proto))


def is_half(value: ir.Value | None) -> bool:
    return value is not None and value.dtype in HALVES


def force_rounding(model: ir.Model) -> None:
    """Have each half-precision node of the main graph compute in float32, and round its results."""
    for node in [*model.graph]:
        if node.op_type in UNWRAPPED or not any(map(is_half, node.inputs)):
            continue
        for index, value in enumerate(node.inputs):
            if is_half(value):
                node.prepend(up := ir.node("Cast", [value], {"to": int(ir.DataType.FLOAT)}))
                node.replace_input_with(index, up.outputs[0])
        for value in [*filter(is_half, node.outputs)]:
            node.append(down := ir.node("Cast", [None], {"to": int(value.dtype)}))
            rounded = down.outputs[0]
            rounded.type, value.type = value.type, ir.TensorType(ir.DataType.FLOAT)
            rounded.name, value.name = value.name, f"{value.name} unrounded"
            value.replace_all_uses_with(rounded, replace_graph_outputs=True)
            down.replace_input_with(0, value)
    NameFixPass()(model)


def distance(path: Path, feed: dict[str, np.ndarray], exact: np.ndarray) -> float:
    runner = session(path)
    wants_half = {port.name for port in runner.get_inputs() if "float16" in port.type}
    result = runner.run(None, feed | {name: feed[name].astype(np.float16) for name in wants_half})[0]
    return float(np.linalg.norm(result - exact) / np.linalg.norm(exact))


def figures(model: Path, command: list[str], dtype: str, folder: Path) -> Iterator[tuple[str, float]]:
    """One column after another, so that a failure keeps those before it."""
    converted, rounding = folder / "converted.onnx", folder / "rounding.onnx"
    places = {"a": model, "b": converted, "feed": model.with_suffix(".0.npz"), "dtype": dtype}
    yield "seconds", measure([word.format(**places) for word in command])[0]
    yield "size", sum(file.stat().st_size for file in folder.iterdir()) / model.stat().st_size
    feed = dict(np.load(model.with_suffix(".1.npz")))
    exact = session(model).run(None, feed)[0].astype(np.float64)
    if dtype == "float16":
        yield "ort_cpu", distance(converted, feed, exact)
    else:  # onnxruntime has next to no bfloat16 kernels for the CPU
        onnx.checker.check_model(converted, full_check=True)
    result = typed(converted)
    heavy = [any(map(is_half, node.inputs)) for node in result.graph if node.op_type in HEAVY]
    yield "half_share", sum(heavy) / max(len(heavy), 1)
    force_rounding(result)
    ir.save(result, rounding)
    yield "true_error", distance(rounding, feed, exact)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME", default=MODELS)
    parser.add_argument("--dir", type=Path, default=DEFAULT_DIR)
    parser.add_argument("--tools", default=",".join(TOOLS))
    parser.add_argument("--dtype", choices=("float16", "bfloat16"), default="float16")
    options = parser.parse_args()
    tools = options.tools.split(",") if options.dtype == "float16" else ["graphopt"]
    if unknown := set(tools) - TOOLS.keys():
        parser.error(f"no such tool: {', '.join(sorted(unknown))}")
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    print("model".ljust(20) + "tool".ljust(14) + "".join(column.rjust(11) for column in COLUMNS))
    for name in options.names:
        for tool in tools:
            module, command = TOOLS[tool]
            cells, remark = (
                dict.fromkeys(COLUMNS, "-"),
                "" if importlib.util.find_spec(module) else "not installed",
            )
            with tempfile.TemporaryDirectory() as folder:
                found = (
                    ()
                    if remark
                    else figures(options.dir / f"{name}.onnx", command, options.dtype, Path(folder))
                )
                try:
                    for column, figure in found:
                        cells[column] = format(figure, COLUMNS[column])
                except Exception as error:  # however a tool or its model fails, that is its result
                    remark = " ".join(str(error).split())[:140]
            print(
                f"{name:20}{tool:14}{''.join(cell.rjust(11) for cell in cells.values())}  {remark}",
                flush=True,
            )


if __name__ == "__main__":
    main()
