// How matrices lie in memory: the same way in the KV cache, in packed weights and in local memory.
//
// A piece is eight words of one row. A panel stores the pieces of eight rows side by side:
//
//     [row / 8][piece of the row][row % 8][8 words]
//
// Matrix units read such 8 x 8 blocks as they are and without bank conflicts, so copies never shuffle.
//
// Panels that are copied from ordinary rows are swizzled instead, so that one cache line of a row spreads
// over all the banks. Their width is a multiple of eight pieces:
//
//     [row / 8][piece / 8][row % 8][piece % 8 ^ row % 8][8 words]
//
// FORMAT is f16, bf16 or f32, one value a word; or u8, e4m3, e5m2 or u4, with PACK codes in a 16-bit word.
// Code `part` of word w is the piece's column 8 * part + w, so one shift and one mask turn a register of
// words into eight neighbouring columns. A code stands for (unpacked - zero) * step, by its row's Scale.
//
// WORD is the type that words unpack to. OPERAND is the type that products are made in.

#include "include/defines.cl"

TAKES_TYPE(WORD);
TAKES_TYPE(OPERAND);
TAKES(PACK, PACK == 1 || PACK == 2 || PACK == 4);

#define QUANTISED (PACK > 1)
#define PIECE_COLUMNS (8 * PACK)

typedef PASTE(WORD, x8) Piece;
typedef PASTE(OPERAND, x8) OperandPiece;
typedef struct __attribute__((aligned(2 * sizeof(OPERAND)))) {
    OPERAND step, zero;
} Scale;

typedef struct {
    local const Piece *pieces;
    local const Scale *scales;  // one a row, if QUANTISED
    int width;                  // pieces a row
    bool swizzled;
} Panel;

INLINE int piece_index(int width, int row, int piece) { return ((row >> 3) * width + piece) * 8 + (row & 7); }

// Intel's block reads want such panels in whole tiles instead: [row / 8][piece / 2][row % 8][piece % 2]
#ifndef BLOCK_READS
#define BLOCK_READS 0
#endif

INLINE int swizzled_index(int width, int row, int piece) {
    if (BLOCK_READS) return ((row >> 3) * width + (piece & ~1)) * 8 + (row & 7) * 2 + (piece & 1);
    return ((row >> 3) * width + (piece & ~7) + (row & 7)) * 8 + ((piece ^ row) & 7);
}

INLINE int panel_index(Panel panel, int row, int piece) {
    return panel.swizzled ? swizzled_index(panel.width, row, piece) : piece_index(panel.width, row, piece);
}

// Pairs of words to pairs of f16. An integer code c becomes 1024 + c, whose mantissa is just c.
// An e4m3 code becomes 1/256 of its value; the Scale makes up for both.
#define INTEGER_BIAS 1024
#define UNPACK_u8(words, part) (((words) >> 8 * (part) & 0x00ff00ffu) | 0x64006400u)
#define UNPACK_u4(words, part) (((words) >> 4 * (part) & 0x000f000fu) | 0x64006400u)
#define UNPACK_e5m2(words, part) ((words) << (8 - 8 * (part)) & 0xff00ff00u)
#define UNPACK_e4m3(words, part) \
    ((UNPACK_e5m2(words, part) & 0x80008000u) | (UNPACK_e5m2(words, part) & 0x7f007f00u) >> 1)
#define UNPACK_f16(words, part) (words)
#define UNPACK_bf16(words, part) (words)
#define UNPACK_f32(words, part) (words)
#define UNPACK(words, part) PASTE(UNPACK_, FORMAT)(words, part)

INLINE float8 decode8(Piece piece, int part, Scale scale) {
    float8 values = WIDEN8(WORD, UNPACK(piece, part));
    return QUANTISED ? (values - WIDEN(OPERAND, scale.zero)) * WIDEN(OPERAND, scale.step) : values;
}

INLINE Scale scale_of(Panel panel, int row) {
    Scale scale = {0, 0};
    if (QUANTISED) scale = panel.scales[row];
    return scale;
}

// Eight values from a column that is a multiple of eight.
INLINE float8 panel_values(Panel panel, int row, int column) {
    Piece piece = panel.pieces[panel_index(panel, row, column / PIECE_COLUMNS)];
    return decode8(piece, column / 8 % PACK, scale_of(panel, row));
}

INLINE float panel_value(Panel panel, int row, int column) {
    local const Piece *piece = panel.pieces + panel_index(panel, row, column / PIECE_COLUMNS);
    float value = WIDEN(WORD, (WORD)UNPACK(((local const WORD *)piece)[column & 7], column / 8 % PACK));
    Scale scale = scale_of(panel, row);
    return QUANTISED ? (value - WIDEN(OPERAND, scale.zero)) * WIDEN(OPERAND, scale.step) : value;
}

INLINE OPERAND operand_at(local const OperandPiece *pieces, int width, int row, int column) {
    return ((local const OPERAND *)(pieces + swizzled_index(width, row, column >> 3)))[column & 7];
}
