// linear/column_norms.cl for strips (layout.cl). A work-item does one column.

#include "linear/intel/layer.cl"

kernel void column_norms(LAYER_PARAMETERS) {
    local TableSpace space;
    const Layer layer = LAYER;
    const CodeTable table = layer_table(&layer, &space, WORK_GROUP);
    if (HAS_TABLE) barrier(CLK_LOCAL_MEM_FENCE);
    const int column = get_global_id(0);
    float squares = 0;
    for (int tile = 0; 16 * tile < size.inputs; tile++) {
        global const uint *words = (global const uint *)weights + word_index(size.width, column, tile);
        const Scale scale = read_scale(first_scale(&layer, column) + scale_offset(16 * tile), 16 * tile);
        UNROLL for (int slot = 0; slot < 16; slot++) {
            const int depth = 16 * tile + slot_depth(slot);
            const uint pair = unpack_slots(table, words[slot_word(slot) * LANES], slot / 2 % PACK);
            const float weight = RESCALE(WIDEN(WORD, pair >> slot % 2 * 16), scale);
            const float term = depth < size.inputs ? weight * norm[depth] : 0;
            squares += term * term;
        }
    }
    out[column] = sqrt(squares);
}
