// Attention of one register tile of queries to one span of keys.
//
// Spans start at multiples of SPAN. Each has its own softmax, and a query merges its spans in
// order. So the bits are the same in prefill and decode, and when threads share a query's spans.
#pragma once
#include "cache.h"

constexpr int SPAN = 256;
constexpr int SPAN_PAGES = SPAN / PAGE;
// Rows of queries and scores are this many words apart, which spreads them over the cache's sets.
constexpr int STRIDE = std::max(SPAN, LARGEST_HEAD) + LINE;

// A query's softmax so far: `dim` weighted values, the total weight in LANES parts, and the
// base-2 logarithm of the unit that those are in.
struct Partial {
    static int size(int dim) { return dim + 2 * LANES; }

    static void merge(float* into, const float* from, int dim) {
        Floats old_unit = load(into + dim + LANES), new_unit = load(from + dim + LANES);
        Floats unit = max(old_unit, new_unit);
        Floats a = power_of_two(old_unit - unit), b = power_of_two(new_unit - unit);
        for (int i = 0; i <= dim; i += LANES)
            store(into + i, fma(load(into + i), a, load(from + i) * b));
        store(into + dim + LANES, unit);
    }

    static void finish(const float* p, int dim, float* out, int n) {
        float inverse = 1 / sum_lanes(load(p + dim));
        for (int i = 0; i < n; i += LANES) store_first(out + i, load(p + i) * inverse, n - i);
    }
};

// The integer weight of a span's largest contribution, such that the span's sums fit 32 bits. A
// contribution under half a step vanishes: at the very worst, 1/64 of the largest in all.
constexpr int WEIGHT_PEAK = 8192;
static_assert(SPAN * WEIGHT_PEAK * double(VALUE_PEAK) < 0x1p31);

// A register tile of encoded queries. Row r sees the span's first visible[r] keys, and no row sees
// more than the last.
struct Queries {
    const int32_t* words;
    const RowScale* scales;
    const int* visible;
    int rows;
};

// One head's keys [start, stop) in the sequence that has this block table. It is never empty.
struct KeyRange {
    const int32_t* table;
    int head, start, stop;
};

// Brings a span's pages into the second cache. It goes through the keys and the values in order and
// abreast, because memory delivers two such streams faster than one, or than scattered lines.
struct Fetcher {
    const int32_t *const *keys, *const *values;
    int page_words, page = 0, at = 0;

    // A tile that calls this for every two steps fetches a span as long as its own.
    __attribute__((always_inline)) void advance() {
        fetch<2 * sizeof(Words), 2>(keys[page] + at);
        fetch<2 * sizeof(Words), 2>(values[page] + at);
        if ((at += 2 * LANES) < page_words) return;
        fetch<1, 2>(keys[page] + at), fetch<1, 2>(values[page] + at);  // their scales, if any
        at = 0, page = std::min(page + 1, SPAN_PAGES - 1);
    }
};

template <class Math>
class Span {
public:
    // The first span of `own`. The first of `next` is fetched meanwhile.
    Span(const Pages<Math>& pages, int dim, const KeyRange& own, const KeyRange& next)
        : dim(dim),
          padded_dim(pages.dim),
          scales_at(pages.scales_at()),
          length(std::min(SPAN, own.stop - own.start)),
          ahead{keys + SPAN_PAGES, values + SPAN_PAGES, scales_at} {
        find_pages(pages, own, 0), find_pages(pages, next, SPAN_PAGES);
    }

    // Writes a Partial for each row, which means nothing if the row sees no key.
    void attend(const Queries& queries, float* partials) {
        int count = queries.visible[queries.rows - 1], size = Partial::size(padded_dim);
        bool crossed =
            Math::CROSSES && should_cross(queries.rows) && !cold;  // or memory is the limit
        if (crossed && !has_key_terms) total_key_terms();
        with_tile<Math>(queries.rows, crossed,
                        [&](auto n, auto c) { score<n, c>(queries, count); });
        if (INTEGER && cold) find_value_factors();
        if (crossed) soften<true>(queries, count, partials + padded_dim);
        else soften<false>(queries, count, partials + padded_dim);
        // Unused slots may hold anything, which a weight of zero would not cancel.
        alignas(64) int32_t last[PAGE * LARGEST_HEAD / G];
        const int32_t* pages[SPAN_PAGES];
        std::copy_n(values, SPAN_PAGES, pages);
        if (count % PAGE)
            pages[count / PAGE] = keep_first(values[count / PAGE], count % PAGE, last);
        int page_count = pieces(count, PAGE);
        if (crossed && values_in_terms != count) total_value_terms(pages, count);
        with_tile<Math>(queries.rows, crossed, [&](auto n, auto c) {
            int at = 0;
            for (; at + LANES < dim; at += 2 * LANES)
                weigh<n, 2, c>(pages, page_count, at, partials);
            if (at < dim) weigh<n, 1, false>(pages, page_count, at, partials), at += LANES;
            for (int r = 0; at < padded_dim && r < n; r++)
                store(partials + r * size + at, Floats{});
        });
        cold = false;
    }

private:
    static constexpr int G = Math::PER_WORD;
    static constexpr bool INTEGER = Pages<Math>::INTEGER;

