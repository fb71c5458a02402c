"""Whatever a helper answers, the meaning that the prover states for it must allow, at every size."""

import itertools
import math
import random
from contextlib import closing, suppress

import numpy as np
import pytest

z3 = pytest.importorskip("z3")

from checks import model  # noqa: E402
from concrete import BITS, element, tensor  # noqa: E402
from drawn_nodes import Node, edges, ints  # noqa: E402
from meanings import result_of  # noqa: E402
from models import f32, parse, session  # noqa: E402
from needs import needs_onnxruntime  # noqa: E402

from graphopt.formats.onnx.write import to_proto  # noqa: E402
from graphopt.graph import dims  # noqa: E402
from graphopt.graph.dtypes import FLOATS, DType  # noqa: E402
from graphopt.graph.inference import infer  # noqa: E402
from graphopt.graph.ir import Port, Value, constant  # noqa: E402
from graphopt.graph.meanings.elements import apply  # noqa: E402
from graphopt.graph.meanings.sizes import equal  # noqa: E402
from graphopt.graph.shapes.facts import UnknownError  # noqa: E402
from graphopt.graph.tensor import Tensor  # noqa: E402
from graphopt.proofs.solver.calls import Case  # noqa: E402
from graphopt.proofs.solver.paths import Explorer, ImpossibleError  # noqa: E402
from graphopt.proofs.solver.right import Evaluator  # noqa: E402
from graphopt.proofs.solver.stated import STATED  # noqa: E402
from graphopt.rewrites.draft import Draft  # noqa: E402
from graphopt.rewrites.helpers import HELPERS  # noqa: E402

current = needs_onnxruntime("1.32", "older kernels treat empty tensors and NaN otherwise")
#: The sizes that the dynamic dimensions take.
RUNS = [dict(zip("ab", sizes, strict=True)) for sizes in [(2, 3), (0, 3), (2, 0), (0, 0), (1, 1), (1, 2)]]
_EXPLORER = Explorer(math.inf)


def real(name, *arguments, draft=None):
    """The helper's answer, or None if it has none."""
    helper = HELPERS[name]
    with suppress(UnknownError):
        read = [parameter.read(given) for parameter, given in zip(helper.parameters, arguments, strict=True)]
        return helper.function(*[draft] * helper.wants_draft, *read)


def allows(name, arguments, accepts):
    """Whether `accepts(answer, arguments, path)` on some path of the stated meaning whose premises hold."""

    def given(x):
        if isinstance(x, list):
            return tuple(map(given, x))
        return tensor(case, x) if isinstance(x, np.ndarray) else x

    with closing(_EXPLORER.paths()) as paths:
        for path in paths:
            case = Case(path, 6, is_exact=True)
            with suppress(ImpossibleError, UnknownError):
                answer = STATED[name](Evaluator(case), *(operands := [*map(given, arguments)]))
                for x in [*case.store.tensors]:  # a premise about an element is made when that is read
                    x.items(math.prod(x.shape))
                if accepts(answer, operands, path) and BITS.allows([*path.premises]):
                    return True
    return False


def gives(name, arguments, expected):
    return allows(name, arguments, lambda answer, *_: answer == expected)


def shapes(seed, count, sizes=(1, 1, 2, 3, "a", "b", 0)):
    draw = random.Random(seed)
    return [tuple(draw.choices(sizes, k=draw.randint(0, 3))) for _ in range(count)]


def symbolic(shape):
    return tuple(dims.symbol("named", size) if isinstance(size, str) else size for size in shape)


def actual(shape, run):
    return tuple(run.get(size, size) for size in shape)


def value(shape):
    made = Value()
    made.dtype, made.shape = DType.FLOAT32, symbolic(shape)
    return made


def counting(shape):
    return np.arange(math.prod(shape), dtype=np.float32).reshape(shape)


def inferred(text, **constants):
    infer(found := model(text, **constants))
    return found.graph


