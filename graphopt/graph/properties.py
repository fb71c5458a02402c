"""What a record can say of an operator. The records themselves are in `records.py` and `aten.py`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, Flag, auto
from typing import Any

from graphopt.graph.dims import Shape
from graphopt.graph.dtypes import DType
from graphopt.graph.ir import Node
from graphopt.graph.meanings.call import Meaning
from graphopt.graph.ranges.step import RangeFunction

#: Gives the shape of every output, or a list with the shapes of the first few.
ShapeFunction = Callable[[Node], Shape | list[Shape]]
#: The name of a native kernel's activation, and its parameters.
Form = tuple[str, Mapping[str, float]]


class Kind(Enum):
    """How the result follows from the operands. The first six need no shape function."""

    UNARY = "one input, and each element of the result depends on that element alone"
    PARAMETRIC = "elementwise on its first input; the others are bounds or slopes"
    BROADCASTING = "elementwise, over operands that are all broadcast together"
    COMPARISON = "broadcasting, and gives bool"
    REDUCTION = "folds the given axes into one number each"
    NORMALIZATION = "rescales its first input by that input's own statistics"
    VIEW = "changes the shape, and keeps the elements in order"
    REARRANGEMENT = "gives every element of its first input, in another order or several times"
    SELECTION = "gives elements of its operands, or zero"
    HEAVY = "far dearer than a pass over its input, so a rewrite never computes one twice"
    POOL = "folds each window of an image into one number"
    QUANTIZER = "converts between floats and scaled integers"
    RANDOM = "draws random numbers"
    CONTROL = "runs a subgraph"
    CONTAINER = "packs or unpacks a sequence or an optional"
    OTHER = "none of these"


class Promotion(Enum):
    """Which type the operands are cast to when they disagree. `rules/types.rules` applies it.

    The operands are the inputs that have the type of the operator's data. Its other inputs are arguments:
    conditions, indices and scales, which take the type that the operator asks for.
    """

    DEFAULT = "the operands' common type"
    INT_TO_FLOAT = "the common type, or float32 if that is no float"
    ACCUMULATING = "the common type, or int64 if that is no float"
    LOGICAL = "bool: whatever is not zero is true"
    FIRST = "the type of the first operand"
    NORMALIZING = "like int-to-float, but a half-precision input with float32 weights keeps its type"
    ROUNDING = "the operand's type: integers are whole already"
    ARGUMENTS = "none: quantized data and sizes are never promoted"
    OPAQUE = "none: the operator takes any value as it is"


class Trait(Flag):
    NONE = 0
    #: With two operands, it gives the same value either way round.
    COMMUTATIVE = auto()
    #: It only adds, subtracts or averages.
    ADDITIVE = auto()
    #: It only hands on elements of its operands, though its kind does not say so.
    MOVES = auto()
    #: It picks an operand or changes its sign, and so rounds nothing.
    EXACT = auto()
    #: The last digit of an operand can change the result by a whole step.
    STEPPED = auto()
    PERIODIC = auto()
    #: It sums or multiplies any number of terms, so its result can be far larger than each.
    ACCUMULATES = auto()
    #: A window slides along its input, which therefore has a smallest size.
    WINDOWED = auto()
    #: It is a layer whose other inputs are learned weights.
    WEIGHTED = auto()
    #: Its float operands are coordinates, counts or phases, which need all of float32's digits.
    COORDINATES = auto()
    #: It tests, selects or discards, so a NaN or Inf that ends here was meant to.
    ABSORBS_NAN = auto()
    #: onnxruntime loses a NaN here, depending on where the NaN is.
    DROPS_NAN = auto()
    #: It gives the right limit for an infinite operand.
    LIMIT_AT_INF = auto()
    #: An element far below the others has no effect, which is how attention masks work.
    MASKABLE = auto()
    #: Its first input may have any type, whatever type the result has.
    ANY_TYPE = auto()
    #: Its result's type is tied to an attribute or a bit pattern, and cannot follow its operands.
    FIXED_TYPE = auto()
    #: All its inputs are operands for promotion, though a valid node may mix types among them.
    PROMOTES_ALL = auto()
    #: onnxruntime may fold it. That holds for the elementwise kinds and reductions without saying so.
    FOLDS = auto()
    #: It gives its first operand in another type.
    CONVERTS = auto()
    #: It reads its operand's shape, and none of its elements.
    READS_SHAPE = auto()
    #: It reads its operand's bits, and not the numbers that they stand for.
    READS_BITS = auto()
    #: It gives evenly spaced numbers, such as the positions along an axis.
    COUNTS = auto()
    #: It makes an image or a signal larger, which undoes earlier strides.
    UPSAMPLES = auto()
    #: It is `max(x, 0)`, which `--sanitize-relu` guards.
    RECTIFIES = auto()


class Use(Enum):
    """What an input is for, which decides the values that the check makes up for it."""

    CARRIED = "its elements come out as they went in, as input 0 does in the kinds that only move data"
    CONDITION = "it chooses among the other inputs"
    SIZE = "it sets a size or a trip count"
    SHAPE = "it is the new shape of input 0"
    CLASS = "it picks one of as many classes as input 1 says"
    START = "an axis or a first position, for which 0 is valid in any tensor"
    LENGTH = "how much of an axis is used"
    POSITIVE = "numbers between 0 and 1 are safe for it, and others may not be"


class Special(Flag):
    """The values that are no finite number."""

    NONE = 0
    NAN = auto()
    POSINF = auto()
    NEGINF = auto()
    INF = POSINF | NEGINF
    ANY = NAN | INF


@dataclass(frozen=True, slots=True)
class TypeAttribute:
    """The attribute that names the result's type; else the input that it is like; else a default."""

    name: str
    like: int | None = None
    default: DType = DType.UNKNOWN


