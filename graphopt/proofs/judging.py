"""Compare the two sides of a rule as its tags say, and word a counterexample."""

import re
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

import numpy as np

from graphopt.graph.dtypes import FLOATS, INTEGERS, NATIVE, Array, DType
from graphopt.graph.ir import Model, Node, Port, Value
from graphopt.graph.records import BROADCASTING, UNARY
from graphopt.graph.signatures import versions
from graphopt.parity.releases import installed
from graphopt.proofs.counterexample import Counterexample
from graphopt.proofs.rounding import Rounding, apart, flattened, narrowest_float
from graphopt.proofs.stepping import Feed, Stepper
from graphopt.proofs.validity import LAYERS, LENIENT, has_misfits, is_fatal, may_make_empty, may_trap
from graphopt.rewrites.language.syntax import OPT_IN
from graphopt.runtimes.program import compile_model
from graphopt.runtimes.session import LoadError, RunError, Session

_ELEMENTWISE = UNARY | BROADCASTING | {"Clip"}
#: A counterexample names an older opset, since that may be its whole point.
_MODERN_OPSET = 23
_UNREGISTERED = re.compile("is not a registered|No Op registered|Could not find an implementation")


def foreign_refusal(error: RunError, model: Model) -> str | None:
    """Why the model is untested, if onnxruntime refuses it and it has operators without a signature."""
    names = sorted({node.qualified for node in model.graph.walk() if not versions(node.qualified)})
    if not names or not isinstance(error, LoadError):
        return None
    hint = "; name its library with --custom-ops" if _UNREGISTERED.search(str(error)) else ""
    return f"{installed()} cannot load {', '.join(names)} ({error}){hint}"


class Pair:
    """An inferred left side and what the rule made of it. Raises `RunError` if the left side cannot load."""

    def __init__(
        self,
        left: Model,
        reference: Model,
        right: Model,
        tags: frozenset[str],
        custom_ops: tuple[Path, ...] = (),
        mends: bool = False,
    ) -> None:
        #: Whether the right side may give anything where the left one is not finite.
        self.mends = mends
        self.left, self.reference, self.right = left, reference, right
        self.tags, self.custom_ops = tags, custom_ops
        self.elementwise = all(node.qualified in _ELEMENTWISE for node in left.graph.nodes)
        self.narrowest = narrowest_float(left)
        nodes = [*reference.graph.nodes, *right.graph.nodes]
        self._has_layer = any(node.qualified in LAYERS for node in nodes)
        self._is_risky = any(map(may_trap, nodes)) or (self._has_layer and any(map(may_make_empty, nodes)))
        self.program = compile_model(reference)
        self.want = Session(self.program, custom_ops=custom_ops)
        self.got: Session | None = None
        #: How many input sets the left side ran on.
        self.compared = 0
        #: How the installed release may have caused a difference, and why it could not run the right side.
        self.suspected_fault: str | None = None
        self.obstacle: str | None = None

    def counterexample(self, feeds: Iterable[Feed]) -> Counterexample | None:
        """From the first input set on which the sides differ by more than the tags allow."""
        with np.errstate(all="ignore"):
            for feed in feeds:
                if (found := self._judge(feed)) and not self._is_undefined(feed):
                    return self._found(found, feed)
                if self.obstacle:
                    break
        return None

    @cached_property
    def _steppers(self) -> tuple[Stepper, Stepper]:
        return Stepper(self.reference, self.custom_ops), Stepper(self.right, self.custom_ops)

    @cached_property
    def _rounding(self) -> Rounding:
        return Rounding(*self._steppers, self.narrowest)

    def _is_fatal(self, feed: Feed) -> bool:
        is_risky = self._is_risky or (self._has_layer and not all(array.size for array in feed.values()))
        return is_risky and any(side.meets(feed, is_fatal) for side in self._steppers)

    def _is_undefined(self, feed: Feed) -> bool:
        is_lenient = any(node.op in LENIENT for node in self.reference.graph.nodes)
        return is_lenient and self._steppers[0].meets(feed, has_misfits)

    def _judge(self, feed: Feed) -> str | None:
        if not _is_promised(self.tags, feed) or self._is_fatal(feed):
            return None
        try:
            want = flattened([*self.want.run(feed).values()])
        except RunError:
            return None
        self.compared += 1
        try:
            self.got = self.got or Session(compile_model(self.right), custom_ops=self.custom_ops)
            got = flattened([*self.got.run(feed).values()])
        except RunError as error:
            return self._failure(error, feed)
        if found := self._difference(feed, want, got):
            nodes = [*self.left.graph.walk(), *self.right.graph.walk()]
            if any(_may_saturate(node, feed) for node in nodes):
                return None
            if (phrase := installed().explain_difference(nodes, feed)) is None:
                return found
            self.suspected_fault = phrase
        return None

    def _failure(self, error: RunError, feed: Feed) -> str | None:
        """The right side's error as a finding, unless onnxruntime is to blame."""
        phrase = installed().explain_error(str(error), [*self.right.graph.walk()], self.right.opset, feed)
        if not phrase and _UNREGISTERED.search(str(error)):
            phrase = foreign_refusal(error, self.right)
        if phrase:
            self.obstacle, self.compared = phrase, 0
            return None
        attends = any(node.op == "Attention" for node in self.right.graph.nodes)
        if attends and not all(array.size for array in feed.values()):
            return None  # onnxruntime's Attention takes no empty input
        return f"the right side fails: {error}"

    def _difference(self, feed: Feed, want: list[Array], got: list[Array]) -> str | None:
        if len(want) != len(got):
            return f"the left side gives {len(want)} tensors and the right side {len(got)}"
        pairs = [*zip(want, got, strict=True)]
        for a, b in pairs:
            if (a.dtype, a.shape) != (b.dtype, b.shape):
                sizes = ", ".join(f"{name} has shape {list(array.shape)}" for name, array in feed.items())
                found = f"left {a.dtype}{list(a.shape)}, right {b.dtype}{list(b.shape)}"
                return f"where {sizes}: {found}" if sizes else found
        if self.mends:
            got = [np.where(np.isfinite(a), b, a) for a, b in pairs]
            pairs = [*zip(want, got, strict=True)]
        if all(a.tobytes() == b.tobytes() for a, b in pairs):
            return None
        if not self.tags:
            wrong = [_other_bits(a, b) for a, b in pairs]
        elif any(apart(a, b, self.narrowest).any() for a, b in pairs):
            wrong = self._rounding.unexplained(feed, want, got)
        else:
            return None
        for (a, b), mask in zip(pairs, wrong, strict=True):
            if mask.any():
                return self._element(feed, a, b, tuple(int(k) for k in np.argwhere(mask)[0]))
        return None

    def _element(self, feed: Feed, want: Array, got: Array, at: tuple[int, ...]) -> str:
        shown = [
            f"{name} = {np.broadcast_to(array, want.shape)[at]!s}"
            if self.elementwise
            else f"{name} = {' '.join(np.array2string(array, separator=', ', threshold=48).split())}"
            for name, array in feed.items()
            if not self.elementwise or _spreads_to(array.shape, want.shape)
        ]
        place = "" if self.elementwise else f" at {list(at)}"
        inputs = ", ".join(shown) or "it"
        return f"{inputs} gives {want[at]!s} on the left and {got[at]!s} on the right{place}"

    def _found(self, finding: str, feed: Feed) -> Counterexample:
        plain = {name: a if DType.of(a) in NATIVE else a.astype(np.float32) for name, a in feed.items()}
        right = compile_model(self.right).message
        return Counterexample(f"{self._heading()}\n  {finding}", self.program.message, right, plain)

    def _heading(self) -> str:
        ports = ", ".join(map(_port_text, self.left.graph.input_ports))
        opset = "" if self.left.opset >= _MODERN_OPSET else f" in opset {self.left.opset}"
        inputs = ports and f" with {ports}"
        return f"counterexample: {_text(self.left.graph.outputs[0])[:400]}{inputs}{opset}"


