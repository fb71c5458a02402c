"""Compute a node by its meaning, through the prover's own calls and theories."""

import math
from contextlib import closing
from fractions import Fraction

import numpy as np
import z3

from graphopt.graph.dtypes import FLOATS, DType
from graphopt.graph.meanings.call import Output
from graphopt.graph.meanings.elements import constant
from graphopt.graph.meanings.sizes import widened
from graphopt.graph.shapes.facts import UnknownError
from graphopt.proofs.solver import reals
from graphopt.proofs.solver.calls import Call, Case, InvalidError
from graphopt.proofs.solver.ieee import Ieee
from graphopt.proofs.solver.paths import Explorer
from graphopt.proofs.solver.reals import Real, Reals
from graphopt.proofs.solver.tensors import Tensor

_MAX_RANK = 6
#: The true values of what the prover takes for unknown functions.
FUNCTIONS = {
    **{name: getattr(np, name.lower()) for name in ("Ceil", "Cos", "Cosh", "Exp", "Expm1", "Floor", "Log", "Log1p")},
    **{name: getattr(np, name.lower()) for name in ("Round", "Sin", "Sinh", "Sqrt", "Tan", "Tanh")},
    **{f"A{name}": getattr(np, f"arc{name}") for name in ("cos", "cosh", "sin", "sinh", "tan", "tanh")},
    "Erf": math.erf,
    "Mod": np.fmod,
    "Pow": np.power,
}  # fmt: skip


def element(number, dtype):
    return constant(float(number) if dtype in FLOATS else int(number), dtype)


def rational(number):
    return z3.RealVal(str(Fraction(number)))


class Bits(Ieee):
    """`Ieee`, simplified at each step. What stays open is what a meaning leaves to the kernel."""

    def __init__(self):
        super().__init__(is_rough=False)
        self._results = {}

    def _translate(self, element, args):
        return z3.simplify(super()._translate(element, args))

    def function(self, name, args, types, dtype):
        """Operands are numerals here, so equal ones are one object."""
        key = name, *(arg.get_id() for arg in args)
        return self._results.setdefault(key, (self.variable(f"result {len(self._results)}", dtype), args))[0]

    def allows(self, claims):
        whole = z3.simplify(z3.And(*map(self, claims)))
        if z3.is_true(whole) or z3.is_false(whole):
            return z3.is_true(whole)
        solver = z3.SimpleSolver()
        solver.add(whole, *self.facts)
        return solver.check() == z3.sat


class OpenError(Exception):
    """The element is not fixed over the reals."""


class Numbers(Reals):
    """`Reals`, evaluated at each step, with the true values of its unknown functions and constants."""

    def __init__(self, choice):
        """`choice` is the value of every flag, and tells the two signs of a zero divisor apart."""
        super().__init__((), has_range=False)
        self.choice = choice
        solver = z3.SimpleSolver()
        solver.add(*(z3.Real(name) == rational(number) for name, number in reals._IRRATIONAL.items()))
        solver.check()
        self._model = solver.model()

    def __call__(self, element):
        if element.op == "Choose":  # the branch that is not taken may be open
            return self(element.args[1 if z3.is_true(self(element.args[0])) else 2])
        return super().__call__(element)

    def _translate(self, element, args):
        found = super()._translate(element, args)
        if not isinstance(found, Real):
            return self._model.eval(found, True)
        nan, inf = (
            x if isinstance(x, bool) else z3.is_true(self._model.eval(x, True))
            for x in (found.nan, found.inf)
        )
        return Real(self._model.eval(found.number, True), nan, inf)

    def variable(self, name, dtype):
        if dtype is not DType.BOOL:
            raise OpenError
        return z3.BoolVal(self.choice)

    def _div(self, a, b):
        return super()._div(Real(-a.number, a.nan, a.inf) if self.choice and b.zero is True else a, b)

    def _real_function(self, name, x):
        self.uses.setdefault(name, [])
        found = self._true(name, Real(self._model.eval(x, True)))
        return rational(found if math.isfinite(found) else 1)

    def unknown(self, element, args):
        if (name := element.label or element.op) not in FUNCTIONS or element.type not in FLOATS:
            raise OpenError
        found = self._true(name, *args)
        return Real(rational(found)) if math.isfinite(found) else self._constant(found)

    def _true(self, name, *args):
        with np.errstate(all="ignore"):
            return float(FUNCTIONS[name](*map(self.number, args)))

    def number(self, x):
        if not isinstance(x, Real):
            return z3.is_true(x)
        found = float(x.number.as_fraction())
        return math.nan if x.nan else math.copysign(math.inf, found) if x.inf else found


def tensor(case, array, hides_rank=False):
    """With `hides_rank`, the sizes come after some 1s, as they do where a proof serves all ranks at once."""
    dtype = DType.of(array)

    def at(index):
        index = tuple(map(int, widened(index, array.ndim, 0)))
        assert all(0 <= i < size for i, size in zip(index, array.shape, strict=True)), f"it reads at {index}"
        return element(array[index], dtype)

    if not hides_rank:
        return Tensor(case.store, case.fixed(dtype), Output(array.shape, at))
    case.path.assume((rank := case.path.size("rank")) == array.ndim)
    return Tensor(case.store, case.fixed(dtype), Output(widened(array.shape, _MAX_RANK, 1), at, rank))


def _call(node, path, is_exact, hides_rank):
    case = Case(path, _MAX_RANK, is_exact)
    case.opset.keep([node.opset])
    case.folds.unrolled = True
    path.holds = lambda premise: z3.is_true(BITS(premise))

    def given(x):
        return tensor(case, x, hides_rank) if isinstance(x, np.ndarray) else x

    attrs = {name: given(x) for name, x in node.attrs.items()}
    return Call(
        case, node.op, [*map(given, node.inputs)], attrs, False, count=node.count, options=node.options
    )


def computed(node, is_exact, hides_rank=False):
    """For each output its type, shape and elements in order. None if the meaning calls the node invalid."""
    with closing(_EXPLORER.paths()) as paths:
        for path in paths:  # a requirement of every element is checked at each on a path of its own
            try:
                _call(node, path, is_exact, hides_rank).run()
            except (InvalidError, UnknownError):
                return None
    with closing(_EXPLORER.paths()) as paths:
        outputs = _call(node, next(paths), is_exact, hides_rank).run()
        return [_read(x, hides_rank) for x in outputs]


def _read(x, is_viewed):
    shape = tuple(map(int, x.shape))
    return x.type, shape, x.items(math.prod(shape)) if is_viewed else [*map(x.at, np.ndindex(shape))]


BITS = Bits()
_EXPLORER = Explorer(math.inf)
