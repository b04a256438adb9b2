// Everything that changes a score: the scale, the soft cap, ALiBi, the caller's mask, causality and the window.
//
//   score = cap * tanh(scale * q.k / cap) + slope * (key position - query position) + mask
//
// Scores stay in whatever unit costs no arithmetic; a score times `unit` is an exponent of 2. scoring.py chooses:
//
//   plain      score = q.k                          unit = scale * log2(e)
//   SOFTCAP    score = tanh(q.k * score_factor)     unit = cap * log2(e)
//   PRESCALE   score = q.k * score_factor           unit = log2(e)
//
// Each function takes KEY_TILES tiles of one tile's rows, from key `first` on.

#include "attention/item.cl"

TAKES_FLAG(SOFTCAP);
TAKES_FLAG(PRESCALE);  // for scales that are too small to be the unit, or negative
TAKES_FLAG(ALIBI);
TAKES_FLAG(WINDOWED);
TAKES_FLAG(NEW_MASK);  // whether rows that are not causal have a mask among the new keys, as masks.py packs it
// MASK is none, bool (true is seen), or the type of a mask that is added. Any other has no APPLY_MASK.
TAKES(KEY_TILES, KEY_TILES >= 1);

#define EACH_SCORE(tile, j) EACH(tile, KEY_TILES) UNROLL for (int j = 0; j < HELD_COLUMNS; j++)

// What the scores depend on in the HELD_ROWS rows that a lane has of one tile.
typedef struct {
    float slope[HELD_ROWS];  // in the scores' unit
    int position[HELD_ROWS];
    int first_row;           // the tile's, within the item
} Scoring;

INLINE Scoring start_scoring(const Tensors *t, const Item *item, int row) {
    Scoring scoring;
    scoring.first_row = row;
    EACH(i, HELD_ROWS) {
        scoring.position[i] = position_of(item, row + held_row(i));
        scoring.slope[i] = ALIBI ? t->slopes[head_of(item, row + held_row(i))] * M_LOG2E_F / t->settings.unit : 0;
    }
    return scoring;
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

// Turns products into scores, but for shared_bias and mask_unseen.
INLINE void make_scores(const Tensors *t, const Item *item, const Scoring *scoring, Sums *scores, int first) {
    const int key = first + held_column(0);
    EACH(i, HELD_ROWS) {
        const long mask_row = row_start(t->settings.mask, item, scoring->first_row + held_row(i));
        EACH_SCORE(tile, j) {
            int offset = 16 * tile + COLUMN_OFFSET(j);
            float score = scores[tile].at[i][j];
            if (SOFTCAP || PRESCALE) score *= t->settings.score_factor;
            if (SOFTCAP) score = tanh(score);  // not NVIDIA's tanh.approx, whose 2^-11 the cap would multiply
            // slope * (key + offset - position) = slope * offset + shared_bias
            if (ALIBI) score = fma(scoring->slope[i], (float)offset, score);
            long at = mask_row + min(key + offset, max(item->key_end - 1, 0)) * t->settings.mask_key;
            scores[tile].at[i][j] = PASTE(APPLY_MASK_, MASK)(score, t->mask, at, t->settings.unit);
        }
    }
}

// The part of ALiBi's bias that all of a lane's scores in a row have in common.
INLINE float shared_bias(const Scoring *scoring, int i, int first) {
    return ALIBI ? scoring->slope[i] * (first + held_column(0) - scoring->position[i]) : 0;
}

INLINE int first_in_all_windows(const Tensors *t, const Item *item) {
    return position_of(item, ROWS) - t->settings.window + 1;
}

// Whether some row cannot see some of the keys. In most steps all can.
INLINE bool needs_masking(const Tensors *t, const Item *item, int first) {
    if (NEW_MASK && first + 16 * KEY_TILES > item->past) return true;
    const int seen_by_all = t->settings.causal ? min(item->key_end, position_of(item, 0) + 1) : item->key_end;
    return first + 16 * KEY_TILES > seen_by_all || (WINDOWED && first < first_in_all_windows(t, item));
}

INLINE void mask_new_keys(const Tensors *t, const Item *item, const Scoring *scoring, Sums *scores, int first) {
    global const int *starts = (global const int *)t->mask + item->origin;
    EACH(i, HELD_ROWS) {
        global const ushort *row = (global const ushort *)t->mask + starts[scoring->position[i] - item->past];
        EACH(tile, KEY_TILES) {
            const int word = (min(first + 16 * tile, item->key_end - 1) >> 4) - (item->past >> 4);
            const uint seen = word < 0 ? ~0u : (uint)row[word] >> held_column(0);
            UNROLL for (int j = 0; j < HELD_COLUMNS; j++)
                if (!(seen >> COLUMN_OFFSET(j) & 1)) scores[tile].at[i][j] = -INFINITY;
        }
    }
}

// A row sees the keys with position - window < key < key_end and, if causal, key <= position.
INLINE void mask_unseen(const Tensors *t, const Item *item, const Scoring *scoring, Sums *scores, int first) {
    if (NEW_MASK && !t->settings.causal) mask_new_keys(t, item, scoring, scores, first);
    const int key = first + held_column(0);
    EACH(i, HELD_ROWS) {
        const int position = scoring->position[i];
        const int begin = position - t->settings.window + 1 - key;
        const int end = (t->settings.causal ? min(item->key_end, position + 1) : item->key_end) - key;
        EACH_SCORE(tile, j) {
            int offset = 16 * tile + COLUMN_OFFSET(j);
            if ((WINDOWED && offset < begin) || offset >= end) scores[tile].at[i][j] = -INFINITY;
        }
    }
}
