// The layout of the KV cache. Keys and values have a buffer each (or share one, if V_IN_K).
//
// A slot is block * BLOCK_SIZE + offset. Whatever the block size, 16 slots of one head form a strip: a
// panel of 16 rows (see tile/pieces.cl), then their 16 scales if the cache is quantised.
//
//     [slot / 16][kv head][strip]

#include "tile/pieces.cl"

#define STRIP_BYTES(width) (16 * ((width) * sizeof(Piece) + QUANTISED * sizeof(Scale)))

// These three give offsets in bytes.
INLINE ulong strip_start(int width, uint slot, int head) {
    return ((ulong)(slot >> 4) * KV_HEADS + head) * STRIP_BYTES(width);
}

INLINE ulong slot_piece(int width, uint slot, int head, int piece) {
    return strip_start(width, slot, head) + piece_index(width, slot & 15, piece) * sizeof(Piece);
}

INLINE ulong slot_scale(int width, uint slot, int head) {
    return strip_start(width, slot, head) + 16 * width * sizeof(Piece) + (slot & 15) * sizeof(Scale);
}
