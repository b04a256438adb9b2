// A linear layer (layer.cl) on the tile layer. x is of type OPERAND, in whole pieces (see prepare.cl).
//
// A work-group makes ROWS x COLUMNS sums, streaming x and the weights through a ring of STAGES stages that
// are DEPTH deep. Its subgroups divide the rows by ROW_GROUPS, the columns by COLUMN_GROUPS and, when the
// rows are few, each stage's depth by DEPTH_GROUPS. In the end they meet in local memory and add up.

#include "linear/layer.cl"

#define ROWS (ROW_GROUPS * ROW_TILES * TILE_ROWS)
#define COLUMNS (COLUMN_GROUPS * COLUMN_TILES * 16)
#define DEPTH (DEPTH_GROUPS * DEPTH_TILES * 16)
#define X_WIDTH ROUND_UP(DEPTH / 8, 8)
#define WEIGHT_WIDTH (DEPTH / PIECE_COLUMNS)
#define STAGE_SCALES (QUANTISED ? DEPTH / SCALE_DEPTH * COLUMNS : 0)  // no Scale ends inside SCALE_DEPTH

typedef struct {
    OperandPiece x[ROWS * X_WIDTH];
    Piece weights[COLUMNS * WEIGHT_WIDTH];
    Scale scales[MAX(STAGE_SCALES, 1)];
} __attribute__((aligned(128))) Stage;

typedef union {
    Stage stages[STAGES];
    Pair stages_then_table[STAGES * sizeof(Stage) / sizeof(Pair) + LOCAL_PAIRS];
    float sums[DEPTH_GROUPS * ROWS][COLUMNS + 8];  // the padding spreads a column over the banks
} Workspace;

// This subgroup's share.
INLINE int depth_group(void) { return subgroup() % DEPTH_GROUPS; }
INLINE int own_column(void) { return subgroup() / DEPTH_GROUPS % COLUMN_GROUPS * COLUMN_TILES * 16; }
INLINE int own_row(void) { return subgroup() / (DEPTH_GROUPS * COLUMN_GROUPS) % ROW_GROUPS * ROW_TILES * TILE_ROWS; }

// Goes through a panel in the order of its memory.
#define EACH_IN_PANEL(at, count)                                                                                     \
    EACH_COPY(turn, CEIL_DIV(count, WORK_GROUP))                                                                     \
        for (int at = turn * WORK_GROUP + work_item(), once = 1;                                                     \
             once && ((count) % WORK_GROUP == 0 || at < (count)); once = 0)

INLINE void start_stage(const Layer *layer, local Workspace *space, Corner first, int step) {
    const Sizes size = layer->size;
    local Stage *stage = &space->stages[RING_SLOT(step)];
    if (step * DEPTH < size.inputs) {
        EACH_IN_PANEL(at, COLUMNS * WEIGHT_WIDTH) {
            int column = min(first.column + at / (8 * WEIGHT_WIDTH) * 8 + (at & 7), size.columns - 1);
            int piece = step * WEIGHT_WIDTH + (at >> 3) % WEIGHT_WIDTH;
            copy_piece(stage->weights + at, weight_piece(layer, column, piece), piece < size.width);
        }
        EACH_IN_PANEL(at, ROWS * DEPTH / 8) {
            int row = first.row + at / (DEPTH / 8), depth = step * DEPTH + at % (DEPTH / 8) * 8;
            global const X *from = layer->x + size.x.offset + min(row, size.rows - 1) * size.x.stride + depth;
            local OperandPiece *to = stage->x + swizzled_index(X_WIDTH, at / (DEPTH / 8), at % (DEPTH / 8));
            copy_operand_piece(to, (global const OperandPiece *)from, row < size.rows && depth < size.inputs);
        }
        EACH_IN_PANEL(at, STAGE_SCALES) {
            int column = min(first.column + at % COLUMNS, size.columns - 1);
            int depth = step * DEPTH + at / COLUMNS * SCALE_DEPTH;
            copy_scale(stage->scales + at, weight_scale(layer, column, depth), depth < size.inputs);
        }
    }
    commit_copies();
}

INLINE void multiply_stage(Sums sums[ROW_TILES][COLUMN_TILES], local const Stage *stage, CodeTable table, int step) {
    EACH(tile, DEPTH_TILES) {
        int depth = 16 * (depth_group() * DEPTH_TILES + tile);
        local const Scale *scales = stage->scales + depth / SCALE_DEPTH * COLUMNS;
        Panel weights = {stage->weights, scales, WEIGHT_WIDTH, false, is_second_step(step * DEPTH + depth), table};
        Left x[ROW_TILES];
        EACH(r, ROW_TILES) x[r] = load_left(stage->x, X_WIDTH, own_row() + r * TILE_ROWS, depth);
        EACH(c, COLUMN_TILES) {
            Right weight = load_right_transposed(weights, own_column() + 16 * c, depth);
            EACH(r, ROW_TILES) multiply_add(&sums[r][c], &x[r], &weight);
        }
    }
}

INLINE void write_results(const Layer *layer, local Workspace *space, Corner first,
                          Sums sums[ROW_TILES][COLUMN_TILES]) {
    barrier(CLK_LOCAL_MEM_FENCE);  // the sums take the stages' place
    EACH(r, ROW_TILES) EACH(c, COLUMN_TILES) EACH_HELD(i, j) {
        int row = depth_group() * ROWS + own_row() + r * TILE_ROWS + held_row(i);
        space->sums[row][own_column() + 16 * c + held_column(j)] = sums[r][c].at[i][j];
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    const int row_cells = COLUMNS / (8 * BANDS);
    SHARED(cell, ROWS * row_cells) {
        int row = cell / row_cells, column = cell % row_cells * 8 * BANDS;
        float8 bands[BANDS];
        UNROLL for (int band = 0; band < BANDS; band++) {
            bands[band] = 0;
            EACH(group, DEPTH_GROUPS)
                bands[band] += *(local const float8 *)&space->sums[group * ROWS + row][column + 8 * band];
        }
        row += first.row;
        write_band(layer, row, first.column + column, bands, prepared_factor(layer, row));
    }
}

INLINE void multiply_block(const Layer *layer, local Workspace *space, Corner first) {
    Sums sums[ROW_TILES][COLUMN_TILES];
    EACH(r, ROW_TILES) EACH(c, COLUMN_TILES) EACH_HELD(i, j) sums[r][c].at[i][j] = 0;

    EACH(step, STAGES - 1) start_stage(layer, space, first, step);
    const CodeTable table = layer_table(layer, (local TableSpace *)(space->stages + STAGES), WORK_GROUP);
    for (int step = 0; step * DEPTH < layer->size.inputs; step++) {
        ADVANCE_RING(start_stage(layer, space, first, step + STAGES - 1));
        multiply_stage(sums, &space->stages[RING_SLOT(step)], table, step);
    }
    write_results(layer, space, first, sums);
}
