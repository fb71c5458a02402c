// The elementary functions that the activations are made of, for CUDA and Metal alike.
//
// Metal has no erf, expm1, log1p or double, so all are built here from what an entry file supplies:
// FORMULA, exponential, magnitude, reciprocal, multiply_add, bits_of and from_bits.

// On the bits, since fast math folds `x != x` to false.
FORMULA bool is_nan(float x) { return (bits_of(x) & 0x7fffffffu) > 0x7f800000u; }
FORMULA bool is_finite(float x) { return (bits_of(x) & 0x7fffffffu) < 0x7f800000u; }

// Unlike min and max on either platform, these keep a NaN in x.
FORMULA float at_least(float x, float low) { return x < low ? low : x; }
FORMULA float at_most(float x, float high) { return x > high ? high : x; }
FORMULA float clamped(float x, float low, float high) { return at_most(at_least(x, low), high); }

// Evaluates both sides. Neighbouring threads differ in sign, so a branch would run both and cost more.
FORMULA float either(bool first, float a, float b) { return first ? a : b; }

// A choice between two gradients. Comparisons alone would lose a NaN in x.
FORMULA float piecewise(float x, bool first, float a, float b) { return is_nan(x) ? x : first ? a : b; }

FORMULA float widen_bfloat16(unsigned short bits) { return from_bits((unsigned int)bits << 16); }

FORMULA unsigned short round_to_bfloat16(float x) {
    unsigned int bits = bits_of(x);
    // The carry would turn some NaNs into an infinity or a zero.
    if (is_nan(x)) return (unsigned short)0x7fffu;
    return (unsigned short)((bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16);
}

// exp(z + error), where error is what rounding z lost: exp magnifies it |z| times.
FORMULA float exp_corrected(float z, float error) {
    return exponential(z) * (magnitude(z) < 128.0f ? 1.0f + error : 1.0f);
}

FORMULA float exp_of_product(float a, float b) {
    float z = a * b;
    return exp_corrected(z, multiply_add(a, b, -z));
}

// Near zero the subtraction cancels, so the Taylor series takes over.
FORMULA float exp_minus_one(float x) {
    float p = multiply_add(x, 1.0f / 40320.0f, 1.0f / 5040.0f);
    p = multiply_add(x, p, 1.0f / 720.0f);
    p = multiply_add(x, p, 1.0f / 120.0f);
    p = multiply_add(x, p, 1.0f / 24.0f);
    p = multiply_add(x, p, 1.0f / 6.0f);
    p = multiply_add(x, p, 0.5f);
    return either(magnitude(x) < 0.5f, multiply_add(x * x, p, x), exponential(x) - 1.0f);
}

// log(1 + e) for e in [0, 1], as the series of 2 atanh(t / 2).
FORMULA float log_one_plus(float e) {
    float t = e * reciprocal(multiply_add(0.5f, e, 1.0f));
    float s = 0.25f * t * t;
    float p = multiply_add(s, 1.0f / 13.0f, 1.0f / 11.0f);
    p = multiply_add(s, p, 1.0f / 9.0f);
    p = multiply_add(s, p, 1.0f / 7.0f);
    p = multiply_add(s, p, 1.0f / 5.0f);
    p = multiply_add(s, p, 1.0f / 3.0f);
    return multiply_add(t * s, p, t);
}

// The sigmoid of z and its slope, given e = exp(-|z|), which cannot overflow.
FORMULA float logistic(float z, float e) { return (z < 0.0f ? e : 1.0f) * reciprocal(1.0f + e); }

FORMULA float logistic_slope(float e) {
    float r = reciprocal(1.0f + e);
    return e * r * r;
}

// exp(-x^2 / 2), for finite x.
FORMULA float bell(float x) {
    float square = x * x;
    float e = exponential(-0.5f * square);
    return multiply_add(-0.5f * e, multiply_add(x, x, -square), e);
}

// The normal distribution function for |x| <= 15. 1 + erf(x) cancels to nothing below -5, so the tail is
// computed directly, as bell(x) t P(t). P is a least-squares fit, good to a relative 2e-8.
FORMULA float normal_cdf(float x) {
    float t = reciprocal(multiply_add(0.375f, magnitude(x), 1.0f));
    float p = multiply_add(t, 0.02142937f, -0.13655524f);
    p = multiply_add(t, p, 0.35007027f);
    p = multiply_add(t, p, -0.42996138f);
    p = multiply_add(t, p, 0.21967338f);
    p = multiply_add(t, p, -0.05793008f);
    p = multiply_add(t, p, 0.10858147f);
    p = multiply_add(t, p, 0.12520929f);
    p = multiply_add(t, p, 0.14989005f);
    p = multiply_add(t, p, 0.14959288f);
    float tail = t * p * bell(x);
    return x < 0.0f ? tail : 1.0f - tail;
}

// exp(-|z|) for z = sqrt(8 / pi) (x + 0.044715 x^3) and |x| <= 11, with z carried in two floats.
FORMULA float gelu_tanh_decay(float x) {
    // The linear coefficient has few bits, so that `linear - q` is exact.
    float linear = 1.59577178955078125f, linear_rest = -2.667945e-6f;
    float cubic = 0.071354814f, cubic_rest = 2.3988324e-9f;
    float a = magnitude(x);
    float square = a * a;
    float q = multiply_add(cubic, square, linear);
    float rest = multiply_add(cubic, square, linear - q) + multiply_add(cubic_rest, square, linear_rest);
    rest = multiply_add(cubic, multiply_add(a, a, -square), rest);
    float z = a * q;
    float e = exponential(-z);
    return multiply_add(-e, multiply_add(a, rest, multiply_add(a, q, -z)), e);
}
