"""Damage the nodes of valid models, and list the tracebacks that a rewrite then gives.

`python tests/fuzz/fuzz_nodes.py 0 20000` tries those seeds, on ONNX's node tests and on random graphs.
"""

import sys
import traceback
import warnings
from functools import cache
from pathlib import Path
from random import Random

import numpy as np
import onnx
from onnx import helper, numpy_helper

sys.path.insert(0, str(Path(__file__).parent.parent / "support"))

import node_cases
import random_graphs

import graphopt

NUMBERS = (0, 1, -1, 2, -2, 3, 7, -9, 70, 2**31, 2**63 - 1, -(2**63))
TYPES = (np.int64, np.int64, np.int64, np.int32, np.float32, np.float32, np.float16, bool, object)


def any_array(rng):
    shape = [rng.choice((0, 1, 1, 2, 3)) for _ in range(rng.choice((0, 1, 1, 1, 2, 3, 4)))]
    numbers = np.array([rng.choice(NUMBERS) for _ in range(int(np.prod(shape)))], np.int64).reshape(shape)
    dtype = rng.choice(TYPES)
    return numbers.astype(str).astype(object) if dtype is object else numbers.astype(dtype)


def any_attribute(name, rng):
    ints = [rng.choice(NUMBERS) for _ in range(rng.randint(1, 4))]
    tensor = numpy_helper.from_array(any_array(rng))
    return helper.make_attribute(
        name, rng.choice((ints[0], ints[0], ints, ints, 0.5, [0.5], "a", ["a"], tensor))
    )


def damage(graph, rng):
    node = rng.choice(graph.node)
    nested = [a.g for a in node.attribute if a.g.node]
    way = rng.randrange(12)
    if nested and rng.random() < 0.4:
        body = rng.choice(nested)
        if way > 3:
            damage(body, rng)
        else:
            del (body.input if way % 2 else body.output)[-1:]
    elif way == 0:
        del node.input[rng.randint(0, len(node.input)) :]
    elif way == 1:
        node.input.append(rng.choice(["", *node.input]))
    elif way == 2 and node.input:
        node.input[rng.randrange(len(node.input))] = rng.choice(["", *node.input])
    elif way == 3:
        node.output.append(f"extra{rng.random()}")
    elif way == 4 and node.attribute:
        del node.attribute[rng.randrange(len(node.attribute))]
    elif way in (5, 6, 7):
        names = [*onnx.defs.get_schema(node.op_type).attributes] if onnx.defs.has(node.op_type) else []
        name = rng.choice(names or ["axis", "axes", "perm"])
        kept = [a for a in node.attribute if a.name != name]
        del node.attribute[:]
        node.attribute.extend([*kept, any_attribute(name, rng)])
    elif way == 8 and graph.input and graph.input[0].type.HasField("tensor_type"):
        dims = rng.choice(graph.input).type.tensor_type.shape.dim
        del dims[rng.randint(0, len(dims)) :]
        for _ in range(rng.randint(0, 1)):
            dims.add().dim_value = rng.choice(NUMBERS)
    elif node.input:
        graph.initializer.append(numpy_helper.from_array(any_array(rng), f"constant{rng.random()}"))
        node.input[rng.randrange(len(node.input))] = graph.initializer[-1].name


def damaged_model(seed, graphs=150):
    rng = Random(seed)
    if seed % 2:
        model = _random_model(rng.randrange(graphs))
    else:
        case = rng.choice(node_cases.cases())
        model, _ = node_cases.with_constant_inputs(
            case.model, node_cases.feed_of(case), rng.choice((0, 1, 9))
        )
    model = onnx.ModelProto.FromString(model.SerializeToString())
    for _ in range(rng.randint(1, 3)):
        damage(model.graph, rng)
    if rng.random() < 0.15:
        model.opset_import[0].version = rng.randint(1, 24)
    return model


@cache
def _random_model(seed):
    return random_graphs.random_model(seed)[0]


def crash(seed, graphs=150):
    """The end of the traceback for this seed, if there is one."""
    try:
        with warnings.catch_warnings(action="ignore"):
            graphopt.optimize(
                damaged_model(seed, graphs), verify=False, select="all" if seed % 3 else "default"
            )
    except graphopt.GraphoptError as error:
        return _place(error.__cause__) if isinstance(error, graphopt.RuleError) and error.__cause__ else None
    except Exception as error:
        return _place(error)
    return None


def _place(error):
    frames = [f for f in traceback.extract_tb(error.__traceback__) if "site-packages" not in f.filename]
    return f"{type(error).__name__} at " + " < ".join(
        f"{Path(f.filename).name}:{f.lineno}" for f in frames[:-4:-1]
    )


if __name__ == "__main__":
    seen = set()
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        if (found := crash(seed)) and found not in seen:
            seen.add(found)
            print(f"seed {seed}: {found}", flush=True)
    sys.exit(bool(seen))
