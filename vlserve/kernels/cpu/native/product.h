// Matrix products. Each result is one chain of multiply-adds in input order, so its bits do not
// depend on how many rows there are, where its row sits, or which thread takes it.
#pragma once
#include "nibbles.h"

constexpr int BLOCK_ROWS = 192;    // rows that meet a panel while it is in cache
constexpr int PIECE_WORDS = 512;   // steps of a panel that stay in cache for those rows

// Rows go through in runs of this many, which bounds scratch memory and keeps it in cache.
inline int run_length(int rows, int threads) {
    int most = 2 * BLOCK_ROWS * pieces(threads, 8);
    return round_up(pieces(rows, pieces(rows, most)), TILE_ROWS);
}

// A piece of a panel is unpacked by the first tile that meets it, as it streams in from memory.
enum Turn { ONLY_TILE, FIRST_TILE, LATER_TILE };

struct Piece {
    const Words* weights;
    int words, group_words;
    Words* unpacked;    // by the first tile, for the later ones
    const char* ahead;  // which share out fetching the next piece,
    int pace;           // this many bytes a step
};

// Adds ROWS rows of `x` times a piece to `total`, or starts it if `fresh`. `x` is
// [line][TILE_ROWS][LINE].
template <class Math, class Storage, int ROWS, Turn TURN, bool CROSSED>
__attribute__((noinline)) void multiply_tile(const Piece& piece, const int32_t* x,
                                             const Groups* groups, Words* total, bool fresh) {
    auto [weights, words, group_words, unpacked, ahead, pace] = piece;
    Reader<Storage> w(weights, group_words);
    constexpr int RUN = Math::GROUPED ? GROUP_WORDS : LINE;
    Words sums[ROWS][2] = {};
    if constexpr (Math::GROUPED) {
        if (fresh) store_tile(sums, total, PANEL);
    } else if (!fresh) {
        UNROLLED for (int r = 0; r < ROWS; r++) {
            sums[r][0] = total[2 * r], sums[r][1] = total[2 * r + 1];
        }
    }
    for (const int32_t* end = x + words * TILE_ROWS; x < end; x += LINES - LINE) {
        const int32_t* later_rows = x + 2 * LINES;
        w.start_line();
        ROLLED for (int run = 0; run < LINE / RUN; run++) {
            if constexpr (Math::GROUPED) start_groups(sums, groups + run);
            ROLLED for (int pair = 0; pair < RUN / 2; pair++, w.advance(), x += 2) {
                if constexpr (TURN == LATER_TILE) {
                    fetch<1, 2>(ahead += pace), fetch<1, 2>(ahead += pace);
                } else if constexpr (ROWS <= MOST_LEADING_ROWS && !CODE_BITS<Storage>) {
                    fetch<1, 2>(w.at + FAR_AHEAD / 2);  // for the TLB
                } else {
                    constexpr int BYTES = Storage::VECTORS * sizeof(Words);
                    fetch<BYTES, 2>(w.at + FAR_AHEAD), fetch<BYTES>(w.at + NEAR_AHEAD);
                }
                if constexpr (TURN != ONLY_TILE) fetch<2 * TILE_ROWS * 4>(later_rows);
                later_rows += 2 * TILE_ROWS;
                auto read = [&, copy = unpacked](int step, int c) {
                    Words column = w.get(2 * step + c);
                    if (TURN == FIRST_TILE && IS_PACKED<Storage>) copy[2 * step + c] = column;
                    return column;
                };
                accumulate_two<Math, CROSSED>(sums, read, x, LINE);
                unpacked += 4;
            }
            if constexpr (Math::GROUPED) widen_groups<Math>(sums, groups + run, total);
        }
        groups += LINES / GROUP_WORDS;
    }
    if constexpr (!Math::GROUPED) store_tile(sums, total, PANEL);
}

template <int ROWS>
void nibble_tile(const Piece& piece, const int32_t* x, const Groups*, Words* total, bool fresh) {
    multiply_nibbles<ROWS>(piece.weights, piece.words, piece.group_words, x, total, fresh);
}

