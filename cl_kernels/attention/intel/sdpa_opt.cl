// Fetching from dense tensors. See loader.cl.
//
// A square of [key][column] takes a block read for each key. For a transposed one, each lane reads its own keys.

#include "attention/intel/orientation.cl"
#include "attention/sdpa_opt.cl"

// Later keys than the last stand in for it, so that every address is valid.
INLINE uint locate(const Tensors *t, const Item *item, int key) { return min(key, item->key_end - 1); }

typedef struct {
    global const ELEMENT *start;
    int stride, last, h, lane;
} HalfPage;

INLINE HalfPage open_half(const Tensors *t, const Item *item, int key, uint place, bool is_value, int h) {
    const Layout layout = is_value ? t->settings.value : t->settings.key;
    const HalfPage page = {vector_at(is_value ? t->values : t->keys, layout, item, place), layout.token,
                           item->key_end - 1 - place, h, opaque_lane(place)};
    return page;
}

INLINE global const ELEMENT *key_start(const HalfPage *page, int key) {
    return page->start + (long)min(key, page->last) * page->stride;
}

INLINE void prefetch_share(const Tensors *t, const Item *item, uint place, bool is_value, int share, int shares) {
    const HalfPage page = open_half(t, item, place, place, is_value, 0);
    const int size = is_value ? V_HEAD_SIZE : K_HEAD_SIZE, line = CACHE_LINE / sizeof(ELEMENT);
    EACH(turn, CEIL_DIV(size, line * shares)) EACH_WORD(j)
        prefetch(key_start(&page, held_place(page.lane, j)) + min(line * (turn * shares + share), size - 1), 1);
}

INLINE EightRows fetch_words(const HalfPage *page, bool is_value, int square) {
    const int size = is_value ? V_HEAD_SIZE : K_HEAD_SIZE, first = 16 * square;
    const bool transposed = IS_TRANSPOSED(is_value), whole = ALIGNED && (size % 16 == 0 || first + 16 <= size);
    EightRows rows;
    if (whole && transposed) {
        ushort8 columns[LANE_WORDS];
        EACH_WORD(j) {
            global const ELEMENT *key = key_start(page, held_place(page->lane, j));
            columns[j] = as_ushort8(*(global const uint4 *)(key + first + 8 * page->h));
        }
        rows = JOIN_WORDS(columns);
    } else if (whole) {
        EACH(row, 8) rows[row] = read_global_row(key_start(page, 8 * page->h + row) + first);
    } else EACH(row, 8) {
        LaneWords words = 0;
        EACH_WORD(j) {
            const int key = transposed ? held_place(page->lane, j) : 8 * page->h + row;
            const int column = first + (transposed ? 8 * page->h + row : held_place(page->lane, j));
            const uint word = key_start(page, key)[min(column, size - 1)];
            words |= (column < size ? word : 0) << 16 * j;
        }
        rows[row] = words;
    }
    return rows;
}

INLINE EightRowsOfFloats decode(const HalfPage *page, bool is_value, EightRows fetched, int part) {
    return NAN;  // dense tensors have no codes
}
