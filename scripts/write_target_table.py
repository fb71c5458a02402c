"""Write a target's table, by asking the real runtime to run small models. It takes a few minutes.

    python scripts/write_target_table.py openvino
    python scripts/write_target_table.py onnxruntime --python OLD_ENVIRONMENT/bin/python

Each probe is one node. Where some fail, the script looks for the few features that they share and the others
lack.
"""

import argparse
import json
import math
import re
import subprocess
import sys
from collections import defaultdict
from functools import reduce
from operator import and_
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

sys.path.insert(0, str(Path(__file__).parent.parent / "tests" / "support"))

from asking import Asked
from probes import OPSETS, neighbours, operators, probes_of

from graphopt.graph.signatures import NEWEST_OPSET
from graphopt.runtimes.support import ONNXRUNTIME
from graphopt.runtimes.targets.drivers import DRIVERS
from graphopt.runtimes.targets.table import FOLDER, release_of

#: The most features of a fault, and how many candidates of each length the search keeps.
LONGEST, BEAM = 4, 40
#: How much more it counts that a fault takes in no successes than that it covers many failures.
EXACT, LOOSE = 25, 2.5
#: A fault with fewer failed probes than this gets neighbours: so many for each of so many of its probes.
FEW, NEIGHBOURS, VARIED = 30, 14, 3
#: Features with these words are the least likely causes.
INCIDENTAL = (
    " of rank",
    "element",
    "opset",
    "left out",
    "without",
    " with the",
    "dynamic",
    "computed",
    "constant",
    "given",
)
TYPE = re.compile(r"[A-Z]\w*(=(?!float32)\w+| is no float)")
#: Faults that show only in a later node: a graph, its input, its result, and the operator and features to
#: avoid.
COMBINED = [
    (
        "(float[2] x) => (float[2] y) <int64 k = {4}> { i = Cast<to=7>(x) r = Mod(i, k) y = Cast<to=1>(r) }",
        [-7, 7],
        [1, 3],
        "Cast",
        ["T2=int64", "input dependent on data"],
    ),
]
KERNELS = """import json, onnxruntime
kernels = onnxruntime.capi._pybind_state.get_all_opkernel_def()
on_cpu = [k for k in kernels if k.provider == "CPUExecutionProvider"]
print(json.dumps([f"{k.domain}.{k.op_name}".lstrip(".") for k in on_cpu]))"""


def gives(asked, graph, x, wanted, opset=13, ir_version=7):
    model = onnx.parser.parse_model(f'<ir_version: {ir_version}, opset_import: ["": {opset}]> probe {graph}')
    results = asked.run(model.SerializeToString(), ["y"], [{"x": x}])
    return None if isinstance(results, str) else results[0][0].ravel().tolist() == wanted


def limits(asked):
    x, relu = np.ones((2, 2), np.float32), "(float[2, 2] x) => (float[2, 2] y) { y = Relu(x) }"
    opsets = [k for k in range(OPSETS[0], NEWEST_OPSET + 1) if gives(asked, relu, x, [1] * 4, opset=k)]
    versions = [k for k in range(7, onnx.IR_VERSION + 1) if gives(asked, relu, x, [1] * 4, ir_version=k)]
    renamed = "(float[n, 2] x) => (float[n, 2] y) <float[m, 2] r> { r = Relu(x) y = Add(r, x) }"
    doubled = "({0}[1] x) => ({0}[1] y) {{ y = Add(x, x) }}"
    wide = {("int64", "int32"): ("int64", 2**40), ("float64", "float32"): ("double", 1 + 2.0**-40)}
    return {
        "release": ".".join(map(str, release_of(asked.release))),
        "opsets": [opsets[0], opsets[-1]],
        "ir_version": versions[-1],
        "checks_declarations": not gives(asked, renamed, x, [2] * 4),
        "hides_sizes": not gives(asked, "(float[n, 2] x) => (int64[2] y) { y = Shape(x) }", x, [2, 2]),
        "narrows": dict(
            types
            for types, (name, number) in wide.items()
            if gives(asked, doubled.format(name), np.array([number]), [2 * number]) is False
        ),
    }


