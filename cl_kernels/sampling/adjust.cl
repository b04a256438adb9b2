// Changes logits before the draw. `penalize` adds a row's bias, then lowers the tokens that it has seen, with a
// work-group for each row. `mask_parts` rules out the tokens whose bit is clear, with one for each part.
//
//   bias  pairs of a token and an f32 to add
//   seen  pairs of a token and how often it was generated, or 0 if only the prompt has it
//   mask  bit t % 32 of word t / 32 allows token t; tokens past its end are ruled out
//
// No token comes twice in one table. Those outside the vocabulary are passed over.

#include "sampling/common.cl"

#define TABLE(span) ((global const uint *)row_params + (span).first)

INLINE float penalized(float logit, int times_generated, SamplingParams params) {
    logit = logit > 0 ? logit / params.repetition : logit * params.repetition;
    return times_generated ? logit - params.presence - params.frequency * times_generated : logit;
}

kernel ONE_GROUP void penalize(LOGITS, global const SamplingParams *row_params) {
    const SamplingParams params = row_params[get_global_id(1)];
    global const uint *bias = TABLE(params.bias), *seen = TABLE(params.seen);
    global float *row = ROW_OF_LOGITS;
    FOR_EACH(pair, params.bias.count / 2) {
        const uint token = bias[2 * pair];
        if (token < vocabulary) row[token] += as_float(bias[2 * pair + 1]);
    }
    barrier(CLK_GLOBAL_MEM_FENCE);
    FOR_EACH(pair, params.seen.count / 2) {
        const uint token = seen[2 * pair];
        if (token < vocabulary) row[token] = penalized(row[token], seen[2 * pair + 1], params);
    }
}

kernel ONE_GROUP void mask_parts(LOGITS, global const SamplingParams *row_params) {
    const Span mask = row_params[get_global_id(1)].mask;
    if (!mask.first) return;
    UNROLL for (int i = 0; i < TOKENS_EACH; i++) {
        const int token = PART_TOKEN(i);
        const bool is_allowed = token / 32 < mask.count && TABLE(mask)[token / 32] >> token % 32 & 1;
        if (token < vocabulary && !is_allowed) ROW_OF_LOGITS[token] = -INFINITY;
    }
}
