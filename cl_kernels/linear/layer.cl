// What GEMV and GEMM share: a layer's tensors, and the way from sums to results.
//
//   out = gate(x . weights^T + bias) + residual
//
//   x        [rows, inputs]                 out, residual  [rows, outputs]
//   weights  a panel of `columns` rows (tile/pieces.cl), padded with zeros to a multiple of 16
//   scales   [inputs / SCALE_SPAN, columns], if QUANTISED, after the Pairs of any table (tile/code_table.cl)
//
// If GATED, each band of 8 columns is followed by the band that its activation multiplies.
//
// Operands are stored divided by powers of two, to fit f16 (scaling.py). So the sums are multiplied by `factor`,
// by their row's factor if SCALED_ROWS and by their column's if SCALED_COLUMNS, and the results by `out_multiplier`.
//
// GEMV, GEMM and prepare are functions that do one work-group's share. The kernels that call them are in dense/.

#include "tile/tile.cl"

#define BANDS (GATED ? 2 : 1)  // of columns, for one band of outputs
#define SCALE_SPAN (HAS_ZERO ? GROUP_SIZE : 2 * GROUP_SIZE)  // without a zero point, a Scale has two groups' steps

typedef struct {
    long offset, stride;
} Place;

typedef struct {
    Place x, out, residual;
    int rows, inputs, outputs, columns, width;
    int first_row;  // in row_factors
    float epsilon, factor, out_multiplier;
} Sizes;

typedef struct {
    global const X *x;
    global const Piece *weights;
    global const Scale *scales;
    global const float *bias, *norm;  // may be null
    global const float *column_factors;
    global float *row_factors;
    global const RESIDUAL *residual;  // may be null
    global OUT *out;
    Sizes size;
} Layer;

// Where a work-group's block of sums starts.
typedef struct {
    int row, column;
} Corner;

#define LAYER_PARAMETERS                                                                                  \
    global const X *x, global const Piece *weights, global const Scale *scales, global const float *bias, \
    global const float *norm, global const float *column_factors, global float *row_factors,              \
    global const RESIDUAL *residual, global OUT *out, Sizes size
#define LAYER {x, weights, scales, bias, norm, column_factors, row_factors, residual, out, size}

INLINE global const Piece *weight_piece(const Layer *layer, int column, int piece) {
    return layer->weights + (size_t)(column >> 3) * layer->size.width * 8 + piece * 8 + (column & 7);
}

INLINE uint scale_index(uint depth) { return GROUP_SIZE ? depth / MAX(SCALE_SPAN, 1) : 0; }
INLINE bool is_second_step(uint depth) { return !HAS_ZERO && GROUP_SIZE && depth / MAX(GROUP_SIZE, 1) % 2; }

INLINE global const Scale *weight_scale(const Layer *layer, int column, uint depth) {
    return layer->scales + TABLE_PAIRS + (size_t)scale_index(depth) * layer->size.columns + column;
}

// What applies at this depth, of a Scale that spans it.
INLINE Scale read_scale(global const Scale *stored, uint depth) {
    Scale scale = {0, 0};
    if (HAS_ZERO) scale = *stored;
    if (QUANTISED && !HAS_ZERO) scale.step = ((global const OPERAND *)stored)[is_second_step(depth)];
    return scale;
}

INLINE CodeTable layer_table(const Layer *layer, local TableSpace *space, int work_items) {
    return stage_table((global const Pair *)layer->scales, space, work_items);
}

// Eight of a column's weights, from a depth that is a multiple of eight.
INLINE float8 weight_values(const Layer *layer, CodeTable table, int column, uint depth) {
    const Scale scale = read_scale(weight_scale(layer, column, depth), depth);
    const float8 values = unpack8(table, *weight_piece(layer, column, depth / PIECE_COLUMNS), depth / 8 % PACK);
    return RESCALE(values, scale);
}

// Eight elements of a row of `count`, and zeros past its end. If ALIGNED, they are there whole or not at all.
#define DEFINE_ROW_READER(name, Type)                                                          \
    INLINE float8 name(global const Type *from, Place place, int row, int first, int count) {  \
        from += place.offset + row * place.stride;                                             \
        if (ALIGNED) return first < count ? LOAD8(Type, from, first) : 0;                      \
        return LOAD8_RAGGED(Type, from, first, count);                                         \
    }
