// What Python passes in. library.py mirrors every name here; change both, and ABI_VERSION.
#pragma once
#include <cstdint>

constexpr int ABI_VERSION = 7;

enum Status { OK, NO_MEMORY, BAD_BATCH };
enum Format { FLOAT32, FLOAT32_FROM_BFLOAT16, BFLOAT16, INT16, INT8, CODES_4, CODES_8 };
enum Activation { NONE, SILU, GELU, GELU_TANH, QUICK_GELU, SIGMOID };

struct Context {
    int32_t threads;
    void (*tick)();  // called on the calling thread, while tasks are being finished
    float tick_seconds;
};

struct Linear {
    char* data;  // see Packed
    int32_t inputs, outputs, gated, format;
    int32_t group;  // of codes: the inputs that share a scale, 32, 64 or 128
};

// A checkpoint's matrix, [outputs, inputs]. If gated, the gates' rows come first.
struct Source {
    const void* weight;  // float32, bfloat16, or a code in each signed byte
    int32_t bfloat16;
    const float* bias;
    // Of codes, [outputs, groups]. A weight is (code - zero) * scale.
    const float* scales;
    const int8_t* zeros;
};

struct Norm {
    const float* weight;  // null: no norm
    const float* bias;    // null: RMSNorm
    float eps;
};

struct Heads {
    int32_t queries, kv, dim;
    Norm q_norm, k_norm;
};

struct DeltaRule {
    const float* taps;  // null: the layer attends
    const float *rates, *rate_bias;
    Norm norm;
    int32_t key_heads, value_heads, key_dim, value_dim, tap_count;
};

struct Router {
    Linear linear;
    int32_t chosen, shared;  // none chosen: the MLP is dense
};

struct Layer {
    Norm mixer_norm, mlp_norm;
    Linear qkv, out, up, down;
    Linear gate;  // no data: none
    Heads heads;
    DeltaRule rule;
    Router router;
    int32_t activation;
    Norm out_norm, down_norm;  // of those products' results, before they are added
};

struct Cache {
    void* keys;
    void* values;
    int32_t blocks, block_size;
    int32_t narrow;  // int16, not float32
};

struct State {
    float *windows, *matrices;
    int32_t slots;
};

// A layer has one of the two.
struct Kept {
    Cache cache;
    State state;
};

struct Batch {
    const int32_t *query_starts, *lengths, *tables, *slots, *states;
    const float *cos, *sin;  // null: no rotation
    int32_t seqs, tokens, table_width;
    int32_t first_wanted;  // of earlier tokens, the last layer need only store keys and values
};
