// sdpa_opt: scaled dot-product attention on dense tensors, for one query token or many.
//
//   query  [batch, heads, queries, K_HEAD_SIZE]   keys    [batch, kv heads, keys, K_HEAD_SIZE]
//   out    [batch, heads, queries, V_HEAD_SIZE]   values  [batch, kv heads, keys, V_HEAD_SIZE]
//   mask   [batch, heads, queries, keys]          lse     [batch, heads, queries]
//
// Each has strides of its own. This file finds the keys. schedule.cl or hopper/kernel.cl does the rest.

#include "attention/staging.cl"

TAKES(DENSE, DENSE);

#define KERNEL_NAME sdpa_opt
#define SLICES VECTOR_SLICES

INLINE int slice_row(int slice) { return slice >> 3; }

// Dense keys need no look-up.
#define PLACE_KEYS 16
INLINE void stage_place(const Tensors *t, const Item *item, int key, local int *place) {}

INLINE global const ELEMENT *vector_at(global const uchar *tensor, Layout layout, const Item *item, int key) {
    // The host makes sure that the stride fits 32 bits, which makes this one instruction.
    return (global const ELEMENT *)tensor + vector_start(layout, item->origin, item->kv_head, 0) +
           (long)key * (int)layout.token;
}

INLINE void stage_key(const Tensors *t, const Item *item, int key, uint place, bool present,
                      local Piece *panel, local Scale *scales, int slice) {
    stage_vector(panel, slice, vector_at(t->keys, t->settings.key, item, key), K_HEAD_SIZE, present);
}

INLINE void stage_value(const Tensors *t, const Item *item, int key, uint place, bool present,
                        local Piece *panel, local Scale *scales, int slice) {
    stage_vector(panel, slice, vector_at(t->values, t->settings.value, item, key), V_HEAD_SIZE, present);
}
