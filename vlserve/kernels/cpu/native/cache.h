// The layout of keys and values, and the step that rotates and stores them.
#pragma once
#include "rows.h"
#include "team.h"

constexpr int PAGE = 16;  // tokens
constexpr int LARGEST_HEAD = 256;

// Blocks that lie together for each head, so that a sequence's pages mostly make long runs.
constexpr int SHELF = 16;

// In int16, each query, key and value has a step of its own. A query and a key are as long as keeps
// their dot product within 32 bits, and their sum within 16.
constexpr float HEAD_PEAK = 16000, HEAD_LENGTH = 46000, VALUE_PEAK = 1023;

template <class F>
inline void with_cache(const Cache& cache, F f) {
    cache.narrow ? f(Int16()) : f(Float32());
}

// `head` has room for LARGEST_HEAD numbers, and so has `words`.
template <class Math>
inline RowScale encode_head(float* head, int n, int32_t* words) {
    int padded = pad_row(head, n);
    float step = Math::PEAK ? step_size(head, padded, HEAD_PEAK, HEAD_LENGTH) : 1;
    return encode_row<Math>(head, padded, step, words, LINE);
}

// With G numbers to a word, a page of keys is [dim / G][PAGE] words and a page of values is
// [PAGE / G][dim]: both are panels for the register tile as they lie. In integers, a page ends with
// a float for each token: a key's step, or the base-2 logarithm of one over a value's.
template <class Math>
struct Pages {
    static constexpr int G = Math::PER_WORD;
    static constexpr bool INTEGER = Math::PEAK != 0;

    int32_t *keys, *values;
    int kv_heads, per_block, dim;  // dim is padded

    Pages(const Cache& cache, const Heads& heads)
        : keys(static_cast<int32_t*>(cache.keys)),
          values(static_cast<int32_t*>(cache.values)),
          kv_heads(heads.kv),
          per_block(cache.block_size / PAGE),
          dim(round_up(heads.dim, 16)) {}

    int scales_at() const { return PAGE * dim / G; }
    int size() const { return scales_at() + INTEGER * PAGE; }

    int64_t offset(int64_t block, int head, int page) const {
        int64_t place = (block / SHELF * kv_heads + head) * SHELF + block % SHELF;
        return (place * per_block + page) * size();
    }

    int64_t page_of(int slot, int head) const {
        return offset(slot / PAGE / per_block, head, slot / PAGE % per_block);
    }

    // One key touches every line of its page.
    void claim(int slot, int head) const {
        int64_t at = page_of(slot, head);
        claim_lines(keys + at, size()), claim_lines(values + at, size());
    }

    // `key` and `value` have `n` numbers, and room to be padded.
    void write(int slot, int head, float* key, float* value, int n) const {
        int token = slot % PAGE;
        int64_t at = page_of(slot, head);
        alignas(64) int32_t words[LARGEST_HEAD];
        float step = encode_head<Math>(key, n, words).scale;
        for (int i = 0; i < dim / G; i += 8) {
            UNROLLED for (int j = i; j < i + 8; j++) keys[at + j * PAGE + token] = words[j];
        }
        int padded = pad_row(value, n);
        int32_t* row = values + at + token / G * dim;
        if constexpr (INTEGER) {
            float log = -std::log2(step_size(value, padded, VALUE_PEAK, INFINITY));
            store(keys + at + scales_at() + token, step);
            store(values + at + scales_at() + token, log);
            Floats factor = power_of_two(splat(log));
            // Another thread may be writing the other halves.
            for (int i = 0; i < dim; i += LANES)
                store_halves(row + i, token % G, to_integers(load(value + i) * factor));
        } else {
            std::memcpy(row, value, dim * sizeof *value);
        }
    }
};

inline void normalize_and_rotate(const float* x, int dim, const Norm& norm, const Batch& batch,
                                 int64_t token, float* out) {
    if (norm.weight || !batch.cos) normalize(x, dim, norm, out), x = out;
    if (!batch.cos) return;
    for (int half = dim / 2, i = 0; i < half; i += LANES) {
        int left = half - i;
        Floats cos = load_first(batch.cos + token * half + i, left);
        Floats sin = load_first(batch.sin + token * half + i, left);
        Floats low = load_first(x + i, left), high = load_first(x + half + i, left);
        store_first(out + i, low * cos - high * sin, left);
        store_first(out + half + i, high * cos + low * sin, left);
    }
}

// Tokens [first, first + count), whose projections start at `qkv`. `queries` is for all tokens.
template <class Math>
void rotate_and_cache_head(const float* qkv, int64_t first, int count, int head, const Heads& heads,
                           const Pages<Math>& pages, const Batch& batch, float* queries) {
    const int dim = heads.dim, group = heads.queries / heads.kv;
    const int32_t* slots = batch.slots + first;
    for (int row = 0; row < count; row++) {
        bool new_page = row == 0 || slots[row] / PAGE != slots[row - 1] / PAGE;
        if (new_page && slots[row] >= 0) pages.claim(slots[row], head);
    }
    alignas(64) float key[LARGEST_HEAD], value[LARGEST_HEAD];
    for (int row = 0; row < count; row++, qkv += (heads.queries + 2 * heads.kv) * dim) {
        const int64_t token = first + row;
        const float *q = qkv + head * group * dim, *k = qkv + (heads.queries + head) * dim;
        const float* v = k + heads.kv * dim;
        float* rotated = queries + (token * heads.queries + head * group) * dim;
        // For the next head, which is the next task.
        fetch_lines(q + group * dim, dim), fetch_lines(k + dim, dim), fetch_lines(v + dim, dim);
        if (head + 1 < heads.kv) claim_lines(rotated + group * dim, dim);
        for (int at = 0; at < group * dim; at += dim)
            normalize_and_rotate(q + at, dim, heads.q_norm, batch, token, rotated + at);
        if (slots[row] < 0) continue;
        normalize_and_rotate(k, dim, heads.k_norm, batch, token, key);
        copy_row(v, dim, value);
        pages.write(slots[row], head, key, value, dim);
    }
}

// The same for all heads. A task takes a page's worth of tokens, so threads seldom share a line.
inline void rotate_and_cache(Worker& worker, const float* qkv, int first, int count,
                             const Heads& heads, const Cache& cache, const Batch& batch,
                             float* queries) {
    int64_t width = (heads.queries + 2 * heads.kv) * heads.dim;
    worker.phase(pieces(count, PAGE) * heads.kv, [&](int task) {
        int head = task % heads.kv, start = task / heads.kv * PAGE;
        with_cache(cache, [&](auto math) {
            rotate_and_cache_head(qkv + start * width, first + start, std::min(PAGE, count - start),
                                  head, heads, Pages<decltype(math)>(cache, heads), batch, queries);
        });
    });
}

// Whether every index stays within the cache and the step.
inline bool is_valid(const Batch& batch, const Cache& cache) {
    for (int t = 0; t < batch.tokens; t++) {
        if (batch.slots[t] >= int64_t(cache.blocks) * cache.block_size) return false;
    }
    for (int s = 0; s < batch.seqs; s++) {
        int blocks = pieces(batch.lengths[s], cache.block_size);
        if (batch.query_starts[s] > batch.query_starts[s + 1] || blocks > batch.table_width)
            return false;
        for (int b = 0; b < blocks; b++) {
            if (uint32_t(batch.tables[int64_t(s) * batch.table_width + b]) >=
                uint32_t(cache.blocks))
                return false;
        }
    }
    return batch.query_starts[0] == 0 && batch.query_starts[batch.seqs] <= batch.tokens;
}
