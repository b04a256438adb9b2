// What SDPA's two ops share. Each index of the batch is a sequence (tasks.cl), and all are alike.
//
//   query  [batch, heads, queries, K_HEAD_SIZE]   key    [batch, KV_HEADS, keys, K_HEAD_SIZE]
//   mask   [batch, heads, queries, keys]          value  [batch, KV_HEADS, keys, V_HEAD_SIZE]

#include "custom_ops/items.cl"

INLINE Sequence sequence_at(int origin) {
    const Sequence sequence = {.origin = origin, .tokens = EXTENT(INPUT0, 2), .keys = EXTENT(INPUT1, 2)};
    return sequence;
}

INLINE int tiles_each(void) { return tile_count(sequence_at(0)); }

// Tiles count through the whole batch.
INLINE Task nth_decode_tile(int tile, int parts) {
    return decode_tile(sequence_at(tile / tiles_each()), tile % tiles_each(), tile * parts, parts);
}

INLINE Tensors dense_tensors(global const ELEMENT *query, global const uchar *key, global const uchar *value,
                             global const uchar *mask, global const float *per_head, global const float *parts) {
    Tensors t = shared_tensors(query, key, value, per_head, parts);
    t.mask = mask;
    t.settings.key = (Layout)LAYOUT(INPUT1, 2);
    t.settings.value = (Layout)LAYOUT(INPUT2, 2);
    t.settings.mask = (Layout)LAYOUT(INPUT3, 2);
    t.settings.mask_key = PITCH(INPUT3, 3);
    return t;
}
