// The activations, as scalar float math. table.py lists them; the entry files add the loops and dtypes.
//
//   NAME(x, ...)                   the activation
//   NAME_backward(g, x, ...)       the gradient g, taken back through it at the input x
//   NAME_from_result(g, y, ...)    the same from the result y, which is all that an in-place call leaves
//
// A NaN stays a NaN, and an infinity gives the function's limit. Where a formula multiplies x by a factor
// that underflows, x is first clamped to a point at which it has, since Inf * 0 is NaN.

#include "elementary.h"

FORMULA float relu(float x) { return at_least(x, 0.0f); }
FORMULA float relu_backward(float g, float x) { return piecewise(x, x > 0.0f, g, 0.0f); }
FORMULA float relu_from_result(float g, float y) { return relu_backward(g, y); }

FORMULA float relu_nan_to_num(float x, float largest) { return is_nan(x) ? 0.0f : clamped(x, 0.0f, largest); }
FORMULA float relu_nan_to_num_backward(float g, float x, float) { return is_finite(x) && x > 0.0f ? g : 0.0f; }

FORMULA float leaky_relu(float x, float slope) {
    return x >= 0.0f ? x : slope == 0.0f ? relu(x) : x * slope;
}
FORMULA float leaky_relu_backward(float g, float x, float slope) { return piecewise(x, x > 0.0f, g, g * slope); }
FORMULA float leaky_relu_from_result(float g, float y, float slope) { return leaky_relu_backward(g, y, slope); }

FORMULA float elu(float x, float alpha) { return either(x > 0.0f, x, alpha * exp_minus_one(x)); }
FORMULA float elu_backward(float g, float x, float alpha) {
    return g * either(x > 0.0f, 1.0f, alpha * exponential(x));
}
FORMULA float elu_from_result(float g, float y, float alpha) { return y > 0.0f ? g : g * (y + alpha); }

FORMULA float selu(float x, float alpha, float scale) { return scale * elu(x, alpha); }
FORMULA float selu_backward(float g, float x, float alpha, float scale) {
    return g * elu_backward(scale, x, alpha);
}
FORMULA float selu_from_result(float g, float y, float alpha, float scale) {
    return g * (y > 0.0f ? scale : multiply_add(alpha, scale, y));
}

FORMULA float celu(float x, float alpha) {
    return either(x > 0.0f, x, alpha * exp_minus_one(x * (1.0f / alpha)));
}
FORMULA float celu_backward(float g, float x, float alpha) {
    float z = x * (1.0f / alpha);
    return g * either(x > 0.0f, 1.0f, exp_corrected(z, multiply_add(-z, alpha, x) * (1.0f / alpha)));
}
FORMULA float celu_from_result(float g, float y, float alpha) {
    return y > 0.0f ? g : g * ((y + alpha) * (1.0f / alpha));
}

FORMULA float softplus(float x, float beta, float threshold) {
    float z = x * beta;
    float rest = log_one_plus(exp_of_product(-magnitude(x), magnitude(beta))) * (1.0f / beta);
    return z > threshold ? x : z > 0.0f ? x + rest : rest;
}
FORMULA float softplus_backward(float g, float x, float beta, float threshold) {
    float z = x * beta;
    return g * either(z > threshold, 1.0f, logistic(z, exp_of_product(-magnitude(x), magnitude(beta))));
}

FORMULA float hardsigmoid(float x, float alpha, float beta) {
    return clamped(multiply_add(alpha, x, beta), 0.0f, 1.0f);
}
FORMULA float hardsigmoid_backward(float g, float x, float alpha, float beta) {
    float y = multiply_add(alpha, x, beta);
    return piecewise(x, y > 0.0f && y < 1.0f, g * alpha, 0.0f);
}

// x + 3 is exact where it cancels; x / 6 + 1 / 2 is not.
FORMULA float hardswish(float x) {
    float c = at_least(x, -3.0f);
    return x >= 3.0f ? x : c * ((c + 3.0f) * (1.0f / 6.0f));
}
FORMULA float hardswish_backward(float g, float x) {
    return x <= -3.0f ? 0.0f : x >= 3.0f ? g : g * ((x + 1.5f) * (1.0f / 3.0f));
}

FORMULA float hardtanh(float x, float low, float high) { return clamped(x, low, high); }
FORMULA float hardtanh_backward(float g, float x, float low, float high) {
    return piecewise(x, x > low && x < high, g, 0.0f);
}

FORMULA float softshrink(float x, float lambd) { return x - clamped(x, -lambd, lambd); }
FORMULA float softshrink_backward(float g, float x, float lambd) {
    return piecewise(x, magnitude(x) > lambd, g, 0.0f);
}

FORMULA float sigmoid(float x) { return logistic(x, exponential(-magnitude(x))); }
FORMULA float sigmoid_backward(float g, float x) { return g * logistic_slope(exponential(-magnitude(x))); }
FORMULA float sigmoid_from_result(float g, float y) { return g * (y * (1.0f - y)); }

FORMULA float tanh(float x) {
    float m = exp_minus_one(-2.0f * magnitude(x));
    return (x < 0.0f ? m : 0.0f - m) * reciprocal(2.0f + m);
}
FORMULA float tanh_backward(float g, float x) {
    return g * (4.0f * logistic_slope(exponential(-2.0f * magnitude(x))));
}
FORMULA float tanh_from_result(float g, float y) { return g * ((1.0f - y) * (1.0f + y)); }

FORMULA float silu(float x) { return at_least(x, -120.0f) * sigmoid(x); }
FORMULA float silu_backward(float g, float x) {
    float e = exponential(-magnitude(x));
    return g * multiply_add(clamped(x, -120.0f, 120.0f), logistic_slope(e), logistic(x, e));
}

// With e = exp(x) and n = e (e + 2), tanh(softplus(x)) is n / (n + 2).
FORMULA float mish(float x) {
    float e = exponential(x);
    float n = e * (e + 2.0f);
    return either(x > 20.0f, x, at_least(x, -120.0f) * (n * reciprocal(n + 2.0f)));
}
FORMULA float mish_backward(float g, float x) {
    float c = clamped(x, -120.0f, 20.0f);
    float e = exponential(c);
    float n = e * (e + 2.0f);
    float r = reciprocal(n + 2.0f);
    return g * (multiply_add(4.0f * c * e, (1.0f + e) * r, n) * r);
}

FORMULA float gelu(float x) { return at_least(x, -15.0f) * normal_cdf(clamped(x, -15.0f, 15.0f)); }
FORMULA float gelu_backward(float g, float x) {
    float c = clamped(x, -15.0f, 15.0f);
    return g * multiply_add(0.3989422804f * c, bell(c), normal_cdf(c));
}

// (1 + tanh(z / 2)) / 2 is the sigmoid of z, which neither cancels nor overflows.
FORMULA float gelu_tanh(float x) {
    return at_least(x, -11.0f) * logistic(x, gelu_tanh_decay(clamped(x, -11.0f, 11.0f)));
}
FORMULA float gelu_tanh_backward(float g, float x) {
    float c = clamped(x, -11.0f, 11.0f);
    float e = gelu_tanh_decay(c);
    float z_slope = multiply_add(0.2140644488f, c * c, 1.5957691216f);
    return g * multiply_add(c * z_slope, logistic_slope(e), logistic(c, e));
}
