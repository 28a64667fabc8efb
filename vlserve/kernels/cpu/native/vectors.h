// Vector types of LANES 32-bit lanes, and helpers that need no particular instruction.
#pragma once
#include <algorithm>
#include <cstring>
#include <type_traits>

using Floats = float __attribute__((vector_size(4 * LANES), may_alias));
using Words = int32_t __attribute__((vector_size(4 * LANES), may_alias));
using Shorts = int16_t __attribute__((vector_size(4 * LANES), may_alias));
using Halves = uint16_t __attribute__((vector_size(4 * LANES), may_alias));

#define UNROLLED _Pragma("GCC unroll 16")
#define TWICE _Pragma("GCC unroll 2")
#define ROLLED _Pragma("GCC unroll 1")

template <class Vector = Floats>
inline Vector load(const void* p) {
    Vector x;
    std::memcpy(&x, p, sizeof x);
    return x;
}

template <class Vector>
inline void store(void* p, Vector x) {
    std::memcpy(p, &x, sizeof x);
}

// With __builtin_prefetch's locality. A compiler drops calls to a function that only prefetches,
// so every such function must be inlined.
template <int BYTES, int LOCALITY = 3>
__attribute__((always_inline)) inline void fetch(const void* p) {
    UNROLLED for (int at = 0; at < BYTES; at += 64)
        __builtin_prefetch(static_cast<const char*>(p) + at, 0, LOCALITY);
}

// The lines of `count` words, into the second cache.
__attribute__((always_inline)) inline void fetch_lines(const void* p, int count) {
    for (int at = 0; at < 4 * count; at += 64) fetch<1, 2>(static_cast<const char*>(p) + at);
}

// The same for words that are about to be written, which another core may hold.
inline void claim_lines(const void* p, int count) {
    for (int at = 0; at < 4 * count; at += 64)
        asm volatile("prefetchw (%0)" ::"r"(static_cast<const char*>(p) + at));
}

inline Floats to_floats(Words x) { return __builtin_convertvector(x, Floats); }

inline Words lane_numbers() {
    static constexpr int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return load<Words>(numbers);
}

constexpr int64_t pieces(int64_t n, int64_t size) { return (n + size - 1) / size; }
constexpr int64_t round_up(int64_t n, int64_t size) { return pieces(n, size) * size; }

// Calls f with `count`, which is in [1, MOST], as a compile-time constant.
template <int MOST, class F>
inline void with_count(int count, F f) {
    if constexpr (MOST > 1) {
        if (count < MOST) return with_count<MOST - 1>(count, f);
    }
    f(std::integral_constant<int, MOST>());
}
