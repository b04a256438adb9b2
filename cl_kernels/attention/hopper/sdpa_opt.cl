// The producer's loader for dense keys and values, which go through a tensor map each.
//
// map_tensors makes the two when the launch is bound. They take the place of a block list.

#include "attention/sdpa_opt.cl"
#include "attention/hopper/loader.cl"

TAKES(K_HEAD_SIZE, !BULK || K_HEAD_SIZE % 64 == 0);
TAKES(V_HEAD_SIZE, !BULK || V_HEAD_SIZE % 64 == 0);

typedef struct {
    RowMap maps[2];
    ulong addresses[2];
} Maps;

// One subgroup. Strides count in elements.
kernel void map_tensors(global Maps *to, global const uchar *keys, global const uchar *values, long2 strides) {
    local RowMap drafts[2];
    if (!BULK) return;
    const Extent of_keys = {OWN_KEYS, K_WIDTH}, of_values = {OWN_KEYS, V_WIDTH};
    make_map(to->maps, drafts, keys, strides.x * sizeof(ELEMENT), of_keys, of_keys);
    make_map(to->maps + 1, drafts + 1, values, strides.y * sizeof(ELEMENT), of_values, of_values);
    to->addresses[0] = (ulong)keys;
    to->addresses[1] = (ulong)values;
}

INLINE global const Maps *maps_of(const Tensors *t) { return (global const Maps *)t->blocks; }

// Whether the maps can be used: OpenCL does not promise that a buffer stays where it was.
INLINE bool begin_bulk(const Tensors *t) {
    global const Maps *made = maps_of(t);
    const bool unmoved = (made->addresses[0] == (ulong)t->keys) & (made->addresses[1] == (ulong)t->values);
    EACH(is_value, 2) acquire_map(made->maps + is_value);
    return unmoved;
}

// Where OWN_KEYS keys and their values begin, in pieces.
typedef struct {
    int key, value;
} Places;

// Where vector_at points, in pieces.
INLINE int first_piece(Layout layout, const Item *item, int key) {
    return (uint)(vector_start(layout, item->origin, item->kv_head, 0) >> 3) + key * ((uint)layout.token >> 3);
}

INLINE Places locate_keys(const Tensors *t, const Item *item, int first, bool whole) {
    Places places = {first_piece(t->settings.key, item, first), first_piece(t->settings.value, item, first)};
    return places;
}

INLINE uint place_of(const Tensors *t, const Item *item, const Places *places, int tile, int key) { return 0; }

INLINE void copy_in_bulk(const Tensors *t, const Item *item, int first, const Places *places, bool is_value,
                         local Piece *panel, local Signal *signal) {
    copy_rows(panel, maps_of(t)->maps + is_value, is_value ? places->value : places->key, 0, 0, signal);
}
