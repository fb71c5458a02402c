"""Compare the operators' meanings with onnxruntime.

    python tests/support/meanings.py START STOP [OPERATOR...]

draws a node of each operator for each seed from START up to STOP, and prints those that disagree.
"""

import ctypes
import math
import sys
from collections import Counter

import numpy as np
import onnxruntime as ort
from concrete import Bits, Numbers, OpenError, computed, element
from drawn_nodes import WITH_MEANING, drawn, in_file
from meaning_gaps import gap_of
from models import session
from onnx import AttributeProto, helper, numpy_helper

from graphopt.formats.meaning import Meaning
from graphopt.formats.onnx.read import from_proto
from graphopt.formats.onnx.write import to_proto
from graphopt.graph.dtypes import FLOATS, DType
from graphopt.graph.inference import infer
from graphopt.graph.meanings.elements import apply
from graphopt.graph.meanings.sizes import NoMeaningError
from graphopt.graph.records import RECORDS
from graphopt.parity.reference import reference_model

#: How far a kernel may be from the real result, as a share of that or of 1. Some kernels for float64 take
#: their constants from float32.
_ROUNDING = {DType.FLOAT64: 1e-5, DType.FLOAT32: 1e-4, DType.FLOAT16: 4e-3, DType.BFLOAT16: 3e-2}
#: Of a large result only some elements are put to z3, the first and the last among them.
_MAX_ELEMENTS = 24
_NOT_RUN = (
    "NOT_IMPLEMENTED",
    "Could not find an implementation",
    "No Op registered",
    "official support for domain",
)
#: The operators that onnxruntime lacks.
_STAND_INS = {"NanToNum": np.nan_to_num, "Expm1": np.expm1, "Log1p": np.log1p}


class NoKernelError(Exception):
    pass


def model_of(node):
    """No size is declared, so that only the kernel judges the operands."""
    inputs, attrs = in_file(node)
    feed = {f"x{k}": x for k, x in enumerate(inputs) if x is not None}
    names = [f"y{k}" for k in range(node.count)]
    domain, _, op = node.op.rpartition(".")
    made = helper.make_node(
        op, [f"x{k}" * (x is not None) for k, x in enumerate(inputs)], names, domain=domain
    )
    for name, given in attrs.items():
        given = numpy_helper.from_array(given) if isinstance(given, np.ndarray) else given
        kind = AttributeProto.INTS if isinstance(given, list | tuple) else None
        made.attribute.append(helper.make_attribute(name, given, attr_type=kind))
    ports = [helper.make_tensor_value_info(name, int(DType.of(x)), None) for name, x in feed.items()]
    graph = helper.make_graph([made], "g", ports, [*map(helper.make_empty_tensor_value_info, names)])
    opsets = [helper.make_opsetid(*pair) for pair in ({domain: 1} | {"": node.opset}).items()]
    model = helper.make_model(graph, ir_version=10, opset_imports=opsets)
    if node.options:
        model.graph.output[0].type.tensor_type.elem_type = int(
            DType.INT64 if "Arg" in node.op else DType.of(inputs[0])
        )
        infer(loaded := from_proto(model))
        meaning = Meaning(**{option.replace("-", "_"): True for option in node.options})
        model = to_proto(reference_model(loaded, meaning))
    return model, feed


def _fed(x):
    x = x.copy()
    if DType.of(x) is DType.BFLOAT16:
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(x.view(np.uint16), int(DType.BFLOAT16))
    return ort.OrtValue.ortvalue_from_numpy(x)


def _fetched(value):
    dtype, count = DType(value.element_type()).numpy, math.prod(value.shape())
    data = ctypes.string_at(value.data_ptr(), count * dtype.itemsize) if count else b""
    return np.frombuffer(data, dtype).reshape(value.shape())


