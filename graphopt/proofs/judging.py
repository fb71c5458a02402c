"""Compare the two sides of a rule as its tags say, and word a counterexample."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from graphopt.graph.dtypes import NATIVE, Array, DType
from graphopt.graph.ir import Model, Value
from graphopt.graph.records import BROADCASTING, UNARY
from graphopt.graph.signatures import versions
from graphopt.parity.difference import ELEMENTWISE
from graphopt.parity.releases import installed
from graphopt.proofs import samples
from graphopt.proofs.counterexample import Counterexample
from graphopt.runtimes.program import compile_model
from graphopt.runtimes.session import LoadError, RunError, Session

_SMALLEST_HALF = 2.0**-14
_UNREGISTERED = re.compile("is not a registered|No Op registered|Could not find an implementation")


def foreign_refusal(error: RunError, model: Model) -> str | None:
    """Why the model is untested, if onnxruntime refuses it and it has operators without a signature."""
    names = sorted({node.qualified for node in model.graph.walk() if not versions(node.qualified)})
    if not names or not isinstance(error, LoadError):
        return None
    hint = "; name its library with --custom-ops" if _UNREGISTERED.search(str(error)) else ""
    return f"{installed()} cannot load {', '.join(names)} ({error}){hint}"


class Pair:
    """A left side and what the rule made of it. Raises `RunError` if the left side cannot be loaded."""

    def __init__(
        self,
        left: Model,
        reference: Model,
        right: Model,
        tags: frozenset[str],
        custom_ops: tuple[Path, ...] = (),
    ) -> None:
        self.left, self.right, self.tags, self.custom_ops = left, right, tags, custom_ops
        nodes = [*left.graph.nodes]
        types = {v.dtype for node in nodes for v in (*node.inputs, *node.outputs) if v}
        #: As in the check of a model, this is relative to an element's size plus the largest element's.
        self.tolerance = max(ELEMENTWISE.get(dtype, 0.0) for dtype in types)
        self.elementwise = all(node.qualified in UNARY | BROADCASTING | {"Clip"} for node in nodes)
        self.program = compile_model(reference)
        self.want = Session(self.program, custom_ops=custom_ops)
        self.got: Session | None = None
        #: How many input sets the left side ran on.
        self.compared = 0
        #: How the installed release may have caused a difference, and why it could not run the right side.
        self.suspected_fault: str | None = None
        self.obstacle: str | None = None

    def counterexample(self, feeds: Iterable[tuple[dict[str, Array], str]]) -> Counterexample | None:
        for feed, closeness in feeds:
            try:
                want = [*self.want.run(feed).values()]
            except RunError:
                continue
            self.compared += 1
            release, nodes = installed(), [*self.left.graph.walk(), *self.right.graph.walk()]
            try:
                self.got = self.got or Session(compile_model(self.right), custom_ops=self.custom_ops)
                got = [*self.got.run(feed).values()]
            except RunError as error:
                phrase = release.explain_error(str(error), [*self.right.graph.walk()], self.right.opset, feed)
                if phrase := phrase or (
                    _UNREGISTERED.search(str(error)) and foreign_refusal(error, self.right)
                ):
                    self.obstacle, self.compared = phrase, 0
                    return None
                if all(array.size for array in feed.values()) or "Attention" not in str(error):
                    return self._found(f"the right side fails: {error}", feed)
                continue  # onnxruntime's Attention takes no empty input
            if found := self._difference(feed, want, got, closeness):
                if (phrase := release.explain_difference(nodes, feed)) is None:
                    return self._found(found, feed)
                self.suspected_fault = phrase
        return None

    def feeds(self, rng: np.random.Generator, empty: bool) -> Iterator[tuple[dict[str, Array], str]]:
        """Input sets, each with how closely the results must agree: bits, values, finiteness or halves."""
        ports = self.left.graph.input_ports
        if not self.tags:
            kinds = [(samples.ordinary, "bits"), *[(samples.edges, "bits")] * 3]
        elif "unsafe" in self.tags:
            kinds = [(samples.positive, "values")]
        else:
            kinds = [(samples.ordinary, "values")]
            kinds += [] if "changes-nan" in self.tags else [(samples.non_finite, "finiteness")]
        dynamic = any(isinstance(d, str) for port in ports for d in port.shape or ())
        for turn in range(4 if empty else 3):
            names = sorted({d for port in ports for d in port.shape or () if isinstance(d, str)})
            sizes = {name: (3 + k, 1, 2, 0 if k == 0 else 2)[turn] for k, name in enumerate(names)}
            for sample, closeness in kinds[: 1 if dynamic and turn == 3 else None]:
                shapes = [
                    tuple(sizes[d] if isinstance(d, str) else d or 0 for d in port.shape or ())
                    for port in ports
                ]
                yield {p.name: sample(p.dtype, s, rng) for p, s in zip(ports, shapes, strict=True)}, closeness
        if self.is_exhaustive() and not self.tags - {"rounding"} and (self.elementwise or not self.tags):
            shape: Any = ports[0].shape
            yield {ports[0].name: samples.every_float16().reshape(shape)}, "halves" if self.tags else "bits"

    def is_exhaustive(self) -> bool:
        """Whether the one input has room for every float16."""
        ports = self.left.graph.input_ports
        sizes = [d if isinstance(d, int) else 0 for port in ports for d in port.shape or ()]
        return [port.dtype for port in ports] == [DType.FLOAT16] and bool(np.prod(sizes) == 2**16)

    def _difference(self, feed: dict[str, Array], want: Any, got: Any, closeness: str) -> str | None:
        if isinstance(want, list):
            if len(want) != len(got):
                return f"the left side gives {len(want)} tensors and the right side {len(got)}"
            found = (self._difference(feed, a, b, closeness) for a, b in zip(want, got, strict=True))
            return next(filter(None, found), None)
        if (want.dtype, want.shape) != (got.dtype, got.shape):
            sizes = ", ".join(f"{name} has shape {list(array.shape)}" for name, array in feed.items())
            return f"where {sizes}: left {want.dtype}{list(want.shape)}, right {got.dtype}{list(got.shape)}"
        with np.errstate(all="ignore"):
            wrong = self._wrong(feed, want, got, closeness)
        if not wrong.any():
            return None
        at = tuple(int(k) for k in np.argwhere(wrong)[0])
        shown = [
            f"{name} = {np.broadcast_to(array, want.shape)[at]}"
            if self.elementwise
            else f"{name} = {' '.join(np.array2string(array, separator=', ', threshold=48).split())}"
            for name, array in feed.items()
            if not self.elementwise or np.broadcast_shapes(array.shape, want.shape) == want.shape
        ]
        place = "" if self.elementwise else f" at {list(at)}"
        return f"{', '.join(shown)} gives {want[at]!s} on the left and {got[at]!s} on the right{place}"

    def _wrong(self, feed: dict[str, Array], want: Array, got: Array, closeness: str) -> Array:
        if want.dtype.kind != "f":
            return np.asarray((want != got) & (closeness != "halves"))
        a, b = want.astype(np.float64), got.astype(np.float64)
        both_nan = np.isnan(a) & np.isnan(b)
        if closeness == "bits":
            return np.asarray(((a != b) | (np.signbit(a) != np.signbit(b))) & ~both_nan)
        moved = np.isfinite(a) != np.isfinite(b)
        if closeness == "finiteness":
            return np.asarray(moved)
        if closeness == "values":
            scale = np.abs(a) + max(np.abs(a[np.isfinite(a)]).max(initial=0), 1)
            return np.asarray(moved | (np.isfinite(a) & (np.abs(a - b) > self.tolerance * scale)))
        # Where steps cancel, their error is in proportion to the input and not to the result.
        (x,) = (np.abs(array.astype(np.float64)) for array in feed.values())
        far = np.abs(a - b) > self.tolerance * (np.abs(a) + np.minimum(x, 8)) + 2.0**-10
        return np.asarray((moved | (np.isfinite(a) & far)) & ~(np.isfinite(x) & self._out_of_range(feed)))

    def _out_of_range(self, feed: dict[str, Array]) -> Array:
        """Where some step of the left side overflows or underflows."""
        left = self.left.clone()
        names = []
        for k, node in enumerate(left.graph.nodes):
            node.output.name = node.output.name or f"step {k}"
            names += [node.output.name] if node.output.dtype is DType.FLOAT16 else []
        found = np.zeros((), bool)
        for array in Session(compile_model(left, names)).run(feed).values():
            size = np.abs(array.astype(np.float64))
            found = found | (size >= 65504) | ((size < _SMALLEST_HALF) & (size > 0))
        return found

    def _found(self, finding: str, feed: dict[str, Array]) -> Counterexample:
        plain = {name: a if DType.of(a) in NATIVE else a.astype(np.float32) for name, a in feed.items()}
        right = compile_model(self.right).message
        return Counterexample(f"{self._heading()}\n  {finding}", self.program.message, right, plain)

    def _heading(self) -> str:
        ports = ", ".join(
            f"{p.name}: {p.dtype}[{', '.join(map(str, p.shape or ()))}]" for p in self.left.graph.input_ports
        )
        return f"counterexample: {_text(self.left.graph.outputs[0])[:400]} with {ports}"


def _text(value: Value | None, depth: int = 0) -> str:
    if value is None or depth > 6:
        return "None" if value is None else "..."
    if value.const is not None:
        return str(value.const.array().tolist()) if value.const.size <= 8 else repr(value.const)
    if (node := value.producer) is None:
        return value.name
    attrs = [
        f"{k}={DType.from_code(a) if k == 'to' else list(a) if isinstance(a, tuple) else a}"
        for k, a in node.attrs.items()
    ]
    return f"{node.qualified}({', '.join([*(_text(v, depth + 1) for v in node.inputs), *attrs])})"
