"""ONNX's own node tests as a judge: what was valid and right must still be so after a rewrite.

`python tests/support/node_cases.py` tries them all, as they are and with their inputs made constant.
With opsets as arguments it moves them to each one instead, and counts those that are refused.
"""

import re
import sys
import warnings
from collections import Counter
from functools import cache

import numpy as np
import onnx
from models import session
from needs import has_onnx
from onnx.backend.test.case.node import collect_testcases
from onnx.reference import ReferenceEvaluator

import graphopt

REFUSED, RIGHT, VALID = "refused", "right", "valid, values not judged"
REASON = re.compile(r"has no equivalent in opset \d+: \w|constant, which opset \d+ lacks")


def with_constant_inputs(model, feed, keep=0):
    """The model and its feed, with every tensor input after the first `keep` as an initializer."""
    fixed = onnx.ModelProto.FromString(model.SerializeToString())
    rest = {k: v for n, (k, v) in enumerate(feed.items()) if n < keep or not isinstance(v, np.ndarray)}
    fixed.graph.initializer.extend(
        onnx.numpy_helper.from_array(v, k) for k, v in feed.items() if k not in rest
    )
    kept = [info for info in model.graph.input if info.name in rest]
    del fixed.graph.input[:]
    fixed.graph.input.extend(kept)
    fixed.ir_version = max(fixed.ir_version, 4)
    return fixed, rest


def plain(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def agrees(want, got, case):
    if isinstance(want, list):
        return len(want) == len(got) and all(agrees(a, b, case) for a, b in zip(want, got, strict=True))
    if want is None or got is None:
        return want is got
    want, got = np.asarray(plain(want)), np.asarray(got)
    if want.shape != got.shape or (want.dtype != got.dtype and want.dtype.kind not in "OU"):
        return False
    if want.dtype.kind == "f":
        return np.allclose(got, want, case.rtol, case.atol, equal_nan=True)
    return np.array_equal(want, got)


def is_right(model, feed, wanted, case, runtime=session):
    try:
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            return agrees(list(wanted), runtime(model).run(None, feed), case)
    except Exception:
        return False


def is_valid(model):
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return False
    return True


def feed_of(case):
    inputs = case.data_sets[0][0]
    return {info.name: plain(value) for info, value in zip(case.model.graph.input, inputs, strict=False)}


def faults(case):
    """For each form of the case that onnxruntime gets right: what is wrong with its rewrite, or None."""
    feed, wanted = feed_of(case), case.data_sets[0][1]
    for form, (model, given) in {
        "as it is": (case.model, feed),
        "constant": with_constant_inputs(case.model, feed),
    }.items():
        rewritten = graphopt.optimize(model, verify=False)
        if is_right(model, given, wanted, case):
            yield None if is_right(rewritten, given, wanted, case) else f"{case.name}, {form}"


def moves(case, opset):
    """For each form of the case: its name, and REFUSED, RIGHT, VALID or what is wrong in that opset.

    The first input stays an input, so that the operator is run and not folded.
    """
    feed = feed_of(case)
    yield "as it is", move(case, case.model, feed, opset)
    yield "constant operands", move(case, *with_constant_inputs(case.model, feed, keep=1), opset)


def move(case, model, feed, opset):
    wanted = case.data_sets[0][1]
    try:
        # Simplifying could hide a wrong move, or spoil a right one, so both results are judged.
        results = [
            graphopt.optimize(model, verify=False, opset=opset, **options)
            for options in ({"select": "dead-code"}, {})
        ]
    except graphopt.UsageError as error:
        return REFUSED if REASON.search(str(error)) else f"{case.name} is refused without a reason: {error}"
    if opset < 21:  # few cases are old, so the way up is tried on those that came down
        try:
            results.append(graphopt.optimize(results[0], verify=False, opset=21, select="dead-code"))
        except graphopt.UsageError as error:
            # As a Resize-10, an Upsample no longer says that its computed scales only enlarge.
            if [node.op_type for node in model.graph.node] != ["Upsample"]:
                return f"{case.name} cannot move back up from opset {opset}: {error}"
    if not all(map(is_valid, results)) and is_valid(model):
        return f"{case.name} is not valid in opset {opset}"
    if all(is_right(result, feed, wanted, case) for result in results):
        return RIGHT
    if is_right(model, feed, wanted, case):
        return f"{case.name} is not right in opset {opset}"
    # onnxruntime lacks some types, and the newest opset.
    return RIGHT if all(is_right(r, feed, wanted, case, ReferenceEvaluator) for r in results) else VALID


@cache
def cases():
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        found = collect_testcases(None)
    # Before 1.19, onnx cannot turn its own 4-bit arrays into tensors.
    return [case for case in found if has_onnx("1.19") or not re.search("(?i)int4|float4", case.name)]


def report_rewrites():
    results = [found for case in cases() for found in faults(case)]
    print(*filter(None, results), f"{results.count(None)} of {len(results)} stay right", sep="\n")
    return any(results)


def report_moves(opset):
    counts = Counter(found for case in cases() for found in moves(case, opset))
    wrong = [f"{outcome} ({form})" for form, outcome in counts if outcome not in (REFUSED, RIGHT, VALID)]
    for form in dict.fromkeys(form for form, _ in counts):
        tally = "; ".join(f"{counts[form, outcome]} {outcome}" for outcome in (RIGHT, VALID, REFUSED))
        print(f"opset {opset}, {form}: {tally}")
    print(*wrong, f"opset {opset}: {len(wrong)} wrong", sep="\n", flush=True)
    return bool(wrong)


if __name__ == "__main__":
    failures = [report_moves(int(opset)) for opset in sys.argv[1:]] or [report_rewrites()]
    sys.exit(any(failures))
