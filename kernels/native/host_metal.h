// Stands in for <metal_stdlib>, so that a C++ compiler builds activations.metal, and runs a grid one thread
// after another.

#include "host.h"

namespace metal {
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float fabs(float x) { return __builtin_fabsf(x); }
namespace precise {
using host::exp;
}
}  // namespace metal

struct half {
    unsigned short bits;
    explicit half(float x) : bits(host::round_to_float16(x)) {}
    explicit operator float() const { return host::widen_float16(bits); }
};

struct HostArguments {
    unsigned int count;
    float a, b;
};
typedef void Kernel(void*, const void*, const void*, const HostArguments&, unsigned int);

extern "C" void launch(Kernel* function, const host::Launch* job) {
    HostArguments arguments = {(unsigned int)job->count, job->a, job->b};
    for (unsigned int group = job->first; group < job->last; ++group)
        for (unsigned int thread = 0; thread < job->threads; ++thread)
            function(job->out, job->xs, job->gs, arguments, group * job->threads + thread);
}

#define kernel extern "C"
#define device
#define constant const
#define as_type host::bit_cast
// The two attributes become empty ones. Any other is an error, under -Werror=attributes.
#define buffer(index)
#define thread_position_in_grid

// Types that Metal lacks, and words that it reserves.
#pragma GCC poison double long float16 bfloat16 thread threadgroup vertex fragment
