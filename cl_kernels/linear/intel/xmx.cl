// strip.cl's products on the matrix units. A code c becomes the f16 (c - zero) * step, two to an instruction.
//
// The zero point is taken from each code, and not from the sums: beside one large x, the others would be lost
// in a sum of x * (1024 + c).

#include "tile/half_pairs.cl"
#include "tile/xmx_rows.cl"
#include "linear/intel/layer.cl"

#define NARROWS_X 1

typedef VECTOR(float, TILE_ROWS) Sums;
typedef PASTE(XmxLeft, TILE_ROWS) Left;

#if LANES == 8
#define read_tile(at) as_int8(read_global_ints8(at))
#else
#define read_tile(at) as_short8(read_global_shorts8(at))
#endif

INLINE void set_left(Left *left, int row, const float values[HELD]) {
    const ushort2 narrowed = {NARROW(OPERAND, values[0]), NARROW(OPERAND, values[HELD - 1])};
    ((XmxLeft1 *)left)[row] = HELD == 2 ? as_int(narrowed) : as_short(narrowed.x);
}

// Each is a pair of equal f16.
typedef struct {
    uint step, zero;
} Decoder;

INLINE Decoder decoder_of(uint scale) {
    const Decoder decoder = {(scale & 0xffff) * 0x10001, (scale >> 16) * 0x10001};
    return decoder;
}

// Under the exponent of 1024, an integer code in a half's lowest bits makes 1024 + c. The nibble above makes
// 64 + c under the exponent of 64, which saves shifting it.
INLINE uint raise_pair(uint word, int part) {
    const bool upper = PACK == 4 && part % 2;
    const uint mask = ((1u << CODE_BITS) - 1) * 0x10001 << 4 * upper;
    return (word >> CODE_BITS * (part - upper) & mask) | (upper ? 0x54005400u : 0x64006400u);
}

INLINE void multiply_tiles(Sums sums[COLUMN_TILES][ROW_TILES], const Left left[ROW_TILES], const uint *words,
                           CodeTable table, const Decoder decoders[COLUMN_TILES]) {
    EACH(c, COLUMN_TILES) {
        uint8 pairs;
        EACH(p, 8) {
            const uint word = words[c * TILE_WORDS + p / PACK];
            pairs[p] = INTEGERS ? raise_pair(word, p % PACK) : unpack_slots(table, word, p % PACK);
        }
        int8 right = as_int8(pairs);
        if (HAS_ZERO) right = scale_pairs(pairs, decoders[c].zero, decoders[c].step, INTEGERS && PACK == 4);
        if (QUANTISED && !HAS_ZERO) right = scale_floats(pairs, decoders[c].step);
        EACH(r, ROW_TILES) sums[c][r] = PASTE(multiply_rows, TILE_ROWS)(left[r], right, sums[c][r]);
    }
}
