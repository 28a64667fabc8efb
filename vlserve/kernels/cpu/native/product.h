// Matrix products. Each result is one chain of multiply-adds in input order, so its bits do not
// depend on how many rows there are, where its row sits, or which thread takes it.
#pragma once
#include "nibbles.h"

constexpr int BLOCK_ROWS = 192;    // rows that meet a panel while it is in cache
constexpr int PIECE_WORDS = 512;   // steps of a panel that stay in cache for those rows
constexpr int FEW_ROWS = 12;       // see Turn
// With so few rows, memory is the limit. A core reads several streams of it up to half again as
// fast as one, so that many panels are read abreast.
constexpr int MOST_ABREAST_ROWS = 4, STREAMS = 3;

// Rows go through in runs of this many, which bounds scratch memory and keeps it in cache.
inline int run_length(int rows, int threads) {
    int most = 2 * BLOCK_ROWS * pieces(threads, 8);
    return round_up(pieces(rows, pieces(rows, most)), TILE_ROWS);
}

// Up to FEW_ROWS, each tile is on its own. With more, the first tile that meets a piece of a panel
// unpacks it for the later ones, as it streams in from memory.
enum Turn { LONE_TILE, FIRST_TILE, LATER_TILE };
static_assert(FEW_ROWS >= TILE_ROWS, "a first tile is a whole one");

struct Piece {
    const Words* weights;
    int words, group_words;
    Words* unpacked;    // by the first tile, for the later ones
    const char* ahead;  // which share out fetching the next piece,
    int pace;           // this many bytes a step
};

// For a tile that takes its weights from memory, and is at the two steps that start at `at`.
template <class Storage, int ROWS, Turn TURN>
__attribute__((always_inline)) inline void fetch_weights(const Words* at) {
    constexpr int BYTES = Storage::VECTORS * sizeof(Words);
    if constexpr (ROWS <= MOST_ABREAST_ROWS) {
        fetch<BYTES>(at + NEAR_AHEAD);
    } else if constexpr (TURN == LONE_TILE && TILE_ROWS < FEW_ROWS) {
        fetch<BYTES>(at + FAR_AHEAD / 2);  // a small tile has no time for two fetches of a line
    } else {
        fetch<BYTES, 2>(at + FAR_AHEAD), fetch<BYTES>(at + NEAR_AHEAD);
    }
}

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
                } else {
                    fetch_weights<Storage, ROWS, TURN>(w.at);
                }
                if constexpr (TURN != LONE_TILE) fetch<2 * TILE_ROWS * 4>(later_rows);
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

using Tile = void (*)(const Piece&, const int32_t*, const Groups*, Words*, bool);

template <class Math, class Storage>
inline Tile choose_tile(int rows, Turn turn, bool crossed, bool whole_scales) {
    Tile tile;
    with_tile<Math>(rows, crossed, [&](auto n, auto c) {
        tile = turn == LONE_TILE ? multiply_tile<Math, Storage, n, LONE_TILE, c>
                                 : multiply_tile<Math, Whole, n, LATER_TILE, c>;
        if constexpr (CODE_BITS<Storage> == 4 && n <= MOST_NIBBLE_ROWS && !c) {
            if (turn == LONE_TILE && whole_scales) tile = nibble_tile<n>;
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

// The panels of one task. They lie far apart, and the next task has those that follow them, so a
// thread reads memory in that many long streams.
struct Part {
    int first, stride;
    int operator[](int i) const { return first + i * stride; }
};

// The number of parts, which is also their stride.
inline int count_parts(const Linear& linear, int rows, int threads) {
    int panels = Packed(linear).panels, fewest = round_up(pieces(panels, STREAMS), threads);
    return rows > MOST_ABREAST_ROWS ? panels : std::min(panels, fewest);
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
        int parts = count_parts(linear, rows, worker.threads);
        worker.phase(pieces(rows, block) * parts, [&](int task) {
            int first = task / parts * block;
            multiply(worker, linear, {task % parts, parts}, first, std::min(block, rows - first),
                     output);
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

    // A part times up to BLOCK_ROWS encoded rows, the first of which starts a tile.
    void multiply(const Worker& worker, const Linear& linear, Part part, int first, int rows,
                  const Output& output) const {
        Packed packed(linear);
        with_weights(linear.format, [&](auto w) {
            if (part[1] < packed.panels)
                return multiply_abreast<decltype(w)>(packed, part, first, rows, linear, output);
            multiply_panel<decltype(w)>(packed, part[0], first, rows, linear, output,
                                        panel_copies + worker.id * 2 * PIECE_WORDS);
        });
    }

private:
    // The panels take turns at one tile of rows, a line or a group of codes at a time.
    template <class W>
    void multiply_abreast(const Packed& packed, Part part, int first, int rows,
                          const Linear& linear, const Output& output) const {
        using Math = typename W::Math;
        using Storage = typename W::Storage;
        const int count = pieces(packed.panels - part.first, part.stride);
        const int words = std::max(LINE, packed.group_words);
        Tile tiles[STREAMS];
        Words totals[STREAMS][2 * TILE_ROWS];
        for (int i = 0; i < count; i++) {
            bool whole = CODE_BITS<Storage> == 4 && packed.whole_scales(part[i]);
            tiles[i] = choose_tile<Math, Storage>(rows, LONE_TILE, false, whole);
            claim_output(linear, output, first, rows, part[i]);
            fetch<Packed::TERMS * sizeof(Words)>(packed.panel(part[i]));  // its scales and biases
        }
        for (int done = 0; done < packed.words; done += words) {
            int64_t at = int64_t(first) * packed.words + done * TILE_ROWS;
            Piece piece{packed.panel(part.first) + packed.header + packed.vectors<Storage>(done),
                        std::min(words, packed.words - done), packed.group_words};
            for (int i = 0; i < count; i++, piece.weights += part.stride * packed.panel_vectors)
                tiles[i](piece, encoded + at, groups + at / GROUP_WORDS, totals[i], done == 0);
        }
        for (int i = 0; i < count; i++) {
            finish_tile<Math::PEAK != 0>(totals[i], rows, false, scales + first,
                                         packed.panel(part[i]), linear, output, first, part[i]);
        }
    }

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
                Turn turn = rows <= FEW_ROWS ? LONE_TILE : row > first ? LATER_TILE : FIRST_TILE;
                bool crossed = Math::CROSSES && should_cross(count);
                choose_tile<Math, Storage>(count, turn, crossed, whole)(
                    piece, encoded + at, groups + at / GROUP_WORDS, sums, done == 0);
                if (turn == LATER_TILE) piece.ahead += pace * words;
                else if (turn == FIRST_TILE && IS_PACKED<Storage>) piece.weights = copy;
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
