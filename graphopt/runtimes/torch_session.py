"""One exported program in torch. Only the worker process imports this."""

import copy
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export.pt2_archive._package import load_pt2

from graphopt.formats.meaning import Meaning
from graphopt.runtimes.session import LoadError, RunError

#: Sees each value of the main graph under its name, and returns the one to go on with.
Watcher = Callable[[str, Any], Any]
_aten = torch.ops.aten
_NUMPY_TYPES = ("bool", "complex64", "complex128", "float16", "float32", "float64")
_UPDATED = "the updated {}"


def phrase(error: BaseException) -> str:
    """The first line of the error that set the others off."""
    while error.__cause__ is not None:
        error = error.__cause__
    return (str(error).strip().partition("\n")[0] or type(error).__name__)[:300].rstrip(". ")


def load_program(path: Path, libraries: Sequence[Path]) -> Any:
    warnings.simplefilter("ignore")
    logging.getLogger("torch").setLevel(logging.CRITICAL)
    try:
        for library in libraries:
            torch.ops.load_library(str(library.resolve()))
        # torch.export.load hides this one's error, and tries an older format.
        return load_pt2(path).exported_programs["model"]
    except Exception as error:  # torch's errors share no base class
        raise LoadError(phrase(error)) from None


def to_numpy(value: Any) -> Any:
    """A copy. A type that numpy lacks comes as float32."""
    if not isinstance(value, torch.Tensor):
        return value if value is None else np.array(value)
    value = value.detach().to_dense().resolve_conj().resolve_neg()
    name = str(value.dtype).removeprefix("torch.")
    return (value if name in _NUMPY_TYPES or "int" in name else value.float()).numpy().copy()


