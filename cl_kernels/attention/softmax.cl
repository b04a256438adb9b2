// From the products q.k to softmax weights, a few tiles at a time, keeping a running maximum and sum.
//
// Scores stay in whatever unit costs no arithmetic; a score times `unit` is an exponent of 2.
//
//   plain      score = q.k                          unit = scale * log2(e)
//   SOFTCAP    score = tanh(q.k * score_factor)     unit = soft cap * log2(e)
//   PRESCALE   score = q.k * score_factor           unit = log2(e)     for scales that are not positive
//
// A LATE_CAP leaves the products as they are until weights_hopper.cl weighs them. Only their maximum is a score.

#include "attention/item.cl"
#include "attention/state.cl"

// A lane's view of the HELD_ROWS rows that it has of one tile.
typedef struct {
    float maximum[HELD_ROWS];
    float sum[HELD_ROWS];  // of this lane's columns only, until the end
    float slope[HELD_ROWS];
    int position[HELD_ROWS];
    int row;               // the tile's first, within the item
} Softmax;

INLINE Softmax start_softmax(const Tensors *t, const Item *item, int row) {
    Softmax softmax;
    softmax.row = row;
    EACH(i, HELD_ROWS) {
        softmax.maximum[i] = -INFINITY;
        softmax.sum[i] = 0;
        softmax.position[i] = position_of(item, row + held_row(i));
        softmax.slope[i] = ALIBI ? t->slopes[head_of(item, row + held_row(i))] * M_LOG2E_F / t->settings.unit : 0;
    }
    return softmax;
}

INLINE int first_in_all_windows(const Tensors *t, const Item *item) {
    return position_of(item, ROWS) - t->settings.window + 1;
}

// Whether some row cannot see some of KEY_TILES tiles of keys from `key` on. Most steps need no masking.
INLINE bool is_edge(const Tensors *t, const Item *item, int key) {
    const int seen_by_all = t->settings.causal ? min(item->key_end, position_of(item, 0) + 1) : item->key_end;
    return key + 16 * KEY_TILES > seen_by_all || (WINDOWED && key < first_in_all_windows(t, item));
}

// Masks filled with the most negative float must stay finite in any unit, as they are in the operator.
INLINE float mask_bias(float mask, float unit) {
    return mask == -INFINITY ? mask : fmax(mask * (M_LOG2E_F / unit), -1e30f);
}

#define APPLY_MASK_none(score, mask, at, unit) (score)
#define APPLY_MASK_bool(score, mask, at, unit) ((mask)[at] ? (score) : -INFINITY)
#define APPLY_MASK_f16(score, mask, at, unit) ((score) + mask_bias(LOAD(f16, (global const f16 *)(mask), at), unit))
#define APPLY_MASK_bf16(score, mask, at, unit) ((score) + mask_bias(LOAD(bf16, (global const bf16 *)(mask), at), unit))
#define APPLY_MASK_f32(score, mask, at, unit) ((score) + mask_bias(LOAD(f32, (global const f32 *)(mask), at), unit))

#define EACH_SCORE(tile, j) EACH(tile, KEY_TILES) UNROLL for (int j = 0; j < HELD_COLUMNS; j++)

// Turns KEY_TILES tiles of products, from key `first` on, into scores, with the bias and the caller's mask.
INLINE void shape_scores(const Tensors *t, const Item *item, const Softmax *softmax, Sums *scores, int first) {
    const int key = first + held_column(0);
    EACH(i, HELD_ROWS) {
        const long mask_row = row_start(t->settings.mask, item, softmax->row + held_row(i));
        EACH_SCORE(tile, j) {
            int offset = 16 * tile + COLUMN_OFFSET(j);
            float score = scores[tile].at[i][j];
            if ((SOFTCAP || PRESCALE) && !LATE_CAP) score *= t->settings.score_factor;
            if (SOFTCAP && !LATE_CAP) score = fast_tanh(score);
            if (ALIBI) score = fma(softmax->slope[i], (float)offset, score);  // shared_bias is the rest
            long at = mask_row + min(key + offset, max(item->key_end - 1, 0)) * t->settings.mask_key;
            scores[tile].at[i][j] = PASTE(APPLY_MASK_, MASK)(score, t->mask, at, t->settings.unit);
        }
    }
}

// Masks the keys that a row cannot see, in a step that is_edge.
INLINE void hide_unseen(const Tensors *t, const Item *item, const Softmax *softmax, Sums *scores, int first) {
    const int key = first + held_column(0);
    EACH(i, HELD_ROWS) {
        const int position = softmax->position[i];
        const int begin = position - t->settings.window + 1 - key;
        const int end = (t->settings.causal ? min(item->key_end, position + 1) : item->key_end) - key;
        EACH_SCORE(tile, j) {
            int offset = 16 * tile + COLUMN_OFFSET(j);
            if ((WINDOWED && offset < begin) || offset >= end) scores[tile].at[i][j] = -INFINITY;
        }
    }
}

// The part of ALiBi's bias that all of a lane's scores in a row have in common.
INLINE float shared_bias(const Softmax *softmax, int i, int first) {
    return ALIBI ? softmax->slope[i] * (first + held_column(0) - softmax->position[i]) : 0;
}

// The fused form saves an instruction, but its rounding shows in scores above some 1e7.
INLINE float exponent_of(const Tensors *t, float score, float reference) {
    const float unit = t->settings.unit;
    return FUSE_EXPONENT ? fma(score, unit, -reference * unit) : (score - reference) * unit;
}

// Takes these scores into the maximum. What was summed under the old one is to be multiplied by `decay`.
INLINE void raise_maximum(const Tensors *t, Softmax *softmax, const Sums *scores, int first, float *decay) {
    EACH(i, HELD_ROWS) {
        float highest = scores[0].at[i][0];
        EACH_SCORE(tile, j) if (tile + j) highest = fmax(highest, scores[tile].at[i][j]);
        highest = row_max(ALIBI ? highest + shared_bias(softmax, i, first) : highest);
        if (LATE_CAP && highest > -INFINITY) highest = fast_tanh(highest * t->settings.score_factor);
        const float maximum = fmax(softmax->maximum[i], highest);
        decay[i] = fast_exp2((softmax->maximum[i] - reference_of(maximum)) * t->settings.unit);
        softmax->maximum[i] = maximum;
        softmax->sum[i] *= decay[i];
    }
}

// All of the above: replaces products by their weights.
INLINE void softmax_step(const Tensors *t, const Item *item, Softmax *softmax, Sums *scores, int first, float *decay) {
    shape_scores(t, item, softmax, scores, first);
    if (is_edge(t, item, first)) hide_unseen(t, item, softmax, scores, first);
    raise_maximum(t, softmax, scores, first, decay);
    EACH(i, HELD_ROWS) {
        const float reference = reference_of(softmax->maximum[i]) - shared_bias(softmax, i, first);
        float sum = softmax->sum[i];
        EACH_SCORE(tile, j) {
            scores[tile].at[i][j] = fast_exp2(exponent_of(t, scores[tile].at[i][j], reference));
            sum += scores[tile].at[i][j];
        }
        softmax->sum[i] = sum;
    }
}
