// Gated DeltaNet: a causal convolution, the gated delta rule, and a gated norm.
//
// Tokens go through one at a time, and a state is stored as it is held, in float32. So the bits
// do not depend on where a chunk ends.
#pragma once
#include "cache.h"
#include "packing.h"

constexpr int MOST_TAPS = 8;
constexpr int STATE_MULTIPLE = 32;  // a matrix's columns are padded to this

// The recurrence of tokens [first, first + count), planned once and run for each layer.
class Recurrence {
public:
    Recurrence(const Batch& batch, int first, int count) : count(count) {
        for (int seq = 0; seq < batch.seqs; seq++) {
            int start = std::max(first, batch.query_starts[seq]);
            int stop = std::min(first + count, batch.query_starts[seq + 1]);
            // If its chunk began among earlier tokens, they have left the state in its target.
            int target = batch.states[2 * seq + 1];
            int source = start == batch.query_starts[seq] ? batch.states[2 * seq] : target;
            if (start < stop) parts.push_back({start - first, stop - start, source, target});
        }
    }

    static int channels(const DeltaRule& rule) {
        return 2 * rule.key_heads * rule.key_dim + rule.value_heads * rule.value_dim;
    }

    // How many floats of scratch `run` needs.
    static int64_t scratch_size(const DeltaRule& rule, int64_t count) {
        return count * (channels(rule) + 2 * rule.value_heads);
    }

    // `projected` and `out` start at token `first`.
    void run(Worker& worker, const float* projected, const DeltaRule& rule, const State& state,
             float* scratch, float* out) const {
        Work work{rule, state, projected, scratch, out, count};
        int heads = 2 * rule.key_heads + rule.value_heads;
        worker.phase(parts.size() * heads,
                     [&](int task) { work.convolve(parts[task / heads], task % heads); });
        heads = rule.value_heads;
        worker.phase(parts.size() * heads,
                     [&](int task) { work.recur(parts[task / heads], task % heads); });
    }

private:
    // One sequence's rows, and its slots.
    struct Part {
        int row, rows, source, target;
    };

    struct Work {
        const DeltaRule& rule;
        const State& state;
        const float* projected;
        // [head][row][dim] for queries, keys and values, then [value head][row][2] for `gates`.
        float* mixed;
        float* out;
        int64_t count;

        const int64_t width = channels(rule), keys = rule.key_heads * rule.key_dim;
        const int64_t values = rule.value_heads * rule.value_dim;
        const int64_t stride = width + values + 2 * rule.value_heads;  // of `projected`

        // One head of queries, keys or values. The task owns those channels of the window.
        void convolve(const Part& part, int head) const {
            int value_head = head - 2 * rule.key_heads, past = rule.tap_count - 1;
            int dim = value_head < 0 ? rule.key_dim : rule.value_dim;
            int64_t channel = value_head < 0 ? head * dim : 2 * keys + value_head * dim;
            auto window = [&](int64_t slot, int i) {
                return state.windows + (slot * past + i) * width + channel;
            };
            alignas(64) float earlier[MOST_TAPS][LARGEST_HEAD];
            for (int i = 0; i < past; i++) {
                if (part.source < 0) std::fill_n(earlier[i], dim, 0.f);
                else std::copy_n(window(part.source, i), dim, earlier[i]);
            }
            auto input = [&](int r) {
                return r < 0 ? earlier[past + r] : projected + (part.row + r) * stride + channel;
            };
            for (int r = 0; r < part.rows; r++) {
                const float* inputs[MOST_TAPS];
                for (int tap = 0; tap <= past; tap++) inputs[tap] = input(r - past + tap);
                float* y = mixed + channel * count + (part.row + r) * int64_t(dim);
                for (int i = 0; i < dim; i += LANES) {
                    __builtin_prefetch(inputs[past] + 4 * stride + i);
                    Floats sum = {};
                    for (int tap = 0; tap <= past; tap++) {
                        Floats weight = load_first(rule.taps + tap * width + channel + i, dim - i);
                        sum = fma(load_first(inputs[tap] + i, dim - i), weight, sum);
                    }
                    store_first(y + i, times_sigmoid(sum, sum), dim - i);
                }
                if (value_head >= 0) set_gates(part.row + r, value_head);
                else set_length(y, dim, head < rule.key_heads ? 1 / std::sqrt(float(dim)) : 1);
            }
            for (int i = 0; i < past; i++)
                std::copy_n(input(part.rows - past + i), dim, window(part.target, i));
        }

        static void set_length(float* x, int dim, float length) {
            float squares = sum_over(dim, [&](int64_t i, int left) {
                Floats y = load_first(x + i, left);
                return y * y;
            });
            float scale = std::isfinite(squares) ? length / std::sqrt(squares + 1e-6f) : NAN;
            for (int i = 0; i < dim; i += LANES)
                store_first(x + i, load_first(x + i, dim - i) * scale, dim - i);
        }

