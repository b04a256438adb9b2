// The online softmax: from scores (scoring.cl) to weights, a few tiles at a time, with a running maximum and sum.

#include "attention/scoring.cl"
#include "attention/state.cl"

#ifndef NEXT_MAXIMUM  // a schedule may let it lag behind the scores
#define NEXT_MAXIMUM(maximum, highest, unit) fmax(maximum, highest)
#endif

// A lane's view of the HELD_ROWS rows that it has of one tile.
typedef struct {
    float maximum[HELD_ROWS];
    float sum[HELD_ROWS];  // of this lane's columns only, until the end
    Scoring scoring;
} Softmax;

INLINE Softmax start_softmax(const Tensors *t, const Item *item, int row) {
    Softmax softmax;
    softmax.scoring = start_scoring(t, item, row);
    EACH(i, HELD_ROWS) {
        softmax.maximum[i] = -INFINITY;
        softmax.sum[i] = 0;
    }
    return softmax;
}

// Takes these scores into the maximum. What was summed under the old one is to be multiplied by `decay`.
INLINE void update_maximum(const Tensors *t, Softmax *softmax, const Sums *scores, int first, float *decay) {
    EACH(i, HELD_ROWS) {
        float highest = scores[0].at[i][0];
        EACH_SCORE(tile, j) if (tile + j) highest = fmax(highest, scores[tile].at[i][j]);
        highest = row_max(ALIBI ? highest + shared_bias(&softmax->scoring, i, first) : highest);
        const float maximum = NEXT_MAXIMUM(softmax->maximum[i], highest, t->settings.unit);
        // decay = 2^((old maximum - new maximum) * unit)
        decay[i] = fast_exp2((softmax->maximum[i] - reference_of(maximum)) * t->settings.unit);
        softmax->maximum[i] = maximum;
        softmax->sum[i] *= decay[i];
    }
}

// What is subtracted from row i's scores: the maximum, less the bias that they still lack.
INLINE float row_reference(const Softmax *softmax, int i, int first) {
    return reference_of(softmax->maximum[i]) - shared_bias(&softmax->scoring, i, first);
}

// Replaces products by their weights.
INLINE void softmax_step(const Tensors *t, const Item *item, Softmax *softmax, Sums *scores, int first, float *decay) {
    make_scores(t, item, &softmax->scoring, scores, first);
    if (needs_masking(t, item, first)) mask_unseen(t, item, &softmax->scoring, scores, first);
    update_maximum(t, softmax, scores, first, decay);
    EACH(i, HELD_ROWS) {
        const float reference = row_reference(softmax, i, first);
        float sum = softmax->sum[i];
        EACH_SCORE(tile, j) {
            // weight = 2^((score - reference) * unit)
            scores[tile].at[i][j] = fast_exp2((scores[tile].at[i][j] - reference) * t->settings.unit);
            sum += scores[tile].at[i][j];
        }
        softmax->sum[i] = sum;
    }
}
