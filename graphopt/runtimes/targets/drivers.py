"""Load and run an ONNX file in each target runtime, the way that its users do.

This module imports nothing of graphopt, so that it also runs beside an onnxruntime that is too old for
graphopt.
"""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

#: Takes the inputs by name, and gives the outputs in order.
Run = Callable[[Mapping[str, Any]], list[Any]]


@dataclass(frozen=True, slots=True)
class Driver:
    #: The name to import.
    module: str
    #: Takes a model's path and the names of its outputs.
    load: Callable[[str, Sequence[str]], Run]
    release: Callable[[], str]
    #: For the models that are loaded afterwards. tract always runs on one thread.
    set_threads: Callable[[int], None] = lambda count: None


def _onnxruntime(path: str, outputs: Sequence[str]) -> Run:
    import onnxruntime

    onnxruntime.set_default_logger_severity(4)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda feed: [*session.run([*outputs], dict(feed))]


@cache
def _openvino_core() -> Any:
    # Importing openvino imports its converter, which reports that to Intel. The runtime needs neither module.
    sys.modules.update(dict.fromkeys(("openvino.tools.ovc", "openvino_telemetry")))  # type: ignore[arg-type]
    import openvino

    return openvino.Core()


def _openvino(path: str, outputs: Sequence[str]) -> Run:
    # Without the hint, OpenVINO computes in half precision wherever the processor has it.
    model = _openvino_core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    used = {name for port in model.inputs for name in port.get_names()}

    def run(feed: Mapping[str, Any]) -> list[Any]:
        results = model({name: x for name, x in feed.items() if name in used})
        return [np.array(results[port]) for port in model.outputs]

    return run


def _tract(path: str, outputs: Sequence[str]) -> Run:
    os.environ["RUST_BACKTRACE"] = "0"  # a backtrace takes seconds, and would be part of each message
    import tract

    plans: dict[Any, Any] = {}

    def attempt(feed: Mapping[str, Any], sizes: Any) -> list[Any]:
        if sizes not in plans:
            model = tract.onnx().load(path)
            names = [model.input_name(k) for k in range(model.input_count())]
            for k in range(model.output_count() if sizes else 0):
                model.set_output_fact(k, None)
            for k, x in enumerate(feed[name] for name in names if sizes):
                kind = "bool" if x.dtype == bool else f"{x.dtype.kind}{8 * x.itemsize}"
                model.set_input_fact(k, ",".join([*map(str, x.shape), kind]))
            plans.clear()
            plans[sizes] = names, model.into_model().into_runnable()
        names, plan = plans[sizes]
        return [y.to_numpy() for y in plan.run([np.array(feed[name], order="C") for name in names])]

    def run(feed: Mapping[str, Any]) -> list[Any]:
        """Where tract cannot keep the sizes symbolic, its users state them when they load the model."""
        sizes = tuple(np.shape(x) for x in feed.values())
        try:
            return attempt(feed, sizes if any(plans) else None)
        except tract.TractError:
            return attempt(feed, sizes)

    return run


def _opencv(path: str, outputs: Sequence[str]) -> Run:
    import cv2

    net = cv2.dnn.readNetFromONNX(path, cv2.dnn.ENGINE_OPENCV)

    def run(feed: Mapping[str, Any]) -> list[Any]:
        for name, given in feed.items():
            x = np.array(given, order="C")
            # OpenCV would take the last of three axes for an image's channels.
            net.setInput(cv2.Mat(x, wrap_channels=False) if x.ndim == 3 else x, name)
        return [np.array(y) for y in net.forward([*outputs])]

    return run


DRIVERS = {
    "onnxruntime": Driver("onnxruntime", _onnxruntime, lambda: __import__("onnxruntime").__version__),
    "openvino": Driver(
        "openvino",
        _openvino,
        lambda: _openvino_core().get_versions("CPU")["CPU"].build_number.partition("-")[0],
        lambda count: _openvino_core().set_property("CPU", {"INFERENCE_NUM_THREADS": count}),
    ),
    "tract": Driver("tract", _tract, lambda: __import__("tract").version()),
    "opencv": Driver(
        "cv2",
        _opencv,
        lambda: __import__("cv2").__version__,
        lambda count: __import__("cv2").setNumThreads(count),
    ),
}
