// Work on one row at a time: activations, norms, and conversion to a product's number format.
#pragma once
#include <array>
#include <cmath>
#include <utility>

#include "abi.h"
#include "crossing.h"

constexpr float LOG2_E = 1.44269504f;
constexpr int ROW_MULTIPLE = 64;  // a product's rows are padded with zeros to this
constexpr int LINE = 16;          // words in a cache line

inline Floats absolute(Floats x) { return Floats(Words(x) & 0x7fffffff); }

template <class Vector>
inline auto sum_lanes(Vector x) {
    UNROLLED for (int bit = LANES / 2; bit; bit /= 2)
        x += Vector(swap_lanes(Floats(x), bit));
    return x[0];
}

inline float max_lanes(Floats x) {
    UNROLLED for (int bit = LANES / 2; bit; bit /= 2)
        x = max(x, swap_lanes(x, bit));
    return x[0];
}

// 2^x for x <= 128. It keeps NaN, and is exactly 0 for -inf.
inline Floats power_of_two(Floats x) {
    Floats f = fraction(x), p = splat(2.1612921e-4f);
    UNROLLED for (float c : {1.2467845e-3f, 9.6754517e-3f, .05548528f, .24022931f, .69314704f, 1.f})
        p = fma(p, f, splat(c));
    return times_power_of_two(p, x);
}

// `scale` times that, good to 1e-4.
inline Floats rough_power_of_two(Floats x, float scale) {
    Floats f = fraction(x), p = splat(.07706708f * scale);
    UNROLLED for (float c : {.22764495f, .6951168f, 1.f}) p = fma(p, f, splat(c * scale));
    return times_power_of_two(p, x);
}

inline Floats times_sigmoid(Floats x, Floats of) {
    return x / (1 + power_of_two(min(splat(128), of * -LOG2_E)));
}

// Through erfc, by formula 7.1.26 of Abramowitz and Stegun.
inline Floats gelu(Floats x) {
    Floats z = absolute(x) * 0.70710678f, t = 1 / fma(z, splat(0.3275911f), splat(1));
    Floats p = splat(1.061405429f);
    UNROLLED for (float c : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) {
        p = fma(p, t, splat(c));
    }
    Floats tail = 0.5f * p * t * power_of_two(z * z * -LOG2_E);
    return x * (x < 0 ? tail : 1 - tail);
}

// Of every `stride`th vector, in place.
inline void activate(Floats* first, Floats* end, int stride, int activation) {
    auto each = [&](auto f) {
        for (Floats* x = first; x < end; x += stride) *x = f(*x);
    };
    switch (activation) {
        case SILU: return each([](Floats x) { return times_sigmoid(x, x); });
        case GELU: return each(gelu);
        case GELU_TANH:
            return each([](Floats x) {
                return times_sigmoid(x, x * fma(x * x, splat(.07135481f), splat(1.5957691f)));
            });
        case QUICK_GELU: return each([](Floats x) { return times_sigmoid(x, x * 1.702f); });
        case SIGMOID: return each([](Floats x) { return times_sigmoid(splat(1), x); });
    }
}

// Calls f(i, left) for each vector of a row. Only a last, short one has `left` under LANES, so the
// others need no masks.
template <class F>
__attribute__((always_inline)) inline void each_vector(int64_t n, F f) {
    int64_t i = 0;
    TWICE for (; i + LANES <= n; i += LANES) f(i, LANES);
    if (i < n) f(i, n - i);
}

// The sum of f(i, left) over a row's vectors, in two chains to hide latency.
template <class F>
inline float sum_over(int n, F f) {
    Floats chains[2] = {};
    each_vector(n, [&](int64_t i, int left) {
        chains[0] = std::exchange(chains[1], chains[0] + f(i, left));
    });
    return sum_lanes(chains[0] + chains[1]);
}

inline void copy_row(const float* x, int n, float* out) {
    each_vector(n,
                [&](int64_t i, int left) { store_first(out + i, load_first(x + i, left), left); });
}

// Returns the row's new size.
inline int pad_row(float* row, int n) {
    int padded = round_up(n, ROW_MULTIPLE);
    std::fill(row + n, row + padded, 0.f);
    return padded;
}

// Copies if there is no norm. `out` may be `x`.
inline void normalize(const float* x, int n, const Norm& norm, float* out) {
    if (!norm.weight) return copy_row(x, n, out);
    auto read = [&](int64_t i, int left) { return load_first(x + i, left); };
    const float *weight = norm.weight, *bias = norm.bias, mean = bias ? sum_over(n, read) / n : 0;
    float squares = sum_over(n, [&](int64_t i, int left) {
        Floats centred = read(i, left) - mean;
        if (left < LANES) centred = lane_numbers() < left ? centred : Floats{};
        return centred * centred;
    });
    // An overflow would otherwise turn the row into plausible zeros.
    float scale = std::isfinite(squares) ? 1 / std::sqrt(squares / n + norm.eps) : NAN;
    each_vector(n, [&](int64_t i, int left) {
        Floats y = (read(i, left) - mean) * scale * load_first(weight + i, left);
        store_first(out + i, bias ? y + load_first(bias + i, left) : y, left);
    });
}

