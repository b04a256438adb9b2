// attention/sdpa_opt.cl as a custom layer. A work-group writes one part (parts.cl).
//
//   query  [batch, heads, queries, K_HEAD_SIZE]   key    [batch, KV_HEADS, keys, K_HEAD_SIZE]
//   mask   [batch, heads, queries, keys]          value  [batch, KV_HEADS, keys, V_HEAD_SIZE]

#define ALIGNED (IN_WHOLE_PIECES(INPUT0) && IN_WHOLE_PIECES(INPUT1) && IN_WHOLE_PIECES(INPUT2))

#include "custom_ops/parts.cl"
#include "attention/sdpa_opt.cl"
#include "attention/schedule.cl"

REQUIRE_F32(INPUT0);

TILE_KERNEL void pagedcl_sdpa_opt(global const float *query, global const uchar *key, global const uchar *value,
                                  global const uchar *mask, global const float *per_head, global float *parts) {
    local Workspace space;
    Tensors t = shared_tensors(per_head, parts);
    t.query = query;
    t.keys = key;
    t.values = value;
    t.mask = mask;
    t.settings.query = (Layout)LAYOUT(INPUT0, 2);
    t.settings.key = (Layout)LAYOUT(INPUT1, 2);
    t.settings.value = (Layout)LAYOUT(INPUT2, 2);
    t.settings.mask = (Layout)LAYOUT(INPUT3, 2);
    t.settings.mask_key = PITCH(INPUT3, 3);

    const int queries = EXTENT(INPUT0, 2), tiles = CEIL_DIV(queries * GROUP, ROWS), origin = own_tile() / tiles;
    Span span = {.origin = origin, .queries = queries, .keys = EXTENT(INPUT1, 2), .first_tile = origin * tiles};
    Item item = own_item(span);
    attend(&t, &item, &space);
}
