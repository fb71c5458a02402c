"""What other options would gain, and which of the user's rules did nothing."""

from graphopt.errors import GraphoptError
from graphopt.graph.ir import Model
from graphopt.rewrites.catalog import Selection, is_users
from graphopt.rewrites.editor import Log
from graphopt.rewrites.language.syntax import DEFAULT, OPT_IN, TAGS
from graphopt.rewrites.opsets import convert_opset, loadable_opset
from graphopt.rewrites.simplify import apply_rules

#: These take several sweeps to draw in their neighbours, so the copy need not be smaller yet.
_SLOW_TO_GAIN = ("Attention", "RotaryEmbedding")


def opset_hint(model: Model, log: Log, selection: Selection) -> list[str]:
    """Name the latest opset that a rule asked for, if a copy of the model moves there and gains."""
    for opset in sorted({*log.later.values()}, reverse=True):
        fused, gains = fused_at(opset, model, log, selection)
        if fused and gains:
            places = sum(fused.values())
            where = f"{places} place{'s' * (places > 1)}: {', '.join(fused)}"
            return [f"--opset {opset} would fuse more, in {where}."]
    return []


def fused_at(opset: int, model: Model, log: Log, selection: Selection) -> tuple[dict[str, int], bool]:
    """How often each rule that asked for a later opset fires in a copy at this one, and if that gains."""
    if loadable_opset(model, opset)[0] != opset or model.functions:
        return {}, False
    try:
        convert_opset(trial := model.clone(), opset)
        # Some rules only prepare for `attention`, which has then not asked yet.
        asking = [r for r in selection.chosen if r.name in log.later or r.name == "attention"]
        fired = apply_rules(trial, asking).fired
    except GraphoptError:
        return {}, False
    fused = {name: fired[name] for name in sorted(log.later) if fired[name]}
    is_needed = any(log.later[name] == opset for name in fused)
    before, after = model.operator_counts(), trial.operator_counts()
    gains = after.total() < before.total() or any(after[op] > before[op] for op in _SLOW_TO_GAIN)
    return fused if is_needed else {}, gains


def hints(log: Log, selection: Selection) -> list[str]:
    found = []
    if idle := [r.name for r in selection.chosen if is_users(r) and not log.fired[r.name]]:
        found.append(f"Your rule{'s' * (len(idle) > 1)} {', '.join(idle)} never fired.")
    if free := [
        r.name for r in selection.chosen if DEFAULT in r.tags and r.tags & OPT_IN and log.fired[r.name]
    ]:
        found.append(
            f"After {' and '.join(free)}, {TAGS['changes-nan']}. --ignore {','.join(free)} avoids that."
        )
    if log.declined:
        tags = {tag for r in selection.offered if r.name in log.declined for tag in r.tags & OPT_IN}
        risk = TAGS["unsafe" if "unsafe" in tags else "changes-nan"]
        found.append(
            f"More rules would apply with --select default,{','.join(sorted(log.declined))}; "
            f"they are off because {risk}."
        )
    return found