// The first place of the largest number. NaN is passed over.
inline int argmax(const float* row, int n) {
    Floats most = splat(-INFINITY);
    Words starts = {};
    each_vector(n, [&](int64_t i, int left) {
        Floats x = load_first(row + i, left);
        if (left < LANES) x = lane_numbers() < left ? x : most;
        starts = x > most ? splat_word(i) : starts;
        most = max(x, most);
    });
    const float largest = max_lanes(most);
    int first = n - 1;
    for (int lane = 0; lane < LANES; lane++) {
        if (most[lane] == largest) first = std::min(first, starts[lane] + lane);
    }
    return first;
}

// Minus infinity wherever a bit is clear. The lowest bit comes first.
inline void mask_row(float* row, int n, const uint8_t* bits) {
    each_vector(n, [&](int64_t i, int left) {
        int32_t allowed = bits[i / 8] | (left > 8 ? bits[i / 8 + 1] << 8 : 0);
        if (allowed == (1 << LANES) - 1) return;
        auto is_allowed = (splat_word(allowed) >> lane_numbers() & 1) != 0;
        store_first(row + i, is_allowed ? load_first(row + i, left) : splat(-INFINITY), left);
    });
}

constexpr int LONGEST_MIX = 256;
alignas(64) constexpr auto MIX_SIGNS = [] {
    std::array<float, LONGEST_MIX> signs{};
    uint32_t state = 1;
    for (float& sign : signs) sign = (state = state * 1664525 + 1013904223) >> 31 ? -1 : 1;
    return signs;
}();

constexpr int mix_length(int padded) { return std::min(padded & -padded, LONGEST_MIX); }

// Fixed random signs, then a Hadamard transform of each run of mix_length: every outlier is
// spread over its run. Applied to both operands, it multiplies their dot product by that length.
inline void mix(float* row, int padded) {
    constexpr int HELD = ROW_MULTIPLE / LANES;
    auto butterflies = [](Floats* v, int count, int from) {
        UNROLLED for (int bit = from; bit < count; bit *= 2) {
            UNROLLED for (int i = 0; i < count; i++) {
                if (i & bit) continue;
                Floats a = v[i], b = v[i + bit];
                v[i] = a + b, v[i + bit] = a - b;
            }
        }
    };
    int length = mix_length(padded);
    for (int at = 0; at < padded; at += ROW_MULTIPLE) {
        Floats v[HELD];
        UNROLLED for (int i = 0; i < HELD; i++) {
            v[i] = load(row + at + i * LANES) * load(&MIX_SIGNS[at % LONGEST_MIX + i * LANES]);
            UNROLLED for (int bit = 1; bit < LANES; bit *= 2) {
                Floats sign = (lane_numbers() & bit) != 0 ? splat(-1) : splat(1);
                v[i] = fma(v[i], sign, swap_lanes(v[i], bit));
            }
        }
        butterflies(v, HELD, 1);
        UNROLLED for (int i = 0; i < HELD; i++)
            store(row + at + i * LANES, v[i]);
    }
    for (int half = ROW_MULTIPLE; half < length; half *= 2) {
        for (float* run = row; run < row + padded; run += 2 * half) {
            for (float* p = run; p < run + half; p += LANES) {
                Floats a = load(p), b = load(p + half);
                store(p, a + b), store(p + half, a - b);
            }
        }
    }
}

// The value of one integer step that keeps a row within `peak` and `length`. It is NaN for a row
// that is not finite, and so then is every result that the row touches.
inline float step_size(const float* row, int padded, float peak, float length) {
    Floats largest[4] = {}, squares[4] = {};
    for (int at = 0; at < padded; at += 4 * LANES) {
        UNROLLED for (int i = 0; i < 4; i++) {
            Floats x = load(row + at + i * LANES);
            largest[i] = max(largest[i], absolute(x));
            squares[i] = fma(x, x, squares[i]);
        }
    }
    float total = sum_lanes((squares[0] + squares[1]) + (squares[2] + squares[3]));
    float most = max_lanes(max(max(largest[0], largest[1]), max(largest[2], largest[3])));
    // Squares under 1e-38 vanish from the total. With the floor, those numbers round to zero.
    return std::isfinite(total) ? std::max({most / peak, std::sqrt(total) / length, 1e-18f}) : NAN;
}

// How to get from a row's integer sums back to its values: (sum - excess) * scale.
struct RowScale {
    float scale;
    int32_t excess;
    int32_t crossed;  // the row's own term, which only crossed sums hold
};

// Pads `row` and, if the format asks, mixes it. Returns its new size.
template <class W>
inline int prepare_row(float* row, int n) {
    int padded = pad_row(row, n);
    if constexpr (W::MIXED) mix(row, padded);
    return padded;
}

// Converts `row`, in units of `step`, into lines of words that lie `line_stride` apart.
template <class Math>
inline RowScale encode_row(const float* row, int padded, float step, int32_t* out,
                           int line_stride) {
    float inverse = 1 / step;
    Words excess = {}, crossed = {};
    for (int word = 0; word < padded / Math::PER_WORD; word += LANES) {
        Floats x[Math::PER_WORD];
        UNROLLED for (int i = 0; i < Math::PER_WORD; i++) {
            x[i] = load(row + word * Math::PER_WORD + i * LANES) * inverse;
        }
        Words words = Math::encode(x);
        store(out + word / LINE * line_stride + word % LINE, words);
        if constexpr (Math::WEIGHT_OFFSET != 0)
            Math::dot(excess, splat_word(Math::WEIGHT_OFFSET), words);
        if constexpr (Math::CROSSES) add_row_terms(crossed, words);
    }
    return {step, sum_lanes(excess), sum_lanes(crossed)};
}
