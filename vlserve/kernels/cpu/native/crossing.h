// Two steps of an int16 product for one multiplication, by Winograd's identity of 1968:
//
//     (w0 + x1) (w1 + x0) = w0 x0 + w1 x1 + w0 w1 + x0 x1
//
// The last two terms belong to a column alone and to a row alone, so their totals are known
// beforehand. Sums wrap, and so the result has the very bits of the plain product. It pays where
// pipes that can add but not multiply would otherwise be idle, as half of AMD's are.
#pragma once
#include "formats.h"

constexpr int LEAST_CROSSED_ROWS = 4;

inline bool should_cross(int rows) {
    return CAN_CROSS && rows >= LEAST_CROSSED_ROWS && __builtin_cpu_is("amd");
}

// Calls f with a tile's rows, and whether it is crossed, as compile-time constants.
template <class Math, class F>
inline void with_tile(int rows, bool crossed, F f) {
    with_count<TILE_ROWS>(rows, [&](auto n) {
        if constexpr (Math::CROSSES && n >= LEAST_CROSSED_ROWS) {
            if (crossed) return f(n, std::true_type());
        }
        f(n, std::false_type());
    });
}

// Three in four, which keeps both kinds of pipe busy.
constexpr bool is_crossed(int row, int column) { return column || row % 2; }

// Two steps of a register tile, crossed or not. `read(step, column)` gives a vector of weights.
template <class Math, bool CROSSED, int ROWS, int COLUMNS, class F>
__attribute__((always_inline)) inline void accumulate_two(Words (&sums)[ROWS][COLUMNS], F read,
                                                          const int32_t* x, int stride) {
    Words w[2][COLUMNS];
    UNROLLED for (int step = 0; step < 2; step++) {
        UNROLLED for (int c = 0; c < COLUMNS; c++) w[step][c] = read(step, c);
        if constexpr (!CROSSED) accumulate<Math>(sums, w[step], x + step, stride);
    }
    if constexpr (CROSSED) {
        UNROLLED for (int r = 0; r < ROWS; r++) {
            Words x0 = splat_word(x[r * stride]), x1 = splat_word(x[r * stride + 1]);
            if (!is_crossed(r, 0)) dot_int16(sums[r][0], w[0][0], x0);
            UNROLLED for (int c = 0; c < 2; c++) {
                if (is_crossed(r, c)) dot_crossed(sums[r][c], w[0][c], x1, w[1][c], x0);
            }
            if (!is_crossed(r, 0)) dot_int16(sums[r][0], w[1][0], x1);
        }
    }
}

// Adds a vector of a row's words to `terms`, whose lanes then sum to the row's own term.
inline void add_row_terms(Words& terms, Words x) {
    using Pairs = uint64_t __attribute__((vector_size(sizeof x)));
    dot_int16(terms, x, Words(Pairs(x) >> 32));
}

// Takes the two unwanted terms off one row of a tile.
__attribute__((always_inline)) inline void uncross(Words* sums, int row, int32_t row_term,
                                                   const Words* column_terms) {
    UNROLLED for (int c = 0; c < 2; c++) {
        if (is_crossed(row, c)) sums[c] -= column_terms[c] + row_term;
    }
}
