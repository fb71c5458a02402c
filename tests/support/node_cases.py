"""ONNX's own node tests as a judge: what onnxruntime gets right must still be right after a rewrite.

`python tests/support/node_cases.py` tries them all, as they are and with their inputs made constant.
"""

import sys
import warnings
from functools import cache

import numpy as np
import onnx
from models import session
from onnx.backend.test.case.node import collect_testcases

import graphopt


def with_constant_inputs(model, feed):
    fixed = onnx.ModelProto.FromString(model.SerializeToString())
    rest = {name: value for name, value in feed.items() if not isinstance(value, np.ndarray)}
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


def is_right(model, feed, wanted, case):
    try:
        return agrees(list(wanted), session(model).run(None, feed), case)
    except Exception:
        return False


def faults(case, **options):
    """For each form of the case that onnxruntime gets right: what is wrong with its rewrite, or None."""
    inputs, wanted = case.data_sets[0]
    feed = {info.name: plain(value) for info, value in zip(case.model.graph.input, inputs, strict=False)}
    for form, (model, given) in {
        "as it is": (case.model, feed),
        "constant": with_constant_inputs(case.model, feed),
    }.items():
        right = is_right(model, given, wanted, case)
        try:
            rewritten = graphopt.optimize(model, verify=False, **options)
        except graphopt.UsageError:  # no equivalent in that opset
            continue
        if right:
            yield None if is_right(rewritten, given, wanted, case) else f"{case.name}, {form}"


@cache
def cases():
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        return collect_testcases()


if __name__ == "__main__":
    options = {"opset": int(sys.argv[1])} if sys.argv[1:] else {}
    results = []
    for case in cases():
        try:
            results += faults(case, **options)
        except Exception as error:
            results.append(f"{case.name}: {error!r}")
    print(*filter(None, results), f"{results.count(None)} of {len(results)} stay right", sep="\n")
    sys.exit(any(results))
