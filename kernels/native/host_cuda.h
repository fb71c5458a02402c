// Lets a C++ compiler build activations.cu, and runs a grid one thread after another.

#include "host.h"

#define __global__
#define __device__
#define __forceinline__ inline

struct Dimension {
    unsigned int x;
};
static thread_local Dimension gridDim, blockDim, blockIdx, threadIdx;

#define expf host::exp
#define fabsf __builtin_fabsf
#define fmaf __builtin_fmaf
#define __float_as_uint host::bit_cast<unsigned int>
#define __uint_as_float host::bit_cast<float>

typedef void Kernel(void*, const void*, const void*, unsigned long long, float, float);

extern "C" void launch(Kernel* kernel, const host::Launch* job) {
    gridDim.x = job->blocks;
    blockDim.x = job->threads;
    for (blockIdx.x = job->first; blockIdx.x < job->last; ++blockIdx.x)
        for (threadIdx.x = 0; threadIdx.x < job->threads; ++threadIdx.x)
            kernel(job->out, job->xs, job->gs, job->count, job->a, job->b);
}
