"""The lattice and the operator table, against eager PyTorch, for every pair of types."""

import itertools
from collections import Counter
from functools import cache, reduce

import numpy as np
import onnx
import pytest
from models import session
from needs import RECENT_OPSET, has_onnxruntime

from graphopt.formats.meaning import Meaning
from graphopt.graph.dtypes import FLOATS, HALVES, DType
from graphopt.graph.inference import infer
from graphopt.graph.ir import Graph, Model, Port, constant
from graphopt.graph.properties import Promotion
from graphopt.graph.records import RECORDS
from graphopt.graph.signatures import (
    NEWEST_OPSET,
    NUMBERS,
    data_variable,
    operator_names,
    signature,
    versions,
)
from graphopt.graph.signatures import versions as signatures_of
from graphopt.graph.tensor import Tensor
from graphopt.parity.reference import reference_model
from graphopt.rewrites.catalog import topic_rules
from graphopt.rewrites.editor import Log
from graphopt.rewrites.engine import apply_once
from graphopt.rewrites.promotion.lattice import NoCommonTypeError, Priority, result_type
from graphopt.rewrites.promotion.mend import mend
from graphopt.rewrites.promotion.validity import well_typed
from graphopt.runtimes.program import compile_model
from graphopt.runtimes.support import ONNXRUNTIME

torch = pytest.importorskip("torch")
from promotion_cases import CASES  # noqa: E402

KINDS = {op: record.promotion for op, record in RECORDS.items() if any(s.inputs for s in signatures_of(op))}

TYPES = sorted(NUMBERS)
TORCH = {t: getattr(torch, str(t)) for t in (*TYPES, DType.COMPLEX64, DType.COMPLEX128)}
REFUSALS = (RuntimeError, NotImplementedError, TypeError)


def test_every_operator_with_inputs_has_a_row():
    installed = {s.name for s in onnx.defs.get_all_schemas() if s.domain == "" and s.inputs}
    tabled = {op for op in operator_names() if versions(op)[-1].inputs}
    assert set(KINDS) == tabled
    assert installed <= set(KINDS), "run scripts/write_operator_table.py, and give the new operators a kind"


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_result_type_is_pytorchs():
    def operand(dtype, priority):
        tensor = torch.ones((1,) * (priority is Priority.DIMENSIONED), dtype=TORCH[dtype])
        return tensor.item() if priority is Priority.PYTHON_SCALAR else tensor

    for a, b in itertools.product(itertools.product(TORCH, Priority), repeat=2):
        try:
            wanted = torch.result_type(operand(*a), operand(*b))
        except RuntimeError:
            with pytest.raises(NoCommonTypeError):
                result_type([a, b])
        else:
            assert TORCH[result_type([a, b])] == {torch.complex32: torch.complex64}.get(wanted, wanted), (
                a,
                b,
            )


@cache
def sample(dtype, shape, place):
    """Later operands are positive, so that they can divide. Floats have digits that a half loses."""
    numbers = np.random.default_rng([place, *shape]).integers(1 if place else -3, 6, shape)
    if dtype is DType.BOOL:
        numbers = (numbers % 2 == 0) | (place > 1)
    elif dtype in FLOATS:
        numbers = numbers * 0.7001
    elif dtype.name.startswith("U"):
        numbers = np.abs(numbers)
    return torch.tensor(numbers).to(TORCH[dtype])


