"""Write a target's table, by asking the real runtime to run small models. It takes a few minutes.

    python scripts/write_target_table.py openvino
    python scripts/write_target_table.py onnxruntime --python OLD_ENVIRONMENT/bin/python

Each probe is one node. Where some fail, the script looks for the few features that they share and the others lack.
"""

import argparse
import json
import math
import re
import subprocess
import sys
from collections import Counter, defaultdict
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
STRICTNESS = 3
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
KERNELS = """import json, onnxruntime
kernels = onnxruntime.capi._pybind_state.get_all_opkernel_def()
print(json.dumps([f"{k.domain}.{k.op_name}".lstrip(".") for k in kernels if k.provider == "CPUExecutionProvider"]))"""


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


def faults(answers):
    """Explain the failures among (features, verdict) pairs. Sets of probes are the bits of an integer."""
    having = defaultdict(int)
    for k, (features, _) in enumerate(answers):
        for feature in features:
            having[feature] |= 1 << k
    probes = (1 << len(answers)) - 1
    failed = sum(1 << k for k, (_, verdict) in enumerate(answers) if verdict != "right")
    rows = []
    while failed:
        # A type explains so much that it goes first, unless other features explain more without exception.
        causes = [when for when in (lacking_type(having, probes, failed), best_cause(having, probes, failed)) if when is not None]  # fmt: skip
        covers = {when: reduce(and_, map(having.get, when), probes) for when in causes}
        when = max(covers, key=lambda when: 0 if covers[when] & ~failed else covers[when].bit_count() / (len(when) + 1) ** 2)  # fmt: skip
        covered = covers[when]
        verdicts = Counter(verdict for k, (_, verdict) in enumerate(answers) if (covered & failed) >> k & 1)
        kind = "wrong" if verdicts["wrong"] > verdicts["refused"] / 4 else "refused"
        rows.append({"when": sorted(when), "is": kind, "failed": verdicts.total(), "of": covered.bit_count()})
        probes, failed = probes & ~(covered & failed), failed & ~covered
    return rows


def lacking_type(having, probes, failed):
    """A type in which every probe fails, in all opsets or in some."""
    types = sorted(feature for feature in having if TYPE.fullmatch(feature))
    opsets = sorted(feature for feature in having if "opset" in feature)
    for more, least in (([()], 1), ([(feature,) for feature in opsets], 3)):
        counts = {}
        for when in ((name, *rest) for name in types for rest in more):
            covered = reduce(and_, map(having.get, when), probes)
            if covered.bit_count() >= least and not covered & ~failed:
                counts[when] = covered.bit_count()
        if counts:
            return max(counts, key=counts.get)
    return None


def best_cause(having, probes, failed):
    """The features that cover most of the failures, with few successes and in few words."""

    def score(candidate, strictness):
        when, covered = candidate
        new, passed = (covered & failed).bit_count(), (covered & ~failed).bit_count()
        doubt = sum(1 + 0.7 * any(word in feature for word in INCIDENTAL) for feature in when)
        return math.log(new) + strictness * math.log(new / (new + passed)) - 0.3 * doubt

    useful = sorted(feature for feature, each in having.items() if each & failed)
    found = beam = [(frozenset(), probes)]
    for _ in range(LONGEST):
        longer = {}
        for when, covered in beam:
            for feature in useful if covered & ~failed else ():
                if (narrower := covered & having[feature]) & failed and narrower != covered:
                    longer[when | {feature}] = narrower
        # Candidates that are still far from exact must survive, or no second feature could make them so.
        rankings = (sorted(longer.items(), key=lambda each, k=k: -score(each, k)) for k in (1, STRICTNESS))
        beam = [candidate for ranking in rankings for candidate in ranking[:BEAM]]
        found += beam
    return max(found, key=lambda candidate: score(candidate, STRICTNESS))[0]


def answers_for(probes, verdict_of, last_opset):
    """Ask about the probes, and then about more like those whose failure few others explain."""
    probes = [probe for probe in probes if probe.opset <= last_opset]
    answers = [(probe.features, verdict_of(probe)) for probe in probes]
    failed = [probe for probe, (_, verdict) in zip(probes, answers, strict=True) if verdict != "right"]
    for row in faults(answers) if len(failed) < len(probes) else ():
        explained = [probe for probe in failed if probe.features >= {*row["when"]}]
        failed = [probe for probe in failed if not probe.features >= {*row["when"]}]
        if row["failed"] < FEW and not (len(row["when"]) == 1 and TYPE.fullmatch(row["when"][0])):
            more = (other for probe in explained[:VARIED] for other in neighbours(probe, probes, NEIGHBOURS))
            answers += [(other.features, verdict_of(other)) for other in more if other.opset <= last_opset]
    return answers


def table(runtime, asked, python):
    header, lines = limits(asked), {}
    if runtime == "onnxruntime":  # it lists its kernels, which covers the operators that have no probes
        kernels = json.loads(subprocess.check_output([python, "-c", KERNELS]))
        lines = {op: [] for op in sorted({*kernels, "Constant", "SequenceMap"}) if "nchwc" not in op}
    for op in operators():
        print(op, end=" ", flush=True)
        answers = answers_for(probes_of(op), asked.verdict, header["opsets"][1])
        if any(verdict != "refused" for _, verdict in answers):
            lines[op] = faults(answers)
        elif answers:
            lines.pop(op, None)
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
