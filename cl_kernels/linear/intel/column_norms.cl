// linear/column_norms.cl for strips (layout.cl). A work-item does one column.

#include "linear/intel/layer.cl"

kernel void column_norms(LAYER_PARAMETERS) {
    const Layer layer = LAYER;
    const int column = get_global_id(0);
    float squares = 0;
    for (int tile = 0; 16 * tile < size.inputs; tile++) {
        global const uint *words = (global const uint *)weights + word_index(size.width, column, tile);
        Scale scale = {0, 0};
        if (QUANTISED) scale = first_scale(&layer, column)[scale_offset(16 * tile)];
        UNROLL for (int slot = 0; slot < 16; slot++) {
            const int depth = 16 * tile + slot_depth(slot);
            float weight = WIDEN(WORD, (WORD)UNPACK(words[slot_word(slot) * LANES] >> slot_shift(slot), 0));
            if (QUANTISED) weight = (weight - WIDEN(OPERAND, scale.zero)) * WIDEN(OPERAND, scale.step);
            const float term = depth < size.inputs ? weight * norm[depth] : 0;
            squares += term * term;
        }
    }
    out[column] = sqrt(squares);
}
