// Appends a step's keys and values to the caches. A work-item stores one piece (attention/store.cl).
//
//   key, value  [tokens, 1, 1, KV_HEADS * size]     keys, values  the caches (attention/cache_layout.cl)
//
// The first axis of the launch has a token's pieces, and the second the tokens. A work-group has a few of each,
// since pieces are neighbours in the ports, and tokens in the cache.
//
// The caches are inputs, and writing to an input is outside OpenVINO's contract. So each step stamps a spare
// block at their end, and `kept[0]` tells whether the stamps of an earlier step were still there.
// The rest of `kept` only gives the work size. Attention takes it so as to run afterwards.

#include "custom_ops/table.cl"
#include "attention/store.cl"

HOLDS_ELEMENTS(INPUT0);

#define STAMP 0x50434c31
#define STAMP_OF(cache, port) \
    ((global int *)((cache) + sizeof(ELEMENT) * SLOTS * KV_HEADS * EXTENT(port, 3)))

kernel void pagedcl_write_cache(global const ELEMENT *key, global const ELEMENT *value, global uchar *keys,
                                global uchar *values, global const Table *table, global const int *blocks,
                                global int *kept) {
    const int token = get_global_id(1), slot = table->slots[min(token, SLOTS - 1)];
    if (!is_valid(table, EXTENT(INPUT0, 0))) return;
    if (get_global_id(0) == 0 && token == 0) {
        kept[0] = *STAMP_OF(keys, INPUT2) == STAMP && *STAMP_OF(values, INPUT3) == STAMP;
        *STAMP_OF(keys, INPUT2) = *STAMP_OF(values, INPUT3) = STAMP;
    }
    TokenPiece own = own_piece();
    if (own.token > 0 || token >= table->tokens) return;
    own.token = token;
    long4 strides = (long4)(PITCH(INPUT0, 0), PITCH(INPUT1, 0), START(INPUT0), START(INPUT1));
    write_piece(keys, values, key, value, strides, own, slot);
}
