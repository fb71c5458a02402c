"""Temporary: the old names of what is now in `graph/signatures.py` and `runtimes/support.py`."""

from graphopt.graph.signatures import NUMBERS, data_type, data_variable
from graphopt.runtimes.support import ONNXRUNTIME

__all__ = ["NUMBERS", "data_type", "data_variable", "lacks_kernel", "missing_types"]

lacks_kernel, missing_types = ONNXRUNTIME.lacks_kernel, ONNXRUNTIME.missing_types
