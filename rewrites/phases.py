"""The order of the work, and the reasons for it."""

from enum import IntEnum, auto


class Phase(IntEnum):
    #: Sizes and kept names are fixed first, so that every later phase sees them.
    INTERFACE = auto()
    #: No later phase looks inside a function.
    INLINE = auto()
    #: A newer opset has more operators for casts and guards, so a move to one comes before them.
    RAISE_OPSET = auto()
    #: Every later phase takes the types to be valid.
    PROMOTE_TYPES = auto()
    #: Guards are added before any simplification, which could hide a node from them.
    CHANGE_MEANING = auto()
    #: A move to an older opset comes after the guards, and before rules that depend on the opset.
    LOWER_OPSET = auto()
    #: A dead reader would keep a rule from firing.
    PRUNE = auto()
    #: Sweeps repeat until nothing fires. The next two phases add their rules to the same sweeps.
    SIMPLIFY = auto()
    #: A fusion's pattern is written for the simplest form of the graph.
    FUSE = auto()
    #: Folding a scale or a bias into weights would hide a part of a fusion's pattern.
    FOLD_WEIGHTS = auto()
    #: A sweep would fold a tied weight's Transpose, and merged layers would hide from rules for one layer.
    SHARE = auto()
    #: Ranges are measured on the graph that is written, and a fused operator needs fewer casts.
    PRECISION = auto()
    #: No other rule knows a runtime's own operators, or the forms that steer it.
    TUNE = auto()
    #: What a target takes depends on the final nodes and their types. A move to an older opset lowers nodes
    #: too.
    LOWER = auto()
    #: Declared shapes must hold for the final graph.
    DECLARE = auto()
    #: These passes leave false shapes behind, so nothing that reads shapes may follow them.
    STEER_RUNTIME = auto()


#: The phases that `simplify` runs in sweeps.
SWEEPS = (Phase.SIMPLIFY, Phase.FUSE, Phase.FOLD_WEIGHTS)

#: The phase of each built-in rule file. At a node, rules are tried in this order, after the user's.
TOPICS = {
    "algebra": Phase.SIMPLIFY,
    "attention": Phase.FUSE,
    "casts": Phase.SIMPLIFY,
    "clamps": Phase.SIMPLIFY,
    "fusion": Phase.FUSE,
    "kernels": Phase.SIMPLIFY,
    "layout": Phase.SIMPLIFY,
    "linear": Phase.FOLD_WEIGHTS,
    "logic": Phase.SIMPLIFY,
    "lower": Phase.LOWER,
    "lower-layers": Phase.LOWER,
    "lower-movement": Phase.LOWER,
    "nan": Phase.SIMPLIFY,
    "noop": Phase.SIMPLIFY,
    "onnxruntime": Phase.TUNE,
    "propagate-nan": Phase.CHANGE_MEANING,
    "range": Phase.CHANGE_MEANING,
    "sanitize-relu": Phase.CHANGE_MEANING,
    "sequences": Phase.SIMPLIFY,
    "slices": Phase.SIMPLIFY,
    "stabilize": Phase.CHANGE_MEANING,
    "types": Phase.PROMOTE_TYPES,
}
