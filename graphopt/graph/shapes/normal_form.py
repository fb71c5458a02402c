"""One spelling for a node, whatever its opset, so that shapes and rules need to know only one."""

import numpy as np

from graphopt.graph.dtypes import FLOATS, DType
from graphopt.graph.ir import Node, constant
from graphopt.graph.signatures import MOVED
from graphopt.graph.tensor import Tensor


def normalize(node: Node, opset: int) -> None:
    """Move what `MOVED` lists from attributes to inputs, and spell out a Transpose's order."""
    first = node.input(0)
    if first is None:
        return
    if node.op == "Transpose" and "perm" not in node.attrs and first.shape:
        node.attrs["perm"] = tuple(reversed(range(len(first.shape))))
    if node.op not in MOVED or opset >= MOVED[node.op][0]:
        return
    moved = {name: index for name, index in MOVED[node.op][1].items() if name in node.attrs}
    if node.op in ("Clip", "Pad") and first.dtype not in FLOATS:
        return  # their numbers take the input's type
    for name, index in moved.items():
        given = node.attrs[name]
        if isinstance(given, float) and (name == "ratio" or first.dtype in FLOATS):
            with np.errstate(over="ignore"):
                tensor = Tensor.of(given, DType.FLOAT32 if name == "ratio" else first.dtype)
        elif isinstance(given, int | tuple) and np.asarray(given or 0).dtype.kind == "i":
            tensor = Tensor.of(np.reshape(given, -1), DType.INT64)
        else:
            continue
        del node.attrs[name]
        node.set_input(index, constant(tensor))
