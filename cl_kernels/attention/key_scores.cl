// key_scores: each key's share of the attention, by which an engine chooses what to evict.
//
//   scores[key] = sum over the rows of exp(score of the row and the key - lse[row])
//
// The rows are all heads of a sequence's last few tokens. This runs after paged_attention, whose log-sum-exps
// it takes, and reads the keys again. A work-group takes 16 keys at a time, one for each lane. Its subgroups
// divide the KV heads and the tiles of rows, and their sums meet in local memory.

#include "tile/machine_standard.cl"
#include "tile/columns.cl"
#include "attention/paged_attention.cl"
#include "attention/scoring.cl"
#include "attention/state.cl"

TAKES(LANES, LANES == 16);
TAKES(KEY_TILES, KEY_TILES == 1);

#define SUBGROUPS (WORK_GROUP / LANES)

// `plan` is a Header, then one of these for each sequence.
typedef struct {
    Item item;  // the rows, and the keys that any of them sees
    int first_tile, first_score;
    int causal, unused;
} ScoredSequence;

typedef struct {
    int sequences, tiles, unused[2];
} Header;

INLINE ScoredSequence sequence_with(global const Header *header, int tile) {
    global const ScoredSequence *sequences = (global const ScoredSequence *)(header + 1);
    int first = 0;
    for (int count = header->sequences; count > 1; count -= count / 2)
        if (sequences[first + count / 2].first_tile <= tile) first += count / 2;
    return sequences[first];
}

// A tile of rows by the lane's key.
INLINE Sums multiply_key(const Tensors *t, const Item *item, int row, uint slot) {
    TokenPiece own = {.head = item->kv_head, .size = K_HEAD_SIZE, .width = K_WIDTH};
    Scale scale = {0, 0};
    if (QUANTISED) scale = *(global const Scale *)(t->keys + slot_scale(K_WIDTH, slot, own.head));
    float8 sums[TILE_ROWS] = {0};
    for (own.piece = 0; own.piece < K_WIDTH; own.piece++) {
        const Piece piece = READ_PIECE(own, t->keys + PIECE_START(own, slot));
        EACH(part, PACK) {
            const int column = FIRST_COLUMN(own, part);
            if (column >= K_HEAD_SIZE) continue;
            const float8 key = decode8(piece, part, scale);
            EACH(i, TILE_ROWS) {
                global const ELEMENT *query = t->query + row_start(t->settings.query, item, row + i);
                sums[i] += key * (ALIGNED ? LOAD8(ELEMENT, query, column)
                                          : LOAD8_RAGGED(ELEMENT, query, column, K_HEAD_SIZE));
            }
        }
    }
    Sums products;
    EACH(i, TILE_ROWS) products.at[i][0] = dot(sums[i].lo + sums[i].hi, (float4)1);
    return products;
}

// Of the lane's key in the tile from key `first` on, over this subgroup's rows.
INLINE float sum_weights(const Tensors *t, Item item, int first) {
    const int key = first + lane();
    if (!item.rows || !has_key(&item, key)) return 0;
    const uint slot = slot_of(*block_entry(t, &item, key), key);
    float total = 0;
    for (int task = subgroup(); task < KV_HEADS * CEIL_DIV(item.rows, TILE_ROWS); task += SUBGROUPS) {
        item.kv_head = task % KV_HEADS;
        const int row = task / KV_HEADS * TILE_ROWS;
        const Scoring scoring = start_scoring(t, &item, row);
        Sums scores = multiply_key(t, &item, row, slot);
        make_scores(t, &item, &scoring, &scores, first);
        mask_unseen(t, &item, &scoring, &scores, first);
        EACH(i, TILE_ROWS) {
            const float lse = reference_of(t->lse[row_start(t->settings.lse, &item, row + i)]);
            const float exponent = (scores.at[i][0] + shared_bias(&scoring, i, first)) * t->settings.unit;
            if (row + i < item.rows) total += exp2(exponent - lse * M_LOG2E_F);
        }
    }
    return total;
}

kernel void key_scores(TENSOR_PARAMETERS, global float *scores) {
    local float sums[SUBGROUPS][LANES];
    Tensors t = TENSORS;
    global const Header *header = (global const Header *)plan;
    for (int tile = get_group_id(0); tile < header->tiles; tile += get_num_groups(0)) {
        const ScoredSequence sequence = sequence_with(header, tile);
        const int first = 16 * (tile - sequence.first_tile);
        t.settings.causal = sequence.causal;
        sums[subgroup()][lane()] = sum_weights(&t, sequence.item, first);
        barrier(CLK_LOCAL_MEM_FENCE);
        if (subgroup() == 0 && first + lane() < sequence.item.key_end) {
            float total = 0;
            for (int each = 0; each < SUBGROUPS; each++) total += sums[each][lane()];
            scores[sequence.first_score + first + lane()] = total;
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }
}
