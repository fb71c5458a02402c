"""One exported program in torch. Only the worker process imports this."""

import copy
import logging
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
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
#: The worker holds the two programs that are compared, each under the arguments of its `Session`.
_loaded: dict[tuple[Any, ...], "Session"] = {}


def session_for(arguments: tuple[Any, ...]) -> "Session":
    if arguments not in _loaded:
        if len(_loaded) == 2:
            del _loaded[[*_loaded][-1]]
        _loaded[arguments] = Session(*arguments)
    return _loaded[arguments]


def phrase(error: BaseException) -> str:
    """Return the first line of an error's root cause."""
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
        self, path: Path, meaning: Meaning, written: frozenset[str], libraries: Sequence[Path], seed: int
    ) -> None:
        """`TorchExecutor` explains the arguments, and the public methods."""
        self.program, self.written, self.seed = load_program(path, libraries), written, seed
        self.weights = self.program.state_dict | self.program.constants
        passed = [s.arg for s in self.program.graph_signature.input_specs if s.kind.name == "USER_INPUT"]
        varying = (arg.name for arg in passed if type(arg).__name__ != "ConstantArgument")
        self._positions = {name: position for position, name in enumerate(varying)}
        for module in self.program.graph_module.modules():
            if isinstance(module, torch.fx.GraphModule) and _change_meaning(module.graph, meaning):
                module.recompile()

    def run(self, arrays: Sequence[Any], noise: int | None) -> dict[str, Any]:
        given = {spec.arg.name for spec in self.program.graph_signature.input_specs}
        rng = np.random.default_rng(noise)

        def perturb(name: str, value: Any) -> Any:
            # An in-place result must stay what it is.
            return value if name in given or value._version else _perturbed(value, rng)

        return self._run(arrays, None if noise is None else perturb)

    def run_in_float64(self, arrays: Sequence[Any]) -> dict[str, Any]:
        """A logarithm or exponential that is infinite even so gives NaN, since what follows is unknown."""
        nodes = self.program.graph.nodes
        steep = {node.name for node in nodes if node.target in (_aten.exp.default, _aten.log.default)}

        def widen(name: str, value: Any) -> Any:
            wide = value.double() if value.is_floating_point() else value
            return wide + (wide - wide) if name in steep else wide

        return self._run(arrays, widen, keeps_types=False)

    def observe(self, arrays: Sequence[Any], names: Collection[str], reduce: Callable[[Any], Any]) -> Any:
        observed = {}

        def watch(name: str, value: Any) -> Any:
            if name in names and not value.is_complex():
                observed[name] = reduce(to_numpy(value))
            return value

        return self._run(arrays, watch), observed

    def keep(self, runs: Sequence[Sequence[Any]], keys: Mapping[str, str]) -> list[dict[str, Any]]:
        """For each run, the values of these names under their keys."""
        kept: list[dict[str, Any]] = []

        def watch(name: str, value: Any) -> Any:
            if name in keys:
                kept[-1][keys[name]] = to_numpy(value)
            return value

        for arrays in runs:
            kept.append({})
            self._run(arrays, watch, numbers=True)
        return kept

    def part(self, given: Mapping[str, str], wanted: Mapping[str, str], noisy: bool) -> Callable[..., Any]:
        """A function from the values in `given` to those in `wanted`, both under their keys."""
        nodes = {node.name: node for node in self.program.graph.nodes}
        specs = self.program.graph_signature.input_specs
        targets = {spec.arg.name: spec.target for spec in specs if spec.target}
        if not nodes.keys() >= {*given, *wanted}:
            raise LoadError("torch knows its values by other names")
        needed, pending = set(), [nodes[name] for name in wanted]
        for node in pending:
            if node not in needed:
                needed.add(node)
                pending += [] if node.name in given else node.all_input_nodes
        order = [node for node in nodes.values() if node in needed]
        interpreter, rng = _Interpreter(self.program.graph_module, None), np.random.default_rng(0)

        def value_of(node: Any, values: Mapping[str, Any]) -> Any:
            if node.name in given:
                return _like(node.meta["val"], values[given[node.name]])
            if node.op != "placeholder":
                return interpreter.run_node(node)
            weight = self.weights[targets[node.name]] if node.name in targets else node.meta["val"]
            return weight.clone() if node.name in self.written else weight

        def run(values: Mapping[str, Any]) -> dict[str, Any]:
            try:
                with torch.no_grad():
                    torch.manual_seed(self.seed)
                    for node in order:
                        value = value_of(node, values)
                        moves = noisy and node.op != "placeholder" and isinstance(value, torch.Tensor)
                        interpreter.env[node] = _perturbed(value, rng) if moves else value
                    return {k: to_numpy(interpreter.env[nodes[name]]) for name, k in wanted.items()}
            except MemoryError:
                raise
            except Exception as error:
                raise RunError(phrase(error)) from None

        return run

    def export(self, path: Path) -> None:
        _loaded.clear()  # the exporter changes the program
        try:
            converted = torch.onnx.export(self.program, (), optimize=False, verbose=False, dynamo=True)
            converted.save(path, external_data=True)
        except Exception as error:  # torch's errors share no base class
            raise RunError(phrase(error)) from None

    def _run(
        self, arrays: Sequence[Any], watch: Watcher | None, numbers: bool = False, keeps_types: bool = True
    ) -> dict[str, Any]:
        """The outputs, the gradients, and the new value of each input and weight that the run changed.

        Each run starts from the weights as they were saved. With `numbers`, sizes are watched too.
        """
        try:
            with torch.no_grad():
                inputs, state = self._inputs(arrays)
                before = {name: to_numpy(tensor).tobytes() for name, tensor in state.items()}
                torch.manual_seed(self.seed)
                outputs = _Interpreter(self.program.graph_module, watch, numbers, keeps_types).run(*inputs)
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


