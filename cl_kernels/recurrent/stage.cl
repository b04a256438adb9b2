// A stage: up to STAGE_TOKENS tokens of one head in local memory, with all that does not depend on the state
// worked out, so that scan.cl's loop over tokens waits for nothing else.

#include "recurrent/plan.cl"
#include "recurrent/teams.cl"

TAKES(WORD, sizeof(Piece) == sizeof(float4));  // so that copy_piece moves a quad
TAKES(GROUP_COLUMNS, GROUP_COLUMNS % 4 == 0);
TAKES_FLAG(ALIGNED);    // whether the heads of queries, keys and values are whole quads at multiples of 16 bytes
TAKES_FLAG(NORMALIZE);  // whether queries and keys are divided by sqrt(their sum of squares + epsilon)

typedef struct {
    Place query, key, value, log_decay, beta, out;
    int heads, heads_a_key, entries;
    float scale, epsilon;
} Sizes;

typedef struct {
    global const float *query, *key, *value, *log_decay, *beta;  // at the work-group's head and columns
    int columns;                                                 // from there to the end of the head
} Inputs;

// The query and the key stay as they came. With K = key_factor * key and Q = query_factor * query:
typedef struct {
    float4 query[QUADS], key[QUADS];
    Columns value[TEAMS];
    float decay;         // exp(log_decay)
    float recall;        // decay * key_factor
    float write;         // beta * key_factor
    float query_factor;  // with the scale
    float2 gates;        // log_decay and beta, as they came
} Token;

// Elements `index` to `index + 3` of a row, and zeros from its `size` on.
INLINE void copy_quad(local float4 *to, global const float *row, int index, int size) {
    if (ALIGNED) {
        copy_piece((local Piece *)to, (global const Piece *)(row + min(index, size - 4)), index < size);
        return;
    }
    UNROLL for (int i = 0; i < 4; i++)
        copy_index((local int *)to + i, (global const int *)(row + min(index + i, size - 1)), index + i < size);
}

// A stage is filled up to a whole number of TOKENS_AT_ONCE, with tokens that change nothing.
INLINE int filled_tokens(int left) { return min(ROUND_UP(left, TOKENS_AT_ONCE), STAGE_TOKENS); }

// Starts to copy tokens from `first` on, of which `left` remain in the chunk.
INLINE void copy_stage(local Token *stage, const Inputs *in, const Sizes *size, int first, int left) {
    const int count = left > 0 ? filled_tokens(left) : 0;
    SHARED(task, count * QUADS) {
        const int t = task / QUADS, quad = task % QUADS, token = first + min(t, left - 1);
        copy_quad(stage[t].query + quad, ROW(in->query, size->query, token), 4 * quad, K_SIZE);
        copy_quad(stage[t].key + quad, ROW(in->key, size->key, token), 4 * quad, K_SIZE);
    }
    SHARED(task, count * (GROUP_COLUMNS / 4)) {
        const int t = task / (GROUP_COLUMNS / 4), quad = task % (GROUP_COLUMNS / 4), token = first + min(t, left - 1);
        copy_quad((local float4 *)stage[t].value + quad, ROW(in->value, size->value, token), 4 * quad, in->columns);
    }
    SHARED(t, count) {
        const int token = first + min(t, left - 1);
        local int *gates = (local int *)&stage[t].gates;
        copy_index(gates, (global const int *)ROW(in->log_decay, size->log_decay, token), t < left);
        copy_index(gates + 1, (global const int *)ROW(in->beta, size->beta, token), t < left);
    }
    commit_copies();
}

INLINE float sum_of_quad(float4 x) { return (x.x + x.y) + (x.z + x.w); }

// Each team works out the factors of one token at a time.
INLINE void find_factors(local Token *stage, const Sizes *size, int count) {
    for (int first = 0; first < count; first += TEAMS) {
        local Token *token = stage + min(first + team(), count - 1);
        float4 query_squares = 0, key_squares = 0;
        EACH(i, NORMALIZE ? HELD_QUADS : 0) {
            const float4 query = token->query[held_quad(i)], key = token->key[held_quad(i)];
            query_squares += query * query, key_squares += key * key;
        }
        float sums[2] = {sum_of_quad(query_squares), sum_of_quad(key_squares)};
        if (NORMALIZE) TEAM_SUMS(sums, 2);
        if (team_lane() == 0 && first + team() < count) {
            const float2 gates = token->gates;
            const float decay = exp(gates.x), key_factor = NORMALIZE ? rsqrt(sums[1] + size->epsilon) : 1;
            token->decay = decay;
            token->recall = decay * key_factor;
            token->write = gates.y * key_factor;
            token->query_factor = size->scale * (NORMALIZE ? rsqrt(sums[0] + size->epsilon) : 1);
        }
    }
}