    void find_pages(const Pages<Math>& pages, const KeyRange& range, int first) {
        auto [block, page] = std::div(range.start / PAGE, pages.per_block);
        for (int i = first, left = range.stop - range.start; i < first + SPAN_PAGES; i++) {
            int64_t at = pages.offset(range.table[block], range.head, page);
            keys[i] = pages.keys + at, values[i] = pages.values + at;
            if ((left -= PAGE) > 0 && ++page == pages.per_block) block++, page = 0;
        }
    }

    // Where a vector of keys starts in its page's rows.
    const int32_t* key_lanes(int key) const { return keys[key / PAGE] + key % PAGE; }

    void total_key_terms() {
        for (int key = 0; key < length; key += 2 * LANES) {
            Words terms[2] = {};
            for (int at = 0; at < scales_at; at += 2 * PAGE) {
                UNROLLED for (int c = 0; c < 2; c++) {
                    const int32_t* k = key_lanes(key + c * LANES) + at;
                    dot_int16(terms[c], load<Words>(k), load<Words>(k + PAGE));
                }
            }
            std::copy_n(terms, 2, key_terms + key / LANES);
        }
        has_key_terms = true;
    }

    void total_value_terms(const int32_t* const* pages, int count) {
        for (int at = 0; at + LANES < dim; at += 2 * LANES) {
            Words terms[2] = {};
            for (int token = 0; token < round_up(count, PAGE); token += 2 * G) {
                const int32_t* v = pages[token / PAGE] + token % PAGE / G * padded_dim + at;
                UNROLLED for (int c = 0; c < 2; c++, v += LANES)
                    dot_int16(terms[c], load<Words>(v), load<Words>(v + padded_dim));
            }
            std::copy_n(terms, 2, value_terms + at / LANES);
        }
        values_in_terms = count;
    }

    Floats value_logs(int key) const { return load(values[key / PAGE] + scales_at + key % PAGE); }

    // A factor is finite even in an unused slot, where it meets a weight of zero.
    void find_value_factors() {
        for (int key = 0; key < round_up(length, 2 * LANES); key += LANES)
            value_factors[key / LANES] = power_of_two(min(value_logs(key), splat(100)));
    }

    // Leaves each key's weight in `scores` as a base-2 logarithm, and each row's largest in `most`.
    // An integer weight includes its value's step.
    template <int ROWS, bool CROSSED>
    __attribute__((noinline)) void score(const Queries& queries, int count) {
        const int end = round_up(dim, 2 * G) / G * PAGE;
        const bool fetching = cold;
        Fetcher fetcher = ahead;  // in registers
        float query_steps[ROWS];
        for (int r = 0; r < ROWS; r++)
            query_steps[r] = queries.scales[r].scale * score_scale, most[r] = splat(-INFINITY);
        for (int key = 0; key < count; key += 2 * LANES) {
            const int32_t *k[] = {key_lanes(key), key_lanes(key + LANES)}, *q = queries.words;
            Words sums[ROWS][2] = {};
            for (int at = 0; at < end; at += 2 * PAGE, q += 2) {
                if (fetching) fetcher.advance();
                auto read = [&](int step, int c) { return load<Words>(k[c] + at + step * PAGE); };
                accumulate_two<Math, CROSSED>(sums, read, q, STRIDE);
            }
            Floats steps[2], logs[2];
            UNROLLED for (int c = 0; INTEGER && c < 2; c++)
                steps[c] = load(k[c] + scales_at), logs[c] = value_logs(key + c * LANES);
            const bool all_seen = key + 2 * LANES <= queries.visible[0];
            UNROLLED for (int r = 0; r < ROWS; r++) {
                if (CROSSED)
                    uncross(sums[r], r, queries.scales[r].crossed, key_terms + key / LANES);
                Floats x[2], step = splat(query_steps[r]);
                UNROLLED for (int c = 0; c < 2; c++) {
                    x[c] = INTEGER ? fma(to_floats(sums[r][c]) * steps[c], step, -logs[c])
                                   : Floats(sums[r][c]) * step;
                }
                UNROLLED for (int c = 0; !all_seen && c < 2; c++) {
                    int seen = queries.visible[r] - key - c * LANES;
                    x[c] = lane_numbers() < seen ? x[c] : splat(-INFINITY);
                }
                store(scores + r * STRIDE + key, x[0]),
                    store(scores + r * STRIDE + key + LANES, x[1]);
                most[r] = max(most[r], max(x[0], x[1]));
            }
        }
        ahead = fetcher;
    }

