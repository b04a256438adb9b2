// The gated delta rule, and without CORRECTS Mamba-2's scan. For each token in turn, and each head:
//
//     S *= exp(log_decay)
//     S += outer(K, beta * (value - K . S))       without CORRECTS: outer(K, beta * value)
//     out = Q . S
//
//   query, key        f32 [tokens, heads / heads_a_key * K_SIZE]; stage.cl says how Q and K come from them
//   value, out        f32 [tokens, heads * V_SIZE]
//   log_decay, beta   f32 [tokens, heads]
//   states            f32 [slot][head][band][held row][work-item][COLUMNS], as the work-items hold them
//
// The columns of S never meet. So a work-group takes one band of GROUP_COLUMNS, and keeps it in registers
// (teams.cl) from a chunk's first token to its last. Tokens arrive through a ring of stages (stage.cl).

#include "include/defines.cl"

TAKES(K_SIZE, K_SIZE >= 1);
TAKES(V_SIZE, V_SIZE >= 1);
TAKES(STAGES, STAGES >= 1);
TAKES(STAGE_TOKENS, STAGE_TOKENS % TOKENS_AT_ONCE == 0);
TAKES(TOKENS_AT_ONCE, IS_POWER_OF_2(TOKENS_AT_ONCE));  // unrolled, so that one's work fills another's waits
TAKES(CHAINS, CHAINS == 1 || CHAINS == 2);             // of additions that a lane's part of a product is cut into
TAKES_FLAG(CORRECTS);

#include "recurrent/stage.cl"

#define BANDS CEIL_DIV(V_SIZE, GROUP_COLUMNS)
#define HELD_ROWS (4 * HELD_QUADS)
#define RESULTS (TOKENS_AT_ONCE * COLUMNS)

INLINE void add_products(Columns sums[CHAINS], const Columns *rows, float4 factors) {
    sums[0] += rows[0] * factors.x;
    sums[CHAINS - 1] += rows[1] * factors.y;
    sums[0] += rows[2] * factors.z;
    sums[CHAINS - 1] += rows[3] * factors.w;
}

INLINE Columns total(const Columns sums[CHAINS]) { return CHAINS == 2 ? sums[0] + sums[CHAINS - 1] : sums[0]; }

// Gives this lane's part of query . S. The next token needs only S, so the parts are added up later.
//
//     S = decay * S + outer(key, write * (value - recall * key . S))
INLINE Columns step_token(Columns state[HELD_ROWS], local const Token *token) {
    Columns by_key[CHAINS], by_query[CHAINS], update = token->value[team()];
    UNROLL for (int chain = 0; chain < CHAINS; chain++) by_key[chain] = by_query[chain] = 0;
    if (CORRECTS) {
        EACH(i, HELD_QUADS) add_products(by_key, state + 4 * i, token->key[held_quad(i)]);
        EachColumn recalled = {total(by_key)};
        TEAM_SUMS(recalled.at, COLUMNS);
        update -= token->recall * recalled.all;
    }
    update *= token->write;
    const float decay = token->decay;
    EACH(i, HELD_QUADS) {
        const float4 key = token->key[held_quad(i)];
        Columns *rows = state + 4 * i;
        // The decay needs no sum, so it can fill the wait for the exchanges.
        UNROLL for (int row = 0; row < 4; row++) rows[row] *= decay;
        rows[0] += key.x * update, rows[1] += key.y * update, rows[2] += key.z * update, rows[3] += key.w * update;
        add_products(by_query, rows, token->query[held_quad(i)]);
    }
    return total(by_query);
}

// Takes TOKENS_AT_ONCE tokens, of which the first `real` have rows in `out`. The head has `room` columns there.
INLINE void step_tokens(Columns state[HELD_ROWS], local const Token *tokens, global float *out, long stride, int real,
                        int room) {
    float results[RESULTS];
    UNROLL for (int t = 0; t < TOKENS_AT_ONCE; t++) {
        const EachColumn parts = {step_token(state, tokens + t)};
        UNROLL for (int column = 0; column < COLUMNS; column++) results[t * COLUMNS + column] = parts.at[column];
    }
    DEAL_SUMS(results, RESULTS);
    if (team_lane() * RESULTS % TEAM_LANES) return;  // a neighbour has the same sum
    UNROLL for (int i = 0; i < CEIL_DIV(RESULTS, TEAM_LANES); i++) {
        const uint result = team_lane() * RESULTS / TEAM_LANES + i;
        const int t = result / COLUMNS, column = result % COLUMNS;
        if (t < real && column < room) out[t * stride + column] = tokens[t].query_factor * results[i];
    }
}

INLINE global Columns *held_state(global Columns *states, int slot) {
    return states + ((long)slot * get_num_groups(0) + get_group_id(0)) * (HELD_ROWS * WORK_GROUP) + work_item();
}

TILE_KERNEL void scan(global const float *query, global const float *key, global const float *value,
                      global const float *log_decay, global const float *beta, global float *out,
                      global Columns *states, global const Chunk *plan, const Sizes size) {
    local Token ring[STAGES][STAGE_TOKENS];
    const int head = (int)get_group_id(0) / BANDS, first_column = (int)get_group_id(0) % BANDS * GROUP_COLUMNS;
    const int key_begin = head / size.heads_a_key * K_SIZE, value_begin = head * V_SIZE + first_column;
    const Inputs in = {query + key_begin, key + key_begin, value + value_begin, log_decay + head, beta + head,
                       V_SIZE - first_column};
    const int room = V_SIZE % GROUP_COLUMNS ? in.columns - team() * COLUMNS : COLUMNS;
    out += value_begin + team() * COLUMNS;

    OWN_ENTRIES(index, size.entries) {
        const Chunk chunk = plan[index];
        if (chunk.target < 0) break;
        Columns state[HELD_ROWS];
        EACH(row, HELD_ROWS) state[row] = 0;
        if (chunk.source >= 0) EACH(row, HELD_ROWS) state[row] = held_state(states, chunk.source)[row * WORK_GROUP];

#define COPY_STAGE(step) \
    copy_stage(ring[(step) % STAGES], &in, &size, chunk.first + (step) * STAGE_TOKENS, chunk.count - (step) * STAGE_TOKENS)
        for (int step = 0; step < STAGES - 1; step++) COPY_STAGE(step);
        for (int step = 0; step * STAGE_TOKENS < chunk.count; step++) {
            const int first = chunk.first + step * STAGE_TOKENS, left = chunk.count - step * STAGE_TOKENS;
            local Token *stage = ring[RING_SLOT(step)];
            ADVANCE_RING(COPY_STAGE(step + STAGES - 1));
            find_factors(stage, &size, filled_tokens(left));
            barrier(CLK_LOCAL_MEM_FENCE);
            _Pragma("nounroll") for (int t = 0; t < filled_tokens(left); t += TOKENS_AT_ONCE)
                step_tokens(state, stage + t, ROW(out, size.out, first + t), size.out.stride, left - t, room);
        }
        EACH(row, HELD_ROWS) held_state(states, chunk.target)[row * WORK_GROUP] = state[row];
        if (STAGES > 1) barrier(CLK_LOCAL_MEM_FENCE);  // the next chunk's first copies wait for nobody
    }
}
