"""The order of the steps that turn a model into its rewritten form."""

from collections.abc import Callable
from dataclasses import dataclass

from graphopt.formats.graph import Model
from graphopt.formats.meaning import Meaning, record
from graphopt.options import Options
from graphopt.rewrites import declarations, interface
from graphopt.rewrites.catalog import PROMOTE_TYPES, Selection, is_users
from graphopt.rewrites.editor import Log
from graphopt.rewrites.language.syntax import OPT_IN, TAGS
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
    if options.opset and options.opset < model.opset:
        convert_opset(model, options.opset)
    with declarations.sharded_nodes_pinned(model):
        simplify(model, selection, log=log)
    if narrow is not None:
        notes += narrow(model, log)
    if options.shape or options.dim:
        interface.declare_output_sizes(model)
    declarations.shield_outputs(model, outputs_in_use)
    declarations.drop_stale_shapes(model)
    if WITHHOLD_SHAPES in selection:
        withhold_shapes(model, log)
    log.later = {name: hint for name, hint in log.later.items() if not loadable_opset(model, hint[0])[1]}
    record(model, asked_meaning(options) | liberties_taken(selection, log))
    return Transformed(model, log, notes + hints(log, selection))


def liberties_taken(selection: Selection, log: Log) -> Meaning:
    return Meaning(edge_values_change=any(r.tags & OPT_IN and log.fired[r.name] for r in selection.chosen))


def hints(log: Log, selection: Selection) -> list[str]:
    """What other options would gain, and which of the user's rules did nothing."""
    found = []
    if idle := [r.name for r in selection.chosen if is_users(r) and not log.fired[r.name]]:
        found.append(f"Your rule{'s' * (len(idle) > 1)} {', '.join(idle)} never fired.")
    if log.later:
        opset = max(needed for needed, _ in log.later.values())
        places = len({name for _, names in log.later.values() for name in names})
        found.append(
            f"--opset {opset} would fuse more, in {places} place{'s' * (places > 1)}: "
            f"{', '.join(sorted(log.later))}."
        )
    if log.declined:
        tags = {tag for r in selection.offered if r.name in log.declined for tag in r.tags & OPT_IN}
        risk = TAGS["unsafe" if "unsafe" in tags else "changes-nan"]
        found.append(
            f"More rules would apply with --select default,{','.join(sorted(log.declined))}; "
            f"they are off because {risk}."
        )
    return found