def _is_promised(tags: frozenset[str], feed: Feed) -> bool:
    """Whether the tags promise anything for these inputs."""
    if not tags & OPT_IN:
        return True
    numbers = [array.astype(np.float64) for array in feed.values() if DType.of(array) in FLOATS | INTEGERS]
    return all(np.isfinite(a).all() and ("unsafe" not in tags or (a > 0).all()) for a in numbers)


def _other_bits(want: Array, got: Array) -> Array:
    if want.dtype.kind != "f":
        return np.asarray(want != got)
    differs = (want != got) | (np.signbit(want) != np.signbit(got))
    return np.asarray(differs & ~(np.isnan(want) & np.isnan(got)))


def _spreads_to(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    return len(shape) <= len(target) and all(
        a in (1, b) for a, b in zip(shape[::-1], target[::-1], strict=False)
    )


def _port_text(port: Port) -> str:
    sizes = " of unknown rank" if port.shape is None else f"[{', '.join(map(str, port.shape))}]"
    return f"{port.name}: {port.dtype}{sizes}"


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


def _may_saturate(node: Node, feed: Feed) -> bool:
    """Without VNNI, x86 adds each two neighbouring products of uint8 and int8 in 16 bits, and saturates."""
    if node.qualified != "MatMulInteger":
        return False
    a, b = (v.const.array() if v.const else feed.get(v.name) for v in filter(None, node.inputs[:2]))
    if a is None or b is None or a.dtype != np.uint8 or b.dtype != np.int8:
        return False
    a, b = a.astype(np.int64), (b if b.ndim > 1 else b[:, None]).astype(np.int64)
    pairs = (a[..., k : k + 2] @ b[..., k : k + 2, :] for k in range(0, a.shape[-1], 2))
    return any((abs(sums) >= 2**15).any() for sums in pairs)
