// The library for AVX2 with FMA: its primitives, then the shared source.
#include <immintrin.h>

#include <cmath>
#include <cstdint>

#define CPU_IS_SUPPORTED (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))

constexpr int LANES = 8;
constexpr int TILE_ROWS = 6;  // times two vectors of sums: 12 of the 16 registers
constexpr bool CAN_CROSS = false;  // crossing.h needs eight more

#include "vectors.h"

inline Floats splat(float x) { return _mm256_set1_ps(x); }
inline Words splat_word(int32_t x) { return Words(_mm256_set1_epi32(x)); }
inline Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
// Both return `b` if either is NaN.
inline Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
inline Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
inline Floats nearest(Floats x) { return _mm256_round_ps(x, _MM_FROUND_NO_EXC); }
inline Floats square_root(Floats x) { return _mm256_sqrt_ps(x); }
// Lane i takes lane i ^ bit. Fixed shuffles have a fraction of a general one's latency.
inline Floats swap_lanes(Floats x, int bit) {
    if (bit == 4) return _mm256_permute2f128_ps(x, x, 1);
    return bit == 1 ? _mm256_permute_ps(x, 0xb1) : _mm256_permute_ps(x, 0x4e);
}
inline Words to_integers(Floats x) { return Words(_mm256_cvtps_epi32(x)); }
// n less its floor, and x times two to that floor. Together they give 0 for n = -inf.
inline Floats floor_of_exponent(Floats n) { return _mm256_floor_ps(max(splat(-127), n)); }
inline Floats fraction(Floats n) { return max(splat(-127), n) - floor_of_exponent(n); }
inline Floats times_power_of_two(Floats x, Floats n) {
    return x * Floats((to_integers(floor_of_exponent(n)) + 127) << 23);
}

inline Floats load_first(const float* p, int n) {
    return n >= LANES ? load(p) : _mm256_maskload_ps(p, __m256i(lane_numbers() < n));
}
inline void store_first(float* p, Floats x, int n) {
    n >= LANES ? store(p, x) : _mm256_maskstore_ps(p, __m256i(lane_numbers() < n), x);
}

// The low half of each word, to the low or the high half of each word at `p`.
inline void store_halves(int32_t* p, int high, Words x) {
    UNROLLED for (int i = 0; i < LANES; i++) reinterpret_cast<int16_t*>(p + i)[high] =
        Shorts(x)[2 * i];
}

inline Words to_int16(Words a, Words b) {
    return Words(_mm256_permute4x64_epi64(_mm256_packs_epi32(__m256i(a), __m256i(b)), 0xd8));
}

// a * b / 2^15, rounded.
inline Shorts times_fraction(Shorts a, Shorts b) {
    return Shorts(_mm256_mulhrs_epi16(__m256i(a), __m256i(b)));
}

// The products are assembly because compilers otherwise reorder them and run out of registers.
inline void dot_float32(Words& sum, Words w, Words x) {
    asm("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(w), "x"(x));
}
inline void dot_int16(Words& sum, Words w, Words x) {
    Words pairs;
    asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+x"(sum), "=&x"(pairs) : "x"(w), "x"(x));
}
void dot_crossed(Words& sum, Words a, Words b, Words c, Words d);

#include "formats.h"

// The instruction takes unsigned weights, so they are stored plus 128. See groups.h for the rest.
struct Int8 : Arithmetic<4> {
    static constexpr bool GROUPED = true;
    static constexpr float PEAK = INFINITY, LENGTH = 250000, WEIGHT_LENGTH = 8000;
    static constexpr int32_t WEIGHT_OFFSET = 0x80808080;
    static void dot(Words& sum, Words w, Words x) {
        Words pairs;
        asm("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0" : "+x"(sum), "=&x"(pairs) : "x"(w), "x"(x));
    }
    static Words widen(Words sum, Words by) {
        return Words(_mm256_madd_epi16(__m256i(sum), __m256i(by)));
    }
    static Words encode(const Floats* x) {
        auto pack = [](Floats a, Floats b) {
            return _mm256_packs_epi32(_mm256_cvtps_epi32(a), _mm256_cvtps_epi32(b));
        };
        __m256i bytes = _mm256_packs_epi16(pack(x[0], x[1]), pack(x[2], x[3]));
        return Words(_mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
    }
};

template <class F>
inline auto with_bfloat16(F f) {
    return f(Weights<Float32, UpperHalves>());
}

#include "exports.h"
