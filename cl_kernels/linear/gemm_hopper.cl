// A linear layer (layer.cl) for many rows on Hopper. x is of type OPERAND, in whole pieces (see prepare.cl).
//
// A work-group takes tiles of 128 x COLUMNS sums one after another. Its first warpgroup only copies x and
// the weights, through a ring of stages that are 64 deep, running ahead into the next tile. The other two
// multiply 64 rows each.

#include "tile/hopper.cl"
#include "linear/layer.cl"

#define ROWS 128
#define COLUMNS (COLUMN_TILES * 16)
#define DEPTH 64
#define WIDTH (DEPTH / 8)
#define PANEL_TURN (WARPGROUP / WIDTH)  // rows that the warpgroup copies at once

typedef struct {
    OperandPiece x[STAGES][ROWS * WIDTH];
    Piece weights[STAGES][COLUMNS * WIDTH];
    Signals ring[STAGES];
} __attribute__((aligned(1024))) Workspace;

INLINE void copy_tile(const Layer *layer, local Workspace *space, int first_row, int first_column, uint *use) {
    const Sizes size = layer->size;
    const int row = first_row + work_item() / WIDTH, x_piece = work_item() % WIDTH;
    const int column = first_column + work_item() / (8 * WIDTH) * 8 + work_item() % 8;
    const int weight_piece_at = work_item() / 8 % WIDTH;
    global const OperandPiece *x =
        (global const OperandPiece *)(layer->x + size.x.offset + row * size.x.stride) + x_piece;
    global const Piece *weights = weight_piece(layer, column, weight_piece_at);
    for (int piece = 0; 8 * piece < size.inputs; piece += WIDTH, ++*use) {
        local OperandPiece *x_stage = space->x[*use % STAGES] + swizzled_index(WIDTH, work_item() / WIDTH, x_piece);
        local Piece *weight_stage = space->weights[*use % STAGES] + work_item();
        await_free(space->ring, STAGES, *use);
        UNROLL for (int skip = 0; skip < COLUMNS; skip += PANEL_TURN)
            copy_piece(weight_stage + skip * WIDTH, weights + (skip * size.width + 8 * piece),
                       column + skip < size.columns && weight_piece_at + piece < size.width);
        UNROLL for (int skip = 0; skip < ROWS; skip += PANEL_TURN)
            copy_operand_piece(x_stage + skip * WIDTH, x + (skip / 8 * (int)size.x.stride + piece),
                               row + skip < size.rows && 8 * (x_piece + piece) < size.inputs);
        arrive_after_copies(&space->ring[*use % STAGES].full);
    }
}

// Each of the four lanes that share a row ends up with whole bands.
INLINE void write_tile(const Layer *layer, const Sums *sums, int first_row, int first_column, const float *factors) {
    EACH(i, HELD_ROWS) UNROLL for (int first_block = 0; first_block < 2 * COLUMN_TILES; first_block += 4 * BANDS) {
        float8 bands[BANDS];
        EACH(band, BANDS) {
            uint even[4], odd[4];
            EACH(to_lane, 4) {
                int block = first_block + to_lane * BANDS + band;
                even[to_lane] = as_uint(sums[block / 2].at[i][block % 2 * 2]);
                odd[to_lane] = as_uint(sums[block / 2].at[i][block % 2 * 2 + 1]);
            }
            bands[band].even = as_float4(trade_blocks(even));
            bands[band].odd = as_float4(trade_blocks(odd));
        }
        const int column = first_column + 8 * (first_block + (lane() & 3) * BANDS);
        write_band(layer, first_row + held_row(i), column, bands, factors[i]);
    }
}

INLINE void multiply_tile(const Layer *layer, local Workspace *space, int consumer, Sums *sums, uint *use) {
    for (int depth = 0; depth < layer->size.inputs; depth += DEPTH, ++*use) {
        Operand x = rows_along_depth(space->x[*use % STAGES] + consumer * 64 * WIDTH, WIDTH, true);
        Operand weights = rows_along_depth(space->weights[*use % STAGES], WIDTH, false);
        await_full(space->ring, STAGES, *use);
        begin_products();
        EACH(tile, DEPTH / 16)
            multiply_panels(sums, COLUMN_TILES, describe(x, 0, 16 * tile), describe(weights, 0, 16 * tile),
                            depth || tile);
        commit_products();
        await_products(1);
        if (depth) release(space->ring, STAGES, *use - 1);
    }
    await_products(0);
    pin_sums(sums, COLUMN_TILES);
    release(space->ring, STAGES, *use - 1);
}

// Work-groups that run together take the same columns, so that the weights are read once.
#define EACH_TILE(row, column)                                                                        \
    for (int tile = get_group_id(0), row, column;                                                     \
         row = tile % CEIL_DIV(size.rows, ROWS) * ROWS, column = tile / CEIL_DIV(size.rows, ROWS) * COLUMNS, \
         column < size.columns;                                                                       \
         tile += get_num_groups(0))

TILE_KERNEL void gemm(LAYER_PARAMETERS) {
    local Workspace space;
    const Layer layer = LAYER;
    if (work_item() == 0) init_ring(space.ring, STAGES);
    barrier(CLK_LOCAL_MEM_FENCE);

    const int consumer = warpgroup() - 1;
    uint use = 0;
    if (consumer < 0) {
        give_up_registers(56);
        EACH_TILE(row, column) copy_tile(&layer, &space, row, column, &use);
        commit_copies();
        await_copies(0);
    } else {
        take_registers(224);
        Sums sums[COLUMN_TILES];
        EACH_TILE(row, column) {
            const int own_row = row + (subgroup() - 4) * 16;
            float factors[HELD_ROWS];  // they arrive during the products
            EACH(i, HELD_ROWS) factors[i] = prepared_factor(&layer, own_row + held_row(i));
            multiply_tile(&layer, &space, consumer, sums, &use);
            write_tile(&layer, sums, own_row, column, factors);
        }
    }
}