DEFINE_ROW_READER(read_x, X)
DEFINE_ROW_READER(read_residual, RESIDUAL)

INLINE float sum_of(float8 x) { return (x.s0 + x.s1 + x.s2 + x.s3) + (x.s4 + x.s5 + x.s6 + x.s7); }

// Before a row of x is rounded, it is multiplied by what follows from the sum of these terms: RMSNorm's factor, or
// else, if SCALED_ROWS, the power of two that takes the sum of |x|, and so every x, to under 2^15.
INLINE float8 row_terms(float8 x) { return NORM ? x * x : fabs(x); }

INLINE float row_multiplier(Sizes size, float total) {
    if (NORM) return rsqrt(total / size.inputs + size.epsilon);
    const int exponent = (as_int(total + 1e-30f) >> 23 & 255) - 127;  // the row may be all zeros
    return SCALED_ROWS ? as_float((127 + 14 - exponent) << 23) : 1;
}

// What prepare.cl divided a row by.
INLINE float prepared_factor(const Layer *layer, int row) {
    return SCALED_ROWS ? layer->row_factors[layer->size.first_row + min(row, layer->size.rows - 1)] : 1;
}

INLINE float8 activate_none(float8 x) { return x; }
INLINE float8 activate_relu(float8 x) { return fmax(x, 0); }
INLINE float8 activate_silu(float8 x) { return x / (1 + exp(fmin(-x, 80))); }
INLINE float8 activate_gelu(float8 x) { return 0.5f * x * (1 + erf(x * M_SQRT1_2_F)); }
INLINE float8 activate_gelu_tanh(float8 x) {
    return 0.5f * x * (1 + tanh(0.7978845608f * (x + 0.044715f * x * x * x)));
}

// programs.py's ClampedGate. Unlike fmin, the comparisons let NaN through.
INLINE float8 at_most_limit(float8 x) { return x > GATE_LIMIT ? (float8)GATE_LIMIT : x; }
INLINE float8 activate_clamped(float8 x) {
    x = at_most_limit(x);
    return x / (1 + exp(fmin(-GATE_ALPHA * x, 80)));
}
INLINE float8 gated_factor(float8 x) { return CLAMPED ? GATE_OFFSET - at_most_limit(-at_most_limit(x)) : x; }

INLINE float8 unscale_and_add_bias(const Layer *layer, int column, float8 sums, float row_factor) {
    sums *= row_factor * layer->size.factor;
    if (SCALED_COLUMNS) sums *= LOAD8(f32, layer->column_factors, column);
    return layer->bias ? sums + LOAD8(f32, layer->bias, column) : sums;
}

// The functions below take one band of outputs. `sums` points at its BANDS bands of columns, from `column` on.
INLINE bool has_band(const Layer *layer, int row, int column) {
    return row < layer->size.rows && column / BANDS < layer->size.outputs;
}

INLINE float8 finish_band(const Layer *layer, int row, int column, const float8 *sums, float row_factor) {
    float8 result = unscale_and_add_bias(layer, column, sums[0], row_factor);
    if (GATED)
        result = PASTE(activate_, GATE)(result) *
                 gated_factor(unscale_and_add_bias(layer, column + 8, sums[BANDS - 1], row_factor));
    if (layer->residual)
        result += read_residual(layer->residual, layer->size.residual, row, column / BANDS, layer->size.outputs);
    return result * layer->size.out_multiplier;
}

INLINE void store_band(const Layer *layer, int row, int column, float8 result) {
    global OUT *to = layer->out + layer->size.out.offset + row * layer->size.out.stride;
    if (ALIGNED)
        STORE8(OUT, to, column / BANDS, result);
    else
        STORE8_RAGGED(OUT, to, column / BANDS, result, layer->size.outputs);
}

INLINE void write_band(const Layer *layer, int row, int column, const float8 *sums, float row_factor) {
    if (has_band(layer, row, column)) store_band(layer, row, column, finish_band(layer, row, column, sums, row_factor));
}
