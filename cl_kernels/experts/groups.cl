// Pairs (choices.cl) grouped by expert, for GEMM. Each pair has a row, and an expert's rows are neighbours.
//
//   pair_rows  [tokens * top_k]
//   blocks     [experts + pairs / block_rows] of Block, for a GEMM whose work-groups have `block_rows` rows
//
// Where an expert's rows and blocks start follows from one number, that of the pairs of lower experts. That
// leaves gaps, but experts can be grouped each by itself, and the room is known before the choices are.

#include "experts/choices.cl"

#define ROW_MULTIPLE 8  // Intel's prepared rows lie in tiles of eight

typedef struct {
    int expert;
    int first_row, rows;  // all of the expert's
    int index;            // among its blocks. In a gap, it lies past the last that has a row.
} __attribute__((aligned(16))) Block;

// The first of an expert's runs of `size` rows. Each expert leaves room for one run that is not full.
INLINE int first_run(int expert, int lower_pairs, int size) { return lower_pairs / size + expert; }
