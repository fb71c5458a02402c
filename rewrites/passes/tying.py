"""Store a matrix once where the model also holds its transpose, as an exporter leaves tied embeddings."""

from itertools import pairwise

import numpy as np

from graphopt.graph.dtypes import FLOATS, Array
from graphopt.graph.ir import Graph, Value
from graphopt.graph.tensor import FileRange, Tensor
from graphopt.rewrites.editor import Editor
from graphopt.rewrites.passes import ModelPass
from graphopt.rewrites.phases import Phase

#: A smaller matrix is not worth a node.
_LEAST_BYTES = 1 << 14
#: Two matrices are compared this many bytes at a time.
_BLOCK = 1 << 22
#: Each matrix is compared with at most so many tables of its transposed shape.
_TRIES = 4


def _tie_weights(editor: Editor) -> None:
    tables: dict[object, list[Value]] = {}
    matrices = [value for value in editor.model.constants() if _is_matrix(value)]
    for value in matrices:
        if value.const and any(user.qualified == "Gather" and user.input(0) is value for user in value.uses):
            tables.setdefault((value.dtype, value.const.shape[::-1]), []).append(value)
    for value in matrices:
        # A runtime folds the Transpose as it loads the model. A Gather would keep both copies for nothing.
        if value.const and all(
            user.qualified in ("MatMul", "Gemm") and not user.pinned for user in value.uses
        ):
            for table in tables.get((value.dtype, value.const.shape), [])[:_TRIES]:
                if table.const and _is_transpose(table.const, value.const):
                    _tie(editor, table, value)
                    break


def _is_matrix(value: Value) -> bool:
    tensor = value.const
    is_plain = value.dtype in FLOATS and not value.pinned
    return is_plain and tensor is not None and len(tensor.shape) == 2 and tensor.nbytes >= _LEAST_BYTES


def _tie(editor: Editor, table: Value, copy: Value) -> None:
    readers, graph = [*copy.uses], _home(editor.model.graph, copy)
    node = graph.add("Transpose", [table], {"perm": (1, 0)}, near=next(iter(graph.nodes)))
    node.output.dtype, node.output.shape = copy.dtype, copy.shape
    if not editor.can_build([node], []):
        graph.remove(node)
        return
    node.name, node.output.name = f"{readers[0].name}/Transpose", copy.name
    copy.replace_with(node.output)
    editor.log.add(TIE_WEIGHTS.name, readers, -1)


def _home(main: Graph, value: Value) -> Graph:
    graphs = {reader.graph for reader in value.uses}
    return graphs.pop() if len(graphs) == 1 else main


def _is_transpose(a: Tensor, b: Tensor) -> bool:
    """Whether the bits are the same. Files are read in blocks, so that neither matrix is in memory."""
    rows, columns = a.shape
    step = max(_BLOCK * rows // a.nbytes, 1)
    starts = [0, *range(1, rows, step), rows]  # most pairs already differ in the first row
    return all(
        np.array_equal(
            _block(a, slice(start, stop), slice(0, columns)),
            _block(b, slice(0, columns), slice(start, stop)).T,
        )
        for start, stop in pairwise(starts)
    )


def _block(tensor: Tensor, rows: slice, columns: slice) -> Array:
    bits = np.dtype(f"u{tensor.dtype.bits // 8}")
    if not isinstance(place := tensor.data, FileRange):
        return np.ascontiguousarray(tensor.array()[rows, columns]).view(bits)
    width = tensor.shape[1]
    found = np.zeros((rows.stop - rows.start, columns.stop - columns.start), bits)
    with place.path.open("rb", buffering=0) as file:
        for k, row in enumerate(found.reshape(1, -1) if found.shape[1] == width else found):
            file.seek(place.offset + ((rows.start + k) * width + columns.start) * bits.itemsize)
            file.readinto(row.data)
    return found


TIE_WEIGHTS = ModelPass(
    "tie-weights",
    "weights",
    "Store an embedding table once where a linear layer holds its transpose, and transpose it as the "
    "model loads.",
    _tie_weights,
    phase=Phase.SHARE,
)
