// The Metal kernels: dtypes and indexing around formulas.h. source.py appends one KERNEL line a kernel.

#include <metal_stdlib>

#define FORMULA inline

namespace graphopt {

FORMULA float exponential(float x) { return metal::precise::exp(x); }
FORMULA float magnitude(float x) { return metal::fabs(x); }
FORMULA float reciprocal(float x) { return 1.0f / x; }
FORMULA float multiply_add(float a, float b, float c) { return metal::fma(a, b, c); }
FORMULA unsigned int bits_of(float x) { return as_type<unsigned int>(x); }
FORMULA float from_bits(unsigned int bits) { return as_type<float>(bits); }

#include "formulas.h"

struct Float32 {
    typedef float Stored;
    static float load(Stored x) { return x; }
    static Stored store(float x) { return x; }
};

struct Float16 {
    typedef half Stored;
    static float load(Stored x) { return float(x); }
    static Stored store(float x) { return half(x); }
};

// The bfloat type needs Metal 3.1.
struct Bfloat16 {
    typedef unsigned short Stored;
    static float load(Stored bits) { return widen_bfloat16(bits); }
    static Stored store(float x) { return round_to_bfloat16(x); }
};

// The thread index has 32 bits, so metal.py dispatches a long array in pieces.
struct Arguments {
    unsigned int count;
    float a, b;
};

}  // namespace graphopt

#define KERNEL(name, dtype, reads_gradient, expression)                                                      \
    kernel void name(device graphopt::dtype::Stored* out [[buffer(0)]],                                      \
                     device const graphopt::dtype::Stored* xs [[buffer(1)]],                                 \
                     device const graphopt::dtype::Stored* gs [[buffer(2)]],                                 \
                     constant graphopt::Arguments& arguments [[buffer(3)]],                                  \
                     unsigned int i [[thread_position_in_grid]]) {                                           \
        if (i >= arguments.count) return;                                                                    \
        float a = arguments.a, b = arguments.b;                                                              \
        float x = graphopt::dtype::load(xs[i]);                                                              \
        float g = reads_gradient ? graphopt::dtype::load(gs[i]) : 0.0f;                                      \
        (void)a, (void)b, (void)g;                                                                           \
        out[i] = graphopt::dtype::store(graphopt::expression);                                               \
    }
