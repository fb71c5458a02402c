"""The torch operators that graphopt knows, and what each does besides computing its result.

The ATen ones come from a table that scripts/write_aten_table.py writes, so that a rewrite needs no torch.
"""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path


@dataclass(frozen=True, slots=True)
class Effects:
    #: The arguments that it writes to. "*" stands for all.
    writes: tuple[str, ...] = ()
    #: The arguments whose memory its results may share.
    shares: tuple[str, ...] = ()
    random: bool = False


def _named(prefix: str, names: str) -> frozenset[str]:
    return frozenset(f"::{prefix}{name}" for name in names.split())


#: Arithmetic on sizes and other Python numbers.
SYMBOLIC = (
    _named("_operator.", "abs add and_ eq floordiv ge gt le lshift lt mod mul ne neg not_ or_ pos pow")
    | _named("_operator.", "rshift sub truediv")
    | _named("math.", "ceil floor trunc")
    | _named("torch.", "_sym_sqrt sym_float sym_int sym_ite sym_max sym_min sym_not sym_sqrt sym_sum")
)
AUTOCAST = "::torch.ops.higher_order.wrap_with_autocast"
#: They do nothing but run their nested graphs, whose inputs are the call's last ones.
WRAPPERS = {AUTOCAST} | _named("torch.ops.higher_order.", "cond invoke_subgraph wrap_with_set_grad_enabled")
#: They run a nested graph many times, on its own results or on slices.
LOOPS = _named("torch.ops.higher_order.", "associative_scan map_impl scan while_loop")


@cache
def _table() -> dict[str, Effects]:
    table = dict.fromkeys(SYMBOLIC, Effects())
    for line in Path(__file__).with_name("operators.jsonl").read_text("utf-8").splitlines():
        row = json.loads(line)
        effects = Effects(tuple(row["writes"]), tuple(row["shares"]), row["random"])
        table |= dict.fromkeys(row["operators"].split(), effects)
    return table


def effects_of(op: str) -> Effects | None:
    """None for an operator with nested graphs, and for one that graphopt does not know."""
    return _table().get(op)


def out_of_place(op: str) -> str | None:
    """For "add_.Tensor", "add.Tensor"; for "__iand__.Tensor", "__and__.Tensor"."""
    name, _, overload = op.partition(".")
    twin = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    if twin == "pow":
        overload = f"Tensor_{overload}"
    mine, other = effects_of(op), effects_of(f"{twin}.{overload}")
    is_twin = mine and other and mine.writes == ("self",) and not other.writes
    return f"{twin}.{overload}" if is_twin else None
