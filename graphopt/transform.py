"""The order of the steps that turn a model into its rewritten form."""

from collections.abc import Callable
from dataclasses import dataclass

from graphopt.formats.meaning import Meaning, record
from graphopt.graph.ir import Model
from graphopt.hints import hints, opset_hint
from graphopt.options import Options
from graphopt.rewrites import declarations, interface
from graphopt.rewrites.catalog import PROMOTE_TYPES, Selection
from graphopt.rewrites.editor import Log
from graphopt.rewrites.language.syntax import OPT_IN
from graphopt.rewrites.opsets import convert_opset, loadable_opset
from graphopt.rewrites.passes.inlining import INLINE_FUNCTIONS, inline_functions
from graphopt.rewrites.passes.withholding import WITHHOLD_SHAPES, withhold_shapes
from graphopt.rewrites.repair import change_meaning, repair_types
from graphopt.rewrites.simplify import simplify

#: Changes the precision of a simplified model, and returns notes for the report.
Narrowing = Callable[[Model, Log], list[str]]


@dataclass(frozen=True, slots=True)
class Transformed:
    model: Model
    log: Log
    notes: list[str]


def asked_meaning(options: Options) -> Meaning:
    return Meaning(options.sanitize_relu, options.propagate_nan, options.compute_at_float)


def needs_inlining(options: Options) -> bool:
    """Whether an option must reach every node, those in functions too."""
    return bool(asked_meaning(options).names() or options.opset or options.dtype)


def transform(
    model: Model, options: Options, selection: Selection, narrow: Narrowing | None = None
) -> Transformed:
    """Rewrite `model` in place. Repairs and changes of meaning come first, so nothing hides from them."""
    log = Log()
    notes: list[str] = []
    outputs_in_use = declarations.outputs_in_use(model)
    if options.shape or options.dim:
        notes += interface.pin_dimensions(model, options.shape, options.dim)
    if options.keep:
        interface.keep(model, options.keep)
    if INLINE_FUNCTIONS in selection or needs_inlining(options):
        inline_functions(model, log, required=needs_inlining(options))
    # Repairs and guards are made for the newer of the two opsets.
    if options.opset and options.opset >= model.opset:
        opset, limits = loadable_opset(model, options.opset)
        notes += limits
        convert_opset(model, opset)
    if PROMOTE_TYPES in selection:
        notes += repair_types(model, log)
    notes += change_meaning(model, asked_meaning(options), log)
    lowered = bool(options.opset and options.opset < model.opset)
    if options.opset and lowered:
        convert_opset(model, options.opset)
    with declarations.sharded_nodes_pinned(model):
        simplify(model, selection, log=log)
    later = [] if lowered or narrow else opset_hint(model, log, selection)
    if narrow is not None:
        notes += narrow(model, log)
    if options.shape or options.dim:
        interface.declare_output_sizes(model)
    declarations.shield_outputs(model, outputs_in_use)
    declarations.drop_stale_shapes(model)
    if WITHHOLD_SHAPES in selection:
        withhold_shapes(model, log)
    record(model, asked_meaning(options) | liberties_taken(selection, log))
    return Transformed(model, log, notes + later + hints(log, selection))


def liberties_taken(selection: Selection, log: Log) -> Meaning:
    return Meaning(edge_values_change=any(r.tags & OPT_IN and log.fired[r.name] for r in selection.chosen))
