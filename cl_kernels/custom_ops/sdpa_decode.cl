// SDPA of a few queries. A work-group writes one part (tasks.cl). With many queries, it does nothing.
//
//   parts  [tiles * KV_HEADS, parts of each, WORK_GROUP, any]

#include "custom_ops/sdpa.cl"

TILE_KERNEL void pagedcl_sdpa_decode(global const ELEMENT *query, global const uchar *key, global const uchar *value,
                                     global const uchar *mask, global const float *per_head, global float *parts) {
    local TaskSpace space;
    const Tensors t = dense_tensors(query, key, value, mask, per_head, parts);
    const int each = EXTENT(OUTPUT0, 1);
    if (is_short(sequence_at(0)))
        run_task(&t, part_of(nth_decode_tile(own_task() / each, each), own_task() % each), &space);
}
