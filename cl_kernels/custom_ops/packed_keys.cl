// Finds keys and values in pack_halves.cl's tensor, in place of attention/sdpa_opt.cl. Its layout is the keys'.

#include "attention/staging.cl"

TAKES(DENSE, DENSE);

#define SLICES VECTOR_SLICES
#define PLACE_KEYS 16

INLINE int slice_row(int slice) { return slice >> 3; }
INLINE void stage_place(const Tensors *t, const Item *item, int key, local int *place) {}

// A slice of the vector of `size` halves that starts `skipped` pieces into a key's row.
INLINE void stage_halves(const Tensors *t, const Item *item, int key, int skipped, int size, bool present,
                         local Piece *panel, int slice) {
    const int width = ROUND_UP(size, 64) / 8, first = slice & 7;
    global const int *row = (global const int *)t->keys + vector_start(t->settings.key, item->origin, item->kv_head, key);
    global const Piece *from = (global const Piece *)row + skipped + first;
    local Piece *to = panel + swizzled_index(width, slice_row(slice), first);
    UNROLLED for (int skip = 0; skip < width; skip += 8)
        copy_piece(to + 8 * skip, from + skip, present && 8 * (first + skip) < size);
}

INLINE void stage_key(const Tensors *t, const Item *item, int key, uint place, bool present,
                      local Piece *panel, local Scale *scales, int slice) {
    stage_halves(t, item, key, 0, K_HEAD_SIZE, present, panel, slice);
}

INLINE void stage_value(const Tensors *t, const Item *item, int key, uint place, bool present,
                        local Piece *panel, local Scale *scales, int slice) {
    stage_halves(t, item, key, CEIL_DIV(K_HEAD_SIZE, 8), V_HEAD_SIZE, present, panel, slice);
}
