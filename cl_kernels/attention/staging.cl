// Copying vectors from ordinary rows in global memory into swizzled panels in local memory.
//
// Eight neighbouring work-items share a row, and take every eighth piece of it: a slice. That reads whole
// cache lines and writes without bank conflicts, and a slice's pieces lie at constant distances.

#include "attention/item.cl"

TAKES_FLAG(ELEMENT_IS_OPERAND);  // else queries are converted on the way

#define VECTOR_SLICES 8

// A slice of a vector of `size` elements, padded with zeros. ALIGNED vectors consist of whole pieces.
INLINE void stage_vector(local OperandPiece *panel, int slice, global const ELEMENT *vector, int size, bool present) {
    const int width = ROUND_UP(size, 64) / 8, first = slice & 7;
    local OperandPiece *to = panel + swizzled_index(width, slice >> 3, first);
    global const OperandPiece *from = (global const OperandPiece *)vector + first;
    UNROLLED for (int skip = 0; skip < width; skip += 8) {
        if (ALIGNED && ELEMENT_IS_OPERAND)
            copy_operand_piece(to + 8 * skip, from + skip,
                               present && (skip + 8 <= size / 8 || first + skip < size / 8));
        else
            to[8 * skip] = NARROW8(OPERAND, LOAD8_RAGGED(ELEMENT, vector, 8 * (first + skip), present ? size : 0));
    }
}

// The slice counts from `first_row`, a multiple of 8.
INLINE void stage_queries(const Tensors *t, const Item *item, local OperandPiece *panel, int first_row, int slice) {
    int row = first_row + (slice >> 3);
    global const ELEMENT *vector = t->query + row_start(t->settings.query, item, row);
    stage_vector(panel + first_row * Q_WIDTH, slice, vector, K_HEAD_SIZE, row < item->rows);
}
