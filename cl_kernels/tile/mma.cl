// The back end for NVIDIA's mma.sync, 32 lanes. Tiles are 16 x 16, made of four 8 x 8 blocks.
//
// In each block, lane l holds row l / 4 and the two columns from 2 * (l % 4); an operand's pair is one
// register. The instructions come from mma_ptx.cl or mma_emulated.cl.

#include "tile/tile.cl"

TAKES(LANES, LANES == 32);

#define HELD_ROWS 2
#define HELD_COLUMNS 4
#define COLUMN_OFFSET(j) ((j) / 2 * 8 + (j) % 2)

typedef struct {
    float at[2][4];
} Sums;
typedef uint4 Left;   // top left, bottom left, top right, bottom right
typedef uint4 Right;  // the same order, but each block transposed: a register's pair runs along the depth

INLINE int held_row(int i) { return (lane() >> 2) + 8 * i; }
INLINE int held_column(int j) { return 2 * (lane() & 3) + COLUMN_OFFSET(j); }

INLINE float row_max(float x) {
    x = fmax(x, lane_exchange(x, 1));
    return fmax(x, lane_exchange(x, 2));
}

INLINE float row_sum(float x) {
    x += lane_exchange(x, 1);
    return x + lane_exchange(x, 2);
}

// Tiles start at a multiple of 16, so a lane's part of the index does not depend on the tile.
INLINE int tile_piece(int width, bool swizzled, int row, int piece, int lane_row, int lane_piece) {
    if (swizzled) return (swizzled_index(width, lane_row, lane_piece) ^ (piece & 7)) + row * width + (piece & ~7) * 8;
    return piece_index(width, lane_row, lane_piece) + row * width + piece * 8;
}

INLINE Left load_left(local const OperandPiece *pieces, int width, int row, int column) {
    return load_blocks(pieces, tile_piece(width, true, row, column / 8, lane() & 15, lane() >> 4), false);
}

// Two neighbouring columns, from two words of a piece. The last two operands have a half for each.
INLINE uint decode_pair(CodeTable table, uint words, int part, uint zeros, uint steps) {
    if (HAS_TABLE) {
        const uint offsets = subtract_pairs(0, multiply_pairs(zeros, steps));
        return multiply_add_pairs(look_up_pair(table, words, part), steps, offsets);
    }
    const uint pair = HAS_ZERO ? centre_integers(words, part, zeros) : UNPACK(words, part);
    return multiply_pairs(GAIN != 1 ? multiply_pairs(pair, GAIN_PAIR) : pair, steps);
}

// One block of codes holds the left and the right block of the tile. `low` and `high` are the rows of a
// register's two halves.
INLINE uint2 dequantise(Panel panel, uint words, int column, int low, int high) {
    int part = column / 8 % PACK;
    uint first = with_step(*(local const uint *)(panel.scales + low), panel.second_step);
    uint second = with_step(*(local const uint *)(panel.scales + high), panel.second_step);
    uint steps = low_halves(first, second), zeros = high_halves(first, second);
    return (uint2)(decode_pair(panel.table, words, part, zeros, steps),
                   decode_pair(panel.table, words, part + 1, zeros, steps));
}

INLINE int right_piece(Panel panel, int row, int column, int lane_row, int lane_piece) {
    return tile_piece(panel.width, panel.swizzled, row, column / PIECE_COLUMNS, lane_row, lane_piece);
}

INLINE Right load_right(Panel panel, int row, int column) {
    if (!QUANTISED) return load_blocks(panel.pieces, right_piece(panel, row, column, lane() & 15, lane() >> 4), true);
    uint2 words = load_two_blocks(panel.pieces, right_piece(panel, row, column, lane() & 15, 0), true);
    int held = row + held_column(0);
    uint2 top = dequantise(panel, words.x, column, held, held + 1);
    uint2 bottom = dequantise(panel, words.y, column, held + 8, held + 9);
    return (Right)(top.x, bottom.x, top.y, bottom.y);
}

INLINE Right load_right_transposed(Panel panel, int row, int column) {
    if (!QUANTISED) {
        int lane_row = (lane() & 7) + (lane() >> 4) * 8;
        return load_blocks(panel.pieces, right_piece(panel, row, column, lane_row, lane() >> 3 & 1), false);
    }
    uint2 words = load_two_blocks(panel.pieces, right_piece(panel, row, column, lane() & 15, 0), false);
    int held = row + held_row(0);
    uint2 left = dequantise(panel, words.x, column, held, held);
    uint2 right = dequantise(panel, words.y, column, held + 8, held + 8);
    return (Right)(left, right);
}

INLINE Left to_left(Sums s) {
    return (Left)(pack_pair(s.at[0][0], s.at[0][1]), pack_pair(s.at[1][0], s.at[1][1]),
                  pack_pair(s.at[0][2], s.at[0][3]), pack_pair(s.at[1][2], s.at[1][3]));
}

INLINE void multiply_add(Sums *sums, const Left *left, const Right *right) {
    mma_16x8x16(&sums->at[0][0], &sums->at[1][0], *left, right->lo);
    mma_16x8x16(&sums->at[0][2], &sums->at[1][2], *left, right->hi);
}
