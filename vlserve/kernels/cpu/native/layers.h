// Whole transformer layers in one parallel region.
#pragma once
#include "attention.h"
#include "product.h"

// Runs `count` layers with the same heads and width on the residual stream, in place.
inline void run_layers(const Context& context, Scratch& scratch, float* hidden, const Layer* layers,
                       const Cache* caches, int count, const Batch& batch, bool causal) {
    const Heads& heads = layers[0].heads;
    int64_t width = layers[0].qkv.inputs, widest = 0, partial_size = 0;
    int length = run_length(batch.tokens, context.threads);
    auto rows_from = [&](int first) { return std::min(length, batch.tokens - first); };

    std::vector<const Linear*> linears;
    for (const Layer* layer = layers; layer < layers + count; layer++) {
        linears.insert(linears.end(), {&layer->qkv, &layer->out, &layer->up, &layer->down});
        widest = std::max<int64_t>({widest, layer->qkv.outputs, layer->up.outputs});
    }
    std::vector<Attention> plans;
    for (int first = 0; first < batch.tokens; first += length) {
        plans.emplace_back(batch, heads, causal, first, rows_from(first), context.threads);
        partial_size = std::max(partial_size, plans.back().scratch_size(heads));
    }
    Multiplier multiplier(scratch, context.threads, length, linears);
    float* between = scratch.take<float>(length * widest);
    float* queries = scratch.take<float>(int64_t(batch.tokens) * heads.queries * heads.dim);
    float* partials = scratch.take<float>(partial_size);

    run_team(context, [&](Worker& worker) {
        for (int index = 0; index < count; index++) {
            const Layer& layer = layers[index];
            for (int first = 0; first < batch.tokens; first += length) {
                int rows = rows_from(first);
                multiplier.run(worker, hidden + first * width, rows, layer.attention_norm,
                               layer.qkv, {between});
                rotate_and_cache(worker, between, first, rows, layer.heads, caches[index], batch,
                                 queries);
            }
            for (int first = 0; first < batch.tokens; first += length) {
                int rows = rows_from(first);
                float* stream = hidden + first * width;
                plans[first / length].run(worker, queries, layer.heads, caches[index], partials,
                                          between);
                multiplier.run(worker, between, rows, {}, layer.out, {stream, NONE, true});
                multiplier.run(worker, stream, rows, layer.mlp_norm, layer.up,
                               {between, layer.activation});
                multiplier.run(worker, between, rows, {}, layer.down, {stream, NONE, true});
            }
        }
    });
}
