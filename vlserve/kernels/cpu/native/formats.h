// Number formats. Every product multiplies a vector of weight words by one broadcast word of the
// input, where a word is 32 bits and holds PER_WORD neighbours along the summed axis.
#pragma once
#include "vectors.h"

template <int N>
struct Arithmetic {
    static constexpr int PER_WORD = N;
    // Integer formats scale each row so that no element passes PEAK and its Euclidean length does
    // not pass LENGTH. By Cauchy-Schwarz a whole dot product is then under LENGTH * WEIGHT_LENGTH,
    // which fits 32 bits, so sums are exact and need no flushing along the way.
    static constexpr float PEAK = 0, LENGTH = 0, WEIGHT_LENGTH = 0;
    static constexpr int32_t WEIGHT_OFFSET = 0;
    static constexpr bool GROUPED = false;  // see groups.h
    static constexpr bool CROSSES = false;  // see crossing.h
};

struct Float32 : Arithmetic<1> {
    static void dot(Words& sum, Words w, Words x) { dot_float32(sum, w, x); }
    static Words encode(const Floats* x) { return Words(x[0]); }
};

struct Int16 : Arithmetic<2> {
    // An input plus a weight, which has 13 bits at most, fits an int16.
    static constexpr float PEAK = 28000, LENGTH = 32000, WEIGHT_LENGTH = 65000;
    static constexpr bool CROSSES = CAN_CROSS;
    static void dot(Words& sum, Words w, Words x) { dot_int16(sum, w, x); }
    static Words encode(const Floats* x) { return to_int16(to_integers(x[0]), to_integers(x[1])); }
};

// Storage: four vectors of weight words (two steps of a panel) kept in VECTORS vectors.

struct Whole {
    static constexpr int VECTORS = 4;
    static Words get(const Words* p, int i) { return p[i]; }
    static void put(Words* p, const Words* w) { std::memcpy(p, w, 4 * sizeof(Words)); }
};

// Float32 values that are exactly bfloat16.
struct UpperHalves {
    static constexpr int VECTORS = 2;
    static Words get(const Words* p, int i) { return i % 2 ? p[i / 2] & ~0xffff : p[i / 2] << 16; }
    static void put(Words* p, const Words* w) {
        for (int i : {0, 1}) p[i] = (w[2 * i] >> 16 & 0xffff) | (w[2 * i + 1] & ~0xffff);
    }
};

// Int16 values of 12 bits. The fourth vector lives in the low four bits of the other three. Those
// bits also cancel whatever is shifted over them, so reading it needs no masks.
struct TwelveBits {
    static constexpr int VECTORS = 3;
    static Words get(const Words* words, int i) {
        const Shorts* p = reinterpret_cast<const Shorts*>(words);
        return Words((i < 3 ? p[i] : p[0] << 4 ^ p[1] << 8 ^ p[2] << 12) >> 4);
    }
    static void put(Words* p, const Words* w) {
        Shorts rest = Shorts(w[3]);
        for (int i : {0, 1, 2}) {
            p[i] = Words(Shorts(w[i]) << 4 | (rest & 0xf));
            rest = (rest ^ Shorts(p[i])) >> 4;
        }
    }
};

// A quantised checkpoint's own codes, each at the top of an int16. A `Reader` scales them.
template <int BITS>
struct Codes {
    static constexpr int VECTORS = BITS / 4, SHARING = 16 / BITS;
    static Words get(const Words* p, int i) {
        Halves top = Halves(p[i / SHARING]) << (i % SHARING * BITS);
        return Words(i % SHARING == SHARING - 1 ? top : top & uint16_t(0xffff << (16 - BITS)));
    }
    static void put(Words* p, const Words* w) {
        std::fill_n(p, VECTORS, Words{});
        for (int i = 0; i < 4; i++) p[i / SHARING] |= Words(Halves(w[i]) >> (i % SHARING * BITS));
    }
};

template <class Storage>
constexpr bool IS_PACKED = !std::is_same_v<Storage, Whole>;
template <class Storage>
constexpr int CODE_BITS = 0;
template <int BITS>
constexpr int CODE_BITS<Codes<BITS>> = BITS;

template <class MathType, class StorageType, int BITS = 0>
struct Weights {
    using Math = MathType;
    using Storage = StorageType;
    static constexpr float PEAK = ((1 << BITS) - 1) / 2;
    // Eight bits cannot hold an outlier and its neighbours, so both operands are mixed first.
    static constexpr bool MIXED = BITS == 8;
};

// One step of a register tile: ROWS broadcast words, `stride` apart, times COLUMNS vectors.
template <class Math, int ROWS, int COLUMNS>
__attribute__((always_inline)) inline void accumulate(Words (&sums)[ROWS][COLUMNS],
                                                      const Words (&w)[COLUMNS], const int32_t* x,
                                                      int stride) {
    UNROLLED for (int r = 0; r < ROWS; r++) {
        Words word = splat_word(x[r * stride]);
        UNROLLED for (int c = 0; c < COLUMNS; c++)
            Math::dot(sums[r][c], w[c], word);
    }
}

template <int ROWS, int COLUMNS>
__attribute__((always_inline)) inline void store_tile(const Words (&sums)[ROWS][COLUMNS], void* out,
                                                      int stride) {
    UNROLLED for (int r = 0; r < ROWS; r++) {
        UNROLLED for (int c = 0; c < COLUMNS; c++) {
            store(static_cast<int32_t*>(out) + r * stride + c * LANES, sums[r][c]);
        }
    }
}
