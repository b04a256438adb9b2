// How the operands of a layer (linear/layer.cl) lie in memory for Intel's subgroups: each tile is a block read,
// and arrives as dpas wants it.
//
//   weights  [strip][depth / 16][COLUMN_TILES][TILE_WORDS][LANES] words of 32 bits
//   scales   [strip][depth / SCALE_SPAN][STRIP], after the Pairs of any table
//   x        [row / 8][depth / 16][8 rows][16 slots], after prepare.cl
//
// A strip is 32 columns, and a lane has one column of each of its tiles. The depth is padded with zeros to a
// multiple of 64. Slots are dpas's order of a tile's depth. A word has PACK pairs of slots, which lie in it
// as the pairs of neighbouring columns do in 32 bits of a piece (tile/pieces.cl).

#include "include/defines.cl"
#include "tile/pieces.cl"

TAKES(LANES, LANES == 8 || LANES == 16);
TAKES(WORD, sizeof(WORD) == 2);

#define STRIP 32
#define COLUMN_TILES PASTE(TILES_OF_, LANES)  // STRIP / LANES, as a token that names can be made of
#define TILES_OF_8 4
#define TILES_OF_16 2
#define TILE_WORDS (8 / PACK)
#define CODE_BITS (16 / PACK)
#define HELD (16 / LANES)  // neighbouring slots of a row of x that one lane holds

// A block read gives lane l the depths l, l + LANES of a row, and dpas takes its slots HELD * l, HELD * l + 1.
INLINE int slot_depth(int slot) { return slot / HELD + slot % HELD * LANES; }
INLINE int slot_word(int slot) { return slot / 2 / PACK; }
INLINE int slot_shift(int slot) { return code_shift(slot % 2, slot / 2 % PACK); }

INLINE int depth_tiles(int width) { return width * PACK / 2; }

// Of a column's first word in this tile of its depth. The next ones are LANES apart.
INLINE size_t word_index(int width, uint column, int tile) {
    const size_t tiles = ((size_t)(column / STRIP) * depth_tiles(width) + tile) * COLUMN_TILES;
    return (tiles + column % STRIP / LANES) * TILE_WORDS * LANES + column % LANES;
}
