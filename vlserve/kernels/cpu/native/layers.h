// Whole layers in one parallel region.
#pragma once
#include <optional>

#include "attention.h"
#include "experts.h"
#include "recurrence.h"

inline bool recurs(const Layer& layer) { return layer.rule.taps; }
inline bool routes(const Layer& layer) { return layer.router.chosen; }

// Runs layers on the residual stream, in place. Those of one kind have the same heads or experts.
class Layers {
public:
    Layers(const Context& context, Scratch& scratch, const Layer* layers, int count,
           const Batch& batch, bool causal)
        : layers(layers),
          count(count),
          batch(batch),
          length(run_length(batch.tokens, context.threads)),
          width(layers[0].qkv.inputs) {
        int64_t widest = 0, held_size = 0, partial_size = 0, unnormed_size = 0;
        std::vector<const Linear*> linears;
        for (const Layer* layer = layers; layer < layers + count; layer++) {
            linears.insert(linears.end(), {&layer->qkv, &layer->out});
            widest = std::max<int64_t>(widest, layer->qkv.outputs);
            if (!routes(*layer)) {
                linears.insert(linears.end(), {&layer->up, &layer->down});
                widest = std::max<int64_t>(widest, layer->up.outputs);
            } else if (!experts) {
                experts.emplace(scratch, context.threads, batch.tokens, layer->router, layer->up,
                                layer->down);
            }
            if (layer->gate.data) linears.push_back(&layer->gate);
            if (layer->out_norm.weight || layer->down_norm.weight) unnormed_size = length * width;
            if (recurs(*layer) && recurrences.empty()) {
                each_run(0, [&](int first, int rows) {
                    recurrences.emplace_back(batch, first, rows);
                    partial_size =
                        std::max(partial_size, Recurrence::scratch_size(layer->rule, rows));
                });
            } else if (!recurs(*layer) && !attention) {
                attention.emplace(batch, layer->heads, causal, context.threads);
                partial_size = std::max(partial_size, attention->scratch_size(layer->heads));
            }
            int64_t held_rows = recurs(*layer) ? length : batch.tokens;
            held_size = std::max(held_size, held_rows * layer->out.inputs);
        }
        const Layer& last = layers[count - 1];
        if (batch.first_wanted > 0 && !recurs(last) && !routes(last)) {
            last_attention.emplace(batch, last.heads, causal, context.threads, batch.first_wanted);
            partial_size = std::max(partial_size, last_attention->scratch_size(last.heads));
        }
        multiplier.emplace(scratch, context.threads, length, linears);
        between = scratch.take<float>(length * widest);
        held = scratch.take<float>(held_size);
        partials = scratch.take<float>(partial_size);
        unnormed = scratch.take<float>(unnormed_size);
    }

    void run(Worker& worker, float* hidden, const Kept* kept) const {
        for (int index = 0; index < count; index++) {
            const Layer& layer = layers[index];
            bool shortened = index == count - 1 && last_attention;
            if (!recurs(layer)) {
                attend(worker, hidden, layer, kept[index].cache,
                       shortened ? *last_attention : *attention);
            }
            each_run(shortened ? batch.first_wanted : 0, [&](int first, int rows) {
                float* stream = hidden + first * width;
                if (recurs(layer)) recur(worker, stream, first, rows, layer, kept[index].state);
                else add_attended(worker, stream, first, rows, layer);
                if (routes(layer)) return;
                multiplier->run(worker, stream, rows, layer.mlp_norm, layer.up,
                                {between, layer.activation});
                add(worker, between, rows, layer.down, layer.down_norm, stream);
            });
            // All rows at once, so that each expert is read once.
            if (routes(layer)) {
                experts->run(worker, hidden, layer.mlp_norm, layer.router, layer.up,
                             layer.activation, layer.down, {hidden, NONE, ADD});
            }
        }
    }

private:
    template <class F>
    void each_run(int from, F f) const {
        for (int first = from; first < batch.tokens; first += length)
            f(first, std::min(length, batch.tokens - first));
    }

    // A tower's token sees later ones, so every key is stored before any query runs.
    void attend(Worker& worker, const float* hidden, const Layer& layer, const Cache& cache,
                const Attention& plan) const {
        each_run(0, [&](int first, int rows) {
            multiplier->run(worker, hidden + first * width, rows, layer.mixer_norm, layer.qkv,
                            {between});
            rotate_and_cache(worker, between, first, rows, layer.heads, cache, batch, held);
        });
        plan.run(worker, held, layer.heads, cache, partials, held);
    }

    void add_attended(Worker& worker, float* stream, int64_t first, int rows,
                      const Layer& layer) const {
        float* attended = held + first * layer.out.inputs;
        if (layer.gate.data) {
            multiplier->run(worker, stream, rows, layer.mixer_norm, layer.gate,
                            {attended, SIGMOID, MULTIPLY});
        }
        add(worker, attended, rows, layer.out, layer.out_norm, stream);
    }

    void recur(Worker& worker, float* stream, int first, int rows, const Layer& layer,
               const State& state) const {
        multiplier->run(worker, stream, rows, layer.mixer_norm, layer.qkv, {between});
        recurrences[first / length].run(worker, between, layer.rule, state, partials, held);
        add(worker, held, rows, layer.out, layer.out_norm, stream);
    }

    // Adds a product to the residual stream, after a norm if there is one.
    void add(Worker& worker, const float* x, int rows, const Linear& linear, const Norm& norm,
             float* stream) const {
        if (!norm.weight) return multiplier->run(worker, x, rows, {}, linear, {stream, NONE, ADD});
        multiplier->run(worker, x, rows, {}, linear, {unnormed});
        worker.phase(rows, [&](int64_t r) {
            float* row = unnormed + r * width;
            normalize(row, width, norm, row);
            for (int i = 0; i < width; i++) stream[r * width + i] += row[i];
        });
    }

    const Layer* layers;
    int count;
    const Batch& batch;
    int length;
    int64_t width;
    std::optional<Attention> attention;
    std::optional<Attention> last_attention;  // if the last layer leaves out unwanted tokens
    std::vector<Recurrence> recurrences;  // one for each run of rows
    std::optional<Multiplier> multiplier;
    std::optional<Experts> experts;
    float *between, *partials, *unnormed;
    float* held;  // all tokens' queries and then their results, or a run's from the recurrence
};

inline void run_layers(const Context& context, Scratch& scratch, float* hidden, const Layer* layers,
                       const Kept* kept, int count, const Batch& batch, bool causal) {
    Layers plan(context, scratch, layers, count, batch, causal);
    run_team(context, [&](Worker& worker) { plan.run(worker, hidden, kept); });
}
