"""ONNX's protobuf classes, without the second that importing the `onnx` package takes."""

from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnx import onnx_ml_pb2 as pb
else:
    # The generated module needs only protobuf, and its classes are the ones that `import onnx` gives.
    _spec = PathFinder.find_spec("onnx_ml_pb2", find_spec("onnx").submodule_search_locations)
    pb = module_from_spec(_spec)
    _spec.loader.exec_module(pb)

__all__ = ["pb"]
