"""What older releases of onnxruntime lack or get wrong, so that a model or a rule is not blamed for it."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphopt.formats.onnx.functions import inline_functions
from graphopt.graph.dtypes import INTEGERS, DType
from graphopt.graph.inference import infer
from graphopt.graph.ir import Model, Node, Value
from graphopt.graph.records import INT64_ORDERING, REDUCTIONS
from graphopt.parity.verdict import Feed, Verdict
from graphopt.runtimes.runtime import Runtime
from graphopt.runtimes.support import ONNXRUNTIME
from graphopt.runtimes.worker import Worker

#: The release on whose kernels rewrites may count.
CURRENT = ONNXRUNTIME.release
_CONVOLUTIONS = ("Conv", "ConvTranspose")
_NO_KERNEL = re.compile(r"Could not find an implementation for (\w+)\(")
_NO_OPERATOR = re.compile(r"com\.microsoft:(\w+)\(-?\d+\) is not a registered")


@dataclass(frozen=True, slots=True)
class Fault:
    #: The first release without it.
    mended_in: tuple[int, int]
    #: A phrase that follows the release's name.
    what: str
    ops: Collection[str]
    #: Whether it may show at an inferred node, when the model gets these inputs.
    affects: Callable[[Node, Feed], bool]
    #: Part of onnxruntime's message, if it can show as an error.
    error: str = ""
    #: Whether it concerns only operands that later releases refuse.
    invalid: bool = False


def _is_empty(feed: Feed) -> bool:
    return any(getattr(value, "size", 1) == 0 for value in feed.values())


def _known(value: Value | None) -> Any:
    return value.const.array() if value and value.const else None


def _has(*attributes: str) -> Callable[[Node, Feed], bool]:
    return lambda node, feed: all(node.attrs.get(name) for name in attributes)


def _groups_heads(node: Node, feed: Feed) -> bool:
    if "q_num_heads" in node.attrs:
        return bool(node.attrs["q_num_heads"] != node.attrs.get("kv_num_heads"))
    q, k = (value.shape[1:2] if value and value.shape else None for value in map(node.input, (0, 1)))
    return q is None or q != k


def _masks(node: Node, feed: Feed) -> bool:
    """The seventh operand gives the number of keys that are no padding."""
    return bool(node.input(3) or node.input(6))


def _crops(node: Node, feed: Feed) -> bool:
    return (pads := _known(node.input(1))) is None or bool((pads < 0).any())


def _may_divide_by_zero(node: Node, feed: Feed) -> bool:
    return node.output.dtype in INTEGERS and ((divisor := _known(node.input(1))) is None or not divisor.all())


def _has_wrong_bias(node: Node, feed: Feed) -> bool:
    return (bias := node.input(2)) is not None and bias.shape is not None and len(bias.shape) != 1


def _has_no_spatial_axes(node: Node, feed: Feed) -> bool:
    return (x := node.input(0)) is not None and x.shape is not None and len(x.shape) < 3


def _scales_bias_alone(node: Node, feed: Feed) -> bool:
    return _is_empty(feed) and bool(node.attrs.get("beta", 1) != 1)


def _reduces_nothing_from_the_end(node: Node, feed: Feed) -> bool:
    axes = _known(node.input(1)) if node.input(1) else np.array(node.attrs.get("axis", 0))
    return _is_empty(feed) and (axes is None or bool((axes < 0).any()))


def _orders_wide_integers(node: Node, feed: Feed) -> bool:
    """The numbers at the very ends of the range stand for "no limit", and do compare rightly."""
    arrays = (a for a in (*feed.values(), *map(_known, node.inputs)) if isinstance(a, np.ndarray))
    sizes = (np.abs(array.astype(np.float64)) for array in arrays if array.dtype == np.int64)
    return node.output.dtype is DType.INT64 and any(((s >= 2**31) & (s < 2**63)).any() for s in sizes)


#: Found on x86 Linux. tests/parity/test_releases.py holds a model that shows each.
FAULTS = (
    Fault((1, 24), "gets Pad with negative amounts wrong", {"Pad"}, _crops, "in the Pad node"),
    Fault((1, 24), "fails to reduce over no axes", REDUCTIONS, _has("noop_with_empty_axes"), "on all axes"),
    Fault((1, 24), "refuses to rotate part of a head", {"RotaryEmbedding"}, _has("rotary_embedding_dim"),
          "num_heads must be provided if rotary_embedding_dim"),
    Fault((1, 25), "gets Attention's grouped heads and their masks wrong", {"Attention"}, _groups_heads),
    Fault((1, 25), "crashes on an integer division by zero", {"Div", "Mod"}, _may_divide_by_zero,
          invalid=True),
    Fault((1, 27), "lacks the inverse of a one-sided DFT", {"DFT"}, _has("inverse", "onesided"),
          "is_onesided and inverse"),
    Fault((1, 27), "applies Attention's softcap after its mask", {"Attention"}, _has("softcap")),
    Fault((1, 28), "gives no zeros where Attention's mask hides a whole row", {"Attention"}, _masks),
    Fault((1, 28), "leaves a sequence of length 0 unwritten in ReverseSequence", {"ReverseSequence"}, _has()),
    Fault((1, 28), "runs a convolution without spatial axes", _CONVOLUTIONS, _has_no_spatial_axes,
          invalid=True),
    Fault((1, 29), "miscounts AveragePool's last window", {"AveragePool"},
          _has("ceil_mode", "count_include_pad")),
    Fault((1, 30), "runs a convolution whose bias is no list", _CONVOLUTIONS, _has_wrong_bias, invalid=True),
    Fault((1, 32), "ignores a negative axis when it reduces an empty tensor",
          REDUCTIONS | {"ArgMax", "ArgMin"}, _reduces_nothing_from_the_end),
    Fault((1, 32), "ignores Gemm's beta when the product is empty", {"Gemm"}, _scales_bias_alone),
    Fault((1, 32), "orders int64 numbers of over 31 bits wrongly", INT64_ORDERING, _orders_wide_integers),
)  # fmt: skip


@dataclass(frozen=True, slots=True)
class Release:
    version: str

    def __str__(self) -> str:
        return f"onnxruntime {self.version}"

    def is_before(self, other: tuple[int, ...]) -> bool:
        return tuple(map(int, re.findall(r"\d+", self.version)[:2])) < other

    def faults(self, nodes: Sequence[Node], feed: Feed) -> Iterator[Fault]:
        """Those that this release has, and that may show at one of the nodes."""
        for fault in (fault for fault in FAULTS if self.is_before(fault.mended_in)):
            if any(n.op in fault.ops and not n.domain and fault.affects(n, feed) for n in nodes):
                yield fault

    def phrase(self, fault: Fault) -> str:
        return f"{self} {fault.what}, which {'.'.join(map(str, fault.mended_in))} mends"

    def explain_difference(self, nodes: Sequence[Node], feed: Feed) -> str | None:
        """A phrase on how this release may have got a result of these nodes wrong."""
        return next((self.phrase(fault) for fault in self.faults(nodes, feed) if not fault.invalid), None)

    def explain_error(self, error: str, nodes: Sequence[Node], opset: int, feed: Feed) -> str | None:
        """A phrase on why this release may fail where the current one does not."""
        if not self.is_before(CURRENT):
            return None
        if found := _NO_KERNEL.search(error):
            lacking = any(node.op == found[1] and ONNXRUNTIME.lacks_kernel(node, opset) for node in nodes)
            return None if lacking else f"{self} lacks a kernel for {found[1]} that later releases have"
        if found := _NO_OPERATOR.search(error):
            return f"{self} has no operator {found[1]}, which a later release may have"
        return next((self.phrase(f) for f in self.faults(nodes, feed) if f.error and f.error in error), None)


def is_known_error(message: str) -> bool:
    return any(fault.error and fault.error in message for fault in FAULTS)


def installed(worker: Worker | None = None) -> Release:
    """The package's metadata would not do: onnxruntime-gpu and others bring the same module."""
    import onnxruntime

    return Release(onnxruntime.__version__)


