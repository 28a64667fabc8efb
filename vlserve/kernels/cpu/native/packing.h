// Weights in panels of two vectors of outputs, each panel one run of memory.
#pragma once
#include "groups.h"
#include "team.h"

constexpr int PANEL = 2 * LANES;
// A stream is fetched into the second cache, which can wait for more lines, and then the first.
constexpr int FAR_AHEAD = 8192 / sizeof(Words), NEAR_AHEAD = 1024 / sizeof(Words);
// Words from one line of an encoded row to its next: the rows of a tile are interleaved.
constexpr int LINES = TILE_ROWS * LINE;
// What whole scales may cost a panel, relative to its weights. Past this it keeps finer ones.
constexpr float MOST_SCALE_ERROR = 1.2e-3;

template <class F>
inline auto with_weights(int format, F f) {
    switch (format) {
        case FLOAT32: return f(Weights<Float32, Whole>());
        case FLOAT32_FROM_BFLOAT16: return f(Weights<Float32, UpperHalves>());
        case BFLOAT16: return with_bfloat16(f);
        case INT16: return f(Weights<Int16, TwelveBits, 12>());
        case CODES_4: return f(Weights<Int16, Codes<4>, 13>());
        case CODES_8: return f(Weights<Int16, Codes<8>, 13>());
        default: return f(Weights<Int8, Whole, 8>());
    }
}

// A panel is its scales, its biases, its columns' own terms if it can be crossed, and then its
// weights step by step along the inputs.
// A gated panel has a vector of gates and the matching vector of values.
// Each group of codes is led by two vectors of factors: see Reader.
struct Packed {
    static constexpr int BIASES = 2, TERMS = 4;  // places in the header

    int header;  // vectors
    int words;  // in one row
    int group_words;
    int panels;
    int64_t panel_vectors;
    Words* data;

    explicit Packed(const Linear& linear)
        : group_words(linear.group / 2), data(reinterpret_cast<Words*>(linear.data)) {
        panels = pieces(linear.outputs, linear.gated ? LANES : PANEL);
        with_weights(linear.format, [&](auto w) {
            using Math = typename decltype(w)::Math;
            header = TERMS + 2 * Math::CROSSES + (linear.format == CODES_4);
            words = round_up(linear.inputs, ROW_MULTIPLE) / Math::PER_WORD;
            panel_vectors = header + vectors<typename decltype(w)::Storage>(words);
        });
    }

    // Those that hold this many steps, from the start of a group.
    template <class Storage>
    int64_t vectors(int steps) const {
        int64_t factors = CODE_BITS<Storage> ? 2 * pieces(steps, group_words) : 0;
        return steps / 2 * Storage::VECTORS + factors;
    }

    Words* panel(int64_t index) const { return data + index * panel_vectors; }
    // Of 4-bit codes: whether every scale in the panel is a whole number of steps. See nibbles.h.
    int32_t& whole_scales(int64_t index) const {
        return *reinterpret_cast<int32_t*>(panel(index) + header - 1);
    }
    int64_t bytes() const { return panels * panel_vectors * sizeof(Words); }
};

// Walks a panel's weights two steps at a time, from the start of a group.
//
// Codes become int16 as they are read, so their products are those of the default format. A factor
// is a word with the group's scale as a fraction in its low half, and its scaled zero in the other.
template <class Storage>
class Reader {
public:
    const Words* at;

    Reader(const Words* at, int group_words) : at(at), group_lines(group_words / LINE) {}

    __attribute__((always_inline)) void start_line() {
        if constexpr (CODE_BITS<Storage> != 0) {
            if (lines_left--) return;
            lines_left = group_lines - 1;
            UNROLLED for (int c = 0; c < 2; c++, at++) {
                fractions[c] = Shorts((*at & 0xffff) | *at << 16);
                zeros[c] = Shorts((*at >> 16 & 0xffff) | (*at & ~0xffff));
            }
        }
    }

    __attribute__((always_inline)) Words get(int i) const {
        Words stored = Storage::get(at, i);
        if constexpr (CODE_BITS<Storage> == 0) return stored;
        else return Words(times_fraction(Shorts(stored), fractions[i % 2]) - zeros[i % 2]);
    }

