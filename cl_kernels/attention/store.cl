// Storing a token's key and value in the KV cache (cache_layout.cl), a piece for each work-item.

#include "attention/cache_layout.cl"

TAKES_TYPE(ELEMENT);  // of the new keys and values
TAKES(K_HEAD_SIZE, K_HEAD_SIZE >= 1);
TAKES(V_HEAD_SIZE, V_HEAD_SIZE >= 1);
TAKES_FLAG(V_IN_K);
TAKES_FLAG(INTEGER_CODES);  // else a quantised cache has floats of 8 bits
TAKES(MANTISSA_BITS, MANTISSA_BITS == 2 || MANTISSA_BITS == 3);  // of those

#define PIECES_OF(size) CEIL_DIV(2 * CEIL_DIV(size, 16), PACK)
#define KEY_PIECES PIECES_OF(K_HEAD_SIZE)
#define TOKEN_PIECES (KEY_PIECES + (V_IN_K ? 0 : PIECES_OF(V_HEAD_SIZE)))

INLINE TokenPiece own_piece(void) {
    size_t id = get_global_id(0);
    TokenPiece own;
    own.token = id / (KV_HEADS * TOKEN_PIECES);
    own.head = id / TOKEN_PIECES % KV_HEADS;
    own.is_value = id % TOKEN_PIECES >= KEY_PIECES;
    own.piece = id % TOKEN_PIECES - (own.is_value ? KEY_PIECES : 0);
    own.size = own.is_value ? V_HEAD_SIZE : K_HEAD_SIZE;
    own.width = PIECES_OF(own.size);
    return own;
}

// Integer codes span the vector's range, with zero exact. The largest float code unpacks to 1.75.
INLINE float step_for(float low, float high) {
    return INTEGER_CODES ? (high - low) / ((1 << 16 / PACK) - 1) : fmax(high, -low) / 1.75f;
}

INLINE Scale scale_with(float exact, float low) {
    Scale scale = {NARROW(OPERAND, exact), 0};
    // A step that f16 has rounded down to a few bits would clip the largest values.
    if (WIDEN(OPERAND, scale.step) < 0.999f * exact) scale.step += 1;
    float step = WIDEN(OPERAND, scale.step);
    if (INTEGER_CODES) scale.zero = NARROW(OPERAND, INTEGER_BIAS + (step > 0 ? rint(-low / step) : 0));
    return scale;
}

INLINE Scale choose_scale(global const ELEMENT *vector, int size) {
    float low = 0, high = 0;
    for (int i = 0; i < size; i++) {
        low = fmin(low, LOAD(ELEMENT, vector, i));
        high = fmax(high, LOAD(ELEMENT, vector, i));
    }
    return scale_with(step_for(low, high), low);
}

// The inverse of decode8, for one part.
INLINE uint8 encode8(float8 values, Scale scale) {
    float step = WIDEN(OPERAND, scale.step);
    float8 steps = step > 0 ? values / step : 0;
    if (INTEGER_CODES)
        return convert_uint8(
            clamp(rint(steps) + (WIDEN(OPERAND, scale.zero) - INTEGER_BIAS), 0.0f, (1 << 16 / PACK) - 1.0f));
    const int dropped = 10 - MANTISSA_BITS;
    uint8 bits = convert_uint8(as_ushort8(narrow8_f16(clamp(steps, -1.75f, 1.75f))));
    return (bits >> 8 & 0x80) | ((bits & 0x7fff) + (1 << (dropped - 1))) >> dropped;
}

// A key that overflowed becomes NaN. As an infinity it could score -inf, and pass for a masked one.
INLINE void store_floats(global uchar *cache, TokenPiece own, int slot, float8 eight) {
    WRITE_PIECE(Piece, own, cache + PIECE_START(own, slot), NARROW8(WORD, select(eight, (float8)NAN, isinf(eight))));
}

// One part's share of a piece's words.
INLINE uint8 encode_part(float8 eight, int part, Scale scale) { return encode8(eight, scale) << (16 / PACK * part); }

INLINE void store_codes(global uchar *cache, TokenPiece own, int slot, uint8 words, Scale scale) {
    WRITE_PIECE(uint4, own, cache + PIECE_START(own, slot), as_uint4(convert_ushort8(words)));
    if (own.piece == 0) *(global Scale *)(cache + slot_scale(own.width, slot, own.head)) = scale;
}

INLINE void write_piece(global uchar *keys, global uchar *values, global const ELEMENT *key,
                        global const ELEMENT *value, long4 strides, TokenPiece own, int slot) {
    global uchar *cache = own.is_value ? values : keys;
    global const ELEMENT *vector =
        own.is_value ? value + strides.w + own.token * strides.y : key + strides.z + own.token * strides.x;
    vector += own.head * own.size;
    if (!QUANTISED) {
        store_floats(cache, own, slot, LOAD8_RAGGED(ELEMENT, vector, 8 * own.piece, own.size));
        return;
    }
    const Scale scale = choose_scale(vector, own.size);
    uint8 words = 0;
    UNROLL for (int part = 0; part < PACK; part++)
        words |= encode_part(LOAD8_RAGGED(ELEMENT, vector, FIRST_COLUMN(own, part), own.size), part, scale);
    store_codes(cache, own, slot, words, scale);
}
