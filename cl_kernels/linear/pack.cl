// Packs some rows of a weight matrix into pieces (tile/pieces.cl). A work-item does one piece.
//
//   source  [rows, inputs] of SOURCE; or codes, which are bytes, or two a byte with the low nibble first
//
// Row r is output `first + r`. In a gated layer, bands of 8 outputs from the two halves alternate. Floats are
// multiplied by their output's multiplier.

#include "linear/codes.cl"

kernel void pack_weights(global const SOURCE *source, global const float *multipliers, global Piece *weights,
                         int rows, int inputs, int width, int first, int half_outputs, int sign_bit) {
    int row = get_global_id(0) / width, piece = get_global_id(0) % width;
    if (row >= rows) return;
    int output = first + row;
    if (half_outputs) {
        int within = output % half_outputs;
        output = within / 8 * 16 + output / half_outputs * 8 + within % 8;
    }
    global Piece *to = weights + (size_t)(output / 8) * width * 8 + piece_index(width, output % 8, piece);
    size_t start = (size_t)row * inputs;
    if (QUANTISED) {
        for (int pair = 0; pair < 4; pair++) {
            uint codes = 0;
            for (int part = 0; part < PACK; part++) for (int word = 0; word < 2; word++) {
                int column = piece * PIECE_COLUMNS + 8 * part + 2 * pair + word;
                if (column >= inputs) continue;
                codes |= (code_at((global const uchar *)source, start + column) ^ sign_bit) << code_shift(word, part);
            }
            ((global uint *)to)[pair] = codes;
        }
    } else {
        float values[8];
        UNROLL for (int i = 0; i < 8; i++)
            values[i] = 8 * piece + i < inputs ? LOAD(SOURCE, source, start + 8 * piece + i) : 0;
        *to = NARROW8(WORD, vload8(0, values) * multipliers[first + row]);
    }
}
