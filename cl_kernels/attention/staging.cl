// Copying vectors from global memory into panels in local memory.
//
// A panel is shared out in slices. Neighbouring work-items take eight rows, then SLICES pieces of each:
// that reads whole cache lines and writes without bank conflicts. Each finds its row's address once.

#include "attention/item.cl"

#define SLICES (WORK_GROUP == 1 ? 1 : 4)

INLINE int slice_row(int slice) { return slice / (8 * SLICES) * 8 + (slice & 7); }
INLINE int slice_first_piece(int slice) { return (slice >> 3) & (SLICES - 1); }

// Where a slice starts in its panel. Its pieces follow at constant distances, which cost no registers.
INLINE int slice_start(int width, int slice) { return piece_index(width, slice_row(slice), slice_first_piece(slice)); }

#define EACH_IN_SLICE(skip, slice, width)                         \
    UNROLLED for (int skip = 0; skip < (width); skip += SLICES)   \
        if (skip + SLICES <= (width) || slice_first_piece(slice) + skip < (width))

INLINE OperandPiece gather_piece(global const ELEMENT *vector, int first, int size, bool present) {
    float values[8];
    UNROLL for (int i = 0; i < 8; i++) values[i] = present && first + i < size ? LOAD(ELEMENT, vector, first + i) : 0;
    return NARROW8(OPERAND, vload8(0, values));
}

// A slice of a vector of `size` elements, padded with zeros. ALIGNED vectors consist of whole pieces.
INLINE void stage_vector(local OperandPiece *panel, int width, int slice, global const ELEMENT *vector, int size,
                         bool present) {
    const int first = slice_first_piece(slice);
    local OperandPiece *to = panel + slice_start(width, slice);
    global const OperandPiece *from = (global const OperandPiece *)vector + first;
    EACH_IN_SLICE(skip, slice, width) {
        if (ALIGNED && ELEMENT_IS_OPERAND)
            copy_operand_piece(to + 8 * skip, from + skip, present && (size % 16 == 0 || first + skip < size / 8));
        else
            to[8 * skip] = gather_piece(vector, 8 * (first + skip), size, present);
    }
}

// The slice counts from `first_row`, a multiple of 8.
INLINE void stage_queries(const Tensors *t, const Item *item, local OperandPiece *panel, int first_row, int slice) {
    int row = first_row + slice_row(slice);
    global const ELEMENT *vector = t->query + row_start(t->settings.query, item, row);
    stage_vector(panel + first_row * Q_WIDTH, Q_WIDTH, slice, vector, K_HEAD_SIZE, row < item->rows);
}
