// sdpa_opt: scaled dot-product attention on dense tensors, for one query token or many.
//
//   query  [batch, heads, queries, K_HEAD_SIZE]   keys    [batch, kv heads, keys, K_HEAD_SIZE]
//   out    [batch, heads, queries, V_HEAD_SIZE]   values  [batch, kv heads, keys, V_HEAD_SIZE]
//   mask   [batch, heads, queries, keys]          lse     [batch, heads, queries]
//
// Each has strides of its own. This file finds the keys. schedule.cl or schedule_hopper.cl does the rest.

#include "attention/staging.cl"

#define KERNEL_NAME sdpa_opt

INLINE uint locate(const Tensors *t, const Item *item, int key) { return has_key(item, key) ? key : 0; }

INLINE void stage_key(const Tensors *t, const Item *item, int key, uint place,
                      local Piece *panel, local Scale *scales, int slice) {
    global const ELEMENT *vector = (global const ELEMENT *)t->keys + vector_start(t->settings.key, item->origin, item->kv_head, place);
    stage_vector(panel, K_WIDTH, slice, vector, K_HEAD_SIZE, has_key(item, key));
}

INLINE void stage_value(const Tensors *t, const Item *item, int key, uint place,
                        local Piece *panel, local Scale *scales, int slice) {
    global const ELEMENT *vector = (global const ELEMENT *)t->values + vector_start(t->settings.value, item->origin, item->kv_head, place);
    stage_vector(panel, V_WIDTH, slice, vector, V_HEAD_SIZE, has_key(item, key));
}
