// SDPA of many queries, a tile for each work-group (tasks.cl). With a few, it merges sdpa_decode.cl's parts.
//
//   out     [batch, heads, queries, V_HEAD_SIZE]
//   halves  pack_halves.cl's, which stand in for keys and values that are not in the products' type

#include "custom_ops/sdpa.cl"

TILE_KERNEL void pagedcl_sdpa_prefill(global const ELEMENT *query, global const uchar *key, global const uchar *value,
                                      global const uchar *mask, global const float *per_head, global const float *parts,
                                      global const uchar *halves, global ELEMENT *out) {
    local TaskSpace space;
    Tensors t = dense_tensors(query, key, value, mask, per_head, parts);
    t.out = out;
    if (!ELEMENT_IS_OPERAND) {
        t.keys = halves;
        t.settings.key = (Layout)LAYOUT(INPUT6, 2);
    }

    const int batch = EXTENT(INPUT0, 0);
    if (is_short(sequence_at(0))) {
        for (int tile = own_task(); tile < batch * tiles_each(); tile += launched_tasks())
            reduce_tile(&t, nth_decode_tile(tile, EXTENT(INPUT5, 1)));
    } else {
        run_task(&t, prefill_tile(sequence_at(own_task() / tiles_each()), own_task() % tiles_each()), &space);
    }
}
