// The CUDA kernels: dtypes and the loop around formulas.h. source.py appends one KERNEL line a kernel.
// No CUDA header is included, so NVRTC alone can compile it.

#define FORMULA static __device__ __forceinline__

namespace graphopt {

FORMULA float exponential(float x) { return expf(x); }
FORMULA float magnitude(float x) { return fabsf(x); }
FORMULA float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
FORMULA unsigned int bits_of(float x) { return __float_as_uint(x); }
FORMULA float from_bits(unsigned int bits) { return __uint_as_float(bits); }

// One instruction, good to 1 ULP. It flushes subnormals, but every divisor lies in [1, 2^60].
FORMULA float reciprocal(float x) {
#ifdef __CUDA_ARCH__
    float r;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(x));
    return r;
#else
    return 1.0f / x;
#endif
}

#include "formulas.h"

struct Float32 {
    typedef float Stored;
    FORMULA float load(Stored x) { return x; }
    FORMULA Stored store(float x) { return x; }
};

struct Float16 {
    typedef unsigned short Stored;
#ifdef __CUDA_ARCH__
    FORMULA float load(Stored bits) {
        float x;
        asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
        return x;
    }
    FORMULA Stored store(float x) {
        Stored bits;
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
        return bits;
    }
#else
    FORMULA float load(Stored bits) { return host::widen_float16(bits); }
    FORMULA Stored store(float x) { return host::round_to_float16(x); }
#endif
};

struct Bfloat16 {
    typedef unsigned short Stored;
    FORMULA float load(Stored bits) { return widen_bfloat16(bits); }
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    FORMULA Stored store(float x) {
        Stored bits;
        asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
        return bits;
    }
#else
    FORMULA Stored store(float x) { return round_to_bfloat16(x); }
#endif
};

typedef unsigned long long Index;

// What one 128-bit load or store moves.
template <class Stored> struct alignas(16) Pack {
    enum { lanes = 16 / sizeof(Stored) };
    Stored lane[lanes];
};

// Right for any grid. No pointer is __restrict__, because an in-place call has out == xs.
template <class Dtype, bool reads_gradient, class Stored, class Formula>
FORMULA void each_element(Stored* out, const Stored* xs, const Stored* gs, Index count, Formula formula) {
    typedef Pack<Stored> Wide;
    Index first = (Index)blockIdx.x * blockDim.x + threadIdx.x;
    Index stride = (Index)gridDim.x * blockDim.x;
    bool aligned = ((Index)out | (Index)xs | (Index)gs) % sizeof(Wide) == 0;
    Index packs = aligned ? count / Wide::lanes : 0;

#pragma unroll 1
    for (Index i = first; i < packs; i += stride) {
        Wide x = ((const Wide*)xs)[i];
        Wide g = x;
        if (reads_gradient) g = ((const Wide*)gs)[i];
        Wide y;
#pragma unroll
        for (int k = 0; k < Wide::lanes; ++k)
            y.lane[k] = Dtype::store(formula(Dtype::load(x.lane[k]), Dtype::load(g.lane[k])));
        ((Wide*)out)[i] = y;
    }
#pragma unroll 1
    for (Index i = packs * Wide::lanes + first; i < count; i += stride)
        out[i] = Dtype::store(formula(Dtype::load(xs[i]), reads_gradient ? Dtype::load(gs[i]) : 0.0f));
}

}  // namespace graphopt

#define KERNEL(name, dtype, reads_gradient, expression)                                                      \
    extern "C" __global__ void name(graphopt::dtype::Stored* out, const graphopt::dtype::Stored* xs,         \
                                    const graphopt::dtype::Stored* gs, graphopt::Index count, float a,       \
                                    float b) {                                                               \
        graphopt::each_element<graphopt::dtype, reads_gradient>(                                             \
            out, xs, gs, count, [=](float x, float g) { return graphopt::expression; });                     \
    }
