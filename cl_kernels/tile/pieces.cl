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
// FORMAT is f16, bf16 or f32, one value a word; or one of these, with PACK codes in a 16-bit word:
//
//     u8, u4            integers                     (unpacked - zero) * step, by the row's Scale
//     table8, table4    code_table.cl, if HAS_TABLE  (entry - zero) * step
//     e4m3, e5m2, e2m1  floats, without HAS_ZERO     unpacked * GAIN * step
//
// Code `part` of word w is the piece's column 8 * part + w, so one shift and one mask turn a register of
// words into eight neighbouring columns. Only in table4 do the neighbours share a byte instead: see code_shift.
//
// WORD is the type that words unpack to. OPERAND is the type that products are made in.

#include "include/defines.cl"

TAKES_TYPE(WORD);
TAKES_TYPE(OPERAND);
TAKES(PACK, PACK == 1 || PACK == 2 || PACK == 4);
TAKES_FLAG(HAS_TABLE);
TAKES_FLAG(HAS_ZERO);

#define QUANTISED (PACK > 1)
#define INTEGERS (HAS_ZERO && !HAS_TABLE)
#define PIECE_COLUMNS (8 * PACK)

typedef PASTE(WORD, x8) Piece;
typedef PASTE(OPERAND, x8) OperandPiece;
typedef struct __attribute__((aligned(2 * sizeof(OPERAND)))) {
    OPERAND step, zero;  // without HAS_ZERO, the place of `zero` may hold a second step
} Scale;

#include "tile/code_table.cl"

typedef struct {
    local const Piece *pieces;
    local const Scale *scales;  // one a row, if QUANTISED
    int width;                  // pieces a row
    bool swizzled;
    bool second_step;  // of each Scale
    CodeTable table;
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

// Where code `part` of the first or second of two words lies in their 32 bits.
INLINE int code_shift(int word, int part) {
    return HAS_TABLE && PACK == 4 ? 8 * part + 4 * word : 16 * word + 16 / PACK * part;
}

// Pairs of words to pairs of f16. An integer code c becomes 1024 + c, whose mantissa is just c. A float's
// exponent goes to the low end of f16's. So an e4m3 code becomes 1/256 of its value, which its step makes up for.
// An e2m1 code becomes 1/16384 of it, which would leave a step too little range: hence GAIN.
#define INTEGER_BIAS 1024
#define UNPACK_u8(words, part) (((words) >> 8 * (part) & 0x00ff00ffu) | 0x64006400u)
#define UNPACK_u4(words, part) (((words) >> 4 * (part) & 0x000f000fu) | 0x64006400u)
#define UNPACK_e5m2(words, part) ((words) << (8 - 8 * (part)) & 0xff00ff00u)
#define UNPACK_e4m3(words, part) \
    ((UNPACK_e5m2(words, part) & 0x80008000u) | (UNPACK_e5m2(words, part) & 0x7f007f00u) >> 1)
#define SPREAD_SIGNS(bytes) (((bytes) & 0x80808080u) | ((bytes) >> 3 & 0x7f7f7f7fu))  // two parts share this
#define UNPACK_e2m1(words, part) (SPREAD_SIGNS((words) << (4 - (part) % 2 * 4)) << (8 - (part) / 2 * 8) & 0x8e008e00u)
#define UNPACK_table8(words, part) (words)  // these are looked up instead
#define UNPACK_table4(words, part) (words)
#define UNPACK_f16(words, part) (words)
#define UNPACK_bf16(words, part) (words)
#define UNPACK_f32(words, part) (words)
#define UNPACK(words, part) PASTE(UNPACK_, FORMAT)(words, part)

#define GAIN (PACK == 4 && !HAS_ZERO ? 16384.0f : 1.0f)
#define GAIN_PAIR 0x74007400u  // 16384, twice

// Unpacked floats, or vectors of them, to what they stand for. That is the product of the first two of these.
#define CENTRED(values, scale) (HAS_ZERO ? (values) - WIDEN(OPERAND, (scale).zero) : (values))
#define STEP_OF(scale) (GAIN * WIDEN(OPERAND, (scale).step))
#define RESCALE(values, scale) (QUANTISED ? CENTRED(values, scale) * STEP_OF(scale) : (values))

INLINE float8 unpack8(CodeTable table, Piece piece, int part) {
    return HAS_TABLE ? look_up8(table, piece, part) : WIDEN8(WORD, UNPACK(piece, part));
}

// For formats without a table.
INLINE float8 decode8(Piece piece, int part, Scale scale) { return RESCALE(WIDEN8(WORD, UNPACK(piece, part)), scale); }

// The bits of an f16 Scale, with the step that applies in the low half.
INLINE uint with_step(uint scale, bool second_step) { return !HAS_ZERO && second_step ? scale >> 16 : scale; }

INLINE Scale scale_of(Panel panel, int row) {
    Scale scale = {0, 0};
    if (HAS_ZERO) scale = panel.scales[row];
    if (QUANTISED && !HAS_ZERO) scale.step = ((local const OPERAND *)(panel.scales + row))[panel.second_step];
    return scale;
}

// Eight values from a column that is a multiple of eight.
INLINE float8 panel_values(Panel panel, int row, int column) {
    const Piece piece = panel.pieces[panel_index(panel, row, column / PIECE_COLUMNS)];
    const float8 values = unpack8(panel.table, piece, column / 8 % PACK);
    const Scale scale = scale_of(panel, row);
    return RESCALE(values, scale);
}

// For formats without a table.
INLINE float panel_value(Panel panel, int row, int column) {
    local const Piece *piece = panel.pieces + panel_index(panel, row, column / PIECE_COLUMNS);
    const float value = WIDEN(WORD, (WORD)UNPACK(((local const WORD *)piece)[column & 7], column / 8 % PACK));
    const Scale scale = scale_of(panel, row);
    return RESCALE(value, scale);
}

INLINE OPERAND operand_at(local const OperandPiece *pieces, int width, int row, int column) {
    return ((local const OPERAND *)(pieces + swizzled_index(width, row, column >> 3)))[column & 7];
}
