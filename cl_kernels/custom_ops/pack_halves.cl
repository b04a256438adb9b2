// Rounds SDPA's keys and values to f16, where the ports are f32. A work-item writes eight.
//
//   halves  [batch, KV_HEADS, keys, words]: a key, then its value, each padded with zeros to whole pieces
//
// The prefill op reads each key many times, and can copy halves while it multiplies. The decode op reads
// each once, from the ports, so with a few queries this does nothing.

#include "custom_ops/ports.cl"

HOLDS_ELEMENTS(INPUT1);

#define K_PIECES CEIL_DIV(K_HEAD_SIZE, 8)
#define PIECES (K_PIECES + CEIL_DIV(V_HEAD_SIZE, 8))
#define VECTOR_START(port) (START(port) + origin * PITCH(port, 0) + head * PITCH(port, 1) + token * PITCH(port, 2))

kernel void pagedcl_pack_halves(global const ELEMENT *query, global const ELEMENT *key, global const ELEMENT *value,
                                global f16x8 *halves) {
    const uint id = get_global_id(0), piece = id % PIECES, row = id / PIECES, keys = EXTENT(OUTPUT0, 2);
    const uint token = row % keys, head = row / keys % KV_HEADS, origin = row / keys / KV_HEADS;
    if (EXTENT(INPUT0, 2) <= SHORT_TOKENS || origin >= EXTENT(OUTPUT0, 0)) return;
    const bool is_key = piece < K_PIECES;
    global const ELEMENT *vector = is_key ? key + VECTOR_START(INPUT1) : value + VECTOR_START(INPUT2);
    const int column = 8 * (is_key ? piece : piece - K_PIECES), size = is_key ? K_HEAD_SIZE : V_HEAD_SIZE;
    // As in attention/store.cl: an infinite key could score -inf, and pass for a masked one.
    const float8 eight = LOAD8_RAGGED(ELEMENT, vector, column, size);
    halves[id] = narrow8_f16(select(eight, (float8)NAN, fabs(eight) >= 65520.0f));
}
