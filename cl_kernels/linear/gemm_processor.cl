// gemm.cl for a processor, where a work-group is one work-item on one core.
//
// It makes ROWS x COLUMNS sums, DEPTH inputs at a time. Those weights are decoded once, into floats that stay in the
// first cache. Then each TILE_ROWS rows of x pass them, with their sums of 16 columns in the vector registers.

#include "linear/layer.cl"

TAKES(WORK_GROUP, WORK_GROUP == 1);

#define ROWS (ROW_TILES * TILE_ROWS)
#define COLUMNS (COLUMN_TILES * 16)
#define DEPTH (DEPTH_TILES * 16)

typedef struct {
    float16 weights[COLUMN_TILES][DEPTH];
    float8 x[TILE_ROWS][DEPTH / 8];
    float16 sums[ROWS][COLUMN_TILES];
    TableSpace table;
} Workspace;

INLINE Right decode_tile(const Layer *layer, CodeTable table, int column, int depth) {
    Right tile;
    UNROLL for (int i = 0; i < 16; i++)
        tile.rows[i] = (float16)(weight_values(layer, table, column + i, depth),
                                 weight_values(layer, table, column + i, depth + 8));
    return transposed(tile);
}

INLINE void multiply_rows(local Workspace *space, int first_row, int tile, int depths) {
    local const float16 *weights = space->weights[tile];
    float16 sums[TILE_ROWS];
    UNROLL for (int i = 0; i < TILE_ROWS; i++) sums[i] = space->sums[first_row + i][tile];
    _Pragma("unroll 2") for (int depth = 0; depth < depths; depth++) UNROLL for (int i = 0; i < TILE_ROWS; i++)
        sums[i] += ((local const float *)space->x[i])[depth] * weights[depth];
    UNROLL for (int i = 0; i < TILE_ROWS; i++) space->sums[first_row + i][tile] = sums[i];
}

INLINE void multiply_block(const Layer *layer, local Workspace *space, Corner first) {
    const Sizes size = layer->size;
    const int rows = min(ROWS, size.rows - first.row), tiles = min(COLUMNS, size.columns - first.column) / 16;
    const CodeTable table = layer_table(layer, &space->table, WORK_GROUP);
    EACH(row, ROUND_UP(rows, TILE_ROWS)) EACH(tile, tiles) space->sums[row][tile] = 0;

    for (int depth = 0; depth < size.inputs; depth += DEPTH) {
        const int depths = min(DEPTH, size.inputs - depth);
        EACH(tile, tiles) EACH(along, CEIL_DIV(depths, 16))
            *(local Right *)&space->weights[tile][16 * along] =
                decode_tile(layer, table, first.column + 16 * tile, depth + 16 * along);
        for (int row = 0; row < rows; row += TILE_ROWS) {
            EACH(i, TILE_ROWS) {
                global const X *x = layer->x + size.x.offset + (first.row + min(row + i, rows - 1)) * size.x.stride;
                EACH(piece, CEIL_DIV(depths, 8)) space->x[i][piece] = LOAD8(X, x, depth + 8 * piece);
            }
            EACH(tile, tiles) multiply_rows(space, row, tile, depths);
        }
    }

    EACH(row, rows) EACH(cell, tiles * 2 / BANDS) {
        float8 bands[BANDS];
        EACH(band, BANDS) bands[band] = ((local const float8 *)space->sums[row])[cell * BANDS + band];
        const float factor = prepared_factor(layer, first.row + row);
        write_band(layer, first.row + row, first.column + 8 * BANDS * cell, bands, factor);
    }
}