    // Turns each row of scores into words of weights in place, and writes its total and its unit.
    // Each loop over the rows is short, so that their latencies overlap.
    template <bool CROSSED>
    __attribute__((noinline)) void soften(const Queries& queries, int count, float* totals) {
        const int rows = queries.rows, size = Partial::size(padded_dim);
        const int pairs = pieces(count, 2 * LANES);
        Words terms[TILE_ROWS];
        for (int r = 0; r < rows; r++) most[r] = splat(max_lanes(most[r]));
        for (int r = 0; r < rows; r++, totals += size) {
            Floats *row = reinterpret_cast<Floats*>(scores + r * STRIDE), unit = most[r];
            Floats total[2] = {};
            Words *weights = reinterpret_cast<Words*>(row), own_terms = {};
            const Floats* factors = value_factors;
            for (const Floats* end = row + 2 * pairs; row < end; row += 2, factors += 2) {
                Floats p[2];
                UNROLLED for (int j = 0; j < 2; j++) {
                    p[j] = INTEGER ? rough_power_of_two(row[j] - unit, WEIGHT_PEAK)
                                   : power_of_two(row[j] - unit);
                    total[j] = INTEGER ? fma(p[j], factors[j], total[j]) : total[j] + p[j];
                }
                UNROLLED for (int j = 0; j < 2; j += G, weights++) {
                    *weights = Math::encode(p + j);
                    if constexpr (CROSSED) add_row_terms(own_terms, *weights);
                }
            }
            terms[r] = own_terms;
            store(totals, total[0] + total[1]), store(totals + LANES, unit);
        }
        for (int r = 0; CROSSED && r < rows; r++) weight_terms[r] = sum_lanes(terms[r]);
    }

    const int32_t* keep_first(const int32_t* page, int tokens, int32_t* copy) const {
        int whole = tokens / G * padded_dim;
        std::copy_n(page, whole, copy);
        std::fill(copy + whole, copy + scales_at, 0);
        for (int i = whole; tokens % G && i < whole + padded_dim; i += LANES)
            store(copy + i, load<Words>(page + i) & 0xffff);
        return copy;
    }

    template <int ROWS, int COLUMNS, bool CROSSED>
    __attribute__((noinline)) void weigh(const int32_t* const* pages, int count, int first_dim,
                                         float* partials) {
        const int32_t* weights = reinterpret_cast<const int32_t*>(scores);
        const int width = padded_dim;
        const bool fetching = cold;
        Fetcher fetcher = ahead;
        Words sums[ROWS][COLUMNS] = {};
        for (int page = 0; page < count; page++) {
            const int32_t* v = pages[page] + first_dim;
            ROLLED for (int pair = 0; pair < PAGE / G / 2; pair++, v += 2 * width, weights += 2) {
                if (fetching) fetcher.advance();
                auto read = [&](int step, int c) {
                    return load<Words>(v + step * width + c * LANES);
                };
                accumulate_two<Math, CROSSED>(sums, read, weights, STRIDE);
            }
        }
        ahead = fetcher;
        UNROLLED for (int r = 0; INTEGER && r < ROWS; r++) {
            if constexpr (CROSSED)
                uncross(sums[r], r, weight_terms[r], value_terms + first_dim / LANES);
            UNROLLED for (Words& sum : sums[r]) sum = Words(to_floats(sum));
        }
        store_tile(sums, partials + first_dim, Partial::size(padded_dim));
    }

    alignas(64) float scores[TILE_ROWS * STRIDE];  // and then weights
    Floats most[TILE_ROWS], value_factors[SPAN / LANES];
    // See crossing.h.
    Words key_terms[SPAN / LANES], value_terms[LARGEST_HEAD / LANES];
    int32_t weight_terms[TILE_ROWS];
    bool has_key_terms = false;
    int values_in_terms = 0;

    // This span's pages and, to fetch ahead, the next one's. Entries past a last page repeat it.
    const int32_t *keys[2 * SPAN_PAGES], *values[2 * SPAN_PAGES];
    int dim, padded_dim, scales_at, length;
    Fetcher ahead;  // of the next span
    float score_scale = LOG2_E / std::sqrt(float(dim));
    bool cold = true;  // no tile has read the span yet
};
