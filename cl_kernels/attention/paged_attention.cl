// paged_attention: attention of new tokens over their sequences' cached keys and values.
//
//   query  [tokens, heads * K_HEAD_SIZE]     keys, values  the cache (strips.cl), already holding the new tokens
//   out    [tokens, heads * V_HEAD_SIZE]     lse           [tokens, heads]
//
// This file finds the keys through the block list. schedule.cl or schedule_hopper.cl does the rest.

#include "attention/staging.cl"
#include "attention/strips.cl"

#define KERNEL_NAME paged_attention
#define STRIPS_ARE_WHOLE (BLOCK_SIZE >= 16)

// The key's slot. Keys that the item does not have may lie in no block at all.
INLINE uint locate(const Tensors *t, const Item *item, int key) {
    if (!has_key(item, key)) return 0;
    uint block = t->blocks[t->settings.blocks_at + item->first_block + (uint)key / BLOCK_SIZE];
    return block * BLOCK_SIZE + (uint)key % BLOCK_SIZE;
}

INLINE void stage_slot(global const uchar *cache, int width, uint slot, int head, bool present,
                       local Piece *panel, local Scale *scales, int slice) {
    int row = slice_row(slice);
    global const Piece *first = (global const Piece *)(cache + slot_piece(width, slot, head, 0));
    EACH_PIECE(piece, slice, width) copy_piece(panel + piece_index(width, row, piece), first + 8 * piece, present);
    if (QUANTISED && slice_first_piece(slice) == 0)
        copy_scale(scales + row, (global const Scale *)(cache + slot_scale(width, slot, head)), present);
}

// Absent keys become zeros: an unused slot may hold NaN, which a weight of zero would not cancel.
INLINE void stage_key(const Tensors *t, const Item *item, uint slot, bool present,
                      local Piece *panel, local Scale *scales, int slice) {
    stage_slot(t->keys, K_WIDTH, slot, item->kv_head, present, panel, scales, slice);
}

INLINE void stage_value(const Tensors *t, const Item *item, uint slot, bool present,
                        local Piece *panel, local Scale *scales, int slice) {
    stage_slot(t->values, V_WIDTH, slot, item->kv_head, present, panel, scales, slice);
}