class Session:
    def __init__(
        self, path: Path, meaning: Meaning, written: frozenset[str], libraries: Sequence[Path]
    ) -> None:
        """`written` names the parameters that the program may write to."""
        self.program, self.written = load_program(path, libraries), written
        self.weights = self.program.state_dict | self.program.constants
        passed = [s.arg for s in self.program.graph_signature.input_specs if s.kind.name == "USER_INPUT"]
        varying = (arg.name for arg in passed if type(arg).__name__ != "ConstantArgument")
        self._positions = {name: position for position, name in enumerate(varying)}
        for module in self.program.graph_module.modules():
            if isinstance(module, torch.fx.GraphModule) and _change_meaning(module.graph, meaning):
                module.recompile()

    def run(self, arrays: Sequence[Any], seed: int, watch: Watcher | None = None) -> dict[str, Any]:
        """The outputs, the gradients, and the new value of each input and weight that the run changed.

        Each run starts from the weights as they were saved.
        """
        try:
            with torch.no_grad():
                inputs, state = self._inputs(arrays)
                before = {name: to_numpy(tensor).tobytes() for name, tensor in state.items()}
                torch.manual_seed(seed)
                outputs = _Interpreter(self.program.graph_module, watch).run(*inputs)
                results = {name: to_numpy(value) for name, value in (*state.items(), *self._named(outputs))}
        except MemoryError:
            raise
        except Exception as error:
            raise RunError(phrase(error)) from None
        return {name: r for name, r in results.items() if name not in before or r.tobytes() != before[name]}

    def _inputs(self, arrays: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """The graph's inputs, and those among them that a run may change, by the names of their results."""
        specs = self.program.graph_signature.input_specs
        placeholders = [node for node in self.program.graph.nodes if node.op == "placeholder"]
        may_change = (s for s in specs if s.kind.name == "BUFFER" or s.arg.name in self.written)
        # One deep copy keeps the views of one storage together.
        own = copy.deepcopy({s.target: self.weights[s.target].detach() for s in may_change if s.target})
        inputs, state = [], {_UPDATED.format(target): tensor for target, tensor in own.items()}
        for spec, node in zip(specs, placeholders, strict=True):
            expected = node.meta["val"]
            if spec.target:
                inputs.append(own.get(spec.target, self.weights[spec.target]))
            elif isinstance(expected, torch.Tensor | torch.SymInt):
                position = self._positions[spec.arg.name]
                inputs.append(_like(expected, arrays[position]))
                state[_UPDATED.format(f"input {position}")] = inputs[-1]
            else:
                inputs.append(expected)
        return inputs, state

    def _named(self, outputs: Sequence[Any]) -> Iterator[tuple[str, Any]]:
        count = 0
        for spec, value in zip(self.program.graph_signature.output_specs, outputs, strict=True):
            target = (
                f"input {self._positions[spec.target]}" if "USER_INPUT" in spec.kind.name else spec.target
            )
            if spec.kind.name.endswith("MUTATION"):
                yield _UPDATED.format(target), value
            elif spec.kind.name.startswith("GRADIENT"):
                yield f"the gradient of {target}", value
            else:
                yield f"output {count}", value
                count += 1


def _like(expected: Any, array: Any) -> Any:
    """A new tensor with the type that the program takes, and with its axes in that order in memory."""
    if not isinstance(expected, torch.Tensor):
        return int(array)
    tensor = torch.from_numpy(np.array(array, np.float32 if array.dtype.isbuiltin == 2 else None))
    strides = [s.node.hint if isinstance(s, torch.SymInt) else s for s in expected.stride()]
    order = sorted(range(tensor.ndim), key=lambda axis: -(strides[axis] or 0)) if all(strides) else None
    laid_out = torch.empty_permuted(tensor.shape, order or [*range(tensor.ndim)], dtype=expected.dtype)
    return laid_out.copy_(tensor)


class _Interpreter(torch.fx.Interpreter):  # type: ignore[misc]
    def __init__(self, module: Any, watch: Watcher | None) -> None:
        super().__init__(module)
        self.watch, self.extra_traceback = watch, False

    def run_node(self, node: Any) -> Any:
        try:
            result = super().run_node(node)
        except Exception as error:
            raise RuntimeError(f"in {node.name!r}: {phrase(error)}") from None
        return self.watch(node.name, result) if self.watch and isinstance(result, torch.Tensor) else result


def _change_meaning(graph: Any, meaning: Meaning) -> bool:
    """The stated meanings, written apart from the rewrites that are to have them."""
    changed = False
    for node in graph.nodes:
        if meaning.sanitize_relu and node.target in (_aten.relu.default, _aten.relu_.default):
            node.target, changed = _guarded if node.target is _aten.relu.default else _guarded_in_place, True
        elif meaning.propagate_nan and node.target is _aten.eq.Tensor and _is_tie_mask(node):
            node.target, changed = _ties, True
    return changed


def _guarded(x: Any) -> Any:
    return torch.nan_to_num(torch.relu(x))


def _guarded_in_place(x: Any) -> Any:
    return x.copy_(_guarded(x))


def _ties(a: Any, b: Any) -> Any:
    return torch.where(a.isnan(), b.isnan(), a == b)


def _is_tie_mask(node: Any) -> bool:
    """Whether it compares x with amax(x) or amin(x), and something is divided by its count."""

    def name(other: Any) -> str:
        return str(getattr(other.target, "overloadpacket", "")).removeprefix("aten.")

    def source(other: Any) -> Any:
        kept = ("alias", "clone", "detach", "expand", "reshape", "unsqueeze", "view", "_unsafe_view")
        return source(other.args[0]) if name(other) in kept else other

    def readers(other: Any, wanted: str) -> list[Any]:
        casts = [r for user in other.users if name(user) in ("to", "_to_copy") for r in user.users]
        return [user for user in (*other.users, *casts) if name(user) == wanted]

    sides = [source(side) for side in node.args if isinstance(side, torch.fx.Node)]
    extreme = any(name(a) in ("amax", "amin") and source(a.args[0]) in sides for a in sides)
    return extreme and any(readers(count, "div") for count in readers(node, "sum"))