        // How strongly a token writes, and how much of the state it keeps.
        float* gates(int row, int head) const {
            return mixed + count * (width + 2 * head) + 2 * row;
        }

        void set_gates(int row, int head) const {
            const float* raw = projected + row * stride + width + values + head;
            float rate = raw[rule.value_heads] + rule.rate_bias[head];
            float softplus = rate > 20 ? rate : std::log1p(std::exp(rate));
            gates(row, head)[0] = 1 / (1 + std::exp(-raw[0]));
            gates(row, head)[1] = std::exp(-rule.rates[head] * softplus);
        }

        // One value head. Its matrix is [panel][key_dim][PANEL], and its panels never meet, so one
        // at a time goes through all tokens while it is in the first cache.
        void recur(const Part& part, int head) const {
            int64_t dim = rule.value_dim, size = rule.key_dim * round_up(dim, STATE_MULTIPLE);
            int64_t key_head = head / (rule.value_heads / rule.key_heads);
            const float* q = mixed + (key_head * count + part.row) * rule.key_dim;
            float* v = mixed + 2 * keys * count + (head * count + part.row) * dim;
            float* to = state.matrices + (int64_t(part.target) * rule.value_heads + head) * size;
            const float* from = to + (part.source - part.target) * (rule.value_heads * size);
            if (part.source < 0) std::fill_n(to, size, 0.f), from = to;
            for (int column = 0; column < dim; column += PANEL) {
                int64_t at = column * rule.key_dim;
                advance(from + at, to + at, q, q + keys * count, v + column, dim - column,
                        gates(part.row, head), part.rows);
            }
            for (int64_t row = part.row; row < part.row + part.rows; row++, v += dim) {
                const float* gate = projected + row * stride + width + head * dim;
                normalize(v, dim, rule.norm, v);
                for (int i = 0; i < dim; i += LANES) {
                    __builtin_prefetch(gate + 4 * stride + i);
                    Floats z = load_first(gate + i, dim - i);
                    store_first(out + row * values + head * dim + i,
                                load_first(v + i, dim - i) * times_sigmoid(z, z), dim - i);
                }
            }
        }

        // Replaces each token's values by its results. The pass that writes one token into the
        // panel also reads it, with that token's query and with the next one's key.
        __attribute__((noinline)) void advance(const float* from, float* to, const float* q,
                                               const float* k, float* v, int columns,
                                               const float* gates, int rows) const {
            const int dim = rule.key_dim, left[] = {columns, std::max(columns - LANES, 0)};
            Floats recalled[2] = {};
            TWICE for (int i = 0; i < dim; i++) {
                UNROLLED for (int c = 0; c < 2; c++) {
                    const float* p = from + i * PANEL + c * LANES;
                    if (c * LANES % LINE == 0) __builtin_prefetch(p + dim * PANEL, 0, 2);
                    recalled[c] = fma(load(p), splat(k[i]), recalled[c]);
                }
            }
            for (int r = 0; r < rows; r++, q += dim, k += dim, v += rule.value_dim, from = to) {
                const float* next = r + 1 < rows ? k + dim : k;
                Floats kept = splat(gates[2 * r + 1]), written[2], read[2] = {};
                UNROLLED for (int c = 0; c < 2; c++) {
                    Floats value = load_first(v + c * LANES, left[c]);
                    written[c] = (value - recalled[c] * kept) * gates[2 * r];
                    recalled[c] = Floats{};
                }
                _Pragma("GCC unroll 4") for (int64_t i = 0; i < dim; i++) {
                    Floats key = splat(k[i]), query = splat(q[i]), next_key = splat(next[i]);
                    UNROLLED for (int c = 0; c < 2; c++) {
                        Floats s = fma(key, written[c], load(from + i * PANEL + c * LANES) * kept);
                        store(to + i * PANEL + c * LANES, s);
                        read[c] = fma(s, query, read[c]);
                        recalled[c] = fma(s, next_key, recalled[c]);
                    }
                }
                UNROLLED for (int c = 0; c < 2; c++) store_first(v + c * LANES, read[c], left[c]);
            }
        }
    };

    int count;
    std::vector<Part> parts;
};

// Whether every token has a sequence, and every sequence its slots.
inline bool is_valid(const Batch& batch, const State& state) {
    for (int s = 0; s < batch.seqs; s++) {
        if (!batch.states || batch.query_starts[s] >= batch.query_starts[s + 1]) return false;
        if (batch.states[2 * s] >= state.slots) return false;
        if (uint32_t(batch.states[2 * s + 1]) >= uint32_t(state.slots)) return false;
    }
    return batch.query_starts[0] == 0 && batch.query_starts[batch.seqs] == batch.tokens;
}
