"""Every rule and pass, and the choice among them."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cache
from pathlib import Path

from graphopt.errors import RuleError, UsageError
from graphopt.rewrites.folder import FOLDER, is_built_in
from graphopt.rewrites.language.parse import read_rules
from graphopt.rewrites.language.syntax import DEFAULT, OPT_IN, TAGS, Rule
from graphopt.rewrites.language.vocabulary import suggestion
from graphopt.rewrites.passes import (
    ModelPass,
    Pass,
    caching,
    control_flow,
    folding,
    inlining,
    layout,
    lowering,
    projections,
    redundancy,
    shape_values,
    splitting,
    tying,
    withholding,
)
from graphopt.rewrites.phases import SWEEPS, TOPICS, Phase
from graphopt.rewrites.standings import LEVELS, standing_of

Rewrite = Rule | Pass
#: Words that choose by what a rewrite is. A user's rule or file of the same name takes such a word over.
KINDS = frozenset({"passes", *LEVELS})

PROMOTE_TYPES = Pass(
    "promote-types",
    "types",
    "Give ill-typed nodes the casts that PyTorch would make, by the rules of the topic `types`.",
    phase=Phase.PROMOTE_TYPES,
)
#: In the order in which they are tried at a node, before any rule.
PASSES = (
    inlining.INLINE_FUNCTIONS,
    PROMOTE_TYPES,
    redundancy.DEAD_CODE,
    redundancy.DUPLICATE_WEIGHTS,
    folding.FOLD_CONSTANTS,
    redundancy.COMMON_SUBEXPRESSIONS,
    shape_values.SHARE_SHAPES,
    shape_values.SHAPE_ARITHMETIC,
    withholding.WITHHOLD_SHAPES,
    control_flow.CONSTANT_IF,
    control_flow.CONSTANT_LOOP,
    splitting.SLICES_TO_SPLIT,
    layout.CHOOSE_LAYOUT,
    caching.ATTENTION_CACHE,
    projections.MERGE_PROJECTIONS,
    tying.TIE_WEIGHTS,
    *lowering.LOWERING_PASSES,
)
#: Topics whose rules change meaning. Only the option of the same name applies them.
OPTION_TOPICS = frozenset(topic for topic, phase in TOPICS.items() if phase is Phase.CHANGE_MEANING)


@dataclass(frozen=True, slots=True)
class Selection:
    chosen: tuple[Rewrite, ...]
    #: Opt-in rules that were neither selected nor ignored, so that the report can say if they would apply.
    offered: tuple[Rule, ...] = ()

    def __contains__(self, rewrite: Rewrite) -> bool:
        return rewrite in self.chosen

    def without(self, *names: str) -> "Selection":
        return replace(self, chosen=tuple(rewrite for rewrite in self.chosen if rewrite.name not in names))

    def without_topics(self, *topics: str) -> "Selection":
        return Selection(tuple(rewrite for rewrite in self.chosen if rewrite.topic not in topics))

    def without_patterns(self) -> "Selection":
        """With only the passes that remove or fold nodes, and the lowerings."""
        kept = (redundancy.DEAD_CODE, folding.FOLD_CONSTANTS, control_flow.CONSTANT_IF)
        return Selection(
            tuple(
                r for r in self.chosen if r in kept or phase_of(r) not in (*SWEEPS, Phase.SHARE, Phase.TUNE)
            )
        )

    def without_liberties(self) -> "Selection":
        """Without the lowerings that may change the meaning."""
        return self.without(*(r.name for r in self.chosen if phase_of(r) is Phase.LOWER and r.tags & OPT_IN))

    def model_passes(self, phase: Phase) -> list[ModelPass]:
        return [chosen for chosen in self.chosen if isinstance(chosen, ModelPass) and chosen.phase is phase]


@cache
def topic_rules(topic: str) -> tuple[Rule, ...]:
    return tuple(read_rules(FOLDER / f"{topic}.rules", defer=True))


def is_users(rewrite: Rewrite) -> bool:
    return isinstance(rewrite, Rule) and not is_built_in(rewrite)


def stabilizes(rewrite: Rewrite) -> bool:
    """Whether it is a rule of --stabilize, which promises nothing where its left side is not finite."""
    return rewrite.topic == "stabilize" and not is_users(rewrite)


def phase_of(rewrite: Rewrite) -> Phase:
    """A user's rules simplify, whatever their file is called."""
    if isinstance(rewrite, Pass):
        return rewrite.phase
    return Phase.SIMPLIFY if is_users(rewrite) else TOPICS[rewrite.topic]