def meaning(op, arguments, places):
    """Eager PyTorch; where it refuses, or the order of operands matters, the documented meaning."""
    case, operands = CASES[op], [arguments[k] for k in places]
    dtype = operands[0].dtype
    if KINDS[op] is not Promotion.LOGICAL and op != "Pad":
        dtype = torch.result_type(operands[0], operands[-1])
    if case.real and not dtype.is_floating_point:
        dtype = torch.float32

    def on(*types):
        return case.eager(
            *(reduce(torch.Tensor.to, types, a) if k in places else a for k, a in enumerate(arguments))
        )

    if op in ("Mul", "Div") and dtype in (torch.float16, torch.bfloat16):
        return case.eager(*((a.to(dtype) if a.ndim else a).float() for a in arguments)).to(dtype)
    for attempt in ((), (dtype,)):
        try:
            return on(*attempt)
        except REFUSALS:
            pass
    if KINDS[op] is Promotion.LOGICAL:
        return on(torch.bool)
    wide = torch.int64 if op.startswith("Bit") and not dtype.is_floating_point else torch.float64
    found = on(dtype, wide)
    if KINDS[op] is Promotion.ACCUMULATING and not dtype.is_floating_point:
        return found.long()
    if found.dtype is not wide or op.startswith("Arg"):
        return found
    return (found if dtype.is_floating_point or dtype is torch.bool else found.long()).to(dtype)


def ill_typed_nodes(op, opset):
    """One model with a node for each pair of types and of ranks, its inputs, and what each node must give."""
    case, graph, values, feed, wanted = CASES[op], Graph(), {}, {}, {}
    places = [k for k, given in enumerate(case.inputs) if isinstance(given, tuple)]
    pairs = itertools.product(TYPES, repeat=2) if len(places) > 1 else zip(TYPES, TYPES, strict=True)
    for (first, rest), scalar in itertools.product(pairs, (None, *places[: 2 * case.broadcasts])):
        inputs, arguments = [], []
        for k, given in enumerate(case.inputs):
            if k not in places:
                inputs.append(constant(Tensor.of(given)))
                arguments.append(torch.tensor(given))
                continue
            key = (
                rest if k > places[0] else first,
                () if k == scalar else given,
                places.index(k) * (1 + (op == "Mod")),
            )
            if key not in values:
                values[key] = graph.add_input(Port(name := f"x{len(values)}", *key[:2]))
                feed[name] = (sample(*key).float() if key[0] is DType.BFLOAT16 else sample(*key)).numpy()
            inputs.append(values[key])
            arguments.append(sample(*key))
        node = graph.add(op, inputs, dict(case.attrs), outputs=1 + (op == "TopK"))
        node.name = f"{op}({first}, {rest}, 0-dim: {scalar})"
        if well_typed(node, opset):  # it keeps its ONNX meaning
            graph.remove(node)
            continue
        graph.add_output(node.output, Port(node.name))
        try:
            wanted[node.name] = meaning(op, arguments, places)
        except REFUSALS:
            wanted[node.name] = None
    return Model(graph, {"": opset}), feed, wanted


def ancestors(value):
    node = value.producer
    return [node, *(a for v in node.inputs if v for a in ancestors(v))] if node else []


def check_results(model, feed, wanted, tally):
    graph, outputs = model.graph, []
    infer(model)
    for value, port in zip(graph.outputs, graph.output_ports, strict=True):
        if wanted[port.name] is not None:
            assert TORCH[value.dtype] == wanted[port.name].dtype, port.name
            assert all(well_typed(node, model.opset) for node in ancestors(value)), port.name
            tally["types"] += 1
            # The runtime has no kernel for most functions in float64.
            if not any(ONNXRUNTIME.lacks_kernel(node, model.opset) for node in ancestors(value)):
                outputs.append((value, port))
    graph.set_outputs(outputs)
    needed = {node for value, _ in outputs for node in ancestors(value)}
    for node in set(graph.nodes) - needed:
        graph.remove(node)
    results = session(onnx.load_from_string(compile_model(model).message)).run(None, feed) if outputs else []
    for (value, port), found in zip(outputs, results, strict=True):
        # A half may be one step off, since PyTorch rounds between the steps of some functions.
        steps = {DType.FLOAT16: 2**-10, DType.BFLOAT16: 2**-7, DType.FLOAT32: 1e-5, DType.FLOAT64: 1e-12}
        tolerance, exact = steps.get(value.dtype, 0), wanted[port.name]
        if port.name.startswith(("Celu", "GroupNormalization")):  # ONNX defines these in float32
            tolerance = max(tolerance, steps[DType.FLOAT32])
        exact = (exact.float() if value.dtype in HALVES else exact).numpy()
        if not np.array_equal(found, exact):
            assert value.dtype in FLOATS, (port.name, found, exact)
            np.testing.assert_allclose(found, exact, tolerance, tolerance, err_msg=port.name)
        tally["values"] += 1


