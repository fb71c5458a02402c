"""Even out the channels between convolutions, so that one range serves them all.

A channel that is scaled before a Relu, a pool or a sum can be scaled back after it. So the convolutions that
write a group of values take a factor for each channel, and those that read it the inverse.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from graphopt.graph.dtypes import Array, DType
from graphopt.graph.ir import Model, Node, Value, constant
from graphopt.graph.tensor import Tensor
from graphopt.precision.quantize.building import ArrayFile

#: For these, f(s * x) is s * f(x) where s is positive.
_HOMOGENEOUS = frozenset({"Add", "AveragePool", "LeakyRelu", "MaxPool", "Relu"})


@dataclass(eq=False)
class Group:
    values: list[Value]
    writers: list[Node] = field(default_factory=list)
    readers: list[Node] = field(default_factory=list)


def find_groups(model: Model, convolutions: set[Node]) -> list[Group]:
    """The groups that only these convolutions write. Other nodes may read one of a group's values at most."""
    groups, seen = [], set[Value]()
    for start in (node.output for node in model.graph.nodes if node in convolutions):
        if start in seen:
            continue
        group, exits, is_closed = Group([start]), set[Value](), True
        seen.add(start)
        for value in group.values:
            inner = [node for node in (value.producer, *value.uses) if node and _passes(node, start)]
            group.writers += [value.producer] if value.producer in convolutions else []
            group.readers += [node for node in value.uses if node in convolutions]
            is_closed &= not value.pinned and (value.producer in convolutions or value.producer in inner)
            exits |= {value for node in value.uses if node not in convolutions and node not in inner}
            more = [v for node in inner for v in (*node.inputs, node.output) if v and v not in seen]
            seen.update(more)
            group.values += dict.fromkeys(more)
        groups += [group] if is_closed and group.readers and len(exits) <= 1 else []
    return groups


def _passes(node: Node, like: Value) -> bool:
    if node.qualified not in _HOMOGENEOUS or node.pinned or node.graph.parent or len(node.outputs) > 1:
        return False
    wanted = like.shape and (len(like.shape), like.shape[1])
    return all(
        v and v.const is None and v.shape and (len(v.shape), *v.shape[1:2]) == wanted for v in node.inputs
    )


def equalize(group: Group, peaks: Mapping[Value, Array], scratch: ArrayFile) -> None:
    """`peaks` has each channel's largest magnitude in the values that convolutions read."""
    inputs = np.max([peaks[node.inputs[0]] for node in group.readers if node.inputs[0]], 0)
    weights = np.sqrt(np.mean([_input_shares(node) for node in group.readers], 0))
    if not (inputs.any() and weights.any() and np.isfinite(inputs + weights).all()):
        return
    # A channel that was quiet on these inputs need not be on others.
    inputs, weights = (x / x.mean() + 0.2 for x in (inputs, weights))
    factors = np.sqrt(weights / inputs).astype(np.float32)
    for node in group.writers:
        for place in (1, 2) if node.input(2) else (1,):
            array = _array(node, place)
            _store(node, place, array * factors.reshape(-1, *[1] * (array.ndim - 1)), scratch)
    for node in group.readers:
        array = _array(node, 1)
        _store(
            node,
            1,
            (_by_group(node, array) / factors.reshape(node.attrs.get("group", 1), 1, -1, 1)).reshape(
                array.shape
            ),
            scratch,
        )
    inside = {
        *group.readers,
        *(value.producer for value in group.values if value.producer not in group.writers),
    }
    for value in group.values:
        if (others := [node for node in value.uses if node not in inside]) and value.producer:
            inverse = constant(
                Tensor.of(1 / factors.reshape(-1, *[1] * (len(value.shape or ()) - 2)), DType.FLOAT32)
            )
            back = value.producer.graph.add("Mul", [value, inverse], near=value.producer)
            back.name, back.output.name, value.name = f"{value.producer.name}/Mul", value.name, ""
            for node in others:
                node.replace_input(value, back.output)


def _array(node: Node, place: int) -> Array:
    value = node.inputs[place]
    assert value is not None and value.const is not None
    return value.const.array()


def _by_group(node: Node, weights: Array) -> Array:
    """By group, output, input and position."""
    groups = node.attrs.get("group", 1)
    return weights.reshape(groups, len(weights) // groups, weights.shape[1], -1)


def _input_shares(node: Node) -> Array:
    """How much of its outputs' squared weights each input channel has."""
    squares = np.square(_by_group(node, _array(node, 1))).sum(3)
    return np.asarray((squares / np.maximum(squares.sum(2, keepdims=True), 1e-30)).mean(1)).ravel()


def _store(node: Node, place: int, array: Array, scratch: ArrayFile) -> None:
    old = node.inputs[place]
    node.set_input(place, constant(scratch.keep(array), old.name if old else ""))
