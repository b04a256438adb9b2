// The producer's loader for the paged cache. A cache tile is a panel already, so it is one copy.

#include "attention/paged_attention.cl"
#include "attention/hopper/loader.cl"

TAKES(BLOCK_SIZE, !BULK || BLOCK_SIZE >= 16);

INLINE bool begin_bulk(const Tensors *t) { return true; }

INLINE uint locate(const Tensors *t, const Item *item, int key) {
    return has_key(item, key) ? *block_entry(t, item, key) : 0;
}

// Where OWN_KEYS keys lie.
typedef struct {
    uint blocks[OWN_TILES];
} Places;

INLINE Places locate_keys(const Tensors *t, const Item *item, int first, bool whole) {
    Places places;
    EACH(tile, OWN_TILES) {
        const int key = first + 16 * tile;
        places.blocks[tile] = whole ? *block_entry(t, item, key) : locate(t, item, max(key, item->key_begin));
    }
    return places;
}

INLINE uint place_of(const Tensors *t, const Item *item, const Places *places, int tile, int key) {
    return BLOCK_SIZE >= 16 ? places->blocks[tile] : locate(t, item, key);
}

INLINE void copy_in_bulk(const Tensors *t, const Item *item, int first, const Places *places, bool is_value,
                         local Piece *panel, local Signal *signal) {
    const int width = is_value ? V_WIDTH : K_WIDTH;
    global const uchar *cache = is_value ? t->values : t->keys;
    EACH(tile, OWN_TILES) {
        ulong start = cache_tile_start(width, slot_of(places->blocks[tile], first + 16 * tile), item->kv_head);
        copy_bytes(panel + 16 * tile * width, cache + start, CACHE_TILE_BYTES(width), signal);
    }
}