    void advance() { at += Storage::VECTORS; }

private:
    int group_lines, lines_left = 0;
    Shorts fractions[2] = {}, zeros[2] = {};
};

inline void read_floats(const Source& source, int64_t from, int n, float* out) {
    if (!source.bfloat16)
        return void(std::copy_n(static_cast<const float*>(source.weight) + from * n, n, out));
    const uint16_t* halves = static_cast<const uint16_t*>(source.weight) + from * n;
#pragma omp simd
    for (int i = 0; i < n; i++) reinterpret_cast<uint32_t*>(out)[i] = uint32_t(halves[i]) << 16;
}

// Each of these two writes row `from` into lines, as column `c`, and returns its step. A negative
// `from` is a row of zeros. `row` is scratch.

template <class W>
float pack_floats(const Source& source, const Linear& linear, int64_t from, int c, float* row,
                  int32_t* lines) {
    using Math = typename W::Math;
    if (from >= 0) read_floats(source, from, linear.inputs, row);
    else std::fill_n(row, linear.inputs, 0.f);
    int padded = prepare_row<W>(row, linear.inputs);
    float step = Math::PEAK ? step_size(row, padded, W::PEAK, Math::WEIGHT_LENGTH) : 1;
    if constexpr (Math::GROUPED) step = fit_weight_groups(row, padded, step);
    encode_row<Math>(row, padded, step, lines + c * LINE, PANEL * LINE);
    return W::MIXED ? step / mix_length(padded) : step;
}

// It also writes the column's factors, where the panel's `weights` have room. With `error`,
// scales become whole numbers of steps, and the row's squared relative error is added to it.
template <class W>
float pack_codes(const Source& source, const Linear& linear, int64_t from, int c, float* row,
                 int32_t* lines, Words* weights, float* error) {
    using Storage = typename W::Storage;
    constexpr int SHIFT = 16 - CODE_BITS<Storage>, WHOLE = 1 << (15 - SHIFT);  // a fraction of one
    Packed packed(linear);
    int n = from < 0 ? 0 : linear.inputs, padded = 2 * packed.words, size = linear.group;
    int64_t first = std::max<int64_t>(from, 0), groups = pieces(linear.inputs, size);
    const int8_t* codes = static_cast<const int8_t*>(source.weight) + first * linear.inputs;
    const int8_t* zeros = source.zeros + first * groups;
    const float* scales = source.scales + first * groups;
    auto is_used = [&](int g) {  // a group of zeros may have any scale
        auto differs = [&](int8_t code) { return code != zeros[g]; };
        return std::any_of(codes + std::min(n, g * size), codes + std::min(n, g * size + size),
                           differs);
    };
    float largest = 0;
    for (int g = 0; g * size < n; g++) {
        int end = std::min(n, g * size + size), zero = zeros[g];
        float scale = scales[g];
#pragma omp simd
        for (int i = g * size; i < end; i++) row[i] = (codes[i] - zero) * scale;
        if (is_used(g)) largest = std::max(largest, std::abs(scale));
    }
    std::fill(row + n, row + padded, 0.f);
    // Rounding a scale to whole steps lengthens the row by less than 8 for each weight.
    float length = W::Math::WEIGHT_LENGTH - (error ? 8 * std::sqrt(float(padded)) : 0);
    float step = std::max(step_size(row, padded, W::PEAK, length), largest * WHOLE / 32767);
    if (error && largest >= step) step = largest / std::floor(largest / step);
    double squares = 0, lost = 0;
    for (int g = 0, unit = error ? WHOLE : 1; g * size < padded; g++) {
        bool used = is_used(g) && std::isfinite(step);
        int fraction = used ? unit * std::lrint(scales[g] * (WHOLE / unit) / step) : 0;
        if (error && used && scales[g] != 0) {
            double own = 0, off = fraction * double(step) / WHOLE / scales[g] - 1;
#pragma omp simd reduction(+ : own)
            for (int i = g * size; i < std::min(n, g * size + size); i++) own += row[i] * row[i];
            squares += own, lost += own * off * off;
        }
        int zero = used ? (zeros[g] * (1 << SHIFT) * fraction + (1 << 14)) >> 15 : 0;
        Words* factors = weights + packed.vectors<Storage>(g * packed.group_words);
        factors[c / LANES][c % LANES] = (fraction & 0xffff) | zero * (1 << 16);
    }
    if (squares > 0) *error += lost / squares;
    // The inputs past the row's end are zero, but a crossed sum needs small weights there too.
    int16_t filler = n ? zeros[(n - 1) / size] * (1 << SHIFT) : 0;
    for (int at = 0; at < padded; at += 2 * LINE) {
        int16_t* line = reinterpret_cast<int16_t*>(lines + (at / (2 * LINE) * PANEL + c) * LINE);
        int count = std::clamp(n - at, 0, 2 * LINE);
#pragma omp simd
        for (int i = 0; i < count; i++) line[i] = codes[at + i] * (1 << SHIFT);
        std::fill(line + count, line + 2 * LINE, filler);
    }
    return step;
}

