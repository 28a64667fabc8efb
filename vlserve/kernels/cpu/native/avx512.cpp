// The library for AVX-512 with VNNI: its primitives, then the shared source.
#include <immintrin.h>

#include <cstdint>

#define CPU_IS_SUPPORTED                                                         \
    (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && \
     __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni"))

constexpr int LANES = 16;
constexpr int TILE_ROWS = 12;  // times two vectors of sums: 24 of the 32 registers
constexpr bool CAN_CROSS = true;  // see crossing.h

#include "vectors.h"

inline Floats splat(float x) { return _mm512_set1_ps(x); }
inline Words splat_word(int32_t x) { return Words(_mm512_set1_epi32(x)); }
inline Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
// Both return `b` if either is NaN.
inline Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
inline Floats min(Floats a, Floats b) { return _mm512_min_ps(a, b); }
inline Floats nearest(Floats x) { return _mm512_roundscale_ps(x, _MM_FROUND_NO_EXC); }
// n less its floor, and x times two to that floor. Together they give 0 for n = -inf.
inline Floats fraction(Floats n) {
    return _mm512_reduce_ps(n, _MM_FROUND_FLOOR | _MM_FROUND_NO_EXC);
}
inline Floats times_power_of_two(Floats x, Floats n) { return _mm512_scalef_ps(x, n); }
inline Floats square_root(Floats x) { return _mm512_sqrt_ps(x); }
// Lane i takes lane i ^ bit.
inline Floats swap_lanes(Floats x, int bit) {
    return _mm512_permutexvar_ps(__m512i(lane_numbers() ^ bit), x);
}
inline Words to_integers(Floats x) { return Words(_mm512_cvtps_epi32(x)); }

inline Floats load_first(const float* p, int n) {
    return n >= LANES ? load(p) : _mm512_maskz_loadu_ps((1 << n) - 1, p);
}
inline void store_first(float* p, Floats x, int n) {
    n >= LANES ? store(p, x) : _mm512_mask_storeu_ps(p, (1 << n) - 1, x);
}

// The low half of each word, to the low or the high half of each word at `p`.
inline void store_halves(int32_t* p, int high, Words x) {
    _mm512_mask_storeu_epi16(p, 0x55555555u << high, __m512i(x << 16 * high));
}

inline Words to_int16(Words a, Words b) {
    __m512i packed = _mm512_packs_epi32(__m512i(a), __m512i(b));
    return Words(_mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), packed));
}

// a * b / 2^15, rounded.
inline Shorts times_fraction(Shorts a, Shorts b) {
    return Shorts(_mm512_mulhrs_epi16(__m512i(a), __m512i(b)));
}

// The products are assembly because compilers otherwise copy the sums between registers.
inline void dot_float32(Words& sum, Words w, Words x) {
    asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
}
inline void dot_int16(Words& sum, Words w, Words x) {
    asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
}
// (a + b) times (c + d).
inline void dot_crossed(Words& sum, Words a, Words b, Words c, Words d) {
    Words left, right;
    asm("vpaddw %3, %4, %1; vpaddw %5, %6, %2; vpdpwssd %2, %1, %0"
        : "+v"(sum), "=&v"(left), "=&v"(right)
        : "v"(a), "v"(b), "v"(c), "v"(d));
}

#include "formats.h"

struct Bfloat16 : Arithmetic<2> {
    static void dot(Words& sum, Words w, Words x) {
        asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
    }
    static Words encode(const Floats* x) { return Words(_mm512_cvtne2ps_pbh(x[1], x[0])); }
};

// The instruction takes unsigned weights, so they are stored plus 128 and the excess is taken off.
struct Int8 : Arithmetic<4> {
    static constexpr float PEAK = 127, LENGTH = 46000, WEIGHT_LENGTH = 46000;
    static constexpr int32_t WEIGHT_OFFSET = 0x80808080;
    static void dot(Words& sum, Words w, Words x) {
        asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
    }
    static Words encode(const Floats* x) {
        auto pack = [](Floats a, Floats b) {
            return _mm512_packs_epi32(_mm512_cvtps_epi32(a), _mm512_cvtps_epi32(b));
        };
        __m512i order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
        __m512i bytes = _mm512_packs_epi16(pack(x[0], x[1]), pack(x[2], x[3]));
        return Words(_mm512_permutexvar_epi32(order, bytes));
    }
};

// Cascade Lake and Ice Lake have every instruction here but those of Bfloat16.
template <class F>
inline auto with_bfloat16(F f) {
    if (__builtin_cpu_supports("avx512bf16")) return f(Weights<Bfloat16, Whole>());
    return f(Weights<Float32, UpperHalves>());
}

#include "exports.h"
