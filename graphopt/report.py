"""What a command found, for people and for programs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from graphopt.kernels.report import KernelReport


@dataclass(frozen=True, kw_only=True)
class Report:
    """The outcome of a check. Fields that start with an underscore feed the renderers, and may change."""

    #: "verified", "unverified" or "mismatch".
    status: str
    #: Why it is not verified, as a sentence.
    reason: str = ""
    model: str | None = None
    #: The first node at fault.
    node: str | None = None
    #: The largest difference between outputs, relative to their size.
    max_error: float | None = None
    tolerance: float | None = None
    #: The worst changed region's error, where the model amplifies rounding and the regions decided.
    region_error: float | None = None
    input_sets: int = 0
    #: For two models: how many nodes are `identical`, and how many regions were `tested` and are `unchecked`.
    regions: Mapping[str, int] | None = None
    #: Each place where the models differ and no evidence was had. If there is one, they are not verified.
    unchecked: tuple[str, ...] = ()
    #: For one valid model: "proved", "refuted" or "unknown", of whether it is finite on every input in range.
    finite: str | None = None
    #: If that is unknown: the nodes that may make NaN or Inf, in order.
    in_doubt: tuple[str, ...] = ()
    #: If that is unknown: why, as a phrase.
    doubt: str | None = None
    #: The ranges and sizes that the verdict is about.
    assumed: tuple[str, ...] = ()
    #: With a target: its `name`, the release of its `table`, and whether the model `ran` there. Where it is
    #: known, also the `status` there, the installed `release`, the `input_sets` and the `max_error`.
    target: Mapping[str, Any] | None = None
    kernels: KernelReport | None = None
    notes: tuple[str, ...] = ()
    _trace: Any = field(default=None, repr=False, compare=False)

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints. A field that does not apply is left out."""
        kernels = self.kernels and {
            "backend": self.kernels.backend,
            "checked": self.kernels.checked,
            "worst_ulp": self.kernels.worst_ulp,
            "failures": [*self.kernels.failures],
        }
        found = {name: value for name, value in vars(self).items() if name[0] != "_"}
        found |= {"kernels": kernels, "reason": self.reason or None, "notes": [*self.notes]}
        found["unchecked"] = [*self.unchecked] if self.regions else None
        found["assumed"] = [*self.assumed] if self.regions or self.finite or self.assumed else None
        found["in_doubt"] = [*self.in_doubt] if self.finite == "unknown" else None
        if self.max_error is not None and not abs(self.max_error) < float("inf"):  # JSON has no such numbers
            found["max_error"] = None
        return {name: value for name, value in found.items() if value is not None}


@dataclass(frozen=True, kw_only=True)
class RewriteReport(Report):
    #: Where the model went; None if nothing was written.
    output: str | None = None
    #: Nodes in every graph, with a function's counted for each call, and without Constant nodes.
    nodes_before: int
    nodes_after: int
    bytes_before: int
    bytes_after: int
    #: How often each rule and pass fired.
    rules: Mapping[str, int]
    #: How many of those firings were by proved rules.
    proved_firings: int = 0
    operators_before: Mapping[str, int]
    operators_after: Mapping[str, int]
    #: On a mismatch, the rule that causes it.
    rule: str | None = None
    #: With `--quantize`: the error, the speed and each layer's form. docs/quantization.md lists the fields.
    quantization: Mapping[str, Any] | None = None
    #: How many nodes each rule removed.
    _saved: Mapping[str, int] = field(default_factory=dict, repr=False, compare=False)
    #: Whether a program became an ONNX model, whose operators are other ones.
    _converted: bool = field(default=False, repr=False, compare=False)


@dataclass(frozen=True, kw_only=True)
class SelfTestReport(Report):
    rules_checked: int
    #: For each rule that failed: why, with a counterexample where there is one.
    failures: Mapping[str, str]
    #: For each rule that the installed onnxruntime cannot test: why. `rules_checked` leaves these out.
    untested: Mapping[str, str] = field(default_factory=dict)
    #: Each rule's standing: "proved", "bounded", "tested" or "refuted".
    proofs: Mapping[str, str] = field(default_factory=dict)
    #: For each rule: what its standing covers, or why it is no higher.
    proof_details: Mapping[str, str] = field(default_factory=dict)
    #: For each counterexample that was saved: the paths of its `left` and `right` models and its `inputs`.
    counterexamples: Mapping[str, Mapping[str, str]] | None = None
    #: Whether the rules are the user's.
    _own: bool = field(default=False, repr=False, compare=False)
