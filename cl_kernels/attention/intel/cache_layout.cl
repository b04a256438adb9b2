// A cache tile (attention/cache_layout.cl) as Intel's GPUs multiply it: squares of 16 x 16 words (tile/squares.cl).
//
// A square holds 16 * PACK columns of the 16 slots: code `part` of its word c is column 16 * part + c.

#include "attention/intel/orientation.cl"
#include "tile/pieces.cl"

// A piece is half of a slot's words in a square. These replace attention/cache_layout.cl's.
#define FIRST_COLUMN(own, part) (own.piece / 2 * 16 * PACK + 16 * (part) + own.piece % 2 * 8)
#define PIECE_START(own, slot) \
    cache_tile_start(own.width, slot, own.head) + piece_offset(IS_TRANSPOSED(own.is_value), (slot) & 15, own.piece)
#define READ_PIECE(own, at) gather_piece((global const ushort *)(at), IS_TRANSPOSED(own.is_value))
#define WRITE_PIECE(Type, own, at, bits) scatter_piece((global ushort *)(at), IS_TRANSPOSED(own.is_value), bits)

INLINE int piece_offset(bool transposed, int slot, int piece) {
    return transposed ? piece * 256 + slot * 2 : piece / 2 * 512 + slot * 32 + piece % 2 * 16;
}

INLINE Piece gather_piece(global const ushort *at, bool transposed) {
    if (!transposed) return *(global const Piece *)at;
    return as_uint4((ushort8)(at[0], at[16], at[32], at[48], at[64], at[80], at[96], at[112]));
}

INLINE void scatter_piece(global ushort *at, bool transposed, Piece piece) {
    if (transposed)
        UNROLL for (int i = 0; i < 8; i++) at[16 * i] = piece[i / 2] >> i % 2 * 16;
    else
        *(global Piece *)at = piece;
}
