"""How long a layer takes in each form, in the time of one float32 multiplication within a large product.

The figures are rough estimates for onnxruntime on x86, which lean to processors without VNNI. They are
fixed, so that the choice does not depend on the machine or on its load.
"""

from graphopt.precision.quantize.layers import Kind

#: For each weight: the time to fetch it, and the time for each row that it multiplies.
_WEIGHT = {
    **dict.fromkeys((Kind.FLOAT, Kind.STORED_8, Kind.STORED_4), (20.0, 1.0)),
    **dict.fromkeys((Kind.STATIC, Kind.DYNAMIC, Kind.DYNAMIC_ROWS), (5.0, 0.5)),
    Kind.BLOCKS_8: (5.5, 1.4),
    Kind.BLOCKS_4: (3.2, 1.25),
}
#: The passes over a layer's inputs and over its results, and the nodes, that a form adds.
_EXTRA = {Kind.DYNAMIC: (3, 0, 2), Kind.DYNAMIC_ROWS: (6, 1, 8), Kind.STATIC: (0.5, 0, 0)}
_PASS, _NODE = 16, 100_000


def time_of(kind: Kind, depth: int, width: int, rows: float) -> float:
    fetch, multiply = _WEIGHT[kind]
    inputs, results, nodes = _EXTRA.get(kind, (0, 0, 0))
    passes = rows * (inputs * depth + results * width)
    return depth * width * max(fetch, multiply * rows + fetch / 2) + _PASS * passes + _NODE * nodes