def everything(
    rule_files: Iterable[str | os.PathLike[str]] = (), topics: Iterable[str] = TOPICS
) -> list[Rewrite]:
    """The passes, then the user's rules, which so get the first try, then the built-in ones."""
    found: dict[str, Rewrite] = {p.name: p for p in PASSES}
    found |= {rule.name: rule for topic in topics for rule in topic_rules(topic)}
    own: dict[str, Rule] = {}
    for path in dict.fromkeys(map(Path, rule_files)):
        for rule in read_rules(path):
            if rule.name in own or isinstance(found.get(rule.name), Pass):
                other = own[rule.name].location if rule.name in own else "a built-in pass"
                raise RuleError(f"{rule.location}: the name {rule.name} is taken by {other}")
            own[rule.name] = replace(rule, topic="user") if rule.topic in OPTION_TOPICS else rule
    # A user's rule takes the place of a built-in one of its name, so a new release cannot break their file.
    rest = [r for r in found.values() if r.name not in own]
    return [*rest[: len(PASSES)], *own.values(), *rest[len(PASSES) :]]


def select(
    select: Sequence[str] = (),
    ignore: Sequence[str] = (),
    rule_files: Sequence[str | os.PathLike[str]] = (),
    lowers: bool = True,
) -> Selection:
    """Each word is a name, topic, tag, standing, `passes`, `default` or `all`.

    A topic or a standing does not select its opt-in rules. Without `lowers`, a plain rewrite is spared
    reading the rules for targets and older opsets.
    """
    is_plain = not (lowers or select or ignore or rule_files)
    known = everything(rule_files, [topic for topic in TOPICS if not is_plain or TOPICS[topic] in SWEEPS])
    wanted, unwanted = (
        {w.strip() for item in items for w in item.split(",")} - {""} for items in (select, ignore)
    )
    _check_words(wanted | unwanted, known)
    if options := sorted(wanted & {w for r in known if r.topic in OPTION_TOPICS for w in (r.name, r.topic)}):
        topic = next(r.topic for r in known if options[0] in (r.name, r.topic))
        raise UsageError(f"{options[0]} changes what the model computes; ask for it with --{topic}")
    promotions = {r.name for r in known if isinstance(r, Rule) and phase_of(r) is Phase.PROMOTE_TYPES}
    if parts := sorted(unwanted & promotions):
        raise UsageError(f"{parts[0]} cannot be ignored by itself; use --ignore {PROMOTE_TYPES.name}")
    chosen, offered, kinds = [], [], _kinds_among(wanted | unwanted, known)
    for rewrite in known:
        labels = _labels(rewrite, kinds)
        if labels & unwanted or rewrite.topic in OPTION_TOPICS:
            continue
        asking = {"all", rewrite.name, *rewrite.tags & OPT_IN} if _is_opt_in(rewrite) else labels
        if asking & (wanted or {"default"}) or rewrite is PROMOTE_TYPES or phase_of(rewrite) is Phase.LOWER:
            chosen.append(rewrite)
        elif not wanted and isinstance(rewrite, Rule):
            offered.append(rewrite)
    return Selection(tuple(chosen), tuple(offered))


