// How supply_hopper.cl copies whole strips of dense keys and values: through two maps of each worker's own.

#include "attention/sdpa_opt.cl"
#include "tile/copy_engine.cl"

INLINE global RowMap *own_map(const Tensors *t, bool is_value) {
    return (global RowMap *)(t->plan + t->settings.scratch_at) + 2 * get_group_id(0) + is_value;
}

// A barrier stands between these two.
INLINE void prepare_bulk(const Tensors *t, local RowMap *drafts) {
    const int rows = KEYS * LANES / WARPGROUP;  // a subgroup's share of a step
    if (subgroup() == 0)
        make_map(own_map(t, false), drafts, t->keys, t->settings.key.token * sizeof(ELEMENT), K_WIDTH, rows);
    if (subgroup() == 1)
        make_map(own_map(t, true), drafts + 1, t->values, t->settings.value.token * sizeof(ELEMENT), V_WIDTH, rows);
}

INLINE void begin_bulk(const Tensors *t) {
    acquire_map(own_map(t, false));
    acquire_map(own_map(t, true));
}

INLINE void copy_in_bulk(const Tensors *t, const Item *item, int key, int strips, const uint *places, bool is_value,
                         local Piece *panel, local Signal *signal) {
    long start = key_start(is_value ? t->settings.value : t->settings.key, item, key);
    copy_rows(panel, own_map(t, is_value), start >> 3, signal);
}
