// paged_attention: attention of new tokens over their sequences' cached keys and values.
//
//   query  [tokens, heads * K_HEAD_SIZE]     keys, values  the cache (cache_layout.cl), already holding the new tokens
//   out    [tokens, heads * V_HEAD_SIZE]     lse           [tokens, heads]
//
// This file finds the keys through the block list. schedule.cl or hopper/kernel.cl does the rest.

#include "attention/staging.cl"
#include "attention/cache_layout.cl"

TAKES(DENSE, !DENSE);

#define KERNEL_NAME paged_attention

// A key is copied in SLICES slices. Neighbouring work-items take eight keys, and so whole blocks of a panel.
#define SLICES (WORK_GROUP == 1 ? 1 : 4)
INLINE int slice_row(int slice) { return slice / (8 * SLICES) * 8 + (slice & 7); }

// A key's place is its block. PLACE_KEYS keys in a row are sure to have the same.
#define PLACE_KEYS MIN(BLOCK_SIZE, 16)

INLINE global const int *block_entry(const Tensors *t, const Item *item, int key) {
    return t->blocks + t->settings.blocks_at + item->first_block + (uint)key / BLOCK_SIZE;
}

// Keys past the end may lie in no block at all.
INLINE void stage_place(const Tensors *t, const Item *item, int key, local int *place) {
    copy_index(place, block_entry(t, item, key), key < item->key_end);
}

INLINE uint slot_of(uint block, uint key) { return block * BLOCK_SIZE + key % BLOCK_SIZE; }

INLINE void stage_slot(global const uchar *cache, int width, uint slot, int head, bool present,
                       local Piece *panel, local Scale *scales, int slice) {
    const int first = (slice >> 3) & (SLICES - 1);
    local Piece *to = panel + piece_index(width, slice_row(slice), first);
    global const Piece *from = (global const Piece *)(cache + slot_piece(width, slot, head, first));
    UNROLLED for (int skip = 0; skip < width; skip += SLICES)
        if (skip + SLICES <= width || first + skip < width) copy_piece(to + 8 * skip, from + 8 * skip, present);
    if (QUANTISED && first == 0)
        copy_scale(scales + slice_row(slice), (global const Scale *)(cache + slot_scale(width, slot, head)), present);
}

// Absent keys become zeros: an unused slot may hold NaN, which a weight of zero would not cancel.
INLINE void stage_key(const Tensors *t, const Item *item, int key, uint block, bool present,
                      local Piece *panel, local Scale *scales, int slice) {
    stage_slot(t->keys, K_WIDTH, slot_of(block, key), item->kv_head, present, panel, scales, slice);
}

INLINE void stage_value(const Tensors *t, const Item *item, int key, uint block, bool present,
                        local Piece *panel, local Scale *scales, int slice) {
    stage_slot(t->values, V_WIDTH, slot_of(block, key), item->kv_head, present, panel, scales, slice);
}