def proved_firings(fired: Mapping[str, int], selection: Selection) -> int:
    """How many of these firings were by proved rules. No pass is proved, except through its rules."""
    # These topics can fire without being selected, also where a user's rule has the same name.
    is_usual = fired.keys() <= {rewrite.name for rewrite in selection.chosen if not is_users(rewrite)}
    unasked = [
        rule for topic in ("kernels", *(() if is_usual else OPTION_TOPICS)) for rule in topic_rules(topic)
    ]
    behind: dict[str, list[Rule]] = {}
    if PROMOTE_TYPES.name in fired:
        behind[PROMOTE_TYPES.name] = [*topic_rules("types")]
    for rule in dict.fromkeys([*selection.chosen, *unasked]):
        if isinstance(rule, Rule):
            behind.setdefault(rule.name, []).append(rule)
    return sum(
        count
        for name, count in fired.items()
        if name in behind and all(standing_of(rule).level == "proved" for rule in behind[name])
    )


@dataclass(frozen=True)
class Entry:
    """A rule or pass as `graphopt rules` and the reference describe it. A pass has no text or standing."""

    name: str
    topic: str
    tags: tuple[str, ...]
    doc: str
    text: str
    promise: str
    when: str
    standing: str
    standing_detail: str


def describe(word: str | None = None, rule_files: Iterable[str | os.PathLike[str]] = ()) -> list[Entry]:
    """The one with this name, or those with this topic, tag or standing, or all."""
    known = everything(rule_files)
    _check_words({word} if word else set(), known)
    kinds = _kinds_among({word or "all"}, known)
    found = [r for r in known if r.name == word] or [r for r in known if (word or "all") in _labels(r, kinds)]
    return [
        Entry(
            r.name,
            r.topic,
            tuple(sorted(r.tags)),
            r.doc,
            r.text if isinstance(r, Rule) else "",
            _promise(r),
            f"with --{r.topic}"
            if r.topic in OPTION_TOPICS
            else f"where {'--target' if r.tags & OPT_IN else '--target or --opset'} needs it"
            if phase_of(r) is Phase.LOWER
            else f"with --target {r.topic}; --ignore {r.name} turns it off"
            if phase_of(r) is Phase.TUNE
            else f"with --select default,{r.name}"
            if _is_opt_in(r)
            else f"by default; --ignore {_switch(r).name} turns it off",
            *(astuple(standing_of(r)) if isinstance(r, Rule) else ("", "")),
        )
        for r in found
    ]


def _promise(rewrite: Rewrite) -> str:
    if stabilizes(rewrite):
        return "the same result but for rounding, wherever that was finite"
    tags = "; ".join(TAGS[tag] for tag in sorted(rewrite.tags - {DEFAULT}))
    return tags or "the same bits, with any NaN counting as equal"


def _switch(rewrite: Rewrite) -> Rewrite:
    return PROMOTE_TYPES if phase_of(rewrite) is Phase.PROMOTE_TYPES else rewrite


def _is_opt_in(rewrite: Rewrite) -> bool:
    return (
        rewrite.opt_in
        if isinstance(rewrite, Pass)
        else bool(rewrite.tags & OPT_IN and DEFAULT not in rewrite.tags)
    )


def _kinds_among(words: set[str], known: list[Rewrite]) -> frozenset[str]:
    return (KINDS & words) - {word for rewrite in known for word in (rewrite.name, rewrite.topic)}


def _labels(rewrite: Rewrite, kinds: frozenset[str] = frozenset()) -> set[str]:
    """The words that name a rewrite. Of `KINDS` only those in `kinds` count, since a standing takes time."""
    default = not _is_opt_in(rewrite) and rewrite.topic not in OPTION_TOPICS
    labels = {"all", rewrite.name, rewrite.topic, *rewrite.tags, *["default"] * default}
    if kinds:
        labels |= kinds & {standing_of(rewrite).level if isinstance(rewrite, Rule) else "passes" * default}
    return labels


def _check_words(words: set[str], known: list[Rewrite]) -> None:
    valid = set(TAGS).union(KINDS, *map(_labels, known))
    if unknown := sorted(words - valid):
        hint = suggestion(unknown[0], valid) or "; `graphopt rules` lists them"
        raise UsageError(f"there is no rule, topic or tag called {unknown[0]!r}{hint}")
