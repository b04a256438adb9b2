// What GEMV and GEMM share: a subgroup's walk along a strip of weights (layout.cl), STEP inputs at a time, and the
// way of its sums to the results. `depth_subgroups` neighbouring subgroups take turns at the steps of one strip.
//
// The products come from xmx.cl or fma.cl, which define
//
//   Left, Sums                          TILE_ROWS x 16 of x, and TILE_ROWS x LANES sums, a column a lane
//   set_left(&left, row, values)        from a lane's HELD floats
//   read_tile(at)                       a Left of eight rows, from prepared x
//   Decoder decoder_of(scale)           for one column and group
//   multiply_tiles(sums, left, words, table, decoders)   sums[c][r] += left[r] . tile c of 16 inputs of a strip

#include "linear/intel/layer.cl"

TAKES(STEP, STEP == 32 || STEP == 64);
TAKES(PREFETCH_STEPS, PREFETCH_STEPS >= 0);

#define STEP_TILES (STEP / 16)
#define STEP_WORDS (STEP_TILES * COLUMN_TILES * TILE_WORDS)  // of a lane
#define SCALE_TILES (GROUP_SIZE % STEP == 0 ? STEP_TILES : GROUP_SIZE % 32 == 0 ? 2 : 1)  // no group ends inside

typedef struct {
    global const uint *words;
    global const Scale *scales;
    int steps;
} Strip;

INLINE Strip strip_at(const Layer *layer, int column) {
    const int width = layer->size.width;
    const Strip strip = {(global const uint *)layer->weights + word_index(width, column, 0),
                         first_scale(layer, column), depth_tiles(width) / STEP_TILES};
    return strip;
}

INLINE global const uint *step_words(Strip strip, uint step) { return strip.words + step * (STEP_WORDS * LANES); }

INLINE void prefetch_weights(Strip strip, uint step) {
    prefetch_lines(step_words(strip, step), 4 * STEP_WORDS * LANES);
}

// Before its first step, a subgroup asks for what the loop will not: the next few steps, and its share of the scales.
INLINE void start_prefetching(Strip strip, int turn, int depth_subgroups) {
    if (!PREFETCH_STEPS) return;
    for (int step = turn; step < min(strip.steps, PREFETCH_STEPS * depth_subgroups); step += depth_subgroups)
        prefetch_weights(strip, step);
    const int line = CACHE_LINE / sizeof(Scale), scales = QUANTISED ? scale_offset(strip.steps * STEP - 1) + STRIP : 0;
    for (int at = (turn * LANES + get_sub_group_local_id()) * line; at < scales; at += depth_subgroups * LANES * line)
        prefetch((global const uint *)(strip.scales + at), 1);
}

INLINE void read_decoders(Strip strip, uint depth, Decoder decoders[COLUMN_TILES]) {
    global const Scale *scales = strip.scales + scale_offset(depth);
    const VECTOR(uint, COLUMN_TILES) bits = PASTE(read_global_ints, COLUMN_TILES)(scales);
    EACH(c, COLUMN_TILES) decoders[c] = decoder_of(with_step(bits[c], is_second_step(depth)));
}

// sums += left . the weights of this step
INLINE void multiply_step(Sums sums[COLUMN_TILES][ROW_TILES], Left left[STEP_TILES][ROW_TILES], Strip strip,
                          CodeTable table, uint step) {
    uint8 block;
    Decoder decoders[COLUMN_TILES];
    EACH(tile, STEP_TILES) {
        if (QUANTISED && tile % SCALE_TILES == 0) read_decoders(strip, step * STEP + 16 * tile, decoders);
        uint words[COLUMN_TILES * TILE_WORDS];
        EACH(i, COLUMN_TILES * TILE_WORDS) {
            const int word = tile * COLUMN_TILES * TILE_WORDS + i;
            if (word % 8 == 0) block = read_global_ints8(step_words(strip, step) + word * LANES);
            words[i] = block[word % 8];
        }
        multiply_tiles(sums, left[tile], words, table, decoders);
    }
}

// A tile of a strip's sums in local memory, where subgroups add theirs up and a lane gets whole bands.
typedef union {
    float at[TILE_ROWS][STRIP];
    float8 bands[TILE_ROWS][STRIP / 8];
} Partial;

#define ROW_CELLS (STRIP / 8 / BANDS)
#define EACH_CELL(cell, depth_subgroups)                                                                             \
    for (int cell = subgroup() % (depth_subgroups) * LANES + get_sub_group_local_id(); cell < TILE_ROWS * ROW_CELLS; \
         cell += (depth_subgroups) * LANES)

INLINE void share_sums(local Partial *partial, int c, Sums sums) {
    EACH(row, TILE_ROWS) partial->at[row][c * LANES + get_sub_group_local_id()] = ROW_OF(sums, row);
}

// Finishes one band of outputs from `count` Partials. The tile starts at this row and column.
INLINE void write_cell(const Layer *layer, local const Partial *partials, int count, int cell, int row, int column,
                       float row_factor) {
    const int first = cell % ROW_CELLS * BANDS;
    float8 bands[BANDS];
    UNROLL for (int band = 0; band < BANDS; band++) bands[band] = 0;
    _Pragma("nounroll") for (int each = 0; each < count; each++)
        UNROLL for (int band = 0; band < BANDS; band++)
            bands[band] += partials[each].bands[cell / ROW_CELLS][first + band];
    write_band(layer, row + cell / ROW_CELLS, column + 8 * first, bands, row_factor);
}