def built(draft, x):
    """What the nodes of a draft give, one after the other."""
    for node in draft.nodes:
        found = result_of(Node(node.op, 18, [x, node.inputs[1].const.array()], node.attrs))
        assert not isinstance(found, str), found
        (x,) = found
    return x


def is_view(name, x, sizes, result):
    def accepts(answer, *_):
        return answer.shape == result.shape and [float(e.label) for e in answer.items(x.size)] == [
            *result.flat
        ]

    return allows(name, [x, sizes], accepts)


@current
@pytest.mark.parametrize("name", ["view", "with_unit_axes"])
def test_a_view_has_the_sizes_that_were_asked_for(name):
    draw, answers = random.Random(0), 0
    for own in shapes(0, 70):
        wanted = [size for size in own if size != 1 or draw.random() < 0.5]
        wanted.insert(draw.randint(0, len(wanted)), 1) if draw.random() < 0.5 else None
        draw.shuffle(wanted) if draw.random() < 0.4 else None
        graph = inferred("(float[] x) => (float[] y) {y = Relu(x)}")
        graph.inputs[0].shape, draft = symbolic(own), Draft(graph.outputs[0].producer, 18)
        if real(name, graph.inputs[0], symbolic(wanted), draft=draft) is not None:
            answers += 1
            for run in RUNS if {"a", "b"} & {*own} else RUNS[:1]:
                x = counting(actual(own, run))
                assert is_view(name, x, actual(wanted, run), built(draft, x)), (own, wanted, run)
    assert answers > 30


_STEPS = ("Identity(x)", "Flatten<axis=0>(x)", "Flatten<axis=1>(x)", "Unsqueeze(x, one)", "Transpose(x)")
_TARGETS = ([-1], [0, -1], [-1, 0], [-1, 2], [0, 0, -1], [0, -1, 1], [2, -1, 0], [0, 1, -1], [1, 0, -1])


@current
def test_a_view_that_replaces_a_reshape_runs_wherever_that_did():
    """Here the helper may keep a -1 beside a size that can be 0."""
    owns, answers = (("a", "b"), ("a", 2, "b"), ("a", "b", 2), (2, "a"), ("a", 1, 4)), 0
    for own, step, target in random.Random(0).sample([*itertools.product(owns, _STEPS, _TARGETS)], 120):
        text = f"(float[{','.join(map(str, own))}] x) => (float[] y) {{m = {step} y = Reshape(m, t)}}"
        graph = inferred(text, **(constants := {"t": ints(target), "one": ints([1])}))
        draft = Draft(graph.outputs[0].producer, 18)
        if real("view", graph.inputs[0], graph.outputs[0].shape, draft=draft) is None:
            continue
        for run in RUNS:
            x = counting(actual(own, run))
            try:
                (y,) = session(parse(text, **constants)).run(None, {"x": x})
            except Exception:
                continue
            answers += 1
            assert is_view("view", x, y.shape, built(draft, x)), (text, target, run)
    assert answers > 100


def matches(name, own, *rest, vector=None):
    """Whether the helper answers. Its nodes must then give what its statement allows, on every run."""
    ports = [("x", own), *[("v", vector)] * (vector is not None)]
    listed = ", ".join(
        f"float{str([*shape]).replace(chr(39), '') if shape else ''} {n}" for n, shape in ports
    )
    infer(whole := model(f"({listed}) => (float[] y) {{y = Relu(x)}}"))
    draft = Draft(whole.graph.outputs[0].producer, 18)
    if (found := real(name, *whole.graph.inputs[::-1], *rest, draft=draft)) is None:
        return False
    whole.graph.set_outputs([(whole.graph.add("Identity", [found]).output, Port("found", found.dtype))])
    whole.graph.sort()
    runner = session(to_proto(whole))
    for run in RUNS:
        feed = {port: counting(actual(shape, run)) for port, shape in ports}
        (y,) = runner.run(None, feed)

        def accepts(answer, *_, y=y):
            same = (
                apply("Same", a, element(b, found.dtype))
                for a, b in zip(answer.items(y.size), y.flat, strict=True)
            )
            return (answer.type, answer.shape) == (found.dtype, y.shape) and BITS.allows([*same])

        assert allows(name, [*[*feed.values()][::-1], *rest], accepts), (name, own, rest, vector, run)
    return True


