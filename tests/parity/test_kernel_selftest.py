"""The self-test passes the real kernels, has room for a real device, and rejects bad ones."""

from dataclasses import replace

import numpy as np
import pytest
from kernel_builds import BY_SYMBOL, edited_backend
from kernel_cache import kernel_cache  # noqa: F401

from graphopt.errors import CannotVerifyError
from graphopt.kernels import host
from graphopt.kernels.accuracy import measure, round_to
from graphopt.kernels.reference import reference
from graphopt.kernels.selftest import OTHER_PARAMETERS, check_builds, check_kernels, probe_inputs
from graphopt.kernels.table import FLOAT32, FORMATS, KERNELS

# Formulas come before the dtypes in the source, so these call the conversion of the host's shim.
HALF = "#define H(v) host::widen_float16(host::round_to_float16(v))\nnamespace graphopt {\n"
BAD_KERNELS = {
    "rounds after each step": ("hardswish_forward_float16", "c * ((c + 3.0f) *", "c * H(H(c + 3.0f) *"),
    "rounds the gate": ("silu_forward_float16", "* sigmoid(x);", "* H(sigmoid(x));"),
    "float16 slope": ("leaky_relu_forward_float16", ": x * slope;", ": x * H(slope);"),
    "drops NaN": ("relu_forward_float16", "return at_least(x, 0.0f);", "return x > 0.0f ? x : 0.0f;"),
    "drops NaN in float32": ("relu_forward_float32", "return at_least(x, 0.0f);", "return x > 0 ? x : 0;"),
    "lets Inf through": ("relu_nan_to_num_forward_float32", "clamped(x, 0.0f, largest)", "relu(x)"),
    "NaN at -Inf": ("silu_forward_float32", "at_least(x, -120.0f) * sigmoid", "x * sigmoid"),
    "truncates": ("tanh_forward_bfloat16", "bits + 0x7fffu + ((bits >> 16) & 1u)", "bits"),
    "cancels": ("elu_forward_float32", "magnitude(x) < 0.5f", "false"),
    "wrong gradient": ("gelu_backward_float32", "0.3989422804f", "0.39894f"),
}


def test_both_sources_hold_every_bound():
    report = check_kernels("host")
    assert (report.backend, report.checked, report.failures) == ("host", len(KERNELS), ())
    assert 1 <= report.worst_ulp <= 8
    assert "CUDA source" in report.note and "Metal source" in report.note


@pytest.mark.parametrize(("symbol", "old", "new"), BAD_KERNELS.values(), ids=BAD_KERNELS)
def test_a_bad_kernel_is_rejected(symbol, old, new):
    backend = edited_backend((old, new), ("namespace graphopt {\n", HALF))
    (failure,) = check_builds([backend], [BY_SYMBOL[symbol]]).failures
    assert symbol in failure and "should give" in failure


@pytest.mark.parametrize(("exp_ulps", "reciprocal_ulps"), [(3, 1), (3, -1), (-3, 1), (-3, -1)])
def test_the_bounds_have_room_for_a_device(exp_ulps, reciprocal_ulps):
    """With the host's own rounding, exp is then off by up to 3.5 ULP and the reciprocal by 1.5."""
    skew = (
        "inline float skew(float v, int ulps) { unsigned b = host::bit_cast<unsigned>(v);"
        "return v > 1e-40f && v < 1e38f && b << 9 ? host::bit_cast<float>(b + ulps) : v; }\n"
    )
    backend = edited_backend(
        ("namespace graphopt {\n", skew + "namespace graphopt {\n"),
        ("return expf(x);", f"return skew(expf(x), {exp_ulps});"),
        ("return 1.0f / x;", f"return skew(1.0f / x, {reciprocal_ulps});"),
    )
    assert check_builds([backend], [k for k in KERNELS if k.dtype == FLOAT32]).failures == ()


def test_flushing_subnormals_passes_only_where_the_device_declares_it():
    flush = "inline float flush(float v) { return fabsf(v) < 1.17549435e-38f ? 0.0f : v; }\n"
    backend = edited_backend(
        ("namespace graphopt {\n", flush + "namespace graphopt {\n"),
        ("return expf(x);", "return flush(expf(x));"),
        ("return graphopt::expression;", "x = flush(x); return flush(graphopt::expression);"),
    )
    kernels = [k for k in KERNELS if k.dtype.name != "float16"]
    assert check_builds([replace(backend, flushes_subnormals=True)], kernels).failures == ()
    assert check_builds([backend], kernels[:1]).failures


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("leaky_relu", {"negative_slope": -3}),
        ("leaky_relu", {"negative_slope": 0}),
        ("elu", {"alpha": -2}),
        ("softplus", {"beta": -0.3, "threshold": np.inf}),
        ("hardsigmoid", {"alpha": -0.3}),
        ("hardtanh", {"min_val": -np.inf, "max_val": np.inf}),
        ("softshrink", {"lambd": 0}),
    ],
)
def test_unusual_parameters(name, parameters):
    x = probe_inputs(FLOAT32)
    for direction, gradient in (("forward", None), ("backward", np.ones_like(x))):
        kernel = BY_SYMBOL[f"{name}_{direction}_float32"]
        assert measure(host.open_backend(), kernel, parameters, x, gradient).fault is None


def test_the_reference_slopes_are_derivatives():
    x, step = np.linspace(-7.03, 6.9, 57), 1e-6
    for kernel in (k for k in KERNELS if (k.direction, k.dtype) == ("backward", FLOAT32)):
        parameters = tuple(OTHER_PARAMETERS.get(kernel.activation, {}).values())
        above, below = (
            reference(replace(kernel, direction="forward"), x + d, parameters) for d in (step, -step)
        )
        np.testing.assert_allclose(reference(kernel, x, parameters), (above - below) / (2 * step), atol=1e-8)


def test_rounding_is_to_nearest_even_in_one_step():
    values = np.ldexp(np.arange(-9000.0, 9000), np.arange(18000) % 47 - 38)
    with np.errstate(over="ignore"):
        assert np.array_equal(round_to(values, FORMATS["float16"]), values.astype(np.float16))
    assert round_to(np.array([1 + 2**-8 + 2**-40]), FORMATS["bfloat16"]) == 1 + 2**-7


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_without_a_working_compiler(monkeypatch, compiler):
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setattr("graphopt.kernels.choice.BACKENDS", ("host",))
    report = check_kernels("auto")
    assert (report.backend, report.checked) == ("none", 0) and compiler in report.note
    with pytest.raises(CannotVerifyError, match=compiler):
        check_kernels("host")
