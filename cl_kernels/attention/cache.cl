// Writing, reading and moving the vectors in the KV cache (cache_layout.cl).
//
// In each kernel a work-item does one piece of one head of one token, and a slot of -1 is skipped.
// A token has KEY_PIECES pieces of key, then those of its value.

#include "attention/store.cl"

// key, value: [tokens, kv heads * size], with rows `strides.x` and `.y` apart and starting at `.z` and `.w`.
kernel void write_cache(global uchar *keys, global uchar *values, global const ELEMENT *key,
                        global const ELEMENT *value, long4 strides, global const int *slots, int count) {
    TokenPiece own = own_piece();
    int slot = own.token < count ? slots[own.token] : -1;
    if (slot < 0) return;
    write_piece(keys, values, key, value, strides, own, slot);
}

// key, value: [count, kv heads * size].
kernel void read_cache(global const uchar *keys, global const uchar *values, global ELEMENT *key, global ELEMENT *value,
                       global const int *slots, int count) {
    TokenPiece own = own_piece();
    if (own.token >= count) return;
    global const uchar *cache = own.is_value ? values : keys;
    global ELEMENT *vector = (own.is_value ? value : key) + (own.token * KV_HEADS + own.head) * own.size;
    Piece piece = READ_PIECE(own, cache + PIECE_START(own, slots[own.token]));
    Scale scale = {0, 0};
    if (QUANTISED) scale = *(global const Scale *)(cache + slot_scale(own.width, slots[own.token], own.head));
    for (int part = 0; part < PACK; part++) {
        float decoded[8];
        vstore8(decode8(piece, part, scale), 0, decoded);
        int first = FIRST_COLUMN(own, part);
        for (int i = 0; i < min(8, own.size - first); i++) STORE(ELEMENT, vector, first + i, decoded[i]);
    }
}

// Copies block pairs[i].x of one cache to block pairs[i].y of another, or of the same.
kernel void copy_blocks(global const uchar *from_keys, global const uchar *from_values, global uchar *to_keys,
                        global uchar *to_values, global const int2 *pairs, int count) {
    TokenPiece own = own_piece();
    if (own.token / BLOCK_SIZE >= count) return;
    global const uchar *from = own.is_value ? from_values : from_keys;
    global uchar *to = own.is_value ? to_values : to_keys;
    int2 slot = pairs[own.token / BLOCK_SIZE] * BLOCK_SIZE + (int)(own.token % BLOCK_SIZE);
    WRITE_PIECE(Piece, own, to + PIECE_START(own, slot.y), READ_PIECE(own, from + PIECE_START(own, slot.x)));
    if (QUANTISED && own.piece == 0)
        *(global Scale *)(to + slot_scale(own.width, slot.y, own.head)) =
            *(global const Scale *)(from + slot_scale(own.width, slot.x, own.head));
}