def result_of(node):
    """The outputs, or onnxruntime's message."""
    if node.op in _STAND_INS:
        with np.errstate(all="ignore"):
            return [np.asarray(_STAND_INS[node.op](node.inputs[0]))]
    model, feed = model_of(node)
    try:
        return [
            *map(_fetched, session(model).run_with_ort_values(None, {k: _fed(x) for k, x in feed.items()}))
        ]
    except Exception as error:
        if any(phrase in str(error) for phrase in _NOT_RUN):
            raise NoKernelError from None
        return str(error)


def _pairs(meant, results, most):
    for (dtype, _, elements), result in zip(meant, results, strict=True):
        pairs = [
            (k, x, y)
            for k, (x, y) in enumerate(zip(elements, result.flat, strict=True))
            if x is not element(y, dtype)
        ]
        step = max(math.ceil(len(pairs) / most), 1)
        yield from pairs[:-1:step] + pairs[-1:]


def _wrong_bits(meant, results, most):
    pairs = [*_pairs(meant, results, most)]
    claims = [apply("Same", x, element(y, x.type)) for _, x, y in pairs]
    if not claims or (bits := Bits()).allows(claims):
        return None
    for (k, x, y), claim in zip(pairs, claims, strict=True):
        if not bits.allows([claim]):
            return f"bits: element {k} is {y}, and not {repr(x)[:200]}"
    return "bits: the elements are allowed one by one, but not together"


def _wrong_number(meant, results, most, choice):
    numbers = Numbers(choice)
    for k, x, y in _pairs(meant, results, most):
        if x.type not in FLOATS and x.type is not DType.BOOL:
            continue
        try:
            found, bound = numbers.number(numbers(x)), _ROUNDING.get(x.type, 0)
        except OpenError:
            continue
        with np.errstate(over="ignore"):
            rounded = float(np.array(found).astype(x.type.numpy))
        if (math.isfinite(y) or math.isfinite(rounded)) and not math.isclose(
            found, y, rel_tol=bound, abs_tol=bound
        ):
            return f"number: element {k} is {y}, and not {found}"
    return None


def compare(node, hides_rank=False, most=_MAX_ELEMENTS):
    """ "agrees", "both refuse", "no kernel", "no meaning", or a kind of fault, a colon and what it is."""
    try:
        meant, results = computed(node, True, hides_rank), result_of(node)
    except NoKernelError:
        return "no kernel"
    except NoMeaningError:
        return "no meaning"
    if isinstance(results, str):
        return "both refuse" if meant is None else f"lax: onnxruntime says {results[-170:]}"
    if meant is None:
        return f"strict: onnxruntime gives {[y.shape for y in results]}"
    kinds = [(DType.of(y), y.shape) for y in results]
    if kinds != [found[:2] for found in meant]:
        return f"shape: onnxruntime gives {kinds}, and not {[found[:2] for found in meant]}"
    rounds = not RECORDS[node.op].meaning.exact and kinds[0][0] in FLOATS
    # Where a kernel's sums round, `Ieee` knows next to nothing of them.
    is_open = rounds and any(x.op in ("Add", "Div", "Mul") for x in meant[0][2][:1])
    # z3 is slow to add to an unknown remainder bit by bit, so that is judged over the reals alone.
    is_open |= node.op == "Mod" and kinds[0][0] in FLOATS
    fault = None if is_open else _wrong_bits(meant, results, most)
    if not fault and node.is_moderate:
        meant = computed(node, False, hides_rank) if rounds else meant
        fault = _wrong_number(meant, results, most, False) and _wrong_number(meant, results, most, True)
    return fault or "agrees"


def outcome(node, seed=0):
    """As `compare`, but "known gap" for a fault that is listed."""
    found = compare(node, hides_rank=seed % 4 == 3)
    return "known gap" if ":" in found and gap_of(node, found) else found


def main(start, stop, *ops):
    counts = Counter()
    for op in ops or WITH_MEANING:
        for seed in range(int(start), int(stop)):
            found = outcome(node := drawn(op, seed), seed)
            counts[found.partition(":")[0]] += 1
            if ":" in found:
                print(f"{seed} {node}\n    {found}", flush=True)
    print(dict(counts))
    return not counts.keys().isdisjoint({"bits", "lax", "number", "shape", "strict"})


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
