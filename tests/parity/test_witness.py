"""The search for an input in range that gives NaN or Inf. Runs bound it here, and never time."""

import numpy as np
import pytest
from hazards import HAZARDS, Hazard
from models import run, write

from graphopt.formats.files import open_source
from graphopt.formats.format import load
from graphopt.graph.dtypes import DType
from graphopt.graph.inference import infer
from graphopt.graph.ir import Port
from graphopt.graph.ranges.analysis import Analysis
from graphopt.parity.witness import find_witness, search
from graphopt.parity.witness.rounds import play
from graphopt.parity.witness.space import space_of
from graphopt.runtimes.executor import executor_for
from graphopt.runtimes.runtime import CrashError, HangError, Runtime


@pytest.fixture(scope="module")
def runtime():
    with Runtime() as started:
        yield started


@pytest.fixture
def hunt(runtime, tmp_path):
    """Return whether the analysis proves a formula, and the witness."""

    def call(hazard, safe=False, runs=20_000, seed=0, feeds=None, bounds=None):
        model = load(open_source(write(tmp_path, hazard.model(safe))))
        infer(copy := model.clone())
        analysis, executor = Analysis(copy, hazard.ranges), executor_for(model, runtime)
        feeds = feeds or [hazard.feed()]
        witness = find_witness(executor, analysis, bounds or hazard.ranges, feeds, 500, seed, runs)
        return all(map(analysis.is_sound, copy.graph.outputs)), witness

    return call


def breaks(hazard, feed):
    return not np.isfinite(run(hazard.model(), **feed)[0]).all()


@pytest.mark.parametrize("name", HAZARDS)
def test_formula_has_a_witness_in_range(hunt, name):
    hazard = HAZARDS[name]
    proved, witness = hunt(hazard)
    assert not proved
    assert breaks(hazard, witness)
    for port, (low, high) in hazard.ranges.items():
        assert low <= float(witness[port].min()) <= float(witness[port].max()) <= high
    assert np.isfinite(run(hazard.model(safe=True), **witness)[0]).all()


@pytest.mark.parametrize("name", HAZARDS)
def test_twin_is_proved_and_has_no_witness(hunt, name):
    assert hunt(HAZARDS[name], safe=True, runs=150) == (True, None)


def test_verify_saves_the_witness(cli, tmp_path):
    hazard, saved = HAZARDS["perspective_divide"], tmp_path / "witness.npz"
    done = cli("verify", write(tmp_path, hazard.model()), "--range", "x=-5,5", "--save-inputs", saved)
    assert done.code == 1
    assert breaks(hazard, dict(np.load(saved)))


def test_slopes_are_measured_behind_an_operator_without_a_rule(hunt):
    patches = "b = SpaceToDepth<blocksize = 2>(x) f = Flatten(b)"
    hazard = Hazard(
        (0, 1), patches, "p = MatMul(f, P) q = Sub(p, #0.3) y = Reciprocal(q)", "", "float[1, 1, 4, 4] x"
    )
    assert hunt(hazard)[1] is not None


def test_a_seed_decides_the_witness(hunt):
    first, again, other = (hunt(HAZARDS["one_pass_variance"], seed=seed)[1]["x"] for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


def test_an_input_without_bounds_stays_as_it_is(hunt):
    hazard = HAZARDS["mean_over_mask"]
    _, witness = hunt(hazard, bounds={"mask": (0, 1)})
    assert np.array_equal(witness["x"], hazard.feed()["x"])
    assert breaks(hazard, witness)


def test_each_input_set_lends_its_shapes(hunt):
    hazard = Hazard((0, 6), "", "e = Exp(x) y = ReduceProd(e, rows)", "", "float[1, N] x")
    feeds = [{"x": np.ones((1, size), np.float32)} for size in (2, 16)]
    assert hunt(hazard, feeds=feeds)[1]["x"].shape == (1, 16)


def test_a_harmless_inf_is_no_witness_and_hides_none(hunt):
    sigmoid = "e = Exp(x) d = Add(e, #1) p = Div(#1, d)"
    hazard = Hazard((-5, 100), sigmoid, "s = Sub(#0.993, p) y = Sqrt(s)", "y = Identity(p)")
    assert hunt(hazard, safe=True, runs=300)[1] is None
    assert breaks(hazard, hunt(hazard)[1])


def test_an_overflow_that_spoils_a_finite_output_is_a_witness(hunt):
    hazard = Hazard((1, 1e19), "", "s = ReduceSumSquare(x, rows) r = Sqrt(s) y = Div(x, r)", "")
    feeds = [{"x": np.ones((4, 16), np.float32)}]
    _, witness = hunt(hazard, feeds=feeds, runs=100)
    assert (run(hazard.model(), **witness)[0] == 0).any()


def test_inputs_that_the_model_refuses_are_passed_over(hunt):
    hazard = Hazard({"ids": (0, 600)}, "", "n = Gather(E, ids) s = Abs(n) y = Log(s)", "", "int64[3] ids")
    assert 321 in hunt(hazard, feeds=[{"ids": np.arange(3)}])[1]["ids"]


@pytest.mark.parametrize(
    ("failures", "is_found"), [([CrashError, HangError], True), ([CrashError] * 9, False)]
)
def test_the_search_outlives_the_worker(hunt, runtime, monkeypatch, failures, is_found):
    pending, call = [*failures], runtime.call

    def failing(function, *arguments):
        if function is play and pending:
            runtime._stop()
            raise pending.pop()("onnxruntime failed")
        return call(function, *arguments)

    monkeypatch.setattr(runtime, "call", failing)
    assert (hunt(HAZARDS["gamma"])[1] is not None) == is_found
    assert runtime.time_limit == runtime.settings.time_limit


def test_a_huge_model_gets_the_special_values(hunt, monkeypatch):
    monkeypatch.setattr(search, "is_huge", lambda _: True)
    assert breaks(HAZARDS["log1p_of_minus"], hunt(HAZARDS["log1p_of_minus"])[1])


@pytest.mark.parametrize("dtype", [DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32, DType.FLOAT64, DType.INT8])
@pytest.mark.parametrize("bounds", [(-0.1, 1.1), (0.7, 300.3), (-np.inf, np.inf)])
def test_rounding_keeps_to_the_range(dtype, bounds):
    space = space_of({"x": np.zeros(3, dtype.numpy)}, [Port("x", dtype)], {"x": bounds})
    numbers = space.feed(np.array([-np.inf, np.nan, np.inf]))["x"].astype(np.float64)
    assert np.isfinite(numbers).all()
    assert bounds[0] <= numbers.min() < numbers.max() <= bounds[1]


def test_a_range_that_holds_no_number_has_no_points():
    assert space_of({"x": np.zeros(3, np.float32)}, [Port("x", DType.FLOAT32)], {"x": (0.1, 0.1)}) is None