@current
def test_what_the_helpers_of_lowerings_build_is_what_is_stated():
    for own in [("a", 3), (2, "b"), (2, 1, 3)]:
        assert matches("diagonals", own) and matches("cast_late", own, DType.FLOAT64)
        assert all(matches("positions", own, axis) for axis in (0, -1))
        assert all(
            matches("along", own, axis, vector=v) for axis in (0, -1) for v in [(), (1,), (3,), ("a",)]
        )
    assert not matches("diagonals", (3,)) and not matches("along", (2, 3), 2, vector=(3,))


def test_growth_is_the_wanted_size_or_1():
    answers = 0
    for own, wanted in zip(shapes(1, 150), shapes(2, 150), strict=True):
        if (found := real("growth", value(own), symbolic(wanted))) is not None:
            answers += 1
            for run in RUNS:
                arguments = [counting(actual(own, run)), actual(wanted, run)]
                assert allows("growth", arguments, lambda a, _, path, f=found: path.possible(equal(a, f)))
    assert answers > 20


def test_a_piece_lies_between_its_bounds():
    ends, answers = (0, 1, 2, 3, -1, -2, -9, "a", 2**63 - 1, -(2**63)), 0
    for sizes in [(1, 2), (2, 0, 1), ("a", 2), (2, "a"), ("a", "b"), (1, "a", 1), (0, "a")]:
        pieces = tuple(value((size,)) for size in sizes)
        for bounds in itertools.product(ends, repeat=2):
            if (found := real("piece", pieces, -1, *symbolic(bounds))) is not None:
                answers, k = answers + 1, pieces.index(found)
                for run in RUNS:
                    arguments = [[counting([size]) for size in actual(sizes, run)], -1, *actual(bounds, run)]
                    assert allows("piece", arguments, lambda a, given, _, k=k: a is given[0][k]), (
                        sizes,
                        bounds,
                    )
    assert answers > 30


def test_axes_are_those_of_the_helper():
    lists = [None, *(axes for count in range(3) for axes in itertools.product(range(-3, 3), repeat=count))]
    for shape, listed in itertools.product([(), (2,), (2, 1, 3)], lists):
        if (found := real("axes", value(shape), listed)) is not None:
            assert gives("axes", [counting(shape), listed], found), (shape, listed)


def test_what_is_known_of_dynamic_sizes_holds_on_every_run():
    answers = set()
    for own, other in zip(shapes(3, 100), shapes(4, 100), strict=True):
        perm = tuple(random.Random(str(other)).sample(range(len(own)), len(own)))
        for name, rest in {"fits": [other], "keeps_order": [perm], "never_empty": [], "rank": []}.items():
            answers.add((name, found := real(name, value(own), *map(symbolic, rest))))
            for run in RUNS:
                arguments = [counting(actual(own, run)), *(actual(sizes, run) for sizes in rest)]
                assert gives(name, arguments, found), (name, own, rest, run)
        found = real("same", symbolic(own), symbolic(other))
        assert all(gives("same", [actual(own, run), actual(other, run)], found) for run in RUNS)
    assert answers >= {*itertools.product(("fits", "keeps_order", "never_empty"), (False, True))}


@pytest.mark.parametrize("name", ["finite", "ordinary", "may_be_nan", "may_be_posinf", "may_be_neginf"])
def test_what_is_said_of_a_constant_holds_of_its_elements(name):
    for dtype in (*sorted(FLOATS), DType.INT32, DType.BOOL):
        numbers = edges(dtype)
        for x in (numbers[:0], numbers[5:8], *(numbers[k : k + 1] for k in (0, 1, 2, 3, 4, 13, 14, -1))):
            assert gives(name, [x], real(name, constant(Tensor.of(x, dtype)))), (dtype, x)


