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

// Of a lane's own word, or of the row with a lane's number.
#define FOR_ROW(each, row, j) (IS_TRANSPOSED(is_value) ? (each)[j] : intel_sub_group_shuffle((each)[0], row))

// value = (code - zero) * step. That is exact in f16 but for one rounding, and shortest there if a lane has one word.
// With two the compiler would take them apart, so then it is code * step + offset, in f32.
INLINE EightRowsOfFloats decode(const HalfPage *page, bool is_value, EightRows fetched, int part) {
    float steps[LANE_WORDS], offsets[LANE_WORDS];
    EACH_WORD(j) {
        const float2 scale = convert_float2(as_half2(page->scales[j]));
        steps[j] = scale.x;
        offsets[j] = (INTEGER_CODES * INTEGER_BIAS - scale.y) * scale.x;
    }
    EightRowsOfFloats values;
    EACH(row, 8) EACH_WORD(j) {
        const LaneWords words = fetched[row];
        const int bits = 16 / PACK;
        const half unpacked = as_half((ushort)(UNPACK(words, part) >> 16 * j));
        const float code = INTEGER_CODES ? words >> bits * part >> 16 * j & ((1 << bits) - 1) : (float)unpacked;
        const half2 scale = as_half2(FOR_ROW(page->scales, row, j));
        values[row * LANE_WORDS + j] = LANE_WORDS == 1 ? (INTEGER_CODES ? unpacked - scale.y : unpacked) * scale.x
                                                       : fma(code, FOR_ROW(steps, row, j), FOR_ROW(offsets, row, j));
    }
    return values;
}