def excuse(verdict: Verdict, models: Sequence[Model], feed: Feed | None, runtime: Runtime) -> str | None:
    """A phrase on how the installed release may have caused a mismatch. An error is the last model's."""
    if verdict.status != "mismatch" or not (release := runtime.call(installed)).is_before(CURRENT):
        return None
    feed = feed or {}
    if verdict.error:
        return release.explain_error(verdict.error, _inferred(models[-1]), models[-1].opset, feed)
    first, second = _inferred(models[0]), _inferred(models[-1])
    if verdict.suspects is None:
        return release.explain_difference([*first, *second], feed)
    # The suspects are the second model's nodes. Those that they replace are not known, only their operators.
    gone = _ops(first) - _ops(second) if len(models) > 1 else set()
    nested = [n for node in verdict.suspects for graph in node.subgraphs() for n in graph.walk()]
    return release.explain_difference([*verdict.suspects, *nested, *(n for n in first if n.op in gone)], feed)


def excused(verdict: Verdict, phrase: str | None) -> Verdict:
    """The verdict, unless there is an excuse for it."""
    if phrase is None:
        return verdict
    return Verdict("unverified", f"{phrase}, so this may hold only in that release: {verdict.reason}")


def _inferred(model: Model) -> list[Node]:
    inline_functions(model := model.clone())
    infer(model)
    return [*model.graph.walk()]


def _ops(nodes: Iterable[Node]) -> set[str]:
    return {node.op for node in nodes}
