// Fetching from the paged cache, which holds squares as they are multiplied (cache_layout.cl). See loader.cl.

#include "attention/intel/cache_layout.cl"
#include "attention/paged_attention.cl"

TAKES(BLOCK_SIZE, BLOCK_SIZE >= 16);
TAKES(V_IN_K, !V_IN_K);
TAKES(PACK, K_WIDTH % 2 == 0 && V_WIDTH % 2 == 0);  // whole squares

// Later keys than the last may lie in no block at all.
INLINE uint locate(const Tensors *t, const Item *item, int key) {
    key = min(key, item->key_end - 1);
    return slot_of(*block_entry(t, item, key), key) / 16 * KV_HEADS + item->kv_head;
}

INLINE global const uchar *page_start(const Tensors *t, uint place, bool is_value) {
    return (is_value ? t->values : t->keys) + (ulong)place * (uint)CACHE_TILE_BYTES(is_value ? V_WIDTH : K_WIDTH);
}

INLINE void prefetch_share(const Tensors *t, const Item *item, uint place, bool is_value, int share, int shares) {
    const uint bytes = CACHE_TILE_BYTES(is_value ? V_WIDTH : K_WIDTH);
    EACH(turn, CEIL_DIV(bytes, shares * LANES * CACHE_LINE)) {
        const uint line = (turn * shares + share) * LANES + opaque_lane(place);
        prefetch((global const uint *)(page_start(t, place, is_value) + min(line * CACHE_LINE, bytes - 4)), 1);
    }
}

typedef struct {
    global const uchar *start;
    uint scales[LANE_WORDS];  // if transposed, of the lane's slots; else of the row with the lane's number
} HalfPage;

INLINE HalfPage open_half(const Tensors *t, const Item *item, int key, uint place, bool is_value, int h) {
    global const uchar *start = page_start(t, place, is_value);
    global const uint *scales = (global const uint *)(start + (is_value ? V_WIDTH : K_WIDTH) * HALF_SQUARE_BYTES);
    HalfPage page = {start + h * HALF_SQUARE_BYTES};
    if (QUANTISED) EACH_WORD(j) {
        const uint slot = IS_TRANSPOSED(is_value) ? held_place(opaque_lane(key), j) : 8 * h + opaque_lane(key) % 8;
        const uint scale = scales[slot];
        page.scales[j] = !is_value || has_key(item, key + slot) ? scale : 0;  // an unused one may be infinite
    }
    return page;
}

INLINE EightRows fetch_words(const HalfPage *page, bool is_value, int square) {
    return read_global_rows(page->start + square * 2 * HALF_SQUARE_BYTES);
}

// value = (code - zero) * step = code * step + offset
INLINE EightRowsOfFloats decode(const HalfPage *page, bool is_value, EightRows fetched, int part) {
    float steps[LANE_WORDS], offsets[LANE_WORDS];
    EACH_WORD(j) {
        const float2 scale = convert_float2(as_half2(page->scales[j]));
        steps[j] = scale.x;
        offsets[j] = (INTEGER_CODES * INTEGER_BIAS - scale.y) * scale.x;
    }
    EightRowsOfFloats values;
    EACH(row, 8) EACH_WORD(j) {
        const uint words = fetched[row], bits = 16 / PACK;
        const float code = INTEGER_CODES ? words >> bits * part >> 16 * j & ((1 << bits) - 1)
                                         : VALUE_OF_f16(UNPACK(words, part), j);
        const float step = IS_TRANSPOSED(is_value) ? steps[j] : lane_read(steps[0], row);
        const float offset = IS_TRANSPOSED(is_value) ? offsets[j] : lane_read(offsets[0], row);
        values[row * LANE_WORDS + j] = fma(code, step, offset);
    }
    return values;
}
