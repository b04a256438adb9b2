// attention/paged_attention.cl as a custom layer, after write_cache.cl. A work-group writes one part (parts.cl).
//
//   query  [tokens, heads, 1, K_HEAD_SIZE]     keys, values  the caches (attention/cache_layout.cl)

#define ALIGNED IN_WHOLE_PIECES(INPUT0)

#include "custom_ops/paged_parts.cl"
#include "attention/paged_attention.cl"
#include "attention/schedule.cl"

TILE_KERNEL void pagedcl_paged_attention(global const float *query, global const uchar *keys,
                                         global const uchar *values, global const Table *table,
                                         global const int *blocks, global const int *kept,
                                         global const float *per_head, global float *parts) {
    local Workspace space;
    Tensors t = shared_tensors(per_head, parts);
    t.query = query;
    t.keys = keys;
    t.values = values;
    t.blocks = blocks;
    t.settings.query = (Layout)LAYOUT(INPUT0, 0);

    if (!is_valid(table, EXTENT(INPUT0, 0)) || !table->count) return;
    int index = 0;
    while (index + 1 < table->count && span_of(table, index + 1).first_tile <= own_tile()) index++;
    Item item = own_item(span_of(table, index));
    if (item.rows > 0) attend(&t, &item, &space);
}
