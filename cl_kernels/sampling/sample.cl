// Chooses one token from each row of logits.
//
// The token is the argmax of `logit + temperature * Gumbel noise` over the tokens that the row's cutoff keeps.
// That is a draw from the tempered softmax, needs no sort, and is the greedy choice at temperature 0. The noise
// is a hash of (seed, draw, token), so a row's token depends on nothing but its logits and its SamplingParams.
//
// In draw_parts a work-group finds the best of PART tokens of a row; in choose, the best of a row's parts.

#include "sampling/common.cl"

INLINE ulong mix_bits(ulong x) {  // SplitMix64's finaliser
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ul;
    x = (x ^ x >> 27) * 0x94d049bb133111ebul;
    return x ^ x >> 31;
}

INLINE float gumbel_noise(ulong key, int token) {
    const uint bits = mix_bits(key + token * 0x9e3779b97f4a7c15ul) >> 32;
    // Large noise comes from values near 0, where floats are dense: rare tokens get their true chance.
    return -log(-log1p(-fmin((bits + 0.5f) * 0x1p-32f, 0x1.fffffep-1f)));
}

// Puts tokens that the last step chose into the ids of the next. A work-item a token.
kernel void feed(global int *token_ids, global const UnreadToken *unread, int count, global const Choice *choices) {
    if (get_global_id(0) >= count) return;
    const UnreadToken token = unread[get_global_id(0)];
    token_ids[token.place] = choices[token.row].token;
}

kernel ONE_GROUP void draw_parts(LOGITS, global const SamplingParams *row_params, global const Cutoff *cutoffs,
                                 global Candidate *parts) {
    local Candidate shared[GROUP];
    const SamplingParams params = row_params[get_global_id(1)];
    const Cutoff cutoff = is_cut(params) ? cutoffs[get_global_id(1)] : (Cutoff){0, DEEPEST};
    global const float *row = ROW_OF_LOGITS;
    float own[TOKENS_EACH];
    load_part(row, vocabulary, own);

    Candidate best = NO_CANDIDATE;
    if (params.temperature == 0) {
        UNROLL for (int i = 0; i < TOKENS_EACH; i++)
            if (own[i] > best.score) best = (Candidate){own[i], PART_TOKEN(i)};
    } else {
        uint kept = 0;  // a bit for each token: noise is dear, and a cutoff leaves most work-items none
        UNROLL for (int i = 0; i < TOKENS_EACH; i++)
            kept |= (own[i] > -INFINITY & depth_of(own[i], cutoff.peak, params.temperature) <= cutoff.deepest) << i;
        const ulong key = mix_bits(params.seed + mix_bits(params.draw));
        for (; kept; kept &= kept - 1) {
            const int token = PART_TOKEN(31 - clz(kept & -kept));
            const Candidate candidate = {row[token] + params.temperature * gumbel_noise(key, token), token};
            if (candidate.score > best.score) best = candidate;
        }
    }
    best = group_best(best, shared);
    if (get_local_id(0) == 0) parts[get_global_id(1) * get_num_groups(0) + get_group_id(0)] = best;
}

kernel ONE_GROUP void choose(global const Candidate *parts, int parts_per_row, global Choice *choices) {
    local Candidate shared[GROUP];
    Candidate best = NO_CANDIDATE;
    FOR_EACH(part, parts_per_row) {
        const Candidate candidate = parts[get_global_id(1) * parts_per_row + part];
        if (is_better(candidate, best)) best = candidate;
    }
    best = group_best(best, shared);
    if (get_local_id(0) == 0) {
        choices[get_global_id(1)].token = best.token;
        choices[get_global_id(1)].score = best.score;
    }
}
