"""Decide which regions really differ, where a pair of values may also have been a wrong guess."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from graphopt.graph.dtypes import FLOATS, DType
from graphopt.graph.ir import Value
from graphopt.graph.properties import Kind
from graphopt.graph.records import record_of
from graphopt.parity.regions.checker import Checker, Finding, Sets
from graphopt.parity.regions.edits import edits
from graphopt.parity.regions.kinds import discards, only_moves
from graphopt.parity.regions.structure import Region, Structure

#: A difference must last this many nodes past a failed pair to count as a fault.
_LOOKAHEAD = 6
#: If the outputs agree all the same, what undoes it is also looked for this far on.
_FAR = 48


@dataclass(frozen=True, slots=True)
class RegionResults:
    #: One for each region, after the wrong guesses have been merged into wider regions.
    findings: list[Finding]
    #: The regions that differ, the earliest first.
    faults: list[Finding]
    #: Regions that differ by themselves, and agree together with the nodes around them.
    cleared: list[Finding]

    @property
    def complete(self) -> bool:
        return not any(finding.obstacle for finding in self.findings)


def check_regions(checker: Checker, sets: Sets, vary: bool) -> RegionResults:
    """`vary` is as for `Checker.check`. Raises `CrashError`."""
    structure = checker.structure
    findings, cleared = _in_context(checker, structure.regions, sets, vary)
    if not (failed := [finding for finding in findings if finding.failed]):
        return RegionResults(findings, [], cleared)
    found = _widened(checker, findings, cleared, sets, vary, _LOOKAHEAD)
    if vary and len(failed) > 1 and any(fault.outcome.is_real for fault in found.faults):
        farther = _widened(checker, findings, cleared, sets, vary, _FAR)
        return found if farther.faults else farther
    return found


def _widened(
    checker: Checker, findings: list[Finding], cleared: list[Finding], sets: Sets, vary: bool, steps: int
) -> RegionResults:
    """Two values may share a name and yet differ, as when a scale has moved past them."""
    failed = [finding for finding in findings if finding.failed]
    wider = replace(
        checker.structure, refused=frozenset(_downstream({f.region.value for f in failed}, steps))
    )
    known = {finding.region.identity: finding for finding in findings}
    new = [region for region in wider.regions if region.identity not in known]
    again, more = _in_context(replace(checker, structure=wider), new, sets, vary)
    known |= {finding.region.identity: finding for finding in again}
    merged = [known[region.identity] for region in wider.regions]
    faults: dict[Region, Finding] = {}
    for outer in merged:
        nodes = {*outer.region.theirs}
        inner = [
            f for f in failed if f.region.value.producer in nodes or f.region.value is outer.region.value
        ]
        if outer.failed or (inner and (outer.obstacle or _may_be_hidden(inner, outer.region, wider))):
            faults.setdefault((inner or [outer])[0].region, (inner or [outer])[0])
    ordered = sorted(
        faults.values(), key=lambda f: f.region.partner.producer.rank if f.region.partner.producer else -1
    )
    return RegionResults(merged, ordered, [*cleared, *more, *(f for f in failed if f.region not in faults)])


def _in_context(
    checker: Checker, regions: Sequence[Region], sets: Sets, vary: bool
) -> tuple[list[Finding], list[Finding]]:
    """Also return the findings of the regions that failed only on operands which cannot occur."""
    findings = _once_each(checker, regions, sets, vary)
    doubtful = [
        f for f in findings if f.failed and not f.outcome.is_real and not edits(f.region, checker.structure)
    ]
    behind = {f.region: wider for f in doubtful if (wider := checker.structure.with_context(f.region))}
    again = dict(zip(behind, _once_each(checker, [*behind.values()], sets, vary), strict=True))
    passed = {region for region, f in again.items() if f.difference.conclusive and not f.failed}
    cleared = [finding for finding in findings if finding.region in passed]
    return [
        again[f.region] if f.region in again and not again[f.region].obstacle else f for f in findings
    ], cleared


def _once_each(checker: Checker, regions: Sequence[Region], sets: Sets, vary: bool) -> list[Finding]:
    """Test one of each group of like regions. On the model's own values, every one that computes."""
    alike = [region for region in regions if vary or all(map(only_moves, region.nodes))]
    groups = checker.alike(alike, vary)
    groups += [[region] for region in {*regions} - {*alike}]
    groups.sort(key=lambda group: group[0].value.producer.rank if group[0].value.producer else -1)
    found = checker.check([group[0] for group in groups], sets, vary)
    each = {r: replace(f, region=r) for group, f in zip(groups, found, strict=True) for r in group}
    return [each[region] for region in regions]


def _may_be_hidden(inner: list[Finding], outer: Region, structure: Structure) -> bool:
    """Whether the wider region may agree only because it discarded the difference on these tests.

    It takes a second change to undo a first. So one failed pair before a pool or a Slice is a fault that
    other inputs could show, and so is any number of them before an index or a truth value.
    """
    if any(f.difference.fault.startswith(("its shape", "it cannot")) for f in inner):
        return False
    is_edited = any(edits(f.region, structure) for f in inner)
    values, lossy = {f.region.value for f in inner}, False
    for node in outer.theirs:
        if not values.isdisjoint(node.reads()):
            values.update(node.outputs)
            # A function of one number is tested well enough, unless only a constant has changed before it.
            is_simple = record_of(node).kind in (Kind.UNARY, Kind.PARAMETRIC) and not is_edited
            lossy |= (discards(node) and not is_simple) or (is_edited and node.output.dtype is DType.BOOL)
    narrow = {*inner[0].region.ours, *inner[0].region.theirs}
    ours, theirs = (sorted(n.op for n in side if n not in narrow) for side in (outer.ours, outer.theirs))
    is_alone = len(inner) == 1 and (ours == theirs or is_edited)
    is_whole = outer.value.dtype not in FLOATS and (is_edited or inner[0].region.value.dtype in FLOATS)
    return lossy and (is_alone or is_whole)


def _downstream(values: set[Value], steps: int) -> set[Value]:
    found, front = set(values), values
    for _ in range(steps):
        front = {result for value in front for node in value.uses for result in node.outputs} - found
        found |= front
    return found
