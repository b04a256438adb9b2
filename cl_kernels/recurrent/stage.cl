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

// Tokens go in spans. The query and the key stay as they came, with K = key_factor * key and Q = query_factor * query.
// Let S be the state before the span, and d(s, t) the product of the decays after token s, up to and with token t's.
// Then the state after token t is d(-1, t) * S + sum over s <= t of d(s, t) * outer(key[s], update[s]), and so:
//
//     update[t] = write * value[t] - recall_state * key[t] . S - sum over s < t of recall[s] * update[s]
//     out[t] = read_state * query[t] . S + sum over s <= t of read[s] * update[s]
typedef struct __attribute__((aligned(16))) {
    float write;         // beta * key_factor
    float recall_state;  // write * key_factor * d(-1, t)
    float read_state;    // query_factor * d(-1, t)
    float lasting;       // d(t, SPAN - 1)
    float read[SPAN];    // query_factor * d(s, t) * query[t] . key[s], shared out among the team's lanes
    float recall[SPAN];  // write * key_factor * d(s, t) * key[t] . key[s]
    float decay;         // d(-1, t)
} Factors;

typedef struct {
    float4 query[QUADS], key[QUADS];
    Columns value[TEAMS];
    Factors factors;
    float2 gates;  // log_decay and beta, as they came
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

// A stage is filled up to a whole number of spans, with tokens that change nothing.
INLINE int filled_tokens(int left) { return min(ROUND_UP(left, SPAN), STAGE_TOKENS); }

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

// The products of a token's query and key with the keys of its span, and with themselves.
typedef struct {
    float query_key[SPAN], key_key[SPAN], squares[2];
} Products;

INLINE Products find_products(local const Token *token, local const Token *span) {
    Products sums = {{0}, {0}, {0}};
    EACH(i, HELD_QUADS) {
        const float4 query = token->query[held_quad(i)], key = token->key[held_quad(i)];
        sums.squares[0] += dot(query, query), sums.squares[1] += dot(key, key);
        UNROLL for (int other = 0; other < SPAN; other++) {
            const float4 other_key = span[other].key[held_quad(i)];
            sums.query_key[other] += dot(query, other_key), sums.key_key[other] += dot(key, other_key);
        }
    }
    TEAM_SUMS(sums.query_key, SPAN);
    if (CORRECTS) TEAM_SUMS(sums.key_key, SPAN - 1);
    if (NORMALIZE) TEAM_SUMS(sums.squares, 2);
    return sums;
}

INLINE Factors factors_of(local const Token *span, int own, Products products, const Sizes *size) {
    const float key_factor = NORMALIZE ? rsqrt(products.squares[1] + size->epsilon) : 1;
    const float query_factor = size->scale * (NORMALIZE ? rsqrt(products.squares[0] + size->epsilon) : 1);
    Factors by = {.write = span[own].gates.y * key_factor, .decay = 1, .lasting = 1};
    UNROLL for (int other = SPAN - 1; other >= 0; other--) {  // by.decay is d(other, own) so far
        by.recall[other] = CORRECTS && other < SPAN - 1 ? by.write * key_factor * by.decay * products.key_key[other] : 0;
        by.read[other] = query_factor / TEAM_LANES * by.decay * products.query_key[other];
        const float decay = exp(span[other].gates.x);
        by.decay *= other <= own ? decay : 1;
        by.lasting *= other > own ? decay : 1;
    }
    by.recall_state = by.write * key_factor * by.decay;
    by.read_state = query_factor * by.decay;
    return by;
}

// Each team works out the factors of one token at a time.
INLINE void find_factors(local Token *stage, const Sizes *size, int count) {
    for (int first = 0; first < count; first += TEAMS) {
        const int t = min(first + team(), count - 1);
        local const Token *span = stage + (t & -SPAN);
        const Products products = find_products(stage + t, span);
        if (team_lane() == 0 && first + team() < count) stage[t].factors = factors_of(span, t % SPAN, products, size);
    }
}
