// Byte products without VNNI, whose sums have only 16 bits.
//
// The low and the high half of eight neighbouring words are two groups of 16 numbers. A group's dot
// product is summed in 16 bits and then widened. It fits by Cauchy-Schwarz, as the group's length
// is bounded in both operands. Widening multiplies by an integer at no extra cost, so each group of
// inputs has a step of its own and uses its whole range.
#pragma once
#include "rows.h"

constexpr int GROUP_WORDS = 8;
// Rounding adds at most 2 to each, and 159 * 206 is under 2^15.
constexpr float GROUP_LENGTH = 157, WEIGHT_GROUP_LENGTH = 204;
// The instruction saturates the sum of two neighbours' products, and a stored weight may be 255.
constexpr float PAIR_PEAK = 127;

// For two groups of inputs, one in each half of a word.
struct Groups {
    int32_t start;  // cancels the weights' offset; sums wrap on the way
    int32_t steps;
};

// In each lane, the length of the group that the lane belongs to in four vectors of numbers.
inline Floats group_lengths(const Floats* x) {
    Floats squares = fma(x[0], x[0], x[1] * x[1]) + fma(x[2], x[2], x[3] * x[3]);
    squares += swap_lanes(squares, 1);
    return square_root(squares + swap_lanes(squares, 4));
}

// `step`, or a larger one if a group of these weights would be too long with it.
inline float fit_weight_groups(const float* row, int padded, float step) {
    Floats longest = splat(WEIGHT_GROUP_LENGTH);
    for (int at = 0; at < padded; at += 4 * LANES) {
        Floats x[4];
        UNROLLED for (int i = 0; i < 4; i++) x[i] = load(row + at + i * LANES) * (1 / step);
        longest = max(longest, group_lengths(x));
    }
    return step * (max_lanes(longest) / WEIGHT_GROUP_LENGTH);
}

// Like encode_row. `groups` has the layout of `out`, with one entry for GROUP_WORDS words.
template <class Math>
inline RowScale encode_groups(const float* row, int padded, float step, int32_t* out,
                              Groups* groups, int line_stride) {
    static_assert(LANES == GROUP_WORDS && Math::PER_WORD == 4);
    float inverse = 1 / step;
    for (int word = 0; word < padded / 4; word += LANES) {
        Floats x[4], peak = {};
        UNROLLED for (int i = 0; i < 4; i++) {
            x[i] = load(row + word * 4 + i * LANES) * inverse;
            Floats pair = x[i] + swap_lanes(x[i], 1);
            peak = max(peak, max(absolute(x[i]), absolute(pair)));
        }
        UNROLLED for (int bit : {1, 4}) peak = max(peak, swap_lanes(peak, bit));
        Floats least = max(group_lengths(x) * (1 / GROUP_LENGTH), peak * (1 / PAIR_PEAK));
        Floats steps = max(nearest(least + 0.5f), splat(1)), shrink = 1 / steps;
        UNROLLED for (int i = 0; i < 4; i++) x[i] *= shrink;

        Words words = Math::encode(x), excess = {}, whole = to_integers(steps);
        Math::dot(excess, splat_word(Math::WEIGHT_OFFSET), words);
        UNROLLED for (int bit = 1; bit < LANES; bit *= 2)
            excess = Words(Shorts(excess) + Shorts(swap_lanes(Floats(excess), bit)));
        int at = word / LINE * line_stride + word % LINE;
        store(out + at, words);
        groups[at / GROUP_WORDS] = {Words(-Shorts(excess))[0], whole[0] | whole[2] << 16};
    }
    return {step, 0};
}

// A register tile's rows have their groups a line apart.
template <int ROWS>
__attribute__((always_inline)) inline void start_groups(Words (&sums)[ROWS][2],
                                                        const Groups* groups) {
    UNROLLED for (int r = 0; r < ROWS; r++)
        sums[r][0] = sums[r][1] = splat_word(groups[r * LINE / GROUP_WORDS].start);
}

template <class Math, int ROWS>
__attribute__((always_inline)) inline void widen_groups(const Words (&sums)[ROWS][2],
                                                        const Groups* groups, Words* total) {
    UNROLLED for (int r = 0; r < ROWS; r++) {
        Words steps = splat_word(groups[r * LINE / GROUP_WORDS].steps);
        UNROLLED for (int c = 0; c < 2; c++) total[2 * r + c] += Math::widen(sums[r][c], steps);
    }
}
