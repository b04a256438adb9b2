// Writing, reading and moving the vectors in the KV cache (strips.cl).
//
// In each kernel a work-item does one piece of one head of one token, and a slot of -1 is skipped.
// A token has K_WIDTH pieces of key, then those of its value.

#include "attention/store.cl"

// key, value: [tokens, kv heads * size], with rows `strides.x` and `.y` apart and starting at `.z` and `.w`.
kernel void write_cache(global uchar *keys, global uchar *values, global const ELEMENT *key,
                        global const ELEMENT *value, long4 strides, global const int *slots, int count) {
    Job job = own_job();
    int slot = job.token < count ? slots[job.token] : -1;
    if (slot < 0) return;
    write_piece(keys, values, key, value, strides, job, slot);
}

// key, value: [count, kv heads * size].
kernel void read_cache(global const uchar *keys, global const uchar *values, global ELEMENT *key, global ELEMENT *value,
                       global const int *slots, int count) {
    Job job = own_job();
    if (job.token >= count) return;
    global const uchar *cache = job.is_value ? values : keys;
    global ELEMENT *vector = (job.is_value ? value : key) + (job.token * KV_HEADS + job.head) * job.size;
    Piece piece = *(global const Piece *)(cache + slot_piece(job.width, slots[job.token], job.head, job.piece));
    Scale scale = {0, 0};
    if (QUANTISED) scale = *(global const Scale *)(cache + slot_scale(job.width, slots[job.token], job.head));
    for (int part = 0; part < PACK; part++) {
        float decoded[8];
        vstore8(decode8(piece, part, scale), 0, decoded);
        int first = job.piece * PIECE_COLUMNS + 8 * part;
        for (int i = 0; i < min(8, job.size - first); i++) STORE(ELEMENT, vector, first + i, decoded[i]);
    }
}

// Copies block pairs[i].x of one cache to block pairs[i].y of another, or of the same.
kernel void copy_blocks(global const uchar *from_keys, global const uchar *from_values, global uchar *to_keys,
                        global uchar *to_values, global const int2 *pairs, int count) {
    Job job = own_job();
    if (job.token / BLOCK_SIZE >= count) return;
    global const uchar *from = job.is_value ? from_values : from_keys;
    global uchar *to = job.is_value ? to_values : to_keys;
    int2 slot = pairs[job.token / BLOCK_SIZE] * BLOCK_SIZE + (int)(job.token % BLOCK_SIZE);
    *(global Piece *)(to + slot_piece(job.width, slot.y, job.head, job.piece)) =
        *(global const Piece *)(from + slot_piece(job.width, slot.x, job.head, job.piece));
    if (QUANTISED && job.piece == 0)
        *(global Scale *)(to + slot_scale(job.width, slot.y, job.head)) =
            *(global const Scale *)(from + slot_scale(job.width, slot.x, job.head));
}
