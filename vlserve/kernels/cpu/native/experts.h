// Routed experts. A step's rows are sorted by expert, so each panel of a chosen expert is read once
// and no other at all. A token's results are added in the order of its own choices, so its bits do
// not depend on the other tokens.
#pragma once
#include <utility>

#include "product.h"

class Experts {
public:
    // For `tokens` rows, in layers with these shapes.
    Experts(Scratch& scratch, int threads, int tokens, const Router& router, const Linear& up,
            const Linear& down)
        : tokens(tokens),
          total(router.linear.outputs),
          picks(router.chosen + router.shared),
          most_groups(std::min(total, tokens * picks)),
          places(tokens * picks + most_groups * (TILE_ROWS - 1)),
          routing(scratch, threads, tokens, {&router.linear}),
          multiplier(scratch, threads, places, {&up, &down}),
          logits(scratch.take<float>(int64_t(tokens) * total)),
          choices(scratch.take<Choice>(tokens * picks)),
          groups(scratch.take<Group>(most_groups)),
          ends(scratch.take<int>(total)),
          inner(scratch.take<float>(int64_t(places) * down.inputs)),
          results(scratch.take<float>(int64_t(places) * up.inputs)) {}

    void run(Worker& worker, const float* x, const Norm& norm, const Router& router,
             const Linear& up, int activation, const Linear& down, const Output& output) const {
        int64_t width = up.inputs;
        routing.run(worker, x, tokens, norm, router.linear, {logits});
        worker.phase(tokens, [&](int token) { choose(token, router); });
        worker.phase(1, [&](int) { sort(); });
        worker.phase(tokens * picks, [&](int i) {
            multiplier.encode(worker, x + i / picks * width, choices[i].place, norm, up);
        });
        multiply(worker, up, {inner, activation});
        worker.phase(tokens * picks, [&](int i) {
            int64_t place = choices[i].place;
            multiplier.encode(worker, inner + place * down.inputs, place, {}, down);
        });
        multiply(worker, down, {results});
        worker.phase(tokens, [&](int token) {
            const Choice* own = choices + token * picks;
            float* out = output.rows + token * width;
            for (int at = 0; at < width; at += LANES) {
                Floats sum = {};
                for (const Choice* c = own; c < own + picks; c++)
                    sum = fma(load(results + c->place * width + at), splat(c->weight), sum);
                store(out + at, output.combine == ADD ? sum + load(out + at) : sum);
            }
        });
    }

private:
    struct Choice {
        int expert, place;
        float weight;
    };
    // An expert's rows start a tile of their own.
    struct Group {
        int expert, first, rows;
    };

    // The largest logits in order, a tie going to the first, and then the shared experts.
    void choose(int64_t token, const Router& router) const {
        const float* row = logits + token * total;
        Choice* own = choices + token * picks;
        int routed = total - router.shared, chosen = router.chosen;
        float sum = 0;
        for (int expert = 0; expert < routed; expert++) {
            int at = std::min(expert, chosen);
            for (; at > 0 && row[expert] > own[at - 1].weight; at--) {
                if (at < chosen) own[at] = own[at - 1];
            }
            if (at < chosen) own[at] = {expert, 0, row[expert]};
            sum += row[expert] * 0;  // NaN must not pass for a low score
        }
        float best = own[0].weight;
        for (int i = 0; i < chosen; i++) sum += own[i].weight = std::exp(own[i].weight - best);
        for (int i = 0; i < chosen; i++) own[i].weight /= sum;
        for (int expert = routed; expert < total; expert++)
            own[chosen++] = {expert, 0, 1 / (1 + std::exp(-row[expert]))};
    }

    void sort() const {
        std::fill_n(ends, total, 0);
        std::fill_n(groups, most_groups, Group{});
        for (int i = 0; i < tokens * picks; i++) ends[choices[i].expert]++;
        Group* group = groups;
        for (int expert = 0, first = 0; expert < total; expert++) {
            int rows = std::exchange(ends[expert], first);
            if (rows) *group++ = {expert, first, rows};
            first += round_up(rows, TILE_ROWS);
        }
        for (int i = 0; i < tokens * picks; i++) choices[i].place = ends[choices[i].expert]++;
    }

    // The number of tasks may not depend on the routing, so some may have no rows.
    void multiply(Worker& worker, const Linear& all, const Output& output) const {
        Linear first = all;
        first.outputs /= total;
        Packed packed(first);
        int parts = count_parts(first, tokens, 1);  // no expert has more rows than that
        worker.phase(int64_t(most_groups) * parts, [&](int task) {
            const Group& group = groups[task / parts];
            Linear linear = first;
            linear.data += group.expert * packed.bytes();
            for (int row = 0; row < group.rows; row += BLOCK_ROWS) {
                multiplier.multiply(worker, linear, {task % parts, parts}, group.first + row,
                                    std::min(BLOCK_ROWS, group.rows - row), output);
            }
        });
    }

    int tokens, total, picks, most_groups, places;
    Multiplier routing, multiplier;
    float* logits;
    Choice* choices;  // [token][pick]
    Group* groups;
    int* ends;
    float *inner, *results;  // by place
};
