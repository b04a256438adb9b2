// linear/pack.cl for strips (layout.cl). A work-item does 16 inputs of one row.

#include "linear/intel/layout.cl"
#include "linear/codes.cl"

kernel void pack_weights(global const SOURCE *source, global const float *multipliers, global uint *weights,
                         int rows, int inputs, int width, int first, int half_outputs, int sign_bit) {
    const int row = get_global_id(0) / depth_tiles(width), tile = get_global_id(0) % depth_tiles(width);
    if (row >= rows) return;
    const int output = first + row, within = half_outputs ? output % half_outputs : 0;
    const int column = half_outputs ? within / 8 * 16 + output / half_outputs * 8 + within % 8 : output;
    for (int word = 0; word < TILE_WORDS; word++) {
        uint packed = 0;
        for (int slot = 2 * PACK * word; slot_word(slot) == word; slot++) {
            const int depth = 16 * tile + slot_depth(slot);
            const size_t at = (size_t)row * inputs + depth;
            if (depth >= inputs) continue;
            const uint bits = QUANTISED ? code_at((global const uchar *)source, at) ^ sign_bit
                                        : NARROW(WORD, LOAD(SOURCE, source, at) * multipliers[output]);
            packed |= bits << slot_shift(slot);
        }
        weights[word_index(width, column, tile) + word * LANES] = packed;
    }
}
