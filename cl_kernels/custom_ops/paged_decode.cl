// Paged attention of the short sequences, after write_cache.cl. A work-group writes one part (tasks.cl).
//
//   query  [tokens, heads, 1, K_HEAD_SIZE]     keys, values  the caches (attention/cache_layout.cl)

#include "custom_ops/table.cl"

TILE_KERNEL void pagedcl_paged_decode(global const ELEMENT *query, global const uchar *keys, global const uchar *values,
                                      global const Table *table, global const int *blocks, global const int *kept,
                                      global const float *per_head, global float *parts) {
    local TaskSpace space;
    Tensors t = shared_tensors(query, keys, values, per_head, parts);
    t.blocks = blocks;
    // These three are fetched together, which saves two waits for memory.
    const Task task = table->parts[own_task()];
    const bool has_task = own_task() < table->part_count, is_right = is_valid(table, EXTENT(INPUT0, 0));
    if (has_task & is_right) run_task(&t, task, &space);
}
