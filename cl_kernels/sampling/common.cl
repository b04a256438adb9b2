// What the sampling kernels share. sampler.py has the same structs.
//
//   logits      f32 [rows, vocabulary]; row r starts at offset + r * stride
//   row_params  one for each row, and after them the tables that their spans point to
//   choices     one for each row. They stay on the device for `feed` in the next step.
//
// Axis 1 of every grid is the row. Along axis 0 there is one work-group, or one for each part of the row.
// Defines: GROUP (work-items, a power of two), PART (tokens, up to 32 for each work-item), MAX_TOP.

#include "include/elements.cl"

typedef struct { int first, count; } Span;  // of 32-bit words, counted from the start of row_params

typedef struct {
    ulong seed;
    int draw;  // how many tokens the sequence has drawn before
    float temperature;
    int top_k;  // 0 keeps all
    float top_p, min_p;
    float repetition, presence, frequency;
    int top_count;  // of log-probabilities; -1 for not even the chosen token's
    int given_token;  // whose log-probability is reported in place of the chosen token's, or -1
    Span seen, bias, mask;
} SamplingParams;

typedef struct {
    int token;
    float score;  // not finite if the row has no usable logit
    float log_probability;
    int top_tokens[MAX_TOP];
    float top_log_probabilities[MAX_TOP];
} Choice;

typedef struct { int place, row; } UnreadToken;
typedef struct { float score; int token; } Candidate;
typedef struct { float peak; uint deepest; } Cutoff;

#define ONE_GROUP __attribute__((reqd_work_group_size(GROUP, 1, 1)))
#define LOGITS global float *logits, long offset, long stride, int vocabulary
#define ROW_OF_LOGITS (logits + offset + get_global_id(1) * stride)
#define FOR_EACH(index, end) for (int index = get_local_id(0); index < (end); index += GROUP)
#define PART_TOKEN(i) ((int)(get_group_id(0) * PART + (i) * GROUP + get_local_id(0)))  // a work-item's i-th
#define TOKENS_EACH (PART / GROUP)
#define NO_CANDIDATE ((Candidate){-INFINITY, 0})

// A token's depth is how far its tempered logit lies below the peak, in fixed point. Cutoffs are depths.
#define DEPTH_BITS 30
#define DEEPEST ((1u << DEPTH_BITS) - 1)
#define DEPTH_PER_NAT 0x1p25f  // so DEEPEST is 32 nats, beyond the noise's reach

INLINE uint depth_of(float logit, float peak, float temperature) {
    const float depth = (peak - logit) * (DEPTH_PER_NAT / temperature);
    return depth < (float)DEEPEST ? convert_uint_sat(depth) : DEEPEST;  // NaN is deepest
}

INLINE bool is_cut(SamplingParams params) { return params.top_k > 0 || params.top_p < 1 || params.min_p > 0; }

// This work-item's logits, with -infinity for those from `end` on. No branch, so that the loads overlap.
INLINE void load_part(global const float *row, int end, float *logits) {
    UNROLL for (int i = 0; i < TOKENS_EACH; i++) {
        const float logit = row[min(PART_TOKEN(i), max(end - 1, 0))];
        logits[i] = PART_TOKEN(i) < end ? logit : -INFINITY;
    }
}

// Ties go to the lower token, and NaN never wins.
INLINE bool is_better(Candidate a, Candidate b) {
    return a.score > b.score || (a.score == b.score && a.token < b.token);
}

INLINE Candidate group_best(Candidate mine, local Candidate *shared) {
    const int me = get_local_id(0);
    barrier(CLK_LOCAL_MEM_FENCE);
    shared[me] = mine;
    for (int half_size = GROUP / 2; half_size > 0; half_size /= 2) {
        barrier(CLK_LOCAL_MEM_FENCE);
        if (me < half_size && is_better(shared[me + half_size], shared[me])) shared[me] = shared[me + half_size];
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    return shared[0];
}
