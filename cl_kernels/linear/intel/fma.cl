// strip.cl's products in f32, for GPUs without matrix units. All lanes multiply by the same x, which an
// instruction reads from one lane's register at no cost.

#include "linear/intel/layer.cl"

TAKES(ROW_TILES, ROW_TILES == 1 && LANES == 8);  // the sums of more rows would spill

#define NARROWS_X 0

typedef struct {
    float at[TILE_ROWS];
} Sums;
typedef struct {
    float at[TILE_ROWS][HELD];
} Left;

INLINE void set_left(Left *left, int row, const float values[HELD]) { EACH(i, HELD) left->at[row][i] = values[i]; }

INLINE Left read_tile(global const X *at) {
    const uint8 rows = read_global_ints8(at);
    Left left;
    EACH(row, TILE_ROWS) EACH(i, HELD) left.at[row][i] = WIDEN(OPERAND, as_ushort2(rows[row])[i]);
    return left;
}

// An integer c in a float's bits from 12 on makes 2048 + c under the exponent of 2048, and one from 16 on makes
// 128 + c under that of 128. Then (c - zero) * step is one fma, and exact: no product has more than 24 bits.
typedef struct {
    float step, offset, upper_offset;
} Decoder;

INLINE Decoder decoder_of(uint scale) {
    const float step = GAIN * as_half2(scale).x, zero = (float)as_half2(scale).y - INTEGERS * INTEGER_BIAS;
    const Decoder decoder = {step, -(INTEGERS ? 2048 + zero : zero) * step, -(128 + zero) * step};
    return decoder;
}

INLINE float decode(CodeTable table, uint word, int slot, Decoder decoder) {
    if (!INTEGERS) {
        const float value = WIDEN(WORD, as_ushort2(unpack_slots(table, word, slot / 2 % PACK))[slot % 2]);
        return HAS_TABLE ? fma(value, decoder.step, decoder.offset) : QUANTISED ? value * decoder.step : value;
    }
    const int upper = slot_shift(slot) % 8, byte = slot_shift(slot) - upper;
    const uint moved = byte < 12 ? word << (12 - byte) : word >> (byte - 12);
    const uint raised = (moved & ((1u << CODE_BITS) - 1) << (12 + upper)) | as_uint(upper ? 128.0f : 2048.0f);
    return fma(as_float(raised), decoder.step, upper ? decoder.upper_offset : decoder.offset);
}

INLINE void multiply_tiles(Sums sums[COLUMN_TILES][ROW_TILES], const Left left[ROW_TILES], const uint *words,
                           CodeTable table, const Decoder decoders[COLUMN_TILES]) {
    EACH(c, COLUMN_TILES) EACH(slot, 16) {
        const float weight = decode(table, words[c * TILE_WORDS + slot_word(slot)], slot, decoders[c]);
        EACH(row, TILE_ROWS) {
            const float x = sub_group_broadcast(left->at[row][slot % HELD], slot / HELD);
            sums[c]->at[row] = fma(x, weight, sums[c]->at[row]);
        }
    }
}