LATE_KERNELS = {"BitShift": "1.32", "LpNormalization": "1.25", "Max": "1.24", "Min": "1.24", "Where": "1.31"}
OLD = ("Add", "Max", "Relu", "Clip", "Pow", "Equal", "ReduceMax", "Conv", "BatchNormalization", "Reshape")


@pytest.mark.parametrize(("op", "opset"), [*((op, RECENT_OPSET) for op in CASES), *((op, 13) for op in OLD)])
def test_ill_typed_nodes_agree_with_pytorch(op, opset, record_property):
    if op in LATE_KERNELS and not has_onnxruntime(LATE_KERNELS[op]):
        pytest.skip(f"needs onnxruntime {LATE_KERNELS[op]}: more types in {op}")
    model, feed, wanted = ill_typed_nodes(op, opset)
    reference = reference_model(model, Meaning())
    refused = {fault.node for fault in mend(model).faults if fault.remedy is None}
    # ONNX has no shift of signed integers.
    unsigned = {
        name
        for name, result in wanted.items()
        if op != "BitShift" or result is None or not result.is_signed()
    }
    assert refused & unsigned == {name for name, result in wanted.items() if result is None}
    apply_once(model, topic_rules("kernels"), Log())
    wanted |= dict.fromkeys(refused)
    tally = Counter()
    check_results(model, feed, wanted, tally)
    record_property("cases", {"refused": len(refused), **tally})
    assert tally["types"] == len(wanted) - len(refused)
    assert tally["values"] >= tally["types"] // 2
    if reference is not model:
        check_results(reference, feed, wanted, Counter())


@pytest.mark.parametrize(
    "op", sorted(op for op in KINDS if op not in CASES and KINDS[op] is not Promotion.OPAQUE)
)
def test_other_operators_become_valid_or_are_refused(op):
    """They have no eager twin, or their twin has other arguments, so only types are compared."""
    schema, graph = signature(op, NEWEST_OPSET), Graph()
    operands = [f.type == data_variable(schema) for f in schema.inputs]
    values = {t: graph.add_input(Port(str(t), t, (2,))) for t in (*TYPES, DType.STRING)}
    others = [values.get(min(schema.types[f.type] & {*values}, default=None)) for f in schema.inputs]
    wanted = {}
    for first, rest in (
        itertools.product(TYPES, repeat=2) if sum(operands) > 1 else zip(TYPES, TYPES, strict=True)
    ):
        given = iter([values[first], *[values[rest]] * len(operands)])
        inputs = [next(given) if operand else other for operand, other in zip(operands, others, strict=True)]
        node = graph.add(op, inputs + inputs[-1:] * (schema.inputs[-1].option == "*"))
        node.name = f"{op}({first}, {rest})"
        graph.add_output(node.output, Port(node.name))
        if not well_typed(node, NEWEST_OPSET):
            wanted[node.name] = TORCH[first], TORCH[rest]
    refused = {fault.node for fault in mend(Model(graph, {"": NEWEST_OPSET})).faults if fault.remedy is None}
    assert all(well_typed(node, NEWEST_OPSET) for node in graph.nodes if node.name not in refused)
    for value, port in zip(graph.outputs, graph.output_ports, strict=True):
        if port.name in wanted and KINDS[op] is not Promotion.ARGUMENTS:
            try:
                dtype = torch.promote_types(*wanted[port.name])
            except RuntimeError:
                assert port.name in refused
                continue
            if not dtype.is_floating_point:
                dtype = {Promotion.INT_TO_FLOAT: torch.float32, Promotion.ACCUMULATING: torch.int64}.get(
                    KINDS[op], dtype
                )
            if schema.outputs[0].type == data_variable(schema):
                assert port.name not in refused
                assert TORCH[value.dtype] == dtype, port.name