template <class Math, class Storage>
inline auto choose_tile(int rows, Turn turn, bool crossed, bool whole_scales) {
    decltype(&multiply_tile<Math, Whole, 1, ONLY_TILE, false>) tile;
    with_tile<Math>(rows, crossed, [&](auto n, auto c) {
        tile = turn == ONLY_TILE ? multiply_tile<Math, Storage, n, ONLY_TILE, c>
                                 : multiply_tile<Math, Whole, n, LATER_TILE, c>;
        if constexpr (CODE_BITS<Storage> == 4 && n <= MOST_NIBBLE_ROWS && !c) {
            if (turn == ONLY_TILE && whole_scales) tile = nibble_tile<n>;
        }
        if constexpr (n == TILE_ROWS) {
            if (turn == FIRST_TILE) tile = multiply_tile<Math, Storage, n, FIRST_TILE, c>;
        }
    });
    return tile;
}

// What a result does to the number that is in its place.
enum Combine { REPLACE, ADD, MULTIPLY };

struct Output {
    float* rows;
    int activation = NONE;
    Combine combine = REPLACE;
};

// The lines that a tile will write arrive while it multiplies.
inline void claim_output(const Linear& linear, const Output& output, int64_t first_row, int rows,
                         int panel) {
    int width = linear.gated ? LANES : PANEL;
    const float* out = output.rows + first_row * linear.outputs + panel * width;
    for (int r = 0; r < rows; r++, out += linear.outputs) claim_lines(out, width);
}

// Scales a tile's sums, and applies the bias, activation, gate and residual. Each is a short loop
// of its own over the tile, so that the vectors' latencies overlap.
template <bool INTEGER>
void finish_tile(Words* sums, int rows, bool crossed, const RowScale* scales, const Words* header,
                 const Linear& linear, const Output& output, int64_t first_row, int panel) {
    Floats* values = reinterpret_cast<Floats*>(sums);
    const Floats steps[] = {Floats(header[0]), Floats(header[1])};
    const Floats biases[] = {Floats(header[Packed::BIASES]), Floats(header[Packed::BIASES + 1])};
    for (int r = 0; r < rows; r++) {
        Words own[] = {sums[2 * r], sums[2 * r + 1]};
        if (crossed) uncross(own, r, scales[r].crossed, header + Packed::TERMS);
        UNROLLED for (int c = 0; c < 2; c++) {
            Floats sum = to_floats(own[c] - scales[r].excess) * scales[r].scale;
            values[2 * r + c] =
                INTEGER ? fma(sum, steps[c], biases[c]) : Floats(own[c]) + biases[c];
        }
    }
    const int gated = linear.gated, width = linear.outputs;
    activate(values, values + 2 * rows, 1 + gated, output.activation);
    const int column = panel * (gated ? LANES : PANEL), left = width - column;
    const Combine combine = output.combine;
    float* out = output.rows + first_row * width + column;
    auto write = [&](int at, Floats y) {
        if (combine == ADD) y += load_first(out + at, left - at);
        if (combine == MULTIPLY) y *= load_first(out + at, left - at);
        store_first(out + at, y, left - at);
    };
    for (int r = 0; r < rows; r++, out += width, values += 2) {
        write(0, gated ? values[0] * values[1] : values[0]);
        if (!gated && left > LANES) write(LANES, values[1]);
    }
}

class Multiplier {
public:
    // For up to `rows` rows, with any of `linears`.
    Multiplier(Scratch& scratch, int threads, int rows, const std::vector<const Linear*>& linears) {
        for (const Linear* linear : linears) {
            most_inputs = std::max(most_inputs, round_up(linear->inputs, ROW_MULTIPLE));
            most_words = std::max<int64_t>(most_words, Packed(*linear).words);
        }
        encoded = scratch.take<int32_t>(round_up(rows, TILE_ROWS) * most_words);
        groups = scratch.take<Groups>(round_up(rows, TILE_ROWS) * most_words / GROUP_WORDS);
        scales = scratch.take<RowScale>(rows);
        row_copies = scratch.take<float>(threads * most_inputs);
        panel_copies = scratch.take<Words>(threads * 2 * PIECE_WORDS);
    }

