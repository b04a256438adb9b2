// A layer (linear/layer.cl) whose weights lie in strips (layout.cl).

#include "tile/global_blocks.cl"
#include "linear/layer.cl"
#include "linear/intel/layout.cl"

// VECTOR(float, 4) is float4, and VECTOR(float, 1) is float.
#define VECTOR(type, size) PASTE(type, PASTE(VECTOR_SIZE_, size))
#define VECTOR_SIZE_1
#define VECTOR_SIZE_2 2
#define VECTOR_SIZE_4 4
#define VECTOR_SIZE_8 8
#define ROW_OF(sums, row) ((float *)&(sums))[row]

// Pair `part` of a word's slots, as two WORDs.
INLINE uint unpack_slots(CodeTable table, uint word, int part) {
    return HAS_TABLE ? look_up_pair(table, word, part) : UNPACK(word, part);
}

// How far the scale at this depth lies from its column's first.
INLINE uint scale_offset(uint depth) { return scale_index(depth) * STRIP; }

INLINE global const Scale *first_scale(const Layer *layer, uint column) {
    const uint strip_scales = scale_offset(16 * depth_tiles(layer->size.width) - 1) + STRIP;
    return layer->scales + TABLE_PAIRS + (size_t)(column / STRIP) * strip_scales + column % STRIP;
}
