"""The steps of the check for ONNX models."""

from collections.abc import Collection
from dataclasses import replace

from graphopt.errors import CannotVerifyError, UsageError
from graphopt.formats.files import Source
from graphopt.formats.meaning import Meaning
from graphopt.formats.onnx.functions import inline_functions
from graphopt.formats.onnx.read import name_nodes
from graphopt.graph.inference import declared_shape, infer
from graphopt.graph.ir import Model, Port, Value
from graphopt.parity import releases
from graphopt.parity.formats import Examination, FormatChecks
from graphopt.parity.inputs import Inputs
from graphopt.parity.onnx.as_file import compare_files, is_limitation, runtime_complaint
from graphopt.parity.onnx.constants import fold_small, match_weights, skip_identities
from graphopt.parity.onnx.operand_shapes import certain_failure, misshapen_convolution
from graphopt.parity.onnx.validity import Complaint, checker_complaint, structure_fault
from graphopt.parity.reference import reference_model
from graphopt.parity.reference.in_float64 import in_float64
from graphopt.parity.regions.pairing import pair
from graphopt.parity.verdict import Feed, Settings, Verdict, cannot_run
from graphopt.rewrites.promotion.mend import type_faults
from graphopt.runtimes.executor import Executor, executor_for
from graphopt.runtimes.instrument import random_nodes
from graphopt.runtimes.runtime import CrashError, Runtime
from graphopt.runtimes.session import RunError
from graphopt.runtimes.stepper import with_defaults


class OnnxChecks(FormatChecks):
    has_narrowing = True
    try_files = staticmethod(compare_files)
    excuse = staticmethod(releases.excuse)

    def executor(self, model: Model, meaning: Meaning | None, runtime: Runtime) -> Executor:
        return executor_for(model if meaning is None else reference_model(model, meaning), runtime)

    def in_float64(self, executor: Executor) -> Executor:
        return replace(executor, model=in_float64(executor.model))

    def is_random(self, model: Model) -> bool:
        return bool(random_nodes(model))

    def loads_as_it_is(self, model: Model, runtime: Runtime) -> bool:
        return runtime.loads(model)

    def partners(self, first: Model, second: Model) -> dict[Value, Value]:
        named = {value.name: value for value in first.graph.inputs}
        pairing = pair(first, second, {v: named[v.name] for v in second.graph.inputs if v.name in named})
        return pairing.partners | dict(pairing.claims)

    def aligned(
        self, first: Model, second: Model, overridden: Collection[str], runtime: Runtime
    ) -> tuple[Model, Model]:
        others = {port.name: port for port in second.graph.input_ports}
        shapes = {
            port.name: _common_shape(port, others.get(port.name, port)) for port in first.graph.input_ports
        }
        a, b = (with_defaults(model, overridden) for model in (first, second))
        for model, other in ((a, b), (b, a)):
            inline_functions(model)
            model.graph.input_ports = [
                replace(p, shape=shapes.get(p.name, p.shape)) for p in model.graph.input_ports
            ]
            skip_identities(model)
            fold_small(model, runtime)
            match_weights(model, other)
            infer(model)
        return a, b

    def flatten(self, model: Model) -> None:
        inline_functions(model)

    def share_seeds(self, first: Executor, second: Executor) -> tuple[Executor, Executor]:
        """Seeds follow from node names, so each random node of the second takes its counterpart's name."""
        if not random_nodes(first.model):
            return first, second
        a, b = first.model.clone(), second.model.clone()
        for model in (a, b):
            inline_functions(model)
            model.functions = {key: replace(f, body=f.body.clone()) for key, f in model.functions.items()}
            name_nodes(model.graph)
        shared = {node.name for node in random_nodes(a)} & {node.name for node in random_nodes(b)}
        ours, theirs = ([node for node in random_nodes(m) if node.name not in shared] for m in (a, b))
        for node, counterpart in zip(theirs, ours, strict=False):
            node.name = counterpart.name
        return replace(first, model=a), replace(second, model=b)

    def examine(
        self, model: Model, settings: Settings, runtime: Runtime, source: Source | None
    ) -> Examination:
        """Look for what makes a file invalid as it stands, with the cheapest tests first."""

        def invalid(complaint: Complaint) -> Examination:
            fault = complaint.sentence
            refusal = Verdict("mismatch", fault, error=fault)
            excuse = self.excuse(refusal, [model], None, runtime) if releases.is_known_error(fault) else None
            return Examination(executor, fault, complaint.node, excuse=excuse)

        settings.progress("Checking the model's structure and types")
        executor = executor_for(model, runtime)
        for fault in type_faults(model):
            return Examination(executor, f"The model is ill typed: {fault}.", fault.node, fault.remedy)
        complaint = structure_fault(model.source) or checker_complaint(model, runtime)
        if complaint and complaint.severity == "fault":
            return invalid(complaint)
        settings.progress("Running the model")
        executor, obstacle = self.executor(model, Meaning(), runtime), ""
        feeds: tuple[Feed, ...] = ()
        ends, inputs = feeds, Inputs(executor, settings)
        try:
            feeds = tuple(trial.feed for trial in inputs.ordinary())
            ends = inputs.ends_that_run(feeds)
        except (CannotVerifyError, UsageError) as error:  # the latter, if the user's inputs do not run
            if certain := certain_failure(executor.model, error):
                return invalid(certain)
            if isinstance(error, UsageError):
                raise
            refused = isinstance(error, RunError) and not is_limitation(str(error))
            if refused and complaint and complaint.severity == "doubt":
                return invalid(complaint)
            obstacle = cannot_run(error, executor, "model", settings)
            if isinstance(error, CrashError):
                return Examination(executor, obstacle=obstacle)
        if feeds and (misshapen := misshapen_convolution(executor.model)):
            return invalid(misshapen)
        settings.progress("Opening the file as it is in onnxruntime")
        refusal = runtime_complaint(model, source, feeds, runtime)
        if refusal and refusal.severity == "fault":
            return invalid(refusal)
        notes = []
        if complaint:
            notes.append(f"onnxruntime runs the model, though ONNX's checker objects: {complaint.phrase}.")
        # Another provider may have the kernels that the CPU's lacks.
        if refusal and not (settings.provider and refusal.severity == "unsupported"):
            notes.append(f"An equivalent of the model was run, because {refusal.phrase}.")
        valid = not (complaint or (refusal and refusal.severity == "doubt"))
        return Examination(
            executor, obstacle=obstacle, feeds=feeds, ends=ends, notes=tuple(notes), valid=valid
        )


def _common_shape(one: Port, other: Port) -> tuple[int | str | None, ...] | None:
    """The sizes that either model fixes, and a name for each of the rest."""
    ours, theirs = declared_shape(one), declared_shape(other)
    if ours is None or theirs is None:
        return one.shape if theirs is None else other.shape
    return tuple(
        m if isinstance(m, int) else n if isinstance(n, int) else m.name or f"{one.name}[{axis}]"
        for axis, (m, n) in enumerate(zip(ours, theirs, strict=False))
    )


CHECKS = OnnxChecks()
