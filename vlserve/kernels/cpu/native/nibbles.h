// A row or two times 4-bit codes, where turning each code into its weight would cost more than
// reading it. In a panel of whole scales, a weight is exactly a multiple of its code. So a group's
// codes can be summed first and scaled once, and the result has the bits of any other tile's.
#pragma once
#include "packing.h"

constexpr int MOST_NIBBLE_ROWS = 2;

// In every lane, the sum of the int16 inputs in these lines of a row.
inline Words sum_inputs(const int32_t* x, int lines) {
    Words sum = {};
    for (int line = 0; line < lines; line++, x += LINES) {
        UNROLLED for (int at = 0; at < LINE; at += LANES)
            dot_int16(sum, load<Words>(x + at), splat_word(0x00010001));
    }
    return splat_word(sum_lanes(sum));
}

// As multiply_tile, for a streamed panel of Codes<4>.
template <int ROWS>
inline void multiply_nibbles(const Words* w, int words, int group_words, const int32_t* x,
                             Words* total, bool fresh) {
    if (fresh) std::fill_n(total, 2 * ROWS, Words{});
    for (int done = 0; done < words; done += group_words) {
        const Words* factors = w;
        fetch<2 * sizeof(Words), 2>(w + FAR_AHEAD);
        w += 2;
        int lines = std::min(group_words, words - done) / LINE;
        // Each code, plus 8, is masked where it lies, so two of the sums are 16 and 256 times over.
        Words sums[ROWS][4] = {};
        for (const int32_t* line = x; line < x + lines * LINES; line += LINES) {
            constexpr int BYTES = LINE / 2 * sizeof(Words);
            fetch<BYTES, 2>(w + FAR_AHEAD), fetch<BYTES>(w + NEAR_AHEAD);
            TWICE for (int at = 0; at < LINE; at += 2) {
                Halves codes = Halves(*w++) ^ 0x8888;
                Halves parts[] = {codes >> 12, codes & 0xf00, codes & 0xf0, codes & 0xf};
                UNROLLED for (int r = 0; r < ROWS; r++) {
                    UNROLLED for (int i = 0; i < 4; i++) {
                        Words input = splat_word(line[r * LINE + at + i / 2]);
                        dot_int16(sums[r][i], Words(parts[i]), input);
                    }
                }
            }
        }
        UNROLLED for (int r = 0; r < ROWS; r++) {
            Words inputs = sum_inputs(x + r * LINE, lines);
            Words columns[] = {sums[r][0] + (sums[r][2] >> 4), (sums[r][1] >> 8) + sums[r][3]};
            UNROLLED for (int c = 0; c < 2; c++) {
                // The fraction is 8 times the multiple, which is also what the added 8 comes to.
                Words fraction = factors[c] << 16 >> 16, zero = (factors[c] >> 16) + fraction;
                total[2 * r + c] += columns[c] * (fraction >> 3) - inputs * zero;
            }
        }
        x += lines * LINES;
    }
}
