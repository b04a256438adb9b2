// What a work-group of gemm.cl holds in local memory, and who does what.

#include "tile/copy_engine.cl"
#include "linear/layer.cl"

TAKES(ROWS, ROWS % 16 == 0 && ROWS <= 256);
TAKES(DEPTH, DEPTH >= 64 && IS_POWER_OF_2(DEPTH));
TAKES(RING, RING >= 2);
TAKES(SCALE_DEPTH, DEPTH % SCALE_DEPTH == 0);  // no Scale ends inside it
TAKES(WORK_GROUP, WORK_GROUP == 3 * WARPGROUP);
TAKES_FLAG(BULK);  // whether the copy engine fills the stages

#define COLUMNS 128  // 16 for each of the consumers' subgroups
#define CONSUMER_ITEMS (2 * WARPGROUP)
#define ROW_TILES (ROWS / 16)
#define X_WIDTH (DEPTH / 8)
#define WEIGHT_WIDTH (DEPTH / PIECE_COLUMNS)
#define BAND_PIECES (8 * WEIGHT_WIDTH)  // of a stage, which are neighbours in global memory too
#define STAGE_SCALES (QUANTISED ? DEPTH / SCALE_DEPTH * COLUMNS : 0)

// Sums pass through local memory PASS_ROWS at a time. The swizzle spreads a row's bands over the banks, and the
// padding a column.
TAKES(PASS_ROWS, PASS_ROWS % 16 == 0 && ROWS % PASS_ROWS == 0);
#define SWIZZLED(column) ((column) ^ (column) / 32 * 4)

typedef struct {
    OperandPiece x[RING][ROWS * X_WIDTH];
    Piece weights[RING][COLUMNS * WEIGHT_WIDTH];
    Scale scales[RING][MAX(STAGE_SCALES, 4)];
    float sums[PASS_ROWS][COLUMNS + 4];
    TableSpace table;
    RowMap draft;
    Signals ring[RING];
    int is_last;
} __attribute__((aligned(1024))) Workspace;

// The inputs that a work-group multiplies for one block. They begin at a multiple of DEPTH.
typedef struct {
    int begin, end;
} Depths;

INLINE int consumer_item(void) { return work_item() - WARPGROUP & CONSUMER_ITEMS - 1; }
INLINE int own_column(void) { return consumer_item() / LANES * 16; }

// All work-groups finish their blocks at about the same time, and would then wait for memory together. So the last
// steps each fetch some rows of the residual into the last cache, four producers a row.
INLINE void warm_residual(const Layer *layer, Corner first, int steps_left, int producers) {
    const Sizes size = layer->size;
    const int row = producers / 4 * steps_left + work_item() / 4, column = first.column + work_item() % 4 * 32;
    if (layer->residual && row < ROWS && has_band(layer, first.row + row, column))
        warm_line(layer->residual + size.residual.offset + (first.row + row) * size.residual.stride + column / BANDS);
}
