"""onnxruntime sessions in this process."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from graphopt.errors import CannotVerifyError, UsageError
from graphopt.runtimes.settings import Feed, RunSettings

CPU = "CPUExecutionProvider"
_TOO_NEW = re.compile(r"Unsupported model IR version|official support for domain|under development")
# A status code, the file's path, or a place in onnxruntime's source with the C++ signature that follows it.
_CLUTTER = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:|"
    r"\S+\.(?:cc|h|cpp):\d+ (?:[^()]*\(.*?\)(?: const)?(?: \[with .*?\])? )?"
)


class RunError(CannotVerifyError):
    """A runtime could not run a model. The message is a phrase, fit to follow a colon."""

    @property
    def operator(self) -> str | None:
        """The operator of the node that failed. The message first names each If or Loop around that node."""
        nodes = re.findall(r"(?:^|': )in the (\w+) node", str(self))
        return nodes[-1] if nodes else None


class LoadError(RunError):
    """A runtime could not load a model, so no other inputs will help."""

    @property
    def too_new(self) -> bool:
        return bool(_TOO_NEW.search(str(self)))

    @property
    def lacks_kernel(self) -> bool:
        return "Could not find an implementation" in str(self)


@dataclass(frozen=True, slots=True, eq=False)
class Program:
    """A model in the form that onnxruntime loads. `compile_model` makes one."""

    message: bytes
    #: What the locations of the weights are relative to.
    folder: str
    #: For each result, the name that the caller knows it by and its name in the message.
    outputs: dict[str, str]


class Session:
    """`Session(compile_model(model)).run(feed)` gives the results by name.

    By default nothing is optimized.
    """

    def __init__(
        self,
        program: Program,
        provider: str | None = None,
        custom_ops: tuple[Path, ...] = (),
        threads: int = 1,
        optimize: bool = False,
    ) -> None:
        import onnxruntime as ort

        options = ort.SessionOptions()
        # A few runs never repay a packed copy of each weight, a memory plan, or threads that spin.
        if not optimize:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.add_session_config_entry("session.disable_prepacking", "1")
        options.enable_mem_pattern = False
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        # The planner shares buffers between values whose declared shapes agree, and those may be stale.
        options.enable_mem_reuse = False
        if program.folder:
            key = "session.model_external_initializers_file_folder_path"
            options.add_session_config_entry(key, program.folder)
        self._session = _open(program.message, options, provider, custom_ops, threads)
        self._outputs = program.outputs

    def run(self, feed: Feed, names: Iterable[str] | None = None) -> dict[str, Any]:
        """All the program's results, or those named."""
        outputs = self._outputs if names is None else {name: self._outputs[name] for name in names}
        return dict(zip(outputs, run_session(self._session, [*outputs.values()], feed), strict=True))


def default_session(
    model: str | bytes,
    settings: RunSettings,
    threads: int,
    optimize: bool,
    config: Mapping[str, str],
    profile: str = "",
) -> Any:
    """An `InferenceSession` as a user opens it. With `profile`, it profiles into a file that starts so."""
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = bool(profile), profile
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    for entry in config.items():
        options.add_session_config_entry(*entry)
    return _open(model, options, settings.provider, settings.custom_ops, threads)


def run_session(session: Any, outputs: list[str], feed: Feed) -> list[Any]:
    try:
        return [*session.run(outputs, {name: _plain(value) for name, value in feed.items()})]
    except Exception as error:
        raise RunError(_phrase(error)) from None


def _open(
    model: str | bytes, options: Any, provider: str | None, custom_ops: tuple[Path, ...], threads: int
) -> Any:
    import onnxruntime as ort

    ort.set_default_logger_severity(4)
    options.log_severity_level = 4
    options.intra_op_num_threads = threads
    for library in custom_ops:
        try:
            options.register_custom_ops_library(str(Path(library).resolve()))
        except Exception as error:  # onnxruntime's errors share no base class
            raise UsageError(f"cannot load the custom-op library {library}: {_phrase(error)}") from None
    chosen = _provider(provider or CPU, ort.get_available_providers())
    try:
        session = ort.InferenceSession(
            model, options, providers=[*{chosen: 0, CPU: 0}], enable_fallback=False
        )
    except Exception as error:
        refusal = LoadError(_phrase(error))
        if refusal.too_new or refusal.lacks_kernel:
            refusal = LoadError(f"{refusal} (this is onnxruntime {ort.__version__})")
        raise refusal from None
    if chosen not in session.get_providers():
        raise UsageError(f"onnxruntime could not start {chosen}; check its drivers and libraries")
    return session


def _provider(name: str, available: list[str]) -> str:
    for known in available:
        if name.lower() in (known.lower(), known.lower().removesuffix("executionprovider")):
            return known
    raise UsageError(f"this onnxruntime has no provider {name!r}; it has {', '.join(available)}")


def _plain(value: Any) -> Any:
    """The types of ml_dtypes travel as float32."""
    if not isinstance(value, np.ndarray | np.generic):
        return value
    return np.asarray(value, np.float32 if value.dtype.isbuiltin == 2 else None)


def _phrase(error: Exception) -> str:
    text = _CLUTTER.sub("", " ".join(str(error).split())) or type(error).__name__
    text = text.replace("Non-zero status code returned while running", "in the")
    return text.replace(" Status Message:", ":")[:400].rstrip(". ")
