"""Compute what two models derive from constants alone, so that the results can be compared in full.

onnxruntime and numpy do it. The rewrite's own constant folder has no part in this, since it is being checked.
"""

from contextlib import suppress

import numpy as np

from graphopt.graph.dtypes import NATIVE, Array, DType
from graphopt.graph.ir import Model, Node, Value, constant
from graphopt.graph.properties import Use
from graphopt.graph.records import is_random, record_of
from graphopt.graph.tensor import Tensor
from graphopt.runtimes.executor import key
from graphopt.runtimes.runtime import Runtime
from graphopt.runtimes.session import RunError
from graphopt.runtimes.stepper import extract

#: The most elements in an operand that is folded.
_SMALL = 1024


def skip_identities(model: Model) -> None:
    for node in [*model.graph.nodes]:
        if node.qualified == "Identity" and len(node.outputs) == 1 and (source := node.input(0)):
            if source in model.graph.inputs and model.graph.sink in node.output.uses:
                continue  # a message needs some node to name
            node.output.replace_with(source)
            model.graph.remove(node)


def fold_small(model: Model, runtime: Runtime) -> None:
    """Replace the small values that follow from constants. Sizes can then be inferred through them."""
    nodes: dict[Node, None] = {}
    for node in model.graph.nodes:
        inputs = [value for value in node.inputs if value]
        is_known = all(
            v.producer in nodes or (v.const is not None and v.const.size <= _SMALL) for v in inputs
        )
        may_grow = Use.SIZE in record_of(node).uses.values()
        if inputs and is_known and not (may_grow or node.domain or node.subgraphs() or is_random(node)):
            nodes[node] = None
    results = [v for node in nodes for v in node.outputs if not nodes.keys() >= v.uses.keys()]
    with suppress(RunError):
        (found,) = runtime.run_model(extract(model, nodes, results, {}), [{}]) if results else ({},)
        for value in results:
            array = found[key(value)]
            # The types that numpy lacks arrive as float32.
            if isinstance(array, np.ndarray) and not _has_narrow_type(value, nodes):
                _replace(value, Tensor.of(array))


def _has_narrow_type(value: Value, nodes: dict[Node, None]) -> bool:
    pending = [value]
    for each in pending:
        if each.const is not None and each.dtype not in NATIVE:
            return True
        if (node := each.producer) in nodes and node:
            if DType.from_code(node.attrs.get("to", 1)) not in NATIVE:
                return True
            pending += [v for v in node.inputs if v and v not in pending]
    return False


def match_weights(model: Model, other: Model) -> None:
    """Where one model transposes a weight that the other has stored so, give it that constant too."""
    stored: dict[object, list[Tensor]] = {}
    for value in other.constants():
        if (tensor := value.const) is not None and tensor.size > _SMALL and len(tensor.shape) > 1:
            stored.setdefault((tensor.dtype, tensor.shape), []).append(tensor)
    heads: dict[Tensor, bytes] = {}
    for node in [*model.graph.nodes]:
        source = node.input(0)
        if source is None or source.const is None or source.const.size <= _SMALL or node.domain:
            continue
        if node.op == "Transpose" and source.dtype in NATIVE - {DType.STRING}:
            axes = range(len(source.const.shape))
            perm = node.attrs.get("perm", axes[::-1])
            shape = tuple(source.const.shape[k] for k in perm) if sorted(perm) == [*axes] else None
            if alike := stored.get((source.dtype, shape)):
                bits = source.const.array().view(f"u{source.dtype.bits // 8}").transpose(perm)
                head = bits.flat[:32].tobytes()
                for tensor in alike:
                    heads[tensor] = heads.get(tensor) or tensor.head()
                    if heads[tensor].startswith(head) and _equal(bits, tensor.array().view(bits.dtype)):
                        _replace(node.output, tensor)
                        break


def _equal(a: Array, b: Array) -> bool:
    """In strips, which keep a transposed operand in the processor's cache."""
    return all(np.array_equal(a[..., k : k + 64], b[..., k : k + 64]) for k in range(0, a.shape[-1], 64))


def _replace(value: Value, tensor: Tensor) -> None:
    value.replace_with(constant(tensor, value.name))
    pending = [value.producer]
    for node in pending:
        if node and node.alive and not any(result.uses for result in node.outputs):
            pending += [each.producer for each in node.inputs if each]
            node.graph.remove(node)
