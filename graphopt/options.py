"""What a caller may ask for. The command line's flags and the Python API's keywords are these fields."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from graphopt.errors import UsageError

PathLike = str | os.PathLike[str]
BACKENDS = ("auto", "cuda", "metal", "host")
FLOAT_TYPES = ("float32", "float16", "bfloat16")
QUANTIZED_TYPES = {"int8": 8, "int4": 4}
METRICS = ("l2", "kl", "top1")
ONLY_ONNX_TARGETS = (
    "--target applies to ONNX models; convert the program with `graphopt rewrite -o MODEL.onnx`"
)
#: The fields that mean something only to the test of rules, and all that do.
PROOF_FIELDS = frozenset({"prove", "save_counterexamples"})
SELF_TEST_FIELDS = PROOF_FIELDS | {"rules", "seed", "backend", "custom_ops"}
#: The fields that mean something to `verify`.
CHECK_FIELDS = PROOF_FIELDS | frozenset(
    {
        "inputs",
        "range",
        "rtol",
        "atol",
        "max_error",
        "metric",
        "seed",
        "backend",
        "provider",
        "target",
        "custom_ops",
        "save_inputs",
        "trust",
        "html",
        "rules",
    }
)
_LISTS = ("select", "ignore", "rules", "keep", "outputs", "inputs", "custom_ops")


@dataclass(frozen=True, slots=True)
class Options:
    # What the model becomes.
    sanitize_relu: bool = False
    propagate_nan: bool = False
    stabilize: bool = False
    dtype: str | None = None
    io_dtype: str | None = None
    compute_at_float: bool = False
    target: str | None = None
    opset: int | None = None
    shape: Mapping[str, Sequence[int]] = field(default_factory=dict)
    dim: Mapping[str, int] = field(default_factory=dict)
    outputs: Sequence[str] = ()
    # Which rewrites run, and where not.
    select: Sequence[str] = ()
    ignore: Sequence[str] = ()
    rules: Sequence[PathLike] = ()
    keep: Sequence[str] = ()
    # The check.
    verify: bool = True
    require_verify: bool = False
    inputs: Sequence[PathLike | Mapping[str, Any]] = ()
    #: The least and the greatest value of each of these inputs.
    range: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    rtol: float | None = None
    atol: float | None = None
    seed: int = 0
    backend: str = "auto"
    provider: str | None = None
    custom_ops: Sequence[PathLike] = ()
    save_inputs: PathLike | None = None
    trust: bool = False
    # The test of rules.
    prove: bool = False
    save_counterexamples: PathLike | None = None
    # What is written.
    external_data: bool | None = None
    dry_run: bool = False
    html: PathLike | None = None
    # The error that the user can bear, and what to spend it on.
    quantize: str | None = None
    max_error: float | None = None
    metric: str | None = None

    def __post_init__(self) -> None:
        for name in _LISTS:  # one item serves as a list of one
            given = getattr(self, name) or ()
            object.__setattr__(
                self, name, (given,) if isinstance(given, str | os.PathLike | Mapping) else (*given,)
            )
        object.__setattr__(self, "range", _ranges(self.range or {}))
        if self.require_verify and not self.verify:
            raise UsageError("--require-verify and --no-verify contradict each other")
        for flag, given in (("--dtype", self.dtype), ("--io-dtype", self.io_dtype)):
            if given not in (None, *FLOAT_TYPES):
                raise UsageError(f"{flag} is one of {', '.join(FLOAT_TYPES)}, not {given!r}")
        if not isinstance(self.target, str | None):
            raise UsageError(f'target is the name of a runtime, such as "tract", not {self.target!r}')
        if self.backend not in BACKENDS:
            raise UsageError(f"--backend is one of {', '.join(BACKENDS)}, not {self.backend!r}")
        for name in ("rtol", "atol", "seed"):
            if not 0 <= (getattr(self, name) or 0) < math.inf:
                raise UsageError(f"--{name} must be a finite number, and not negative")
        if not all(0 < size < 2**62 or size == -1 for shape in self.shape.values() for size in shape):
            raise UsageError("--shape takes sizes of 1 or more, and -1 for a size that stays free")
        if not all(0 < size < 2**62 for size in self.dim.values()):
            raise UsageError("--dim takes sizes of 1 or more")
        self._check_budget()

    def _check_budget(self) -> None:
        for flag, given, known in (
            ("--quantize", self.quantize, QUANTIZED_TYPES),
            ("--metric", self.metric, METRICS),
        ):
            if given not in (None, *known):
                raise UsageError(f"{flag} is one of {', '.join(known)}, not {given!r}")
        if self.max_error is None:
            if self.quantize or self.metric:
                flag = "--quantize" if self.quantize else "--metric"
                raise UsageError(f"{flag} needs --max-error, the error that you can bear, such as 0.02")
        elif not isinstance(self.max_error, int | float) or not 0 <= self.max_error < math.inf:
            raise UsageError("--max-error must be a finite number above 0")
        elif self.max_error == 0:
            raise UsageError(
                "--max-error 0 leaves no room for any rounding; give the error that you can bear, such "
                "as 0.02"
            )
        elif self.metric == "top1" and self.max_error >= 1:
            raise UsageError(
                f"a top1 error is a share of the rows, so {self.max_error:g}% is --max-error "
                f"{self.max_error / 100:g}"
            )
        elif self.rtol is not None or self.atol is not None:
            raise UsageError("--max-error takes the place of --rtol and --atol; give one or the other")
        if self.quantize and (self.dtype in FLOAT_TYPES[1:] or self.compute_at_float):
            raise UsageError("--quantize works on float32, so it does not go with half precision")


def _ranges(given: Any) -> dict[str, tuple[float, float]]:
    try:
        found = {name: (float(low), float(high)) for name, (low, high) in given.items()}
        if not all(isinstance(name, str) and not isinstance(given[name], str | bytes) for name in found):
            raise TypeError
    except (AttributeError, OverflowError, TypeError, ValueError):
        raise UsageError('range takes two numbers for each input, as in {"x": (-3, 3)}') from None
    for name, (low, high) in found.items():
        if math.isnan(low) or math.isnan(high):
            raise UsageError(f"--range {name}: NaN is no bound; -inf,inf means any finite number")
        if low > high:
            raise UsageError(f"--range {name}: {low:g} is above {high:g}; the lower end comes first")
        if low == math.inf or high == -math.inf:
            raise UsageError(f"--range {name}: there is no finite number from {low:g} to {high:g}")
    return found


def from_keywords(keywords: Mapping[str, Any], allowed: frozenset[str] | None = None) -> Options:
    known = (allowed or {f.name for f in fields(Options)} - PROOF_FIELDS) - {"html"}  # only the CLI has pages
    if unknown := sorted(keywords.keys() - known):
        raise TypeError(f"unexpected option {unknown[0]!r}; the options are {', '.join(sorted(known))}")
    return Options(**keywords)