@dataclass(frozen=True, slots=True)
class Operator:
    kind: Kind
    #: It counts only for a standard operator, whose signature says which inputs share a type.
    promotion: Promotion = Promotion.OPAQUE
    traits: Trait = Trait.NONE
    #: Without one, the shape follows from the kind or stays unknown.
    shape: ShapeFunction | None = None
    #: Without one, the result's type follows from the signature, or is that of the first input.
    dtype: TypeAttribute | None = None
    #: For a function that makes no NaN or Inf of its own: those that it can hand on.
    passes: Special | None = None
    #: By input position.
    uses: Mapping[int, Use] = field(default_factory=dict)
    #: For each input that holds indices, the input whose rows they pick.
    indices: Mapping[int, int] = field(default_factory=dict)
    #: The ranks that its inputs may have, by position, where ONNX's checker overlooks a wrong one.
    ranks: Mapping[int, tuple[int, ...]] = field(default_factory=dict)
    #: For an elementwise operator, the numpy function of its inputs that it computes.
    function: Callable[..., Any] | None = None
    #: For an activation: takes its attributes and then its further inputs as numbers, and gives the native
    #: kernel that computes it. It gives None, or the call fails, where no kernel has such parameters.
    activation: Callable[..., Form | None] | None = None
    #: Where to look for an activation that is written as several nodes: its input may lie this many nodes
    #: before this one. In `0.5 * x * (1 + Erf(x / k))` it lies one node before the Erf.
    depth: int | None = None
    #: What it computes, for the proofs of rules.
    meaning: Meaning | None = None
    #: Bounds its results by its operands' bounds. Without it they may be anything.
    range: RangeFunction | None = None
    #: For an ATen operator, the names of the arguments that the positions above stand for.
    arguments: tuple[str, ...] = ()

    @property
    def moves(self) -> bool:
        """Whether every element of the result is an element of an operand, or zero."""
        return self.kind in (Kind.VIEW, Kind.REARRANGEMENT, Kind.SELECTION) or Trait.MOVES in self.traits

    def use(self, index: int) -> Use | None:
        return self.uses.get(index, Use.CARRIED if index == 0 and self.moves else None)
