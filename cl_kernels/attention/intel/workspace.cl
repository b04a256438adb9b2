// What a subgroup keeps from step to step, and where.
//
// The first HELD_DEPTH tiles of its queries are in registers, and all but the last LOCAL_WIDTH of its output. The
// other tiles are in local memory, as block reads take them.

#include "attention/intel/epilogue.cl"

TAKES(HELD_DEPTH, HELD_DEPTH % LOADED_TILES == 0 && HELD_DEPTH <= DEPTH_TILES);
TAKES(LOCAL_WIDTH, LOCAL_WIDTH % LOADED_TILES == 0 && LOCAL_WIDTH < OWN_WIDTH);

#define LOCAL_DEPTH (DEPTH_TILES - HELD_DEPTH)
#define HELD_WIDTH (OWN_WIDTH - LOCAL_WIDTH)

typedef struct {
    uint4 words[2 * LANES];
} __attribute__((aligned(64))) LocalLeft;

#define SUMS_BLOCKS (sizeof(Sums) / sizeof(uint8))

typedef struct {
    uint4 words[SUMS_BLOCKS][2 * LANES];
} __attribute__((aligned(64))) LocalSums;

typedef union {
    Sums sums;
    uint8 blocks[SUMS_BLOCKS];
} SumsInBlocks;

INLINE Sums read_sums(local const LocalSums *from) {
    SumsInBlocks read;
    EACH(i, SUMS_BLOCKS) read.blocks[i] = read_ints8(from->words[i]);
    return read.sums;
}

INLINE void write_sums(local LocalSums *to, Sums sums) {
    const SumsInBlocks written = {sums};
    EACH(i, SUMS_BLOCKS) write_ints8(to->words[i], written.blocks[i]);
}

typedef union {
    struct {
        Stages stages;
        LocalLeft queries[MAX(ROW_GROUPS * ROW_TILES * LOCAL_DEPTH, 1)];
        LocalSums output[MAX(WORK_GROUP / LANES * LOCAL_WIDTH * ROW_TILES, 1)];
    } inputs;
    Results results;
} Workspace;

TAKES(LOCAL_BYTES, sizeof(Workspace) + sizeof(Tensors) <= LOCAL_BYTES);

typedef struct {
    Left queries[ROW_TILES][MAX(HELD_DEPTH, 1)];
    Softmax softmax[ROW_TILES];
    Sums output[ROW_TILES][OWN_WIDTH];
} Held;

INLINE int own_row(const Item *item, int r) { return row_group(item) * OWN_ROWS + r * TILE_ROWS; }

// [ROW_TILES][LOCAL_DEPTH]
INLINE local LocalLeft *local_queries(const Item *item, local Workspace *space, int step) {
    return space->inputs.queries + (row_group(item) + OPAQUE_ZERO(own_key(item, step, 0))) * ROW_TILES * LOCAL_DEPTH;
}

INLINE local LocalSums *local_output(const Item *item, local Workspace *space, int r, int v) {
    return space->inputs.output + (own_subgroup(item) * LOCAL_WIDTH + v - HELD_WIDTH) * ROW_TILES + r;
}

INLINE Left fetch_query(const Tensors *t, const Item *item, int r, int depth) {
    Sums tile;
    EACH(i, HELD_ROWS) {
        global const ELEMENT *vector = t->query + row_start(t->settings.query, item, own_row(item, r) + held_row(i));
        if (ALIGNED && HELD_COLUMNS == 16) EACH(h, 2) {
            const int column = 16 * depth + 8 * h;
            vstore8(column < K_HEAD_SIZE ? LOAD8(ELEMENT, vector, column) : 0, h, tile.at[i]);
        } else EACH(j, HELD_COLUMNS) {
            const int column = 16 * depth + held_column(j) + OPAQUE_ZERO(item->past);
            tile.at[i][j] = column < K_HEAD_SIZE ? LOAD(ELEMENT, vector, column) : 0;
        }
    }
    return to_left(tile);
}

// Subgroups with the same rows share out the tiles that go to local memory.
INLINE void load_queries(const Tensors *t, const Item *item, local Workspace *space, Held *held) {
    local LocalLeft *others = local_queries(item, space, 0);
    const int first = HELD_DEPTH + sharer(item) / ROW_GROUPS * KEY_GROUPS + key_group(item);
    EACH(r, ROW_TILES) {
        _Pragma("nounroll") for (int depth = first; depth < DEPTH_TILES; depth += KEY_GROUPS * VALUE_GROUPS)
            write_ints8(others + r * LOCAL_DEPTH + depth - HELD_DEPTH, fetch_query(t, item, r, depth));
        EACH(depth, HELD_DEPTH) held->queries[r][depth] = fetch_query(t, item, r, depth);
    }
    if (LOCAL_DEPTH) barrier(CLK_LOCAL_MEM_FENCE);
}
