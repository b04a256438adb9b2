// Paged attention of the long sequences, a tile for each work-group (tasks.cl). The rows of the short ones are
// merged from paged_decode.cl's parts.
//
//   query  [tokens, heads, 1, K_HEAD_SIZE]     keys, values  the caches (attention/cache_layout.cl)
//   out    [tokens, heads, 1, V_HEAD_SIZE]
//
// Rows of padding are zero. After a wrong block table, or if the caches lost their past, every row is NaN.

#include "custom_ops/table.cl"

INLINE void fill_rows(const Tensors *t, int first, int end, float value) {
    for (int token = first + own_task(); token < end; token += launched_tasks()) {
        _Pragma("nounroll") SHARED(i, GROUP * V_HEAD_SIZE) {
            const int head = get_group_id(0) % KV_HEADS * GROUP + i / V_HEAD_SIZE;
            STORE(ELEMENT, t->out, vector_start(t->settings.out, token, head, 0) + i % V_HEAD_SIZE, value);
        }
    }
}

TILE_KERNEL void pagedcl_paged_prefill(global const ELEMENT *query, global const uchar *keys, global const uchar *values,
                                       global const Table *table, global const int *blocks, global const int *kept,
                                       global const float *per_head, global const float *parts, global ELEMENT *out) {
    local TaskSpace space;
    Tensors t = shared_tensors(query, keys, values, per_head, parts);
    t.blocks = blocks;
    t.out = out;

    const int rows = EXTENT(INPUT0, 0), tokens = table->tokens, decode_count = table->decode_count;
    const bool is_right = is_valid(table, rows) & (kept[0] | !table->has_past);
    fill_rows(&t, is_right ? tokens : 0, rows, is_right ? 0 : NAN);
    if (!is_right) return;
    for (int i = own_task(); i < decode_count; i += launched_tasks()) reduce_tile(&t, table->decode_tiles[i]);
    // `rows` is a constant, so a decode step's program has no attention in it.
    if (rows > SHORT_TOKENS && own_task() < table->prefill_count) run_task(&t, table->prefill_tiles[own_task()], &space);
}
