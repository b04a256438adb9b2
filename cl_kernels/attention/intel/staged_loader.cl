// The loader through local memory, for squares that take work to fetch or to decode: that is then done once for the
// work-group. A subgroup fetches its share of the next step's before it multiplies this step's values, and
// stores it afterwards. There are two stages, and one barrier a step.

#include "attention/intel/loader.cl"

TAKES(KEY_GROUPS, KEY_GROUPS == 1);
TAKES(ROW_GROUPS, SHARERS % (2 * KEY_TILES) == 0);

#define LOADED_TILES 1

// A subgroup has one half page of keys and of values, and one of SHARES runs of their tiles.
#define SHARES (SHARERS / (2 * KEY_TILES))
#define TILES_OF(is_value) ((is_value) ? WIDTH_TILES : DEPTH_TILES)
#define RUN_OF(is_value) CEIL_DIV(TILES_OF(is_value), SHARES)
#define EACH_OWN_TILE(is_value, turn) EACH(is_value, 2) EACH(turn, RUN_OF(is_value))

INLINE int shared_half(const Item *item) { return sharer(item) % 2; }
INLINE int shared_page(const Item *item) { return sharer(item) / 2 % KEY_TILES; }
INLINE uint shared_tile(const Item *item, bool is_value, int turn) {
    return sharer(item) / (2 * KEY_TILES) * RUN_OF(is_value) + turn;
}

typedef struct {
    uint4 halves[2][HALF_SQUARE_BYTES / 16];
} __attribute__((aligned(64))) LocalSquare;

// [step % 2][page][squares of keys, then of values]
typedef struct {
    LocalSquare squares[2][KEY_TILES][DEPTH_TILES + WIDTH_TILES];
} Stages;

INLINE local LocalSquare *staged_page(local Stages *stages, int step, int tile, bool is_value) {
    return stages->squares[step & 1][tile] + (is_value ? DEPTH_TILES : 0);
}

typedef struct {
    HalfPage pages[2];
    EightRows words[2][MAX(RUN_OF(false), RUN_OF(true))];
} Fetched;

INLINE Fetched begin_step(const Tensors *t, const Item *item, int step) {
    const int key = own_key(item, step + 1, shared_page(item));
    const uint place = locate(t, item, key);
    Fetched fetched;
    EACH(is_value, 2) fetched.pages[is_value] = open_half(t, item, key, place, is_value, shared_half(item));
    EACH_OWN_TILE(is_value, turn) {
        const uint tile = min(shared_tile(item, is_value, turn), TILES_OF(is_value) - 1u);
        const bool is_there = RUN_OF(is_value) % PACK == 0 && turn % PACK;  // among the last tile's codes
        fetched.words[is_value][turn] =
            is_there ? fetched.words[is_value][turn - 1] : fetch_words(&fetched.pages[is_value], is_value, tile / PACK);
    }
    return fetched;
}

INLINE void end_step(const Item *item, local Stages *stages, int step, const Fetched *fetched, bool masked) {
    EACH_OWN_TILE(is_value, turn) {
        const uint tile = shared_tile(item, is_value, turn);
        if (TILES_OF(is_value) % SHARES && tile >= TILES_OF(is_value)) break;
        EightRows words = fetched->words[is_value][turn];
        if (QUANTISED) words = ROWS_IN_F16(decode(&fetched->pages[is_value], is_value, words, tile % PACK));
        local LocalSquare *page = staged_page(stages, step + 1, shared_page(item), is_value);
        write_local_rows(page[tile].halves[shared_half(item)], words);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
}

INLINE void start_loading(const Tensors *t, const Item *item, local Stages *stages) {
    const Fetched fetched = begin_step(t, item, -1);
    end_step(item, stages, -1, &fetched, true);
}

typedef local const LocalSquare *Source;

INLINE Source open_page(const Tensors *t, const Item *item, local Stages *stages, int step, int tile, bool is_value) {
    return staged_page(stages, step, tile, is_value);
}

INLINE EightRows load_words(const Source *source, bool is_value, uint first, int h) {
    return read_local_rows((*source)[first].halves[h]);
}

INLINE Right right_of(const Source *source, bool is_value, EightRows words, int h, int part) {
    return to_right(words);
}
