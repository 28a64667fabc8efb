// Loops that do nothing but multiply, or nothing but read. See limits.py.
#include <immintrin.h>
#include <omp.h>

#include <cstdint>

#define TWELVE(I) I(0) I(1) I(2) I(3) I(4) I(5) I(6) I(7) I(8) I(9) I(10) I(11)
#define MULTIPLY(name, I)                                                          \
    extern "C" void name(int threads, int64_t rounds) {                            \
        _Pragma("omp parallel num_threads(threads)") {                             \
            asm volatile("vzeroall");                                              \
            for (int64_t i = 0; i < rounds; i++) asm volatile(TWELVE(I));          \
            asm volatile("vzeroall");                                              \
        }                                                                          \
    }

#define FLOAT32_256(n) "vfmadd231ps %ymm14, %ymm15, %ymm" #n ";"
#define INT16_256(n) "vpmaddwd %ymm14, %ymm15, %ymm13; vpaddd %ymm13, %ymm" #n ", %ymm" #n ";"
#define INT8_256(n) "vpmaddubsw %ymm14, %ymm15, %ymm13; vpaddw %ymm13, %ymm" #n ", %ymm" #n ";"
#define FLOAT32_512(n) "vfmadd231ps %zmm14, %zmm15, %zmm" #n ";"
#define BFLOAT16_512(n) "vdpbf16ps %zmm14, %zmm15, %zmm" #n ";"
#define INT16_512(n) "vpdpwssd %zmm14, %zmm15, %zmm" #n ";"
#define INT8_512(n) "vpdpbusd %zmm14, %zmm15, %zmm" #n ";"

MULTIPLY(avx2_float32, FLOAT32_256)
MULTIPLY(avx2_int16, INT16_256)
MULTIPLY(avx2_int8, INT8_256)
MULTIPLY(avx512_float32, FLOAT32_512)
MULTIPLY(avx512_bfloat16, BFLOAT16_512)
MULTIPLY(avx512_int16, INT16_512)
MULTIPLY(avx512_int8, INT8_512)

// Each thread reads its share as this many streams, abreast.
template <int STREAMS, bool PREFETCH>
void read_streams(int threads, const __m256i* data, int64_t bytes) {
    // The streams do not start a power of two apart, where they would contend for a cache's sets.
    int64_t length = bytes / 32 / STREAMS - 34;
#pragma omp parallel num_threads(threads)
    {
        __m256i sum = {};
#pragma omp for schedule(static)
        for (int64_t i = 0; i < length; i += 2) {
#pragma GCC unroll 4
            for (int stream = 0; stream < STREAMS; stream++) {
                const __m256i* at = data + stream * length + i;
                if (PREFETCH) __builtin_prefetch(at + 128);
                sum ^= at[0] ^ at[1];
            }
        }
        asm volatile("" ::"x"(sum));
    }
}

extern "C" void read_memory(int threads, const __m256i* data, int64_t bytes, int way) {
    constexpr decltype(&read_streams<1, false>) ways[] = {
        read_streams<1, false>, read_streams<1, true>, read_streams<4, false>};
    ways[way](threads, data, bytes);
}
