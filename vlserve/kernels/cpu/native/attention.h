// Attention over paged keys and values, for the decoder (causal) and for vision towers (not).
#pragma once
#include <numeric>
#include <utility>

#include "span.h"

// A batch's attention, planned once and run for each layer.
class Attention {
public:
    // For the queries from token `first` on.
    Attention(const Batch& batch, const Heads& heads, bool causal, int threads, int first = 0)
        : batch(batch), causal(causal), group(heads.queries / heads.kv) {
        for (int seq = 0; seq < batch.seqs; seq++) {
            int start = std::max(batch.query_starts[seq], first) * group;
            int stop = batch.query_starts[seq + 1] * group;
            for (int head = 0; head < heads.kv; head++) {
                for (int row = start; row < stop; row += TASK_ROWS) {
                    tasks.push_back({seq, head, row, std::min(TASK_ROWS, stop - row)});
                }
            }
        }
        if (threads > 1 && tasks.size() < 4 * size_t(threads)) split_by_span();
    }

    // How many floats of scratch `run` needs.
    int64_t scratch_size(const Heads& heads) const {
        return partial_count * Partial::size(round_up(heads.dim, 16));
    }

    // `out` may be `queries`.
    void run(Worker& worker, const float* queries, const Heads& heads, const Cache& cache,
             float* scratch, float* out) const {
        // Tokens that belong to no sequence are padding.
        int used = batch.query_starts[batch.seqs];
        int64_t width = heads.queries * heads.dim;
        worker.phase(batch.tokens - used,
                     [&](int i) { std::fill_n(out + (used + i) * width, width, 0.f); });
        worker.phase(tasks.size(), [&](int i) {
            with_cache(cache, [&](auto math) {
                attend(tasks[i], tasks[(i + 1) % tasks.size()], queries, heads,
                       Pages<decltype(math)>(cache, heads), scratch, out);
            });
        });
        worker.phase(merges.size(), [&](int i) { merge(merges[i], heads, scratch, out); });
    }

private:
    static constexpr int TASK_ROWS = 96, SPLIT_ROWS = 16;

    // A row is one query head of one token: token * group + its place in the group.
    struct Task {
        int seq, head, first_row, rows;
        int span = -1;        // only this span,
        int64_t partial = 0;  // whose results go to scratch from here on
    };

    // A few long sequences that decode would leave threads idle.
    void split_by_span() {
        for (const Task& task : std::exchange(tasks, {})) {
            int spans = pieces(visible(task, task.rows - 1), SPAN);
            if (task.rows > SPLIT_ROWS || spans < 2) {
                tasks.push_back(task);
                continue;
            }
            for (int span = 0; span < spans; span++, partial_count += task.rows) {
                tasks.push_back(
                    {task.seq, task.head, task.first_row, task.rows, span, partial_count});
                if (span == 0) merges.push_back(tasks.back());
            }
        }
    }

    int visible(const Task& task, int r) const {
        int later = batch.query_starts[task.seq + 1] - 1 - (task.first_row + r) / group;
        return batch.lengths[task.seq] - (causal ? later : 0);
    }

    int64_t place(const Task& task, int r, const Heads& heads) const {
        int row = task.first_row + r;
        int64_t token = row / group;
        return (token * heads.queries + task.head * group + row % group) * heads.dim;
    }

    KeyRange key_range(const Task& task) const {
        int start = std::max(task.span, 0) * SPAN, stop = visible(task, task.rows - 1);
        return {batch.tables + int64_t(task.seq) * batch.table_width, task.head, start,
                task.span < 0 ? stop : std::min(stop, start + SPAN)};
    }