    void run(Worker& worker, const float* x, int rows, const Norm& norm, const Linear& linear,
             const Output& output) const {
        worker.phase(rows,
                     [&](int64_t r) { encode(worker, x + r * linear.inputs, r, norm, linear); });
        int block = round_up(pieces(rows, pieces(rows, BLOCK_ROWS)), TILE_ROWS);
        int panels = Packed(linear).panels;
        worker.phase(pieces(rows, block) * panels, [&](int task) {
            int first = task / panels * block;
            multiply(worker, linear, task % panels, first, std::min(block, rows - first), output);
        });
    }

    // Makes `x` row `r` of the next product.
    void encode(const Worker& worker, const float* x, int64_t r, const Norm& norm,
                const Linear& linear) const {
        float* row = row_copies + worker.id * most_inputs;
        normalize(x, linear.inputs, norm, row);
        fetch_lines(x + linear.inputs, linear.inputs);  // the next row
        int64_t at = (r - r % TILE_ROWS) * Packed(linear).words + r % TILE_ROWS * LINE;
        with_weights(linear.format, [&](auto w) {
            using Math = typename decltype(w)::Math;
            int padded = prepare_row<decltype(w)>(row, linear.inputs);
            float step = Math::PEAK ? step_size(row, padded, Math::PEAK, Math::LENGTH) : 1;
            if constexpr (Math::GROUPED) {
                scales[r] = encode_groups<Math>(row, padded, step, encoded + at,
                                                groups + at / GROUP_WORDS, LINES);
            } else {
                scales[r] = encode_row<Math>(row, padded, step, encoded + at, LINES);
            }
        });
    }

    // One panel times up to BLOCK_ROWS encoded rows, the first of which starts a tile.
    void multiply(const Worker& worker, const Linear& linear, int panel, int first, int rows,
                  const Output& output) const {
        with_weights(linear.format, [&](auto w) {
            multiply_panel<decltype(w)>(Packed(linear), panel, first, rows, linear, output,
                                        panel_copies + worker.id * 2 * PIECE_WORDS);
        });
    }

private:
    template <class W>
    void multiply_panel(const Packed& packed, int panel, int first, int rows, const Linear& linear,
                        const Output& output, Words* copy) const {
        using Math = typename W::Math;
        using Storage = typename W::Storage;
        const Words *header = packed.panel(panel), *next = header + packed.header;
        int later_tiles = pieces(rows, TILE_ROWS) - 1;
        int pace = pieces(Storage::VECTORS * sizeof(Words) / 2, std::max(later_tiles, 1));
        bool whole = CODE_BITS<Storage> == 4 && packed.whole_scales(panel);
        Words totals[2 * BLOCK_ROWS];
        for (int done = 0; done < packed.words; done += PIECE_WORDS) {
            int words = std::min(PIECE_WORDS, packed.words - done);
            bool last = done + words == packed.words;
            Piece piece{next, words, packed.group_words, copy, nullptr, pace};
            next += packed.vectors<Storage>(words);
            piece.ahead = reinterpret_cast<const char*>(next + FAR_AHEAD);
            for (int row = first; row < first + rows; row += TILE_ROWS) {
                int count = std::min(TILE_ROWS, first + rows - row);
                int64_t at = int64_t(row) * packed.words + done * TILE_ROWS;
                Words* sums = totals + 2 * (row - first);
                if (last) claim_output(linear, output, row, count, panel);
                Turn turn = row > first ? LATER_TILE : later_tiles ? FIRST_TILE : ONLY_TILE;
                bool crossed = Math::CROSSES && should_cross(count);
                choose_tile<Math, Storage>(count, turn, crossed, whole)(
                    piece, encoded + at, groups + at / GROUP_WORDS, sums, done == 0);
                if (turn == LATER_TILE) piece.ahead += pace * words;
                else if (IS_PACKED<Storage>) piece.weights = copy;
                if (!last) continue;
                finish_tile<Math::PEAK != 0>(sums, count, crossed, scales + row, header, linear,
                                             output, row, panel);
            }
        }
    }

    int64_t most_inputs = 0, most_words = 0;
    int32_t* encoded;  // [tile][line][TILE_ROWS][LINE]
    Groups* groups;
    RowScale* scales;
    float* row_copies;
    Words* panel_copies;
};
