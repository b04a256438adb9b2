// The optional parts of sampling, each with a work-group for each row of logits. Before the draw, penalize
// lowers the logits of tokens already seen, and find_cutoff turns top-k, top-p and min-p into one threshold.
// After it, log_probabilities scores the chosen token and the likeliest ones.
//
// Sums are of integers or in a fixed order, so results repeat exactly.

#include "sampling/common.cl"

typedef struct { int token, times_generated; } Seen;

#define DIGIT_BITS 10
#define BINS (1 << DIGIT_BITS)
#define SPAN 32  // bins that one work-item adds up
#define WHOLE_MASS 0x1p31f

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

// The softmax's denominator over the tokens that a cutoff keeps.
INLINE float kept_mass(global const float *row, int vocabulary, Cutoff cutoff, float temperature,
                       local float *shared) {
    float sum = 0;
    _Pragma("unroll 4") FOR_EACH(token, vocabulary) {
        const float logit = row[token];
        if (depth_of(logit, cutoff.peak, temperature) <= cutoff.deepest)
            sum += exp((logit - cutoff.peak) / temperature);
    }
    return group_sum(sum, shared);
}

// The least depth down to which the kept tokens weigh `wanted`, found a digit at a time with histograms.
// A token weighs its softmax numerator times `mass_scale`, or 1 if that is 0.
INLINE uint depth_reaching(uint wanted, float mass_scale, global const float *row, int vocabulary, Cutoff cutoff,
                           float temperature, local uint *bins) {
    local uint *spans = bins + BINS;
    uint digits = 0;
    for (int shift = DEPTH_BITS - DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        barrier(CLK_LOCAL_MEM_FENCE);
        FOR_EACH(bin, BINS) bins[bin] = 0;
        barrier(CLK_LOCAL_MEM_FENCE);
        _Pragma("unroll 4") FOR_EACH(token, vocabulary) {
            const float logit = row[token];
            const uint depth = depth_of(logit, cutoff.peak, temperature);
            if (depth < DEEPEST && depth <= cutoff.deepest && depth >> shift >> DIGIT_BITS == digits) {
                const float mass = exp((logit - cutoff.peak) / temperature) * mass_scale;
                const uint weight = mass_scale == 0 ? 1 : convert_uint_sat(mass + 0.5f);
                if (weight) atomic_add(bins + (depth >> shift) % BINS, weight);
            }
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        FOR_EACH(span, BINS / SPAN) {
            uint sum = 0;
            for (int bin = 0; bin < SPAN; bin++) sum += bins[span * SPAN + bin];
            spans[span] = sum;
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        int bin = 0;
        for (; bin < BINS - SPAN && spans[bin / SPAN] < wanted; bin += SPAN) wanted -= spans[bin / SPAN];
        for (; bin < BINS - 1 && bins[bin] < wanted; bin++) wanted -= bins[bin];
        digits = digits * BINS + bin;
    }
    return min(digits, cutoff.deepest);
}

INLINE float penalized(float logit, int times_generated, SamplingParams params) {
    logit = logit > 0 ? logit / params.repetition : logit * params.repetition;
    return times_generated ? logit - params.presence - params.frequency * times_generated : logit;
}

kernel ONE_GROUP void penalize(LOGITS, global const SamplingParams *row_params, global const Seen *seen,
                               global const Choice *choices) {
    const SamplingParams params = row_params[get_global_id(1)];
    global float *row = ROW_OF_LOGITS;
    const int unread = params.unread_row < 0 ? -1 : choices[params.unread_row].token;
    local int unread_times;
    if (get_local_id(0) == 0) unread_times = 0;
    barrier(CLK_LOCAL_MEM_FENCE);
    FOR_EACH(index, params.seen_end - params.seen_begin) {
        const Seen entry = seen[params.seen_begin + index];
        if (entry.token == unread) unread_times = entry.times_generated;
        else row[entry.token] = penalized(row[entry.token], entry.times_generated, params);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    if (get_local_id(0) == 0 && unread >= 0) row[unread] = penalized(row[unread], unread_times + 1, params);
}

kernel ONE_GROUP void find_cutoff(LOGITS, global const SamplingParams *row_params, global Cutoff *cutoffs) {
    local Candidate candidates[GROUP];
    local float sums[GROUP];
    local uint bins[BINS + BINS / SPAN];
    const SamplingParams params = row_params[get_global_id(1)];
    global const float *row = ROW_OF_LOGITS;
    // A filter that is off passes over no tokens, rather than around the barriers.
    const int any_tokens = is_cut(params) ? vocabulary : 0;
    const int k_tokens = params.top_k > 0 ? vocabulary : 0;
    const int p_tokens = params.top_p < 1 ? vocabulary : 0;

    Cutoff cutoff = {next_best(row, any_tokens, (Candidate){INFINITY, -1}, candidates).score, DEEPEST};
    cutoff.deepest = depth_reaching(max(params.top_k, 1), 0, row, k_tokens, cutoff, params.temperature, bins);
    const float mass = kept_mass(row, p_tokens, cutoff, params.temperature, sums);
    const uint wanted = max(convert_uint_sat(params.top_p * WHOLE_MASS), 1u);
    cutoff.deepest = depth_reaching(wanted, WHOLE_MASS / mass, row, p_tokens, cutoff, params.temperature, bins);
    cutoff.deepest = min(cutoff.deepest, depth_of(log(params.min_p), 0, 1));
    if (get_local_id(0) == 0) cutoffs[get_global_id(1)] = cutoff;
}

kernel ONE_GROUP void log_probabilities(LOGITS, global const SamplingParams *row_params, global Choice *choices) {
    local Candidate candidates[GROUP];
    local float sums[GROUP];
    const int top_count = row_params[get_global_id(1)].top_count;
    const int tokens = top_count < 0 ? 0 : vocabulary;
    global const float *row = ROW_OF_LOGITS;
    global Choice *choice = choices + get_global_id(1);

    Candidate top = next_best(row, tokens, (Candidate){INFINITY, -1}, candidates);
    const float log_total = top.score + log(kept_mass(row, tokens, (Cutoff){top.score, DEEPEST}, 1, sums));
    if (get_local_id(0) == 0) choice->log_probability = row[choice->token] - log_total;
    for (int rank = 0; rank < top_count; rank++) {
        if (get_local_id(0) == 0) {
            choice->top_tokens[rank] = top.token;
            choice->top_log_probabilities[rank] = top.score - log_total;
        }
        top = next_best(row, tokens, top, candidates);
    }
}
