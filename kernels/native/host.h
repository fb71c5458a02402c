// What a CPU needs to stand in for either GPU. No system header is included: the build stays quick, and a
// formula that calls something a device lacks fails to compile here too.

namespace host {

template <class To, class From> inline To bit_cast(From value) {
    static_assert(sizeof(To) == sizeof(From), "a bit cast keeps the size");
    To result;
    __builtin_memcpy(&result, &value, sizeof result);
    return result;
}

inline float exp(float x) { return __builtin_expf(x); }

inline float widen_float16(unsigned short bits) {
    unsigned int sign = (bits & 0x8000u) << 16, rest = bits & 0x7fffu;
    if (rest >= 0x7c00u) return bit_cast<float>(sign | 0x7f800000u | rest << 13);
    if (rest >= 0x0400u) return bit_cast<float>(sign | ((rest << 13) + (112u << 23)));
    return bit_cast<float>(sign | bit_cast<unsigned int>((float)rest / 16777216.0f));
}

inline unsigned short round_to_float16(float x) {
    unsigned int bits = bit_cast<unsigned int>(x), sign = bits >> 16 & 0x8000u, rest = bits & 0x7fffffffu;
    if (rest > 0x7f800000u) return 0x7fff;
    if (rest >= 0x47800000u) return sign | 0x7c00u;
    // A float near one half has the spacing of a subnormal float16, so the addition does the rounding.
    if (rest < 0x38800000u) return sign | (bit_cast<unsigned int>(bit_cast<float>(rest) + 0.5f) & 0x7ffu);
    return sign | (rest - (112u << 23) + 0xfffu + (rest >> 13 & 1u)) >> 13;
}

// One launch: the blocks from `first` up to `last` of a grid, and the kernel's arguments.
struct Launch {
    unsigned int first, last, blocks, threads;
    void *out, *xs, *gs;
    unsigned long long count;
    float a, b;
};

}  // namespace host