def _perturbed(value: Any, rng: np.random.Generator) -> Any:
    # A view must stay what it is, and a whole number is no result of rounding.
    if not value.is_floating_point() or value._is_view():
        return value
    steps = torch.from_numpy(np.asarray(rng.integers(-2, 3, value.shape), np.float64))
    moved = (value.double() * (1 + steps * torch.finfo(value.dtype).eps)).to(value.dtype)
    return torch.empty_like(value).copy_(torch.where(value == value.round(), value, moved))


def _like(expected: Any, array: Any) -> Any:
    """A new tensor with the type that the program takes, and with its axes in that order in memory."""
    if not isinstance(expected, torch.Tensor):
        return array.item()
    tensor = torch.from_numpy(np.array(array, np.float32 if array.dtype.isbuiltin == 2 else None))
    strides = [s.node.hint if isinstance(s, torch.SymInt) else s for s in expected.stride()]
    order = sorted(range(tensor.ndim), key=lambda axis: -(strides[axis] or 0)) if all(strides) else None
    laid_out = torch.empty_permuted(tensor.shape, order or [*range(tensor.ndim)], dtype=expected.dtype)
    return laid_out.copy_(tensor)


class _Interpreter(torch.fx.Interpreter):  # type: ignore[misc]
    def __init__(
        self, module: Any, watch: Watcher | None, numbers: bool = False, keeps_types: bool = True
    ) -> None:
        super().__init__(module)
        self.keeps_types = keeps_types
        self.watch, self.extra_traceback = watch, False
        self.watched = (torch.Tensor, int, float) if numbers else torch.Tensor

    def run_node(self, node: Any) -> Any:
        if not self.keeps_types and node.target is _aten._assert_tensor_metadata.default:
            return None
        try:
            result = super().run_node(node)
        except Exception as error:
            raise RuntimeError(f"in {node.name!r}: {phrase(error)}") from None
        return self.watch(node.name, result) if self.watch and isinstance(result, self.watched) else result


def _change_meaning(graph: Any, meaning: Meaning) -> bool:
    """Apply the stated meanings. This shares no code with the rewrites, so that it can check them."""
    changed = False
    for node in graph.nodes:
        if meaning.sanitize_relu and node.target in (_aten.relu.default, _aten.relu_.default):
            node.target, changed = _guarded if node.target is _aten.relu.default else _guarded_in_place, True
        elif node.target is _aten.eq.Tensor and _is_tie_mask(node, meaning):
            node.target, changed = _ties, True
    return changed


def _guarded(x: Any) -> Any:
    return torch.nan_to_num(torch.relu(x))


def _guarded_in_place(x: Any) -> Any:
    return x.copy_(_guarded(x))


def _ties(a: Any, b: Any) -> Any:
    return torch.where(a.isnan(), b.isnan(), a == b)


def _is_tie_mask(node: Any, meaning: Meaning) -> bool:
    """Whether it compares x with amax(x), amin(x) or one number, and something is divided by its count."""

    def name(other: Any) -> str:
        return str(getattr(other.target, "overloadpacket", "")).removeprefix("aten.")

    views = {"alias", "clone", "detach", "expand", "reshape", "unsqueeze", "view", "_unsafe_view"}
    casts = {"to", "_to_copy"}
    if meaning.propagate_nan_ties:
        casts |= {"type_as"}
        views |= {"flatten", "squeeze", "unflatten", *casts}

    def source(other: Any) -> Any:
        return source(other.args[0]) if name(other) in views else other

    def copies(other: Any) -> list[Any]:
        """The value and its casts."""
        cast = (user for user in other.users if name(user) in casts and user.args[0] is other)
        return [other, *(copy for user in cast for copy in copies(user))]

    def readers(other: Any, wanted: str) -> list[Any]:
        return [user for copy in copies(other) for user in copy.users if name(user) == wanted]

    sides = [source(side) for side in node.args if isinstance(side, torch.fx.Node)]
    extreme = any(name(a) in ("amax", "amin") and source(a.args[0]) in sides for a in sides)
    divisions = [division for count in readers(node, "sum") for division in readers(count, "div")]
    if not meaning.propagate_nan_ties:
        return meaning.propagate_nan and extreme and bool(divisions)
    tensors = [side.meta["val"] for side in sides if side.op != "get_attr" and "val" in side.meta]
    single = len(tensors) == 2 and any(all(str(size) == "1" for size in x.shape) for x in tensors)
    counts = [count for total in readers(node, "sum") for count in copies(total)]
    return (extreme or single) and any(division.args[1] in counts for division in divisions)
