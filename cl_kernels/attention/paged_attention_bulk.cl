// How supply_hopper.cl copies whole strips of the cache. A strip is a panel already, so it is one copy.

#include "attention/paged_attention.cl"
#include "attention/bulk.cl"

INLINE bool begin_bulk(const Tensors *t) { return true; }

INLINE uint locate(const Tensors *t, const Item *item, int key) {
    return has_key(item, key) ? *block_entry(t, item, key) : 0;
}

// Where OWN_KEYS keys lie.
typedef struct {
    uint blocks[OWN_STRIPS];
} Places;

INLINE Places locate_keys(const Tensors *t, const Item *item, int first, bool whole) {
    Places places;
    EACH(strip, OWN_STRIPS) {
        const int key = first + 16 * strip;
        places.blocks[strip] = whole ? *block_entry(t, item, key) : locate(t, item, max(key, item->key_begin));
    }
    return places;
}

INLINE uint place_of(const Tensors *t, const Item *item, const Places *places, int strip, int key) {
    return BLOCK_SIZE >= 16 ? places->blocks[strip] : locate(t, item, key);
}

INLINE void copy_in_bulk(const Tensors *t, const Item *item, int first, const Places *places, bool is_value,
                         local Piece *panel, local Signal *signal) {
    const int width = is_value ? V_WIDTH : K_WIDTH;
    global const uchar *cache = is_value ? t->values : t->keys;
    EACH(strip, OWN_STRIPS) {
        ulong start = strip_start(width, slot_of(places->blocks[strip], first + 16 * strip), item->kv_head);
        copy_bytes(panel + 16 * strip * width, cache + start, STRIP_BYTES(width), signal);
    }
}