    // `next` is the task that this thread will most likely take after this one.
    template <class Math>
    void attend(const Task& task, const Task& next, const float* queries, const Heads& heads,
                const Pages<Math>& pages, float* scratch, float* out) const {
        constexpr int LARGEST = LARGEST_HEAD + 2 * LANES;
        alignas(64) int32_t encoded[TASK_ROWS * STRIDE];
        alignas(64) float totals[TASK_ROWS * LARGEST], partials[TILE_ROWS * LARGEST];
        int size = Partial::size(pages.dim), sees[TASK_ROWS];
        RowScale scales[TASK_ROWS];
        // First all the copies, whose cache misses then overlap.
        for (int r = 0; r < task.rows; r++)
            copy_row(queries + place(task, r, heads), heads.dim, totals + r * LARGEST);
        for (int r = 0; r < task.rows; r++) {
            scales[r] = encode_head<Math>(totals + r * LARGEST, heads.dim, encoded + r * STRIDE);
            sees[r] = visible(task, r);
        }
        bool split = task.span >= 0;
        for (KeyRange own = key_range(task); own.start < own.stop; own.start += SPAN) {
            const int start = own.start;
            KeyRange later{own.table, own.head, start + SPAN, own.stop};
            if (later.start >= later.stop) later = key_range(next);
            Span<Math> span(pages, heads.dim, own, later.start < later.stop ? later : own);
            for (int row = 0; row < task.rows; row += TILE_ROWS) {
                int rows = std::min(TILE_ROWS, task.rows - row), in_span[TILE_ROWS];
                for (int r = 0; r < rows; r++) in_span[r] = std::min(SPAN, sees[row + r] - start);
                if (in_span[rows - 1] <= 0) continue;
                // The first span has nothing to merge with.
                float* results = split   ? scratch + (task.partial + row) * size
                                 : start ? partials
                                         : totals + row * size;
                span.attend({encoded + row * STRIDE, scales + row, in_span, rows}, results);
                for (int r = 0; r < rows && start && !split; r++) {
                    if (in_span[r] > 0)
                        Partial::merge(totals + (row + r) * size, partials + r * size, pages.dim);
                }
            }
        }
        for (int r = 0; r < task.rows && !split; r++)
            finish(task, r, heads, totals + r * size, out);
    }

    void merge(const Task& task, const Heads& heads, const float* scratch, float* out) const {
        int dim = round_up(heads.dim, 16);
        for (int r = 0; r < task.rows; r++) {
            alignas(64) float total[LARGEST_HEAD + 2 * LANES];
            std::copy_n(scratch + (task.partial + r) * Partial::size(dim), Partial::size(dim),
                        total);
            for (int span = 1; span * SPAN < visible(task, r); span++) {
                Partial::merge(total,
                               scratch + (task.partial + span * task.rows + r) * Partial::size(dim),
                               dim);
            }
            finish(task, r, heads, total, out);
        }
    }

    void finish(const Task& task, int r, const Heads& heads, const float* total, float* out) const {
        out += place(task, r, heads);
        if (visible(task, r) > 0) Partial::finish(total, round_up(heads.dim, 16), out, heads.dim);
        else std::fill_n(out, heads.dim, 0.f);
    }

    const Batch& batch;
    bool causal;
    int group;
    std::vector<Task> tasks, merges;
    int64_t partial_count = 0;
};

// A vision tower's runs of tokens, as sequences in a cache that lasts for one call.
struct VisionBatch {
    Batch batch;
    Cache cache;

    // `runs` has only its starts, its sizes and its rotation.
    VisionBatch(Scratch& scratch, const Batch& runs, const Heads& heads, bool narrow)
        : batch(runs), slots(runs.tokens, -1) {
        int pages = 0;
        for (int s = 0; s < runs.seqs; s++) {
            lengths.push_back(runs.query_starts[s + 1] - runs.query_starts[s]);
            batch.table_width = std::max<int>(batch.table_width, pieces(lengths[s], PAGE));
        }
        tables.resize(int64_t(runs.seqs) * batch.table_width);
        for (int s = 0; s < runs.seqs; s++) {
            std::iota(&slots[0] + runs.query_starts[s], &slots[0] + runs.query_starts[s + 1],
                      pages * PAGE);
            for (int i = 0; i * PAGE < lengths[s]; i++)
                tables[int64_t(s) * batch.table_width + i] = pages++;
        }
        batch.lengths = lengths.data(), batch.tables = tables.data(), batch.slots = slots.data();
        cache = {nullptr, nullptr, pages, PAGE, narrow};
        with_cache(cache, [&](auto math) {
            int64_t words =
                Pages<decltype(math)>(cache, heads).offset(round_up(pages, SHELF), 0, 0);
            cache.keys = scratch.take<int32_t>(words), cache.values = scratch.take<int32_t>(words);
        });
    }

private:
    std::vector<int32_t> slots, lengths, tables;
};
