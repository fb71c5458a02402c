"""Near misses of a case: the same model with one size, number, attribute, type or operand changed."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from random import Random
from typing import Any, TypeAlias

import numpy as np

from graphopt.graph.dtypes import FLOATS, INTEGERS, Array, DType
from graphopt.graph.ir import Node, Port, Value, constant
from graphopt.graph.records import REDUCTIONS
from graphopt.graph.shapes.facts import UnknownError, require
from graphopt.graph.signatures import signature_of, versions
from graphopt.graph.tensor import Tensor
from graphopt.proofs import landmarks, samples
from graphopt.proofs.attributes import other_attribute
from graphopt.proofs.cases import Case, Sizes
from graphopt.proofs.numbers import other_array, other_indices
from graphopt.proofs.operands import ALL_DTYPES, END, PROPOSALS
from graphopt.rewrites.language.syntax import OPT_IN, Constant, Literal, Name, Operator, Rule, parts
from graphopt.rewrites.language.terms import Variable, subterms

#: A change that is ready to be made, and how likely it is to be chosen.
_Change: TypeAlias = tuple[Callable[[], object], float]

#: The last opset before an operator changed its form or meaning, and some later ones.
_OPSETS = (9, 10, 11, 11, 12, 12, 13, 17, 18, 19, 21, 23, 24)
_WIDENING = DType.FLOAT32, DType.FLOAT64
_MAX_RANK = 6


class Mutator:
    """Changes cases of one rule, most often where its left side leaves something free."""

    def __init__(self, rule: Rule, rng: Random, empty: bool) -> None:
        self.rng, self.empty, self.numbers = rng, empty, landmarks.of_rule(rule)
        #: A constant is an input too, as far as the tags are concerned.
        self.finite = bool(rule.tags & OPT_IN)
        patterns = parts(rule.pattern)
        self.operators = [part for part in patterns if isinstance(part, Operator)]
        self.literals = {part.value for part in patterns if isinstance(part, Literal)}
        self.wants_constants = any(isinstance(part, Constant) for part in patterns)
        terms = [rule.replacement, *(term for name, term in rule.clauses if name)]
        self.used = {part.name for term in terms for part in subterms(term) if isinstance(part, Variable)}
        self.lengths = landmarks.sizes_near(self.numbers)

    def mutated(self, case: Case, count: int) -> Case | None:
        """A copy with so many changes, or None if they make it plainly invalid."""
        case = case.copy()
        try:
            for _ in range(count):
                changes, weights = zip(*self._changes(case), strict=True)
                with np.errstate(all="ignore"):
                    self.rng.choices(changes, weights)[0]()
            _fit_kernels(case)
            case.settle()
        except UnknownError:
            return None
        return case

    def loosened(self, case: Case) -> Case | None:
        """A copy whose inputs have only dynamic sizes, or no known rank.

        The engine refuses a right side whose shape it can see to be wrong, which hides the fault until a
        model says less about its shapes.
        """
        case, roll = case.copy(), self.rng.random()
        for value in (v for v in case.model.graph.inputs if v.name not in case.fixed):
            if roll < 0.4:
                self._hide_rank(case, value)
                continue
            shape = tuple(d or 1 for d in case.shapes[value.name])
            # Equal lengths share a name, so that the inputs still fit each other when the sizes vary.
            case.sizes |= {f"s{d}": d for d in shape if isinstance(d, int)}
            self._set_shape(case, value, tuple(f"s{d}" if isinstance(d, int) else d for d in shape))
        try:
            case.settle()
        except UnknownError:
            return None
        return case

    def _changes(self, case: Case) -> Iterator[_Change]:
        graph = case.model.graph
        yield partial(self._resize_everywhere, case), 2.5
        yield partial(self._rerank_everywhere, case), 1
        yield partial(self._retype_everywhere, case), 2
        yield partial(self._change_opset, case), 1
        for value in (v for v in graph.inputs if v.name not in case.fixed):
            yield partial(self._reshape, case, value), 1.5
            yield partial(self._hide_rank, case, value), 0.3
            yield partial(self._retype, case, [value], value.dtype), 0.2
            yield partial(self._freeze, case, value), 0.2
        for value in case.model.constants():
            weight = 0.15 if self._is_literal(value) else 1.0
            yield partial(self._change_values, case, value), 3 * weight
            yield partial(self._reshape, case, value), 0.3 if case.is_argument(value) else 1.5 * weight**0.5
            yield partial(self._thaw, case, value), weight * (0.1 if self.wants_constants else 0.4)
        for node in graph.nodes:
            for name, kind in self._free_attributes(node, case.model.opset).items():
                yield (
                    partial(self._change_attribute, case, node, name, kind),
                    4 if self._is_ignored(node, name) else 1.5,
                )
            if node.op in PROPOSALS and len(node.inputs) > 1:
                yield partial(self._redraw_arguments, case, node), 1.5
            if others := sorted({op for p in self._patterns(node) for op in p.ops} - {node.qualified}):
                yield partial(self._change_operator, node, others), 1
            if len(node.inputs) > 1 or node.op in REDUCTIONS:
                yield partial(self._change_operand, case, node), 1.5 / len(graph.nodes) ** 0.5

    def _patterns(self, node: Node) -> list[Operator]:
        return [pattern for pattern in self.operators if node.qualified in pattern.ops]

    def _is_ignored(self, node: Node, name: str) -> bool:
        """Whether the left side takes any value for the attribute, and the right side cannot hand it on."""
        for pattern in self._patterns(node):
            part = pattern.keywords.get(name)
            if (isinstance(part, Name) and part.name not in self.used) or (
                part is None and pattern.rest == "_"
            ):
                return True
        return False

    def _is_literal(self, value: Value) -> bool:
        """Whether the left side probably asks for just this constant."""
        flat = _array(value).ravel()[:9].tolist()
        return tuple(flat) in self.literals or (len({*flat}) == 1 and flat[0] in self.literals)

    def _free_attributes(self, node: Node, opset: int) -> dict[str, str]:
        """Their kinds, by name."""
        if (schema := signature_of(node, opset)) is None:
            return {name: "FLOAT" for name, given in node.attrs.items() if isinstance(given, float)}
        patterns = self._patterns(node)
        return {
            name: attribute.kind
            for name, attribute in schema.attrs.items()
            if not patterns
            or any(
                not isinstance(p.keywords[name], Literal) if name in p.keywords else p.rest for p in patterns
            )
        }

    def _other_size(self, case: Case, size: int | str, static: bool) -> int | str:
        now = case.usual_sizes().get(size, 3) if isinstance(size, str) else size
        roll = self.rng.random()
        if roll < 0.3 and not static:
            name = f"d{len(case.sizes)}"
            case.sizes[name] = now
            return name
        if roll < 0.45 and self.lengths:
            return self.rng.choice(self.lengths)
        if roll < 0.5 and static and self.empty:
            return 0
        present = [d for shape in case.shapes.values() for d in shape if isinstance(d, int) or not static]
        return self.rng.choice([d for d in (1, 1, 1, 2, 3, 5, 7, now + 1, now * 2, *present) if d != size])

    def _resize_everywhere(self, case: Case) -> None:
        """One length becomes another in every operand, and perhaps in the sizes that constants state."""
        require(present := [d for shape in case.shapes.values() for d in shape])
        old = self.rng.choice(present)
        new = self._other_size(case, old, static=False)
        is_stated = self.rng.random() < 0.7
        for value in _leaves(case):
            if not case.is_argument(value):
                if value.const is None or isinstance(new, int):
                    self._set_shape(case, value, tuple(new if d == old else d for d in _shape(case, value)))
            elif value.const is not None and is_stated and isinstance(new, int):
                _set_array(
                    value, np.where(_array(value) == old, new, _array(value)).astype(value.dtype.numpy)
                )

    def _other_rank(self) -> Callable[[Sizes], Sizes]:
        size = self.rng.choice((1, 1, 2, 3))
        edits: list[Callable[[Sizes], Sizes]] = [
            lambda shape: (size, *shape),
            lambda shape: (*shape, size),
            lambda shape: (*(2, 1, size, 2, 1)[len(shape) :], *shape),
            lambda shape: shape[1:],
            lambda shape: shape[:-1],
        ]
        return self.rng.choice(edits)

    def _rerank_everywhere(self, case: Case) -> None:
        edit = self._other_rank()
        for value in case.model.graph.inputs:
            if value.name not in case.fixed:
                self._set_shape(case, value, edit(_shape(case, value)))

    def _reshape(self, case: Case, value: Value) -> None:
        """One operand gets another length, another rank, or a shape that broadcasts with another operand."""
        shape, roll = _shape(case, value), self.rng.random()
        if roll < 0.4 and shape:
            axis = self.rng.randrange(len(shape))
            size = self._other_size(case, shape[axis], static=value.const is not None)
            shape = (*shape[:axis], size, *shape[axis + 1 :])
        elif roll < 0.6:
            shape = self._other_rank()(shape)
        elif roll < 0.7:
            shape = self.rng.choice((shape[::-1], (1,) * self.rng.randint(0, 5)))
        else:
            shapes = [*case.shapes.values(), *(_static(n.output) for n in case.model.graph.nodes)]
            other = self.rng.choice(shapes)
            shape = tuple(
                d if self.rng.random() < 0.6 else 1 for d in other[self.rng.randint(0, len(other)) :]
            )
        self._set_shape(case, value, shape)

    def _set_shape(self, case: Case, value: Value, shape: Sizes) -> None:
        require(len(shape) <= _MAX_RANK)
        if value.const is None:
            require(0 not in shape and value.name not in case.fixed)
            case.shapes[value.name] = shape
            if _port(case, value).shape is not None:
                _declare(case, value, shape=shape)
        elif shape != value.const.shape:
            sizes, now = tuple(d if isinstance(d, int) else 1 for d in shape), _array(value)
            require(np.prod(sizes, dtype=float) <= 2 * landmarks.LONGEST)
            is_free = now.size == 1 and not (self._is_literal(value) or case.is_argument(value))
            if is_free and self.rng.random() < 0.6:
                _set_array(value, samples.ordinary(value.dtype, sizes, self._generator()))
            else:
                _set_array(value, np.resize(now, sizes))

    def _generator(self) -> np.random.Generator:
        return np.random.default_rng(self.rng.getrandbits(32))

    def _hide_rank(self, case: Case, value: Value) -> None:
        _declare(case, value, shape=None)

    def _retype_everywhere(self, case: Case) -> None:
        require(data := [value for value in _leaves(case) if not case.is_argument(value)])
        old = self.rng.choice(data).dtype
        new = self._retype(case, [value for value in data if value.dtype is old], old)
        for node in case.model.graph.nodes if self.rng.random() < 0.7 else ():
            for name, given in node.attrs.items():
                if name == "to" and given == old:
                    node.attrs[name] = int(new)
                elif isinstance(given, Tensor) and given.dtype is old:
                    node.attrs[name] = Tensor.of(given.array().astype(new.numpy))

    def _retype(self, case: Case, values: list[Value], old: DType) -> DType:
        likely = (DType.FLOAT32, DType.FLOAT64, DType.INT32, DType.INT64)
        new = self.rng.choice([dtype for dtype in (*ALL_DTYPES, *likely) if dtype is not old])
        for value in values:
            if value.const is None:
                require(value.name not in case.fixed)
                _declare(case, value, dtype=new)
                value.dtype = new
            else:
                # By way of its digits, 0.1 becomes the float64 that float32 cannot hold.
                digits = _array(value).astype(str) if (old, new) == _WIDENING else _array(value)
                _set_array(value, digits.astype(new.numpy))
        return new

    def _change_opset(self, case: Case) -> None:
        case.model.opsets[""] = self.rng.choice(_OPSETS)

    def _freeze(self, case: Case, value: Value) -> None:
        require(len(case.model.graph.inputs) > 1 and value.name in case.shapes)
        shape = case.shapes_at(case.usual_sizes())[value.name]
        value.replace_with(constant(Tensor.of(samples.ordinary(value.dtype, shape, self._generator()))))

    def _thaw(self, case: Case, value: Value) -> None:
        array, is_argument = _array(value), case.is_argument(value)
        require(array.size)
        value.replace_with(new := _new_input(case, value.dtype, array.shape))
        if is_argument:
            case.fixed[new.name] = array

    def _change_values(self, case: Case, value: Value) -> None:
        now, reader = _array(value), next(iter(value.uses))
        if not case.is_argument(value):
            new = other_array(now, self.numbers, self.rng, self.finite)
        elif value.dtype in INTEGERS:
            shape = _static(reader.input(0))
            sizes = [len(shape), *shape, *shape, *self.lengths[-4:]]
            new = other_indices(now, sizes, all(node.op == "Slice" for node in value.uses), self.rng)
        else:
            new = now.copy()
            require(new.size)
            new.flat[self.rng.randrange(new.size)] = self.rng.choice((0, 0.5, 1, 1.5, 2, 3))
        # Equal constants change together half of the time, since the left side may want them equal.
        twins = case.model.constants() if self.rng.random() < 0.5 else [value]
        for twin in [v for v in twins if v.dtype is value.dtype and np.array_equal(_array(v), now)] or [
            value
        ]:
            if twin is value or {node.op for node in twin.uses} == {reader.op}:
                _set_array(twin, new)

    def _change_attribute(self, case: Case, node: Node, name: str, kind: str) -> None:
        now = node.attrs.get(name)
        is_dropped = now is not None and not node.domain and self.rng.random() < 0.12
        new = None if is_dropped else other_attribute(node, name, kind, self.numbers, self.rng)
        twins = [n for n in case.model.graph.nodes if name in n.attrs and n.attrs[name] == now]
        for twin in (node, *twins) if self.rng.random() < 0.5 else (node,):
            twin.attrs.pop(name, None)
            if new is not None:
                twin.attrs[name] = new
            if name == "auto_pad" and new not in (None, "NOTSET"):  # a node may have only one of the two
                twin.attrs.pop("pads", None)

    def _redraw_arguments(self, case: Case, node: Node) -> None:
        """Axes, indices and sizes that suit the first operand, where changing one number would not."""
        first, schema = node.input(0), signature_of(node, case.model.opset)
        if first is None or first.shape is None or schema is None:
            raise UnknownError
        proposal = PROPOSALS[node.op](first.shape, self.rng)
        if (
            node.op == "Slice" and self.rng.random() < 0.4
        ):  # a reversal keeps the shape, as doing nothing does
            proposal = {"starts": (-1,), "ends": (-END,), "axes": proposal["axes"][:1], "steps": (-1,)}
        for k, formal in enumerate(schema.inputs):
            if k and isinstance(given := proposal.get(formal.name), int | tuple):
                dtype = first.dtype if formal.type == schema.inputs[0].type else DType.INT64
                node.set_input(k, constant(Tensor.of(np.array(given).astype(dtype.numpy))))
        if "axis" in node.attrs and "axis" in proposal:
            node.attrs["axis"] = proposal["axis"]

    def _change_operator(self, node: Node, others: list[str]) -> None:
        require(versions(node.qualified) and versions(op := self.rng.choice(others)))
        node.op = op
        node.attrs = {name: a for name, a in node.attrs.items() if name in versions(op)[-1].attrs}

    def _change_operand(self, case: Case, node: Node) -> None:
        """Operands swap, or one goes, comes twice, or is no longer shared with another node."""
        inputs, roll = [*node.inputs], self.rng.random()
        require(inputs)
        k = self.rng.randrange(len(inputs))
        old = inputs[k]
        if roll < 0.25:
            inputs[0], inputs[k] = inputs[k], inputs[0]
        elif roll < 0.5:
            inputs[k or -1] = None
            while inputs and inputs[-1] is None:
                inputs.pop()
        elif old is None or case.is_argument(old):
            raise UnknownError
        elif roll < 0.65:
            inputs.append(old)
        elif roll < 0.8:
            require(alike := [v for v in _leaves(case) if v.dtype is old.dtype and v is not old])
            inputs[k] = self.rng.choice(alike)
        elif old.const is not None:
            inputs[k] = constant(Tensor.of(other_array(_array(old), self.numbers, self.rng, self.finite)))
        else:
            require(old.dtype and old.shape is not None)
            inputs[k] = _new_input(case, old.dtype, _static(old) if old.producer else _shape(case, old))
        node.set_inputs(inputs)


def _leaves(case: Case) -> list[Value]:
    return [*case.model.graph.inputs, *case.model.constants()]


def _array(value: Value) -> Array:
    assert value.const is not None
    return value.const.array()


def _set_array(value: Value, array: Array) -> None:
    value.const = Tensor.of(array)
    value.dtype, value.shape, value.elements = value.const.dtype, value.const.shape, None


def _shape(case: Case, leaf: Value) -> Sizes:
    return case.shapes[leaf.name] if leaf.const is None else leaf.const.shape


def _static(value: Value | None) -> tuple[int, ...]:
    """A value's shape, with a guess for each dynamic size."""
    return tuple(d if isinstance(d, int) else 3 for d in (value and value.shape) or ())


def _port(case: Case, value: Value) -> Port:
    return case.model.graph.input_ports[case.model.graph.inputs.index(value)]


def _declare(case: Case, value: Value, **changes: Any) -> None:
    graph = case.model.graph
    graph.input_ports[graph.inputs.index(value)] = replace(_port(case, value), **changes)


def _new_input(case: Case, dtype: DType, shape: Sizes) -> Value:
    require(0 not in shape)
    name = next(name for k in range(len(case.shapes) + 1) if (name := f"input{k}") not in case.shapes)
    case.shapes[name] = shape
    return case.model.graph.add_input(Port(name, dtype, shape))


def _fit_kernels(case: Case) -> None:
    """A convolution's `kernel_shape` must be that of its weights."""
    for node in case.model.graph.nodes:
        weights = node.input(1)
        if "kernel_shape" in node.attrs and weights and not weights.producer and weights.dtype in FLOATS:
            sizes = _shape(case, weights)[2:]
            require(sizes and all(isinstance(d, int) for d in sizes))
            node.attrs["kernel_shape"] = sizes
