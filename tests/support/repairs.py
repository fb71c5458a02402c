"""Rewrite a ModelProto without the check, and run one with true half-precision rounding."""

import onnx
from models import run

import graphopt
from graphopt.formats.meaning import Meaning
from graphopt.formats.onnx.read import from_proto
from graphopt.parity.reference import reference_model
from graphopt.runtimes.program import compile_model


def rewritten(model, **options):
    """The result, which must pass ONNX's full check, stored types included."""
    result = graphopt.optimize(model, verify=False, **options)
    onnx.checker.check_model(result, full_check=True)
    return result


def run_rounded(model, meaning=None, **feed):
    """bfloat16 goes in and out as float32. With a meaning, it is the model's reference that runs."""
    loaded = from_proto(model)
    loaded = loaded if meaning is None else reference_model(loaded, meaning)
    return run(onnx.load_from_string(compile_model(loaded).message), **feed)


def both_ways(model, meaning=None, **feed):
    """The results of the rewritten model, and those of the reference."""
    meaning = meaning or Meaning()
    result = rewritten(model, **{option.replace("-", "_"): True for option in meaning.options()})
    return run_rounded(result, **feed), run_rounded(model, meaning, **feed)
