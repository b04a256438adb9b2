// Scores each row's chosen token and its likeliest ones, with a work-group for each row.

#include "sampling/common.cl"

INLINE float group_sum(float mine, local float *shared) {
    const int me = get_local_id(0);
    shared[me] = mine;
    for (int half_size = GROUP / 2; half_size > 0; half_size /= 2) {
        barrier(CLK_LOCAL_MEM_FENCE);
        if (me < half_size) shared[me] += shared[me + half_size];
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    return shared[0];
}

// The row's best token among those that `previous` beats.
INLINE Candidate next_best(global const float *row, int vocabulary, Candidate previous,
                           local Candidate *shared) {
    Candidate best = NO_CANDIDATE;
    _Pragma("unroll 4") FOR_EACH(token, vocabulary) {
        const Candidate candidate = {row[token], token};
        if (is_better(previous, candidate) && is_better(candidate, best)) best = candidate;
    }
    return group_best(best, shared);
}

kernel ONE_GROUP void log_probabilities(LOGITS, global const SamplingParams *row_params, global Choice *choices) {
    local Candidate candidates[GROUP];
    local float sums[GROUP];
    const int top_count = row_params[get_global_id(1)].top_count;
    const int given_token = row_params[get_global_id(1)].given_token;
    const int tokens = top_count < 0 ? 0 : vocabulary;
    global const float *row = ROW_OF_LOGITS;
    global Choice *choice = choices + get_global_id(1);

    Candidate top = next_best(row, tokens, (Candidate){INFINITY, -1}, candidates);
    float mass = 0;
    _Pragma("unroll 4") FOR_EACH(token, tokens) mass += exp(row[token] - top.score);
    const float log_total = top.score + log(group_sum(mass, sums));
    if (get_local_id(0) == 0)
        choice->log_probability = row[given_token < 0 ? choice->token : min(given_token, vocabulary - 1)] - log_total;
    for (int rank = 0; rank < top_count; rank++) {
        if (get_local_id(0) == 0) {
            choice->top_tokens[rank] = top.token;
            choice->top_log_probabilities[rank] = top.score - log_total;
        }
        top = next_best(row, tokens, top, candidates);
    }
}
