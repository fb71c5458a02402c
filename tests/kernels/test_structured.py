"""The functional, out= and in-place forms, and what they refuse."""

import ml_dtypes
import numpy as np
import pytest
from numpy import inf, nan
from numpy.lib.stride_tricks import as_strided

from graphopt.errors import UsageError
from graphopt.kernels.structured import backward, forward, forward_
from graphopt.kernels.table import ACTIVATIONS

DTYPES = [np.float32, np.float16, ml_dtypes.bfloat16]
VIEWS = {
    "whole": lambda a: a,
    "transposed": lambda a: a.transpose(2, 0, 1),
    "stepped": lambda a: a[:, ::2, 1:],
    "reversed": lambda a: a[::-1, :, ::-1],
    "column": lambda a: a[0, :, 2:3],
    "scalar": lambda a: a[1, 1, 1, ...],
    "empty": lambda a: a[:, :0],
}


def block(dtype=np.float32):
    return np.arange(-30, 30).reshape(3, 4, 5).astype(dtype)


def halved(x):
    return np.where(x > 0, x, x / 2).astype(x.dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_the_three_forms_agree_on_any_layout(dtype, view):
    options = {"backend": "host", "negative_slope": 0.5}
    base, expected = block(dtype), block(dtype)
    x = view(base)
    view(expected)[...] = halved(x)

    result = forward("leaky_relu", x, **options)
    assert (result.dtype, result.shape) == (x.dtype, x.shape)
    assert np.array_equal(result, halved(x)) and np.array_equal(base, block(dtype))

    out = np.zeros(x.shape, dtype, order="F")
    assert forward("leaky_relu", x, out=out, **options) is out
    assert np.array_equal(out, result)
    assert np.array_equal(backward("leaky_relu", np.array(x, order="C"), x, **options), result)

    assert forward_("leaky_relu", x, **options) is x
    assert np.array_equal(base, expected)


def test_broadcast_and_unaligned_inputs():
    x = np.broadcast_to(np.float32([-1, 2]), (3, 2))
    assert forward("relu", x).tolist() == [[0, 2]] * 3
    unaligned = np.frombuffer(bytearray(b"\0" + np.float32([-1, 2]).tobytes()), np.float32, offset=1)
    assert forward_("relu", unaligned).tolist() == [0, 2]


def test_interleaved_views_do_not_overlap():
    x = np.float32([-1, 9, 2, 9])
    forward("relu", x[::2], out=x[1::2])
    assert x.tolist() == [-1, 0, 2, 2]


def test_the_gradient_can_be_overwritten():
    gradient = np.float32([5, 6])
    backward("relu", gradient, np.float32([-1, 1]), out=gradient)
    assert gradient.tolist() == [0, 6]


@pytest.mark.parametrize("name", [name for name, row in ACTIVATIONS.items() if row.from_result])
def test_the_gradient_after_an_in_place_call(name):
    x, gradient = np.random.default_rng(0).normal(size=(2, 300)).astype(np.float32)
    from_result = backward(name, gradient, forward_(name, x.copy()), from_result=True)
    np.testing.assert_allclose(from_result, backward(name, gradient, x), atol=1e-6)


@pytest.mark.parametrize("dtype", DTYPES)
def test_edges(dtype):
    largest = float(ml_dtypes.finfo(dtype).max)
    limits = {"relu_nan_to_num": [0, largest, 0], "sigmoid": [0, 1, nan], "tanh": [-1, 1, nan]}
    limits |= {"hardsigmoid": [0, 1, nan], "hardtanh": [-1, 1, nan]}
    limits |= {name: [-inf, inf, nan] for name in ("leaky_relu", "softshrink")}
    limits |= {"elu": [-1, inf, nan], "celu": [-1, inf, nan], "selu": [-1.7580993, inf, nan]}
    x = np.array([-inf, inf, nan], dtype)
    for name in ACTIVATIONS:
        expected = np.array(limits.get(name, [0, inf, nan]), dtype).astype(float)
        np.testing.assert_allclose(forward(name, x).astype(float), expected, rtol=2e-7, err_msg=name)
    assert forward("leaky_relu", x, negative_slope=0)[0] == 0


X = block()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: forward("swish", x), "no activation 'swish'"),
        (lambda x: forward("relu", [1.0]), "must be a numpy array.*not list"),
        (lambda x: forward("relu", x.astype(float)), "not float64"),
        (lambda x: forward("relu", x.astype(x.dtype.newbyteorder())), "must be a numpy array"),
        (lambda x: forward_("elu", x, beta=1), "no parameter 'beta'; it takes alpha"),
        (lambda x: forward_("elu", x, alpha="1"), "alpha must be a finite float32"),
        (lambda x: forward_("elu", x, alpha=1e39), "alpha must be a finite float32"),
        (lambda x: forward_("elu", x, alpha=10**400), "alpha must be a finite float32"),
        (lambda x: forward_("celu", x, alpha=0), "alpha must be from"),
        (lambda x: forward_("softplus", x, threshold=nan), "threshold must be a number"),
        (lambda x: forward_("hardtanh", x, min_val=2), "min_val must not exceed max_val"),
        (lambda x: forward_("softshrink", x, lambd=-1), "lambd must be from 0"),
        (lambda x: forward("softshrink", x.astype(np.float16), lambd=7e4), "dtype's largest"),
        (lambda x: forward("softshrink", x[:0], lambd=-1), "lambd must be from 0"),
        (lambda x: forward("relu", x.astype(np.float16), out=x), r"out must be float16\[3, 4, 5\]"),
        (lambda x: forward("relu", X[0], out=x), r"out must be float32\[4, 5\]"),
        (lambda x: forward("relu", x[1:], out=x[:-1]), "partly overlaps x"),
        (lambda x: forward("relu", x, out=x[::-1]), "partly overlaps x"),
        (lambda x: forward("relu", x[0, :, :4], out=x[0, :, :4].T), "partly overlaps x"),
        (lambda x: backward("relu", x[1:], X[1:], out=x[:-1]), "partly overlaps gradient"),
        (lambda x: forward_("relu", as_strided(x, (2, 3), (0, 4))), "share memory"),
        (lambda x: forward_("relu", as_strided(x, (3, 3), (8, 4))), "share memory"),
        (lambda x: forward_("relu", as_strided(x, writeable=False)), "read-only"),
        (lambda x: backward("relu", x[0], x), "gradient must be"),
        (lambda x: backward("gelu", x, x, from_result=True), "needs the input"),
        (lambda x: backward("elu", x, x, from_result=True, alpha=-1), "negative coefficient"),
        (lambda x: backward("leaky_relu", x, x, from_result=True, negative_slope=-1), "negative coefficient"),
        (lambda x: forward_("relu", x, backend="tpu"), "no backend 'tpu'"),
    ],
)
def test_a_bad_call_is_refused_and_writes_nothing(call, message):
    x = block()
    with pytest.raises(UsageError, match=message):
        call(x)
    assert np.array_equal(x, X)
