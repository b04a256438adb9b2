// The layout of the KV cache. Keys and values have a buffer each (or share one, if V_IN_K).
//
// A slot is block * BLOCK_SIZE + offset. Whatever the block size, 16 slots of one head form a cache tile:
// a panel of 16 rows (see tile/pieces.cl), then their 16 scales if the cache is quantised.
//
//     [slot / 16][kv head][cache tile]

#include "include/defines.cl"
#include "tile/pieces.cl"

TAKES(KV_HEADS, KV_HEADS >= 1);
TAKES(BLOCK_SIZE, IS_POWER_OF_2(BLOCK_SIZE));

#define CACHE_TILE_BYTES(width) (16 * ((width) * sizeof(Piece) + QUANTISED * sizeof(Scale)))

// These three give offsets in bytes.
INLINE ulong cache_tile_start(int width, uint slot, int head) {
    return ((ulong)(slot >> 4) * KV_HEADS + head) * CACHE_TILE_BYTES(width);
}

INLINE ulong slot_piece(int width, uint slot, int head, int piece) {
    return cache_tile_start(width, slot, head) + piece_index(width, slot & 15, piece) * sizeof(Piece);
}

INLINE ulong slot_scale(int width, uint slot, int head) {
    return cache_tile_start(width, slot, head) + 16 * width * sizeof(Piece) + (slot & 15) * sizeof(Scale);
}

typedef struct {
    long token;
    int head, piece, size, width;
    bool is_value;
} TokenPiece;

// A piece's first column, and its place in the cache. intel/cache_layout.cl has its own.
#ifndef PIECE_START
#define FIRST_COLUMN(own, part) own.piece * PIECE_COLUMNS + 8 * part
#define PIECE_START(own, slot) slot_piece(own.width, slot, own.head, own.piece)
#define READ_PIECE(own, at) *(global const Piece *)(at)
#define WRITE_PIECE(Type, own, at, bits) *(global Type *)(at) = bits
#endif