def test_a_false_answer_is_not_allowed():
    assert not gives("finite", [f32([1, math.inf])], True)
    assert not gives("may_be_nan", [f32([1, math.nan])], False)
    assert not gives("never_empty", [counting([2, 0])], True)
    assert not is_view("view", counting([2, 3]), (3, 2), counting([2, 3]).T)


_LAYERS = (
    "y = Relu(x)", "y = Neg(x)", "y = Abs(x)", "y = Tanh(x)", "y = Sigmoid(x)", "y = Erf(x)", "y = Floor(x)",
    "y = Clip(x, low, high)", "y = Clip(x, , high)", "y = Clip(x, low)", "y = Clip(x, w, high)",
    "y = Clip(x, low, w)", "y = Max(x, low)", "y = Min(x, high)", "y = Max(x, w)", "y = ThresholdedRelu<alpha=0.0>(x)",
    "c = IsNaN(x) y = Where(c, low, x)", "c = IsInf(x) y = Where(c, low, x)", "c = Greater(x, high) y = Where(c, high, x)",
    "c = IsInf<detect_negative=0>(x) y = Where(c, high, x)", "d = Sub(x, x) c = IsNaN(d) y = Where(c, low, x)",
    "c = Less(x, low) y = Where(c, w, x)", "d = Cast<to=10>(x) y = Cast<to=1>(d)",
)  # fmt: skip


@current
def test_a_value_holds_no_nan_or_infinity_that_the_engine_rules_out():
    x, answers = np.tile(f32([math.nan, math.inf, -math.inf, 0, 3e38, -3e38, 1]), 3), 0
    constants = {"low": f32(-1), "high": f32(2e38)}
    for layers in itertools.product(_LAYERS, repeat=2):
        first = layers[0].replace("y =", "m =").replace("c =", "e =").replace("(c", "(e").replace("d =", "f =").replace("(d", "(f")  # fmt: skip
        second = layers[1].replace("(x", "(m").replace(" x)", " m)")
        text = f"(float[21] x, float w) => (float[21] y) {{{first} {second}}}"
        y = inferred(text, **constants).outputs[0]
        if not (
            absent := [name for name in ("may_be_nan", "may_be_posinf", "may_be_neginf") if not real(name, y)]
        ):
            continue
        runner = session(parse(text, **constants))
        found = np.concatenate([runner.run(None, {"x": x, "w": f32(w)})[0] for w in x[:4]])
        for name in absent:
            answers += 1
            assert gives(name, [np.unique(found[~np.isfinite(found)])], False), (name, text)
    assert answers > 100


@pytest.mark.parametrize("fill", [None, f32([2.5]), ints([7])])
def test_a_filler_is_the_attribute_or_a_float_zero(fill):
    draft = Draft(inferred("(float[] x) => (float[] y) {y = Relu(x)}").outputs[0].producer, 18)
    found = real(
        "filler", fill if fill is None else Tensor.of(fill, DType.of(fill)), draft=draft
    ).const.array()

    def accepts(answer, *_):
        return (answer.type, answer.shape, float(answer.at([0]).label)) == (
            DType.of(found),
            found.shape,
            found[0],
        )

    assert allows("filler", [fill], accepts)


def test_a_window_is_filled_on_every_run_on_which_the_pool_can_run():
    """An empty axis without padding is left out, on which a pool fails unless its batch is empty."""
    for size, before, after, window in itertools.product((1, 2, "a"), (0, 1), (0, 2), (1, 2, 4)):
        found = real("fills_window", value((1, 1, size)), (before, after), (window,))
        for run in (run for run in RUNS if run.get(size, size) or before + after):
            arguments = [counting(actual((1, 1, size), run)), (before, after), (window,)]
            assert gives("fills_window", arguments, found), (size, before, after, window)
