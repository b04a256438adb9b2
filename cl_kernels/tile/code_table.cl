// Codes that stand for the entries of a table (FORMAT table4 or table8). This is a part of pieces.cl.
//
// The table has a Pair for each value of a byte: the entries of its two nibbles, or that of the byte and a zero.
// So one read of local memory decodes two 4-bit codes. With TABLE_COPIES copies side by side, lanes that read
// different Pairs meet less often in a bank, and with one copy for each lane they never do.
//
// A processor has a faster way, TABLE_IN_VECTOR: it holds 16 entries in a vector, and permutes that.

#ifndef TABLE_COPIES
#define TABLE_COPIES 1
#define TABLE_IN_VECTOR 0
#endif
TAKES(TABLE_COPIES, TABLE_COPIES == 1 || (TABLE_COPIES % 4 == 0 && sizeof(OPERAND) == 2));
TAKES(TABLE_IN_VECTOR, !TABLE_IN_VECTOR || (HAS_TABLE && PACK == 4));

#define TABLE_PAIRS (HAS_TABLE ? 256 : 0)
#define LOCAL_PAIRS (TABLE_IN_VECTOR ? 0 : TABLE_PAIRS * TABLE_COPIES)

// Two OPERANDs, as bits.
#define PAIR_OF_f16 uint
#define PAIR_OF_bf16 uint
#define PAIR_OF_f32 uint2
typedef PASTE(PAIR_OF_, OPERAND) Pair;

typedef struct {
    Pair pairs[MAX(LOCAL_PAIRS, 1)];
} __attribute__((aligned(16))) TableSpace;

// Defined for each way:
//
//   stage_table(from, space, work_items)   The whole work-group calls it, and passes a barrier before it looks up.
//   look_up8(table, piece, part)           eight neighbouring columns
//   look_up_pair(table, words, part)       two neighbouring columns, from two words of a piece

#if TABLE_IN_VECTOR
typedef struct {
    float16 entries;
} CodeTable;

INLINE CodeTable stage_table(global const Pair *from, local TableSpace *space, int work_items) {
    global const OPERAND *halves = (global const OPERAND *)from;
    const CodeTable table = {(float16)(LOAD8(OPERAND, halves, 0).even, LOAD8(OPERAND, halves, 8).even,
                                   LOAD8(OPERAND, halves, 16).even, LOAD8(OPERAND, halves, 24).even)};
    return table;
}

// Compilers make one permutation of these subscripts, but not of the built-in `shuffle`, nor with AVX2 of 16 entries.
INLINE float8 permute(float8 t, uint8 c) {
    return (float8)(t[c.s0], t[c.s1], t[c.s2], t[c.s3], t[c.s4], t[c.s5], t[c.s6], t[c.s7]);
}

INLINE float8 look_up8(CodeTable table, Piece piece, int part) {
    const uint8 codes = piece.s00112233 >> ((uint8)(0, 4, 0, 4, 0, 4, 0, 4) + 8 * part);
    return select(permute(table.entries.lo, codes & 7), permute(table.entries.hi, codes & 7), codes << 28);
}
#else
typedef struct {
    local const TableSpace *space;
    uint own_copy;  // in bytes
} CodeTable;

INLINE CodeTable stage_table(global const Pair *from, local TableSpace *space, int work_items) {
    for (int at = get_local_id(0); at < TABLE_PAIRS; at += work_items) {
        const Pair pair = from[at];
        if (TABLE_COPIES == 1) space->pairs[at] = pair;
        // Neighbours start at different copies, and so in different banks.
        const uint fours = MAX(TABLE_COPIES / 4, 1), first = at * fours / 8;
        UNROLL for (uint four = 0; four < TABLE_COPIES / 4; four++)
            ((local uint4 *)space)[at * fours + (first + four) % fours] = *(const uint *)&pair;
    }
    const CodeTable table = {space, get_local_id(0) % TABLE_COPIES * sizeof(Pair)};
    return table;
}

INLINE Pair pair_for_byte(CodeTable table, uint words, int byte) {
    const uint offset = (words >> 8 * byte & 255) * (uint)(TABLE_COPIES * sizeof(Pair)) | table.own_copy;
    return *(local const Pair *)((local const char *)table.space + offset);
}

#define FIRST_HALVES_f16(a, b) ((a) | (b) << 16)
#define FIRST_HALVES_bf16 FIRST_HALVES_f16
#define FIRST_HALVES_f32(a, b) (uint2)((a).x, (b).x)

INLINE Pair look_up_pair(CodeTable table, uint words, int part) {
    if (PACK == 4) return pair_for_byte(table, words, part);
    return PASTE(FIRST_HALVES_, OPERAND)(pair_for_byte(table, words, part), pair_for_byte(table, words, part + 2));
}

#define JOIN_PAIRS_f16(...) (uint4)(__VA_ARGS__)
#define JOIN_PAIRS_bf16 JOIN_PAIRS_f16
#define JOIN_PAIRS_f32(...) as_float8((uint8)(__VA_ARGS__))

INLINE OperandPiece look_up_piece(CodeTable table, Piece piece, int part) {
    const uint4 words = *(const uint4 *)&piece;
    return PASTE(JOIN_PAIRS_, OPERAND)(look_up_pair(table, words.x, part), look_up_pair(table, words.y, part),
                                       look_up_pair(table, words.z, part), look_up_pair(table, words.w, part));
}

INLINE float8 look_up8(CodeTable table, Piece piece, int part) {
    return WIDEN8(OPERAND, look_up_piece(table, piece, part));
}
#endif
