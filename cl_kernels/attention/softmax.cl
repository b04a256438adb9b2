// From the products q.k to softmax weights, a few tiles at a time, keeping a running maximum and sum.
//
// Scores stay in whatever unit costs no arithmetic; a score times `unit` is an exponent of 2.
//
//   plain      score = q.k                          unit = scale * log2(e)
//   SOFTCAP    score = tanh(q.k * score_factor)     unit = soft cap * log2(e)
//   PRESCALE   score = q.k * score_factor           unit = log2(e)     for scales that are not positive

#include "attention/item.cl"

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

// Whether some row cannot see some of the KEYS keys from `key`. Most steps need no masking.
INLINE bool is_edge(const Tensors *t, const Item *item, int key) {
    int last = key + KEYS - 1;
    return last >= item->key_end || (t->settings.causal && last > position_of(item, 0)) ||
           (WINDOWED && position_of(item, ROWS) - key >= t->settings.window);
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

// Turns products into scores, and finds each row's highest. `key` is that of the lane's first column.
INLINE void shape_scores(const Tensors *t, const Item *item, const Softmax *softmax, Sums *scores, int key, bool edge,
                         float *highest) {
    EACH(i, HELD_ROWS) {
        const long mask_row = row_start(t->settings.mask, item, softmax->row + held_row(i));
        const int position = softmax->position[i];
        const int begin = position - t->settings.window + 1 - key;
        const int end = (t->settings.causal ? min(item->key_end, position + 1) : item->key_end) - key;
        EACH_SCORE(tile, j) {
            int offset = 16 * tile + COLUMN_OFFSET(j);
            float score = scores[tile].at[i][j];
            if (SOFTCAP || PRESCALE) score *= t->settings.score_factor;
            if (SOFTCAP) score = fast_tanh(score);
            if (ALIBI) score = fma(softmax->slope[i], (float)offset, score);  // softmax_step adds the rest
            long at = mask_row + min(key + offset, max(item->key_end - 1, 0)) * t->settings.mask_key;
            score = PASTE(APPLY_MASK_, MASK)(score, t->mask, at, t->settings.unit);
            if (edge && ((WINDOWED && offset < begin) || offset >= end)) score = -INFINITY;
            scores[tile].at[i][j] = score;
            highest[i] = tile + j ? fmax(highest[i], score) : score;
        }
    }
}

// Replaces KEY_TILES tiles of products, from key `first` on, by their weights. What was summed under the
// old maximum is to be multiplied by `decay`.
INLINE void softmax_step(const Tensors *t, const Item *item, Softmax *softmax, Sums *scores, int first, bool edge,
                         float *decay) {
    const int key = first + held_column(0);
    const float unit = t->settings.unit;
    float highest[HELD_ROWS];
    if (edge)  // two copies, each without a branch
        shape_scores(t, item, softmax, scores, key, true, highest);
    else
        shape_scores(t, item, softmax, scores, key, false, highest);
    EACH(i, HELD_ROWS) {
        float shared_bias = ALIBI ? softmax->slope[i] * (key - softmax->position[i]) : 0;
        float maximum = fmax(softmax->maximum[i], row_max(ALIBI ? highest[i] + shared_bias : highest[i]));
        float reference = maximum == -INFINITY ? 0 : maximum;  // inf - inf would be NaN
        decay[i] = fast_exp2((softmax->maximum[i] - reference) * unit);
        softmax->maximum[i] = maximum;

        reference -= shared_bias;
        float sum = softmax->sum[i] * decay[i];
        EACH_SCORE(tile, j) {
            float score = scores[tile].at[i][j];
            // The fused form saves an instruction, but its rounding shows in scores above some 1e7.
            float exponent = FUSE_EXPONENT ? fma(score, unit, -reference * unit) : (score - reference) * unit;
            float weight = fast_exp2(exponent);
            scores[tile].at[i][j] = weight;
            sum += weight;
        }
        softmax->sum[i] = sum;
    }
}
