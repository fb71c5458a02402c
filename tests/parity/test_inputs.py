"""Generated inputs are valid by the graph's structure, and given ones are read as people save them."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from checks import compare, model, shared_runtime
from models import f32, i64, parse, rand
from needs import needs_narrow_arrays, needs_onnx

from graphopt.errors import UsageError
from graphopt.formats.onnx.read import from_proto
from graphopt.parity.inputs import input_sets
from graphopt.parity.verdict import Settings


def first_guesses(text, **keywords):
    """Without a runtime nothing is retried, so these come from the structure alone."""
    built = model(text, **keywords)
    feeds = input_sets(built, Settings())
    shared_runtime().run_model(built, feeds)
    return feeds


def test_indices_stay_in_the_table_that_they_reach():
    feeds = first_guesses(
        "(int32[B,T] a) => (float[?,?,4] y) { c = Cast<to=7>(a) s = Add(c, two) y = Gather(table, s) }",
        table=rand(5, 4),
        two=i64(2),
    )
    assert {int(k) for feed in feeds for k in feed["a"].flat} == {0, 1, 2}
    assert len({feed["a"].shape[axis] for feed in feeds for axis in (0, 1)}) == 4


def test_masks_are_padded_on_both_sides():
    feeds = first_guesses("(int64[B,T] a) => (bool[B,T] y) { y = Cast<to=9>(a) }")
    assert {(row[0], row[-1]) for feed in feeds for row in feed["a"]} == {(1, 0), (0, 1), (1, 1)}


def test_lengths_fit_their_sequences():
    feeds = first_guesses(
        """(float[B,T] x, int64[B] n) => (float[B,T] y) { s = Shape(x) t = Gather(s, one)
        r = Range(zero, t, one) u = Unsqueeze(n, axis) m = Less(r, u) y = Where(m, x, fill) }""",
        zero=i64(0),
        one=i64(1),
        axis=i64([1]),
        fill=f32(0),
    )
    assert all(feed["n"].max() == feed["x"].shape[1] for feed in feeds)
    assert feeds[1]["n"].min() < feeds[1]["n"].max()


def test_a_mask_covers_cache_and_tokens():
    for feed in first_guesses(
        """(float[B,S] new, float[B,P] past, bool[B,W] seen) => (float[B,W] y) {
        all = Concat<axis=1>(past, new) y = Where(seen, all, zero) }""",
        zero=f32(0),
    ):
        assert feed["seen"].shape[1] == feed["past"].shape[1] + feed["new"].shape[1]


@needs_onnx("1.19", "its text form has quoted dimension names")
def test_a_dimension_named_as_a_formula():
    for feed in first_guesses('(float[B,n] a, float[B,"2*n + 1"] b) => (float[B,n] y) { y = Neg(a) }'):
        assert feed["b"].shape[1] == 2 * feed["a"].shape[1] + 1


def test_channels_and_minimum_sizes_come_from_the_convolutions():
    for feed in first_guesses(
        "(float[B,C,L] x) => (float[B,2,?] y) { t = Conv<strides=[5]>(x, w) y = Conv(t, v) }",
        w=rand(2, 3, 10),
        v=rand(2, 2, 90),
    ):
        assert feed["x"].shape[1] == 3
        assert feed["x"].shape[2] >= 455


def test_an_image_size_comes_from_the_position_table():
    for feed in first_guesses(
        """(float[1,1,H,W] x) => (float[1,1,49] y) {
        p = Conv<strides=[6,6]>(x, w) f = Reshape(p, flat) y = Add(f, positions) }""",
        w=rand(1, 1, 6, 6),
        flat=i64([1, 1, -1]),
        positions=rand(49),
    ):
        assert [size // 6 for size in feed["x"].shape[2:]] == [7, 7]


def test_a_sample_rate_takes_the_value_it_is_compared_with():
    feeds = first_guesses("(int64 rate) => (bool y) { y = Equal(rate, k) }", k=i64(16000))
    assert feeds[0]["rate"] == 16000


def test_the_seed_decides():
    built = model("(float[N] x) => (float[N] y) { y = Neg(x) }")
    first, again, other = (input_sets(built, Settings(seed=seed))[0]["x"] for seed in (1, 1, 2))
    assert first.tolist() == again.tolist() != other.tolist()


@pytest.mark.parametrize(
    ("text", "wrong"),
    [
        ("(float[-1,0] x) => (float[-1,0] y) { y = Neg(x) }", "Abs"),
        ("(float[] x) => (float[] y) { t = Transpose<perm=[2,0,1]>(x) y = Neg(t) }", "Abs"),
        ("(seq(float[N]) s) => (float[?] y) { t = ConcatFromSequence<axis=0>(s) y = Neg(t) }", "Abs"),
        ("(float[N] x) => (seq(float[N]) y) { t = Neg(x) y = SequenceConstruct(x, t) }", "Abs"),
        ("(optional(float[N]) o) => (float[?] y) { t = OptionalGetElement(o) y = Neg(t) }", "Abs"),
        ("(float[N] x) => (optional(float[N]) y) { t = Neg(x) y = Optional(t) }", "Abs"),
        ("(string[N] s) => (string[N] y) { x = Cast<to=1>(s) t = Neg(x) y = Cast<to=8>(t) }", "Abs"),
        ("(bfloat16[N] x) => (bfloat16[N] y) { t = Mul(x, x) y = Neg(t) }", "Abs"),
        (
            "(float8e4m3fn[N] e) => (float8e5m2[N] y) { x = Cast<to=1>(e) t = Neg(x) y = Cast<to=19>(t) }",
            "Abs",
        ),
        ("(int4[N] e) => (int4[N] y) { x = Cast<to=1>(e) t = Neg(x) y = Cast<to=22>(t) }", "Abs"),
        ("(float[2] x) => (float[3,2] y) { w = DequantizeLinear(q, step) t = Mul(w, x) y = Neg(t) }", "Abs"),
    ],
)
@needs_narrow_arrays
def test_every_kind_of_value_is_checked(text, wrong):
    weights = {"q": np.arange(-3, 3).reshape(3, 2).astype(ml_dtypes.int4), "step": f32(0.5)}
    a, b = (model(t, opset=21, ir=10, **weights) for t in (text, text.replace("Neg", wrong)))
    verdict = compare(a, a)
    assert verdict.status == "verified", verdict.reason
    assert compare(a, b).status == "mismatch"


def test_a_classifier_that_gives_maps():
    def classifier(op):
        proto = parse(
            f"(float[N,2] x) => (y) {{ p = {op}(x) y = ai.onnx.ml.ZipMap<classlabels_int64s=[4,7]>(p) }}",
            domains=["ai.onnx.ml"],
        )
        scores = onnx.helper.make_map_type_proto(7, onnx.helper.make_tensor_type_proto(1, []))
        proto.graph.output[0].type.CopyFrom(onnx.helper.make_sequence_type_proto(scores))
        return from_proto(proto)

    assert compare(classifier("Softmax"), classifier("Softmax")).status == "verified"
    assert compare(classifier("Softmax"), classifier("Sigmoid")).status == "mismatch"


def test_generated_inputs_have_a_limit():
    built = model("(float[100000,100000] x) => (float[100000,100000] y) { y = Neg(x) }")
    verdict = compare(built, built)
    assert verdict.status == "unverified"
    assert "limit of 1 GiB" in verdict.reason


TWO = "(float[N,2] x, int64[N] ids) => (float[N,2] y) { y = Gather(x, ids) }"


def given(path):
    return input_sets(model(TWO), Settings(inputs=(path,)))[0]


@pytest.mark.parametrize(
    "save",
    [
        lambda path, x, ids: np.savez(path, x=x, ids=ids.astype(np.int32)),
        lambda path, x, ids: np.savez_compressed(path, ids=ids.astype(float), x=np.asfortranarray(x)),
        lambda path, x, ids: np.savez(path, x.astype(">f4"), ids),
        lambda path, x, ids: np.savez(path, x=x.tolist(), ids=ids.tolist(), token_type_ids=ids),
    ],
)
def test_inputs_as_people_save_them(tmp_path, save):
    save(tmp_path / "in.npz", np.array([[1.5, 2], [3, 4]]), np.array([1, 0]))
    feed = given(tmp_path / "in.npz")
    assert {k: (v.dtype, v.tolist()) for k, v in feed.items()} == {
        "x": (np.float32, [[1.5, 2], [3, 4]]),
        "ids": (np.int64, [1, 0]),
    }


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"x": [[1, 2]]}, "lacks the input 'ids'"),
        ({"x": [1, 2], "ids": [0]}, r"shape \[2\], but the model takes \[N, 2\]"),
        ({"x": [[1, 2]], "ids": [0.5]}, "0.5, which the model's int64 cannot"),
        ({"x": [[1e300, 2]], "ids": [0]}, "float32 cannot"),
        ({"x": [["a", "b"]], "ids": [0]}, "holds str"),
        ({"x": np.array([{}]), "ids": [0]}, "Python objects"),
    ],
)
def test_inputs_that_do_not_fit(tmp_path, arrays, words):
    np.savez(tmp_path / "in.npz", **arrays)
    with pytest.raises(UsageError, match=words):
        given(tmp_path / "in.npz")


@pytest.mark.parametrize(
    "content", [None, b"", b"x = 1\n", b"PK\x03\x04 cut short", b"\x93NUMPY\x01\x00\x04\x00{'a("]
)
def test_unreadable_input_files(tmp_path, content):
    if content is not None:
        (tmp_path / "in.npz").write_bytes(content)
    with pytest.raises(UsageError, match="cannot read"):
        given(tmp_path / "in.npz")


def test_inputs_that_the_model_refuses():
    with pytest.raises(UsageError, match=r"does not run on input set 1: .*out of data bounds"):
        compare(model(TWO), model(TWO), inputs=({"x": [[1, 2]], "ids": [9]},))
