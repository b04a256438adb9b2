// Copying vectors from global memory into panels in local memory.
//
// A panel is shared out in slices. Neighbouring work-items take eight rows, then SLICES pieces of each:
// that reads whole cache lines and writes without bank conflicts. Each finds its row's address once.

#include "attention/item.cl"

#define SLICES (WORK_GROUP == 1 ? 1 : 4)

INLINE int slice_row(int slice) { return slice / (8 * SLICES) * 8 + (slice & 7); }
INLINE int slice_first_piece(int slice) { return (slice >> 3) & (SLICES - 1); }

// Counting from zero lets the compiler unroll this loop and drop most of the tests.
#define EACH_PIECE(piece, slice, width)                                                         \
    EACH(turn, CEIL_DIV(width, SLICES))                                                         \
    for (int piece = turn * SLICES + slice_first_piece(slice), once = 1; once && piece < (width); once = 0)

INLINE OperandPiece gather_piece(global const ELEMENT *vector, int first, int size, bool present) {
    float values[8];
    UNROLL for (int i = 0; i < 8; i++) values[i] = present && first + i < size ? LOAD(ELEMENT, vector, first + i) : 0;
    return NARROW8(OPERAND, vload8(0, values));
}

// One piece of a vector of `size` elements, padded with zeros. ALIGNED vectors consist of whole pieces.
INLINE void stage_piece(local OperandPiece *to, global const ELEMENT *vector, int piece, int size, bool present) {
    if (ALIGNED && ELEMENT_IS_OPERAND)
        copy_operand_piece(to, (global const OperandPiece *)vector + (piece < size / 8 ? piece : 0), present && piece < size / 8);
    else
        *to = gather_piece(vector, 8 * piece, size, present);
}

INLINE void stage_queries(const Tensors *t, const Item *item, local OperandPiece *panel, int slice) {
    int row = slice_row(slice);
    global const ELEMENT *vector = t->query + row_start(t->settings.query, item, row);
    EACH_PIECE(piece, slice, Q_WIDTH)
        stage_piece(panel + piece_index(Q_WIDTH, row, piece), vector, piece, K_HEAD_SIZE, row < item->rows);
}
