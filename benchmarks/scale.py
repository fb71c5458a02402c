"""How graphopt grows with a model: time against nodes, and memory against weights.

    python benchmarks/scale.py

It needs about 7 GiB of temporary space.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from race import measure

COMMAND = [sys.executable, "-m", "graphopt", "rewrite"]


def model_of(nodes, weights, width):
    ports = [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", width]) for name in ("x", "y")]
    nodes[-1].output[0] = "y"
    graph = helper.make_graph(nodes, "scale", ports[:1], ports[1:], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)


def many_nodes(count):
    """Blocks of ten nodes, with shape arithmetic, layout changes and a constant in each."""
    nodes, last = [], "x"
    numbers = {"zero": 0, "first": [0], "tail": [2, 4]}

    def add(op, *inputs, **attributes):
        nodes.append(helper.make_node(op, inputs, [f"v{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    while len(nodes) < count:
        rows = add("Unsqueeze", add("Gather", add("Shape", last), "zero"), "first")
        split = add("Reshape", last, add("Concat", rows, "tail", axis=0))
        back = add("Flatten", add("Transpose", add("Transpose", split, perm=[0, 2, 1]), perm=[0, 2, 1]))
        numbers[bias := f"bias{len(nodes)}"] = np.full(8, len(nodes), np.float32)
        last = add("Tanh", add("Add", back, bias))
    return model_of(nodes, [numpy_helper.from_array(np.asarray(v), k) for k, v in numbers.items()], 8)


def heavy_weights(path, layers=48, width=4096):
    """3 GiB of external weights, each behind a Transpose that gets folded."""
    nodes, weights, rng = [], [], np.random.default_rng(0)
    with path.with_suffix(".bin").open("wb") as file:
        for k in range(layers):
            weights.append(TensorProto(name=f"w{k}", data_type=TensorProto.FLOAT, dims=[width, width]))
            weights[-1].data_location = TensorProto.EXTERNAL
            for key, value in (("location", path.with_suffix(".bin").name), ("offset", file.tell())):
                weights[-1].external_data.add(key=key, value=str(value))
            file.write(rng.standard_normal((width, width), np.float32) / np.float32(width**0.5))
            nodes.append(helper.make_node("Transpose", [f"w{k}"], [f"t{k}"]))
            nodes.append(helper.make_node("MatMul", [f"h{k - 1}" if k else "x", f"t{k}"], [f"h{k}"]))
    path.write_bytes(model_of(nodes, weights, width).SerializeToString())


def main():
    with tempfile.TemporaryDirectory() as folder:
        path, seconds = Path(folder, "model.onnx"), []
        for count in (10_000, 100_000):
            onnx.save(many_nodes(count), path)
            seconds.append(measure([*COMMAND, str(path), "--no-verify"])[0])
            print(f"{count:,} nodes: {seconds[-1]:.1f} s")
        print(f"ten times the nodes take {seconds[1] / seconds[0]:.1f} times as long")
        for count in (2_000, 20_000):
            onnx.save(many_nodes(count), path)
            seconds.append(measure([*COMMAND, str(path), "--require-verify"])[0])
            print(f"{count:,} nodes, checked: {seconds[-1]:.1f} s")
        print(f"ten times the nodes take {seconds[3] / seconds[2]:.1f} times as long")
        heavy_weights(path)
        for flag in ("--no-verify", "--require-verify"):
            print(
                "3 GiB of weights, {}: {:.1f} s, {:.0f} MiB".format(
                    flag, *measure([*COMMAND, str(path), flag])
                )
            )
            for output in Path(folder).glob("model.opt.*"):
                output.unlink()


if __name__ == "__main__":
    main()
