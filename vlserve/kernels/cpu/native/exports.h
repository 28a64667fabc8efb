// The C interface. Python has checked types and shapes; indices are checked here.
#pragma once
#include "layers.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

template <class F>
int guarded(F body) {
    try {
        Scratch scratch;
        body(scratch);
        return OK;
    } catch (const std::bad_alloc&) {
        return NO_MEMORY;
    }
}

// The only two that may be called on any x86-64 processor.
EXPORT __attribute__((target("arch=x86-64"))) int vl_abi_version() { return ABI_VERSION; }
EXPORT __attribute__((target("arch=x86-64"))) int vl_supported() { return CPU_IS_SUPPORTED; }

EXPORT int64_t vl_packed_bytes(const Linear& linear) { return Packed(linear).bytes(); }

EXPORT int vl_pack(const Context& context, const Source& source, const Linear& linear) {
    return guarded([&](Scratch& scratch) { pack(context, scratch, source, linear); });
}

EXPORT int vl_linear(const Context& context, const float* x, int rows, const Linear& linear,
                     int activation, float* out) {
    if (rows == 0) return OK;
    return guarded([&](Scratch& scratch) {
        int length = run_length(rows, context.threads);
        Multiplier multiplier(scratch, context.threads, length, {&linear});
        run_team(context, [&](Worker& worker) {
            for (int64_t first = 0; first < rows; first += length) {
                multiplier.run(worker, x + first * linear.inputs,
                               std::min<int>(length, rows - first), {}, linear,
                               {out + first * linear.outputs, activation});
            }
        });
    });
}

EXPORT int vl_norm(const Context& context, const float* x, int rows, int width, const Norm& norm,
                   float* out) {
    return guarded([&](Scratch&) {
        run_team(context, [&](Worker& worker) {
            worker.phase(pieces(rows, 16), [&](int64_t task) {
                for (int64_t r = task * 16; r < std::min<int64_t>(rows, task * 16 + 16); r++) {
                    normalize(x + r * width, width, norm, out + r * width);
                }
            });
        });
    });
}

EXPORT int vl_row_sums(const Context&, const float* x, int rows, int width, float* out) {
    for (int r = 0; r < rows; r++, x += width)
        out[r] = sum_over(width, [&](int64_t i, int left) { return load_first(x + i, left); });
    return OK;
}

EXPORT int vl_argmax(const Context&, const float* x, int rows, int width, int64_t* out) {
    for (int r = 0; r < rows; r++, x += width) out[r] = argmax(x, width);
    return OK;
}

EXPORT int vl_mask(const Context&, float* logits, int width, const int32_t* rows, int count,
                   const uint8_t* masks) {
    for (int64_t i = 0; i < count; i++)
        mask_row(logits + int64_t(rows[i]) * width, width, masks + i * pieces(width, 8));
    return OK;
}

EXPORT int vl_rotate_and_cache(const Context& context, const float* qkv, const Heads& heads,
                               const Cache& cache, const Batch& batch, float* queries) {
    if (!is_valid(batch, cache)) return BAD_BATCH;
    return guarded([&](Scratch&) {
        run_team(context, [&](Worker& worker) {
            rotate_and_cache(worker, qkv, 0, batch.tokens, heads, cache, batch, queries);
        });
    });
}

EXPORT int vl_paged_attention(const Context& context, const float* queries, const Heads& heads,
                              const Cache& cache, const Batch& batch, float* out) {
    if (!is_valid(batch, cache)) return BAD_BATCH;
    return guarded([&](Scratch& scratch) {
        Attention attention(batch, heads, true, context.threads);
        float* partials = scratch.take<float>(attention.scratch_size(heads));
        run_team(context, [&](Worker& worker) {
            attention.run(worker, queries, heads, cache, partials, out);
        });
    });
}

EXPORT int vl_vision_attention(const Context& context, const float* qkv, const Heads& heads,
                               const Batch& runs, int narrow, float* out) {
    if (runs.tokens == 0) return OK;
    return guarded([&](Scratch& scratch) {
        VisionBatch vision(scratch, runs, heads, narrow);
        Attention attention(vision.batch, heads, false, context.threads);
        float* queries = scratch.take<float>(int64_t(runs.tokens) * heads.queries * heads.dim);
        float* partials = scratch.take<float>(attention.scratch_size(heads));
        run_team(context, [&](Worker& worker) {
            rotate_and_cache(worker, qkv, 0, runs.tokens, heads, vision.cache, vision.batch,
                             queries);
            attention.run(worker, queries, heads, vision.cache, partials, out);
        });
    });
}

EXPORT int vl_vision_block(const Context& context, float* hidden, const Layer& layer,
                           const Batch& runs, int narrow) {
    if (runs.tokens == 0) return OK;
    return guarded([&](Scratch& scratch) {
        VisionBatch vision(scratch, runs, layer.heads, narrow);
        Kept kept{vision.cache};
        run_layers(context, scratch, hidden, &layer, &kept, 1, vision.batch, false);
    });
}

EXPORT int vl_delta_rule(const Context& context, const float* projected, const DeltaRule& rule,
                         const State& state, const Batch& batch, float* out) {
    if (!is_valid(batch, state)) return BAD_BATCH;
    return guarded([&](Scratch& scratch) {
        Recurrence recurrence(batch, 0, batch.tokens);
        float* mixed = scratch.take<float>(Recurrence::scratch_size(rule, batch.tokens));
        run_team(context, [&](Worker& worker) {
            recurrence.run(worker, projected, rule, state, mixed, out);
        });
    });
}

EXPORT int vl_experts(const Context& context, const float* x, int rows, const Router& router,
                      const Linear& up, const Linear& down, float* out) {
    if (rows == 0) return OK;
    return guarded([&](Scratch& scratch) {
        Experts experts(scratch, context.threads, rows, router, up, down);
        run_team(context, [&](Worker& worker) {
            experts.run(worker, x, {}, router, up, SILU, down, {out});
        });
    });
}

// All caches have one shape, and so have all states.
EXPORT int vl_decoder(const Context& context, float* hidden, const Layer* layers, const Kept* kept,
                      int start, int stop, const Batch& batch) {
    if (batch.tokens == 0 || start == stop) return OK;
    const Layer *first = layers + start, *end = layers + stop;
    int attends = std::find_if_not(first, end, recurs) - layers;
    if (attends < stop && !is_valid(batch, kept[attends].cache)) return BAD_BATCH;
    int recurrent = std::find_if(first, end, recurs) - layers;
    if (recurrent < stop && !is_valid(batch, kept[recurrent].state)) return BAD_BATCH;
    return guarded([&](Scratch& scratch) {
        run_layers(context, scratch, hidden, first, kept + start, stop - start, batch, true);
    });
}