class Answers:
    """What a runtime made of one operator's probes. A set of probes is held in the bits of an integer."""

    def __init__(self, answers, neighbours=()):
        """Both are lists of a probe's features and the verdict on it."""
        everything = [*answers, *neighbours]
        self.having = defaultdict(int)
        for k, (features, _) in enumerate(everything):
            for feature in features:
                self.having[feature] |= 1 << k
        self.probes, self.drawn = (1 << len(everything)) - 1, (1 << len(answers)) - 1
        self.failed = sum(1 << k for k, (_, verdict) in enumerate(everything) if verdict != "right")
        self.wrong = sum(1 << k for k, (_, verdict) in enumerate(everything) if verdict == "wrong")

    def faults(self):
        """Explain the failures, one cause after another."""
        rows = []
        while self.failed & self.drawn:
            covered = self.cover(when := self.next_cause())
            failed, wrong = (
                (covered & self.failed).bit_count(),
                (covered & self.failed & self.wrong).bit_count(),
            )
            kind = "wrong" if 5 * wrong > failed else "refused"
            # Neighbours are too like their probes to count, but one that passes shows that the fault is not
            # certain.
            failed, probes = (
                (covered & self.failed & self.drawn).bit_count(),
                (covered & self.drawn).bit_count(),
            )
            rows.append(
                {
                    "when": sorted(when),
                    "is": kind,
                    "failed": failed,
                    "of": max(probes, failed + bool(covered & ~self.failed)),
                }
            )
            self.probes, self.failed = self.probes & ~(covered & self.failed), self.failed & ~covered
        return rows

    def cover(self, when):
        return reduce(and_, map(self.having.get, when), self.probes)

    def weight(self, probes):
        return (probes & self.drawn).bit_count() + (probes & ~self.drawn).bit_count() / 5

    def support(self, covered):
        return self.weight(covered & self.failed)

    def next_cause(self):
        """Causes without exceptions go first, if enough probes show them. A type needs few."""
        exact = [when for when in (self.lacking_type(), self.best_cause(EXACT)) if when is not None]
        exact = [
            when
            for when in exact
            if (len(when) < 2 and all(map(TYPE.fullmatch, when)))
            or self.support(self.cover(when)) >= 3 * len(when) + 1
        ]
        return (
            max(exact, key=lambda when: self.support(self.cover(when)) / (len(when) + 1) ** 2)
            if exact
            else self.best_cause(LOOSE)
        )

    def lacking_type(self):
        """A type in which every probe fails, in all opsets or in some."""
        types, opsets = (
            sorted(filter(test, self.having)) for test in (TYPE.fullmatch, re.compile("opset").search)
        )
        for more in ([()], [(feature,) for feature in opsets]):
            covers = {(name, *rest): self.cover((name, *rest)) for name in types for rest in more}
            if exact := [
                when
                for when, covered in covers.items()
                if covered & self.drawn and not covered & ~self.failed
            ]:
                return max(exact, key=lambda when: self.support(covers[when]))
        return None

    def best_cause(self, strictness):
        """The features that cover most of the failures, with few successes and in few words."""

        def score(candidate, strictness):
            when, covered = candidate
            failed, passed = self.support(covered), self.weight(covered & ~self.failed)
            return (
                math.log(failed)
                + strictness * math.log(failed / (failed + passed))
                - sum(map(cost.get, when))
            )

        useful = sorted(
            feature for feature, probes in self.having.items() if probes & self.failed & self.drawn
        )
        cost = {feature: 0.3 + 0.3 * any(word in feature for word in INCIDENTAL) for feature in useful}
        found = beam = [((), self.probes)]
        for _ in range(LONGEST):
            longer = {}
            for when, covered in beam:
                for feature in useful if covered & ~self.failed else ():
                    if (
                        narrower := covered & self.having[feature]
                    ) & self.failed & self.drawn and narrower != covered:
                        longer[tuple(sorted((*when, feature)))] = narrower
            # Candidates that are still far from exact must survive, or no further feature could make them so.
            rankings = (
                sorted(longer.items(), key=lambda each, k=k: -score(each, k)) for k in (1, strictness)
            )
            beam = [candidate for ranking in rankings for candidate in ranking[:BEAM]]
            found = found + beam
        return max(found, key=lambda candidate: score(candidate, strictness))[0]


def faults_of(probes, verdict_of, last_opset):
    """Ask about the probes, and then about more like those whose failure few others explain.

    None if all are refused.
    """
    answers = [(probe.features, verdict_of(probe)) for probe in probes]
    if all(verdict == "refused" for _, verdict in answers):
        return None
    failed, more = (
        [probe for probe, (_, verdict) in zip(probes, answers, strict=True) if verdict != "right"],
        [],
    )
    for row in Answers(answers).faults():
        explained = [probe for probe in failed if probe.features >= {*row["when"]}]
        failed = [probe for probe in failed if not probe.features >= {*row["when"]}]
        if row["failed"] < FEW and not any(map(TYPE.fullmatch, row["when"])):
            more += (other for probe in explained[:VARIED] for other in neighbours(probe, probes, NEIGHBOURS))
    return Answers(
        answers, [(probe.features, verdict_of(probe)) for probe in more if probe.opset <= last_opset]
    ).faults()


def table(runtime, asked, python):
    header, lines = limits(asked), {}
    if runtime == "onnxruntime":  # it lists its kernels, which covers the operators that have no probes
        kernels = json.loads(subprocess.check_output([python, "-c", KERNELS]))
        lines = {op: [] for op in sorted({*kernels, "Constant", "SequenceMap"}) if "nchwc" not in op}
    for op in operators():
        print(op, end=" ", flush=True)
        if probes := [probe for probe in probes_of(op) if probe.opset <= header["opsets"][1]]:
            lines[op] = faults_of(probes, asked.verdict, header["opsets"][1])
    lines = {op: rows for op, rows in lines.items() if rows is not None}
    for graph, x, wanted, op, when in COMBINED:
        if op in lines and not gives(asked, graph, np.array(x, np.float32), wanted, opset=17):
            lines[op].append({"when": when, "is": "wrong", "failed": 1, "of": 1})
    return "".join(
        json.dumps(line, separators=(",", ":")) + "\n" for line in (header, *sorted(lines.items()))
    )


def table_path(runtime, asked):
    release = release_of(asked.release)
    is_older = runtime == "onnxruntime" and release < ONNXRUNTIME.release
    return FOLDER / (f"{runtime}-{release[0]}.{release[1]}.jsonl" if is_older else f"{runtime}.jsonl")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("runtime", choices=DRIVERS)
    parser.add_argument("--python", default=sys.executable, help="of the environment that has the runtime")
    options = parser.parse_args()
    if release_of(onnxruntime.__version__) != ONNXRUNTIME.release:
        parser.error(f"the reference must be onnxruntime {'.'.join(map(str, ONNXRUNTIME.release))}")
    onnxruntime.set_default_logger_severity(4)
    with Asked(options.runtime, options.python) as asked:
        text = table(options.runtime, asked, options.python)
        (path := table_path(options.runtime, asked)).write_text(text, "utf-8", newline="\n")
    print(f"\nwrote {path}")


if __name__ == "__main__":
    main()