template <class Storage>
void total_column_terms(const Packed& packed, Words* panel) {
    Reader<Storage> w(panel + packed.header, packed.group_words);
    Words terms[2] = {};
    for (int word = 0; word < packed.words; word += 2, w.advance()) {
        if (word % LINE == 0) w.start_line();
        UNROLLED for (int c = 0; c < 2; c++) dot_int16(terms[c], w.get(c), w.get(2 + c));
    }
    std::copy_n(terms, 2, panel + Packed::TERMS);
}

// `row` and `lines` are scratch for one row of floats and one panel of words.
template <class W>
void pack_panel(const Source& source, const Linear& linear, int index, float* row, int32_t* lines) {
    using Math = typename W::Math;
    using Storage = typename W::Storage;
    Packed packed(linear);
    float* header = reinterpret_cast<float*>(packed.panel(index));
    Words* out = packed.panel(index) + packed.header;
    auto pack_columns = [&](float* error) {
        int count = 0;
        for (int c = 0; c < PANEL; c++) {
            int output = linear.gated ? index * LANES + c % LANES : index * PANEL + c;
            int from = output + (linear.gated && c >= LANES ? linear.outputs : 0);
            if (output >= linear.outputs) from = -1;
            if constexpr (CODE_BITS<Storage> != 0)
                header[c] = pack_codes<W>(source, linear, from, c, row, lines, out, error);
            else header[c] = pack_floats<W>(source, linear, from, c, row, lines);
            header[PANEL + c] = from >= 0 && source.bias ? source.bias[from] : 0;
            count += from >= 0;
        }
        return count;
    };
    bool whole = false;
    if constexpr (CODE_BITS<Storage> == 4) {
        float error = 0;
        int count = pack_columns(&error);
        packed.whole_scales(index) = whole = std::sqrt(error / count) <= MOST_SCALE_ERROR;
    }
    if (!whole) pack_columns(nullptr);
    for (int word = 0; word < packed.words; word += 2, out += Storage::VECTORS) {
        if (CODE_BITS<Storage> && word % packed.group_words == 0) out += 2;
        const int32_t* column = lines + word / LINE * PANEL * LINE + word % LINE;
        Words steps[4];
        UNROLLED for (int i = 0; i < 4; i++) {
            Words step = {};
            UNROLLED for (int c = 0; c < LANES; c++)
                step[c] = column[(i % 2 * LANES + c) * LINE + i / 2];
            steps[i] = step ^ Math::WEIGHT_OFFSET;
        }
        Storage::put(out, steps);
    }
    if constexpr (Math::CROSSES) total_column_terms<Storage>(packed, packed.panel(index));
}

inline void pack(const Context& context, Scratch& scratch, const Source& source,
                 const Linear& linear) {
    Packed packed(linear);
    int64_t padded = round_up(linear.inputs, ROW_MULTIPLE), panel = int64_t(packed.words) * PANEL;
    float* rows = scratch.take<float>(context.threads * padded);
    int32_t* lines = scratch.take<int32_t>(context.threads * panel);
    run_team(context, [&](Worker& worker) {
        worker.phase(packed.panels, [&](int index) {
            with_weights(linear.format, [&](auto w) {
                pack_panel<decltype(w)>(source, linear, index, rows + worker.id * padded,
                                        lines + worker.id * panel);
            });
        });
    });
}
